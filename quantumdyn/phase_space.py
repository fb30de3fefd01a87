"""The Wigner function."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays import as_numbers
from ._programs import bounded_jit
from ._state_checks import as_measured, state_dims
from .devices.resources import require_memory
from .linalg.elementary import phase_factor
from .linalg.spectral import matmul

# Past the last level's turning point by this much, a wave function is below rounding.
_MARGIN = 7.0
_NUMBERS_AT_ONCE = 1 << 20


def wigner(state: Any, x: Any, p: Any) -> Array:
    """The `(len(p), len(x))` Wigner function of one oscillator's ket or density matrix.

    With a = (x + ip)/√2, it integrates to one over x and p. Its rows are those of
    `matplotlib.pyplot.pcolormesh(x, p, W)`. Reduce a composite state with `ptrace` first.

    Examples:
        >>> print(f"{qd.wigner(qd.basis(5, 1), [0.0], [0.0])[0, 0]:.4f}")
        -0.3183
    """
    x, p = (jnp.asarray(as_numbers(v, name, real=True, ndim=1)) for v, name in ((x, "x"), (p, "p")))
    if sum(size > 1 for size in state_dims(state) or ()) > 1:
        raise ValueError(
            f"`state` must be that of one oscillator, got dims {state_dims(state)}. Reduce it with "
            "`qd.ptrace` first"
        )
    state = as_measured(state, "state")
    n, nodes = len(state), len(_nodes(len(state))[0])
    picture = 3 * len(x) * len(p) + 4 * (len(x) + len(p)) * nodes
    require_memory(
        {
            f"the wave functions of {n} levels. Reduce a composite state with `qd.ptrace`": (
                3 * n * nodes
            ),
            f"{len(p)} × {len(x)} values. Use fewer points in `x` and `p`": picture,
        }
    )
    return _wigner(state, x, p)


def _nodes(levels: int) -> tuple[np.ndarray, float]:
    """The points y of the integral below, and the largest x or p that these levels reach."""
    reach = math.sqrt(2 * levels) + _MARGIN
    step = math.pi / (2 * reach)
    return step * np.arange(-math.ceil(reach / step), math.ceil(reach / step) + 1), reach


@bounded_jit
def _wigner(state: Array, x: Array, p: Array) -> Array:
    """∫ ⟨x + y|ρ|x - y⟩ exp(-2ipy) dy / π. It has no fast part, so trapezoids are exact."""
    n = len(state)
    nodes, reach = _nodes(n)
    y, step = nodes.astype(x.dtype), math.pi / (2 * reach)

    @jax.checkpoint
    def overlaps(x: Array) -> Array:
        waves = _hermite_functions(n, x + y).astype(state.dtype)
        if state.ndim == 1:
            wave = matmul(state, waves)
            return wave * wave[::-1].conj()
        return (waves * matmul(state, waves[:, ::-1])).sum(0)

    rows = lax.map(overlaps, x, batch_size=max(_NUMBERS_AT_ONCE // (n * len(y)), 1))
    values = matmul(phase_factor(-2 * p[:, None] * y[None]), rows.T).real * (step / math.pi)
    # Further out, the sum would repeat itself.
    return jnp.where(jnp.abs(p)[:, None] > reach, 0, values)


def _hermite_functions(count: int, x: Array) -> Array:
    """The first wave functions of the oscillator. Their size is kept apart, lest it underflow."""

    def higher(carry: Any, k: Array) -> tuple[Any, Array]:
        below, here, log_size = carry
        above = jnp.sqrt(2 / (k + 1)) * x * here - jnp.sqrt(k / (k + 1)) * below
        size = lax.stop_gradient(jnp.maximum(jnp.abs(above), 1))
        return (here / size, above / size, log_size + jnp.log(size)), here * jnp.exp(log_size)

    start = (jnp.zeros_like(x), jnp.full_like(x, math.pi**-0.25), -(x**2) / 2)
    return lax.scan(higher, start, jnp.arange(count, dtype=x.dtype))[1]
