// The generator over one step, with each signal replaced by a polynomial.
//
// A signal is interpolated at the Chebyshev points of the first kind, which lie inside the step and
// so never on a jump. Its last two Chebyshev coefficients measure what the polynomial misses.
#pragma once

#include <array>
#include <numbers>
#include <vector>

#include "problem.h"
#include "signals.h"
#include "simd.h"

namespace quantumdyn {

// In the fraction s of the step, from the constant term up.
using Polynomial = std::array<Lanes, kSamples>;

// What a space knows of one of its operators A_j. It acts with A_j - i·shift.
struct Scale {
  Lanes bound{};  // on the norm of that
  Lanes shift{};
  Lanes decay{};  // the largest real part on its diagonal, in size
};

struct ChebyshevTables {
  std::array<double, kSamples> points{};  // as fractions of the step
  // From the values at the points to the coefficient of each T_k(2s - 1), and from that to powers.
  std::array<std::array<double, kSamples>, kSamples> coefficients{};
  std::array<std::array<double, kSamples>, kSamples> monomials{};

  ChebyshevTables() {
    for (int i = 0; i < kSamples; ++i) {
      const long double angle = std::numbers::pi_v<long double> * (kSamples - 0.5L - i) / kSamples;
      points[i] = static_cast<double>((1 + std::cos(angle)) / 2);
      for (int k = 0; k < kSamples; ++k) {
        coefficients[k][i] = static_cast<double>((k == 0 ? 1 : 2) * std::cos(k * angle) / kSamples);
      }
    }
    monomials[0][0] = 1;
    monomials[1] = {-1, 2};
    for (int k = 2; k < kSamples; ++k) {
      for (int j = 0; j <= k; ++j) {
        const double times_s = j == 0 ? 0 : monomials[k - 1][j - 1];
        monomials[k][j] = 4 * times_s - 2 * monomials[k - 1][j] - monomials[k - 2][j];
      }
    }
  }
};

inline const ChebyshevTables& chebyshev_tables() {
  static const ChebyshevTables tables;
  return tables;
}

// Errors are relative to the state's norm, and hold for every state.
struct Fit {
  Polynomial sizes{};                   // bounds on the norm of each power's part of h·A(s)
  Lanes size{};                         // a bound on ‖h·A‖
  Lanes steady_size{};                  // that of the drives that are constant between edges
  Lanes shift_size{};                   // the like for the shifts
  Lanes decay{};                        // the like for the decays
  Lanes phase{};                        // the integral of the shifts
  Lanes misfit{};                       // the error that a shorter step would cure
  Lanes neglected{};                    // the error of leaving out small powers
  Lanes variation{};                    // how far A moves in the step
  Lanes lowest_rate{};                  // the most negative rate times its bound, or zero
  std::vector<Polynomial> polynomials;  // h·c_j(s) for each drive
  std::vector<Lanes> amplitudes;        // a bound on each of those
  std::vector<int> degrees;             // the highest of any lane
  int degree = 0;                       // the highest of those

  explicit Fit(const Problem& problem)
      : polynomials(problem.drives.size()),
        amplitudes(problem.drives.size()),
        degrees(problem.drives.size()) {}

  // What a polynomial may leave out.
  struct Slack {
    Lanes error;        // that leaving out high powers may add
    Lanes share;        // of the signal's own size, so that a weak one keeps its shape too
    Lanes clock_noise;  // the rounding of the signals' time, which no shorter step would cure
  };

  void make(const Problem& problem, const Signals& signals, const std::vector<Scale>& scales,
            Lanes h, Slack slack) {
    sizes = {};
    size = steady_size = shift_size = decay = phase = Lanes{};
    misfit = neglected = variation = lowest_rate = Lanes{};
    degree = 0;
    slack.error /= static_cast<double>(scales.size());
    for (std::size_t d = 0; d < scales.size(); ++d) {
      const Drive& drive = problem.drives[d];
      const Scale& scale = scales[d];
      const Lanes* values = signals.values(drive.node);
      const bool varies = signals.varies(drive.node);
      Lanes largest = abs(h * values[0]);
      if (varies) {
        largest = interpolate(d, values, scale, h, slack);
      } else {
        polynomials[d][0] = h * values[0];
        steady_size += scale.bound * largest;
      }
      amplitudes[d] = largest;
      size += scale.bound * largest;
      shift_size += abs(scale.shift) * largest;
      decay += scale.decay * largest;
      for (int j = 0; j <= degrees[d]; ++j) sizes[j] += scale.bound * abs(polynomials[d][j]);
      if (any(scale.shift != 0)) {
        for (int j = 0; j <= degrees[d]; ++j) phase += scale.shift * polynomials[d][j] / (j + 1.0);
      }
      degree = std::max(degree, degrees[d]);
      for (int i = 0; drive.is_rate && i < (varies ? kSamples : 1); ++i) {
        lowest_rate = min(lowest_rate, scale.bound * (values[i] + 64 * kRounding * largest / h));
      }
    }
  }

  // The `sizes` of these polynomials as if no drive were weak, not even one among the constant
  // terms. A series that converges for them is right in each low order of such a drive, relative to
  // that order's size.
  Polynomial strengthened_sizes(const std::vector<Scale>& scales,
                                const std::vector<Polynomial>& powers) const {
    Polynomial result{};
    for (std::size_t d = 0; d < scales.size(); ++d) {
      result[0] += scales[d].bound * abs(powers[d][0]);
      const Lanes bound = max(amplitudes[d] > 0 ? 1 / amplitudes[d] : Lanes{}, scales[d].bound);
      for (int j = 1; j <= degrees[d]; ++j) result[j] += bound * abs(powers[d][j]);
    }
    result[0] = max(result[0], filled(1));
    return result;
  }

  // factor · h·c_j(s) for each drive.
  std::vector<double> signals_at(double s, int lane, double factor) const {
    std::vector<double> values(polynomials.size());
    for (std::size_t d = 0; d < values.size(); ++d) {
      for (int j = degrees[d]; j >= 0; --j) values[d] = values[d] * s + polynomials[d][j][lane];
      values[d] *= factor;
    }
    return values;
  }

  // Whether the generator of this lane is the same all through the step.
  bool is_constant(int lane) const {
    for (int j = 1; j <= degree; ++j) {
      if (sizes[j][lane] != 0) return false;
    }
    return true;
  }

 private:
  // Sets the polynomial of drive `d`, and returns a bound on it.
  Lanes interpolate(std::size_t d, const Lanes* values, const Scale& scale, Lanes h,
                    const Slack& slack) {
    const ChebyshevTables& tables = chebyshev_tables();
    // The points lie in mirrored pairs, and each T_k is even or odd.
    constexpr int kPairs = kSamples / 2;
    std::array<std::array<Lanes, kPairs>, 2> folded;
    for (int i = 0; i < kPairs; ++i) {
      folded[0][i] = h * (values[i] + values[kSamples - 1 - i]);
      folded[1][i] = h * (values[i] - values[kSamples - 1 - i]);
    }
    Polynomial chebyshev;
    Lanes swing{};
    for (int k = 0; k < kSamples; ++k) {
      Lanes sum{};
      for (int i = 0; i < kPairs; ++i) sum += tables.coefficients[k][i] * folded[k % 2][i];
      chebyshev[k] = sum;
      if (k > 0) swing += abs(sum);
    }
    const Lanes largest = abs(chebyshev[0]) + swing;
    const Lanes weight = scale.bound + abs(scale.shift);
    const Lanes noise = 2 * kRounding * largest + 4 * slack.clock_noise * swing / h;
    const Lanes last = abs(chebyshev[kSamples - 1]) + abs(chebyshev[kSamples - 2]);
    misfit += weight * max(last - noise, Lanes{});
    variation += weight * 2 * swing / h;

    // Each power costs a pass over the state in every term, so the smallest are left out.
    const Lanes most = max(min(slack.error, slack.share * weight * largest), 4 * weight * noise);
    Lanes left_out{};
    Mask is_leaving = Lanes{} == 0;
    int own_degree = kSamples - 1;
    for (int k = kSamples - 1; k > 0 && any(is_leaving); --k) {
      const Lanes more = left_out + weight * abs(chebyshev[k]);
      is_leaving &= more <= most;
      left_out = is_leaving ? more : left_out;
      chebyshev[k] = is_leaving ? Lanes{} : chebyshev[k];
      if (!any(~is_leaving)) own_degree = k - 1;
    }
    neglected += left_out;
    degrees[d] = own_degree;

    Polynomial& powers = polynomials[d];
    for (int j = 0; j < kSamples; ++j) {
      Lanes sum{};
      for (int k = kSamples - 1; k >= j; --k) sum += tables.monomials[k][j] * chebyshev[k];
      powers[j] = sum;
    }
    return largest;
  }
};

}  // namespace quantumdyn
