"""The points of a grid, and values given for each of its axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays import Numbers, as_integer, as_numbers, is_traced, namespace
from ..devices.resources import require_memory
from ..operators.fourier import Layout
from ..operators.tags import GridAxis, Tags, factors_of

_FEWEST_POINTS = 4


class Axis(NamedTuple):
    name: str
    lo: float
    hi: float
    points: int
    periodic: bool

    @property
    def spacing(self) -> float:
        return (self.hi - self.lo) / self.points

    @property
    def coords(self) -> np.ndarray:
        return self.lo + self.spacing * np.arange(self.points)

    @property
    def waves(self) -> np.ndarray:
        """The momenta, in the order of a discrete Fourier transform."""
        return 2 * np.pi * np.fft.fftfreq(self.points, self.spacing)


@jax.tree_util.register_static
@dataclass(frozen=True, init=False, repr=False)
class Grid:
    """Evenly spaced points along named axes, each given as `name=(lo, hi, n)`. `hi` is not a point.

    A ket on it is flat with Σ|ψ|² = 1, and `psi.reshape(grid.shape)` unfolds it.

    Args:
        surfaces: The number of electronic surfaces, or other inner levels, at each point.
        periodic: The names of the axes whose ends are meant to be joined, as an angle's are.
        edge_limit: The probability that may reach the ends of any other axis, or the highest
            momenta of any axis, before a solve is flagged. A large one also raises the limits on
            an unresolved potential and on what absorbers reflect.
        **axes: For each axis its ends and its number of points, as `(lo, hi, n)`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64), y=(0, 4, 16))
        >>> grid.shape, grid.spacing["x"]
        ((64, 16), 0.25)
    """

    _axes: tuple[Axis, ...]
    surfaces: int
    edge_limit: float

    def __init__(
        self,
        *,
        surfaces: int = 1,
        periodic: str | Sequence[str] = (),
        edge_limit: float = 1e-6,
        **axes: tuple[float, float, int],
    ) -> None:
        if not axes:
            raise ValueError("a `Grid` needs at least one axis, as in `Grid(x=(-10, 10, 128))`")
        if is_traced((axes, edge_limit)):
            raise ValueError("a `Grid` is structure, so its ends and `edge_limit` must be concrete")
        joined = _known_names(periodic, "periodic", tuple(axes))
        limit = float(as_numbers(edge_limit, "edge_limit", real=True, ndim=0))
        if not limit > 0:
            raise ValueError(f"`edge_limit` must be positive, got {limit}")
        built = tuple(_axis(name, extent, name in joined) for name, extent in axes.items())
        object.__setattr__(self, "_axes", built)
        object.__setattr__(self, "surfaces", as_integer(surfaces, "surfaces", least=1))
        object.__setattr__(self, "edge_limit", limit)

    def __repr__(self) -> str:
        parts = [f"{a.name}=({a.lo:g}, {a.hi:g}, {a.points})" for a in self._axes]
        parts += [f"surfaces={self.surfaces}"] * (self.surfaces > 1)
        joined = tuple(axis.name for axis in self._axes if axis.periodic)
        return f"Grid({', '.join(parts + [f'periodic={joined}'] * bool(joined))})"

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the axes, in order."""
        return tuple(axis.name for axis in self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The points along each axis, after the number of surfaces if there are several."""
        return (self.surfaces,) * (self.surfaces > 1) + self._layout.shape

    @property
    def size(self) -> int:
        """The length of a ket."""
        return math.prod(self.shape)

    @property
    def spacing(self) -> dict[str, float]:
        """The distance between neighbouring points on each axis."""
        return {axis.name: axis.spacing for axis in self._axes}

    @property
    def coords(self) -> dict[str, np.ndarray]:
        """The points of each axis."""
        return {axis.name: axis.coords for axis in self._axes}

    @property
    def momenta(self) -> dict[str, np.ndarray]:
        """The momenta that each axis holds, in increasing order."""
        return {axis.name: np.fft.fftshift(axis.waves) for axis in self._axes}

    @property
    def _layout(self) -> Layout:
        points, periodic = zip(*((a.points, a.periodic) for a in self._axes), strict=True)
        return Layout(points, periodic, self.edge_limit)

    @property
    def _tags(self) -> Tags:
        factors = factors_of(self.shape)[-len(self._axes) :]
        pairs = zip(factors, self._axes, strict=True)
        return Tags(axes=tuple(GridAxis(factor, (a.lo, a.hi), repr(self)) for factor, a in pairs))

    def _refined(self, axis: Axis, factor: int) -> "Grid":
        """With so many times the points along this axis."""
        axes = {a.name: (a.lo, a.hi, a.points * (factor if a == axis else 1)) for a in self._axes}
        return Grid(surfaces=self.surfaces, periodic=(), edge_limit=self.edge_limit, **axes)

    def _named(self, name: str | None) -> Axis:
        """The axis of this name, which may be left out if there is only one."""
        if name is None and len(self._axes) == 1:
            return self._axes[0]
        if name not in self.names:
            raise ValueError(f"`axis` must be one of {self.names}, got {name!r}")
        return self._axes[self.names.index(name)]

    def _along(self, axis: Axis, values: Numbers) -> Numbers:
        """Values along one axis, shaped to broadcast against the points."""
        return values.reshape([-1 if other == axis else 1 for other in self._axes])

    def _mesh(self, xp: Any = np, dtype: Any = float) -> list[Numbers]:
        lines = (xp.asarray(self._along(axis, axis.coords), dtype) for axis in self._axes)
        return [xp.broadcast_to(line, self._layout.shape) for line in lines]

    def _flat(self, values: Numbers) -> Numbers:
        """One value for each element of a ket."""
        return namespace(values).broadcast_to(values, self.shape).ravel()

    def _each(self, given: Any, name: str, default: float | None = None) -> list[Numbers]:
        """A real number for each axis, from one for all, a list, or a dict by name."""
        if isinstance(given, Mapping):
            _known_names(tuple(given), name, self.names)
            if default is None and len(given) < len(self.names):
                raise ValueError(f"`{name}` must name each of {self.names}, got {tuple(given)}")
            given = [given.get(axis, default) for axis in self.names]
        values = as_numbers(given, name, real=True)
        if values.shape not in ((), (len(self.names),)):
            raise ValueError(
                f"`{name}` must be a number, or one for each of the axes {self.names}, "
                f"got shape {values.shape}"
            )
        if not is_traced(values) and not np.isfinite(values).all():
            raise ValueError(f"`{name}` must be finite, got {values}")
        return list(namespace(values).broadcast_to(values, len(self.names)))


def as_grid(grid: Any) -> Grid:
    if not isinstance(grid, Grid):
        raise ValueError(f"`grid` must be a `qd.grid.Grid`, got {type(grid).__name__}")
    require_memory({f"arrays on a grid of {grid.size} points": 3 * grid.size})
    return grid


def allowed_only(value: Numbers, allowed: Numbers, refusal: str) -> Numbers:
    """`value`. If it is not `allowed`, an error where that is known now, and otherwise NaN."""
    if is_traced(allowed):
        return value * namespace(allowed).where(allowed, 1, np.nan).astype(value.dtype)
    if not allowed:
        raise ValueError(refusal)
    return value


def chosen_axes(grid: Grid, names: str | Sequence[str], argument: str) -> list[Axis]:
    return [grid._named(name) for name in _known_names(names, argument, grid.names)]


def _known_names(names: Any, argument: str, known: tuple[str, ...]) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, list | tuple | set) else (names,)
    if not all(name in known for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"`{argument}` must name axes among {known}, each once, got {names!r}")
    return listed


def _axis(name: str, extent: Any, periodic: bool) -> Axis:
    if np.shape(extent) != (3,):
        raise ValueError(f"the axis `{name}` must be given as (lo, hi, n), got {extent!r}")
    lo, hi = map(float, as_numbers(extent[:2], name, real=True))
    if not -np.inf < lo < hi < np.inf:
        raise ValueError(f"the axis `{name}` must have finite ends with lo < hi, got {extent!r}")
    return Axis(name, lo, hi, as_integer(extent[2], f"{name}[2]", least=_FEWEST_POINTS), periodic)
