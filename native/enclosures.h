// The enclosures of the elementary functions, as in quantumdyn/scalar/functions.py.
#pragma once

#include "intervals.h"
#include "program.h"

namespace quantumdyn::enclosed {

// A function that grows, decays or levels off exponentially.
inline Enclosure exponential(const Enclosure& x, Interval image, Interval derivative) {
  Enclosure result = x.chained(image, derivative, turn_in_tails(x.values));
  // Past the range of the numbers it is constant, whatever its argument does.
  if (x.values.magnitude().low > 712) result.turn = 0;
  result.is_exponential = true;
  return result;
}

inline Enclosure exp(const Enclosure& x) {
  const Interval image = x.values.through([](double v) { return std::exp(v); });
  return exponential(x, image, image);
}

inline Enclosure reciprocal(const Enclosure& x) {
  if (x.is_constant) return Enclosure::constant(1 / x.values.low);
  const Interval image = x.values.reciprocal();
  return x.chained(image, -(image.magnitude() * image.magnitude()), x.e_foldings());
}

inline Enclosure log(const Enclosure& x) {
  const Interval positive = x.values.not_below(0);
  const Interval image = positive.through([](double v) { return std::log(v); });
  return x.chained(image, positive.reciprocal(), x.e_foldings());
}

// Its ends and zero, on either side, are the only places where a power can be extreme.
inline Interval powers(Interval x, double exponent) {
  const Interval at_ends = x.through([&](double v) { return std::pow(v, exponent); });
  if (!x.straddles_zero()) return at_ends;
  return at_ends.with(std::pow(0.0, exponent)).with(std::pow(-0.0, exponent));
}

// A high power is a narrow peak wherever |x| has a maximum, as in cos(t)²⁰⁰.
inline double turn_of_a_high_power(const Enclosure& x, double exponent) {
  const Interval size = x.values.magnitude();
  const double tail = 1 + std::abs(exponent * std::log(size.high)) / 4;
  return exponent / 4 * size.width() / size.high / tail;
}

inline Enclosure integer_power(const Enclosure& x, int n) {
  if (n == 0) return Enclosure::constant(1);
  if (n < 0) return reciprocal(integer_power(x, -n));
  const auto image = [&](int k) {
    const Node power{.operation = Operation::kIntegerPower, .integer = k};
    return (k % 2 == 1 ? x.values : x.values.magnitude()).through([&](double v) {
      return evaluate(power, v, 0, 0);
    });
  };
  const Interval derivative = image(n - 1) * Interval::spanning(n, n);
  Enclosure result = x.chained(image(n), derivative, n > 8 ? turn_of_a_high_power(x, n) : 0);
  if (n <= 8) result.turn *= std::sqrt(n);
  return result;
}

// Only if it `approaches_cusps` does a root turn near zero.
inline Enclosure power(const Enclosure& x, double exponent, bool approaches_cusps) {
  const bool is_root = exponent != std::round(exponent);
  // The root of a number below zero has no value, and rounding must not make it seem to.
  const Interval base = is_root ? x.values.not_below(0) : x.values;
  const Interval derivative = powers(base, exponent - 1) * Interval{exponent, exponent};
  const double near_zero = exponent < 0 || (is_root && approaches_cusps) ? x.e_foldings() : 0;
  const double turn = near_zero * std::max(-exponent, 0.5);
  return x.chained(powers(base, exponent), derivative,
                   std::fmax(turn, turn_of_a_high_power(x, exponent)));
}

// max(a, b), given a - b.
inline Enclosure larger(const Enclosure& a, const Enclosure& b, Interval difference) {
  Enclosure result = difference.high < 0 ? b : a;
  if (difference.low <= 0 && difference.high >= 0) {
    result.slopes = a.slopes.with(b.slopes.low).with(b.slopes.high);
    result.turn = std::max(a.turn, b.turn);
  }
  result.values = {std::max(a.values.low, b.values.low), std::max(a.values.high, b.values.high)};
  result.is_constant = false;
  result.is_exponential = a.is_exponential || b.is_exponential;
  return result;
}

// The functions of one argument that are not above.
inline Enclosure elementary(const Node& node, const Enclosure& x) {
  using enum Operation;
  constexpr double kQuarterTurn = std::numbers::pi / 2;
  const Interval v = x.values;
  const Interval size = v.magnitude();
  const auto own = [&](double a) { return evaluate(node, a, 0, 0); };
  const auto sines = [&] {
    return v.wave(v.through([](double a) { return std::sin(a); }), kQuarterTurn);
  };
  const auto cosines = [&] { return v.wave(v.through([](double a) { return std::cos(a); }), 0); };
  // For a monotonic function whose slope is even, and monotonic on either side of zero.
  const auto levelling = [&](auto slope) {
    return exponential(x, v.through(own), size.through(slope));
  };
  // For those that change on a scale of max(1, |x|).
  const auto slow = [&](auto slope) {
    const double turn = 2 * (std::asinh(v.high) - std::asinh(v.low));
    return x.chained(v.through(own), size.through(slope), turn);
  };
  const auto bell = [](double a) { return 2 * std::numbers::inv_sqrtpi * std::exp(-a * a); };

  switch (node.operation) {
    case kExp: return exp(x);
    case kExpm1: {
      Enclosure result = exp(x);
      result.values = v.through(own);
      return result;
    }
    case kLog1p: return log(x + Enclosure::constant(1));
    case kSin: return x.chained(sines(), cosines(), v.width());
    case kCos: return x.chained(cosines(), -sines(), v.width());
    case kSinh: return levelling([](double a) { return std::cosh(a); });
    case kCosh:
      return exponential(x, size.through(own), v.through([](double a) { return std::sinh(a); }));
    case kTanh: return levelling([](double a) { return std::pow(std::cosh(a), -2); });
    case kLogistic: return levelling([&](double a) { return own(a) * own(-a); });
    case kErf: return levelling(bell);
    case kErfc: return levelling([&](double a) { return -bell(a); });
    case kAtan: return slow([](double a) { return 1 / (1 + a * a); });
    case kAsinh: return slow([](double a) { return 1 / std::hypot(1, a); });
    case kAsin: {
      const Interval inside = v.through([](double a) { return std::clamp(a, -1.0, 1.0); });
      const auto slope = [](double a) { return 1 / std::sqrt(1 - a * a); };
      return x.chained(inside.through(own), inside.magnitude().through(slope), 0);
    }
    default: {
      // The end of a chain of squares rises and falls as an exponential does.
      Enclosure result = x;
      result.is_exponential = true;
      result.turn = std::fmax(result.turn, result.e_foldings());
      return result;
    }
  }
}

}  // namespace quantumdyn::enclosed
