// The action of a real operator on a large state, with vectors along its rows.
//
// The state is held as a matrix Y, whose row index is that of the first tensor factors. Every
// Kronecker product is then Y → A Y Bᵀ, with A and B of about the square root of the full size. An
// element of A picks a row of Y, and a diagonal of B shifts that row and weights it. So a block of
// the result is a sum of shifted runs of the state, which is gathered in registers.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "simd.h"
#include "sparse.h"

namespace quantumdyn {

// Enough independent sums to keep two multiply-add units busy.
constexpr int kBlockVectors = 8;
constexpr Index kBlock = Index{kBlockVectors} * kLanes;

// The part of a matrix B that makes one block of columns, by its diagonals.
struct Block {
  struct Uniform {
    Index shift;
    double weight;
  };
  // An element on a diagonal that is nearly empty.
  struct Stray {
    std::int32_t target;
    std::int32_t source;
    double weight;
  };
  std::vector<Uniform> uniform;
  std::vector<Index> shifts;    // of the other diagonals
  std::vector<double> weights;  // for each of those, a block's worth
  std::vector<Stray> strays;
};

using Blocks = std::vector<Block>;

inline Blocks by_diagonals(const Sparse& matrix, bool imaginary) {
  const Index n = matrix.size();
  Blocks blocks((n + kBlock - 1) / kBlock);
  // For each shift, how many elements the block has on it, and then where their weights start.
  std::vector<Index> counts(2 * n);
  std::vector<Index> places(2 * n);
  for (Index first = 0; first < n; first += kBlock) {
    Block& block = blocks[first / kBlock];
    const Index width = std::min(kBlock, n - first);
    const auto for_each_element = [&](auto visit) {
      for (Index i = 0; i < width; ++i) {
        for (const auto& [column, value] : matrix.row(first + i)) {
          const double weight = part_of(value, imaginary);
          if (weight != 0) visit(i, column - first - i, weight);
        }
      }
    };
    std::vector<Index> shifts;
    for_each_element([&](Index, Index shift, double) {
      if (counts[n + shift]++ == 0) shifts.push_back(shift);
    });
    const auto is_stray = [&](Index shift) { return 2 * Index{kLanes} * counts[n + shift] < width; };
    Index filled_shifts = 0;
    for (const Index shift : shifts) {
      if (!is_stray(shift)) places[n + shift] = kBlock * filled_shifts++;
    }
    std::vector<double> weights(kBlock * filled_shifts);
    for_each_element([&](Index i, Index shift, double weight) {
      if (is_stray(shift)) {
        block.strays.push_back(
            {static_cast<std::int32_t>(i), static_cast<std::int32_t>(first + i + shift), weight});
      } else {
        weights[places[n + shift] + i] = weight;
      }
    });
    for (const Index shift : shifts) {
      if (!is_stray(shift)) {
        const auto own = std::span(weights).subspan(places[n + shift], kBlock);
        if (std::ranges::count(own, own[0]) == kBlock) {
          block.uniform.push_back({shift, own[0]});
        } else {
          block.shifts.push_back(shift);
          block.weights.insert(block.weights.end(), own.begin(), own.end());
        }
      }
      counts[n + shift] = 0;
    }
  }
  return blocks;
}

// What each drive acts on, and the number that it is multiplied by.
struct Input {
  const double* state;
  double factor;
};

// Σ_d factor_d · A_d state_d, for real operators A_d.
class Action {
 public:
  // Rows of the state have `length` numbers, a multiple of a vector, and start `stride` apart.
  Action(Index rows, Index length, Index stride) : rows_(rows), length_(length), stride_(stride) {}

  bool is_empty() const { return is_empty_; }
  // The vector operations that it takes, roughly.
  Index cost() const { return cost_; }

  void add_diagonal(int drive, std::vector<double> diagonal) {
    diagonals_.push_back({drive, std::move(diagonal)});
    count(std::ssize(rows_) * length_ / kLanes);
  }

  // sign · A ⊗ B, with one part of each. A null matrix is the identity.
  void add_product(int drive, double sign, const Sparse* a, bool imaginary_a, const Sparse* b,
                   bool imaginary_b) {
    const Blocks* blocks = nullptr;
    Index per_row = length_ / kLanes;
    if (b != nullptr) {
      blocks = &blocks_.emplace_back(by_diagonals(*b, imaginary_b));
      per_row = 0;
      for (const Block& x : *blocks) {
        per_row += kBlockVectors * (std::ssize(x.uniform) + 2 * std::ssize(x.shifts)) +
                   2 * std::ssize(x.strays);
      }
    }
    std::vector<Source> sources;
    for (Index i = 0; i < std::ssize(rows_); ++i) {
      sources.clear();
      if (a == nullptr) sources.push_back({i * stride_, sign, drive, blocks});
      for (const auto& [column, value] : a == nullptr ? std::span<const Sparse::Element>() : a->row(i)) {
        const double weight = sign * part_of(value, imaginary_a);
        if (weight != 0) sources.push_back({column * stride_, weight, drive, blocks});
      }
      Row& row = rows_[i];
      if (blocks != nullptr && sources.size() > 2) {
        row.mixtures.push_back(sources);
        count(per_row + std::ssize(sources) * length_ / kLanes);
      } else {
        auto& list = blocks == nullptr ? row.whole : row.shifted;
        list.insert(list.end(), sources.begin(), sources.end());
        count(per_row * std::ssize(sources));
      }
    }
  }

  // Where a pass is, and the room that its thread has.
  struct Tile {
    Index row;
    Index first;  // column, at the start of a block
    Index end;
    double* spare_row;
  };

  // Writes or adds the action, times `sign`, to `result`, which starts at the tile's first column.
  // The inputs' states are read from `offset` on.
  void apply(const Tile& tile, const Input* inputs, Index offset, double sign, bool adds,
             double* result) const {
    const Row& row = rows_[tile.row];
    const Context context{inputs, offset, sign};
    for_each_block(tile.first, tile.end, [&]<int kCount>(Index column, Sums<kCount> sums) {
      double* target = result + (column - tile.first);
      if (adds) sums.add(1, target);
      for (const Diagonal& diagonal : diagonals_) {
        const Input& input = inputs[diagonal.drive];
        const Index place = tile.row * stride_ + column;
        sums.add(sign * input.factor, &diagonal.values[place], input.state + offset + place);
      }
      for (const Source& x : row.whole) sums.add(context.weight(x), context.row(x) + column);
      for (const Source& x : row.shifted) {
        sums.add(context.weight(x), (*x.blocks)[column / kBlock], context.row(x), column);
      }
      sums.store_at(target);
    });

    // Where both A and B are wide, as for a dense jump, the rows are mixed before B acts once.
    for (const std::vector<Source>& mixture : row.mixtures) {
      for_each_block(0, length_, [&]<int kCount>(Index column, Sums<kCount> sums) {
        for (const Source& x : mixture) sums.add(context.weight(x), context.row(x) + column);
        sums.store_at(tile.spare_row + column);
      });
      for_each_block(tile.first, tile.end, [&]<int kCount>(Index column, Sums<kCount> sums) {
        sums.add(1, result + (column - tile.first));
        sums.add(1, (*mixture[0].blocks)[column / kBlock], tile.spare_row, column);
        sums.store_at(result + (column - tile.first));
      });
    }
  }

  // A block's worth of running sums.
  template <int kCount>
  struct Sums {
    std::array<Lanes, kCount> lanes{};

    [[gnu::always_inline]] void add(double factor, const double* x) {
      for (Index i = 0; i < kCount; ++i) lanes[i] += factor * load(x + i * kLanes);
    }
    [[gnu::always_inline]] void add(double factor, const double* weights, const double* x) {
      for (Index i = 0; i < kCount; ++i) {
        lanes[i] += factor * load(weights + i * kLanes) * load(x + i * kLanes);
      }
    }
    [[gnu::always_inline]] void add(double factor, const Block& block, const double* row,
                                    Index column) {
      for (const auto& [shift, weight] : block.uniform) add(factor * weight, row + column + shift);
      const double* weights = block.weights.data();
      for (const Index shift : block.shifts) {
        add(factor, weights, row + column + shift);
        weights += kBlock;
      }
      if (block.strays.empty()) return;
      std::array<double, kBlock> gathered{};
      for (const auto& x : block.strays) gathered[x.target] += x.weight * row[x.source];
      add(factor, gathered.data());
    }
    [[gnu::always_inline]] void store_at(double* target) const {
      for (Index i = 0; i < kCount; ++i) store(target + i * kLanes, lanes[i]);
    }
  };

  // Calls `f(column, sums)` with empty sums of each block's width. Only the last may be narrow.
  template <int kCount = kBlockVectors, class F>
  static void for_each_block(Index first, Index end, const F& f) {
    for (; first + Index{kCount} * kLanes <= end; first += Index{kCount} * kLanes) {
      f(first, Sums<kCount>());
    }
    if constexpr (kCount > 1) {
      if (first < end) for_each_block<kCount - 1>(first, end, f);
    }
  }

 private:
  // A row of the state that goes into a row of the result.
  struct Source {
    Index start;
    double weight;
    int drive;
    const Blocks* blocks;
  };
  struct Row {
    std::vector<Source> whole;    // with the identity for B
    std::vector<Source> shifted;  // with another B
    std::vector<std::vector<Source>> mixtures;
  };
  struct Diagonal {
    int drive;
    std::vector<double> values;
  };
  struct Context {
    const Input* inputs;
    Index offset;
    double sign;

    double weight(const Source& x) const { return sign * inputs[x.drive].factor * x.weight; }
    const double* row(const Source& x) const { return inputs[x.drive].state + offset + x.start; }
  };

  void count(Index operations) {
    cost_ += operations;
    is_empty_ = false;
  }

  std::vector<Row> rows_;
  Index length_;
  Index stride_;
  std::vector<Diagonal> diagonals_;
  std::deque<Blocks> blocks_;
  Index cost_ = 0;
  bool is_empty_ = true;
};

}  // namespace quantumdyn
