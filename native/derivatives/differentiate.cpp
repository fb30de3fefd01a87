// Differentiate a batch: share the columns out, and gather each member's results.
#include <memory>
#include <optional>
#include <vector>

#include "../scheduling.h"
#include "adjoint_loop.h"
#include "large_algebra.h"
#include "small_algebra.h"
#include "tangent_loop.h"

namespace quantumdyn {
namespace {

// Returns for each member whether it failed.
template <class Loop, class... Arguments>
std::vector<bool> run_all(const Setting& setting, Arguments&... arguments) {
  const Problem& problem = setting.problem;
  std::vector<Pattern> patterns;
  std::optional<Layout> layout;
  if (is_small(problem)) {
    for (const Problem& generator : setting.generators) patterns.emplace_back(generator);
  } else {
    layout.emplace(problem);
  }
  const auto new_loop = [&] {
    std::unique_ptr<Algebra> algebra;
    if (layout) {
      algebra = std::make_unique<LargeAlgebra>(setting, *layout);
    } else {
      algebra = std::make_unique<SmallAlgebra>(setting, patterns);
    }
    return std::make_unique<Loop>(setting, std::move(algebra), arguments...);
  };
  const Index count = problem.members * problem.columns;
  const int width = layout ? 1 : kLanes;
  std::vector<char> failures(count);
  for_each_group(problem, width, new_loop, [&](Loop& loop, Index first) {
    const Mask has_failed = loop.run(first);
    for (Index i = 0; i < std::min<Index>(width, count - first); ++i)
      failures[first + i] = has_failed[i] != 0 ? 1 : 0;
  });
  std::vector<bool> by_member(problem.members);
  for (Index i = 0; i < count; ++i) {
    if (failures[i] != 0) by_member[i / problem.columns] = true;
  }
  return by_member;
}

void fill(const Buffer& buffer, Index member, double value) {
  for (Index i = 0; i < buffer.size; ++i) buffer.set(member, i, value);
}

void find_tangents(const Setting& setting) {
  const Problem& problem = setting.problem;
  const std::vector<bool> has_failed = run_all<TangentLoop>(setting);
  for (Index member = 0; member < problem.members; ++member) {
    for (const Buffer& report :
         {problem.error, problem.status, problem.steps, problem.rejected, problem.readings}) {
      fill(report, member, 0);
    }
    if (!has_failed[member]) continue;
    fill(problem.final, member, std::nan(""));
    fill(problem.states, member, std::nan(""));
    for (const Observable& observable : problem.observables)
      fill(observable.values, member, std::nan(""));
  }
}

// An input that is only the initial state needs no sums, which would grow as the columns squared.
std::vector<Index> starts_of_sums(const Problem& problem, const Variation& variation) {
  std::vector<Index> sizes(variation.changes.size());
  const auto use = [&](const Array& array) {
    if (const int slot = variation.slot_of(array); slot >= 0)
      sizes[slot] = variation.changes[slot].size;
  };
  const auto use_terms = [&](const std::vector<Term>& terms) {
    for (const Term& term : terms) {
      for (const ComplexArray& z : term.coefficients) use(z.re), use(z.im);
      for (const Factor& factor : term.factors) use(factor.values.re), use(factor.values.im);
    }
  };
  use(problem.times);
  for (const Array& edges : problem.edge_sets) use(edges);
  for (const Node& node : problem.program.nodes) {
    if (node.operation == Operation::kNumber || node.operation == Operation::kLookUp)
      use(problem.arrays[node.table]);
  }
  for (const Drive& drive : problem.drives) use_terms(drive.terms);
  for (const Observable& observable : problem.observables) use_terms(observable.terms);
  std::vector<Index> starts{0};
  for (const Index size : sizes) starts.push_back(starts.back() + size);
  return starts;
}

void find_cotangents(const Setting& setting) {
  const Problem& problem = setting.problem;
  const std::vector<Buffer>& cotangents = setting.variation.changes;
  for (Index member = 0; member < problem.members; ++member) {
    for (const Buffer& buffer : cotangents) fill(buffer, member, 0);
  }
  SumsOfColumns sums{starts_of_sums(problem, setting.variation), {}};
  sums.sums.resize(problem.members * problem.columns * sums.starts.back());
  const std::vector<bool> has_failed = run_all<AdjointLoop>(setting, sums);
  for (Index member = 0; member < problem.members; ++member) {
    const std::span<double> total = sums.of_column(member * problem.columns);
    for (Index column = 1; column < problem.columns; ++column) {
      const std::span<double> own = sums.of_column(member * problem.columns + column);
      for (std::size_t i = 0; i < total.size(); ++i) total[i] += own[i];
    }
    for (std::size_t slot = 0; slot < cotangents.size(); ++slot) {
      const Array so_far = as_array(cotangents[slot]);
      for (Index i = 0; i < sums.starts[slot + 1] - sums.starts[slot]; ++i) {
        cotangents[slot].set(member, i, so_far.at(member, i) + total[sums.starts[slot] + i]);
      }
      if (has_failed[member]) fill(cotangents[slot], member, std::nan(""));
    }
  }
}

}  // namespace

void differentiate(Problem problem, const Variation& variation) {
  if (problem.members == 0) return;
  const Setting setting(std::move(problem), variation);
  if (variation.is_reverse) {
    find_cotangents(setting);
  } else {
    find_tangents(setting);
  }
}

}  // namespace quantumdyn
