"""What the motion and the steady state of a hierarchy share: checks, statuses and messages."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..._arrays import (
    Numbers,
    all_finite,
    all_true,
    as_integer,
    is_traced,
    namespace,
    without_derivatives,
)
from ..._precision import is_double
from ..._pytree import Pytree
from ...baths.couplings import Coupling
from ...baths.custom import Exponentials
from ...baths.expansion import MOST_EXPONENTS, Expansion, on_host
from ...errors import BadValueError, Status, failure, has_failed, in_sequence, worse
from ...operators.driven import Term, TimeOperator
from ...operators.dropped import records_in
from ...operators.jumps import Jump
from ...signals import Constant, Signal
from ...signals.checks import positive
from ...solvers.arguments import terms_status, worst_failed
from ...solvers.truncation import Seen, Watch, judged, watch_for
from .equation import Truncation
from .motion import Run
from .search import DEEPEST, Finding, Limits

# The cost of a hierarchy grows too steeply for the default of the other solvers.
DEFAULT_TOL, SINGLE_TOL = 1e-4, 1e-3
# By default a search stops at this many auxiliary operators, however few levels they have.
_MOST_OPERATORS = 200_000

Exponents: TypeAlias = int | Sequence[int | None] | np.ndarray | Array | None


class Auxiliaries(eqx.Module):
    """The auxiliary operators ρ_n of a hierarchy, unscaled, as QuTiP has them.

    `error` does not cover them. Those of the deepest tiers are the least accurate.

    Attributes:
        operators: `(times, count, n, n)`, or for a steady state `(count, n, n)`. ρ itself is first.
        quanta: `(count, exponents)`, the n_k of each. The exponents run bath by bath.
        expansions: The `Expansion` of each bath.
    """

    operators: Array
    quanta: Array
    expansions: tuple[Expansion, ...]


def as_hierarchy_tol(tol: ArrayLike | None) -> tuple[Numbers, float]:
    """`tol`, and a concrete one to plan with."""
    default = DEFAULT_TOL if is_double() else SINGLE_TOL
    tol = positive(default if tol is None else tol, "tol")
    if is_traced(planned := on_host(tol)):
        return tol, default
    if not np.isfinite(planned):
        raise failure(Status.BAD_OPTION)
    return tol, float(planned)


def as_limits(levels: int, depth: int | None, most: int | None, elements: int) -> Limits:
    """By default a search stops at a stack of this many `elements`."""
    if depth is not None:
        depth = as_integer(depth, "depth", least=1, below=DEEPEST + 1)
    if most is None:
        return Limits(levels, depth, max(min(elements // levels**2, _MOST_OPERATORS), 100))
    return Limits(levels, depth, as_integer(most, "max_auxiliaries", least=1))


def as_exponents(exponents: Exponents, couplings: Sequence[Coupling]) -> list[int | None]:
    if is_traced(exponents):
        raise ValueError("`exponents` fixes the structure, so it must be concrete")
    each = np.asarray(exponents, object)
    if each.shape not in ((), (len(couplings),)):
        raise ValueError(
            f"`exponents` must be one number, or one for each of the {len(couplings)} baths, got "
            f"{exponents!r}"
        )
    return [
        None
        if count is None or isinstance(bath, Exponentials)
        else as_integer(count, "exponents", below=MOST_EXPONENTS + 1)
        for count, (_, bath) in zip(np.broadcast_to(each, len(couplings)), couplings, strict=True)
    ]


class Model(Pytree):
    H: TimeOperator
    jumps: tuple[Jump, ...]
    couplings: tuple[Coupling, ...]

    @property
    def operators(self) -> tuple[TimeOperator, ...]:
        return self.H, *(L for L, _ in self.jumps), *(A for A, _ in self.couplings)

    @property
    def dims(self) -> tuple[int, ...] | None:
        return next((A._dims for A in self.operators if A._dims), None)

    @property
    def is_constant(self) -> bool:
        signals = [signal for A in self.operators for signal, _ in A._terms]
        return not any(isinstance(x, Signal) for x in (*signals, *(rate for _, rate in self.jumps)))

    def require_checkable(self) -> None:
        """Refuse the approximations that a hierarchy cannot check."""
        if any(A._tags.axes for A in self.operators):
            raise ValueError(
                "a hierarchy cannot watch a grid. Keep the lowest eigenstates as a basis, or to go "
                "unwatched, pass matrices, as `np.asarray(H)`"
            )
        if records_in(self.operators):
            raise ValueError(
                "a bath may be resonant with what a `RotatingFrame` dropped, and a hierarchy "
                "cannot check that. Leave `cutoff` out, or to go unchecked, pass matrices"
            )

    def status(self, tol: Numbers) -> Numbers:
        """What is wrong with its numbers and with `tol`, if anything."""
        model, tol = on_host((self, tol))
        rates = [rate for _, rate in model.jumps]
        valid = [x.is_valid() if isinstance(x, Signal) else (x >= 0) & (x < np.inf) for x in rates]
        checks = {
            Status.BAD_RATE: all_true([*valid, *(bath.is_valid() for _, bath in model.couplings)]),
            Status.BAD_OPTION: (tol > 0) & (tol < np.inf),
        }
        of_terms = terms_status([term for A in model.operators for term in A._terms])
        return worse(of_terms, worst_failed(checks))

    def watch(self, duration: Numbers = math.inf) -> Watch | None:
        """A bath moves an oscillator as a signal of unknown strength on its operator would."""
        kicks = (Term(Constant(1.0), a) for A, _ in self.couplings for _, a in A._terms)
        return watch_for(TimeOperator((*self.H._terms, *kicks)), self.jumps, duration=duration)


def unless_refused(status: Numbers) -> Numbers:
    """Concrete inputs that are bad raise now, before anything is planned from them."""
    if not is_traced(status) and has_failed(status):
        raise hierarchy_failure(Status(int(status)), "")
    return status


class Labels(Pytree):
    dims: tuple[int, ...] | None = eqx.field(static=True)
    was_searched: bool = eqx.field(static=True)


class Found(NamedTuple):
    run: Run
    truncation: Truncation
    stats: dict[str, Numbers]


def found_in(finding: Finding) -> Found:
    xp = namespace(finding.depth_error, finding.bath_error)
    stats = {
        "depth": np.int32(finding.choice.depth),
        "exponents": np.array(finding.choice.level.counts, np.int32),
        "auxiliaries": np.int32(len(finding.truncation.hierarchy) - 1),
        "depth_error": xp.asarray(finding.depth_error),
        "bath_error": xp.asarray(finding.bath_error),
    }
    return Found(finding.run, finding.truncation, stats)


def judged_run(
    found: Found, tol: Numbers, watch: Watch | None, status: Numbers
) -> tuple[Numbers, Numbers, Seen | None, Numbers]:
    """The error, the status, what the watch saw, and a factor that is NaN after a failure."""
    (run, truncation, stats), xp = without_derivatives(found), namespace(found, status)
    error = run.error + stats["depth_error"] + stats["bath_error"]
    # A traced spectrum that is not finite shows in its coefficients.
    fits = [(own.rates, own.real, own.imag, own.remainder) for own in truncation.expansions]
    status = in_sequence(status, worst_failed({Status.BAD_RATE: all_finite(fits)}))
    # The steps aim far below `tol`, so it does not count if they missed their own aim.
    status = in_sequence(status, xp.where(has_failed(run.status), run.status, 0))
    status = worse(status, worst_failed({Status.INACCURATE: error <= tol}))
    seen = None
    if watch is not None:
        populations = abs(xp.diagonal(run.states, axis1=1, axis2=2))
        whole = xp.maximum(populations[0].sum(), xp.linalg.norm(run.states[0]))
        seen = watch.seen((populations @ watch.exits).max(0) / xp.where(whole > 0, whole, 1))
    mask = xp.where(has_failed(status), np.nan, 1.0)
    return error * mask, judged(status, seen), seen, mask


def auxiliaries(stack: Numbers, truncation: Truncation) -> Auxiliaries:
    quanta: Numbers = truncation.hierarchy.quanta.astype(np.int32)
    return Auxiliaries(stack, quanta, truncation.expansions)


def cure(stats: Mapping[str, Array | int], error: Array, was_searched: bool) -> str | None:
    """For the larger truncation error, or None if the truncations are not the cause."""
    of_depth, of_baths = (np.nan_to_num(stats[x]).max() for x in ("depth_error", "bath_error"))
    if of_depth + of_baths < np.nan_to_num(error).max() / 2:
        return None
    depth, counts = np.asarray(stats["depth"]).max(), np.asarray(stats["exponents"])
    name, value = "depth", f"{depth}"
    if of_baths > of_depth:
        name, value = "exponents", f"{counts.reshape(-1, counts.shape[-1])[0].tolist()}"
    if not was_searched:
        return (
            f"Most of it is from `{name}` = {value}: raise that. A plain call without `depth` and "
            "`exponents` finds both, and shows them in its `stats`"
        )
    sharp = " A step or a corner in a spectrum is slow to fit: round it off." * (name != "depth")
    return (
        f"Most of it is from `{name}` = {value}, and the hierarchy that `tol` needs is out of "
        f"reach.{sharp} Use a larger `tol`, a shorter time or a larger `max_auxiliaries`, or move "
        "a strongly coupled mode into the system"
    )


def hierarchy_failure(status: Status, where: str) -> Exception:
    if status == Status.BAD_RATE:
        cause = (
            "a bath's parameter or a rate is negative or not finite, or a spectrum is not finite. "
            "A cutoff, a width and a frequency must be positive"
        )
    elif status == Status.NOT_FINITE:
        cause = (
            "a NaN or an infinity arose on the way. Check that every signal is finite over all of "
            "`times`. A hierarchy that is cut too early can also be unstable: raise `depth`"
        )
    else:
        return failure(status, where)
    return BadValueError(f"{where}{cause}.", status)
