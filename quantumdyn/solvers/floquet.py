"""Floquet quasienergies and modes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import all_true, as_numbers
from .._precision import is_double, roundoff
from ..errors import Status, worse
from ..linalg.elementary import phase_factor
from ..linalg.spectral import eigh, matmul, with_fixed_phases
from ..methods import Method
from ..operators.driven import TimeOperator, as_time_operator
from ..signals.base import Signal, Sum
from ..signals.checks import positive
from .arguments import MAX_STEPS, Observables, Options, as_hermitian, as_options, worst_failed
from .calling import compiled, run_compiled
from .marks import marked
from .problem import replace
from .result import Outcome
from .schrodinger import evolve_kets
from .verdicts import spoil


class Floquet(Outcome):
    """What `floquet` returns.

    Attributes:
        quasienergies: `(n,)` values from -π/period to π/period, lowest first.
        modes: The periodic modes as columns: `(n, n)` at t = 0, or `(times, n, n)`.
        error: That of the propagator's columns. A quasienergy is off by about this over the period.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    quasienergies: Array
    modes: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"modes {self.modes.shape}"


def floquet(
    H: Any,
    period: Any,
    *,
    times: Any = None,
    tol: Any = None,
    method: Method | None = None,
    max_steps: int = MAX_STEPS,
) -> Floquet:
    """The solutions exp(-iεt) · mode(t) of a Hermitian `H` whose part from 0 to `period` repeats.

    At t = 0 each mode's largest element is real and positive.

    Args:
        H: A Hermitian operator, constant or not.
        period: The length of the part that repeats. A tone that goes on must repeat in it.
        times: When to give the modes, in any order and any period. The default is t = 0 alone.
        tol: The largest error of each column of the propagator over one period.

    The other options are those of `sesolve`.

    Examples:
        >>> H = qd.sigmaz() / 2 + qd.signals.Cosine(0.01, 1.0) * qd.sigmax()
        >>> low, high = qd.floquet(H, 6.283185307179586).quasienergies
        >>> print(f"{1 - (high - low):.4f}")
        0.0100
    """
    H = as_hermitian(as_time_operator(H, "H"), "floquet")
    moments = np.zeros(0) if times is None else as_numbers(times, "times", real=True, ndim=1)
    options = as_options([0.0], tol, method, times is not None, max_steps)
    return run_compiled(_solve, H, positive(period, "period"), moments, options)


@compiled
def _solve(H: TimeOperator, period: Array, times: Array, options: Options) -> Floquet:
    within = times - jnp.floor(lax.stop_gradient(times / period)) * period
    within = jnp.where(within < 0, 0, jnp.where(within > period, period, within))
    order = jnp.argsort(within)
    saves = jnp.concatenate([jnp.zeros(1, period.dtype), within[order], period[None]])
    result = evolve_kets(H, None, Observables(), replace(options, times=saves))

    vectors = with_fixed_phases(_eigenvectors(result.final))
    energies = -jnp.angle((vectors.conj() * matmul(result.final, vectors)).sum(0)) / period
    ranks = jnp.argsort(energies)
    energies, modes = energies[ranks], vectors[:, ranks]
    if result.states is not None:
        propagators = result.states[1:-1][jnp.argsort(order)]
        modes = matmul(propagators, modes) * phase_factor(within[:, None] * energies[None])[:, None]
    signals = [signal for signal, _ in H._terms if signal is not None]
    repeats = all_true(_repeats(x, period) for x in lax.stop_gradient(signals))
    status = worse(result.status, worst_failed({Status.NOT_PERIODIC: repeats}))
    energies, modes = spoil(status[None], (energies, modes))
    return Floquet(energies, modes, result.error, marked(status), options.tol, _seen=result._seen)


def _repeats(signal: Signal, period: Array) -> Array:
    """False if it holds a tone that outlasts the period, and that does not repeat after it.

    A kick dies away and a ramp grows, and both are meant to start again. A tone swings as widely
    after a million periods as after ten thousand. One under a long gate swings up and down for a
    while, with a fair part of the signal's size.
    """
    if isinstance(signal, Sum):
        return all_true(_repeats(operand, period) for operand in signal.operands)
    scattered = np.sort(1 + np.arange(1, 33) * (np.sqrt(5) - 1) / 2 % 1)
    periods = np.multiply.outer([2, 16, 256, 1e4, 1e6], scattered)
    periods = np.concatenate([periods, periods[:2] + 1, scattered[None] - 1])
    values = signal(lax.stop_gradient(period) * periods)
    later, following, first = values[:5], values[5:7], values[7]
    swings = jnp.abs(later - later.mean(1, keepdims=True)).max(1)
    mismatches = jnp.abs(following - later[:2]) - 64 * roundoff() * jnp.abs(later[:2]).max()
    allowed = 1e-7 if is_double() else 2e-3

    never_ends = (swings[3] > 0) & (swings[3] < 3 * swings[4]) & (swings[4] < 3 * swings[3])
    is_wrong = never_ends & (mismatches[1].max() > allowed * swings[3])
    oscillates = jnp.abs(jnp.diff(later)).sum(1) > 5 * swings
    lasts = (oscillates & (swings > 0.1 * jnp.abs(first).max())).any()
    # By the median, since the end of a gate may fall among the samples.
    is_wrong |= lasts & (jnp.median(mismatches, 1).min() > 1e-3 * swings[:2].max())
    return ~is_wrong


def _eigenvectors(unitary: Array) -> Array:
    """By a Cayley transform to a Hermitian matrix, so that they are orthonormal on any device."""
    frozen, eye = lax.stop_gradient(unitary), jnp.eye(len(unitary), dtype=unitary.dtype)
    angles = jnp.arccos(jnp.linalg.eigvalsh((frozen + frozen.conj().T) / 2).clip(-1, 1))
    # Every eigenvalue has one of these angles, so the transform's pole goes in their widest gap.
    angles = jnp.sort(jnp.concatenate([angles, -angles]))
    gaps = jnp.diff(angles, append=angles[:1] + 2 * np.pi)
    widest = jnp.argmax(gaps)
    turned = unitary * phase_factor(-angles[widest] - gaps[widest] / 2)
    cayley = 1j * jnp.linalg.solve(eye - turned, eye + turned)
    return eigh((cayley + cayley.conj().T) / 2)[1]
