// Any number of phases on up to two wires each, in one sweep over a tile.
//
// The tile's vectors are laid out in rows and columns. A phase then depends on the lanes and the
// row, on the lanes and the column, or on one bit of the row and one of the column. So the product
// of all is that of three small tables, and the last is made anew for each row.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "tile.h"

namespace quantumdyn::circuits {

// So few are quicker one by one.
constexpr Index kFewPhases = 2;

template <class Real>
class PhaseKernel {
  using A = Amplitudes<Real>;
  using Vector = typename A::Vector;

 public:
  explicit PhaseKernel(Index vectors)
      : column_bits_((lowest_of(vectors) + 1) / 2),
        columns_(bit(column_bits_)),
        rows_(vectors / columns_),
        by_column_(columns_),
        by_row_(rows_),
        mixed_re_(columns_),
        mixed_im_(columns_) {}

  // `factors` has the real and the imaginary part of each phase.
  void multiply(Tile<Real> tile, Index start, std::span<const Phase> phases, const Real* factors) {
    if (std::ssize(phases) <= kFewPhases) {
      for (Index n = 0; n < std::ssize(phases); ++n) {
        if (!phases[n].controls.admits(start)) continue;
        MatrixKernel<Real, 1>({}, phases[n].controls).multiply(tile, factors + 2 * n);
      }
      return;
    }
    const A one = A::all(1, 0);
    std::ranges::fill(by_column_, one);
    std::ranges::fill(by_row_, one);
    sort(start, phases, [&](Index n, auto for_each_entry) {
      const Controls& controls = phases[n].controls;
      const A factor = A::all(factors[2 * n], factors[2 * n + 1])
                           .where(A::lanes_with(controls.slots, controls.slot_values), one);
      for_each_entry([&](A& entry) { entry = entry * factor; });
    });
    for (Index row = 0; row < rows_; ++row) {
      A* const x = &tile[row * columns_];
      const A own = by_row_[row];
      if (mixed_.empty()) {
        for (Index i = 0; i < columns_; ++i) x[i] = x[i] * (own * by_column_[i]);
        continue;
      }
      tabulate_mixed(row, factors);
      for (Index i = 0; i < columns_; ++i) {
        x[i] = (x[i] * A::all(mixed_re_[i], mixed_im_[i])) * (own * by_column_[i]);
      }
    }
  }

  // Adds to each phase's number Σ cotangent · state over the amplitudes that it turns. Only the
  // imaginary part is summed, which is minus the gradient by its angle.
  void add_overlaps(Tile<Real> cotangent, Tile<Real> state, Index start,
                    std::span<const Phase> phases, Complex* overlaps) {
    sort(start, phases, [](Index, auto) {});
    std::ranges::fill(by_column_, A{});
    for (Index row = 0; row < rows_; ++row) {
      // The real parts of the table serve as room for this row's products.
      Vector total{};
      for (Index i = 0; i < columns_; ++i) {
        const Vector product = (cotangent[row * columns_ + i] * state[row * columns_ + i]).im;
        by_column_[i] = {product, by_column_[i].im + product};
        total += product;
      }
      by_row_[row].im = total;
      if (!mixed_.empty()) add_mixed_overlaps(row, overlaps);
    }
    sort(start, phases, [&](Index n, auto for_each_entry) {
      Vector total{};
      for_each_entry([&](const A& entry) { total += entry.im; });
      const Controls& controls = phases[n].controls;
      const auto lanes = A::lanes_with(controls.slots, controls.slot_values);
      overlaps[n].im += A::sum(lanes ? total : Vector{});
    });
  }

 private:
  static constexpr int kMostColumnBits = 16;

  struct Mixed {
    Index number;
    Bits row_bit;
    Bits row_value;
    int column_place;
    bool column_value;
  };

  // Lists the mixed phases. For each other one that acts on the tile it calls `f(number, g)`,
  // where `g(h)` calls `h` with the entries of its table that it turns.
  template <class F>
  void sort(Index start, std::span<const Phase> phases, F f) {
    mixed_.clear();
    for (Index n = 0; n < std::ssize(phases); ++n) {
      const Controls& controls = phases[n].controls;
      if (!controls.admits(start)) continue;
      const Bits bits = controls.slots >> A::kLaneBits;
      const Bits values = controls.slot_values >> A::kLaneBits;
      const Bits column = bits & (columns_ - 1);
      const Bits row = bits >> column_bits_;
      if (row != 0 && column != 0) {
        mixed_.push_back(
            {n, row, values >> column_bits_, lowest_of(column), (values & column) != 0});
        continue;
      }
      std::vector<A>& table = column != 0 ? by_column_ : by_row_;
      const Bits fixed = column | row;
      const Bits value = column != 0 ? values : values >> column_bits_;
      f(n, [&](auto h) {
        for (Index i = 0; i < std::ssize(table); i = ((i | fixed) + 1) & ~fixed)
          h(table[i | value]);
      });
    }
  }

  // Within a row the mixed phases are a product over the column's bits, built up by doubling.
  void tabulate_mixed(Index row, const Real* factors) {
    std::array<std::array<Complex, 2>, kMostColumnBits> of_bit;
    std::fill_n(of_bit.begin(), column_bits_, std::array{Complex{1, 0}, Complex{1, 0}});
    for (const Mixed& phase : mixed_) {
      if ((row & phase.row_bit) != phase.row_value) continue;
      Complex& product = of_bit[phase.column_place][phase.column_value ? 1 : 0];
      product = product * Complex{factors[2 * phase.number], factors[2 * phase.number + 1]};
    }
    mixed_re_[0] = 1;
    mixed_im_[0] = 0;
    for (int place = 0; place < column_bits_; ++place) {
      for (const int value : {1, 0}) {
        const auto re = static_cast<Real>(of_bit[place][value].re);
        const auto im = static_cast<Real>(of_bit[place][value].im);
        if (value == 0 && re == 1 && im == 0) continue;
        for (Index i = 0, half = value * bit(place); i < bit(place); ++i) {
          const Real earlier = mixed_re_[i];
          mixed_re_[half + i] = earlier * re - mixed_im_[i] * im;
          mixed_im_[half + i] = earlier * im + mixed_im_[i] * re;
        }
      }
    }
  }

  // Folding the row in halves gives its sums where each bit of the column is 0 and 1.
  void add_mixed_overlaps(Index row, Complex* overlaps) {
    std::array<double, kMostColumnBits> ones;
    for (int place = column_bits_ - 1; place >= 0; --place) {
      Vector upper{};
      for (Index i = 0; i < bit(place); ++i) {
        upper += by_column_[bit(place) + i].re;
        by_column_[i].re += by_column_[bit(place) + i].re;
      }
      ones[place] = A::sum(upper);
    }
    const double total = A::sum(by_column_[0].re);
    for (const Mixed& phase : mixed_) {
      if ((row & phase.row_bit) != phase.row_value) continue;
      const double of_one = ones[phase.column_place];
      overlaps[phase.number].im += phase.column_value ? of_one : total - of_one;
    }
  }

  int column_bits_;
  Index columns_;
  Index rows_;
  std::vector<A> by_column_;
  std::vector<A> by_row_;
  std::vector<Real> mixed_re_;
  std::vector<Real> mixed_im_;
  std::vector<Mixed> mixed_;
};

}  // namespace quantumdyn::circuits
