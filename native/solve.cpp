// Solve a batch: check each member's values, share the columns out, and gather their reports.
#include <algorithm>
#include <memory>
#include <vector>

#include "currents.h"
#include "jumps.h"
#include "large_space.h"
#include "loop.h"
#include "problem.h"
#include "qubit_space.h"
#include "scheduling.h"
#include "small_space.h"
#include "trajectory_spaces.h"

namespace quantumdyn {
namespace {

// The largest code among the faults of either the shared arrays or the others.
std::int32_t status_of_values(const Problem& problem, Index member, bool shared) {
  std::int32_t status = kOk;
  for (const Array& array : problem.arrays) {
    if (array.is_shared() != shared || array.status_if_not_finite == kOk) continue;
    bool is_finite = true;
    for (Index i = 0; i < array.length; ++i) is_finite &= std::isfinite(array.at(member, i));
    if (!is_finite) status = std::max(status, array.status_if_not_finite);
  }
  const Array& times = problem.times;
  for (Index i = 1; times.is_shared() == shared && i < times.length; ++i) {
    const double t = times.at(member, i);
    if (!(t >= times.at(member, i - 1) && std::isfinite(t - times.at(member)))) {
      status = std::max<std::int32_t>(status, kBadTimes);
    }
  }
  if (!shared) {
    const double given = problem.input_status.at(member);
    if (given > 0 && given < 64) status = std::max(status, static_cast<std::int32_t>(given));
    if (!(problem.tol.at(member) > 0)) status = std::max<std::int32_t>(status, kBadOption);
  }
  return status;
}

template <Space S, class Events = NoEvents, class... Arguments>
void run_all(const Problem& problem, Monitor* monitor, Reports& all,
             const Arguments&... arguments) {
  const auto new_loop = [&] {
    return std::make_unique<Loop<S, Events>>(problem, monitor, arguments...);
  };
  const Index groups = (std::ssize(all.reports) + S::kWidth - 1) / S::kWidth;
  for_each_group(problem, groups, new_loop,
                 [&](Loop<S, Events>& loop, Index group) { loop.run(group * S::kWidth, all); });
}

void fill_with_nan(const Buffer& buffer, Index member) { fill(buffer, member, std::nan("")); }

template <template <class> class Events>
void run_with_events(const Problem& problem, Monitor* monitor, Reports& all) {
  // Given currents make one trajectory for each member, as in a sweep.
  const bool is_single = problem.trajectories.kind == Trajectories::kGivenCurrents;
  if (TrajectoryLanes::suits(problem) && (!is_single || is_small(problem))) {
    run_all<TrajectoryLanes, Events<TrajectoryLanes>>(problem, monitor, all, Strips(problem));
  } else {
    run_all<LargeTrajectory, Events<LargeTrajectory>>(problem, monitor, all, Layout(problem),
                                                      monitor);
  }
}

void run_trajectories(const Problem& problem, Monitor* monitor, Reports& all) {
  const Trajectories& own = problem.trajectories;
  for (Index member = 0; member < problem.members; ++member) {
    fill_with_nan(own.jump_times, member);
    fill(own.jump_channels, member, -1);
    for (const Buffer& buffer : {own.jump_counts, own.drawn_starts, own.looks, own.kicks,
                                 own.drawn_currents, own.bin_readings, own.at_saves}) {
      fill(buffer, member, 0);
    }
  }
  if (own.kind != Trajectories::kJumps) {
    run_with_events<Currents>(problem, monitor, all);
    return;
  }
  all.tallies = Tallies(problem.members * own.tallies.size);
  run_with_events<Jumps>(problem, monitor, all);
  for (Index i = 0; i < std::ssize(all.tallies); ++i) {
    own.tallies.set(0, i, all.tallies[i].total());
  }
}

// A member has the worst of its columns' reports, and no values at all if one of them failed.
void write_report(const Problem& problem, const Reports& all, Index member) {
  Report worst;
  const Index first = member * problem.columns;
  for (const Report& report : std::span(all.reports).subspan(first, problem.columns)) {
    worst = {std::max(worst.error, std::isnan(report.error) ? kInfinity : report.error),
             std::max(worst.status, report.status), std::max(worst.steps, report.steps),
             std::max(worst.rejected, report.rejected)};
  }
  // Saving a state rounds it once more.
  worst.error += 2 * (problem.final.type == Type::kSingle ? kSingleRounding : kRounding);
  const bool has_failed = worst.status != kOk;
  if (!has_failed && !(worst.error <= problem.tol.at(member))) worst.status = kInaccurate;

  for (Index gauge = 0; gauge < problem.gauges; ++gauge) {
    double peak = 0;
    for (Index number = first; number < first + problem.columns; ++number) {
      peak = std::max(peak, all.readings[number * problem.gauges + gauge]);
    }
    problem.readings.set(member, gauge, peak);
    if (!has_failed && peak > problem.gauge_limit.at(member)) worst.status = kTruncated;
  }
  problem.error.set(member, 0, worst.error);
  problem.status.set(member, 0, worst.status);
  problem.steps.set(member, 0, worst.steps);
  problem.rejected.set(member, 0, worst.rejected);
  if (!has_failed) return;
  for (const Buffer& buffer :
       {problem.final, problem.states, problem.error, problem.trajectories.drawn_currents,
        problem.trajectories.at_saves}) {
    fill_with_nan(buffer, member);
  }
  for (const Observable& observable : problem.observables) fill_with_nan(observable.values, member);
}

}  // namespace

void solve(const Problem& problem, Monitor* monitor) {
  if (problem.members == 0) return;
  const Index count = problem.members * problem.columns;
  Reports all{std::vector<Report>(count), std::vector<double>(count * problem.gauges)};
  const std::int32_t common = status_of_values(problem, 0, true);
  for (Index member = 0; member < problem.members; ++member) {
    const Report report{.status = std::max(common, status_of_values(problem, member, false))};
    std::fill_n(all.reports.begin() + member * problem.columns, problem.columns, report);
  }
  if (problem.trajectories.kind != Trajectories::kNone) {
    run_trajectories(problem, monitor, all);
  } else if (problem.dimension() == kSlice) {
    run_all<QubitSpace>(problem, monitor, all, Pattern(problem));
  } else if (is_small(problem)) {
    run_all<SmallSpace>(problem, monitor, all, Pattern(problem));
  } else {
    run_all<LargeSpace>(problem, monitor, all, Layout(problem), monitor);
  }
  for (Index member = 0; member < problem.members; ++member) write_report(problem, all, member);
}

}  // namespace quantumdyn
