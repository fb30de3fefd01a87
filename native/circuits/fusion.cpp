#include "fusion.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace quantumdyn::circuits {
namespace {

// Room for a matrix on up to two wires.
using SmallMatrix = std::array<Complex, 16>;

class Fuser {
 public:
  Fuser() { latest_.fill(-1); }

  void add(const Element& element) {
    const Bits wires = element.wires();
    if (wires == 0 || count_of(wires) > 2) return begin(element, {});
    const Index first = latest_[lowest_of(wires)];
    const Index second = latest_[63 - __builtin_clzll(wires)];
    if (first == second && can_join(first, element)) return join(gates_[first], element);
    std::vector<Index> absorbed;
    for (const Index gate : {first, second}) {
      if (gate >= 0 && count_of(gates_[gate].wires) == 1) absorbed.push_back(gate);
    }
    // A phase is nearly free as it is. It pays only by making one matrix out of two.
    const auto is_matrix = [&](Index gate) { return gates_[gate].targets != 0; };
    if (element.target_mask == 0 && std::ranges::count_if(absorbed, is_matrix) < 2) {
      absorbed.clear();
    }
    begin(element, absorbed);
  }

  std::vector<Gate> finish() {
    std::erase_if(gates_, [](const Gate& gate) { return gate.elements.empty(); });
    for (Gate& gate : gates_) choose_matrix_wires(gate);
    return std::move(gates_);
  }

 private:
  bool can_join(Index number, const Element& element) const {
    if (number < 0 || count_of(gates_[number].wires) > 2) return false;
    const Gate& gate = gates_[number];
    // A matrix on one wire should not grow to two for the sake of a phase.
    return gate.targets != 0 || element.target_mask == 0 || gate.wires == element.wires();
  }

  static void join(Gate& gate, const Element& element) {
    gate.elements.push_back(&element);
    gate.wires |= element.wires();
    gate.targets |= element.target_mask;
  }

  // The `absorbed` gates are the latest on their one wire, so they can move up to the new one.
  void begin(const Element& element, const std::vector<Index>& absorbed) {
    Gate gate;
    for (const Index number : absorbed) {
      for (const Element* earlier : gates_[number].elements) join(gate, *earlier);
      gates_[number].elements.clear();
    }
    join(gate, element);
    for (Bits left = gate.wires; left != 0; left &= left - 1) {
      latest_[lowest_of(left)] = std::ssize(gates_);
    }
    gates_.push_back(std::move(gate));
  }

  static void choose_matrix_wires(Gate& gate) {
    const Element& first = *gate.elements.front();
    gate.controls = first.controls;
    for (const Element* element : gate.elements) {
      gate.controls &= element->controls & ~(element->values ^ first.values);
    }
    gate.values = first.values & gate.controls;
    if (gate.is_phase()) return;
    if (gate.elements.size() == 1) {
      gate.matrix_wires.assign(first.targets.begin(), first.targets.end());
      return;
    }
    for (Bits left = gate.wires & ~gate.controls; left != 0; left &= left - 1) {
      gate.matrix_wires.push_back(lowest_of(left));
    }
  }

  std::vector<Gate> gates_;
  std::array<Index, 64> latest_{};
};

// An element within the small matrix of its gate.
class Embedding {
 public:
  Embedding(const Gate& gate, const Element& element) : size_(element.size()), whole_(gate.size()) {
    const auto placed = [&](Bits wires) {
      Bits bits = 0;
      for (int i = 0; i < std::ssize(gate.matrix_wires); ++i) {
        bits |= (wires >> gate.matrix_wires[i] & 1) << i;
      }
      return bits;
    };
    fixed_ = placed(element.wires());
    values_ = placed(element.values);
    for (Index i = 1; i < size_; ++i) {
      offsets_[i] = offsets_[i & (i - 1)] | placed(bit(element.targets[lowest_of(i)]));
    }
  }

  // Calls `f(places)` for each set of entries of a column that the element mixes.
  template <class F>
  void for_each_set(F f) const {
    for (Index row = 0; row < whole_; ++row) {
      if ((row & fixed_) != values_) continue;
      for (Index column = 0; column < whole_; ++column) {
        f([&](Index i) { return (row | offsets_[i]) * whole_ + column; });
      }
    }
  }

  // Multiplies `x` from the left by the matrix with the entries `entry(i, j)`.
  template <class Entry>
  void apply(Complex* x, Entry entry) const {
    for_each_set([&](auto place) {
      std::array<Complex, 4> image{};
      for (Index i = 0; i < size_; ++i) {
        for (Index j = 0; j < size_; ++j) image[i] += entry(i, j) * x[place(j)];
      }
      for (Index i = 0; i < size_; ++i) x[place(i)] = image[i];
    });
  }

 private:
  Index size_;
  Index whole_;
  Bits fixed_;
  Bits values_;
  std::array<Index, 4> offsets_{};
};

}  // namespace

bool Gate::has_gradient() const {
  return std::ranges::any_of(elements, [](const Element* e) { return e->turns || e->is_leaf; });
}

std::vector<Gate> fused(std::span<const Element> elements) {
  Fuser fuser;
  for (const Element& element : elements) fuser.add(element);
  return fuser.finish();
}

void write_matrix(const Gate& gate, const Values& values, Complex* matrix) {
  if (gate.elements.size() == 1) return values.write_matrix(*gate.elements.front(), matrix);
  const Index size = gate.size();
  for (Index i = 0; i < size * size; ++i) matrix[i] = {i % (size + 1) == 0 ? 1.0 : 0.0, 0};
  SmallMatrix own;
  for (const Element* element : gate.elements) {
    values.write_matrix(*element, own.data());
    const Index n = element->size();
    Embedding(gate, *element).apply(matrix, [&](Index i, Index j) { return own[i * n + j]; });
  }
}

// The adjoint method once more, with the columns of the gate's matrix as the states.
void Gradient::add(const Gate& gate, const Values& values, Complex* by_matrix) {
  if (gate.elements.size() == 1) return add(*gate.elements.front(), values, by_matrix);
  SmallMatrix product;
  SmallMatrix own;
  write_matrix(gate, values, product.data());
  for (Index number = std::ssize(gate.elements) - 1; number >= 0; --number) {
    const Element& element = *gate.elements[number];
    const Embedding embedding(gate, element);
    const Index n = element.size();
    values.write_matrix(element, own.data());
    embedding.apply(product.data(), [&](Index i, Index j) { return own[j * n + i].conjugate(); });
    SmallMatrix by_own{};
    embedding.for_each_set([&](auto place) {
      for (Index i = 0; i < n; ++i) {
        for (Index j = 0; j < n; ++j) by_own[i * n + j] += by_matrix[place(i)] * product[place(j)];
      }
    });
    add(element, values, by_own.data());
    embedding.apply(by_matrix, [&](Index i, Index j) { return own[j * n + i]; });
  }
}

void Gradient::add(const Element& element, const Values& values, const Complex* by_matrix) {
  if (!(element.turns || element.is_leaf) || !values.holds(element)) return;
  const Index size = element.size();
  const double cosine = std::cos(values.angle(element));
  const double sine = std::sin(values.angle(element));
  for (Index i = 0; i < size; ++i) {
    for (Index j = 0; j < size; ++j) {
      const Complex slope = by_matrix[i * size + j];
      if (element.turns) {
        angles[element.angle] += cosine * (slope * values.stored(element, i, j)).re;
        angles[element.angle] -= i == j ? sine * slope.re : 0;
      } else if (element.is_inverse) {
        entries[element.matrix + j * element.stride() + i] += slope.conjugate();
      } else {
        entries[element.matrix + i * element.stride() + j] += slope;
      }
    }
  }
}

}  // namespace quantumdyn::circuits
