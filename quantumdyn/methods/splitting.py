"""Split-operator steps on a grid: kicks by the potential, and drifts by the kinetic energy.

A step is a symmetric product of exp(-i b_j h V) and exp(-i a_j h T), each exact in its own basis
(Feit, Fleck and Steiger, J. Comput. Phys. 47, 412). The weights of order 4 and 6 are those of
Blanes and Moan (J. Comput. Appl. Math. 142, 313). Time passes during the drifts.
"""

import functools
import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, roundoff
from ..linalg import planes
from ..linalg.split import Split
from ..linalg.tables import row
from ..operators.kernel import Kernel
from ..operators.pointwise import parts_of
from .base import Method
from .chebyshev import Chebyshev
from .composition import Composition, ReversedRun, trial_signal
from .generator import Generator, Interval
from .kicks import Bands, Motion, undo_drift, undo_kick
from .reverse import Derivative, ReverseStep
from .rows import parts_on_lanes, to_planes, to_rows, weighted
from .step import Goal, added, select

# The radians by which a drift of `Split2` may turn the highest kinetic energy: less than 2π.
_LONGEST_DRIFT = 5.0


class Scheme(NamedTuple):
    """The weights of the first half of a symmetric step, which begins with a kick.

    Those in the middle are left out. They follow, since each kind sums to one.
    """

    kicks: tuple[float, ...]
    drifts: tuple[float, ...]

    @property
    def stages(self) -> int:
        return len(self.kicks) + len(self.drifts) + 1

    def whole(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights of all the kicks, and of all the drifts between them."""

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

    def check(self, generator: Generator) -> None:
        self._require(generator, kets=True)
        terms = [(drive.kernel, False) for drive in generator.constant]
        terms += [(drive.kernel, True) for drive in generator.varying]
        if not can_split(terms, coupled=True):
            raise ValueError(
                f"`method` {type(self).__name__} needs an `H` from `qd.grid`: a function of the "
                "momenta with no smooth signal, plus potentials. Leave `method` out"
            )

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        if self.dt is not None:
            return self
        if not derivative.is_a_gradient:
            return None
        if generator.hermitian and not generator.varying:
            return SplitOrChebyshev()
        return Split6()

    def longest_run(self, generator: Generator, t: Array, goal: Goal) -> Array | float:
        if generator.hermitian or not goal.reverse:
            return np.inf
        # Reverse mode undoes each run, and so amplifies the rounding as much as an absorber damps.
        motion, zero = Motion(generator, t), jnp.zeros_like(t)
        # An absorber may be ramped up during the run, which covers a few time scales at most.
        ahead = jnp.minimum(4 * generator.time_scale(t), generator.span)
        potentials = [motion.potential(share * ahead)[0] for share in (0, 0.25, 0.5, 1)]
        losses = [jnp.abs(x.im).max(0) for x in (motion.kinetic, *potentials) if x.im is not None]
        loss = functools.reduce(jnp.fmax, losses, zero)
        return jnp.where(loss > 0, -0.25 * math.log(roundoff()) / loss, np.inf)

    def _scheme(self, motion: Motion) -> Scheme:
        return self._general if motion.coupled or motion.degree > 2 else self._nystrom

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        t, start, h = interval
        motion, h = Motion(generator, t), h / count.astype(h.dtype)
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

    def _reverse_run(
        self, step: ReverseStep, count: Array, y: Array, cotangent: Array
    ) -> ReversedRun:
        generator, interval = step.now()
        motion, trial = Motion(generator, interval.t), trial_signal(generator, interval, step.goal)
        scheme, steps = self._scheme(motion), count.astype(y.dtype)
        kicks, drifts = scheme.whole()
        # For each stage: its kick, merged with the last of the step before; the drift after that;
        # and the part of the step that has passed at the kick.
        merged = np.append(2 * kicks[0], kicks[1:-1])
        table = jnp.asarray(np.stack([merged, drifts, np.cumsum(drifts) - drifts], 1), y.dtype)
        last = scheme.stages * count

        def after_stage(i: Array, run: ReversedRun) -> ReversedRun:
            kick, drift, passed = row(table, i % scheme.stages)
            # The run's two outer kicks are merged with no other, and no drift follows the last.
            kick = jnp.where(i > last, 0, jnp.where((i == 0) | (i == last), kick / 2, kick)) / steps
            drift = jnp.where(i < last, drift, 0) / steps
            passed = jnp.minimum((passed + (i // scheme.stages).astype(y.dtype)) / steps, 1)

            def exponents(generator: Generator, interval: Interval) -> tuple[Bands, Split]:
                (_, dt, h), own = interval, Motion(generator, interval.t)
                return own.exponent(dt + h * passed, kick * h), weighted(drift * h, own.kinetic)

            (of_kick, of_drift), to_gradient = step.vjp(exponents)
            both, by_kick = undo_kick(of_kick, motion.layout, (run.y, run.cotangent))
            both, by_drift = undo_drift(of_drift, motion.layout, both)
            weight = kick * interval.h * trial(passed)
            probe = added(run.probe, [weight[None] * x for x in _probed(step, by_kick)])
            gradient = added(run.gradient, to_gradient((by_kick, by_drift)))
            return ReversedRun(*both, gradient, probe)

        blank = jnp.zeros((len(y), len(count)), y.dtype)
        by_no_kick = jax.tree.map(lambda _: blank, motion.potential(interval.dt))
        probe = [jnp.zeros_like(x) for x in _probed(step, by_no_kick)]
        gradient = [jnp.zeros_like(x) for x in step.parameters]
        start = ReversedRun(to_rows(y), to_rows(cotangent), gradient, probe)
        run = lax.fori_loop(np.int32(0), last.max() + 1, after_stage, start)
        return run._replace(y=to_planes(run.y), cotangent=to_planes(run.cotangent))

    def _resolving_size(self, step: ReverseStep) -> Array | None:
        if not step.derivative.by_signals_alone or not step.now()[0].varying:
            return None
        # A split step errs by the frequencies at which the potential changes a state. At this size
        # order 6 follows them to `tol`, up to a quarter of the grid's whole range of energies.
        return jnp.minimum(1.8 * (step.goal.tol / 1e-8) ** (1 / 6), 3)

    def _gradient_error(self, step: ReverseStep, difference: list[Array], scale: Array) -> Array:
        errors = [jnp.abs(x).sum(0) for x in difference]
        combine = jnp.maximum if step.derivative.by_signals_alone else jnp.add
        return planes.reciprocal(scale) * functools.reduce(combine, errors, jnp.zeros_like(scale))

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        t, dt, h = interval
        motion = Motion(generator, t)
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


def _probed(step: ReverseStep, by_kick: Bands) -> list[Array]:
    """From the cotangent of a kick, the gradients by each way in which the potential may change."""
    if not step.derivative.by_signals_alone:
        return jax.tree.leaves(by_kick)  # `(levels, lanes)`, since it may change at any point
    # Only signals change, and each multiplies a known potential. So each gives `(1, lanes)`.
    gradients = []
    for drive in step.now()[0].drives:
        if drive.signal is not None and (potential := parts_on_lanes(drive.kernel).position):
            pairs = [(band, by_kick[offset]) for offset, band in potential.bands.items()]
            overlap = sum((a.conj() * b).parts[0].sum(0) for a, b in pairs)
            gradients.append((overlap * planes.reciprocal(drive.bound))[None])
    return gradients


class Split2(Splitting):
    """Strang's splitting of order 2, for wave packets on a grid: two Fourier transforms a step.

    A step of length h is exp(-ihV/2) exp(-ihT) exp(-ihV/2), for the kinetic energy T and the
    potential V.

    Args:
        dt: A fixed step, as for `Magnus4`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H, psi = qd.grid.hamiltonian(grid, lambda x: x**2 / 2), qd.grid.gaussian(grid, 1.0)
        >>> result = qd.sesolve(H, psi, [0, 1], method=qd.methods.Split2(), tol=1e-5)
        >>> print(f"{qd.expect(qd.grid.position(grid), result.final):.3f}")  # cos t
        0.540
    """

    order = 2
    steps_in_a_run, coarsening = 512, 16
    _general = _nystrom = Scheme((), ())

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        """A drift of whole turns is none, so two runs of such steps agree, and are wrong."""
        energies = Motion(generator, t).kinetic.parts[0]
        return _LONGEST_DRIFT / (energies.max(0) - energies.min(0))

    def _can_be_compared(self, generator: Generator, interval: Interval, goal: Goal) -> Array:
        length = jnp.abs(interval.h)
        longest = self.longest_step(generator, interval.t, length, goal)
        return length <= 1.01 * longest * jnp.asarray(goal.steps, length.dtype)


class Split4(Splitting):
    """`Split2` at order 4, with six pairs of transforms a step.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H, psi = qd.grid.hamiltonian(grid, lambda x: x**2 / 2), qd.grid.gaussian(grid, 1.0)
        >>> result = qd.sesolve(H, psi, [0, 1], method=qd.methods.Split4())
        >>> print(f"{qd.expect(qd.grid.position(grid), result.final):.4f}")  # cos t
        0.5403
    """

    order = 4
    steps_in_a_run, coarsening = 12, 3
    _general = Scheme(
        (0.0792036964311957, 0.353172906049774, -0.0420650803577195),
        (0.209515106613362, -0.143851773179818),
    )
    _nystrom = Scheme(
        (0.0829844064174052, 0.396309801498368, -0.0390563049223486),
        (0.245298957184271, 0.604872665711080),
    )


class Split6(Splitting):
    """`Split2` at order 6, with eleven pairs of transforms a step.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H, psi = qd.grid.hamiltonian(grid, lambda x: x), qd.grid.gaussian(grid)
        >>> result = qd.sesolve(H, psi, [0, 1], method=qd.methods.Split6())
        >>> print(f"{qd.expect(qd.grid.position(grid), result.final):.4f}")  # a free fall, -t²/2
        -0.5000
    """

    order = 6
    steps_in_a_run = 4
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

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H, psi = qd.grid.hamiltonian(grid, lambda x: x**2 / 2), qd.grid.gaussian(grid, 1.0)
        >>> result = qd.sesolve(H, psi, [0, np.pi], method=qd.methods.SplitOrChebyshev())
        >>> print(f"{qd.expect(qd.grid.position(grid), result.final):.4f}")  # half a period
        -1.0000
    """

    def __init__(self) -> None:
        super().__init__()

    def check(self, generator: Generator) -> None:
        super().check(generator)
        self._require(generator, constant=True, hermitian=True)

    def alternative(
        self, generator: Generator, left: Array, proposal: Array
    ) -> tuple[Method, Array]:
        # Each counts pairs of transforms. Checking the split steps takes half as many again.
        steps = jnp.maximum(1.5 * jnp.ceil(left / proposal), 3)
        actions = 1.1 * generator.constant_norm(left) * left + 12
        return Chebyshev(), actions < self._nystrom.stages * steps
