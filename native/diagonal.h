// The diagonal of a real operator on a large state, with one weight for each element of its matrix.
//
// Most are the sum of a number for the row and one for the column, as the energy differences in a
// commutator are. Only the others are stored whole, which takes as much memory as the state.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "problem.h"

namespace quantumdyn {

class Diagonal {
 public:
  // Rows of the state start `stride` apart.
  Diagonal(Index rows, Index columns, Index stride)
      : columns_(columns), stride_(stride), of_rows_(rows), along_rows_(stride) {}

  // The weight of an element is `of_row(i) + along_row(i)[j]`.
  double of_row(Index i) const { return of_rows_[i]; }
  const double* along_row(Index i) const { return &along_rows_[i * step_]; }

  bool is_zero() const { return is_zero(of_rows_) && is_zero(along_rows_); }

  // Adds a_i + b_j.
  void add_sum(std::span<const double> a, std::span<const double> b) {
    for (Index i = 0; i < std::ssize(a); ++i) of_rows_[i] += a[i];
    for (Index i = 0; i < stored_rows(); ++i) add_to_row(i, 1, b);
  }

  // Adds a_i b_j. It must come before any sum.
  void add_product(std::span<const double> a, std::span<const double> b) {
    if (is_zero(a) || is_zero(b)) return;
    step_ = stride_;
    along_rows_.resize(stored_rows() * stride_);
    for (Index i = 0; i < stored_rows(); ++i) add_to_row(i, a[i], b);
  }

  // The lowest weight and the highest.
  std::array<double, 2> range() const {
    std::array<double, 2> range{kInfinity, -kInfinity};
    std::ranges::minmax_result<double> along{};
    for (Index i = 0; i < std::ssize(of_rows_); ++i) {
      if (i < stored_rows()) along = std::ranges::minmax(std::span(along_row(i), columns_));
      range = {std::min(range[0], of_row(i) + along.min),
               std::max(range[1], of_row(i) + along.max)};
    }
    return range;
  }

  void lower_by(double shift) {
    for (double& x : of_rows_) x -= shift;
  }

 private:
  static bool is_zero(std::span<const double> values) {
    return std::ranges::all_of(values, [](double x) { return x == 0; });
  }

  Index stored_rows() const { return step_ == 0 ? 1 : std::ssize(of_rows_); }

  void add_to_row(Index i, double factor, std::span<const double> values) {
    for (Index j = 0; j < columns_; ++j) along_rows_[i * step_ + j] += factor * values[j];
  }

  Index columns_;
  Index stride_;
  Index step_ = 0;  // from one row of `along_rows_` to the next
  std::vector<double> of_rows_;
  std::vector<double> along_rows_;
};

}  // namespace quantumdyn
