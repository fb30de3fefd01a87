// The implicit steps of a derivative: the replay, the tangent and the adjoint of one lane's step.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "../faint.h"
#include "../implicit.h"
#include "algebra.h"
#include "signal_changes.h"

namespace quantumdyn {

class ImplicitSteps {
 public:
  ImplicitSteps(const Setting& setting, const Algebra& algebra, Pacer& pacer)
      : setting_(setting),
        problem_(setting.problem),
        algebra_(algebra),
        pacer_(pacer),
        faint_parts_(problem_),
        is_wanted_(problem_.drives.size()) {
    for (const int d : setting.moving_signals) is_wanted_[d] = 1;
    for (const int d : setting.moving_operators) is_wanted_[d] = 1;
  }

  void start(const Members& members) {
    members_ = members;
    sessions_ = {};
    have_given_up_ = Mask{};
  }

  // The lanes in which they proved slower than series. Those have failed, and must start again.
  Mask have_given_up() const { return have_given_up_; }

  // There, the time that series would have covered meanwhile.
  Lanes time_lost() const { return time_lost_; }

  // All states here are flat.
  void advance(const Stride& stride, int lane, std::span<double> y) {
    ImplicitCall call{.operation = ImplicitCall::kReplay, .state = y.data()};
    step(call, stride, lane);
  }

  void advance_with_tangent(const Stride& stride, int lane, const SignalChanges& changes,
                            std::span<double> y, std::span<double> tangent) {
    // The matrices of the drives are followed by the tangents of those that move.
    std::vector<double> powers(session(lane).matrices().count() * kSamples);
    for (int number = 0; const int d : setting_.moving_signals) {
      for (int j = 0; j < (setting_.varies(d) ? kSamples : 1); ++j)
        powers[d * kSamples + j] = changes[number][j][lane];
      ++number;
    }
    const Fit& fit = pacer_.fit();
    for (std::size_t place = problem_.drives.size(); const int d : setting_.moving_operators) {
      for (int j = 0; j <= fit.degrees[d]; ++j)
        powers[place * kSamples + j] = fit.polynomials[d][j][lane];
      ++place;
    }
    ImplicitCall call{.operation = ImplicitCall::kTangent,
                      .powers_of_change = powers.data(),
                      .state = y.data(),
                      .other = tangent.data()};
    step(call, stride, lane);
  }

  // `y` is the state at the start of the step, and stays so.
  void pull_back(const Stride& stride, int lane, std::span<double> y, std::span<double> adjoint,
                 SignalChanges& moments, const Gradient& gradient) {
    const SparseMatrices& matrices = session(lane).matrices();
    std::vector<double> found(matrices.count() * kSamples);
    std::vector<double> slopes(matrices.values.size());
    ImplicitCall call{.operation = ImplicitCall::kAdjoint,
                      .is_wanted = is_wanted_.data(),
                      .state = y.data(),
                      .other = adjoint.data(),
                      .moments = found.data(),
                      .slopes = slopes.data()};
    step(call, stride, lane);
    for (int number = 0; const int d : setting_.moving_signals) {
      for (int j = 0; j < kSamples; ++j) moments[number][j][lane] += found[d * kSamples + j];
      ++number;
    }
    for (const int d : setting_.moving_operators) {
      const auto slope = [&](Index row, Index column) {
        return slopes[matrices.find(d, row, column)];
      };
      for (const Term& term : problem_.drives[d].terms) {
        if (setting_.variation.moves(term))
          pull_back_real_elements(problem_, term, members_[lane], gradient, slope);
      }
    }
  }

 private:
  ImplicitSession& session(int lane) {
    if (sessions_[lane]) return *sessions_[lane];
    const Index member = members_[lane];
    SparseMatrices matrices =
        ImplicitSession::matrices_of(problem_, member, algebra_.scales(Setting::kWhole), lane);
    const std::vector<Drive>& tangents = setting_.generators[Setting::kOther].drives;
    for (std::size_t i = 0; !setting_.variation.is_reverse && i < tangents.size(); ++i) {
      matrices.add(problem_, tangents[i], member, algebra_.scales(Setting::kOther)[i].shift[lane]);
    }
    sessions_[lane] = std::make_unique<ImplicitSession>(problem_, std::move(matrices));
    return *sessions_[lane];
  }

  void step(ImplicitCall& call, const Stride& stride, int lane) {
    if (have_given_up_[lane] != 0) return;
    call.is_constant = stride.is_constant[lane] != 0 ? 1 : 0;
    call.h = call.horizon = stride.h[lane];
    call.allowance = pacer_.allowance(stride.h)[lane];
    call.seconds_of_step = stride.explicit_seconds[lane];
    call.seconds_so_far = call.seconds_of_step * pacer_.margins()[lane] / call.h;
    call.seconds_left = call.seconds_of_step * pacer_.span()[lane] / call.h;
    session(lane).step(call, pacer_.fit(), lane,
                       [&](std::span<const double> y) { return faint_parts_.smallest(y); });
    if (call.covered == 1) return;
    have_given_up_[lane] = -1;
    time_lost_[lane] = call.seconds_lost * call.h / call.seconds_of_step;
    pacer_.fail(have_given_up_);
  }

  Mask have_given_up_{};
  Lanes time_lost_{};
  const Setting& setting_;
  const Problem& problem_;
  const Algebra& algebra_;
  Pacer& pacer_;
  FaintParts faint_parts_;
  Members members_{};
  std::vector<std::uint8_t> is_wanted_;
  std::array<std::unique_ptr<ImplicitSession>, kLanes> sessions_;
};

}  // namespace quantumdyn
