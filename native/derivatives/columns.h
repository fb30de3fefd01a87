// What both modes share: a group of columns in the lanes of an algebra, and the steps on them.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "chebyshev_steps.h"
#include "implicit_steps.h"
#include "kicks.h"
#include "saves.h"
#include "squared_step.h"

namespace quantumdyn {

// Columns that go through the steps together, numbered through all members.
struct Group {
  Index first;
  int count;
};

// If a member has enough columns to fill the lanes, no group holds those of two members. The lanes
// then share their squaring, in a way that does not depend on the batch.
class Grouping {
 public:
  Grouping(const Problem& problem, int width)
      : width_(width),
        is_by_member_(problem.columns > 2 * Index{width}),
        columns_(problem.columns * (is_by_member_ ? 1 : problem.members)),
        groups_((columns_ + width - 1) / width),
        size_(groups_ * (is_by_member_ ? problem.members : 1)) {}

  Index size() const { return size_; }
  bool is_by_member() const { return is_by_member_; }
  Group operator[](Index number) const {
    const Index within = number % groups_ * width_;
    return {number / groups_ * columns_ + within,
            static_cast<int>(std::min(width_, columns_ - within))};
  }

 private:
  Index width_;
  bool is_by_member_;
  // In one member, or in the whole batch.
  Index columns_;
  Index groups_;
  Index size_;
};

class Columns {
 protected:
  Columns(const Setting& setting, std::unique_ptr<Algebra> algebra)
      : setting_(setting),
        problem_(setting.problem),
        variation_(setting.variation),
        algebra_(std::move(algebra)),
        pacer_(setting, algebra_->width() == 1),
        chebyshev_(setting, *algebra_, pacer_),
        implicit_(setting, *algebra_, pacer_),
        kicks_(problem_, variation_, setting.partials),
        changes_(setting.moving_signals.size()),
        flat_(problem_.dimension()),
        other_flat_(flat_.size()),
        state_(algebra_->take()),
        other_(algebra_->take()) {}

  // What a pass over the steps may take a chance on.
  struct Chances {
    Lanes margins{};           // how far implicit steps keep from the ends of a segment
    bool may_estimate = true;  // a spectral radius, for a Chebyshev series
  };

  // Calls `pass(chances)` again for as long as one of the chances goes wrong.
  template <class Pass>
  void until_it_stands(const Pass& pass) {
    Chances chances;
    for (bool is_open = true; is_open;) {
      pass(chances);
      const bool has_misjudged = chances.may_estimate && chebyshev_.has_misjudged();
      is_open = has_misjudged || any(implicit_.have_given_up());
      chances.may_estimate &= !has_misjudged;
      // A state rings after an edge and an adjoint before a save, and series bridge that.
      Lanes wider = max(4 * chances.margins, implicit_.time_lost());
      wider = (wider > 0) & (8 * wider < pacer_.span()) ? wider : filled(kInfinity);
      chances.margins = implicit_.have_given_up() ? wider : chances.margins;
      // Lanes that share their squaring must take the same steps.
      for (int i = 0; Grouping(problem_, algebra_->width()).is_by_member() && i < count_; ++i)
        chances.margins = max(chances.margins, filled(chances.margins[i]));
    }
    implicit_.start(members_);  // which frees the factorisations
  }

  // Both states are zero after it.
  Position start(Group group, const Chances& chances) {
    first_ = group.first;
    count_ = group.count;
    for (int i = 0; i < kLanes; ++i)
      members_[i] = (first_ + std::min(i, count_ - 1)) / problem_.columns;
    algebra_->assemble(members_);
    chebyshev_.start(chances.may_estimate);
    implicit_.start(members_);
    const Mask has_a_column = lanes_of([](int i) { return 1.0 * i; }) < 1.0 * count_;
    return pacer_.start(members_, has_a_column, chances.margins, algebra_->scales(Setting::kWhole));
  }

  Saves saves(int lane) const { return {problem_, variation_, first_ + lane}; }

  template <class Visit>
  void for_each_lane(Mask lanes, const Visit& visit) const {
    for (int i = 0; any(lanes) && i < count_; ++i) {
      if (lanes[i] != 0) visit(i);
    }
  }

  void load_initial_states() {
    for (int i = 0; i < count_; ++i) {
      saves(i).load(problem_.initial, flat_);
      algebra_->write(state_, i, flat_);
    }
  }

  void read_both(int lane) {
    algebra_->read(state_, lane, flat_);
    algebra_->read(other_, lane, other_flat_);
  }

  // Calls `visit(step, first lane, end lane)` for the lanes that share each squared step.
  template <class Visit>
  void for_each_squared_step(const Stride& stride, const Visit& visit) {
    if (!any(stride.is_active & stride.is_squared)) return;
    const int sharing = Grouping(problem_, algebra_->width()).is_by_member() ? count_ : 1;
    for (int i = 0; i < count_; i += sharing) {
      if (stride.is_active[i] == 0 || stride.is_squared[i] == 0) continue;
      visit(SquaredStep(setting_, *algebra_, pacer_.fit(), stride, i, members_[i]), i, i + sharing);
    }
  }

  void write_both(int lane) {
    algebra_->write(state_, lane, flat_);
    algebra_->write(other_, lane, other_flat_);
  }

  // Calls `visit(lane, kicks)` for the lanes that have some at the start of this step.
  template <class Visit>
  void for_each_kicked_lane(const Stride& stride, const Visit& visit) {
    if (!kicks_.do_edges_move() && !kicks_.do_switches_move()) return;
    for_each_lane(stride.is_active, [&](int i) {
      const Index member = members_[i];
      std::vector<Kick> kicks;
      if (kicks_.do_edges_move() && stride.offset[i] == 0 && !is_first(stride, i)) {
        kicks_.add_edges(member, stride.origin[i], stride.old_probe[i], kicks);
      }
      if (kicks_.do_switches_move() && stride.first_probe[i] != stride.old_probe[i]) {
        kicks_.add_switches(member, stride.origin[i], stride.old_probe[i], stride.first_probe[i],
                            kicks);
      }
      if (!kicks.empty()) visit(i, kicks);
    });
  }

  bool is_first(const Stride& stride, int lane) const {
    return stride.offset[lane] == 0 && stride.origin[lane] == problem_.times.at(members_[lane]);
  }

  // Where a state is saved: a segment's `origin`, and the signals' `probe` and the `phase` there.
  struct Moment {
    double origin;
    double probe;
    double phase;
  };
  static Moment end_of(const Stride& stride, int lane) {
    return {stride.origin[lane], stride.last_probe[lane], stride.phase[lane]};
  }
  static Moment start_of(const Position& start, int lane) {
    return {start.origin[lane], start.probe[lane], 0};
  }
  Kick kick_of_a_save(int lane, Index save, Moment moment) {
    return kicks_.of_a_save(members_[lane], save, moment.origin, moment.probe);
  }

  const Setting& setting_;
  const Problem& problem_;
  const Variation& variation_;
  std::unique_ptr<Algebra> algebra_;
  Pacer pacer_;
  ChebyshevSteps chebyshev_;
  ImplicitSteps implicit_;
  Kicks kicks_;
  SignalChanges changes_;  // or in reverse mode, the moments
  Members members_{};
  Index first_ = 0;
  int count_ = 0;
  // The state, and its tangent or its adjoint. As in the solve, they lack the phase of the shifts.
  std::vector<double> flat_;
  std::vector<double> other_flat_;
  double* state_;
  double* other_;
};

}  // namespace quantumdyn
