"""Derivatives of a long-time limit, which are NaN for a change that breaks a conservation law.

The limit jumps under such a change, however small. With J a conserved observable and ρ the limit,
the law is broken at first order if tr(J d𝓛 ρ) ≠ 0, as by a new decay, and at second order if
[L, J]ρ stops being zero, as by a drive against dephasing.

Forward mode knows the change and tests both. Reverse mode does not know how the user's parameters
enter, so it judges each number in the model by itself: at first order all of them, and at second
order those of a term that is switched off.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import complex_dtype, roundoff
from ..linalg.linear import linear_map
from ..linalg.spectral import matmul
from ..operators.superoperator import unpack
from .dissipation import Model
from .implicit_steps import commutators, conserved_part
from .resolvent import Liouvillian, norm

# The model, the packed limit, the norm of the initial state, and `tol`.
Point = tuple[Model, Array, Array, Array]
# A number that is zero while a law holds, from the model, J, ρ and a generic matrix.
Law = Callable[[Model, Array, Array, Array], Array]


def _by_steps(direct: bool, model: Model, initial: Array, tol: Array) -> tuple[Array, Array]:
    return conserved_part(Liouvillian(model.superoperator(), direct), initial, tol)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def limit(direct: bool, model: Model, initial: Array, tol: Array) -> tuple[Array, Array]:
    """`conserved_part` of a state, with these derivatives."""
    return _by_steps(direct, model, initial, tol)


@limit.defjvp
def _limit_jvp(
    direct: bool, primals: tuple[Model, Array, Array], tangents: tuple[Model, Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    model, initial, tol = primals
    steps = functools.partial(_by_steps, direct, tol=lax.stop_gradient(tol))
    (x, changes), (moved, _) = jax.jvp(steps, primals[:2], tangents[:2])
    point = lax.stop_gradient((model, x, norm(initial), tol))
    forward, backward = (functools.partial(f, direct) for f in (_forward, _backward))
    moved = linear_map(forward, backward, point, (moved, tangents[0]))
    return (x, changes), (moved, jnp.zeros_like(changes))


def _generic(size: int) -> tuple[Array, Array, Array]:
    """Three unrelated packed matrices of norm one."""
    first, second, third = (x / norm(x) for x in scrambled(3 * size).reshape(3, size))
    return first, second, third


def _forward(direct: bool, point: Point, tangents: tuple[Array, Model]) -> Array:
    (model, x, size, tol), (moved, change) = lax.stop_gradient((point, tangents))
    start, probe, _ = _generic(len(x))

    def laws(model: Model, state: Array) -> tuple[Array, Array, Array, Array]:
        liouvillian = Liouvillian(model.superoperator(), direct)
        observable, _ = conserved_part(liouvillian, start, tol, transposed=True)
        broken = matmul(commutators(liouvillian.jumps(), observable), unpack(state)[None])
        drift = (lax.stop_gradient(observable) * liouvillian(x)).sum()
        return drift, broken, liouvillian(probe), observable

    _, (drift, broken, typical, turned) = jax.jvp(laws, (model, x), (change, moved))
    slack = roundoff() ** 0.5
    breaks = jnp.abs(drift) > slack * size * norm(typical)
    breaks |= norm(broken) > slack * (size * (norm(typical) + norm(turned)) + norm(moved))
    return tangents[0] * jnp.where(breaks, np.nan, 1).astype(x.dtype)


def _backward(direct: bool, point: Point, cotangent: Array) -> tuple[Array, Model]:
    (model, x, size, tol), weights = lax.stop_gradient((point, cotangent))
    liouvillian = Liouvillian(model.superoperator(), direct)
    observable, _ = conserved_part(liouvillian, weights, tol, transposed=True)
    any_observable, any_state, probe = _generic(len(x))

    def significant(law: Law) -> Model:
        """Which numbers of the model break it, beside what they do to a generic J and ρ."""
        slope = jax.grad(law)
        found = slope(model, observable, x, probe)
        typical = slope(model, any_observable * norm(weights), any_state * size, probe)
        slack = roundoff() ** 0.5
        return jax.tree.map(lambda a, b: abs(a) > slack * abs(b).max(initial=0), found, typical)

    def spoiled(numbers: Array, at_first: Array, at_second: Array) -> Array:
        breaks = at_first | (at_second & (numbers == 0).all())
        return jnp.where(breaks, np.nan, 0).astype(numbers.dtype)

    return cotangent, jax.tree.map(spoiled, model, significant(_drift), significant(_commuted))


def _matrices(model: Model) -> Array:
    """H and then the jumps, as the user gave them."""
    operators = [model.hamiltonian, *(jump.operator for jump in model.jumps)]
    return jnp.stack([operator(0.0).to_dense() for operator in operators])


def _drift(model: Model, observable: Array, x: Array, _: Array) -> Array:
    """tr(J 𝓛ρ), which is ⟨i[H, J]⟩ + Σ rate · Re⟨L†[J, L]⟩."""
    matrices = _matrices(model)
    acted = matmul(commutators(matrices, observable), unpack(x)[None])
    rates = jnp.asarray([jump.rate for jump in model.jumps], x.dtype)
    decays = (matrices[1:].conj() * acted[1:]).real.sum((1, 2))
    return -jnp.trace(acted[0]).imag - (rates * decays).sum()


def _commuted(model: Model, observable: Array, x: Array, probe: Array) -> Array:
    """A generic sum of the elements of [H, J]ρ, and of [L, J]ρ for each jump that is on."""
    on = jnp.asarray([True, *(jump.rate > 0 for jump in model.jumps)]).astype(complex_dtype())
    acted = matmul(commutators(_matrices(model), observable), unpack(x)[None])
    return (on[:, None, None] * acted * unpack(probe)[None]).real.sum()
