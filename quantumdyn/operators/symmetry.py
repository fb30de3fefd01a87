"""Find out whether a kernel is Hermitian."""

from collections import Counter
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace, scrambled
from .._precision import roundoff
from ..linalg import planes, shards
from .composite import Local, Scaled, Sum
from .explicit import Banded, Dense, Sparse
from .fourier import Fourier, is_on_grid
from .kernel import Entries, Kernel, joined, scatter, with_lane
from .sharded import for_shards
from .structure import MULTIPLIED_OUT

_COMPARED_DENSELY = 64
_DOUBLE_ROUNDING = 2.0**-53
# What a few matrix products leave in an element.
_ROUNDINGS = 8


def seen_hermitian(kernel: Kernel, rounding: float = _DOUBLE_ROUNDING) -> bool:
    """Whether concrete values show it to be Hermitian, up to a few such roundings."""
    if namespace(kernel) is not np:
        return False
    if isinstance(kernel, Banded) and kernel.width == 1:
        # Most products in a model are of this kind, which takes no comparison.
        (offset,), (band,) = kernel.offsets, kernel.diagonals
        if offset != 0:
            return not any(map(np.count_nonzero, band.parts))
        if band.im is None:
            return bool(np.isfinite(band.parts[0]).all())
    if isinstance(kernel, Banded) and rounding <= _DOUBLE_ROUNDING:
        sizes = [diagonal.abs().max() for diagonal in kernel.diagonals]
        return bool(
            np.isfinite(sum(sizes)) and kernel.defects() <= _ROUNDINGS * rounding * max(sizes)
        )
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(kernel)):
        return False
    if isinstance(kernel, Fourier):
        return kernel.symbol.pruned().im is None
    if kernel.size <= _COMPARED_DENSELY or isinstance(kernel, Dense):
        matrix = np.asarray(kernel.dense().join())
        on_diagonal = np.eye(len(matrix), dtype=bool)
        return _is_rounding(np.abs(matrix - matrix.conj().T), matrix, on_diagonal, rounding)
    small = kernel.size <= MULTIPLIED_OUT and not is_on_grid(kernel)
    if small or isinstance(kernel, Banded | Sparse):
        rows, columns, values = entries = kernel.entries()
        both = joined([entries, Entries(columns, rows, values.conj().map(np.negative))])
        positions, slot = np.unique(
            both.rows.astype(np.int64) * kernel.size + both.columns, return_inverse=True
        )
        defects = scatter(positions.shape, slot, both.values).abs()[slot[: len(rows)]]
        return _is_rounding(defects, values.join(), rows == columns, rounding)
    if isinstance(kernel, Local) and all(map(seen_hermitian, kernel.factors)):
        return True
    if isinstance(kernel, Scaled) and kernel.factor.im is None:
        return seen_hermitian(kernel.kernel)
    terms = (
        [t for t in kernel.terms if not seen_hermitian(t)] if isinstance(kernel, Sum) else [kernel]
    )
    return Counter(map(_key, terms)) == Counter(_key(term.dag()) for term in terms)


def _is_rounding(
    defects: np.ndarray, values: np.ndarray, on_diagonal: np.ndarray, rounding: float
) -> bool:
    """Whether the `defects` |A - A†| of the elements `values` can be put down to rounding.

    In single precision a real loss can be as small as one rounding of a level's energy, and solvers
    take large energies out exactly, so their `error` would not cover it. The defects are then
    judged against the couplings alone, unless they are strewn over the matrix as rounding is.
    """
    if rounding <= _DOUBLE_ROUNDING:
        return bool(defects.max() <= _ROUNDINGS * rounding * np.abs(values).max())
    couplings, energies = np.abs(values[~on_diagonal]), values[on_diagonal].real
    scale = couplings.max(initial=0)
    strewn = np.count_nonzero(defects[~on_diagonal]) > max(np.count_nonzero(couplings) / 4, 2)
    if strewn and len(energies):
        scale = max(scale, np.ptp(energies))
    return bool(defects.max() <= _ROUNDINGS * rounding * scale)


def _key(kernel: Kernel) -> Hashable:
    leaves, structure = jax.tree.flatten(kernel)
    # Adding zero turns -0.0 into 0.0.
    return structure, tuple((np.asarray(leaf) + 0.0).tobytes() for leaf in leaves)


def acts_hermitian(kernel: Kernel) -> Array:
    """Whether it is Hermitian, judged at run time by its action on a generic vector."""
    kernel = jax.lax.stop_gradient(kernel)
    sharding = shards.current()
    # Beside a density matrix that is split, a ket is small.
    of_kets = sharding and sharding.levels == kernel.size
    probe = (shards.split if of_kets else shards.whole)(scrambled(2 * kernel.size))
    with shards.scope(sharding if of_kets else None):
        acting = for_shards(kernel)
        direct, adjoint = (
            planes.collapse(with_lane(k).act(probe.reshape(-1, 2, 1, 1)))
            for k in (acting, acting.dag())
        )
    return jnp.abs(direct - adjoint).max() <= 64 * roundoff() * kernel.bound()
