// A step by Taylor series, with its tangent and its adjoint.
//
// As in ../taylor.h, y' = Σ_j A_j sʲ y has the terms (m + 1) y_{m+1} = Σ_j A_j y_{m-j}. The tangent
// obeys the same recurrence, with δA y as a source.
//
// In reverse, the slope is ∫ ⟨λ(s)|δA(s) y(s)⟩ ds, so the y_m meet the moments u_k = ∫ sᵏ λ(s) ds
// of the adjoint state. Integration by parts gives (k + 1) u_k = λ(1) + Σ_j A_j† u_{k+j+1}, which
// runs downward from moments that are negligible, and ends with λ(0) in place of 0 · u_{-1}.
#pragma once

#include <array>
#include <vector>

#include "algebra.h"
#include "signal_changes.h"

namespace quantumdyn {

class TaylorSteps {
 public:
  TaylorSteps(const Setting& setting, Algebra& algebra, Pacer& pacer)
      : setting_(setting),
        algebra_(algebra),
        pacer_(pacer),
        powers_(setting.problem.drives.size()),
        degrees_(powers_.size()),
        inputs_(powers_.size()),
        terms_(algebra),
        ring_(algebra),
        mixed_(algebra),
        extra_terms_(setting.has_varying_change ? kSamples - 1 : 0) {
    // A small system's arithmetic must not depend on the degrees in the other lanes.
    for (Index d = 0; d < std::ssize(powers_); ++d) varies_.push_back(setting.varies(d));
  }

  // Each of these leaves the lanes alone that take no Taylor step.
  void advance(const Stride& stride, double* y) {
    if (!expand(stride, y, false)) return;
    sum_terms(y);
  }

  // From the end of the step to its start.
  void undo(const Stride& stride, double* y) {
    if (!expand(stride, y, true)) return;
    sum_terms(y);
  }

  void advance_with_tangent(const Stride& stride, const SignalChanges& changes, double* y,
                            double* tangent) {
    if (!expand(stride, y, false)) return;
    const auto v = [&](int m) { return ring_[m % ring_size_]; };
    algebra_.copy(tangent, v(0));
    for (int m = 0; m < most_terms_ + extra_terms_; ++m) {
      const Lanes weight = weight_of(m + 1, extra_terms_);
      double* next = v(m + 1);
      // Only the terms of y up to `most_terms_` are not zero.
      const int first = std::max(m - most_terms_, 0);
      const auto earlier_y = [&](int j) { return y_term(y, m - j); };
      Weighted source;
      if (!setting_.moving_operators.empty()) {
        for (int number = 0; const int d : setting_.moving_operators) {
          add_parts(powers_[d], first, std::min(degrees_[d], m), earlier_y);
          inputs_[number++] = mixture(d, weight, y);
        }
        algebra_.act(Setting::kOther, std::span(inputs_).first(setting_.moving_operators.size()),
                     {}, {}, next);
        source = {filled(1), next};
      }
      for (int d = 0, number = 0; d < std::ssize(powers_); ++d) {
        add_parts(powers_[d], 0, std::min(degrees_[d], m), [&](int j) { return v(m - j); });
        const bool moves = number < std::ssize(changes) && setting_.moving_signals[number] == d;
        if (moves)
          add_parts(changes[number++], first, varies_[d] ? std::min(kSamples - 1, m) : 0,
                    earlier_y);
        inputs_[d] = mixture(d, weight, y);
      }
      algebra_.act(Setting::kWhole, inputs_, source, {}, next);
      algebra_.combine(std::array{Weighted{filled(1), tangent}, Weighted{filled(1), next}},
                       tangent);
    }
    sum_terms(y);
  }

  // Takes the adjoint state from the end of the step to its start, where the state is `y`.
  void pull_back(const Stride& stride, const double* y, double*& adjoint, SignalChanges& moments) {
    if (!expand(stride, y, false)) return;
    const int count = most_terms_ + extra_terms_;
    const auto u = [&](int k) -> double*& { return ring_[(k + 1) % ring_size_]; };
    const Weighted last{weight_of(count, extra_terms_), adjoint};
    algebra_.combine({&last, 1}, u(count - 1));
    for (int k = count - 1; k >= 0; --k) {
      const int highest = std::min(count - 1 - k, kSamples - 1);
      std::array<const double*, kSamples> later;
      for (int j = 0; j <= std::min(highest, ring_size_ - 2); ++j) later[j] = u(k + j);
      for (int d = 0; d < std::ssize(powers_); ++d) {
        add_parts(powers_[d], 0, std::min(degrees_[d], highest), [&](int j) { return later[j]; });
        inputs_[d] = mixture(d, filled(1), y);
      }
      if (k <= most_terms_) add_slopes(y_term(y, k), std::span(later).first(highest + 1), moments);
      const Lanes weight = k == 0 ? filled(1) : weight_of(k, extra_terms_);
      for (Weighted& input : inputs_) input.weight *= weight;
      algebra_.act(Setting::kOther, inputs_, {weight, adjoint}, {}, u(k - 1));
    }
    std::swap(adjoint, u(-1));
  }

 private:
  // With these, a very weak drive still reaches the next few levels.
  static constexpr int kFewestTerms = 5;
  static constexpr int kMostTerms = 120;

  // Stores the terms of y, and returns whether any lane has them.
  bool expand(const Stride& stride, const double* y, bool is_backward) {
    const Mask lanes = stride.is_taylor();
    if (!any(lanes)) return false;
    const Fit& fit = pacer_.fit();
    degrees_ = fit.degrees;
    for (std::size_t d = 0; d < powers_.size(); ++d) {
      for (int j = 0; j <= degrees_[d]; ++j)
        powers_[d][j] = lanes ? fit.polynomials[d][j] : Lanes{};
      if (is_backward) mirror(powers_[d], degrees_[d]);
    }
    ring_size_ = (extra_terms_ > 0 ? kSamples - 1 : fit.degree) + 2;
    count_terms(stride, fit.degree);
    for (int m = 0; m < most_terms_; ++m) {
      const Lanes weight = weight_of(m + 1, 0);
      for (int d = 0; d < std::ssize(powers_); ++d) {
        add_parts(powers_[d], 0, std::min(degrees_[d], m), [&](int j) { return y_term(y, m - j); });
        inputs_[d] = mixture(d, weight, y);
      }
      algebra_.act(Setting::kWhole, inputs_, {}, {}, terms_[m]);
    }
    return true;
  }

  const double* y_term(const double* y, int m) { return m == 0 ? y : terms_[m - 1]; }

  // For every state, by the scalar series of the generator's bounds. A tangent's terms are one
  // behind, and need only be small relative to the change.
  void count_terms(const Stride& stride, int degree) {
    const std::vector<Scale>& scales = algebra_.scales(Setting::kWhole);
    Polynomial sizes;
    Polynomial unmet;
    Lanes so_far{};
    for (int j = degree; j >= 0; --j) {
      sizes[j] = Lanes{};
      for (std::size_t d = 0; d < powers_.size(); ++d) {
        if (j <= degrees_[d]) sizes[j] += scales[d].bound * abs(powers_[d][j]);
      }
      unmet[j] = so_far += sizes[j];
    }
    const Lanes tail = max(kShareOfTruncation * pacer_.allowance(stride.h), filled(kRounding / 4));
    const Lanes tail_of_tangent = max(0.05 * pacer_.tol(), tail);
    std::array<Lanes, kMostTerms + 1> majorants;
    majorants[0] = filled(1);
    const auto convolved = [&](const Polynomial& powers, int m) {
      Lanes sum{};
      for (int j = std::min(degree, m); j >= 0; --j) sum += powers[j] * majorants[m - j];
      return sum * (1 / (m + 1.0));
    };
    Mask is_running = stride.is_taylor();
    terms_of_lane_ = filled(-kInfinity);
    Lanes defect = convolved(unmet, 0);
    for (most_terms_ = 0; any(is_running) && most_terms_ < kMostTerms;) {
      const int m = ++most_terms_;
      majorants[m] = convolved(sizes, m - 1);
      terms_of_lane_ = is_running ? filled(m) : terms_of_lane_;
      const Lanes earlier = std::exchange(defect, convolved(unmet, m));
      if (m >= kFewestTerms) is_running &= (defect > tail) | (earlier > tail_of_tangent);
    }
    pacer_.fail(is_running);
  }

  // 1/m, and zero past a lane's own number of terms.
  Lanes weight_of(int m, int extra) const {
    return terms_of_lane_ >= static_cast<double>(m - extra) ? filled(1.0 / m) : Lanes{};
  }

  template <class State>
  void add_parts(const Polynomial& powers, int first, int last, const State& state_of) {
    for (int j = last; j >= first; --j) parts_[part_count_++] = {powers[j], state_of(j)};
  }

  // The weighted sum of the parts that were added, as an input of drive `d`.
  Weighted mixture(int d, Lanes weight, const double* any_state) {
    const int count = std::exchange(part_count_, 0);
    if (count == 0) return {Lanes{}, any_state};
    if (count == 1 && (algebra_width_ == 1 || !varies_[d]))
      return {weight * parts_[0].weight, parts_[0].state};
    algebra_.combine(std::span(parts_).first(count), mixed_[d]);
    return {weight, mixed_[d]};
  }

  // The smallest come first, so that a small change is rounded only once.
  void sum_terms(double* y) {
    sums_.clear();
    for (int m = most_terms_; m >= 0; --m) sums_.push_back({filled(1), y_term(y, m)});
    algebra_.combine(sums_, y);
  }

  // Of one term of y, with the moments of the adjoint state from the same order on.
  void add_slopes(const double* term, std::span<const double* const> later,
                  SignalChanges& moments) {
    for (int number = 0; const int d : setting_.moving_operators) {
      algebra_.add_slopes(number++, inputs_[d], term);
    }
    const Weighted input{filled(1), term};
    double* acted = mixed_[std::ssize(powers_)];
    for (int number = 0; const int d : setting_.moving_signals) {
      algebra_.act(Setting::kFirstAlone + number, {&input, 1}, {}, {}, acted);
      algebra_.add_overlaps(acted, varies_[d] ? later : later.first(1), moments[number++].data());
    }
  }

  Lanes terms_of_lane_{};
  std::array<Weighted, 2 * Index{kSamples}> parts_;
  const Setting& setting_;
  Algebra& algebra_;
  Pacer& pacer_;
  std::vector<Polynomial> powers_;  // h·c(s) of each drive, and zero in the other lanes
  std::vector<int> degrees_;
  std::vector<char> varies_;
  std::vector<Weighted> inputs_;
  std::vector<Weighted> sums_;
  States terms_;  // from y_1 on
  States ring_;   // the latest terms of a tangent, or moments of an adjoint state
  States mixed_;
  // A change of degree 11 reaches that many terms further.
  int extra_terms_;
  int algebra_width_ = algebra_.width();
  int most_terms_ = 0;
  int ring_size_ = 2;
  int part_count_ = 0;
};

}  // namespace quantumdyn
