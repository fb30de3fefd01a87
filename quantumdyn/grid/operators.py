"""Hamiltonians and observables on a grid."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import Numbers, as_numbers, is_traced, namespace
from ..linalg.split import Split
from ..operators.constant import Operator
from ..operators.explicit import Banded
from ..operators.fourier import Fourier
from . import potentials
from .layout import Grid, allowed_only, as_grid

# A wider absorber, as a share of half of its axis, may leave no flat middle.
_WIDEST_LAYER = 0.8


def _in_momenta(grid: Grid, values: Numbers, degree: int) -> Operator:
    kernel = Fourier(grid.size, grid._layout, Split(grid._flat(values)), degree % 2 == 0, degree)
    return Operator(kernel, grid.shape, True, _tags=grid._tags)


def position(grid: Grid, axis: str | None = None) -> Operator:
    """The coordinate along an axis. A grid of one axis needs no name.

    Returns:
        A diagonal operator with the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> print(f"{qd.expect(qd.grid.position(grid), qd.grid.gaussian(grid, center=1.5)):.3f}")
        1.500
    """
    chosen = as_grid(grid)._named(axis)
    return potentials.potential(grid, grid._along(chosen, chosen.coords))


def momentum(grid: Grid, axis: str | None = None) -> Operator:
    """-i d/dx along an axis, as an operator with the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> wave = qd.unit(np.exp(1j * np.pi * grid.coords["x"]))
        >>> print(f"{qd.expect(qd.grid.momentum(grid), wave):.4f}")
        3.1416
    """
    chosen = as_grid(grid)._named(axis)
    return _in_momenta(grid, grid._along(chosen, chosen.waves), 1)


def kinetic(grid: Grid, mass: Any = 1.0) -> Operator:
    """Σ p²/2m, with one `mass` for all axes, or a list or a dict of one for each.

    Returns:
        An operator with the dims `grid.shape`, which acts by Fourier transforms.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> psi = qd.grid.gaussian(grid, sigma=1, momentum=2)
        >>> print(f"{qd.expect(qd.grid.kinetic(grid, mass=0.5), psi):.3f}")  # (p² + 1/4σ²) / 2m
        4.250
    """
    energies = []
    for axis, m in zip(as_grid(grid)._axes, grid._each(mass, "mass"), strict=True):
        m = allowed_only(m, m > 0, f"`mass` must be positive, got {mass}")
        energies.append(grid._along(axis, axis.waves**2 / 2).astype(m.dtype) / m)
    return _in_momenta(grid, sum(energies), 2)


def hamiltonian(
    grid: Grid,
    potential: Any = None,
    mass: Any = 1.0,
    *,
    args: Sequence[Any] = (),
    resolution: Any = None,
) -> Any:
    """`kinetic(grid, mass) + potential(grid, potential, args=args)`, an operator like any other.

    Args:
        grid: A `Grid`.
        potential: A function of the coordinates or an array of values, as for `potential`. Without
            it the motion is free.
        mass: One for all axes, or a list or a dict of one for each.
        args: Further arguments of `potential`. A signal among them makes `H` time-dependent.
        resolution: As for `potential`.

    Returns:
        Σ p²/2m + V, with the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H = qd.grid.hamiltonian(grid, lambda x: x**2 / 2)
        >>> print(f"{qd.eigenstates(H, 2).energies[1]:.3f}")
        1.500
    """
    if potential is None and not args:
        return kinetic(grid, mass)
    return kinetic(grid, mass) + potentials.potential(
        grid, potential, args=args, resolution=resolution
    )


def absorber(grid: Grid, width: Any, strength: Any) -> Operator:
    """-i · strength · (depth / width)² in a layer at both ends of each axis. Add it to `H`.

    It reflects little if `width` is five wavelengths or more, and `strength` two or three times
    the kinetic energy. A solve in which it reflects more than 1e-3 is flagged. The norm that the
    state loses is the probability absorbed.

    Args:
        width: One for all axes but the periodic ones, or a list, or a dict of those that absorb.

    Returns:
        A diagonal operator with the dims `grid.shape`.

    Examples:
        >>> layers = qd.grid.absorber(qd.grid.Grid(x=(0, 8, 8)), width=2, strength=4)
        >>> print(abs(layers.diagonal()))  # the end at 8 is not a point
        [4. 1. 0. 0. 0. 0. 0. 1.]
    """
    widths = as_grid(grid)._each(width, "width", default=0.0)
    strength = as_numbers(strength, "strength", real=True, ndim=0)
    fit = (strength >= 0) & (strength < np.inf)
    strength = allowed_only(strength, fit, f"`strength` must be at least 0, got {strength}")
    layers, tags = [], grid._tags
    for axis, w in zip(grid._axes, widths, strict=True):
        if axis.periodic and isinstance(width, Mapping) and axis.name in width:
            raise ValueError(f"the axis `{axis.name}` is `periodic`, so it has no end to absorb at")
        if axis.periodic:
            continue
        half, xp = (axis.hi - axis.lo) / 2, namespace(w)
        refusal = f"`width` must be from 0 to half of the axis `{axis.name}`, {half:g}, got {width}"
        w = allowed_only(w, (w >= 0) & (w <= half), refusal)
        if is_traced(w) or w > _WIDEST_LAYER * half:
            tags = dataclasses.replace(tags, has_sloped_loss=True)
        inside = np.minimum(axis.coords - axis.lo, axis.hi - axis.coords).astype(w.dtype)
        depth = xp.maximum(w - inside, 0) / xp.where(w > 0, w, 1)
        layers.append(grid._along(axis, depth**2))
    if not layers:
        raise ValueError("every axis of the grid is `periodic`, so it has no end to absorb at")
    kernel = Banded.of({0: Split(None, grid._flat(-strength * sum(layers)))})
    return Operator(kernel, grid.shape, False, _absorbs=True, _tags=tags)


def flux(grid: Grid, region: Any, mass: Any = 1.0) -> Operator:
    """The probability that enters a region in a unit of time, through all of its surface.

    Args:
        region: A function of the coordinates that is true inside, as `lambda x, y: x > 5` is. On
            a grid with surfaces it may give a diagonal matrix, to count only some of them.

    It is i[T, region], so its integral over time is exactly what the region gained by motion.

    Returns:
        A Hermitian operator with the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> current = qd.grid.flux(grid, lambda x: x > 0)
        >>> psi = qd.grid.gaussian(grid, momentum=2)
        >>> print(f"{qd.expect(current, psi):.1f}")  # the velocity 2 times the density 0.4
        0.8
    """
    values = potentials.sampled(as_grid(grid), region, name="`region`")
    inside = potentials.pointwise(grid, values)
    if not inside.hermitian or not (is_traced(values) or np.abs(values).max() <= 1 + 1e-6):
        raise ValueError("`region` must be true or false at each point, as `lambda x: x > 5` is")
    energy = kinetic(grid, mass)
    commutator = 1j * (energy @ inside - inside @ energy)
    return Operator(commutator._kernel, grid.shape, True, _tags=grid._tags)
