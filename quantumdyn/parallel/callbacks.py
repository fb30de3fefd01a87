"""What a swept function reads from Python as it runs, which no digest of its program can see."""

import hashlib
import re
from collections.abc import Callable

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from .._tracing import all_equations, digest
from ..solvers.inspection import SOLVES
from .axes import Axes
from .local import CPU_CHUNK_BYTES, blocks_of, padded
from .program import Program

_PRIMITIVES = {"pure_callback", "io_callback", "buffer_callback", "ffi_call"}
# A call into Python that returns something, unlike a `jax.debug.print`.
_CALLBACK = re.compile(r"= stablehlo\.custom_call @xla\w*_python_\w*callback")
_POINTS_AT_ONCE = 1024


def _equations(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    return [eqn, *(e for inner in core.jaxprs_in_params(eqn.params) for e in all_equations(inner))]


def _reads(eqn: core.JaxprEqn) -> bool:
    return any(e.primitive.name in _PRIMITIVES and e.outvars for e in _equations(eqn))


def _solves(jaxpr: core.Jaxpr) -> bool:
    return any(eqn.primitive in SOLVES for eqn in all_equations(jaxpr))


def calls_back(program: Program) -> bool:
    # Only the text shows a callback inside a signal, whose program is a parameter of the solve.
    return any(map(_reads, program.computation.jaxpr.eqns)) or bool(_CALLBACK.search(program.text))


def digest_of_readings(program: Program, grid: Axes, stop: Callable[[], bool]) -> str | None:
    """The SHA-256 of what the callbacks return at every point, or None if that needs a solve."""
    whole = program.computation.jaxpr
    read = [v for eqn in whole.eqns if _reads(eqn) for v in eqn.outvars]
    if not read or not _solves(whole):
        return None
    unnamed = whole.debug_info._replace(result_paths=None)
    to_readings = whole.replace(outvars=read, debug_info=unnamed)
    needed, _ = partial_eval.dce_jaxpr(to_readings, True, instantiate=True)
    if _solves(needed):
        return None

    def readings(constants: list[jax.Array], point: dict[str, jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(needed, constants, *jax.tree.leaves(point))

    first = jax.tree.map(lambda x: x[0], grid.points(np.zeros(1, int)))
    text = jax.jit(readings).trace(program.constants, first).lower(lowering_platforms=("cpu",))
    if len(_CALLBACK.findall(text.as_text())) < len(_CALLBACK.findall(program.text)):
        return None
    size = min(grid.size, _POINTS_AT_ONCE, max(CPU_CHUNK_BYTES // program.bytes_per_point, 1))
    batched, total = jax.jit(jax.vmap(readings, (None, 0))), hashlib.sha256()
    for block in blocks_of(grid.size, size):
        if block.start and stop():
            return None
        points = grid.points(padded(np.arange(block.start, block.stop), size))
        total.update(digest("", batched(program.constants, points)).encode())
    return total.hexdigest()
