"""The workloads, by name."""

from .closed import Chain, Packet
from .gradient import Gradient
from .labframe import LabFrame
from .lindblad import DampedQubits, Kerr, KerrGradient, Spins
from .periodic import Periodic
from .rydberg import Rydberg
from .sweeps import Ladder, Qubit

WORKLOADS = {
    "sweep": Qubit(),
    **{f"sweep{levels}": Ladder(levels) for levels in (3, 4, 9, 30)},
    "labframe": LabFrame(),
    "gradient": Gradient(),
    "kerr": Kerr(),
    "spins": Spins(),
    "damped-sweep": DampedQubits(),
    "kerr-gradient": KerrGradient(),
    "periodic": Periodic(),
    "chain": Chain(),
    "rydberg": Rydberg(),
    "packet": Packet(),
}
