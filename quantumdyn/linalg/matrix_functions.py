"""The exponential and other functions of a matrix: by SciPy if it is concrete, else by JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax
from jax.extend import core

from .._arrays import Numbers, is_traced, namespace
from .._precision import complex_dtype, is_double, real_dtype, roundoff
from . import spectral

# A function of each of an array of eigenvalues.
ScalarFunction = Callable[[Numbers], Numbers]

# Eigenvectors with a larger condition number would leave a function with under ten digits.
_WORST_CONDITION = 1e6


def exponential(matrix: Numbers, most_squarings: int | None = None) -> Numbers:
    """exp(matrix). A traced one gives NaN if its 1-norm is above 2 to the `most_squarings`.

    By default that is where rounding has taken about half of the digits.
    The matrix is scaled to a norm of at most one, and its Padé approximant is squared. JAX's own
    `expm` squares too seldom, and loses five digits at some norms.
    """
    if not is_traced(matrix):
        from scipy.linalg import expm

        return expm(np.asarray(matrix))
    most_squarings = most_squarings or (30 if is_double() else 14)
    norm = jnp.abs(lax.stop_gradient(matrix)).sum(0).max()
    count = jnp.ceil(jnp.log2(jnp.maximum(norm, 1)))
    scale = jnp.where(count <= most_squarings, 0.5**count, np.nan).astype(matrix.dtype)

    def squared(i: Array, power: Array) -> Array:
        is_needed = jnp.asarray(i, count.dtype) < count
        return lax.cond(is_needed, lambda: spectral.matmul(power, power), lambda: power)

    root = jax.scipy.linalg.expm(scale * matrix, max_squarings=0)
    return lax.fori_loop(0, most_squarings, squared, root)


def mapped(f: ScalarFunction, values: Numbers) -> Numbers:
    """`f(values)`, checked. It is on the host unless it is traced."""
    if not is_traced(values) and getattr(jnp, name := getattr(f, "__name__", ""), None) is f:
        f = getattr(np, name, f)  # which compiles nothing
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            found = f(values)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "under `jit`, `vmap` or `grad`, `f` must be written with `jax.numpy` and not with "
            "`numpy` or `math`"
        ) from error
    if np.shape(found) != values.shape:
        raise ValueError(f"`f` must map each of {values.shape} values, got shape {np.shape(found)}")
    if is_traced(found):
        return found
    found = np.asarray(found) * 1.0
    if not is_traced(values) and not np.isfinite(found).all():
        bad = ~np.isfinite(found)
        raise ValueError(
            f"`f` must be finite at every eigenvalue, got {found[bad][0]} at {values[bad][0]:.6g}. "
            "For a complex root or logarithm, write `lambda x: f(x + 0j)`"
        )
    return found


def _without_noise(values: Numbers) -> Numbers:
    """With zero for eigenvalues that are only rounding, so that a pure state has a square root."""
    xp = namespace(values)
    noise = xp.where(abs(values) > spectral.noise_level(values), 0, values)
    return values - (noise if xp is np else lax.stop_gradient(noise))


def of_hermitian(f: ScalarFunction, matrix: Numbers) -> tuple[Numbers, bool]:
    """f(matrix) from its eigenvectors, and whether `f` is real, so that it is Hermitian too."""
    if not is_traced(matrix):
        values, vectors = np.linalg.eigh(matrix)
        found = mapped(f, _without_noise(values))
        return _recomposed(vectors, found, vectors.conj().T), found.dtype.kind != "c"
    # Numbers that `f` captured become arguments, so that derivatives by them are seen.
    like = jax.ShapeDtypeStruct(matrix.shape[:1], real_dtype())
    closed = jax.make_jaxpr(lambda x: jnp.asarray(mapped(f, _without_noise(x))))(like)
    places = [i for i, x in enumerate(closed.consts) if is_traced(x)]

    def of_values(values: Array, *captured: Array) -> Array:
        given = dict(zip(places, captured, strict=True))
        constants = [given.get(i, x) for i, x in enumerate(fixed)]
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, constants))(values)[0] * 1.0

    jaxpr, fixed = closed.jaxpr, [None if is_traced(x) else x for x in closed.consts]
    found = spectral.function(of_values, matrix, *(closed.consts[i] for i in places))
    return found, closed.out_avals[0].dtype.kind != "c"


def of_general(f: ScalarFunction, matrix: np.ndarray) -> Numbers:
    """f(matrix), for a concrete one with a full set of eigenvectors."""
    from scipy.linalg import schur

    # For a normal matrix, such as a unitary one, Schur's basis is one of eigenvectors. Unlike those
    # of `eig`, it is orthonormal within a degenerate level too.
    triangle, vectors = schur(matrix, output="complex")
    noise = 64 * len(matrix) ** 0.5 * roundoff() * np.abs(triangle).max()
    if np.abs(np.triu(triangle, 1)).max() <= noise:
        return _recomposed(vectors, mapped(f, triangle.diagonal()), vectors.conj().T)
    values, vectors = np.linalg.eig(matrix + 0j)
    if not np.linalg.cond(vectors) <= _WORST_CONDITION:
        raise ValueError(
            "`A` has no well-conditioned basis of eigenvectors, so `f` of it does not follow from "
            "its eigenvalues. `qd.expm` and powers take any operator"
        )
    return _recomposed(vectors, mapped(f, values), np.linalg.inv(vectors))


def _recomposed(vectors: np.ndarray, values: Numbers, inverse: np.ndarray) -> Numbers:
    if not is_traced(values):
        return (vectors * values) @ inverse
    is_complex = "c" in (vectors.dtype.kind, values.dtype.kind)
    dtype = complex_dtype() if is_complex else real_dtype()
    return spectral.matmul(
        vectors.astype(dtype) * values.astype(dtype)[None], inverse.astype(dtype)
    )
