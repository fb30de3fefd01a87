// Small systems side by side, one in each lane of a vector.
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
#include "slice.h"
#include "space.h"

namespace quantumdyn {

class SmallSpace {
 public:
  static constexpr int kWidth = kLanes;

  SmallSpace(const Problem& problem, const Pattern& pattern)
      : pattern_(pattern),
        values_(pattern.columns.size()),
        vectors_{std::vector<Lanes>(pattern.rows), std::vector<Lanes>(pattern.rows)},
        problem_(problem),
        rows_(pattern.rows),
        scales_(problem.drives.size()),
        terms_{std::vector<Lanes>(rows_), std::vector<Lanes>(rows_)},
        sum_(rows_),
        history_(kSamples * pattern.sections.size() + 1),
        flat_(problem.dimension()) {
    by_age_.fill(&history_[(kSamples - 1) * pattern.sections.size()]);
  }

  void assemble(const Members& members) {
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
    }
    for (auto& vector : vectors_) std::ranges::fill(vector, Lanes{});
  }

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

  Lanes start_series(Vector which) {
    Lanes squares{};
    for (Index i = 0; i < rows_; ++i) {
      const Lanes y = terms_[0][i] = vectors_[which][i];
      sum_[i] = Lanes{};
      squares += y * y;
    }
    return sqrt(squares);
  }

  // As Σ_d Σ_j c_dj (A_d y_{m-j}), with the products in brackets kept from the earlier terms.
  template <int kDegree>
  [[gnu::always_inline]] Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    Slice* const newest = &history_[m % std::max(kDegree, 1) * pattern_.sections.size()];
    const Lanes* latest = terms_[m % 2].data();
    Lanes* term = terms_[(m + 1) % 2].data();
    Lanes* sum = sum_.data();
    const Lanes* value = values_.data();
    const int* column = pattern_.columns.data();
    const Pattern::Section* section = pattern_.sections.data();
    const Polynomial* polynomials = fit.polynomials.data();
    const int* degrees = fit.degrees.data();
    const Slice* const* rows = &by_age_[kMostTerms - m];
    Index place = 0;
    Lanes squares{};
    for (const int count : pattern_.sections_in_slice) {
      Slice next;
      for (const auto* end = section + count; section < end; ++section) {
        const Lanes* polynomial = polynomials[section->drive].data();
        Slice acted{value[0] * latest[column[0]], value[1] * latest[column[1]],
                    value[2] * latest[column[2]], value[3] * latest[column[3]]};
        for (int left = section->length; value += kSlice, column += kSlice, --left > 0;) {
          acted.a += value[0] * latest[column[0]];
          acted.b += value[1] * latest[column[1]];
          acted.c += value[2] * latest[column[2]];
          acted.d += value[3] * latest[column[3]];
        }
        if (kDegree > 0 && degrees[section->drive] > 0) {
          // The oldest come first, so that the processor can start before the latest is known.
#pragma GCC unroll 12
          for (int j = kDegree; j > 0; --j) next.add(polynomial[j], rows[j][place]);
          newest[place++].set(acted);
        }
        next.add(polynomial[0], acted);
      }
      const auto finish = [&](Lanes y) {
        *term++ = y *= weight;
        *sum = summed ? *sum + y : *sum;
        ++sum;
        return y;
      };
      const Slice y{finish(next.a), finish(next.b), finish(next.c), finish(next.d)};
      squares += y.squares();
    }
    by_age_[kMostTerms - m] = newest;
    return sqrt(squares);
  }

  void finish_series(Vector which, Mask accepted) {
    // The terms were summed apart from the state, so that a small change is rounded only once.
    for (Index i = 0; i < rows_; ++i) vectors_[which][i] += accepted ? sum_[i] : Lanes{};
  }

 protected:
  const Pattern& pattern_;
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

  // ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
  Lanes bound(std::size_t drive) {
    auto& [by_row, by_column] = terms_;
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
  Index rows_;
  std::vector<Scale> scales_;
  std::array<std::vector<Lanes>, 2> terms_;
  std::vector<Lanes> sum_;
  // Each row has the varying sections' products with one term. The first rows are a ring, and the
  // last stays zero. `by_age_` points to them from the latest term down, and past y_0 to the zeros.
  std::vector<Slice> history_;
  std::array<const Slice*, kMostTerms + kSamples> by_age_{};
  std::vector<double> flat_;
};

static_assert(Space<SmallSpace>);

}  // namespace quantumdyn
