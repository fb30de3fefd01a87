// Small systems of four real numbers: the ket or the density matrix of a qubit.
//
// Following a pattern would take longer than their arithmetic. So each operator is cut into the
// four strips whose element in row i lies in column i ^ flip, and the compiler knows every index.
#pragma once

#include <array>
#include <vector>

#include "slice.h"
#include "small_systems.h"

namespace quantumdyn {

class QubitSpace : public SmallSystems {
 public:
  QubitSpace(const Problem& problem, const Pattern& pattern)
      : SmallSystems(problem, pattern), drives_(problem.drives.size()) {}

  void assemble(const Members& members) {
    build(members);
    for (std::size_t d = 0; d < drives_.size(); ++d) {
      std::array<std::array<Lanes, kSlice>, kSlice> strips{};
      for (const int slot : pattern_.slots_of_drive[d]) {
        const int row = pattern_.row_of_slot[slot];
        const int flip = row ^ pattern_.columns[slot];
        strips[flip][row] = values_[slot];
        drives_[d].has_strip[flip] = true;
      }
      for (int flip = 0; flip < kSlice; ++flip) drives_[d].strips[flip] = slice_of(strips[flip]);
    }
  }

  Lanes start_series(Vector which) {
    terms_[kSamples].set(slice_of(vectors_[which]));
    sum_.set({});
    return sqrt(terms_[kSamples].squares());
  }

  template <int kDegree>
  [[gnu::always_inline]] Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    Slice* const latest = &terms_[kSamples + m];
    Slice next;
    for (std::size_t d = 0; d < drives_.size(); ++d) {
      const Polynomial& polynomial = fit.polynomials[d];
      Slice y;
      if (kDegree > 0 && fit.degrees[d] > 0) {
        // The oldest come first, so that the processor can start before the latest is known.
#pragma GCC unroll 12
        for (int j = kDegree; j > 0; --j) y.add(polynomial[j], latest[-j]);
      }
      y.add(polynomial[0], *latest);
      const auto& [strips, has_strip] = drives_[d];
      if (has_strip[0]) next.add(strips[0], y);
      if (has_strip[1]) next.add(strips[1], {y.b, y.a, y.d, y.c});
      if (has_strip[2]) next.add(strips[2], {y.c, y.d, y.a, y.b});
      if (has_strip[3]) next.add(strips[3], {y.d, y.c, y.b, y.a});
    }
    const Slice term{weight * next.a, weight * next.b, weight * next.c, weight * next.d};
    latest[1].set(term);
    sum_.add_in(summed, term);
    return sqrt(term.squares());
  }

  void finish_series(Vector which, Mask accepted) {
    Slice y = slice_of(vectors_[which]);
    y.add_in(accepted, sum_);
    vectors_[which] = {y.a, y.b, y.c, y.d};
  }

 private:
  struct Strips {
    std::array<Slice, kSlice> strips;
    std::array<bool, kSlice> has_strip{};
  };

  template <class Rows>
  static Slice slice_of(const Rows& rows) {
    return {rows[0], rows[1], rows[2], rows[3]};
  }

  std::vector<Strips> drives_;
  // Zeros for the terms before the first, and then the whole series.
  std::array<Slice, kSamples + kMostTerms + 1> terms_;
  Slice sum_;
};

static_assert(Space<QubitSpace>);

}  // namespace quantumdyn
