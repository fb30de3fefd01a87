"""Magnus expansions of order 4 and 6.

A step is exp(Ω), where Ω is a sum of moments of A = -iH over the step and of their commutators
(Blanes, Casas, Oteo and Ros, Phys. Rep. 470, 151). Its error is estimated by step doubling.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import chebyshev, planes, shards, su2
from ..linalg.elementary import computed_once, rough_power
from ..linalg.planes import small_product
from ..linalg.su2 import Components
from .algebras import Algebra, Matrices, Qubit, algebra_of, combine, constant_part
from .base import FixedStepOption, Method
from .faint import faint_ratio
from .generator import Drive, Generator, Interval
from .reverse import Derivative, Reversed, ReverseStep, exponential_vjp
from .step import Attempt, Goal, Scratch, State, select

# The most levels for which dense matrices are formed.
_LARGEST = 1024
# The expansion diverges at ‖h H‖ = π, and comparing with two half steps misleads before that.
_LARGEST_SIZE = 2.0
# A square-root cusp, placed worst, leaves 17 times the error that its roughness suggests.
_CUSP = 20.0
# The relative error of a derivative, or of what a weak drive excites, for a step that turns by one
# radian. It grows as turn⁸.
_DERIVATIVE_ERROR = 3e-8


class MagnusPlan(NamedTuple):
    propagator: Components
    # What reverse mode finds the cotangent of: a qubit's rotation, or else the matrix Ω.
    inputs: Components


def _is_exact(generator: Generator) -> bool:
    """Whether a step of any length is right to rounding."""
    return generator.hermitian and not generator.varying


def _left_by_extrapolation(generator: Generator, interval: Interval, rate: Array) -> Array:
    """The error after extrapolating, as a multiple of that before, and on the high side.

    Extrapolation gains two orders in the angle that the state or a signal turns in a step.
    """
    turn = jnp.square(interval.h * rate) + jnp.square(interval.h / generator.time_scale(interval.t))
    return jnp.clip(turn, 4.0 if generator.has_opaque_signals else 0.25, 8.0)


def _by_place(moments: Array, count: int, goal: Goal) -> dict[tuple[int, ...], Array]:
    """Each row of `moments`, by (moment, whole step or half)."""
    rows = list(jnp.unstack(moments))
    if goal.reverse:
        # Their cotangents are stacked, and XLA does not vectorise what it fuses with that.
        rows = [computed_once(x) for x in rows]
    return dict(zip(np.ndindex(count, 3), rows, strict=True))


class Magnus(FixedStepOption):
    """A step is compared with two half steps. Adaptive steps then extrapolate from both."""

    order: ClassVar[int]
    # Lobatto nodes, which unlike Gauss's include the ends, so that no jump can hide.
    _nodes: ClassVar[tuple[float, ...]]
    _weights: ClassVar[tuple[float, ...]]

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        """Ω from h·A, h²·A' and h³·A''/2 at the middle of the step, where A = -iH."""
        raise NotImplementedError

    def check(self, generator: Generator) -> None:
        if shards.current():
            raise ValueError(
                f"`method` {type(self).__name__} forms dense matrices, so its state cannot be "
                "split over `devices`. Leave `method` out"
            )
        if generator.size > _LARGEST:
            raise ValueError(
                f"`method` {type(self).__name__} forms dense matrices, so it takes at most "
                f"{_LARGEST} levels, got {generator.size}. Leave `method` out"
            )

    @property
    def _all_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct nodes, and which of them the whole step and each half use."""
        x = np.array(self._nodes)
        nodes, which = np.unique(np.concatenate([x, x / 2, (x + 1) / 2]), return_inverse=True)
        return nodes, which.reshape(3, -1)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return self.dt is None and bool(generator.varying)

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> float:
        return 0.5 / float(np.diff(self._all_nodes[0]).max())

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if _is_exact(generator):
            return jnp.full_like(t, np.inf)
        return 0.95 * _LARGEST_SIZE / generator.constant_norm(t)

    def _to_moments(self) -> np.ndarray:
        """The map from samples to moments: `(moment, whole step or half, node)`."""
        x, w = np.array(self._nodes) - 0.5, np.array(self._weights)
        if self.order == 4:
            weights = np.stack([w, 12 * w * x])
        else:
            weights = np.stack([w * (9 / 4 - 15 * x**2), 12 * w * x, w * (180 * x**2 - 15)])
        nodes, used = self._all_nodes
        return np.einsum("mi,pin->mpn", weights, np.eye(len(nodes))[used])

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        t, _, h = interval
        algebra, to_moments = algebra_of(generator), self._to_moments()
        count, nodes = len(to_moments), self._all_nodes[0]
        sample = Drive.sample_for_reverse_mode if goal.reverse else Drive.sample
        samples = [sample(drive, interval, nodes) for drive in generator.varying]
        flat = to_moments.reshape(3 * count, -1)
        moments = [_by_place(small_product(flat, values), count, goal) for values in samples]
        outlines = [
            ((m[0, 1] + m[0, 2]) / 2, jnp.abs(m[1, 1]) / 2 + jnp.abs(m[1, 2]) / 2) for m in moments
        ]
        rate, rounding = generator.rate_and_rounding(interval, outlines)
        bounded = self.dt is None and not _is_exact(generator)

        def exponent(part: int) -> Components:
            """Ω of the whole step, of its first half or of its second."""
            step = h * (0.5 if part else 1.0)
            constant = constant_part(algebra, generator, t, step)
            drives = list(zip(moments, map(algebra.element, generator.varying), strict=True))
            elements = [
                combine(
                    (1, (None,) * len(constant) if i else constant),
                    *((step * m[i, part], a) for m, a in drives),
                )
                for i in range(count)
            ]
            return self._exponent(algebra, elements)

        exponents = [exponent(part) for part in range(3)]
        whole, first, second = (
            algebra.exp(omega, 1.15 * fraction * _LARGEST_SIZE if bounded else None)
            for omega, fraction in zip(exponents, (1.0, 0.5, 0.5), strict=True)
        )
        halves = algebra.compose(second, first)
        difference = combine((1, halves), (-1, whole))
        gain = 1 / (2**self.order - 1)
        if self.dt is None:
            # Richardson extrapolation gains two orders.
            propagator = combine((1, halves), (gain, difference))
            factor = gain * _left_by_extrapolation(generator, interval, rate)
        else:
            propagator, factor = whole, 2.0
        limit = jnp.full_like(rate, np.inf) if _is_exact(generator) else _LARGEST_SIZE / rate
        error = factor * algebra.length(lax.stop_gradient(difference))
        turn, ratio = rough_power(goal.tol / _DERIVATIVE_ERROR, 1 / 8), jnp.zeros_like(t)
        if goal.derivatives:
            # The difference shows nothing of how well a drive of zero amplitude is integrated.
            limit = jnp.minimum(limit, turn / (rate + 1 / generator.time_scale(t)))
        elif goal.faint is not None:
            missed, size = algebra.faint_error(lax.stop_gradient(difference), halves, state)
            ratio = faint_ratio(generator, interval, goal, factor * missed, size, turn)
        for drive, values, (_, swing) in zip(generator.varying, samples, outlines, strict=True):
            # At a kink the halves are hardly better than the whole, and may agree with it by luck.
            if drive.signal and drive.signal.is_opaque:
                roughness = chebyshev.roughness(values, nodes)
                error += _CUSP * drive.bound * generator.beyond_noise(interval, roughness, swing)
        plan = MagnusPlan(propagator, propagator if generator.is_qubit else exponents[0])
        return Attempt(plan, error, rounding, jnp.abs(h) <= limit, 0.9 * limit, other_ratio=ratio)

    def working_numbers(self, generator: Generator) -> int:
        return (
            64
            if generator.is_qubit
            else 2 * generator.size * (24 * generator.size + generator.columns)
        )

    def own_state(self, generator: Generator, initial: Array) -> State:
        return algebra_of(generator).start(generator, initial)

    def as_planes(self, generator: Generator, state: State, initial: Array) -> Array:
        return algebra_of(generator).read(state, initial)

    def advance(
        self, plan: MagnusPlan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        algebra = Qubit() if isinstance(state, tuple) else Matrices(state.shape[1])
        return select(accepted, algebra.advance(plan.propagator, state), state), scratch

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        if self.dt is not None:
            return self
        # Its adaptive steps cannot vouch for the derivatives of a user's function.
        suits = generator.is_qubit and bool(generator.varying) and not generator.has_opaque_signals
        return Magnus6() if suits and derivative.is_a_gradient else None

    def differentiable_form(self, generator: Generator) -> Generator:
        if self.dt is None:
            return generator.with_drives(_with_differentiable_pauli)
        return generator.without_pauli()

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        # A step that is far too long may overflow, and must not spoil the other lanes' gradient.
        attempt, to_gradient = step.by_lane(y.shape[-1]).linearised(self.attempt, y)
        propagator, inputs = attempt.plan
        if self.dt is None:
            still = su2.identity(y[0, 0, 0], with_phase=False)

            def rotated(rotation: Components, x: Array) -> Array:
                # Composing fills in the components that are known to be zero.
                return su2.apply(su2.compose(rotation, still), x)

            earlier, vjp = jax.vjp(lambda rotation: rotated(rotation, y), propagator)
            its_cotangent = rotated(propagator, cotangent)
            (by_inputs,) = vjp(-its_cotangent)
        else:
            earlier, its_cotangent = (planes.matmul(propagator[0], x) for x in (y, cotangent))
            norm = Matrices.length(inputs)
            by_inputs = (exponential_vjp(inputs[0], norm, y, -its_cotangent)[1],)

        def finish(accepted: Array) -> Reversed:
            moved = select(accepted, (earlier, its_cotangent), (y, cotangent))
            return Reversed(*moved, step.gathered(to_gradient(by_inputs), accepted), scratch)

        return attempt, finish

    def pull_back(
        self,
        step: ReverseStep,
        ends: tuple[Array, Array],
        cotangent: Array,
        scratches: tuple[Scratch, Scratch],
        accepted: Array,
    ) -> Reversed:
        before = ends[0]
        attempt, to_gradient = step.linearised(self.attempt, before)
        inputs = attempt.plan.inputs
        # A lane that was not accepted has a step of no length, and must add no gradient.
        masked = jnp.where(accepted[None, None, None], cotangent, 0)
        earlier, by_matrix = exponential_vjp(inputs[0], Matrices.length(inputs), before, masked)
        cotangent = select(accepted, earlier, cotangent)
        return Reversed(before, cotangent, to_gradient((by_matrix,)), scratches)


def _with_differentiable_pauli(drive: Drive) -> Drive:
    """With Pauli components that are read from the kernel, and so pass derivatives on to it."""
    matrix = planes.collapse(drive.kernel.act(planes.identity(2)))
    up, down = matrix[0, 0, 0], matrix[1, 0, 1]
    x, y = (matrix[1, 0, 0] + matrix[0, 0, 1]) / 2, (matrix[1, 1, 0] - matrix[0, 1, 1]) / 2
    assert drive.pauli is not None
    # The mean energy is zero once shifted, but its derivative is not.
    present = (*drive.pauli[:3], drive.pauli[2])
    parts = zip(present, (x, y, (up - down) / 2, (up + down) / 2), strict=True)
    pauli = tuple(None if old is None else new for old, new in parts)
    return dataclasses.replace(drive, pauli=pauli)


class Magnus4(Magnus):
    """The Magnus expansion of order 4, on dense matrices of up to 1024 levels.

    A step is exp(Ω), with Ω = -i ∫ H dt - ∫∫ [H(t), H(s)] ds dt / 2 over s < t, to that order.

    Args:
        dt: A fixed step, shortened to divide each interval between edges and `times` evenly.
            `error` is still estimated. Without it, steps adapt to `tol`.

    Examples:
        >>> H = qd.sigmaz() + qd.signals.Cosine(1.0, 2.0) * qd.sigmax()
        >>> def error(dt):
        ...     return qd.sesolve(H, [1, 0], [0, 4], method=qd.methods.Magnus4(dt=dt), tol=1).error
        >>> print(f"{np.log2(error(0.1) / error(0.05)):.0f}")  # the order
        4
    """

    order = 4
    _nodes = (0.0, 0.5, 1.0)
    _weights = (1 / 6, 4 / 6, 1 / 6)

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        value, slope = moments
        return combine((1, value), (-1 / 12, algebra.commutator(value, slope)))


class Magnus6(Magnus):
    """The Magnus expansion of order 6, and the default for a smoothly driven Hermitian qubit.

    There its commutators are cross products. Otherwise it is like `Magnus4`, `dt` included.
    The form with three commutators is that of Blanes, Casas and Ros.

    Examples:
        >>> H = qd.sigmaz() / 2 + qd.plus_hc(qd.signals.Phasor(0.5, -1.0) * qd.sigmap())
        >>> result = qd.sesolve(H, [1, 0], [0, np.pi], method=qd.methods.Magnus6())
        >>> print(f"{abs(result.final[1]):.6f}")  # a π pulse on resonance
        1.000000
    """

    order = 6
    _nodes = (0.0, 0.5 - math.sqrt(0.05), 0.5 + math.sqrt(0.05), 1.0)
    _weights = (1 / 12, 5 / 12, 5 / 12, 1 / 12)

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        value, slope, curvature = moments
        first = algebra.commutator(value, slope)
        second = algebra.commutator(value, combine((2, curvature), (1, first)))
        third = algebra.commutator(
            combine((-20, value), (-1, curvature), (1, first)),
            combine((1, slope), (-1 / 60, second)),
        )
        return combine((1, value), (1 / 12, curvature), (1 / 240, third))
