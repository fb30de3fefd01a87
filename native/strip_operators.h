// The operators of the trajectories in the lanes: their values, and what the loop must know of
// them.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "fit.h"
#include "strip_action.h"
#include "strips.h"

namespace quantumdyn {

class StripOperators {
 public:
  StripOperators(const Problem& problem, const Strips& strips)
      : problem_(problem),
        strips_(strips),
        scales_(problem.drives.size()),
        middles_(problem.drives.size()),
        elements_(problem.drives.size()) {
    for (const Strips::Element& element : strips.elements) {
      elements_[element.drive].push_back(&element);
    }
  }

  const std::vector<Scale>& scales() const { return scales_; }
  // That of the real part of a drive's diagonal, and of zero.
  Lanes middle_of_diagonal(std::size_t drive) const { return middles_[drive]; }

  void assemble(Members members) {
    if (strips_.are_shared()) members = {};
    if (members_ == members) return;
    members_ = members;
    const bool are_shared = members.front() == members.back();
    own_values_.clear();
    for (int lane = 0; lane < (are_shared ? 1 : kLanes); ++lane) {
      shared_values_ = strips_.values_of(members[lane]);
      const auto set = [&](Lanes& lanes, double value) {
        if (are_shared) lanes = filled(value);
        lanes[lane] = value;
      };
      for (std::size_t d = 0; d < scales_.size(); ++d) {
        set(scales_[d].shift, problem_.is_matrix ? 0 : centre_energies(d, shared_values_));
        set(scales_[d].bound, bound(d, shared_values_));
        const Range real = range_of_diagonal(d, false, shared_values_, {0, 0});
        set(middles_[d], real.lowest / 2 + real.highest / 2);
      }
      if (are_shared) return;
      own_values_.resize(shared_values_.size());
      for (std::size_t i = 0; i < own_values_.size(); ++i) own_values_[i][lane] = shared_values_[i];
    }
  }

  // Returns the squares of the term, or a little more.
  Lanes act(const TermRequest& request) const {
    return own_values_.empty() ? act(shared_values_.data(), request)
                               : act(own_values_.data(), request);
  }

 private:
  struct Range {
    double lowest;
    double highest;
  };

  template <class Value>
  Lanes act(const Value* values, const TermRequest& request) const {
    return problem_.is_matrix
               ? StripAction<true, Value>::apply(strips_, values, problem_.levels, request)
               : StripAction<false, Value>::apply(strips_, values, problem_.levels, request);
  }

  // A `range` that is widened to hold one part of the diagonal.
  Range range_of_diagonal(std::size_t drive, bool is_imaginary, std::span<const double> values,
                          Range range) const {
    for (const Strips::Element* x : elements_[drive]) {
      if (x->row != x->column || x->is_imaginary != is_imaginary) continue;
      range = {std::min(range.lowest, values[x->slot]), std::max(range.highest, values[x->slot])};
    }
    return range;
  }

  // Takes out the middle of the imaginary diagonal, which only turns the phase, and returns it.
  double centre_energies(std::size_t drive, std::span<double> values) const {
    const auto [lowest, highest] = range_of_diagonal(drive, true, values, {kInfinity, -kInfinity});
    if (lowest > highest) return 0;
    const double middle = lowest / 2 + highest / 2;
    for (const Strips::Element* x : elements_[drive]) {
      if (x->row == x->column && x->is_imaginary) values[x->slot] -= middle;
    }
    return middle;
  }

  // ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
  double bound(std::size_t drive, std::span<const double> values) {
    by_row_.assign(problem_.elements(), 0);
    by_column_.assign(problem_.elements(), 0);
    const Index n = problem_.levels;
    for (const Strips::Element* x : elements_[drive]) {
      const double size = std::abs(values[x->slot]);
      by_row_[x->row] += size;
      by_column_[x->column] += size;
      // The rows for the lower triangle of a matrix are mirror images, and are not listed.
      if (problem_.is_matrix && x->row % (n + 1) != 0) {
        by_column_[x->column % n * n + x->column / n] += size;
      }
    }
    return std::sqrt(std::ranges::max(by_row_)) * std::sqrt(std::ranges::max(by_column_));
  }

  const Problem& problem_;
  const Strips& strips_;
  std::optional<Members> members_;
  std::vector<Scale> scales_;
  std::vector<Lanes> middles_;
  std::vector<std::vector<const Strips::Element*>> elements_;  // those of each drive
  std::vector<double> shared_values_;
  std::vector<Lanes> own_values_;  // empty unless the lanes differ
  std::vector<double> by_row_;
  std::vector<double> by_column_;
};

}  // namespace quantumdyn
