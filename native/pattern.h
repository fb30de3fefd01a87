// Where the operators of a small system have elements, as real matrices on a flat state.
//
// They are stored in slices of four rows of equal length (sliced ELLPACK), so that a slice's sums
// stay in registers. It is the same for every member, and is worked out once for all threads.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "kronecker.h"

namespace quantumdyn {

constexpr int kSlice = 4;

struct Pattern {
  struct Element {
    Index drive;
    Index row;
    Index column;
    auto key() const { return std::array{row / kSlice, drive, row, column}; }
    bool operator<(const Element& other) const { return key() < other.key(); }
    bool operator==(const Element&) const = default;
  };
  // One drive's part of a slice. It has `length` slots in each row, with the rows in turn.
  struct Section {
    int drive;
    int length;
  };
  // A term whose values differ between members, with the slot of each element that it visits.
  struct OwnTerm {
    const Term* term;
    std::vector<int> slots;
  };

  Index rows;
  std::vector<int> sections_in_slice;
  std::vector<Section> sections;
  std::vector<int> columns;  // for each slot. One that only fills up its row has the value zero
  std::vector<int> row_of_slot;
  std::vector<double> shared_values;
  std::vector<OwnTerm> own_terms;
  std::vector<std::vector<int>> slots_of_drive;
  // For each drive with energies on its diagonal, the slots of each level's -Im and +Im in turn.
  std::vector<std::vector<int>> energy_slots;

  explicit Pattern(const Problem& problem)
      : rows((problem.dimension() + kSlice - 1) / kSlice * kSlice),
        sections_in_slice(rows / kSlice),
        slots_of_drive(problem.drives.size()),
        energy_slots(problem.drives.size()) {
    std::vector<Element> elements;
    std::vector<bool> has_energies(problem.drives.size());
    for_each_element(problem, [&](const Term&, Element element, double) {
      elements.push_back(element);
      if (!problem.is_matrix && element.column == (element.row ^ 1))
        has_energies[element.drive] = true;
    });
    const auto for_each_energy = [&](auto visit) {
      for (Index drive = 0; drive < std::ssize(has_energies); ++drive) {
        for (Index row = 0; has_energies[drive] && row < problem.dimension(); ++row) {
          visit(Element{drive, row, row ^ 1});
        }
      }
    };
    for_each_energy([&](Element element) { elements.push_back(element); });
    std::sort(elements.begin(), elements.end());
    elements.erase(std::unique(elements.begin(), elements.end()), elements.end());

    const std::vector<int> slots = lay_out(elements);
    const auto slot_of = [&](Element element) {
      return slots[std::lower_bound(elements.begin(), elements.end(), element) - elements.begin()];
    };
    for_each_energy(
        [&](Element element) { energy_slots[element.drive].push_back(slot_of(element)); });
    shared_values.resize(columns.size());
    for_each_element(problem, [&](const Term& term, Element element, double value) {
      if (is_shared(term)) {
        shared_values[slot_of(element)] += value;
        return;
      }
      if (own_terms.empty() || own_terms.back().term != &term) own_terms.push_back({&term, {}});
      own_terms.back().slots.push_back(slot_of(element));
    });
  }

 private:
  static void for_each_element(const Problem& problem,
                               const std::function<void(const Term&, Element, double)>& visit) {
    for (Index drive = 0; drive < std::ssize(problem.drives); ++drive) {
      for (const Term& term : problem.drives[drive].terms) {
        for_each_real_element(problem, term, 0, [&](Index row, Index column, double value) {
          visit(term, {drive, row, column}, value);
        });
      }
    }
  }

  // Gives each of the sorted elements its slot.
  std::vector<int> lay_out(const std::vector<Element>& elements) {
    std::vector<int> slots;
    std::array<int, kSlice> filled{};
    int first_slot = 0;
    for (const Element* previous = nullptr; const Element& element : elements) {
      const Index slice = element.row / kSlice;
      if (previous == nullptr || previous->row / kSlice != slice ||
          previous->drive != element.drive) {
        sections.push_back({static_cast<int>(element.drive), 0});
        ++sections_in_slice[slice];
        filled = {};
        first_slot = static_cast<int>(columns.size());
      }
      previous = &element;
      const int row = static_cast<int>(element.row);
      const int slot = first_slot + kSlice * filled[row % kSlice]++ + row % kSlice;
      sections.back().length = std::ranges::max(filled);
      columns.resize(first_slot + kSlice * sections.back().length);
      row_of_slot.resize(columns.size());
      columns[slot] = static_cast<int>(element.column);
      row_of_slot[slot] = row;
      slots.push_back(slot);
      slots_of_drive[element.drive].push_back(slot);
    }
    return slots;
  }
};

}  // namespace quantumdyn
