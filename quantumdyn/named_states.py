"""Cat, squeezed, spin-coherent and entangled kets, from the closed forms of their amplitudes."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._arrays import as_finite, as_integer, is_traced, namespace, numpy_rules
from ._precision import complex_dtype
from ._staging import LARGEST_CONSTANT, as_jax, is_staging
from .devices.resources import require_memory
from .linalg.either import norm, scaled_powers
from .operators.library import levels_of_spin
from .operators.tails import coherent_tail, if_it_fits, log_factorials, squeezed_tail
from .states import coherent_amplitudes

_BELL = {"phi+": (1, 0, 0, 1), "phi-": (1, 0, 0, -1), "psi+": (0, 1, 1, 0), "psi-": (0, 1, -1, 0)}


@numpy_rules()
def cat(n: int, alpha: ArrayLike, parity: int = 1, *, exact_cut: bool = False) -> Array:
    """The cat state |α⟩ + parity · |-α⟩, cut to `n` levels and normalised.

    `parity` is 1 or -1. At α = 0 these are the levels 0 and 1. One that does not fit is treated as
    in `coherent`.

    Returns:
        An `(n,)` ket.

    Examples:
        >>> print(f"{qd.expect(qd.parity(30), qd.cat(30, 2.0, -1)):.4f}")
        -1.0000
    """
    if is_traced(parity) or parity not in (1, -1):
        raise ValueError(f"`parity` must be 1 for the even cat or -1 for the odd one, got {parity}")
    n, alpha = as_integer(n, "n", least=1 if parity == 1 else 2), as_finite(alpha, "alpha")
    xp, levels = namespace(alpha), np.arange(n)
    ket = coherent_amplitudes(n, alpha) * (levels % 2 == 0)
    if parity == -1:
        # αᵏ/√k! is α/√k times the amplitude below it. Of α only the phase counts.
        safe = xp.where(alpha == 0, 1, alpha)
        ket = xp.concatenate([np.zeros(1), ket[:-1] / np.sqrt(levels[1:])]) * (safe / abs(safe))
    ket = ket / norm(ket)
    return as_jax(ket if exact_cut else if_it_fits(ket, n, coherent_tail, alpha, "the cat state"))


@numpy_rules()
def squeezed(n: int, z: ArrayLike, *, exact_cut: bool = False) -> Array:
    """The squeezed vacuum exp((z*a² - za†²)/2)|0⟩, cut to `n` levels and normalised.

    A real z > 0 narrows `position` by exp(-z). One that does not fit is treated as in `coherent`.

    Returns:
        An `(n,)` ket.

    Examples:
        >>> print(f"{qd.variance(qd.position(60), qd.squeezed(60, 0.5)):.4f}")
        0.1839
    """
    n, z = as_integer(n, "n", least=1), as_finite(z, "z")
    require_memory({f"a ket of {n} levels": 12 * n})
    xp, square = namespace(z), (z * z.conj()).real
    # tanh r / r, by its series where r = |z| has no derivative.
    is_small = square < 1e-8
    r = xp.sqrt(xp.where(is_small, 1, square))
    ratio = -z * xp.where(is_small, 1 - square / 3, xp.tanh(r) / r)
    # Each even amplitude is the one before times that ratio and √((k - 1)/k).
    steps = ratio * np.sqrt(1 - 1 / np.arange(2, n, 2))
    even = xp.cumprod(xp.concatenate([np.ones(1), steps]))
    ket = even.repeat(2)[:n] * (np.arange(n) % 2 == 0) / norm(even)
    return as_jax(ket if exact_cut else if_it_fits(ket, n, squeezed_tail, z, "the squeezed vacuum"))


@numpy_rules()
def spin_coherent(j: float, theta: ArrayLike, phi: ArrayLike) -> Array:
    """The state of a spin `j` that points along the polar angle `theta` and the azimuth `phi`.

    Level k, which has m = j - k, has the amplitude √C(2j, k) cos²ʲ⁻ᵏ(θ/2) sinᵏ(θ/2) exp(ikφ).

    Returns:
        A `(2j + 1,)` ket.

    Examples:
        >>> print(f"{qd.expect(qd.jmat(500, 'x'), qd.spin_coherent(500, np.pi / 2, 0)):.4f}")
        500.0000
    """
    n = levels_of_spin(j)
    theta, phi = as_finite(theta, "theta", real=True), as_finite(phi, "phi", real=True)
    xp, levels, logs = namespace(theta, phi), np.arange(n), log_factorials(n)
    up, log_up = scaled_powers(xp.cos(theta / 2), levels[::-1])
    down, log_down = scaled_powers(xp.sin(theta / 2), levels)
    sizes = up * down * xp.exp((logs[-1] - logs - logs[::-1]) / 2 + log_up + log_down)
    return as_jax(sizes / norm(sizes) * xp.exp(1j * levels * phi))


def bell(which: Literal["phi+", "phi-", "psi+", "psi-"] = "phi+") -> Array:
    """A Bell state of two qubits: Φ± = (|00⟩ ± |11⟩)/√2, or Ψ± = (|01⟩ ± |10⟩)/√2.

    Returns:
        A `(4,)` ket.

    Examples:
        >>> print(f"{qd.concurrence(qd.bell('psi-')):.4f}")
        1.0000
    """
    if which not in _BELL:
        raise ValueError(f"`which` must be one of {list(_BELL)}, got {which!r}")
    return as_jax(np.array(_BELL[which]) / np.sqrt(2))


def ghz(qubits: int) -> Array:
    """The GHZ state (|0…0⟩ + |1…1⟩)/√2 of so many qubits.

    Returns:
        A `(2**qubits,)` ket.

    Examples:
        >>> print(f"{qd.mutual_information(qd.ghz(10), 0, 9, (2,) * 10, base=2):.4f}")
        1.0000
    """
    size = 2 ** as_integer(qubits, "qubits", least=1)
    require_memory({f"a ket of {qubits} qubits": 3 * size})
    if size > LARGEST_CONSTANT and is_staging():
        return jnp.zeros(size, complex_dtype()).at[:: size - 1].set(0.5**0.5)
    ket = np.zeros(size, complex_dtype())
    ket[:: size - 1] = 0.5**0.5
    return as_jax(ket)
