// What moving a time does to the motion: the first time, a save time, an edge or a switch.
//
// If the generator jumps from A⁻ to A⁺ at a time that moves by δt, the state gains (A⁻ - A⁺) y δt.
// Jumps at one time are made one after another, so that each moves by itself and together they add
// up to the whole jump. One at a save time counts as coming after it.
#pragma once

#include <span>
#include <vector>

#include "partials.h"

namespace quantumdyn {

// The state gains δt · Σ_d weights_d A_d y, and δt is the sum of factor · δ(number) over the
// shares.
struct Kick {
  struct Share {
    const Array* array;
    Index index;
    double factor;
  };
  std::vector<double> weights;
  std::vector<Share> shares;

  double tangent_of_time(const Variation& variation, Index member) const;
  // Adds factor · Σ_d weights_d A_d y to `result`. Both are flat states.
  void apply(const Problem& problem, Index member, double factor, std::span<const double> y,
             std::span<double> result) const;
};

class Kicks {
 public:
  Kicks(const Problem& problem, const Variation& variation, const Partials& partials);

  bool do_edges_move() const { return do_edges_move_; }
  bool do_switches_move() const { return !partials_.switches.empty(); }

  // In each of these, `origin` starts a segment. A user's function is read at a *probe*, a time so
  // little before or after that only its switches can tell. See `Pacer::move_probe`.
  Kick of_a_save(Index member, Index save, double origin, double probe);
  void add_edges(Index member, double origin, double probe, std::vector<Kick>& kicks);
  // Those of the switches that flip from one probe to the next, which is only a little later.
  void add_switches(Index member, double origin, double probe, double next_probe,
                    std::vector<Kick>& kicks);

 private:
  void pass_edges(Index member, double time, bool is_inclusive);
  // Runs the program at one time, with the `held_` switches in their later states.
  void run(Index member, double time, double probe);
  std::vector<double> signals() const;
  void add_jump(std::vector<double> before, std::vector<Kick::Share> shares,
                std::vector<Kick>& kicks) const;

  const Problem& problem_;
  const Variation& variation_;
  const Partials& partials_;
  bool do_edges_move_;
  std::vector<Index> pieces_;
  std::vector<double> values_;
  // For each node that is a switch. A remainder's state is its quotient.
  std::vector<double> states_;
  std::vector<double> later_states_;
  std::vector<bool> held_;
};

}  // namespace quantumdyn
