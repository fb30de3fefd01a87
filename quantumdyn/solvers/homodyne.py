"""States conditioned on homodyne currents, simulated or measured.

While the currents I are constant, the unnormalised state obeys a master equation with the rates
1 - η and with H + i Σ (√η I L - η (L†L + L²) / 2). So each step is an ordinary solve, which keeps
ρ positive, and the trace that it gains is the likelihood of the currents.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import all_finite, as_numbers, is_traced, namespace
from .._precision import default_tol
from ..errors import Status, has_failed
from ..operators.driven import TimeOperator, signal_product
from ..operators.superoperator import plane_shape, unpack
from ..signals import Constant, Signal
from .arguments import (
    Observables,
    Options,
    worst_failed,
)
from .densities import Start, trace_of, traces_of
from .dissipation import Jump, Model, as_jumps
from .envelopes import with_checked_envelopes
from .marks import covered
from .prepare import prepare
from .primitive import solve
from .problem import Report, replace
from .truncation import Watch, watch_during
from .verdicts import spoil


class Detection(eqx.Module):
    """A master equation, some of whose channels are measured."""

    model: Model  # at zero currents
    kicks: tuple[Model, ...]  # what a unit of each current adds
    quadratures: Observables  # whose expectation values are the mean currents
    hamiltonian: TimeOperator
    channels: tuple[Jump, ...]  # measured or not

    def __init__(
        self, H: TimeOperator, jumps: Sequence[Jump], measured: Any, efficiency: Any
    ) -> None:
        operators = [jump.operator for jump in as_jumps(measured, None, H, "measured")]
        if not operators:
            raise ValueError("`measured` must list at least one operator")
        shares = as_numbers(efficiency, "efficiency", real=True)
        if shares.shape not in ((), (len(operators),)):
            raise ValueError(
                f"`efficiency` must be one number, or one for each of the {len(operators)} "
                f"`measured`, got shape {shares.shape}"
            )
        if not is_traced(shares) and not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError(f"`efficiency` must be between 0 and 1, got {shares}")
        xp = namespace(shares)
        pairs = list(zip(operators, xp.broadcast_to(shares, len(operators)), strict=True))
        seen = [L * xp.sqrt(share) for L, share in pairs]
        effective = H + sum(-0.5j * share * (L.dag() @ L + L @ L) for L, share in pairs)
        self.model = Model(effective, [*jumps, *(Jump(L, 1 - share) for L, share in pairs)])
        self.hamiltonian, self.channels = H, (*jumps, *(Jump(L, np.ones(())) for L in operators))
        self.kicks = tuple(Model(1j * L, ()) for L in seen)
        self.quadratures = Observables(tuple(range(len(seen))), tuple(2 * L for L in seen))

    @property
    def signals(self) -> list[Signal | None]:
        return self.model.signals

    def watch(self, initial: Array, times: Array) -> Watch | None:
        """That for the first column of the planes, whatever trace they gain or lose."""
        watch = watch_during(times, self.hamiltonian, self.channels)
        return watch and watch.for_states(initial, density=True, conditional=True)

    def with_checked_envelopes(
        self, status: Array, times: Array, densities: Sequence[Array | None]
    ) -> Array:
        operators = (self.hamiltonian, self.channels)
        return with_checked_envelopes(status, operators, times, densities=densities)

    def step(
        self, y: Array, currents: Array, options: Options, watch: Watch | None
    ) -> tuple[Array, Array, Report]:
        """The planes at the last of `options.times`, and the log of the trace gained.

        That is the first column's trace, and every column is divided by it.
        """
        equation = self.model.master_equation(jnp.int32(0))
        kicks = [
            force._replace(signal=signal_product(Constant(current), force.signal))
            for current, kick in zip(currents, self.kicks, strict=True)
            for force in kick.master_equation(jnp.int32(0)).forces
        ]
        equation = equation._replace(forces=equation.forces + kicks, contracting=False)
        problem = prepare(equation, y, (), replace(options, save_states=False), watch)
        values, report = covered(solve)(problem)
        trace = trace_of(values.final)[0]
        error = report.error / jnp.minimum(lax.stop_gradient(trace), 1)
        # Accuracy and the watch's readings are judged for the whole run.
        status = jnp.where(has_failed(report.status), report.status, 0)
        return values.final / trace, jnp.log(trace), report._replace(error=error, status=status)

    def mean_currents(self, y: Array, t: Array) -> Array:
        values = _expect(self.quadratures, _measure(self.quadratures, y[None]), t[None])
        return jnp.stack([x[0].real for x in values.values()])

    def begin(
        self, start: Start, observables: Observables, options: Options
    ) -> tuple[Array, Array]:
        """The normalised initial planes, and what is wrong with the inputs, if anything."""
        y = start.columns()[:, :, :1].reshape(*plane_shape(self.model.size), 1)
        trace = trace_of(y)[0]
        checks = {
            Status.NOT_HERMITIAN: start.is_hermitian(default_tol()),
            Status.BAD_STATE: (trace > 0) & all_finite(y),
            Status.BAD_TIMES: all_finite(options.times) & (jnp.diff(options.times) >= 0).all(),
        }
        return y / trace, jnp.maximum(worst_failed(checks), self.model.status(observables.terms))


def _measure(observables: Observables, states: Array) -> list[Array]:
    """Each term's values for planes that have time first and no lanes."""
    y = jnp.moveaxis(states, 0, -1)
    measured = jax.tree.map(lambda x: x[..., None], traces_of(observables))
    return [jnp.moveaxis(o.measure(y), -1, 0) for o in measured]


def _expect(observables: Observables, by_term: list[Array], times: Array) -> dict[Any, Array]:
    return {name: x[:, 0] for name, x in observables.combine(by_term, times).items()}


def observe(y: Array, observables: Observables, options: Options) -> Any:
    """What is kept of planes at a save time."""
    return y if options.save_states else None, [x[0] for x in _measure(observables, y[None])]


def observed(
    initial: Array,
    seen: Any,
    final: Array,
    observables: Observables,
    options: Options,
    status: Array,
) -> tuple[Array | None, Array, dict[Any, Array]]:
    """The states, the final state and the expectation values, from `observe` at the later times."""
    first = observe(initial, observables, options)
    states, by_term = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, seen)
    states, final = jax.tree.map(lambda y: unpack(y.reshape(*y.shape[:-3], -1)), (states, final))
    return spoil(status[None], (states, final, _expect(observables, by_term, options.times)))
