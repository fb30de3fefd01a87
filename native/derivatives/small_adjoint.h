// The reverse of a Taylor step of small systems, by the moments of the adjoint state.
//
// With y = Σ y_m sᵐ, the slope ∫ ⟨λ|δA y⟩ ds pairs the y_m with u_k = ∫ sᵏ λ(s) ds. Integration by
// parts gives (k + 1) u_k = λ(1) + Σ_j A_j† u_{k+j+1}. That runs downward from moments that are
// negligible, and ends with λ(0) in place of 0 · u_{-1}. So it is a series like that of y, and both
// use the solve's kernel, whose products A_d y_m are just what the signals' slopes need.
#pragma once

#include <array>
#include <vector>

#include "series.h"
#include "small_algebra.h"
#include "taylor_adjoint.h"

namespace quantumdyn {

class SmallAdjoint final : public TaylorAdjoint {
 public:
  SmallAdjoint(const Setting& setting, SmallAlgebra& algebra, Pacer& pacer)
      : plan_(setting.problem, pacer),
        mixer_(setting, algebra),
        faint_lanes_(setting.problem, algebra),
        setting_(setting),
        algebra_(algebra),
        fit_(pacer.fit()),
        rows_(algebra.rows()),
        forward_(algebra.kernel<kLongest>(Setting::kWhole)),
        backward_(algebra.kernel<kLongest>(setting.adjoint_generator())),
        terms_(2 * rows_),
        sum_(rows_),
        numbers_(setting.problem.drives.size(), -1) {
    for (int number = 0; const int d : setting.moving_signals) numbers_[d] = number++;
  }

  void advance(const Stride& stride, double* y) override {
    if (!any(stride.is_taylor())) return;
    move(stride, Direction::kForward, {.is_faint = faint_lanes_.of(y)}, as_rows(y));
  }

  void step_back(const Stride& stride, bool undoes, double* y, double* adjoint,
                 SignalChanges& moments) override {
    if (!any(stride.is_taylor())) return;
    const Ending ending{.is_faint = faint_lanes_.of(y)};
    if (undoes) move(stride, Direction::kBackward, ending, as_rows(y));
    plan_.make(stride, Direction::kForward, ending);
    with_degree([&]<int kDegree>() {
      integrate_adjoint<kDegree>(as_rows(adjoint));
      add_slopes<kDegree>(as_rows(y), moments);
    });
  }

 private:
  static constexpr int kLongest = SeriesPlan::kMostTerms + kSamples;

  // With a fixed number of powers, the kernel has no branch that is hard to predict.
  template <class F>
  void with_degree(const F& f) {
    if (fit_.degree == 0) return f.template operator()<0>();
    if (fit_.degree <= 7) return f.template operator()<7>();
    f.template operator()<kSamples - 1>();
  }

  void move(const Stride& stride, Direction direction, Ending ending, Lanes* y) {
    plan_.make(stride, direction, ending);
    with_degree([&]<int kDegree>() { sum_series<kDegree>(y); });
  }

  template <int kDegree>
  [[gnu::noinline]] void sum_series(Lanes* y) {
    // The terms are summed apart from the state, so that a small change is rounded only once.
    Lanes* const sum = sum_.data();
    std::fill_n(sum, rows_, Lanes{});
    const Lanes* latest = y;
    for (int m = 0; m < plan_.enough_for_any_state(); ++m) {
      Lanes* const term = &terms_[m % 2 * rows_];
      const Lanes weight = plan_.weight_of(m + 1, 0);
      forward_.add_term<kDegree>(
          plan_.powers().data(), fit_.degrees.data(), m, latest, [](int, Index, const Slice&) {},
          [&](Index row, const Slice& next) {
            (next * weight).store_at(term + row);
            Slice total = Slice::at(sum + row);
            total.add(weight, next);
            total.store_at(sum + row);
          });
      latest = term;
    }
    for (Index row = 0; row < rows_; ++row) y[row] += sum[row];
  }

  int moment_count() const { return plan_.enough_for_any_state() + setting_.extra_terms(); }
  // Of the adjoint state, from k = -1 on.
  Lanes* u(int k) { return &u_[(k + 1) * rows_]; }

  template <int kDegree>
  [[gnu::noinline]] void integrate_adjoint(Lanes* adjoint) {
    const int count = moment_count();
    const int extra = setting_.extra_terms();
    u_.resize(std::max<std::size_t>(u_.size(), (count + 1) * rows_));
    for (Index row = 0; row < rows_; ++row)
      u(count - 1)[row] = plan_.weight_of(count, extra) * adjoint[row];
    const Lanes sign = filled(setting_.variation.is_unitary ? -1 : 1);
    for (int k = count - 1; k >= 0; --k) {
      Lanes* const lower = u(k - 1);
      const Lanes weight = k == 0 ? filled(1) : plan_.weight_of(k, extra);
      backward_.add_term<kDegree>(
          plan_.powers().data(), fit_.degrees.data(), count - 1 - k, u(k),
          [](int, Index, const Slice&) {},
          [&](Index row, const Slice& next) {
            Slice total = Slice::at(adjoint + row);
            total.add(sign, next);
            (total * weight).store_at(lower + row);
          });
    }
    std::copy_n(u(-1), rows_, adjoint);
  }

  template <int kDegree>
  [[gnu::noinline]] void add_slopes(const Lanes* y, SignalChanges& moments) {
    const int count = moment_count();
    const Index rows = rows_;
    for (int m = 0; m < std::min(count, plan_.enough_for_any_state() + 1); ++m) {
      const Lanes* const own = u(m);
      const int higher = std::min(count - 1 - m, kSamples - 1);
      add_slopes_by_operators(y, m, higher);
      Lanes* const term = &terms_[m % 2 * rows];
      const Lanes weight = plan_.weight_of(m + 1, 0);
      const int powers = setting_.has_varying_change ? higher : 0;
      forward_.add_term<kDegree>(
          plan_.powers().data(), fit_.degrees.data(), m, y,
          [&, numbers = numbers_.data(), all = moments.data()](int drive, Index row,
                                                               const Slice& acted) {
            if (numbers[drive] < 0) return;
            Lanes* const sums = all[numbers[drive]].data();
            sums[0] += acted.dot(Slice::at(own + row));
            for (int j = 1; j <= powers; ++j) sums[j] += acted.dot(Slice::at(own + j * rows + row));
          },
          [&](Index row, const Slice& next) { (next * weight).store_at(term + row); });
      y = term;
    }
  }

  // Those of the term y_m, for which there are this many `higher` moments.
  void add_slopes_by_operators(const Lanes* term, int m, int higher) {
    for (int number = 0; const int d : setting_.moving_operators) {
      mixer_.add(plan_.powers()[d], 0, std::min(plan_.degree(d), higher),
                 [&](int j) { return as_state(u(m + j)); });
      algebra_.add_slopes(number++, mixer_.mixture(d, filled(1), as_state(term)), as_state(term));
    }
  }

  SeriesPlan plan_;
  Mixer mixer_;
  FaintLanes faint_lanes_;
  const Setting& setting_;
  SmallAlgebra& algebra_;
  const Fit& fit_;
  Index rows_;
  SliceKernel<kLongest> forward_;
  SliceKernel<kLongest> backward_;
  std::vector<Lanes> terms_;  // the latest two
  std::vector<Lanes> sum_;
  std::vector<Lanes> u_;
  std::vector<int> numbers_;  // for each drive, its place among the moving signals, or -1
};

}  // namespace quantumdyn
