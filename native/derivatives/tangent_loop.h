// Forward mode: the state and its tangent go from the first time to the last together.
#pragma once

#include "columns.h"
#include "taylor_tangent.h"

namespace quantumdyn {

class TangentLoop : Columns {
 public:
  TangentLoop(const Setting& setting, std::unique_ptr<Algebra> algebra)
      : Columns(setting, std::move(algebra)), taylor_(setting, *algebra_, pacer_) {}

  // Returns the lanes that failed.
  Mask run(Group group) {
    until_it_stands([&](const Chances& chances) { pass(group, chances); });
    return pacer_.has_failed();
  }

 private:
  void pass(Group group, const Chances& chances) {
    Position position = start(group, chances);
    change_of_phase_ = Lanes{};
    load_initial_states();
    for_each_lane(~pacer_.has_failed(), [&](int i) {
      algebra_->read(state_, i, flat_);
      saves(i).load(variation_.tangent(problem_.initial), other_flat_);
      if (variation_.moves(problem_.times))
        apply(i, kick_of_a_save(i, 0, start_of(position, i)), -1);
      algebra_->write(other_, i, other_flat_);
      save(i, 0, position.next_save[i], start_of(position, i));
    });
    while (any(position.is_active)) {
      const Stride stride = pacer_.plan(position);
      for_each_kicked_lane(stride, [&](int i, const std::vector<Kick>& kicks) {
        read_both(i);
        for (const Kick& kick : kicks) apply(i, kick, 1);
        algebra_->write(other_, i, other_flat_);
      });
      step(stride);
      for_each_lane(stride.first_save < stride.end_save, [&](int i) {
        save(i, stride.first_save[i], stride.end_save[i], end_of(stride, i));
      });
    }
  }

  // To the flat tangent.
  void apply(int lane, const Kick& kick, double sign) {
    const double time = kick.tangent_of_time(variation_, members_[lane]);
    kick.apply(problem_, members_[lane], sign * time, flat_, other_flat_);
  }

  void step(const Stride& stride) {
    find_signal_changes(setting_, pacer_.signals(), stride, members_, changes_);
    add_change_of_phase(stride);
    for_each_squared_step(stride, [&](const SquaredStep& step, int first, int end) {
      const Matrix change = step.tangent(changes_);
      for (int i = first; i < end; ++i) {
        read_both(i);
        step.advance(other_flat_);
        add_product(change, flat_, other_flat_);
        step.advance(flat_);
        write_both(i);
      }
    });
    for_each_lane(stride.is_active & stride.is_implicit, [&](int i) {
      read_both(i);
      implicit_.advance_with_tangent(stride, i, changes_, flat_, other_flat_);
      write_both(i);
    });
    if (any(stride.is_active & stride.is_chebyshev)) {
      chebyshev_.prepare(stride, flat_);
      chebyshev_.advance_with_tangent(changes_, state_, other_);
    }
    taylor_.advance(stride, changes_, state_, other_);
  }

  // That of the integral of the shifts.
  void add_change_of_phase(const Stride& stride) {
    const Fit& fit = pacer_.fit();
    Lanes sum{};
    const auto add = [&](Lanes shift, const Polynomial& powers, int degree) {
      for (int j = 0; j <= degree; ++j) sum += shift * powers[j] / (j + 1.0);
    };
    for (int number = 0; const int d : setting_.moving_signals) {
      add(algebra_->scales(Setting::kWhole)[d].shift, changes_[number++],
          setting_.varies(d) ? kSamples - 1 : 0);
    }
    for (int number = 0; const int d : setting_.moving_operators) {
      add(algebra_->scales(Setting::kOther)[number++].shift, fit.polynomials[d], fit.degrees[d]);
    }
    change_of_phase_ += stride.is_active ? sum : Lanes{};
  }

  void save(int lane, double first, double end, Moment moment) {
    for (auto number = static_cast<Index>(first); number < static_cast<Index>(end); ++number) {
      const bool is_last = number == problem_.times.length - 1;
      if (!is_last && problem_.states.size == 0 && problem_.observables.empty()) continue;
      read_both(lane);
      const double change = change_of_phase_[lane];
      for (std::size_t i = 0; !problem_.is_matrix && i < flat_.size(); i += 2) {
        other_flat_[i] -= change * flat_[i + 1];
        other_flat_[i + 1] += change * flat_[i];
      }
      turn(flat_, moment.phase);
      turn(other_flat_, moment.phase);
      if (variation_.moves(problem_.times)) apply(lane, kick_of_a_save(lane, number, moment), 1);
      saves(lane).save_tangent(number, flat_, other_flat_);
    }
  }

  Lanes change_of_phase_{};
  TaylorTangent taylor_;
};

}  // namespace quantumdyn
