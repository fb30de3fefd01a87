// The terms of the last series, which tell the state all through its step.
#pragma once

#include <vector>

#include "flat.h"
#include "slice.h"
#include "space.h"

namespace quantumdyn {

// A complex number in each lane. Only a vector, whose two parts lie in turn, has an imaginary one.
struct LaneFactor {
  Lanes re{};
  Lanes im{};

  void add_product(const Slice& x, Slice& sum) const {
    sum.add(re, x);
    sum.add({-im, im, -im, im}, {x.b, x.a, x.d, x.c});
  }
  Slice times(const Slice& x) const {
    Slice product;
    add_product(x, product);
    return product;
  }
  LaneFactor scaled(Lanes x) const { return {re * x, im * x}; }
  LaneFactor exponential() const { return LaneFactor{sine(im, 1), sine(im, 0)}.scaled(exp(re)); }
};

// The state at the fraction s of the step is exp(μs) Σ_m y_m s^m.
class Tape {
 public:
  // It keeps the latest `kept` terms, each of a `length` of whole slices.
  Tape(Index length, int kept) : length_(length), kept_(kept) {}

  LaneFactor exponent;  // μ

  Flat new_flat() const { return Flat(length_); }
  int last() const { return last_; }
  const Flat& term(int m) const { return terms_[m % kept_]; }

  // Room for the term y_m, which is the last so far. It must be zero in a lane that has ended.
  Flat& record(int m) {
    if (m % kept_ == std::ssize(terms_)) terms_.push_back(new_flat());
    last_ = m;
    return terms_[m % kept_];
  }

  // The state and its derivative by s, by Horner's rule. It needs every term.
  void interpolate(Lanes s, Flat& y, Flat& slope) const {
    const LaneFactor factor = exponent.scaled(s).exponential();
    for (Index i = 0; i < length_; i += kSlice) {
      Slice values;
      Slice slopes;
      for (int m = last_; m >= 0; --m) {
        Slice next = Slice::at(&terms_[m][i]);
        next.add(s, values);
        values.add(s, slopes);
        slopes.set(values);
        values.set(next);
      }
      exponent.add_product(values, slopes);
      put(factor.times(values), &y[i]);
      put(factor.times(slopes), &slope[i]);
    }
  }

 private:
  std::vector<Flat> terms_;
  Index length_;
  int kept_;
  int last_ = 0;
};

}  // namespace quantumdyn
