// The derivatives of what one column saves: its states and its observables. All states are flat.
#pragma once

#include <span>
#include <vector>

#include "../kronecker.h"
#include "variation.h"

namespace quantumdyn {

// Multiplies a ket by exp(i · angle). A matrix has no phase, so its angle is always zero.
inline void turn(std::span<double> y, double angle) {
  if (angle == 0) return;
  const Complex factor{std::cos(angle), std::sin(angle)};
  for (std::size_t i = 0; i < y.size(); i += 2) {
    const Complex turned = factor * Complex{y[i], y[i + 1]};
    y[i] = turned.re;
    y[i + 1] = turned.im;
  }
}

class Saves {
 public:
  Saves(const Problem& problem, const Variation& variation, Index number)
      : problem_(problem),
        variation_(variation),
        member_(number / problem.columns),
        column_(number % problem.columns) {}

  // The initial state, or its tangent.
  void load(const ComplexArray& source, std::span<double> y) const {
    for (Index i = 0; i < problem_.elements(); ++i) {
      const Complex value = source.at(member_, i * problem_.columns + column_);
      if (problem_.is_matrix) {
        y[i] = value.re;
      } else {
        y[2 * i] = value.re;
        y[2 * i + 1] = value.im;
      }
    }
  }

  // The solve's final ket.
  void load_final(std::span<double> y) const {
    for (Index i = 0; i < std::ssize(y); ++i)
      y[i] = variation_.final.at(member_, place(0, i / 2) + i % 2);
  }

  void save_tangent(Index save, std::span<const double> y, std::span<const double> tangent) const {
    const Problem& p = problem_;
    for_each_saved_state(save, [&](const Buffer& buffer, Index row) {
      for (Index i = 0; i < p.elements(); ++i) {
        const Complex value = element(tangent, i);
        buffer.set(member_, place(row, i), value.re);
        buffer.set(member_, place(row, i) + 1, value.im);
      }
    });
    for (const Observable& observable : p.observables) {
      Complex value = measure(observable, observable.terms, y, tangent);
      if (is_quadratic(observable)) value += measure(observable, observable.terms, tangent, y);
      value += measure(observable, variation_.tangent(observable.terms), y, y);
      const Index own = save * p.columns + column_;
      observable.values.set(member_, observable.is_real ? own : 2 * own, value.re);
      if (!observable.is_real) observable.values.set(member_, 2 * own + 1, value.im);
    }
  }

  // Adds to the slope by the state at a save time, and to those by the observables' numbers.
  void pull_back(Index save, std::span<const double> y, std::span<double> slope,
                 const Gradient& gradient) const {
    const Problem& p = problem_;
    for_each_saved_state(save, [&](const Buffer& buffer, Index row) {
      const Array given = as_array(buffer);
      for (Index i = 0; i < p.elements(); ++i) {
        add_element(slope, i,
                    {given.at(member_, place(row, i)), -given.at(member_, place(row, i) + 1)});
      }
    });
    for (const Observable& observable : p.observables) {
      const Array given = as_array(observable.values);
      const Index own = save * p.columns + column_;
      const Complex weight =
          observable.is_real ? Complex{given.at(member_, own), 0}
                             : Complex{given.at(member_, 2 * own), -given.at(member_, 2 * own + 1)};
      if (weight.re == 0 && weight.im == 0) continue;
      for (const Term& term : observable.terms)
        pull_back_term(observable, term, weight, y, slope, gradient);
    }
  }

  // Each column has places of its own in these cotangents, so it writes them itself.
  void pull_back_initial(std::span<const double> slope) const {
    const Problem& p = problem_;
    const auto add = [&](const Array& array, Index i, double value) {
      if (!variation_.moves(array)) return;
      const Buffer& buffer = variation_.changes[variation_.slot_of(array)];
      const Index own = array.start + (i * p.columns + column_) * array.stride;
      buffer.set(member_, own,
                 as_array(buffer).at(member_, own) + sign_of_cotangent(array) * value);
    };
    for (Index i = 0; variation_.moves(p.initial) && i < p.elements(); ++i) {
      add(p.initial.re, i, slope[p.is_matrix ? i : 2 * i]);
      if (!p.is_matrix) add(p.initial.im, i, p.initial.sign_of_im * slope[2 * i + 1]);
    }
  }

 private:
  Index place(Index row, Index i) const {
    return 2 * ((row * problem_.elements() + i) * problem_.columns + column_);
  }

  template <class Visit>
  void for_each_saved_state(Index save, const Visit& visit) const {
    if (problem_.states.size > 0) visit(problem_.states, save);
    if (save == problem_.times.length - 1) visit(problem_.final, 0);
  }

  Index mirrored(Index i) const {
    return i % problem_.levels * problem_.levels + i / problem_.levels;
  }

  // A packed matrix holds the real part as its symmetric part, and the imaginary part as the rest.
  Complex element(std::span<const double> y, Index i) const {
    if (!problem_.is_matrix) return {y[2 * i], y[2 * i + 1]};
    return {(y[i] + y[mirrored(i)]) / 2, (y[i] - y[mirrored(i)]) / 2};
  }

  // The reverse of that.
  void add_element(std::span<double> slope, Index i, Complex value) const {
    if (problem_.is_matrix) {
      slope[i] += (value.re + value.im) / 2;
      slope[mirrored(i)] += (value.re - value.im) / 2;
    } else {
      slope[2 * i] += value.re;
      slope[2 * i + 1] += value.im;
    }
  }

  bool is_quadratic(const Observable& observable) const {
    return !problem_.is_matrix && !observable.is_amplitude;
  }

  // The element of the state that element (i, j) of an observable meets, and what multiplies that.
  Index partner(Index i, Index j) const { return problem_.is_matrix ? j * problem_.levels + i : j; }
  Complex bra(const Observable& observable, std::span<const double> y, Index i) const {
    return is_quadratic(observable) ? element(y, i).conjugate() : Complex{1, 0};
  }

  // What a run of equal elements is multiplied by.
  Complex sum_of_run(const Observable& observable, std::span<const double> left,
                     std::span<const double> right, Index row, Index column, Index length) const {
    Complex sum;
    for (Index i = row, j = column; i < row + length; ++i, ++j) {
      sum += bra(observable, left, i) * element(right, partner(i, j));
    }
    return sum;
  }

  Complex measure(const Observable& observable, const std::vector<Term>& terms,
                  std::span<const double> left, std::span<const double> right) const {
    Complex total;
    for (const Term& term : terms) {
      for_each_run(term.factors, 1, problem_.levels, member_, coefficient_of(term, member_),
                   [&](Index row, Index column, Complex value, Index length) {
                     total += value * sum_of_run(observable, left, right, row, column, length);
                   });
    }
    return total;
  }

  // `weight` is the slope by the observable's value.
  void pull_back_term(const Observable& observable, const Term& term, Complex weight,
                      std::span<const double> y, std::span<double> slope,
                      const Gradient& gradient) const {
    const Complex coefficient = coefficient_of(term, member_);
    for_each_run(term.factors, 1, problem_.levels, member_, coefficient,
                 [&](Index row, Index column, Complex value, Index length) {
                   const Complex own = weight * value.conjugate();
                   for (Index i = row, j = column; i < row + length; ++i, ++j) {
                     add_element(slope, partner(i, j), own * bra(observable, y, i).conjugate());
                     if (is_quadratic(observable))
                       add_element(slope, i, own.conjugate() * element(y, j));
                   }
                 });
    if (!variation_.moves(term)) return;
    const auto slope_of_run = [&](Index row, Index column, Index length) {
      return weight * sum_of_run(observable, y, y, row, column, length).conjugate();
    };
    gradient.add_coefficients(
        term, member_,
        gradient.add_runs(term.factors, 1, problem_.levels, member_, coefficient, slope_of_run));
  }

  const Problem& problem_;
  const Variation& variation_;
  Index member_;
  Index column_;
};

}  // namespace quantumdyn
