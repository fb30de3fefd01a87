// The reverse of a Taylor step of a large system, by Gauss quadrature.
//
// The state and the adjoint state each have a series, which ends as soon as it can. Most of its
// terms only serve to keep the fastest motions stable, so far fewer nodes than terms are enough for
// the slope ∫ ⟨λ|δA y⟩ ds. The two series are independent, and so can take a thread each.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "gauss.h"
#include "large_algebra.h"
#include "series.h"
#include "taylor_adjoint.h"

namespace quantumdyn {

class LargeAdjoint final : public TaylorAdjoint {
 public:
  LargeAdjoint(const Setting& setting, LargeAlgebra& algebra, Pacer& pacer)
      : sides_{Side(setting, algebra, pacer), Side(setting, algebra.twin(), pacer)},
        setting_(setting),
        pacer_(pacer) {}

  void advance(const Stride& stride, double* y) override {
    if (!any(stride.is_taylor())) return;
    sides_[kY].series.expand_forward(stride, y);
    sides_[kY].series.sum_into(y);
  }

  void step_back(const Stride& stride, bool undoes, double* y, double* adjoint,
                 SignalChanges& moments) override {
    if (!any(stride.is_taylor())) return;
    const Ending ending = sides_[kY].series.ending_for(y);
    const bool is_unitary = setting_.variation.is_unitary;
    sides_[kY].series.plan.make(stride, undoes ? Direction::kBackward : Direction::kForward,
                                ending);
    sides_[kLambda].series.plan.make(
        stride, is_unitary ? Direction::kBackward : Direction::kAdjoint, ending);
    on_both_sides([&](int side) {
      if (side == kY) return sides_[kY].series.expand(Setting::kWhole, y);
      sides_[kLambda].series.expand(setting_.adjoint_generator(), adjoint);
    });

    const int count = node_count();
    const GaussRule& rule = rules_.try_emplace(count, count).first->second;
    on_both_sides([&](int side) {
      sides_[side].evaluate(rule, side == kLambda ? adjoint : (undoes ? y : nullptr));
    });
    add_moments(rule, moments);
    add_slopes_by_operators(rule);
  }

 private:
  static constexpr int kY = 0;
  static constexpr int kLambda = 1;

  // The state or the adjoint state, with the scratch memory of one thread.
  struct Side {
    Side(const Setting& setting, LargeAlgebra& own, Pacer& pacer)
        : series(setting, own, pacer), algebra(own), acted(own) {}

    // Replaces the terms by the values at the nodes. If there is a `start`, the series runs in
    // 1 - s, and its sum goes there.
    void evaluate(const GaussRule& rule, double* start) {
      points.clear();
      values.clear();
      for (const double s : rule.nodes) {
        points.push_back(start == nullptr ? s : 1 - s);
        values.push_back(series.room(static_cast<int>(values.size())));
      }
      if (start != nullptr) {
        points.push_back(1);
        values.push_back(start);
      }
      algebra.evaluate(series.terms(), points, values);
    }

    // A bound on the series where its variable is at most `reach`, relative to the first term.
    double largest(double reach) const {
      double sum = 0;
      for (int m = series.last(); m >= 0; --m) sum = sum * reach + series.norms()[m];
      return sum > 0 ? sum / series.norms()[0] : 0;
    }

    PowerSeries series;
    LargeAlgebra& algebra;
    States acted;
    std::vector<double> points;
    std::vector<double*> values;
  };

  template <class F>
  void on_both_sides(const F& f) {
    // With more than two cores, sharing each action among all of them is faster.
    if (thread_count() > 2 && sides_[kY].algebra.may_share_actions()) {
      for (const int side : {kY, kLambda}) f(side);
    } else {
      in_parallel(2, [&](int, Index side) { f(static_cast<int>(side)); });
    }
  }

  // Enough for the same error as that of ending the series. Where faint parts may matter, they are
  // enough to be exact for the product of the polynomials.
  int node_count() const {
    const PowerSeries& y = sides_[kY].series;
    double count = (y.last() + sides_[kLambda].series.last() + setting_.extra_terms() + 1) / 2.0;
    if (!y.plan.ends_early()) return static_cast<int>(std::ceil(count));
    const std::array<double, kSamples> spectrum = pacer_.spectrum_of_changes();
    for (const double rho : {2.0, 3.0, 4.5, 7.0, 12.0, 25.0}) {
      double change = 0;
      for (int k = kSamples - 1; k >= 0; --k) change = change * rho + spectrum[k];
      const double reach = GaussRule::reach(rho);
      const double largest = change * sides_[kY].largest(reach) * sides_[kLambda].largest(reach);
      count = std::min(count, GaussRule::enough_nodes(rho, largest, y.plan.tail()));
    }
    return static_cast<int>(std::ceil(std::max(count, 0.5 * (kFewestTerms + 1))));
  }

  void add_moments(const GaussRule& rule, SignalChanges& moments) {
    const Index count = std::ssize(rule.nodes);
    const Index signals = std::ssize(moments);
    if (signals == 0) return;
    overlaps_.resize(count * signals);
    on_both_sides([&](int side) {
      LargeAlgebra& algebra = sides_[side].algebra;
      double* acted = sides_[side].acted[0];
      for (Index i = count * side / 2; i < count * (side + 1) / 2; ++i) {
        const Weighted y{filled(1), sides_[kY].values[i]};
        for (int number = 0; number < signals; ++number) {
          algebra.act(Setting::kFirstAlone + number, {&y, 1}, {}, {}, acted);
          overlaps_[number * count + i] = algebra.overlap(acted, sides_[kLambda].values[i])[0];
        }
      }
    });
    for (Index number = 0; number < signals; ++number) {
      for (Index i = 0; i < count; ++i) {
        double term = rule.weights[i] * overlaps_[number * count + i];
        for (Lanes& moment : moments[number]) moment += std::exchange(term, term * rule.nodes[i]);
      }
    }
  }

  void add_slopes_by_operators(const GaussRule& rule) {
    for (std::size_t i = 0; !setting_.moving_operators.empty() && i < rule.nodes.size(); ++i) {
      const std::vector<double> signals =
          pacer_.fit().signals_at(rule.nodes[i], 0, rule.weights[i]);
      for (int number = 0; const int d : setting_.moving_operators) {
        sides_[kY].algebra.add_slopes(number++, {filled(signals[d]), sides_[kLambda].values[i]},
                                      sides_[kY].values[i]);
      }
    }
  }

  std::array<Side, 2> sides_;
  const Setting& setting_;
  const Pacer& pacer_;
  std::map<int, GaussRule> rules_;
  std::vector<double> overlaps_;  // ⟨λ|A y⟩ for each moving signal and each node
};

}  // namespace quantumdyn
