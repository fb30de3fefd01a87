// All that a derivative needs to know of a problem, worked out once for all threads.
#pragma once

#include <vector>

#include "../signals.h"
#include "partials.h"

namespace quantumdyn {

struct Setting {
  // Places in `generators`. Each drive with a moving signal follows, by itself.
  static constexpr int kWhole = 0;
  // In forward mode the tangents of the `moving_operators`. In reverse mode the adjoint, unless the
  // motion is unitary, so that A† = -A.
  static constexpr int kOther = 1;
  static constexpr int kFirstAlone = 2;

  Setting(Problem given, const Variation& own_variation)
      : problem(std::move(given)),
        variation(own_variation),
        partials(append_partials(problem, variation)) {
    std::vector<Drive> others;
    for (int d = 0; d < std::ssize(problem.drives); ++d) {
      const Drive& drive = problem.drives[d];
      const bool moves =
          std::ranges::any_of(drive.terms, [&](const Term& term) { return variation.moves(term); });
      if (moves) moving_operators.push_back(d);
      if (!partials.of_drive[d].empty()) moving_signals.push_back(d);
      has_varying_change |= varies(d) && (moves || !partials.of_drive[d].empty());
      if (variation.is_reverse && !variation.is_unitary) others.push_back(adjoint(drive));
      if (!variation.is_reverse && moves)
        others.push_back({.terms = variation.tangent(drive.terms)});
    }
    add_generator(problem.drives);
    add_generator(std::move(others));
    for (std::size_t i = 0; variation.is_reverse && i < moving_signals.size(); ++i) {
      add_generator({problem.drives[moving_signals[i]]});
    }
  }

  // Whether a drive's signal changes between its edges.
  bool varies(Index drive) const {
    return problem.program.nodes[problem.drives[drive].node].pace == Pace::kEachSample;
  }

  int adjoint_generator() const { return variation.is_unitary ? kWhole : kOther; }

  // How many terms further than the state's series a change of the generator reaches.
  int extra_terms() const { return has_varying_change ? kSamples - 1 : 0; }

  Problem problem;
  const Variation& variation;
  Partials partials;
  // The drives whose signals move, and those whose operators do.
  std::vector<int> moving_signals;
  std::vector<int> moving_operators;
  bool has_varying_change = false;  // whether the change of the generator may vary within a step
  std::vector<Problem> generators;  // with only their sizes and their drives

 private:
  static Drive adjoint(Drive drive) {
    for (Term& term : drive.terms) {
      for (ComplexArray& coefficient : term.coefficients) coefficient.sign_of_im *= -1;
      for (Factor& factor : term.factors) {
        std::swap(factor.rows, factor.columns);
        factor.values.sign_of_im *= -1;
      }
    }
    return drive;
  }

  void add_generator(std::vector<Drive> drives) {
    Problem& generator = generators.emplace_back();
    generator.is_matrix = problem.is_matrix;
    generator.levels = problem.levels;
    generator.drives = std::move(drives);
  }
};

}  // namespace quantumdyn
