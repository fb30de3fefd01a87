"""Methods that compose simple exponentials, and judge themselves by the state."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..linalg import chebyshev, planes
from .base import Attempt, FixedStepOption, Goal, select
from .faint import faint_norms, faint_strain
from .generator import Generator, Interval

_FIT_DEGREE = 10
_SAFETY = 2.0
# The ‖h H‖ up to which an error is known to fall as the method's order says.
_ASYMPTOTIC = 3.0
# No faint part asks for a step that turns by less.
_RESOLVING_TURN = 0.1


class Composition(FixedStepOption):
    """A run of steps is compared with a run of fewer, longer ones."""

    order: ClassVar[int]
    _coarsening: ClassVar[int] = 2

    @property
    def _sure_order(self) -> int:
        """The order that short steps have on any problem."""
        return self.order

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        """The state after `count` equal steps over the interval."""
        raise NotImplementedError

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        """The rounding of a run, and any other error that comparing runs does not show."""
        raise NotImplementedError

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> float:
        return 0.5 / float(np.diff(chebyshev.nodes(_FIT_DEGREE)).max())

    def attempt(self, generator: Generator, interval: Interval, goal: Goal, state: Any) -> Attempt:
        length, count = jnp.abs(interval.h), jnp.zeros(interval.h.shape, np.int32) + goal.steps
        others = jnp.where(count > 1, -(-count // self._coarsening), 2)
        after, other = (self._run(generator, interval, n, goal, state) for n in (count, others))

        nodes, unseen = chebyshev.nodes(_FIT_DEGREE), jnp.zeros_like(length)
        outlines = [drive.outline(interval, nodes) for drive in generator.varying]
        for drive, fit in zip(generator.varying, outlines, strict=True):
            # A jump between the steps' own samples could leave both runs alike, and wrong.
            if drive.signal and drive.signal.is_opaque:
                unseen += drive.bound * generator.beyond_noise(interval, fit.fit_error, fit.swing)
        rate, rounding = generator.rate_and_rounding(interval, [fit[2:] for fit in outlines])
        rounding, residual = self._overheads(generator, interval, goal, state, rounding)

        own = slice(generator.columns)
        apart = planes.relative_norm(state[:, :, own])((after - other)[:, :, own])
        count, others = count.astype(rate.dtype), others.astype(rate.dtype)
        ratio, step = count / others, length / count
        # Longer steps may lose their order on a rough state or potential, down to the first.
        doubt = jnp.maximum(ratio * step * rate / _ASYMPTOTIC, 1) ** self._sure_order
        share = jnp.minimum(doubt / jnp.abs(ratio**self._sure_order - 1), 1 / jnp.minimum(ratio, 1))
        error = _SAFETY * share * jnp.maximum(apart - rounding, 0) + unseen
        trusted = apart < 1
        strain = jnp.zeros_like(length)
        if goal.faint is not None:
            missed, size = faint_norms(*(y[:, :, own] for y in (after - other, state, after)))
            turn = count * _RESOLVING_TURN
            strain = faint_strain(generator, interval, goal, share * missed, size, turn)
        return Attempt(after, error, rounding, trusted, 0 * length + np.inf, residual, strain)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        return select(accepted, plan, state), scratch

    def working_numbers(self, generator: Generator) -> int:
        return 12 * generator.numbers
