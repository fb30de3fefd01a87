// When the small elements of a state are likely to be what is asked for, as under a weak drive.
#pragma once

#include <algorithm>

#include "problem.h"

namespace quantumdyn {

// A part of a state is faint below this share of the whole.
constexpr double kFaint = 1e-3;

// Whether a state lies almost wholly in one level. `population(i)` is never negative.
template <class Population>
bool is_barely_excited(Index levels, const Population& population) {
  double total = 0;
  double largest = 0;
  for (Index i = 0; i < levels; ++i) {
    total += population(i);
    largest = std::max(largest, population(i));
  }
  return largest > (1 - kFaint) * total;
}

}  // namespace quantumdyn
