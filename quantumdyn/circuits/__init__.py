"""Quantum circuits on a state vector."""

from . import gates
from .circuit import Circuit
from .hybrid import Hybrid
from .qasm.reading import from_qasm, load_qasm
from .qasm.source import QasmError
from .qasm.writing import to_qasm
from .result import Simulation
from .simulation import simulate

__all__ = [
    "Circuit",
    "Hybrid",
    "QasmError",
    "Simulation",
    "from_qasm",
    "gates",
    "load_qasm",
    "simulate",
    "to_qasm",
]
