"""The Lindblad master equation."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced
from .._precision import complex_dtype, roundoff
from ..devices.resources import require_memory
from ..errors import Status
from ..linalg import planes
from ..linalg.split import Split
from ..methods import Method
from ..operators.constant import Operator, common_dims
from ..operators.driven import TimeOperator, as_time_operator
from ..operators.explicit import Sparse
from ..operators.kernel import Entries
from ..operators.superoperator import pack, pack_general, plane_shape, unpack
from ..operators.symmetry import acts_hermitian
from ..states import require_dims, state_array
from .arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_observables,
    as_options,
    worst_failed,
)
from .calling import compiled, run_compiled
from .dissipation import Model, as_jumps
from .prepare import choose_method, prepare
from .primitive import solve
from .problem import Observable, Report, Values, replace
from .result import Result, new_result


def mesolve(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> Result:
    """Evolve dρ/dt = -i(Hρ - ρH†) + Σ rate · (LρL† - L†Lρ/2 - ρL†L/2).

    Args:
        H: An operator, a matrix, or a sum of signal × operator.
        rho0: The state at `times[0]`: a ket, a density matrix, or any other square matrix.
        times: The times to save at, sorted.
        jumps: The operators L, constant or not.
        rates: For each jump a number or a real signal, at least 0. The default is 1.
        observables: Operators by name, whose tr(Aρ) go in `result.expect`.
        tol: The largest Frobenius error of ρ over all `times`, relative to its initial norm.

    The other options are those of `sesolve`. `result.stats["trace_drift"]` is the largest change
    of the trace.

    Example:
        >>> a, n = qd.destroy(2), {"n": qd.number(2)}
        >>> result = qd.mesolve(0 * a, qd.basis(2, 1), [0, 1], [a], rates=[2.0], observables=n)
        >>> print(f"{result.expect['n'][-1]:.4f}", result.ok)
        0.1353 True
    """
    H = as_time_operator(H, "H")
    options = as_options(times, tol, method, save_states, max_steps)
    named, jumps = as_observables(observables, H), as_jumps(jumps, rates, H)
    require_room(H, options)
    model = Model(H, jumps)
    options = options.or_method(choose_method(model.signals))
    return run_compiled(solve_density, model, as_start(rho0, H), named, options)


def require_room(H: TimeOperator, options: Options, *, matrices: int = 1) -> None:
    """Refuse to evolve more density matrices than fit."""
    n = H.shape[0]
    what = f"density matrices of {n} levels. `qd.mcsolve` needs only kets"
    if matrices > 1:
        what = f"{matrices} density matrices of {n} levels, evolved side by side"
    numbers = matrices * n**2
    require_memory({what: 12 * numbers} | options.saved_numbers(2 * numbers))


class Start(eqx.Module):
    """An initial ket or matrix."""

    array: Numbers
    # None where that is not known. Real expectation values then need it checked at run time.
    hermitian: bool | None = eqx.field(static=True)
    asserted: Operator | None = None

    def matrix(self) -> Array:
        array = jnp.asarray(self.array, complex_dtype())
        return array if array.ndim == 2 else array[:, None] * array.conj()[None]

    def columns(self) -> Array:
        """Real planes: the packed Hermitian part, and the other part if there may be one."""
        if self.hermitian:
            return pack(self.matrix())[:, None, None]
        both = pack_general(self.matrix())
        return jnp.stack([both.real, both.imag], axis=1)[:, None]

    def growth(self) -> Array:
        """How many times a channel can raise the norm: at most the trace norm over the norm."""
        if self.array.ndim == 1:
            return jnp.ones((), self.array.real.dtype)
        sizes = planes.column_norms(
            lax.stop_gradient(planes.from_complex(self.matrix()))[..., None]
        )
        sizes /= jnp.maximum(sizes.max(), jnp.finfo(sizes.dtype).tiny)
        ratio = sizes.sum() / jnp.sqrt(jnp.square(sizes).sum())
        return jnp.where(ratio > 1, ratio, 1)


def as_start(rho0: Any, H: TimeOperator, name: str = "rho0") -> Start:
    n = H.shape[0]
    require_dims(rho0, name, H)
    if isinstance(rho0, Operator):
        common_dims(H, rho0, f"`H` and `{name}`")
        if rho0.hermitian:
            return Start(rho0.to_dense(), True, rho0 if rho0._asserted else None)
        rho0 = rho0.to_dense() if is_traced(rho0) else np.asarray(rho0)
    array = state_array(rho0, name)
    if array.shape in ((n,), (n, 1)) and array.shape != (n, n):
        return Start(array.reshape(n), True)
    if array.shape != (n, n):
        raise ValueError(
            f"`{name}` must have shape ({n},) or ({n}, {n}) to match `H`, got {array.shape}"
        )
    if is_traced(array):
        return Start(array, None)
    defect = np.abs(array - array.conj().T).max()
    return Start(array, not defect > 16 * roundoff() * np.abs(array).max())


class Trace(Observable):
    """tr(Aρ) of packed matrices, for a `Sparse` A."""

    def measure(self, y: Array) -> Array:
        rows, columns, values = self.kernel.entries()
        n = self.kernel.size
        y = y.reshape(n**2, 1, *y.shape[2:])
        direct, mirrored = y[columns * n + rows], y[rows * n + columns]
        rho = Split((direct + mirrored) / 2, (direct - mirrored) / 2)
        product = values.bilinear(rho, lambda a, x: (planes.along(a, x) * x).sum((0, 1)))
        return jnp.asarray(product.re) if self.real else jnp.stack(product.parts)


def _trace_of(entries: Entries, size: int, real: bool) -> Trace:
    return Trace(Sparse.of(size, entries), real)


def _evolve(
    model: Model, initial: Array, observables: Observables, options: Options, status: Array
) -> tuple[Values, Report, Array]:
    """The values, with states as `(n², k)`, the report, and the columns' traces at each time."""
    n = model.size
    measured = [_trace_of(a._kernel.entries(), n, a.hermitian) for _, a in observables.terms]
    diagonal = Entries(np.arange(n), np.arange(n), Split(jnp.ones(n, initial.dtype)))
    equation = model.master_equation(jnp.maximum(status, model.status(observables.terms)))
    initial = initial.reshape(*plane_shape(n), -1)
    problem = prepare(equation, initial, [*measured, _trace_of(diagonal, n, True)], options)
    values, report = solve(problem)
    final, states = jax.tree.map(lambda y: y.reshape(*y.shape[:-3], n**2, -1), values[:2])
    return Values(final, states, values.expect[:-1]), report, values.expect[-1]


def _drift(traces: Array) -> dict[str, Array]:
    return {"trace_drift": lax.stop_gradient(jnp.abs(traces - traces[:1]).max())}


def _joined(columns: Array) -> Array:
    """`(..., 1)` as it is, and `(..., 2)` as the first plus i times the second."""
    if columns.shape[-1] == 1:
        return columns[..., 0]
    parts = columns.astype(complex_dtype())
    return parts[..., 0] + 1j * parts[..., 1]


@compiled
def solve_density(model: Model, start: Start, observables: Observables, options: Options) -> Result:
    initial, growth = start.columns(), start.growth()
    real = [start.hermitian is not False and a.hermitian for a in observables.operators]
    symmetric = np.True_ if start.asserted is None else acts_hermitian(start.asserted._kernel)
    if start.hermitian is None and any(real):
        kept, lost = planes.column_norms(lax.stop_gradient(initial)[..., None])[:, 0]
        symmetric = ~(lost > jnp.maximum(options.tol, 64 * roundoff()) * kept)
    status = worst_failed({Status.NOT_HERMITIAN: symmetric})
    tighter = replace(options, tol=options.tol / growth)
    values, report, traces = _evolve(model, initial, observables, tighter, status)

    def matrices(packed: Array) -> Array:
        return unpack(_joined(packed))

    by_column = observables.combine(values.expect, options.times).items()
    expect = {
        name: x[:, 0] if is_real else _joined(x)
        for (name, x), is_real in zip(by_column, real, strict=True)
    }
    states = None if values.states is None else matrices(values.states)
    report = report._replace(error=report.error * growth)
    drift = _drift(_joined(traces))
    return new_result(options, states, matrices(values.final), expect, report, drift, "density")


@compiled
def solve_channel(model: Model, options: Options) -> Result:
    n = model.size
    identity = planes.identity(n**2, 1)[..., 0]
    values, report, traces = _evolve(model, identity, Observables(), options, jnp.int32(0))

    def column_stacked(packed: Array) -> Array:
        plain = packed.reshape(*packed.shape[:-2], n, n, n, n)
        after, before = plain.swapaxes(-4, -3), plain.swapaxes(-2, -1)
        channel = lax.complex(plain + after.swapaxes(-2, -1), after - before) / 2
        return channel.reshape(*packed.shape[:-2], n**2, n**2)

    states = None if values.states is None else column_stacked(values.states)
    final = column_stacked(values.final)
    return new_result(options, states, final, {}, report, _drift(traces), "channel")
