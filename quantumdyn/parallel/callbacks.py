"""What a swept function reads from Python as it runs, which no digest of its program can see."""

import functools
import hashlib
import re
from collections.abc import Callable

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from .._tracing import all_equations, custom_call_targets, digest
from ..solvers.inspection import SOLVES
from .axes import Axes
from .chunks import CPU_CHUNK_BYTES, padded
from .program import Program, lowered_for_a_cpu

_PRIMITIVES = {"pure_callback", "io_callback", "buffer_callback", "ffi_call"}
_CALLBACK = re.compile(r"xla\w*_python_\w*callback")
_POINTS_AT_ONCE = 1024


def _equations(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    return [eqn, *(e for inner in core.jaxprs_in_params(eqn.params) for e in all_equations(inner))]


def _reads(eqn: core.JaxprEqn) -> bool:
    return any(e.primitive.name in _PRIMITIVES and e.outvars for e in _equations(eqn))


def _solves(jaxpr: core.Jaxpr) -> bool:
    return any(eqn.primitive in SOLVES for eqn in all_equations(jaxpr))


def _callback_count(lowered: jax.stages.Lowered) -> int:
    return sum(bool(_CALLBACK.match(target)) for target in custom_call_targets(lowered))


@functools.cache
def _callbacks_are_recognised() -> bool:
    # JAX does not document the names of these calls. If they change, no stored block is trusted.
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # Without a CPU, JAX runs no callback.
        return True
    with jax.default_device(cpu):
        lowered = jax.jit(lambda x: jax.pure_callback(np.negative, x, x)).lower(np.float32(0))
    return _callback_count(lowered) > 0


def calls_back(program: Program) -> bool:
    if any(map(_reads, program.computation.jaxpr.eqns)) or not _callbacks_are_recognised():
        return True
    # Only lowering shows a callback inside a signal, whose program is a parameter of the solve.
    return _callback_count(program.lowered) > 0


def digest_of_readings(program: Program, grid: Axes, stop: Callable[[], bool]) -> str | None:
    """The SHA-256 of what the callbacks return at every point, or None if that needs a solve."""
    whole = program.computation.jaxpr
    read = [v for eqn in whole.eqns if _reads(eqn) for v in eqn.outvars]
    if not read or not _solves(whole) or not _callbacks_are_recognised():
        return None
    needed, _ = partial_eval.dce_jaxpr(whole.replace(outvars=read), True, instantiate=True)
    if _solves(needed):
        return None

    def readings(constants: list[jax.Array], point: dict[str, jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(needed, constants, *jax.tree.leaves(point))

    first = jax.tree.map(lambda x: x[0], grid.points(np.zeros(1, int)))
    lowered = lowered_for_a_cpu(jax.jit(readings), program.constants, first)
    if _callback_count(lowered) < _callback_count(program.lowered):
        return None
    size = min(grid.size, _POINTS_AT_ONCE, max(CPU_CHUNK_BYTES // program.bytes_per_point, 1))
    batched, total = jax.jit(jax.vmap(readings, (None, 0))), hashlib.sha256()
    for start in range(0, grid.size, size):
        if start and stop():
            return None
        points = grid.points(padded(np.arange(start, min(start + size, grid.size)), size))
        total.update(digest("", batched(program.constants, points)).encode())
    return total.hexdigest()
