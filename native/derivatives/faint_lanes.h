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
    if (algebra_.width() == 1) return filled(has_faint_parts(y, 0) ? 1 : 0) > 0;
    // To look at each small matrix would cost more than its further terms do.
    return problem_.is_matrix ? Lanes{} == 0 : of_small_kets(y);
  }

 private:
  // All lanes are judged at once, unless an observable has to be searched for a new witness.
  Mask of_small_kets(const double* y) {
    const auto population = [&](Index level) {
      const Lanes re = load(y + 2 * level * kLanes);
      const Lanes im = load(y + (2 * level + 1) * kLanes);
      return re * re + im * im;
    };
    Lanes total{};
    Lanes largest{};
    for (Index level = 0; level < problem_.levels; ++level) {
      total += population(level);
      largest = max(largest, population(level));
    }
    Mask is_faint = largest > (1 - kFaint) * total;
    Mask is_in_doubt{};
    for (const Element witness : witnesses_) {
      const Lanes read = witness.row < 0 ? Lanes{} : population(witness.column);
      is_in_doubt |= read <= kFaint * kFaint * total;
    }
    is_in_doubt &= ~is_faint & (total > 0);
    for (int lane = 0; any(is_in_doubt) && lane < kLanes; ++lane) {
      if (is_in_doubt[lane] != 0 && has_faint_parts(y, lane)) is_faint[lane] = -1;
    }
    return is_faint;
  }

  bool has_faint_parts(const double* y, int lane) {
    flat_.resize(problem_.dimension());
    algebra_.read(y, lane, flat_);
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
