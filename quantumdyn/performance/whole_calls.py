"""What only a whole call shows: the time of compiling, of Python, and of step control."""

from typing import Any

import jax
import numpy as np
from jax import Array

from .._kept_programs import compiling_afresh
from .._precision import precision
from .._tracing import all_equations
from ..circuits import Circuit, gates, simulate
from ..devices.resources import usable_cores
from ..engines.choice import engine
from ..engines.xla.primitive import solve_p
from ..equations.schrodinger import sesolve
from ..operators.library import sigmax, sigmaz
from ..parallel.sweep import sweep
from ..signals import Cosine
from .machine import Overheads
from .roofline import Work
from .solves import problem_of, step_work
from .timer import Timing, timed

_LANES, _DURATION = 512, 200.0
_compiling: dict[str, float] = {}


def _driven(duration: Array) -> tuple[Array, Array]:
    result = sesolve(
        sigmaz() + Cosine(1 + 0 * duration, 1.0) * sigmax(),
        [1, 0],
        [0, duration],
        save_states=False,
    )
    return result.final, result.stats["steps"] + result.stats["rejected"]


def _swept(duration: float, chunks: int, device: Any) -> Timing:
    axes: Any = {"duration": np.full(chunks * _LANES, duration)}
    options = {"chunk_size": _LANES, "devices": device, "progress": False}
    return timed(lambda: sweep(_driven, axes, **options), budget=0.25)


def measured(device: Any) -> tuple[Overheads, tuple[Work, float]]:
    """The overheads, and the seconds that some work of step control takes."""
    threads = usable_cores() if device.platform == "cpu" else 1
    with precision("double"), engine("xla"), compiling_afresh():
        circuit = Circuit(11, gates.h(range(11)))
        call = timed(lambda: simulate(circuit), budget=0.1)
        dispatch = timed(jax.jit(lambda x: x + 1), np.ones(1 << 12), budget=0.02)
        short, long, crowded = (
            _swept(*sizes, device) for sizes in ((1e-3, 1), (_DURATION, 1), (_DURATION, threads))
        )
        equations = all_equations(jax.make_jaxpr(jax.vmap(_driven))(np.ones(_LANES)).jaxpr)
        problem = problem_of(next(eqn for eqn in equations if eqn.primitive is solve_p))
        work = step_work(problem, _LANES).times(int(long.value.values[1].max()))
    seconds, together = (max(t.seconds - short.seconds, t.seconds / 4) for t in (long, crowded))
    # A second calibration in one process finds its programs compiled.
    for name, timing in (("compile_circuit", call), ("compile_solve", short)):
        _compiling[name] = max(_compiling.get(name, 0), timing.compile_seconds)
    slowed = max(together / seconds, 1)
    return Overheads(call.seconds, short.seconds, slowed, dispatch.seconds, **_compiling), (
        work,
        seconds,
    )
