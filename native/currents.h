// Currents that steer the motion and are constant in each *bin* of time, as events of the loop.
//
// Given currents are read from an array. The result is the logarithm of the weight that they gain.
// Drawn ones are their means at the start of the bin, plus white noise. A *twin* with the same
// noise and bins twice as long then crosses each interval first, and its distance measures the
// error.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "events.h"
#include "flat.h"
#include "random.h"
#include "space.h"

namespace quantumdyn {

template <class S>
class Currents final : public NoEvents {
  static constexpr bool kIsLarge = S::kWidth == 1;

 public:
  static constexpr bool kRescales = true;

  Currents(const Problem& problem, S& space, std::vector<Lane>& lanes)
      : problem_(problem),
        own_(problem.trajectories),
        space_(space),
        lanes_(lanes),
        algebra_(problem),
        walkers_(S::kWidth),
        signals_(problem),
        means_(own_.channels.size()),
        are_drawn_(own_.kind == Trajectories::kDrawnCurrents) {
    for (const Channel& channel : own_.channels) {
      for (const Drive& part : channel.parts) parts_.emplace_back(problem, part.terms, true);
    }
  }

  void assemble(const Members& members, Tallies& /*tallies*/) override {
    signals_.assemble(members);
    for (FlatOperator<kIsLarge>& part : parts_) part.assemble(members);
  }

  std::optional<Index> start(int i) override {
    const Cursor& cursor = lanes_[i].cursor;
    walkers_[i] = {};
    walkers_[i].draws = Draws(own_.seed, cursor.member, cursor.column);
    return walkers_[i].draws.start(problem_, cursor.member);
  }

  void after_start(int i) override {
    const std::span<double> y = space_.flat();
    if (has_twin(i)) walkers_[i].other.assign(y.begin(), y.end());
    if (!are_drawn_) widen_bound(i, 1, problem_.initial_error.at(lanes_[i].cursor.member));
  }

  bool before_steps() override {
    const auto is_new = [&](int i) { return lanes_[i].is_active && walkers_[i].is_in_a_new_bin; };
    bool has_changed = false;
    for (int i = 0; i < S::kWidth; ++i) has_changed |= is_new(i);
    if (has_changed && are_drawn_) find_means();
    for (int i = 0; i < S::kWidth; ++i) {
      if (is_new(i)) enter_bin(i);
    }
    return has_changed;
  }

  void after_advance(Mask lanes) override {
    Flat& y = space_.open();
    const Lanes found = algebra_.weight(y);
    const Lanes weight = of_systems<kIsLarge>(
        [&](int i) { return lanes[i] == 0 ? 1 : (found[i] > 0 ? found[i] : std::nan("")); });
    const Lanes factor = algebra_.normaliser(weight);
    for (Lanes& x : y) x *= factor;
    space_.store(y);
    for (int i = 0; !are_drawn_ && i < S::kWidth; ++i) {
      walkers_[i].log_weight += std::log(weight[i]);
      walkers_[i].factor = factor[i];
    }
  }

  void after_step(int i) override {
    if (!are_drawn_) widen_bound(i, walkers_[i].factor, lanes_[i].step.error);
  }

  void after_segment(int i) override {
    Lane& lane = lanes_[i];
    Walker& walker = walkers_[i];
    if (lane.cursor.target < lane.cursor.end_of_bin) return;
    for (Index gauge = 0; !walker.is_twin && gauge < problem_.gauges; ++gauge) {
      own_.bin_readings.set(lane.cursor.member, place_of_bin(i) * problem_.gauges + gauge,
                            lane.recorder.take_reading(gauge));
    }
    if (!walker.is_twin || !lane.cursor.is_at_a_save(problem_)) return;
    // The twin has crossed the interval. Back to its start, for the trajectory itself.
    lane.cursor = walker.cursor;
    lane.recorder = walker.recorder;
    for (Index gauge = 0; gauge < problem_.gauges; ++gauge) lane.recorder.take_reading(gauge);
    swap_with_other(i);
  }

  void save(int i) override {
    const Cursor& cursor = lanes_[i].cursor;
    own_.at_saves.set(cursor.member, cursor.column * problem_.times.length + cursor.next_save,
                      has_twin(i) ? distance_to_twin(i) : walkers_[i].log_weight);
  }

  void before_segment(int i) override {
    Lane& lane = lanes_[i];
    Cursor& cursor = lane.cursor;
    Walker& walker = walkers_[i];
    if (walker.interval != cursor.next_save - 1) {
      walker.interval = cursor.next_save - 1;
      walker.end = 0;
      if (has_twin(i)) {
        walker.cursor = cursor;
        walker.recorder = lane.recorder;
        swap_with_other(i);
      }
    } else if (walker.end > 0 && cursor.target < cursor.end_of_bin) {
      return;
    }
    // Rounding may leave a bin with no length.
    do {
      walker.bin = walker.end;
      walker.end += walker.is_twin ? 2 : 1;
      cursor.end_of_bin = edge(cursor, walker.end);
    } while (cursor.end_of_bin <= cursor.target);
    cursor.last_edge = cursor.target;
    walker.is_in_a_new_bin = true;
  }

  void finish(int i) override {
    // The error of drawn trajectories is that of their bins, beside which the steps' is nothing.
    lanes_[i].report.error = walkers_[i].worst_bound;
  }

 private:
  struct Walker {
    Draws draws;
    Index interval = -1;
    Index bin = 0;  // the numbers in the interval of the present bin's two edges
    Index end = 0;
    bool is_in_a_new_bin = false;

    bool is_twin = false;       // whether the lane holds the twin
    std::vector<double> other;  // the state that it does not hold
    Cursor cursor;              // at the start of the interval
    Recorder recorder;

    double log_weight = 0;
    double factor = 1;  // by which the last step's result was normalised
    double bound = 0;   // the norm of the bound on the error
    double worst_bound = 0;
  };

  bool has_twin(int i) const { return are_drawn_ && lanes_[i].cursor.column < own_.twins; }

  Index diagonal(Index level) const { return level * (problem_.levels + 1); }

  double edge(const Cursor& cursor, Index number) const {
    const double first = problem_.times.at(cursor.member, cursor.next_save - 1);
    const double last = problem_.times.at(cursor.member, cursor.next_save);
    if (number >= own_.bins_in_interval) return last;
    const double share = static_cast<double>(number) / static_cast<double>(own_.bins_in_interval);
    return std::min(first + (last - first) * share, last);
  }

  Index number_of_bin(int i) const {
    return walkers_[i].interval * own_.bins_in_interval + walkers_[i].bin;
  }
  Index place_of_bin(int i) const {
    const Index bins = (problem_.times.length - 1) * own_.bins_in_interval;
    return lanes_[i].cursor.column * bins + number_of_bin(i);
  }

  void find_means() {
    signals_.move(lanes_, Lanes{});
    const Flat& y = space_.open();
    auto next = parts_.begin();
    for (std::size_t k = 0; k < means_.size(); ++k) {
      means_[k] = Lanes{};
      for (const Drive& part : own_.channels[k].parts) {
        means_[k] += signals_[part.node] * (next++)->expectation(y)[0];
      }
    }
  }

  void enter_bin(int i) {
    Lane& lane = lanes_[i];
    const Cursor& cursor = lane.cursor;
    Walker& walker = walkers_[i];
    walker.is_in_a_new_bin = false;
    const Index count = own_.currents();
    const Index first = number_of_bin(i) * count;
    // Each bin may take `max_steps`.
    lane.max_steps += problem_.max_steps.at(cursor.member) - lane.spare_steps() + 1;
    if (!are_drawn_) {
      for (Index k = 0; k < count; ++k) {
        lane.currents[k] = own_.given_currents.at(cursor.member, first + k);
      }
      return;
    }
    // And each may spend `tol`.
    const double length = cursor.end_of_bin - cursor.origin;
    const double tol = walker.is_twin ? own_.tol_of_twin.at(cursor.member) : lane.tol;
    lane.controller.allow(tol * std::min(cursor.left_in_all() / length, 1e6));

    for (Index k = 0; k < count; ++k) {
      double noise = walker.draws.normal(first + k);
      if (walker.is_twin) noise = (noise + walker.draws.normal(first + count + k)) / std::sqrt(2.0);
      const double current = lane.currents[k] = means_[k][i] + noise / std::sqrt(length);
      if (!walker.is_twin)
        own_.drawn_currents.set(cursor.member, place_of_bin(i) * count + k, current);
    }
  }

  // At the start of an interval.
  void swap_with_other(int i) {
    Walker& walker = walkers_[i];
    std::ranges::swap_ranges(space_.read(kState, i), walker.other);
    space_.write(kState, i);
    walker.is_twin = !walker.is_twin;
    walker.end = 0;
  }

  // In the Frobenius norm. For vectors it is that of their projectors, which know no phase.
  double distance_to_twin(int i) {
    const std::span<const double> y = space_.read(kState, i);
    const std::vector<double>& twin = walkers_[i].other;
    double squares = 0;
    if (problem_.is_matrix) {
      for (std::size_t j = 0; j < y.size(); ++j) squares += (y[j] - twin[j]) * (y[j] - twin[j]);
      return std::sqrt(squares);
    }
    Complex overlap;
    for (std::size_t j = 0; j < y.size(); j += 2) {
      overlap += Complex{y[j], -y[j + 1]} * Complex{twin[j], twin[j + 1]};
    }
    for (std::size_t j = 0; j < y.size(); j += 2) {
      const Complex along = overlap * Complex{y[j], y[j + 1]};
      const Complex across{twin[j] - along.re, twin[j + 1] - along.im};
      squares += across.re * across.re + across.im * across.im;
    }
    return std::sqrt(2 * squares);
  }

  // Currents that the state made unlikely magnify earlier errors. A positive matrix that lies above
  // those stays above them, so it takes each step as the shadow, and gains the step's own `error`.
  void widen_bound(int i, double factor, double error) {
    Walker& walker = walkers_[i];
    const std::span<double> bound = space_.read(kShadow, i);
    for (double& x : bound) x *= factor;
    const double growth = walker.bound > 0 ? norm_of(bound) / walker.bound : 0;
    const double added = error * std::max({1.0, factor, growth});
    const double each = added / std::sqrt(static_cast<double>(problem_.levels));
    for (Index j = 0; j < problem_.levels; ++j) bound[diagonal(j)] += each;
    walker.bound = norm_of(bound);
    // Beyond this it says nothing more, and would only overflow.
    if (walker.bound > 1e10) {
      for (double& x : bound) x /= walker.bound;
    }
    walker.worst_bound =
        std::isnan(walker.bound) ? kInfinity : std::max(walker.worst_bound, walker.bound);
    space_.write(kShadow, i);
  }

  const Problem& problem_;
  const Trajectories& own_;
  S& space_;
  std::vector<Lane>& lanes_;
  FlatAlgebra<kIsLarge> algebra_;
  std::vector<Walker> walkers_;
  ChannelSignals signals_;
  std::vector<FlatOperator<kIsLarge>> parts_;  // those of all the channels, in turn
  std::vector<Lanes> means_;
  bool are_drawn_;
};

}  // namespace quantumdyn
