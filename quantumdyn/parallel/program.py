"""A swept function, traced for one point and compiled for a chunk of them."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.extend import core

from .._arrays import Numbers
from .._tracing import all_equations, fingerprint
from ..solvers.inspection import working_numbers
from .statuses import hides_a_solve, point_status, replay

_factorises: weakref.WeakKeyDictionary["Computation", bool] = weakref.WeakKeyDictionary()


class Program:
    """`fn` as it behaves now: it is traced at every sweep, so nothing it reads can go stale.

    Programs that compute the same are equal, and share one compilation.
    """

    def __init__(self, fn: Callable[..., Any], point: dict[str, Any]) -> None:
        def numeric_part(point: dict[str, Array]) -> Any:
            numbers, self.labels = eqx.partition(fn(**point), eqx.is_array_like)
            return numbers

        closed, self.output_types = jax.make_jaxpr(numeric_part, return_shape=True)(point)
        self.constants = list(closed.consts)
        self.computation = Computation(closed.jaxpr, jax.tree.structure(self.output_types))

    @property
    def hides_a_solve(self) -> bool:
        return _hides_a_solve(self.computation)

    @property
    def bytes_per_point(self) -> int:
        return _bytes_per_point(self.computation)

    def traced(self, point: dict[str, Numbers]) -> tuple[Any, Array]:
        """The values and the status of one point, for use under a transformation."""
        return self.computation(self.constants, point)

    def compiled(
        self, chunk: dict[str, Numbers]
    ) -> tuple[Callable[[dict[str, Numbers]], Any], bool]:
        """A function from chunks like this one to their values and statuses.

        It also tells whether several threads may call that at once. A batch of factorisations
        waits for XLA's own threads while it holds one of them, so several can wait for ever.
        """
        lowered = _batched(self.computation).lower(self.constants, chunk)
        if self.computation not in _factorises:
            _factorises[self.computation] = "@lapack_" in lowered.as_text()
        return functools.partial(lowered.compile(), self.constants), not _factorises[
            self.computation
        ]


class Computation:
    """A trace without its constants, equal to any other that computes the same."""

    def __init__(self, jaxpr: core.Jaxpr, output_structure: Any) -> None:
        self.jaxpr, self._output_structure = jaxpr, output_structure
        self._key = (fingerprint(jaxpr), output_structure)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._key == other._key

    def __call__(
        self, constants: list[Any], point: Any, tighter: Array | None = None
    ) -> tuple[Any, Array]:
        outputs, status = replay(self.jaxpr, constants, jax.tree.leaves(point), tighter)
        values = jax.tree.unflatten(self._output_structure, map(jax.numpy.asarray, outputs))
        return values, point_status(values, status)


@functools.lru_cache(maxsize=32)
def _batched(computation: Computation) -> Any:
    return jax.jit(jax.vmap(lambda constants, point: computation(constants, point), (None, 0)))


@functools.lru_cache(maxsize=32)
def _hides_a_solve(computation: Computation) -> bool:
    return hides_a_solve(computation.jaxpr)


@functools.lru_cache(maxsize=32)
def _bytes_per_point(computation: Computation) -> int:
    """An estimate: the outputs, a few of the largest intermediates, and the largest solve."""

    def size(var: Any) -> int:
        aval = var.aval
        return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0

    equations = list(all_equations(computation.jaxpr))
    intermediates = sorted(size(var) for eqn in equations for var in eqn.outvars)
    solves = max((8 * working_numbers(eqn) for eqn in equations), default=0)
    return 64 + sum(map(size, computation.jaxpr.outvars)) + sum(intermediates[-4:]) + solves
