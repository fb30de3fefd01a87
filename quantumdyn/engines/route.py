"""What the primitives of a solve and of its derivatives share: the route, and the members.

An operand that is `batched` has a first axis of members, and then so has every output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arrays import Numbers
from .._dry_runs import recorded
from .._primitives import lowered_locally, results_like, varying_alike
from .._programs import bounded_jit
from .choice import may_be_native
from .native import library
from .native.cost import NativeCall, Outline
from .problem import Solution

Batched = tuple[bool, ...]
Lowering = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class Route:
    """What is fixed about a solve.

    Attributes:
        on_xla: From the arguments to the outputs.
        finish: From the native engine's solution and the arguments to the same outputs.
        arguments: The structure of the arguments.
        types: Those of the native engine's solution.
        tols: The operands that hold `tol`.
        structure: That of the outputs.
        working_numbers: About how many real numbers a member may need on either engine.
        is_differentiable: Whether the native engine can take its first derivatives.
        is_unitary: Whether the motion is known to be so.
        outline: In a dry run, what the performance model needs to know.
    """

    on_xla: Callable[..., Numbers]
    finish: Callable[..., Numbers]
    arguments: jax.tree_util.PyTreeDef
    description: bytes = dataclasses.field(repr=False)
    types: Solution = dataclasses.field(repr=False)
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    tols: tuple[int, ...]
    structure: jax.tree_util.PyTreeDef
    working_numbers: int
    is_differentiable: bool
    is_unitary: bool
    outline: Outline | None

    @property
    def argument_count(self) -> int:
        return self.arguments.num_leaves

    @property
    def places(self) -> Numbers:
        """The outputs, with its number in place of each."""
        return jax.tree.unflatten(self.structure, range(len(self.outputs)))

    @property
    def status(self) -> int:
        return self.places.status

    def outputs_on_xla(self, *leaves: Array) -> list[Array]:
        """Of one member."""
        return jax.tree.leaves(self.on_xla(*jax.tree.unflatten(self.arguments, leaves)))

    def finished(self, solution: Solution, *leaves: Array) -> list[Array]:
        """The outputs of one member."""
        return jax.tree.leaves(self.finish(solution, *jax.tree.unflatten(self.arguments, leaves)))


def members_of(operands: Sequence[Numbers], batched: Sequence[bool]) -> tuple[int, ...]:
    """The shape of the batch, which has one axis or none."""
    return next((x.shape[:1] for x, own in zip(operands, batched, strict=True) if own), ())


def outputs_for(
    avals: Sequence[Numbers], batched: Sequence[bool], types: Sequence[jax.ShapeDtypeStruct]
) -> list[Numbers]:
    """A primitive's abstract outputs, given the `types` of one member's."""
    members = members_of(avals, batched)
    return results_like(avals, [jax.ShapeDtypeStruct((*members, *t.shape), t.dtype) for t in types])


def over_members(
    f: Callable[..., Numbers], members: tuple[int, ...], batched: Sequence[bool]
) -> Callable[..., Numbers]:
    """`f`, which takes one member, for a batch of this shape."""
    if not members:
        return f
    return jax.vmap(f, tuple(0 if own else None for own in batched), axis_size=members[0])


def as_buffers(operands: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
    """The engine wants an axis of members on each, which has the length 1 if all share it."""
    pairs = zip(operands, batched, strict=True)
    return [x if own else jax.lax.expand_dims(x, [0]) for x, own in pairs]


def call_engine(
    target: str, route: Route, types: Numbers, members: tuple[int, ...], *operands: Numbers
) -> Numbers:
    """The outputs of a foreign function, for which `types` is a tree with those of one member."""
    library.register()
    leaves, structure = jax.tree.flatten(types)
    leaves = [jax.ShapeDtypeStruct((*(members or [1]), *t.shape), t.dtype) for t in leaves]
    if route.outline is None:
        description = np.frombuffer(route.description, np.int32)
        outputs = jax.ffi.ffi_call(target, leaves)(description, *operands)
    else:
        given = None if target == library.TARGET else tuple(leaves)
        count = math.prod(members)
        call = NativeCall(target, route.description, route.outline, route.types, count, given)
        outputs = recorded(call, operands)
    return jax.tree.unflatten(structure, outputs if members else [x[0] for x in outputs])


def solution_of(operands: Sequence[Array], route: Route, batched: Batched) -> Solution:
    """The native engine's, given the operands of a solve."""
    members, count = members_of(operands, batched), route.argument_count
    buffers = as_buffers(operands[count:], batched[count:])
    return call_engine(library.TARGET, route, route.types, members, *buffers)


def define_rules(
    primitive: Primitive, natively: Lowering, on_xla: Lowering, *parameters: str
) -> None:
    """Lowering, plain calls and batching, for a primitive with `batched` and these parameters."""

    def on_a_cpu(*operands: Array, **fixed: Hashable) -> list[Array]:
        return (natively if may_be_native() else on_xla)(*operands, **fixed)

    @functools.partial(bounded_jit, static=("batched", *parameters))
    def compiled(*operands: Array, **fixed: Hashable) -> list[Array]:
        return primitive.bind(*operands, **fixed)

    def plainly(*operands: Array, **fixed: Hashable) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(*operands, **fixed)

    primitive.multiple_results = True
    primitive.def_impl(plainly)
    mlir.register_lowering(primitive, lowered_locally(on_xla))
    mlir.register_lowering(primitive, lowered_locally(on_a_cpu), platform="cpu")
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)


def _batch(
    primitive: Primitive,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    batched: Batched,
    **fixed: Hashable,
) -> tuple[list[Array], list[int]]:
    """Fold the new axis into that of the members."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    is_new = [axis is not None for axis in axes]
    if not any(batched):
        outputs = primitive.bind(*varying_alike(moved), batched=tuple(is_new), **fixed)
        return outputs, [0] * len(outputs)
    members = next(x.shape[new] for x, new, own in zip(moved, is_new, batched, strict=True) if own)

    def folded(x: Array, new: bool, own: bool) -> Array:
        if not (new or own):
            return x
        spread = jnp.expand_dims(x, [axis for axis, has in enumerate((new, own)) if not has])
        shape = spread.shape[2:]
        return jnp.broadcast_to(spread, (size, members, *shape)).reshape(size * members, *shape)

    either = tuple(new or own for new, own in zip(is_new, batched, strict=True))
    all_folded = varying_alike(list(map(folded, moved, is_new, batched)))
    outputs = primitive.bind(*all_folded, batched=either, **fixed)
    return [x.reshape(size, members, *x.shape[1:]) for x in outputs], [0] * len(outputs)


def jvp_on_xla(
    on_xla: Lowering, operands: Sequence[Array], moving: dict[int, Array], **fixed: Hashable
) -> tuple[list[Array], list[Numbers]]:
    """A primitive's outputs and their tangents, given those of some operands by their numbers."""

    def of_moving(some: dict[int, Array]) -> list[Array]:
        return on_xla(*(some.get(i, x) for i, x in enumerate(operands)), **fixed)

    outputs, changes = jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))
    return outputs, [
        change if is_inexact(x) else no_change(x)
        for x, change in zip(outputs, changes, strict=True)
    ]


def is_inexact(x: Numbers) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))


def no_change(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def present(changes: Sequence[Numbers]) -> dict[int, Array]:
    """The tangents or cotangents that are not known to be zero, by their numbers."""
    return {i: x for i, x in enumerate(changes) if not isinstance(x, ad.Zero)}
