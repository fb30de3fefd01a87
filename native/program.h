// The signals of a problem, as one list of operations on real numbers.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace quantumdyn {

// In the order of `Operation` in quantumdyn/engines/native/expressions.py.
enum class Operation : std::uint8_t {
  // With no operand.
  kNumber,   // an element of an array
  kCurrent,  // one of a trajectory's currents, in the present bin
  kPiece,    // how many of one set of edges have been passed
  kSpan,     // the duration of the whole solve
  kStart,    // the time at which the step starts
  kOffset,   // the time since then, apart so that a late, short pulse stays sharp
  kClock,    // their rounded sum, which users' functions see
  // With one.
  kLookUp,  // the element of an array at this index, and zero outside it
  kIntegerPower,
  kPeak,  // its operand, which is the end of a long chain of squares
  kNegate,
  kAbs,
  kSign,
  kFloor,
  kTruncate,
  kRound,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kSinh,
  kCosh,
  kTanh,
  kLogistic,
  kErf,
  kErfc,
  kAtan,
  kAsin,
  kAsinh,
  // With two.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMax,
  kMin,
  kPower,
  kRemainder,
  kLess,
  kLessOrEqual,
  kEqual,
  // With three: the second if the first is not zero, and else the third.
  kSelect,
};

constexpr int operand_count(Operation operation) {
  if (operation < Operation::kLookUp) return 0;
  if (operation < Operation::kAdd) return 1;
  return operation < Operation::kSelect ? 2 : 3;
}

// How often a value changes, and so must be worked out again.
enum class Pace : std::uint8_t { kEachSegment, kEachStep, kEachSample };

struct Node {
  Operation operation = Operation::kNumber;
  std::array<int, 3> operands{};  // earlier nodes
  int table = 0;                  // the array, the current or the set of edges that it reads
  int integer = 0;                // the index in that array, or an exponent
  Pace pace = Pace::kEachSegment;
};

struct Program {
  std::vector<Node> nodes;
  int time_scale = 0;         // the time in which the named signals change by a radian
  int clock_offset = 0;       // how much larger than t the times are that the signals round
  std::vector<int> surveyed;  // users' functions, which only interval arithmetic can vouch for
};

// The result of an operation that needs only its operands.
double evaluate(const Node& node, double a, double b, double c);

}  // namespace quantumdyn
