// Reverse mode: the adjoint state goes from the last time to the first, and gathers the slopes.
//
// Each step needs the state at its start. A unitary motion is undone from the solve's final state.
// Any other would amplify rounding that way, so it is replayed from checkpoints. Those are spread
// evenly over a stretch of steps, and each part of it is then treated in the same way, so memory
// grows only with the logarithm of the number of steps. Undoing needs only their positions.
#pragma once

#include <deque>
#include <limits>
#include <numeric>
#include <vector>

#include "columns.h"
#include "large_adjoint.h"
#include "small_adjoint.h"

namespace quantumdyn {

// Every column's own sums for the cotangents of the inputs, which spares the threads any lock.
struct SumsOfColumns {
  std::vector<Index> starts;  // of each slot within a column, and last their end
  std::vector<double> sums;

  std::span<double> of_column(Index number) {
    return std::span(sums).subspan(number * starts.back(), starts.back());
  }
};

class AdjointLoop : Columns {
 public:
  AdjointLoop(const Setting& setting, std::unique_ptr<Algebra> algebra, SumsOfColumns& sums)
      : Columns(setting, std::move(algebra)),
        taylor_(new_taylor_adjoint()),
        sums_(sums),
        most_checkpoints_(
            variation_.is_unitary
                ? kMostCheckpoints
                : std::clamp(kBytesOfCheckpoints / algebra_->bytes_in_a_state() / 2 * 2,
                             kFewestCheckpoints, kMostCheckpoints)) {}

  // Returns the lanes that failed.
  Mask run(Group group) {
    Position position;
    until_it_stands([&](const Chances& chances) { position = pass(group, chances); });
    for_each_lane(~pacer_.has_failed(), [&](int i) { finish(i, position); });
    return pacer_.has_failed();
  }

 private:
  static constexpr Index kFewestCheckpoints = 8;
  static constexpr Index kMostCheckpoints = 512;
  static constexpr Index kBytesOfCheckpoints = Index{1} << 26;

  struct Checkpoint {
    Position position;
    Stride stride;  // the step from there
    double* state;  // null if the motion is undone
  };

  std::unique_ptr<TaylorAdjoint> new_taylor_adjoint() {
    if (auto* small = dynamic_cast<SmallAlgebra*>(algebra_.get()))
      return std::make_unique<SmallAdjoint>(setting_, *small, pacer_);
    return std::make_unique<LargeAdjoint>(setting_, dynamic_cast<LargeAlgebra&>(*algebra_), pacer_);
  }

  // Returns the first position.
  Position pass(Group group, const Chances& chances) {
    const Position position = start(group, chances);
    gradients_.clear();
    for (int i = 0; i < count_; ++i) {
      std::ranges::fill(sums_.of_column(first_ + i), 0.0);
      gradients_.emplace_back(variation_, sums_.starts.data(), sums_.of_column(first_ + i).data());
    }
    slope_by_phase_ = Lanes{};
    if (!variation_.is_unitary) load_initial_states();
    reverse(position, std::numeric_limits<Index>::max(), 0);
    return position;
  }

  // Takes the adjoint state back over up to `count` steps that begin at this position and state.
  void reverse(const Position& position, Index count, std::size_t depth) {
    if (depth == checkpoints_.size()) checkpoints_.emplace_back();
    std::vector<Checkpoint>& checkpoints = checkpoints_[depth];
    const auto [taken, spacing] = go_forward(position, count, checkpoints);
    for (; !checkpoints.empty(); checkpoints.pop_back()) {
      Checkpoint& checkpoint = checkpoints.back();
      if (spacing == 1) pull_back_saves(checkpoint.stride);
      if (checkpoint.state != nullptr) algebra_->give_back(std::exchange(state_, checkpoint.state));
      if (spacing == 1) {
        step_back(checkpoint.stride);
      } else {
        const Index before = (std::ssize(checkpoints) - 1) * spacing;
        reverse(checkpoint.position, std::min(spacing, taken - before), depth + 1);
      }
    }
  }

  // Returns the steps taken and the spacing of their checkpoints. The number of steps is not known
  // beforehand, so whenever the checkpoints run out, every second one is dropped.
  std::array<Index, 2> go_forward(Position position, Index count,
                                  std::vector<Checkpoint>& checkpoints) {
    Index spacing = 1;
    Index taken = 0;
    for (; taken < count && any(position.is_active); ++taken) {
      if (taken == spacing * most_checkpoints_) {
        for (std::size_t i = 0; i < checkpoints.size(); ++i) {
          if (i % 2 == 0) checkpoints[i / 2] = checkpoints[i];
          if (i % 2 == 1 && checkpoints[i].state != nullptr)
            algebra_->give_back(checkpoints[i].state);
        }
        checkpoints.resize(checkpoints.size() / 2);
        spacing *= 2;
      }
      const bool is_kept = taken % spacing == 0;
      if (is_kept) checkpoints.push_back({position, {}, nullptr});
      const Stride stride = pacer_.plan(position);
      if (is_kept) checkpoints.back().stride = stride;
      if (variation_.is_unitary) continue;
      if (is_kept) algebra_->copy(state_, checkpoints.back().state = algebra_->take());
      advance(stride);
    }
    return {taken, spacing};
  }

  void advance(const Stride& stride) {
    for_each_squared_step(stride, [&](const SquaredStep& step, int first, int end) {
      for (int i = first; i < end; ++i) {
        algebra_->read(state_, i, flat_);
        step.advance(flat_);
        algebra_->write(state_, i, flat_);
      }
    });
    for_each_lane(stride.is_active & stride.is_implicit, [&](int i) {
      algebra_->read(state_, i, flat_);
      implicit_.advance(stride, i, flat_);
      algebra_->write(state_, i, flat_);
    });
    taylor_->advance(stride, state_);
  }

  // The state is at the end of the step if the motion is undone, and else at its start.
  void step_back(const Stride& stride) {
    if (!any(stride.is_active)) return;
    pacer_.revisit(stride);
    // All lanes take their first step together.
    bool is_at_the_start = false;
    for_each_lane(stride.is_active & (stride.offset == 0),
                  [&](int i) { is_at_the_start |= is_first(stride, i); });
    const bool undoes = variation_.is_unitary && !is_at_the_start;
    if (variation_.is_unitary && is_at_the_start) load_initial_states();
    start_moments();

    for_each_squared_step(stride, [&](const SquaredStep& step, int first, int end) {
      Matrix slope(problem_.dimension());
      for (int i = first; i < end; ++i) {
        read_both(i);
        if (undoes) step.advance_transposed(flat_);
        slope.add_outer_product(other_flat_, flat_);
        step.advance_transposed(other_flat_);
        write_both(i);
      }
      step.pull_back(slope, changes_, gradients_[first]);
    });
    for_each_lane(stride.is_active & stride.is_implicit, [&](int i) {
      read_both(i);
      implicit_.pull_back(stride, i, flat_, other_flat_, changes_, gradients_[i]);
      write_both(i);
    });
    if (any(stride.is_active & stride.is_chebyshev)) {
      chebyshev_.prepare(stride, flat_);
      if (undoes) chebyshev_.undo(state_);
      chebyshev_.pull_back(state_, other_, changes_);
    }
    taylor_->step_back(stride, undoes, state_, other_, changes_);
    pull_back_signal_changes(setting_, pacer_.signals(), stride, changes_, gradients_);

    for_each_kicked_lane(stride, [&](int i, const std::vector<Kick>& kicks) {
      read_both(i);
      for (const Kick& kick : kicks) pull_back(i, kick, 1);
    });
  }

  // The steps act without the shifts, which only turn the phase. This is their part of the moments.
  void start_moments() {
    for (int number = 0; const int d : setting_.moving_signals) {
      const Lanes slope = slope_by_phase_ * algebra_->scales(Setting::kWhole)[d].shift;
      for (int j = 0; j < (setting_.varies(d) ? kSamples : 1); ++j)
        changes_[number][j] = slope / (j + 1.0);
      ++number;
    }
  }

  // Between the two flat states.
  void pull_back(int lane, const Kick& kick, double sign) {
    kicked_.assign(flat_.size(), 0);
    kick.apply(problem_, members_[lane], sign, flat_, kicked_);
    const double slope =
        std::inner_product(kicked_.begin(), kicked_.end(), other_flat_.begin(), 0.0);
    for (const auto& [array, index, factor] : kick.shares)
      gradients_[lane].add(*array, index, factor * slope);
  }

  void pull_back_saves(const Stride& stride) {
    for_each_lane(stride.first_save < stride.end_save, [&](int i) {
      if (variation_.is_unitary &&
          stride.end_save[i] == static_cast<double>(problem_.times.length)) {
        saves(i).load_final(flat_);
        turn(flat_, -stride.phase[i]);
        algebra_->write(state_, i, flat_);
      }
      pull_back_saves(i, stride.first_save[i], stride.end_save[i], end_of(stride, i));
    });
  }

  void pull_back_saves(int lane, double first, double end, Moment moment) {
    for (auto number = static_cast<Index>(first); number < static_cast<Index>(end); ++number) {
      const bool is_last = number == problem_.times.length - 1;
      if (!is_last && problem_.states.size == 0 && problem_.observables.empty()) continue;
      algebra_->read(state_, lane, flat_);
      turn(flat_, moment.phase);
      std::ranges::fill(other_flat_, 0.0);
      saves(lane).pull_back(number, flat_, other_flat_, gradients_[lane]);
      if (variation_.moves(problem_.times))
        pull_back(lane, kick_of_a_save(lane, number, moment), 1);
      for (std::size_t i = 0; !problem_.is_matrix && i < flat_.size(); i += 2) {
        slope_by_phase_[lane] += other_flat_[i + 1] * flat_[i] - other_flat_[i] * flat_[i + 1];
      }
      turn(other_flat_, -moment.phase);
      algebra_->read(other_, lane, flat_);
      for (std::size_t i = 0; i < flat_.size(); ++i) flat_[i] += other_flat_[i];
      algebra_->write(other_, lane, flat_);
    }
  }

  // At the first time.
  void finish(int lane, const Position& position) {
    saves(lane).load(problem_.initial, flat_);
    algebra_->write(state_, lane, flat_);
    pull_back_saves(lane, 0, position.next_save[lane], start_of(position, lane));
    read_both(lane);
    if (variation_.moves(problem_.times))
      pull_back(lane, kick_of_a_save(lane, 0, start_of(position, lane)), -1);
    saves(lane).pull_back_initial(other_flat_);
    algebra_->pull_back_slopes(lane, members_[lane], gradients_[lane]);
  }

  Lanes slope_by_phase_{};  // Re⟨λ|iy⟩, which changes only at a save
  std::unique_ptr<TaylorAdjoint> taylor_;
  SumsOfColumns& sums_;
  Index most_checkpoints_;
  std::vector<Gradient> gradients_;
  std::deque<std::vector<Checkpoint>> checkpoints_;  // for each depth
  std::vector<double> kicked_;
};

}  // namespace quantumdyn
