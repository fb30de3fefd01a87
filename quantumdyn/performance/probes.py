"""Kernels to time, each on inputs of its own making, with the work that the model counts for it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import real_dtype
from ..circuits import gates, kernels
from ..circuits.circuit import Circuit
from ..circuits.elements import Context, apply_run
from ..circuits.planning import planned
from ..circuits.values import prepared
from ..linalg.split import Split
from ..mps.chain import Chain
from ..mps.layers import apply_layer
from ..mps.truncation import Truncation
from ..operators.composite import Sum
from ..operators.explicit import Banded
from ..operators.fourier import Fourier, Layout
from ..operators.library import sigmax, sigmay, sigmaz
from ..operators.superoperator import PackedGenerator, Sandwich
from ..operators.tensor import embed
from . import passes
from .actions import Action, split_stage, split_work
from .chains import layer_works
from .roofline import Work

_WIDTH, _OTHER_WIDTHS, _GATES = 4, (3, 5), 100
# Powers of two in bytes: across a CPU's caches and beyond, and where a GPU begins to be filled.
_STATE_SIZES = {"cpu": (17, 21, 22, 23, 24, 25, 27), "gpu": (20, 24, 27, 30)}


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
        every_width = size in (sizes[1 % len(sizes)], sizes[-2 % len(sizes)])
        yield from on_a_state(size, (_WIDTH, *_OTHER_WIDTHS * every_width))
    yield from map(_of_phases, sizes[1:])
    yield _of_matrices(_WIDTH)


def _bands(size: int, offsets: tuple[int, ...], *, damped: bool = False) -> Banded:
    ones = np.ones(size)
    return Banded.of({o: Split(ones, -ones if damped and o == 0 else None) for o in offsets})


def _terms(action: Action, a: Array, b: Array, steady: Any, varying: Any) -> tuple[Array, Array]:
    return action.run(a, steady, varying), b


def _acting(action: Action, shape: tuple[int, ...], steady: Any, varying: Any = None) -> Probe:
    steady, varying = jax.tree.map(lambda x: np.asarray(x)[..., None], (steady, varying))
    drives = [(np.full((action.degree + 1, shape[-1]), 1e-3), varying)] if varying else []
    work = action.work(jax.ShapeDtypeStruct(shape, real_dtype()), [steady], drives)
    return Probe(
        work.times(action.terms), functools.partial(_terms, action), shape, ([steady], drives)
    )


def _stages(layout: Layout, a: Array, b: Array, energies: Array) -> tuple[Array, Array]:
    def stage(_: Array, rows: Array) -> Array:
        return split_stage(rows, energies, layout.transform)

    return jax.lax.fori_loop(0, 8, stage, a + 1j).real, b


def _ladder(sites: int) -> Any:
    x, y, z = ([embed(a(), i, [2] * sites) for i in range(sites)] for a in (sigmax, sigmay, sigmaz))
    H: Any = sum(x[i] @ x[i + 1] + y[i] @ y[i + 1] + z[i] for i in range(sites - 1))
    return (H / sites)._fused()._kernel


def _layer(a: Array, b: Array, chain: Chain, cut: Truncation | None) -> tuple[Array, Array]:
    def moved(x: Array) -> Array:
        return x + 0 * a[0].astype(x.dtype)

    gates = jnp.tile(jnp.eye(4, dtype=chain.tensors.dtype) + 0.1j, (len(chain.tensors) // 2, 1, 1))
    after, cut = apply_layer(jax.tree.map(moved, chain), gates, jnp.int32(0), truncation=cut)
    return a + 0 * (sum(x.real.sum() for x in after) + cut.discarded.sum()), b


def _of_a_layer(bond: int, count: int) -> Iterator[Probe]:
    """Gates on a chain of qubits, with a given cut and then with their own."""

    def random(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]

    chain = Chain._make(random(2 * count, bond, *levels, bond) for levels in ([2], []))
    shapes = (2 * bond, bond), (bond, bond), (bond, 2 * bond)
    cut = Truncation._make([*(random(count, *shape) for shape in shapes), np.zeros(count)])
    products, factorisations = layer_works(count, 2, bond, real_dtype().itemsize)
    known = products._replace(flops=products.flops / 2)
    yield Probe(known, _layer, (1,), (chain, cut))
    yield Probe(factorisations, _layer, (1,), (chain, None), products)


def of_dynamics() -> Iterator[Probe]:
    series, watched = Action("series"), Action("watched series")
    for levels, lanes in ((6, 160), (1 << 15, 1)):
        yield _acting(series, (levels, 2, 1, lanes), _bands(levels, (-1, 0, 1)))
    for levels, lanes in ((3, 256), (24, 40)):
        diagonal, drive = _bands(levels, (0,)), _bands(levels, (-1, 1))
        yield _acting(Action("series", 10, 48), (levels, 2, 1, lanes), diagonal, drive)
    for n in (24, 96, 384):
        decay = (Sandwich(jnp.ones(()), _bands(n, (1,))),)
        steady = PackedGenerator(n * n, _bands(n, (-1, 0, 1), damped=True), decay)
        yield _acting(watched, (n, n, 1, 1), steady)
        if n < 50:
            pump = PackedGenerator(n * n, _bands(n, (-1, 1)))
            yield _acting(Action("watched series", 6, 48), (n, n, 1, 1), steady, pump)
    for sites, terms in ((12, 48), (15, 48), (17, 16), (19, 12)):
        yield _acting(Action("polynomial", terms=terms), (2**sites, 2, 1, 1), _ladder(sites))
    for side in (64, 160, 400):
        layout, n, real = Layout((side,) * 2, (True,) * 2, 1.0), side**2, real_dtype().itemsize
        kinetic = Fourier(n, layout, Split(np.ones(n)), True, 2)
        H, terms = Sum(n, (kinetic, _bands(n, (0,)))), 24 if side < 200 else 8
        yield _acting(Action("polynomial", terms=terms), (n, 2, 1, 1), H)
        work = split_work(2 * real * n, real, layout.shape).times(8)
        yield Probe(work, functools.partial(_stages, layout), (1, 1, n), (np.ones((n, 1)),))
    for bond, count in ((8, 32), (24, 8), (64, 2)):
        yield from _of_a_layer(bond, count)
