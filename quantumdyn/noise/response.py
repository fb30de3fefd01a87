"""How a gate responds to weak noise, to first order.

Under H(t) + δ(t)A(t) the propagator is U(T)(1 − iΦ + …), with Φ = ∫ δ(t) U†(t)A(t)U(t) dt. On a
subspace of d levels with the projector P = 1 − Q, that costs an average gate infidelity of

    ‖PΦP − P tr(PΦP)/d‖² / (d + 1) + ‖QΦP‖² / d,

in Frobenius norms: an error inside the subspace, and leakage. This is |∫ δ(t) r(t) dt|² for a real
vector r(t), the *response*, which holds the elements of those two blocks of U†AU.

One solve gives U at the nodes of a quadrature in time, whose panels break at every edge of a
signal. Each panel has the 7-point Kronrod extension of Lobatto's 4-point rule, and the difference
of the two estimates the error.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import (
    Numbers,
    all_finite,
    as_integer,
    as_numbers,
    is_traced,
    namespace,
    without_derivatives,
)
from .._precision import is_double, roundoff
from ..devices.resources import require_memory
from ..equations.propagators import propagator
from ..errors import Status, has_failed, in_sequence
from ..operators.driven import TimeOperator, TimeOperatorLike, as_time_operator
from ..operators.inputs import NumbersLike
from ..signals import Signal
from ..solvers.arguments import as_hermitian, as_like, as_times, worst_failed
from ..solvers.calling import compiled, fetched
from ..solvers.marks import marked, tied
from ..solvers.result import Outcome, Result
from .fourier import ACCURACY, at_angles
from .modes import OFFSET
from .spectra import as_real

# Each level by its index in the whole space, or by a label with a level for each factor.
Levels: TypeAlias = Sequence[int] | Sequence[Sequence[int]]
Found = TypeVar("Found", bound=Outcome)

DEFAULT_SLICES, MOST_SLICES = 256, 16384

# On [0, 1].
_NODES = (1 + np.array([-1, -((2 / 3) ** 0.5), -(0.2**0.5), 0, 0.2**0.5, (2 / 3) ** 0.5, 1])) / 2
_KRONROD = np.array([77, 432, 625, 672, 625, 432, 77]) / 2940
_LOBATTO = np.array([1, 0, 5, 0, 5, 0, 1]) / 12
# A panel that covers more time scales of a noise operator's signal could miss a pulse in it.
_MOST_TIME_SCALES = 8


class Gate(NamedTuple):
    """The motion without noise, and the operators through which noise enters."""

    H: TimeOperator
    operators: dict[str, TimeOperator]  # by the names that messages call them
    start: Numbers
    duration: Numbers
    kets: Numbers  # (n, d): an orthonormal basis of the subspace
    status: Numbers


class Response(NamedTuple):
    """r(t) for one noise operator, at the nodes of the quadrature."""

    places: Numbers  # the times from the middle of the gate, in slices
    weights: Numbers
    error_weights: Numbers  # from the difference of the two rules
    values: Numbers  # (nodes, components)
    sizes: Numbers  # ‖A(t)‖ / √d, which bounds |r(t)|
    relative_error: Numbers  # of r(t) and its sums against `sizes`, from the solve and rounding
    is_resolved: Numbers  # whether the nodes are close enough for the signals of A
    slices: int
    slice_width: Numbers

    def power(self, omegas: Numbers) -> tuple[Numbers, Numbers]:
        """|∫ r(t) exp(iωt) dt|² within the band, and the quadrature's error of its root."""

        def squared_transform(places: Numbers, terms: Numbers, angles: Numbers) -> Numbers:
            places = places.reshape(-1, len(_NODES))
            sums = at_angles(places, terms.reshape(*places.shape, -1), angles, self.slices)
            return (sums.real**2 + sums.imag**2).sum(1)

        angles = omegas * self.slice_width
        terms, errors = (w[:, None] * self.values for w in (self.weights, self.error_weights))
        error = squared_transform(*without_derivatives((self.places, errors, angles))) ** 0.5
        return squared_transform(self.places, terms, angles), error


def as_gate(
    H: TimeOperatorLike,
    operators: Mapping[str, object],
    times: NumbersLike,
    subspace: Levels | None,
    kets: NumbersLike | None,
) -> Gate:
    """The arguments, converted and checked."""
    H = as_hermitian(as_time_operator(H, "H"), "qd.noise")
    times = as_times(times)
    ordered = (times[1:] >= times[:-1]).all() & (times[-1] > times[0]) & (times[-1] < np.inf)
    if not is_traced(times) and not (ordered and np.isfinite(times).all()):
        raise ValueError(f"`times` must rise from a finite start to a finite end, got {times}")
    basis = _levels_as_kets(subspace, H.dims) if kets is None else _as_kets(kets, subspace, H)
    overlaps = without_derivatives(basis.conj().T @ basis)
    orthonormal = abs(overlaps - np.eye(len(overlaps))).max() < 1e-5
    if not is_traced(orthonormal) and not orthonormal:
        raise ValueError("`kets` must be normalised and orthogonal to each other")
    status = worst_failed({Status.BAD_TIMES: ordered, Status.BAD_STATE: orthonormal})
    converted = {name: as_like(A, name, H) for name, A in operators.items()}
    return Gate(H, converted, times[0], times[-1] - times[0], basis, status)


def _as_kets(kets: NumbersLike, subspace: Levels | None, H: TimeOperator) -> Numbers:
    if subspace is not None:
        raise ValueError("give `subspace` or `kets`, not both")
    basis, n = as_numbers(kets, "kets"), H.shape[0]
    if basis.ndim not in (1, 2) or len(basis) != n or basis.size == 0:
        raise ValueError(f"`kets` must have shape ({n},) or ({n}, d), got {basis.shape}")
    return basis.reshape(n, -1)


def _levels_as_kets(subspace: Levels | None, dims: tuple[int, ...]) -> np.ndarray:
    n = math.prod(dims)
    if subspace is None:
        if max(dims) > 2:
            raise ValueError(
                f"which levels of dims {dims} the gate acts on is not clear. List them as "
                f"`subspace`, such as [0, 1], or range({n}) for all"
            )
        return np.eye(n)

    def index(level: int | Sequence[int]) -> int:
        if np.ndim(level) == 0:
            return as_integer(level, "subspace", below=n)
        if np.shape(level) != (len(dims),):
            raise ValueError(f"a label in `subspace` needs a level for each of {dims}, got {level}")
        pairs = zip(np.asarray(level), dims, strict=True)
        label = [as_integer(k, "subspace", below=size) for k, size in pairs]
        return int(np.ravel_multi_index(label, dims))

    levels = [index(level) for level in subspace] if np.iterable(subspace) else []
    if not levels or len(set(levels)) < len(levels):
        raise ValueError(f"`subspace` must be a list of different levels, got {subspace}")
    return np.eye(n)[:, levels]


def responses(gate: Gate, slices: int, tol: Numbers) -> tuple[list[Response], Result, Numbers]:
    """The response to each operator, the solve behind them, and their status."""
    breaks = _breaks(gate, slices)
    xp = namespace(breaks)
    lower, widths = breaks[:-1, None], xp.diff(breaks)[:, None]
    (n, d), panels = gate.kets.shape, len(widths)
    numbers = panels * (40 * n * n + 300 * (2 * n + d) * d)
    require_memory({f"the response of {n} levels on {slices} slices": numbers})

    # Neighbouring panels share the node between them, so the solve saves it once.
    times = xp.append((lower + widths * _NODES[:-1]).ravel(), breaks[-1])
    nodes = (6 * np.arange(panels)[:, None] + np.arange(7)).ravel()
    solve_tol = namespace(tol).clip(1e-3 * tol, 1e-11, 1e-8) if is_double() else None
    solved = propagator(gate.H, times, tol=solve_tol)
    assert solved.states is not None
    U, solve_error, solve_status = fetched((solved.states, solved.error, solved.status))

    # A signal may jump at a panel's end, so it is read just inside.
    margin = 8 * roundoff() * without_derivatives(abs(breaks).max())
    inward = without_derivatives(xp.minimum(margin, widths / 2)) * np.array([1, 0, 0, 0, 0, 0, -1])
    inside = times[nodes] + inward.ravel()
    places = (times[nodes] - gate.start) * (slices / gate.duration) - slices / 2
    # Across a jump that no edge announces, the error can be twice the difference of the rules.
    weights = (widths * _KRONROD).ravel(), (2 * widths * (_KRONROD - _LOBATTO)).ravel()
    # Each column of U errs by `solve_error`, and U†AUP has n columns on the left, d on the right.
    relative_error = (n**0.5 + d**0.5) * solve_error + ACCURACY + 16 * roundoff()

    # The solve's error is counted in that, so only its other findings stand.
    counted = solve_status == Status.INACCURATE
    status = in_sequence(gate.status, namespace(counted).where(counted, 0, solve_status))
    found = []
    for name, operator in gate.operators.items():
        A, time_scales = _at_times(operator, inside, gate.duration)
        status = in_sequence(status, _operator_status(without_derivatives(A), name))
        sizes = without_derivatives((abs(A) ** 2).sum((-2, -1)) / d) ** 0.5
        values = _components(U[nodes], A, gate.kets)
        is_resolved = (xp.repeat(widths, len(_NODES)) <= _MOST_TIME_SCALES * time_scales).all()
        accuracy = sizes, relative_error, is_resolved
        found.append(Response(places, *weights, values, *accuracy, slices, gate.duration / slices))
    return found, solved, status


def _breaks(gate: Gate, slices: int) -> Numbers:
    """The ends of the panels: an even grid, and the edges of all signals."""
    start, end = gate.start, gate.start + gate.duration
    fractions = np.concatenate([[0.0], (np.arange(slices) + OFFSET) / slices, [1.0]])
    even = start + gate.duration * fractions
    terms = [term for x in (gate.H, *gate.operators.values()) for term in x._terms]
    listed = [e.times for signal, _ in terms if signal is not None for e in signal.edge_sets()]
    # The controls of one pulse share their edges.
    edges = {id(times): fetched(times) for times in listed}
    xp = namespace(even, edges)
    clipped = [xp.where(x >= end, end, xp.where(x > start, x, start)) for x in edges.values()]
    breaks = xp.concatenate([even, *clipped])
    return np.unique(breaks) if xp is np else jnp.sort(breaks)


def _at_times(A: TimeOperator, times: Numbers, duration: Numbers) -> tuple[Numbers, Numbers]:
    """A(t) at each time, or one matrix if it is constant, and the time scale of its signals."""
    total: Numbers = 0
    shortest: Numbers = np.inf
    for signal, operator in A._terms:
        matrix = operator.to_dense() if is_traced(operator) else np.asarray(operator)
        if signal is not None:
            values, scales = fetched(_read(signal, times, duration))
            matrix = values[:, None, None] * matrix
            shortest = namespace(shortest, scales).minimum(shortest, scales)
        total = total + matrix
    return total, shortest


@compiled
def _read(signal: Signal, times: Array, duration: Array) -> tuple[Array, Array]:
    """A signal's values and its time scales."""

    def time_scale(t: Array) -> Array:
        pieces = (jnp.searchsorted(edges.times, t, side="right") for edges in signal.edge_sets())
        return jnp.asarray(signal.restricted(pieces).time_scale(t, duration), t.dtype)

    return signal(times), without_derivatives(jax.vmap(time_scale)(times))


def _operator_status(A: Numbers, name: str) -> Numbers:
    finite = namespace(A).isfinite(A).all()
    hermitian = ~(abs(A - A.conj().swapaxes(-1, -2)).max() > 1e-5 * abs(A).max())
    if not is_traced(A) and not (finite and hermitian):
        raise ValueError(f"`{name}` must be {'Hermitian' if finite else 'finite'}")
    return worst_failed({Status.BAD_OPERATOR: finite, Status.NOT_HERMITIAN: hermitian})


def _components(U: Numbers, A: Numbers, kets: Numbers) -> Numbers:
    """r(t), with a row for each time."""
    xp, (n, d) = namespace(U, A, kets), kets.shape
    columns = U.conj().swapaxes(1, 2) @ (A @ (U @ kets))  # U†AUP
    block = kets.conj().T @ columns
    traceless = block - xp.trace(block, axis1=1, axis2=2)[:, None, None] * (np.eye(d) / d)
    # A Hermitian matrix has the norm of the real matrix Re + Im.
    parts = [(traceless.real + traceless.imag) / math.sqrt(d + 1)]
    if d < n:
        leakage = (columns - kets @ block) / math.sqrt(d)
        parts += [leakage.real, leakage.imag]
    return xp.concatenate([part.reshape(len(U), -1) for part in parts], axis=1)


def finished(
    values: list[Numbers], error: Numbers, tol: Numbers, status: Numbers
) -> tuple[list[Array], Array, Array, Array]:
    """An outcome's values, error, status and tol as JAX's arrays. Values that failed are NaN."""
    checks = {
        Status.INACCURATE: error <= tol,
        Status.NOT_FINITE: all_finite(values),
        Status.BAD_OPTION: (tol > 0) & (tol < np.inf),
    }
    status = in_sequence(status, worst_failed(checks)).astype(np.int32)
    mask = namespace(status).where(has_failed(status), np.nan, 1.0)
    values = [x * mask for x in values]
    if is_traced(status):
        status = marked(status)
        values = tied(values, status)
    return [as_real(x) for x in values], as_real(error), jax.device_put(status), as_real(tol)


def refined(attempt: Callable[[int], Found], slices: int | None, first: int) -> Found:
    """The outcome on the given `slices`. Without them, a plain call adds slices to meet `tol`."""
    count = first if slices is None else as_integer(slices, "slices", least=1)
    outcome = attempt(count)
    if is_traced(outcome):
        return outcome
    while slices is None and count < MOST_SLICES and float(outcome.error) > float(outcome.tol):
        count = min(4 * count, MOST_SLICES)
        outcome = attempt(count)
    return outcome.check()
