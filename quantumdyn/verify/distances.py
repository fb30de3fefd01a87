"""How far apart two discretisations' answers are."""

from typing import Any

import numpy as np

from .._arrays import as_numbers
from ..solvers.result import Result
from .outputs import (
    gaps,
    joined,
    largest_finite,
    named_outputs,
    save_times,
    saved_states,
    state_distances,
    vanishing,
)


class Distances:
    """The largest relative difference among the outputs that can be compared.

    An array is measured against its size in the first comparison, which should be the finest.

    Attributes:
        skipped: The names of the outputs that changed shape, or are zero to rounding.
    """

    def __init__(self) -> None:
        self.skipped: set[str] = set()
        self._zeros: dict[str, list[str]] = {}
        self._scales: dict[str, float] = {}

    def __call__(self, values: Any, finer: Any) -> float:
        if isinstance(finer, list | tuple) and not isinstance(values, list | tuple):
            finer = as_numbers(finer, "reference")
        if isinstance(values, Result) and not isinstance(finer, Result):
            return _from_states(values, as_numbers(finer, "reference"))
        ours, theirs = named_outputs(values), named_outputs(finer)
        if ours.keys() != theirs.keys():
            raise ValueError(f"the outputs must match, got {list(ours)} and {list(theirs)}")
        found = _largest([self._of(name, a, theirs[name]) for name, a in ours.items()])
        if found is None:
            raise ValueError(
                "`fn` returns nothing that keeps its shape from one setting to the next, or has "
                "that of `reference`. Add `observables`, or return the numbers that matter"
            )
        return found

    def _of(self, name: str, a: Any, b: Any) -> float | None:
        if not isinstance(a, Result):
            return self._of_arrays(name, a, b)
        if not isinstance(b, Result):
            return _from_states(a, np.asarray(b))
        found: list[float | None] = []
        if (states := _common_states(a, b)) is None:
            self.skipped.add(joined(name, "states"))
        else:
            found.append(float(state_distances(*states, b).max()))
        if states is None or a.states is None or b.states is None:
            zeros = self._zeros.setdefault(name, vanishing(b, name))
            self.skipped.update(zeros)
            for key in [key for key in a.expect if key in b.expect]:
                if (label := joined(name, f"expect.{key}")) not in zeros:
                    found.append(self._of_arrays(label, a.expect[key], b.expect[key]))
        return _largest(found)

    def _of_arrays(self, name: str, a: Any, b: Any) -> float | None:
        if np.shape(a) != np.shape(b):
            self.skipped.add(name)
            return None
        scale = self._scales.setdefault(name, largest_finite(b) or 1.0)
        return float(gaps(a, b).max(initial=0)) / scale


def _largest(found: list[float | None]) -> float | None:
    known = [x for x in found if x is not None]
    return float(np.max(known)) if known else None


def _from_states(result: Result, exact: np.ndarray) -> float:
    _, states = saved_states(result)
    if exact.shape == result.final.shape:
        states = states[:, -1:]
    elif result.states is None or exact.shape != result.states.shape:
        raise ValueError(
            f"`reference` must have the shape of the final state, {result.final.shape}, or of all "
            f"the states, got {exact.shape}"
        )
    return float(state_distances(states, exact.reshape(states.shape), result).max())


def _common_states(a: Result, b: Result) -> tuple[np.ndarray, np.ndarray] | None:
    """Both results' states in one space, or None if there is no telling how."""
    times, others = save_times(a), save_times(b)
    if times.shape != others.shape or np.abs(times - others).max() > 1e-6 * np.abs(times).max():
        raise ValueError("the results to compare must have the same `times`")
    (_, x), (_, y) = saved_states(a), saved_states(b)
    x, y = (x, y) if x.shape[1] == y.shape[1] else (x[:, -1:], y[:, -1:])
    if x.shape == y.shape:
        return x, y
    on_grid, dense = "momentum_edge" in a.stats, a._kind == "density"
    if on_grid or not a._dims or len(a._dims) != len(b._dims or ()):
        return None
    if a._kind == "channel" or (not dense and x.shape[3] != y.shape[3]):
        return None
    whole = np.maximum(a._dims, b._dims or ())

    def padded(states: np.ndarray, dims: Any) -> np.ndarray:
        shape, goal = (*dims, *(dims if dense else states.shape[3:])), (*whole, *whole)
        widths = [(0, goal[i] - n if dense or i < len(dims) else 0) for i, n in enumerate(shape)]
        grown = np.pad(states.reshape(*states.shape[:2], *shape), [(0, 0), (0, 0), *widths])
        return grown.reshape(*states.shape[:2], whole.prod(), -1)

    return padded(x, a._dims), padded(y, b._dims)
