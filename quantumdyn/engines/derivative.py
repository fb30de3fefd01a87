"""The first derivative of a solve that either engine may run, as one JAX primitive.

Forward, it takes the tangents of the solve's `moving` operands to those of some `outputs`. Its
transpose takes the cotangents of those outputs back. As with the solve, each platform's lowering
uses either the XLA engine's arguments or the native engine's buffers, and a cotangent is zero for
the others. Its own derivatives are those of the XLA engine.

Its operands are those of the solve, the solve's final state and error, and then the tangents or
the cotangents.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._arrays import Numbers
from .._primitives import results_like, varying_alike
from .native import library
from .problem import Solution
from .route import (
    Batched,
    Route,
    as_buffers,
    call_engine,
    define_rules,
    is_inexact,
    jvp_on_xla,
    members_of,
    no_change,
    over_members,
    present,
    solution_of,
)

derivative_p = Primitive("quantumdyn_first_derivative")


class Request(NamedTuple):
    """Operands and outputs are given by their numbers in the solve."""

    moving: tuple[int, ...]
    outputs: tuple[int, ...]
    is_reverse: bool

    @property
    def given(self) -> tuple[int, ...]:
        """Those whose tangents or cotangents the derivative takes."""
        return self.outputs if self.is_reverse else self.moving

    @property
    def found(self) -> tuple[int, ...]:
        """Those whose tangents or cotangents it returns."""
        return self.moving if self.is_reverse else self.outputs

    def known_count(self, operands: Sequence[object]) -> int:
        """How many of the operands come before those in which the derivative is linear."""
        return len(operands) - len(self.given)


def first_derivative(
    operands: Sequence[Array],
    outputs: Sequence[Array],
    tangents: dict[int, Array],
    route: Route,
    batched: Batched,
) -> list[Numbers]:
    """The tangents of a solve's outputs, given those of some of its operands."""
    places = route.places
    changing = tuple(jax.tree.leaves((places.states, places.final, places.expect)))
    solved = [lax.stop_gradient(outputs[i]) for i in (places.final, places.error)]
    changes = derivative_p.bind(
        *varying_alike([*operands, *solved, *tangents.values()]),
        route=route,
        request=Request(tuple(tangents), changing, is_reverse=False),
        batched=(*batched, *[any(batched)] * len(solved), *(batched[i] for i in tangents)),
    )
    by_place = dict(zip(changing, changes, strict=True))
    return [by_place[i] if i in by_place else no_change(x) for i, x in enumerate(outputs)]


def _of_a_member(x: Numbers, is_batched: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[is_batched:], x.dtype)


@derivative_p.def_abstract_eval
def _abstract_eval(
    *avals: Numbers, route: Route, request: Request, batched: Batched
) -> list[Numbers]:
    if request.is_reverse:
        types = [_of_a_member(avals[i], batched[i]) for i in request.moving]
    else:
        types = [route.outputs[i] for i in request.outputs]
    members = members_of(avals, batched)
    return results_like(avals, [jax.ShapeDtypeStruct((*members, *t.shape), t.dtype) for t in types])


def _on_xla(*operands: Array, route: Route, request: Request, batched: Batched) -> list[Array]:
    def of_a_member(*own: Array) -> list[Array]:
        def outputs(moved: list[Array]) -> list[Array]:
            every = route.outputs_on_xla(*_arguments(own, moved, route, request))
            return [every[i] for i in request.outputs]

        point = [own[i] for i in request.moving]
        linear = list(own[request.known_count(own) :])
        if request.is_reverse:
            return jax.vjp(outputs, point)[1](linear)[0]
        return jax.jvp(outputs, (point,), (linear,))[1]

    return over_members(of_a_member, members_of(operands, batched), batched)(*operands)


def _arguments(
    operands: Sequence[Array], moved: Sequence[Array], route: Route, request: Request
) -> list[Array]:
    """The XLA engine's arguments, with these in place of the operands that move."""
    by_place = dict(zip(request.moving, moved, strict=True))
    return [by_place.get(i, x) for i, x in enumerate(operands[: route.argument_count])]


def _natively(*operands: Array, route: Route, request: Request, batched: Batched) -> list[Array]:
    members, known = members_of(operands, batched), request.known_count(operands)
    of_the_solve, count = known - 2, route.argument_count
    # Only an observable with a moving signal needs this. Otherwise XLA drops the call.
    solution = solution_of(operands[:of_the_solve], route, batched[:of_the_solve])
    all_batched = (any(batched[:of_the_solve]), *batched)

    inputs = as_buffers(operands[count:known], batched[count:known])
    # The places among the `moving` of those that are the engine's.
    slots = [slot for slot, i in enumerate(request.moving) if i >= count]
    numbers = [request.moving[slot] - count for slot in slots]
    words = np.array(
        [request.is_reverse, route.is_unitary, of_the_solve - count, *numbers], np.int32
    )

    def call(types: Numbers, given: Sequence[Array]) -> Numbers:
        return call_engine(library.DERIVATIVE_TARGET, route, types, members, words, *inputs, *given)

    def finish(
        solution: Solution, own: Sequence[Array], values: Solution, moved: list[Array]
    ) -> list[Array]:
        whole = solution._replace(
            final=values.final, states=values.states, measured=values.measured
        )
        every = route.finished(whole, *_arguments(own, moved, route, request))
        return [every[i] for i in request.outputs]

    def push_forward(changes: Solution, solution: Solution, *own: Array) -> list[Array]:
        point = _values_of(solution), [own[i] for i in request.moving]
        direction = _values_of(changes), list(own[known:])
        return jax.jvp(lambda *x: finish(solution, own, *x), point, direction)[1]

    def pull_back(solution: Solution, *own: Array) -> tuple[Solution, list[Array]]:
        point = _values_of(solution), [own[i] for i in request.moving]
        return jax.vjp(lambda *x: finish(solution, own, *x), *point)[1](list(own[known:]))

    if not request.is_reverse:
        linear = as_buffers(operands[known:], batched[known:])
        changes = call(route.types, [linear[slot] for slot in slots])
        return over_members(push_forward, members, (True, *all_batched))(
            changes, solution, *operands
        )

    of_values, cotangents = over_members(pull_back, members, all_batched)(solution, *operands)
    given = _as_solution(of_values, route, members, route.places.states in request.outputs)
    types = [_of_a_member(operands[count + i], batched[count + i]) for i in numbers]
    found = call(types, as_buffers(given, [bool(members)] * len(given))) if types else []
    by_slot = dict(zip(slots, found, strict=True))
    return [by_slot.get(slot, x) for slot, x in enumerate(cotangents)]


def _values_of(solution: Solution) -> Solution:
    """Without the report, which has no derivative."""
    return solution._replace(error=None, status=None, steps=None, rejected=None, readings=None)


def _as_solution(
    values: Solution, route: Route, members: tuple[int, ...], has_states: bool
) -> list[Array]:
    """The leaves of cotangents, with zeros for the report. States without any are left empty."""

    def filled(like: jax.ShapeDtypeStruct, x: Array | None) -> Array:
        return jnp.zeros((*members, *like.shape), like.dtype) if x is None else x

    if not has_states:
        values = values._replace(states=jnp.zeros((*members, 0), values.states.dtype))
    return jax.tree.leaves(jax.tree.map(filled, route.types, values))


define_rules(derivative_p, _natively, _on_xla, "route", "request")


def _jvp(
    operands: Sequence[Array],
    tangents: Sequence[Numbers],
    *,
    route: Route,
    request: Request,
    batched: Batched,
) -> tuple[list[Array], list[Numbers]]:
    moving = {i: x for i, x in present(tangents).items() if is_inexact(operands[i])}
    return jvp_on_xla(_on_xla, operands, moving, route=route, request=request, batched=batched)


def _transpose(
    cotangents: Sequence[Numbers],
    *operands: Numbers,
    route: Route,
    request: Request,
    batched: Batched,
) -> list[Array | None]:
    known, given = request.known_count(operands), present(cotangents)
    result: list[Array | None] = [None] * len(operands)
    opened = [i for i in range(known, len(operands)) if ad.is_undefined_primal(operands[i])]
    if not given or not opened:
        return result
    # The transpose returns what this took, and takes what this returned.
    asked = tuple(request.given[i - known] for i in opened)
    filled = tuple(request.found[i] for i in given)
    turned = Request(filled, asked, False) if request.is_reverse else Request(asked, filled, True)
    has_members = any(batched)
    found = derivative_p.bind(
        *varying_alike([*operands[:known], *given.values()]),
        route=route,
        request=turned,
        batched=(*batched[:known], *[has_members] * len(given)),
    )
    for i, x in zip(opened, found, strict=True):
        result[i] = x.sum(0) if has_members and not batched[i] else x
    return result


ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
