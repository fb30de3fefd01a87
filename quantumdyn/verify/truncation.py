"""Check whether a Fock space was cut too low."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import as_integer
from .._reports import Table, Verdict, positive_number, require_values
from ..operators.constant import as_dims
from ..parallel.swept import Swept
from ..solvers.result import Outcome, Result
from ..states import state_array
from ..stationary.steady import SteadyState
from ..trajectories.ensembles import Ensemble
from .outputs import ratio, save_times, saved_states

# Below this share of the limit, a level counts as empty.
_EMPTY = 1e-3
_FEWEST_TIMES = 5


@dataclass(frozen=True)
class Cut:
    """The largest `population` seen in the `top` levels of one `mode`, and where it was seen."""

    mode: int
    levels: int
    top: int
    population: float
    time: float | None
    member: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class TruncationCheck(Verdict):
    """What `truncation_check` found.

    Attributes:
        ok: Whether the top levels of every mode stayed within `limit`.
        limit: The population that the top of a mode may hold.
        population: The largest population at the top of any mode.
        modes: For each `mode` that was checked, its `levels`, the largest `population` in the `top`
            ones, and the `time` and the `member` at which that was seen.
        times_checked: The number of times at which there was a state to look at.
        notes: Remarks on the findings, in words.
    """

    ok: bool
    limit: float
    population: float
    modes: list[Cut]
    times_checked: int
    notes: list[str]

    def _blocks(self) -> list[str | Table]:
        found = f"the top levels hold up to {self.population:.1e}"
        low = " and ".join(str(c.mode) for c in self.modes if c.population > self.limit)
        if self.ok:
            conclusion = f"The cut is high enough: {found}, within {self.limit:.1e}."
        elif np.isnan(self.population):
            conclusion = "The cut cannot be checked: a state is not finite."
        else:
            conclusion = (
                f"The cut is too low: {found}, more than {self.limit:.1e}. Give mode {low} more "
                "levels."
            )
        rows = [
            (c.mode, c.levels, c.top, c.population, c.time, c.member or None) for c in self.modes
        ]
        header = ("mode", "levels", "top levels", "their population", "at time", "in member")
        return [conclusion, Table(header, rows), *self.notes]


def truncation_check(
    result: Any,
    *,
    dims: int | Sequence[int] | None = None,
    modes: int | Sequence[int] | None = None,
    limit: Any = 1e-6,
) -> TruncationCheck:
    """Look for population in the highest levels of each truncated mode, in every saved state.

    Solvers flag a share of 1e-3 by themselves. This is the stricter check, and it takes any mode.

    The top of a mode is an eighth of its levels, and at least two from four levels on. It is wider
    if the state fills only every third level, or the like.

    Args:
        result: That of a solver that returns states, a sweep of such, or one ket or matrix.
        dims: The sizes of the tensor factors. A `Result` takes them from `H`.
        modes: The factors that are truncated. The default is all with more than two levels.
        limit: The population that the top of a mode may hold.

    Examples:
        >>> a = qd.destroy(10)
        >>> result = qd.sesolve(a + a.dag(), qd.basis(10, 0), [0, 1.2])
        >>> print(result.ok, qd.verify.truncation_check(result).ok)
        True False
    """
    require_values(result, "truncation_check")
    limit = positive_number(limit, "limit")
    result = result.values if isinstance(result, Swept) else result
    times, populations = _populations(result)
    sizes = _sizes(result, dims, populations.shape[-2])
    totals = populations.sum(-2, keepdims=True)
    # With loss, what matters is the share of the initial norm.
    shares = ratio(populations, np.maximum(totals, totals[..., :1, :, :]))
    shares = np.where(np.isfinite(totals), shares, np.nan)
    shares = np.moveaxis(shares, -1, -2).reshape(*shares.shape[:-2], -1, *sizes)

    cuts = []
    for mode in _modes(result, modes, sizes):
        others = tuple(i - len(sizes) for i in range(len(sizes)) if i != mode)
        levels = shares.sum(others)
        top = _top(levels.reshape(-1, sizes[mode]), limit)
        seen = levels[..., -top:].sum(-1).max(-1)
        *member, moment = map(int, np.unravel_index(np.argmax(seen), seen.shape))
        when = None if times is None else float(times[moment])
        cuts.append(Cut(mode, sizes[mode], top, float(seen.max()), when, tuple(member)))
    worst, times_checked = float(np.max([cut.population for cut in cuts])), populations.shape[-3]
    notes = []
    if times is not None and times_checked < _FEWEST_TIMES and worst <= limit:
        notes.append(
            f"Only {times_checked} states were saved, and the top may have been reached "
            "in between. Save more of them, or use `convergence_study` in the number of levels."
        )
    return TruncationCheck(worst <= limit, limit, worst, cuts, times_checked, notes)


def _populations(x: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """The times, if any, and the `(*members, times, levels, columns)` populations."""
    times = None
    if isinstance(x, Result) and x._kind != "channel":
        times, states = saved_states(x)
        states, are_kets = states.reshape(*np.shape(x.status), *states.shape[1:]), x._kind == "kets"
    elif isinstance(x, Ensemble):
        # The mean over the trajectories, in which a rare one counts for little.
        are_kets, axis = np.ndim(x.final) == np.ndim(x.status) + 2, np.ndim(x.status)
        kept = np.expand_dims(x.final, axis + 1) if x.states is None else np.asarray(x.states)
        each = np.abs(kept) ** 2 if are_kets else np.abs(np.diagonal(kept, 0, -2, -1))
        return save_times(x)[-each.shape[-2] :], each.mean(axis)[..., None]
    elif isinstance(x, SteadyState):
        states, are_kets = np.asarray(x.state)[..., None, :, :], False
    elif isinstance(x, Outcome | dict):
        raise ValueError(
            "`result` must be one result that holds kets or density matrices, got "
            f"{'a channel' if isinstance(x, Result) else type(x).__name__}. Pass a state instead"
        )
    else:
        state = state_array(x, "result")
        are_kets = state.shape != (len(state), len(state))
        states = state.reshape(1, len(state), -1)
    if are_kets:
        return times, np.abs(states) ** 2
    return times, np.abs(np.diagonal(states, 0, -2, -1))[..., None]


def _sizes(result: Any, dims: Any, levels: int) -> tuple[int, ...]:
    sizes = getattr(result, "_dims", None) if dims is None else as_dims(dims)
    if sizes is None:
        raise ValueError(
            f"`dims` must give the sizes of the tensor factors, which are not known here. For a "
            f"single mode, pass `dims={levels}`"
        )
    if math.prod(sizes) != levels:
        raise ValueError(f"`dims` must multiply to {levels}, got {sizes}")
    return sizes


def _modes(result: Any, modes: Any, sizes: tuple[int, ...]) -> list[int]:
    if modes is None and "momentum_edge" in getattr(result, "stats", {}):
        raise ValueError(
            "this result is on a grid, whose edges the solver has watched. List any other "
            f"truncated factors of {sizes} in `modes`"
        )
    if modes is None:
        modes = [i for i, size in enumerate(sizes) if size > 2]
    listed = [modes] if np.ndim(modes) == 0 else modes
    if len(listed) == 0:
        raise ValueError(f"`modes` must list the truncated factors of {sizes}, and there are none")
    return [as_integer(mode, "modes", below=len(sizes)) for mode in listed]


def _top(populations: np.ndarray, limit: float) -> int:
    """How many levels make the top, given `(states, levels)` populations."""
    levels = populations.shape[1]
    least = max(levels // 8, 2 if levels >= 4 else 1)
    filled = np.flatnonzero((populations > _EMPTY * limit).any(0))
    stride = int(np.gcd.reduce(np.diff(filled))) if len(filled) > 1 else 1
    return max(least, stride)
