// What a first derivative is taken by, and where its results go.
//
// Forward mode reads the tangents of some inputs, and fills the problem's outputs with theirs.
// Reverse mode reads cotangents from those outputs, and finds the cotangents of the inputs.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "../problem.h"

namespace quantumdyn {

inline Array as_array(const Buffer& buffer) {
  return {.data = buffer.data,
          .length = buffer.size,
          .member_stride = buffer.members == 1 ? 0 : buffer.size,
          .is_single = buffer.type == Type::kSingle};
}

struct Variation {
  bool is_reverse = false;
  bool is_unitary = false;      // whether the motion is known to be so, and can be undone
  std::vector<int> slots;       // for each input, its place among the `changes`, or -1
  std::vector<Buffer> changes;  // the tangents or the cotangents of the inputs that move
  // What the solve gave. Its error is NaN if it failed.
  Array final;
  Array error;

  int slot_of(const Array& array) const { return array.buffer < 0 ? -1 : slots[array.buffer]; }
  bool moves(const Array& array) const { return slot_of(array) >= 0; }
  bool moves(const ComplexArray& z) const { return moves(z.re) || moves(z.im); }
  bool moves(const Term& term) const {
    return std::ranges::any_of(term.coefficients, [&](const auto& z) { return moves(z); }) ||
           std::ranges::any_of(term.factors, [&](const Factor& x) { return moves(x.values); });
  }

  // Zeros for an array that does not move.
  Array tangent(const Array& array) const {
    if (!moves(array)) return {};
    Array result = as_array(changes[slot_of(array)]);
    result.data = static_cast<const char*>(result.data) + array.start * (result.is_single ? 4 : 8);
    result.length = array.length;
    result.stride = array.stride;
    return result;
  }
  ComplexArray tangent(const ComplexArray& z) const {
    return {tangent(z.re), tangent(z.im), z.sign_of_im};
  }

  // By the product rule.
  std::vector<Term> tangent(const std::vector<Term>& terms) const {
    std::vector<Term> result;
    for (Term term : terms) {
      const auto vary = [&](ComplexArray& z) {
        if (!moves(z)) return;
        const ComplexArray own = std::exchange(z, tangent(z));
        result.push_back(term);
        z = own;
      };
      for (ComplexArray& coefficient : term.coefficients) vary(coefficient);
      for (Factor& factor : term.factors) vary(factor.values);
    }
    return result;
  }
};

// JAX's cotangent of a complex number is the conjugate of the slopes by its two parts.
inline double sign_of_cotangent(const Array& array) {
  return array.stride == 2 && array.start % 2 == 1 ? -1 : 1;
}

// One column's sums for the cotangents of the inputs. A slope by a complex number is held as the
// slopes by its two parts.
class Gradient {
 public:
  // The sums of each slot begin at its place in `starts`.
  Gradient(const Variation& variation, const Index* starts, double* sums)
      : variation_(&variation), starts_(starts), sums_(sums) {}

  void add(const Array& array, Index i, double slope) const {
    const int slot = variation_->slot_of(array);
    if (slot < 0) return;
    sums_[starts_[slot] + array.start + i * array.stride] += sign_of_cotangent(array) * slope;
  }
  void add(const ComplexArray& z, Index i, Complex slope) const {
    add(z.re, i, slope.re);
    add(z.im, i, z.sign_of_im * slope.im);
  }

  // The reverse of `for_each_run`. `slope_of_run(row, column, length)` gives the slope by the
  // common value of a run. Returns the slope by `value`.
  template <class Slope>
  Complex add_runs(std::span<const Factor> factors, Index covered, Index end, Index member,
                   Complex value, const Slope& slope_of_run, Index row = 0,
                   Index column = 0) const {
    if (factors.empty()) {
      const Index length = end / covered;
      return slope_of_run(row * length, column * length, length);
    }
    const Factor& factor = factors.front();
    const Index gap = factor.before / covered;
    Complex total;
    for (Index i = 0; i < gap; ++i) {
      for (Index e = 0; e < std::ssize(factor.rows); ++e) {
        const Complex own = factor.values.at(member, e);
        const Complex slope =
            add_runs(factors.subspan(1), factor.before * factor.levels, end, member, value * own,
                     slope_of_run, (row * gap + i) * factor.levels + factor.rows[e],
                     (column * gap + i) * factor.levels + factor.columns[e]);
        add(factor.values, e, value.conjugate() * slope);
        total += own.conjugate() * slope;
      }
    }
    return total;
  }

  // From the slope by the product of a term's coefficients.
  void add_coefficients(const Term& term, Index member, Complex slope) const {
    for (const ComplexArray& coefficient : term.coefficients) {
      Complex own = slope;
      for (const ComplexArray& other : term.coefficients) {
        if (&other != &coefficient) own = own * other.at(member).conjugate();
      }
      add(coefficient, 0, own);
    }
  }

 private:
  const Variation* variation_;
  const Index* starts_;
  double* sums_;
};

// Fills the outputs that the `variation` asks for. It is compiled once for each instruction set.
void differentiate(Problem problem, const Variation& variation);

// The `request` holds whether the mode is reverse, whether the motion is unitary, the number of the
// solve's inputs, and which of them move. The `operands` are those inputs, the solve's final state
// and error, and then the tangents or cotangents. Throws std::invalid_argument unless they fit.
void differentiate(std::span<const std::int32_t> description, std::span<const std::int32_t> request,
                   std::span<const Buffer> operands, std::span<const Buffer> results);

}  // namespace quantumdyn
