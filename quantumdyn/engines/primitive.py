"""A solve that either engine may run, as one JAX primitive.

Its operands are the arguments of the XLA engine, and then the buffers of the native one. Each
platform's lowering takes one set and drops the other, so the XLA engine is traced only where it is
needed: for a GPU, for a worker without the native build, and for higher derivatives.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._arrays import Numbers, fresh
from .._dry_runs import record
from .._primitives import varying_alike
from .._programs import MOST_PROGRAMS
from .choice import may_be_native
from .derivative import first_derivative
from .native import library
from .native.cost import NativeCall
from .native.encoding import Encoded
from .problem import Solution
from .route import (
    Batched,
    Route,
    define_rules,
    jvp_on_xla,
    members_of,
    outputs_for,
    over_members,
    present,
    solution_of,
)

either_p = Primitive("quantumdyn_either_engine")

Arguments = tuple[Numbers, ...]


def solve_plainly(encoded: Encoded) -> Solution:
    """With concrete numbers, and no JAX at all."""
    types, structure = jax.tree.flatten(encoded.types)
    if encoded.outline is not None:
        call = NativeCall(library.TARGET, encoded.description, encoded.outline, encoded.types, 1)
        solution = record(call, [np.asarray(x)[None] for x in encoded.buffers])
        return jax.tree.unflatten(structure, [x[0, ...] for x in solution])
    outputs = [library.empty(t.shape, t.dtype) for t in types]
    description = np.frombuffer(encoded.description, np.int32)
    library.call(description, encoded.buffers, outputs, encoded.types.final.shape[-1])
    return jax.tree.unflatten(structure, outputs)


def solve_traced(
    encoded: Encoded,
    finish: Callable[..., Numbers],
    on_xla: Callable[..., Numbers],
    arguments: Arguments,
    tol: Numbers,
    working_numbers: int,
) -> Numbers:
    """`finish(solution, *arguments)`, or `on_xla(*arguments)`. Both must have a `status`."""
    leaves, structure = jax.tree.flatten(arguments)
    tols = (*(i for i, x in enumerate(leaves) if x is tol), len(leaves) + encoded.tol_buffer)
    leaves = fresh(leaves)
    given = tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves))
    types, output_structure = _output_types(finish, structure, encoded.types, given)
    route = Route(
        on_xla=on_xla,
        finish=finish,
        arguments=structure,
        description=encoded.description,
        types=encoded.types,
        outputs=types,
        tols=tols,
        structure=output_structure,
        working_numbers=working_numbers,
        is_differentiable=encoded.is_differentiable,
        is_unitary=encoded.is_unitary,
        outline=encoded.outline,
    )
    operands = varying_alike([*leaves, *fresh(encoded.buffers)])
    results = either_p.bind(*operands, route=route, batched=(False,) * len(operands))
    return jax.tree.unflatten(output_structure, results)


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _output_types(
    finish: Callable[..., Numbers],
    structure: jax.tree_util.PyTreeDef,
    solution: Solution,
    arguments: tuple[tuple[tuple[int, ...], np.dtype], ...],
) -> tuple[tuple[jax.ShapeDtypeStruct, ...], Numbers]:
    """Those of the outputs' leaves, and their structure. A sweep asks again at every call."""

    def of_leaves(solution: Solution, leaves: list[Array]) -> Numbers:
        return finish(solution, *jax.tree.unflatten(structure, leaves))

    given = [jax.ShapeDtypeStruct(*x) for x in arguments]
    types, output_structure = jax.tree.flatten(jax.eval_shape(of_leaves, solution, given))
    return tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types), output_structure


@either_p.def_abstract_eval
def _abstract_eval(*avals: Numbers, route: Route, batched: Batched) -> list[Numbers]:
    return outputs_for(avals, batched, route.outputs)


def _on_xla(*operands: Array, route: Route, batched: Batched) -> list[Array]:
    members, count = members_of(operands, batched), route.argument_count
    return over_members(route.outputs_on_xla, members, batched[:count])(*operands[:count])


def _natively(*operands: Array, route: Route, batched: Batched) -> list[Array]:
    members, count = members_of(operands, batched), route.argument_count
    finish = over_members(route.finished, members, (True, *batched[:count]))
    return finish(solution_of(operands, route, batched), *operands[:count])


define_rules(either_p, _natively, _on_xla, "route")


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Numbers], *, route: Route, batched: Batched
) -> tuple[list[Array], list[Numbers]]:
    if route.is_differentiable and may_be_native():
        outputs = either_p.bind(*operands, route=route, batched=batched)
        return outputs, first_derivative(operands, outputs, present(tangents), route, batched)
    moving = present(tangents[: route.argument_count])
    return jvp_on_xla(_on_xla, operands, moving, route=route, batched=batched)


ad.primitive_jvps[either_p] = _jvp
