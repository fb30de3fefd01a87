"""The types of what solvers and jobs return, beside `qd.Result` and `qd.Swept`.

They are for annotations and `isinstance`. Only the solvers build them.
"""

from .bath_solvers.heom import Auxiliaries, HierarchyResult, HierarchySteadyState
from .bath_solvers.markov_results import MarkovResult
from .parallel.summary import JobSummary
from .solvers.result import Outcome
from .stationary.correlations import Correlation
from .stationary.decay import DecayModes
from .stationary.dressed import Dressed
from .stationary.eigen import Eigenstates
from .stationary.floquet import Floquet
from .stationary.periodic import PeriodicSteadyState
from .stationary.spectra import Spectrum
from .stationary.steady import SteadyState
from .trajectories.diffusive import DiffusiveTrajectories
from .trajectories.filtering import Filtered
from .trajectories.montecarlo import JumpTrajectories

__all__ = [
    "Auxiliaries",
    "Correlation",
    "DecayModes",
    "DiffusiveTrajectories",
    "Dressed",
    "Eigenstates",
    "Filtered",
    "Floquet",
    "HierarchyResult",
    "HierarchySteadyState",
    "JobSummary",
    "JumpTrajectories",
    "MarkovResult",
    "Outcome",
    "PeriodicSteadyState",
    "Spectrum",
    "SteadyState",
]
