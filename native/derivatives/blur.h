// Whether floating-point times are too coarse for a signal's derivative.
//
// A user's function sees the time rounded. At a smooth edge of width w the function hardly minds,
// but its derivative by the edge's place is a peak of height 1/w, whose area comes out wrong by the
// rounding of t over w. Such a derivative is refused. A true jump is exact: see kicks.h.
#pragma once

#include <utility>
#include <vector>

#include "../signals.h"

namespace quantumdyn {

class Blur {
 public:
  void start(std::size_t changes) {
    areas_.assign(changes, Lanes{});
    errors_ = areas_;
    is_judged_ = Mask{};
  }

  // The signals are sampled over a step of `h`, in which times are rounded by `rounding`. The
  // `changes` are the nodes that multiply a change of the generator.
  void add_step(const Signals& signals, const std::vector<int>& changes, Lanes h, Lanes rounding,
                Mask lanes) {
    for (std::size_t i = 0; i < changes.size(); ++i) {
      const Lanes* values = signals.values(changes[i]);
      Lanes lowest = values[0];
      Lanes highest = values[0];
      for (int k = 1; k < kSamples; ++k) {
        lowest = min(lowest, values[k]);
        highest = max(highest, values[k]);
      }
      areas_[i] += lanes ? h * max(highest, -lowest) : Lanes{};
      errors_[i] += lanes ? rounding * (highest - lowest) : Lanes{};
    }
  }

  // Of the lanes that are at their last time. A replay of their steps is not judged again.
  Mask are_too_blurred(Mask lanes, Lanes tol) {
    // The roundings of the samples are independent, so the error is some hundredths of its bound.
    const Lanes most = max(100 * tol, filled(1e-7));
    Mask are_blurred{};
    for (std::size_t i = 0; i < areas_.size(); ++i) are_blurred |= errors_[i] > most * areas_[i];
    return are_blurred & lanes & ~std::exchange(is_judged_, is_judged_ | lanes);
  }

 private:
  Mask is_judged_{};
  std::vector<Lanes> areas_;
  std::vector<Lanes> errors_;
};

}  // namespace quantumdyn
