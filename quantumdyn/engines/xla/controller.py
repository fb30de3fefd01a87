"""Step-size control, and the constants that the error bound of a solve rests on.

The error of a solve is the sum of the errors of its steps, since a motion without gain does not
amplify them. So this controls the error per unit step: each step may spend the part of `tol` that
remains, in proportion to its share of the time that remains. The next step follows from the
elementary controller (Hairer, Nørsett and Wanner, Solving ODEs I, section II.4).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...linalg.elementary import rough_power

# The share of `tol` that steps aim to spend. The rest is for rounding, which no step can reduce.
BUDGET = 0.9
# The same under gain, which may amplify what steps leave. `gain.py` measures by how much.
BUDGET_WITH_GAIN = 0.01
# A repeat that measures rounding spends this part of either, to leave room for what it finds.
BUDGET_OF_A_REPEAT = 0.2
# Any step may spend this share of what remains. The error of a step across a jump in a signal falls
# only as its length, and so would never meet an allowance that falls alike.
SHARE_OF_ANY_STEP = 1e-6
# The factor on the error of such a step, whose estimate assumes a smooth signal and runs low.
JUMP_PENALTY = 64
# The error of a step that has no estimate: two states of norm one are no further apart.
UNKNOWN_ERROR = 2.0


class Controller(NamedTuple):
    """The next step is the last times `safety` · (error / allowed)^(-1/`power`), within limits."""

    # An error per unit step goes as the step to the method's order. A larger power reacts more
    # gently, which suits estimates that scatter from step to step.
    power: int
    safety: float  # below 1, since a rejected step is wasted
    most_growth: float  # an estimate says little about a far longer step
    least_growth: float = 0.2

    def growth(self, ratio: Array) -> Array:
        """The factor on the step, given its error over what was allowed. NaN shrinks it."""
        growth = self.safety * rough_power(ratio, -1 / self.power)
        limited = jnp.minimum(growth, self.most_growth)
        return jnp.where(growth > self.least_growth, limited, self.least_growth)


def equal_steps(left: Array, longest: Array, slack: float = 0.0) -> Array:
    """How many equal steps cover what is `left`, so that the last is no sliver.

    They may exceed `longest` by the share `slack`, lest rounding add a step.
    """
    return jnp.ceil(left / longest * (1 - slack) if slack else left / longest)
