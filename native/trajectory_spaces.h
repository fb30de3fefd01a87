// The spaces of trajectories, which open their states to the events as `Flat` ones.
//
// For jumps they keep a `Tape` of the whole series. Finishing a series then leaves the state as it
// was, and whoever reads the tape `store`s the new one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "large_space.h"
#include "small_systems.h"
#include "tape.h"

namespace quantumdyn {

// A trajectory in each lane. Those of one member share their operators, which are then single
// numbers, so lanes pay up to far larger systems than in a sweep.
//
// A trajectory is a narrow packet, whose energy and rate of loss are known much better than those
// of an ensemble. So each series is that of A - μ, with μ near the state's Rayleigh quotient,
// which saves a quarter of the terms.
class TrajectoryLanes : public SmallSystems {
 public:
  // Lanes pay while a few states of each fit a core's own cache.
  static bool suits(const Problem& problem) {
    return problem.dimension() <= kMostRows && products_in_an_action(problem) <= 65536;
  }

  TrajectoryLanes(const Problem& problem, const Pattern& pattern)
      : SmallSystems(problem, pattern),
        tape_(rows_, kept_terms(problem)),
        algebra_(problem),
        levels_(problem.levels),
        is_matrix_(problem.is_matrix),
        is_taped_(problem.trajectories.kind == Trajectories::kJumps),
        // With gain a series must converge for every state, which no such shift helps.
        is_shifted_(problem.contracts),
        middles_(problem.drives.size()),
        inputs_(problem.drives.size()),
        sum_(is_taped_ ? 0 : rows_) {
    for (const Drive& drive : problem.drives) {
      mixed_.emplace_back(varies(problem, drive) ? rows_ : 0);
    }
    for (const int column : pattern.columns)
      offsets_.push_back(static_cast<std::uint16_t>(column * kLanes));
  }

  const Tape& tape() const { return tape_; }
  Flat& open() { return vectors_[kState]; }
  void store(const Flat& y) { vectors_[kState] = y; }

  // `read`, but only the elements that the watch needs.
  std::span<double> read_populations(int lane) {
    if (!is_matrix_) return read(kState, lane);
    for (Index i = 0; i < rows_ && i < levels_ * levels_; i += levels_ + 1) {
      flat()[i] = vectors_[kState][i][lane];
    }
    return flat();
  }

  void assemble(const Members& members) {
    build(members);
    for (std::size_t d = 0; d < middles_.size(); ++d) middles_[d] = middle_of(d);
    shared_values_.clear();
    if (members.front() != members.back() && !pattern_.own_terms.empty()) return;
    for (const Lanes value : values_) shared_values_.push_back(value[0]);
  }

  Lanes start_series(Vector which) {
    const Flat& y = tape_.record(0) = vectors_[which];
    tape_.exponent = {};
    squares_ = algebra_.dot(y, y);
    return sqrt(squares_);
  }

  template <int kDegree>
  Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    return next_term(fit, m, weight, summed);
  }

  void finish_series(Vector which, Mask accepted) {
    if (is_taped_) return;
    const LaneFactor factor = tape_.exponent.exponential();
    Lanes* y = vectors_[which].data();
    for (Index i = 0; i < rows_; i += kSlice) {
      Slice end = slice_at(&sum_[i]);
      end.add(filled(1), slice_at(y + i));
      const auto [a, b, c, d] = factor.times(end);
      put({accepted ? a : y[i], accepted ? b : y[i + 1], accepted ? c : y[i + 2],
           accepted ? d : y[i + 3]},
          y + i);
    }
  }

 private:
  static constexpr Index kMostRows = 4096;
  static_assert(kMostRows * kLanes <= 65536, "offsets have 16 bits");
  // The largest real part of μ, which keeps its exponential far from overflow.
  static constexpr double kMostGrowth = 20;

  struct Input {
    const double* state;
    Lanes factor;
  };

  static Lanes clamped(Lanes x, Lanes most) { return min(max(x, -most), most); }

  static bool varies(const Problem& problem, const Drive& drive) {
    return problem.program.nodes[drive.node].pace == Pace::kEachSample;
  }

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
    const auto act_with = [&](const auto& values) {
      const LaneFactor shift = tape_.exponent.scaled(filled(-weight));
      Lanes* sum = m == 0 || is_taped_ ? nullptr : sum_.data();
      return act(values.data(), shift, tape_.term(m).data(), term.data(), sum, summed);
    };
    Lanes squares = shared_values_.empty() ? act_with(values_) : act_with(shared_values_);
    if (m == 0) {
      if (is_shifted_) squares = choose_shift(fit, term);
      if (!is_taped_) sum_ = term;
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
      for (int j = degree; j >= 0; --j) sum.add(polynomial[j], slice_at(earlier[j] + i));
      put(sum, &mixed[i]);
    }
  }

  // The middle of the real diagonal of a drive's operator. That of the imaginary one is zero.
  Lanes middle_of(std::size_t drive) const {
    Lanes lowest{};
    Lanes highest{};
    for (const int slot : pattern_.slots_of_drive[drive]) {
      if (pattern_.row_of_slot[slot] != pattern_.columns[slot]) continue;
      lowest = min(lowest, values_[slot]);
      highest = max(highest, values_[slot]);
    }
    return lowest / 2 + highest / 2;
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
      for (std::size_t d = 0; d < middles_.size(); ++d) {
        middle += fit.polynomials[d][0] * middles_[d];
      }
      re += clamped((middle - re) / 2, reach);
      im += clamped(-im / 2, reach);
    }
    tape_.exponent = {clamped(re, filled(kMostGrowth)), im};
    const LaneFactor shift = tape_.exponent.scaled(filled(-1));
    Slice squares;
    for (Index i = 0; i < rows_; i += kSlice) {
      Slice rest = slice_at(&first[i]);
      shift.add_product(slice_at(&y[i]), rest);
      put(rest, &first[i]);
      squares.add(rest, rest);
    }
    return (squares.a + squares.b) + (squares.c + squares.d);
  }

  // term = shift · latest + Σ_d factor_d · A_d input_d in the `running` lanes, and else zero.
  // It is added to the `sum` if there is one, and its squares are returned. Nearly all the time of
  // trajectories is spent here.
  template <class Value>
  [[gnu::noinline]] Lanes act(const Value* value, LaneFactor shift, const Lanes* latest,
                              Lanes* term, Lanes* sum, Mask running) const {
    const bool turns = !is_matrix_;
    const std::uint16_t* offset = offsets_.data();
    const Pattern::Section* section = pattern_.sections.data();
    const Input* inputs = inputs_.data();
    Slice squares;
    for (Index i = 0; const int count : pattern_.sections_in_slice) {
      Slice next;
      if (turns) {
        shift.add_product(slice_at(latest + i), next);
      } else {
        next.add(shift.re, slice_at(latest + i));
      }
      for (const auto* end = section + count; section < end; ++section) {
        const double* y = inputs[section->drive].state;
        Slice acted;
        for (int left = section->length; left > 0; --left, value += kSlice, offset += kSlice) {
          acted.a += value[0] * load(y + offset[0]);
          acted.b += value[1] * load(y + offset[1]);
          acted.c += value[2] * load(y + offset[2]);
          acted.d += value[3] * load(y + offset[3]);
        }
        next.add(inputs[section->drive].factor, acted);
      }
      const auto kept = [&](Lanes x) { return running ? x : Lanes{}; };
      next.set({kept(next.a), kept(next.b), kept(next.c), kept(next.d)});
      put(next, term + i);
      squares.add(next, next);
      if (sum != nullptr) {
        next.add(filled(1), slice_at(sum + i));
        put(next, sum + i);
      }
      i += kSlice;
    }
    return (squares.a + squares.b) + (squares.c + squares.d);
  }

  Tape tape_;
  Lanes squares_{};  // those of the state
  Lanes margin_{};
  FlatAlgebra<false> algebra_;
  Index levels_;
  bool is_matrix_;
  bool is_taped_;
  bool is_shifted_;
  std::vector<Lanes> middles_;
  std::vector<Input> inputs_;
  std::vector<Flat> mixed_;             // for each drive that varies, what it acts on
  Flat sum_;                            // that of the terms after the state itself
  std::vector<std::uint16_t> offsets_;  // the pattern's columns, counted in numbers
  std::vector<double> shared_values_;   // empty if the lanes differ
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
