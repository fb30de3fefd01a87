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
      : problem_(problem), algebra_(algebra), faint_parts_(problem) {}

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
    for (const Element witness : faint_parts_.witnesses()) {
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
    return faint_parts_.are_present(flat_);
  }

  const Problem& problem_;
  Algebra& algebra_;
  std::vector<double> flat_;
  FaintParts faint_parts_;
};

}  // namespace quantumdyn
