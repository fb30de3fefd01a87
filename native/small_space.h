// The series of small systems, whose kernel follows their pattern slice by slice.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "slice.h"
#include "small_systems.h"

namespace quantumdyn {

class SmallSpace : public SmallSystems {
 public:
  SmallSpace(const Problem& problem, const Pattern& pattern)
      : SmallSystems(problem, pattern),
        terms_{std::vector<Lanes>(rows_), std::vector<Lanes>(rows_)},
        sum_(rows_),
        history_(kSamples * pattern.sections.size() + 1) {
    by_age_.fill(&history_[(kSamples - 1) * pattern.sections.size()]);
  }

  void assemble(const Members& members) { build(members); }

  Lanes start_series(Vector which) {
    Lanes squares{};
    for (Index i = 0; i < rows_; ++i) {
      const Lanes y = terms_[0][i] = vectors_[which][i];
      sum_[i] = Lanes{};
      squares += y * y;
    }
    return sqrt(squares);
  }

  // As Σ_d Σ_j c_dj (A_d y_{m-j}), with the products in brackets kept from the earlier terms.
  template <int kDegree>
  [[gnu::always_inline]] Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    Slice* const newest = &history_[m % std::max(kDegree, 1) * pattern_.sections.size()];
    const Lanes* latest = terms_[m % 2].data();
    Lanes* term = terms_[(m + 1) % 2].data();
    Lanes* sum = sum_.data();
    const Lanes* value = values_.data();
    const int* column = pattern_.columns.data();
    const Pattern::Section* section = pattern_.sections.data();
    const Polynomial* polynomials = fit.polynomials.data();
    const int* degrees = fit.degrees.data();
    const Slice* const* rows = &by_age_[kMostTerms - m];
    Index place = 0;
    Lanes squares{};
    for (const int count : pattern_.sections_in_slice) {
      Slice next;
      for (const auto* end = section + count; section < end; ++section) {
        const Lanes* polynomial = polynomials[section->drive].data();
        Slice acted{value[0] * latest[column[0]], value[1] * latest[column[1]],
                    value[2] * latest[column[2]], value[3] * latest[column[3]]};
        for (int left = section->length; value += kSlice, column += kSlice, --left > 0;) {
          acted.a += value[0] * latest[column[0]];
          acted.b += value[1] * latest[column[1]];
          acted.c += value[2] * latest[column[2]];
          acted.d += value[3] * latest[column[3]];
        }
        if (kDegree > 0 && degrees[section->drive] > 0) {
          // The oldest come first, so that the processor can start before the latest is known.
#pragma GCC unroll 12
          for (int j = kDegree; j > 0; --j) next.add(polynomial[j], rows[j][place]);
          newest[place++].set(acted);
        }
        next.add(polynomial[0], acted);
      }
      const auto finish = [&](Lanes y) {
        *term++ = y *= weight;
        *sum = summed ? *sum + y : *sum;
        ++sum;
        return y;
      };
      const Slice y{finish(next.a), finish(next.b), finish(next.c), finish(next.d)};
      squares += y.squares();
    }
    by_age_[kMostTerms - m] = newest;
    return sqrt(squares);
  }

  void finish_series(Vector which, Mask accepted) {
    // The terms were summed apart from the state, so that a small change is rounded only once.
    for (Index i = 0; i < rows_; ++i) vectors_[which][i] += accepted ? sum_[i] : Lanes{};
  }

 private:
  std::array<std::vector<Lanes>, 2> terms_;
  std::vector<Lanes> sum_;
  // Each row has the varying sections' products with one term. The first rows are a ring, and the
  // last stays zero. `by_age_` points to them from the latest term down, and past y_0 to the zeros.
  std::vector<Slice> history_;
  std::array<const Slice*, kMostTerms + kSamples> by_age_{};
};

static_assert(Space<SmallSpace>);

}  // namespace quantumdyn
