// The spaces of trajectories, which open their states to the events as `Flat` ones.
//
// For jumps they keep a `Tape` of the whole series. Finishing a series then leaves the state as it
// was, and whoever reads the tape `store`s the new one.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "large_space.h"
#include "strip_operators.h"
#include "tape.h"

namespace quantumdyn {

// A trajectory in each lane. Those of one member share their operators, which are then single
// numbers, so lanes pay up to far larger systems than in a sweep.
//
// A trajectory is a narrow packet, whose energy and rate of loss are known much better than those
// of an ensemble. So each series is that of A - μ, with μ near the state's Rayleigh quotient,
// which saves a quarter of the terms.
class TrajectoryLanes {
 public:
  static constexpr int kWidth = kLanes;

  // Lanes pay while a few states of each fit a core's own cache.
  static bool suits(const Problem& problem) {
    return Strips::can_index(problem) && products_in_an_action(problem) <= 65536;
  }

  TrajectoryLanes(const Problem& problem, const Strips& strips)
      : rows_((problem.dimension() + kSlice - 1) / kSlice * kSlice),
        operators_(problem, strips),
        tape_(rows_, kept_terms(problem)),
        algebra_(problem),
        levels_(problem.levels),
        is_matrix_(problem.is_matrix),
        is_taped_(problem.trajectories.kind == Trajectories::kJumps),
        // With gain a series must converge for every state, which no such shift helps.
        is_shifted_(problem.contracts),
        inputs_(problem.drives.size()),
        vectors_{Flat(rows_), Flat(problem.contracts ? 0 : rows_)},
        sum_(is_taped_ ? 0 : rows_),
        flat_(problem.dimension()) {
    for (const Drive& drive : problem.drives) {
      mixed_.emplace_back(varies(problem, drive) ? rows_ : 0);
    }
  }

  const std::vector<Scale>& scales() const { return operators_.scales(); }
  const Tape& tape() const { return tape_; }
  Flat& open() { return vectors_[kState]; }
  void store(const Flat& y) { vectors_[kState] = y; }

  std::span<double> flat() { return flat_; }

  std::span<double> read(Vector which, int lane) {
    const Flat& y = vectors_[which];
    for (std::size_t i = 0; i < flat_.size(); ++i) flat_[i] = y[i][lane];
    return flat_;
  }

  // `read`, but only the elements that the watch needs.
  std::span<double> read_populations(int lane) {
    if (!is_matrix_) return read(kState, lane);
    for (Index i = 0; i < levels_ * levels_; i += levels_ + 1) flat_[i] = vectors_[kState][i][lane];
    return flat_;
  }

  void write(Vector which, int lane) {
    Flat& y = vectors_[which];
    for (std::size_t i = 0; i < flat_.size(); ++i) y[i][lane] = flat_[i];
  }

  void assemble(const Members& members) {
    operators_.assemble(members);
    for (Flat& y : vectors_) std::ranges::fill(y, Lanes{});
    // A member that failed may have left NaN.
    std::ranges::fill(sum_, Lanes{});
  }

  Lanes start_series(Vector which) {
    const Flat& y = vectors_[which];
    Flat& first = tape_.record(0);
    Slice squares;
    for (Index i = 0; i < rows_; i += kSlice) {
      const Slice part = Slice::at(&y[i]);
      put(part, &first[i]);
      squares.add(part, part);
    }
    tape_.exponent = {};
    squares_ = squares.total();
    return sqrt(squares_);
  }

  template <int kDegree>
  Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    return next_term(fit, m, weight, summed);
  }

  void finish_series(Vector which, Mask accepted) {
    if (is_taped_) return;
    const LaneFactor factor = tape_.exponent.exponential();
    // Terms join the sum in pairs, so the last may be left over.
    const Lanes left_over = filled(tape_.last() % 2);
    const Lanes* last = tape_.term(tape_.last()).data();
    Lanes* y = vectors_[which].data();
    for (Index i = 0; i < rows_; i += kSlice) {
      Slice end = Slice::at(&sum_[i]);
      put({}, &sum_[i]);
      end.add(left_over, Slice::at(last + i));
      end.add(filled(1), Slice::at(y + i));
      const auto [a, b, c, d] = factor.times(end);
      put({accepted ? a : y[i], accepted ? b : y[i + 1], accepted ? c : y[i + 2],
           accepted ? d : y[i + 3]},
          y + i);
    }
  }

 private:
  // The largest real part of μ, which keeps its exponential far from overflow.
  static constexpr double kMostGrowth = 20;

  static Lanes clamped(Lanes x, Lanes most) { return min(max(x, -most), most); }

  static int kept_terms(const Problem& problem) {
    if (problem.trajectories.kind == Trajectories::kJumps) return kMostTerms + 1;
    const auto is_varying = [&](const Drive& drive) { return varies(problem, drive); };
    return std::ranges::any_of(problem.drives, is_varying) ? kSamples + 1 : 2;
  }

  [[gnu::noinline]] Lanes next_term(const Fit& fit, int m, double weight, Mask summed) {
    Flat& term = tape_.record(m + 1);
    for (std::size_t d = 0; d < inputs_.size(); ++d) {
      const Polynomial& polynomial = fit.polynomials[d];
      inputs_[d] = {numbers(tape_.term(m)), weight * polynomial[0]};
      if (mixed_[d].empty()) continue;
      convolve(polynomial, std::min(fit.degrees[d], m), m, mixed_[d]);
      inputs_[d] = {numbers(mixed_[d]), filled(weight)};
    }
    // It must be zero past the state's end, where an earlier series may have left NaN.
    std::fill(term.begin() + std::ssize(flat_), term.end(), Lanes{});
    const LaneFactor shift = tape_.exponent.scaled(filled(-weight));
    double* sum = m % 2 == 0 || is_taped_ ? nullptr : numbers(sum_);
    Lanes squares = operators_.act(
        {inputs_.data(), shift.re, shift.im, summed, numbers(tape_.term(m)), numbers(term), sum});
    if (m == 0) {
      if (is_shifted_) squares = choose_shift(fit, term);
      // The loop bounds the next term by ‖A‖ times this one's norm, where ‖A‖ + |μ| is due.
      const Lanes size = abs(tape_.exponent.re) + abs(tape_.exponent.im);
      margin_ = fit.sizes[0] > 0 ? 1 + size / fit.sizes[0] : filled(1);
    }
    return margin_ * sqrt(squares);
  }

  // mixed = Σ_j c_j y_{m-j}.
  void convolve(const Polynomial& polynomial, int degree, int m, Flat& mixed) const {
    std::array<const Lanes*, kSamples> earlier{};
    for (int j = 0; j <= degree; ++j) earlier[j] = tape_.term(m - j).data();
    for (Index i = 0; i < rows_; i += kSlice) {
      Slice sum;
      for (int j = degree; j >= 0; --j) sum.add(polynomial[j], Slice::at(earlier[j] + i));
      put(sum, &mixed[i]);
    }
  }

  // Takes μ times the state from the `first` term, and returns the squares of the rest.
  Lanes choose_shift(const Fit& fit, Flat& first) {
    const Flat& y = tape_.term(0);
    const Lanes inverse = squares_ > 0 ? 1 / squares_ : Lanes{};
    Lanes re = algebra_.dot(y, first) * inverse;
    Lanes im = algebra_.cross(y, first) * inverse;
    if (is_taped_) {
      // Steps between jumps are long, so the packet's faint tails set the number of terms too.
      // It is least about halfway to the middle of the spectrum, if the packet reaches that far.
      const Lanes variance = algebra_.dot(first, first) * inverse - re * re - im * im;
      const Lanes reach = 4 * sqrt(max(variance, Lanes{}));
      Lanes middle{};
      for (std::size_t d = 0; d < inputs_.size(); ++d) {
        middle += fit.polynomials[d][0] * operators_.middle_of_diagonal(d);
      }
      re += clamped((middle - re) / 2, reach);
      im += clamped(-im / 2, reach);
    }
    tape_.exponent = {clamped(re, filled(kMostGrowth)), im};
    const LaneFactor shift = tape_.exponent.scaled(filled(-1));
    Slice squares;
    for (Index i = 0; i < rows_; i += kSlice) {
      Slice rest = Slice::at(&first[i]);
      shift.add_product(Slice::at(&y[i]), rest);
      put(rest, &first[i]);
      squares.add(rest, rest);
    }
    return squares.total();
  }

  Index rows_;  // of a state, filled up with zeros to whole slices
  StripOperators operators_;
  Tape tape_;
  Lanes squares_{};  // those of the state
  Lanes margin_{};
  FlatAlgebra<false> algebra_;
  Index levels_;
  bool is_matrix_;
  bool is_taped_;
  bool is_shifted_;
  std::vector<TermRequest::Input> inputs_;
  std::array<Flat, 2> vectors_;
  std::vector<Flat> mixed_;  // for each drive that varies, what it acts on
  Flat sum_;                 // that of the terms after the state itself, and zero between series
  std::vector<double> flat_;
};

class LargeTrajectory : public LargeSpace {
 public:
  LargeTrajectory(const Problem& problem, const Layout& layout, const Monitor* monitor)
      : LargeSpace(problem, layout, monitor),
        tape_((problem.dimension() + kInASlice - 1) / kInASlice * kSlice, kMostTerms + 1),
        is_taped_(problem.trajectories.kind == Trajectories::kJumps) {}

  const Tape& tape() const { return tape_; }

  // A copy, in the place of the tape's first term.
  Flat& open() {
    Flat& y = tape_.record(0);
    std::ranges::copy(read(kState, 0), numbers(y));
    return y;
  }

  void store(const Flat& y) {
    std::copy_n(numbers(y), flat().size(), flat().begin());
    write(kState, 0);
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the loop knows its space's type.
  Lanes start_series(Vector which) {
    if (is_taped_) open();
    return LargeSpace::start_series(which);
  }

  template <int kDegree>
  Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    const Lanes norm = LargeSpace::add_term<kDegree>(fit, m, weight, summed);
    if (is_taped_) copy_term(fit, m + 1, numbers(tape_.record(m + 1)));
    return norm;
  }

  void finish_series(Vector which, Mask accepted) {
    if (!is_taped_) LargeSpace::finish_series(which, accepted);
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  static constexpr Index kInASlice = Index{kSlice} * kLanes;
  Tape tape_;
  bool is_taped_;
};

static_assert(Space<TrajectoryLanes> && Space<LargeTrajectory>);

}  // namespace quantumdyn
