#include "survey.h"

#include "enclosures.h"

namespace quantumdyn {
namespace {

// The inner point of a step lies at the golden section, where no symmetry puts a special point.
constexpr double kInner = 0.381966;
// A zero under a root is approached no closer than this share of the span. It hides nothing, and
// rounding can leave the argument at exactly zero for a billion floating-point times.
constexpr double kClosestToACusp = 1e-7;

bool is_kink(Operation operation) {
  using enum Operation;
  return operation == kAbs || operation == kMax || operation == kMin;
}

bool is_switch(Operation operation) {
  using enum Operation;
  return is_kink(operation) || operation == kSign || operation == kFloor ||
         operation == kTruncate || operation == kRound || operation == kRemainder ||
         operation == kLess || operation == kLessOrEqual;
}

}  // namespace

Surveyor::Surveyor(const Problem& problem, bool is_for_a_derivative)
    : problem_(problem), is_for_a_derivative_(is_for_a_derivative) {
  const Program& program = problem.program;
  if (program.surveyed.empty()) return;
  std::vector<bool> is_needed(program.nodes.size());
  for (const int node : program.surveyed) is_needed[node] = true;
  for (int i = static_cast<int>(program.nodes.size()) - 1; i >= 0; --i) {
    if (!is_needed[i]) continue;
    const Node& node = program.nodes[i];
    if (node.pace != Pace::kEachSample) {
      constants_.push_back(i);
      continue;
    }
    nodes_.push_back(i);
    for (int j = 0; j < operand_count(node.operation); ++j) is_needed[node.operands[j]] = true;
  }
  std::ranges::reverse(nodes_);
  points_.resize(program.nodes.size());
  enclosures_.resize(program.nodes.size());
}

void Surveyor::set_member(Index member, const std::function<double(int)>& value_of) {
  member_ = member;
  for (const int node : constants_) {
    const double value = value_of(node);
    points_[node].fill(value);
    enclosures_[node] = Enclosure::constant(value);
  }
}

// Backtracking and then bisection, for the longest step with no switch and a bounded turn.
Surveyor::Passage Surveyor::longest_step(double origin, double near, double far, double span,
                                         double most_turn) {
  double good = near;
  double bad = far;
  bool brackets_a_switch = false;
  bool may_switch = false;
  for (double trial = far;;) {
    const Survey found =
        survey(origin + near, origin + trial, trial - near > kClosestToACusp * span);
    if (found.may_switch || found.turn > most_turn) {
      bad = trial;
      brackets_a_switch = found.does_switch;
      may_switch = found.may_switch;
    } else {
      good = trial;
    }
    // Short of a switch, a step need not be the very longest that fits.
    if (good == far || (!brackets_a_switch && good - near > 0.6 * (bad - near)))
      return {good, good};

    const auto is_between = [&](double x) {
      return origin + good < origin + x && origin + x < origin + bad;
    };
    const double middle = good + (bad - good) / 2;
    if (!is_between(middle) || bad - good <= kRounding * kRounding * span)
      return {good, bad, !may_switch};
    // Until some step fits, shrink in proportion to the turn.
    const double share = std::clamp(0.8 * most_turn / found.turn, 1.0 / 16, 0.75);
    const double shorter = near + (found.may_switch ? std::min(share, 0.25) : share) * (bad - near);
    trial = good == near && is_between(shorter) ? shorter : middle;
  }
}

// Switches are held as they are at the inner point, so the bounds hold unless it `may_switch`.
Surveyor::Survey Surveyor::survey(double start, double end, bool approaches_cusps) {
  Survey found;
  for (const int number : nodes_) {
    const Node& node = problem_.program.nodes[number];
    Points& own = points_[number];
    if (operand_count(node.operation) == 0) {
      own = {start, end, start + kInner * (end - start)};
      enclosures_[number] = {{start, end}, {end - start, end - start}};
      continue;
    }
    const auto [a, b, c] = node.operands;
    for (std::size_t i = 0; i < own.size(); ++i) {
      own[i] = node.operation == Operation::kLookUp
                   ? problem_.arrays[node.table].or_zero(member_, points_[a][i])
                   : evaluate(node, points_[a][i], points_[b][i], points_[c][i]);
    }
    enclosures_[number] = enclose(node, own, approaches_cusps, found);
  }
  for (const int node : problem_.program.surveyed) {
    found.turn = std::fmax(found.turn, enclosures_[node].turn);
  }
  return found;
}

Enclosure Surveyor::tightened(int node) const {
  return enclosures_[node].tightened(points_[node][0], points_[node][1]);
}

Enclosure Surveyor::enclose(const Node& node, const Points& own, bool approaches_cusps,
                            Survey& found) {
  using enum Operation;
  const auto [first, second, third] = node.operands;
  if (node.operation == kSelect) return enclosures_[points_[first][2] != 0 ? second : third];
  const Enclosure& a = enclosures_[first];
  const Enclosure& b = operand_count(node.operation) == 2 ? enclosures_[second] : a;
  if ((a.is_constant && b.is_constant) || node.operation == kLookUp) {
    return Enclosure::constant(own[2]);
  }
  if (is_switch(node.operation)) return enclose_switch(node, own, found);

  switch (node.operation) {
    case kEqual:
      // It holds only at single points.
      found.turn = std::fmax(found.turn, std::fmax(a.turn, b.turn));
      return Enclosure::constant(own[2]);
    case kNegate: return -a;
    case kAdd: return a + b;
    case kSubtract: return a + -b;
    case kMultiply: {
      if (first == second) return enclosed::integer_power(a, 2);
      Enclosure product = a * b;
      if (is_for_a_derivative_) product.turn = a.turn + b.turn;
      return product;
    }
    case kIntegerPower: return enclosed::integer_power(a, node.integer);
    // Where the distance from a pole matters, an enclosure must not be too wide.
    case kDivide: return tightened(first) * enclosed::reciprocal(tightened(second));
    case kLog: return enclosed::log(tightened(first));
    case kSqrt: return enclosed::power(tightened(first), 0.5, approaches_cusps);
    case kPower:
      if (b.is_constant) return enclosed::power(tightened(first), b.values.low, approaches_cusps);
      return enclosed::exp(tightened(second) * enclosed::log(tightened(first)));
    default: return enclosed::elementary(node, a);
  }
}

// A switch has an argument, such as a - b for a < b, and a state that is monotonic in that.
Enclosure Surveyor::enclose_switch(const Node& node, const Points& own, Survey& found) {
  using enum Operation;
  const Operation operation = node.operation;
  const bool is_binary = operand_count(operation) == 2;
  const int first = node.operands[0];
  const int second = is_binary ? node.operands[1] : first;
  const Enclosure& a = enclosures_[first];
  const Enclosure& b = enclosures_[second];

  Enclosure argument = a;
  Points at = points_[first];
  if (is_binary) {
    const bool is_quotient = operation == kRemainder;
    argument = is_quotient ? a * enclosed::reciprocal(b) : a + -b;
    for (std::size_t i = 0; i < at.size(); ++i) {
      at[i] = is_quotient ? at[i] / points_[second][i] : at[i] - points_[second][i];
    }
  }
  argument = argument.tightened(at[0], at[1]);
  const Interval values = argument.values;

  const auto state = [&](double x) {
    return operation == kRemainder ? std::trunc(x) : evaluate(node, x, 0, 0);
  };
  bool may = values.straddles_zero();
  bool does = Interval::spanning(at[0], at[1]).straddles_zero();
  if (!is_kink(operation)) {
    may = state(values.low) != state(values.high) && !std::isnan(values.width());
    does = state(at[0]) != state(at[1]);
  }
  if (is_binary && operation != kRemainder) {
    // Two formulas for one function differ only by rounding, which no enclosure can show.
    const double noise = 16 * kRounding * a.values.magnitude().high;
    const bool are_equal = std::max({std::abs(at[0]), std::abs(at[1]), std::abs(at[2])}) <= noise;
    if (are_equal && argument.slopes.straddles_zero() && argument.turn <= 4) may = false;
  }
  found.may_switch |= may;
  found.does_switch |= may && does;

  switch (operation) {
    case kAbs: {
      Enclosure result = enclosed::larger(a, -a, values);
      result.values = values.magnitude();
      return result;
    }
    case kMax: return enclosed::larger(a, b, values);
    case kMin: return -enclosed::larger(-a, -b, -values);
    case kRemainder: return a + -(b * Enclosure::constant(state(at[2])));
    default: return Enclosure::constant(own[2]);
  }
}

}  // namespace quantumdyn
