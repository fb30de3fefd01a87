// The time loop. It takes the columns in a space's lanes from the first time to the last.
//
// Random trajectories are the same loop with events between its steps. See events.h.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "chebyshev.h"
#include "events.h"
#include "faint.h"
#include "implicit.h"
#include "lane.h"
#include "planner.h"
#include "space.h"
#include "squaring.h"
#include "taylor.h"

namespace quantumdyn {

// For each column of each member, in that order. It enters with the status of the member's inputs.
struct Reports {
  std::vector<Report> reports;
  std::vector<double> readings;  // of each gauge
  Tallies tallies{};             // of jumps, for each member
};

template <Space S, class Events = NoEvents>
class Loop {
 public:
  template <class... Arguments>
  Loop(const Problem& problem, Monitor* monitor, const Arguments&... arguments)
      : planner_(problem, kIsLarge),
        problem_(problem),
        monitor_(monitor),
        space_(problem, arguments...),
        lanes_(S::kWidth, Lane(problem)),
        events_(problem, space_, lanes_),
        faint_parts_(problem) {}

  // Solves as many of the columns from number `first` on as the space has lanes.
  void run(Index first, Reports& all) {
    const int count = static_cast<int>(std::min<Index>(S::kWidth, std::ssize(all.reports) - first));
    for (int i = 0; i < kLanes; ++i)
      members_[i] = (first + std::min(i, count - 1)) / problem_.columns;
    space_.assemble(members_);
    events_.assemble(members_, all.tallies);
    for (int i = 0; i < S::kWidth; ++i) {
      const Index number = first + std::min(i, count - 1);
      lanes_[i].cursor.start(problem_, members_[i], number - members_[i] * problem_.columns);
      lanes_[i].report = all.reports[number];
      lanes_[i].is_active = i < count && lanes_[i].report.status == kOk;
      if (lanes_[i].is_active) {
        start(i, std::span(all.readings).subspan(number * problem_.gauges, problem_.gauges));
      }
    }
    has_new_segments_ = true;
    shown_ = 0;
    covered_ = 0;

    while (std::ranges::any_of(lanes_, &Lane::is_active)) {
      has_new_segments_ |= events_.before_steps();
      if (std::exchange(has_new_segments_, false)) planner_.enter_segments(lanes_, members_);
      planner_.plan(lanes_, space_.scales());
      take_taylor_steps();
      Mask advanced{};
      for (int i = 0; i < S::kWidth; ++i) {
        if (lanes_[i].is_active && is_accepted(i)) advanced[i] = -1;
      }
      events_.after_advance(advanced);
      for (int i = 0; i < S::kWidth; ++i) {
        if (advanced[i] != 0) finish_step(i);
      }
      if (monitor_ != nullptr) show_progress(count, 0);
    }
    sessions_ = {};
    for (int i = 0; i < count; ++i) all.reports[first + i] = lanes_[i].report;
  }

 private:
  static constexpr bool kIsLarge = S::kWidth == 1;
  // A series that grows this many times more than it can afford is given up.
  static constexpr double kMostExcess = 4;

  void start(int i, std::span<double> readings) {
    Lane& lane = lanes_[i];
    const Index member = members_[i];
    const double initial_error = problem_.initial_error.at(member);
    lane.tol = problem_.tol.at(member);
    lane.max_steps = problem_.max_steps.at(member);
    lane.controller = Controller(lane.tol * problem_.share_of_tol.at(member), initial_error);
    lane.controller.start_taylor(affordable_growth(lane.controller.allowance(1, 10)));
    lane.norm = 1;
    lane.rate = lane.decay_rate = lane.input_error_rate = 0;
    lane.implicit_pause = lane.implicit_from = 0;
    lane.was_constant = true;
    lane.input_rounding.start(problem_, member);

    const std::span<double> y = space_.flat();
    lane.recorder.start(problem_, member, lane.cursor.column, readings, y, events_.start(i));
    space_.write(kState, i);
    if (lane.recorder.watches()) lane.recorder.watch(y);
    if (has_gain()) {
      lane.gain.start(y, initial_error);
      space_.write(kShadow, i);
    }
    events_.after_start(i);
    end_segment(i);
  }

  // Whether `Gain` follows the errors. Events that rescale the state follow them by themselves.
  bool has_gain() const { return !problem_.contracts && !Events::kRescales; }

  // Gain may amplify any error, so a series then loses as little as it can.
  double affordable_growth(double allowance) const {
    return Controller::affordable_growth(problem_.contracts ? allowance : 0);
  }
  double tail(double allowance) const {
    return std::max(problem_.contracts ? kShareOfTruncation * allowance : 0, kRounding / 4);
  }

  // Those of all lanes at once, which is the point of having lanes.
  void take_taylor_steps() {
    const auto gather = [&](auto get) {
      return lanes_of([&](int i) { return i < S::kWidth ? get(lanes_[i]) : 0.0; });
    };
    const Mask active = gather([](const Lane& x) {
                          return x.is_active && x.step.method == Method::kTaylor ? 1.0 : 0.0;
                        }) != 0;
    if (!any(active)) return;
    const Lanes tails = gather([&](const Lane& x) { return tail(x.step.allowance_of_series); });
    const Lanes growths =
        gather([&](const Lane& x) { return affordable_growth(x.step.allowance_of_series); });
    const Mask is_faint = gather([](const Lane& x) {
                            return x.is_active && x.recorder.has_faint_parts() ? 1.0 : 0.0;
                          }) != 0;
    // A qubit has only the first orders of a weak drive.
    Lanes uniform_tails = is_faint ? filled(problem_.levels > 2 ? 1e-10 : 1e-8) : Lanes{};
    // Gain may raise any element to the size of the state.
    if (!problem_.contracts) uniform_tails = filled(kRounding);
    series_ = sum_taylor_series(space_, kState, planner_.fit(), active,
                                {tails, kMostExcess * growths, uniform_tails, is_faint});
    terms_ += static_cast<Index>(series_.terms[0]);
    space_.finish_series(kState, series_.has_converged);
    if (!problem_.contracts) {
      sum_taylor_series(space_, kShadow, planner_.fit(), series_.has_converged,
                        {filled(1e-6), filled(kInfinity), Lanes{}});
      space_.finish_series(kShadow, series_.has_converged);
    }
  }

  bool is_accepted(int i) {
    if (has_advanced(i)) return true;
    Lane& lane = lanes_[i];
    ++lane.report.rejected;
    if (lane.is_active && lane.step.is_forced && lane.step.method != Method::kImplicit)
      lane.fail(kStepLimit);
    return false;
  }

  void finish_step(int i) {
    Lane& lane = lanes_[i];
    const Fit& fit = planner_.fit();
    const double h = lane.step.h;
    ++lane.report.steps;
    steps_ += i == 0 ? 1 : 0;
    const double share = std::exchange(lane.step.share, 1);
    lane.recorder.add_phase(share == 1 ? fit.phase[i] : phase_until(share, i));
    if (const double rounding = InputRounding::of_edges(problem_); rounding > 0) {
      lane.input_rounding.count_jump(fit, space_.scales(), i, h,
                                     rounding * planner_.clock(lane, i));
    }
    if (lane.recorder.watches() || problem_.has_single_inputs || has_gain()) look_at_state(i);
    const double error = share * lane.step.error + (1 - share) * rounding_of_a_step(0);
    lane.controller.spend(error * (problem_.contracts ? std::max(lane.norm, 1.0) : 1));

    const bool is_last = share * h >= lane.cursor.left_in_segment();
    lane.cursor.offset += share * h;
    events_.after_step(i);
    if (is_last || lane.cursor.left_in_segment() <= 0) end_segment(i);
  }

  // The integral of the shifts over the first `share` of a step.
  double phase_until(double share, int i) const {
    const Fit& fit = planner_.fit();
    double phase = 0;
    for (std::size_t d = 0; d < problem_.drives.size(); ++d) {
      double integral = 0;
      for (int j = fit.degrees[d]; j >= 0; --j) {
        integral = (integral + fit.polynomials[d][j][i] * kReciprocals[j + 1]) * share;
      }
      phase += space_.scales()[d].shift[i] * integral;
    }
    return phase;
  }

  // Takes a lane's step if that was not a Taylor step, and adds its error.
  bool has_advanced(int i) {
    Lane& lane = lanes_[i];
    const double size = planner_.fit().size[i];
    if (lane.step.method == Method::kSquaring || lane.step.method == Method::kDrivenSquaring) {
      square(i);
      lane.step.error += rounding_of_a_step(size);
      return true;
    }
    if (lane.step.method == Method::kImplicit) return has_taken_implicit_step(i);
    if constexpr (kIsLarge) {
      if (lane.step.method == Method::kChebyshev) return has_taken_chebyshev_step();
    }
    // Squares overflow long before the state does, but no such state has a meaning.
    if (!std::isfinite(series_.norm[i])) lane.fail(kNotFinite);
    if (series_.has_converged[i] == 0) {
      lane.controller.after_failed_series(lane.step.h, size);
      return false;
    }
    lane.controller.after_taylor_series(size, series_.terms[i], series_.growth[i],
                                        affordable_growth(lane.step.allowance_of_series));
    count_series(lane, series_, i);
    return true;
  }

  static void count_series(Lane& lane, const Series& series, int i) {
    const double initial = lane.recorder.initial_norm();
    lane.norm = initial > 0 ? series.norm[i] / initial : 0;
    lane.step.error += series.truncation[i] + kRounding * series.growth[i];
  }

  bool has_taken_chebyshev_step() {
    Lane& lane = lanes_[0];
    Controller& controller = lane.controller;
    const Fit& fit = planner_.fit();
    const double size = fit.size[0];
    if (controller.tightness == 0) {
      const bool pays = lane.rate * lane.cursor.left_in_all() > 80;
      controller.tightness =
          pays ? std::clamp(1.04 * spectral_radius(space_, fit) / size, 1e-3, 1.0) : 1;
    }
    // Damping makes the terms grow, by about this many e-foldings for each unit of size.
    const double damping = std::sqrt(2 * fit.decay[0] / size);
    const double affordable =
        std::max(affordable_growth(lane.step.allowance_of_series), 4 * std::sqrt(size));
    const Series series = sum_chebyshev_series(
        space_, fit, std::max(controller.tightness * size, 1.0),
        tail(lane.step.allowance_of_series), kMostExcess * affordable, [&](double fraction) {
          ++terms_;
          if (monitor_ != nullptr) show_progress(1, fraction * lane.step.h);
        });
    space_.finish_series(kState, series.has_converged);
    if (series.has_converged[0] != 0) {
      count_series(lane, series, 0);
      if (series.growth[0] <= affordable) return true;
    }
    // The estimate of the radius was too low, or the step too long for its damping.
    if (controller.tightness == 1 || damping * size > 3) controller.chebyshev_size = 0.6 * size;
    controller.tightness = std::min(1.1 * controller.tightness, 1.0);
    return series.has_converged[0] != 0;
  }

  // It may cover only a part of the step, or none.
  bool has_taken_implicit_step(int i) {
    Lane& lane = lanes_[i];
    Step& step = lane.step;
    if (!sessions_[i]) {
      sessions_[i] = std::make_unique<ImplicitSession>(
          problem_, ImplicitSession::matrices_of(problem_, members_[i], space_.scales(), i));
    }
    std::vector<double> shadow;
    if (has_gain()) std::ranges::copy(space_.read(kShadow, i), std::back_inserter(shadow));
    const std::span<double> y = space_.read(kState, i);
    const double initial = lane.recorder.initial_norm();
    lane.norm = initial > 0 ? norm_of(y) / initial : 0;

    const Cursor& cursor = lane.cursor;
    const double horizon = lane.was_constant ? planner_.constant_for(lane, step.h) : step.h;
    const double allowance = lane.controller.allowance(horizon, cursor.left_in_all());
    const double pace = step.explicit_seconds / step.h;
    ImplicitCall call{.operation = ImplicitCall::kAdvance,
                      .is_constant = lane.was_constant ? 1 : 0,
                      .h = step.h,
                      .horizon = horizon,
                      .allowance = (1 - kShareOfMisfit) * allowance / std::max(lane.norm, 1.0),
                      .seconds_of_step = step.explicit_seconds,
                      .seconds_so_far = pace * cursor.elapsed(),
                      .seconds_left = pace * cursor.left_in_all(),
                      .state = y.data(),
                      .other = has_gain() ? shadow.data() : nullptr};
    sessions_[i]->step(call, planner_.fit(), i, [&](std::span<const double> x) {
      if (monitor_ != nullptr && monitor_->stop != 0) return -1.0;
      lane.recorder.watch(x);
      return faint_parts_.smallest(x);
    });
    if (call.covered < 1) {
      // Each pause outlasts the one before, and the work that was lost.
      lane.implicit_pause = std::max({3 * lane.implicit_pause, call.seconds_lost / pace,
                                      0.3 * kLeastImplicitSize / lane.rate});
      lane.implicit_from = cursor.elapsed() + call.covered * step.h + lane.implicit_pause;
    }
    if (call.covered == 0) return false;

    space_.write(kState, i);
    if (has_gain()) {
      std::ranges::copy(shadow, space_.flat().begin());
      space_.write(kShadow, i);
    }
    step.share = call.covered;
    step.error += call.error / call.covered;
    lane.report.steps += static_cast<std::int32_t>(std::max<Index>(call.steps - 1, 0));
    return true;
  }

  void square(int i) {
    Lane& lane = lanes_[i];
    const Fit& fit = planner_.fit();
    std::span<double> y = space_.read(kState, i);
    if (lane.step.method == Method::kDrivenSquaring) {
      DrivenSquaring::advance(problem_, members_[i], fit, space_.scales(), i, y, monitor_);
      space_.write(kState, i);
      return;
    }
    std::vector<double> signals;
    double shift = 0;
    double bound = 0;
    for (std::size_t d = 0; d < problem_.drives.size(); ++d) {
      signals.push_back(planner_.constant_signal(d, i, lane.step.h));
      shift += signals[d] * space_.scales()[d].shift[i];
      bound += std::abs(signals[d]) * space_.scales()[d].bound[i];
    }
    known_.make_room(problem_, members_[i]);
    // A wave packet is at the top of n levels for about 1/√n of its period. But a look costs a
    // product with the matrix, so a large one gets fewer.
    const auto dimension = static_cast<double>(problem_.dimension());
    const double spacing = std::max(0.1 / std::sqrt(problem_.levels), 1e-7 * dimension * dimension);
    if constexpr (Events::kCutsSteps) {
      Propagators& propagators = known_.find(problem_, signals, shift, bound, 0);
      events_.square(i, y, {problem_, propagators, monitor_}, spacing);
      return space_.write(kState, i);
    }
    const auto advance = [&](std::span<double> x, double nudge, bool is_watched) {
      Propagators& propagators = known_.find(problem_, signals, shift, bound, nudge);
      for (double left = lane.step.h; left > 0;) {
        const double unseen =
            is_watched ? lane.longest_unseen(spacing, lane.step.h - left) : kInfinity;
        // A shorter time than this would be lost in the subtraction.
        const double shortest = 8 * kRounding * left;
        left -= propagators.advance(x, std::min(left, std::max(unseen, shortest)), monitor_);
        if (is_watched) lane.recorder.watch(x);
      }
    };
    std::vector<double> twin(y.begin(), problem_.contracts ? y.begin() : y.end());
    advance(y, 0, problem_.gauges > 0);
    space_.write(kState, i);
    if (problem_.contracts) return;

    // Far from a normal matrix, squaring loses many more digits than the norm suggests. So it is
    // done again with other roundings.
    const double norm = std::max(norm_of(twin), norm_of(y));
    advance(twin, 4 * kRounding, false);
    for (std::size_t j = 0; j < twin.size(); ++j) twin[j] -= y[j];
    if (norm > 0) lane.step.error += 8 * norm_of(twin) / norm;
    advance(space_.read(kShadow, i), 0, false);
    space_.write(kShadow, i);
  }

  void look_at_state(int i) {
    Lane& lane = lanes_[i];
    if constexpr (requires { space_.read_populations(i); }) {
      if (!problem_.has_single_inputs) return lane.recorder.watch(space_.read_populations(i));
    }
    const std::span<double> y = space_.read(kState, i);
    if (lane.recorder.watches()) lane.recorder.watch(y);
    if (problem_.has_single_inputs) {
      const double clock = std::abs(lane.cursor.first_time) + std::abs(lane.cursor.target);
      const double error =
          lane.input_rounding.of_elements(planner_.fit(), i, y, lane.step.h, clock);
      lane.step.error += error;
      lane.input_error_rate = error / lane.step.h;
    }
    if (has_gain()) {
      lane.gain.take_profile(y);
      lane.gain.mix_into(space_.read(kShadow, i), lane.step.error);
      space_.write(kShadow, i);
    }
  }

  void end_segment(int i) {
    Lane& lane = lanes_[i];
    Cursor& cursor = lane.cursor;
    events_.after_segment(i);
    for (; cursor.is_at_a_save(problem_); ++cursor.next_save) {
      events_.save(i);
      if (lane.recorder.has_work_at(cursor.next_save)) {
        lane.recorder.save(cursor.next_save, space_.read(kState, i), events_.known_values(i));
      }
    }
    if (cursor.next_save < problem_.times.length) {
      events_.before_segment(i);
      has_new_segments_ |= cursor.enter_next_segment(problem_);
      lane.passage = {-1, -1};
      return;
    }
    lane.is_active = false;
    // The last save has left the final state there.
    if (!std::isfinite(norm_of(space_.flat()))) lane.fail(kNotFinite);
    const double error = lane.controller.error();
    lane.report.error = has_gain() ? lane.gain.total_error(error) : error;
    events_.finish(i);
    lane.report.error += lane.input_rounding.of_jumps_and_saves();
  }

  // `within` is the time that the current step has covered.
  void show_progress(int count, double within) {
    monitor_->throw_if_stopped();
    const Cursor& cursor = lanes_[0].cursor;
    const double share = lanes_[0].is_active ? (cursor.elapsed() + within) / cursor.span() : 1;
    if (monitor_->until > 0) return count_work(count, share);
    const auto progress = static_cast<Index>(1e6 * count * (share <= 1 ? share : 1));
    if (progress < shown_ + 100 && share < 1) return;
    monitor_->progress.fetch_add(progress - std::exchange(shown_, progress),
                                 std::memory_order_relaxed);
  }

  // Small systems report only every few steps, or the threads would wait for each other here.
  void count_work(int count, double share) {
    const bool is_due = kIsLarge || steps_ >= 16 || share >= std::min(monitor_->until, 1.0);
    if (!is_due || !(count * share > covered_)) return;
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    monitor_->clock = std::chrono::duration<double>(now).count();
    monitor_->covered += count * share - std::exchange(covered_, count * share);
    monitor_->actions += count * std::exchange(terms_, 0);
    monitor_->steps += count * std::exchange(steps_, 0);
    if (share > monitor_->until) monitor_->stop = 1;
  }

  Series series_;
  Planner planner_;
  const Problem& problem_;
  Monitor* monitor_;
  S space_;
  std::vector<Lane> lanes_;
  Events events_;
  Members members_{};
  KnownPropagators known_;
  FaintParts faint_parts_;
  std::array<std::unique_ptr<ImplicitSession>, S::kWidth> sessions_;
  bool has_new_segments_ = true;
  Index shown_ = 0;
  // What the monitor has heard of this group's time, and has yet to hear of its first lane's work.
  double covered_ = 0;
  Index steps_ = 0;
  Index terms_ = 0;
};

}  // namespace quantumdyn
