"""The check of a rotating-wave approximation in a compiled program, as one JAX primitive.

XLA needs several seconds to compile the search for resonances, which then runs ten times as fast as
NumPy's few milliseconds. So a program for one CPU calls back to NumPy, unless it holds a large
batch. Any other gets the same code compiled, since a callback can be neither exported nor shared
among devices.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..._arrays import Numbers, fresh
from ..._precision import forced_engine
from ..._primitives import lowered_locally, results_like, varying_alike
from ...linalg.batches import map_in_batches
from ...operators.carriers import Terms
from ...operators.clusters import ALWAYS_WHOLE
from ...operators.dropped import Approximation
from ...operators.validity import approximation_fails
from ...signals.envelopes import Extent

# The most members of a batch that NumPy checks. A program may be called hundreds of times, as in an
# optimisation, but that of a sweep only once for each chunk.
_MOST_ON_THE_HOST, MOST_OF_A_SWEEP = 16, 256
# XLA checks as many members at once as have this many levels in all, which bounds its memory.
_LEVELS_AT_ONCE = 1024

# For each `vmap`, the outermost first, which operands have its axis.
_Batches = tuple[tuple[bool, ...], ...]

_check_p = Primitive("quantumdyn_frame_check")
_check_p.multiple_results = True
_most_on_the_host = ContextVar("most_on_the_host", default=_MOST_ON_THE_HOST)


def fails_when_run(
    record: Approximation, sampled: Sequence[Extent], ends: Array, occupied: Array | None
) -> Array:
    """`approximation_fails`, for numbers that are traced and have no derivatives."""
    leaves, structure = jax.tree.flatten((record, sampled, ends, occupied))
    return _check_p.bind(*varying_alike(fresh(leaves)), structure=structure, batches=())[0] > 0


@contextlib.contextmanager
def calling_back(*, most_members: int) -> Iterator[None]:
    """A scope in which programs are lowered with another limit. With 0 they never call back."""
    token = _most_on_the_host.set(most_members)
    try:
        yield
    finally:
        _most_on_the_host.reset(token)


def _levels(structure: jax.tree_util.PyTreeDef) -> int:
    record = jax.tree.unflatten(structure, range(structure.num_leaves))[0]
    return (record.kept or record.terms)[0].kernel.size


def _one_member(structure: jax.tree_util.PyTreeDef, *leaves: Numbers) -> Numbers:
    record, *others = jax.tree.unflatten(structure, leaves)
    return approximation_fails(Terms(record, is_a_copy=True), *others)


def _shape_of(operands: Sequence[Numbers], batches: _Batches) -> tuple[int, ...]:
    places = [has.index(True) for has in batches]
    return tuple(
        operands[i].shape[sum(has[i] for has in batches[:depth])] for depth, i in enumerate(places)
    )


def _type_of(operands: Sequence[Numbers]) -> np.dtype:
    """The answer is a real 1 or 0, since `lowered_locally` takes the precision from it."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in operands) else np.float32)


def _of_member(
    member: Sequence[Numbers], operands: Sequence[Numbers], batches: _Batches
) -> list[Numbers]:
    return [
        x[(*(i for i, has in zip(member, batches, strict=True) if has[number]), ...)]
        for number, x in enumerate(operands)
    ]


def _on_xla(*operands: Array, structure: jax.tree_util.PyTreeDef, batches: _Batches) -> list[Array]:
    shape = _shape_of(operands, batches)

    def check(number: Array) -> Array:
        leaves = _of_member(jnp.unravel_index(number, shape), operands, batches)
        return jnp.asarray(_one_member(structure, *leaves), _type_of(operands))

    if not shape:
        return [check(jnp.int32(0))]
    numbers = jnp.arange(math.prod(shape), dtype=np.int32)
    together = max(_LEVELS_AT_ONCE // _levels(structure), 1)
    return [map_in_batches(check, numbers, together).reshape(shape)]


def _on_host(
    *operands: Numbers, structure: jax.tree_util.PyTreeDef, batches: _Batches
) -> list[np.ndarray]:
    arrays = [np.asarray(x) for x in operands]
    fails = np.zeros(_shape_of(arrays, batches), _type_of(arrays))
    for member in np.ndindex(fails.shape):
        with np.errstate(all="ignore"):
            fails[member] = _one_member(structure, *_of_member(member, arrays, batches))
    return [fails]


def _lower_for_a_cpu(
    context: mlir.LoweringRuleContext,
    *operands: Numbers,
    structure: jax.tree_util.PyTreeDef,
    batches: _Batches,
) -> Numbers:
    module, most = context.module_context, _most_on_the_host.get()
    # For a model of many sites, NumPy's time is small against that of each solve.
    members = math.prod(_shape_of(context.avals_in, batches))
    is_worth_it = members <= most or (most > 0 and _levels(structure) > ALWAYS_WHOLE)
    if (
        is_worth_it
        and forced_engine.value != "xla"
        and not module.lowering_parameters.for_export
        and len(module.platforms) == 1
        and getattr(module.axis_context, "num_devices", None) == 1
    ):
        # Unlike `jax.pure_callback`, this hands over NumPy's arrays with no detour through JAX's.
        check = functools.partial(_on_host, structure=structure, batches=batches)
        types: tuple[Numbers, Numbers] = context.avals_in, context.avals_out
        return mlir.emit_python_callback(
            context, check, None, list(operands), *types, has_side_effect=False, returns_token=False
        )[0]
    return lowered_locally(_on_xla)(context, *operands, structure=structure, batches=batches)


@_check_p.def_abstract_eval
def _abstract_eval(
    *avals: Numbers, structure: jax.tree_util.PyTreeDef, batches: _Batches
) -> list[Numbers]:
    return results_like(avals, [jax.ShapeDtypeStruct(_shape_of(avals, batches), _type_of(avals))])


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    structure: jax.tree_util.PyTreeDef,
    batches: _Batches,
) -> tuple[list[Array], list[int]]:
    pairs = zip(operands, axes, strict=True)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    batches = tuple(axis is not None for axis in axes), *batches
    return _check_p.bind(*varying_alike(moved), structure=structure, batches=batches), [0]


_check_p.def_impl(lambda *operands, **fixed: jax.device_put(_on_host(*operands, **fixed)))
mlir.register_lowering(_check_p, lowered_locally(_on_xla))
mlir.register_lowering(_check_p, _lower_for_a_cpu, platform="cpu")
batching.primitive_batchers[_check_p] = _batch
