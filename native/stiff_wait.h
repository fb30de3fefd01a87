// Wait for a jump by scaling and squaring, where a constant generator is too stiff for series.
//
// The weight only falls, so bisection with the propagators over τ, 2τ, 4τ, ... brackets the next
// jump. The wait ends just before it, and leaves the rest to one short series.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "lane.h"
#include "squaring.h"

namespace quantumdyn {

class StiffWait {
 public:
  // The size ‖hA‖ of a step that reaches the jump, once that is bracketed.
  static constexpr double kBracket = 4;

  struct Outcome {
    double time = 0;
    double fall = 0;  // of the logarithm of the weight
    bool is_cut_short = false;
  };

  StiffWait(const Problem& problem, Propagators& propagators, const Monitor* monitor)
      : problem_(problem), propagators_(propagators), monitor_(monitor) {}

  // Takes `y` through the lane's step, but not so far that the `hazard` is used up. The watch's
  // `spacing` is as in `Lane::longest_unseen`.
  Outcome advance(Lane& lane, std::span<double> y, double hazard, double spacing) {
    const bool is_watched = problem_.gauges > 0;
    Outcome outcome;
    double longest = kInfinity;
    std::vector<double> trial;
    for (double left = lane.step.h; left > 0 && !outcome.is_cut_short;) {
      const double unseen = is_watched ? lane.longest_unseen(spacing, outcome.time) : kInfinity;
      // A shorter time than this would be lost in the subtraction.
      const double shortest = 8 * kRounding * left;
      trial.assign(y.begin(), y.end());
      const double wanted = std::min({left, longest, std::max(unseen, shortest)});
      const double time = propagators_.advance(trial, wanted, monitor_);
      const double fall = outcome.fall + normalise(trial);
      if (!(fall <= hazard)) {
        longest = time / 2;
        outcome.is_cut_short = time * lane.rate <= kBracket;
        continue;
      }
      std::ranges::copy(trial, y.begin());
      outcome = {outcome.time + time, fall};
      left -= time;
      if (is_watched) lane.recorder.watch(y);
    }
    return outcome;
  }

  // Takes `y` through a time in which it is known not to jump.
  void pass(std::span<double> y, double time) {
    while (time > 0) time -= propagators_.advance(y, time, monitor_);
    normalise(y);
  }

 private:
  // Returns by how much the logarithm of the weight had fallen.
  double normalise(std::span<double> y) const {
    double trace = 0;
    for (Index i = 0; problem_.is_matrix && i < problem_.levels; ++i) {
      trace += y[i * (problem_.levels + 1)];
    }
    const double size = problem_.is_matrix ? trace : norm_of(y);
    for (double& x : y) x /= size;
    return -(problem_.is_matrix ? 1 : 2) * std::log(size);
  }

  const Problem& problem_;
  Propagators& propagators_;
  const Monitor* monitor_;
};

}  // namespace quantumdyn
