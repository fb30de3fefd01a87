// Sparse matrices in compressed rows, from which the operators of a large space are built.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "problem.h"

namespace quantumdyn {

struct Triplet {
  Index row;
  Index column;
  Complex value;
};

class Sparse {
 public:
  struct Element {
    Index column;
    Complex value;
  };

  // Repeated positions add, and zeros are dropped.
  Sparse(Index size, const std::vector<Triplet>& triplets) : starts_(size + 1) {
    std::vector<Index> ends(size + 1);
    for (const Triplet& triplet : triplets) ++ends[triplet.row + 1];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    elements_.resize(triplets.size());
    for (const Triplet& x : triplets) elements_[ends[x.row]++] = {x.column, x.value};

    std::vector<Complex> sums(size);
    Index kept = 0;
    for (Index row = 0, first = 0; row < size; first = ends[row++]) {
      for (Index e = first; e < ends[row]; ++e) sums[elements_[e].column] += elements_[e].value;
      for (Index e = first; e < ends[row]; ++e) {
        const Index column = elements_[e].column;
        const Complex sum = std::exchange(sums[column], {});
        if (sum.re == 0 && sum.im == 0) continue;
        elements_[kept++] = {column, sum};
        has_re_ |= sum.re != 0;
        has_im_ |= sum.im != 0;
      }
      starts_[row + 1] = kept;
    }
    elements_.resize(kept);
  }

  Index size() const { return std::ssize(starts_) - 1; }
  bool has(bool imaginary) const { return imaginary ? has_im_ : has_re_; }

  std::span<const Element> row(Index i) const {
    return std::span(elements_).subspan(starts_[i], starts_[i + 1] - starts_[i]);
  }

  // ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
  double bound() const {
    std::vector<double> by_column(size());
    double in_a_row = 0;
    for (Index i = 0; i < size(); ++i) {
      double sum = 0;
      for (const auto& [column, value] : row(i)) {
        const double magnitude = value.magnitude();
        sum += magnitude;
        by_column[column] += magnitude;
      }
      in_a_row = std::max(in_a_row, sum);
    }
    return std::sqrt(in_a_row) * std::sqrt(std::ranges::max(by_column));
  }

 private:
  std::vector<Index> starts_;
  std::vector<Element> elements_;
  bool has_re_ = false;
  bool has_im_ = false;
};

inline double part_of(Complex z, bool imaginary) { return imaginary ? z.im : z.re; }

}  // namespace quantumdyn
