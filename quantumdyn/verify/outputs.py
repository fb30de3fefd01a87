"""What a user's function returned, as named results and arrays on the host."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..errors import Status, worst_of
from ..parallel.swept import Swept
from ..solvers.result import Outcome, Result
from ..stationary.decay import DecayModes
from ..stationary.eigen import Eigenstates
from ..stationary.floquet import Floquet

# These say how a solve went, and are not its answer.
_DIAGNOSTICS = {"error", "status", "tol", "residual", "times", "delays", "omegas"}
# Their phases, and their basis at a degeneracy, are arbitrary.
_EIGENVECTORS = {
    (Eigenstates, "states"),
    (Floquet, "modes"),
    (DecayModes, "modes"),
    (DecayModes, "left_modes"),
}
_ROUNDINGS_OF_A_ZERO = 100


def _is_whole(node: Any) -> bool:
    return isinstance(node, Outcome | Swept)


def on_host(values: Any) -> Any:
    def fetched(x: Any) -> Any:
        return np.asarray(x) if isinstance(x, jax.Array) and isinstance(x.dtype, np.dtype) else x

    return jax.tree.map(fetched, values)


def named_outputs(values: Any, prefix: str = "") -> dict[str, Any]:
    """Each `Result` and each array of numbers, by its place, with dots between levels."""
    named: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(values, is_leaf=_is_whole):
        name = joined(prefix, jax.tree_util.keystr(path, simple=True, separator="."))
        if isinstance(node, Swept):
            named |= named_outputs(node.values, name)
        elif isinstance(node, Result) and eqx.is_array(node.final):
            named[name] = node
            named |= named_outputs(_answers(node, Result), name)
        elif isinstance(node, Outcome):
            named |= named_outputs(_answers(node, Outcome), name)
        elif eqx.is_array_like(node) and isinstance(
            getattr(node, "dtype", np.dtype(int)), np.dtype
        ):
            named[name or "value"] = node
    return named


def _answers(outcome: Outcome, base: type[Outcome]) -> dict[str, Any]:
    """The values that an outcome has beyond those of its `base`."""
    skipped = _DIAGNOSTICS | {field.name for field in dataclasses.fields(base)}
    names = [field.name for field in dataclasses.fields(outcome) if field.name not in skipped]
    return {
        name: getattr(outcome, name)
        for name in names
        if not name.startswith("_")
        and (type(outcome), name) not in _EIGENVECTORS
        # The tensors of a matrix product state are as arbitrary.
        and not hasattr(getattr(outcome, name), "tensors")
    }


def outcomes(values: Any) -> list[Any]:
    """Everything among the values that has a status."""
    found = [node for node in jax.tree.leaves(values, is_leaf=_is_whole) if _is_whole(node)]
    return found + [x for node in found if isinstance(node, Swept) for x in outcomes(node.values)]


def worst_status(solves: list[Any]) -> Status:
    return Status(int(worst_of(*(np.asarray(x.status) for x in solves))))


def joined(prefix: str, name: Any) -> str:
    return ".".join(part for part in (prefix, str(name)) if part)


def saved_states(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """The times that have states, and those as `(members, times, n, k)` in double precision."""
    batch, times = np.ndim(result.status), save_times(result)
    states = np.asarray(result.final if result.states is None else result.states, complex)
    times = times[-1:] if result.states is None else times
    return times, states.reshape(np.size(result.status), len(times), result.final.shape[batch], -1)


def save_times(result: Any) -> np.ndarray:
    """Of a batch whose members differ in them, the latest."""
    return np.asarray(result.times, float).reshape(-1, result.times.shape[-1]).max(0)


def state_norms(states: np.ndarray, result: Result) -> np.ndarray:
    """`(members, times, columns)` norms of `saved_states`. A density matrix is one column."""
    norms = np.linalg.norm(states, axis=2)
    return np.linalg.norm(norms, axis=2, keepdims=True) if result._kind == "density" else norms


def state_distances(a: np.ndarray, b: np.ndarray, result: Result) -> np.ndarray:
    """For each time, the largest distance relative to the first or the present norm of `b`."""
    norms = state_norms(b, result)
    return ratio(state_norms(a - b, result), np.maximum(norms, norms[:, :1])).max((0, 2))


def ratio(a: Any, b: Any) -> np.ndarray:
    """a/b, which is zero where `a` is."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(a == 0, 0, np.divide(a, b))


def gaps(a: Any, b: Any) -> np.ndarray:
    """|a - b|, which is zero where both are the same infinity."""
    a, b = np.asarray(a, complex), np.asarray(b, complex)
    with np.errstate(invalid="ignore"):
        return np.where(a == b, 0, np.abs(a - b))


def observable_scales(result: Result) -> dict[Any, float]:
    """Each one's largest value, but for those that are only rounding beside the others."""
    sizes = {name: largest_finite(values) for name, values in result.expect.items()}
    least = _ROUNDINGS_OF_A_ZERO * np.finfo(result.error.dtype).eps * max(sizes.values(), default=0)
    return {name: size for name, size in sizes.items() if size > least}


def vanishing(result: Result, prefix: str) -> list[str]:
    scales = observable_scales(result)
    return [joined(prefix, f"expect.{name}") for name in result.expect if name not in scales]


def largest_finite(x: Any) -> float:
    sizes = np.abs(np.asarray(x, complex))
    return float(sizes[np.isfinite(sizes)].max(initial=0))
