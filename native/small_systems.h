// Small systems side by side, one in each lane of a vector: their operators and their states.
//
// They share the pattern of their operators, and each lane has its own values.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "fit.h"
#include "kronecker.h"
#include "pattern.h"
#include "simd.h"
#include "space.h"

namespace quantumdyn {

class SmallSystems {
 public:
  static constexpr int kWidth = kLanes;

  const std::vector<Scale>& scales() const { return scales_; }
  std::span<double> flat() { return flat_; }

  std::span<double> read(Vector which, int lane) {
    const std::vector<Lanes>& vector = vectors_[which];
    for (std::size_t i = 0; i < flat_.size(); ++i) flat_[i] = vector[i][lane];
    return flat_;
  }

  void write(Vector which, int lane) {
    std::vector<Lanes>& vector = vectors_[which];
    for (std::size_t i = 0; i < flat_.size(); ++i) vector[i][lane] = flat_[i];
  }

 protected:
  SmallSystems(const Problem& problem, const Pattern& pattern)
      : pattern_(pattern),
        rows_(pattern.rows),
        values_(pattern.columns.size()),
        vectors_{std::vector<Lanes>(rows_), std::vector<Lanes>(rows_)},
        problem_(problem),
        scales_(problem.drives.size()),
        flat_(problem.dimension()) {}

  // The operators of these members, and vectors of zeros.
  void build(const Members& members) {
    for (std::size_t slot = 0; slot < values_.size(); ++slot) {
      values_[slot] = filled(pattern_.shared_values[slot]);
    }
    for (const Pattern::OwnTerm& own : pattern_.own_terms) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int* slot = own.slots.data();
        for_each_real_element(problem_, *own.term, members[lane], [&](Index, Index, double value) {
          Lanes& target = values_[*slot++];
          target[lane] += value;
        });
      }
    }
    for (std::size_t drive = 0; drive < scales_.size(); ++drive) {
      scales_[drive].shift = centre(pattern_.energy_slots[drive]);
      scales_[drive].bound = bound(drive);
      scales_[drive].decay = decay(drive);
    }
    for (auto& vector : vectors_) std::ranges::fill(vector, Lanes{});
  }

  const Pattern& pattern_;
  Index rows_;
  std::vector<Lanes> values_;
  std::array<std::vector<Lanes>, 2> vectors_;

 private:
  // Takes out the middle of the imaginary diagonal, which only turns the phase, and returns it.
  Lanes centre(const std::vector<int>& slots) {
    if (slots.empty()) return Lanes{};
    Lanes lowest = values_[slots[1]];
    Lanes highest = lowest;
    for (std::size_t i = 1; i < slots.size(); i += 2) {
      lowest = min(lowest, values_[slots[i]]);
      highest = max(highest, values_[slots[i]]);
    }
    const Lanes middle = lowest / 2 + highest / 2;
    for (std::size_t i = 0; i < slots.size(); ++i)
      values_[slots[i]] += i % 2 == 0 ? middle : -middle;
    return middle;
  }

  Lanes decay(std::size_t drive) const {
    Lanes largest{};
    for (const int slot : pattern_.slots_of_drive[drive]) {
      if (pattern_.row_of_slot[slot] == pattern_.columns[slot])
        largest = max(largest, abs(values_[slot]));
    }
    return largest;
  }

  // ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
  Lanes bound(std::size_t drive) {
    auto& [by_row, by_column] = vectors_;
    std::ranges::fill(by_row, Lanes{});
    std::ranges::fill(by_column, Lanes{});
    for (const int slot : pattern_.slots_of_drive[drive]) {
      by_row[pattern_.row_of_slot[slot]] += abs(values_[slot]);
      by_column[pattern_.columns[slot]] += abs(values_[slot]);
    }
    Lanes in_a_row{};
    Lanes in_a_column{};
    for (Index i = 0; i < rows_; ++i) {
      in_a_row = max(in_a_row, by_row[i]);
      in_a_column = max(in_a_column, by_column[i]);
    }
    return sqrt(in_a_row) * sqrt(in_a_column);
  }

  const Problem& problem_;
  std::vector<Scale> scales_;
  std::vector<double> flat_;
};

}  // namespace quantumdyn
