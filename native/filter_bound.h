// A bound on the error of a density matrix that follows given currents.
//
// Currents that the state made unlikely magnify earlier errors. A positive matrix that lies above
// those stays above them, so such a matrix takes each step as the state's shadow.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "lane.h"

namespace quantumdyn {

class FilterBound {
 public:
  // The largest norm of the shadow so far.
  double worst() const { return worst_; }

  // After a step with its own `error`, whose result was normalised by a `factor`.
  void widen(std::span<double> shadow, Index levels, double factor, double error) {
    for (double& x : shadow) x *= factor;
    const double growth = norm_ > 0 ? norm_of(shadow) / norm_ : 0;
    const double added = error * std::max({1.0, factor, growth});
    const double each = added / std::sqrt(static_cast<double>(levels));
    for (Index j = 0; j < levels; ++j) shadow[j * (levels + 1)] += each;
    norm_ = norm_of(shadow);
    // Beyond this it says nothing more, and would only overflow.
    if (norm_ > 1e10) {
      for (double& x : shadow) x /= norm_;
    }
    worst_ = std::isnan(norm_) ? kInfinity : std::max(worst_, norm_);
  }

 private:
  double norm_ = 0;
  double worst_ = 0;
};

}  // namespace quantumdyn
