"""What the results of a hierarchy share: the checks of their options, `stats` and messages."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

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
from ...baths.couplings import Coupling
from ...baths.custom import Exponentials
from ...baths.expansion import MOST_EXPONENTS, Expansion, on_host
from ...errors import BadValueError, Status, failure, worse
from ...operators.driven import Term, TimeOperator
from ...operators.dropped import records_in
from ...operators.jumps import Jump
from ...signals import Constant
from ...signals.checks import positive
from ...solvers.arguments import terms_status, worst_failed
from ...solvers.truncation import Seen, Watch, watch_for
from .equation import Truncation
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


def require_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"`{name}` must be True or False, got {flag!r}")


def require_checkable(
    H: TimeOperator, jumps: Sequence[Jump], couplings: Sequence[Coupling]
) -> None:
    """Refuse the approximations in a model that a hierarchy cannot check."""
    coupled = [A for A, _ in couplings]
    if any(x._tags.axes for x in (H, *coupled, *(L for L, _ in jumps))):
        raise ValueError(
            "a hierarchy cannot watch a grid. Keep the lowest eigenstates as a basis, or to go "
            "unwatched, pass matrices, as `np.asarray(H)`"
        )
    if records_in((H, tuple(jumps), tuple(coupled))):
        raise ValueError(
            "a bath may be resonant with what a `RotatingFrame` dropped, and a hierarchy cannot "
            "check that. Leave `cutoff` out, or to go unchecked, pass matrices, as `np.asarray(H)`"
        )


def status_of_model(
    H: TimeOperator, jumps: Sequence[Jump], couplings: Sequence[Coupling]
) -> Numbers:
    operators = (H, *(L for L, _ in jumps), *(A for A, _ in couplings))
    rates = [on_host(rate) for _, rate in jumps if hasattr(rate, "dtype")]
    valid = [*(bath.is_valid() for _, bath in couplings), *((x >= 0) & (x < np.inf) for x in rates)]
    of_terms = terms_status([term for x in operators for term in x._terms])
    return worse(of_terms, worst_failed({Status.BAD_RATE: all_true(valid)}))


def status_of_fits(truncation: Truncation) -> Numbers:
    """A traced spectrum that is not finite shows in its coefficients."""
    numbers = [(own.rates, own.real, own.imag, own.remainder) for own in truncation.expansions]
    return worst_failed({Status.BAD_RATE: all_finite(without_derivatives(numbers))})


def watch_of(
    H: TimeOperator,
    jumps: Sequence[Jump],
    couplings: Sequence[Coupling],
    duration: Numbers = math.inf,
) -> Watch | None:
    """A bath moves an oscillator as a signal of unknown strength on its coupling operator would."""
    kicks = (Term(Constant(1.0), a) for A, _ in couplings for _, a in A._terms)
    return watch_for(TimeOperator((*H._terms, *kicks)), jumps, duration=duration)


def seen_in(watch: Watch | None, states: Numbers) -> Seen | None:
    """The peaks of the watch over `(times, n, n)` states."""
    if watch is None:
        return None
    states = without_derivatives(states)
    xp = namespace(states, watch)
    populations = abs(xp.diagonal(states, axis1=1, axis2=2))
    whole = xp.maximum(populations[0].sum(), xp.linalg.norm(states[0]))
    return watch.seen((populations @ watch.exits).max(0) / xp.where(whole > 0, whole, 1))


def stats_of(finding: Finding) -> dict[str, Numbers]:
    xp = namespace(finding.depth_error, finding.bath_error)
    return {
        "depth": np.int32(finding.choice.depth),
        "exponents": np.array(finding.choice.level.counts, np.int32),
        "auxiliaries": np.int32(len(finding.truncation.hierarchy) - 1),
        "depth_error": xp.asarray(finding.depth_error),
        "bath_error": xp.asarray(finding.bath_error),
    }


def cure(stats: Mapping[str, Array | int], error: Array, was_searched: bool) -> str | None:
    """For the larger truncation error, or None if the truncations are not the cause."""
    of_depth, of_baths = (np.nan_to_num(stats[x]).max() for x in ("depth_error", "bath_error"))
    if of_depth + of_baths < np.nan_to_num(error).max() / 2:
        return None
    depth, counts = np.max(stats["depth"]), np.asarray(stats["exponents"])
    name, value = "depth", f"{depth}"
    if of_baths > of_depth:
        name, value = "exponents", f"{counts.reshape(-1, counts.shape[-1])[0].tolist()}"
    if not was_searched:
        return (
            f"Most of it is from `{name}` = {value}: raise that. A plain call without `depth` and "
            "`exponents` finds both, and shows them in its `stats`"
        )
    sharp = " A spectrum with a step has no accurate expansion: round it off." * (name != "depth")
    return (
        f"Most of it is from `{name}` = {value}, and the hierarchy that `tol` needs is out of "
        f"reach.{sharp} Use a larger `tol`, a shorter time or a larger `max_auxiliaries`, or move a "
        "strongly coupled mode into the system"
    )


def hierarchy_failure(status: Status, where: str) -> Exception:
    if status == Status.BAD_RATE:
        cause = (
            "a bath's parameter or a rate is negative or not finite, or a spectrum is not finite. A "
            "cutoff, a width and a frequency must be positive"
        )
    elif status == Status.NOT_FINITE:
        cause = (
            "a NaN or an infinity arose on the way. Check that every signal is finite over all of "
            "`times`. A hierarchy that is cut too early can also be unstable: raise `depth`"
        )
    else:
        return failure(status, where)
    return BadValueError(f"{where}{cause}.", status)
