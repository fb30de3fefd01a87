"""A solve that either engine may run, as one JAX primitive.

Its operands are the arguments of the XLA engine, and then the buffers of the native one. Each
platform's lowering takes one set and drops the other, so the XLA engine is traced only where it is
needed: for a GPU, for a worker without the native build, and for every derivative.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arrays import Numbers, fresh
from .._primitives import lowered_locally, results_like, varying_alike
from .._programs import MOST_PROGRAMS, bounded_jit
from .choice import may_be_native
from .native import library
from .native.encoding import Encoded
from .problem import Solution

either_p = Primitive("quantumdyn_either_engine")
either_p.multiple_results = True

Arguments = tuple[Numbers, ...]


@dataclasses.dataclass(frozen=True)
class Route:
    """What is fixed about a solve.

    Attributes:
        on_xla: From the arguments to the outputs.
        finish: From the native engine's solution and the arguments to the same outputs.
        arguments: The structure of the arguments.
        types: Those of the native engine's solution.
        tols: The operands that hold `tol`.
        status: The output that is the status.
        working_numbers: About how many real numbers a member may need on either engine.
    """

    on_xla: Callable[..., Numbers]
    finish: Callable[..., Numbers]
    arguments: jax.tree_util.PyTreeDef
    description: bytes = dataclasses.field(repr=False)
    types: Solution = dataclasses.field(repr=False)
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    tols: tuple[int, ...]
    status: int
    working_numbers: int

    @property
    def argument_count(self) -> int:
        return self.arguments.num_leaves


def solve_plainly(encoded: Encoded) -> Solution:
    """With concrete numbers, and no JAX at all."""
    types, structure = jax.tree.flatten(encoded.types)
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
    status = jax.tree.unflatten(output_structure, range(len(types))).status
    fixed = (encoded.description, encoded.types, types, tols, status, working_numbers)
    operands = [*leaves, *fresh(encoded.buffers)]
    results = _bind(operands, Route(on_xla, finish, structure, *fixed), (False,) * len(operands))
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


def _bind(operands: Sequence[Numbers], route: Route, batched: tuple[bool, ...]) -> list[Array]:
    """An operand that is `batched` has a first axis of members, and then so has every output."""
    return either_p.bind(*varying_alike(operands), route=route, batched=batched)


def members_of(operands: Sequence[Numbers], batched: Sequence[bool]) -> tuple[int, ...]:
    """The shape of the batch, which has one axis or none."""
    return next((x.shape[:1] for x, own in zip(operands, batched, strict=True) if own), ())


@either_p.def_abstract_eval
def _abstract_eval(*avals: Numbers, route: Route, batched: tuple[bool, ...]) -> list[Numbers]:
    members = members_of(avals, batched)
    types = [jax.ShapeDtypeStruct((*members, *t.shape), t.dtype) for t in route.outputs]
    return results_like(avals, types)


def _on_xla(*operands: Array, route: Route, batched: tuple[bool, ...]) -> list[Array]:
    def solve(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(route.on_xla(*jax.tree.unflatten(route.arguments, leaves)))

    members, count = members_of(operands, batched), route.argument_count
    if members:
        axes = tuple(0 if own else None for own in batched[:count])
        solve = jax.vmap(solve, axes, axis_size=members[0])
    return solve(*operands[:count])


def _natively(*operands: Array, route: Route, batched: tuple[bool, ...]) -> list[Array]:
    def finish(solution: Solution, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(route.finish(solution, *jax.tree.unflatten(route.arguments, leaves)))

    library.register()
    members, count = members_of(operands, batched), route.argument_count
    pairs = zip(operands[count:], batched[count:], strict=True)
    buffers = [x if own else jax.lax.expand_dims(x, [0]) for x, own in pairs]
    types, structure = jax.tree.flatten(route.types)
    types = [jax.ShapeDtypeStruct((*(members or [1]), *t.shape), t.dtype) for t in types]
    outputs = jax.ffi.ffi_call(library.TARGET, types)(
        np.frombuffer(route.description, np.int32), *buffers
    )
    if not members:
        return finish(jax.tree.unflatten(structure, [x[0] for x in outputs]), *operands[:count])
    axes = (0, *(0 if own else None for own in batched[:count]))
    return jax.vmap(finish, axes)(jax.tree.unflatten(structure, outputs), *operands[:count])


def _on_a_cpu(*operands: Array, route: Route, batched: tuple[bool, ...]) -> list[Array]:
    return (_natively if may_be_native() else _on_xla)(*operands, route=route, batched=batched)


mlir.register_lowering(either_p, lowered_locally(_on_xla))
mlir.register_lowering(either_p, lowered_locally(_on_a_cpu), platform="cpu")


@functools.partial(bounded_jit, static=("route", "batched"))
def _compiled(*operands: Array, route: Route, batched: tuple[bool, ...]) -> list[Array]:
    return either_p.bind(*operands, route=route, batched=batched)


@either_p.def_impl
def _impl(*operands: Array, route: Route, batched: tuple[bool, ...]) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, route=route, batched=batched)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    route: Route,
    batched: tuple[bool, ...],
) -> tuple[list[Array], list[int]]:
    """Fold the new axis into that of the members."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    is_new = [axis is not None for axis in axes]
    if not any(batched):
        return _bind(moved, route, tuple(is_new)), [0] * len(route.outputs)
    members = next(x.shape[new] for x, new, own in zip(moved, is_new, batched, strict=True) if own)

    def folded(x: Array, new: bool, own: bool) -> Array:
        if not (new or own):
            return x
        spread = jnp.expand_dims(x, [axis for axis, has in enumerate((new, own)) if not has])
        shape = spread.shape[2:]
        return jnp.broadcast_to(spread, (size, members, *shape)).reshape(size * members, *shape)

    either = tuple(new or own for new, own in zip(is_new, batched, strict=True))
    outputs = _bind(list(map(folded, moved, is_new, batched)), route, either)
    return [x.reshape(size, members, *x.shape[1:]) for x in outputs], [0] * len(outputs)


batching.primitive_batchers[either_p] = _batch


def _jvp(
    operands: Sequence[Array],
    tangents: Sequence[Numbers],
    *,
    route: Route,
    batched: tuple[bool, ...],
) -> tuple[list[Array], list[Numbers]]:
    def of_moving(some: dict[int, Array]) -> list[Array]:
        given = (some.get(i, x) for i, x in enumerate(operands))
        return _on_xla(*given, route=route, batched=batched)

    own = enumerate(tangents[: route.argument_count])
    moving = {i: x for i, x in own if not isinstance(x, ad.Zero)}
    outputs, changes = jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))
    return outputs, [
        change if jnp.issubdtype(x.dtype, jnp.inexact) else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, change in zip(outputs, changes, strict=True)
    ]


ad.primitive_jvps[either_p] = _jvp
