// The exponential of a large, constant generator whose spectrum lies near the imaginary axis.
//
// For any x, exp(A) y = J_0(x) φ_0 + 2 Σ J_k(x) φ_k with φ_0 = y, φ_1 = A y / x and
// φ_{k+1} = φ_{k-1} + 2 A φ_k / x (Tal-Ezer and Kosloff, J. Chem. Phys. 81, 3967). If x covers the
// spectrum the φ_k stay bounded, and little more than x terms are needed. The error is judged by
// the norms that the φ_k really have, so x may be an estimate, and A may have some damping.
#pragma once

#include <vector>

#include "large_space.h"
#include "noise.h"
#include "taylor.h"

namespace quantumdyn {

// J_k(x) up to an order at which it is negligible, by Miller's backward recurrence.
inline std::vector<double> bessel_functions(double x) {
  const auto count = static_cast<std::size_t>(x + 20 * std::cbrt(x) + 20);
  std::vector<double> values(count + 2);
  values[count] = 1e-200;
  for (std::size_t k = count; k > 0; --k) {
    values[k - 1] = 2 * static_cast<double>(k) / x * values[k] - values[k + 1];
  }
  double sum = values[0];
  for (std::size_t k = 2; k < values.size(); k += 2) sum += 2 * values[k];
  for (double& value : values) value /= sum;
  return values;
}

// That of the tridiagonal matrix with `betas` from the second on beside a diagonal of zeros, by
// bisection on the signs of its pivots. It is at most `high`.
inline double largest_eigenvalue(std::span<const double> betas, double high) {
  double low = 0;
  for (int round = 0; round < 20; ++round) {
    const double middle = (low + high) / 2;
    double pivot = middle;
    for (std::size_t k = 1; k < betas.size() && pivot > 0; ++k) {
      pivot = middle - betas[k] * betas[k] / pivot;
    }
    (pivot > 0 ? high : low) = middle;
  }
  return high;
}

// About the spectral radius of a skew matrix, from below, by the Lanczos recurrence
// β_{k+1} v_{k+1} = A v_k + β_k v_{k-1}. Vectors are stored as they come, u_k = β_k v_k, and scaled
// in the next step. `start()` takes the numbers in `flat` as u_0. `next(k, factor, keep)` finds
// u_{k+1} = factor · A u_k + keep · u_{k-1}. Both return the norm.
template <class Start, class Next>
double spectral_radius(std::span<double> flat, double bound, const Start& start, const Next& next) {
  constexpr int kSteps = 14;
  for (Index i = 0; i < std::ssize(flat); ++i) flat[i] = noise(i);
  std::array<double, kSteps + 1> betas{start()};
  for (int k = 0; k < kSteps && betas[k] > 0; ++k)
    betas[k + 1] = next(k, 1 / betas[k], k == 0 ? 0 : betas[k] / betas[k - 1]);
  return largest_eigenvalue(betas, bound);
}

// That of the step's generator.
inline double spectral_radius(LargeSpace& space, const Fit& fit) {
  return spectral_radius(
      space.flat(), fit.size[0], [&] { return space.start_series_from_flat(); },
      [&](int k, double factor, double keep) { return space.recur(fit, k, {factor, keep, 0, 0}); });
}

// As `sum_taylor_series`, for the one lane. `report(fraction)` hears how far it has got.
template <class Report>
Series sum_chebyshev_series(LargeSpace& space, const Fit& fit, double x, double tail,
                            double most_growth, const Report& report) {
  const std::vector<double> bessel = bessel_functions(x);
  // Past k = x, these sums bound the integral of the defect that ending before φ_k leaves.
  std::vector<double> tails(bessel.size() + 1);
  for (std::size_t k = bessel.size(); k-- > 0;) tails[k] = tails[k + 1] + 2 * std::abs(bessel[k]);
  const auto is_needed = [&](double rest) { return 2 * rest > tail; };
  const auto expected_terms = static_cast<double>(std::ranges::count_if(tails, is_needed) + 1);

  Series series;
  series.norm = space.start_series(kState);
  const double inverse = series.norm[0] > 0 ? 1 / series.norm[0] : 0;
  double before = 1;
  double norm = 1;
  double growth = 1;
  for (int k = 1; k < std::ssize(bessel) - 2 && growth <= most_growth; ++k) {
    // What A conserves, such as a trace, is in every even φ_k. So the last takes all that remain.
    const bool is_last = k > x && k % 2 == 0 && 2 * tails[k] * std::max(norm, before) <= tail;
    double weight = 2 * bessel[k];
    for (int j = k + 2; is_last && j < std::ssize(bessel); j += 2) weight += 2 * bessel[j];
    before = norm;
    norm = inverse * space.recur(fit, k - 1, {(k == 1 ? 1 : 2) / x, 1, bessel[0], weight});
    growth += std::abs(weight) * norm;
    series.terms = filled(k);
    report(std::min(k / expected_terms, 1.0));
    if (is_last && growth <= most_growth) {
      series.truncation = filled(2 * tails[k] * std::max(norm, before));
      series.has_converged = Lanes{} == 0;
      break;
    }
  }
  series.growth = filled(growth);
  return series;
}

}  // namespace quantumdyn
