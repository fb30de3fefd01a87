"""Kernels that store their matrix elements: by diagonals (DIA), dense, and sparse (COO or ELL)."""

import jax
import jax.numpy as jnp
import numpy as np
from equinox import field
from jax import Array, lax

from .._arrays import Numbers, namespace
from .._tracing import Fingerprint, value_key
from ..linalg import planes, shards
from ..linalg.spectral import matmul
from ..linalg.split import Split, total
from .kernel import Entries, Kernel, bound_from_sums, joined, levels_first, scatter
from .origins import merged_from

# The sizes for which `Dense.bound` spends three matrix products on a much tighter bound than sums
# of magnitudes give.
_TIGHTLY_BOUNDED = range(5, 513)
# `Rows.act` unrolls its loop for states of fewer numbers than this. XLA stores all that it gathers,
# so a larger state keeps the loop, which holds one gathered copy at a time.
_GATHERED_AT_ONCE = 1 << 18


def _shifted(values: Numbers, by: int) -> Numbers:
    """`result[i] = values[i + by]`, and zero past the ends."""
    sharding = shards.current()
    if sharding and len(values) == sharding.levels and namespace(values) is jnp:
        return shards.shifted(values, by)
    if by == 0:
        return values
    size = len(values)
    zeros_before, zeros_after = max(-by, 0), max(by, 0)
    if isinstance(values, np.ndarray):
        result = np.zeros(values.shape, values.dtype)
        result[zeros_before : size - zeros_after] = values[zeros_after : size - zeros_before]
        return result
    widths = [(zeros_before, zeros_after)] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, widths)[zeros_after:][:size]


class Banded(Kernel):
    """A matrix stored by diagonals: (A y)[r] = Σ_i `diagonals[i][r]` · y[r + `offsets[i]`].

    The offsets ascend. Each diagonal has the shape `(size,)`, and is zero where its column would
    lie outside the matrix.
    """

    offsets: tuple[int, ...] = field(static=True)
    diagonals: tuple[Split, ...]

    @classmethod
    def of(cls, bands: dict[int, Split]) -> "Banded":
        """The matrix with these diagonals, keyed by their offsets."""
        offsets = tuple(sorted(bands))
        return cls(bands[offsets[0]].shape[0], offsets, tuple(bands[o] for o in offsets))

    @property
    def bands(self) -> dict[int, Split]:
        return dict(zip(self.offsets, self.diagonals, strict=True))

    def _on_shards(self, y: Array) -> Split:
        """`act` on a state that is split over devices, with one exchange for each band."""

        def band(offset: int, diagonal: Split) -> Split:
            source = shards.shifted(y, offset)
            return diagonal.map(lambda part: planes.along(part, y) * source)

        return total([band(*item) for item in self.bands.items()])

    def act(self, y: Array, axis: int = 0) -> Split:
        if shards.current():
            return levels_first(self._on_shards, y, axis)
        before, after = max(-self.offsets[0], 0), max(self.offsets[-1], 0)
        widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(y.ndim)]
        padded = lax.pad(y, np.zeros((), y.dtype), widths)

        def band(offset: int, diagonal: Split) -> Split:
            start = before + offset
            source = lax.slice_in_dim(padded, start, start + self.size, axis=axis) if offset else y
            return diagonal.map(lambda part: planes.along(part, y, axis) * source)

        return total([band(*item) for item in self.bands.items()])

    def times_band(self, other: "Banded") -> "Banded":
        """The product of two matrices of one band each."""
        (p,), (q,) = self.offsets, other.offsets
        (a,), (b,) = self.diagonals, other.diagonals
        # (AB)[r, r + p + q] = a[r] · b[r + p]
        if abs(p + q) >= self.size:
            return Banded(self.size, (0,), (Split(np.zeros(self.size)),))
        return Banded(self.size, (p + q,), (a * b.map(lambda part: _shifted(part, p)),))

    def dag(self) -> "Banded":
        def mirrored(offset: int, diagonal: Split) -> Split:
            return diagonal.conj().map(lambda part: _shifted(part, -offset))

        bands = {-offset: mirrored(offset, d) for offset, d in self.bands.items()}
        return merged_from(Banded.of(bands), "adjoint", self)

    def entries(self) -> Entries:
        def band(offset: int, diagonal: Split) -> Entries:
            rows = np.arange(max(-offset, 0), self.size - max(offset, 0))
            # A band that is all zeros keeps its place, so that a zero parameter changes nothing.
            if namespace(diagonal) is np and (filled := diagonal.abs()[rows] != 0).any():
                rows = rows[filled]
            return Entries(rows, rows + offset, diagonal.map(lambda part: part[rows]))

        return joined([band(*item) for item in self.bands.items()])

    def defects(self) -> float:
        """The largest element of |A - A†|, for values on the host."""
        bands = self.bands
        largest = 0.0
        for offset, diagonal in bands.items():
            defect = diagonal.join()
            if -offset in bands:
                defect = defect - _shifted(bands[-offset].join(), offset).conj()
            largest = max(largest, np.abs(defect).max())
        return largest

    def bound(self) -> Array:
        row_sums, column_sums = (sum(d.abs() for d in k.diagonals) for k in (self, self.dag()))
        return bound_from_sums(jnp.asarray(row_sums), jnp.asarray(column_sums))

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        bands = self.bands
        diagonal = bands.pop(0, None)
        return diagonal, Banded.of(bands) if bands else None

    @property
    def width(self) -> int:
        return len(self.offsets)


class Dense(Kernel):
    """A matrix that stores all of its `(size, size)` elements."""

    matrix: Split

    def act(self, y: Array, axis: int = 0) -> Split:
        return self.matrix.map(lambda part: planes.real_product(part, y, axis))

    def dag(self) -> "Dense":
        matrix = self.matrix.conj().map(lambda part: part.swapaxes(0, 1))
        return merged_from(Dense(self.size, matrix), "adjoint", self)

    def entries(self) -> Entries:
        rows, columns = np.divmod(np.arange(self.size**2), self.size)
        return Entries(rows, columns, self.matrix.map(lambda part: part.ravel()))

    def dense(self) -> Split:
        return self.matrix

    def bound(self) -> Array:
        magnitudes = self.matrix.abs()
        loose = bound_from_sums(magnitudes.sum(1), magnitudes.sum(0))
        if self.size not in _TIGHTLY_BOUNDED:
            return loose
        # Scaled to a norm of at most one, so that its powers cannot overflow.
        unit = self.matrix.map(lambda part: part / jnp.where(loose > 0, loose, 1))
        power = matrix_product(unit.conj().map(jnp.transpose), unit)
        for _ in range(2):
            power = matrix_product(power, power)
        # ‖A‖⁸ is the largest eigenvalue of (A†A)⁴, which is at most any norm of that matrix.
        return loose * jnp.minimum(power.abs().sum(0).max() ** 0.125, 1)

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        off = 1 - np.eye(self.size)
        rest = Dense(self.size, self.matrix.map(lambda part: part * off))
        return self.matrix.map(lambda part: part.diagonal()), rest

    @property
    def width(self) -> int:
        return self.size


def matrix_product(a: Split, b: Split) -> Split:
    """The product of two complex matrices, by NumPy if both are on the host."""
    if namespace(a, b) is np:
        return a.bilinear(b, np.matmul)
    return a.bilinear(b, matmul)


class Pattern(Fingerprint):
    """The positions of a sparse matrix's elements. It is static, and compares by value."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray) -> None:
        self.rows, self.columns = rows.astype(np.int32), columns.astype(np.int32)
        super().__init__(value_key((self.rows, self.columns)))

    def by_row(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The ELLPACK layout, in which every row is padded to the length of the longest.

        Returns two `(width, size)` arrays: the index of each row's elements in the list of values,
        and their columns. Padding has the index one past the last value, and column 0.
        """
        order = np.argsort(self.rows, kind="stable")
        rows = self.rows[order]
        place = np.arange(len(rows)) - np.searchsorted(rows, rows)
        slots = np.full((place.max(initial=0) + 1, size), len(rows), np.int32)
        slots[place, rows] = order
        return slots, np.append(self.columns, np.int32(0))[slots]

    def __repr__(self) -> str:
        return f"Pattern({len(self.rows)} elements)"


class Sparse(Kernel):
    """A matrix in coordinate format. It acts by a gather and a scatter-add."""

    pattern: Pattern = field(static=True)
    values: Split

    @classmethod
    def of(cls, size: int, entries: Entries) -> "Sparse":
        return cls(size, Pattern(entries.rows, entries.columns), entries.values)

    def act(self, y: Array, axis: int = 0) -> Split:
        sources = jnp.moveaxis(y, axis, 0)[self.pattern.columns]

        def apply_part(part: Array) -> Array:
            products = planes.along(part, sources) * sources
            return jnp.moveaxis(
                jax.ops.segment_sum(products, self.pattern.rows, self.size), 0, axis
            )

        return self.values.map(apply_part)

    def dag(self) -> "Sparse":
        rows, columns, values = self.entries()
        adjoint = self.of(self.size, Entries(columns, rows, values.conj()))
        return merged_from(adjoint, "adjoint", self)

    def entries(self) -> Entries:
        return Entries(self.pattern.rows, self.pattern.columns, self.values)

    def bound(self) -> Array:
        rows, columns, values = self.entries()
        sums = (jax.ops.segment_sum(values.abs(), where, self.size) for where in (rows, columns))
        return bound_from_sums(*sums)

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        from_diagonal = self.pattern.rows == self.pattern.columns
        if not from_diagonal.any():
            return None, self
        on, off = (self.entries().select(which) for which in (from_diagonal, ~from_diagonal))
        return scatter((self.size,), on.rows, on.values), self.of(self.size, off)

    @property
    def width(self) -> int:
        # The mean number of elements in a row, rounded up.
        return -(-len(self.pattern.rows) // self.size)


class Rows(Sparse):
    """A sparse matrix with few elements in each row. It acts in ELLPACK layout, with no scatter."""

    def act(self, y: Array, axis: int = 0) -> Split:
        slots, columns = self.pattern.by_row(self.size)

        def apply_part(part: Array) -> Array:
            values = jnp.pad(part, ((0, 1), (0, 0)))[slots]

            def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
                slot_values, slot_columns = slot
                sources = jnp.take(y, slot_columns, axis, mode="clip")
                return total + planes.along(slot_values, y, axis) * sources, None

            zero = jnp.zeros((*y.shape[:-1], max(y.shape[-1], part.shape[-1])), y.dtype)
            unroll = y.size < _GATHERED_AT_ONCE
            product, _ = lax.scan(add, zero, (values, jnp.asarray(columns)), unroll=unroll)
            return product

        return self.values.map(apply_part)
