"""Find the status of each point of a sweep, whatever the swept function returns.

A function that returns only numbers has still bound the solve's primitive, so its trace is
replayed and each solve's status is taken from there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import all_finite
from ..devices.meshes import AXIS, PARTS, WHOLE, on_parts
from ..errors import Status, has_failed, worst_of
from ..solvers.inspection import status_of, tightened
from ..solvers.marks import COVERED, chain_effort_p, status_p
from ..solvers.primitive import solve_p
from ..solvers.result import Outcome


def _solves(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "jit" and eqn.params["name"] == COVERED:
        return False
    nested = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return any(e.primitive in (solve_p, status_p) or _solves(e) for e in nested)


def hides_a_solve(jaxpr: core.Jaxpr) -> bool:
    """Whether a solve sits where `replay` can't follow, as in a loop or a custom derivative."""

    def hides(eqn: core.JaxprEqn) -> bool:
        if _is_shared_out(eqn):
            return hides_a_solve(eqn.params["jaxpr"])
        if eqn.primitive.name != "jit":
            return True
        inner = eqn.params["jaxpr"].jaxpr
        return not _reports(inner) and hides_a_solve(inner)

    return any(hides(eqn) for eqn in jaxpr.eqns if _solves(eqn))


def _reports(jaxpr: core.Jaxpr) -> bool:
    """Whether it is a solver that gives one status for all the solves in it."""
    return any(eqn.primitive is status_p and eqn.outvars[0] in jaxpr.outvars for eqn in jaxpr.eqns)


def replay(
    jaxpr: core.Jaxpr,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    tighter: Array | None = None,
    instead: Callable[[core.JaxprEqn, list[Any]], list[Any]] | None = None,
) -> tuple[list[Any], Array]:
    """The outputs of `jaxpr`, and the worst status of the solves in it.

    With `tighter`, each solve's error is made that many times smaller. With `instead`, that gives
    the outputs of a solve from its equation and its operands.
    """
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    worst = jnp.int32(0)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        status: Array | None
        if eqn.primitive.name == "jit" and _solves(eqn):
            inner = eqn.params["jaxpr"]
            outputs, status = replay(inner.jaxpr, inner.consts, operands, tighter, instead)
        elif instead is not None and eqn.primitive in (solve_p, chain_effort_p):
            outputs, status = instead(eqn, operands), None
        elif _is_shared_out(eqn) and _solves(eqn):
            outputs, status = _replay_on_devices(eqn, operands, tighter)
        else:
            if tighter is not None:
                operands = tightened(eqn, operands, tighter)
            with eqn.ctx.manager:
                result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            outputs = result if eqn.primitive.multiple_results else [result]
            status = status_of(eqn, outputs)
        if status is not None:
            worst = worst_of(worst, status)
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars], worst


def _is_shared_out(eqn: core.JaxprEqn) -> bool:
    """Whether it is a batch that this package has spread over devices."""
    return eqn.primitive.name == "shard_map" and eqn.params["mesh"].axis_names == (AXIS,)


def _replay_on_devices(eqn: core.JaxprEqn, operands: list[Any], tighter: Array | None) -> Any:
    def part(tighter: Array | None, *operands: Any) -> tuple[list[Any], Array]:
        outputs, status = replay(eqn.params["jaxpr"], (), operands, tighter)
        return outputs, status[None]

    specs = (WHOLE, *eqn.params["in_specs"]), (list(eqn.params["out_specs"]), PARTS)
    return on_parts(part, eqn.params["mesh"], *specs)(tighter, *operands)


def _is_result(node: Any) -> bool:
    return isinstance(node, Outcome)


def returns_a_result(values: Any) -> bool:
    return any(map(_is_result, jax.tree.leaves(values, is_leaf=_is_result)))


def point_status(values: Any, of_solves: Array) -> Array:
    """The worst of the solves' status, the returned results' and a check for finite values."""
    nodes = jax.tree.leaves(values, is_leaf=_is_result)
    worst = worst_of(of_solves, *(node.status for node in nodes if _is_result(node)))
    numbers = [getattr(node, "expect", None) if _is_result(node) else node for node in nodes]
    explained = has_failed(worst)
    return jnp.where(explained | all_finite(numbers), worst, np.int32(Status.NOT_FINITE))
