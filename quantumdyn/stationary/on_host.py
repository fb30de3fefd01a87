"""A Liouvillian as SciPy's sparse matrix, with the solvers of its equations."""

import dataclasses
import functools
import weakref
from typing import Protocol, cast

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from .._dry_runs import Call, record
from .._precision import dry_run
from ..devices.resources import host_bytes, require_memory
from ..errors import TooLargeError
from ..linalg.host.ordering import Square
from ..linalg.host.shifted import Border, ShiftedSystems
from ..operators import structure
from ..operators.kernel import Entries, Kernel
from ..operators.superoperator import PackedGenerator, pack, unpack

# The matrix is listed if it has at most this many elements in all, or else in each row. Dense
# operators give far more, and then act on ρ as matrices.
_FEW_ELEMENTS, _FEW_IN_A_ROW = 300_000, 60
# The real numbers that listing takes for each element, on the way.
_NUMBERS_OF_AN_ELEMENT = 12
# A dry run of the performance model makes such a solve, and only records a longer one.
_SECONDS_OF_A_QUICK_SOLVE = 0.01


class Source(Protocol):
    """What is read from a `Liouvillian`, which holds the `HostMatrices` in turn."""

    @property
    def kernel(self) -> Kernel: ...
    @property
    def scale(self) -> np.ndarray: ...
    @property
    def size(self) -> int: ...
    @property
    def is_lindblad(self) -> bool: ...
    @property
    def identity(self) -> np.ndarray: ...
    def elements(self) -> list[Entries]: ...
    def energies_and_rest(self) -> tuple[np.ndarray, Kernel]: ...
    def drift(self) -> np.ndarray: ...
    def jumps(self) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class LinearCall(Call):
    """A solve in a dry run. Its operand is the right-hand side."""

    liouvillian: Source | None  # which the `systems` refer to only weakly
    systems: ShiftedSystems
    shift: complex
    border: Border | None
    transposed: bool
    share: float  # of b, which may remain as the residual


class HostMatrices:
    def __init__(self, liouvillian: Source, direct: bool | None) -> None:
        # Weakly, so that the factors need not wait for the garbage collector.
        self._liouvillian = cast(Source, weakref.proxy(liouvillian))
        self._source = weakref.ref(liouvillian)
        self._direct, self._count = direct, _count_of_elements(liouvillian)
        is_few = self._count <= max(_FEW_ELEMENTS, _FEW_IN_A_ROW * liouvillian.kernel.size)
        self.systems = self._new_systems(
            is_listed=is_few or bool(self._direct) or not liouvillian.is_lindblad
        )
        self._acting = self.systems.matrix

    def _new_systems(self, *, is_listed: bool) -> ShiftedSystems:
        liouvillian = self._liouvillian
        if is_listed:
            what = f"the elements of the Liouvillian of {liouvillian.size} levels"
            require_memory({what: _NUMBERS_OF_AN_ELEMENT * self._count})
        systems = ShiftedSystems(
            _listed(liouvillian) if is_listed else _by_products(liouvillian),
            Square(liouvillian.size, is_packed=liouvillian.is_lindblad),
            direct=self._direct,
            sides=(lambda: (liouvillian.drift(), None)) if liouvillian.is_lindblad else None,
        )
        # The trace links the blocks that have populations, so they are met together.
        if systems.cost_of(liouvillian.identity).setup == np.inf:
            raise TooLargeError(
                f"the factors of the Liouvillian of {liouvillian.size} levels would not fit into "
                "memory. Pass `direct=False`"
            )
        return systems

    def list_if_it_fits(self) -> bool:
        """Whether the matrix is listed now, and was not before."""
        fits = 8 * _NUMBERS_OF_AN_ELEMENT * self._count < host_bytes() / 4
        if is_new := fits and not sparse.issparse(self.systems.matrix):
            self.systems = self._new_systems(is_listed=True)
        return is_new

    @functools.cached_property
    def _transposed(self) -> sparse.csc_array | LinearOperator:
        return self._acting.T

    def act(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        return (self._transposed if transposed else self._acting) @ x

    @property
    def factorises(self) -> bool:
        return self.systems.factorises(self._liouvillian.identity)

    def block_of_trace(self) -> np.ndarray:
        return np.isin(self.systems.labels, self.systems.blocks_of(self._liouvillian.identity))

    def solve(
        self,
        b: np.ndarray,
        shift: complex,
        border: float,
        level: int,
        transposed: bool,
        share: float,
    ) -> np.ndarray:
        """That of (shift - 𝓛)x + border · tr x · |level⟩⟨level| = b. NaN if nothing can find it."""
        n = self._liouvillian.size
        row = Border(level * (n + 1), range(0, n * n, n + 1), border) if border else None
        if (
            dry_run.value
            and self.systems.cost_of(self._liouvillian.identity).of(1) > _SECONDS_OF_A_QUICK_SOLVE
        ):
            if b.any():
                record(LinearCall(self._source(), self.systems, shift, row, transposed, share), [b])
            return b * np.nan  # which ends all refinement
        x = self.systems.at(shift, row).solve(b, transposed=transposed, share=share)
        may_factorise = self._direct is None and np.isfinite(b).all()
        if not np.isfinite(x).all() and may_factorise and self.list_if_it_fits():
            return self.solve(b, shift, border, level, transposed, share)
        return x


def _count_of_elements(liouvillian: Source) -> int:
    """Before those at one place are summed."""
    kernel = liouvillian.kernel
    if not isinstance(kernel, PackedGenerator):
        return kernel.size * min(kernel.width, kernel.size)

    def count(entries: Entries) -> int:
        return len(structure.nonzero(entries).rows)

    jumps = sum(
        count(a.entries()) * count(b.entries()) for a, b in (x.sides for x in kernel.sandwiches)
    )
    return 2 * liouvillian.size * count(kernel.hamiltonian.entries()) + jumps


def _listed(liouvillian: Source) -> sparse.csr_array:
    n, pieces = liouvillian.size, []
    for rows, columns, values in liouvillian.elements():
        if not liouvillian.is_lindblad:
            pieces.append((rows, columns, values.join().astype(complex)))
            continue
        # If 𝓛 turns a packed matrix into Z, the packed result is Re Z - (Im Z)ᵀ.
        if values.re is not None:
            pieces.append((rows, columns, values.re))
        if values.im is not None:
            pieces.append((rows % n * n + rows // n, columns, -values.im))
    rows, columns, numbers = (np.concatenate(x) for x in zip(*pieces, strict=True))
    places = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((numbers / liouvillian.scale, places), (n * n, n * n))


def _by_products(liouvillian: Source) -> LinearOperator:
    """GX + XG† + Σ L X L†, in which the energies enter as differences."""
    energies, rest = liouvillian.energies_and_rest()
    turning = -1j * (energies[:, None] - energies[None]) / liouvillian.scale
    drift, jumps = -1j * rest.dense().join() / liouvillian.scale, liouvillian.jumps()
    adjoints = drift.conj().T, jumps.conj().swapaxes(1, 2)

    def act(x: np.ndarray, is_adjoint: bool) -> np.ndarray:
        if np.iscomplexobj(x):
            return act(x.real, is_adjoint) + 1j * act(x.imag, is_adjoint)
        rho = unpack(x.ravel())
        (G, L), (_, back) = (adjoints, (drift, jumps)) if is_adjoint else ((drift, jumps), adjoints)
        half = G @ rho
        total = (
            (-turning if is_adjoint else turning) * rho
            + half
            + half.conj().T
            + (L @ rho @ back).sum(0)
        )
        return pack(total)

    forward, backward = (functools.partial(act, is_adjoint=flag) for flag in (False, True))
    return LinearOperator((liouvillian.kernel.size,) * 2, forward, backward, dtype=float)
