// Gate fusion: neighbouring elements on up to two wires become one matrix.
//
// A matrix on k wires costs 2^k complex products an amplitude. Wider ones pay only where every gate
// is a trip to main memory, and here the gates of a pass find their tile in the cache.
#pragma once

#include <span>
#include <vector>

#include "circuit.h"

namespace quantumdyn::circuits {

struct Gate {
  std::vector<const Element*> elements;
  Bits wires = 0;
  Bits targets = 0;  // the wires that it can flip. Two gates commute on the others
  // The controls that all its elements share. The other wires index its matrix, the lowest first.
  Bits controls = 0;
  Bits values = 0;
  std::vector<int> matrix_wires;

  // Its elements are phases on at most two wires, which are applied together with others.
  bool is_phase() const { return targets == 0 && count_of(wires) <= 2; }
  Index size() const { return bit(static_cast<int>(matrix_wires.size())); }
  bool has_gradient() const;
};

// Of elements among which is no measurement.
std::vector<Gate> fused(std::span<const Element> elements);

// The product of a gate's elements, in row-major order.
void write_matrix(const Gate& gate, const Values& values, Complex* matrix);

// Derivatives of a real loss, in JAX's convention: d loss = Re Σ gradient · d value.
struct Gradient {
  std::vector<double> angles;
  std::vector<Complex> entries;

  // Given the gradient by the gate's matrix, which it overwrites.
  void add(const Gate& gate, const Values& values, Complex* by_matrix);
  void add(const Element& element, const Values& values, const Complex* by_matrix);
};

}  // namespace quantumdyn::circuits
