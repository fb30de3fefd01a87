"""One program on several devices, each with its own part of a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .naming import Devices, as_devices

AXIS = "quantumdyn"
PARTS, WHOLE = PartitionSpec(AXIS), PartitionSpec()

# A user context is part of the key of every compiled program.
_lent = jax.make_user_context(None)


def mesh_of(devices: Devices) -> Mesh:
    if len({device.platform for device in devices}) > 1:
        raise ValueError(
            "`devices` must be of one kind here, since they run one compiled program. Only a plain "
            "call of `qd.sweep` or `qd.mcsolve`, or a job, can mix a CPU with GPUs"
        )
    return Mesh(np.array(devices), (AXIS,))


def lending(devices: Devices | None) -> AbstractContextManager[Any]:
    """A scope whose traced batches use these devices unless they name others."""
    return _lent(devices)


def traced_devices(devices: Any) -> Devices | None:
    """The devices for a batch under a transformation, or None to leave it where it is.

    A caller's `jit` may have its inputs fixed on one device, so no others are taken unasked.
    """
    return _lent.value if devices is None else as_devices(devices)


def plain_devices(devices: Any) -> Devices | None:
    """`traced_devices` for a program that is compiled here, and so may take every device."""
    chosen = as_devices(devices)
    return None if devices is None and (len(chosen) == 1 or in_a_mesh()) else chosen


def in_a_mesh() -> bool:
    """Whether the caller has set a mesh, with which no other can be used."""
    return not jax.sharding.get_abstract_mesh().empty


def unfixed(tree: Any) -> Any:
    """With arrays that are tied to no device, and so can go to any."""

    def loosened(x: Any) -> Any:
        if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or not x.committed:
            return x
        if isinstance(x.dtype, np.dtype):
            return jnp.asarray(np.asarray(x))
        data = np.asarray(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))

    return jax.tree.map(loosened, tree)


def map_over(f: Callable[[Any], Any], xs: Any, devices: Devices | None) -> Any:
    """`f(xs)`, for an `f` that treats the rows of its input apart. Each device takes some rows."""
    if devices is None:
        return f(xs)
    count = len(jax.tree.leaves(xs)[0])
    each = -(-count // len(devices))
    if each * len(devices) > count:
        rows = np.minimum(np.arange(each * len(devices)), count - 1)
        xs = jax.tree.map(lambda x: jnp.asarray(x)[rows], xs)

    def part(xs: Any) -> Any:
        with lending(None):
            return f(xs)

    outputs = jax.jit(on_parts(part, mesh_of(devices), (PARTS,), PARTS))(xs)
    return jax.tree.map(lambda x: x[:count], outputs)


def on_parts(f: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Callable[..., Any]:
    # The check of varying axes would fail on every loop that starts from constants.
    return jax.shard_map(f, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
