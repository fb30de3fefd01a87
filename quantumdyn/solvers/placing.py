"""Put a solve's inputs on the devices that its state is split over."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, is_traced
from .._precision import get_precision
from ..devices.meshes import mesh_of, unfixed
from ..devices.naming import as_devices
from ..linalg.shards import Sharding
from ..operators.kernel import Kernel
from ..states import state_array


def as_sharding(devices: Any, levels: int, *, matrix: bool = False) -> Sharding | None:
    """That of a ket of these levels, or by rows that of a `matrix`."""
    if devices is None:
        return None
    chosen = as_devices(devices)
    if levels % len(chosen):
        fitting = [count for count in range(1, len(chosen)) if levels % count == 0]
        raise ValueError(
            f"the number of `devices` must divide the {levels} levels of the state, and "
            f"{len(chosen)} does not. Use {fitting[-1]} of them"
        )
    elements = levels**2 if matrix else levels
    if elements >= 2**31 and get_precision() == "single":
        raise ValueError(
            f"in single precision JAX counts in 32 bits, too few for a state of {elements} "
            "elements. Use `qd.set_precision('double')`"
        )
    return Sharding(mesh_of(chosen), elements)


def as_state(x: Any, name: str, sharding: Sharding | None) -> Numbers:
    """`state_array`, but one that is on devices already is not fetched to be split again."""
    stays = sharding is not None and isinstance(x, jax.Array) and x.ndim in (1, 2)
    return x if stays and jnp.issubdtype(x.dtype, jnp.inexact) else state_array(x, name)


def split_rows(x: Numbers, sharding: Sharding) -> Numbers:
    if is_traced(x) and jax.typeof(x).sharding.mesh.explicit_axes:
        raise ValueError(
            "a traced state must be split over a mesh with Auto axes. Make it with "
            "`jax.sharding.Mesh`, not `jax.make_mesh`"
        )
    if is_traced((x, jnp.zeros(()))):
        return x
    if isinstance(x, jax.Array):
        return jax.device_put(x, sharding.along(0))
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.make_array_from_callback(
        x.shape, sharding.along(0), lambda i: np.asarray(x[i], dtype)
    )


def with_split_diagonals(tree: Any, sharding: Sharding) -> Any:
    """Operators on kets, with each array that has a value for every level split like a ket."""

    def placed(x: Numbers) -> Numbers:
        return split_rows(x, sharding) if x.shape == (sharding.levels,) else x

    def is_kernel(node: Any) -> bool:
        return isinstance(node, Kernel)

    def of_node(node: Any) -> Any:
        return jax.tree.map(placed, node) if is_kernel(node) else node

    return jax.tree.map(of_node, unfixed(tree), is_leaf=is_kernel)
