// The generator of one step's power series, and how many terms that needs.
#pragma once

#include <array>
#include <vector>

#include "../taylor.h"
#include "pacer.h"

namespace quantumdyn {

// The last two run from the end of the step, in 1 - s: y' = -A y undoes it, and λ' = A† λ.
enum class Direction : std::uint8_t { kForward, kBackward, kAdjoint };

struct Ending {
  bool is_early = false;  // as soon as the state at hand allows, and not only where any state would
  Mask is_faint{};        // the lanes in which it must converge even if a weak drive were strong
};

class SeriesPlan {
 public:
  static constexpr int kMostTerms = 120;

  SeriesPlan(const Problem& problem, Pacer& pacer)
      : problem_(problem), pacer_(pacer), powers_(problem.drives.size()) {}

  // The lanes that take no Taylor step get no terms but the first.
  void make(const Stride& stride, Direction direction, Ending ending) {
    const Fit& fit = pacer_.fit();
    const Mask lanes = stride.is_taylor();
    for (std::size_t d = 0; d < powers_.size(); ++d) {
      const int count = fit.degrees[d] == 0 ? 1 : kSamples;
      for (int j = 0; j < count; ++j) {
        const Lanes power = fit.polynomials[d][j];
        powers_[d][j] = lanes ? (direction == Direction::kAdjoint ? -power : power) : Lanes{};
      }
      if (direction != Direction::kForward) mirror(powers_[d], fit.degrees[d]);
    }
    ends_early_ = ending.is_early;
    // The columns of a whole channel are no states.
    count_terms(stride, problem_.columns <= 2 ? ending.is_faint : Mask{});
  }

  const std::vector<Polynomial>& powers() const { return powers_; }
  int degree(int drive) const { return pacer_.fit().degrees[drive]; }
  int degree() const { return pacer_.fit().degree; }

  int enough_for_any_state() const { return enough_; }
  bool ends_early() const { return ends_early_; }
  // The error that ending may add, in the first lane.
  double tail() const { return tail_[0]; }

  // 1/m, and zero more than `extra` terms past what a lane needs for any state.
  Lanes weight_of(int m, int extra) const {
    return enough_in_lane_ >= static_cast<double>(m - extra) ? filled(kReciprocals[m]) : Lanes{};
  }

  // Whether a series whose terms have these norms may end, with an error relative to `scale`.
  bool may_end(const std::vector<double>& norms, double scale) const {
    const int m = static_cast<int>(norms.size()) - 1;
    if (!ends_early_ || m < kFewestTerms) return false;
    double defect = 0;
    for (int j = std::min(degree(), m); j >= 0; --j) defect += unmet_[j][0] * norms[m - j];
    return defect <= (m + 1) * tail_[0] * scale && scale > 0;
  }

 private:
  // For every state, by the scalar series of the generator's bounds. A tangent's terms are one
  // behind, and need only be small relative to the change.
  void count_terms(const Stride& stride, Mask is_faint) {
    const std::vector<Scale>& scales = pacer_.scales();
    Polynomial sizes;
    if (any(is_faint)) sizes = pacer_.fit().strengthened_sizes(scales, powers_);
    Lanes so_far{};
    for (int j = degree(); j >= 0; --j) {
      Lanes plain{};
      for (int d = 0; d < std::ssize(powers_); ++d) {
        if (j <= degree(d)) plain += scales[d].bound * abs(powers_[d][j]);
      }
      sizes[j] = any(is_faint) ? (is_faint ? sizes[j] : plain) : plain;
      unmet_[j] = so_far += sizes[j];
    }
    tail_ = max(kShareOfTruncation * pacer_.allowance(stride.h), filled(kRounding / 4));
    const Lanes tail_of_tangent = max(0.05 * pacer_.tol(), tail_);
    std::array<Lanes, kMostTerms + 1> majorants;
    majorants[0] = filled(1);
    const auto convolved = [&, highest = degree()](const Polynomial& powers, int m) {
      Lanes sum = powers[0] * majorants[m];
      for (int j = std::min(highest, m); j > 0; --j) sum += powers[j] * majorants[m - j];
      return sum * kReciprocals[m + 1];
    };
    Mask is_running = stride.is_taylor();
    Lanes enough = filled(-kInfinity);
    Lanes defect = convolved(unmet_, 0);
    int m = 0;
    while (any(is_running) && m < kMostTerms) {
      ++m;
      majorants[m] = convolved(sizes, m - 1);
      enough = is_running ? filled(m) : enough;
      const Lanes earlier = std::exchange(defect, convolved(unmet_, m));
      if (m >= kFewestTerms) is_running &= (defect > tail_) | (earlier > tail_of_tangent);
    }
    enough_ = m;
    enough_in_lane_ = enough;
    pacer_.fail(is_running & ~is_faint);
  }

  Polynomial unmet_{};  // as in ../taylor.h
  Lanes tail_{};
  Lanes enough_in_lane_{};
  const Problem& problem_;
  Pacer& pacer_;
  std::vector<Polynomial> powers_;  // h·c of each drive
  int enough_ = 0;
  bool ends_early_ = false;
};

}  // namespace quantumdyn
