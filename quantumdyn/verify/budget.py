"""What a phase error allows, in energy accuracy and in time."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import fresh
from .._precision import precision
from .._programs import bounded_jit
from .._reports import Report, Table, positive_number, require_values
from ..engines.xla.sampling import sampled
from ..operators import structure
from ..operators.constant import Operator
from ..operators.driven import as_moving
from ..signals import Signal

_ROUNDOFFS = {"single": 2.0**-24, "double": 2.0**-53}
# The error of a difference of levels, in roundings of their range. A typical value, not a bound.
_ROUNDINGS = 0.7
_LARGEST_DIAGONALISED = 512
_SAMPLES, _MOST_PAIRED = 8192, 24
# The number of steps so far, and the times at which they end.
_Steps = tuple[jax.Array, jax.Array]


@dataclass(frozen=True, repr=False)
class PhaseBudget(Report):
    """What `phase_budget` found. An entry is None if it needs `H` or `time` and that was left out.

    Attributes:
        phase_error: The acceptable error of a relative phase, in radians.
        time: The length of the run.
        energy_accuracy: How well differences of levels must be known: `phase_error` / `time`.
        spread: The range of the levels of `H`; under a drive, its mean over the time.
        energy_error: For `"single"` and `"double"`, the likely error of a difference of levels.
        expected_phase_error: For each precision, the likely error of a relative phase at `time`.
        longest_time: For each precision, when that error reaches `phase_error`.
    """

    phase_error: float
    time: float | None
    energy_accuracy: float | None
    spread: float | None
    energy_error: dict[str, float] | None
    expected_phase_error: dict[str, float] | None
    longest_time: dict[str, float] | None

    def _blocks(self) -> list[str | Table]:
        demand = f"A phase error of {self.phase_error:.3g} rad"
        if self.energy_accuracy is not None:
            demand += (
                f" at t = {self.time:.3g} needs level differences to {self.energy_accuracy:.1e}"
            )
        if self.energy_error is None or self.longest_time is None:
            return [f"{demand}."]
        expected, longest = self.expected_phase_error or {}, self.longest_time
        if self.time is None:
            conclusion = (
                f"{demand} is reached near t = {longest['single']:.1e} in single precision."
            )
        else:
            enough = [name for name, end in longest.items() if end >= self.time]
            verdict = (
                f"{enough[0]} precision is enough" if enough else "neither precision is enough"
            )
            conclusion = f"{demand}: {verdict}."
        rows = [
            (name, x, expected.get(name), longest[name]) for name, x in self.energy_error.items()
        ]
        return [
            conclusion,
            Table(("precision", "energy error", "phase error", "longest time"), rows),
            f"The levels span {self.spread:.3g}. These are typical values, to a factor of ten, and "
            "`result.error` is the bound. If H is traced, a common energy counts too.",
        ]


def phase_budget(H: Any = None, *, time: Any = None, phase_error: Any = 1e-3) -> PhaseBudget:
    """The energy accuracy that a phase error demands, and how long each precision can meet it.

    An error δE in a difference of levels becomes a phase error δE·t. A shift that all levels share
    is only a global phase, and does not count.

    Args:
        H: The Hamiltonian. Without it, there is only the demand.
        time: The length of the run. A driven `H` needs it, and is taken from 0 to there.
        phase_error: The error of a relative phase that is acceptable, in radians.

    Examples:
        >>> budget = qd.verify.phase_budget(5.0 * qd.sigmaz(), time=1e6, phase_error=0.01)
        >>> budget.energy_accuracy, budget.longest_time["single"] < 1e6
        (1e-08, True)
    """
    require_values((H, jnp.zeros(())), "phase_budget")
    if H is None and time is None:
        raise ValueError("`phase_budget` needs `H`, `time`, or both")
    allowed = positive_number(phase_error, "phase_error")
    time = None if time is None else positive_number(time, "time")
    accuracy = None if time is None else allowed / time
    if H is None:
        return PhaseBudget(allowed, time, accuracy, None, None, None, None)

    terms = as_moving(H, "H")._terms
    if time is None and any(signal is not None for signal, _ in terms):
        raise ValueError("`time` must be given for a driven `H`, to tell how strong the drive is")
    spread = sum(_spread(signal, a, time or 0.0) for signal, a in terms)
    if not np.isfinite(spread):
        raise ValueError("`H` must be finite, but it holds a NaN or an infinity")
    errors = {name: _ROUNDINGS * roundoff * spread for name, roundoff in _ROUNDOFFS.items()}
    expected = None if time is None else {name: x * time for name, x in errors.items()}
    longest = {name: allowed / x if x else np.inf for name, x in errors.items()}
    return PhaseBudget(allowed, time, accuracy, spread, errors, expected, longest)


def _spread(signal: Signal | None, a: Operator, time: float) -> float:
    """The range of a term's levels, on average over the time."""
    if signal is None:
        return _range(a)
    if not signal.is_field:
        return _range(a) * _mean(signal, jnp.abs, time)
    return _mean(signal, jnp.ptp, time) + _range(a) * _mean(signal, lambda x: abs(x).max(), time)


def _range(a: Operator) -> float:
    """Exact for a small Hermitian operator, and otherwise a bound."""
    with precision("double"):
        if a.hermitian and a.shape[0] <= _LARGEST_DIAGONALISED:
            matrix = np.asarray(a)
            return (
                float(np.ptp(np.linalg.eigvalsh(matrix))) if np.isfinite(matrix).all() else np.nan
            )
        return 2 * float(_centred_bound(fresh(a._fused())))


@bounded_jit
def _centred_bound(a: Operator) -> jax.Array:
    return structure.centred(a._kernel)[0].bound()


def _mean(signal: Signal, size: Any, time: float) -> float:
    """From one scattered sample in each cell of a grid that is fine wherever a pulse may be."""
    edges = [np.clip(np.asarray(edges.times, float), 0, time) for edges in signal.edge_sets()]
    if signal.needs_survey:
        edges.append(_steps_through(signal, time))
    # A pulse sits at one of its parameters, or after a delay at the sum of two.
    numbers = [float(x) for x in jax.tree.leaves(signal) if np.ndim(x) == 0 and np.isrealobj(x)]
    centres = np.unique([0.0, *numbers])
    centres = np.add.outer(centres, centres) if len(centres) <= _MOST_PAIRED else centres
    distances = time * np.geomspace(1e-12, 1 / 64, 128)
    around = np.add.outer(np.unique(centres), [-distances, distances]).ravel().clip(0, time)
    cells = np.unique(np.concatenate([np.linspace(0, time, _SAMPLES + 1), around, *edges]))
    widths = np.diff(cells)
    places = cells[:-1] + widths * np.random.default_rng(0).uniform(0.05, 0.95, len(widths))
    sizes = jax.lax.map(lambda t: size(signal(t)), jnp.asarray(places), batch_size=32)
    return float(np.asarray(sizes, float) @ widths) / time


def _steps_through(signal: Signal, time: float) -> np.ndarray:
    """The times that cut a user's function into short, smooth pieces."""

    def listed(tally: _Steps, _: Signal, t: jax.Array, length: jax.Array) -> _Steps:
        count, ends = tally
        return count + 1, ends.at[count].set(t + length, mode="drop")

    with precision("double"):
        blank: _Steps = jnp.int32(0), jnp.zeros(_SAMPLES)
        _, times = sampled(fresh(signal), jnp.array([0, time]), listed, blank, _SAMPLES)
    ends = np.unique(np.append(0, times))
    return np.interp(np.arange(0, len(ends), 1 / 8), np.arange(len(ends)), ends)
