"""Split-operator steps on a grid: kicks by the potential, and drifts by the kinetic energy.

The weights of order 4 and 6 are those of Blanes and Moan. Time passes during the drifts.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, roundoff
from ..linalg import planes
from ..linalg.elementary import computed_once, cos_and_sin
from ..linalg.split import Split, total
from ..linalg.tables import row
from ..operators.explicit import Banded
from ..operators.kernel import Kernel
from ..operators.pointwise import parts_of
from .base import Attempt, Goal, Method, select
from .chebyshev import Chebyshev
from .composition import Composition
from .generator import Generator, Interval
from .rows import overwritten, parts_on_lanes, to_planes, to_rows, weighted
from .series import Expansion, Series, sum_series, terms_needed

# The ‖h V‖ of each piece of a kick that couples surfaces, and the most pieces.
_REACH, _MOST_PIECES = 2.0, 1000
_LONGEST_DRIFT = 5.0


class Scheme(NamedTuple):
    """The first halves of a symmetric step that begins with a kick, short of what they sum to."""

    kicks: tuple[float, ...]
    drifts: tuple[float, ...]

    @property
    def stages(self) -> int:
        return len(self.kicks) + len(self.drifts) + 1

    def whole(self) -> tuple[np.ndarray, np.ndarray]:
        def mirrored(half: tuple[float, ...], count: int) -> np.ndarray:
            middle = count - 2 * len(half)
            return np.array([*half, *[(1 - 2 * sum(half)) / middle] * middle, *half[::-1]])

        return mirrored(self.kicks, self.stages + 1), mirrored(self.drifts, self.stages)


def can_split(terms: Iterable[tuple[Kernel, bool]], *, coupled: bool) -> bool:
    """Whether kernels, each with whether it varies smoothly, are a kinetic part and potentials."""
    pairs = [(parts_of(kernel), varying) for kernel, varying in terms]
    parts = [part for part, varying in pairs if part and not (varying and part.momentum)]
    layouts = {part.momentum.layout for part in parts if part.momentum}
    if len(parts) < len(pairs) or len(layouts) != 1:
        return False
    offsets = {offset for part in parts if part.position for offset in part.position.offsets}
    (layout,) = layouts
    return not any(offset % layout.points for offset in offsets) if coupled else offsets <= {0}


def phase_factors(energies: Split, h: Array) -> Array:
    """exp(-ih energies), as `(lanes, 1, n)`."""
    angles = energies.map(lambda part: (h[None] * part).T[:, None])
    cosine, sine = cos_and_sin(jnp.zeros(angles.shape, h.dtype) if angles.re is None else angles.re)
    size = 1 if angles.im is None else jnp.exp(angles.im)
    # Apart from the complex numbers, which XLA does not vectorise.
    return lax.complex(computed_once(size * cosine), computed_once(-size * sine))


def turned(phases: Array, rows: Array) -> Array:
    return overwritten(jnp.multiply, rows, phases)


class _Motion:
    """A generator's kinetic energy and potential over a step."""

    def __init__(self, generator: Generator, t: Array) -> None:
        self.t = t
        steady = [(drive.level(t), parts_on_lanes(drive.kernel)) for drive in generator.constant]
        waves = [(level, part.momentum) for level, part in steady if part.momentum]
        self.layout, self.degree = waves[0][1].layout, max(wave.degree for _, wave in waves)
        self.kinetic = total([weighted(level, wave.symbol) for level, wave in waves])
        self.steady = [(level, part.position) for level, part in steady if part.position]
        self.varying = [
            (drive, parts_on_lanes(drive.kernel).position) for drive in generator.varying
        ]
        kernels = [kernel for _, kernel in (*self.steady, *self.varying) if kernel]
        self.coupled = any(kernel.offsets != (0,) for kernel in kernels)
        self._fixed = self._summed(self.steady, {0: Split(0 * self.kinetic.parts[0])})

    @staticmethod
    def _summed(terms: list[tuple[Array, Banded]], bands: dict[int, Split]) -> dict[int, Split]:
        bands = dict(bands)
        for level, kernel in terms:
            for offset, band in kernel.bands.items():
                band = weighted(level, band)
                bands[offset] = bands[offset] + band if offset in bands else band
        return bands

    def potential(self, dt: Array) -> dict[int, Split]:
        terms = [(drive.at(self.t, dt), kernel) for drive, kernel in self.varying if kernel]
        return self._summed(terms, self._fixed)

    def kick(self, dt: Array, h: Array) -> Callable[[Array], Array]:
        bands = self.potential(dt)
        if self.coupled:
            return functools.partial(_coupled_kick, Banded.of(bands), h)
        return functools.partial(turned, phase_factors(bands[0], h))

    def drift(self, h: Array) -> Callable[[Array], Array]:
        phases, transform = phase_factors(self.kinetic, h), self.layout.transform
        return lambda rows: transform(turned(phases, transform(rows)), inverse=True)


def _coupled_kick(potential: Banded, h: Array, rows: Array) -> Array:
    """As a series, in pieces short enough for it."""
    size = jnp.abs(h) * sum(band.abs().max(0) for band in potential.diagonals)
    pieces = jnp.clip(jnp.ceil(jnp.nan_to_num(size) / _REACH), 1, _MOST_PIECES)
    tail = jnp.full_like(h, roundoff())
    terms = terms_needed(jnp.minimum(size / pieces, _REACH)[None], tail, tail, 0)
    series = Series(Expansion(((h / pieces, potential),)), terms)

    def piece(i: Array, y: Array) -> Array:
        return sum_series(series.where(i < pieces.astype(np.int32)), y, None).state

    y = lax.fori_loop(np.int32(0), pieces.max().astype(np.int32), piece, to_planes(rows))
    return to_rows(planes.scale(jnp.where(size > _REACH * pieces, np.nan, 1).astype(h.dtype), y))


class Splitting(Composition):
    _general: ClassVar[Scheme]
    # Better, where the kinetic energy is quadratic and the potential commutes with itself.
    _nystrom: ClassVar[Scheme]

    @property
    def centres_energies(self) -> bool:
        # Energies near zero, as a packet's are, would be rounded like the largest on the grid.
        return is_double()

    @property
    def _sure_order(self) -> int:
        # Nyström's weights rest on an identity that a barely resolved potential breaks.
        return min(self.order, 4)

    def _check(self, generator: Generator) -> None:
        self._require(generator, kets=True)
        terms = [(drive.kernel, False) for drive in generator.constant]
        terms += [(drive.kernel, True) for drive in generator.varying]
        if not can_split(terms, coupled=True):
            raise ValueError(
                f"`method` {type(self).__name__} needs an `H` from `qd.grid`: a function of the "
                "momenta with no smooth signal, plus potentials. Leave `method` out"
            )

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return jnp.full_like(t, np.inf)

    def _scheme(self, motion: _Motion) -> Scheme:
        return self._general if motion.coupled or motion.degree > 2 else self._nystrom

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        t, start, h = interval
        motion, h = _Motion(generator, t), h / count.astype(h.dtype)
        scheme = self._scheme(motion)
        kicks, drifts = scheme.whole()
        # The last kick of a step and the first of the next are one.
        merged = np.append(kicks[1:-1], 2 * kicks[0])
        table = jnp.asarray(np.stack([drifts, merged, np.cumsum(drifts)], axis=1), h.dtype)
        same_drift = motion.drift(h) if scheme.stages == 1 else None
        same_kick = motion.kick(start, h) if same_drift and not motion.varying else None
        stages = scheme.stages * count - 1

        def stage(i: Array, rows: Array) -> Array:
            drift, kick, passed = row(table, i % scheme.stages)
            now = start + h * (passed + (i // scheme.stages).astype(h.dtype))
            moved = (same_drift or motion.drift(drift * h))(rows)
            moved = (same_kick or motion.kick(now, kick * h))(moved)
            return moved if len(h) == 1 else jnp.where((i < stages)[:, None, None], moved, rows)

        outer, last = (h * np.asarray(x, h.dtype) for x in (kicks[0], drifts[-1]))
        rows = motion.kick(start, outer)(to_rows(y))
        rows = lax.fori_loop(np.int32(0), stages.max(), stage, rows)
        rows = (same_drift or motion.drift(last))(rows)
        return to_planes(motion.kick(start + interval.h, outer)(rows))

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        t, dt, h = interval
        motion = _Motion(generator, t)
        if not self.centres_energies:
            # The phases are rounded by the energies that the state has.
            rows, norm = to_rows(y), planes.relative_norm(y)
            waves = motion.layout.transform(rows) / np.sqrt(motion.layout.points, dtype=h.dtype)
            heights = sum(band.abs() for band in motion.potential(dt + h / 2).values())
            rate = norm(planes.weighted(motion.kinetic.abs(), to_planes(waves)))
            rate += norm(planes.weighted(jnp.asarray(heights), y))
            rounding = select(jnp.isfinite(rounding), 6 * roundoff() * jnp.abs(h) * rate, rounding)
            if generator.varying:
                rounding += 2 * roundoff() * (jnp.abs(t) + generator.clock_offset) * rate
        stages = self._scheme(motion).stages * jnp.asarray(goal.steps, h.dtype)
        return rounding + (4 + (6 if motion.coupled else 3) * stages) * roundoff(), 0 * h


class Split2(Splitting):
    """Strang's splitting of order 2, for wave packets on a grid: two Fourier transforms a step.

    Args:
        dt: A fixed step, as for `Magnus4`.
    """

    order = 2
    _stride, _coarsening = 512, 16
    _general = _nystrom = Scheme((), ())

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        """A drift of whole turns is none, so two runs of such steps agree, and are wrong."""
        energies = _Motion(generator, t).kinetic.parts[0]
        return _LONGEST_DRIFT / (energies.max(0) - energies.min(0))

    def attempt(self, generator: Generator, interval: Interval, goal: Goal, state: Any) -> Attempt:
        found, length = super().attempt(generator, interval, goal, state), jnp.abs(interval.h)
        longest = self.longest_step(generator, interval.t, length, goal)
        short = length <= 1.01 * longest * jnp.asarray(goal.steps, length.dtype)
        return found._replace(trusted=found.trusted & short)


class Split4(Splitting):
    """`Split2` at order 4, with six pairs of transforms a step."""

    order = 4
    _stride, _coarsening = 12, 3
    _general = Scheme(
        (0.0792036964311957, 0.353172906049774, -0.0420650803577195),
        (0.209515106613362, -0.143851773179818),
    )
    _nystrom = Scheme(
        (0.0829844064174052, 0.396309801498368, -0.0390563049223486),
        (0.245298957184271, 0.604872665711080),
    )


class Split6(Splitting):
    """`Split2` at order 6, with eleven pairs of transforms a step."""

    order = 6
    _stride = 4
    _general = Scheme(
        (
            0.0502627644003922,
            0.413514300428344,
            0.0450798897943977,
            -0.188054853819569,
            0.541960678450780,
        ),
        (0.148816447901042, -0.132385865767784, 0.067307604692185, 0.432666402578175),
    )
    _nystrom = Scheme(
        (
            0.0414649985182624,
            0.198128671918067,
            -0.0400061921041533,
            0.0752539843015807,
            -0.0115113874206879,
        ),
        (
            0.123229775946271,
            0.290553797799558,
            -0.127049212625417,
            -0.246331761062075,
            0.357208872795928,
        ),
    )


class SplitOrChebyshev(Split6):
    """`Split6`, or `Chebyshev` wherever that takes fewer transforms, for a steady Hermitian H.

    Splitting wins for a smooth packet under high walls, and the series for a rough one, a tight
    `tol` or close save times. The choice is made anew at each step.
    """

    def __init__(self) -> None:
        super().__init__()

    def _check(self, generator: Generator) -> None:
        super()._check(generator)
        self._require(generator, constant=True, hermitian=True)

    def _stand_in(self, generator: Generator, left: Array, proposal: Array) -> tuple[Method, Array]:
        steps = jnp.maximum(1.5 * jnp.ceil(left / proposal), 3)
        actions = 1.1 * generator.constant_norm(left) * left + 12
        return Chebyshev(), actions < self._nystrom.stages * steps
