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
    """False if it holds a tone that goes on for ever, and that does not repeat after the period.

    A kick dies away and a ramp grows, and both are meant to start again. So a tone is what swings
    as widely after a million periods as after ten thousand.
    """
    if isinstance(signal, Sum):
        return all_true(_repeats(operand, period) for operand in signal.operands)
    scattered = 1 + np.arange(1, 33) * (np.sqrt(5) - 1) / 2 % 1
    periods = np.stack([16 * scattered, 16 * scattered + 1, 1e4 * scattered, 1e6 * scattered])
    early, following, late, latest = signal(lax.stop_gradient(period) * periods)
    swing, later_swing = (jnp.abs(x - x.mean()).max() for x in (late, latest))
    goes_on = (swing > 0) & (swing < 3 * later_swing) & (later_swing < 3 * swing)
    mismatch = jnp.abs(following - early).max() - 64 * roundoff() * jnp.abs(early).max()
    return ~(goes_on & (mismatch > (1e-7 if is_double() else 2e-3) * swing))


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
