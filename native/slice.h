// Four rows of a small system, as they are held in registers.
#pragma once

#include "simd.h"

namespace quantumdyn {

// Its rows have names, since compilers keep an array in memory.
struct Slice {
  Lanes a{};
  Lanes b{};
  Lanes c{};
  Lanes d{};

  void set(const Slice& x) {
    a = x.a;
    b = x.b;
    c = x.c;
    d = x.d;
  }

  void add(Lanes factor, const Slice& x) { add({factor, factor, factor, factor}, x); }

  void add(const Slice& factors, const Slice& x) {
    a += factors.a * x.a;
    b += factors.b * x.b;
    c += factors.c * x.c;
    d += factors.d * x.d;
  }

  // The other lanes of `x` may hold anything.
  void add_in(Mask lanes, const Slice& x) {
    a = lanes ? a + x.a : a;
    b = lanes ? b + x.b : b;
    c = lanes ? c + x.c : c;
    d = lanes ? d + x.d : d;
  }

  static Slice at(const Lanes* rows) { return {rows[0], rows[1], rows[2], rows[3]}; }

  void store_at(Lanes* rows) const {
    rows[0] = a;
    rows[1] = b;
    rows[2] = c;
    rows[3] = d;
  }

  Slice operator*(Lanes factor) const { return {factor * a, factor * b, factor * c, factor * d}; }

  Lanes dot(const Slice& x) const { return (a * x.a + b * x.b) + (c * x.c + d * x.d); }
  Lanes squares() const { return dot(*this); }
  Lanes total() const { return (a + b) + (c + d); }
};

}  // namespace quantumdyn
