"""The types of what solvers and jobs return, beside `qd.Result` and `qd.Swept`.

They are for annotations and `isinstance`. Only the solvers build them.
"""

from .parallel.summary import JobSummary
from .solvers.correlations import Correlation
from .solvers.diffusive import DiffusiveTrajectories
from .solvers.eigen import Eigenstates
from .solvers.filtering import Filtered
from .solvers.floquet import Floquet
from .solvers.montecarlo import JumpTrajectories
from .solvers.result import Outcome
from .solvers.spectra import Spectrum
from .solvers.steady import SteadyState

__all__ = [
    "Correlation",
    "DiffusiveTrajectories",
    "Eigenstates",
    "Filtered",
    "Floquet",
    "JobSummary",
    "JumpTrajectories",
    "Outcome",
    "Spectrum",
    "SteadyState",
]
