// Bound users' functions over a step, so that no pulse is stepped over and no jump smeared out.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "intervals.h"
#include "problem.h"

namespace quantumdyn {

// The time scales that a step may cover. Samples then lie at most half of one apart.
constexpr double kMostTurn = 3.8;

class Surveyor {
 public:
  // For a derivative, a factor of zero still leaves the rest of a product to be resolved.
  explicit Surveyor(const Problem& problem, bool is_for_a_derivative = false);

  bool is_needed() const { return !nodes_.empty(); }

  // Take a member's values of the nodes that do not change within a segment.
  void set_member(Index member, const std::function<double(int)>& value_of);

  // A step may end at `good`. If `past` is later, a switch or a feature too narrow for
  // floating-point times lies between the two.
  struct Passage {
    double good;
    double past;
    bool is_too_narrow = false;  // whether it is such a feature
  };

  // How far a step from `near` may go toward `far`. Both are measured from `origin`.
  Passage longest_step(double origin, double near, double far, double span,
                       double most_turn = kMostTurn);

 private:
  struct Survey {
    double turn = 0;
    bool may_switch = false;
    bool does_switch = false;  // whether the two ends are on different sides of a switch
  };

  // A node's values at the start of the step, at its end, and at a time inside it.
  using Points = std::array<double, 3>;

  Survey survey(double start, double end, bool approaches_cusps);
  Enclosure enclose(const Node& node, const Points& own, bool approaches_cusps, Survey& found);
  Enclosure enclose_switch(const Node& node, const Points& own, Survey& found);
  Enclosure tightened(int node) const;

  const Problem& problem_;
  bool is_for_a_derivative_;
  Index member_ = 0;
  std::vector<int> nodes_;      // those that the functions need and that change with time
  std::vector<int> constants_;  // the others that they need
  std::vector<Points> points_;
  std::vector<Enclosure> enclosures_;
};

}  // namespace quantumdyn
