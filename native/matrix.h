// Dense, real, square matrices, for scaling and squaring.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "problem.h"
#include "simd.h"
#include "threads.h"

namespace quantumdyn {

// Stored by columns, each filled up with zeros to whole vectors.
class Matrix {
 public:
  explicit Matrix(Index size)
      : size_(size), height_((size + kLanes - 1) / kLanes), lanes_(height_ * padded(size)) {}

  Index size() const { return size_; }

  double at(Index row, Index column) const {
    return lanes_[column * height_ + row / kLanes][row % kLanes];
  }

  void add_at(Index row, Index column, double value) {
    lanes_[column * height_ + row / kLanes][row % kLanes] += value;
  }

  void add(double factor, const Matrix& other) {
    for (std::size_t i = 0; i < lanes_.size(); ++i) lanes_[i] += factor * other.lanes_[i];
  }

  Matrix scaled(double factor) const {
    Matrix result = *this;
    for (Lanes& x : result.lanes_) x *= factor;
    return result;
  }

  Matrix transposed() const {
    Matrix result(size_);
    for (Index j = 0; j < size_; ++j) {
      for (Index i = 0; i < size_; ++i) result.add_at(j, i, at(i, j));
    }
    return result;
  }

  // The sum of the products of like elements.
  double overlap(const Matrix& other) const {
    Lanes sum{};
    for (std::size_t i = 0; i < lanes_.size(); ++i) sum += lanes_[i] * other.lanes_[i];
    return sum_of_lanes(sum);
  }

  // Adds factor · a b. Neither may be this matrix.
  void add_product(double factor, const Matrix& a, const Matrix& b, const Monitor* monitor) {
    if (monitor != nullptr) monitor->throw_if_stopped();
    const auto add_panel = [&](int /*thread*/, Index panel) {
      const Index end = std::min(size_, (panel + 1) * kPanel);
      for (Index first = 0; first < size_; first += kDepth) {
        const Index depth = std::min(kDepth, size_ - first);
        Index row = 0;
        for (; row + 3 <= height_; row += 3) {
          add_rows<3>(factor, a, b, {row, first, depth, panel * kPanel, end});
        }
        for (; row < height_; ++row) {
          add_rows<1>(factor, a, b, {row, first, depth, panel * kPanel, end});
        }
      }
    };
    in_parallel((size_ + kPanel - 1) / kPanel, std::ref(add_panel));
  }

  // result = factor · (this matrix) x. They may be the same memory.
  void apply(double factor, std::span<const double> x, std::span<double> result) const {
    thread_local std::vector<Lanes> sums;
    sums.assign(height_, Lanes{});
    for (Index column = 0; column < size_; ++column) {
      const Lanes* own = &lanes_[column * height_];
      for (Index i = 0; i < height_; ++i) sums[i] += x[column] * own[i];
    }
    for (Index i = 0; i < size_; ++i) result[i] = factor * sums[i / kLanes][i % kLanes];
  }

 private:
  // Three vectors by four columns of the result stay in registers. The piece of `a` that they need
  // is copied so that it stays in the nearest cache, and a panel of `b` stays in the next.
  static constexpr Index kColumns = 4;
  static constexpr Index kDepth = 128;
  static constexpr Index kPanel = 64;

  struct Piece {
    Index row;
    Index first;  // of the inner index
    Index depth;
    Index first_column;
    Index end_column;
  };

  static Index padded(Index size) { return (size + kColumns - 1) / kColumns * kColumns; }

  template <int kHeight>
  void add_rows(double factor, const Matrix& a, const Matrix& b, Piece piece) {
    std::array<std::array<Lanes, kHeight>, kDepth> left;
    for (Index k = 0; k < piece.depth; ++k) {
      std::copy_n(&a.lanes_[(piece.first + k) * height_ + piece.row], kHeight, left[k].begin());
    }
    for (Index column = piece.first_column; column < piece.end_column; column += kColumns) {
      // A vector of doubles may be read as doubles.
      const auto* right =
          reinterpret_cast<const double*>(&b.lanes_[column * height_]) + piece.first;
      std::array<std::array<Lanes, kHeight>, kColumns> sums{};
      for (Index k = 0; k < piece.depth; ++k) {
        for (Index j = 0; j < kColumns; ++j) {
          for (int i = 0; i < kHeight; ++i)
            sums[j][i] += left[k][i] * right[j * height_ * kLanes + k];
        }
      }
      for (Index j = 0; j < kColumns; ++j) {
        for (int i = 0; i < kHeight; ++i) {
          lanes_[(column + j) * height_ + piece.row + i] += factor * sums[j][i];
        }
      }
    }
  }

  Index size_;
  Index height_;  // in vectors
  std::vector<Lanes> lanes_;
};

}  // namespace quantumdyn
