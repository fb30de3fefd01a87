// Run the signals' program for all lanes at once, each at its own time.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "problem.h"
#include "simd.h"

namespace quantumdyn {

// The times in a step at which signals are sampled.
constexpr int kSamples = 12;

using Members = std::array<Index, kLanes>;

class Signals {
 public:
  explicit Signals(const Problem& problem)
      : problem_(problem), currents_(problem.trajectories.currents()) {
    const std::vector<Node>& nodes = problem.program.nodes;
    std::vector<bool> is_fixed;
    Index size = 0;
    for (int i = 0; i < std::ssize(nodes); ++i) {
      places_.push_back(size);
      size += varies(i) ? kSamples : 1;
      const Node& node = nodes[i];
      const auto operands = std::span(node.operands).first(operand_count(node.operation));
      is_fixed.push_back(node.pace == Pace::kEachSegment && node.operation != Operation::kPiece &&
                         node.operation != Operation::kCurrent &&
                         std::ranges::all_of(operands, [&](int x) -> bool { return is_fixed[x]; }));
      (is_fixed[i] ? fixed_ : by_pace_[static_cast<int>(node.pace)]).push_back(i);
    }
    values_.resize(size);
  }

  // It takes effect with the next segment.
  void set_current(Index number, Lanes value) { currents_[number] = value; }

  // Work out what holds from one edge to the next. `pieces` has an entry for each set of edges.
  void enter_segment(const Members& members, const std::vector<Lanes>& pieces, Lanes span) {
    if (members != members_ || any(span != span_)) {
      members_ = members;
      span_ = span;
      for (const int number : fixed_) run_node<1>(number);
    }
    pieces_ = pieces.data();
    run<1>(Pace::kEachSegment);
  }

  // The steps start at `origin + offset`.
  void start_step(Lanes origin, Lanes offset) {
    origin_ = origin;
    offset_ = offset;
    // Knuth's two-sum: the rounded time, and exactly what the rounding lost.
    start_ = origin + offset;
    const Lanes kept = start_ - origin;
    lost_ = (origin - (start_ - kept)) + (offset - kept);
    run<1>(Pace::kEachStep);
  }

  // At these fractions of steps of length `h`.
  void sample(Lanes h, const std::array<double, kSamples>& fractions) {
    for (int i = 0; i < kSamples; ++i) since_start_[i] = h * fractions[i];
    run<kSamples>(Pace::kEachSample);
  }

  bool varies(int node) const { return problem_.program.nodes[node].pace == Pace::kEachSample; }
  // One for each sample if it `varies`, and else one.
  const Lanes* values(int node) const { return &values_[places_[node]]; }
  Lanes value(int node, int sample) const { return values(node)[varies(node) ? sample : 0]; }

 private:
  template <int kCount>
  void run(Pace pace) {
    for (const int number : by_pace_[static_cast<int>(pace)]) run_node<kCount>(number);
  }

  template <int kCount>
  void run_node(int number) {
    const Node& node = problem_.program.nodes[number];
    Lanes* result = &values_[places_[number]];
    const auto [first, second, third] = node.operands;
    const auto each_sample = [&](auto f) {
      for (int i = 0; i < kCount; ++i) result[i] = f(i);
    };
    const auto of_operands = [&, a = first, b = second](auto f) {
      const Lanes* x = values(a);
      const Lanes* y = values(b);
      const Index x_step = kCount > 1 && varies(a) ? 1 : 0;
      const Index y_step = kCount > 1 && varies(b) ? 1 : 0;
      each_sample([&](int i) { return f(x[i * x_step], y[i * y_step]); });
    };

    using enum Operation;
    switch (node.operation) {
      case kNumber: *result = element(node.table, filled(node.integer)); break;
      case kCurrent: *result = currents_[node.table]; break;
      case kPiece: *result = pieces_[node.table]; break;
      case kSpan: *result = span_; break;
      case kStart: *result = start_; break;
      case kOffset: each_sample([&](int i) { return lost_ + since_start_[i]; }); break;
      case kClock: each_sample([&](int i) { return origin_ + (offset_ + since_start_[i]); }); break;
      case kLookUp: of_operands([&](Lanes a, Lanes) { return element(node.table, a); }); break;
      case kAdd: of_operands([](Lanes a, Lanes b) { return a + b; }); break;
      case kSubtract: of_operands([](Lanes a, Lanes b) { return a - b; }); break;
      case kMultiply: of_operands([](Lanes a, Lanes b) { return a * b; }); break;
      case kDivide: of_operands([](Lanes a, Lanes b) { return a / b; }); break;
      case kMax: of_operands([](Lanes a, Lanes b) { return a != a ? a : max(a, b); }); break;
      case kMin: of_operands([](Lanes a, Lanes b) { return a != a ? a : min(a, b); }); break;
      case kNegate: of_operands([](Lanes a, Lanes) { return -a; }); break;
      case kAbs: of_operands([](Lanes a, Lanes) { return abs(a); }); break;
      case kExp: of_operands([](Lanes a, Lanes) { return exp(a); }); break;
      case kSin: of_operands([](Lanes a, Lanes) { return sine(a, 0); }); break;
      case kCos: of_operands([](Lanes a, Lanes) { return sine(a, 1); }); break;
      case kLess: of_operands([](Lanes a, Lanes b) { return a < b ? filled(1) : Lanes{}; }); break;
      case kSelect:
        each_sample([&, condition = first, yes = second, no = third](int i) {
          return value(condition, i) != 0 ? value(yes, i) : value(no, i);
        });
        break;
      default:
        for (int i = 0; i < kCount; ++i) {
          const Lanes a = value(first, i);
          const Lanes b = value(second, i);
          const Lanes c = value(third, i);
          result[i] = lanes_of([&](int lane) { return evaluate(node, a[lane], b[lane], c[lane]); });
        }
    }
  }

  Lanes element(int table, Lanes index) const {
    const Array& array = problem_.arrays[table];
    if (array.is_shared() && !any(index != index[0])) return filled(array.or_zero(0, index[0]));
    return lanes_of([&](int lane) { return array.or_zero(members_[lane], index[lane]); });
  }

  Lanes span_{};
  Lanes origin_{};
  Lanes offset_{};
  Lanes start_{};
  Lanes lost_{};
  std::array<Lanes, kSamples> since_start_{};
  const Problem& problem_;
  std::vector<Lanes> currents_;
  Members members_{-1};
  const Lanes* pieces_ = nullptr;
  std::vector<Index> places_;
  std::vector<int> fixed_;                   // the nodes that depend on the member alone
  std::array<std::vector<int>, 3> by_pace_;  // and the others
  std::vector<Lanes> values_;
};

}  // namespace quantumdyn
