#include "program.h"

#include <cmath>
#include <cstdlib>

namespace quantumdyn {
namespace {

// By repeated squaring.
double integer_power(double base, int exponent) {
  double result = 1;
  for (int rest = std::abs(exponent); rest > 0; rest /= 2) {
    if (rest % 2 == 1) result *= base;
    base *= base;
  }
  return exponent < 0 ? 1 / result : result;
}

}  // namespace

double evaluate(const Node& node, double a, double b, double c) {
  using enum Operation;
  switch (node.operation) {
    case kIntegerPower: return integer_power(a, node.integer);
    case kNegate: return -a;
    case kAbs: return std::abs(a);
    case kSign: return a == 0 || std::isnan(a) ? a : std::copysign(1.0, a);
    case kFloor: return std::floor(a);
    case kTruncate: return std::trunc(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kExp: return std::exp(a);
    case kExpm1: return std::expm1(a);
    case kLog: return std::log(a);
    case kLog1p: return std::log1p(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kSinh: return std::sinh(a);
    case kCosh: return std::cosh(a);
    case kTanh: return std::tanh(a);
    case kLogistic: return 1 / (1 + std::exp(-a));
    case kErf: return std::erf(a);
    case kErfc: return std::erfc(a);
    case kAtan: return std::atan(a);
    case kAsin: return std::asin(a);
    case kAsinh: return std::asinh(a);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    // As in JAX, a NaN on either side is the result.
    case kMax: return a > b || std::isnan(a) ? a : b;
    case kMin: return a < b || std::isnan(a) ? a : b;
    case kPower: return std::pow(a, b);
    case kRemainder: return std::fmod(a, b);
    case kLess: return a < b ? 1 : 0;
    case kLessOrEqual: return a <= b ? 1 : 0;
    case kEqual: return a == b ? 1 : 0;
    case kSelect: return a != 0 ? b : c;
    default: return a;
  }
}

}  // namespace quantumdyn
