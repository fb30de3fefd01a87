// A step by Taylor series, with its tangent.
//
// As in ../taylor.h, y' = Σ_j A_j sʲ y has the terms (m + 1) y_{m+1} = Σ_j A_j y_{m-j}. The tangent
// obeys the same recurrence, with δA y as a source.
#pragma once

#include <array>
#include <vector>

#include "series.h"
#include "signal_changes.h"

namespace quantumdyn {

class TaylorTangent {
 public:
  TaylorTangent(const Setting& setting, Algebra& algebra, Pacer& pacer)
      : mixer_(setting, algebra),
        y_(setting, algebra, pacer),
        setting_(setting),
        algebra_(algebra),
        inputs_(setting.problem.drives.size()),
        ring_(algebra) {}

  // It leaves the lanes alone that take no Taylor step.
  void advance(const Stride& stride, const SignalChanges& changes, double* y, double* tangent) {
    if (!any(stride.is_taylor())) return;
    y_.expand_forward(stride, y);
    const SeriesPlan& plan = y_.plan;
    const int extra_terms = setting_.extra_terms();
    const int ring = plan.degree() + 2;
    const auto v = [&](int m) { return ring_[m % ring]; };
    algebra_.copy(tangent, v(0));
    std::vector<double> norms{plan.ends_early() ? algebra_.norm(tangent) : 0};
    for (int m = 0; m < plan.enough_for_any_state() + extra_terms; ++m) {
      const Lanes weight = plan.weight_of(m + 1, extra_terms);
      // The terms of y past its last are zero.
      const int first = std::max(m - y_.last(), 0);
      const auto earlier_y = [&](int j) { return y_.terms()[m - j]; };
      Weighted source;
      if (const auto& moving = setting_.moving_operators; !moving.empty()) {
        for (int number = 0; const int d : moving) {
          mixer_.add(plan.powers()[d], first, std::min(plan.degree(d), m), earlier_y);
          inputs_[number++] = mixer_.mixture(d, weight, y);
        }
        algebra_.act(Setting::kOther, std::span(inputs_).first(moving.size()), {}, {}, v(m + 1));
        source = {filled(1), v(m + 1)};
      }
      for (int d = 0, number = 0; d < std::ssize(inputs_); ++d) {
        mixer_.add(plan.powers()[d], 0, std::min(plan.degree(d), m),
                   [&](int j) { return v(m - j); });
        if (number < std::ssize(changes) && setting_.moving_signals[number] == d) {
          const int degree = setting_.varies(d) ? std::min(kSamples - 1, m) : 0;
          mixer_.add(changes[number++], first, degree, earlier_y);
        }
        inputs_[d] = mixer_.mixture(d, weight, y);
      }
      norms.push_back(algebra_.act(Setting::kWhole, inputs_, source, {}, v(m + 1)));
      algebra_.combine(std::array{Weighted{filled(1), tangent}, Weighted{filled(1), v(m + 1)}},
                       tangent);
      if (m >= y_.last() + extra_terms && plan.may_end(norms, norms[0] + norms[1] / 16)) break;
    }
    y_.sum_into(y);
  }

 private:
  Mixer mixer_;
  PowerSeries y_;
  const Setting& setting_;
  Algebra& algebra_;
  std::vector<Weighted> inputs_;
  States ring_;  // the latest terms of the tangent
};

}  // namespace quantumdyn
