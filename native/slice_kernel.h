// The innermost loop of small systems: one term of a power series, slice by slice.
//
// The term is Σ_d Σ_j c_dj (A_d y_{m-j}), with the products in brackets kept from earlier terms.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "fit.h"
#include "pattern.h"
#include "slice.h"

namespace quantumdyn {

// The product of the next section of a pattern with `y`. It moves `value` and `column` past that.
[[gnu::always_inline]] inline Slice act_with_section(const Lanes*& value, const int*& column,
                                                     int length, const Lanes* y) {
  Slice acted{value[0] * y[column[0]], value[1] * y[column[1]], value[2] * y[column[2]],
              value[3] * y[column[3]]};
  for (; value += kSlice, column += kSlice, --length > 0;) {
    acted.a += value[0] * y[column[0]];
    acted.b += value[1] * y[column[1]];
    acted.c += value[2] * y[column[2]];
    acted.d += value[3] * y[column[3]];
  }
  return acted;
}

// For a series of at most `kLongest` terms.
template <int kLongest>
class SliceKernel {
 public:
  SliceKernel(const Pattern& pattern, const Lanes* values)
      : pattern_(pattern), values_(values), history_(kSamples * pattern.sections.size() + 1) {
    by_age_.fill(&history_[(kSamples - 1) * pattern.sections.size()]);
  }

  // `latest` is y_m, and `kDegree` is at least each of the `degrees`. It calls
  // `on_product(drive, row, A_d y_m)` and `on_term(row, term)` with the first row of each slice.
  template <int kDegree, class OnProduct, class OnTerm>
  [[gnu::always_inline]] void add_term(const Polynomial* polynomials, const int* degrees, int m,
                                       const Lanes* latest, const OnProduct& on_product,
                                       const OnTerm& on_term) {
    Slice* const newest = &history_[m % std::max(kDegree, 1) * pattern_.sections.size()];
    const Lanes* value = values_;
    const int* column = pattern_.columns.data();
    const Pattern::Section* section = pattern_.sections.data();
    const Slice* const* earlier = &by_age_[kLongest - m];
    Index place = 0;
    for (Index row = 0; const int count : pattern_.sections_in_slice) {
      Slice next;
      for (const auto* end = section + count; section < end; ++section) {
        const Lanes* polynomial = polynomials[section->drive].data();
        const Slice acted = act_with_section(value, column, section->length, latest);
        if (kDegree > 0 && degrees[section->drive] > 0) {
          // The oldest come first, so that the processor can start before the latest is known.
#pragma GCC unroll 12
          for (int j = kDegree; j > 0; --j) next.add(polynomial[j], earlier[j][place]);
          newest[place++].set(acted);
        }
        next.add(polynomial[0], acted);
        on_product(section->drive, row, acted);
      }
      on_term(row, next);
      row += kSlice;
    }
    by_age_[kLongest - m] = newest;
  }

 private:
  const Pattern& pattern_;
  const Lanes* values_;
  // Each row has the varying sections' products with one term. The first rows are a ring, and the
  // last stays zero. `by_age_` points to them from the latest term down, and past y_0 to the zeros.
  std::vector<Slice> history_;
  std::array<const Slice*, kLongest + kSamples> by_age_{};
};

}  // namespace quantumdyn
