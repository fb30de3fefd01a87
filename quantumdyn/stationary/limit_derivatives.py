"""Derivatives of a long-time limit, which are NaN for a change that breaks a conservation law.

The limit jumps under such a change, however small. With J a generic conserved observable and ρ the
limit, there are three ways to break a law:

- at first order, if tr(J d𝓛 ρ) ≠ 0, as by a new decay;
- at second order through a jump, if [L, J]ρ stops being zero, as by a drive against dephasing;
- at second order through H alone, as by a Raman drive between two levels of one energy. This is
  tested only for terms that are switched off, since it depends on the second derivative of H too.

Forward mode knows the change and tests it. Reverse mode tests each rate, and each coefficient of H
and the jumps. The first two conditions are linear, so what holds for each holds for any change that
is made of them. For the third it uses a linear condition that is stricter.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, scrambled
from .._precision import complex_dtype, real_dtype, roundoff
from ..equations.dissipation import Model
from ..linalg.either import norm
from ..linalg.linear import linear_map
from ..linalg.spectral import matmul
from ..operators.coefficients import Written, as_written, nan_where_larger
from ..operators.constant import Operator
from ..operators.superoperator import unpack
from .implicit_steps import commutators, conserved_and_decaying, conserved_part, step_resolvent
from .liouvillian import Liouvillian, Plan


class Parameters(NamedTuple):
    """The numbers through which a model can change, as the user wrote them."""

    operators: Written  # H and then the jumps
    rates: list[Numbers]

    @classmethod
    def of(cls, model: Model) -> "Parameters":
        """Call this before the model passes a `jit`."""
        kernels = [a._kernel for a in _operators(model)]
        return cls(as_written(kernels), [jump.rate for jump in model.jumps])


# After the model and its parameters come the packed limit, the initial state's norm, and `tol`.
Point = tuple[Model, Parameters, Array, Array, Array]
_Inputs = tuple[Model, Parameters, Array, Array]


def _operators(model: Model) -> list[Operator]:
    return [a(0.0) for a in (model.hamiltonian, *(jump.operator for jump in model.jumps))]


def _by_steps(plan: Plan, model: Model, initial: Array, tol: Array) -> tuple[Array, Array]:
    return conserved_part(Liouvillian.of(model, plan), initial, tol)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def limit(
    plan: Plan, model: Model, parameters: Parameters, initial: Array, tol: Array
) -> tuple[Array, Array]:
    """`conserved_part` of a state, with these derivatives."""
    return _by_steps(plan, model, initial, tol)


@limit.defjvp
def _limit_jvp(
    plan: Plan, primals: _Inputs, tangents: _Inputs
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    model, parameters, initial, tol = primals
    steps = functools.partial(_by_steps, plan, tol=lax.stop_gradient(tol))
    (x, changes), (moved, _) = jax.jvp(steps, (model, initial), (tangents[0], tangents[2]))
    point = (lax.stop_gradient(model), parameters, *lax.stop_gradient((x, norm(initial), tol)))
    forward, backward = (functools.partial(f, plan) for f in (_forward, _backward))
    moved = linear_map(forward, backward, point, (moved, *tangents[:2]))
    return (x, changes), (moved, jnp.zeros_like(changes))


def _generic(size: int) -> tuple[Array, Array, Array]:
    """Three unrelated packed matrices of norm one."""
    first, second, third = (x / norm(x) for x in scrambled(3 * size).reshape(3, size))
    return first, second, third


def _forward(plan: Plan, point: Point, tangents: tuple[Array, Model, Parameters]) -> Array:
    (model, parameters, x, size, tol), (moved, change, nudges) = lax.stop_gradient(
        (point, tangents)
    )
    start, probe, _ = _generic(len(x))

    def laws(model: Model, state: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        liouvillian = Liouvillian.of(model, plan)
        observable, _ = conserved_part(liouvillian, start, tol, transposed=True)
        broken = matmul(commutators(liouvillian.jumps(), observable), unpack(state)[None])
        drift = (lax.stop_gradient(observable) * liouvillian(x)).sum()
        return (drift, broken, liouvillian(probe), observable), (observable, liouvillian.scale)

    _, changes, (observable, scale) = jax.jvp(laws, (model, x), (change, moved), has_aux=True)
    drift, broken, typical, turned = changes
    slack = roundoff() ** 0.5
    breaks = jnp.abs(drift) > slack * size * norm(typical)
    breaks |= norm(broken) > slack * (size * (norm(typical) + norm(turned)) + norm(moved))

    # The drift at second order, along the straight line of the change.
    values, steps = jax.jvp(matrices_and_rates, (model,), (change,))

    def slope(t: Array) -> Array:
        def drift(t: Array) -> Array:
            at = jax.tree.map(lambda a, b: a + t.astype(a.dtype) * b, (values, x), (steps, moved))
            return drift_of(at[0][0], at[0][1], observable, at[1]) / scale

        return jax.jvp(drift, (t,), (jnp.ones_like(t),))[1]

    curvature = jax.jvp(slope, (jnp.zeros_like(size),), (jnp.ones_like(size),))[1]
    expected = norm(typical) * (norm(moved) + size * norm(typical))
    switched_on = jax.tree.leaves(_where_off(parameters, nudges))
    is_new = jnp.stack([(nudge != 0).any() for nudge in switched_on]).any()
    breaks |= is_new & (jnp.abs(curvature) > (100 * slack + tol) * expected)
    return tangents[0] * jnp.where(breaks, np.nan, 1).astype(x.dtype)


def _backward(plan: Plan, point: Point, cotangent: Array) -> tuple[Array, Model, Parameters]:
    model, parameters, x, size, tol = lax.stop_gradient(point)
    liouvillian = Liouvillian.of(model, plan)
    (matrices, rates), slack = matrices_and_rates(model), roundoff() ** 0.5
    start, any_state, other = _generic(len(x))
    # Generic weights for the elements of [H, J]ρ and of each [L, J]ρ, in the units of 𝓛.
    units = jnp.append(1 / liouvillian.scale, jnp.sqrt(rates / liouvillian.scale))
    draws = scrambled(2 * matrices.size).reshape(2, *matrices.shape)
    probes = lax.complex(*(draws * units[None, :, None, None]))
    of_jumps, of_hamiltonian = probes.at[0].set(0), probes.at[1:].set(0)

    # A law may turn with the change and stay unbroken, so J and ρ must follow it: dρ = -𝓛⁻¹ d𝓛 ρ,
    # and dJ likewise. One adjoint solve for each serves all the parameters.
    resolvent = step_resolvent(liouvillian, tol)

    def heisenberg(source: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        """The first pass finds J, and the second the adjoint of ρ, which depends on it."""
        parts = conserved_and_decaying(resolvent, source, tol, transposed=True)
        return jax.grad(_commuted, 3)(of_jumps, matrices, parts[0], x), parts

    (observable, _), (_, by_state) = lax.scan(heisenberg, start, length=2)[1]
    source = jax.grad(_commuted, 2)(of_jumps, matrices, observable, x)
    _, by_observable = conserved_and_decaying(resolvent, source, tol)

    def gradient(probes: Array, observables: Array, states: Array) -> Parameters:
        """That of `_commuted` for the first J and ρ, plus `drift_of` for the other pairs."""

        def law(changed: Parameters) -> Array:
            moving = traced_matrices(changed.operators, model.size)
            moved = matrices + (moving - lax.stop_gradient(moving))
            drift = functools.partial(drift_of, moved, jnp.asarray(changed.rates, x.dtype))
            drifts = jax.vmap(drift)(observables[1:], states[1:]).sum() / liouvillian.scale
            return drifts + _commuted(probes, moved, observables[0], states[0])

        return jax.grad(law)(parameters)

    def tests(J: Array, rho: Array, by_J: Array, by_rho: Array) -> Parameters:
        """The gradients of the three conditions, stacked."""
        zero = jnp.zeros_like(x)
        return jax.vmap(gradient)(
            jnp.stack([jnp.zeros_like(probes), of_jumps, of_hamiltonian]),
            jnp.array([[zero, J, zero], [J, J, by_rho], [J, zero, zero]]),
            jnp.array([[zero, rho, zero], [rho, by_J, rho], [rho, zero, zero]]),
        )

    # Each is judged beside what the same number does to generic matrices of the same sizes.
    actual = (observable, x, by_observable, by_state)
    generic = (slack * start, size * any_state, norm(by_observable) * other)
    generic_adjoint = slack * norm(by_state) * other
    found = jax.vmap(tests)(
        *jnp.stack([jnp.stack(actual), jnp.stack([*generic, generic_adjoint])], 1)
    )

    def verdict(test: int) -> Parameters:
        seen, allowed = (jax.tree.map(operator.itemgetter((i, test)), found) for i in (0, 1))
        return nan_where_larger(seen, allowed, point[1])

    # No Hamiltonian within the steady states moves a ρ that commutes with all that is conserved.
    can_turn = norm(commutators(unpack(x)[None], observable)) > slack * size
    is_read = (lax.stop_gradient(cotangent) != 0).any()

    def combined(first: Array, second: Array, third: Array) -> Array:
        return jnp.where(is_read, first + second + jnp.where(can_turn, third, 0), 0)

    nans = jax.tree.map(combined, verdict(0), verdict(1), _where_off(parameters, verdict(2)))
    return cotangent, jax.tree.map(jnp.zeros_like, model), nans


def _where_off(parameters: Parameters, values: Parameters) -> Parameters:
    """`values` at the coefficients that are zero and the arrays that are all zero, and else 0."""

    def kept(numbers: Array, values: Array) -> Array:
        is_off = numbers == 0
        is_off = is_off if numbers is parameters.operators.coefficients else is_off.all()
        return jnp.where(is_off, values, 0)

    return jax.tree.map(kept, parameters, values)


def matrices_and_rates(model: Model) -> tuple[Array, Array]:
    """The matrices of H and then the jumps, and the rates."""
    matrices = jnp.stack([a.to_dense() for a in _operators(model)])
    return matrices, jnp.asarray([jump.rate for jump in model.jumps], real_dtype())


def traced_matrices(written: Written, n: int) -> Array:
    zero = jnp.zeros((n, n), complex_dtype())
    return jnp.stack([zero if k is None else Operator(k).to_dense() for k in written.parts()])


def drift_of(matrices: Array, rates: Array, observable: Array, x: Array) -> Array:
    """tr(J 𝓛ρ), which is ⟨i[H, J]⟩ + Σ rate · Re⟨L†[J, L]⟩."""
    acted = matmul(commutators(matrices, observable), unpack(x)[None])
    decays = (matrices[1:].conj() * acted[1:]).real.sum((1, 2))
    return -jnp.trace(acted[0]).imag - (rates * decays).sum()


def _commuted(probes: Array, matrices: Array, observable: Array, x: Array) -> Array:
    """The elements of [A, J]ρ for each of `matrices`, summed with the weights `probes`."""
    return (probes * matmul(commutators(matrices, observable), unpack(x)[None])).real.sum()
