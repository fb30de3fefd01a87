// Interval arithmetic with slopes (Moore, Kearfott and Cloud, Introduction to Interval Analysis).
//
// It follows quantumdyn/scalar/intervals.py, which explains the *turn*: the number of a quantity's
// own time scales that a step covers. Ends are not rounded outward, since they only choose steps.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "problem.h"

namespace quantumdyn {

struct Interval {
  double low = 0;
  double high = 0;

  // The least that holds both, a NaN apart.
  static Interval spanning(double a, double b) { return {std::fmin(a, b), std::fmax(a, b)}; }
  Interval with(double x) const { return {std::fmin(low, x), std::fmax(high, x)}; }

  Interval operator+(Interval x) const { return {low + x.low, high + x.high}; }
  Interval operator-() const { return {-high, -low}; }
  Interval operator*(Interval x) const {
    // An end that has overflowed, times zero, is zero.
    const auto times = [](double a, double b) { return std::isnan(a * b) ? 0 : a * b; };
    const auto [least, most] = std::minmax(
        {times(low, x.low), times(low, x.high), times(high, x.low), times(high, x.high)});
    return {least, most};
  }

  double width() const { return high - low; }
  bool is_zero() const { return low == 0 && high == 0; }
  bool straddles_zero() const { return low < 0 && high > 0; }
  Interval magnitude() const { return {std::max({low, -high, 0.0}), std::max(high, -low)}; }
  Interval not_below(double x) const { return {std::max(low, x), std::max(high, x)}; }

  // Its image under a monotonic function.
  template <class F>
  Interval through(F f) const {
    return spanning(f(low), f(high));
  }

  Interval reciprocal() const {
    return {low < 0 && high >= 0 ? -kInfinity : 1 / high,
            low <= 0 && high > 0 ? kInfinity : 1 / low};
  }

  // The image of a wave with these values at the ends, and with a crest at the angle `crest`.
  Interval wave(Interval at_ends, double crest) const {
    const auto reaches = [&](double angle) {
      constexpr double kCycle = 2 * std::numbers::pi;
      return std::floor((high - angle) / kCycle) >= (low - angle) / kCycle;
    };
    return {reaches(crest + std::numbers::pi) ? -1 : at_ends.low,
            reaches(crest) ? 1 : at_ends.high};
  }
};

// The turn of exp, tanh and the like. Far out in a tail, the exponent may double in a step.
inline double turn_in_tails(Interval exponent) {
  return exponent.width() / (1 + exponent.magnitude().low / 4);
}

// A real quantity during a step. Slopes are by the fraction of the step.
struct Enclosure {
  Interval values;
  Interval slopes;
  double turn = 0;
  bool is_constant = false;
  // Whether it comes from an exponential, whose tails may then span hundreds of e-foldings.
  bool is_exponential = false;

  static Enclosure constant(double x) { return {{x, x}, {}, 0, true, false}; }

  Enclosure operator-() const { return {-values, -slopes, turn, is_constant, is_exponential}; }
  Enclosure operator+(const Enclosure& x) const {
    return {values + x.values, slopes + x.slopes, std::max(turn, x.turn),
            is_constant && x.is_constant, is_exponential || x.is_exponential};
  }
  Enclosure operator*(const Enclosure& x) const {
    // Bandwidths add. But a carrier needs no resolving where its envelope is zero.
    const double both = (x.values.is_zero() ? 0 : turn) + (values.is_zero() ? 0 : x.turn);
    return {values * x.values, slopes * x.values + x.slopes * values, both,
            is_constant && x.is_constant, is_exponential || x.is_exponential};
  }

  // A function of it, which has this image, this derivative and this turn of its own.
  Enclosure chained(Interval image, Interval derivative, double own_turn) const {
    return {image, derivative * slopes, std::fmax(turn, own_turn), is_constant, is_exponential};
  }

  // Given its values at the ends of the step, by the mean value theorem. That is exact if it is
  // monotonic, however often the time occurs in its formula.
  Enclosure tightened(double first, double last) const {
    if (is_constant) return *this;
    const double fall = std::min(slopes.low, 0.0);
    const double rise = std::max(slopes.high, 0.0);
    Enclosure result = *this;
    result.values = Interval{std::fmax(values.low, std::max(first + fall, last - rise)),
                             std::fmin(values.high, std::min(first + rise, last - fall))}
                        .with(first)
                        .with(last);
    return result;
  }

  // The turn of 1/x and of log x: how far log |x| changes.
  double e_foldings() const {
    using Limits = std::numeric_limits<double>;
    const Interval logs = values.magnitude().through(
        [](double x) { return std::log(std::clamp(x, Limits::min(), Limits::max())); });
    return is_exponential ? turn_in_tails(logs) : logs.width();
  }
};

}  // namespace quantumdyn
