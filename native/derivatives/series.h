// The power series of a state over one step, with all of its terms kept.
#pragma once

#include <array>
#include <vector>

#include "algebra.h"
#include "faint_lanes.h"
#include "series_plan.h"

namespace quantumdyn {

// Forms what a drive acts on: Σ_j c_j y_{m-j}, with the c_j of its polynomial.
class Mixer {
 public:
  Mixer(const Setting& setting, Algebra& algebra) : algebra_(algebra), mixed_(algebra) {
    // A small system's arithmetic must not depend on the degrees in the other lanes.
    for (Index d = 0; d < std::ssize(setting.problem.drives); ++d) {
      is_always_mixed_.push_back(algebra.width() > 1 && setting.varies(d) ? 1 : 0);
    }
  }

  // Adds the powers from `first` to `last`, each with `state_of(j)`.
  template <class State>
  void add(const Polynomial& powers, int first, int last, const State& state_of) {
    for (int j = last; j >= first; --j) parts_[count_++] = {powers[j], state_of(j)};
  }

  // The weighted sum of what was added, which lasts until the next one of this drive.
  Weighted mixture(int drive, Lanes weight, const double* any_state) {
    const int count = std::exchange(count_, 0);
    if (count == 0) return {Lanes{}, any_state};
    if (count == 1 && is_always_mixed_[drive] == 0)
      return {weight * parts_[0].weight, parts_[0].state};
    algebra_.combine(std::span(parts_).first(count), mixed_[drive]);
    return {weight, mixed_[drive]};
  }

 private:
  std::array<Weighted, 2 * Index{kSamples}> parts_;
  Algebra& algebra_;
  States mixed_;
  std::vector<char> is_always_mixed_;
  int count_ = 0;
};

class PowerSeries {
 public:
  PowerSeries(const Setting& setting, Algebra& algebra, Pacer& pacer)
      : plan(setting.problem, pacer),
        problem_(setting.problem),
        algebra_(algebra),
        mixer_(setting, algebra),
        faint_lanes_(setting.problem, algebra),
        inputs_(problem_.drives.size()),
        terms_(algebra) {}

  // Small systems count their terms beforehand. So does a state that may have faint parts.
  Ending ending_for(const double* y) {
    const Mask is_faint = faint_lanes_.of(y);
    return {algebra_.width() == 1 && problem_.contracts && !any(is_faint), is_faint};
  }

  // The `plan` is made first.
  void expand(int generator, const double* start) {
    by_order_.assign(1, start);
    norms_.assign(1, algebra_.width() == 1 ? algebra_.norm(start) : 0);
    for (int m = 0; m < plan.enough_for_any_state() && !plan.may_end(norms_, norms_[0]); ++m) {
      const Lanes weight = plan.weight_of(m + 1, 0);
      for (int d = 0; d < std::ssize(inputs_); ++d) {
        mixer_.add(plan.powers()[d], 0, std::min(plan.degree(d), m),
                   [&](int j) { return by_order_[m - j]; });
        inputs_[d] = mixer_.mixture(d, weight, start);
      }
      by_order_.push_back(terms_[m]);
      norms_.push_back(algebra_.act(generator, inputs_, {}, {}, terms_[m]));
    }
  }

  // Over a whole step, from its start.
  void expand_forward(const Stride& stride, const double* start) {
    plan.make(stride, Direction::kForward, ending_for(start));
    expand(Setting::kWhole, start);
  }

  int last() const { return static_cast<int>(by_order_.size()) - 1; }
  std::span<const double* const> terms() const { return by_order_; }
  // Those of a large system's terms.
  std::span<const double> norms() const { return norms_; }
  // The memory of the terms past the first, and more. It is free once they have been used.
  double* room(int place) { return terms_[place]; }

  // The smallest terms come first, so that a small change is rounded only once.
  void sum_into(double* result) {
    parts_.clear();
    for (int m = last(); m >= 0; --m) parts_.push_back({filled(1), by_order_[m]});
    algebra_.combine(parts_, result);
  }

  SeriesPlan plan;

 private:
  const Problem& problem_;
  Algebra& algebra_;
  Mixer mixer_;
  FaintLanes faint_lanes_;
  std::vector<Weighted> inputs_;
  std::vector<Weighted> parts_;
  std::vector<double> norms_;
  States terms_;
  std::vector<const double*> by_order_;
};

}  // namespace quantumdyn
