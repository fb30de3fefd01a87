// All that the loop knows of one column of one member, apart from its state.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "controller.h"
#include "cursor.h"
#include "gain.h"
#include "input_rounding.h"
#include "recorder.h"
#include "survey.h"

namespace quantumdyn {

struct Report {
  double error = 0;
  std::int32_t status = kOk;
  std::int32_t steps = 0;
  std::int32_t rejected = 0;
};

enum class Method : std::uint8_t { kTaylor, kChebyshev, kSquaring, kDrivenSquaring, kImplicit };

struct Step {
  double h = 0;
  Method method = Method::kTaylor;
  bool is_forced = false;  // whether no shorter one is possible
  double allowance = 0;
  double allowance_of_series = 0;  // what is left of that after rounding
  double error = 0;                // relative to the state's norm
  double share = 1;                // how much of it stands, which a jump may cut short
  double explicit_seconds = 0;     // of an implicit one: what the other methods would take
};

struct Lane {
  explicit Lane(const Problem& problem)
      : surveyor(problem), currents(problem.trajectories.currents()) {}

  bool is_active = false;
  Report report;
  Cursor cursor;
  Controller controller;
  Recorder recorder;
  Surveyor surveyor;
  Gain gain;
  InputRounding input_rounding;
  Step step;
  std::vector<double> currents;  // of a trajectory, in the present bin
  double horizon = kInfinity;    // a longer step would very likely be cut short by a jump

  double tol = 0;
  double max_steps = 0;
  double norm = 1;  // at the start of the last step, relative to the initial one
  // What the last fit showed, from which the next step is guessed.
  double rate = 0;
  double decay_rate = 0;
  double input_error_rate = 0;
  bool was_constant = true;
  // After implicit steps have given up: how long they rest, and the elapsed time when that ends.
  double implicit_pause = 0;
  double implicit_from = 0;
  // If a switch has been bracketed, the offsets just before it and just past it.
  Surveyor::Passage passage{-1, -1};

  void fail(std::int32_t status) {
    report.status = status;
    is_active = false;
  }

  double spare_steps() const {
    return max_steps + static_cast<double>(cursor.segments) - report.steps - report.rejected;
  }

  // How long the state may move before the watch looks again. With looks a `spacing` share of the
  // time since the last edge apart, their number grows only with the logarithm of that time.
  double longest_unseen(double spacing, double further = 0) const {
    const double elapsed = (cursor.origin - cursor.last_edge) + cursor.offset + further;
    return std::max(8 / rate, spacing * elapsed);
  }
};

}  // namespace quantumdyn
