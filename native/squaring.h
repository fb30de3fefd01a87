// Long steps by scaling and squaring, whose cost grows only with the logarithm of ‖hA‖.
//
// Propagators are carried less the identity, so that the first, short ones keep their digits.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "fit.h"
#include "kronecker.h"
#include "matrix.h"
#include "noise.h"

namespace quantumdyn {

// The most real numbers in a state for which matrices are formed: under a constant generator, and
// under one that varies.
constexpr Index kLargestSquared = 1024;
constexpr Index kLargestSquaredWithDrive = 256;

// Σ_d weights_d (A_d - i·shift_d) on a flat state. With a `nudge`, each element is off by up to
// that share, as another rounding would leave it.
inline Matrix generator_matrix(const Problem& problem, Index member,
                               std::span<const double> weights, double shift, double nudge = 0) {
  Matrix matrix(problem.dimension());
  Index count = 0;
  for (std::size_t d = 0; d < weights.size(); ++d) {
    for (const Term& term : problem.drives[d].terms) {
      for_each_real_element(problem, term, member, [&](Index row, Index column, double value) {
        matrix.add_at(row, column, weights[d] * value * (1 + nudge * noise(count++)));
      });
    }
  }
  for (Index row = 0; shift != 0 && row < problem.dimension(); ++row) {
    matrix.add_at(row, row ^ 1, row % 2 == 0 ? shift : -shift);
  }
  return matrix;
}

// The same, with the shifts that a space has chosen for this lane.
inline Matrix shifted_matrix(const Problem& problem, Index member, std::span<const double> weights,
                             const std::vector<Scale>& scales, int lane) {
  double shift = 0;
  for (std::size_t d = 0; d < weights.size(); ++d) shift += weights[d] * scales[d].shift[lane];
  return generator_matrix(problem, member, weights, shift);
}

// The propagators of a constant generator over τ, 2τ, 4τ, ... Any time is a sum of these and of a
// remainder below τ, so one set serves every save time and every column.
class Propagators {
 public:
  Propagators(Matrix generator, double bound)
      : generator_(std::move(generator)), base_(std::ldexp(1.0, -std::ilogb(bound) - 4)) {}

  // Advances `y` by the longest of the times that is at most `h`, or by `h` if that is below τ.
  // Returns the time.
  double advance(std::span<double> y, double h, const Monitor* monitor) {
    change_.assign(y.begin(), y.end());
    const auto add_change = [&] {
      for (std::size_t i = 0; i < y.size(); ++i) y[i] += change_[i];
    };
    if (h < base_) {
      for (int m = 1; m <= kDegree; ++m) {
        generator_.apply(h / m, change_, change_);
        add_change();
      }
      return h;
    }
    const int doublings = std::ilogb(h / base_);
    while (std::ssize(powers_) <= doublings) add_power(monitor);
    powers_[doublings].apply(1, change_, change_);
    add_change();
    return std::ldexp(base_, doublings);
  }

 private:
  // With ‖τA‖ <= 1/8, the next term of the series is below rounding.
  static constexpr int kDegree = 10;

  void add_power(const Monitor* monitor) {
    if (!powers_.empty()) {
      Matrix twice = powers_.back().scaled(2);
      twice.add_product(1, powers_.back(), powers_.back(), monitor);
      powers_.push_back(std::move(twice));
      return;
    }
    Matrix rest = generator_.scaled(base_ / kDegree);
    for (int m = kDegree - 1; m > 0; --m) {
      Matrix next = generator_.scaled(base_ / m);
      next.add_product(base_ / m, generator_, rest, monitor);
      rest = std::move(next);
    }
    powers_.push_back(std::move(rest));
  }

  Matrix generator_;
  double base_;
  std::vector<Matrix> powers_;
  std::vector<double> change_;
};

// Those of one member, by the values of its signals. What is kept changes no result.
class KnownPropagators {
 public:
  // How many fit into about 128 MB, with some twenty powers each.
  static Index capacity(const Problem& problem) {
    const Index bytes = 20 * (8 * problem.dimension() * problem.dimension() + 64);
    return std::max<Index>((Index{1} << 27) / bytes, 2);
  }

  // Call it between steps, since it may drop what `find` returned.
  void make_room(const Problem& problem, Index member) {
    if (member != member_ || std::ssize(known_) > capacity(problem)) known_.clear();
    member_ = member;
  }

  Propagators& find(const Problem& problem, const std::vector<double>& signals, double shift,
                    double bound, double nudge) {
    auto found = known_.find({signals, nudge});
    if (found == known_.end()) {
      Propagators fresh(generator_matrix(problem, member_, signals, shift, nudge), bound);
      found = known_.emplace(std::pair(signals, nudge), std::move(fresh)).first;
    }
    return found->second;
  }

 private:
  Index member_ = -1;
  std::map<std::pair<std::vector<double>, double>, Propagators> known_;
};

// Under a smooth drive, the propagator over a short time depends on when it starts as smoothly as
// the signals do, however fast the decay. So it is held by its values for `kSamples` starts, which
// are spread over those that keep it inside the step, and each round joins two in a row.
class DrivenSquaring {
 public:
  // The ‖hA‖ above which it is cheaper than series.
  static double threshold(Index dimension) {
    return 1000 + std::pow(static_cast<double>(dimension), 3) / 100;
  }

  // About those of one core for a step: some forty rounds of products and interpolations.
  static double cycles(Index dimension) {
    const auto n = static_cast<double>(dimension);
    return 40 * kSamples * (n * n * n / 6 + 4 * kSamples * n * n + 2000);
  }

  // A bound on what the interpolation misses in this `fraction` of a lane's step. It holds the
  // first order in the change of A exactly, and the rest is bounded on Bernstein ellipses.
  static double error(const Fit& fit, int lane, double fraction) {
    double least = kInfinity;
    for (const double radius : {3.0, 5.0, 8.0, 12.0, 20.0, 40.0}) {
      const double farthest = fraction * (2 + radius + 1 / radius) / 4;
      double half = 0;
      for (int j = fit.degree; j > 0; --j)
        half = (half + fraction * fit.sizes[j][lane] / 2) * farthest;
      half = std::min(half, 60.0);
      least = std::min(least, 8 * std::pow(radius, -kSamples) * half * half * std::exp(half));
    }
    return least;
  }

  static void advance(const Problem& problem, Index member, const Fit& fit,
                      const std::vector<Scale>& scales, int lane, std::span<double> y,
                      const Monitor* monitor) {
    const int halvings = halvings_of(fit.size[lane]);
    std::vector<Matrix> by_start;
    for (const double s : chebyshev_tables().points) {
      const std::vector<double> weights = fit.signals_at(s, lane, std::ldexp(1.0, -halvings));
      by_start.push_back(shortest(shifted_matrix(problem, member, weights, scales, lane), monitor));
    }
    for (int k = halvings; k > 0; --k) by_start = doubled(by_start, k, monitor);
    std::vector<double> change(y.size());
    by_start[0].apply(1, y, change);
    for (std::size_t i = 0; i < y.size(); ++i) y[i] += change[i];
  }

  // So short a start that second order is exact to rounding.
  static int halvings_of(double size) { return std::ilogb(size) + 27; }

  static Matrix shortest(const Matrix& generator, const Monitor* monitor) {
    Matrix change = generator;
    change.add_product(0.5, generator, generator, monitor);
    return change;
  }

  // From the propagators over 2⁻ᵏ of the step to those over twice that. One start alone stands for
  // a generator that is constant.
  static std::vector<Matrix> doubled(const std::vector<Matrix>& by_start, int k,
                                     const Monitor* monitor) {
    std::vector<Matrix> joined;
    for (int i = 0; i < (k == 1 ? 1 : std::ssize(by_start)); ++i) {
      const auto [early, late] = halves(i, k);
      const Matrix first = interpolated(by_start, early);
      const Matrix second = interpolated(by_start, late);
      joined.push_back(first);
      joined.back().add(1, second);
      joined.back().add_product(1, second, first, monitor);
    }
    return joined;
  }

  // Where the two halves of start `i` begin, as shares of the starts that a half may have.
  static std::array<double, 2> halves(int i, int k) {
    const double width = std::ldexp(1.0, -k);
    const double start = chebyshev_tables().points[i] * (1 - 2 * width);
    return {start / (1 - width), (start + width) / (1 - width)};
  }

  // On the differences from the first, which are small.
  static Matrix interpolated(const std::vector<Matrix>& values, double s) {
    Matrix sum(values[0].size());
    Matrix difference(values[0].size());
    for (int i = 1; i < std::ssize(values); ++i) {
      difference = values[i];
      difference.add(-1, values[0]);
      sum.add(lagrange_weight(i, s), difference);
    }
    sum.add(1, values[0]);
    return sum;
  }

  static double lagrange_weight(int i, double s) {
    const auto& points = chebyshev_tables().points;
    double above = 1;
    double below = 1;
    for (int j = 0; j < kSamples; ++j) {
      above *= j == i ? 1 : s - points[j];
      below *= j == i ? 1 : points[i] - points[j];
    }
    return above / below;
  }
};

}  // namespace quantumdyn
