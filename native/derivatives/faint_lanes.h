// Tells for which states a derivative's series must be right in elements far below the norm.
//
// The rule is that of a solve: a state lies almost wholly in one level, or an observable reads only
// its faint elements. But steps come in any order here, so each state is judged by itself.
#pragma once

#include <span>
#include <vector>

#include "../faint.h"
#include "algebra.h"

namespace quantumdyn {

class FaintLanes {
 public:
  FaintLanes(const Problem& problem, Algebra& algebra)
      : problem_(problem), algebra_(algebra), witnesses_(problem.observables.size(), kNoElement) {}

  Mask of(const double* y) {
    // One column of a propagator may be dark, however strong the drive.
    if (!problem_.is_matrix && (problem_.columns > 1 || problem_.levels == 2)) return Mask{};
    // To look at each small matrix would cost more than its further terms do.
    if (problem_.is_matrix && algebra_.width() > 1) return Lanes{} == 0;
    flat_.resize(problem_.dimension());
    Lanes is_faint{};
    for (int lane = 0; lane < algebra_.width(); ++lane) {
      algebra_.read(y, lane, flat_);
      is_faint[lane] = has_faint_parts() ? 1 : 0;
    }
    return (algebra_.width() == 1 ? filled(is_faint[0]) : is_faint) > 0;
  }

 private:
  bool has_faint_parts() {
    const Index n = problem_.levels;
    const auto population = [&](Index i) { return size_of({i, i}); };
    const Populations populations(n, population);
    if (populations.is_barely_excited()) return true;
    const double faint = (problem_.is_matrix ? kFaint : kFaint * kFaint) * populations.total;
    const auto is_bright = [&](Element element) { return size_of(element) > faint; };
    for (std::size_t i = 0; i < witnesses_.size(); ++i) {
      Element& witness = witnesses_[i];
      if (witness.row >= 0 && is_bright(witness)) continue;
      // Members of a batch have their elements in the same places.
      witness = first_element(problem_.observables[i], n, 0, is_bright);
      if (witness.row < 0) return true;
    }
    return false;
  }

  // Of what an observable's element acts on: about |ρ_ji|, or |ψ_j|².
  double size_of(Element element) const {
    const auto [i, j] = element;
    const Index n = problem_.levels;
    if (problem_.is_matrix) return (std::abs(flat_[i * n + j]) + std::abs(flat_[j * n + i])) / 2;
    return flat_[2 * j] * flat_[2 * j] + flat_[2 * j + 1] * flat_[2 * j + 1];
  }

  const Problem& problem_;
  Algebra& algebra_;
  std::vector<double> flat_;
  // For each observable, the element that last read something bright, and most likely still does.
  std::vector<Element> witnesses_;
};

}  // namespace quantumdyn
