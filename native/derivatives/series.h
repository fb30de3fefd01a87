// The power series of a state over one step, with all of its terms kept.
#pragma once

#include <array>
#include <vector>

#include "../taylor.h"
#include "algebra.h"
#include "pacer.h"

namespace quantumdyn {

// Forms what a drive acts on: Σ_j c_j y_{m-j}, with the c_j of its polynomial.
class Mixer {
 public:
  Mixer(const Setting& setting, Algebra& algebra) : algebra_(algebra), mixed_(algebra) {
    // A small system's arithmetic must not depend on the degrees in the other lanes.
    for (Index d = 0; d < std::ssize(setting.problem.drives); ++d) {
      is_always_mixed_.push_back(algebra.width() > 1 && setting.varies(d) ? 1 : 0);
    }
  }

  // Adds the powers from `first` to `last`, each with `state_of(j)`.
  template <class State>
  void add(const Polynomial& powers, int first, int last, const State& state_of) {
    for (int j = last; j >= first; --j) parts_[count_++] = {powers[j], state_of(j)};
  }

  // The weighted sum of what was added, which lasts until the next one of this drive.
  Weighted mixture(int drive, Lanes weight, const double* any_state) {
    const int count = std::exchange(count_, 0);
    if (count == 0) return {Lanes{}, any_state};
    if (count == 1 && is_always_mixed_[drive] == 0)
      return {weight * parts_[0].weight, parts_[0].state};
    algebra_.combine(std::span(parts_).first(count), mixed_[drive]);
    return {weight, mixed_[drive]};
  }

 private:
  std::array<Weighted, 2 * Index{kSamples}> parts_;
  Algebra& algebra_;
  States mixed_;
  std::vector<char> is_always_mixed_;
  int count_ = 0;
};

// The last two run from the end of the step, in 1 - s: y' = -A y undoes it, and λ' = A† λ.
enum class Direction : std::uint8_t { kForward, kBackward, kAdjoint };

class PowerSeries {
 public:
  PowerSeries(const Setting& setting, Algebra& algebra, Pacer& pacer, Mixer& mixer)
      : problem_(setting.problem),
        algebra_(algebra),
        pacer_(pacer),
        mixer_(mixer),
        powers_(problem_.drives.size()),
        inputs_(powers_.size()),
        terms_(algebra) {}

  // It has no terms but the first in the lanes that take no Taylor step.
  void expand(const Stride& stride, int generator, Direction direction, const double* start) {
    const Fit& fit = pacer_.fit();
    const Mask lanes = stride.is_taylor();
    for (std::size_t d = 0; d < powers_.size(); ++d) {
      for (int j = 0; j <= fit.degrees[d]; ++j) {
        const Lanes power =
            direction == Direction::kAdjoint ? -fit.polynomials[d][j] : fit.polynomials[d][j];
        powers_[d][j] = lanes ? power : Lanes{};
      }
      if (direction != Direction::kForward) mirror(powers_[d], fit.degrees[d]);
    }
    by_order_[0] = start;
    ends_early_ = algebra_.width() == 1 && problem_.contracts &&
                  (direction == Direction::kAdjoint || !is_barely_excited(start));
    count_terms(stride);
    norms_.assign(1, ends_early_ ? algebra_.norm(start) : 0);
    for (last_ = 0; last_ < enough_ && !may_end(norms_, norms_[0]); ++last_) {
      const int m = last_;
      const Lanes weight = weight_of(m + 1, 0);
      for (int d = 0; d < std::ssize(powers_); ++d) {
        mixer_.add(powers_[d], 0, std::min(fit.degrees[d], m), [&](int j) { return term(m - j); });
        inputs_[d] = mixer_.mixture(d, weight, start);
      }
      double* next = terms_[m];
      by_order_[m + 1] = next;
      norms_.push_back(algebra_.act(generator, inputs_, {}, {}, next));
    }
  }

  const double* term(int m) const { return by_order_[m]; }
  int last() const { return last_; }
  int enough_for_any_state() const { return enough_; }
  // Whether it ends as soon as the state at hand allows.
  bool ends_early() const { return ends_early_; }

  const Polynomial& powers(int drive) const { return powers_[drive]; }
  int degree(int drive) const { return pacer_.fit().degrees[drive]; }
  int degree() const { return pacer_.fit().degree; }

  // 1/m, and zero more than `extra` terms past what a lane needs for any state.
  Lanes weight_of(int m, int extra) const {
    return enough_in_lane_ >= static_cast<double>(m - extra) ? filled(1.0 / m) : Lanes{};
  }

  // Whether a series whose terms have these norms may end, with an error relative to `scale`.
  bool may_end(const std::vector<double>& norms, double scale) const {
    const int m = static_cast<int>(norms.size()) - 1;
    if (!ends_early_ || m < kFewestTerms) return false;
    double defect = 0;
    for (int j = std::min(degree(), m); j >= 0; --j) defect += unmet_[j][0] * norms[m - j];
    return defect <= (m + 1) * tail_[0] * scale && scale > 0;
  }

  // The smallest terms come first, so that a small change is rounded only once.
  void sum_into(double* result) {
    parts_.clear();
    for (int m = last_; m >= 0; --m) parts_.push_back({filled(1), term(m)});
    algebra_.combine(parts_, result);
  }

  // ∫ sᵏ y ds of a series in 1 - s, by Euler's beta integrals.
  void integrate_into(int k, double* result) {
    parts_.clear();
    double beta = 1 / (k + 1.0);
    for (int m = 0; m <= last_; ++m) {
      parts_.push_back({filled(beta), term(m)});
      beta *= (m + 1.0) / (k + m + 2.0);
    }
    algebra_.combine(parts_, result);
  }

 private:
  static constexpr int kMostKeptTerms = 120;

  // For every state, by the scalar series of the generator's bounds. A tangent's terms are one
  // behind, and need only be small relative to the change.
  void count_terms(const Stride& stride) {
    const std::vector<Scale>& scales = algebra_.scales(Setting::kWhole);
    // The moments of a matrix under a weak drive may be what is asked for. It is never undone.
    const bool may_be_faint = problem_.is_matrix && problem_.columns <= 2 && !ends_early_;
    Polynomial sizes;
    if (may_be_faint) sizes = pacer_.fit().strengthened_sizes(scales);
    Lanes so_far{};
    for (int j = degree(); j >= 0; --j) {
      if (!may_be_faint) sizes[j] = Lanes{};
      for (int d = 0; !may_be_faint && d < std::ssize(powers_); ++d) {
        if (j <= degree(d)) sizes[j] += scales[d].bound * abs(powers_[d][j]);
      }
      unmet_[j] = so_far += sizes[j];
    }
    tail_ = max(kShareOfTruncation * pacer_.allowance(stride.h), filled(kRounding / 4));
    const Lanes tail_of_tangent = max(0.05 * pacer_.tol(), tail_);
    std::array<Lanes, kMostKeptTerms + 1> majorants;
    majorants[0] = filled(1);
    const auto convolved = [&, highest = degree()](const Polynomial& powers, int m) {
      Lanes sum = powers[0] * majorants[m];
      for (int j = std::min(highest, m); j > 0; --j) sum += powers[j] * majorants[m - j];
      return sum * (1 / (m + 1.0));
    };
    Mask is_running = stride.is_taylor();
    Lanes enough = filled(-kInfinity);
    Lanes defect = convolved(unmet_, 0);
    int m = 0;
    while (any(is_running) && m < kMostKeptTerms) {
      ++m;
      majorants[m] = convolved(sizes, m - 1);
      enough = is_running ? filled(m) : enough;
      const Lanes earlier = std::exchange(defect, convolved(unmet_, m));
      if (m >= kFewestTerms) is_running &= (defect > tail_) | (earlier > tail_of_tangent);
    }
    enough_ = m;
    enough_in_lane_ = enough;
    if (!may_be_faint) pacer_.fail(is_running);
  }

  // As in the solve, elements far below the norm are then likely to be what is asked for.
  bool is_barely_excited(const double* y) {
    if (!problem_.is_matrix) return false;
    flat_.resize(problem_.dimension());
    algebra_.read(y, 0, flat_);
    double total = 0;
    double largest = 0;
    for (Index i = 0; i < problem_.levels; ++i) {
      total += std::abs(flat_[i * (problem_.levels + 1)]);
      largest = std::max(largest, std::abs(flat_[i * (problem_.levels + 1)]));
    }
    return largest > 0.999 * total;
  }

  Polynomial unmet_{};  // as in ../taylor.h
  Lanes tail_{};
  Lanes enough_in_lane_{};
  const Problem& problem_;
  Algebra& algebra_;
  Pacer& pacer_;
  Mixer& mixer_;
  std::vector<Polynomial> powers_;  // h·c of each drive
  std::vector<Weighted> inputs_;
  std::vector<Weighted> parts_;
  std::vector<double> norms_;
  std::vector<double> flat_;
  States terms_;
  std::array<const double*, kMostKeptTerms + 1> by_order_{};
  int enough_ = 0;
  int last_ = 0;
  bool ends_early_ = false;
};

}  // namespace quantumdyn
