// When the small elements of a state are likely to be what is asked for, as under a weak drive.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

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

// Judges each flat state by itself: it lies almost wholly in one level, or an observable reads only
// its faint elements.
class FaintParts {
 public:
  explicit FaintParts(const Problem& problem)
      : problem_(problem), witnesses_(problem.observables.size(), kNoElement) {}

  bool are_present(std::span<const double> y) {
    const Populations populations = populations_of(y);
    if (populations.is_barely_excited()) return true;
    for (std::size_t i = 0; i < witnesses_.size(); ++i) {
      if (!reads_something_bright(i, y, populations.total)) return true;
    }
    return false;
  }

  // The smallest elements that matter, as a share of the state, or one if there are no faint parts.
  // Those are the third order of a weak drive, and the largest that each observable reads. One that
  // reads only zeros is kept so by a symmetry.
  double smallest(std::span<const double> y) {
    const Populations populations = populations_of(y);
    double share = 1;
    if (populations.is_barely_excited()) {
      double excited = 0;
      for (Index i = 0; i < problem_.levels; ++i) {
        if (size_of(y, {i, i}) < populations.largest) excited += size_of(y, {i, i});
      }
      share = std::pow(excited / populations.total, 3);
    }
    for (std::size_t i = 0; i < witnesses_.size(); ++i) {
      if (reads_something_bright(i, y, populations.total)) continue;
      double read = 0;
      first_element(problem_.observables[i], problem_.levels, 0, [&](Element element) {
        read = std::max(read, size_of(y, element) / populations.total);
        return false;
      });
      if (read > 0) share = std::min(share, problem_.is_matrix ? read : std::sqrt(read));
    }
    return share;
  }

  // For each observable, the element that last read something bright, and most likely still does.
  std::span<const Element> witnesses() const { return witnesses_; }

 private:
  Populations populations_of(std::span<const double> y) const {
    return {problem_.levels, [&](Index i) { return size_of(y, {i, i}); }};
  }

  bool reads_something_bright(std::size_t number, std::span<const double> y, double total) {
    const double faint = (problem_.is_matrix ? kFaint : kFaint * kFaint) * total;
    const auto is_bright = [&](Element element) { return size_of(y, element) > faint; };
    Element& witness = witnesses_[number];
    if (witness.row >= 0 && is_bright(witness)) return true;
    // Members of a batch have their elements in the same places.
    witness = first_element(problem_.observables[number], problem_.levels, 0, is_bright);
    return witness.row >= 0;
  }

  // Of what an observable's element acts on: about |ρ_ji|, or |ψ_j|².
  double size_of(std::span<const double> y, Element element) const {
    const auto [i, j] = element;
    const Index n = problem_.levels;
    if (problem_.is_matrix) return (std::abs(y[i * n + j]) + std::abs(y[j * n + i])) / 2;
    return y[2 * j] * y[2 * j] + y[2 * j + 1] * y[2 * j + 1];
  }

  const Problem& problem_;
  std::vector<Element> witnesses_;
};

}  // namespace quantumdyn
