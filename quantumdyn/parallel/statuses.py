"""Find the status of each point of a sweep, whatever the swept function returns.

A function that returns only numbers has still bound the solve's primitive, so its trace is
replayed and each solve's status is taken from there. `nested.py` brings it out of loops, branches
and custom derivatives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import all_finite
from .._tracing import all_equations, bound_call
from ..engines.xla.primitive import solve_p
from ..errors import Status, has_failed, worse, worst_of
from ..solvers.inspection import SOLVES, status_of, tightened
from ..solvers.marks import COVERED
from ..solvers.result import Outcome
from .integers import Watched
from .nested import RULES, Jaxpr, Outputs, per_device, worst_in

StandIn = Callable[[core.JaxprEqn, list[Any]], list[Any]]

# Carried like a failure that outranks all others, until `without_overflows` gives it a `Status`.
_OVERFLOWED = np.int32(63)


def _is_covered(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == COVERED


def _solves(eqn: core.JaxprEqn, covered_too: bool = False) -> bool:
    """Whether there is a solve anywhere in the equation's inner programs."""
    if _is_covered(eqn) and not covered_too:
        return False
    nested = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return any(e.primitive in SOLVES or _solves(e, covered_too) for e in nested)


def hides_a_solve(jaxpr: core.Jaxpr) -> bool:
    """Whether a solve sits inside a primitive that `replay` has no rule for."""
    return any(
        eqn.primitive.name not in RULES
        or any(map(hides_a_solve, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
        if _solves(eqn)
    )


def replay(
    jaxpr: core.Jaxpr,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    tighter: Array | None = None,
    instead: StandIn | None = None,
    *,
    watched: Watched | None = None,
) -> Outputs:
    """The outputs of `jaxpr`, and the worst status of the solves that it executes, at any depth.

    With `tighter`, each solve's error is made that many times smaller. With `instead`, that gives
    the outputs of each solve outside loops and branches, from its equation and its operands.
    The `watched` equations are checked for integer overflow; see `without_overflows`.
    """
    return _Replay(instead, watched or {}).evaluate(jaxpr, constants, inputs, tighter)


@dataclasses.dataclass(frozen=True)
class _Replay:
    """An interpreter of jaxprs that carries a status beside the values."""

    instead: StandIn | None
    watched: Watched

    def run(self, program: Jaxpr, inputs: Sequence[Array], tighter: Array | None) -> Outputs:
        if isinstance(program, core.ClosedJaxpr):
            return self.evaluate(program.jaxpr, program.consts, inputs, tighter)
        return self.evaluate(program, (), inputs, tighter)

    def evaluate(
        self,
        jaxpr: core.Jaxpr,
        constants: Sequence[Array],
        inputs: Sequence[Array],
        tighter: Array | None,
    ) -> Outputs:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        worst = jnp.zeros((), np.int32)

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            outputs, status = self._equation(eqn, [read(atom) for atom in eqn.invars], tighter)
            if eqn in self.watched:
                status = _OVERFLOWED * self.watched[eqn].shows_overflow(read, outputs[0])
            if status is not None:
                worst = worse(worst, worst_in(status))
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars], per_device(worst)

    def _equation(
        self, eqn: core.JaxprEqn, operands: list[Array], tighter: Array | None
    ) -> tuple[list[Array], Array | None]:
        if self.instead is not None and eqn.primitive is solve_p:
            return self.instead(eqn, operands), None
        name = eqn.primitive.name
        if name in RULES and (name == "jit" or self.instead is None):
            # A covered solve is tightened like any other, but its solver has judged its status.
            counts = _solves(eqn) or self._holds_watched(eqn)
            if counts or (tighter is not None and _solves(eqn, covered_too=True)):
                outputs, status = RULES[name](self.run, eqn, operands, tighter)
                return outputs, status if counts else None
        outputs = bound_call(eqn)(
            *(operands if tighter is None else tightened(eqn, operands, tighter))
        )
        return outputs, status_of(eqn, outputs)

    def _holds_watched(self, eqn: core.JaxprEqn) -> bool:
        inner = core.jaxprs_in_params(eqn.params) if self.watched else ()
        return any(e in self.watched for jaxpr in inner for e in all_equations(jaxpr))


def _is_result(node: Any) -> bool:
    return isinstance(node, Outcome)


def without_overflows(values: Any, status: Array) -> tuple[Any, Array]:
    """A point at which an integer overflowed is `NOT_FINITE`, and its numbers are NaN."""
    overflowed, code = status == _OVERFLOWED, np.int32(Status.NOT_FINITE)

    def number(x: Array) -> Array:
        return jnp.where(overflowed, np.nan, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    def node(x: Any) -> Any:
        if not _is_result(x):
            return number(x)
        # The save times stay, so that all points can still share them.
        times = getattr(x, "times", None)
        x = jax.tree.map(lambda leaf: leaf if leaf is times else number(leaf), x)
        return eqx.tree_at(lambda result: result.status, x, jnp.where(overflowed, code, x.status))

    return jax.tree.map(node, values, is_leaf=_is_result), jnp.where(overflowed, code, status)


def point_status(values: Any, of_solves: Array) -> Array:
    """The worst of the solves' status, the returned results' and a check for finite values."""
    nodes = jax.tree.leaves(values, is_leaf=_is_result)
    worst = worst_of(of_solves, *(node.status for node in nodes if _is_result(node)))
    numbers = [getattr(node, "expect", None) if _is_result(node) else node for node in nodes]
    explained = has_failed(worst)
    return jnp.where(explained | all_finite(numbers), worst, np.int32(Status.NOT_FINITE))
