"""Rebuild JAX's loops, branches and custom derivatives so that a status comes out of them.

Each rule takes one equation of a trace, and builds the same construct again around `run`, which
evaluates an inner program and returns its outputs with a status. The rule returns the equation's
outputs with the worst status of all that was really executed. JAX can batch and differentiate the
result as it could the original.

`tighter` is an argument of every rebuilt construct, never a captured value, because JAX may trace
a custom rule after the trace that owns `tighter` has ended.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from .._tracing import bound_call
from ..errors import has_failed, worse

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Outputs: TypeAlias = tuple[list[Array], Array]
Run: TypeAlias = Callable[[Jaxpr, Sequence[Array], Array | None], Outputs]
Rule: TypeAlias = Callable[[Run, core.JaxprEqn, list[Array], Array | None], Outputs]


def per_device(status: Array) -> Array:
    """Typed as differing between devices, so that under `shard_map` all statuses share a type."""
    varying = jax.typeof(status).manual_axis_type.varying
    axes = tuple(a for a in jax.sharding.get_abstract_mesh().manual_axes if a not in varying)
    return lax.pcast(status, axes, to="varying") if axes else status


def worst_in(codes: Array) -> Array:
    """`errors.worst_of` by reductions alone, which work on an array split over devices too."""
    if jnp.ndim(codes) == 0:
        return codes
    return worse(jnp.max(codes, initial=0), jnp.max(codes * has_failed(codes), initial=0))


def _call(run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None) -> Outputs:
    (inner,) = (eqn.params[key] for key in ("jaxpr", "call_jaxpr") if key in eqn.params)
    return run(inner, operands, tighter)


def _scan(run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None) -> Outputs:
    params = eqn.params
    if "ft_in" in params:  # JAX 0.12
        constants, start, xs = map(list, params["ft_in"].update(operands).unpack())
    else:
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
        constants, start, xs = operands[:first], operands[first:last], operands[last:]

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], tuple]:
        outputs, status = run(params["jaxpr"], [*constants, *carry, *x], tighter)
        return outputs[: len(carry)], (outputs[len(carry) :], status)

    end, (ys, statuses) = lax.scan(
        step, start, xs, params["length"], params["reverse"], params["unroll"]
    )
    return [*end, *ys], worst_in(statuses)


def _while(run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None) -> Outputs:
    params = eqn.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def tested(carry: list[Array], so_far: Array) -> tuple[list[Array], Array, Array]:
        """The condition may solve too, so it is evaluated where its status can be kept."""
        (goes_on,), status = run(params["cond_jaxpr"], [*operands[:first], *carry], tighter)
        return carry, goes_on, worse(so_far, status)

    def step(state: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        carry, goes_on, so_far = state
        after, status = run(params["body_jaxpr"], [*operands[first:last], *carry], tighter)
        if goes_on.ndim:
            # A loop under `vmap` has a condition for each member, and keeps those that are done.
            after = [
                lax.select(lax.broadcast_in_dim(goes_on, old.shape, range(goes_on.ndim)), new, old)
                for new, old in zip(after, carry, strict=True)
            ]
        return tested(after, worse(so_far, status))

    start = tested(operands[last:], jnp.zeros((), jnp.int32))
    end, _, status = lax.while_loop(lambda state: state[1].any(), step, start)
    return end, status


def _cond(run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None) -> Outputs:
    branches = [functools.partial(run, branch) for branch in eqn.params["branches"]]
    return lax.switch(operands[0], branches, operands[1:], tighter)


def _checkpoint(
    run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None
) -> Outputs:
    inner, keep_apart = functools.partial(run, eqn.params["jaxpr"]), eqn.params["prevent_cse"]
    keep_apart = any(keep_apart) if isinstance(keep_apart, tuple) else keep_apart
    again = jax.checkpoint(inner, prevent_cse=keep_apart, policy=eqn.params["policy"])
    return again(operands, tighter)


def _shard_map(
    run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None
) -> Outputs:
    params = eqn.params
    axes = tuple(a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])

    def part(operands: list[Array], tighter: Array | None) -> Outputs:
        outputs, status = run(params["jaxpr"], operands, tighter)
        return outputs, status[None]

    outputs, statuses = jax.shard_map(
        part,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), PartitionSpec(axes)),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(operands, tighter)
    return outputs, worst_in(statuses)


def _traced_and_run(
    run: Run, f: Callable[..., object], args: tuple, tighter: Array | None
) -> tuple:
    """`f(*args)` through `run`, and its status."""
    program, types = jax.make_jaxpr(f, return_shape=True)(*args)
    outputs, status = run(program, jax.tree.leaves(args), tighter)
    return jax.tree.unflatten(jax.tree.structure(types), outputs), status


def _of_some(
    eqn: core.JaxprEqn, operands: Sequence[Array]
) -> Callable[[dict[int, Array]], list[Array]]:
    """The equation as a function of some of its operands, which are given by their places."""
    return lambda some: bound_call(eqn)(*(some.get(i, x) for i, x in enumerate(operands)))


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _custom_jvp(
    run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None
) -> Outputs:
    """The user's rule still gives the derivative, and its own solves then give the status."""

    @jax.custom_jvp
    def call(operands: list[Array], tighter: Array | None) -> Outputs:
        return run(eqn.params["call_jaxpr"], operands, tighter)

    def users_rule(operands: list[Array], moving: dict[int, Array]) -> tuple:
        outputs, tangents = jax.jvp(
            _of_some(eqn, operands), ({i: operands[i] for i in moving},), (moving,)
        )
        return outputs, {i: tangents[i] for i, x in enumerate(outputs) if _is_inexact(x)}

    def rule(primals: tuple, tangents: tuple) -> tuple[Outputs, tuple]:
        operands, tighter = primals
        moving = {i: x for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}
        (outputs, changes), status = _traced_and_run(run, users_rule, (operands, moving), tighter)
        zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in (*outputs, status)]
        return (outputs, status), ([changes.get(i, x) for i, x in enumerate(zeros[:-1])], zeros[-1])

    call.defjvp(rule, symbolic_zeros=True)
    return call(operands, tighter)


def _custom_vjp(
    run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None
) -> Outputs:
    """Rebuild a `custom_vjp` so that its forward pass also returns a status.

    A solve in the backward rule is tightened, but has no output for its status.
    """

    @jax.custom_vjp
    def call(operands: list[Array], tighter: Array | None) -> Outputs:
        return run(eqn.params["call_jaxpr"], operands, tighter)

    def forward(operands: list, tighter: jax.custom_derivatives.CustomVJPPrimal | None) -> tuple:
        moving = [i for i, x in enumerate(operands) if x.perturbed and _is_inexact(x.value)]
        values, factor = [x.value for x in operands], None if tighter is None else tighter.value

        def users_rule(values: list[Array]) -> tuple:
            return jax.vjp(_of_some(eqn, values), {i: values[i] for i in moving})

        (outputs, pull_back), status = _traced_and_run(run, users_rule, (values,), factor)
        return (outputs, status), (pull_back, factor)

    def backward(saved: tuple, cotangents: tuple) -> tuple:
        pull_back, factor = saved
        given = {i: x for i, x in enumerate(cotangents[0]) if not isinstance(x, SymbolicZero)}

        def users_rule(pull_back: Callable[..., tuple], given: dict[int, Array]) -> tuple:
            zeros = [ad.Zero(v.aval.to_tangent_aval()) for v in eqn.outvars]
            return pull_back([ad.instantiate_zeros(given.get(i, x)) for i, x in enumerate(zeros)])

        (gradients,), _ = _traced_and_run(run, users_rule, (pull_back, given), factor)
        return [gradients.get(i) for i in range(len(eqn.invars))], None

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(operands, tighter)


def _beside(run: Run, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None) -> Outputs:
    """For constructs whose rules JAX keeps private: their program is run a second time."""
    if eqn.primitive.name == "custom_vmap_call":
        program, inputs = eqn.params["call"], operands
    else:
        # The operands are the constants of matvec, vecmat, solve and its transpose, and then b.
        counts, program = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
        first = counts.matvec + counts.vecmat
        inputs = [*operands[first : first + counts.solve], *operands[sum(counts) :]]
    outputs, (again, status) = (
        bound_call(eqn)(*operands),
        run(program, lax.stop_gradient(inputs), tighter),
    )
    if tighter is not None:
        # The tighter values, with the original derivative.
        outputs = [
            y + (x - lax.stop_gradient(x)) if _is_inexact(x) else y
            for x, y in zip(outputs, again, strict=True)
        ]
    return outputs, status


RULES: dict[str, Rule] = {
    "jit": _call,
    "closed_call": _call,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
    "custom_vmap_call": _beside,
    "custom_linear_solve": _beside,
}
