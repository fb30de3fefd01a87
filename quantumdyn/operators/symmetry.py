"""Test whether a kernel is Hermitian: from its values on the host, or by its action at run time."""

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

# Up to this many levels, A and A† are compared as dense matrices.
_COMPARED_DENSELY = 64
# The unit roundoff of double precision.
DOUBLE_ROUNDOFF = 2.0**-53
# A - A† may have elements of this many roundings, as a few matrix products leave.
_ROUNDINGS = 8


def seen_hermitian(kernel: Kernel, rounding: float = DOUBLE_ROUNDOFF) -> bool:
    """Whether its concrete values show A = A†, up to a few times the relative `rounding`.

    False means that it is not known: the kernel may be traced, or too large to compare exactly.
    """
    if namespace(kernel) is not np:
        return False
    if isinstance(kernel, Banded) and kernel.width == 1:
        # Most products in a model are of this kind, which takes no comparison.
        (offset,), (band,) = kernel.offsets, kernel.diagonals
        if offset != 0:
            return not any(map(np.count_nonzero, band.parts))
        if band.im is None:
            return bool(np.isfinite(band.parts[0]).all())
    if isinstance(kernel, Banded) and rounding <= DOUBLE_ROUNDOFF:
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
        entries = kernel.entries()
        rows, columns, values = entries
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
    # The terms that are not Hermitian themselves must come in exactly conjugate pairs.
    if isinstance(kernel, Sum):
        terms = [term for term in kernel.terms if not seen_hermitian(term)]
    else:
        terms = [kernel]
    return Counter(map(_key, terms)) == Counter(_key(term.dag()) for term in terms)


def _is_rounding(
    defects: np.ndarray, values: np.ndarray, on_diagonal: np.ndarray, rounding: float
) -> bool:
    """Whether the `defects` |A - A†| of the elements `values` can be put down to rounding.

    In single precision a real loss can be as small as one rounding of a level's energy, and solvers
    take large energies out exactly, so their `error` would not cover it. The defects are then
    judged against the couplings alone, unless they are strewn over the matrix as rounding is.
    """
    if rounding <= DOUBLE_ROUNDOFF:
        return bool(defects.max() <= _ROUNDINGS * rounding * np.abs(values).max())
    couplings, energies = np.abs(values[~on_diagonal]), values[on_diagonal].real
    scale = couplings.max(initial=0)
    strewn = np.count_nonzero(defects[~on_diagonal]) > max(np.count_nonzero(couplings) / 4, 2)
    if strewn and len(energies):
        scale = max(scale, np.ptp(energies))
    return bool(defects.max() <= _ROUNDINGS * rounding * scale)


def _key(kernel: Kernel) -> Hashable:
    """A key that two kernels share if they have the same format and the same values."""
    leaves, structure = jax.tree.flatten(kernel)
    # Adding zero turns -0.0 into 0.0.
    return structure, tuple((np.asarray(leaf) + 0.0).tobytes() for leaf in leaves)


def acts_hermitian(kernel: Kernel) -> Array:
    """Whether it is Hermitian, judged at run time by its action on a generic vector."""
    kernel = jax.lax.stop_gradient(kernel)
    sharding = shards.current()
    # Beside a density matrix that is split, a ket is small.
    kets_are_split = sharding and sharding.levels == kernel.size
    probe = (shards.split if kets_are_split else shards.whole)(scrambled(2 * kernel.size))
    with shards.scope(sharding if kets_are_split else None):
        acting = for_shards(kernel)
        direct, adjoint = (
            planes.collapse(with_lane(k).act(probe.reshape(-1, 2, 1, 1)))
            for k in (acting, acting.dag())
        )
    return jnp.abs(direct - adjoint).max() <= 64 * roundoff() * kernel.bound()
