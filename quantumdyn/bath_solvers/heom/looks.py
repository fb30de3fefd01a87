"""The times at which a run of a hierarchy is looked at, which need not be those that are saved.

Few save times get more between them, since two runs may agree at one time by chance. Many get
fewer, since every look ends a step. Under a constant model ρ(t) is analytic, so it is then found at
Chebyshev's points and interpolated, and the last coefficients of that series give its error.
"""

import numpy as np

from ..._arrays import Numbers, namespace
from ...engines.xla.problem import replace
from ...solvers.arguments import Options
from .motion import Run

_FEWEST_LOOKS, _LOOKS_IN_A_SEARCH = 24, 64
# Interpolation pays if there are this many save times for each point.
_SAVES_FOR_A_POINT = 3
# Its matrices are dense, so it takes no more points than this.
_MOST_POINTS = 1024


def parts_of_an_interval(times: int) -> int:
    """Into how many `more_looks` divides each, given the number of save times."""
    return -(-_FEWEST_LOOKS // max(times - 1, 1))


def more_looks(times: Numbers) -> Numbers:
    xp, parts = namespace(times), parts_of_an_interval(len(times))
    inner = times[:-1, None] + xp.diff(times)[:, None] * (np.arange(parts) / parts)
    return xp.concatenate([inner.ravel(), times[-1:]])


def fewer_looks(options: Options) -> Options:
    """For a search. They are denser at the start, and so in step with no period."""
    count = len(options.times)
    if count <= 2 * _LOOKS_IN_A_SEARCH:
        return options
    places = np.round((count - 1) * np.linspace(0, 1, _LOOKS_IN_A_SEARCH) ** 1.5).astype(int)
    return replace(options, times=options.times[np.unique(places)])


def degrees_to_try(times: np.ndarray, frequency: float) -> list[int]:
    """Of the interpolation. A tone needs a degree above half of the phase that it turns through."""
    duration = times[-1] - times[0]
    least = 0.7 * frequency * duration + 48
    degrees = [int(least * 1.6**i) for i in range(3)] if duration > 0 else []
    return [own for own in degrees if own <= min(len(times) / _SAVES_FOR_A_POINT, _MOST_POINTS)]


def at_chebyshev_points(options: Options, degree: int) -> Options:
    first, last = options.times[[0, -1]]
    shares = np.sin(np.linspace(0, np.pi / 2, degree + 1)) ** 2
    return replace(options, times=first + (last - first) * shares)


def _to_series(degree: int) -> np.ndarray:
    """The cosine transform, from the values at those points to the coefficients of cos kθ."""
    k = np.arange(degree + 1)
    halved = np.where(k % degree == 0, 0.5, 1)
    return 2 / degree * np.outer(halved, halved) * np.cos(np.outer(k, k) * np.pi / degree)


def interpolation_error(run: Run) -> float:
    """Twice the last fifth of the series, relative to the initial norm. The run is concrete."""
    values, degree = run.states.reshape(len(run.states), -1), len(run.states) - 1
    tail = np.linalg.norm(_to_series(degree)[-degree // 5 :] @ values, axis=1).sum()
    return float(2 * tail / (np.linalg.norm(values[0]) or 1))


def interpolated(run: Run, times: np.ndarray, error: float) -> Run:
    """A run at Chebyshev's points, taken to these times between the same ends."""
    count, *shape = run.states.shape
    series = _to_series(count - 1) @ run.states.reshape(count, -1)
    angles = 2 * np.arcsin(np.sqrt((times - times[0]) / (times[-1] - times[0])))
    chunks = np.array_split(angles, len(angles) // _MOST_POINTS + 1)
    values = [np.cos(np.outer(chunk, np.arange(count))) @ series for chunk in chunks]
    states = namespace(series).concatenate(values).reshape(len(times), *shape)
    return replace(run, states=states, error=run.error + error)
