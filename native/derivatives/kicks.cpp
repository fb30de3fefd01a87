#include "kicks.h"

#include <ranges>

#include "../kronecker.h"

namespace quantumdyn {

double Kick::tangent_of_time(const Variation& variation, Index member) const {
  double sum = 0;
  for (const auto& [array, index, factor] : shares) {
    sum += factor * variation.tangent(*array).at(member, index);
  }
  return sum;
}

void Kick::apply(const Problem& problem, Index member, double factor, std::span<const double> y,
                 std::span<double> result) const {
  for (std::size_t d = 0; d < weights.size(); ++d) {
    const double weight = factor * weights[d];
    if (weight == 0) continue;
    for (const Term& term : problem.drives[d].terms) {
      for_each_real_element(problem, term, member, [&](Index row, Index column, double value) {
        result[row] += weight * value * y[column];
      });
    }
  }
}

Kicks::Kicks(const Problem& problem, const Variation& variation, const Partials& partials)
    : problem_(problem),
      variation_(variation),
      partials_(partials),
      do_edges_move_(std::ranges::any_of(
          problem.edge_sets, [&](const Array& edges) { return variation.moves(edges); })),
      pieces_(problem.edge_sets.size()),
      values_(problem.program.nodes.size()),
      states_(values_.size()),
      held_(values_.size()) {}

Kick Kicks::of_a_save(Index member, Index save, double origin, double probe) {
  pass_edges(member, origin, true);
  run(member, problem_.times.at(member, save), probe);
  return {signals(), {{&problem_.times, save, 1}}};
}

void Kicks::add_edges(Index member, double origin, double probe, std::vector<Kick>& kicks) {
  pass_edges(member, origin, false);
  run(member, origin, probe);
  for (std::size_t set = 0; set < pieces_.size(); ++set) {
    const Array& edges = problem_.edge_sets[set];
    while (pieces_[set] < edges.length && edges.at(member, pieces_[set]) == origin) {
      std::vector<double> before = signals();
      const Index edge = pieces_[set]++;
      run(member, origin, probe);
      if (variation_.moves(edges)) add_jump(std::move(before), {{&edges, edge, 1}}, kicks);
    }
  }
}

// A switch may flip only because an earlier one did. So they are held in their later states in the
// order of the program, and one that is then still in its earlier state has crossed by itself.
void Kicks::add_switches(Index member, double origin, double probe, double next_probe,
                         std::vector<Kick>& kicks) {
  pass_edges(member, origin, true);
  run(member, next_probe, next_probe);
  later_states_ = states_;
  run(member, next_probe, probe);
  for (const auto& [number, shifts] : partials_.switches) {
    if (states_[number] == later_states_[number]) continue;
    std::vector<Kick::Share> shares;
    for (const Partial& shift : shifts) {
      const Node& leaf = problem_.program.nodes[shift.leaf];
      const Array& array = problem_.arrays[leaf.table];
      const Index index = index_of_leaf(leaf, array, values_[leaf.operands[0]]);
      if (index >= 0) shares.push_back({&array, index, values_[shift.node]});
    }
    std::vector<double> before = signals();
    held_[number] = true;
    run(member, next_probe, probe);
    add_jump(std::move(before), std::move(shares), kicks);
  }
  held_.assign(held_.size(), false);
}

void Kicks::pass_edges(Index member, double time, bool is_inclusive) {
  for (std::size_t set = 0; set < pieces_.size(); ++set) {
    const Array& edges = problem_.edge_sets[set];
    const auto indices = std::views::iota(0, static_cast<int>(edges.length));
    const auto is_passed = [&](int i) {
      return is_inclusive ? edges.at(member, i) <= time : edges.at(member, i) < time;
    };
    pieces_[set] = std::ranges::partition_point(indices, is_passed) - indices.begin();
  }
}

void Kicks::run(Index member, double time, double probe) {
  using enum Operation;
  const Array& times = problem_.times;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    const Node& node = problem_.program.nodes[i];
    const double a = values_[node.operands[0]];
    const double b = values_[node.operands[1]];
    double& value = values_[i];
    switch (node.operation) {
      case kNumber: value = problem_.arrays[node.table].at(member, node.integer); break;
      case kLookUp: value = problem_.arrays[node.table].or_zero(member, a); break;
      case kPiece: value = static_cast<double>(pieces_[node.table]); break;
      case kSpan: value = times.at(member, times.length - 1) - times.at(member); break;
      case kOffset: value = 0; break;
      case kStart: value = time; break;
      case kClock: value = probe; break;
      default: value = evaluate(node, a, b, values_[node.operands[2]]);
    }
    const bool is_remainder = node.operation == kRemainder;
    states_[i] = is_remainder ? std::round((a - value) / b) : value;
    if (held_[i]) value = is_remainder ? a - later_states_[i] * b : later_states_[i];
  }
}

std::vector<double> Kicks::signals() const {
  std::vector<double> result;
  result.reserve(problem_.drives.size());
  for (const Drive& drive : problem_.drives) result.push_back(values_[drive.node]);
  return result;
}

void Kicks::add_jump(std::vector<double> before, std::vector<Kick::Share> shares,
                     std::vector<Kick>& kicks) const {
  for (std::size_t d = 0; d < before.size(); ++d) before[d] -= values_[problem_.drives[d].node];
  const bool jumps = std::ranges::any_of(before, [](double x) { return x != 0; });
  if (jumps && !shares.empty()) kicks.push_back({std::move(before), std::move(shares)});
}

}  // namespace quantumdyn
