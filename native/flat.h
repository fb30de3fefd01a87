// Arithmetic on the flat states of all lanes at once, for the events between two steps.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kronecker.h"
#include "pattern.h"
#include "signals.h"
#include "slice.h"

namespace quantumdyn {

// Flat states in whole vectors: one of each small system in its lane, or one large system along
// them, filled up with zeros. A number that belongs to a large system is the same in every lane.
using Flat = std::vector<Lanes>;

// GCC and Clang let a vector be read as its elements.
inline double* numbers(Flat& y) { return reinterpret_cast<double*>(y.data()); }
inline const double* numbers(const Flat& y) { return reinterpret_cast<const double*>(y.data()); }

inline void put(const Slice& x, Lanes* target) {
  target[0] = x.a;
  target[1] = x.b;
  target[2] = x.c;
  target[3] = x.d;
}

// The lanes `get(0)`, `get(1)`, ..., or for a large system its one number in all of them.
template <bool kIsLarge, class Get>
Lanes of_systems(Get get) {
  return kIsLarge ? filled(get(0)) : lanes_of(get);
}

template <bool kIsLarge>
void set_system(Flat& y, int lane, std::span<const double> state) {
  for (std::size_t i = 0; i < state.size(); ++i)
    numbers(y)[kIsLarge ? i : i * kLanes + lane] = state[i];
}

template <bool kIsLarge>
class FlatAlgebra {
 public:
  explicit FlatAlgebra(const Problem& problem)
      : levels_(problem.levels), dimension_(problem.dimension()), is_matrix_(problem.is_matrix) {}

  static Lanes element(const Flat& y, Index i) { return kIsLarge ? filled(numbers(y)[i]) : y[i]; }

  // Re⟨a|b⟩, of states that fill whole slices.
  static Lanes dot(const Flat& a, const Flat& b) {
    Slice sums;
    for (std::size_t i = 0; i < a.size(); i += kSlice) sums.add(Slice::at(&a[i]), Slice::at(&b[i]));
    const Lanes sum = sums.total();
    return kIsLarge ? filled(sum_of_lanes(sum)) : sum;
  }

  // Im⟨a|b⟩.
  Lanes cross(const Flat& a, const Flat& b) const {
    Lanes plus{};
    Lanes minus{};
    for (Index i = 0; !is_matrix_ && i < dimension_; i += 2) {
      plus += element(a, i) * element(b, i + 1);
      minus += element(a, i + 1) * element(b, i);
    }
    return plus - minus;
  }

  // |⟨a|b⟩|².
  Lanes squared_overlap(const Flat& a, const Flat& b) const {
    const Lanes re = dot(a, b);
    const Lanes im = cross(a, b);
    return re * re + im * im;
  }

  // The squared norm of a vector, or the trace of a matrix. And its derivative along a `slope`.
  Lanes weight(const Flat& y) const { return is_matrix_ ? trace(y) : dot(y, y); }
  Lanes slope_of_weight(const Flat& y, const Flat& slope) const {
    return is_matrix_ ? trace(slope) : 2 * dot(y, slope);
  }
  // The factor that takes a state of this weight to one.
  Lanes normaliser(Lanes weight) const { return 1 / (is_matrix_ ? weight : sqrt(weight)); }

 private:
  Lanes trace(const Flat& y) const {
    Lanes sum{};
    for (Index i = 0; i < levels_; ++i) sum += element(y, i * (levels_ + 1));
    return sum;
  }

  Index levels_;
  Index dimension_;
  bool is_matrix_;
};

// A sum of terms on flat states. Small systems list its elements, and a large one walks over its
// Kronecker products each time, which needs no memory.
template <bool kIsLarge>
class FlatOperator {
 public:
  // An observable acts on the levels, and any other operator on the whole state.
  FlatOperator(const Problem& problem, const std::vector<Term>& terms, bool is_observable)
      : problem_(&problem), terms_(&terms), is_observable_(is_observable) {}

  void assemble(const Members& members) {
    member_ = members[0];
    elements_.clear();
    for (int lane = 0; !kIsLarge && lane < kLanes; ++lane) {
      std::size_t place = 0;
      walk(members[lane], [&](Index row, Index column, double value) {
        if (lane == 0) elements_.push_back({row, column});
        if (lane == 0 && values_.size() == place) values_.emplace_back();
        values_[place++][lane] = value;
      });
    }
  }

  // result += factor · A y
  void add(Lanes factor, const Flat& y, Flat& result) const {
    if constexpr (kIsLarge) {
      const double* source = numbers(y);
      double* target = numbers(result);
      walk(member_, [&, own = factor[0]](Index row, Index column, double value) {
        target[row] += own * value * source[column];
      });
    } else {
      const Lanes* value = values_.data();
      for (const auto [row, column] : elements_) result[row] += factor * *value++ * y[column];
    }
  }

  // The real and the imaginary part of ⟨y|A|y⟩ or tr(Ay).
  std::array<Lanes, 2> expectation(const Flat& y) const {
    if constexpr (kIsLarge) {
      double re = 0;
      double im = 0;
      walk(member_, [&](Index row, Index column, double value) {
        add_expectation(numbers(y), row, column, value, re, im);
      });
      return {filled(re), filled(im)};
    } else {
      Lanes re{};
      Lanes im{};
      const Lanes* value = values_.data();
      for (const auto [row, column] : elements_)
        add_expectation(y.data(), row, column, *value++, re, im);
      return {re, im};
    }
  }

 private:
  // An observable of a matrix is walked as an operator on a vector, whose even columns are its own.
  template <class Number>
  void add_expectation(const Number* y, Index row, Index column, Number value, Number& re,
                       Number& im) const {
    const bool is_odd = row % 2 == 1;
    if (!problem_->is_matrix) {
      re += value * y[column] * y[row];
      im += value * y[column] * (is_odd ? y[row - 1] : -y[row + 1]);
    } else if (column % 2 == 0) {
      const Number direct = y[column / 2 * problem_->levels + row / 2];
      const Number mirrored = y[row / 2 * problem_->levels + column / 2];
      re += value * (is_odd ? mirrored - direct : direct + mirrored) / 2;
      im += value * (is_odd ? direct + mirrored : direct - mirrored) / 2;
    }
  }

  template <class Visit>
  void walk(Index member, const Visit& visit) const {
    Problem on_levels;
    on_levels.levels = problem_->levels;
    for (const Term& term : *terms_) {
      for_each_real_element(is_observable_ ? on_levels : *problem_, term, member, visit);
    }
  }

  const Problem* problem_;
  const std::vector<Term>* terms_;
  bool is_observable_;
  Index member_ = 0;
  std::vector<std::array<Index, 2>> elements_;
  std::vector<Lanes> values_;
};

}  // namespace quantumdyn
