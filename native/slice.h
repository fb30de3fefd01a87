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

  Lanes total() const { return (a + b) + (c + d); }
  Lanes squares() const { return (a * a + b * b) + (c * c + d * d); }
};

}  // namespace quantumdyn
