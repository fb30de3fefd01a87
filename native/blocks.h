// A matrix that acts along the rows of a large state, cut into blocks that fit the registers.
//
// A block's elements are sorted into *strips*, each of which reads a whole run of the state. For an
// oscillator those are the diagonals, which shift the state. For qubits they are the sets that flip
// the same bits of the index, which permute it. A block takes whichever kind it has fewer of.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "simd.h"
#include "sparse.h"

namespace quantumdyn {

// Enough independent sums to keep two multiply-add units busy.
constexpr int kBlockVectors = 8;
constexpr Index kBlock = Index{kBlockVectors} * kLanes;

struct Block {
  // Element i of the block gains the state's element `start + (i ^ flip)`, times its weight.
  struct Strip {
    std::int32_t start;
    std::int32_t flip;
    double weight;  // that of every element, in a uniform strip
  };
  // An element whose strip would be nearly empty.
  struct Stray {
    std::int32_t target;
    std::int32_t source;
    double weight;
  };

  std::vector<Strip> uniform;
  std::vector<Strip> varying;
  std::vector<Lanes> weights;  // for each of those, a block's worth
  std::vector<Stray> strays;
  bool flips = false;

  // In vector loads, roughly.
  Index cost() const {
    return kBlockVectors * (std::ssize(uniform) + 2 * std::ssize(varying)) + 3 * std::ssize(strays);
  }
};

// One part of the rows of `matrix` from `first` on. `numbers` has a -1 for each strip that may be.
inline Block make_block(const Sparse& matrix, bool imaginary, Index first, bool flips,
                        std::vector<int>& numbers) {
  struct Found {
    Index key;
    std::vector<Block::Stray> elements;
  };
  std::vector<Found> found;
  const Index width = std::min(kBlock, matrix.size() - first);
  for (Index i = 0; i < width; ++i) {
    for (const auto& [column, value] : matrix.row(first + i)) {
      const double weight = part_of(value, imaginary);
      if (weight == 0) continue;
      const Index key = flips ? column ^ i : column - i + kBlock;
      if (numbers[key] < 0) {
        numbers[key] = static_cast<int>(found.size());
        found.push_back({key, {}});
      }
      found[numbers[key]].elements.push_back(
          {static_cast<std::int32_t>(i), static_cast<std::int32_t>(column), weight});
    }
  }

  Block block;
  block.flips = flips;
  for (const auto& [key, elements] : found) {
    numbers[key] = -1;
    const Index flip = flips ? key % kBlock : 0;
    const Block::Strip strip{static_cast<std::int32_t>(flips ? key - flip : key - kBlock),
                             static_cast<std::int32_t>(flip), elements[0].weight};
    if (std::ranges::count(elements, strip.weight, &Block::Stray::weight) == kBlock) {
      block.uniform.push_back(strip);
    } else if (2 * Index{kLanes} * std::ssize(elements) < width) {
      block.strays.insert(block.strays.end(), elements.begin(), elements.end());
    } else {
      block.varying.push_back(strip);
      block.weights.resize(block.weights.size() + kBlockVectors);
      const std::span<Lanes> own = std::span(block.weights).last(kBlockVectors);
      for (const Block::Stray& x : elements) own[x.target / kLanes][x.target % kLanes] = x.weight;
    }
  }
  return block;
}

inline std::vector<Block> make_blocks(const Sparse& matrix, bool imaginary) {
  std::vector<Block> blocks;
  std::vector<int> numbers(matrix.size() + 2 * kBlock, -1);
  for (Index first = 0; first < matrix.size(); first += kBlock) {
    blocks.push_back(make_block(matrix, imaginary, first, false, numbers));
    if (matrix.size() % kBlock != 0 || blocks.back().varying.empty()) continue;
    Block flipped = make_block(matrix, imaginary, first, true, numbers);
    if (flipped.cost() <= blocks.back().cost()) blocks.back() = std::move(flipped);
  }
  return blocks;
}

// The running sums of a block, or of the first `kCount` vectors of the last one in a row. They are
// a chain of members and no array, since compilers keep an array in memory.
template <int kCount>
struct Sums {
  Sums<kCount - 1> earlier;
  Lanes last{};

  // Calls `f(sum, i)` for each vector i.
  template <class F>
  [[gnu::always_inline]] void each(const F& f) {
    earlier.each(f);
    f(last, Index{kCount - 1});
  }

  [[gnu::always_inline]] void add(double factor, const double* x) {
    each([&](Lanes& sum, Index i) { sum += factor * load(x + i * kLanes); });
  }

  [[gnu::always_inline]] void add(double factor, const double* weights, const double* x) {
    each([&](Lanes& sum, Index i) {
      sum += factor * load(weights + i * kLanes) * load(x + i * kLanes);
    });
  }

  [[gnu::always_inline]] void add(double factor, double common, const double* weights,
                                  const double* x) {
    each([&](Lanes& sum, Index i) {
      sum += factor * (common + load(weights + i * kLanes)) * load(x + i * kLanes);
    });
  }

  [[gnu::always_inline]] void add(double factor, const Block& block, const double* row) {
    if (kCount == kBlockVectors && block.flips) {
      add_flipped(factor, block, row);
    } else {
      for (const Block::Strip& strip : block.uniform) add(factor * strip.weight, row + strip.start);
      const Lanes* weights = block.weights.data();
      for (const Block::Strip& strip : block.varying) {
        add(factor, reinterpret_cast<const double*>(weights), row + strip.start);
        weights += kBlockVectors;
      }
    }
    if (block.strays.empty()) return;
    std::array<double, kBlock> gathered{};
    for (const Block::Stray& x : block.strays) gathered[x.target] += x.weight * row[x.source];
    add(factor, gathered.data());
  }

  [[gnu::always_inline]] void store_at(double* target) {
    each([&](Lanes& sum, Index i) { store(target + i * kLanes, sum); });
  }

 private:
  [[gnu::always_inline]] void add_flipped(double factor, const Block& block, const double* row) {
    for (const Block::Strip& strip : block.uniform) {
      const double weight = factor * strip.weight;
      add_strip(strip, row, [&](Index) { return weight; });
    }
    const Lanes* weights = block.weights.data();
    for (const Block::Strip& strip : block.varying) {
      add_strip(strip, row, [&](Index i) { return factor * weights[i]; });
      weights += kBlockVectors;
    }
  }

  // The high bits of a flip choose the vector. The low ones permute its lanes, which takes a
  // different instruction for each value.
  template <int kFlip = 0, class Weight>
  [[gnu::always_inline]] void add_strip(Block::Strip strip, const double* row,
                                        const Weight& weight) {
    if constexpr (kFlip + 1 < kLanes) {
      if ((strip.flip & (kLanes - 1)) != kFlip) {
        add_strip<kFlip + 1>(strip, row, weight);
        return;
      }
    }
    const double* run = row + strip.start;
    const Index high = strip.flip - kFlip;
    each([&](Lanes& sum, Index i) {
      const Lanes x = load(run + ((i * kLanes) ^ high));
      sum += weight(i) * lanes_of([&](int lane) { return x[lane ^ kFlip]; });
    });
  }
};

template <>
struct Sums<0> {
  template <class F>
  void each(const F& /*f*/) {}
};

// Calls `f.operator()<kCount>(column)` for each block from `first` to `end`. Only the last is
// narrow.
template <int kCount = kBlockVectors, class F>
void for_each_block(Index first, Index end, const F& f) {
  constexpr Index kWidth = Index{kCount} * kLanes;
  for (; first + kWidth <= end; first += kWidth) f.template operator()<kCount>(first);
  if constexpr (kCount > 1) {
    if (first < end) for_each_block<kCount - 1>(first, end, f);
  }
}

}  // namespace quantumdyn
