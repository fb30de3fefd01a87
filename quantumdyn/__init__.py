"""Differentiable quantum dynamics on JAX, with a known error."""

import importlib as _importlib
import typing as _typing

from . import _hints, _kept_programs, baths, channels, methods, models, results, signals
from ._precision import get_precision, precision, set_precision
from ._version import __version__ as __version__
from .bath_solvers.floquet_markov import fmmesolve
from .bath_solvers.heom import heom_steadystate, heomsolve
from .bath_solvers.redfield import brmesolve, redfield
from .engines import signal_values as _signal_values  # noqa: F401 (It serves `signal(t)`.)
from .engines.choice import engine
from .equations.lindblad import mesolve
from .equations.propagators import propagator
from .equations.schrodinger import sesolve
from .errors import (
    AccuracyWarning,
    BadValueError,
    QuantumDynError,
    Status,
    StepLimitError,
    TooLargeError,
)
from .interop import to_qutip
from .measures.distances import fidelity, trace_distance
from .measures.entanglement import concurrence, entropy, mutual_information, negativity, purity
from .measures.factors import permute, ptrace
from .measures.moments import expect, variance
from .measures.phase_space import qfunc, wigner
from .named_states import bell, cat, ghz, spin_coherent, squeezed
from .operators.constant import Operator, asoperator
from .operators.driven import TimeOperator, exact_cut, plus_hc
from .operators.frames import RotatingFrame
from .operators.functions import commutator, expm, funm
from .operators.library import (
    create,
    destroy,
    eye,
    fdestroy,
    jmat,
    momentum,
    number,
    parity,
    position,
    projection,
    sigmam,
    sigmap,
    sigmax,
    sigmay,
    sigmaz,
)
from .operators.liouvillians import (
    Superoperator,
    assuperoperator,
    liouvillian,
    spost,
    spre,
    sprepost,
)
from .operators.tensor import embed, tensor
from .operators.unitaries import displace, squeeze
from .parallel.job import Job
from .parallel.sweep import sweep
from .parallel.swept import Swept
from .random_states import random_dm, random_ket, random_unitary
from .solvers.result import Result
from .states import Overlap, basis, coherent, ket2dm, thermal_dm, unit
from .stationary.correlations import correlation
from .stationary.decay import decay_modes
from .stationary.dressed import dressed
from .stationary.eigen import eigenstates
from .stationary.floquet import floquet
from .stationary.spectra import spectrum
from .stationary.steady import steadystate
from .trajectories.diffusive import smesolve, ssesolve
from .trajectories.filtering import filter_record
from .trajectories.montecarlo import jsmesolve, mcsolve

_kept_programs.keep_programs()

# These load on first use, which keeps importing quick.
_WORKFLOWS = ("circuits", "control", "grid", "mps", "noise", "performance", "plot", "verify")

if _typing.TYPE_CHECKING:
    from . import circuits, control, grid, mps, noise, performance, plot, verify
else:

    def __getattr__(name: str) -> _typing.Any:
        if name not in _WORKFLOWS:
            raise _hints.missing_attribute(f"module {__name__!r}", name, _hints.OF_THE_PACKAGE)
        return _importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


__all__ = [
    "AccuracyWarning",
    "BadValueError",
    "Job",
    "Operator",
    "Overlap",
    "QuantumDynError",
    "Result",
    "RotatingFrame",
    "Status",
    "StepLimitError",
    "Superoperator",
    "Swept",
    "TimeOperator",
    "TooLargeError",
    "asoperator",
    "assuperoperator",
    "basis",
    "baths",
    "bell",
    "brmesolve",
    "cat",
    "channels",
    "circuits",
    "coherent",
    "commutator",
    "concurrence",
    "control",
    "correlation",
    "create",
    "decay_modes",
    "destroy",
    "displace",
    "dressed",
    "eigenstates",
    "embed",
    "engine",
    "entropy",
    "exact_cut",
    "expect",
    "expm",
    "eye",
    "fdestroy",
    "fidelity",
    "filter_record",
    "floquet",
    "fmmesolve",
    "funm",
    "get_precision",
    "ghz",
    "grid",
    "heom_steadystate",
    "heomsolve",
    "jmat",
    "jsmesolve",
    "ket2dm",
    "liouvillian",
    "mcsolve",
    "mesolve",
    "methods",
    "models",
    "momentum",
    "mps",
    "mutual_information",
    "negativity",
    "noise",
    "number",
    "parity",
    "performance",
    "permute",
    "plot",
    "plus_hc",
    "position",
    "precision",
    "projection",
    "propagator",
    "ptrace",
    "purity",
    "qfunc",
    "random_dm",
    "random_ket",
    "random_unitary",
    "redfield",
    "results",
    "sesolve",
    "set_precision",
    "sigmam",
    "sigmap",
    "sigmax",
    "sigmay",
    "sigmaz",
    "signals",
    "smesolve",
    "spectrum",
    "spin_coherent",
    "spost",
    "spre",
    "sprepost",
    "squeeze",
    "squeezed",
    "ssesolve",
    "steadystate",
    "sweep",
    "tensor",
    "thermal_dm",
    "to_qutip",
    "trace_distance",
    "unit",
    "variance",
    "verify",
    "wigner",
]
