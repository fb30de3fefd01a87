// Choose the length and the method of each lane's next step, and fit the signals over it.
//
// A lane's choices depend on that lane alone. They are made before the state is touched, so that a
// step that is too long for its signals costs only a fit.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "fit.h"
#include "implicit.h"
#include "lane.h"
#include "signals.h"
#include "squaring.h"

namespace quantumdyn {

class Planner {
 public:
  Planner(const Problem& problem, bool is_large)
      : signals_(problem),
        fit_(problem),
        problem_(problem),
        is_large_(is_large),
        may_be_implicit_(may_be_implicit(problem)),
        pieces_(problem.edge_sets.size()) {
    // In cycles of one core, roughly. They only choose between methods.
    const auto dimension = static_cast<double>(problem.dimension());
    series_cost_ = 3 * (products_in_an_action(problem) + 4 * dimension) + 40;
    series_seconds_ = series_cost_ * seconds_in_a_cycle_of_a_series(is_large);
    product_cost_ = dimension * dimension * dimension / 6 + 200;
    application_cost_ = dimension * dimension / 2 + 40;
    // Columns are solved in turn, so they share matrices only if those of all pieces can be kept.
    Index pieces = 1;
    for (const Array& edges : problem.edge_sets) pieces += edges.length;
    if (pieces <= KnownPropagators::capacity(problem))
      sharing_columns_ = columns_that_share(problem);
  }

  const Fit& fit() const { return fit_; }

  // The value of a drive's signal in a step over which it is constant.
  double constant_signal(std::size_t drive, int lane, double h) const {
    const int node = problem_.drives[drive].node;
    return signals_.varies(node) ? fit_.polynomials[drive][0][lane] / h
                                 : (*signals_.values(node))[lane];
  }

  // After lanes have started, or one has passed an edge.
  void enter_segments(std::span<Lane> lanes, const Members& members) {
    const auto cursor = [&](int i) -> const Cursor& { return lanes[i % lanes.size()].cursor; };
    for (std::size_t set = 0; set < pieces_.size(); ++set) {
      pieces_[set] = lanes_of([&](int i) { return static_cast<double>(cursor(i).pieces[set]); });
    }
    for (Index k = 0; k < problem_.trajectories.currents(); ++k) {
      signals_.set_current(k, lanes_of([&](int i) { return lanes[i % lanes.size()].currents[k]; }));
    }
    signals_.enter_segment(members, pieces_, lanes_of([&](int i) { return cursor(i).span(); }));
    for (std::size_t i = 0; i < lanes.size() && lanes[i].surveyor.is_needed(); ++i) {
      lanes[i].surveyor.set_member(members[i],
                                   [&](int node) { return (*signals_.values(node))[i]; });
    }
  }

  // The size of the times that a lane's signals round, in its step.
  double clock(const Lane& lane, int i) const {
    const double t = lane.cursor.origin + lane.cursor.offset;
    return std::abs(t) + lane.step.h + (*signals_.values(problem_.program.clock_offset))[i];
  }

  // How long a generator that is constant over a step of `h` is known to stay so.
  double constant_for(const Lane& lane, double h) const {
    return has_varying_signals()
               ? h
               : (lane.cursor.next_edge - lane.cursor.origin) - lane.cursor.offset;
  }

  // Sets the `step` of each lane that is active, unless that fails.
  void plan(std::span<Lane> lanes, const std::vector<Scale>& scales) {
    const auto gather = [&](double idle, auto get) {
      return lanes_of([&](int i) {
        return i < std::ssize(lanes) && lanes[i].is_active ? get(lanes[i], i) : idle;
      });
    };
    signals_.start_step(gather(0, [](const Lane& x, int) { return x.cursor.origin; }),
                        gather(0, [](const Lane& x, int) { return x.cursor.offset; }));
    const Lanes time_scales = *signals_.values(problem_.program.time_scale);
    std::array<bool, kLanes> is_open{};
    for (int i = 0; i < std::ssize(lanes); ++i) {
      is_open[i] = lanes[i].is_active;
      if (is_open[i]) propose(lanes[i], kMostTurn * time_scales[i]);
    }

    const double time_rounding = problem_.rounds_time ? kRounding : 0;
    while (std::ranges::any_of(is_open, std::identity())) {
      // So short a step leaves an idle lane's signals constant, and its polynomials short.
      const Lanes h = gather(1e-100, [](const Lane& x, int) { return x.step.h; });
      const Lanes allowances = gather(1, [](const Lane& x, int) { return x.step.allowance; });
      const Lanes clocks = gather(0, [&](const Lane& x, int i) { return clock(x, i); });
      signals_.sample(h, chebyshev_tables().points);
      const Lanes tols = gather(1, [](const Lane& x, int) { return x.tol; });
      fit_.make(problem_, signals_, scales, h,
                {kShareOfNeglectedPowers * allowances, tols, time_rounding * clocks});
      for (int i = 0; i < std::ssize(lanes); ++i) {
        if (is_open[i]) is_open[i] = !stands(lanes[i], i) && lanes[i].is_active;
      }
    }
  }

 private:
  // Below this ‖hA‖ a Taylor series is always the cheapest method.
  static constexpr double kLeastLongSize = 6;
  // Long before this one, rounding has left no digit, so more squaring would only take time.
  static constexpr double kMostLongSize = 1e24;
  // A step may overshoot the size that it aimed for by this much.
  static constexpr double kLenience = 1.25;

  // Implicit steps are not tried for a solve that takes less than this without them.
  static constexpr double kLeastSecondsForImplicit = 0.2;

  // A trajectory's steps must not depend on how many others there are, so it assumes a number. Each
  // has currents of its own, if any.
  static double columns_that_share(const Problem& problem) {
    if (problem.trajectories.kind == Trajectories::kNone)
      return static_cast<double>(problem.columns);
    return problem.trajectories.kind == Trajectories::kJumps ? 32 : 1;
  }

  struct Choice {
    Method method;
    double longest;
    double seconds = 0;  // for each unit of ‖hA‖
  };

  void propose(Lane& lane, double resolved) const {
    const double wanted = std::min(
        {lane.cursor.left_in_segment(), lane.controller.longest_fit(), resolved, lane.horizon});
    const Choice choice = choose(lane, wanted);
    const bool is_whole = is_stiff(lane, wanted, choice) && is_rested(lane);
    set_length(lane, is_whole ? wanted : std::min(wanted, choice.longest));
  }

  // Whether implicit steps are worth a try, in place of this choice for a step of `h`.
  bool is_stiff(const Lane& lane, double h, const Choice& choice) const {
    if (!may_be_implicit_ || !(lane.decay_rate > 0)) return false;
    const double size = lane.rate * (lane.was_constant ? constant_for(lane, h) : h);
    const double seconds = choice.seconds * lane.rate * lane.cursor.left_in_all();
    return size > kLeastImplicitSize && size < kMostLongSize && seconds > kLeastSecondsForImplicit;
  }

  static bool is_rested(const Lane& lane) { return lane.cursor.elapsed() >= lane.implicit_from; }

  // The cheapest explicit method for a step of `h`, by what the lane's last fit showed.
  Choice choose(const Lane& lane, double h) const {
    const double size = h * lane.rate;
    const Choice taylor{Method::kTaylor, taylor_size(lane) / lane.rate, series_seconds_};
    if (!(size > kLeastLongSize && size < kMostLongSize)) return taylor;
    if (problem_.trajectories.kind == Trajectories::kJumps) {
      // A search for the jump takes many products, and serves one lane where a series serves all.
      const bool pays = lane.was_constant && squaring_cycles(lane, size) < series_cost_ / 16;
      return pays ? Choice{Method::kSquaring, kInfinity} : taylor;
    }
    if (!lane.was_constant) {
      const bool squares = problem_.is_matrix && problem_.contracts &&
                           problem_.dimension() <= kLargestSquaredWithDrive &&
                           size > DrivenSquaring::threshold(problem_.dimension());
      const double unseen = problem_.gauges > 0 ? lane.longest_unseen(0.25) : kInfinity;
      const double seconds = DrivenSquaring::cycles(problem_.dimension()) * kSecondsInACycle / size;
      return squares ? Choice{Method::kDrivenSquaring, unseen, seconds} : taylor;
    }
    const bool is_nearly_unitary =
        is_large_ && problem_.contracts && lane.decay_rate < 0.1 * lane.rate;
    const double share = is_nearly_unitary ? 0.4 : 1;
    const double cycles = squaring_cycles(lane, size);
    // Series bridge a short pause of the implicit steps, which spares building the matrices.
    const bool is_bridged =
        !is_rested(lane) && lane.implicit_pause * lane.rate < 3 * kLeastImplicitSize;
    if (cycles < share * series_cost_ && !is_bridged)
      return {Method::kSquaring, kInfinity, cycles * kSecondsInACycle};
    if (!is_nearly_unitary || lane.controller.chebyshev_size < kLeastLongSize) return taylor;
    return {Method::kChebyshev, chebyshev_size(lane) / lane.rate, share * series_seconds_};
  }

  // A series that must converge for every state gains nothing from this one's being slow.
  double taylor_size(const Lane& lane) const {
    const double most = problem_.contracts ? (lane.recorder.has_faint_parts() ? 8 : kInfinity) : 4;
    return std::min(lane.controller.taylor_size(), most);
  }

  // The watch looks only between steps, and must not miss a wave packet's bounce off the top.
  double chebyshev_size(const Lane& lane) const {
    return std::min(lane.controller.chebyshev_size, problem_.gauges > 0 ? 20 : kInfinity);
  }

  bool has_varying_signals() const {
    return std::ranges::any_of(problem_.drives,
                               [&](const Drive& drive) { return signals_.varies(drive.node); });
  }

  // For each unit of ‖hA‖, in a step of this size.
  double squaring_cycles(const Lane& lane, double size) const {
    if (problem_.dimension() > kLargestSquared) return kInfinity;
    // Unless signals vary, its matrices serve every save time up to the next edge.
    const bool varies = has_varying_signals();
    const double served =
        varies ? size : lane.rate * (lane.cursor.next_edge - lane.cursor.last_edge);
    const double doublings = rough_log2(size) + 4;
    const double building = (10 + doublings) * product_cost_ / (varies ? 1 : sharing_columns_);
    return building / served + (10 + doublings / 2) * application_cost_ / size;
  }

  // Sets a step of at most about `wanted`, which ends where a survey asks for it.
  void set_length(Lane& lane, double wanted) const {
    const Cursor& cursor = lane.cursor;
    const double left = cursor.left_in_segment();
    const double rounded = cursor.offset + (problem_.rounds_time ? std::abs(cursor.origin) : 0);
    const double shortest = 16 * kRounding * std::max(rounded, kRounding * cursor.span());
    Step& step = lane.step;
    step.is_forced = !(wanted > shortest);
    const double count = std::ceil(0.999 * left / (step.is_forced ? shortest : wanted));
    // Equal steps to the end of the segment, and of a length that the offset can hold exactly.
    double end = count > 1 ? cursor.offset + left / count : cursor.target - cursor.origin;

    if (lane.surveyor.is_needed()) {
      if (lane.passage.good != cursor.offset || lane.passage.past == lane.passage.good) {
        lane.passage = lane.surveyor.longest_step(cursor.origin, cursor.offset, end, cursor.span());
      }
      const bool crosses_a_switch = lane.passage.good == cursor.offset;
      end = crosses_a_switch ? lane.passage.past : lane.passage.good;
      step.is_forced |= crosses_a_switch;
    }
    step.h = end - cursor.offset;
    step.is_forced |= step.h <= shortest;
    step.allowance = lane.controller.allowance(step.h, cursor.left_in_all());
    // An error counts relative to the initial norm, which that of a matrix may outgrow.
    if (problem_.contracts && lane.norm > 1) step.allowance /= lane.norm;
  }

  // Judges a lane's step by its fit. If it does not stand, a shorter one is set.
  bool stands(Lane& lane, int i) const {
    Step& step = lane.step;
    const double size = fit_.size[i];
    if (!std::isfinite(size + fit_.phase[i])) {
      lane.fail(kNotFinite);
      return false;
    }
    lane.rate = size / step.h;
    lane.decay_rate = fit_.decay[i] / step.h;
    lane.was_constant = fit_.is_constant(i);
    const double rounding = rounding_of_a_step(size + fit_.shift_size[i]);
    const double of_time =
        2 * InputRounding::of_time(problem_) * clock(lane, i) * fit_.variation[i];
    // No choice of step avoids these, so the others get only what they leave.
    const double unavoidable = rounding + of_time + lane.input_error_rate * step.h;
    const double allowance = std::max(step.allowance - unavoidable, 0.05 * unavoidable);
    const double allowed = std::max(kShareOfMisfit * allowance, rounding);
    const double ratio = fit_.misfit[i] / allowed;
    if (!step.is_forced) lane.controller.after_fit(step.h, ratio);

    Choice choice = choose(lane, step.h);
    double fraction = 1;
    if (choice.method == Method::kDrivenSquaring) {
      while (DrivenSquaring::error(fit_, i, fraction) > fraction * allowed && fraction > 1e-9) {
        fraction *= 0.7;
      }
      choice = choose(lane, fraction * step.h);
    }
    step.explicit_seconds = choice.seconds * size;
    if (is_stiff(lane, step.h, choice) && is_rested(lane)) {
      choice = {Method::kImplicit, kInfinity};
      fraction = 1;
    }
    double longest =
        std::min(choice.longest, ratio > 1 ? lane.controller.longest_fit() : kInfinity);
    if (fraction < 1) longest = std::min(longest, fraction * step.h);
    const bool is_too_long = ratio > 1 || fraction < 1 || step.h > kLenience * longest;
    if (is_too_long && !step.is_forced) {
      if (ratio > 1) ++lane.report.rejected;
      set_length(lane, std::min(longest, 0.9 * step.h));
      return false;
    }

    step.method = choice.method;
    step.allowance_of_series = allowance;
    // A misfit that outlasts the shortest step is a singularity's, for which estimates run low.
    step.error = (ratio > 1 ? 64 : 1) * fit_.misfit[i] + fit_.neglected[i] + of_time;
    // An implicit step finds its own rounding, from the elements that the state fills.
    if (step.method != Method::kImplicit) step.error += rounding;
    if (step.method == Method::kDrivenSquaring) step.error += DrivenSquaring::error(fit_, i, 1);
    if (fit_.lowest_rate[i] * lane.cursor.span() < -0.01 * lane.tol) lane.fail(kBadRate);
    if (is_hopeless(lane, i, fraction < 1 || step.h > 2 * longest)) lane.fail(kStepLimit);
    return true;
  }

  // Whether the steps are used up, or the constant terms alone will plainly use them up.
  bool is_hopeless(const Lane& lane, int i, bool is_too_long) const {
    const double spare = lane.spare_steps();
    if (spare <= 0 || is_too_long) return true;
    const double left = lane.cursor.left_in_segment();
    const double steady_size = fit_.steady_size[i] * left / lane.step.h;
    if (lane.report.steps < 16 || steady_size < 2 * spare * fit_.size[i]) return false;
    const double resolved = kMostTurn * (*signals_.values(problem_.program.time_scale))[i];
    const Choice choice = choose(lane, std::min(left, resolved));
    const Method method = choice.method;
    if (is_stiff(lane, std::min(left, resolved), choice) && lane.implicit_from < kInfinity) {
      // Implicit steps take over once the fast motion has died away, if it has the time to.
      const double within_reach = spare * taylor_size(lane) / lane.rate;
      if (lane.step.method == Method::kImplicit || lane.decay_rate * within_reach > 100)
        return false;
    }
    if (method == Method::kChebyshev) return steady_size > 2 * spare * chebyshev_size(lane);
    // Squaring passes no jump, so it is no cure where those come too thick.
    const double steps = lane.report.steps;
    const bool crawls = problem_.trajectories.kind == Trajectories::kJumps && steps > 1000 &&
                        steps * lane.cursor.left_in_all() > 2 * spare * lane.cursor.elapsed();
    return (method == Method::kTaylor || crawls) && steady_size > 2 * spare * taylor_size(lane);
  }

  Signals signals_;
  Fit fit_;
  const Problem& problem_;
  bool is_large_;
  bool may_be_implicit_;
  std::vector<Lanes> pieces_;
  double series_cost_;  // for each unit of ‖hA‖
  double series_seconds_;
  double product_cost_;
  double application_cost_;
  double sharing_columns_ = 1;
};

}  // namespace quantumdyn
