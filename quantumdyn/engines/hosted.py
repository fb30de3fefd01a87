"""Work that NumPy or XLA can do in a compiled program, as one JAX primitive.

A program for one CPU calls back to NumPy, which needs no compiling and has SciPy's sparse solvers.
Any other gets the work compiled, since a callback can be neither exported nor shared among devices.
The primitive has no derivative.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._arrays import Numbers, fresh
from .._precision import Precision, dry_run, forced_engine, get_precision, precision
from .._primitives import lowered_locally, results_like, varying_alike
from ..linalg.batches import map_in_batches

# The most members of a batch for which NumPy does work that XLA would do faster, once compiled. A
# program may be called hundreds of times, as in an optimisation, but that of a sweep only once for
# each chunk.
_MOST_ON_THE_HOST, MOST_OF_A_SWEEP = 16, 256

# For each `vmap`, the outermost first, which operands have its axis.
_Batches = tuple[tuple[bool, ...], ...]
_Outputs = TypeVar("_Outputs")

_hosted_p = Primitive("quantumdyn_hosted")
_hosted_p.multiple_results = True
_most_on_the_host = ContextVar("most_on_the_host", default=_MOST_ON_THE_HOST)
# Whether a sweep is being traced whose points are too few to repay seconds of compiling.
in_a_short_sweep = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class _Task:
    f: Callable[..., object]
    options: tuple[tuple[str, bool], ...]
    arguments: jax.tree_util.PyTreeDef
    types: tuple[jax.ShapeDtypeStruct, ...]
    suits_any_batch: bool
    at_once: int
    precision: Precision
    is_dry: bool

    def __call__(self, *leaves: Numbers) -> list[Numbers]:
        arguments = jax.tree.unflatten(self.arguments, leaves)
        return jax.tree.leaves(self.f(*arguments, **dict(self.options)))


def hosted(
    f: Callable[..., _Outputs],
    types: _Outputs,
    *arguments: object,
    suits_any_batch: bool = True,
    at_once: int = 1,
    **options: bool,
) -> _Outputs:
    """`f(*arguments, **options)`, for an `f` that takes NumPy's arrays as well as traced ones.

    Args:
        f: It gets NumPy's arrays in double precision.
        types: Anything with the shapes and dtypes of its outputs. One must be inexact, since the
            lowering takes the precision from those.
        suits_any_batch: Whether NumPy is the better choice even for a large batch.
        at_once: How many members of a batch XLA takes side by side.
    """
    leaves, structure = jax.tree.flatten(arguments)
    outputs, of_outputs = jax.tree.flatten(types)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)
    scope = get_precision(), dry_run.value
    task = _Task(f, tuple(options.items()), structure, shapes, suits_any_batch, at_once, *scope)
    found = _hosted_p.bind(*varying_alike(fresh(leaves)), task=task, batches=())
    return jax.tree.unflatten(of_outputs, found)


@contextlib.contextmanager
def calling_back(*, most_members: int) -> Iterator[None]:
    """A scope in which programs are lowered with another limit. With 0 they never call back."""
    token = _most_on_the_host.set(most_members)
    try:
        yield
    finally:
        _most_on_the_host.reset(token)


def in_double(x: Numbers) -> np.ndarray:
    """As a NumPy array, in double precision unless it holds integers."""
    x = np.asarray(x)
    return x.astype(np.result_type(x, float), copy=False) if x.dtype.kind in "fc" else x


def _shape_of(operands: Sequence[Numbers], batches: _Batches) -> tuple[int, ...]:
    places = [has.index(True) for has in batches]
    return tuple(
        operands[i].shape[sum(has[i] for has in batches[:depth])] for depth, i in enumerate(places)
    )


def _of_member(
    member: Sequence[Numbers], operands: Sequence[Numbers], batches: _Batches
) -> list[Numbers]:
    return [
        x[(*(i for i, has in zip(member, batches, strict=True) if has[number]), ...)]
        for number, x in enumerate(operands)
    ]


def _on_xla(*operands: Array, task: _Task, batches: _Batches) -> list[Array]:
    shape = _shape_of(operands, batches)

    def of_one(number: Array) -> list[Array]:
        found = task(*_of_member(jnp.unravel_index(number, shape), operands, batches))
        return [jnp.asarray(x, t.dtype) for x, t in zip(found, task.types, strict=True)]

    if not shape:
        return of_one(jnp.int32(0))
    found = map_in_batches(of_one, jnp.arange(math.prod(shape), dtype=np.int32), task.at_once)
    return [x.reshape(*shape, *x.shape[1:]) for x in found]


def _on_host(*operands: Numbers, task: _Task, batches: _Batches) -> list[np.ndarray]:
    arrays = list(map(in_double, operands))
    shape = _shape_of(arrays, batches)
    outputs = [np.empty((*shape, *t.shape), t.dtype) for t in task.types]
    # A callback runs in one of XLA's threads, which has no scope of the caller's.
    with np.errstate(all="ignore"), precision(task.precision), dry_run(task.is_dry):
        for member in np.ndindex(shape):
            for output, own in zip(
                outputs, task(*_of_member(member, arrays, batches)), strict=True
            ):
                output[member] = own
    return outputs


def _lower_for_a_cpu(
    context: mlir.LoweringRuleContext, *operands: Numbers, task: _Task, batches: _Batches
) -> Numbers:
    module, most = context.module_context, _most_on_the_host.get()
    members = math.prod(_shape_of(context.avals_in, batches))
    if (
        (members <= most or (most > 0 and task.suits_any_batch))
        and forced_engine.value != "xla"
        and not module.lowering_parameters.for_export
        and len(module.platforms) == 1
        and getattr(module.axis_context, "num_devices", None) == 1
    ):
        # Unlike `jax.pure_callback`, this hands over NumPy's arrays with no detour through JAX's.
        run = functools.partial(_on_host, task=task, batches=batches)
        types: tuple[Numbers, Numbers] = context.avals_in, context.avals_out
        return mlir.emit_python_callback(
            context, run, None, list(operands), *types, has_side_effect=False, returns_token=False
        )[0]
    return lowered_locally(_on_xla)(context, *operands, task=task, batches=batches)


@_hosted_p.def_abstract_eval
def _abstract_eval(*avals: Numbers, task: _Task, batches: _Batches) -> list[Numbers]:
    shape = _shape_of(avals, batches)
    return results_like(
        avals, [jax.ShapeDtypeStruct((*shape, *t.shape), t.dtype) for t in task.types]
    )


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, task: _Task, batches: _Batches
) -> tuple[list[Array], list[int]]:
    pairs = zip(operands, axes, strict=True)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    batches = tuple(axis is not None for axis in axes), *batches
    found = _hosted_p.bind(*varying_alike(moved), task=task, batches=batches)
    return found, [0] * len(found)


_hosted_p.def_impl(lambda *operands, **fixed: jax.device_put(_on_host(*operands, **fixed)))
mlir.register_lowering(_hosted_p, lowered_locally(_on_xla))
mlir.register_lowering(_hosted_p, _lower_for_a_cpu, platform="cpu")
batching.primitive_batchers[_hosted_p] = _batch
