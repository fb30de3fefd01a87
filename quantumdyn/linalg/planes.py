"""The layout of states inside the time loop, and small matrix algebra in it.

*Planes* are a real array `(n, 2, k, lanes)`: n levels, the real and the imaginary part, k
columns, and the members of a batch. With the batch last, every product is a vectorised loop
whatever n is. Data that all members share has one lane.

Planes of a packed density matrix (see `operators.superoperator`) have no imaginary part. They are
`(n², 1, k, lanes)` or, for n > 2, `(n, n, k, lanes)`, and multiplying by i transposes them.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, real_dtype
from . import shards
from .elementary import computed_once, transposed_apart
from .split import Split, plus

# A matrix of up to this many columns is applied as an unrolled sum of elementwise products, which
# XLA can fuse, and a larger one by a matrix product. The first limit is for a matrix that all lanes
# share, and the second for one that differs between lanes.
_WRITTEN_OUT_SHARED = 4
_WRITTEN_OUT_BATCHED = 10
# The most slices that one round of `_folded` combines.
_WRITTEN_OUT_SUM = 20
# An axis too long for one such round, but no longer than this, is left to XLA's own reduction.
_SHORT_SUM = 32


def from_complex(columns: Array) -> Array:
    """`(n, k)` complex as `(n, 2, k)` real."""
    return jnp.stack([columns.real, columns.imag], axis=-2)


def to_complex(parts: Array) -> Array:
    """`(..., 2, k)` real as `(..., k)` complex."""
    return lax.complex(parts[..., 0, :], parts[..., 1, :])


def identity(size: int, parts: int = 2, *, lanes: int = 1) -> Array:
    """The identity matrix as planes, `(size, parts, size, lanes)`. With one part it is real."""
    eye = from_complex(jnp.eye(size, dtype=real_dtype()))[:, :parts]
    return jnp.broadcast_to(eye[..., None], (size, parts, size, lanes))


def along(values: Array, y: Array, axis: int = 0) -> Array:
    """`(n, lanes)` values, shaped to multiply `y` along `axis`."""
    shape = [1] * y.ndim
    shape[axis], shape[-1] = values.shape
    return values.reshape(shape)


def scale(factor: Array, y: Array) -> Array:
    """`y` times `(lanes,)` factors, one for each lane."""
    return lax.expand_dims(factor, range(y.ndim - 1)) * y


def weighted(factor: Array, y: Array) -> Array:
    """`y` times factors for each lane, `(lanes,)`, or for each level and lane, `(n, lanes)`."""
    return scale(factor, y) if factor.ndim == 1 else along(factor, y) * y


def times_i(y: Array, sign: int = 1) -> Array:
    """`sign` · i · `y`: (re, im) → (-im, re) for kets, and a transposition for a packed ρ."""
    if y.shape[-3] != 2:
        n = math.isqrt(y.shape[-4] * y.shape[-3])
        square = y.reshape(*y.shape[:-4], n, n, *y.shape[-2:])
        return sign * transposed_apart(square, y.ndim - 4).reshape(y.shape)
    signs = (2 * lax.broadcasted_iota(y.dtype, y.shape, y.ndim - 3) - 1) * sign
    return lax.rev(y, (y.ndim - 3,)) * signs


def collapse(y: Split) -> Array:
    """The planes of `y.re + i y.im`, where both parts are planes themselves."""
    return jnp.asarray(plus(y.re, None if y.im is None else times_i(y.im)))


def collapse_times_minus_i(y: Split) -> Array:
    """The planes of -i(`y.re` + i `y.im`), which turns H y into dy/dt."""
    return jnp.asarray(plus(y.im, None if y.re is None else times_i(y.re, -1)))


def real_product(matrix: Array, y: Array, axis: int = 0) -> Array:
    """A real `(m, n, lanes)` matrix applied to `axis` of `y`."""
    size = matrix.shape[1]
    shared = matrix.shape[-1] == 1
    if size <= (_WRITTEN_OUT_SHARED if shared else _WRITTEN_OUT_BATCHED):
        rows = (lax.slice_in_dim(y, j, j + 1, axis=axis) for j in range(size))
        return jnp.asarray(plus(*(along(matrix[:, j], y, axis) * r for j, r in enumerate(rows))))
    y = jnp.moveaxis(y, axis, 0)
    if shared:
        product = jnp.tensordot(matrix[..., 0], y, 1, precision="highest")
    else:
        y = jnp.broadcast_to(y, (*y.shape[:-1], matrix.shape[-1]))
        product = jnp.einsum("ijb,j...b->i...b", matrix, y, precision="highest")
    return jnp.moveaxis(product, 0, axis)


def matmul(a: Array, y: Array) -> Array:
    """The product of a matrix `(m, parts, n, lanes)` and the columns `y`, both held as planes."""
    columns = y.reshape(a.shape[2], a.shape[1], *y.shape[2:])
    parts = Split(*jnp.unstack(a, axis=1)).map(lambda part: real_product(part, columns))
    return computed_once(collapse(parts)).reshape(-1, *y.shape[1:-1], max(a.shape[-1], y.shape[-1]))


def commutator(a: Array, b: Array) -> Array:
    return matmul(a, b) - matmul(b, a)


def adjoint(a: Array) -> Array:
    """The Hermitian conjugate of a matrix `(n, parts, n, lanes)`."""
    return jnp.swapaxes(a, 0, 2) * np.array([1, -1][: a.shape[1]], a.dtype).reshape(1, -1, 1, 1)


def column_norms(y: Array) -> Array:
    """`(k, lanes)` 2-norms, safe from overflow and underflow."""
    rows = y.reshape(len(y) * y.shape[1], -1)
    tiny = jnp.finfo(y.dtype).tiny
    largest = jnp.clip(_folded(rows, lax.max, jnp.max, jnp.abs), tiny, 1 / tiny)
    return (largest * jnp.sqrt(_sum_of_squares(rows, 1 / largest))).reshape(y.shape[2:])


def plain_column_norms(y: Array) -> Array:
    """`column_norms` for work that is done seldom: slower to run, and quicker to compile."""
    tiny = jnp.finfo(y.dtype).tiny
    largest = jnp.clip(jnp.abs(y).max((0, 1)), tiny, 1 / tiny)
    return largest * jnp.sqrt(jnp.square(y / largest[None, None]).sum((0, 1)))


def reciprocal(norms: Array) -> Array:
    """1/`norms`, and zero for a column of zeros."""
    return jnp.where(norms > jnp.finfo(norms.dtype).tiny, 1 / norms, 0)


def unit_columns(y: Array) -> tuple[Array, Array]:
    """`y` with columns of norm one, and the norms that they had."""
    norms = column_norms(y)
    return y * reciprocal(norms)[None, None], norms


def column_products(a: Array, b: Array) -> Array:
    """`(k, lanes)` real parts of ⟨a|b⟩."""
    rows = (a * b).reshape(len(a) * a.shape[1], -1)
    return _summed(rows).reshape(a.shape[2], -1)


def column_maxima(y: Array) -> Array:
    """The largest real number in each column, `(k, lanes)`."""
    return _folded(y.reshape(len(y) * y.shape[1], -1), lax.max, jnp.max).reshape(y.shape[2:])


def relative_norm(y: Array) -> Callable[[Array], Array]:
    """The function x → √(Σ_c ‖x_c‖² / ‖y_c‖²) over the columns c, with a value for each lane.

    It bounds the size of every column of x relative to the same column of `y`. Columns in which `y`
    is zero are left out.
    """
    sizes = column_norms(y).ravel()
    inverse = jnp.where(sizes > 0, 1 / sizes, 0)

    def norm(x: Array) -> Array:
        squares = _sum_of_squares(x.reshape(-1, len(inverse)), inverse)
        return jnp.sqrt(squares.reshape(x.shape[2:]).sum(0))

    return norm


def _sum_of_squares(rows: Array, factors: Array) -> Array:
    return _folded(rows, lax.add, jnp.sum, lambda piece: jnp.square(piece * factors[None]))


def inner(a: Array, b: Array, *, real: bool) -> Array:
    """⟨a|b⟩ for each column: `(k, lanes)` if it is known to be real, else `(2, k, lanes)`."""
    re = column_products(a, b)
    return re if real else jnp.stack([re, column_products(times_i(a), b)])


def expm(a: Array, norm: Array) -> Array:
    """exp(a) for a matrix as planes, by scaling and squaring, given `(lanes,)` bounds on ‖a‖.

    Each lane is halved to a norm below 1/2, where a Taylor series is summed by Horner's rule. The
    squarings carry R = exp(a) - 1, as R → 2R + R², so that slow modes keep their accuracy beside
    fast ones. For the method, see Moler and Van Loan, SIAM Review 45, 3 (2003).
    """
    rest, halvings = scaled_expm1(a, norm)

    def square(i: Array, rest: Array) -> Array:
        return squared_expm1(rest, i < halvings)

    first = jnp.zeros((), halvings.dtype)
    return identity(*a.shape[:2]) + lax.fori_loop(first, halvings.max(), square, rest)


def scaled_expm1(a: Array, norm: Array) -> tuple[Array, Array]:
    """exp(a / 2ʰ) - 1, and each lane's number h of halvings: the start of `expm`."""
    norm = lax.stop_gradient(jnp.where(jnp.isfinite(norm), norm, 0))
    _, exponent = jnp.frexp(norm)
    halvings = jnp.maximum(exponent + 1, 0)
    small = scale(jnp.ldexp(jnp.ones_like(norm), -halvings), a)
    eye = identity(*a.shape[:2])
    degree = 16 if is_double() else 10

    def next_term(i: Array, rest: Array) -> Array:
        return matmul(small, eye + rest) / (degree - i).astype(a.dtype)

    return lax.fori_loop(0, degree, next_term, jnp.zeros_like(small)), halvings


def squared_expm1(rest: Array, lanes: Array) -> Array:
    """exp(2a) - 1 from exp(a) - 1, in the lanes that are true."""
    return jnp.where(lanes[None, None, None], 2 * rest + matmul(rest, rest), rest)


def small_product(matrix: np.ndarray, values: Array) -> Array:
    """A small, known matrix times `(m, lanes)` values."""
    return jnp.matmul(matrix.astype(values.dtype), values, precision="highest")


def mixtures(weights: Array, terms: Array) -> Array:
    """Linear combinations Σ_j weights[j, b, lane] · terms[j], as `(b, n, 2, k, lanes)`."""
    if terms.shape[-1] == weights.shape[-1] == 1:
        return jnp.tensordot(weights[..., 0].T, terms, 1, precision="highest")
    return jnp.einsum("jbl,jnpkl->bnpkl", weights, terms, precision="highest")


def sum_over_state(y: Array) -> Array:
    """`(..., n, 2, k, lanes)` summed to `(..., lanes)`."""
    return _summed(y.reshape(*y.shape[:-4], -1, y.shape[-1]))


@jax.custom_jvp
def _summed(rows: Array) -> Array:
    return _folded(rows, lax.add, jnp.sum)


# XLA's time to lay out the transpose of a fold grows exponentially with its rounds.
_summed.defjvps(lambda tangent, total, rows: tangent.sum(-2))


def _folded(
    rows: Array,
    combine: Callable[..., Array],
    reduce: Callable[..., Array],
    each: Callable[[Array], Array] = jnp.asarray,
) -> Array:
    """Reduce `each(rows)` over the last axis but one, as a tree of elementwise operations.

    Each round cuts the axis into equal slices and joins them with `combine`. What remains goes to
    `reduce`, XLA's own reduction, which is up to ten times slower on a CPU, above all with few
    lanes.
    """
    while (length := rows.shape[-2]) > 1 and not shards.current():
        pieces = next((k for k in range(_WRITTEN_OUT_SUM, 1, -1) if length % k == 0), 1)
        if pieces == 1 or _WRITTEN_OUT_SUM < length <= _SHORT_SUM:
            break
        # Piece by piece, or XLA would store the whole of it.
        rows = functools.reduce(combine, map(each, jnp.split(rows, pieces, axis=-2)))
        each = jnp.asarray
    return computed_once(reduce(each(rows), axis=-2))
