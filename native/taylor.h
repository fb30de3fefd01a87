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
  std::array<double, 256> reciprocals{};
  for (int m = 1; m < std::ssize(reciprocals); ++m) reciprocals[m] = 1.0 / m;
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
  Mask is_faint{};  // where it must be so even if a weak drive were strong
};

// A lane that has ended goes on making terms, but leaves them out of its sum. So a term need not
// wait for the norm of the one before it, and a lane does not depend on its neighbours.
template <int kDegree, Space S>
[[gnu::noinline]] Series sum_series_of_degree(S& space, Vector which, const Fit& fit, Mask active,
                                              const SeriesLimits& limits) {
  // A term that is j behind the last one has yet to meet the powers from j on.
  std::array<Lanes, kDegree + 1> unmet;
  Lanes so_far{};
  for (int j = kDegree; j >= 0; --j) unmet[j] = so_far += fit.sizes[j];

  // Both begin with zeros, for the terms before the first. Those of any state of norm one are at
  // most the majorants, which are the terms of a scalar series.
  std::array<Lanes, kDegree + kMostTerms + 1> padded_norms;
  std::array<Lanes, kDegree + kMostTerms + 1> padded_majorants;
  for (int j = 0; j < kDegree; ++j) padded_norms[j] = padded_majorants[j] = Lanes{};
  Lanes* const norms = &padded_norms[kDegree];
  Lanes* const majorants = &padded_majorants[kDegree];
  const auto convolved = [](const auto& powers, const Lanes* latest) {
    Lanes sum{};
    for (int j = kDegree; j >= 0; --j) sum += powers[j] * latest[-j];
    return sum;
  };

  const Lanes norm = norms[0] = space.start_series(which);
  majorants[0] = filled(1);
  const Lanes tail = limits.tail * norm;
  const Lanes most_growth = limits.most_growth * norm;
  const bool is_uniform = any(active & (limits.uniform_tail > 0));
  std::array<Lanes, kDegree + 1> strong{};
  std::array<Lanes, kDegree + 1> strong_unmet{};
  if (is_uniform) {
    const Polynomial strengthened =
        any(limits.is_faint) ? fit.strengthened_sizes(space.scales(), fit.polynomials) : fit.sizes;
    so_far = Lanes{};
    for (int j = kDegree; j >= 0; --j) {
      strong[j] = limits.is_faint ? strengthened[j] : fit.sizes[j];
      strong_unmet[j] = so_far += strong[j];
    }
  }
  Series series{.norm = norm, .growth = norm};
  Mask running = active;
  for (int m = 1; m <= kMostTerms && any(running); ++m) {
    norms[m] = space.template add_term<kDegree>(fit, m - 1, kReciprocals[m], running);
    series.growth = running ? series.growth + norms[m] : series.growth;
    series.terms = running ? filled(m) : series.terms;
    const Lanes defect = convolved(unmet, norms + m) * kReciprocals[m + 1];
    running &= series.growth <= most_growth;
    Mask ends = running & (defect <= tail);
    if (is_uniform) {
      majorants[m] = convolved(strong, majorants + m - 1) * kReciprocals[m];
      const Lanes of_any_state = convolved(strong_unmet, majorants + m) * kReciprocals[m + 1];
      // A shorter step would not make a weak drive's polynomial converge sooner.
      const Mask is_excused = m == kMostTerms ? limits.is_faint : Mask{};
      ends &= (limits.uniform_tail == 0) | (of_any_state <= limits.uniform_tail) | is_excused;
    }
    if (m < kFewestTerms) continue;
    series.truncation = ends ? defect : series.truncation;
    series.has_converged |= ends;
    running &= ~ends;
  }
  const Lanes inverse = norm > 0 ? 1 / norm : Lanes{};
  series.truncation *= inverse;
  series.growth *= inverse;
  return series;
}

// With a fixed number of powers, the loop has no branch that is hard to predict.
template <Space S>
Series sum_taylor_series(S& space, Vector which, const Fit& fit, Mask active,
                         const SeriesLimits& limits) {
  if (fit.degree == 0) return sum_series_of_degree<0>(space, which, fit, active, limits);
  if constexpr (S::kWidth > 1) {
    if (fit.degree <= 3) return sum_series_of_degree<3>(space, which, fit, active, limits);
    if (fit.degree <= 5) return sum_series_of_degree<5>(space, which, fit, active, limits);
    if (fit.degree <= 7) return sum_series_of_degree<7>(space, which, fit, active, limits);
    if (fit.degree <= 9) return sum_series_of_degree<9>(space, which, fit, active, limits);
  }
  return sum_series_of_degree<kSamples - 1>(space, which, fit, active, limits);
}

}  // namespace quantumdyn
