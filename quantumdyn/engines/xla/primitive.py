"""The solve as a JAX primitive, with rules for batching and for derivatives of any order.

Write F(x) for the loop's values. One primitive stands for the whole family

    DᵏF(x)[v₁, ..., vₖ]             (`wanted` is None), and
    c · Dᵏ⁺¹F(x)[v₁, ..., vₖ, ·]    (the cotangents of the `wanted` leaves of x).

Each is linear in every v and in c. A tangent of x adds a direction, and transposing swaps the
open slot with a filled one, so the family is closed under both. Batching folds the new axis into
the lanes, which keeps the batch last whoever calls `vmap`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from ..._dry_runs import Call, recorded
from ..._precision import dry_run
from ..._primitives import lowered_locally, results_like, varying_alike
from ..._programs import bounded_jit
from ...linalg import platform, shards
from ...methods.step import select
from ...operators.kernel import with_lane
from .adjoint import pull_back
from .derivative_method import adapter, described
from .loop import evolve
from .problem import Problem, Report, Values
from .rounding import evolve_and_judge
from .stepping import Mode
from .tiles import by_effort, map_tiles, tile_width

solve_p = Primitive("quantumdyn_solve")
solve_p.multiple_results = True

# Arrays that go with some of the problem's leaves, by the leaf's number.
ByLeaf = dict[int, Any]
# The numbers of the leaves whose cotangents are the outputs, or None for the loop's values.
_Wanted = tuple[int, ...] | None
_OfLeaves = Callable[[list[Array]], list[Array]]


class Operands(NamedTuple):
    problem: Problem
    directions: tuple[ByLeaf, ...] = ()
    cotangents: Values | None = None
    # F(x).final, which spares the first adjoint a forward pass. Nothing is differentiated by it.
    final: Array | None = None


@dataclasses.dataclass(frozen=True)
class XlaCall(Call):
    """A call of the primitive in a dry run."""

    structure: PyTreeDef
    wanted: _Wanted
    types: tuple[jax.ShapeDtypeStruct, ...]


def solve(problem: Problem) -> tuple[Values, Report]:
    """Run the loop on a problem without lanes."""
    problem = with_lane(problem)
    outputs = [x[..., 0] for x in _bind(Operands(problem), None)]
    values, report = jax.tree.unflatten(jax.tree.structure(problem.output_types(1)), outputs)
    states = None if values.states is None else shards.split(values.states, 1)
    return Values(shards.split(values.final), states, values.expect), report


def _bind(operands: Operands, wanted: _Wanted) -> list[Array]:
    leaves, structure = jax.tree.flatten(operands)
    return solve_p.bind(*varying_alike(leaves), structure=structure, wanted=wanted)


def lane_count(leaves: Sequence[Any]) -> int:
    return next((x.shape[-1] for x in leaves if x.shape[-1] != 1), 1)


def _output_types(operands: Operands, wanted: _Wanted) -> list[Any]:
    if wanted is not None:
        leaves = jax.tree.leaves(operands.problem)
        return [leaves[i] for i in wanted]
    values, report = operands.problem.output_types(lane_count(jax.tree.leaves(operands)))
    return jax.tree.leaves(values if operands.directions else (values, report))


@solve_p.def_abstract_eval
def _abstract_eval(*avals: Any, structure: PyTreeDef, wanted: _Wanted) -> list[Any]:
    return results_like(avals, _output_types(jax.tree.unflatten(structure, avals), wanted))


def _directional(f: _OfLeaves, direction: ByLeaf) -> _OfLeaves:
    def derivative(leaves: list[Array]) -> list[Array]:
        def of_some(some: ByLeaf) -> list[Array]:
            return f([some.get(i, x) for i, x in enumerate(leaves)])

        return jax.jvp(of_some, ({i: leaves[i] for i in direction},), (direction,))[1]

    return derivative


def _run_tile(operands: Operands, wanted: _Wanted, fresh: Array) -> list[Array]:
    """The primitive's outputs for some lanes, of which the `fresh` ones are in no earlier tile."""
    problem, directions, cotangents, final = operands
    lanes = len(fresh)
    if wanted is None and not directions:
        return jax.tree.leaves(evolve_and_judge(problem, lanes))
    leaves, structure = jax.tree.flatten(problem)
    moved = set(wanted or ()).union(*directions)
    segment = problem.flagged(moved).segment
    reverse = wanted is not None
    mode = Mode(len(directions) + reverse, bool(segment.start or segment.end), reverse)

    def run(leaves: list[Array]) -> list[Array]:
        problem = jax.tree.unflatten(structure, leaves)
        if wanted is None:
            adapted = adapter(problem, lanes, described(problem, moved, mode))
            return jax.tree.leaves(evolve(adapted(problem), lanes, mode)[0])
        assert cotangents is not None
        zeros = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], lanes), x.dtype), cotangents)
        # A higher derivative needs the final state's own derivative too, and so finds it again.
        known = None if directions or final is None else jnp.broadcast_to(final, zeros.final.shape)
        # A lane that an earlier tile has had must add nothing to a gradient that lanes share.
        return pull_back(problem, lanes, mode, wanted, select(fresh, cotangents, zeros), known)

    derivative: _OfLeaves = run
    for direction in directions:
        derivative = _directional(derivative, direction)
    return derivative(leaves)


def _run(*leaves: Array, structure: PyTreeDef, wanted: _Wanted, on_a_cpu: bool) -> list[Array]:
    operands, lanes = jax.tree.unflatten(structure, leaves), lane_count(leaves)
    types = _output_types(operands, wanted)
    if lanes == 0:
        return [jnp.zeros(t.shape, t.dtype) for t in types]
    plain = wanted is None and not operands.directions
    if dry_run.value:
        shapes = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
        outputs = recorded(XlaCall(structure, wanted, shapes), leaves)
        # The initial state stands in for the final one.
        return [outputs[0] + operands.problem.initial, *outputs[1:]] if plain else outputs
    width = tile_width(operands.problem, lanes, plain) if on_a_cpu else lanes

    def run_tile(leaves: list[Array], fresh: Array) -> list[Array]:
        with shards.scope(operands.problem.sharding), platform.scope(accelerator=not on_a_cpu):
            return _run_tile(jax.tree.unflatten(structure, leaves), wanted, fresh)

    if width == lanes:
        return run_tile(list(leaves), jnp.ones(lanes, bool))
    return map_tiles(run_tile, leaves, types, by_effort(operands.problem, lanes), width)


mlir.register_lowering(solve_p, lowered_locally(functools.partial(_run, on_a_cpu=False)))
mlir.register_lowering(
    solve_p, lowered_locally(functools.partial(_run, on_a_cpu=True)), platform="cpu"
)


@functools.partial(bounded_jit, static=("structure", "wanted"))
def _compiled(*leaves: Array, **parameters: object) -> list[Array]:
    return solve_p.bind(*leaves, **parameters)


@solve_p.def_impl
def _impl(*leaves: Array, **parameters: object) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*leaves, **parameters)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, structure: PyTreeDef, wanted: _Wanted
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    # Each operand as (..., size or 1, lanes or 1).
    spread = [
        x[..., None, :] if axis is None else jnp.moveaxis(x, axis, -2)
        for x, axis in zip(leaves, axes, strict=True)
    ]
    lanes = lane_count(spread)
    # A leaf and its tangents share a shape, and each member needs a cotangent of its own.
    numbers = jax.tree.unflatten(structure, range(len(leaves)))
    groups = {i: [i] for i in range(len(leaves))}
    for direction in numbers.directions:
        for i, j in direction.items():
            groups[i] += groups.pop(j)
    folded = list(spread)
    for i, group in groups.items():
        shared = i not in (wanted or ()) and all(spread[j].shape[-2:] == (1, 1) for j in group)
        for j in group:
            shape = spread[j].shape[:-2]
            whole = spread[j] if shared else jnp.broadcast_to(spread[j], (*shape, size, lanes))
            folded[j] = whole.reshape(*shape, 1 if shared else size * lanes)

    outputs = _bind(jax.tree.unflatten(structure, folded), wanted)
    outputs = [x.reshape(*x.shape[:-1], size, lanes) for x in outputs]
    if wanted is not None:
        pairs = zip(wanted, outputs, strict=True)
        outputs = [x.sum(-1, keepdims=True) if spread[i].shape[-1] == 1 else x for i, x in pairs]
    return outputs, [x.ndim - 2 for x in outputs]


batching.primitive_batchers[solve_p] = _batch


def _is_zero(x: object) -> bool:
    return isinstance(x, ad.Zero)


def _present(tangents: ByLeaf) -> ByLeaf:
    return {i: x for i, x in tangents.items() if not _is_zero(x)}


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], *, structure: PyTreeDef, wanted: _Wanted
) -> tuple[list[Array], list[Any]]:
    operands = jax.tree.unflatten(structure, leaves)
    numbers = jax.tree.unflatten(structure, range(len(leaves)))
    outputs = _bind(operands, wanted)
    plain = wanted is None and not operands.directions
    if plain:
        operands = operands._replace(final=lax.stop_gradient(outputs[0]))

    terms = []
    if direction := _present({i: tangents[i] for i in jax.tree.leaves(numbers.problem)}):
        terms.append(operands._replace(directions=(*operands.directions, direction)))
    for slot, places in enumerate(numbers.directions):
        if direction := _present({i: tangents[j] for i, j in places.items()}):
            directions = (*operands.directions[:slot], direction, *operands.directions[slot + 1 :])
            terms.append(operands._replace(directions=directions))
    if not all(_is_zero(tangents[j]) for j in jax.tree.leaves(numbers.cotangents)):
        change = jax.tree.map(lambda j: ad.instantiate_zeros(tangents[j]), numbers.cotangents)
        terms.append(operands._replace(cotangents=change))

    results = [_bind(term, wanted) for term in terms]
    sums = [functools.reduce(jnp.add, parts) for parts in zip(*results, strict=True)]
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs[len(sums) :]]
    return outputs, sums + zeros


ad.primitive_jvps[solve_p] = _jvp


def _transpose(
    cotangents: Sequence[Any], *leaves: Any, structure: PyTreeDef, wanted: _Wanted
) -> list[Any]:
    result: list[Any] = [None] * len(leaves)
    if all(map(_is_zero, cotangents)):
        return result
    numbers = jax.tree.unflatten(structure, range(len(leaves)))
    is_open = [ad.is_undefined_primal(x) for x in leaves]
    operands = jax.tree.unflatten(structure, leaves)
    directions, given = list(operands.directions), operands.cotangents

    # The cotangents fill the slot that was open.
    if wanted is None:
        value_structure = jax.tree.structure(operands.problem.output_types(1)[0])
        given = jax.tree.unflatten(value_structure, map(ad.instantiate_zeros, cotangents))
    else:
        directions.append(_present(dict(zip(wanted, cotangents, strict=True))))

    for slot, places in enumerate(numbers.directions):
        if opened := {i: j for i, j in places.items() if is_open[j]}:
            del directions[slot]
            turned = Operands(operands.problem, tuple(directions), given, operands.final)
            for j, x in zip(opened.values(), _bind(turned, tuple(opened)), strict=True):
                result[j] = x
            return result
    outputs = _bind(Operands(operands.problem, tuple(directions), None, operands.final), None)
    for j, x in zip(jax.tree.leaves(numbers.cotangents), outputs, strict=True):
        if is_open[j]:
            shared = leaves[j].aval.shape[-1] == 1
            result[j] = x.sum(-1, keepdims=True) if shared else x
    return result


ad.primitive_transposes[solve_p] = _transpose
