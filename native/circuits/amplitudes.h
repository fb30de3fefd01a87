// As many complex amplitudes as a vector has lanes, in either precision, with the parts apart.
#pragma once

#include <type_traits>
#include <utility>

#include "../simd.h"
#include "circuit.h"

namespace quantumdyn::circuits {

using SingleLanes = float __attribute__((vector_size(8 * kLanes)));

template <class Real>
struct Amplitudes {
  using Vector = std::conditional_t<std::is_same_v<Real, float>, SingleLanes, Lanes>;
  using Choice = decltype(Vector{} < Vector{});
  static constexpr int kWidth = sizeof(Vector) / sizeof(Real);
  static constexpr int kLaneBits = lowest_of(kWidth);

  Vector re;
  Vector im;

  // Lane l is lane `source(l)` of `a` and `b` side by side.
  template <class Source>
  static Vector shuffled(Vector a, Vector b, Source /*source*/) {
    return [&]<int... l>(std::integer_sequence<int, l...>) -> Vector {
#ifdef __clang__
      return __builtin_shufflevector(a, b, Source{}(l)...);
#else
      return __builtin_shuffle(a, b, Choice{Source{}(l)...});
#endif
    }(std::make_integer_sequence<int, kWidth>());
  }

  // In memory, each real part is followed by its imaginary part.
  static Amplitudes read(const Real* memory) {
    Vector a;
    Vector b;
    std::memcpy(&a, memory, sizeof a);
    std::memcpy(&b, memory + kWidth, sizeof b);
    return {shuffled(a, b, [](int l) { return 2 * l; }),
            shuffled(a, b, [](int l) { return 2 * l + 1; })};
  }

  void write(Real* memory) const {
    const Vector a = shuffled(re, im, [](int l) { return l / 2 + l % 2 * kWidth; });
    const Vector b = shuffled(re, im, [](int l) { return (kWidth + l) / 2 + l % 2 * kWidth; });
    std::memcpy(memory, &a, sizeof a);
    std::memcpy(memory + kWidth, &b, sizeof b);
  }

  // Subtracting zero changes no number, not even −0, so the compiler only copies it to all lanes.
  static Amplitudes all(Real re, Real im) { return {re - Vector{}, im - Vector{}}; }

  // The lanes whose number has these `values` in those of the `slots` that count lanes.
  static Choice lanes_with(Bits slots, Bits values) {
    const Choice numbers = [&]<int... l>(std::integer_sequence<int, l...>) {
      return Choice{l...};
    }(std::make_integer_sequence<int, kWidth>());
    return (numbers & static_cast<int>(slots % kWidth)) == static_cast<int>(values % kWidth);
  }

  static double sum(Vector x) {
    double total = 0;
    for (int l = 0; l < kWidth; ++l) total += x[l];
    return total;
  }

  Amplitudes where(Choice chosen, const Amplitudes& otherwise) const {
    return {chosen ? re : otherwise.re, chosen ? im : otherwise.im};
  }

  Amplitudes operator*(const Amplitudes& z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }

  // In four fused multiply-adds.
  void add_product(const Amplitudes& a, const Amplitudes& b) {
    re = re + a.re * b.re - a.im * b.im;
    im = im + a.re * b.im + a.im * b.re;
  }
};

}  // namespace quantumdyn::circuits
