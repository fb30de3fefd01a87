"""What only a whole call shows: the time of compiling a circuit, and that of Python."""

import jax
import numpy as np

from .._kept_programs import compiling_afresh
from .._precision import precision
from ..circuits import Circuit, gates, simulate
from ..engines.choice import engine
from .machine import Overheads
from .timer import timed

_compiling = [0.0]


def measured() -> Overheads:
    """On the default device."""
    with precision("double"), engine("xla"), compiling_afresh():
        circuit = Circuit(11, gates.h(range(11)))
        call = timed(lambda: simulate(circuit), budget=0.05)
        dispatch = timed(jax.jit(lambda x: x + 1), np.ones(1 << 12), budget=0.01)
    # A second calibration in one process finds its program compiled.
    _compiling.append(call.compile_seconds)
    compiling = max(_compiling) or Overheads.compile_circuit
    return Overheads(call=call.seconds, dispatch=dispatch.seconds, compile_circuit=compiling)
