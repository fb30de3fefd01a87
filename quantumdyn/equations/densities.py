"""Density matrices on their way into the time loop, and traces of them there."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import complex_dtype, roundoff
from .._programs import bounded_jit
from .._pytree import Pytree
from ..devices.meshes import unfixed
from ..devices.resources import require_memory
from ..engines.xla.problem import Observable, replace
from ..linalg import planes, shards
from ..linalg.elementary import transposed_apart
from ..linalg.shards import Sharding
from ..linalg.split import Split
from ..operators.constant import Operator, common_dims
from ..operators.driven import TimeOperator
from ..operators.explicit import Sparse
from ..operators.superoperator import pack, pack_general
from ..operators.symmetry import acts_hermitian
from ..solvers.arguments import (
    Observables,
    Options,
)
from ..solvers.initial import initial_rounding
from ..solvers.placing import split_rows
from ..states import require_dims, state_array

_NEGLIGIBLE = 256


def require_room(H: TimeOperator, options: Options, *, matrices: int = 1) -> None:
    """Refuse to evolve more density matrices than fit."""
    n = H.shape[0]
    what = f"density matrices of {n} levels. `qd.mcsolve` needs only kets"
    if matrices > 1:
        what = f"{matrices} density matrices of {n} levels, evolved side by side"
    numbers = options.on_each_device(matrices * n**2)
    require_memory({what: 12 * numbers} | options.saved_numbers(2 * numbers))


class Start(Pytree):
    """An initial ket or matrix."""

    array: Numbers
    # None where that is not known. Real expectation values then need it checked at run time.
    hermitian: bool | None = eqx.field(static=True)
    asserted: Operator | None = None
    rounding: Numbers | None = None  # its error from single precision, if it may have one

    def matrix(self) -> Numbers:
        if isinstance(self.array, np.ndarray) and not shards.current():
            given = self.array + 0j
            return np.outer(given, given.conj()) if given.ndim == 1 else given
        array = jnp.asarray(self.array, complex_dtype())
        if array.ndim == 1:
            array = shards.whole(array)[:, None] * shards.whole(array).conj()[None]
        return shards.split(array)

    def columns(self) -> Numbers:
        """Real planes: the packed Hermitian part, and the other part if there may be one."""
        if self.hermitian:
            return pack(self.matrix())[:, None, None]
        both = pack_general(self.matrix())
        return namespace(both).stack([both.real, both.imag], axis=1)[:, None]

    def joined_values(
        self, observables: Observables, by_column: dict[Any, Numbers]
    ) -> dict[Any, Numbers]:
        """Those of the whole matrix, from the `(times, columns)` values of its `columns`."""
        pairs = zip(observables.names, observables.operators, strict=True)
        return {
            name: by_column[name][:, 0] if self.gives_real(a) else joined(by_column[name])
            for name, a in pairs
        }

    def gives_real(self, observable: TimeOperator) -> bool:
        return self.hermitian is not False and observable.hermitian

    def is_as_trusted(self, observables: Observables, tol: Numbers) -> Numbers:
        """False if it is not Hermitian, though that was asserted or real values rest on it."""
        trusted = self.asserted is not None or any(map(self.gives_real, observables.operators))
        return self.is_hermitian(tol) if trusted else np.True_

    def is_hermitian(self, tol: Numbers) -> Numbers:
        """Whether it is, as far as that was taken on trust or is unknown."""
        if self.asserted is not None and (sharding := shards.current()):
            return ~(_asymmetry(lax.stop_gradient(self.matrix()), sharding) > 64 * roundoff())
        if self.asserted is not None:
            return acts_hermitian(self.asserted._kernel)
        if self.hermitian:
            return np.True_
        kept, lost = planes.column_norms(lax.stop_gradient(self.columns())[..., None])[:, 0]
        return ~(lost > jnp.maximum(tol, 64 * roundoff()) * kept)

    def growth(self) -> Array:
        """How many times a channel can raise the norm: at most the trace norm over the norm."""
        if self.array.ndim == 1:
            return jnp.ones((), self.array.real.dtype)
        sizes = planes.column_norms(
            lax.stop_gradient(planes.from_complex(self.matrix()))[..., None]
        )
        sizes /= jnp.maximum(sizes.max(), jnp.finfo(sizes.dtype).tiny)
        ratio = sizes.sum() / jnp.sqrt(jnp.square(sizes).sum())
        return jnp.where(ratio > 1, ratio, 1)


def joined(columns: Numbers) -> Numbers:
    """`(..., 1)` as it is, and `(..., 2)` as the first plus i times the second."""
    if columns.shape[-1] == 1:
        return columns.reshape(columns.shape[:-1])
    parts = columns.astype(complex_dtype())
    return parts[..., 0] + 1j * parts[..., 1]


def population_scale(stacked: Numbers, n: int) -> Numbers:
    """For `(n², k)` stacked matrices, one over each trace, or over the norm if that is more."""
    xp = namespace(stacked)
    sizes = xp.maximum(xp.abs(stacked[:: n + 1]).sum(0), xp.linalg.norm(stacked, axis=0))
    return 1 / xp.where(sizes > 0, sizes, 1)


def as_start(
    rho0: Any,
    H: TimeOperator,
    *,
    hermitian: bool = False,
    sharding: Sharding | None = None,
    name: str = "rho0",
) -> Start:
    """With `hermitian`, a concrete matrix that is not is refused."""
    start = (
        _as_start(rho0, H, hermitian, name)
        if sharding is None
        else _split(rho0, H, hermitian, sharding)
    )
    return replace(start, rounding=initial_rounding(rho0, start.array))


def _split(rho0: Any, H: TimeOperator, hermitian: bool, sharding: Sharding) -> Start:
    if (
        isinstance(rho0, jax.Array)
        and rho0.shape == H.shape
        and not is_traced((rho0, jnp.zeros(())))
    ):
        rows = split_rows(rho0, sharding)
        return Start(rows, bool(_asymmetry(rows, sharding) <= _NEGLIGIBLE * roundoff()))
    start = _as_start(rho0, H, hermitian)
    array = split_rows(start.array, sharding) if start.array.ndim == 2 else start.array
    return Start(array, start.hermitian, unfixed(start.asserted))


@functools.partial(bounded_jit, static=(1,))
def _asymmetry(matrix: Array, sharding: Sharding) -> Array:
    with shards.scope(sharding):
        return jnp.abs(matrix - transposed_apart(matrix, 0).conj()).max() / jnp.abs(matrix).max()


def _as_start(rho0: Any, H: TimeOperator, hermitian: bool, name: str = "rho0") -> Start:
    n = H.shape[0]
    require_dims(rho0, name, H)
    if isinstance(rho0, Operator):
        common_dims(H, rho0, f"`H` and `{name}`")
        matrix = rho0.to_dense() if is_traced(rho0) else np.asarray(rho0)
        if rho0.hermitian:
            return Start(matrix, True, rho0 if rho0._asserted else None)
        rho0 = matrix
    array = state_array(rho0, name)
    if array.shape in ((n,), (n, 1)) and array.shape != (n, n):
        return Start(array.reshape(n), True)
    if array.shape != (n, n):
        raise ValueError(
            f"`{name}` must have shape ({n},) or ({n}, {n}) to match `H`, got {array.shape}"
        )
    if is_traced(array):
        return Start(array, None)
    defect = np.abs(array - array.conj().T).max()
    if hermitian and defect > 1e-6 * np.abs(array).max():
        raise ValueError(f"`{name}` must be a ket or a density matrix, but it is not Hermitian")
    if hermitian or not defect > _NEGLIGIBLE * roundoff() * np.abs(array).max():
        return Start((array + array.conj().T) / 2, True)
    return Start(array, False)


class Trace(Observable):
    """tr(Aρ) of packed matrices, for a `Sparse` A."""

    is_check: bool = eqx.field(static=True, default=False)  # whether no user asked for it

    def _read(self, y: Array) -> tuple[Split, Array, Array]:
        """The entries of A, and the packed elements at their places and at the mirrored ones."""
        rows, columns, values = self.kernel.entries()
        n = np.int64(self.kernel.size)  # n² may not fit the 32 bits of the positions
        y = y.reshape(-1, 1, *y.shape[2:])
        return values, y[columns * n + rows], y[rows * n + columns]

    def largest_read(self, y: Array) -> Array | None:
        if self.is_check:
            return None
        values, direct, mirrored = self._read(y)
        counts = planes.along(jnp.asarray(values.abs()), direct) > 0
        sizes = jnp.maximum(jnp.abs(direct), jnp.abs(mirrored))
        return jnp.where(counts, sizes, 0).max((0, 1, 2), initial=0)

    def measure(self, y: Array) -> Array:
        values, direct, mirrored = self._read(y)
        rho = Split((direct + mirrored) / 2, (direct - mirrored) / 2)
        product = values.bilinear(rho, lambda a, x: (planes.along(a, x) * x).sum((0, 1)))
        return jnp.asarray(product.re) if self.real else jnp.stack(product.parts)


def traces_of(observables: Observables) -> list[Trace]:
    operators = [a for _, a in observables.terms]
    return [Trace(Sparse.of(a.shape[0], a._kernel.entries()), a.hermitian) for a in operators]
