// The twin of a diffusive trajectory has the same noise, and bins twice as long. The distance
// between the two measures the error of the bins (step doubling).
//
// They take turns in one lane. In each interval between two save times the twin goes first. Then
// the lane's clock is set back, and the trajectory itself crosses the same interval.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "lane.h"
#include "space.h"

namespace quantumdyn {

class Twin {
 public:
  void start(std::span<const double> y) { waiting_.assign(y.begin(), y.end()); }

  bool has_the_lane() const { return has_the_lane_; }

  // At the start of an interval.
  template <class S>
  void take_lane(S& space, const Lane& lane, int i) {
    cursor_ = lane.cursor;
    recorder_ = lane.recorder;
    change_places(space, i);
  }

  // At its end. Nothing that the watch saw of the twin is kept.
  template <class S>
  void give_lane_back(const Problem& problem, S& space, Lane& lane, int i) {
    lane.cursor = cursor_;
    lane.recorder = recorder_;
    for (Index gauge = 0; gauge < problem.gauges; ++gauge) lane.recorder.take_reading(gauge);
    change_places(space, i);
  }

  // In the Frobenius norm. For vectors it is that of their projectors, which know no phase.
  double distance_to(std::span<const double> y, bool is_matrix) const {
    const std::vector<double>& twin = waiting_;
    double squares = 0;
    if (is_matrix) {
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

 private:
  template <class S>
  void change_places(S& space, int i) {
    std::ranges::swap_ranges(space.read(kState, i), waiting_);
    space.write(kState, i);
    has_the_lane_ = !has_the_lane_;
  }

  bool has_the_lane_ = false;
  std::vector<double> waiting_;  // the state of the one that does not have the lane
  Cursor cursor_;                // the lane's, at the start of the interval
  Recorder recorder_;
};

}  // namespace quantumdyn
