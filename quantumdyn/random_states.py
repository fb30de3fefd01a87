"""Random kets, density matrices and unitaries, from matrices of complex normal numbers.

A key gives the same one in a plain call and under a transformation.
"""

import math
from collections.abc import Sequence

from jax import Array

from ._arrays import Numbers, as_integer, namespace, numpy_rules
from ._staging import as_jax
from .devices.resources import require_memory
from .linalg.draws import normal_pairs
from .linalg.either import matmul, norm
from .linalg.split import Split
from .operators.constant import Operator, as_dims
from .operators.explicit import Dense


def _ginibre(key: Array, rows: int, columns: int) -> Numbers:
    require_memory({f"{rows} × {columns} random numbers": 10 * rows * columns})
    real, imaginary = normal_pairs(key, (rows, columns))
    return real + 1j * imaginary


@numpy_rules()
def random_ket(key: Array, dims: int | Sequence[int]) -> Array:
    """A ket that is uniform on the unit sphere, for a number of levels or for dims.

    Returns:
        An `(n,)` ket, where n is the product of the dims.

    Examples:
        >>> qd.random_ket(jax.random.key(0), (2, 3)).shape
        (6,)
    """
    ket = _ginibre(key, math.prod(as_dims(dims)), 1)[:, 0]
    return as_jax(ket / norm(ket))


@numpy_rules()
def random_dm(key: Array, dims: int | Sequence[int], *, rank: int | None = None) -> Array:
    """The density matrix GG†/tr GG†, for an `(n, rank)` matrix G of complex normal numbers.

    With the default, the full rank, that is the Hilbert-Schmidt measure.

    Returns:
        An `(n, n)` matrix, for n levels or for dims whose product is n.

    Examples:
        >>> print(f"{qd.purity(qd.random_dm(jax.random.key(0), 4, rank=1)):.4f}")
        1.0000
    """
    n = math.prod(as_dims(dims))
    require_memory({f"a density matrix of {n} levels": 4 * n**2})
    root = _ginibre(key, n, n if rank is None else as_integer(rank, "rank", least=1, below=n + 1))
    rho = matmul(root, root.conj().T) / norm(root) ** 2
    return as_jax((rho + rho.conj().T) / 2)


@numpy_rules()
def random_unitary(key: Array, dims: int | Sequence[int]) -> Operator:
    """A unitary operator from the Haar measure, for a number of levels or for dims.

    Returns:
        An `(n, n)` operator, where n is the product of the dims.

    Examples:
        >>> print(f"{qd.random_unitary(jax.random.key(0), (2, 2)).norm('spectral'):.4f}")
        1.0000
    """
    dims = as_dims(dims)
    n = math.prod(dims)
    matrix = _ginibre(key, n, n)
    # Q of a QR factorisation is uniform once the diagonal of R is made positive.
    unitary, triangle = namespace(matrix).linalg.qr(matrix)
    phases = triangle.diagonal() / abs(triangle.diagonal())
    return Operator(Dense(n, Split.of(unitary * phases)), dims)
