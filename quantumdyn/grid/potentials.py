"""Operators that are diagonal in position, from users' functions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, as_numbers, is_traced, namespace
from .._precision import real_dtype, roundoff
from ..linalg import spectral
from ..linalg.split import Split
from ..operators.constant import Operator
from ..operators.driven import Term, TimeOperator
from ..operators.explicit import Banded
from ..scalar.bounds import BoundOptions, Enclosed, Survey, needs_survey
from ..signals import Signal
from ..signals.checks import positive
from ..signals.field import Field
from ..signals.frozen import Frozen, freeze
from .aliasing import ORDER, aliased_part, between_points
from .layout import Grid, as_grid

# How far a step of a potential may travel between two looks of the watch. Two steps that travel
# can enclose a barrier for a while, without either coming or going.
_CELLS_IN_A_STEP = 0.25


def potential(
    grid: Grid, potential: Any, *, args: Sequence[Any] = (), resolution: Any = None
) -> Any:
    """The operator that multiplies by `potential(x, y, ..., *args)`, or by an array of such values.

    Args:
        grid: A `Grid`.
        potential: It must be finite at every point, and may be complex. On a grid with surfaces it
            may give a matrix as nested lists, whose off-diagonal elements couple them.
        args: Further arguments. A signal among them is passed as its value at each time, which
            makes a time-dependent operator. The potential must then be real or Hermitian.
        resolution: With signals, the duration of its briefest feature, as for a `Function`. It is
            needed only if they pass through an operation with no known bound.

    Returns:
        An operator with the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> path = qd.signals.Linear([0, 5], [0, 2])
        >>> qd.grid.potential(grid, lambda x, x0: (x - x0) ** 2 / 2, args=[path])
        TimeOperator(dims=(64,), signals=1, hermitian=True)
    """
    grid = as_grid(grid)
    if not isinstance(args, list | tuple) or (args and not callable(potential)):
        raise ValueError("`args` must be a list of further arguments, for a potential function")
    if any(isinstance(x, Signal) for x in args):
        width = None if resolution is None else positive(resolution, "resolution")
        return _moving(grid, potential, args, width)
    V = pointwise(grid, sampled(grid, potential, args))
    if not callable(potential):
        return V

    def sample(points: Grid, mesh: list[Numbers]) -> Numbers:
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            return _as_matrix(points, potential(*mesh, *args), "the potential")

    if (missed := aliased_part(grid, sample)) is None:
        return V
    return dataclasses.replace(V, _aliased=Banded.of({0: Split(missed)}))


def adiabatic(grid: Grid, potential: Any, surface: int, *, args: Sequence[Any] = ()) -> Operator:
    """The projector on an adiabatic surface of a Hermitian `potential`. Surface 0 is the lowest.

    At each point it is |v⟩⟨v|, for that eigenvector v of the `(surfaces, surfaces)` matrix there.
    The operator has the dims `grid.shape`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64), surfaces=2)
        >>> upper = qd.grid.adiabatic(grid, lambda x: [[x**2 + 3, 4], [4, x**2 - 3]], 1)
        >>> print(f"{qd.expect(upper, qd.grid.gaussian(grid, surface=0)):.3f}")  # (1 + 3/5) / 2
        0.800
    """
    surface = as_integer(surface, "surface", below=as_grid(grid).surfaces)
    values = sampled(grid, potential, args)
    if len(values) == 1 or not (is_traced(values) or _is_hermitian(values)):
        raise ValueError(
            "`potential` must give a Hermitian matrix, on a grid with several `surfaces`"
        )
    matrices = values.reshape(*values.shape[:2], -1).transpose(2, 0, 1)
    eigh = jax.vmap(spectral.eigh) if is_traced(values) else np.linalg.eigh
    vector = eigh(matrices)[1][:, :, surface].T
    return pointwise(grid, (vector[:, None] * vector.conj()[None]).reshape(values.shape), True)


def sampled(
    grid: Grid, potential: Any, args: Sequence[Any] = (), name: str = "the potential"
) -> Numbers:
    """`(m, m, *points)` values, where m is 1 for a scalar that all surfaces share."""
    # Concrete even inside `jit`, so that they can be checked and their structure read.
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        values = _as_matrix(
            grid, potential(*grid._mesh(), *args) if callable(potential) else potential, name
        )
    if not is_traced(values):
        _require_finite(grid, values, name)
    return values


def _require_finite(grid: Grid, values: np.ndarray, name: str) -> None:
    if not (finite := np.isfinite(values)).all():
        row, column, *point = where = np.unravel_index(finite.argmin(), finite.shape)
        pairs = zip(grid._axes, point, strict=True)
        place = ", ".join(f"{axis.name} = {axis.coords[i]:g}" for axis, i in pairs)
        element = f"element [{row}][{column}] of " if len(values) > 1 else ""
        raise ValueError(
            f"{element}{name} is {values[where]} at {place}. It must be finite at every point: "
            "soften or cap it, or shift the grid off that point"
        )


def _as_matrix(grid: Grid, given: Any, name: str) -> Numbers:
    points, m = grid._layout.shape, grid.surfaces

    def on_points(element: Any) -> Numbers:
        values = as_numbers(element, name)
        sizes = zip(values.shape, points, strict=False)
        if values.ndim not in (0, len(points)) or any(n not in (1, p) for n, p in sizes):
            raise ValueError(f"{name} must have the points' shape {points}, got {values.shape}")
        return namespace(values).broadcast_to(values, points)

    nested = isinstance(given, list | tuple) and all(isinstance(r, list | tuple) for r in given)
    if not nested and np.ndim(given) != len(points) + 2:
        return on_points(given)[None, None]
    if len(given) != m or any(len(row) != m for row in given):
        raise ValueError(
            f"{name} is a matrix of {len(given)} rows, so it must be square, and the grid built "
            f"with `surfaces={len(given)}`"
        )
    elements = [on_points(element) for row in given for element in row]
    dtype = np.result_type(*(element.dtype for element in elements))
    xp = namespace(elements)
    dtype = dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)
    return xp.stack([element.astype(dtype) for element in elements]).reshape(m, m, *points)


def _is_hermitian(values: np.ndarray) -> bool:
    defect = np.abs(values - values.conj().swapaxes(0, 1))
    return bool((defect <= 8 * roundoff() * np.abs(values).max((0, 1))).all())


def pointwise(grid: Grid, values: Numbers, hermitian: bool = False) -> Operator:
    """The operator of `sampled` values, which a caller may know to be Hermitian."""
    m, xp, points = len(values), namespace(values), grid._layout.points
    if xp is np and (hermitian := _is_hermitian(values)):
        values = (values + values.conj().swapaxes(0, 1)) / 2
    bands = {0: Split.of(grid._flat(values[0, 0]))} if m == 1 else {}
    for offset in range(1 - m, m) if m > 1 else ():
        rows = [values[i, (i + offset) % m] * (0 <= i + offset < m) for i in range(m)]
        if offset == 0 or xp is not np or np.any(rows):
            bands[offset * points] = Split.of(xp.stack(rows).ravel())
    on_grid = functools.partial(Operator, Banded.of(bands), grid.shape, _tags=grid._tags)
    if hermitian or (m == 1 and bands[0].im is None):
        return on_grid(hermitian=True)
    if xp is np:
        absorbs = _is_hermitian(values - 1j * _losses(values)) and (_losses(values) <= 0).all()
        tags = dataclasses.replace(grid._tags, has_sloped_loss=True)
        return on_grid(_absorbs=bool(absorbs), _tags=tags)
    if values.dtype.kind != "c":
        # A real matrix is taken to be symmetric, which solvers then check.
        return on_grid(hermitian=True, _asserted=True)
    return on_grid()


def _losses(values: np.ndarray) -> np.ndarray:
    m = len(values)
    return values.imag * np.eye(m).reshape(m, m, *[1] * (values.ndim - 2))


def _moving(
    grid: Grid, potential: Any, args: Sequence[Any], resolution: Numbers | None
) -> TimeOperator:
    signals = tuple(x for x in args if isinstance(x, Signal))

    def filled(values: Sequence[Any]) -> list[Any]:
        rest = iter(values)
        return [next(rest) if isinstance(x, Signal) else x for x in args]

    # A coupling is often zero at first, and the solve may start later: so two sets of values.
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        first = [signal(0.0) for signal in signals]
        other = [x + (0.37 if x.dtype.kind != "c" else 0.37 + 0.21j) for x in first]
        examples = [
            _as_matrix(grid, potential(*grid._mesh(), *filled(values)), "the potential")
            for values in (first, other)
        ]
    if not is_traced(examples):
        _require_finite(grid, np.where(np.isfinite(examples[0]), *examples), "the potential")
    m, real = len(examples[0]), examples[0].dtype.kind != "c"
    concrete = [np.nan_to_num(x) for x in examples if not is_traced(x)]
    if (m == 1 and not real) or not all(map(_is_hermitian, concrete)):
        raise ValueError(
            "a potential with signals among its `args` must be real, or a Hermitian matrix. "
            "Add a loss as a term of its own"
        )

    name = getattr(potential, "__name__", type(potential).__name__)
    missed = _missed(grid, name, lambda mesh, values: potential(*mesh, *filled(values)), first)

    def term(i: int, j: int, part: Any, unit: complex) -> Term:
        def element(*values: Array) -> Array:
            given = potential(*grid._mesh(jnp, real_dtype()), *filled(values))
            matrix = _as_matrix(grid, given, "the potential")
            # NaN, where it could not be seen beforehand that the matrix is not Hermitian.
            defect = jnp.abs(matrix[i, j] - matrix[j, i].conj())
            wrong = defect > 64 * roundoff() * jnp.abs(matrix).max((0, 1))
            value = part(matrix[i, j])
            return grid._flat(value if m == 1 else jnp.where(wrong, np.nan, value))

        frozen = freeze(name, element, first, shape=(grid.size,))
        if resolution is None:
            frozen.require_bounds("the potential")
        place = np.zeros((m, m), complex)
        place[j, i], place[i, j] = np.conj(unit), unit
        ones = np.multiply.outer(place, np.ones(grid._layout.shape))
        # The first term carries the δV of the whole matrix.
        own = missed if i == j == 0 else None
        field = Field(signals, frozen, resolution=resolution, missed=own)
        return Term(field, pointwise(grid, ones))

    pairs = list(itertools.combinations_with_replacement(range(m), 2))
    terms = [term(i, j, jnp.real, 1) for i, j in pairs]
    terms += [term(i, j, jnp.imag, 1j) for i, j in pairs if i != j and not real]
    return TimeOperator(tuple(terms))


class _Missed(Frozen):
    """δV as a function of the signals' values. Its survey is that of V between the points.

    The watch so finds a barrier that comes and goes there, which no point of the grid ever feels.
    """

    between: Frozen
    passed_jumps: float = eqx.field(static=True)

    @classmethod
    def of(cls, missed: Frozen, between: Frozen, passed_jumps: float) -> "_Missed":
        fields = {field.name: getattr(missed, field.name) for field in dataclasses.fields(Frozen)}
        return cls(**fields, between=between, passed_jumps=passed_jumps)

    def rebuilt(self) -> Frozen:
        missed = super().rebuilt()
        return (
            self if missed is self else self.of(missed, self.between.rebuilt(), self.passed_jumps)
        )

    def survey(
        self,
        variables: Sequence[Enclosed],
        points: Sequence[Sequence[Array]],
        inputs: Sequence[Numbers],
        options: BoundOptions,
    ) -> Survey:
        options = options._replace(passed_jumps=self.passed_jumps)
        return self.between.survey(variables, points, inputs, options)


def _missed(
    grid: Grid,
    name: str,
    potential: Callable[[Sequence[Array], Sequence[Array]], Numbers],
    values: Sequence[Numbers],
) -> Frozen | None:
    """δV as a function of the signals' values, or None if the points can miss nothing."""

    def matrix(points: Grid, mesh: Sequence[Numbers], values: Sequence[Array]) -> Array:
        given = potential([jnp.asarray(x, real_dtype()) for x in mesh], values)
        return jnp.asarray(_as_matrix(points, given, "the potential"))

    def of_coordinates(*both: Array) -> Array:
        return matrix(grid, both[: len(grid.names)], both[len(grid.names) :]).sum((0, 1)).ravel()

    def of_values(*values: Array) -> Array:
        missed = aliased_part(grid, functools.partial(matrix, values=values))
        return jnp.zeros(grid.size) if missed is None else missed

    def summed(*values: Array) -> Array:
        return between_points(grid, functools.partial(matrix, values=values))

    # A polynomial of low degree in the coordinates, such as a moving trap, has no δV.
    program = freeze(name, of_coordinates, grid._mesh(), values, (grid._layout.points,)).program
    is_polynomial = not needs_survey(program) and max(program.degrees.values()) < ORDER
    if is_polynomial and not any(grid._layout.periodic):
        return None
    missed, fine = freeze(name, of_values, values, shape=(grid.size,)), freeze(name, summed, values)
    return _Missed.of(missed, fine, _CELLS_IN_A_STEP / max(grid._layout.shape))
