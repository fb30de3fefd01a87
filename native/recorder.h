// One column's way in and out: its initial state, the saved states, the observables and the watch.
//
// The loop's state lacks the phase of the shifts, and is scaled by a power of two so that no square
// of it overflows. Both are put back here.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "faint.h"
#include "kronecker.h"
#include "problem.h"
#include "threads.h"

namespace quantumdyn {

class Recorder {
 public:
  // Fills the flat state `y`. `readings` has room for each gauge. A trajectory names the initial
  // state that it has `drawn`.
  void start(const Problem& problem, Index member, Index column, std::span<double> readings,
             std::span<double> y, std::optional<Index> drawn = {}) {
    problem_ = &problem;
    member_ = member;
    column_ = column;
    readings_ = readings;
    phase_ = lost_phase_ = 0;
    largest_values_.assign(problem.observables.size(), 0);
    has_faint_value_ = false;
    dim_observables_.clear();
    // One column of a propagator may be dark, however strong the drive. A trajectory is only drawn.
    is_barely_excited_ = problem.trajectories.kind == Trajectories::kNone &&
                         (problem.is_matrix || problem.columns == 1);
    if (is_barely_excited_ && !problem.is_matrix && problem.levels > 2) {
      for (const Observable& observable : problem.observables)
        dim_observables_.push_back(&observable);
    }
    for (Index i = 0; i < problem.elements(); ++i) {
      const Complex value = problem.initial.at(member, i * problem.starts + drawn.value_or(column));
      if (problem.is_matrix) {
        y[i] = value.re;
      } else {
        y[2 * i] = value.re;
        y[2 * i + 1] = value.im;
      }
    }
    double largest = 0;
    for (const double x : y) largest = std::max(largest, std::abs(x));
    const bool is_extreme = largest > 0 && (largest < 1e-10 || largest > 1e10);
    scale_ = is_extreme ? std::ldexp(1.0, std::clamp(std::ilogb(largest), -1000, 1000)) : 1;
    const double inverse = 1 / scale_;
    double squares = 0;
    for (double& x : y) {
      x *= inverse;
      squares += x * x;
    }
    initial_norm_ = std::sqrt(squares);
  }

  double initial_norm() const { return initial_norm_; }

  // By Kahan's compensated sum, since the phase may reach millions of radians in as many steps.
  void add_phase(double angle) {
    const double corrected = angle - lost_phase_;
    const double sum = phase_ + corrected;
    lost_phase_ = (sum - phase_) - corrected;
    phase_ = sum;
  }

  bool has_work_at(Index save) const {
    const Problem& p = *problem_;
    return p.states.size > 0 || !p.observables.empty() || save == p.times.length - 1;
  }

  // The observables are measured, unless their values are `known`.
  void save(Index save, std::span<const double> y, std::span<const Complex> known = {}) {
    const Problem& p = *problem_;
    const Complex factor =
        phase_ == 0 ? Complex{scale_, 0} : Complex{std::cos(phase_), std::sin(phase_)} * scale_;
    if (p.states.size > 0) write_state(p.states, save, y, factor);
    if (save == p.times.length - 1) write_state(p.final, 0, y, factor);
    const auto measure_one = [&](int /*thread*/, Index number) {
      const Observable& observable = p.observables[number];
      const Complex value = known.empty() ? measure(observable, y, factor) : known[number];
      largest_values_[number] = std::max(largest_values_[number], value.magnitude());
      const Index place = save * p.columns + column_;
      observable.values.set(member_, observable.is_real ? place : 2 * place, value.re);
      if (!observable.is_real) observable.values.set(member_, 2 * place + 1, value.im);
    };
    if (p.levels >= 4096) {
      in_parallel(std::ssize(p.observables), std::ref(measure_one));
    } else {
      for (Index number = 0; number < std::ssize(p.observables); ++number) measure_one(0, number);
    }
    // A value that is still exactly zero after the first interval is kept so by a symmetry.
    has_faint_value_ = std::ranges::any_of(largest_values_, [&](double x) {
      return x < kFaint * scale_ * initial_norm_ && (x > 0 || save == 0);
    });
  }

  // Whether elements far below the norm are likely to be what is asked for, as under a weak drive:
  // a state lies almost wholly in one level, or an observable has stayed small.
  bool has_faint_parts() const {
    return is_barely_excited_ || (may_fade() && has_faint_value_) || !dim_observables_.empty();
  }

  bool watches() const { return problem_->gauges > 0 || may_fade() || has_faint_parts(); }

  // Readings are shares of the initial size, or of the present one if gain has raised that.
  void watch(std::span<const double> y) {
    const Problem& p = *problem_;
    if (may_fade() || is_barely_excited_) {
      is_barely_excited_ =
          Populations(p.levels, [&](Index i) { return population(y, i); }).is_barely_excited();
    }
    if (!is_barely_excited_) {
      std::erase_if(dim_observables_,
                    [&](const Observable* x) { return reads_bright_level(*x, y); });
    }
    const double weight = p.column_weights.at(member_, column_);
    if (weight == 0 || initial_norm_ == 0) return;
    const double unit = weight / (p.is_matrix ? initial_norm_ : initial_norm_ * initial_norm_);
    for (Index gauge = 0; gauge < p.gauges; ++gauge) {
      double total = 0;
      double weighted = 0;
      for (Index i = 0; i < p.levels; ++i) {
        total += population(y, i);
        weighted += population(y, i) * p.gauge_weights.at(member_, i * p.gauges + gauge);
      }
      readings_[gauge] = std::max(readings_[gauge], unit * weighted / std::max(unit * total, 1.0));
    }
  }

  // The peak of a gauge since it was last taken.
  double take_reading(Index gauge) { return std::exchange(readings_[gauge], 0); }

 private:
  // Decay may bring a matrix back to faint parts, and a qubit's are too few to look for that.
  bool may_fade() const { return problem_->is_matrix && problem_->levels > 2; }

  double population(std::span<const double> y, Index level) const {
    if (problem_->is_matrix) return std::abs(y[level * (problem_->levels + 1)]);
    return y[2 * level] * y[2 * level] + y[2 * level + 1] * y[2 * level + 1];
  }

  // Whether an observable acts on an amplitude of a ket that is not faint.
  bool reads_bright_level(const Observable& observable, std::span<const double> y) const {
    const double faint = kFaint * initial_norm_;
    const auto is_bright = [&](Element x) { return population(y, x.column) > faint * faint; };
    return first_element(observable, problem_->levels, member_, is_bright).row >= 0;
  }

  // A packed matrix holds the real part as its symmetric part, and the imaginary part as the rest.
  Complex unpacked(std::span<const double> y, Index row, Index column) const {
    const double direct = y[row * problem_->levels + column];
    const double mirrored = y[column * problem_->levels + row];
    return {(direct + mirrored) / 2, (direct - mirrored) / 2};
  }

  void write_state(const Buffer& buffer, Index save, std::span<const double> y,
                   Complex factor) const {
    const Problem& p = *problem_;
    Index place = 2 * (save * p.elements() * p.columns + column_);
    const auto write = [&](Complex value) {
      buffer.set(member_, place, value.re);
      buffer.set(member_, place + 1, value.im);
      place += 2 * p.columns;
    };
    for (Index i = 0; i < p.levels; ++i) {
      if (!p.is_matrix) write(factor * Complex{y[2 * i], y[2 * i + 1]});
      for (Index j = 0; p.is_matrix && j < p.levels; ++j) write(unpacked(y, i, j) * scale_);
    }
  }

  Complex measure(const Observable& observable, std::span<const double> y, Complex factor) const {
    const Problem& p = *problem_;
    Complex total;
    const auto add_run = [&](Index row, Index column, Complex value, Index length) {
      Complex sum;
      for (Index i = row, j = column; i < row + length; ++i, ++j) {
        if (p.is_matrix) {
          sum += unpacked(y, j, i);
        } else {
          const Complex ket{y[2 * j], y[2 * j + 1]};
          sum += observable.is_amplitude ? ket : Complex{y[2 * i], -y[2 * i + 1]} * ket;
        }
      }
      total += value * sum;
    };
    for (const Term& term : observable.terms) {
      for_each_run(term.factors, 1, p.levels, member_, coefficient_of(term, member_), add_run);
    }
    return p.is_matrix || observable.is_amplitude ? total * factor : total * scale_ * scale_;
  }

  const Problem* problem_ = nullptr;
  Index member_ = 0;
  Index column_ = 0;
  std::span<double> readings_;
  double scale_ = 1;
  double initial_norm_ = 0;
  double phase_ = 0;
  double lost_phase_ = 0;
  std::vector<double> largest_values_;  // of each observable, so far
  bool has_faint_value_ = false;
  // Those of a ket that have read only faint amplitudes so far, as of a dim mode beside a bright
  // one.
  std::vector<const Observable*> dim_observables_;
  bool is_barely_excited_ = false;
};

}  // namespace quantumdyn
