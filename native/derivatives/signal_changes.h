// Between the numbers that signals are made of, and the signals' polynomials over one step.
//
// The change δ(h·c(s)) is interpolated at the fit's samples. In reverse, a step finds the *moments*
// ∫ sʲ ⟨λ(s)|A y(s)⟩ ds, which are the slopes by that polynomial's coefficients.
#pragma once

#include <span>
#include <vector>

#include "pacer.h"

namespace quantumdyn {

// One polynomial for each of the setting's moving signals. That of a signal that is constant
// between its edges has only its first coefficient.
using SignalChanges = std::vector<Polynomial>;

// Which number a leaf reads in one lane's step, or -1. No index changes within a step.
inline Index index_in_step(const Problem& problem, const Signals& signals, int leaf, int lane) {
  const Node& node = problem.program.nodes[leaf];
  const double operand = signals.value(node.operands[0], kSamples / 2)[lane];
  return index_of_leaf(node, problem.arrays[node.table], operand);
}

inline void find_signal_changes(const Setting& setting, const Signals& signals,
                                const Stride& stride, const Members& members,
                                SignalChanges& changes) {
  const Problem& problem = setting.problem;
  const ChebyshevTables& tables = chebyshev_tables();
  for (std::size_t number = 0; number < changes.size(); ++number) {
    const int drive = setting.moving_signals[number];
    const int count = setting.varies(drive) ? kSamples : 1;
    Polynomial values{};
    for (const auto [leaf, node] : setting.partials.of_drive[drive]) {
      const Array tangents =
          setting.variation.tangent(problem.arrays[problem.program.nodes[leaf].table]);
      const Lanes tangent = lanes_of([&, own = leaf](int i) {
        const Index index = index_in_step(problem, signals, own, i);
        return index < 0 ? 0 : tangents.at(members[i], index);
      });
      for (int i = 0; i < count; ++i) values[i] += tangent * signals.value(node, i);
    }
    for (int i = 0; i < count; ++i) values[i] = stride.is_active ? stride.h * values[i] : Lanes{};
    changes[number] = count == 1 ? values : Polynomial{};
    for (int k = count - 1; count > 1 && k >= 0; --k) {
      Lanes chebyshev{};
      for (int i = 0; i < kSamples; ++i) chebyshev += tables.coefficients[k][i] * values[i];
      for (int j = 0; j <= k; ++j) changes[number][j] += tables.monomials[k][j] * chebyshev;
    }
  }
}

// The reverse of that. There is a gradient for each lane that has a column.
inline void pull_back_signal_changes(const Setting& setting, const Signals& signals,
                                     const Stride& stride, const SignalChanges& moments,
                                     std::span<const Gradient> gradients) {
  const Problem& problem = setting.problem;
  const ChebyshevTables& tables = chebyshev_tables();
  for (std::size_t number = 0; number < moments.size(); ++number) {
    const int drive = setting.moving_signals[number];
    const int count = setting.varies(drive) ? kSamples : 1;
    Polynomial weights;
    for (int i = 0; i < count; ++i) weights[i] = count == 1 ? moments[number][0] : Lanes{};
    for (int k = 0; count > 1 && k < count; ++k) {
      Lanes chebyshev{};
      for (int j = 0; j <= k; ++j) chebyshev += tables.monomials[k][j] * moments[number][j];
      for (int i = 0; i < kSamples; ++i) weights[i] += tables.coefficients[k][i] * chebyshev;
    }
    for (const auto [leaf, node] : setting.partials.of_drive[drive]) {
      Lanes slope{};
      for (int i = 0; i < count; ++i) slope += weights[i] * signals.value(node, i);
      slope *= stride.h;
      const Array& array = problem.arrays[problem.program.nodes[leaf].table];
      for (int i = 0; i < std::ssize(gradients); ++i) {
        const Index index =
            stride.is_active[i] != 0 ? index_in_step(problem, signals, leaf, i) : -1;
        if (index >= 0) gradients[i].add(array, index, slope[i]);
      }
    }
  }
}

}  // namespace quantumdyn
