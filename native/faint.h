// When the small elements of a state are likely to be what is asked for, as under a weak drive.
#pragma once

#include <algorithm>

#include "kronecker.h"
#include "problem.h"

namespace quantumdyn {

// A part of a state is faint below this share of the whole.
constexpr double kFaint = 1e-3;

// The sum and the largest of a state's populations.
struct Populations {
  double total = 0;
  double largest = 0;

  // `population(i)` is never negative.
  template <class Population>
  Populations(Index levels, const Population& population) {
    for (Index i = 0; i < levels; ++i) {
      total += population(i);
      largest = std::max(largest, population(i));
    }
  }

  // Whether the state lies almost wholly in one level.
  bool is_barely_excited() const { return largest > (1 - kFaint) * total; }
};

struct Element {
  Index row;
  Index column;
};
constexpr Element kNoElement{-1, -1};

// The first of an observable's nonzero elements for which `holds(element)`.
template <class Holds>
Element first_element(const Observable& observable, Index levels, Index member,
                      const Holds& holds) {
  Element found = kNoElement;
  const auto search_run = [&](Index row, Index column, Complex value, Index length) {
    if (value.re == 0 && value.im == 0) return;
    for (Index k = 0; k < length && found.row < 0; ++k) {
      if (holds(Element{row + k, column + k})) found = {row + k, column + k};
    }
  };
  for (const Term& term : observable.terms) {
    if (found.row < 0) for_each_run(term.factors, 1, levels, member, {1, 0}, search_run);
  }
  return found;
}

}  // namespace quantumdyn
