"""How fast the absorbing layers at the ends of a grid send probability back.

The loss -iW of a layer is a source of waves. For a steady wave of momentum k, the Fourier transform
S of Wψ at +k cancels what comes in, and at -k it is what goes back, so the reflected share is
R = |S(-k)|² / |S(k)|². The layer takes 2⟨W⟩ in a unit of time, and returns R / (1 - R) times that.
Each line of points along an axis has its own k, from the kinetic energy of what it is absorbing.

That takes a layer for thin, and whatever moves inward in it for reflected. A loss with no flat
middle, such as ηx⁴, also lies where a packet starts and scatters. For such a *slope*, the rate is
that at which it adds to the probability of moving inward: -2 Re⟨ψ|PW|ψ⟩, where P projects on the
inward momenta. It counts when it is positive, and when what is being absorbed has the energy to
reach the end. In a trap it has not, and the loss is part of the model.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import shards
from ..linalg.elementary import cos_and_sin
from .grid_edges import Axis

# A loss is a layer if it is flat, to this share of its peak, over the middle tenth of the axis.
_FLAT = 1e-6
# A wave that is all but wholly reflected counts as if R were this.
_MOST_REFLECTED = 0.9
# A slope ends at its first minimum below this share of its height.
_FOOT = 0.1


class Slopes(NamedTuple):
    """Each is `(2, points, lines)`, for the lower end of an axis and for its upper end."""

    losses: Array  # W, at an end that has no layer
    climbs: Array  # V at the end less V, in units of the kinetic energy at a radian for each point


class Absorbers(NamedTuple):
    layers: Array  # `(2, points // 2, lines)`: W in each half of the axis
    slopes: Slopes | None


def absorbers_along(
    axis: Axis, losses: Array, potential: Array, kinetic: Array | None, *, sloped: bool
) -> Absorbers:
    """From W and V at every level, and the kinetic energy of every plane wave if it is known.

    A loss that is the same everywhere, or that does not rise toward the ends, is part of the model.
    """

    def lines(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(axis.before, axis.points, -1), 1, 0).reshape(axis.points, -1)

    W, V = lines(losses), lines(potential)
    layers = _layers(W)
    if not sloped:
        return Absorbers(layers, None)
    slopes = jnp.where(layers.max(1, keepdims=True) > 0, 0, _slopes(jnp.stack([W, W[::-1]])))
    climbs = jnp.zeros_like(slopes)
    if kinetic is not None:
        T = lines(kinetic)
        unit = ((T[1] + T[-1]) / 2 - T[0])[None, None] / (2 * np.pi / axis.points) ** 2
        climbs = jnp.where(unit > 0, jnp.stack([V[:1] - V, V[-1:] - V]) / unit, 0)
    return Absorbers(layers, Slopes(jnp.stack([slopes[0], slopes[1, ::-1]]), climbs))


def _layers(W: Array) -> Array:
    middle, reach = len(W) // 2, len(W) // 20
    layers = W - W[middle][None]
    flat = jnp.abs(layers[middle - reach : middle + reach + 1]).max(0) <= _FLAT * layers.max(0)
    halves = _halves(jnp.maximum(layers, 0))
    at_ends = jnp.stack([halves[0, 0], halves[1, -1]]) >= halves.max(1) / 2
    return jnp.where((flat[None] & at_ends)[:, None], halves, 0)


def _slopes(W: Array) -> Array:
    """The loss from each end down to its foot. The axes are the end, the depth and the lines."""
    n = W.shape[1]
    outer, depth = max(n // 8, 1), np.arange(n, dtype=np.int32)[None, :, None]
    W -= W.min(1, keepdims=True)
    height = W[:, :outer].max(1, keepdims=True)
    is_foot = (depth >= outer) & (_FOOT * height > W) & (jnp.roll(W, -1, 1) > W)
    inside = depth <= jnp.where(is_foot, depth, n).min(1, keepdims=True)
    slopes = jnp.where(inside, W - jnp.where(inside, W, height).min(1, keepdims=True), 0)
    return jnp.where(slopes.max(1, keepdims=True) <= 2 * height, slopes, 0)


def reflection_rate(axis: Axis, absorbers: Absorbers, y: Array, density: bool) -> Array:
    """The `(k, lanes)` probability that the absorbers of one axis reflect in a unit of time."""
    n, W = axis.points, absorbers.layers[:, :, :, None]
    waves = 2 * np.pi * np.fft.fftfreq(n)
    symbols = np.stack([waves**2, np.sign(waves)][: 2 if absorbers.slopes else 1]).astype(y.dtype)

    def acted(z: Array) -> Array:
        """k² times z, and for slopes also the sign of k times z."""
        factors = lax.expand_dims(symbols, range(2, z.ndim + 1))
        # XLA fails to compile a transform along an axis that is split over devices.
        spectrum = shards.whole(jnp.fft.fft(shards.whole(z), axis=0)[None] * factors)
        return shards.whole(jnp.fft.ifft(spectrum, axis=1))

    if density:
        packed = axis.lines(y)
        rho = lax.complex(packed + packed.swapaxes(0, 1), packed - packed.swapaxes(0, 1)) / 2
        populations = jnp.einsum("ii...->i...", rho.real)
        energies, *headings = jnp.einsum("sii...->si...", acted(rho).real)
    else:

        def lines(z: Array) -> Array:
            unfolded = z.reshape(axis.before, n, -1, *y.shape[2:])
            return jnp.moveaxis(unfolded, 1, 0).reshape(n, -1, *y.shape[2:])

        flat = lax.complex(y[:, 0], y[:, 1])
        psi = lines(flat)
        if shards.current():  # the ket stays split
            transform = functools.partial(shards.transform, left=axis.before, points=n)
            factors = jnp.asarray(symbols)[:, axis.places(len(y)), None, None]
            results = jnp.stack(
                [lines(transform(x * transform(flat), inverse=True)) for x in factors]
            )
        else:
            results = acted(psi)
        populations = (psi.conj() * psi).real
        energies, *headings = (psi.conj()[None] * results).real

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
    rates = 2 * jnp.abs(taken) * share / (1 - share)
    if absorbers.slopes:
        rates += _turned_back(absorbers.slopes, populations, energies, headings[0])
    return rates.sum((0, 1))


def _turned_back(slopes: Slopes, populations: Array, energies: Array, headings: Array) -> Array:
    """The rate for each end and line, from |ψ|², Re ψ* k²ψ and Re ψ* sign(k)ψ at each point."""
    W, climbs = (x[:, :, :, None] for x in slopes)
    # The projector on the inward momenta is (1 ± sign k) / 2.
    inward = jnp.stack([populations + headings, populations - headings])
    gained, kinetic, climb = (
        (W * x).sum(1) for x in (-inward, energies[None], climbs * populations[None])
    )
    return jnp.where(jnp.maximum(kinetic, 0) >= climb, jnp.maximum(gained, 0), 0)


def _halves(x: Array) -> Array:
    half = len(x) // 2
    return jnp.stack([x[:half], x[-half:]])
