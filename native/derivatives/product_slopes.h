// The slopes of ⟨X|A Y Bᵀ⟩ by the elements of A and of B, for a large state that is held as a
// matrix.
//
// A acts on the row index and B on the column index, as in action.h. An element of A pairs a row of
// X with a row of Y. B is cut into *cells*, which are pieces of its diagonals as long as a vector.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "../assembly.h"

namespace quantumdyn {

class ProductSlopes {
 public:
  // The slope by the real part of an element is x·y + x'·y', and by the imaginary part x'·y - x·y'.
  // A prime is the second plane. A packed matrix has no y', and its x' is -Xᵀ.
  struct Planes {
    const double* x;
    const double* second_x;
    const double* y;
    const double* second_y;
    double weight;
  };
  // Which slopes can matter.
  struct Wanted {
    bool a = false;
    bool b = false;
    bool re = false;
    bool im = false;
  };

  // The values of a side matter only if the slopes by the other side are wanted.
  ProductSlopes(const Layout& layout, std::vector<Triplet> a, const std::vector<Triplet>& b,
                Wanted wanted)
      : stride_(layout.stride), wanted_(wanted) {
    std::ranges::sort(a, {}, place_of);
    for (const Triplet& x : a) {
      if (a_.empty() || place_of(a_.back()) != place_of(x)) a_.push_back({x.row, x.column, {}});
      a_.back().value += x.value;
    }
    for (const Triplet& x : b) cells_.push_back(cell_of(x.row, x.column));
    std::ranges::sort(cells_);
    cells_.erase(std::unique(cells_.begin(), cells_.end()), cells_.end());
    b_.resize(wanted.a ? cells_.size() : 0);
    for (std::size_t i = 0; wanted.a && i < b.size(); ++i) {
      Pair& values = b_[number_of_cell(b[i].row, b[i].column)];
      values.re[b[i].row % kLanes] += b[i].value.re;
      values.im[b[i].row % kLanes] += b[i].value.im;
    }
    by_a_.resize(a_.size());
    by_b_.assign(std::min<std::size_t>(a_.size(), kMostChunks),
                 std::vector<Pair>(wanted.b ? cells_.size() : 0));
  }

  bool needs_second_x() const { return wanted_.im; }

  // The elements of A are shared out in chunks, each with sums of its own.
  Index chunks() const { return std::ssize(by_b_); }

  void add(Index chunk, const Planes& planes) {
    const Index count = std::ssize(a_);
    for (Index e = count * chunk / chunks(); e < count * (chunk + 1) / chunks(); ++e) {
      if (!wanted_.b) {
        add_element<true, false>(e, planes, nullptr);
      } else if (!wanted_.a) {
        add_element<false, true>(e, planes, by_b_[chunk].data());
      } else {
        add_element<true, true>(e, planes, by_b_[chunk].data());
      }
    }
  }

  Complex by_a(Index row, Index column) const {
    return by_a_[std::ranges::lower_bound(a_, Place{row, column}, {}, place_of) - a_.begin()];
  }

  Complex by_b(Index row, Index column) const {
    const Index cell = number_of_cell(row, column);
    Complex total;
    for (const std::vector<Pair>& sums : by_b_) {
      total += {sums[cell].re[row % kLanes], sums[cell].im[row % kLanes]};
    }
    return total;
  }

 private:
  static constexpr std::size_t kMostChunks = 8;

  using Place = std::array<Index, 2>;
  struct Pair {
    Lanes re{};
    Lanes im{};
  };

  static Place place_of(const Triplet& x) { return {x.row, x.column}; }
  // The row and the column of its first element.
  static Place cell_of(Index row, Index column) {
    return {row - row % kLanes, column - row % kLanes};
  }
  Index number_of_cell(Index row, Index column) const {
    return std::ranges::lower_bound(cells_, cell_of(row, column)) - cells_.begin();
  }

  template <bool kByA, bool kByB>
  void add_element(Index e, Planes planes, Pair* sums) {
    const auto [row, column, a] = a_[e];
    const bool is_ket = planes.second_y != nullptr;
    const double* x = planes.x + row * stride_;
    const double* second_x = planes.second_x + row * stride_;
    const double* y = planes.y + column * stride_;
    const double* second_y = is_ket ? planes.second_y + column * stride_ : y;
    const Complex factor = a * planes.weight;
    const Pair* b = b_.data();
    Pair total;
    // Adds one part of the slope by the elements of the whole product. `i` is 1 or the unit i.
    const auto add_part = [&](Complex i, auto part) {
      const Complex turned = i * factor.conjugate();
      Pair sum;
      for (std::size_t cell = 0; cell < cells_.size(); ++cell) {
        const Lanes slope = part(cells_[cell][0], cells_[cell][1]);
        if (kByA) {
          sum.re += slope * b[cell].re;
          sum.im -= slope * b[cell].im;
        }
        if (kByB && turned.re != 0) sums[cell].re += turned.re * slope;
        if (kByB && turned.im != 0) sums[cell].im += turned.im * slope;
      }
      total.re += i.re * sum.re - i.im * sum.im;
      total.im += i.re * sum.im + i.im * sum.re;
    };
    if (wanted_.re && is_ket) {
      add_part({1, 0}, [&](Index i, Index j) {
        return load(x + i) * load(y + j) + load(second_x + i) * load(second_y + j);
      });
    } else if (wanted_.re) {
      add_part({1, 0}, [&](Index i, Index j) { return load(x + i) * load(y + j); });
    }
    if (wanted_.im && is_ket) {
      add_part({0, 1}, [&](Index i, Index j) {
        return load(second_x + i) * load(y + j) - load(x + i) * load(second_y + j);
      });
    } else if (wanted_.im) {
      add_part({0, -1}, [&](Index i, Index j) { return load(second_x + i) * load(y + j); });
    }
    if (kByA) by_a_[e] += Complex{sum_of_lanes(total.re), sum_of_lanes(total.im)} * planes.weight;
  }

  Index stride_;
  Wanted wanted_;
  std::vector<Triplet> a_;
  std::vector<Place> cells_;
  std::vector<Pair> b_;
  std::vector<Complex> by_a_;
  std::vector<std::vector<Pair>> by_b_;  // for each chunk
};

}  // namespace quantumdyn
