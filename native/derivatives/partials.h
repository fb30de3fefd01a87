// The partial derivatives of the signals, as further nodes of their program.
#pragma once

#include <vector>

#include "variation.h"

namespace quantumdyn {

// The `node` is a derivative by the `leaf`, which reads a number that moves.
struct Partial {
  int leaf;
  int node;
};

// A comparison or a rounding whose argument changes smoothly with time.
struct Switch {
  int node;
  std::vector<Partial> shifts;  // those of the time at which it flips
};

struct Partials {
  std::vector<std::vector<Partial>> of_drive;
  std::vector<Switch> switches;  // in the order of the program, and none if none of them moves
  std::vector<int> edges;        // the arguments of sigmoids that change with time and that move
};

Partials append_partials(Problem& problem, const Variation& variation);

// Which number of its array a leaf reads, given the value of its operand. It is -1 outside.
inline Index index_of_leaf(const Node& leaf, const Array& array, double operand) {
  if (leaf.operation == Operation::kNumber) return leaf.integer;
  const bool is_inside = operand >= 0 && operand < static_cast<double>(array.length);
  return is_inside ? static_cast<Index>(operand) : -1;
}

}  // namespace quantumdyn
