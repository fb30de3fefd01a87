// What may happen between the steps of the time loop, and what jumps.h and currents.h share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lane.h"
#include "signals.h"

namespace quantumdyn {

// A sum over trajectories, in fixed point so that it does not depend on the order of the threads.
// Only small sums are of interest, so it stops at a largest value.
class Tally {
 public:
  void add(double x) {
    if (!(x > 0) || units_.load(std::memory_order_relaxed) >= kLargest) return;
    const auto units = static_cast<std::uint64_t>(std::min(x, kLargestTerm) / kUnit);
    units_.fetch_add(units, std::memory_order_relaxed);
  }

  double total() const { return kUnit * static_cast<double>(std::min(units_.load(), kLargest)); }

 private:
  static constexpr double kUnit = 0x1p-50;
  static constexpr double kLargestTerm = 32;
  static constexpr std::uint64_t kLargest = std::uint64_t{1} << 58U;
  std::atomic<std::uint64_t> units_{0};
};

using Tallies = std::vector<Tally>;

// The loop calls these, in this order. It knows the type of its events, so the calls cost nothing.
struct NoEvents {
  static constexpr bool kRescales = false;
  // If so, they take a step by squaring themselves, in `square`.
  static constexpr bool kCutsSteps = false;

  NoEvents() = default;
  virtual ~NoEvents() = default;
  template <class S>
  NoEvents(const Problem& /*problem*/, S& /*space*/, std::vector<Lane>& /*lanes*/) {}

  virtual void assemble(const Members& /*members*/, Tallies& /*tallies*/) {}
  // Returns which initial state a lane takes, if that is not its column's own.
  virtual std::optional<Index> start(int /*lane*/) { return {}; }
  virtual void after_start(int /*lane*/) {}

  // Returns whether the signals have changed.
  virtual bool before_steps() { return false; }
  // Once these lanes have advanced. It may cut their steps short, by their `share`.
  virtual void after_advance(Mask /*lanes*/) {}
  // Once a lane has been watched, and its time has moved on.
  virtual void after_step(int /*lane*/) {}

  virtual void after_segment(int /*lane*/) {}
  virtual void save(int /*lane*/) {}
  // Those of the observables, if it is quicker to find them here.
  virtual std::span<const Complex> known_values(int /*lane*/) { return {}; }
  virtual void before_segment(int /*lane*/) {}
  virtual void finish(int /*lane*/) {}
};

// The signals of the channels at one instant in each lane.
class ChannelSignals {
 public:
  explicit ChannelSignals(const Problem& problem)
      : signals_(problem), pieces_(problem.edge_sets.size()) {
    const auto is_number = [&](int node) {
      return problem.program.nodes[node].operation == Operation::kNumber;
    };
    for (const Channel& channel : problem.trajectories.channels) {
      are_numbers_ &= is_number(channel.rate);
      for (const Drive& part : channel.parts) are_numbers_ &= is_number(part.node);
    }
  }

  void assemble(const Members& members) {
    members_ = members;
    is_known_ = false;
  }

  // To a time `further` than each lane's own.
  void move(std::span<const Lane> lanes, Lanes further) {
    if (std::exchange(is_known_, are_numbers_)) return;
    const auto gather = [&](auto get) {
      return lanes_of([&](int i) { return get(lanes[i % lanes.size()].cursor); });
    };
    for (std::size_t set = 0; set < pieces_.size(); ++set) {
      pieces_[set] = gather([&](const Cursor& x) { return static_cast<double>(x.pieces[set]); });
    }
    signals_.enter_segment(members_, pieces_, gather([](const Cursor& x) { return x.span(); }));
    signals_.start_step(gather([](const Cursor& x) { return x.origin; }),
                        gather([](const Cursor& x) { return x.offset; }) + further);
    signals_.sample(Lanes{}, {});
  }

  Lanes operator[](int node) const { return *signals_.values(node); }

 private:
  Signals signals_;
  std::vector<Lanes> pieces_;
  Members members_{};
  bool are_numbers_ = true;
  bool is_known_ = false;
};

}  // namespace quantumdyn
