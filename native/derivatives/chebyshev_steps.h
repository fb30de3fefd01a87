// A constant, unitary step of a large system by a Chebyshev series, with its tangent and adjoint.
//
// As in ../chebyshev.h, exp(A) y = Σ a_k φ_k with φ_{k+1} = φ_{k-1} + 2 A φ_k / x. The adjoint of
// that is Clenshaw's recurrence b_k = a_k λ + 2 A† b_{k+1} / x + b_{k+2}, and the slope is a sum
// over ⟨b_k|δA φ_{k-1}⟩. The φ_k are found again downward from the last two, so six states are
// enough.
#pragma once

#include <array>
#include <vector>

#include "../chebyshev.h"
#include "algebra.h"
#include "signal_changes.h"

namespace quantumdyn {

class ChebyshevSteps {
 public:
  ChebyshevSteps(const Setting& setting, Algebra& algebra, const Pacer& pacer)
      : setting_(setting), algebra_(algebra), pacer_(pacer) {}

  // An estimate of the spectral radius saves terms. If it proves too low, the column is begun again
  // with the bound.
  void start(bool may_estimate) {
    may_estimate_ = may_estimate;
    has_misjudged_ = false;
  }
  bool has_misjudged() const { return has_misjudged_; }

  // Before any of the others, in each step. `flat` is scratch memory.
  void prepare(const Stride& stride, std::span<double> flat) {
    const double size = pacer_.fit().size[0];
    is_estimate_ = may_estimate_ && size > 60;
    x_ = is_estimate_ ? std::min(1.04 * estimated_radius(flat), size) : size;
    x_ = std::max(x_, 1.0);
    weights_ = bessel_functions(x_);
    // A change of A changes φ_k by up to k²/x times as much.
    const double tail = kShareOfTruncation * pacer_.allowance(stride.h)[0];
    auto k = static_cast<double>(weights_.size());
    for (double sum = 0; --k > x_ + 2;) {
      sum += 4 * std::abs(weights_.back()) * k * k / x_;
      if (sum > std::max(tail, kRounding)) break;
      weights_.pop_back();
    }
    for (std::size_t i = 1; i < weights_.size(); ++i) weights_[i] *= 2;
  }

  void undo(double* y) {
    States phi(algebra_);
    const double before = squared_norm(y);
    algebra_.copy(y, phi[0]);
    for (int k = 1; k <= last(); ++k) {
      raise(k, -1, phi);
      add_term(k, phi, y);
    }
    judge(phi, before);
  }

  void advance_with_tangent(const SignalChanges& changes, double* y, double* tangent) {
    States phi(algebra_);
    States psi(algebra_);
    const double before = squared_norm(y);
    algebra_.copy(y, phi[0]);
    algebra_.copy(tangent, psi[0]);
    const Fit& fit = pacer_.fit();
    for (int k = 1; k <= last(); ++k) {
      const double* latest = phi[(k - 1) % 2];
      const Lanes factor = filled((k == 1 ? 1 : 2) / x_);
      double* next = psi[k % 2];
      raise(k, 1, psi);
      if (!changes.empty()) {
        inputs_.assign(fit.polynomials.size(), {Lanes{}, latest});
        for (int number = 0; const int d : setting_.moving_signals)
          inputs_[d].weight = factor * changes[number++][0];
        algebra_.act(Setting::kWhole, inputs_, {filled(1), next}, {}, next);
      }
      if (!setting_.moving_operators.empty()) {
        inputs_.clear();
        for (const int d : setting_.moving_operators)
          inputs_.push_back({factor * fit.polynomials[d][0], latest});
        algebra_.act(Setting::kOther, inputs_, {filled(1), next}, {}, next);
      }
      raise(k, 1, phi);
      add_term(k, phi, y);
      add_term(k, psi, tangent);
    }
    judge(phi, before);
    // Only a component outside the estimate can make the tangent's terms outgrow this.
    const double most = 4.0 * last() * last();
    has_misjudged_ |=
        is_estimate_ && !(squared_norm(psi[last() % 2]) <= most * most * squared_norm(tangent));
  }

  // Takes the adjoint state from the end of the step to its start, where the state is `y`.
  void pull_back(const double* y, double*& adjoint, SignalChanges& moments) {
    States phi(algebra_);
    States b(algebra_);
    States acted(algebra_);
    algebra_.copy(y, phi[0]);
    for (int k = 1; k <= last(); ++k) raise(k, 1, phi);
    judge(phi, squared_norm(y));

    const Weighted top{filled(weights_[last()]), adjoint};
    algebra_.combine({&top, 1}, b[last() % 2]);
    for (int k = last(); k > 0; --k) {
      const double factor = (k == 1 ? 1 : 2) / x_;
      const double* lower = phi[(k - 1) % 2];
      for (int number = 0; const int d : setting_.moving_operators) {
        algebra_.add_slopes(number++, {factor * pacer_.fit().polynomials[d][0], b[k % 2]}, lower);
      }
      for (int number = 0; number < std::ssize(moments); ++number) {
        const Weighted input{filled(factor), lower};
        algebra_.act(Setting::kFirstAlone + number, {&input, 1}, {}, {}, acted[0]);
        const Lanes overlap = algebra_.overlap(b[k % 2], acted[0]);
        for (int j = 0; j < kSamples; ++j) moments[number][j] += overlap / (j + 1.0);
      }
      double* next = b[(k - 1) % 2];
      act(-factor, b[k % 2], {filled(1), k < last() ? next : nullptr},
          {filled(weights_[k - 1]), adjoint}, next);
      if (k > 1) act(-2 / x_, lower, {filled(1), phi[k % 2]}, {}, phi[k % 2]);
    }
    const double before = squared_norm(adjoint);
    std::swap(adjoint, b[0]);
    const double drift = std::abs(squared_norm(adjoint) - before);
    has_misjudged_ |= is_estimate_ && drift > std::max(0.1 * pacer_.tol()[0], 1e-12) * before;
  }

 private:
  int last() const { return static_cast<int>(weights_.size()) - 1; }
  double squared_norm(const double* y) { return algebra_.overlap(y, y)[0]; }

  // result = factor · A y + before + more, and its norm.
  double act(double factor, const double* y, const Weighted& before, const Weighted& more,
             double* result) {
    inputs_.clear();
    for (const Polynomial& signal : pacer_.fit().polynomials)
      inputs_.push_back({factor * signal[0], y});
    return algebra_.act(Setting::kWhole, inputs_, before, more, result);
  }

  // Finds φ_k of sign · A, in the place of φ_{k-2}.
  void raise(int k, double sign, States& phi) {
    double* next = phi[k % 2];
    act(sign * (k == 1 ? 1 : 2) / x_, phi[(k - 1) % 2], {filled(1), k == 1 ? nullptr : next}, {},
        next);
  }

  void add_term(int k, States& phi, double* sum) {
    const Weighted so_far{filled(k == 1 ? weights_[0] : 1), sum};
    algebra_.combine(std::array{so_far, Weighted{filled(weights_[k]), phi[k % 2]}}, sum);
  }

  // If x covers the spectrum, no φ_k is longer than the first.
  void judge(States& phi, double before) {
    has_misjudged_ |= is_estimate_ && squared_norm(phi[last() % 2]) > 4 * before;
  }

  double estimated_radius(std::span<double> flat) {
    States u(algebra_);
    const auto start = [&] {
      algebra_.write(u[0], 0, flat);
      return algebra_.norm(u[0]);
    };
    const auto next = [&](int k, double factor, double keep) {
      double* result = u[(k + 1) % 2];
      return act(factor, u[k % 2], {filled(keep), k == 0 ? nullptr : result}, {}, result);
    };
    return spectral_radius(flat, pacer_.fit().size[0], start, next);
  }

  const Setting& setting_;
  Algebra& algebra_;
  const Pacer& pacer_;
  std::vector<Weighted> inputs_;
  std::vector<double> weights_;  // the a_k
  double x_ = 1;
  bool may_estimate_ = true;
  bool is_estimate_ = false;
  bool has_misjudged_ = false;
};

}  // namespace quantumdyn
