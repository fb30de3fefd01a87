// How much a generator that may have gain amplifies the errors already made.
//
// Bounds by norms would grow exponentially even where the motion is bounded. So a *shadow*, a
// stand-in for the error itself, takes each step beside the state, and its growth is measured.
// Roundings are relative to each element, so each step mixes in noise of the state's own profile.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "noise.h"
#include "problem.h"

namespace quantumdyn {

inline double norm_of(std::span<const double> y) {
  double squares = 0;
  for (const double x : y) squares += x * x;
  return std::sqrt(squares);
}

class Gain {
 public:
  // Sets the first shadow. `y` is the state on entry, and the shadow on return.
  void start(std::span<double> y, double initial_error) {
    *this = Gain();
    initial_norm_ = norm_of(y);
    error_ = worst_ = initial_error;
    take_profile(y);
    std::ranges::copy(fresh_, y.begin());
  }

  // After a step: first with the state, and then with the shadow and the step's relative error.
  void take_profile(std::span<const double> y) {
    earlier_norm_ = std::exchange(norm_, initial_norm_ > 0 ? norm_of(y) / initial_norm_ : 0);
    fresh_.resize(y.size());
    sizes_.resize(y.size());
    for (std::size_t i = 0; i < y.size(); ++i) {
      // The two parts of an element, and its values before and after the step, round alike.
      const double size = std::abs(y[i]) + std::abs(y[std::min(i ^ 1U, y.size() - 1)]);
      fresh_[i] = (size + std::exchange(sizes_[i], size)) * noise(draws_++);
    }
    normalise(fresh_);
  }

  void mix_into(std::span<double> shadow, double step_error) {
    const double growth = normalise(shadow);
    const double added = step_error * std::max(norm_, earlier_norm_ * std::max(growth, 1.0));
    // What underflows is lost, and later gain must show that.
    error_ = std::max(error_ * growth + added, 1e-300);
    worst_ = std::max(worst_, error_ / std::max(norm_, 1.0));
    if (std::isnan(error_)) worst_ = kInfinity;
    const double share = added > 0 ? added / error_ : 0;
    for (std::size_t i = 0; i < shadow.size(); ++i) {
      shadow[i] = (1 - share) * shadow[i] + share * fresh_[i];
    }
    normalise(shadow);
  }

  // A random error may grow less than the real one, which the factor of three allows for.
  double total_error(double unamplified) const {
    return unamplified + 3 * std::max(worst_ - unamplified, 0.0);
  }

 private:
  static double normalise(std::span<double> y) {
    const double norm = norm_of(y);
    for (double& x : y) x = norm > 0 ? x / norm : 0;
    return norm;
  }

  // All are relative to the initial norm, and the worst error to one that has grown.
  double initial_norm_ = 0;
  double norm_ = 1;
  double earlier_norm_ = 1;
  double error_ = 0;
  double worst_ = 0;
  Index draws_ = 0;
  std::vector<double> fresh_;
  std::vector<double> sizes_;
};

}  // namespace quantumdyn
