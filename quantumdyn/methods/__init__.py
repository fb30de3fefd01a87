"""How a step is taken. Pass one as `method=`, or let the solver choose."""

from .base import Method
from .chebyshev import Chebyshev
from .commutator_free import CommutatorFree4, CommutatorFree6
from .exponential import Exponential
from .krylov import Arnoldi, Lanczos
from .magnus import Magnus4, Magnus6
from .mixed import MixedPrecision
from .splitting import Split2, Split4, Split6, SplitOrChebyshev
from .step import Attempt
from .taylor import Taylor

__all__ = [
    "Arnoldi",
    "Attempt",
    "Chebyshev",
    "CommutatorFree4",
    "CommutatorFree6",
    "Exponential",
    "Lanczos",
    "Magnus4",
    "Magnus6",
    "Method",
    "MixedPrecision",
    "Split2",
    "Split4",
    "Split6",
    "SplitOrChebyshev",
    "Taylor",
]
