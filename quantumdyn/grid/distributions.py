"""Distributions of position, momentum and energy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_numbers, is_traced
from .._precision import complex_dtype, real_dtype
from ..linalg.elementary import phase_factor
from ..linalg.spectral import matmul
from ..signals.checks import sorted_times
from .layout import Axis, Grid, as_grid, chosen_axes


def _probabilities(grid: Grid, psi: Any, *, of_momenta: bool) -> Array:
    psi = jnp.asarray(as_numbers(psi, "psi"), complex_dtype())
    if psi.shape[-1:] != (as_grid(grid).size,):
        raise ValueError(
            f"`psi` must have a last axis of the grid's {grid.size} elements, got shape {psi.shape}"
        )
    layout, shape = grid._layout, (*psi.shape[:-1], *grid.shape)
    if of_momenta:
        waves = layout.transform(psi).reshape(shape) / math.sqrt(layout.points)
        psi = jnp.fft.fftshift(waves, tuple(range(-len(layout.shape), 0)))
    return (psi.real**2 + psi.imag**2).reshape(shape)


def _marginal(grid: Grid, probabilities: Array, kept: Sequence[Axis]) -> Array:
    places = [grid._axes.index(axis) - len(grid._axes) for axis in kept]
    moved = jnp.moveaxis(probabilities, places, range(-len(kept), 0))
    return moved.sum(tuple(range(-len(grid.shape), -len(kept))))


def _density(grid: Grid, psi: Any, axes: Any, *, of_momenta: bool) -> Array:
    values = _probabilities(grid, psi, of_momenta=of_momenta)
    kept = grid._axes if axes is None else chosen_axes(grid, axes, "axes")
    cell = math.prod(2 * math.pi / (a.hi - a.lo) if of_momenta else a.spacing for a in kept)
    return (values if axes is None else _marginal(grid, values, kept)) / cell


def density(grid: Grid, psi: Any, axes: str | Sequence[str] | None = None) -> Array:
    """The probability in a unit volume at `grid.coords`, as `(..., *grid.shape)`.

    It is |ψ|² over the volume of a cell. With `axes`, the shape has only those of the grid's axes.

    Args:
        grid: A `Grid`.
        psi: A ket, or kets along the last axis, as `result.states` are.
        axes: The names of the axes to keep. The others, and the surfaces, are summed over.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> print(f"{qd.grid.density(grid, qd.grid.gaussian(grid)).max():.4f}")  # 1 / √(2πσ²)
        0.3989
    """
    return _density(grid, psi, axes, of_momenta=False)


def momentum_density(grid: Grid, psi: Any, axes: str | Sequence[str] | None = None) -> Array:
    """The probability in a unit volume of momenta at `grid.momenta`, as `(..., *grid.shape)`.

    It is |φ(p)|², where along each axis φ(p) = ∫ ψ(x) exp(-ipx) dx / √(2π) and ∫ |ψ|² dx = 1. The
    arguments are those of `density`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> values = qd.grid.momentum_density(grid, qd.grid.gaussian(grid, momentum=np.pi))
        >>> print(f"{grid.momenta['x'][values.argmax()]:.4f} {values.max():.4f}")  # σ √(2/π)
        3.1416 0.7979
    """
    return _density(grid, psi, axes, of_momenta=True)


class Moments(NamedTuple):
    """Means and variances, each a dict by the name of the axis.

    Attributes:
        position: ⟨x⟩.
        position_variance: ⟨x²⟩ - ⟨x⟩².
        momentum: ⟨p⟩.
        momentum_variance: ⟨p²⟩ - ⟨p⟩².
    """

    position: dict[str, Array]
    position_variance: dict[str, Array]
    momentum: dict[str, Array]
    momentum_variance: dict[str, Array]


def moments(grid: Grid, psi: Any) -> Moments:
    """The `Moments` of a ket, or of kets along the last axis, each taken as normalised.

    A `periodic` axis counts as cut at its ends. For an angle, observe cos φ and sin φ instead.

    Returns:
        Means and variances by axis, each of the shape `(...)` for a `psi` of `(..., grid.size)`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> found = qd.grid.moments(grid, qd.grid.gaussian(grid, sigma=0.5))
        >>> print(f"{found.position_variance['x']:.3f} {found.momentum_variance['x']:.3f}")
        0.250 1.000
    """
    fields: list[dict[str, Array]] = []
    for of_momenta, points in ((False, as_grid(grid).coords), (True, grid.momenta)):
        values, means, variances = _probabilities(grid, psi, of_momenta=of_momenta), {}, {}
        for axis in grid._axes:
            weights = _marginal(grid, values, [axis])
            weights /= weights.sum(-1, keepdims=True)
            x = jnp.broadcast_to(jnp.asarray(points[axis.name], real_dtype()), weights.shape)
            means[axis.name] = mean = (weights * x).sum(-1)
            variances[axis.name] = (weights * (x - mean[..., None]) ** 2).sum(-1)
        fields += [means, variances]
    return Moments(*fields)


def energy_spectrum(times: Any, autocorrelation: Any, energies: Any) -> Array:
    """How a state is spread over `energies`, from ⟨ψ(0)|ψ(t)⟩ as `qd.Overlap` gives it.

    The record of length T is faded out by cos²(πt/2T). Each level then makes a line whose area is
    its probability, and whose full width at half height is 2π/T. Energies 2π/Δt apart look the
    same at a spacing Δt of the times, so all of the state's must lie within one such range.

    Returns:
        Re ∫ c(t) cos²(πt/2T) exp(iEt) dt / π from 0 to T, as `(..., len(energies))`, for an
            `autocorrelation` c of the shape `(..., len(times))`.

    Examples:
        >>> times = np.linspace(0, 2 * np.pi, 41)
        >>> line = qd.grid.energy_spectrum(times, np.exp(-2j * times), [1.5, 2.0, 2.5])
        >>> print(line.round(3))  # one level at 2, with a line of width 1
        [0.5 1.  0.5]
    """
    times = sorted_times(times, "times", strict=True)
    values = jnp.asarray(as_numbers(autocorrelation, "autocorrelation"), complex_dtype())
    energies = as_numbers(energies, "energies", real=True, ndim=1)
    if len(times) < 2 or values.shape[-1:] != times.shape:
        raise ValueError(
            f"`autocorrelation` must have a last axis like the {len(times)} `times`, of which "
            f"there must be two or more, got shape {values.shape}"
        )
    if not is_traced((times, energies)) and energies.size:
        resolved = 2 * np.pi / np.diff(times).max()
        if np.ptp(energies) > resolved:
            raise ValueError(
                f"`energies` span {np.ptp(energies):.3g}, and `times` tell them apart only within "
                f"{resolved:.3g}. Save at more closely spaced times"
            )
    t = jnp.asarray(times - times[0], real_dtype())
    gaps = jnp.pad(jnp.diff(t), 1)
    weights = (gaps[1:] + gaps[:-1]) / 2 * jnp.cos(np.pi / 2 * t / t[-1]) ** 2 / np.pi
    waves = phase_factor(t[:, None] * jnp.asarray(energies, t.dtype)[None])
    return matmul(values, weights.astype(waves.dtype)[:, None] * waves).real
