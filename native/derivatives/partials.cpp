// Symbolic reverse-mode differentiation: one sweep gives a node's derivatives by all of its leaves.
#include "partials.h"

#include <array>
#include <functional>
#include <map>
#include <numbers>

namespace quantumdyn {
namespace {

constexpr int kNone = -1;
constexpr std::array kLiterals{0.0, 1.0, 2.0, 2 * std::numbers::inv_sqrtpi, kInfinity};

bool is_stepwise(Operation operation) {
  using enum Operation;
  return operation == kSign || operation == kFloor || operation == kTruncate ||
         operation == kRound || operation == kLess || operation == kLessOrEqual;
}

// An exponential is the heart of a Fermi function.
bool is_sigmoid(Operation operation) {
  using enum Operation;
  return operation == kTanh || operation == kLogistic || operation == kErf || operation == kErfc ||
         operation == kAtan || operation == kExp;
}

class Differentiator {
  using enum Operation;

 public:
  Differentiator(Problem& problem, const Variation& variation) : nodes_(problem.program.nodes) {
    const auto reads_a_moving_number = [&](const Node& node) {
      return (node.operation == kNumber || node.operation == kLookUp) &&
             variation.moves(problem.arrays[node.table]);
    };
    moves_ = smooth_descendants(reads_a_moving_number);
    is_timed_ = smooth_descendants(
        [](const Node& node) { return node.operation == kOffset || node.operation == kClock; });

    const int table = static_cast<int>(problem.arrays.size());
    problem.arrays.push_back({.data = kLiterals.data(), .length = std::ssize(kLiterals)});
    zero_ = append({.table = table, .integer = 0});
    one_ = append({.table = table, .integer = 1});
    two_ = append({.table = table, .integer = 2});
    slope_of_erf_ = append({.table = table, .integer = 3});
    infinity_ = append({.table = table, .integer = 4});
  }

  std::vector<Partial> partials(int target) { return sweep({{target, {one_, kNone}}}, moves_); }

  // With g(t, x) at a threshold, the time moves as dt/dx = -(∂g/∂x) / (∂g/∂t).
  std::vector<Switch> switches() {
    std::vector<Switch> found;
    bool does_any_move = false;
    for (int number = 0; number < std::ssize(moves_); ++number) {
      const Node node = nodes_[number];
      if (!is_stepwise(node.operation) && node.operation != kRemainder) continue;
      const auto [a, b, unused] = node.operands;
      Adjoints seeds{{a, {one_, kNone}}};
      if (operand_count(node.operation) == 2) {
        if (a == b || !(is_timed_[a] || is_timed_[b])) continue;
        seeds[b] = {make(kNegate, node.operation == kRemainder ? over(a, b) : one_), kNone};
      } else if (!is_timed_[a]) {
        continue;
      }
      found.push_back({number, sweep(seeds, moves_)});
      if (found.back().shifts.empty()) continue;
      does_any_move = true;
      int speed = zero_;
      for (const Partial& part : sweep(seeds, is_timed_)) speed = make(kSubtract, speed, part.node);
      for (Partial& shift : found.back().shifts) shift.node = over(shift.node, speed);
    }
    return does_any_move ? found : std::vector<Switch>();
  }

  std::vector<int> edges() const {
    std::vector<int> found;
    for (std::size_t number = 0; number < moves_.size(); ++number) {
      const int argument = nodes_[number].operands[0];
      if (is_sigmoid(nodes_[number].operation) && moves_[argument] && is_timed_[argument])
        found.push_back(argument);
    }
    return found;
  }

 private:
  // Where `live` is zero, a choice has left the node out. Then its `value` is zero, and passes on
  // exact zeros even if the branch that was not taken has no finite slope.
  struct Adjoint {
    int value;
    int live;
  };
  using Adjoints = std::map<int, Adjoint, std::greater<>>;

  // The operands through which a change reaches a node.
  static std::span<const int> smooth_operands(const Node& node) {
    const Operation operation = node.operation;
    if (is_stepwise(operation) || operation == kEqual || operation == kLookUp) return {};
    return std::span(node.operands).first(operand_count(operation)).subspan(operation == kSelect);
  }

  std::vector<bool> smooth_descendants(const std::function<bool(const Node&)>& is_source) const {
    std::vector<bool> marks;
    marks.reserve(nodes_.size());
    for (const Node& node : nodes_) {
      marks.push_back(is_source(node) ||
                      std::ranges::any_of(smooth_operands(node), [&](int i) { return marks[i]; }));
    }
    return marks;
  }

  // From the latest node to the earliest, over those that are `wanted`.
  std::vector<Partial> sweep(Adjoints adjoints, const std::vector<bool>& wanted) {
    std::vector<Partial> found;
    for (const auto& [number, adjoint] : adjoints) {
      if (!wanted[number]) continue;
      const Node node = nodes_[number];
      const std::span<const int> operands = smooth_operands(node);
      if (operands.empty()) found.push_back({number, adjoint.value});
      for (int i = 0; i < std::ssize(operands); ++i) {
        if (!wanted[operands[i]]) continue;
        const Adjoint passed = passed_on(node, number, i, adjoint);
        const auto [place, is_new] = adjoints.insert({operands[i], passed});
        if (is_new) continue;
        const auto [value, live] = place->second;
        const bool is_always_live = live == kNone || passed.live == kNone;
        place->second = {make(kAdd, value, passed.value),
                         is_always_live ? kNone : make(kMax, live, passed.live)};
      }
    }
    return found;
  }

  Adjoint passed_on(const Node& node, int number, int operand, Adjoint adjoint) {
    const int value = adjoint.value;
    int live = adjoint.live;
    if (node.operation == kExp || node.operation == kExpm1 || node.operation == kCosh ||
        node.operation == kSinh) {
      // If a signal is finite though this overflowed, as in 1 / (1 + exp x), it has levelled off.
      const int is_finite = make(kLess, make(kAbs, number), infinity_);
      live = live == kNone ? is_finite : times(live, is_finite);
    }
    if (node.operation == kSelect) {
      const auto if_chosen = [&](int x) {
        return make(kSelect, node.operands[0], operand == 0 ? x : zero_, operand == 0 ? zero_ : x);
      };
      return {if_chosen(value), if_chosen(live == kNone ? one_ : live)};
    }
    const int factor = slope(node, number, operand);
    if (factor == one_) return adjoint;
    const int product = times(value, factor);
    return {live == kNone ? product : make(kSelect, live, product, zero_), live};
  }

  // That of the node y by its first operand a or its second, b. Kinks follow JAX's conventions.
  int slope(const Node& node, int y, int operand) {
    const int a = node.operands[0];
    const int b = node.operands[1];
    const bool is_first = operand == 0;
    const auto minus = [&](int x) { return make(kNegate, x); };
    const auto one_plus = [&](int x) { return make(kAdd, one_, x); };
    const auto one_minus = [&](int x) { return make(kSubtract, one_, x); };
    const auto bell = [&] { return times(slope_of_erf_, make(kExp, minus(times(a, a)))); };
    switch (node.operation) {
      case kIntegerPower: return slope_of_a_power(a, node.integer);
      case kNegate: return minus(one_);
      case kAbs: return make(kSelect, make(kLess, a, zero_), minus(one_), one_);
      case kSqrt: return over(one_, times(two_, y));
      case kExp: return y;
      case kExpm1: return one_plus(y);
      case kLog: return over(one_, a);
      case kLog1p: return over(one_, one_plus(a));
      case kSin: return make(kCos, a);
      case kCos: return minus(make(kSin, a));
      case kSinh: return make(kCosh, a);
      case kCosh: return make(kSinh, a);
      case kTanh: return times(one_minus(y), one_plus(y));
      case kLogistic: return times(y, one_minus(y));
      case kErf: return bell();
      case kErfc: return minus(bell());
      case kAtan: return over(one_, one_plus(times(a, a)));
      case kAsin: return over(one_, make(kSqrt, one_minus(times(a, a))));
      case kAsinh: return over(one_, make(kSqrt, one_plus(times(a, a))));
      case kSubtract: return is_first ? one_ : minus(one_);
      case kMultiply: return is_first ? b : a;
      case kDivide: return is_first ? over(one_, b) : minus(over(y, b));
      case kMax:
      case kMin: return over(make(kEqual, is_first ? a : b, y), one_plus(make(kEqual, a, b)));
      case kPower:
        if (!is_first) return times(y, make(kLog, make(kSelect, a, a, one_)));
        return make(kSelect, b, times(b, make(kPower, a, make(kSubtract, b, one_))), zero_);
      case kRemainder: return is_first ? one_ : make(kRound, over(make(kSubtract, y, a), b));
      default: return one_;
    }
  }

  int slope_of_a_power(int base, int exponent) {
    if (exponent == 0) return zero_;
    // The exponent as a node, from its binary digits.
    int count = zero_;
    for (int rest = std::abs(exponent), power = one_; rest > 0; rest /= 2) {
      if (rest % 2 == 1) count = make(kAdd, count, power);
      power = times(two_, power);
    }
    const int lower = append({kIntegerPower, {base}, 0, exponent - 1});
    return times(exponent < 0 ? make(kNegate, count) : count, lower);
  }

  int times(int a, int b) { return a == one_ ? b : (b == one_ ? a : make(kMultiply, a, b)); }
  int over(int a, int b) { return make(kDivide, a, b); }
  int make(Operation operation, int a, int b = 0, int c = 0) {
    return append({.operation = operation, .operands = {a, b, c}});
  }

  int append(Node node) {
    for (int i = 0; i < operand_count(node.operation); ++i) {
      node.pace = std::max(node.pace, nodes_[node.operands[i]].pace);
    }
    nodes_.push_back(node);
    return static_cast<int>(nodes_.size()) - 1;
  }

  std::vector<Node>& nodes_;
  // For each of the original nodes, whether it changes smoothly with an input, and with time.
  std::vector<bool> moves_;
  std::vector<bool> is_timed_;
  int zero_;
  int one_;
  int two_;
  int slope_of_erf_;
  int infinity_;
};

}  // namespace

Partials append_partials(Problem& problem, const Variation& variation) {
  Differentiator differentiator(problem, variation);
  Partials partials{{}, differentiator.switches(), differentiator.edges()};
  for (const Drive& drive : problem.drives) {
    partials.of_drive.push_back(differentiator.partials(drive.node));
  }
  return partials;
}

}  // namespace quantumdyn
