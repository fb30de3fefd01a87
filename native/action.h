// The action of a real operator on a large state, with vectors along its rows.
//
// The state is held as a matrix Y, whose row index is that of the first tensor factors. Every
// Kronecker product is then Y → A Y Bᵀ, with A and B of about the square root of the full size. An
// element of A picks a row of Y, along which B acts. So a block of the result is a sum of runs of
// the state, which is gathered in registers.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "blocks.h"
#include "diagonal.h"
#include "simd.h"
#include "sparse.h"

namespace quantumdyn {

// What an operator acts on, and the number that it is multiplied by.
struct Input {
  const double* state;
  double factor;
};

// Part of a row of the result, from the start of a block.
struct Tile {
  Index row;
  Index first;
  Index end;
  // The thread's own memory: a row, and a tile.
  double* spare_row;
  double* spare_tile;
};

// What becomes of an action's result: term = result + keep · before, and
// sum = kept · so_far + weight · term. All are whole planes, and `before` may be null. Without a
// `sum`, the term takes kept · so_far too, unless that is null.
struct Update {
  double* term;
  const double* before;
  double keep;
  double* sum;
  const double* so_far;
  double kept;
  double weight;
};

// Σ_d factor_d · A_d state_d, for real operators A_d.
class Action {
 public:
  // Rows of the state have `length` numbers, a multiple of a vector, and start `stride` apart.
  Action(Index rows, Index length, Index stride) : rows_(rows), length_(length), stride_(stride) {}

  // In vector loads, roughly. It is zero only if there is nothing to do.
  Index cost() const { return cost_; }

  void add_diagonal(int input, Diagonal diagonal) {
    diagonals_.push_back({input, std::move(diagonal)});
    cost_ += 2 * std::ssize(rows_) * length_ / kLanes;
  }

  // sign · A ⊗ B, with one part of each. A null matrix is the identity.
  void add_product(int input, double sign, const Sparse* a, bool imaginary_a, const Sparse* b,
                   bool imaginary_b) {
    const Block* blocks = nullptr;
    Index cost_of_a_row = length_ / kLanes;
    if (b != nullptr) {
      blocks = blocks_.emplace_back(make_blocks(*b, imaginary_b)).data();
      cost_of_a_row = 0;
      for (const Block& block : blocks_.back()) cost_of_a_row += block.cost();
    }
    std::vector<Source> sources;
    for (Index i = 0; i < std::ssize(rows_); ++i) {
      sources.clear();
      const Sparse::Element one{i, {1, 0}};
      for (const auto& [column, value] : a == nullptr ? std::span(&one, 1) : a->row(i)) {
        const double weight = sign * part_of(value, imaginary_a);
        if (weight != 0) sources.push_back({column * stride_, weight, input, blocks});
      }
      Row& row = rows_[i];
      if (blocks != nullptr && sources.size() > 2) {
        row.mixtures.push_back(sources);
        cost_ += cost_of_a_row + std::ssize(sources) * length_ / kLanes;
      } else {
        std::vector<Source>& list = blocks == nullptr ? row.whole : row.by_blocks;
        list.insert(list.end(), sources.begin(), sources.end());
        cost_ += cost_of_a_row * std::ssize(sources);
      }
    }
  }

  // Returns the squares of the new term.
  Lanes apply(const Tile& tile, const Input* inputs, const Update& update) const {
    const Row& row = rows_[tile.row];
    // Where both A and B are wide, as for a dense jump, the rows are mixed before B acts once.
    const double* mixed_so_far = nullptr;
    for (const std::vector<Source>& mixture : row.mixtures) {
      const Tile whole_row{tile.row, 0, length_, nullptr, tile.spare_row};
      gather({nullptr, {}, mixture, {}}, whole_row, inputs, nullptr);
      const Source mixed{0, 1, 0, mixture[0].blocks};
      const Input spare{tile.spare_row, 1};
      gather({mixed_so_far, {}, {}, {&mixed, 1}}, tile, &spare, nullptr);
      mixed_so_far = tile.spare_tile;
    }
    return gather({mixed_so_far, diagonals_, row.whole, row.by_blocks}, tile, inputs, &update);
  }

 private:
  // A row of the state that goes into a row of the result.
  struct Source {
    Index start;
    double weight;
    int input;
    const Block* blocks;
  };
  struct Row {
    std::vector<Source> whole;  // with the identity for B
    std::vector<Source> by_blocks;
    std::vector<std::vector<Source>> mixtures;
  };
  struct DiagonalTerm {
    int input;
    Diagonal diagonal;
  };
  struct Parts {
    const double* tile;  // to start from, if any
    std::span<const DiagonalTerm> diagonals;
    std::span<const Source> whole;
    std::span<const Source> by_blocks;
  };

  // Nearly all the time of a large solve is spent here. Without an update it fills the spare tile.
  [[gnu::noinline, gnu::flatten]] Lanes gather(const Parts& parts, const Tile& tile,
                                               const Input* inputs, const Update* update) const {
    const Index own_row = tile.row * stride_;
    Lanes squares{};
    for_each_block(tile.first, tile.end, [&]<int kCount>(Index column) {
      Sums<kCount> sums;
      if (parts.tile != nullptr) sums.add(1, parts.tile + (column - tile.first));
      for (const auto& [input, diagonal] : parts.diagonals) {
        const auto [state, factor] = inputs[input];
        sums.add(factor, diagonal.of_row(tile.row), diagonal.along_row(tile.row) + column,
                 state + own_row + column);
      }
      for (const Source& x : parts.whole) {
        const auto [state, factor] = inputs[x.input];
        sums.add(factor * x.weight, state + x.start + column);
      }
      for (const Source& x : parts.by_blocks) {
        const auto [state, factor] = inputs[x.input];
        sums.add(factor * x.weight, x.blocks[static_cast<std::size_t>(column) / kBlock],
                 state + x.start);
      }
      if (update == nullptr) {
        sums.store_at(tile.spare_tile + (column - tile.first));
        return;
      }
      const Update own = *update;
      const Index start = own_row + column;
      if (own.before != nullptr) sums.add(own.keep, own.before + start);
      if (own.sum != nullptr) {
        sums.each([&](Lanes term, Index i) {
          const Index place = start + i * kLanes;
          store(own.sum + place, own.kept * load(own.so_far + place) + own.weight * term);
        });
      } else if (own.so_far != nullptr) {
        sums.add(own.kept, own.so_far + start);
      }
      std::array<Lanes, 2> halves{};
      sums.each([&](Lanes term, Index i) {
        store(own.term + start + i * kLanes, term);
        halves[i % 2] += term * term;
      });
      squares += halves[0] + halves[1];
    });
    return squares;
  }

  std::vector<Row> rows_;
  Index length_;
  Index stride_;
  std::vector<DiagonalTerm> diagonals_;
  std::deque<std::vector<Block>> blocks_;
  Index cost_ = 0;
};

}  // namespace quantumdyn
