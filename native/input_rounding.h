// The error that comes from rounded inputs, and not from the engine's own arithmetic.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "fit.h"
#include "kronecker.h"

namespace quantumdyn {

class InputRounding {
 public:
  // The relative rounding of the times that signals see, and of those at which they jump.
  static double of_time(const Problem& problem) {
    if (problem.has_single_timing) return kSingleRounding / 2;
    return problem.rounds_time ? kRounding : 0;
  }
  static double of_edges(const Problem& problem) {
    if (problem.has_single_timing) return kSingleRounding;
    return problem.rounds_time || problem.rounds_edges ? kRounding : 0;
  }

  void start(const Problem& problem, Index member) {
    squared_slips_ = latest_slip_ = 0;
    ends_.clear();
    if (!problem.has_single_inputs) return;
    column_sums_.resize(problem.drives.size());
    for (std::size_t d = 0; d < column_sums_.size(); ++d) {
      column_sums_[d].assign(problem.dimension(), 0);
      for (const Term& term : problem.drives[d].terms) {
        for_each_real_element(problem, term, member, [&](Index, Index column, double value) {
          column_sums_[d][column] += std::abs(value);
        });
      }
    }
  }

  // A jump of the generator, between the last step and this one, has a time that is off by `slip`.
  void count_jump(const Fit& fit, const std::vector<Scale>& scales, int lane, double h,
                  double slip) {
    const bool is_first = ends_.empty();
    ends_.resize(scales.size());
    double jump = 0;
    for (std::size_t d = 0; d < scales.size(); ++d) {
      const double weight = scales[d].bound[lane] + std::abs(scales[d].shift[lane]);
      if (!is_first) jump += weight * std::abs(fit.polynomials[d][0][lane] / h - ends_[d]);
      ends_[d] = 0;
      for (int j = 0; j <= fit.degrees[d]; ++j) ends_[d] += fit.polynomials[d][j][lane] / h;
    }
    // Jumps round independently of each other.
    squared_slips_ += slip * jump * slip * jump;
  }

  // In single precision each element of the generator is off by a rounding, which matters only
  // where the state is. Returns the relative error of the step that led to `y`.
  double of_elements(const Fit& fit, int lane, std::span<const double> y, double h, double clock) {
    double squares = 0;
    double weighted = 0;
    for (std::size_t i = 0; i < y.size(); ++i) {
      double size = 0;
      for (std::size_t d = 0; d < column_sums_.size(); ++d) {
        size += fit.amplitudes[d][lane] * column_sums_[d][i];
      }
      squares += y[i] * y[i];
      weighted += size * y[i] * size * y[i];
    }
    const double size = squares > 0 ? std::sqrt(weighted / squares) : 0;
    // The first time and a save time are rounded too, but those errors do not add up.
    latest_slip_ = std::max(latest_slip_, kSingleRounding * clock * size / h);
    return 2 * kSingleRounding * size;
  }

  double of_jumps_and_saves() const { return 2 * std::sqrt(squared_slips_) + latest_slip_; }

 private:
  double squared_slips_ = 0;
  double latest_slip_ = 0;
  std::vector<double> ends_;  // each signal's value at the end of the last step
  std::vector<std::vector<double>> column_sums_;
};

}  // namespace quantumdyn
