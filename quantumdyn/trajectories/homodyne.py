"""States conditioned on homodyne currents, simulated or measured.

While the currents I are constant, the unnormalised state obeys a master equation with the rates
1 - η and with H + i Σ (√η I L - η (L†L + L²) / 2). So each step is an ordinary solve, which keeps
ρ positive, and the trace that it gains is the likelihood of the currents. If nothing is missed, a
ket obeys the Schrödinger equation with that Hamiltonian. A heterodyne detector is two homodyne
ones, of L/√2 and of -iL/√2.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from .._arrays import Numbers, all_finite, as_flag, namespace
from .._pytree import Pytree
from ..devices.naming import Devices
from ..engines.status import nan_where_failed
from ..engines.xla.primitive import solve
from ..engines.xla.problem import Report, replace
from ..equations.dissipation import Jump, Model
from ..errors import Status, has_failed, worse
from ..linalg import planes
from ..operators.driven import TimeOperator, signal_product
from ..operators.kernel import with_lane
from ..signals import Constant
from ..solvers.arguments import Observables, Options, terms_status, worst_failed
from ..solvers.choice import general_method
from ..solvers.marks import covered
from ..solvers.prepare import ComplexDrive, prepare, schrodinger_equation
from ..solvers.truncation import Watch, watch_during
from .conditioned import Form, Starts
from .counting import as_measured, for_each_detector, missed_jumps

# How many of the first trajectories are compared with double steps, for the mean error of all.
COMPARED = 32


class Bins(Pytree):
    """The sizes of a run of diffusive trajectories."""

    ntraj: int = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)
    substeps: int = eqx.field(static=True)
    devices: Devices | None = eqx.field(static=True)


class Diffused(NamedTuple):
    """Diffusive trajectories from either engine."""

    states: Numbers | None
    final: Numbers
    measured: tuple[Numbers, ...]  # `(times, ntraj)` for each term of the observables
    status: Numbers  # a failure, or zero
    currents: Numbers
    distances: Numbers  # of the first few to those with double steps, at the later save times
    readings: Numbers | None  # those of the watch, in each step


class Followed(NamedTuple):
    """The state under a given record, from either engine."""

    states: Numbers | None
    final: Numbers
    measured: tuple[Numbers, ...]  # `(times, 1)` for each term of the observables
    log_likelihood: Numbers
    error: Numbers
    status: Numbers
    steps: Numbers
    rejected: Numbers
    readings: Numbers | None


class PastBin(NamedTuple):
    """The last bin of a trajectory that had a length."""

    length: Array  # zero before the first
    means: Array  # of the currents, at its start


def is_continuous(operator: TimeOperator) -> bool:
    """Whether it is known not to jump."""
    return not any(
        signal.edge_sets() or signal.is_opaque or signal.switch_count
        for signal, _ in operator._terms
        if signal is not None
    )


class Detection(eqx.Module):
    """A master equation, some of whose channels are measured."""

    model: Model  # at zero currents
    kicks: tuple[Model, ...]  # what a unit of each current adds to a density matrix
    quadratures: Observables  # 2√η L, whose real expectation values are the mean currents
    hamiltonian: TimeOperator
    jumps: tuple[Jump, ...]  # measured or not
    heterodyne: bool = eqx.field(static=True)
    form: Form = eqx.field(static=True)

    def __init__(
        self,
        H: TimeOperator,
        jumps: Sequence[Jump],
        measured: object,
        efficiency: ArrayLike,
        heterodyne: bool,
        form: Form,
    ) -> None:
        heterodyne = as_flag(heterodyne, "heterodyne")
        self.heterodyne, self.form = bool(heterodyne), form
        operators = as_measured(measured, H)
        shares = for_each_detector(efficiency, "efficiency", len(operators), 1)
        pairs = list(zip(operators, shares, strict=True))
        phases = (0.5**0.5, -1j * 0.5**0.5) if heterodyne else (1.0,)
        seen = [L * (x * namespace(share).sqrt(share)) for L, share in pairs for x in phases]
        effective = H + sum(
            -0.5j * share * (L.dag() @ L if heterodyne else L.dag() @ L + L @ L)
            for L, share in pairs
        )
        self.model = Model(effective, [*jumps, *missed_jumps(pairs)])
        self.hamiltonian, self.jumps = H, (*jumps, *(Jump(L, np.ones(())) for L in operators))
        self.kicks = tuple(Model(1j * L, ()) for L in seen) if form.is_matrix else ()
        self.quadratures = Observables(tuple(range(len(seen))), tuple(2 * L for L in seen))

    @property
    def current_count(self) -> int:
        """The real currents, of which a heterodyne detector has two."""
        return len(self.quadratures.operators)

    @property
    def detector_count(self) -> int:
        """Their channels are the last of the `jumps`."""
        return self.current_count // (2 if self.heterodyne else 1)

    def as_records(self, currents: Numbers) -> Numbers:
        """From real currents, which are last. A heterodyne record has the mean √η⟨L⟩."""
        if not self.heterodyne:
            return currents
        pairs = currents.astype(np.result_type(currents.dtype, np.complex64))
        return (pairs[..., ::2] + 1j * pairs[..., 1::2]) * 0.5**0.5

    def as_currents(self, records: Numbers) -> Numbers:
        """The inverse of `as_records`."""
        if not self.heterodyne:
            return records
        pairs = namespace(records).stack([records.real, records.imag], -1)
        return 2**0.5 * pairs.reshape(len(records), self.current_count)

    def status(self, observables: Observables, finite: bool = True) -> Numbers:
        """What is wrong with the inputs, if anything. `finite` is as in `terms_status`."""
        status = self.model.status(observables.terms, finite)
        of_H = terms_status(self.hamiltonian._terms, finite=False)
        return worse(status, of_H)

    def begin(
        self, starts: Starts, observables: Observables, options: Options
    ) -> tuple[Array, Array, Watch | None]:
        """The initial planes, what is wrong with the inputs, and the watch on the first column."""
        y, times = self.form.as_planes(starts.states), options.times
        checks = {
            Status.BAD_STATE: all_finite(y),
            Status.BAD_TIMES: all_finite(times) & (jnp.diff(times) >= 0).all(),
        }
        status = worse(worst_failed(checks), worse(starts.status, self.status(observables)))
        watch = watch_during(times, self.hamiltonian, self.jumps)
        return (
            y,
            status,
            watch and watch.for_states(y, density=self.form.is_matrix, conditional=True),
        )

    def _forces_of_currents(self) -> list[list[ComplexDrive]]:
        ok = jnp.int32(0)
        if self.form.is_matrix:
            return [kick.master_equation(ok).forces for kick in self.kicks]
        kicks = (0.5j * quadrature for quadrature in self.quadratures.operators)
        return [schrodinger_equation(kick, ok, centred=False).forces for kick in kicks]

    def step(
        self, y: Array, currents: Array, options: Options, watch: Watch | None
    ) -> tuple[Array, Array, Report]:
        """The planes at the last of `options.times`, and the log of the weight gained.

        That is the first column's weight, by which every column is normalised.
        """
        equation = self.form.equation(self.model, jnp.int32(0))
        kicks = [
            force._replace(signal=signal_product(Constant(current), force.signal))
            for current, forces in zip(currents, self._forces_of_currents(), strict=True)
            for force in forces
        ]
        equation = equation._replace(forces=equation.forces + kicks, contracting=False)
        options = options.or_method(general_method(force.signal for force in equation.forces))
        problem = prepare(equation, y, (), replace(options, save_states=False), watch)
        values, report = covered(solve)(problem)
        weight = self.form.weight(values.final[:, :, :1, None])
        error = report.error / jnp.minimum(lax.stop_gradient(weight[0]), 1)
        # Accuracy and the watch's readings are judged for the whole run.
        status = jnp.where(has_failed(report.status), report.status, 0)
        y = self.form.normalised(values.final[..., None], weight)[..., 0]
        return y, jnp.log(weight[0]), report._replace(error=error, status=status)

    def _measure(self, observables: Observables, y: Array) -> list[Array]:
        """Each term's one value, for planes without lanes."""
        measured = (
            o.measure(y[..., None])[..., 0] for o in with_lane(self.form.measured(observables))
        )
        return [planes.to_complex(x) if x.ndim == 2 else x for x in measured]

    def means_in_bin(
        self, y: Array, t: Array, length: Array, last: PastBin
    ) -> tuple[Array, PastBin]:
        """The means of the currents over a bin that starts at `t`, and what the next one needs.

        Their values at the start lag by half a bin. So half of their change in the last bin is
        added, as in the two-step Adams-Bashforth rule. Summed over the bins that is the trapezoidal
        rule, though the means are as rough as the noise. Bins of unlike lengths get less of it,
        and a measured operator that may jump gets none, since its mean would overshoot.
        """
        by_term = [x[None] for x in self._measure(self.quadratures, y)]
        values = self.quadratures.combine(by_term, t[None]).values()
        means, ratio = jnp.stack([x[0, 0].real for x in values]), last.length / length
        extrapolated = means + ratio / (1 + ratio**2) * (means - last.means)
        are_continuous = np.array([is_continuous(x) for x in self.quadratures.operators])
        return jnp.where(are_continuous, extrapolated, means), PastBin(length, means)

    def observe(self, y: Array, observables: Observables, options: Options) -> Numbers:
        """What is kept of planes at a save time."""
        return y if options.save_states else None, self._measure(observables, y)

    def observed(
        self,
        initial: Array,
        seen: Numbers,
        final: Array,
        observables: Observables,
        options: Options,
        status: Array,
    ) -> tuple[Array | None, Array, tuple[Array, ...]]:
        """The states, the final state and each term's values, from `observe` at the later times."""
        first, times = self.observe(initial, observables, options), options.times
        states, by_term = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, seen)
        angles = self.form.equation(self.model, status).shift * (times[0] - times)
        states = None if states is None else self.form.as_complex(states, angles)
        return nan_where_failed(
            status[None], (states, self.form.as_complex(final, angles[-1]), tuple(by_term))
        )
