"""What the primitives of whole solves share: their types and their lowering under `shard_map`."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from ._arrays import Numbers


def varying_alike(operands: Sequence[Numbers]) -> list[Numbers]:
    """Under `shard_map`, the operands of a primitive must agree on the axes that they vary over."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in operands]
    every = frozenset().union(*axes)
    return [
        x if own == every else lax.pcast(x, tuple(every - own), to="varying")
        for x, own in zip(operands, axes, strict=True)
    ]


def results_like(operands: Sequence[Numbers], types: Sequence[Numbers]) -> list[Numbers]:
    """Abstract values of these shapes and dtypes, on the mesh of the abstract `operands`."""
    like = max(operands, key=lambda aval: aval.sharding.mesh.size)
    blank = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=t.shape, dtype=t.dtype, weak_type=False, sharding=blank) for t in types
    ]


def lowered_locally(f: Callable[..., Sequence[Numbers]]) -> Callable[..., Numbers]:
    """A lowering rule for `f`. It never communicates, so it is traced outside any `shard_map`."""

    def local(avals: Sequence[Numbers]) -> list[Numbers]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    def lower(context: Numbers, *operands: Numbers, **parameters: object) -> Numbers:
        own = context.replace(avals_in=local(context.avals_in), avals_out=local(context.avals_out))
        is_double = any(aval.dtype in (np.float64, np.complex128) for aval in own.avals_out)
        with jax.enable_x64(is_double):
            return mlir.lower_fun(functools.partial(f, **parameters))(own, *operands)

    return lower
