"""Kernels to time, each on inputs of its own making, with the work that the model counts for it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import real_dtype
from ..circuits import gates, kernels
from ..circuits.circuit import Circuit
from ..circuits.elements import Context, apply_run
from ..circuits.planning import planned
from ..circuits.values import prepared
from . import passes
from .roofline import Work

_WIDTH, _OTHER_WIDTHS, _GATES = 4, (3, 5), 100
# Powers of two in bytes: across a CPU's caches and beyond, and where a GPU begins to be filled.
_STATE_SIZES = {"cpu": (18, 22, 26), "gpu": (20, 24, 27, 30)}


class Probe(NamedTuple):
    """`turn(a, b, *arguments)` gives the next of two buffers of `shape`, and does the `work`.

    It also does the work `besides`, which an earlier probe has measured.
    """

    work: Work
    turn: Callable[..., tuple[Array, Array]]
    shape: tuple[int, ...]
    arguments: tuple[Any, ...] = ()
    besides: Work | None = None


def _gathered(x: Array, sources: Array) -> Array:
    # Unless they seem to change, XLA stores all the indices before the loop.
    return kernels.rearranged(x, sources + (x[0] < 0))


def _gathers(a: Array, _: Array, sources: Array) -> tuple[Array, Array]:
    b = _gathered(a, sources)
    return _gathered(b, sources), b


def fused_gate(a: Array, _: Array, sources: Array, form: Array) -> tuple[Array, Array]:
    b = _gathered(a, sources)
    return kernels.multiplied(b, form), b


def _phases(a: Array, _: Array, form: Array) -> tuple[Array, Array]:
    return (kernels.phased(a, form + a[0], _WIDTH),) * 2


def _sources(bits: int, lowest: list[int]) -> np.ndarray:
    return np.array([*lowest, *(b for b in range(bits) if b not in lowest)], "i")


def on_a_state(size: int, widths: tuple[int, ...] = (_WIDTH,)) -> Iterator[Probe]:
    """A gate is timed whole, near and far, so that noise in its parts cancels."""
    real = real_dtype().itemsize
    shape, bits = (size // real,), (size // real).bit_length() - 1
    near = _sources(bits, [0, 2, 3, bits - 2, 4, 1])
    distant = np.linspace(passes.WAY_BITS[real] + 1, bits - 1, 4).astype(int).tolist()
    yield Probe(passes.gather(size).times(2), _gathers, shape, (near,))
    for width in widths:
        work, arguments = passes.product(size, real, width), (near, np.eye(2 << width))
        yield Probe(work, fused_gate, shape, arguments, passes.gather(size))
    arguments = _sources(bits, [*distant, _WIDTH]), np.eye(2 << _WIDTH)
    product = passes.product(size, real, _WIDTH)
    yield Probe(passes.gather(size, far=True), fused_gate, shape, arguments, product)


def _of_phases(size: int) -> Probe:
    count = size // real_dtype().itemsize
    form = np.ones((count.bit_length(),) * 2)
    return Probe(passes.phases(size, real_dtype().itemsize), _phases, (count,), (form,))


def _elements(a: Array, b: Array, context: Context) -> tuple[Array, Array]:
    count = jnp.minimum(context.program.segments[0].stop[-1], _GATES)
    return apply_run(context, 0 * count, count, a + 1j).real, b


def _of_matrices(width: int) -> Probe:
    circuit = Circuit(width, gates.rx(1.0, np.arange(_GATES) % width))
    plan = planned(circuit._structure, False, width, 0, 1)
    context = Context(plan.program, prepared(circuit, plan)[0], 0, None)
    work = passes.element(2**width, 2**width, real_dtype().itemsize).times(_GATES)
    return Probe(work, _elements, (2**width,) * 2, (context,))


def state_sizes(platform: str, memory: float) -> list[int]:
    return [2**power for power in _STATE_SIZES[platform] if 2**power < memory / 16]


def of_circuits(sizes: list[int]) -> Iterator[Probe]:
    for size in sizes:
        # Single precision borrows the efficiencies of the other widths from double.
        every_width = size == sizes[1 % len(sizes)] and real_dtype().itemsize == 8
        yield from on_a_state(size, (_WIDTH, *_OTHER_WIDTHS * every_width))
    yield from map(_of_phases, sizes[1:])
    yield _of_matrices(_WIDTH)
