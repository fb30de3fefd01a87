"""Passes over a state that is held as one real vector. See `planning.py` for its order.

Which bits a pass works on is a run-time value, so that each kernel is compiled once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg.elementary import computed_once, cos_and_sin
from ..linalg.spectral import matmul
from .elements import taken


def real_products(a: Array, b: Array) -> Array:
    # Given real and imaginary parts to sum over, XLA would first store each of them.
    return (a.conj() * b).real


def squares(amplitudes: Array) -> Array:
    return real_products(amplitudes, amplitudes)


def to_reals(psi: Array, width: int) -> Array:
    """With the bit for the imaginary part just above the lowest `width` bits."""
    rows = psi.reshape(-1, 1 << width)
    return jnp.stack([rows.real, rows.imag], 1).ravel()


def to_complex(x: Array, width: int) -> Array:
    rows = x.reshape(-1, 2, 1 << width)
    return lax.complex(rows[:, 0], rows[:, 1]).ravel()


def _offsets(places: Array) -> Array:
    """For every number, its bits moved to these places."""
    bits = lax.iota(places.dtype, 1 << len(places))[:, None] >> lax.iota(places.dtype, len(places))
    return ((bits & 1) << places).sum(1, dtype=places.dtype)


def rearranged(x: Array, sources: Array) -> Array:
    """Bit i of the new index is bit `sources[i]` of the old."""
    sources = sources.astype(np.int32 if len(sources) < 32 else np.int64)
    half = (len(sources) + 1) // 2
    return taken(x, _offsets(sources[half:])[:, None] + _offsets(sources[:half])).ravel()


def real_form(matrix: Array) -> Array:
    """It acts from the right on rows of real and then imaginary parts."""
    real, imaginary = matrix.real.T, matrix.imag.T
    return jnp.block([[real, imaginary], [-imaginary, real]])


def multiplied(x: Array, form: Array, chosen: Array | None = None) -> Array:
    """With `form` applied to all rows, or to the `chosen`."""
    rows = x.reshape(-1, len(form))
    product = matmul(rows, form)
    return (product if chosen is None else jnp.where(chosen[:, None], product, rows)).ravel()


def overlaps(cotangent: Array, x: Array, size: int, chosen: Array | None = None) -> Array:
    """The complex matrix of Σ λᵢ·conj(xⱼ) over the rows."""
    left, right = cotangent.reshape(-1, 2 * size), x.reshape(-1, 2 * size)
    left = left if chosen is None else jnp.where(chosen[:, None], left, 0)
    sums = lax.dot_general(left, right, (((0,), (0,)), ((), ())), precision="highest")
    (rr, ri), (ir, ii) = sums.reshape(2, size, 2, size).transpose(0, 2, 1, 3)
    return lax.complex(rr + ii, ir - ri)


def _features(first: int, stop: int, bits: int, dtype: np.dtype) -> np.ndarray:
    """`(values, bits + 1)`: each value of a range of bits, and 1 last in the highest range."""
    features = np.zeros((1 << (stop - first), bits + 1), dtype)
    features[:, first:stop] = np.arange(len(features))[:, None] >> np.arange(stop - first) & 1
    features[:, bits] = stop == bits
    return features


def _times_i(x: Array, width: int) -> Array:
    rows = x.reshape(-1, 2, 1 << width)
    return (rows[:, ::-1] * np.array([[-1], [1]], x.dtype)).reshape(x.shape)


def phased(x: Array, form: Array, width: int) -> Array:
    """Times exp(i·fᵀ·form·f), where f is the bits of the index and a last 1.

    The factor is a product of tables over pairs of thirds of the bits, which are small.
    """
    bits = len(form) - 1
    low = min(max(width + 1, bits // 3), bits - 1)
    middle = (low + bits) // 2
    a, b, c = (
        _features(*span, bits, x.dtype) for span in ((middle, bits), (low, middle), (0, low))
    )

    def own(f: np.ndarray) -> Array:
        return (matmul(f, form) * f).sum(1)

    def table(f: np.ndarray, g: np.ndarray, rest: Array) -> Array:
        return computed_once(jnp.stack(cos_and_sin(matmul(matmul(f, form + form.T), g.T) + rest)))

    ab = table(a, b, own(a)[:, None])[:, :, :, None]
    ac = table(a, c, own(c))[:, :, None]
    bc = table(b, c, own(b)[:, None])[:, None]
    real, imaginary = ab[0] * ac[0] - ab[1] * ac[1], ab[0] * ac[1] + ab[1] * ac[0]
    cosine, sine = real * bc[0] - imaginary * bc[1], real * bc[1] + imaginary * bc[0]
    x = x.reshape(cosine.shape)
    return (cosine * x + sine * _times_i(x, width)).ravel()


def phase_slopes(x: Array, cotangent: Array, width: int) -> Array:
    """The derivative by the `form` of `phased`, from its result and that result's cotangent."""
    bits = len(x).bit_length() - 1
    high, low = (_features(*span, bits, x.dtype) for span in ((bits // 2, bits), (0, bits // 2)))
    slopes = (cotangent * _times_i(x, width)).reshape(len(high), len(low))
    by_high = matmul(slopes, np.column_stack([low, np.ones(len(low), x.dtype)]))
    by_low = matmul(jnp.ones(len(high), x.dtype), slopes)
    mixed = matmul(high.T, by_high[:, :-1])
    return matmul(high.T * by_high[:, -1], high) + matmul(low.T * by_low, low) + mixed + mixed.T


def weights_of_bit(x: Array, mask: Array, is_one: Array) -> Array:
    """The squared norms where a bit is 0 and 1. With no `mask` it is the same all over."""
    ones = (lax.iota(mask.dtype, len(x)) & mask == mask) & is_one
    return jnp.stack([jnp.where(ones, 0, x * x).sum(), jnp.where(ones, x * x, 0).sum()])


def exchanged(x: Array, bit: int, place: Array, axis: str) -> Array:
    """With the highest bit of the index and this bit of the device's number swapped."""
    halves, leaving = x.reshape(2, -1), 1 - (place >> bit & 1)
    pairs = [(device, device ^ 1 << bit) for device in range(lax.axis_size(axis))]
    arrived = lax.ppermute(lax.dynamic_slice_in_dim(halves, leaving, 1), axis, pairs)
    return lax.dynamic_update_slice_in_dim(halves, arrived, leaving, 0).ravel()
