"""Methods that compose simple exponentials, and estimate their error by step doubling.

A run of equal steps is compared with a run of fewer, longer ones over the same interval. Each step
is a symmetric product, so the same run backward in time is its exact inverse. Reverse mode takes
that run for the state and the cotangent together, and collects the gradient of each exponential.

The states of two such runs may agree while their gradients do not: at zero drive, nothing in the
state shows whether the drive's carrier is resolved. So each run also finds a *probe*, the gradient
by a trial perturbation that turns as fast as the fastest signal, and those are compared too.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import chebyshev, planes
from ..linalg.elementary import not_before
from .base import FixedStepOption
from .faint import faint_norms, faint_ratio
from .generator import Generator, Interval
from .reverse import Parameters, Reversed, ReverseStep
from .step import Attempt, Goal, Plan, Scratch, State, Tree, select

# That of the polynomial which tells how smooth a user's function is over a run.
_FIT_DEGREE = 10
# The factor on an estimate of the error.
_SAFETY = 2.0
# The ‖h H‖ up to which an error is known to fall as the method's order says.
_ASYMPTOTIC = 3.0
# No faint part asks for a step that turns by less.
_RESOLVING_TURN = 0.1
# Reverse mode halves the steps of a run until it is accurate, and else gives a gradient of NaN. It
# may go on until it has this many times the forward run's steps,
_MOST_REFINEMENT = 1 << 12
# or else until their ‖h H‖ is this, which suits any cotangent, within so many steps.
_FINEST_SIZE, _MOST_STEPS = 0.1, 1 << 20


class ReversedRun(NamedTuple):
    """The outcome of a run backward in time."""

    y: Array
    cotangent: Array
    gradient: Parameters  # of each lane apart
    probe: Plan  # in a form of the method's own


class _Comparison(NamedTuple):
    """What two runs over one interval say of the first."""

    attempt: Attempt  # with no plan, and with the error that more steps would reduce
    share: Array  # the error of the first run, over its distance from the second
    unseen: Array  # the error of a user's function that is too rough for both

    def in_all(self) -> Attempt:
        return self.attempt._replace(error=self.attempt.error + self.unseen)


def trial_signal(generator: Generator, interval: Interval, goal: Goal) -> Callable[[Array], Array]:
    """The probe's signal by the fraction of the interval: a constant plus the fastest tone."""
    turn = jnp.abs(interval.h) / generator.time_scale(interval.t) + goal.surveyed_turn
    # The phase is arbitrary, but must make it neither even nor odd about the middle.
    return lambda fraction: 0.5 + jnp.cos(1 + lax.stop_gradient(turn) * (fraction - 0.5))


def _overlap_with_tangents(generator: Generator, error: Array, y: Array) -> Array:
    """The largest |⟨error|K y⟩| / ‖K‖ over the matrices K that have a signal.

    An error of the cotangent reaches a gradient through its overlap with the state's tangent, to
    which each step adds these vectors K y.
    """
    largest = jnp.zeros(y.shape[-1], y.dtype)
    for drive in generator.drives:
        if drive.signal is not None:
            overlaps = planes.inner(error, planes.collapse(drive.kernel.act(y)), real=False)
            size = jnp.hypot(*overlaps).sum(0) * planes.reciprocal(drive.bound)
            largest = jnp.maximum(largest, size)
    return largest


def _relative_norm(x: Array, y: Array) -> Array:
    """√(Σ ‖x‖² / ‖y‖²) over the columns in which `y` is not zero."""
    inverse = planes.reciprocal(planes.plain_column_norms(y))
    return jnp.sqrt(jnp.square(x * inverse[None, None]).sum((0, 1, 2)))


def _if_undone(run: ReversedRun, before: Array, goal: Goal) -> ReversedRun:
    """NaN in the lanes where the state has not come back to `before`, as the cotangent sees it.

    A fixed step may damp a part of the state to below rounding, and nothing can undo that.
    """
    missed, weights = (jnp.sqrt(jnp.square(x).sum(1)) for x in (run.y - before, run.cotangent))
    norms = (planes.plain_column_norms(before) * planes.plain_column_norms(run.cotangent)).sum(0)
    is_lost = (missed * weights).sum((0, 1)) > jnp.maximum(goal.tol, roundoff() ** 0.5) * norms
    factor = jnp.where(is_lost, np.nan, 1).astype(before.dtype)
    cotangent, gradient = jax.tree.map(
        functools.partial(planes.scale, factor), (run.cotangent, run.gradient)
    )
    return run._replace(cotangent=cotangent, gradient=gradient)


def _both_runs(
    run: Callable[..., Tree], counts: tuple[Array, Array], *states: Array
) -> tuple[Tree, Tree]:
    """`run(count, *states)` for each of two counts, in a loop so that it is compiled only once."""
    # Without a cache JAX would trace it a second time, for its shapes alone.
    run = jax.jit(run)
    types = jax.eval_shape(run, counts[0], *states)
    blank = jax.tree.map(lambda x: not_before(jnp.zeros(x.shape, x.dtype), counts[0]), types)

    def one(i: Array, latest: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        count = jnp.where(i == 0, *counts)
        # A run's own form of the states would otherwise be kept beside them.
        return latest[1], run(count, *(not_before(x, count) for x in states))

    return lax.fori_loop(np.int32(0), np.int32(2), one, (blank, blank))


class Composition(FixedStepOption):
    """A subclass says how to take a run of steps, forward and in reverse."""

    order: ClassVar[int]
    coarsening: ClassVar[int] = 2

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        """The state after `count` equal steps over the interval."""
        raise NotImplementedError

    def _reverse_run(
        self, step: ReverseStep, count: Array, y: Array, cotangent: Array
    ) -> ReversedRun:
        """`count` equal steps over an interval that runs backward in time."""
        raise NotImplementedError

    def _gradient_error(self, step: ReverseStep, difference: Plan, scale: Array) -> Array:
        """The relative error that a `difference` of two probes implies. `scale` is |h|‖λ‖‖y‖."""
        raise NotImplementedError

    def _resolving_size(self, step: ReverseStep) -> Array | None:
        """A ‖h H‖ at which steps need not shrink further for a rough cotangent, if there is one."""
        return None

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        """The rounding of a run, and the truncation of its series, which no comparison shows."""
        raise NotImplementedError

    def _can_be_compared(self, generator: Generator, interval: Interval, goal: Goal) -> Array:
        """Whether the steps are so short that two wrong runs cannot agree."""
        return jnp.ones(interval.h.shape, bool)

    @property
    def _sure_order(self) -> int:
        """The order that short steps have on any problem."""
        return self.order

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> float:
        return 0.5 / float(np.diff(chebyshev.nodes(_FIT_DEGREE)).max())

    def _counts(self, interval: Interval, goal: Goal) -> tuple[Array, Array]:
        """The number of steps in the run, and in the run that checks it. Two check a single one."""
        count = jnp.zeros(interval.h.shape, np.int32) + goal.steps
        return count, jnp.where(count > 1, -(-count // self.coarsening), 2)

    def _compared(
        self,
        generator: Generator,
        interval: Interval,
        goal: Goal,
        counts: tuple[Array, Array],
        y: Array,
        distance: Array,
    ) -> _Comparison:
        """The errors of a run from `y`, given its `distance` from the run that checks it."""
        length = jnp.abs(interval.h)
        nodes, unseen = chebyshev.nodes(_FIT_DEGREE), jnp.zeros_like(length)
        fits = [drive.outline(interval, nodes) for drive in generator.varying]
        for drive, fit in zip(generator.varying, fits, strict=True):
            # A jump between the steps' own samples could leave both runs alike, and wrong.
            if drive.signal and drive.signal.is_opaque:
                unseen += drive.bound * generator.beyond_noise(interval, fit.fit_error, fit.swing)
        rate, rounding = generator.rate_and_rounding(interval, [(f.mean, f.swing) for f in fits])
        rounding, truncation = self._overheads(generator, interval, goal, y, rounding)

        count, others = (n.astype(rate.dtype) for n in counts)
        ratio, step = count / others, length / count
        # If the other run's steps are r times as long, its error is rᵖ times as large, and this
        # run's is the distance over |rᵖ - 1| (Richardson). But steps that are long beside 1/‖H‖ may
        # lose their order on a rough state. So the share rises with their length, up to the whole.
        doubt = jnp.maximum(ratio * step * rate / _ASYMPTOTIC, 1) ** self._sure_order
        share = jnp.minimum(doubt / jnp.abs(ratio**self._sure_order - 1), 1 / jnp.minimum(ratio, 1))
        error = _SAFETY * share * jnp.maximum(distance - rounding, 0)
        trusted = (distance < 1) & self._can_be_compared(generator, interval, goal)
        attempt = Attempt(None, error, rounding, trusted, 0 * length + np.inf, truncation)
        return _Comparison(attempt, share, unseen)

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        counts = self._counts(interval, goal)
        if self.dt is not None and goal.derivatives:
            return _unchecked(self._run(generator, interval, counts[0], goal, state), interval)
        after, other = _both_runs(
            lambda count, y: self._run(generator, interval, count, goal, y), counts, state
        )
        # A further column may follow the growth of errors, and is no part of the state.
        y, moved, difference = (x[:, :, : generator.columns] for x in (state, after, after - other))
        distance = _relative_norm(difference, y)
        comparison = self._compared(generator, interval, goal, counts, y, distance)
        attempt, share = comparison.in_all(), comparison.share
        if goal.faint is not None:
            missed, size = faint_norms(difference, y, moved)
            turn = counts[0].astype(share.dtype) * _RESOLVING_TURN
            ratio = faint_ratio(generator, interval, goal, share * missed, size, turn)
            attempt = attempt._replace(other_ratio=ratio)
        return attempt._replace(plan=after)

    def _compared_in_reverse(
        self,
        step: ReverseStep,
        counts: tuple[Array, Array],
        runs: tuple[ReversedRun, ReversedRun],
        y: Array,
        cotangent: Array,
    ) -> _Comparison:
        """The errors of the first run in the state and the cotangent, and in the gradient."""
        (generator, interval), goal, (run, other) = step.now(), step.goal, runs
        length, difference = jnp.abs(interval.h), run.cotangent - other.cotangent
        norms = (planes.plain_column_norms(run.y) * planes.plain_column_norms(cotangent)).sum(0)
        distance = whole_distance = _relative_norm(difference, cotangent)
        if (resolving := self._resolving_size(step)) is not None:
            overlap = _overlap_with_tangents(generator, difference, run.y)
            distance = overlap * planes.reciprocal(norms)
        # A state that is not unitary is taken from a checkpoint after the run.
        if generator.hermitian:
            distance = jnp.hypot(distance, _relative_norm(run.y - other.y, y))
        comparison = self._compared(generator, interval, goal, counts, y, distance)
        share, rounding = comparison.share, comparison.attempt.rounding

        of_probes = jax.tree.map(jnp.subtract, run.probe, other.probe)
        error = share * self._gradient_error(step, of_probes, length * norms)
        ratio = error / (goal.tol + rounding + 64 * roundoff())
        if resolving is not None:
            # The tangent may have travelled anywhere, so all of the cotangent must be right, unless
            # the steps are already short enough for any state.
            of_cotangent = share * whole_distance / (goal.tol * length / generator.span + rounding)
            size = generator.constant_norm(interval.t) * length / counts[0].astype(length.dtype)
            ratio = jnp.maximum(ratio, jnp.minimum(of_cotangent, (size / resolving) ** self.order))
        return comparison._replace(attempt=comparison.attempt._replace(other_ratio=ratio))

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        own, interval = step.by_lane(y.shape[-1]), step.now()[1]
        counts = self._counts(interval, step.goal)
        if self.dt is None:
            runs = _both_runs(functools.partial(self._reverse_run, own), counts, y, cotangent)
            run = runs[0]
            attempt = self._compared_in_reverse(step, counts, runs, y, cotangent).in_all()
        else:
            run = self._reverse_run(own, counts[0], y, cotangent)
            attempt = _unchecked(None, interval)

        def finish(accepted: Array) -> Reversed:
            moved = select(accepted, (run.y, run.cotangent), (y, cotangent))
            return Reversed(*moved, step.gathered(run.gradient, accepted), scratch)

        return attempt, finish

    def pull_back(
        self,
        step: ReverseStep,
        ends: tuple[Array, Array],
        cotangent: Array,
        scratches: tuple[Scratch, Scratch],
        accepted: Array,
    ) -> Reversed:
        # The losses of one run are small enough to be undone: see `Splitting.longest_run`.
        (before, after), own = ends, step.by_lane(len(accepted)).backward()
        count = self._counts(step.now()[1], step.goal)[0]
        if self.dt is None:
            run = self._refined_run(own, count, after, cotangent, accepted)
        else:
            run = _if_undone(self._reverse_run(own, count, after, cotangent), before, step.goal)
        cotangent = select(accepted, run.cotangent, cotangent)
        return Reversed(before, cotangent, step.gathered(run.gradient, accepted), scratches)

    def _refined_run(
        self, step: ReverseStep, count: Array, y: Array, cotangent: Array, wanted: Array
    ) -> ReversedRun:
        """A reverse run in the `wanted` lanes, with steps that are halved until it is accurate.

        The forward run took `count` steps, but knew nothing of the cotangent.
        """
        generator, (t, _, h) = step.now()
        length, first = jnp.abs(h), -(-count // 2)
        finest = jnp.fmin(generator.constant_norm(t) * length / _FINEST_SIZE, _MOST_STEPS)
        most = jnp.maximum(_MOST_REFINEMENT * first, lax.stop_gradient(finest).astype(np.int32))
        most = jnp.where(jnp.isfinite(cotangent).all((0, 1, 2)), most, 0)

        @jax.jit
        def run_of(n: Array) -> ReversedRun:
            return self._reverse_run(step, n, not_before(y, n), not_before(cotangent, n))

        def refine(carry: tuple[Array, Array, ReversedRun]) -> tuple[Array, Array, ReversedRun]:
            n, goes_on, coarse = carry
            run = run_of(jnp.where(goes_on, n, 1))
            own = step._replace(goal=step.goal._replace(steps=n))
            counts = n, jnp.maximum(n // 2, 1)
            # The forward pass has judged how rough the signals are, which no refinement changes.
            found = self._compared_in_reverse(own, counts, (run, coarse), y, cotangent).attempt
            # The run's share of `tol`. `per_time` is far less wherever the motion may have gain.
            allowed = step.goal.tol * length / generator.span + found.rounding
            passes = found.trusted & (found.error <= allowed) & (found.other_ratio <= 1)
            passes &= n > first
            is_hopeless = ~passes & (n >= most)
            run = select(is_hopeless, jax.tree.map(lambda x: x * np.nan, run), run)
            return 2 * n, goes_on & ~passes & ~is_hopeless, select(goes_on, run, coarse)

        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(run_of, first))
        return lax.while_loop(lambda carry: carry[1].any(), refine, (first, wanted, blank))[2]


def _unchecked(plan: Plan, interval: Interval) -> Attempt:
    """A derivative of fixed steps is exact, and the solve itself has judged their error."""
    zero = 0 * lax.stop_gradient(interval.h)
    return Attempt(plan, zero, zero, zero == 0, zero + np.inf)
