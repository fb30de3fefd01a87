// Jumps, as events of the time loop (Dalibard, Castin and Mølmer, Phys. Rev. Lett. 68, 580).
//
// The motion lowers a trajectory's weight. Where its logarithm has fallen by a random *hazard*, the
// step is cut short and a channel acts, chosen in proportion to its rate and the weight it leaves.
// quantumdyn/trajectories/jump_loop.py is the same on XLA, with the same random numbers.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "events.h"
#include "random.h"
#include "stiff_wait.h"
#include "tape.h"

namespace quantumdyn {

template <class S>
class Jumps final : public NoEvents {
  static constexpr bool kIsLarge = S::kWidth == 1;

 public:
  static constexpr bool kCutsSteps = true;

  Jumps(const Problem& problem, S& space, std::vector<Lane>& lanes)
      : problem_(problem),
        own_(problem.trajectories),
        space_(space),
        lanes_(lanes),
        algebra_(problem),
        walkers_(S::kWidth),
        signals_(problem),
        weights_(own_.channels.size()),
        values_(problem.observables.size()),
        values_of_a_lane_(problem.observables.size()),
        state_(space.tape().new_flat()),
        inside_(state_),
        acted_(state_) {
    for (const Channel& channel : own_.channels) {
      actions_.emplace_back();
      for (const Drive& part : channel.parts)
        actions_.back().emplace_back(problem, part.terms, false);
    }
    for (const Observable& x : problem.observables)
      observables_.emplace_back(problem, x.terms, true);
    for (Walker& walker : walkers_) reset(walker);
  }

  void assemble(const Members& members, Tallies& tallies) override {
    tallies_ = &tallies;
    if (members_ == members) return;
    members_ = members;
    signals_.assemble(members);
    for (auto& parts : actions_) {
      for (FlatOperator<kIsLarge>& part : parts) part.assemble(members);
    }
    for (FlatOperator<kIsLarge>& observable : observables_) observable.assemble(members);
  }

  std::optional<Index> start(int i) override {
    const Cursor& cursor = lanes_[i].cursor;
    Walker& walker = walkers_[i];
    walker.draws = Draws(own_.seed, cursor.member, cursor.column);
    reset(walker);
    walker.draw();
    lanes_[i].horizon = kInfinity;
    const Index drawn = walker.draws.start(problem_, cursor.member);
    own_.drawn_starts.set(cursor.member, cursor.column, static_cast<double>(drawn));
    return drawn;
  }

  void after_start(int i) override {
    are_values_known_ = false;
    look(i);
  }

  // Takes a lane's state `y` through a step that is too stiff for a series, or to just before the
  // next jump.
  void square(int i, std::span<double> y, StiffWait wait, double spacing) {
    Lane& lane = lanes_[i];
    const Walker& walker = walkers_[i];
    std::vector<double> sample(y.begin(), y.end());
    const auto [time, fall, is_cut_short] = wait.advance(lane, y, walker.hazard, spacing);
    if (!problem_.observables.empty()) {
      // As in any step with no jump, the rates are sampled at a random point.
      wait.pass(sample, walker.choice * time);
      set_system<kIsLarge>(inside_, i, sample);
      const Lanes lengths = gather([&, own = time](int j) { return j == i ? own : 0; });
      signals_.move(lanes_, walker.choice * lengths);
      weigh_channels(lengths);
    }
    settle(i, false, is_cut_short ? time / lane.step.h : 1, fall);
    if (is_cut_short) lane.horizon = StiffWait::kBracket / lane.rate;
  }

  void after_advance(Mask lanes) override {
    are_values_known_ = false;
    const auto took = [&](Method method) {
      return gather(
          [&](int i) { return lanes[i] != 0 && lanes_[i].step.method == method ? 1. : 0; });
    };
    const Lanes ends = took(Method::kTaylor);
    const Mask advanced = ends != 0;
    if (!any(advanced)) return;
    space_.tape().interpolate(ends, state_, acted_);
    const Lanes weight = advanced ? algebra_.weight(state_) : filled(1);
    const Lanes fall =
        gather([&](int i) { return weight[i] > 0 ? -std::log(weight[i]) : kMostFall; });
    const Lanes hazard = gather([&](int i) { return walkers_[i].hazard; });
    const Mask is_due = advanced & (fall > hazard);
    const Lanes last_pace = -algebra_.slope_of_weight(state_, acted_) / weight;
    const Lanes factor = algebra_.normaliser(weight);
    for (Lanes& x : state_) x *= factor;
    if (const Mask squared = took(Method::kSquaring) != 0; any(squared)) {
      replace(squared, filled(1), space_.open());
    }

    Lanes shares = filled(1);
    if (any(is_due) || !problem_.observables.empty()) {
      // A lane with no jump samples its rates at a random point of the step.
      const Lanes choice = gather([&](int i) { return walkers_[i].choice; });
      const Lanes s = locate(is_due, hazard, is_due ? guess(hazard, fall, last_pace) : choice);
      const Lanes h = gather([&](int i) { return advanced[i] != 0 ? lanes_[i].step.h : 0; });
      shares = is_due ? s : shares;
      signals_.move(lanes_, s * h);
      weigh_channels(shares * h);
      if (any(is_due)) jump(is_due, choice, s * h);
    }
    space_.store(state_);
    for (int i = 0; i < S::kWidth; ++i) {
      if (advanced[i] != 0) settle(i, is_due[i] != 0, shares[i], std::min(fall[i], hazard[i]));
    }
  }

  void after_step(int i) override { look(i); }

  void save(int i) override {
    const Cursor& cursor = lanes_[i].cursor;
    Index place = cursor.member * own_.tallies.size + 2 * cursor.next_save * std::ssize(weights_);
    for (const auto [due, made] : walkers_[i].tallies) {
      (*tallies_)[place++].add(due);
      (*tallies_)[place++].add(made);
    }
  }

  std::span<const Complex> known_values(int i) override {
    if (kIsLarge) return {};
    if (!are_values_known_) measure(space_.open());
    for (std::size_t j = 0; j < values_.size(); ++j) {
      values_of_a_lane_[j] = {values_[j][0][i], values_[j][1][i]};
    }
    return values_of_a_lane_;
  }

  void finish(int i) override {
    const auto& [member, column] = std::pair(lanes_[i].cursor.member, lanes_[i].cursor.column);
    Walker& walker = walkers_[i];
    while (walker.looks < Trajectories::kLooks) note_gauges(i, &Gauge::latest);
    note_gauges(i, &Gauge::pushed);
    own_.jump_counts.set(member, column, static_cast<double>(walker.count));
    Index place = column * std::ssize(walker.kicks);
    for (const double kick : walker.kicks) own_.kicks.set(member, place++, kick);
  }

 private:
  static constexpr int kMostIterations = 60;
  // It stands for a weight that has been lost in rounding.
  static constexpr double kMostFall = 80;

  struct Gauge {
    double latest = 0;
    double jumped_in = 0;  // the part of that which jumps put there, as heating does
    double pushed = 0;     // the peak of the rest
  };
  struct Counts {
    double due = 0;  // by the rates, leaving out jumps that would not change the state
    double made = 0;
  };
  struct Walker {
    Draws draws;
    double hazard = 0;  // what is left of it
    double choice = 0;  // a uniform number that picks the next channel
    Index count = 0;
    Index looks = 0;
    bool has_jumped = false;  // in the last step
    std::vector<Counts> tallies;
    std::vector<Gauge> gauges;
    std::vector<double> kicks;  // the most that one jump changed each observable by

    void draw() {
      hazard = -std::log(draws.uniform(2 * count + 1));
      choice = draws.uniform(2 * count + 2);
    }
  };

  void reset(Walker& walker) const {
    walker.count = walker.looks = 0;
    walker.has_jumped = false;
    walker.tallies.assign(own_.channels.size(), {});
    walker.gauges.assign(problem_.gauges, {});
    walker.kicks.assign(problem_.observables.size(), 0);
  }

  template <class Get>
  static Lanes gather(Get get) {
    return of_systems<kIsLarge>(get);
  }

  // Where the cubic with the fall's values and slopes at both ends of the step reaches the hazard.
  Lanes guess(Lanes hazard, Lanes fall, Lanes last_pace) const {
    const Tape& tape = space_.tape();
    const Lanes pace = -algebra_.slope_of_weight(tape.term(0), tape.term(1)) -
                       (problem_.is_matrix ? 1 : 2) * tape.exponent.re;
    const Lanes square = 3 * fall - 2 * pace - last_pace;
    const Lanes cube = pace + last_pace - 2 * fall;
    Lanes s = hazard / fall;
    for (int iteration = 0; iteration < 3; ++iteration) {
      const Lanes miss = s * (pace + s * (square + s * cube)) - hazard;
      const Lanes newton = s - miss / (pace + s * (2 * square + 3 * s * cube));
      s = (newton > 0) & (newton < 1) ? newton : s;
    }
    return s;
  }

  // The fractions of the steps at which the hazards are used up, by safeguarded Newton from a
  // guess. Lanes with no jump stay at the guess. It leaves the states there `inside_`, normalised.
  Lanes locate(Mask is_due, Lanes hazard, Lanes s) {
    const Lanes accuracy =
        gather([&](int i) { return std::max(lanes_[i].tol / 10, 32 * kRounding); });
    Lanes low{};
    Lanes high = filled(1);
    Lanes weight{};
    Mask goes_on = is_due;
    for (int iteration = 0; iteration == 0 || any(goes_on); ++iteration) {
      space_.tape().interpolate(s, inside_, acted_);
      weight = algebra_.weight(inside_);
      const Lanes miss = gather([&](int i) {
        return goes_on[i] == 0 ? 0 : hazard[i] + (weight[i] > 0 ? std::log(weight[i]) : -kMostFall);
      });
      goes_on &= abs(miss) > accuracy;
      if (iteration == kMostIterations) {
        // Rounding has had the last word.
        for (int i = 0; i < S::kWidth; ++i) lanes_[i].step.error += std::abs(miss[i]);
        break;
      }
      low = miss > 0 ? s : low;
      high = miss > 0 ? high : s;
      const Lanes newton = s - miss * weight / algebra_.slope_of_weight(inside_, acted_);
      s = goes_on ? ((low < newton) & (newton < high) ? newton : (low + high) / 2) : s;
    }
    const Lanes factor = algebra_.normaliser(weight);
    for (Lanes& x : inside_) x *= factor;
    return s;
  }

  void act(std::size_t channel) {
    std::ranges::fill(acted_, Lanes{});
    for (std::size_t j = 0; j < actions_[channel].size(); ++j) {
      actions_[channel][j].add(signals_[own_.channels[channel].parts[j].node], inside_, acted_);
    }
  }

  // Finds the rate of each channel, and counts the jumps that were due in steps of these lengths.
  void weigh_channels(Lanes length) {
    const bool is_counted = !problem_.observables.empty();
    const Lanes squares = is_counted ? algebra_.dot(inside_, inside_) : Lanes{};
    for (std::size_t k = 0; k < weights_.size(); ++k) {
      act(k);
      weights_[k] = max(signals_[own_.channels[k].rate], Lanes{}) * algebra_.weight(acted_);
      if (!is_counted) continue;
      // The squared sine of the angle by which the jump turns the state.
      const Lanes turn =
          1 - algebra_.squared_overlap(inside_, acted_) / (squares * algebra_.dot(acted_, acted_));
      const Lanes due = length * weights_[k] * turn;
      for (int i = 0; i < S::kWidth; ++i) {
        if (due[i] > 0 && turn[i] > 64 * kRounding) walkers_[i].tallies[k].due += due[i];
      }
    }
  }

  // Replaces the `state_` of the lanes that are due, at a time `further` than their own.
  void jump(Mask is_due, Lanes choice, Lanes further) {
    Lanes left{};
    for (const Lanes weight : weights_) left += choice * weight;
    // It stays at -1 if no jump is possible, and only the steps' errors have used the hazard up.
    Lanes chosen = filled(-1);
    for (std::size_t k = 0; k < weights_.size(); ++k) {
      const Mask is_taken = is_due & (weights_[k] > 0) & ((left >= 0) | (chosen < 0));
      chosen = is_taken ? filled(static_cast<double>(k)) : chosen;
      left -= weights_[k];
    }
    if (const Mask stays = is_due & (chosen < 0); any(stays)) replace(stays, filled(1), inside_);
    for (std::size_t k = weights_.size(); k-- > 0;) {
      const Mask is_taken = chosen == static_cast<double>(k);
      if (!any(is_taken)) continue;
      // The last channel's action is still at hand.
      if (k + 1 < weights_.size()) act(k);
      replace(is_taken, algebra_.normaliser(algebra_.weight(acted_)), acted_);
    }
    for (int i = 0; i < S::kWidth; ++i) {
      if (chosen[i] >= 0) record(i, static_cast<Index>(chosen[i]), further[i]);
    }
    measure_kicks(chosen >= 0);
  }

  void replace(Mask lanes, Lanes factor, const Flat& y) {
    for (std::size_t j = 0; j < y.size(); ++j) state_[j] = lanes ? factor * y[j] : state_[j];
  }

  void record(int i, Index channel, double further) {
    Cursor& cursor = lanes_[i].cursor;
    Walker& walker = walkers_[i];
    // A jump starts a transient, as the edge of a signal does.
    cursor.last_edge = cursor.origin + (cursor.offset + further);
    if (walker.count < own_.max_jumps) {
      const Index place = cursor.column * own_.max_jumps + walker.count;
      own_.jump_times.set(cursor.member, place, cursor.last_edge);
      own_.jump_channels.set(cursor.member, place, static_cast<double>(channel));
    }
    ++walker.count;
    ++walker.tallies[channel].made;
    walker.has_jumped = true;
  }

  // One copy of it, so that a value is rounded alike whoever asks for it first.
  [[gnu::noinline]] void measure(const Flat& y) {
    for (std::size_t j = 0; j < values_.size(); ++j) values_[j] = observables_[j].expectation(y);
    are_values_known_ = true;
  }

  void measure_kicks(Mask has_jumped) {
    measure(state_);
    for (std::size_t j = 0; j < observables_.size(); ++j) {
      const auto before = observables_[j].expectation(inside_);
      const auto& after = values_[j];
      const Lanes kick =
          has_jumped ? abs(after[0] - before[0]) + abs(after[1] - before[1]) : Lanes{};
      for (int i = 0; i < S::kWidth; ++i)
        walkers_[i].kicks[j] = std::max(walkers_[i].kicks[j], kick[i]);
    }
  }

  // After a step in whose first `share` the logarithm of the weight fell by `fall`.
  void settle(int i, bool is_due, double share, double fall) {
    Lane& lane = lanes_[i];
    Walker& walker = walkers_[i];
    lane.step.share = share;
    walker.hazard -= fall;
    if (is_due) walker.draw();
    // At the same pace, the next step would reach well past the next jump.
    const double pace = fall / (share * lane.step.h);
    lane.horizon = pace > 0 ? (1.5 * walker.hazard + 0.5) / pace : kInfinity;
  }

  // Keeps the last reading before each of the common times.
  void look(int i) {
    if (problem_.gauges == 0) return;
    Lane& lane = lanes_[i];
    Walker& walker = walkers_[i];
    const double passed = Trajectories::kLooks * lane.cursor.elapsed() / lane.cursor.span();
    while (walker.looks < Trajectories::kLooks &&
           static_cast<double>(walker.looks) + 1.001 < passed) {
      note_gauges(i, &Gauge::latest);
    }
    for (Index number = 0; number < problem_.gauges; ++number) {
      Gauge& gauge = walker.gauges[number];
      const double reading = lane.recorder.take_reading(number);
      if (walker.has_jumped) gauge.jumped_in += std::max(reading - gauge.latest, 0.0);
      gauge.jumped_in = std::min(gauge.jumped_in, reading);
      gauge.pushed = std::max(gauge.pushed, reading - gauge.jumped_in);
      gauge.latest = reading;
    }
    walker.has_jumped = false;
  }

  void note_gauges(int i, double Gauge::* field) {
    const Cursor& cursor = lanes_[i].cursor;
    Walker& walker = walkers_[i];
    Index place = (cursor.column * (Trajectories::kLooks + 1) + walker.looks++) * problem_.gauges;
    for (const Gauge& gauge : walker.gauges) own_.looks.set(cursor.member, place++, gauge.*field);
  }

  const Problem& problem_;
  const Trajectories& own_;
  S& space_;
  std::vector<Lane>& lanes_;
  FlatAlgebra<kIsLarge> algebra_;
  std::vector<Walker> walkers_;
  std::optional<Members> members_;
  Tallies* tallies_ = nullptr;
  ChannelSignals signals_;
  std::vector<std::vector<FlatOperator<kIsLarge>>> actions_;
  std::vector<FlatOperator<kIsLarge>> observables_;
  std::vector<Lanes> weights_;                // the rate of each channel
  std::vector<std::array<Lanes, 2>> values_;  // the parts of each observable, after the last step
  std::vector<Complex> values_of_a_lane_;
  bool are_values_known_ = false;
  Flat state_;   // at the end of the step, or after its jump
  Flat inside_;  // the state just before the jump
  Flat acted_;
};

}  // namespace quantumdyn
