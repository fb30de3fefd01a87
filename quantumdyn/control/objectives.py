"""Terms of a loss. Each is a plain function that gives a number, so they add and scale."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_numbers, is_traced
from .._hints import tracing_users_code
from .._precision import default_tol, real_dtype
from ..devices.meshes import map_over, traced_devices
from ..measures.distances import fidelity
from ..parallel.axes import Axes
from ..solvers.result import Result
from ..states import ket_or_dm
from .channels import channel_infidelity
from .pulse import Pulse
from .subspaces import Levels, as_levels, as_subspace, dims_of
from .targets import as_array, as_target, is_a_channel, is_a_density_matrix, require_qubits
from .virtual_z import best_phases


def _square(x: Array) -> Array:
    """|x|², which unlike `abs` is smooth at zero."""
    return (x * x.conj()).real


def _kind(x: Any) -> str | None:
    return x._kind if isinstance(x, Result) else None


def _require_states(x: Any, name: str) -> None:
    if _kind(x) == "channel":
        raise ValueError(f"`{name}` must hold states, got the propagator of a master equation")


def state_infidelity(state: Any, target: Any, *, subspace: Levels | None = None) -> Array:
    """1 - |⟨target|state⟩|², averaged over columns. A result stands for its final state.

    For a result of `mesolve` it is 1 - `qd.fidelity`, with a ket or a density matrix as `target`.
    A `target` with fewer levels is put on the `subspace`, as in `gate_infidelity`.

    Returns:
        One number, for `(n,)` kets or the columns of `(n, k)` arrays.

    Examples:
        >>> result = qd.sesolve(qd.sigmax(), [1, 0], [0, np.pi / 3])
        >>> print(f"{qd.control.state_infidelity(result, qd.basis(2, 1)):.4f}")  # cos² t
        0.2500
    """
    _require_states(state, "state")
    if "density" in (_kind(state), _kind(target)):
        wanted = ket_or_dm(target.final if isinstance(target, Result) else target, "target")
        if wanted.ndim == 1:
            wanted = as_target(target).ravel()
        found = as_array(state, "state")
        wanted = _placed(wanted, wanted.ndim, len(found), subspace, state, target)
        return 1 - fidelity(found, wanted)
    for name, x in (("state", state), ("target", target)):
        if is_a_density_matrix(x):
            raise ValueError(
                f"`{name}` is a density matrix, and a bare array is read as columns of kets. Pass "
                "the result of `qd.mesolve` itself, or use `1 - qd.fidelity(state, target)`"
            )
    found, wanted = (x.reshape(len(x), -1) for x in (as_array(state, "state"), as_target(target)))
    wanted = _placed(wanted, 1, len(found), subspace, state, target)
    if found.shape != wanted.shape:
        raise ValueError(
            f"`target` must have the shape of `state`, {found.shape}, got {wanted.shape}. For a "
            "density matrix or several times, pass the result itself and not one of its arrays"
        )
    return 1 - _square((wanted.conj() * found).sum(0)).mean()


def _placed(
    wanted: Array, axes: int, size: int, subspace: Levels | None, state: Any, target: Any
) -> Array:
    """The target's array, with its first `axes` widened to the `size` levels of the state."""
    count = len(wanted)
    if count > size or (count < size and subspace is None and dims_of(state) is None):
        raise ValueError(
            f"`target` must have the {size} levels of `state`, got shape {wanted.shape}. One with "
            "fewer needs a `subspace`, or a result whose `H` has dims"
        )
    levels = as_subspace(subspace, state, size, target, count)
    if count == size and subspace is None:
        return wanted
    empty = jnp.zeros((size,) * axes + wanted.shape[axes:], wanted.dtype)
    return empty.at[np.ix_(*[levels] * axes)].set(wanted)


def gate_infidelity(
    U: Any, target: Any, *, subspace: Levels | None = None, local_z: bool = False
) -> Array:
    """1 - (tr M†M + |tr M|²) / d(d + 1) with M = target† U: the average infidelity, with leakage.

    Args:
        U: An `(n, n)` propagator, or its `(n, d)` columns from the subspace; or a result of either.
            The result of a propagator with jumps goes to `channel_infidelity`.
        target: The `(d, d)` gate.
        subspace: The levels that `target` acts on, in its order, as indices or as labels such as
            (0, 1). The default is the lowest levels of each factor: `[0, 1, 3, 4]` for a gate on
            two qubits in dims (3, 3). Where that is not clear, it must be given.
        local_z: Allow the best Z rotation of each qubit before the gate and after it.

    Returns:
        A number, which a global phase does not change.

    Examples:
        >>> U = qd.propagator(qd.sigmaz() / 2, [0, np.pi / 2])  # a quarter turn about z
        >>> print(f"{qd.control.gate_infidelity(U, qd.eye(2)):.4f}")  # (2/3) sin²(θ/2)
        0.3333
    """
    if _kind(U) == "channel":
        return channel_infidelity(U, target, subspace=subspace, local_z=local_z)
    if _kind(U) == "density" or is_a_density_matrix(U):
        raise ValueError("`U` must be the result of `qd.propagator`, got that of a density matrix")
    device, gate = U, target
    U, target = as_array(U, "U"), as_target(target)
    d = len(target)
    if dims_of(device) is None and is_a_channel(device, d if subspace is None else None):
        raise ValueError(
            "`U` is the propagator of a master equation, and a bare array is read as one of kets. "
            "Pass the result of `qd.propagator` itself, or use `channel_infidelity`"
        )
    if target.shape != (d, d) or U.ndim != 2 or len(U) < d or U.shape[1] not in (d, len(U)):
        raise ValueError(
            f"`target` must be (d, d) and `U` (n, n) or (n, d), got {target.shape} and {U.shape}"
        )
    levels = as_subspace(subspace, device, len(U), gate, d)
    if subspace is None and U.shape[1] < len(U) and levels[-1] >= d:
        U = _from_the_subspace(device, U, levels)
    block = (U[:, levels] if U.shape[1] == len(U) else U)[levels]
    terms = (target.conj() * block).ravel()
    if local_z:
        require_qubits(d)
        terms = terms * best_phases(terms)
    return 1 - (_square(block).sum() + _square(terms.sum())) / (d * (d + 1))


def _from_the_subspace(result: Any, columns: Array, levels: np.ndarray) -> Array:
    """The final columns, unless they began as `np.eye(n, d)`, the first levels, by mistake."""
    if result.states is None:
        return columns
    mistaken = (jnp.abs(result.states[0] - np.eye(len(columns), len(levels))) < 1e-4).all()
    if not is_traced(mistaken) and mistaken:
        raise ValueError(
            f"the solve began from the first {len(levels)} levels, but `target` acts on "
            f"{levels.tolist()}. Begin from `np.eye({len(columns)})[:, {levels.tolist()}]`, or "
            "give `subspace`"
        )
    return columns * jnp.where(mistaken, np.nan, 1).astype(columns.dtype)


def _observed(result: Result, name: Any) -> Array:
    if name not in result.expect:
        raise ValueError(
            f"`name` must be among the observables {list(result.expect)}, got {name!r}"
        )
    return result.expect[name]


def observable_error(result: Result, name: Any, target: Any) -> Array:
    """The number |⟨A⟩ - target|² at the last time, for the observable `name`.

    It is averaged over columns.

    Examples:
        >>> result = qd.sesolve(qd.sigmax(), [1, 0], [0, np.pi / 2], observables={"z": qd.sigmaz()})
        >>> print(f"{qd.control.observable_error(result, 'z', 1.0):.4f}")  # ⟨Z⟩ ends at -1
        4.0000
    """
    return _square(_observed(result, name)[-1] - as_numbers(target, "target")).mean()


def _over_time(values: Array, times: Array) -> Array:
    if len(times) < 3:
        raise ValueError(
            f"a running cost needs the times in between, got {len(times)}. Solve at `pulse.edges`"
        )
    return jnp.trapezoid(values.reshape(len(times), -1).mean(1), times) / (times[-1] - times[0])


def time_average(result: Result, name: Any) -> Array:
    """The number (1/T) ∫ ⟨A⟩ dt for the observable `name`, by trapezoids over the save times.

    It is averaged over columns.

    Examples:
        >>> times, seen = np.linspace(0, np.pi, 5), {"n": qd.number(2)}
        >>> result = qd.sesolve(qd.sigmax(), [1, 0], times, observables=seen)
        >>> print(f"{qd.control.time_average(result, 'n'):.4f}")  # the mean of sin² t
        0.5000
    """
    return _over_time(_observed(result, name), result.times)


def forbidden_population(result: Result, levels: Levels) -> Array:
    """The population of `levels`, averaged as in `time_average`. It needs the saved states.

    Each level is an index of the whole space, or a label such as (2, 0).

    Returns:
        The number (1/T) ∫ Σ_k P_k(t) dt, for the populations P_k of those levels.

    Examples:
        >>> result = qd.sesolve(qd.sigmax(), [1, 0], np.linspace(0, np.pi, 5))
        >>> print(f"{qd.control.forbidden_population(result, [1]):.4f}")  # the mean of sin² t
        0.5000
    """
    if result.states is None:
        raise ValueError("`result` has no states. Save them, or use `time_average` of a projector")
    if not isinstance(result, Result):
        raise ValueError("`result` holds trajectories. Use `time_average` of a projector")
    _require_states(result, "result")
    chosen = as_levels(levels, "levels", np.shape(result.states)[1], dims_of(result))
    if _kind(result) == "density":
        return _over_time(result.states[:, chosen, chosen].real.sum(1), result.times)
    return _over_time(_square(result.states[:, chosen]).sum(1), result.times)


def power(pulse: Pulse) -> Array:
    """The number Σ ∫ u² dt, summed over the pulse's commands u.

    Examples:
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 10.0)
        >>> print(f"{qd.control.power(pulse):.1f}")  # (1 + 4) · 5
        25.0
    """
    return jnp.square(pulse.commands).sum() * (pulse.duration / pulse.slices)


def roughness(pulse: Pulse) -> Array:
    """The number Σ ∫ (du/dt)² dt over the pulse's commands u, as Σ (u[k + 1] - u[k])² / Δt.

    Examples:
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 10.0)
        >>> print(f"{qd.control.roughness(pulse):.1f}")  # a step of 1, between slices of width 5
        0.2
    """
    return jnp.square(jnp.diff(pulse.commands, axis=0)).sum() / (pulse.duration / pulse.slices)


def _members(fn: Callable[..., Any], axes: Mapping[Any, Any], devices: Any) -> Array:
    grid = Axes(axes)
    points = grid.points(np.arange(grid.size))
    with tracing_users_code("a value of the ensemble"):
        values = map_over(jax.vmap(lambda point: fn(**point)), points, traced_devices(devices))
    if getattr(values, "shape", None) != (grid.size,):
        raise ValueError("`fn` must return one number for each member of the ensemble")
    return values.reshape(grid.shape)


def mean_over(
    fn: Callable[..., Any], axes: Mapping[Any, Any], *, weights: Any = None, devices: Any = None
) -> Array:
    """The mean of `fn` over an ensemble, given like a sweep's axes, with `weights` of its shape.

    `devices` share the members. The default is those of `optimize`, and outside it one.

    Returns:
        The number Σ w fn / Σ w, for the weights w and an `fn` that gives a number for each member.

    Examples:
        >>> ensemble = {"detuning": [-1.0, 0.0, 2.0]}
        >>> mean = qd.control.mean_over(lambda detuning: detuning**2, ensemble, weights=[1, 2, 1])
        >>> print(f"{mean:.2f}")
        1.25
    """
    values = _members(fn, axes, devices)
    if weights is None:
        return values.mean()
    weights = as_numbers(weights, "weights", real=True)
    if weights.shape != values.shape:
        raise ValueError(f"`weights` must have shape {values.shape}, got {weights.shape}")
    if not is_traced(weights) and not ((weights >= 0).all() and weights.sum() > 0):
        raise ValueError("`weights` must not be negative, nor all zero")
    return (values * jnp.asarray(weights / weights.sum(), real_dtype())).sum()


def worst_over(
    fn: Callable[..., Any],
    axes: Mapping[Any, Any],
    *,
    norm: float | None = None,
    devices: Any = None,
) -> Array:
    """The largest value of `fn` over an ensemble, given like a sweep's axes.

    With `norm` = p it is the p-norm of the values: a smooth upper bound, which suits L-BFGS.
    That needs values that are not negative, and is NaN otherwise. `devices` is as for `mean_over`.

    Returns:
        The number max fn, or (Σ fnᵖ)^(1/p), for an `fn` that gives a number for each member.

    Examples:
        >>> ensemble = {"detuning": [-1.0, 0.0, 2.0]}
        >>> print(f"{qd.control.worst_over(lambda detuning: detuning**2, ensemble):.2f}")
        4.00
    """
    values = _members(fn, axes, devices)
    if norm is None:
        return values.max()
    if not norm >= 1:
        raise ValueError(f"`norm` must be at least 1, got {norm}")
    largest = lax.stop_gradient(jnp.abs(values).max())
    # An infidelity may be negative by the solver's error.
    largest = jnp.where(values.min() < -10 * default_tol(), np.nan, largest)
    ratios = jnp.where(largest == 0, 1, jnp.abs(values) / jnp.where(largest == 0, 1, largest))
    return largest * (ratios**norm).sum() ** (1 / norm)
