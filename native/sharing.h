// Whether to share the actions on one state among the threads, which is decided by timing both
// ways.
//
// Each thread reads rows that the others have just written. Between cores with no cache in common,
// that can take longer than the arithmetic. No digit of a result depends on the choice.
#pragma once

#include <chrono>

namespace quantumdyn {

class Sharing {
 public:
  bool is_on() const { return pays_ != is_trial(); }

  void start_term() { start_ = Clock::now(); }

  // Rounds of terms are timed, and every so often one is a trial of the other way.
  void end_term() {
    spent_ += Clock::now() - start_;
    const bool has_lost = is_trial() && spent_ > usual_;
    if (++terms_ < kTermsInARound && !has_lost) return;
    if (is_trial() && !has_lost) pays_ = !pays_;
    usual_ = spent_;
    spent_ = {};
    terms_ = 0;
    ++round_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kTermsInARound = 40;
  static constexpr unsigned kRoundsBetweenTrials = 12;

  // The first round is not compared, since it also allocates memory.
  bool is_trial() const { return round_ % kRoundsBetweenTrials == 2; }

  bool pays_ = true;
  unsigned round_ = 0;
  int terms_ = 0;
  Clock::time_point start_;
  Clock::duration spent_{};
  Clock::duration usual_{};
};

}  // namespace quantumdyn
