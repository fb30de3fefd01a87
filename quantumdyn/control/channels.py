"""How far a channel is from a gate."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..linalg.spectral import matmul
from ..solvers.result import Result
from .subspaces import Levels, as_subspace
from .targets import as_array, as_target, keeps_states_hermitian, require_qubits
from .virtual_z import best_phases

_ROUNDS_OF_Z = 3


def process_infidelity(
    channel: Any, target: Any, *, subspace: Levels | None = None, local_z: bool = False
) -> Array:
    """1 - tr(S_target† S) / d² on the subspace: one less the process (entanglement) fidelity.

    Args:
        channel: An `(n², n²)` propagator from `qd.propagator` with jumps, or its result.

    The other arguments are those of `gate_infidelity`.

    Returns:
        A number.

    Examples:
        >>> flip = qd.channels.from_kraus([0.8 * qd.eye(2), 0.6 * qd.sigmax()])
        >>> print(f"{qd.control.process_infidelity(flip, qd.eye(2)):.4f}")  # the chance of a flip
        0.3600
    """
    return 1 - _fidelity_and_survival(channel, target, subspace, local_z)[0]


def channel_infidelity(
    channel: Any, target: Any, *, subspace: Levels | None = None, local_z: bool = False
) -> Array:
    """One less the average gate fidelity of a channel, with leakage counted.

    It is `gate_infidelity` for the arguments of `process_infidelity`.

    The number is 1 - (dF + s)/(d + 1), for the process fidelity F, the mean population s that stays
    in the subspace, and its d levels.

    Examples:
        >>> flip = qd.channels.from_kraus([0.8 * qd.eye(2), 0.6 * qd.sigmax()])
        >>> print(f"{qd.control.channel_infidelity(flip, qd.eye(2)):.4f}")  # 2/3 of the flips
        0.2400
    """
    fidelity, survival, d = _fidelity_and_survival(channel, target, subspace, local_z)
    return 1 - (d * fidelity + survival) / (d + 1)


def _fidelity_and_survival(
    channel: Any, target: Any, subspace: Any, local_z: bool
) -> tuple[Array, Array, int]:
    """The process fidelity, the mean population that stays in the subspace, and its size."""
    if isinstance(channel, Result) and channel._kind != "channel":
        raise ValueError("`channel` must be the result of `qd.propagator` with `jumps`")
    if keeps_states_hermitian(channel) is False:
        raise ValueError(
            "`channel` does not keep density matrices Hermitian, so it is no channel. For the "
            "propagator of a closed system, use `gate_infidelity`"
        )
    device, gate = channel, target
    channel, target = as_array(channel, "channel"), as_target(target)
    n, d = math.isqrt(len(channel)), len(target)
    if target.shape != (d, d) or channel.shape != (n**2, n**2) or n < d:
        raise ValueError(
            "`target` must be (d, d) and `channel` (n², n²) with n ≥ d, "
            f"got {target.shape} and {channel.shape}"
        )
    levels = as_subspace(subspace, device, n, gate, d)
    # choi[a, i, b, j] is element (a, b) of what |i⟩⟨j| becomes.
    choi = channel.reshape(n, n, n, n)[jnp.ix_(*[levels] * 4)].transpose(1, 3, 0, 2)
    choi = choi.reshape(d**2, d**2)
    wanted = target.ravel()
    if local_z:
        require_qubits(d)
        wanted = wanted * _best_z(wanted.conj()[:, None] * choi * wanted[None]).conj()
    fidelity = (wanted.conj() * matmul(choi, wanted)).sum().real / d**2
    return fidelity, jnp.trace(choi).real / d, d


def _best_z(form: Array) -> Array:
    """The phases v of Z rotations that make vᵀ form v* largest, by ascent from its top column."""
    form = lax.stop_gradient(form)
    phases = jnp.eye(len(form), dtype=form.dtype)[jnp.argmax(form.diagonal().real)]
    return lax.fori_loop(0, _ROUNDS_OF_Z, lambda _, v: best_phases(matmul(form, v.conj())), phases)
