"""The hierarchical equations of motion, which are exact for baths of oscillators.

`equation.py` states them, on the auxiliary operators of `indices.py`, and `motion.py` runs them
to the times of `looks.py`. `scales.py`, `levels.py` and `search.py` choose the truncations and
measure their errors. `evolution.py` and `steady.py` are the solvers, and share `outcomes.py`.
"""

from .evolution import HierarchyResult, heomsolve
from .outcomes import Auxiliaries
from .steady import HierarchySteadyState, heom_steadystate

__all__ = [
    "Auxiliaries",
    "HierarchyResult",
    "HierarchySteadyState",
    "heom_steadystate",
    "heomsolve",
]
