"""The time loop of adaptive TEBD (Vidal, Phys. Rev. Lett. 93, 040502, 2004).

Time is cut into segments at the save times and the signals' edges, and each is crossed in double
steps. One is rejected if its splitting error is too large, or if it truncates a state whose tensors
can still grow. The errors of the accepted ones add up.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import is_double, real_dtype, roundoff
from ..engines.xla.problem import Segment
from ..engines.xla.walk import Stepper
from ..errors import Status
from ..linalg.tables import with_row
from ..methods.step import select
from ..solvers.arguments import worst_failed
from .bond_growth import attempt_at_stage, bond_stages, predicted_truncation
from .chain import Chain, distance, with_centres, with_squared_norm
from .double_step import FINE
from .splitting import double_step_rounding
from .step_control import (
    MOST_RADIANS,
    DoubleStep,
    Plan,
    StepState,
    assess_attempt,
    layer_gates,
    plan_double_step,
)
from .switching import blank_survey, surveyed_signal
from .task import Snapshot, Task, with_snapshot

# The share of `tol` that may be truncated, in all, while the tensors are smaller than `max_bond`.
_EARLY_TRUNCATION_SHARE = 0.05


class Report(NamedTuple):
    """The counts and the errors of an evolution so far. A double step counts as two steps."""

    status: Array
    steps: Array
    rejected: Array
    bond: Array  # the dimension of the current stage
    splitting: Array
    truncation: Array  # the sum of the norms that were truncated
    discarded: Array  # and of their squares
    rounding: Array
    top_shares: Array  # (watched sites,): the highest readings of the watch on oscillators

    @property
    def error(self) -> Array:
        return self.splitting + self.truncation + self.rounding


class _Progress(NamedTuple):
    chain: Chain
    control: StepState
    report: Report
    history: DoubleStep  # a table of the accepted double steps


def run_time_loop(
    task: Task, *, for_derivatives: bool = False
) -> tuple[Snapshot, Report, DoubleStep]:
    """Evolve, and return the table of saves, the report, and the table of accepted double steps.

    The last has rows only `for_derivatives`.
    """
    loop = _TimeLoop(task, for_derivatives)
    stepper = Stepper(loop.enter, loop.is_unfinished, loop.try_double_step)
    count = len(task.segments.start)
    final, saves = stepper.walk(count, jnp.int32, loop.save, loop.start(), task.blank_saves())
    return saves, final.report, final.history


class _TimeLoop:
    """What a chain does in a segment of time, which each method takes by its `index`."""

    def __init__(self, task: Task, for_derivatives: bool) -> None:
        self.task, self.for_derivatives = task, for_derivatives
        self.stages = bond_stages(task, for_derivatives=for_derivatives)

    def start(self) -> _Progress:
        task = self.task
        zero, int_zero = jnp.zeros((), real_dtype()), jnp.int32(0)
        chain, truncated = task.first_chain(), zero
        if task.initial.shape[1] > task.max_bond:
            whole = with_centres(with_squared_norm(task.initial, zero + 1))
            truncated = distance(whole, chain.tensors)
        report = Report(
            status=task.input_status,
            steps=int_zero,
            rejected=int_zero,
            bond=int_zero + self.stages[0],
            splitting=zero,
            truncation=truncated,
            discarded=truncated**2,
            rounding=zero,
            top_shares=task.top_shares(chain),
        )
        survey = blank_survey(zero) if surveyed_signal(task.bonds) else None
        control = StepState(zero, zero, zero, zero, None if survey is None else survey.new)
        rows = task.max_steps // 2 + len(task.segments.start) + 1 if self.for_derivatives else 0
        blank = DoubleStep(int_zero, jnp.stack([zero, zero]), survey)
        history = jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), blank)
        return _Progress(chain, control, report, history)

    def enter(self, index: Array, progress: _Progress) -> _Progress:
        _, segment = self.task.at(index)
        # A derivative by an edge or a time needs a double step even where there is no time.
        needs_a_step = (segment.end > segment.start) | self.for_derivatives
        share = jnp.where(needs_a_step, 0 * segment.start, 1)
        return progress._replace(control=progress.control._replace(share=share))

    def is_unfinished(self, index: Array, progress: _Progress) -> Array:
        return (progress.control.share < 1) & (progress.report.status == 0)

    def save(self, index: Array, progress: _Progress, saves: Snapshot) -> Snapshot:
        _, segment = self.task.at(index)
        take = functools.partial(self.task.snapshot, progress.chain.tensors)
        return with_snapshot(saves, segment.slot, segment.saves, take)

    def try_double_step(self, index: Array, progress: _Progress) -> _Progress:
        """Plan and attempt one double step, and advance if it is accepted."""
        task, (chain, control, report, history) = self.task, progress
        plan = plan_double_step(task, index, control, self.for_derivatives)
        step, bounds, (_, segment) = plan.step, plan.bounds, task.at(index)
        end_share = step.shares[1]
        length = (end_share - control.share) * (segment.end - segment.start)

        gates_of = functools.partial(layer_gates, task, step, for_derivatives=self.for_derivatives)
        checked = length > control.unchecked_length
        attempt = attempt_at_stage(task, gates_of, self.stages, report.bond, chain, checked)
        fit_error = task.sqrt_bonds * length * bounds.fit_error
        is_short_enough, error, control = assess_attempt(
            task, control, attempt, length, checked, fit_error
        )

        # Below `max_bond`, only a negligible truncation is accepted.
        losses = attempt.losses
        negligible = _EARLY_TRUNCATION_SHARE * task.tol * task.share_of_time(length)
        can_grow = is_short_enough & (report.bond < task.max_bond)
        accepted = is_short_enough & ~(can_grow & (losses.truncation[FINE] > negligible))
        grows = can_grow & (predicted_truncation(losses, bounds.bond_norm * length) > negligible)
        stage = (report.bond > np.array(self.stages, np.int32)).sum(dtype=np.int32)

        is_finite = jnp.isfinite(attempt.difference + error + bounds.bond_norm + plan.timing_error)
        checks = {
            Status.STEP_LIMIT: self._can_finish(plan, segment, end_share, progress),
            Status.NOT_FINITE: is_finite,
            Status.NOT_HERMITIAN: bounds.is_hermitian,
        }

        if self.for_derivatives:
            # The next attempt overwrites the row of a rejected one.
            number = report.steps // 2
            history = jax.tree.map(lambda table, x: with_row(table, number, x), history, step)
        chain = select(accepted, attempt.chain, chain)
        control = control._replace(share=jnp.where(accepted, end_share, control.share))
        if step.survey is not None:
            passage = select(accepted, step.survey.new, control.passage)
            control = control._replace(passage=passage)

        def if_accepted(x: Array) -> Array:
            return jnp.where(accepted, x, 0)

        report = Report(
            status=jnp.asarray(worst_failed(checks)),
            steps=report.steps + 2 * accepted,
            rejected=report.rejected + 2 * ~accepted,
            bond=jnp.array(self.stages, np.int32)[stage + grows],
            splitting=report.splitting + if_accepted(error),
            truncation=report.truncation + if_accepted(losses.truncation[FINE]),
            discarded=report.discarded + if_accepted(losses.discarded[FINE]),
            rounding=report.rounding + if_accepted(self._rounding(plan, segment, length)),
            top_shares=jnp.maximum(report.top_shares, task.top_shares(chain)),
        )
        return _Progress(chain, control, report, history)

    def _rounding(self, plan: Plan, segment: Segment, length: Array) -> Array:
        """Return a double step's error from rounded times and layers, and from any perturbation."""
        task, bounds = self.task, plan.bounds
        time = length if is_double() else length + jnp.abs(segment.start)
        energy = task.sqrt_bonds * bounds.bond_norm + bounds.mean_energy
        rounding = 4 * roundoff() * time * energy
        rounding += double_step_rounding(task.order, len(task.initial)) + plan.timing_error
        if self.for_derivatives:
            rounding += task.sqrt_bonds * task.perturbation(length)
        return rounding

    def _can_finish(
        self, plan: Plan, segment: Segment, end_share: Array, before: _Progress
    ) -> Array:
        """Tell whether the step makes headway, and `max_steps` may still finish the segment."""
        step, report, duration = plan.step, before.report, segment.end - segment.start
        fewest_needed = 2 * (1 - end_share) * duration * plan.bounds.lasting_norm / MOST_RADIANS
        available = self.task.max_steps + 2 * step.segment - report.steps - report.rejected
        advances = (end_share > before.control.share) | (segment.end == segment.start)
        if step.survey is not None:
            advances |= step.survey.new.differs_from(step.survey.old)
        return (fewest_needed <= available) & advances
