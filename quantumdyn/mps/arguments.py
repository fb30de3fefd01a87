"""Check and convert the arguments that `evolve` and `ground_state` share."""

from typing import Any, NamedTuple

from .._arrays import Numbers, as_integer
from .._precision import is_double
from ..operators.driven import as_time_operator
from ..signals import Signal
from ..signals.checks import positive
from .distant_terms import guarded
from .state import MPS, full_bond
from .terms import Terms, as_local_terms, require_dims


class Hamiltonian(NamedTuple):
    """H(t) = Σₖ signals[k](t) · terms[k], where a signal of None is a constant 1."""

    signals: tuple[Signal | None, ...]
    terms: tuple[Terms, ...]


def as_hamiltonian(H: Any, dims: tuple[int, ...]) -> Hamiltonian:
    """Expand H in terms on one site and on two neighbours, and refuse any others."""
    H = as_time_operator(H, "H")
    require_dims(H, dims, "H", local=True)
    signals, operators = zip(*H._terms, strict=True)
    return Hamiltonian(signals, tuple(guarded(*as_local_terms(A, dims, "H")) for A in operators))


def as_bond(max_bond: Any, state: MPS) -> int:
    """Return `max_bond`, but no more than the bond dimension that holds any state of the chain."""
    return min(as_integer(max_bond, "max_bond", least=1), full_bond(state.dims))


def as_tol(tol: Any) -> Numbers:
    default = 1e-4 if is_double() else 1e-2
    return positive(default if tol is None else tol, "tol")


def as_max_steps(max_steps: Any) -> int:
    return as_integer(max_steps, "max_steps", least=1, below=2**24)
