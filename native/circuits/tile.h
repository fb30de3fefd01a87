// The kernels that work on a tile: a controlled matrix, its gradient, and a swap with the lanes.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "amplitudes.h"
#include "schedule.h"

namespace quantumdyn::circuits {

template <class Real>
using Tile = std::span<Amplitudes<Real>>;

// A matrix's size is known to the compiler if it is small. `kSize` is 0 for the others.
template <class T, int kSize>
auto room_for(Index size) {
  if constexpr (kSize == 0) {
    return std::vector<T>(size);
  } else {
    return std::array<T, kSize>{};
  }
}

// The sets of vectors of a tile that a matrix on some slots mixes.
template <class Real, int kSize>
class MatrixKernel {
  using A = Amplitudes<Real>;

 public:
  MatrixKernel(std::span<const int> slots, const Controls& controls)
      : size_(bit(static_cast<int>(slots.size()))),
        offsets_(room_for<Index, kSize>(size_)),
        values_(controls.slot_values >> A::kLaneBits),
        has_lane_controls_(controls.slots % A::kWidth != 0),
        lanes_(A::lanes_with(controls.slots, controls.slot_values)) {
    for (Index i = 1; i < size(); ++i) {
      offsets_[i] = offsets_[i & (i - 1)] | bit(slots[lowest_of(i)] - A::kLaneBits);
    }
    fixed_ = offsets_.back() | controls.slots >> A::kLaneBits;
  }

  // `entries` has the real and the imaginary part of each, in row-major order.
  void multiply(Tile<Real> tile, const Real* __restrict entries) const {
    auto x = room_for<A, kSize>(size());
    for (Index first = 0; first < std::ssize(tile); first = next(first)) {
      A* const set = &tile[first | values_];
      for (Index j = 0; j < size(); ++j) x[j] = set[offsets_[j]];
      for (Index i = 0; i < size(); ++i) {
        const Real* row = entries + 2 * i * size();
        A y = A::all(row[0], row[1]) * x[0];
        for (Index j = 1; j < size(); ++j) y.add_product(A::all(row[2 * j], row[2 * j + 1]), x[j]);
        set[offsets_[i]] = has_lane_controls_ ? y.where(lanes_, x[i]) : y;
      }
    }
  }

  // Adds Σ cotangent_i · state_j over the sets, which is the gradient by the entry (i, j).
  void add_overlaps(Tile<Real> cotangent, Tile<Real> state, Complex* overlaps) const {
    // Two rows at a time, whose sums stay in registers.
    constexpr int kRows = kSize == 1 ? 1 : 2;
    for (Index top = 0; top < size(); top += kRows) {
      auto sums = room_for<A, kRows * kSize>(kRows * size());
      for (Index first = 0; first < std::ssize(state); first = next(first)) {
        for (Index i = 0; i < kRows; ++i) {
          const A left = cotangent[first | values_ | offsets_[top + i]];
          for (Index j = 0; j < size(); ++j) {
            sums[i * size() + j].add_product(left, state[first | values_ | offsets_[j]]);
          }
        }
      }
      for (Index k = 0; k < kRows * size(); ++k) {
        const A chosen = sums[k].where(lanes_, A{});
        overlaps[top * size() + k] += Complex{A::sum(chosen.re), A::sum(chosen.im)};
      }
    }
  }

 private:
  Index size() const { return kSize == 0 ? size_ : kSize; }
  // Counts on, skipping the fixed bits.
  Index next(Index first) const { return ((first | fixed_) + 1) & ~fixed_; }

  Index size_;
  decltype(room_for<Index, kSize>(0)) offsets_;
  Bits fixed_;
  Bits values_;
  bool has_lane_controls_;
  typename A::Choice lanes_;
};

// Calls `f` with the kernel for a matrix on these slots.
template <class Real, class F>
void with_kernel(std::span<const int> slots, const Controls& controls, F f) {
  switch (slots.size()) {
    case 0: return f(MatrixKernel<Real, 1>(slots, controls));
    case 1: return f(MatrixKernel<Real, 2>(slots, controls));
    case 2: return f(MatrixKernel<Real, 4>(slots, controls));
    default: return f(MatrixKernel<Real, 0>(slots, controls));
  }
}

// Exchanges the wire in a slot of the lanes with that in a higher slot.
template <class Real, int kLane = 0>
void swap_lanes(Tile<Real> tile, int lane, int slot) {
  using A = Amplitudes<Real>;
  if constexpr (kLane + 1 < A::kLaneBits) {
    if (lane != kLane) return swap_lanes<Real, kLane + 1>(tile, lane, slot);
  }
  constexpr int kBit = 1 << kLane;
  constexpr auto kZeros = [](int l) { return (l & kBit) == 0 ? l : A::kWidth + l - kBit; };
  constexpr auto kOnes = [](int l) { return (l & kBit) == 0 ? l + kBit : A::kWidth + l; };
  const Bits other = bit(slot - A::kLaneBits);
  for (Index i = 0; i < std::ssize(tile); i = ((i | other) + 1) & ~other) {
    const A a = tile[i];
    const A b = tile[i | other];
    tile[i] = {A::shuffled(a.re, b.re, kZeros), A::shuffled(a.im, b.im, kZeros)};
    tile[i | other] = {A::shuffled(a.re, b.re, kOnes), A::shuffled(a.im, b.im, kOnes)};
  }
}

}  // namespace quantumdyn::circuits
