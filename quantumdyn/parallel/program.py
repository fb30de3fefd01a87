"""A swept function, traced for one point and compiled for a chunk of them."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import Numbers, fresh
from .._hints import tracing_users_code
from .._precision import dry_run
from .._staging import is_staging
from .._tracing import all_equations, custom_call_targets, digest, fingerprint, inner_arrays
from ..devices.meshes import lending
from ..engines.choice import may_be_native
from ..engines.hosted import MOST_OF_A_SWEEP, calling_back, in_a_short_sweep
from ..engines.native import library
from ..engines.primitive import either_p
from ..engines.xla.primitive import solve_p
from ..solvers.inspection import working_numbers
from .axes import Axes
from .integers import arithmetic_on_integers, becomes_a_float
from .statuses import hides_a_solve, point_status, replay, without_overflows

_factorises: weakref.WeakKeyDictionary["Computation", bool] = weakref.WeakKeyDictionary()


class Program:
    """`fn` as it behaves now: it is traced at every sweep, so nothing it reads can go stale.

    Programs that compute the same are equal, and share one compilation.
    """

    def __init__(
        self, fn: Callable[..., Any], point: dict[str, Any], *, watch_integers: bool = False
    ) -> None:
        def numeric_part(point: dict[str, Array]) -> Any:
            with tracing_users_code("a swept value"):
                numbers, self.labels = eqx.partition(fn(**point), eqx.is_array_like)
            return numbers

        closed, self.output_types = jax.make_jaxpr(numeric_part, return_shape=True)(point)
        self.constants, self._point = list(closed.consts), point
        self.computation = Computation(
            closed.jaxpr, jax.tree.structure(self.output_types), watch_integers
        )

    @property
    def hides_a_solve(self) -> bool:
        return _hides_a_solve(self.computation)

    @property
    def bytes_per_point(self) -> int:
        return _bytes_per_point(self.computation)

    def traced(self, point: dict[str, Numbers]) -> tuple[Any, Array]:
        """The values and the status of one point, for use under a transformation."""
        return self.computation(self.constants, point)

    @property
    def leaf_types(self) -> list[Any]:
        """Those of one point's values, and last that of its status."""
        return [*jax.tree.leaves(self.output_types), jax.ShapeDtypeStruct((), np.int32)]

    @property
    def output_bytes(self) -> int:
        return sum(math.prod(t.shape) * t.dtype.itemsize for t in self.leaf_types)

    def unflattened(self, leaves: list[Any]) -> tuple[Any, Any]:
        return jax.tree.unflatten(jax.tree.structure(self.output_types), leaves[:-1]), leaves[-1]

    @property
    def places_itself(self) -> bool:
        """Whether it names devices, and so cannot be moved to others."""
        return _places_itself(self.computation)

    @property
    def solves_natively(self) -> bool:
        """Whether on a CPU it has native solves, and no loop that XLA would run on one core."""
        return may_be_native() and _solves_natively(self.computation)

    def placed(self, tree: Any, device: Any) -> Any:
        return tree if self.places_itself else jax.device_put(fresh(tree), device)

    def flat_and_batched(self) -> Any:
        """The jitted map from the constants and a chunk to the leaves of its values and status."""
        return _batched(self.computation)

    def compiled(self, chunk: dict[str, Numbers], device: Any) -> tuple[Callable[..., Any], bool]:
        """`flat_and_batched` for chunks like this one, and whether it factorises on the CPU."""
        constants = self.placed(self.constants, device)
        with calling_back(most_members=MOST_OF_A_SWEEP):
            lowered = self.flat_and_batched().lower(constants, chunk)
        # A dry run lowers the same computation without its solves, so its answer is not kept.
        known = {} if dry_run.value else _factorises
        if device.platform == "cpu" and self.computation not in known:
            known[self.computation] = may_factorise(lowered)
        factorises = device.platform == "cpu" and known[self.computation]
        return functools.partial(lowered.compile(), constants), factorises

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        """The program of one point for a CPU, in which solves and derivatives are spelt out."""

        def leaves(constants: list[Any], point: Any) -> list[Array]:
            return jax.tree.leaves(self.computation(constants, point))

        # Without the unused arguments, the text would not tell which ones are read.
        run = jax.jit(leaves, keep_unused=True)
        # A callback of ours would pass for a user's, whose values a resumed job must compute again.
        with calling_back(most_members=0):
            return lowered_for_a_cpu(run, self.constants, self._point)

    def digest(self) -> str:
        """It changes with what is computed, and not with how the source is written."""
        # JAX 0.12 passes the constants of inner programs apart from the text.
        arrays = [*self.constants, *inner_arrays(self.computation.jaxpr)]
        return digest(self.lowered.as_text(), arrays)


def lowered_for_a_cpu(run: jax.stages.Wrapped, *arguments: object) -> jax.stages.Lowered:
    """`run`, for arguments of these types, wherever they lie and whatever the default device is.

    JAX lowers a callback with the back end of the arguments' device, or else of the default one,
    and raises if that is not the platform that it lowers for.
    """

    def type_of(x: Numbers) -> Numbers:
        if not isinstance(x, jax.Array) or len(x.devices()) > 1:
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)

    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # Without a CPU, JAX runs no callback.
        cpu = None
    with jax.default_device(cpu):
        return run.trace(*jax.tree.map(type_of, arguments)).lower(lowering_platforms=("cpu",))


def may_factorise(lowered: jax.stages.Lowered) -> bool:
    """Whether it calls LAPACK, as far as can be told."""
    targets = set(custom_call_targets(lowered)) - {library.TARGET, library.DERIVATIVE_TARGET}
    return _names_lapack(targets) or (bool(targets) and not _lapack_is_recognised())


def _names_lapack(targets: Iterable[str]) -> bool:
    return any(target.startswith("lapack_") for target in targets)


@functools.cache
def _lapack_is_recognised() -> bool:
    # JAX does not document the names of these calls. If they change, any call may be one.
    traced = jax.jit(jax.lax.linalg.eigh).trace(np.eye(2, dtype=np.float32))
    return _names_lapack(custom_call_targets(traced.lower(lowering_platforms=("cpu",))))


def swept_program(fn: Callable[..., Any], grid: Axes) -> Program:
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    # A sweep under `jit` is meant to be run many times.
    is_short = grid.size <= MOST_OF_A_SWEEP and not is_staging()
    with lending(None), in_a_short_sweep(is_short):
        program = Program(fn, one_point_of(grid), watch_integers=True)
    require_representable(program, grid)
    if program.hides_a_solve:
        raise ValueError(
            "`fn` solves inside a JAX primitive that a sweep cannot look into, so a failure would "
            "go unseen. Use `jit`, `lax.scan`, `lax.while_loop`, `lax.cond` or `shard_map` there"
        )
    return program


def require_representable(program: Program, grid: Axes) -> None:
    """Refuse axes that the precision in force would blur, given how the program uses them."""
    jaxpr = program.computation.jaxpr
    inputs = zip(sorted(grid.coords), jaxpr.invars, strict=True)
    grid.require_representable({name for name, var in inputs if becomes_a_float(jaxpr, var)})


def one_point_of(grid: Axes) -> dict[str, jax.ShapeDtypeStruct]:
    def one_of(column: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(column.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(column.shape[1:], dtype)

    return {name: one_of(column) for name, column in grid.coords.items()}


class Computation:
    """A trace without its constants, equal to any other that computes the same."""

    def __init__(self, jaxpr: core.Jaxpr, output_structure: Any, watch_integers: bool) -> None:
        self.jaxpr, self._output_structure = jaxpr, output_structure
        self._watched = arithmetic_on_integers(jaxpr) if watch_integers else {}
        self._key = (fingerprint(jaxpr), output_structure, bool(self._watched))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._key == other._key

    def __call__(
        self, constants: list[Any], point: Any, tighter: Array | None = None
    ) -> tuple[Any, Array]:
        outputs, status = replay(
            self.jaxpr, constants, jax.tree.leaves(point), tighter, watched=self._watched
        )
        values = jax.tree.unflatten(self._output_structure, map(jax.numpy.asarray, outputs))
        if self._watched:
            values, status = without_overflows(values, status)
        return values, point_status(values, status)


@functools.lru_cache(maxsize=32)
def _batched(computation: Computation) -> Any:
    def flat(constants: list[Any], point: Any) -> list[Array]:
        return jax.tree.leaves(computation(constants, point))

    return jax.jit(jax.vmap(flat, (None, 0)))


@functools.lru_cache(maxsize=32)
def _places_itself(computation: Computation) -> bool:
    def places(eqn: core.JaxprEqn) -> bool:
        shardings = [*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())]
        named = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
        return named or eqn.primitive.name in ("shard_map", "sharding_constraint")

    return any(map(places, all_equations(computation.jaxpr)))


@functools.lru_cache(maxsize=32)
def _solves_natively(computation: Computation) -> bool:
    primitives = {eqn.primitive for eqn in all_equations(computation.jaxpr)}
    has_a_loop = solve_p in primitives or any(p.name in ("while", "scan") for p in primitives)
    return either_p in primitives and not has_a_loop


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
