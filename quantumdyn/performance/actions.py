"""The innermost loops of the methods, which the model counts and calibration times."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg.split import Split
from ..methods.kicks import phase_factors, turned
from ..methods.polynomial import Polynomial
from ..methods.series import Expansion, Series, new_history, sum_series
from ..operators.blocks import Block, Stack
from ..operators.fourier import Fourier
from ..operators.kernel import Kernel
from ..operators.superoperator import PackedGenerator
from .counting import counted
from .roofline import Work


class Action(NamedTuple):
    """How operators act on a state. `degree` is that of the polynomials that fit the drives."""

    form: str  # "series", "watched series" or "polynomial"
    degree: int = 0
    history: int = 0  # terms kept, or 0 for only those still needed
    terms: int = 24

    def run(self, y: Array, steady: list[Kernel], varying: list[tuple[Array, Kernel]]) -> Array:
        lanes = jnp.full(y.shape[-1], 1e-3, y.dtype)
        expansion = Expansion(tuple((lanes, kernel) for kernel in steady), tuple(varying))
        series = Series(
            expansion, lax.optimization_barrier(jnp.full(len(lanes), np.int32(self.terms)))
        )
        if self.form == "polynomial":
            return Polynomial(expansion, lanes * 1e4, series.terms).apply(y)
        if self.form == "watched series":
            sizes = jnp.broadcast_to(lanes, (1 + self.degree, len(lanes)))
            series = series._replace(sizes=sizes, tail=-lanes)
        history = new_history(y, self.degree, self.history) if varying else None
        return sum_series(series, y, history).state

    def work(self, y: Any, steady: list[Kernel], varying: list[tuple[Any, Kernel]]) -> Work:
        """Of one term. The arguments need only shapes and types."""
        jaxpr = jax.make_jaxpr(self.run)(y, steady, varying).jaxpr
        loop = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "while"][-1]
        count = counted(loop.params["body_jaxpr"].jaxpr)
        is_tiny = self.form == "watched series" and varying and y.size <= 16 * y.shape[-1]
        terms = 2 if self.form == "polynomial" else 6 if is_tiny else 1
        size = y.size * y.dtype.itemsize
        return Work(
            kernel=_name([steady, varying], bool(varying)),
            bytes=count.bytes / terms + (4 + self.degree) * size,
            footprint=(4 + self.degree) * size,
            flops=count.flops / terms,
            elementwise=count.elementwise / terms,
            launches=count.launches / terms + 2,
        )


def _name(kernels: Any, driven: bool) -> str:
    kinds: dict[type, str] = {
        PackedGenerator: "superoperator",
        Fourier: "transforms",
        Block: "blocks",
        Stack: "blocks",
    }
    nodes = jax.tree.leaves(kernels, is_leaf=lambda node: type(node) in kinds)
    found = next((kinds[type(node)] for node in nodes if type(node) in kinds), "bands")
    return f"driven {found}" if driven and found in ("bands", "superoperator") else found


def split_stage(rows: Array, phases: Array, transform: Callable[..., Array]) -> Array:
    """A kick and a drift, with phases that are worked out anew."""
    factors = phase_factors(Split(phases), rows.real[:, 0, 0])
    drifted = transform(turned(factors, transform(rows)), inverse=True)
    return turned(phase_factors(Split(phases), drifted.real[:, 0, 0]), drifted)


def split_work(size: float, real: int, shape: tuple[int, ...]) -> Work:
    """Of `split_stage` on a state of `size` bytes."""
    operations = size / real / 2 * (10 * np.log2(np.prod(shape)) + 100)
    return Work("splitting", (8 + 4 * len(shape)) * size, 4 * size, 0, operations, 12)
