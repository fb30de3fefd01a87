"""The lowest levels of a kernel, from its matrix or from its action, and their derivatives."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from .._arrays import Numbers, namespace, scrambled
from .._precision import complex_dtype, real_dtype, roundoff
from ..linalg import planes, ritz, subspace
from ..linalg.spectral import matmul, tilted
from ..operators import structure
from ..operators.explicit import Dense
from ..operators.fourier import is_on_grid
from ..operators.kernel import Kernel, with_lane

MAX_ACTIONS = 20_000
# The kernel, the start, `tol` and the most actions.
_Inputs = tuple[Kernel, Array | None, Array, Array]


class Eigenpairs(NamedTuple):
    """The wanted levels, followed by a few guard vectors or by all the other levels."""

    values: Array
    vectors: Array
    widths: Array  # levels count as one where these overlap
    # Of the wanted states alone.
    residuals: Array
    error: Array
    actions: Array  # those of the filters, as a real number so that every field has a tangent


class Request(NamedTuple):
    wanted: int
    width: int  # with the guards
    by_matrix: bool


def act(kernel: Kernel, columns: Array) -> Array:
    """The kernel times complex columns, or times real ones if it is real."""
    if jnp.iscomplexobj(columns):
        acted = with_lane(kernel).act(planes.from_complex(columns)[..., None])
        return planes.to_complex(planes.collapse(acted)[..., 0])
    if columns.shape[1] % 2:
        return act(kernel, columns.astype(complex_dtype())).real
    # A real matrix takes two real columns as the parts of a complex one.
    acted = with_lane(kernel).act(columns.reshape(len(columns), 2, -1, 1))
    return jnp.asarray(acted.re).reshape(columns.shape)


def _matrix(kernel: Kernel) -> Array:
    matrix = jnp.asarray(kernel.dense().join())
    return matrix.astype(complex_dtype() if jnp.iscomplexobj(matrix) else real_dtype())


def _product(request: Request, kernel: Kernel, columns: Array) -> Array:
    if request.by_matrix and isinstance(kernel, Dense):
        return matmul(_matrix(kernel), columns)
    return act(kernel, columns)


def _noisy_product(request: Request, kernel: Kernel, columns: Array) -> tuple[Array, Array]:
    """The product, and its change if every number in the kernel is off by a random rounding."""
    leaves, structure = jax.tree.flatten(kernel)
    draws = roundoff() * scrambled(max(x.size for x in leaves) + len(leaves))
    nudges = [x * draws[i : i + x.size].reshape(x.shape) for i, x in enumerate(leaves)]
    product = functools.partial(_product, request, columns=columns)
    return jax.jvp(product, (kernel,), (jax.tree.unflatten(structure, nudges),))


def _scale(kernel: Kernel) -> Array:
    bound = lax.stop_gradient(kernel).bound()
    return jnp.where(bound == 0, 1, 1.01 * bound)


def find_levels(
    request: Request, kernel: Kernel, start: Array | None, tol: Array, most_actions: Array
) -> Eigenpairs:
    """The lowest eigenpairs, by dense `eigh` or subspace iteration, and then Rayleigh-Ritz.

    Without the columns of a `start`, the iteration begins from generic ones.
    """
    n = kernel.size
    if request.by_matrix:
        # A grid's matrix rounds by the highest kinetic energy, and its transform does not.
        kernel = kernel if is_on_grid(kernel) else Dense(n, kernel.dense())
    elif start is None:
        probe = jax.ShapeDtypeStruct((n, 2, 1, 1), real_dtype())
        real = jax.eval_shape(lambda y: with_lane(kernel).act(y), probe).im is None
        generic = scrambled(n * request.width * (2 - real)).reshape(n, -1, request.width)
        start = generic[:, 0] if real else planes.to_complex(generic)
    return _levels(request, kernel, *lax.stop_gradient((start, tol)), most_actions)


def _of_matrix(
    matrix: Numbers, product: ritz.NoisyAction, request: Request, tol: Numbers
) -> Eigenpairs:
    xp, (k, width, _) = namespace(matrix), request
    values, vectors = xp.linalg.eigh(matrix)
    low = ritz.rayleigh_ritz(product, values[:width], vectors[:, :width])
    rest = (values[width:], vectors[:, width:])
    widths = xp.append(low.widths, xp.full_like(rest[0], ritz.rough_width(values) / 2))
    values, vectors = xp.append(low.values, rest[0]), xp.hstack([low.vectors, rest[1]])
    error = ritz.errors(low, k, tol, rest).max()
    return Eigenpairs(values, vectors, widths, low.residuals[:k], error, xp.zeros_like(error))


def levels_in_numpy(request: Request, kernel: Kernel, tol: Numbers) -> Eigenpairs:
    """`find_levels` from the matrix of a concrete kernel, with nothing to compile."""
    matrix = np.asarray(kernel.dense().join())
    nudges = roundoff() * np.random.default_rng(0).uniform(-1, 1, matrix.shape) * matrix
    return _of_matrix(matrix, lambda columns: (matrix @ columns, nudges @ columns), request, tol)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _levels(
    request: Request, kernel: Kernel, start: Array | None, tol: Array, most_actions: Array
) -> Eigenpairs:
    k, _, by_matrix = request
    noisy_product = functools.partial(_noisy_product, request, kernel)
    if by_matrix:
        return _of_matrix(_matrix(kernel), noisy_product, request, tol)

    assert start is not None
    centred, shift = structure.centred(kernel)
    scale = _scale(centred)
    inverse = (1 / scale).astype(start.dtype)
    search = subspace.lowest(lambda x: inverse * act(centred, x), start, k, tol / 2, most_actions)
    low = ritz.rayleigh_ritz(
        noisy_product, scale * search.block.values + shift, search.block.vectors
    )
    error = search.error + ritz.errors(low, k, tol, None).max()
    # An energy is off by the square of its residual over the gap.
    widths = low.widths + search.error * low.residuals[:k].max()
    actions = search.actions.astype(error.dtype)
    return Eigenpairs(low.values, low.vectors, widths, low.residuals[:k], error, actions)


@_levels.defjvp
def _levels_jvp(
    request: Request, primals: _Inputs, tangents: _Inputs
) -> tuple[Eigenpairs, Eigenpairs]:
    """First-order perturbation theory. Within a degenerate level, the states do not turn."""
    kernel, last, found = primals[0], request.wanted - 1, _levels(request, *primals)
    values, vectors, dtype = found.values, found.vectors, found.vectors.dtype
    same = ritz.same_level(values, found.widths)
    found = found._replace(vectors=(vectors := tilted(vectors, same)))
    if not request.by_matrix:
        # A guard that is degenerate with a wanted level has converged with it, and belongs to it.
        vectors *= ((values <= values[last]) | same[last]).astype(dtype)[None]
    product = functools.partial(_product, request, columns=vectors)
    changed = jax.jvp(product, (kernel,), (tangents[0],))[1]
    slopes, moved = _perturbed(values, vectors, same, changed)

    if not request.by_matrix:
        centred, shift = structure.centred(kernel)
        scale = _scale(centred).astype(dtype)
        energies = (jnp.minimum(values, values[last]) - shift).astype(dtype)

        def outside(x: Array) -> Array:
            return x - matmul(vectors, matmul(vectors.conj().T, x))

        def above(x: Array) -> Array:
            """(H - E)/‖H‖ outside the wanted levels, and the identity within them."""
            out = outside(x)
            return outside(act(centred, out) - out * energies[None]) / scale + (x - out)

        moved += _solved(above, -outside(changed) / scale)
    return found, Eigenpairs(slopes, moved, *map(jnp.zeros_like, found[2:]))


def _perturbed(values: Array, vectors: Array, same: Array, changed: Array) -> tuple[Array, Array]:
    """The change of the values, and that of the vectors within their span, given dH `vectors`."""
    mixing, gaps = matmul(vectors.conj().T, changed), values[None] - values[:, None]
    inverse = jnp.where(same, 0, 1 / jnp.where(same, 1, gaps)).astype(vectors.dtype)
    return mixing.diagonal().real, matmul(vectors, mixing * inverse)


@jax.custom_jvp
def levels_of_cayley(matrix: Array, error: Array) -> Eigenpairs:
    """All the eigenpairs of i(1 + U)/(1 - U), for a unitary U whose columns have this `error`."""
    values, vectors = jnp.linalg.eigh(matrix)
    # An eigenvalue is -cot(θ/2), for the angle θ of one of U.
    widths = (1 + values**2) * error + ritz.rough_width(values) * len(values) ** 0.5
    return Eigenpairs(values, vectors, widths, jnp.zeros_like(values), error, jnp.zeros_like(error))


@levels_of_cayley.defjvp
def _levels_of_cayley_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Eigenpairs, Eigenpairs]:
    found = levels_of_cayley(*primals)
    same = ritz.same_level(found.values, found.widths)
    found = found._replace(vectors=tilted(found.vectors, same))
    changes = _perturbed(found.values, found.vectors, same, matmul(tangents[0], found.vectors))
    return found, Eigenpairs(*changes, *map(jnp.zeros_like, found[2:]))


def _solved(positive: subspace.Action, b: Array) -> Array:
    """x with `positive(x) = b`, for a positive operator, or NaN. It is linear in `b` for JAX."""
    if jnp.iscomplexobj(b):
        parts = _solved(
            lambda x: planes.from_complex(positive(planes.to_complex(x))), planes.from_complex(b)
        )
        return planes.to_complex(parts)
    aim = roundoff() ** 0.7

    def solve(positive: subspace.Action, b: Array) -> Array:
        x = cg(positive, b, tol=aim, maxiter=MAX_ACTIONS)[0]
        allowed = 10 * aim * jnp.linalg.norm(b) + 64 * roundoff() * jnp.linalg.norm(x)
        return jnp.where(jnp.linalg.norm(positive(x) - b) <= allowed, x, np.nan)

    return lax.custom_linear_solve(positive, b, solve, symmetric=True)
