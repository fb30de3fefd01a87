// Choose the steps of a derivative, and fit the signals over them.
//
// A perturbation may lead anywhere, so unlike the solve's steps these do not depend on the state.
// They also resolve the signals' derivatives, which an amplitude of zero does not switch off. So a
// step can be planned, and planned again from a checkpoint, without touching any state.
#pragma once

#include <array>
#include <numbers>
#include <vector>

#include "../controller.h"
#include "../implicit.h"
#include "../squaring.h"
#include "../survey.h"
#include "blur.h"
#include "setting.h"

namespace quantumdyn {

// Where the lanes are between two steps. As in cursor.h, time is a segment's start plus an offset.
struct Position {
  Lanes origin{};
  Lanes offset{};
  Lanes next_save{};
  Lanes phase{};       // the integral of the shifts,
  Lanes lost_phase{};  // and what its compensated sum has yet to add
  Lanes probe{};       // a time just before this one, at which switches were last read
  Lanes spare_steps{};
  // What the last fit showed, from which the next step is guessed.
  Lanes rate{};
  Lanes taylor_size{};
  Mask was_constant{};
  Mask is_active{};
  std::array<Controller, kLanes> controllers{};
};

// One step of each active lane.
struct Stride {
  Lanes origin{};
  Lanes offset{};
  Lanes h{};
  Lanes phase{};  // after it
  // The save times at its end.
  Lanes first_save{};
  Lanes end_save{};
  // The probe before it, and those just inside its two ends.
  Lanes old_probe{};
  Lanes first_probe{};
  Lanes last_probe{};
  Mask is_active{};
  Mask is_constant{};  // known only in a step that is long
  Mask is_squared{};
  Mask is_chebyshev{};
  Mask is_implicit{};
  Lanes explicit_seconds{};  // of an implicit step: what the other methods would take

  Mask is_taylor() const { return is_active & ~is_squared & ~is_chebyshev & ~is_implicit; }
};

// From c(s) to -c(1 - s), by Horner's rule for a shifted polynomial.
inline void mirror(Polynomial& powers, int degree) {
  for (int i = 0; i < degree; ++i) {
    for (int j = degree - 1; j >= i; --j) powers[j] += powers[j + 1];
  }
  for (int j = 0; j <= degree; j += 2) powers[j] = -powers[j];
}

class Pacer {
 public:
  Pacer(const Setting& setting, bool is_large)
      : signals_(setting.problem),
        fit_(setting.problem),
        setting_(setting),
        problem_(setting.problem),
        pieces_(problem_.edge_sets.size()),
        edges_around_(pieces_.size()),
        surveyors_(is_large ? 1 : kLanes, Surveyor(problem_, true)),
        takes_chebyshev_(is_large && setting.variation.is_unitary),
        has_backward_series_(setting.variation.is_reverse &&
                             (is_large || setting.variation.is_unitary)) {
    for (int d = 0; d < std::ssize(problem_.drives); ++d) {
      if (!setting.varies(d)) continue;
      varies_ = true;
      const auto& operators = setting.moving_operators;
      if (std::ranges::count(operators, d) > 0) changes_.push_back(problem_.drives[d].node);
      for (const Partial& partial : setting.partials.of_drive[d]) {
        if (signals_.varies(partial.node)) changes_.push_back(partial.node);
      }
    }
    // In cycles of one core, roughly: for each unit of ‖hA‖, and for the products of one squaring.
    const auto n = static_cast<double>(problem_.dimension());
    const double passes = takes_chebyshev_ ? 1.5 : (is_large ? 5 : 8);
    const double series = passes * (products_in_an_action(problem_) + 4 * n + 40);
    const double squaring = 180 * (n * n * n / 6 + 2 * n * n + 200);
    series_seconds_ = 3 * series * seconds_in_a_cycle_of_a_series(is_large);
    squaring_seconds_ = squaring * kSecondsInACycle;
    if (may_be_implicit(problem_) && !setting.variation.is_unitary) {
      least_implicit_ = std::max(kLeastImplicitSize, kLeastSecondsForImplicit / series_seconds_);
    }
    if (problem_.dimension() <= kLargestSquared) least_squared_ = std::max(squaring / series, 30.0);
    if (problem_.dimension() <= kLargestSquaredWithDrive && problem_.contracts) {
      least_squared_with_drive_ = 2 * kSamples * least_squared_;
    }
  }

  const Fit& fit() const { return fit_; }
  const Signals& signals() const { return signals_; }
  const std::vector<Scale>& scales() const { return scales_; }
  Mask has_failed() const { return has_failed_; }
  void fail(Mask lanes) { has_failed_ |= lanes; }

  // What a step of this length may add to the error of a state, and relatively to that of a change.
  Lanes allowance(Lanes h) const { return budget_ * max(h / span_, filled(1e-6)); }
  Lanes tol() const { return tol_; }
  Lanes span() const { return span_; }
  Lanes margins() const { return margins_; }

  // The saves up to `next_save` lie at the first time.
  Position start(const Members& members, Mask has_a_column, Lanes margins,
                 const std::vector<Scale>& scales) {
    members_ = members;
    margins_ = margins;
    const auto of_members = [&](const Array& x, Index i = 0) {
      return lanes_of([&](int lane) { return x.at(members[lane], i); });
    };
    const Lanes error = of_members(setting_.variation.error);
    has_failed_ = error != error;  // NOLINT(misc-redundant-expression): a test for NaN
    tol_ = of_members(problem_.tol);
    budget_ = tol_ * (problem_.contracts ? 0.5 : 0.01);
    // The error of interpolating exp(iωt) over a turn θ is 2 (θ/4)¹² / 12!. A derivative by a width
    // or a frequency is up to a hundred times rougher.
    turn_ = lanes_of(
        [&](int i) { return std::clamp(4 * std::pow(2e6 * tol_[i], 1.0 / 12), 1.0, kMostTurn); });
    // An operator that is zero here has a change that is not, and that needs its signal.
    scales_ = scales;
    for (const int d : setting_.moving_operators) scales_[d].bound += 1e-100;

    blur_.start(changes_.size());
    Position position;
    position.origin = of_members(problem_.times);
    span_ = of_members(problem_.times, problem_.times.length - 1) - position.origin;
    position.next_save = saves_up_to(Lanes{}, position.origin, ~has_failed_);
    position.is_active = has_a_column & ~has_failed_ & (span_ > 0);
    position.spare_steps = kStepsForEachOfTheSolve * of_members(problem_.max_steps);
    position.was_constant = Lanes{} == 0;
    position.taylor_size = filled(kInfinity);
    for (std::size_t set = 0; set < pieces_.size(); ++set) set_pieces(set, Lanes{});
    enter_segments(position.origin, true);
    position.probe = position.origin + margin(position.origin, Lanes{});
    return position;
  }

  // Plans the next step, leaves its fit, and moves the position past it.
  Stride plan(Position& position) {
    const Lanes origin = position.origin;
    Stride stride{.origin = origin, .offset = position.offset, .first_save = position.next_save};
    stride.is_active = position.is_active & ~has_failed_;
    start_step(stride);
    Lanes target = element(problem_.times, position.next_save, kInfinity);
    for (const auto& around : edges_around_) target = min(target, around[1]);
    target = stride.is_active ? target : origin;

    const Lanes end = choose(position, stride, target - origin);
    stride.is_active &= ~has_failed_;
    const Mask ends = stride.is_active & (end >= target - origin);
    move_probe(position, stride, end);
    const Lanes angle = (stride.is_active ? fit_.phase : Lanes{}) - position.lost_phase;
    stride.phase = position.phase + angle;
    position.lost_phase = (stride.phase - position.phase) - angle;
    position.phase = stride.phase;
    position.spare_steps -= ends ? Lanes{} : filled(1);
    position.origin = ends ? target : origin;
    position.offset = ends | ~stride.is_active ? Lanes{} : end;
    stride.end_save = position.next_save = saves_up_to(position.next_save, target, ends);
    position.is_active =
        stride.is_active & (position.next_save < static_cast<double>(problem_.times.length));
    if (problem_.rounds_time) {
      blur_.add_step(signals_, changes_, stride.h, kRounding * clock(origin + end),
                     stride.is_active);
      fail(blur_.are_too_blurred(stride.is_active & ~position.is_active, tol_));
    }
    return stride;
  }

  // Leaves the fit of a step that was planned earlier.
  void revisit(const Stride& stride) {
    start_step(stride);
    make_fit(stride);
  }

  // The Chebyshev coefficients of whatever multiplies a change of the generator in the first lane's
  // step, each relative to its size, and at their largest.
  std::array<double, kSamples> spectrum_of_changes() const {
    std::array<double, kSamples> spectrum{1};
    for (const int node : changes_) {
      const double largest = largest_sample(node)[0];
      for (int k = 1; largest > 0 && k < kSamples; ++k)
        spectrum[k] = std::max(spectrum[k], std::abs(chebyshev_coefficient(node, k)[0]) / largest);
    }
    return spectrum;
  }

 private:
  static constexpr double kStepsForEachOfTheSolve = 8;
  static constexpr double kLongestChebyshev = 1000;
  // An implicit step is not tried for one that takes less than this without it.
  static constexpr double kLeastSecondsForImplicit = 0.1;
  // A step may overshoot the size that it aimed for by this much.
  static constexpr double kLenience = 1.15;

  // `outside` where there is no such element.
  Lanes element(const Array& array, Lanes index, double outside) const {
    const auto one = [&](int i) {
      const bool is_inside = index[i] >= 0 && index[i] < static_cast<double>(array.length);
      return is_inside ? array.at(members_[i], static_cast<Index>(index[i])) : outside;
    };
    return array.is_shared() && !any(index != index[0]) ? filled(one(0)) : lanes_of(one);
  }

  Lanes saves_up_to(Lanes next, Lanes time, Mask lanes) const {
    while (any(lanes &= element(problem_.times, next, kInfinity) <= time)) {
      next += lanes ? filled(1) : Lanes{};
    }
    return next;
  }

  void set_pieces(std::size_t set, Lanes pieces) {
    const Array& edges = problem_.edge_sets[set];
    pieces_[set] = pieces;
    edges_around_[set] = {element(edges, pieces - 1, -kInfinity),
                          element(edges, pieces, kInfinity)};
  }

  // Passes edges in either direction.
  void enter_segments(Lanes origin, bool is_new) {
    origin = has_failed_ ? filled(std::nan("")) : origin;
    for (std::size_t set = 0; set < pieces_.size(); ++set) {
      for (;; is_new = true) {
        const Mask is_early = origin < edges_around_[set][0];
        const Mask is_late = origin >= edges_around_[set][1];
        if (!any(is_early | is_late)) break;
        set_pieces(set, pieces_[set] + (is_late ? filled(1) : (is_early ? filled(-1) : Lanes{})));
      }
    }
    if (!is_new) return;
    signals_.enter_segment(members_, pieces_, span_);
    for (std::size_t i = 0; i < surveyors_.size() && surveyors_[i].is_needed(); ++i) {
      surveyors_[i].set_member(members_[i], [&](int node) { return (*signals_.values(node))[i]; });
    }
  }

  void start_step(const Stride& stride) {
    enter_segments(stride.origin, false);
    signals_.start_step(stride.origin, stride.offset);
  }

  // The size of the times that signals round.
  Lanes clock(Lanes time) const {
    return abs(time) + *signals_.values(problem_.program.clock_offset);
  }

  void make_fit(const Stride& stride) {
    // So short a step leaves an idle lane's signals constant, and its polynomials short.
    const Lanes h = stride.is_active ? stride.h : filled(1e-100);
    if (varies_) signals_.sample(h, chebyshev_tables().points);
    const Lanes noise =
        (problem_.rounds_time ? kRounding : 0) * (clock(stride.origin + stride.offset) + h);
    fit_.make(problem_, signals_, scales_, h,
              {kShareOfNeglectedPowers * allowance(h), 0.1 * tol_, noise});
  }

  // Shortens the steps until each stands. Returns the offsets at which they end.
  Lanes choose(Position& position, Stride& stride, Lanes length) {
    Lanes wanted =
        min(length - stride.offset, turn_ * *signals_.values(problem_.program.time_scale));
    if (varies_) {
      wanted = min(wanted, lanes_of([&](int i) { return position.controllers[i].longest_fit(); }));
    }
    Lanes least_long = position.was_constant ? filled(takes_chebyshev_ ? 1 : least_squared_)
                                             : filled(least_squared_with_drive_);
    // How long an implicit step could be, which keeps off both ends of the segment.
    const Lanes room = stride.offset >= margins_ ? length - margins_ - stride.offset : Lanes{};
    least_long = room > 0 ? min(least_long, filled(least_implicit_)) : least_long;
    const Lanes size = wanted * position.rate;
    wanted = (size > position.taylor_size) & (size <= least_long)
                 ? position.taylor_size / position.rate
                 : wanted;

    Lanes end = length;
    Lanes halvings{};
    Mask is_forced{};
    Mask is_too_narrow{};
    for (Mask is_open = stride.is_active; any(is_open);) {
      set_ends(stride, length, wanted, is_open, end, is_forced, is_too_narrow);
      stride.h = end - stride.offset;
      make_fit(stride);
      fail(is_open & ~(fit_.size + abs(fit_.phase) < kInfinity));
      wanted = min(longest_for_signals(position, stride, is_open & ~is_forced, halvings),
                   longest_for_method(position, stride, is_open, room));
      is_open &= (wanted < stride.h) & ~is_forced & ~has_failed_;
      wanted = min(wanted, 0.9 * stride.h);
    }
    if (any(is_too_narrow)) fail(is_too_narrow & does_an_edge_pass());
    // Where only series can serve, the constant terms alone may plainly need too many of them.
    const bool has_long_steps = takes_chebyshev_ || least_squared_ < kInfinity;
    const Lanes ahead = fit_.steady_size * (length - end) / stride.h / position.taylor_size;
    const Mask is_brief = stride.is_implicit | ((margins_ > 0) & (length > 2 * margins_));
    const Lanes needed = has_long_steps ? Lanes{} : (is_brief ? Lanes{} : ahead);
    fail(stride.is_active & (position.spare_steps < needed));
    return end;
  }

  // Equal steps to the end of the segment, each of which ends where a survey asks for it.
  void set_ends(const Stride& stride, Lanes length, Lanes wanted, Mask lanes, Lanes& end,
                Mask& is_forced, Mask& is_too_narrow) {
    const bool is_surveyed = surveyors_[0].is_needed();
    if (!is_surveyed) lanes &= wanted < length - stride.offset;
    for (int i = 0; any(lanes) && i < std::ssize(surveyors_); ++i) {
      if (lanes[i] == 0) continue;
      const double offset = stride.offset[i];
      const double rounded = offset + (problem_.rounds_time ? std::abs(stride.origin[i]) : 0);
      const double shortest = 16 * kRounding * std::max(rounded, kRounding * span_[i]);
      const double left = length[i] - offset;
      const double count = std::ceil(0.999 * left / std::max(wanted[i], shortest));
      double own = count > 1 ? offset + left / count : length[i];
      bool crosses_a_switch = false;
      if (is_surveyed) {
        const Surveyor::Passage passage =
            surveyors_[i].longest_step(stride.origin[i], offset, own, span_[i], turn_[i]);
        crosses_a_switch = passage.good == offset;
        own = crosses_a_switch ? passage.past : passage.good;
        is_too_narrow[i] = crosses_a_switch && passage.is_too_narrow ? -1 : 0;
      }
      end[i] = own;
      is_forced[i] =
          crosses_a_switch || !(wanted[i] > shortest) || own - offset <= shortest ? -1 : 0;
    }
  }

  // An edge may lie wholly between two floating-point times, so that no sample shows its slope.
  Mask does_an_edge_pass() const {
    Mask passes{};
    for (const int node : setting_.partials.edges) {
      const Lanes first = signals_.value(node, 0);
      const Lanes last = signals_.value(node, kSamples - 1);
      passes |= (first * last <= 0) & (abs(last - first) > 1);
    }
    return passes;
  }

  // Infinite where the fit is good enough.
  Lanes longest_for_signals(Position& position, const Stride& stride, Mask lanes,
                            Lanes& halvings) const {
    Lanes longest = filled(kInfinity);
    if (!varies_) return longest;
    const Lanes ratio = fit_.misfit / allowed_misfit(stride.h);
    for (int i = 0; i < std::ssize(surveyors_); ++i) {
      if (lanes[i] == 0) continue;
      position.controllers[i].after_fit(stride.h[i], ratio[i]);
      if (ratio[i] > 1)
        longest[i] = std::min(position.controllers[i].longest_fit(), 0.9 * stride.h[i]);
    }
    if (!surveyors_[0].is_needed()) return longest;
    // A survey's turn is only a rough measure near a pole. But far out in a tail no step is good
    // relative to the size there, so the halving soon ends.
    const Mask is_rough = lanes & (halvings < 2) & are_changes_rough();
    halvings += is_rough ? filled(1) : Lanes{};
    return is_rough ? min(longest, stride.h / 2) : longest;
  }

  Lanes allowed_misfit(Lanes h) const {
    return max(kShareOfMisfit * allowance(h), kRounding * (2 + 3 * (fit_.size + fit_.shift_size)));
  }

  Lanes largest_sample(int node) const {
    Lanes largest{};
    for (int i = 0; i < kSamples; ++i) largest = max(largest, abs(signals_.values(node)[i]));
    return largest;
  }

  Lanes chebyshev_coefficient(int node, int k) const {
    const auto& weights = chebyshev_tables().coefficients[k];
    Lanes sum{};
    for (int i = 0; i < kSamples; ++i) sum += weights[i] * signals_.values(node)[i];
    return sum;
  }

  Mask are_changes_rough() const {
    Mask is_rough{};
    for (const int node : changes_) {
      const Lanes last = abs(chebyshev_coefficient(node, kSamples - 1)) +
                         abs(chebyshev_coefficient(node, kSamples - 2));
      is_rough |= last > (10 * tol_ + 64 * kRounding) * largest_sample(node);
    }
    return is_rough;
  }

  // Chooses the method of the `lanes`. The result is infinite where that can take the step.
  Lanes longest_for_method(Position& position, Stride& stride, Mask lanes, Lanes room) const {
    const Lanes size = size_for_a_series();
    position.rate = lanes ? size / stride.h : position.rate;
    stride.is_squared &= ~lanes;
    stride.is_chebyshev &= ~lanes;
    stride.is_implicit &= ~lanes;
    Lanes longest = filled(kInfinity);
    lanes &= size > 1;
    if (!any(lanes)) return longest;

    const Mask is_constant = are_constant();
    position.was_constant = lanes ? is_constant : position.was_constant;
    stride.is_constant = lanes ? is_constant : stride.is_constant;
    const Lanes allowances = allowance(stride.h);
    for (int i = 0; i < std::ssize(surveyors_); ++i) {
      if (lanes[i] == 0) continue;
      double most = position.taylor_size[i] = taylor_size(allowances[i]);
      double seconds = series_seconds_ * size[i];
      if (is_constant[i] != 0 && size[i] > least_squared_) {
        stride.is_squared[i] = -1;
        most = kInfinity;
        seconds = squaring_seconds_;
      } else if (is_constant[i] != 0 && takes_chebyshev_) {
        stride.is_chebyshev[i] = -1;
        most = kLongestChebyshev;
      } else if (size[i] > least_squared_with_drive_) {
        const double allowed = allowed_misfit(stride.h)[i];
        double fraction = 1;
        // A change of the signals enters to first order, where the bound has only the second.
        while (DrivenSquaring::error(fit_, i, 2 * fraction) > fraction * allowed && fraction > 1e-9)
          fraction *= 0.7;
        stride.is_squared[i] = fraction == 1 ? -1 : 0;
        if (fraction * size[i] > least_squared_with_drive_) {
          most = fraction * size[i];
          seconds = kSamples * squaring_seconds_ / fraction;
        }
      }
      if (room[i] > 0 && fit_.decay[i] > 0 && size[i] > least_implicit_ &&
          seconds > kLeastSecondsForImplicit) {
        if (margins_[i] > 0 && stride.h[i] > room[i]) {
          longest[i] = std::min(room[i], stride.h[i] / 2);
          continue;
        }
        stride.is_squared[i] = 0;
        stride.is_implicit[i] = -1;
        stride.explicit_seconds[i] = seconds;
        continue;
      }
      if (size[i] > kLenience * most) longest[i] = stride.h[i] * most / size[i];
    }
    return longest;
  }

  // A series grows as if the powers of the signals did not cancel, from whichever end it starts.
  // And high powers make it converge slowly, which its size on a circle of twice the step shows.
  Lanes size_for_a_series() const {
    if (fit_.degree == 0) return fit_.size;
    Polynomial backward{};
    for (std::size_t d = 0; has_backward_series_ && d < scales_.size(); ++d) {
      Polynomial powers = fit_.polynomials[d];
      mirror(powers, fit_.degrees[d]);
      for (int j = 0; j <= fit_.degrees[d]; ++j) backward[j] += scales_[d].bound * abs(powers[j]);
    }
    Lanes size = fit_.size;
    for (const Polynomial& sizes : {fit_.sizes, backward}) {
      Lanes near{};
      Lanes far{};
      for (int j = fit_.degree; j >= 0; --j) {
        near += sizes[j] * (1 / (j + 1.0));
        far = 2 * far + sizes[j] * (1 / (j + 1.0));
      }
      // So at the largest size, 13, terms fall as 2⁻ᵐ from exp(44), and 120 of them are enough.
      size = max(size, max(near, 0.6 * far));
    }
    return size;
  }

  // The terms of a series grow as exp ‖hA‖ before they cancel. All of them are stored, too.
  double taylor_size(double allowance) const {
    const bool is_cautious = !problem_.contracts || problem_.dimension() >= (1 << 17);
    return is_cautious ? 4
                       : std::numbers::ln2 * rough_log2(Controller::affordable_growth(allowance));
  }

  // Whether the generator and its changes are the same all through the step.
  Mask are_constant() const {
    Mask is_constant = Lanes{} == 0;
    for (int j = 1; j <= fit_.degree; ++j) is_constant &= fit_.sizes[j] == 0;
    for (const int node : changes_) {
      const Lanes* values = signals_.values(node);
      for (int i = 1; i < kSamples; ++i) is_constant &= values[i] == values[0];
    }
    return is_constant;
  }

  // A survey places a switch to within a few roundings of the time and of the offset.
  Lanes margin(Lanes origin, Lanes offset) const {
    return 256 * kRounding * (clock(origin) + offset) + 1e-24 * span_;
  }

  // Each step is probed just inside both of its ends, well clear of any switch. No switch lies
  // between those two, so each lies between the last probe of one step and the first of a later
  // one, where it is found. A step that only crosses a switch is too short to hold a probe.
  void move_probe(Position& position, Stride& stride, Lanes end) const {
    const Lanes first = stride.origin + (stride.offset + margin(stride.origin, stride.offset));
    const Lanes last = stride.origin + (end - margin(stride.origin, end));
    const Mask holds = stride.is_active & (first < last);
    stride.old_probe = position.probe;
    stride.first_probe = holds ? first : position.probe;
    stride.last_probe = position.probe = holds ? last : position.probe;
  }

  Signals signals_;
  Fit fit_;
  Blur blur_;
  Lanes tol_{};
  Lanes budget_{};
  Lanes span_{};
  Lanes turn_{};  // the time scales that a step may cover
  Mask has_failed_{};
  Lanes margins_{};  // the time at either end of a segment that is left to explicit steps
  const Setting& setting_;
  const Problem& problem_;
  Members members_{};
  std::vector<Scale> scales_;
  std::vector<Lanes> pieces_;
  std::vector<std::array<Lanes, 2>> edges_around_;  // for each set, the last and the next
  std::vector<Surveyor> surveyors_;                 // one for each lane that holds a system
  std::vector<int> changes_;  // the nodes that vary and that multiply a change
  // The ‖hA‖ from which squaring is cheaper than a series.
  double least_squared_ = kInfinity;
  double least_squared_with_drive_ = kInfinity;
  double least_implicit_ = kInfinity;
  double series_seconds_;  // for each unit of ‖hA‖
  double squaring_seconds_;
  bool takes_chebyshev_;
  bool has_backward_series_;
  bool varies_ = false;
};

}  // namespace quantumdyn
