"""How fast the absorbing layers at the ends of a grid send probability back.

The loss -iW of a layer is a source of waves. For a steady wave of momentum k, the Fourier transform
S of Wψ at +k cancels what comes in, and at -k it is what goes back, so the reflected share is
R = |S(-k)|² / |S(k)|². The layer takes 2⟨W⟩ in a unit of time, and returns R / (1 - R) times that.
Each line of points along an axis has its own k, from the kinetic energy of what it is absorbing.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg.elementary import cos_and_sin
from .grid_edges import Axis

# A loss is an absorber if it is flat, to this share of its peak, over the middle tenth of the axis.
_FLAT = 1e-6
# A wave that is all but wholly reflected counts as if R were this.
_MOST_REFLECTED = 0.9


def layers_along(axis: Axis, losses: Array) -> Array:
    """The `(2, points // 2, lines)` absorbers in each half of the axis, from W at every level.

    A loss that is the same everywhere, or that does not rise toward the ends, is part of the model.
    """
    lines = jnp.moveaxis(losses.reshape(axis.before, axis.points, -1), 1, 0).reshape(
        axis.points, -1
    )
    middle, reach = axis.points // 2, axis.points // 20
    layers = lines - lines[middle][None]
    flat = jnp.abs(layers[middle - reach : middle + reach + 1]).max(0) <= _FLAT * layers.max(0)
    halves = _halves(jnp.maximum(layers, 0))
    at_ends = jnp.stack([halves[0, 0], halves[1, -1]]) >= halves.max(1) / 2
    return jnp.where((flat[None] & at_ends)[:, None], halves, 0)


def reflection_rate(axis: Axis, layers: Array, y: Array, density: bool) -> Array:
    """The `(k, lanes)` probability that the layers of one axis reflect in a unit of time."""
    n, W = axis.points, layers[:, :, :, None]
    squares = ((2 * np.pi * np.fft.fftfreq(n)) ** 2).astype(y.dtype)

    def times_k_squared(z: Array) -> Array:
        return jnp.fft.ifft(
            jnp.fft.fft(z, axis=0) * lax.expand_dims(squares, range(1, z.ndim)), axis=0
        )

    if density:
        packed = axis.lines(y)
        rho = lax.complex(packed + packed.swapaxes(0, 1), packed - packed.swapaxes(0, 1)) / 2
        populations, energies = (
            jnp.einsum("ii...->i...", x.real) for x in (rho, times_k_squared(rho))
        )
    else:
        psi = lax.complex(y[:, 0], y[:, 1]).reshape(axis.before, n, -1, *y.shape[2:])
        psi = jnp.moveaxis(psi, 1, 0).reshape(n, -1, *y.shape[2:])
        populations, energies = ((psi.conj() * x).real for x in (psi, times_k_squared(psi)))

    # From here on the axes are: the half, its points, the lines, the columns and the lanes.
    taken, energy = ((W * _halves(x)).sum(1) for x in (populations, energies))
    k = jnp.sqrt(jnp.maximum(energy / jnp.where(taken > 0, taken, 1), 0))
    places = np.arange(n // 2, dtype=y.dtype)[None, :, None, None, None]
    cosine, sine = cos_and_sin(k[:, None] * places)

    def strength(wave: Array) -> Array:
        if not density:
            return jnp.abs((wave * _halves(psi)).sum(1)) ** 2
        blocks = jnp.stack([rho[: n // 2, : n // 2], rho[-(n // 2) :, -(n // 2) :]])
        return jnp.abs((wave[:, :, None] * blocks * wave.conj()[:, None]).sum((1, 2)))

    leftward, rightward = (strength(lax.complex(W * cosine, W * x)) for x in (sine, -sine))
    back, forth = jnp.stack([rightward[0], leftward[1]]), jnp.stack([leftward[0], rightward[1]])
    share = jnp.minimum(back / jnp.where(forth > 0, forth, 1), _MOST_REFLECTED)
    return (2 * jnp.abs(taken) * share / (1 - share)).sum((0, 1))


def _halves(x: Array) -> Array:
    half = len(x) // 2
    return jnp.stack([x[:half], x[-half:]])
