"""A master equation that is not in Lindblad form, dρ/dt = S(t) ρ, for any linear map S.

It is Schrödinger's equation for the ket `rho.ravel()` of n² levels under i·S. Neither the trace nor
Hermiticity need be kept, and the engines follow the growth of errors as they do under any gain.
tr(Aρ) is the amplitude of that ket along Aᵀ.

The engines' watch sums squares of a ket's elements. So between save times it reads the root of
Σ (w_i ρ_ii)² for the exits' weights w. That is the share Σ w_i ρ_ii for a single exit, and at least
1/√m of it for m. At the save times the share itself is measured, as one more amplitude.
"""

import dataclasses
import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, namespace, numpy_rules, without_derivatives
from .._precision import complex_dtype
from .._pytree import Pytree
from ..engines.problem import Gauges
from ..engines.xla.primitive import solve
from ..engines.xla.problem import Amplitude, Report, replace
from ..errors import Status, worse
from ..linalg import planes
from ..linalg.split import Split
from ..operators.constant import Operator
from ..operators.driven import Term, TimeOperator, as_moving
from ..operators.explicit import Banded
from ..operators.jumps import Jump
from ..operators.liouvillians import Superoperator
from ..operators.vectorised import Sides, restacked
from ..signals import Constant, Signal
from ..solvers.arguments import Observables, Options, terms_status, worst_failed
from ..solvers.calling import compiled, fetched
from ..solvers.choice import general_method
from ..solvers.dispatch import Solver, Stated, summarised, with_checked_cutoff
from ..solvers.marks import marked
from ..solvers.prepare import prepare, schrodinger_equation
from ..solvers.result import Kind, Result, new_result
from ..solvers.truncation import Watch, judged, watch_for
from ..watch.seen import TOP_SHARE
from .densities import Start, population_scale
from .dissipation import by_size
from .native_densities import trace_drift
from .native_kets import finish_kets, state_kets


class GeneralModel(Pytree):
    """Such an equation. Like a `Model`, it is built before any `jit` of ours."""

    # The part in Lindblad form and the `sides` of the rest, for the watch and for a `cutoff`.
    hamiltonian: TimeOperator
    jumps: tuple[Jump, ...]
    sides: Sides
    generator: TimeOperator  # i·S
    keeps_hermitian: bool = eqx.field(static=True)

    @classmethod
    def of(cls, S: Superoperator) -> "GeneralModel":
        H, rest = S._space(), S._rest
        assert rest is not None
        tags = [H._tags, *(a._tags for a in rest.sides), *(L._tags for L, _ in S._jumps)]
        if any(own.axes for own in tags):
            raise ValueError(
                "a superoperator on a grid must be in Lindblad form, or the grid could not be "
                "watched. Pass `H` and `jumps`, or to go unwatched, build it from matrices, as "
                "`np.asarray(A)`"
            )
        if rest.is_approximate:
            raise ValueError(
                "an operator from a `RotatingFrame` with a `cutoff` must stay in Lindblad form, or "
                "what it dropped could not be checked. Put it in `qd.liouvillian` and only add to "
                "that, or to go unchecked, pass its matrix, `np.asarray(A)`"
            )
        return cls(H, by_size(S._jumps), rest.sides, 1j * S._on_vectors(), rest.keeps_hermitian)

    @property
    def size(self) -> int:
        return self.hamiltonian.shape[0]

    @property
    def dims(self) -> tuple[int, ...] | None:
        return self.hamiltonian._dims

    @property
    def signals(self) -> list[Signal | None]:
        return [signal for signal, _ in self.generator._terms if signal is not None]

    @property
    def contracts(self) -> bool:
        return self.generator._contracts

    def watch(self, duration: Numbers = math.inf) -> Watch | None:
        """That on a density matrix of its n levels."""
        # The strength of the rest is not known, just as under a signal.
        moving = (Term(Constant(1.0), side) for side in self.sides)
        H = TimeOperator((*self.hamiltonian._terms, *moving))
        return watch_for(H, self.jumps, duration=duration)


def as_evolved_by(start: Start, keeps_hermitian: bool) -> Start:
    """`start`, which gives no real values if the motion may not keep it Hermitian."""
    return start if keeps_hermitian else replace(start, hermitian=False, asserted=None)


@numpy_rules()
def solve_general(
    model: GeneralModel, start: Start | None, observables: Observables, options: Options
) -> Result:
    """The `Result` of `mesolve`, or without a `start` that of `propagator`."""
    n, status = model.size, terms_status((), observables.terms)
    watch = model.watch(options.times[-1] - options.times[0])
    if start is None:
        initial, scales = np.eye(n**2), np.ones(1)
    else:
        start = as_evolved_by(start, model.keeps_hermitian)
        trusted = start.is_as_trusted(observables, options.tol)
        status = worse(status, worst_failed({Status.NOT_HERMITIAN: trusted}))
        initial = start.matrix().reshape(n**2, 1)
        scales = population_scale(without_derivatives(initial), n)
    given = _Given(watch and _on_squares(watch, n, None if start is None else scales), status)
    measured = _as_amplitudes(observables, watch, n)
    vectors = fetched(_VECTORS(model.generator, given, initial, measured, options))
    result = summarised(_as_matrices, vectors, model, start, observables, options, watch, scales)
    magnitudes = abs(without_derivatives(initial)).reshape(n, n, -1)
    return with_checked_cutoff(result, (model.hamiltonian, model.jumps), options.times, magnitudes)


class _Given(Pytree):
    watch: Watch | None  # on the ket
    status: Numbers  # what is wrong with the start and the observables


def _along_the_diagonal(values: Numbers) -> Numbers:
    """`(n², k)` stacked matrices with these `(n, k)` diagonals."""
    n = len(values)
    return (np.eye(n)[..., None] * values[:, None]).reshape(n**2, -1)


def _counted_columns(watch: Watch, n: int) -> tuple[int, ...]:
    """Of a channel, only those count that start as |i⟩⟨i|, in the lowest levels."""
    return tuple(level * (n + 1) for level in watch.low_levels(n))


def _on_squares(watch: Watch, n: int, scales: Numbers | None) -> Watch:
    """It reads the square of a share over the limit, which passes the limit when the share does."""
    assert watch.exits is not None
    columns = _counted_columns(watch, n) if scales is None else (0,)
    exits = _along_the_diagonal(watch.exits**2 / TOP_SHARE)
    scales = np.ones(len(columns)) if scales is None else scales
    return replace(watch, exits=exits, ladders=(), columns=columns, scales=scales)


def _as_amplitudes(observables: Observables, watch: Watch | None, n: int) -> Observables:
    """Numbered in this order: the user's, the trace, and the share at each ladder's exits."""

    def bra(values: Split) -> Operator:
        return Operator(Banded.of({0: values}))

    def of(a: Operator) -> Operator:
        return bra(a._kernel.dense().map(lambda part: part.T.ravel()))

    diagonals = [np.eye(n).ravel(), *(_along_the_diagonal(watch.exits).T if watch else ())]
    operators = [A._map(of) for A in observables.operators]
    operators += [as_moving(bra(Split(diagonal)), "a diagonal") for diagonal in diagonals]
    numbers = tuple(range(len(operators)))
    return Observables(numbers, tuple(operators), numbers)


def _as_matrices(
    vectors: Result,
    model: GeneralModel,
    start: Start | None,
    observables: Observables,
    options: Options,
    watch: Watch | None,
    scales: Numbers,
) -> Result:
    n, xp, count = model.size, namespace(vectors), len(observables.names)

    def shaped(y: Numbers) -> Numbers:
        if start is None:
            return restacked(y)
        matrices = y.reshape(*y.shape[:-2], n, n)
        return (matrices + matrices.swapaxes(-2, -1).conj()) / 2 if start.hermitian else matrices

    values = [vectors.expect[i] for i in range(len(vectors.expect))]
    expect = {
        name: x[:, 0].real if start and start.gives_real(A) else x[:, 0]
        for name, A, x in zip(observables.names, observables.operators, values, strict=False)
    }
    traces, *shares = without_derivatives(values[count:])
    status, readings = vectors.status, None
    if watch is not None and vectors._seen is not None:
        columns = np.array(_counted_columns(watch, n) if start is None else [0])
        at_saves = xp.abs(xp.stack(shares)) * scales / xp.maximum(xp.abs(traces) * scales, 1)
        between = xp.sqrt(without_derivatives(vectors._seen.readings) * TOP_SHARE)
        readings = xp.maximum(between, at_saves[..., columns].max((1, 2)))
        status = judged(status, watch.seen(readings))
    counts = vectors._counts["steps"], vectors._counts["rejected"]
    report = Report(vectors.error, marked(status), *counts, readings)
    states = None if vectors.states is None else shaped(vectors.states)
    kind: Kind = "channel" if start is None else "density"
    labels = model.dims, trace_drift(traces), kind, watch, vectors._method
    result = new_result(options, states, shaped(vectors.final), expect, report, *labels)
    return dataclasses.replace(result, _engine=vectors._engine, _fixed_steps=vectors._fixed_steps)


def _state(
    generator: TimeOperator,
    given: _Given,
    initial: Numbers,
    measured: Observables,
    options: Options,
) -> Stated:
    stated, gauges = state_kets(generator, None, initial, measured, options), None
    if (watch := given.watch) is not None:
        assert watch.scales is not None and watch.columns is not None
        # The engine divides each column by its initial norm.
        squares = (abs(without_derivatives(initial)) ** 2).sum(0)
        counts = np.isin(np.arange(len(squares)), watch.columns)
        gauges = Gauges(watch.exits, counts * squares * watch.scales[0] ** 2, TOP_SHARE)
    status = worse(stated.problem.status, given.status)
    problem = stated.problem._replace(gauges=gauges, status=status)
    return stated._replace(problem=problem, watch=watch)


def _for_xla(
    generator: TimeOperator,
    given: _Given,
    initial: Numbers,
    measured: Observables,
    options: Options,
) -> tuple[TimeOperator, _Given, Numbers, Observables, Options]:
    options = options.or_method(general_method(signal for signal, _ in generator._terms))
    return generator._map(Operator._fused), given, initial, measured, options


@compiled
def _on_xla(
    generator: TimeOperator,
    given: _Given,
    initial: Numbers,
    measured: Observables,
    options: Options,
) -> Result:
    status = worse(terms_status(generator._terms), given.status)
    equation = schrodinger_equation(generator, status, centred=False)
    amplitudes = [Amplitude(a._kernel, False) for _, a in measured.terms]
    y = planes.from_complex(jnp.asarray(initial, complex_dtype()))
    problem = prepare(equation, y, amplitudes, options, given.watch)
    values, report = solve(problem.with_input_error(options.initial_rounding))
    states = None if values.states is None else planes.to_complex(values.states)
    final, expect = planes.to_complex(values.final), measured.combine(values.expect, options.times)
    return new_result(options, states, final, expect, report, None, watch=given.watch)


_VECTORS = Solver(_state, finish_kets, _for_xla, _on_xla)
