// One lane's long step by scaling and squaring, with its tangent and its adjoint.
//
// The rounds are those of `DrivenSquaring`, and all are kept. A round joins two propagators less
// the identity into F + S + S F, which the product rule differentiates.
#pragma once

#include <span>
#include <vector>

#include "algebra.h"
#include "signal_changes.h"

namespace quantumdyn {

class SquaredStep {
 public:
  SquaredStep(const Setting& setting, const Algebra& algebra, const Fit& fit, const Stride& stride,
              int lane, Index member)
      : setting_(setting),
        algebra_(algebra),
        fit_(fit),
        member_(member),
        lane_(lane),
        halvings_(DrivenSquaring::halvings_of(fit.size[lane])),
        width_(std::ldexp(1.0, -halvings_)),
        starts_(std::span(chebyshev_tables().points)
                    .first(stride.is_constant[lane] != 0 ? 1 : kSamples)) {
    std::vector<Matrix> shortest;
    for (const double s : starts_) {
      generators_.push_back(matrix(Setting::kWhole, fit.signals_at(s, lane, width_)));
      shortest.push_back(DrivenSquaring::shortest(generators_.back(), nullptr));
    }
    rounds_.push_back(std::move(shortest));
    for (int k = halvings_; k > 0; --k)
      rounds_.push_back(DrivenSquaring::doubled(rounds_.back(), k, nullptr));
  }

  // All states here are flat.
  void advance(std::span<double> y) const { add_product(change(), y, y); }
  void undo(std::span<double> y) const { add_product(change().transposed(), y, y); }

  void advance_with_tangent(const SignalChanges& changes, std::span<double> y,
                            std::span<double> tangent) const {
    std::vector<Matrix> by_start;
    for (std::size_t i = 0; i < starts_.size(); ++i) {
      const Matrix own = change_of_generator(changes, starts_[i]);
      by_start.push_back(own);
      by_start.back().add_product(0.5, own, generators_[i], nullptr);
      by_start.back().add_product(0.5, generators_[i], own, nullptr);
    }
    for (int k = halvings_; k > 0; --k) {
      const std::vector<Matrix>& values = rounds_[halvings_ - k];
      std::vector<Matrix> joined;
      for (int i = 0; i < std::ssize(rounds_[halvings_ - k + 1]); ++i) {
        const auto [early, late] = DrivenSquaring::halves(i, k);
        const Matrix first = DrivenSquaring::interpolated(by_start, early);
        const Matrix second = DrivenSquaring::interpolated(by_start, late);
        joined.push_back(first);
        joined.back().add(1, second);
        joined.back().add_product(1, second, DrivenSquaring::interpolated(values, early), nullptr);
        joined.back().add_product(1, DrivenSquaring::interpolated(values, late), first, nullptr);
      }
      by_start = std::move(joined);
    }
    advance(tangent);
    add_product(by_start[0], y, tangent);
    advance(y);
  }

  // Takes the adjoint state from the end of the step to its start, where the state is `y`.
  void pull_back(std::span<const double> y, std::span<double> adjoint, SignalChanges& moments,
                 const Gradient& gradient) const {
    std::vector<Matrix> slopes(1, Matrix(std::ssize(y)));
    for (Index j = 0; j < std::ssize(y); ++j) {
      for (Index i = 0; i < std::ssize(y); ++i) slopes[0].add_at(i, j, adjoint[i] * y[j]);
    }
    for (int k = 1; k <= halvings_; ++k) slopes = halved(slopes, k);
    for (std::size_t i = 0; i < starts_.size(); ++i) {
      const Matrix turned = generators_[i].transposed();
      Matrix slope = slopes[i];
      slope.add_product(0.5, slopes[i], turned, nullptr);
      slope.add_product(0.5, turned, slopes[i], nullptr);
      pull_back_generator(slope.scaled(width_), starts_[i], moments, gradient);
    }
    add_product(change().transposed(), adjoint, adjoint);
  }

 private:
  const Matrix& change() const { return rounds_.back()[0]; }

  static void add_product(const Matrix& matrix, std::span<const double> x, std::span<double> sum) {
    std::vector<double> product(x.size());
    matrix.apply(1, x, product);
    for (std::size_t i = 0; i < x.size(); ++i) sum[i] += product[i];
  }

  Matrix matrix(int generator, std::span<const double> weights) const {
    return shifted_matrix(setting_.generators[generator], member_, weights,
                          algebra_.scales(generator), lane_);
  }

  Matrix change_of_generator(const SignalChanges& changes, double s) const {
    std::vector<double> weights(fit_.polynomials.size());
    for (int number = 0; const int d : setting_.moving_signals) {
      const int degree = setting_.varies(d) ? kSamples - 1 : 0;
      for (int j = degree; j >= 0; --j)
        weights[d] = weights[d] * s + width_ * changes[number][j][lane_];
      ++number;
    }
    Matrix sum = matrix(Setting::kWhole, weights);
    const std::vector<double> signals = fit_.signals_at(s, lane_, width_);
    weights.clear();
    for (const int d : setting_.moving_operators) weights.push_back(signals[d]);
    sum.add(1, matrix(Setting::kOther, weights));
    return sum;
  }

  // From the slopes by the propagators that round k gave to the slopes by those that it joined.
  std::vector<Matrix> halved(const std::vector<Matrix>& slopes, int k) const {
    const std::vector<Matrix>& values = rounds_[halvings_ - k];
    std::vector<Matrix> result(values.size(), Matrix(values[0].size()));
    const auto spread = [&](const Matrix& slope, double s) {
      for (int j = 0; j < std::ssize(result); ++j) {
        result[j].add(result.size() == 1 ? 1 : DrivenSquaring::lagrange_weight(j, s), slope);
      }
    };
    for (int i = 0; i < std::ssize(slopes); ++i) {
      const auto [early, late] = DrivenSquaring::halves(i, k);
      Matrix by_first = slopes[i];
      by_first.add_product(1, DrivenSquaring::interpolated(values, late).transposed(), slopes[i],
                           nullptr);
      spread(by_first, early);
      Matrix by_second = slopes[i];
      by_second.add_product(1, slopes[i], DrivenSquaring::interpolated(values, early).transposed(),
                            nullptr);
      spread(by_second, late);
    }
    return result;
  }

  // From the slope by h·A(s).
  void pull_back_generator(const Matrix& slope, double s, SignalChanges& moments,
                           const Gradient& gradient) const {
    for (int number = 0; number < std::ssize(moments); ++number) {
      const double overlap = slope.overlap(matrix(Setting::kFirstAlone + number, std::array{1.0}));
      double power = 1;
      for (int j = 0; j < kSamples; ++j, power *= s) {
        moments[number][j][lane_] += overlap * (starts_.size() == 1 ? 1 / (j + 1.0) : power);
      }
    }
    const std::vector<double> signals = fit_.signals_at(s, lane_, 1);
    for (const int d : setting_.moving_operators) {
      for (const Term& term : setting_.problem.drives[d].terms) {
        if (!setting_.variation.moves(term)) continue;
        pull_back_real_elements(
            setting_.problem, term, member_, gradient,
            [&](Index row, Index column) { return signals[d] * slope.at(row, column); });
      }
    }
  }

  const Setting& setting_;
  const Algebra& algebra_;
  const Fit& fit_;
  Index member_;
  int lane_;
  int halvings_;
  double width_;  // of the shortest propagators, as a share of the step
  std::span<const double> starts_;
  std::vector<Matrix> generators_;  // width · h·A at each start
  std::vector<std::vector<Matrix>> rounds_;
};

}  // namespace quantumdyn
