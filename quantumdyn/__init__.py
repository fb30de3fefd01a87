"""Differentiable quantum dynamics on JAX, with a known error."""

import importlib as _importlib
import typing as _typing

from . import _kept_programs, baths, channels, methods, results, signals
from ._precision import get_precision, precision, set_precision
from ._version import __version__ as __version__
from .bath_solvers.floquet_markov import fmmesolve
from .bath_solvers.heom import heomsolve
from .bath_solvers.redfield import brmesolve, redfield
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
from .measures import entropy, expect, fidelity, ptrace, purity, trace_distance
from .operators.constant import Operator, asoperator
from .operators.driven import TimeOperator, exact_cut, plus_hc
from .operators.frames import RotatingFrame
from .operators.library import (
    create,
    destroy,
    eye,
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
from .phase_space import wigner
from .solvers.result import Result
from .states import Overlap, basis, coherent, ket2dm, thermal_dm
from .stationary.correlations import correlation
from .stationary.decay import decay_modes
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
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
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
    "brmesolve",
    "channels",
    "circuits",
    "coherent",
    "control",
    "correlation",
    "create",
    "decay_modes",
    "destroy",
    "displace",
    "eigenstates",
    "embed",
    "engine",
    "entropy",
    "exact_cut",
    "expect",
    "eye",
    "fidelity",
    "filter_record",
    "floquet",
    "fmmesolve",
    "get_precision",
    "grid",
    "heomsolve",
    "jmat",
    "jsmesolve",
    "ket2dm",
    "liouvillian",
    "mcsolve",
    "mesolve",
    "methods",
    "momentum",
    "mps",
    "noise",
    "number",
    "parity",
    "performance",
    "plot",
    "plus_hc",
    "position",
    "precision",
    "projection",
    "propagator",
    "ptrace",
    "purity",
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
    "spost",
    "spre",
    "sprepost",
    "squeeze",
    "ssesolve",
    "steadystate",
    "sweep",
    "tensor",
    "thermal_dm",
    "trace_distance",
    "verify",
    "wigner",
]
