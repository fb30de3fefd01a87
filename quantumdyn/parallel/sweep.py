"""Run a function over a grid of named parameters."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import as_integer, is_traced
from .._precision import inherited_scope
from ..devices.resources import even_chunk, free_bytes, usable_cores
from ..errors import warn_inaccurate
from .axes import Axes
from .program import Program
from .progress import progress_bar
from .statuses import returns_a_result
from .swept import Swept

# A CPU gains nothing from larger chunks, and smaller ones keep its cores and the bar moving.
_CPU_CHUNK_BYTES = 16 << 20
_SHARE_OF_FREE_MEMORY = 0.25


def sweep(
    fn: Callable[..., Any],
    axes: Mapping[str | tuple[str, ...], Any],
    *,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Swept:
    """Evaluate `fn` at every point of a grid, compiled once and batched.

    A point that fails is NaN, with its cause in `status`, and leaves the others untouched.

    Args:
        fn: Takes one keyword argument for each name, and returns any pytree of arrays.
        axes: Values for each name. Names form a product, in this order. A tuple of names, given
            a tuple of arrays, is one axis along which they are zipped.
        chunk_size: Points computed at once. The default fits the device's memory.
        progress: Whether to show a bar. By default one appears after two seconds.

    Example:
        >>> def flip(detuning, amplitude):
        ...     H = detuning * qd.sigmaz() / 2 + amplitude * qd.sigmax() / 2
        ...     return abs(qd.sesolve(H, qd.basis(2, 0), [0, 3]).final[1]) ** 2
        >>> qd.sweep(flip, {"detuning": [-1.0, 0.0, 1.0], "amplitude": [1.0, 2.0]})
        Swept(detuning: 3, amplitude: 2; 6 OK)
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    grid = Axes(axes)
    point = {name: _one_of(column) for name, column in grid.coords.items()}
    program = Program(fn, point)
    if program.hides_a_solve and not returns_a_result(program.output_types):
        warn_inaccurate(
            "the accuracy of a solve went unchecked, because it is inside a loop, a branch or a "
            "custom derivative. Return its result from the swept function."
        )
    on_cpu = jax.default_backend() == "cpu"
    workers = usable_cores() if on_cpu else 1
    if chunk_size is None:
        memory = int(_SHARE_OF_FREE_MEMORY * free_bytes())
        workers = max(1, min(workers, memory // program.bytes_per_point))
        budget = min(memory // workers, _CPU_CHUNK_BYTES) if on_cpu else memory
        chunk_size = even_chunk(grid.size, max(1, budget // program.bytes_per_point), workers)
    chunk_size = min(as_integer(chunk_size, "chunk_size", least=1), grid.size)

    if is_traced((grid.coords, program.constants)) or is_traced(jnp.zeros(())):
        points = grid.points(jnp.arange(grid.size))
        flat = lax.map(program.traced, points, batch_size=chunk_size)
    else:
        flat = _run_chunks(program, grid, chunk_size, workers, progress)
    values, status = jax.tree.map(lambda x: x.reshape(grid.shape + x.shape[1:]), flat)
    values = eqx.combine(values, program.labels)
    return Swept(values, tuple(grid.coords.values()), status, tuple(grid.groups))


def _one_of(column: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(column.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(column.shape[1:], dtype)


def _run_chunks(
    program: Program, grid: Axes, chunk_size: int, workers: int, progress: bool | None
) -> Any:
    def chunk(start: int) -> dict[str, Any]:
        # The last chunk repeats its last point, so that every chunk has the compiled shape.
        return grid.points(np.minimum(np.arange(start, start + chunk_size), grid.size - 1))

    (compiled, shareable), scope = program.compiled(chunk(0)), inherited_scope()
    types = (program.output_types, jax.ShapeDtypeStruct((), np.int32))
    outputs = jax.tree.map(lambda t: np.empty((grid.size, *t.shape), t.dtype), types)

    def run(start: int) -> int:
        count = min(chunk_size, grid.size - start)
        with scope():
            parts = compiled(chunk(start))
        for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(parts), strict=True):
            whole[start : start + count] = np.asarray(part)[:count]
        return count

    pool = ThreadPoolExecutor(workers if shareable else 1)
    try:
        with progress_bar(grid.size, "point", progress) as bar:
            futures = [pool.submit(run, start) for start in range(0, grid.size, chunk_size)]
            for future in as_completed(futures):
                bar.update(future.result())
    finally:
        pool.shutdown(cancel_futures=True)
    return outputs
