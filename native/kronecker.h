// Walk over the elements of a Kronecker product without forming it.
#pragma once

#include <algorithm>
#include <span>

#include "problem.h"

namespace quantumdyn {

inline Complex coefficient_of(const Term& term, Index member) {
  Complex product{1, 0};
  for (const ComplexArray& coefficient : term.coefficients) {
    product = product * coefficient.at(member);
  }
  return product;
}

// Whether every member has the same numbers.
inline bool is_shared(const Term& term) {
  return std::ranges::all_of(term.coefficients, &ComplexArray::is_shared) &&
         std::ranges::all_of(term.factors, [](const Factor& f) { return f.values.is_shared(); });
}

// Which parts of a term's elements can differ from zero, whatever the member.
struct Parts {
  bool re = true;
  bool im = false;

  explicit Parts(const Term& term) {
    for (const ComplexArray& coefficient : term.coefficients) multiply(coefficient);
    for (const Factor& factor : term.factors) multiply(factor.values);
  }

 private:
  void multiply(const ComplexArray& z) {
    const bool has_re = z.re.data != nullptr;
    const bool has_im = z.im.data != nullptr;
    const bool was_re = re;
    re = (was_re && has_re) || (im && has_im);
    im = (was_re && has_im) || (im && has_re);
  }
};

// Calls `visit(row, column, value, length)` for each run of `length` equal elements down a
// diagonal. The product is taken on the axes from `covered` levels in front up to `end`, and `row`
// and `column` are the indices on those that have been passed.
template <class Visit>
void for_each_run(std::span<const Factor> factors, Index covered, Index end, Index member,
                  Complex value, const Visit& visit, Index row = 0, Index column = 0) {
  if (factors.empty()) {
    const Index length = end / covered;
    visit(row * length, column * length, value, length);
    return;
  }
  const Factor& factor = factors.front();
  const Index gap = factor.before / covered;
  const Index length = end / (factor.before * factor.levels);
  for (Index i = 0; i < gap; ++i) {
    for (Index e = 0; e < std::ssize(factor.rows); ++e) {
      const Index next_row = (row * gap + i) * factor.levels + factor.rows[e];
      const Index next_column = (column * gap + i) * factor.levels + factor.columns[e];
      const Complex product = value * factor.values.at(member, e);
      if (factors.size() == 1) {
        visit(next_row * length, next_column * length, product, length);
      } else {
        for_each_run(factors.subspan(1), factor.before * factor.levels, end, member, product, visit,
                     next_row, next_column);
      }
    }
  }
}

// Calls `visit(row, column, value)` for the term as a real matrix on a *flat* state. That holds
// each element of a vector as its two parts in turn, or else a packed matrix row by row. If the
// complex map turns a packed matrix into Z, the packed result is Re Z - (Im Z)ᵀ.
template <class Visit>
void for_each_real_element(const Problem& problem, const Term& term, Index member,
                           const Visit& visit) {
  const Parts parts(term);
  const Index n = problem.levels;
  const auto visit_run = [&](Index first_row, Index first_column, Complex value, Index length) {
    for (Index i = 0; i < length; ++i) {
      const Index row = first_row + i;
      const Index column = first_column + i;
      if (problem.is_matrix) {
        if (parts.re) visit(row, column, value.re);
        if (parts.im) visit(row % n * n + row / n, column, -value.im);
        continue;
      }
      if (parts.re) {
        visit(2 * row, 2 * column, value.re);
        visit(2 * row + 1, 2 * column + 1, value.re);
      }
      if (parts.im) {
        visit(2 * row, 2 * column + 1, -value.im);
        visit(2 * row + 1, 2 * column, value.im);
      }
    }
  };
  for_each_run(term.factors, 1, problem.elements(), member, coefficient_of(term, member),
               visit_run);
}

// About how many real products all the terms of a problem need to act once.
inline double products_in_an_action(const Problem& problem) {
  double count = 0;
  for (const Drive& drive : problem.drives) {
    for (const Term& term : drive.terms) {
      const Parts parts(term);
      double in_a_row = (parts.re ? 1 : 0) + (parts.im ? 1 : 0);
      for (const Factor& factor : term.factors) {
        in_a_row *= static_cast<double>(factor.rows.size()) / static_cast<double>(factor.levels);
      }
      count += in_a_row * static_cast<double>(problem.dimension());
    }
  }
  return count;
}

}  // namespace quantumdyn
