"""How far two runs of one solve are apart, in the terms of physics."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._precision import precision
from .._programs import bounded_jit
from ..measures.moments import expect
from ..operators.driven import TimeOperator
from ..solvers.result import Result
from .outputs import gaps, ratio, save_times, saved_states, state_distances

# Amplitudes below this share of the largest have no phase to speak of.
_FAINTEST = 0.1

# Times, and a value for each.
Curve = tuple[np.ndarray, np.ndarray]


def differences(result: Result, reference: Result, H: TimeOperator | None) -> dict[str, Curve]:
    """Each is the largest over columns and over the members of a batch."""
    (_, a), (times, b) = saved_states(result), saved_states(reference)
    found = {"state": state_distances(a, b, reference)}
    measures = {"kets": _of_kets, "density": _of_densities, "channel": _of_channels}
    with np.errstate(invalid="ignore"):
        found |= measures[reference._kind](a, b)
    if H is not None:
        found["energy"] = _energies(H, times, a, reference) - _energies(H, times, b, reference)
    curves = {name: (times, _by_time(x, x.ndim > 1)) for name, x in found.items()}
    for name, values in reference.expect.items():
        apart = _by_time(gaps(result.expect[name], values), np.ndim(reference.status))
        curves[f"expect.{name}"] = (save_times(reference), apart)
    return curves


def _by_time(x: np.ndarray, axis: int) -> np.ndarray:
    return np.abs(np.moveaxis(x, int(axis), 0)).reshape(x.shape[axis], -1).max(1)


def _phase_slips(a: np.ndarray, b: np.ndarray, axes: Any) -> np.ndarray:
    """The phase of each element of `a` over that of `b`, and NaN where `b` is faint."""
    bright = np.abs(b) >= _FAINTEST * np.abs(b).max(axes, keepdims=True)
    return np.where(bright, np.angle(a * b.conj()), np.nan)


def _of_kets(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    norm_a, norm_b = (np.linalg.norm(x, axis=2, keepdims=True) for x in (a, b))
    a, b = ratio(a, norm_a), ratio(b, norm_b)
    overlap = (b.conj() * a).sum(2, keepdims=True)
    slips = _phase_slips(a * overlap.conj(), b, 2)
    return {
        # The part of one that is orthogonal to the other keeps its digits, unlike 1 - F.
        "infidelity": np.square(np.abs(a - overlap * b)).sum(2),
        "global_phase": np.angle(overlap),
        "relative_phase": np.fmax.reduce(slips, 2) - np.fmin.reduce(slips, 2),
        "norm": ratio(norm_a - norm_b, np.maximum(norm_b, norm_b[:, :1])),
    }


def _of_densities(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    norm_a, norm_b = (np.linalg.norm(x, axis=(2, 3)) for x in (a, b))
    scale = np.maximum(norm_b, norm_b[:, :1])
    found = {
        "relative_phase": np.fmax.reduce(np.abs(_phase_slips(a, b, (2, 3))), (2, 3)),
        "norm": ratio(norm_a - norm_b, scale),
        "trace": np.trace(a - b, axis1=2, axis2=3),
    }
    are_states = np.isfinite([a, b]).all() and np.abs(b - b.conj().mT).max() <= 1e-6 * scale.max()
    return ({"infidelity": _infidelity(a, b)} if are_states else {}) | found


def _infidelity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def root(rho: np.ndarray) -> np.ndarray:
        weights, vectors = np.linalg.eigh(rho)
        weights = np.maximum(weights, 0)
        return vectors * np.sqrt(ratio(weights, weights.sum(-1, keepdims=True)))[..., None, :]

    return 1 - np.linalg.svdvals(root(a).conj().mT @ root(b)).sum(-1) ** 2


def _of_channels(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    levels = round(a.shape[2] ** 0.5)
    return {"trace": (a - b)[:, :, :: levels + 1].sum(2)}


def _energies(H: TimeOperator, times: np.ndarray, states: np.ndarray, like: Result) -> np.ndarray:
    """`(1, times, columns)` mean energies of the normalised states."""
    with precision("double"):
        values = _expectations(H, times, states[0], like._kind == "density")
    if like._kind == "density":
        return ratio(np.asarray(values), np.trace(states, axis1=2, axis2=3)[..., None])
    return ratio(np.asarray(values), np.square(np.abs(states)).sum(2))


@functools.partial(bounded_jit, static=(3,))
def _expectations(H: TimeOperator, times: Any, states: Any, are_densities: bool) -> jax.Array:
    def at(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        operator, state = H(pair[0]), pair[1]
        if are_densities:
            return jnp.asarray(expect(operator, state))[None]
        return (state.conj() * (operator @ state)).sum(0)

    return jax.lax.map(at, (times, states))
