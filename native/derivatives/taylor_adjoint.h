// What reverse mode asks of a step by Taylor series.
//
// The slope by a change of the generator is ∫ ⟨λ(s)|δA(s) y(s)⟩ ds over the step. Small and large
// systems each find that in their own way.
#pragma once

#include "signal_changes.h"

namespace quantumdyn {

// Both steps leave the lanes alone that take no Taylor step.
class TaylorAdjoint {
 public:
  virtual ~TaylorAdjoint() = default;

  virtual void advance(const Stride& stride, double* y) = 0;

  // Takes the adjoint state from the end of the step to its start, and adds to the signals'
  // `moments` and the algebra's slopes. If it `undoes`, y goes the same way. Otherwise y is already
  // at the start.
  virtual void step_back(const Stride& stride, bool undoes, double* y, double* adjoint,
                         SignalChanges& moments) = 0;
};

}  // namespace quantumdyn
