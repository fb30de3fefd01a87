// The series of small systems.
#pragma once

#include <array>
#include <vector>

#include "slice_kernel.h"
#include "small_systems.h"

namespace quantumdyn {

class SmallSpace : public SmallSystems {
 public:
  SmallSpace(const Problem& problem, const Pattern& pattern)
      : SmallSystems(problem, pattern),
        terms_{std::vector<Lanes>(rows_), std::vector<Lanes>(rows_)},
        sum_(rows_),
        kernel_(pattern, values_.data()) {}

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

  template <int kDegree>
  [[gnu::always_inline]] Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    Lanes* term = terms_[(m + 1) % 2].data();
    Lanes* sum = sum_.data();
    Lanes squares{};
    const auto finish = [&](Lanes y) {
      *term++ = y *= weight;
      *sum = summed ? *sum + y : *sum;
      ++sum;
      return y;
    };
    kernel_.add_term<kDegree>(
        fit.polynomials.data(), fit.degrees.data(), m, terms_[m % 2].data(),
        [](int, Index, const Slice&) {},
        [&](Index, const Slice& next) {
          const Slice y{finish(next.a), finish(next.b), finish(next.c), finish(next.d)};
          squares += y.squares();
        });
    return sqrt(squares);
  }

  void finish_series(Vector which, Mask accepted) {
    // The terms were summed apart from the state, so that a small change is rounded only once.
    for (Index i = 0; i < rows_; ++i) vectors_[which][i] += accepted ? sum_[i] : Lanes{};
  }

 private:
  std::array<std::vector<Lanes>, 2> terms_;
  std::vector<Lanes> sum_;
  SliceKernel<kMostTerms> kernel_;
};

static_assert(Space<SmallSpace>);

}  // namespace quantumdyn
