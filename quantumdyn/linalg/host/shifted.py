"""Solve (σ - A)x = b for a large sparse A, and any shift σ.

A splits into *blocks* of unknowns that no equation links, and only those that b fills are solved.
Each *part*, a set of blocks, gets sparse LU where the fill is small. Otherwise it gets GMRES,
preconditioned by the part of A that acts on one side of a matrix (`sylvester.py`), and LU after all
if that does not converge.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, structural_rank
from scipy.sparse.linalg import LinearOperator, SuperLU, splu

from ...devices.blas import one_blas_thread
from ...devices.resources import host_bytes
from . import sylvester
from .arnoldi import ROUNDING, gmres
from .ordering import PER_ELEMENT, Ordering, Square, ordering_of

# A pivot off the diagonal spoils the order, so it is taken only if the diagonal is this much less.
_PIVOT_THRESHOLD = 1e-3
# What a solve aims for and what it must reach, in roundings of the terms of the equations.
_AIM, _ACCEPTED = 10, 3000
_MOST_CYCLES, _LONGEST_CYCLE, _NUMBERS_IN_A_CYCLE = 12, 500, 1 << 26
# For choosing a method: the iterations of a solve, and the seconds of any call.
_TYPICAL_ITERATIONS, _PER_CALL = 40, 3e-5
_BYTES_OF_AN_ELEMENT = 40  # in complex factors, with SuperLU's room to work
_BYTES_OF_A_REAL_ELEMENT = 12  # with its index
_KEPT_SHIFTS, _KEPT_ELEMENTS = 8, 3e7
# Up to this many unknowns, BLAS works on matrices that are too small to share out.
LARGEST_ON_ONE_THREAD = 160**2


@dataclasses.dataclass
class Meter:
    """Adds up what the work should have taken, so that no choice depends on a clock."""

    seconds: float = 0.0
    watch: Callable[[float], None] | None = None  # of GMRES, for the performance model


class Border(NamedTuple):
    """A dense row: `value` times the sum of the `columns` of x is added to equation `row`."""

    row: int
    columns: range
    value: float


class Cost(NamedTuple):
    """In seconds, for a real shift."""

    setup: float
    solve: float

    def of(self, solves: float) -> float:
        return self.setup + solves * self.solve


@dataclasses.dataclass
class _Part:
    indices: np.ndarray
    matrix: sparse.csr_array | LinearOperator
    ordering: Ordering | None
    factorises: bool
    cost: Cost

    @property
    def fits(self) -> bool:
        """Whether its factors would."""
        ordering = self.ordering
        return ordering is not None and ordering.elements * _BYTES_OF_AN_ELEMENT < host_bytes() / 2


class ShiftedSystems:
    """The equations of one matrix A.

    Args:
        matrix: A, or its action if it has too many elements to list.
        square: How the unknowns form a matrix, if they do.
        direct: Whether to use LU or GMRES, or None for the quicker.
        solves: About how many there will be for each shift.
        sides: Gives G and K† of the preconditioner. By default they are read from A.
    """

    def __init__(
        self,
        matrix: sparse.csr_array | LinearOperator,
        square: Square | None,
        *,
        direct: bool | None = None,
        solves: int = 4,
        sides: Callable[[], tuple[np.ndarray, np.ndarray | None]] | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.matrix, self.square, self.direct = matrix, square, direct
        self.meter = meter or Meter()
        self._solves, self._sides = solves, sides
        self.labels = np.zeros(matrix.shape[0], np.int32)  # the block of each unknown
        if sparse.issparse(matrix):
            matrix.eliminate_zeros()
            pattern = sparse.csr_array(
                (np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
            )
            self.labels = connected_components(pattern, directed=False)[1]
        self._parts: list[_Part] = []
        self._part_of_block = np.full(self.labels.max() + 1, -1)
        self._inverses: dict[tuple[complex, Border | None], Inverse] = {}

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """The unknowns of each block."""
        order = np.argsort(self.labels, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.labels))[:-1])

    def blocks_of(self, x: np.ndarray) -> np.ndarray:
        """The labels of those that x fills."""
        return np.flatnonzero(np.bincount(self.labels[x != 0]))

    def parts_of(self, x: np.ndarray) -> list[_Part]:
        """Those that x fills. Its blocks that are in none yet become one."""
        blocks = self.blocks_of(x)
        if len(new := blocks[self._part_of_block[blocks] < 0]):
            self._part_of_block[new] = len(self._parts)
            self._parts.append(self._new_part(np.flatnonzero(np.isin(self.labels, new))))
        return [self._parts[i] for i in np.unique(self._part_of_block[blocks])]

    def cost_of(self, x: np.ndarray) -> Cost:
        costs = [part.cost for part in self.parts_of(x)]
        return Cost(sum(c.setup for c in costs), sum(c.solve for c in costs))

    def bytes_of(self, x: np.ndarray, iterations: float) -> float:
        """What a solve with a real shift holds: copies of the matrix, and factors or a basis."""
        held = 0.0
        for part in self.parts_of(x):
            listed = part.matrix.nnz if sparse.issparse(part.matrix) else 0
            if part.factorises and part.ordering is not None:
                # SuperLU keeps a row index beside each element of U, which is half of them.
                held += _BYTES_OF_A_REAL_ELEMENT * 4 * listed + 10 * part.ordering.elements
            else:
                vectors = min(iterations, _LONGEST_CYCLE, _NUMBERS_IN_A_CYCLE / len(part.indices))
                held += _BYTES_OF_A_REAL_ELEMENT * 2 * listed + 8 * (vectors + 40) * len(
                    part.indices
                )
        return held

    def factorises(self, x: np.ndarray) -> bool:
        return all(part.factorises for part in self.parts_of(x))

    def at(self, shift: complex, border: Border | None = None) -> "Inverse":
        """That of σ - A. A `border` may link only blocks that are first met together."""
        key = shift, border
        is_known = key in self._inverses
        self._inverses[key] = self._inverses.pop(key) if is_known else Inverse(self, shift, border)
        elements = sum(p.ordering.elements for p in self._parts if p.ordering and p.factorises)
        while len(self._inverses) > max(min(_KEPT_SHIFTS, _KEPT_ELEMENTS / (elements + 1)), 1):
            del self._inverses[next(iter(self._inverses))]
        return self._inverses[key]

    def _new_part(self, indices: np.ndarray) -> _Part:
        matrix, ordering = self.matrix, None
        by_lu = by_gmres = Cost(np.inf, np.inf)
        if sparse.issparse(matrix):
            matrix = matrix if len(indices) == len(self.labels) else matrix[indices][:, indices]
            ordering = ordering_of(matrix, indices, self.square)
            by_lu = Cost(
                20 * _PER_CALL + ordering.seconds, _PER_CALL + ordering.elements * PER_ELEMENT
            )
        if self.square is not None:
            cube = float(self.square.levels) ** 3
            iteration = 5 * _PER_CALL + cube * sylvester.PER_SOLVE + 40 * len(indices) * PER_ELEMENT
            by_gmres = Cost(cube * sylvester.PER_DECOMPOSITION, _TYPICAL_ITERATIONS * iteration)
        part = _Part(indices, matrix, ordering, False, by_gmres)
        is_quicker = by_lu.of(self._solves) < by_gmres.of(self._solves)
        if part.fits and (is_quicker if self.direct is None else self.direct):
            part.factorises, part.cost = True, by_lu
        elif self.direct:
            part.cost = Cost(np.inf, np.inf)
        return part

    @functools.cached_property
    def one_sided(self) -> sylvester.Sylvester:
        assert self.square is not None
        self.meter.seconds += float(self.square.levels) ** 3 * sylvester.PER_DECOMPOSITION
        sides = self._sides() if self._sides else _sides_of(self.matrix, self.square)
        with one_blas_thread(if_so=len(self.labels) <= LARGEST_ON_ONE_THREAD):
            return sylvester.Sylvester(*sides)


def _sides_of(matrix: sparse.csr_array, square: Square) -> tuple[np.ndarray, np.ndarray | None]:
    """G and K† for which GX + XK agrees with A on the first column and on the first row of X."""
    n = square.levels
    down, along = np.arange(n) * n, np.arange(n)

    def part(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return matrix[rows][:, columns].toarray()

    shared = matrix[0, 0] / 2 * np.eye(n)
    if not square.is_packed:
        return part(down, down) - shared, (part(along, along) - shared).conj()
    even, odd = part(down, down) + part(along, along), part(down, along) - part(along, down)
    return (even + 1j * odd) / 2 - shared, None


class Inverse:
    """That of σ - A for one shift. A part is factorised when it is first needed."""

    def __init__(self, systems: ShiftedSystems, shift: complex, border: Border | None) -> None:
        self._systems, self._shift, self._border = systems, shift, border
        self._dtype = np.result_type(systems.matrix.dtype, shift)
        self._solvers: dict[int, _PartSolver] = {}

    def solve(self, b: np.ndarray, *, transposed: bool = False, share: float = 0.0) -> np.ndarray:
        """x, with a residual of at most this `share` of b, or else of rounding.

        A part that is singular, or that nothing can solve, is NaN.
        """
        if np.iscomplexobj(b) and self._dtype.kind != "c":
            real, imaginary = (
                self.solve(x, transposed=transposed, share=share) for x in (b.real, b.imag)
            )
            return real + 1j * imaginary
        x = np.zeros(len(b), self._dtype)
        for part in self._systems.parts_of(b):
            if id(part) not in self._solvers:
                self._solvers[id(part)] = _PartSolver(
                    self._systems, part, self._shift, self._border
                )
            own = b[part.indices].astype(self._dtype)
            size = np.abs(own).max()  # at unit size no square underflows
            x[part.indices] = size * self._solvers[id(part)].solve(own / size, transposed, share)
        return x


class _PartSolver:
    def __init__(
        self, systems: ShiftedSystems, part: _Part, shift: complex, border: Border | None
    ) -> None:
        # Not the `systems` themselves, whose factors would then wait for the garbage collector.
        self._square, self._meter, self._direct = systems.square, systems.meter, systems.direct
        self._one_sided = (
            None if part.factorises or systems.direct or not systems.square else systems.one_sided
        )
        self._part, self._shift, size = part, shift, len(part.indices)
        self._work = 2 if np.result_type(part.matrix.dtype, shift).kind == "c" else 1
        added = sparse.eye_array(size, format="csr") * shift
        self._dense_row = None
        if border is not None and border.row in part.indices:
            (columns,) = np.nonzero(np.isin(part.indices, border.columns))
            self._dense_row = int(np.searchsorted(part.indices, border.row))
            places = np.full(len(columns), self._dense_row), columns
            added += sparse.csr_array((np.full(len(columns), border.value), places), (size, size))
        if sparse.issparse(part.matrix):
            self._matrix = added - part.matrix
            self._magnitudes = abs(self._matrix)
        else:
            # Such an action has a norm of at most one.
            self._matrix = sparse.linalg.aslinearoperator(added) - part.matrix
            self._magnitudes = sparse.eye_array(size, format="csr") * (1 + abs(shift))

    def solve(self, b: np.ndarray, transposed: bool, share: float) -> np.ndarray:
        if not np.isfinite(b).all():
            return b * np.nan
        if self._one_sided is not None:
            with one_blas_thread(if_so=len(b) <= LARGEST_ON_ONE_THREAD):
                x = self._refined(self._by_gmres, _MOST_CYCLES, b, transposed, share)
            if np.isfinite(x).all() or self._direct is False or not self._part.fits:
                return x
            self._one_sided, self._part.factorises = None, True
        if not self._part.factorises or self._factors is None:
            return b * np.nan
        return self._refined(self._by_lu, 4, b, transposed, share)

    def _refined(
        self,
        inverse: Callable[[np.ndarray, bool, float], np.ndarray],
        most_rounds: int,
        b: np.ndarray,
        transposed: bool,
        share: float,
    ) -> np.ndarray:
        """Iterative refinement, which for GMRES is restarting."""
        matrix, magnitudes = self._matrix, self._magnitudes
        if transposed:
            matrix, magnitudes = matrix.T, magnitudes.T
        x, residual = np.zeros_like(b), b
        whole = size = float(np.linalg.norm(b))
        floor = ROUNDING * whole
        for _ in range(most_rounds):
            x = x + inverse(residual, transposed, max(share * whole, _AIM * floor) / size / 2)
            residual = b - matrix @ x
            before, size = size, float(np.linalg.norm(residual))
            floor = ROUNDING * (float(np.linalg.norm(magnitudes @ np.abs(x))) + whole)
            if size <= max(share * whole, _AIM * floor) or not size < 0.5 * before:
                break
        return x if size <= max(share * whole, _ACCEPTED * floor) else x * np.nan

    @functools.cached_property
    def _factors(self) -> tuple[SuperLU, np.ndarray, np.ndarray] | None:
        """With the order of the unknowns and the size of each equation. None if it is singular."""
        ordering = self._part.ordering
        assert ordering is not None
        self._meter.seconds += self._work * (20 * _PER_CALL + ordering.seconds)
        order = np.arange(self._matrix.shape[0]) if ordering.order is None else ordering.order
        if self._dense_row is not None:
            order = np.append(order[order != self._dense_row], self._dense_row)
        # Dividing each equation by its size keeps a slow decay apart from a fast phase.
        sizes = self._magnitudes.sum(1)[order]
        if not (sizes > 0).all():
            return None
        scaled = self._matrix[order].tocsc()[:, order]
        scaled.data /= sizes[scaled.indices]
        # SuperLU corrupts its memory if it runs out of elements to pivot on.
        if not scaled.diagonal().all():
            # This constructor narrows the indices to 32 bits, as SciPy's matching needs.
            pattern = sparse.csr_matrix((scaled.data, scaled.indices, scaled.indptr), scaled.shape)
            if structural_rank(pattern) < len(order):
                return None
        try:
            factors = splu(
                scaled,
                permc_spec="MMD_AT_PLUS_A" if ordering.order is None else "NATURAL",
                diag_pivot_thresh=_PIVOT_THRESHOLD,
                relax=1,
                panel_size=4,
                options={"SymmetricMode": True},
            )
        except RuntimeError:
            return None
        return factors, order, sizes

    def _by_lu(self, b: np.ndarray, transposed: bool, _: float) -> np.ndarray:
        assert self._factors is not None
        factors, order, sizes = self._factors
        self._meter.seconds += 3 * _PER_CALL + self._work * factors.nnz * PER_ELEMENT
        x = np.empty_like(b)
        x[order] = (
            factors.solve(b[order], "T") / sizes if transposed else factors.solve(b[order] / sizes)
        )
        return x

    def _by_gmres(self, b: np.ndarray, transposed: bool, share: float) -> np.ndarray:
        matrix = self._matrix.T if transposed else self._matrix
        longest = min(_LONGEST_CYCLE, max(_NUMBERS_IN_A_CYCLE // len(b), 20))
        precondition = functools.partial(self._precondition, transposed=transposed)
        found, iterations = gmres(
            lambda y: matrix @ precondition(y), b, share, longest, self._meter.watch
        )
        self._meter.seconds += self._work * iterations * self._part.cost.solve / _TYPICAL_ITERATIONS
        return precondition(found)

    def _precondition(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        assert self._square is not None and self._one_sided is not None
        n, is_packed = self._square
        # The transposed map is the adjoint one between conjugates.
        square = np.zeros(n * n, b.dtype)
        square[self._part.indices] = b.conj() if transposed else b
        square = square.reshape(n, n)
        if is_packed:
            square = (0.5 + 0.5j) * square + (0.5 - 0.5j) * square.T
        square = self._one_sided.solve(square, self._shift, adjoint=transposed)
        if is_packed:
            square = (0.5 - 0.5j) * square + (0.5 + 0.5j) * square.T
        x = square.ravel()[self._part.indices]
        return x.real if b.dtype.kind != "c" else x.conj() if transposed else x
