"""A master equation, some of whose jumps are counted.

If every jump is counted, a ket moves under H - (i/2) Σ rate · L†L until it jumps to Lψ. A detector
with the efficiency η and the dark count rate θ leaves a density matrix instead. It clicks with
ρ → η LρL† + θρ, and between clicks that term is taken out of the master equation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from .._arrays import Numbers, all_true, as_numbers, is_traced, namespace, without_derivatives
from .._pytree import Pytree
from ..equations.dissipation import Model
from ..errors import Status, worse
from ..linalg import planes
from ..linalg.split import Split, total
from ..operators.driven import TimeOperator
from ..operators.jumps import Jump, as_jumps
from ..operators.kernel import Kernel, with_lane
from ..signals import Signal
from ..solvers.arguments import Observables, terms_status, worst_failed
from ..solvers.prepare import Equation
from ..solvers.result import StepCounts
from .conditioned import Form
from .rare_jumps import Channels


class Record(NamedTuple):
    times: Array  # NaN past the last jump
    channels: Array  # -1 past the last jump
    counts: Array
    starts: Array  # which of the initial states


class Jumped(NamedTuple):
    """Jump trajectories from either engine. A part that nothing needs is None."""

    states: Numbers | None
    final: Numbers
    measured: tuple[Numbers, ...]  # `(times, ntraj)` for each term of the observables
    error: Numbers
    status: Numbers
    step_counts: StepCounts  # the most of any one trajectory
    record: Record
    looks: tuple[Numbers, Numbers] | None  # `held` and `pushed`, as in `Looks`
    channels: Channels | None
    kicks: Numbers | None  # the most that one jump changed each of those terms by


class Counts(Pytree):
    """The sizes of a run of jump trajectories."""

    ntraj: int = eqx.field(static=True)
    max_jumps: int = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)


def as_measured(measured: object, H: TimeOperator) -> list[TimeOperator]:
    operators = [jump.operator for jump in as_jumps(measured, None, H, "measured")]
    if not operators:
        raise ValueError("`measured` must list at least one operator")
    return operators


def for_each_detector(given: ArrayLike, name: str, count: int, most: float) -> list[Numbers]:
    numbers = as_numbers(given, name, real=True)
    if numbers.shape not in ((), (count,)):
        raise ValueError(
            f"`{name}` must be one number, or one for each of the {count} `measured`, got shape "
            f"{numbers.shape}"
        )
    if not is_traced(numbers) and not ((numbers >= 0) & (numbers <= most)).all():
        span = "at least 0" if most == np.inf else f"between 0 and {most:g}"
        raise ValueError(f"`{name}` must be {span}, got {numbers}")
    return list(namespace(numbers).broadcast_to(numbers, count))


def missed_jumps(detected: Sequence[tuple[TimeOperator, Numbers]]) -> list[Jump]:
    """What detectors with these efficiencies leave to the master equation."""
    return [Jump(L, 1 - share) for L, share in detected if is_traced(share) or share < 1]


class Counting(Pytree):
    model: Model  # the motion between jumps
    channels: tuple[Jump, ...]  # those that are counted, with an efficiency as their rate
    dark_counts: tuple[Numbers, ...]  # none for kets
    hamiltonian: TimeOperator
    jumps: tuple[Jump, ...]  # counted or not
    form: Form = eqx.field(static=True)

    @classmethod
    def of_kets(cls, H: TimeOperator, jumps: tuple[Jump, ...]) -> "Counting":
        return cls(Model(H, jumps), jumps, (), H, jumps, Form(is_matrix=False))

    @classmethod
    def of_detectors(
        cls,
        H: TimeOperator,
        jumps: Sequence[Jump],
        measured: object,
        efficiency: ArrayLike,
        dark_counts: ArrayLike,
    ) -> "Counting":
        operators = as_measured(measured, H)
        shares = for_each_detector(efficiency, "efficiency", len(operators), 1)
        dark = for_each_detector(dark_counts, "dark_counts", len(operators), np.inf)
        counted = tuple(map(Jump, operators, shares))
        effective = H + sum(-0.5j * share * (L.dag() @ L) for L, share in counted)
        model = Model(effective + -0.5j * sum(dark), [*jumps, *missed_jumps(counted)])
        every = (*jumps, *(Jump(L, np.ones(())) for L in operators))
        return cls(model, counted, tuple(dark), H, every, Form(is_matrix=True))

    def status(self, observables: Observables, finite: bool = True) -> Numbers:
        """What is wrong with the inputs, if anything. `finite` is as in `terms_status`."""
        status = self.model.status(observables.terms, finite)
        if not self.form.is_matrix:
            return status
        rates = without_derivatives([*(rate for _, rate in self.channels), *self.dark_counts])
        of_rates = worst_failed({Status.BAD_RATE: all_true(rate >= 0 for rate in rates)})
        of_H = terms_status(self.hamiltonian._terms, finite=False)
        return worse(status, worse(of_rates, of_H))

    def equation(self, status: Array) -> Equation:
        return self.form.equation(self.model, status)._replace(contracting=True)

    def after_jumps(self, y: Array, t: Array) -> list[tuple[Array, Array]]:
        """For each channel, a rate at the lanes' times `t`, and what a jump makes of planes."""
        if self.form.is_matrix:
            pairs = zip(self.channels, self.dark_counts, strict=True)
            return [
                (jnp.ones_like(t), share * _sandwiched(L, y, t) + dark * y)
                for (L, share), dark in pairs
            ]
        return [
            (
                jnp.maximum(rate(t), 0) if isinstance(rate, Signal) else rate * jnp.ones_like(t),
                _acted(L, y, t),
            )
            for L, rate in self.channels
        ]


def _acted(L: TimeOperator, y: Array, t: Array) -> Array:
    def of_term(signal: Signal | None, kernel: Kernel) -> Split:
        product = with_lane(kernel).act(y)
        return product if signal is None else Split.of(signal(t)).bilinear(product, planes.scale)

    return planes.collapse(total([of_term(signal, a._kernel) for signal, a in L._terms]))


def _sandwiched(L: TimeOperator, y: Array, t: Array) -> Array:
    """LρL† of packed matrices, as L(Lρ)†."""
    square = y.reshape(*L.shape, -1)
    mirrored = square.swapaxes(0, 1)
    rho = jnp.stack([square + mirrored, square - mirrored], 1) / 2
    return _acted(L, planes.adjoint(_acted(L, rho, t)), t).sum(1).reshape(y.shape)
