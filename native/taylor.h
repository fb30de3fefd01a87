// The Taylor series of the state over a step whose generator is a polynomial in time.
//
// With y' = Σ_j A_j s^j y for s in [0, 1], the terms of y(s) = Σ_m y_m s^m obey
// (m + 1) y_{m+1} = Σ_j A_j y_{m-j}. Ending at y_M leaves in the equation the products A_j y_m that
// would have gone into later terms. Without gain, the integral of that defect bounds the error. So
// the series ends as soon as the state at hand allows, however large the generator is elsewhere.
#pragma once

#include <array>

#include "fit.h"
#include "space.h"

namespace quantumdyn {

constexpr auto kReciprocals = [] {
  std::array<double, kMostTerms + 2> reciprocals{};
  for (int m = 1; m < kMostTerms + 2; ++m) reciprocals[m] = 1.0 / m;
  return reciprocals;
}();

// With these, a very weak drive still reaches the next few levels.
constexpr int kFewestTerms = 5;

// All but the first are relative to the norm of the state before the step.
struct Series {
  Lanes norm{};
  Lanes terms{};
  Lanes truncation{};  // a bound on the error of ending there
  Lanes growth{};      // the sum of the terms' norms, which sets the rounding error
  Mask has_converged{};
};

// A lane ends once its error is below `tail`, or gives up once its `growth` exceeds `most_growth`.
struct SeriesLimits {
  Lanes tail;
  Lanes most_growth;
  // Where this is above zero, the error must also be below it for every state, so that elements far
  // below the norm are right too.
  Lanes uniform_tail;
};

// The terms of a lane that has ended are zero, so that it does not depend on its neighbours.
template <Space S>
Series sum_taylor_series(S& space, Vector which, const Fit& fit, Mask active, SeriesLimits limits) {
  // A term that is j behind the last one has yet to meet the powers from j on.
  Polynomial unmet;
  Lanes so_far{};
  for (int j = fit.degree; j >= 0; --j) unmet[j] = so_far += fit.sizes[j];

  std::array<Lanes, kMostTerms + 1> norms;
  Series series;
  series.norm = series.growth = norms[0] = space.start_series(which);
  const Lanes tail = limits.tail * series.norm;
  const Lanes most_growth = limits.most_growth * series.norm;
  // The terms of any state of norm one are at most those of this scalar series.
  std::array<Lanes, kMostTerms + 1> majorants;
  majorants[0] = filled(1);
  const bool is_uniform = any(active & (limits.uniform_tail > 0));
  const auto defect_of = [&](const auto& sizes, int m) {
    Lanes defect{};
    for (int j = 0; j <= std::min(fit.degree, m); ++j) defect += sizes[m - j] * unmet[j];
    return defect * kReciprocals[m + 1];
  };

  Mask running = active;
  for (int m = 1; m <= kMostTerms && any(running); ++m) {
    norms[m] = space.add_term(fit, m - 1, running ? filled(kReciprocals[m]) : Lanes{});
    series.growth += norms[m];
    series.terms += running ? filled(1) : Lanes{};
    running &= series.growth <= most_growth;
    if (is_uniform) {
      Lanes sum{};
      for (int j = 0; j <= std::min(fit.degree, m - 1); ++j)
        sum += fit.sizes[j] * majorants[m - 1 - j];
      majorants[m] = sum * kReciprocals[m];
    }
    if (m < kFewestTerms || !any(running & (norms[m] * unmet[0] * kReciprocals[m + 1] <= tail)))
      continue;
    const Lanes defect = defect_of(norms, m);
    Mask ends = running & (defect <= tail);
    if (is_uniform)
      ends &= (limits.uniform_tail == 0) | (defect_of(majorants, m) <= limits.uniform_tail);
    series.truncation = ends ? defect : series.truncation;
    series.has_converged |= ends;
    running &= ~ends;
  }
  const Lanes inverse = series.norm > 0 ? 1 / series.norm : Lanes{};
  series.truncation *= inverse;
  series.growth *= inverse;
  return series;
}

}  // namespace quantumdyn
