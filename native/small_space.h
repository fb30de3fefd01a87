// Small systems side by side, one in each lane of a vector.
//
// All drives make one real sparse matrix, which acts on the stack of their inputs. Its pattern is
// shared and its values are each lane's own. It is stored in slices of four rows of equal length
// (sliced ELLPACK), so that a slice's sums stay in registers.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "fit.h"
#include "kronecker.h"
#include "simd.h"
#include "space.h"

namespace quantumdyn {

constexpr int kSlice = 4;

// What is the same for every member, and so is worked out once for all threads.
struct Pattern {
  struct Element {
    Index row;
    Index input;  // drive · rows + column
    auto operator<=>(const Element&) const = default;
  };
  // A term whose values differ between members, with the slot of each element that it visits.
  struct OwnTerm {
    const Term* term;
    std::vector<int> slots;
  };

  Index rows;
  std::vector<int> slice_lengths;
  std::vector<int> inputs;  // for each slot. Those that only fill a slice read input 0
  std::vector<int> row_of_slot;
  std::vector<double> shared_values;
  std::vector<OwnTerm> own_terms;
  std::vector<std::vector<int>> slots_of_drive;
  // For each drive with energies on its diagonal, the slots of each level's -Im and +Im in turn.
  std::vector<std::vector<int>> energy_slots;

  explicit Pattern(const Problem& problem)
      : rows((problem.dimension() + kSlice - 1) / kSlice * kSlice),
        slots_of_drive(problem.drives.size()),
        energy_slots(problem.drives.size()) {
    std::vector<Element> elements;
    std::vector<bool> has_energies(problem.drives.size());
    for_each_element(problem, [&](Index drive, const Term&, Element element, double) {
      elements.push_back(element);
      if (!problem.is_matrix && element.input % rows == (element.row ^ 1)) {
        has_energies[drive] = true;
      }
    });
    const auto for_each_energy = [&](auto visit) {
      for (Index drive = 0; drive < std::ssize(has_energies); ++drive) {
        for (Index row = 0; has_energies[drive] && row < problem.dimension(); ++row) {
          visit(drive, Element{row, drive * rows + (row ^ 1)});
        }
      }
    };
    for_each_energy([&](Index, Element element) { elements.push_back(element); });
    std::ranges::sort(elements);
    elements.erase(std::unique(elements.begin(), elements.end()), elements.end());

    const std::vector<int> slots = lay_out(elements);
    const auto slot_of = [&](Element element) {
      return slots[std::ranges::lower_bound(elements, element) - elements.begin()];
    };
    for_each_energy([&](Index drive, Element e) { energy_slots[drive].push_back(slot_of(e)); });
    shared_values.resize(inputs.size());
    for_each_element(problem, [&](Index, const Term& term, Element element, double value) {
      if (is_shared(term)) {
        shared_values[slot_of(element)] += value;
        return;
      }
      if (own_terms.empty() || own_terms.back().term != &term) own_terms.push_back({&term, {}});
      own_terms.back().slots.push_back(slot_of(element));
    });
  }

 private:
  template <class Visit>
  void for_each_element(const Problem& problem, Visit visit) const {
    for (Index drive = 0; drive < std::ssize(problem.drives); ++drive) {
      for (const Term& term : problem.drives[drive].terms) {
        for_each_real_element(problem, term, 0, [&](Index row, Index column, double value) {
          visit(drive, term, Element{row, drive * rows + column}, value);
        });
      }
    }
  }

  // Gives each of the sorted elements its slot.
  std::vector<int> lay_out(const std::vector<Element>& elements) {
    std::vector<int> lengths(rows);
    for (const Element& element : elements) ++lengths[element.row];
    std::vector<int> next_slot(rows);
    int count = 0;
    for (Index first = 0; first < rows; first += kSlice) {
      slice_lengths.push_back(std::ranges::max(std::span(lengths).subspan(first, kSlice)));
      for (int i = 0; i < kSlice; ++i) next_slot[first + i] = count + i;
      count += kSlice * slice_lengths.back();
    }
    inputs.resize(count);
    row_of_slot.resize(count);
    std::vector<int> slots;
    for (const Element& element : elements) {
      const int slot = std::exchange(next_slot[element.row], next_slot[element.row] + kSlice);
      slots.push_back(slot);
      inputs[slot] = static_cast<int>(element.input);
      row_of_slot[slot] = static_cast<int>(element.row);
      slots_of_drive[element.input / rows].push_back(slot);
    }
    return slots;
  }
};

class SmallSpace {
 public:
  static constexpr int kWidth = kLanes;

  SmallSpace(const Problem& problem, const Pattern& pattern)
      : problem_(problem),
        pattern_(pattern),
        rows_(pattern.rows),
        values_(pattern.inputs.size()),
        scales_(problem.drives.size()),
        vectors_{std::vector<Lanes>(rows_), std::vector<Lanes>(rows_)},
        sum_(rows_),
        inputs_(std::max<Index>(std::ssize(problem.drives), 2) * rows_),
        history_(kSamples * rows_),
        flat_(problem.dimension()) {
    for (int m = 0; m <= kMostTerms; ++m) terms_[m] = &history_[m % kSamples * rows_];
  }

  void assemble(const Members& members) {
    for (std::size_t slot = 0; slot < values_.size(); ++slot) {
      values_[slot] = filled(pattern_.shared_values[slot]);
    }
    for (const Pattern::OwnTerm& own : pattern_.own_terms) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int* slot = own.slots.data();
        for_each_real_element(problem_, *own.term, members[lane],
                              [&](Index, Index, double value) { values_[*slot++][lane] += value; });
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

  Lanes add_term(const Fit& fit, int m, Lanes weight) {
    Lanes* input = inputs_.data();
    for (std::size_t drive = 0; drive < scales_.size(); ++drive, input += rows_) {
      const Lanes* polynomial = fit.polynomials[drive].data();
      const int degree = std::min(fit.degrees[drive], m);
      Index row = 0;
      for (; row + 2 * kSlice <= rows_; row += 2 * kSlice) {
        convolve<2 * kSlice>(polynomial, degree, m, row, input);
      }
      if (row < rows_) convolve<kSlice>(polynomial, degree, m, row, input);
    }

    const Lanes* stack = inputs_.data();
    const Lanes* value = values_.data();
    const int* place = pattern_.inputs.data();
    Lanes* term = terms_[m + 1];
    Lanes* sum = sum_.data();
    std::array<Lanes, 2> squares{};
    for (const int length : pattern_.slice_lengths) {
      std::array<Lanes, kSlice> acted{};
      for (int j = 0; j < length; ++j) {
        for (int i = 0; i < kSlice; ++i) acted[i] += *value++ * stack[*place++];
      }
      for (int i = 0; i < kSlice; ++i) {
        const Lanes y = *term++ = weight * acted[i];
        *sum++ += y;
        squares[i % 2] += y * y;
      }
    }
    return sqrt(squares[0] + squares[1]);
  }

  void finish_series(Vector which, Mask accepted) {
    // The terms were summed apart from the state, so that a small change is rounded only once.
    for (Index i = 0; i < rows_; ++i) vectors_[which][i] += accepted ? sum_[i] : Lanes{};
  }

 private:
  // Σ_j c_j y_{m-j} on some rows. The oldest term comes first, so that the processor can start
  // before the newest is known.
  template <int kCount>
  void convolve(const Lanes* polynomial, int degree, int m, Index row, Lanes* input) const {
    std::array<Lanes, kCount> mixed{};
    for (int j = degree; j >= 0; --j) {
      const Lanes* term = terms_[m - j] + row;
      for (int i = 0; i < kCount; ++i) mixed[i] += polynomial[j] * term[i];
    }
    for (int i = 0; i < kCount; ++i) input[row + i] = mixed[i];
  }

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
    for (std::size_t i = 0; i < slots.size(); ++i) values_[slots[i]] += i % 2 == 0 ? middle : -middle;
    return middle;
  }

  // ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
  Lanes bound(std::size_t drive) {
    const std::span<Lanes> by_row(inputs_.data(), rows_);
    const std::span<Lanes> by_column(inputs_.data() + rows_, rows_);
    std::fill_n(inputs_.begin(), 2 * rows_, Lanes{});
    for (const int slot : pattern_.slots_of_drive[drive]) {
      by_row[pattern_.row_of_slot[slot]] += abs(values_[slot]);
      by_column[pattern_.inputs[slot] - drive * rows_] += abs(values_[slot]);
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
  const Pattern& pattern_;
  Index rows_;
  std::vector<Lanes> values_;
  std::vector<Scale> scales_;
  std::array<std::vector<Lanes>, 2> vectors_;
  std::vector<Lanes> sum_;
  std::vector<Lanes> inputs_;
  std::vector<Lanes> history_;  // a ring of the terms that the next one needs
  std::array<Lanes*, kMostTerms + 1> terms_{};
  std::vector<double> flat_;
};

static_assert(Space<SmallSpace>);

}  // namespace quantumdyn
