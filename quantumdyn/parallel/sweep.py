"""Run a function over a grid of named parameters."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import as_integer, is_traced
from .._progress import progress_bar
from .._staging import is_staging
from ..devices.balance import Backlog
from ..devices.meshes import map_over, traced_devices
from ..devices.naming import Devices, are_local, as_devices, default_device
from ..devices.plans import as_configuration
from ..devices.resources import host_bytes, total_bytes
from ..errors import TooLargeError
from ..linalg.batches import map_in_batches
from . import hosts
from .axes import Axes
from .chunks import Sizing
from .local import run_locally, shares_of
from .pools import as_pool
from .program import Program, swept_program
from .remote import run_remotely
from .swept import Swept

# An executor does not tell how many workers it has.
_CHUNKS_FOR_AN_EXECUTOR = 128


def sweep(
    fn: Callable[..., Any],
    axes: Mapping[str | tuple[str, ...], Any],
    *,
    chunk_size: int | None = None,
    progress: bool | None = None,
    devices: Any = None,
    executor: Any = None,
    plan: Any = None,
) -> Swept:
    """Evaluate `fn` at every point of a grid, compiled once and batched.

    A point that fails is NaN, with its cause in `status`, and leaves the others untouched.

    Args:
        fn: Takes one keyword argument for each name, and returns any pytree of arrays.
        axes: Values for each name. Names form a product, in this order. A tuple of names, given
            a tuple of arrays, is one axis along which they are zipped.
        chunk_size: Points computed at once. The default fits each device's memory, within any
            limit that Slurm or a container sets.
        progress: Whether to show a bar. By default one appears after two seconds.
        devices: Those that share the points: devices, names like `"gpu"` or `"gpu:1"`, or `"all"`
            for every host's. The default is all of this host's, or under `jit` and `grad` one.
        executor: A `concurrent.futures` executor or a Dask client, whose workers do the points.
        plan: From `qd.performance.plan`, in place of `devices`, `chunk_size` and the precision.

    Returns:
        A `Swept`. Each array in its `values` has the lengths of the axes in front of its own shape.

    Examples:
        >>> def flip(detuning, amplitude):
        ...     H = detuning * qd.sigmaz() / 2 + amplitude * qd.sigmax() / 2
        ...     return abs(qd.sesolve(H, qd.basis(2, 0), [0, 3]).final[1]) ** 2
        >>> qd.sweep(flip, {"detuning": [-1.0, 0.0, 1.0], "amplitude": [1.0, 2.0]})
        Swept(detuning: 3, amplitude: 2; 6 OK)
    """
    if plan is not None:
        chosen = as_configuration(plan, chunk_size=chunk_size, devices=devices, executor=executor)
        with chosen._scope():
            size, devices = chosen.chunk_size, chosen._found()
            return sweep(fn, axes, chunk_size=size, progress=progress, devices=devices)
    grid = Axes(axes)
    chunk_size = None if chunk_size is None else as_integer(chunk_size, "chunk_size", least=1)
    program, shares = swept_program(fn, grid), collections.Counter[str]()
    if is_traced((grid.coords, program.constants)) or is_staging():
        if executor is not None:
            raise ValueError("`executor` needs a plain call. Under `jit` or `grad`, use `devices`")
        sharing = traced_devices(devices)
        _require_room(program, grid, len(sharing or (None,)))
        values, status = _traced(program, grid, chunk_size, sharing)
    else:
        places = workplace(program, devices, executor)
        _require_room(program, grid, None)
        leaves = _plain(program, grid, chunk_size, places, executor, progress, shares)
        values, status = program.unflattened([x.reshape(grid.shape + x.shape[1:]) for x in leaves])
    values = eqx.combine(values, program.labels)
    swept = Swept(values, tuple(grid.coords.values()), status, tuple(grid.groups))
    return swept._with_shares(dict(shares))


def _require_room(program: Program, grid: Axes, devices: int | None) -> None:
    """For the values: on the host, or in equal parts on this many devices."""
    needed = grid.size * program.output_bytes
    available = host_bytes() if devices is None else devices * total_bytes()
    if needed > available:
        raise TooLargeError(
            f"the values of this sweep's {grid.size:,} points need {needed / 1e9:.3g} GB, and the "
            f"memory holds {available / 1e9:.3g} GB. Use fewer points, return less from each, or "
            "let a `qd.Job` store them on disk"
        )
    if devices is not None and grid.size > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise TooLargeError(
            f"in single precision JAX cannot count {grid.size:,} points. Use fewer, or double"
        )


def workplace(program: Program, devices: Any, executor: Any) -> Devices:
    """The devices that share the points of a plain call."""
    if devices is not None and executor is not None:
        raise ValueError("give `devices` or `executor`, not both: a worker uses its default device")
    if not program.places_itself:
        return as_devices(devices)
    if devices is not None or executor is not None:
        raise ValueError("`fn` names devices itself, so leave out `devices` and `executor` here")
    return (default_device(),)


def _traced(program: Program, grid: Axes, chunk_size: int | None, devices: Devices | None) -> Any:
    count = len(devices or (None,))
    own = next((d for d in devices or () if are_local((d,))), default_device())
    size = chunk_size or shares_of(program, -(-grid.size // count), (own,), None)[0].chunk_size

    def run(numbers: jax.Array) -> Any:
        return map_in_batches(program.traced, grid.points(numbers), size)

    # Split along an axis that the devices divide, the outputs can stay where they were made.
    axis = next((i for i, n in enumerate(grid.shape) if n % count == 0), 0)
    numbers = jnp.moveaxis(jnp.arange(grid.size).reshape(grid.shape), axis, 0)
    flat = map_over(run, numbers.ravel(), devices)
    return jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(numbers.shape + x.shape[1:]), 0, axis), flat
    )


def _plain(
    program: Program,
    grid: Axes,
    chunk_size: int | None,
    devices: Devices,
    executor: Any,
    progress: bool | None,
    shares: collections.Counter[str],
) -> list[np.ndarray]:
    if not are_local(devices):
        points = hosts.points_by_process(program, grid, devices)
        own = tuple(device for device in devices if are_local((device,)))
        # With fewer points than devices, a process may have none, but still needs outputs to send.
        numbers = points[jax.process_index()]
        part = grid.only(numbers if len(numbers) else np.zeros(1, int))
        return hosts.exchanged(
            _plain(program, part, chunk_size, own, None, progress, shares), points
        )

    backlog = Backlog([range(grid.size)])
    if executor is None:
        planned = shares_of(program, grid.size, devices, chunk_size)
        finished = run_locally(program, grid, backlog, planned)
    else:
        size = chunk_size and min(chunk_size, grid.size)
        portion = size or -(-grid.size // _CHUNKS_FOR_AN_EXECUTOR)
        sizing = Sizing(program.bytes_per_point, portion, size, by_the_clock=False)
        finished = run_remotely(program, grid, backlog, sizing, as_pool(executor))
    outputs = [np.empty((grid.size, *t.shape), t.dtype) for t in program.leaf_types]
    with progress_bar(grid.size, "point", progress) as bar, contextlib.closing(finished):
        for name, numbers, parts, _ in finished:
            for whole, values in zip(outputs, parts, strict=True):
                whole[numbers] = values
            shares[name] += len(numbers)
            bar.update(len(numbers))
    return outputs
