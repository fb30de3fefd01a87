// Currents that steer the motion and are constant in each *bin* of time, as events of the loop.
//
// Given currents are read from an array. The result is the logarithm of the weight that they gain.
// Drawn ones are their means plus white noise, and twin.h measures the error of their bins.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "events.h"
#include "filter_bound.h"
#include "flat.h"
#include "random.h"
#include "space.h"
#include "twin.h"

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
    if (has_twin(i)) walkers_[i].twin.start(space_.flat());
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
    if (!walker.twin.has_the_lane()) {
      for (Index gauge = 0; gauge < problem_.gauges; ++gauge) {
        own_.bin_readings.set(lane.cursor.member, place_of_bin(i) * problem_.gauges + gauge,
                              lane.recorder.take_reading(gauge));
      }
    } else if (lane.cursor.is_at_a_save(problem_)) {
      walker.twin.give_lane_back(problem_, space_, lane, i);
      walker.end = 0;
    }
  }

  void save(int i) override {
    const Cursor& cursor = lanes_[i].cursor;
    const Walker& walker = walkers_[i];
    const double value = has_twin(i)
                             ? walker.twin.distance_to(space_.read(kState, i), problem_.is_matrix)
                             : walker.log_weight;
    own_.at_saves.set(cursor.member, cursor.column * problem_.times.length + cursor.next_save,
                      value);
  }

  void before_segment(int i) override {
    Cursor& cursor = lanes_[i].cursor;
    Walker& walker = walkers_[i];
    if (walker.interval != cursor.next_save - 1) {
      walker.interval = cursor.next_save - 1;
      walker.end = 0;
      if (has_twin(i)) walker.twin.take_lane(space_, lanes_[i], i);
    }
    // The edge of a signal may cut a bin into several segments.
    if (walker.end > 0 && cursor.target < cursor.end_of_bin) return;
    // Rounding may leave a bin with no length.
    do {
      walker.bin = walker.end;
      walker.end += walker.twin.has_the_lane() ? 2 : 1;
      cursor.end_of_bin = edge(cursor, walker.end);
    } while (cursor.end_of_bin <= cursor.target);
    cursor.last_edge = cursor.target;
    walker.is_in_a_new_bin = true;
  }

  void finish(int i) override {
    // The error of drawn trajectories is that of their bins, beside which the steps' is nothing.
    lanes_[i].report.error = walkers_[i].bound.worst();
  }

 private:
  struct PastBin {
    double length = 0;
    std::vector<double> means;  // of the currents, at its start
  };
  // What each lane's trajectory needs beside its state.
  struct Walker {
    Index interval = -1;  // between two save times
    Index bin = 0;        // the numbers in the interval of the present bin's two edges
    Index end = 0;
    bool is_in_a_new_bin = false;

    // For drawn currents.
    Draws draws;
    Twin twin;
    PastBin last_bin;
    PastBin last_bin_of_twin;

    // For given ones.
    double log_weight = 0;
    double factor = 1;  // by which the last step's result was normalised
    FilterBound bound;
  };

  bool has_twin(int i) const { return are_drawn_ && lanes_[i].cursor.column < own_.twins; }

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
    const Index member = lane.cursor.member;
    walkers_[i].is_in_a_new_bin = false;
    // Each bin may take `max_steps`.
    lane.max_steps += problem_.max_steps.at(member) - lane.spare_steps() + 1;
    if (are_drawn_) return draw_currents(i);
    for (Index k = 0; k < own_.currents(); ++k) {
      lane.currents[k] = own_.given_currents.at(member, number_of_bin(i) * own_.currents() + k);
    }
  }

  // `Detection.means_in_bin` in quantumdyn/trajectories/homodyne.py explains how the means are
  // extrapolated, by the two-step Adams-Bashforth rule.
  void draw_currents(int i) {
    Lane& lane = lanes_[i];
    const Cursor& cursor = lane.cursor;
    Walker& walker = walkers_[i];
    const bool is_twin = walker.twin.has_the_lane();
    // Each bin may spend `tol`.
    const double length = cursor.end_of_bin - cursor.origin;
    const double tol = is_twin ? own_.tol_of_twin.at(cursor.member) : lane.tol;
    lane.controller.allow(tol * std::min(cursor.left_in_all() / length, 1e6));

    const Index count = own_.currents();
    PastBin& last = is_twin ? walker.last_bin_of_twin : walker.last_bin;
    last.means.resize(count);
    const double ratio = std::exchange(last.length, length) / length;
    for (Index k = 0; k < count; ++k) {
      double mean = means_[k][i];
      const double change = mean - std::exchange(last.means[k], mean);
      if (own_.channels[k].is_continuous) mean += ratio / (1 + ratio * ratio) * change;
      const Index number = number_of_bin(i) * count + k;
      double noise = walker.draws.normal(number);
      if (is_twin) noise = (noise + walker.draws.normal(number + count)) / std::sqrt(2.0);
      lane.currents[k] = mean + noise / std::sqrt(length);
      if (is_twin) continue;
      own_.drawn_currents.set(cursor.member, place_of_bin(i) * count + k, lane.currents[k]);
    }
  }

  void widen_bound(int i, double factor, double error) {
    walkers_[i].bound.widen(space_.read(kShadow, i), problem_.levels, factor, error);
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
