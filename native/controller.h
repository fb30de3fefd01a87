// Step control for one column: the error budget, and how long the next step should be.
//
// Each step may spend the budget that remains, in proportion to its share of the time that remains.
// Two things limit a step: the fit of the signals, and the size ‖hA‖ that a series can cover.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "problem.h"

namespace quantumdyn {

// How a step's allowance is shared out. What is left covers rounding.
constexpr double kShareOfMisfit = 0.55;
constexpr double kShareOfNeglectedPowers = 0.15;
constexpr double kShareOfTruncation = 0.2;
constexpr double kShareOfCancellation = 0.1;

// Within 0.06 of log₂ x and 6% of 2ˣ, from the layout of a double. That is enough to size a step.
inline double rough_log2(double x) {
  return static_cast<double>(std::bit_cast<std::int64_t>(x)) * 0x1p-52 - 1022.96;
}
inline double rough_exp2(double x) {
  return std::bit_cast<double>(static_cast<std::int64_t>((x + 1022.96) * 0x1p52));
}

// The error of rounding in a step of this size ‖hA‖, the rounding of A's own elements included.
inline double rounding_of_a_step(double size) { return kRounding * (2 + 3 * size); }

class Controller {
 public:
  Controller() = default;
  Controller(double budget, double initial_error) : budget_(budget), error_(initial_error) {}

  // Relative to the initial norm.
  double error() const { return error_; }
  void spend(double error) { error_ += error; }
  // Sets the budget that remains.
  void allow(double error) { budget_ = error_ + error; }

  // What a step of length `h` may add. Any step may spend a little, so that a short one can cross a
  // cusp.
  double allowance(double h, double time_left) const {
    return std::max(budget_ - error_, 0.0) * std::clamp(h / time_left, 1e-6, 1.0);
  }

  double longest_fit() const { return longest_fit_; }

  // After a fit over `h` whose misfit was `ratio` times what is allowed.
  void after_fit(double h, double ratio) {
    // The misfit in unit time grows as the tenth power of the step, and scatters on top of that.
    const double growth = std::clamp(0.88 * rough_exp2(-rough_log2(ratio + 1e-30) / 11), 0.2, 5.0);
    // A step that something else cut short says little about the next.
    const bool was_cut_short = h < 0.9 * longest_fit_ && ratio < 0.2;
    longest_fit_ = was_cut_short ? std::max(1.05 * longest_fit_, growth * h) : growth * h;
  }

  // The size ‖hA‖ to aim for with a Taylor series. It is that of A's bound, so it grows where the
  // state at hand is slower than that.
  double taylor_size() const { return taylor_size_; }

  // Longer steps need fewer terms in all, but their terms grow before they fall, and cancel. This
  // is the growth that an `allowance` has room for, or else one that loses no more than short
  // steps.
  static double affordable_growth(double allowance) {
    return std::clamp(kShareOfCancellation * allowance / kRounding, 20.0, 1e5);
  }

  void after_taylor_series(double size, double terms, double growth, double affordable) {
    constexpr double kAimedTerms = 46;
    const double by_growth = rough_log2(affordable) / std::max(rough_log2(growth), 0.1);
    const double factor = std::min({by_growth, kAimedTerms / std::max(terms, 1.0), 2.0});
    taylor_size_ =
        factor < 1 ? std::max(factor * size, 1.0) : std::max(taylor_size_, factor * size);
  }

  // A first guess, for a state whose terms grow as exp ‖hA‖.
  void start_taylor(double affordable) { taylor_size_ = 0.693 * rough_log2(affordable); }

  // The step was too long for its series, whichever of the two limits set it.
  void after_failed_series(double h, double size) {
    taylor_size_ = std::min(taylor_size_, size) / 2;
    longest_fit_ = std::min(longest_fit_, 0.7 * h);
  }

  // The spectral radius as a share of its bound, or zero until that has been estimated.
  double tightness = 0;
  // The size to aim for with a Chebyshev series, which damping limits.
  double chebyshev_size = 1000;

 private:
  double budget_ = 0;
  double error_ = 0;
  double longest_fit_ = kInfinity;
  double taylor_size_ = 0;
};

}  // namespace quantumdyn
