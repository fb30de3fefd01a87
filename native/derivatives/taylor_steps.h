// A step by Taylor series, with its tangent and its adjoint.
//
// As in ../taylor.h, y' = Σ_j A_j sʲ y has the terms (m + 1) y_{m+1} = Σ_j A_j y_{m-j}. The tangent
// obeys the same recurrence, with δA y as a source.
//
// In reverse, the slope is ∫ ⟨λ(s)|δA(s) y(s)⟩ ds, so the y_m meet the moments u_k = ∫ sᵏ λ(s) ds
// of the adjoint state. Integration by parts gives (k + 1) u_k = λ(1) + Σ_j A_j† u_{k+j+1}, which
// runs downward from moments that are negligible, and ends with λ(0) in place of 0 · u_{-1}. That
// needs as many terms as the fastest state would. A large system seldom holds such a state, so
// there λ has a series of its own, which ends as soon as it can and is then integrated.
#pragma once

#include <array>
#include <vector>

#include "series.h"
#include "signal_changes.h"

namespace quantumdyn {

// Each step leaves the lanes alone that take no Taylor step.
class TaylorSteps {
 public:
  TaylorSteps(const Setting& setting, Algebra& algebra, Pacer& pacer)
      : mixer_(setting, algebra),
        y_(setting, algebra, pacer, mixer_),
        adjoint_(setting, algebra, pacer, mixer_),
        setting_(setting),
        algebra_(algebra),
        inputs_(setting.problem.drives.size()),
        ring_(algebra),
        acted_(algebra),
        extra_terms_(setting.has_varying_change ? kSamples - 1 : 0) {}

  // From the start of the step to its end, or the other way.
  void move(const Stride& stride, Direction direction, double* y) {
    if (!any(stride.is_taylor())) return;
    y_.expand(stride, Setting::kWhole, direction, y);
    y_.sum_into(y);
  }

  void advance_with_tangent(const Stride& stride, const SignalChanges& changes, double* y,
                            double* tangent) {
    if (!any(stride.is_taylor())) return;
    y_.expand(stride, Setting::kWhole, Direction::kForward, y);
    const int ring = y_.degree() + 2;
    const auto v = [&](int m) { return ring_[m % ring]; };
    algebra_.copy(tangent, v(0));
    std::vector<double> norms{y_.ends_early() ? algebra_.norm(tangent) : 0};
    for (int m = 0; m < y_.enough_for_any_state() + extra_terms_; ++m) {
      const Lanes weight = y_.weight_of(m + 1, extra_terms_);
      // The terms of y past its last are zero.
      const int first = std::max(m - y_.last(), 0);
      const auto earlier_y = [&](int j) { return y_.term(m - j); };
      Weighted source;
      if (const auto& moving = setting_.moving_operators; !moving.empty()) {
        for (int number = 0; const int d : moving) {
          mixer_.add(y_.powers(d), first, std::min(y_.degree(d), m), earlier_y);
          inputs_[number++] = mixer_.mixture(d, weight, y);
        }
        algebra_.act(Setting::kOther, std::span(inputs_).first(moving.size()), {}, {}, v(m + 1));
        source = {filled(1), v(m + 1)};
      }
      for (int d = 0, number = 0; d < std::ssize(inputs_); ++d) {
        mixer_.add(y_.powers(d), 0, std::min(y_.degree(d), m), [&](int j) { return v(m - j); });
        if (number < std::ssize(changes) && setting_.moving_signals[number] == d) {
          const int degree = setting_.varies(d) ? std::min(kSamples - 1, m) : 0;
          mixer_.add(changes[number++], first, degree, earlier_y);
        }
        inputs_[d] = mixer_.mixture(d, weight, y);
      }
      norms.push_back(algebra_.act(Setting::kWhole, inputs_, source, {}, v(m + 1)));
      algebra_.combine(std::array{Weighted{filled(1), tangent}, Weighted{filled(1), v(m + 1)}},
                       tangent);
      if (m >= y_.last() + extra_terms_ && y_.may_end(norms, norms[0] + norms[1] / 16)) break;
    }
    y_.sum_into(y);
  }

  // Takes the adjoint state from the end of the step to its start, where the state is `y`.
  void pull_back(const Stride& stride, const double* y, double*& adjoint, SignalChanges& moments) {
    if (!any(stride.is_taylor())) return;
    y_.expand(stride, Setting::kWhole, Direction::kForward, y);
    const bool has_a_series = y_.ends_early();
    const bool is_unitary = setting_.variation.is_unitary;
    const int generator = is_unitary ? Setting::kWhole : Setting::kOther;
    if (has_a_series)
      adjoint_.expand(stride, generator, is_unitary ? Direction::kBackward : Direction::kAdjoint,
                      adjoint);
    const int count = y_.last() + extra_terms_ + (has_a_series ? 1 : 0);
    const int reach = extra_terms_ > 0 ? extra_terms_ : y_.degree();
    const auto u = [&](int k) -> double*& { return ring_[(k + 1) % (reach + 2)]; };
    if (!has_a_series) {
      const Weighted last{y_.weight_of(count, extra_terms_), adjoint};
      algebra_.combine({&last, 1}, u(count - 1));
    }
    std::array<const double*, kSamples> later{};
    for (int k = count - 1; k >= 0; --k) {
      if (has_a_series) adjoint_.integrate_into(k, u(k));
      const int highest = std::min(count - 1 - k, reach);
      for (int j = highest; j > 0; --j) later[j] = later[j - 1];
      later[0] = u(k);
      const auto mix = [&](int d) {
        mixer_.add(y_.powers(d), 0, std::min(y_.degree(d), highest),
                   [&](int j) { return later[j]; });
        inputs_[d] = mixer_.mixture(d, filled(1), y);
      };
      if (has_a_series) {
        std::ranges::for_each(setting_.moving_operators, mix);
      } else {
        for (int d = 0; d < std::ssize(inputs_); ++d) mix(d);
      }
      if (k <= y_.last()) add_slopes(y_.term(k), std::span(later).first(highest + 1), moments);
      if (has_a_series) continue;
      const Lanes weight = k == 0 ? filled(1) : y_.weight_of(k, extra_terms_);
      for (Weighted& input : inputs_) input.weight *= is_unitary ? -weight : weight;
      algebra_.act(generator, inputs_, {weight, adjoint}, {}, u(k - 1));
    }
    if (has_a_series) {
      adjoint_.sum_into(adjoint);
    } else {
      std::swap(adjoint, u(-1));
    }
  }

 private:
  // Of one term of y, with the moments of the adjoint state from the same order on.
  void add_slopes(const double* term, std::span<const double* const> later,
                  SignalChanges& moments) {
    for (int number = 0; const int d : setting_.moving_operators) {
      algebra_.add_slopes(number++, inputs_[d], term);
    }
    const Weighted input{filled(1), term};
    for (int number = 0; const int d : setting_.moving_signals) {
      algebra_.act(Setting::kFirstAlone + number, {&input, 1}, {}, {}, acted_[0]);
      algebra_.add_overlaps(acted_[0], setting_.varies(d) ? later : later.first(1),
                            moments[number++].data());
    }
  }

  Mixer mixer_;
  PowerSeries y_;
  PowerSeries adjoint_;
  const Setting& setting_;
  Algebra& algebra_;
  std::vector<Weighted> inputs_;
  States ring_;  // the latest terms of a tangent, or moments of an adjoint state
  States acted_;
  // A change of degree 11 reaches that many terms further.
  int extra_terms_;
};

}  // namespace quantumdyn
