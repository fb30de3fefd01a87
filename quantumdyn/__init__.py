"""Differentiable quantum dynamics on JAX, with a known error."""

from . import circuits, control, grid, methods, mps, performance, signals, verify
from ._precision import get_precision, precision, set_precision
from ._version import __version__ as __version__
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
from .operators.driven import TimeOperator, plus_hc
from .operators.frames import RotatingFrame
from .operators.library import (
    create,
    destroy,
    eye,
    jmat,
    momentum,
    number,
    position,
    projection,
    sigmam,
    sigmap,
    sigmax,
    sigmay,
    sigmaz,
)
from .operators.tensor import embed, tensor
from .parallel.job import Job
from .parallel.sweep import sweep
from .parallel.swept import Swept
from .phase_space import wigner
from .solvers.correlations import correlation, spectrum
from .solvers.diffusive import smesolve
from .solvers.eigen import eigenstates
from .solvers.filtering import filter_record
from .solvers.floquet import floquet
from .solvers.lindblad import mesolve
from .solvers.montecarlo import mcsolve
from .solvers.propagators import propagator
from .solvers.result import Result
from .solvers.schrodinger import sesolve
from .solvers.steady import steadystate
from .states import Overlap, basis, coherent, ket2dm, thermal_dm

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
    "Swept",
    "TimeOperator",
    "TooLargeError",
    "asoperator",
    "basis",
    "circuits",
    "coherent",
    "control",
    "correlation",
    "create",
    "destroy",
    "eigenstates",
    "embed",
    "entropy",
    "expect",
    "eye",
    "fidelity",
    "filter_record",
    "floquet",
    "get_precision",
    "grid",
    "jmat",
    "ket2dm",
    "mcsolve",
    "mesolve",
    "methods",
    "momentum",
    "mps",
    "number",
    "performance",
    "plus_hc",
    "position",
    "precision",
    "projection",
    "propagator",
    "ptrace",
    "purity",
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
    "steadystate",
    "sweep",
    "tensor",
    "thermal_dm",
    "trace_distance",
    "verify",
    "wigner",
]
