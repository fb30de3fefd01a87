"""Read and adjust the solves in a traced program."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..engines.primitive import either_p
from ..engines.route import members_of
from ..engines.xla.primitive import Operands, lane_count, solve_p
from .marks import chain_limits_p, status_p

# The primitives that give a status.
SOLVES = (solve_p, either_p, status_p)


def _operands(eqn: Any, leaves: Sequence[Any]) -> Operands:
    return jax.tree.unflatten(eqn.params["structure"], leaves)


def status_of(eqn: Any, outputs: Sequence[Array]) -> Array | None:
    """The status among an equation's outputs, if the equation is a solve."""
    if eqn.primitive is status_p:
        return outputs[0]
    if eqn.primitive is either_p:
        return outputs[eqn.params["route"].status]
    if eqn.primitive is not solve_p or eqn.params["wanted"] is not None:
        return None
    problem, directions, *_ = _operands(eqn, [v.aval for v in eqn.invars])
    if directions:
        return None
    return jax.tree.unflatten(jax.tree.structure(problem.output_types(1)), outputs)[1].status


def working_numbers(eqn: Any) -> int:
    """About how many real numbers an equation holds while it runs, if it is a solve."""
    avals = [v.aval for v in eqn.invars]
    if eqn.primitive is either_p:
        members = math.prod(members_of(avals, eqn.params["batched"]))
        return members * eqn.params["route"].working_numbers
    if eqn.primitive is not solve_p:
        return 0
    problem = _operands(eqn, avals).problem
    return lane_count(avals) * problem.method.working_numbers(problem.generator)


def tightened(eqn: Any, leaves: list[Array], factor: Array) -> list[Array]:
    """An equation's operands, set for an error `factor` times smaller if it is a solve."""
    if eqn.primitive is chain_limits_p:
        powers = jnp.array([1, 1 / eqn.params["order"]], leaves[0].dtype)
        return [leaves[0] / factor ** powers[: leaves[0].shape[-1]]]
    if eqn.primitive is either_p:
        return [x / factor if i in eqn.params["route"].tols else x for i, x in enumerate(leaves)]
    if eqn.primitive is not solve_p:
        return leaves
    places = _operands(eqn, range(len(leaves))).problem
    divisors: dict[Any, Array] = {places.tol: factor}
    if places.method.fixed_step is not None and places.method.order:
        divisors[places.method.fixed_step] = jnp.power(factor, 1 / places.method.order)
    return [x / divisors[i] if i in divisors else x for i, x in enumerate(leaves)]
