"""The power series in time: y(s) = Σ y_m s^m over a step, as `series.py` sums it.

Each signal is fitted by a polynomial at Chebyshev nodes. The step's error is what that fit misses
times the kernel's norm, plus the tail of the series. Neither depends on the state, so the same
steps serve any derivative, at rest and at zero drive too.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, roundoff
from ..linalg import chebyshev, planes
from ..linalg.elementary import computed_once, rough_power
from ..signals import Signal
from . import driven_squaring, quadrature
from .base import Method, affordable_states
from .generator import Drive, Generator, Interval, at_nodes
from .reverse import Reversed, ReverseStep
from .series import Expansion, Series, constant_expansion, new_history, sum_series, terms_needed
from .step import Attempt, Goal, Plan, Scratch, State, added

# A step may overshoot the ‖h H‖ that it aimed for by this factor, and is still trusted.
_LENIENCE = 1.3
# Above any ‖h H‖ that the series is trusted with. A longer step is taken by scaling and squaring.
LEAST_SQUARED_SIZE = 8.0
# From this many numbers in a state, only the terms that are still needed are kept.
_LARGE_STATE = 1 << 16
# The size of the Lindbladian of 12 levels.
_LARGE_SUPEROPERATOR = 144
# The number of levels above which no matrix is formed.
LARGEST_SQUARED = 512
# The save times that one step of such a large system may pass.
_MOST_SAVES = 8


class SeriesPlan(NamedTuple):
    series: Series
    size: Array  # a bound on ‖h H‖
    inputs: Expansion  # what reverse mode finds the cotangent of
    transposed: Series | None = None  # carries a cotangent from the end of the step to its start
    # `size` in the lanes that take the step by scaling and squaring instead, and else zero.
    squared_size: Array | None = None


def fit_degree(generator: Generator) -> int:
    """The degree of the polynomials that fit the signals.

    It is lower for a large master equation, whose norm keeps the steps short anyway, and for a
    damped qubit, where the polynomial is half of the work.
    """
    if generator.real and generator.size >= _LARGE_SUPEROPERATOR:
        return 6 if is_double() else 4
    if not is_double():
        return 6
    return 8 if generator.real and generator.size <= 4 else 10


def most_terms(generator: Generator) -> int:
    """The room in a series. A tiny master equation takes far fewer than its bound asks for."""
    if not is_double():
        return 26
    return 80 if generator.real and generator.size <= 16 else 48


def aimed_size(rate: Array, goal: Goal) -> Array:
    """The ‖h H‖ to aim for. Longer steps need fewer terms in all, but cancel more digits."""
    roundings_allowed = goal.per_time / (roundoff() * rate + jnp.finfo(rate.dtype).tiny)
    return jnp.log(jnp.clip(roundings_allowed, math.exp(1.5), math.exp(5 if is_double() else 3)))


class Taylor(Method):
    """The Taylor series of the state in time, for signals fitted by polynomials on each step.

    A term costs one action of each operator in its own structure. The number of terms follows
    from a bound that holds for every state, or without gain from the state at hand. It is the
    default for smooth drives, except on a Hermitian qubit. Its order is that of the fit: 11 in
    double precision and 7 in single; for a damped qubit 9 and 7; and 7 and 5 for a master equation
    of 12 levels or more. A stiff master equation of up to 16 levels takes long steps by scaling
    and squaring instead.

    For H = Σ H_k tᵏ, the terms of ψ = Σ ψ_m tᵐ follow from (m + 1) ψ_{m+1} = -i Σ H_k ψ_{m-k}.

    Examples:
        >>> H = qd.signals.Cosine(1.0, 1.0) * qd.sigmax()
        >>> result = qd.sesolve(H, [1, 0], [0, 1], method=qd.methods.Taylor())
        >>> print(f"{result.final[0].real:.6f}")  # cos(sin t)
        0.666367
    """

    order = 11

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return True

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> Array | float:
        widest = 0.5 / float(np.diff(chebyshev.nodes(fit_degree(generator))).max())
        is_relative = True if goal.derivatives else goal.faint
        if is_relative is None:
            return widest
        # A weak signal shows no error of its fit, but its derivative and its faint effects need the
        # same fit as a strong one.
        power = fit_degree(generator) + 1
        fitted = 4 * rough_power(goal.tol * math.factorial(power) / 4, 1 / power)
        return jnp.where(is_relative, jnp.minimum(widest, fitted), widest)

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        rate = generator.constant_norm(t)
        longest = aimed_size(rate, goal) / rate
        if not driven_squaring.possible(generator):
            return longest
        stiff = rate * jnp.minimum(left, generator.time_scale(t)) > driven_squaring.threshold(
            generator
        )
        return jnp.where(stiff, np.inf, longest)

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        t, _, h = interval
        nodes, length = chebyshev.nodes(fit_degree(generator)), lax.stop_gradient(jnp.abs(h))
        samples = [computed_once(d.sample(interval, nodes)) for d in generator.varying]
        tail = self.allowed_tail(generator, length, goal)
        # Quadrature takes a derivative from the series as it is.
        by_quadrature = goal.reverse and bool(generator.varying)
        derivatives = goal.derivatives - by_quadrature

        def expand(samples: list[Array]) -> tuple[Series, Array, list[tuple[chebyshev.Fit, Drive]]]:
            """The series for these samples of the signals, bounds on ‖h H_j‖, and the fits."""
            fits = list(zip(map(chebyshev.fit, samples), generator.varying, strict=True))
            varying = tuple((planes.scale(h, fit.monomials), d.kernel) for fit, d in fits)
            expansion = constant_expansion(generator, interval)._replace(varying=varying)
            fits = [(fit.largest(), d) for fit, d in lax.stop_gradient(fits)]
            first = np.eye(expansion.degree + 1, 1, dtype=h.dtype)
            parts = (jnp.abs(fit.monomials) * d.bound[None] for fit, d in fits)
            sizes = length[None] * sum(parts, first * generator.constant_norm(t)[None])
            series = Series(expansion, terms_needed(sizes, tail, goal.tol, derivatives))
            if self.ends_by_the_state(generator) and not derivatives:
                series = series._replace(sizes=sizes, tail=tail)
            return series, sizes, fits

        def capped(series: Series) -> Series:
            series = series if goal.faint is None else series.for_every_element(goal.faint)
            return series._replace(terms=jnp.minimum(series.terms, most_terms(generator)))

        series, sizes, fits = expand(samples)
        enough, transposed = series.terms <= most_terms(generator), None
        if by_quadrature and not generator.hermitian:
            mirrored = expand([values[::-1] for values in samples])[0]
            enough &= mirrored.terms <= most_terms(generator)
            transposed = capped(mirrored._replace(expansion=mirrored.expansion.transposed()))
        inputs = quadrature.sampled(generator, interval) if by_quadrature else series.expansion

        outlines = [(fit.mean, fit.swing) for fit, _ in fits]
        rate, rounding = generator.rate_and_rounding(interval, outlines)
        j = np.arange(len(sizes))
        size, slope = planes.small_product(np.stack([1 / (j + 1), j >= 0]), sizes)
        aim = aimed_size(rate, goal)
        # `size` grows locally as the power slope/size of the step.
        limit = jnp.where(size > 0, length * rough_power(aim / size, size / slope), np.inf)
        missed = (d.bound * generator.beyond_noise(interval, f.fit_error, f.swing) for f, d in fits)
        attempt = Attempt(
            plan=SeriesPlan(capped(series), size, inputs, transposed),
            error=sum(missed, jnp.zeros_like(t)),
            rounding=rounding + 0.4 * roundoff() * jnp.exp(jnp.minimum(size, 2 * aim)),
            trusted=enough & (size <= _LENIENCE * aim),
            limit=jnp.where(enough, limit, jnp.minimum(limit, 0.7 * length)),
            truncation=tail,
            other_ratio=self._slopes_ratio(generator, interval, goal) if goal.derivatives else 0.0,
            time_rounding=generator.rounding_of_times(interval, outlines),
        )
        if driven_squaring.possible(generator):
            return _or_squared(attempt, generator, interval, sizes, rounding)
        return attempt

    def _slopes_ratio(self, generator: Generator, interval: Interval, goal: Goal) -> Array:
        ratio = _probe_ratio(generator, interval, goal)
        if generator.surveyed is None:
            return ratio
        # Far out in the tail of a narrow edge, a function's slopes are mere rounding, which no step
        # resolves. So one that is well within the survey's and the signals' own limits stands.
        (t, _, h), quarter = (
            lax.stop_gradient(interval),
            self.time_scales_in_a_step(generator, goal) / 4,
        )
        is_short = jnp.abs(h) < jnp.minimum(
            1e-3 * generator.span, quarter * generator.time_scale(t)
        )
        return jnp.where(is_short & (goal.surveyed_turn < quarter), 0, ratio)

    def ends_by_the_state(self, generator: Generator) -> bool:
        """Whether the series ends as soon as the state at hand allows."""
        # In unitary motion the bound is about as good.
        return generator.contracting and not generator.hermitian

    def allowed_tail(self, generator: Generator, length: Array, goal: Goal) -> Array:
        """The error that cutting the series off may leave."""
        return jnp.maximum(0.1 * goal.per_time * length, roundoff() / 4)

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        state, scratch, _ = sum_series(plan.series.where(accepted), state, scratch)
        if plan.squared_size is None:
            return state, scratch
        size = jnp.where(accepted, plan.squared_size, 0)

        def square(y: Array) -> Array:
            return driven_squaring.advance(driven_squaring.at_nodes(plan.series.expansion), size, y)

        return lax.cond((size > 0).any(), square, lambda y: y, state), scratch

    def saves_in_a_step(self, generator: Generator) -> int:
        large = not generator.real and generator.size > LARGEST_SQUARED
        return _MOST_SAVES if large and affordable_states(generator) > 96 else 0

    def advance_past(
        self, plan: SeriesPlan, state: Array, scratch: Scratch, accepted: Array, fractions: Array
    ) -> tuple[Array, Scratch]:
        _, history, terms = sum_series(plan.series.where(accepted), state, scratch, complete=True)
        m = np.arange(len(history), dtype=np.int32)[:, None, None] - plan.series.expansion.degree
        powers = fractions[None] ** m.clip(0).astype(fractions.dtype)
        # Later rows hold an earlier step's terms.
        weights = jnp.where((m >= 0) & (m <= terms[None, None]), powers, 0)
        return planes.mixtures(weights, history), history

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        attempt, to_gradient = step.linearised(self.attempt, y)

        def finish(accepted: Array) -> Reversed:
            both = jnp.concatenate([y, cotangent], axis=2)
            series = attempt.plan.series.where(accepted)
            # As another method's alternative, it has no scratch space in the loop.
            room = self.new_scratch(step.now()[0], both, taped=True) if scratch is None else scratch
            assert room is not None
            inside, both, history = quadrature.along_step(series, both, room)
            states, cotangents = jnp.split(inside, 2, axis=3)
            # The step runs against time, so the integral over it has the other sign.
            by_inputs = quadrature.by_samples(attempt.plan.inputs, states, -cotangents, accepted)
            earlier, its_cotangent = jnp.split(both, 2, axis=2)
            kept = None if scratch is None else history
            return Reversed(earlier, its_cotangent, to_gradient(by_inputs), kept)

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
        plan = attempt.plan
        ahead, back = plan.series.where(accepted), plan.transposed.where(accepted)
        states, _, first = quadrature.along_step(ahead, before, scratches[0])
        cotangents, cotangent, second = quadrature.along_step(back, cotangent, scratches[1])
        summed = accepted if plan.squared_size is None else accepted & (plan.squared_size == 0)
        by_inputs = quadrature.by_samples(plan.inputs, states, cotangents[::-1], summed)
        if plan.squared_size is not None:
            size = jnp.where(accepted, plan.squared_size, 0)

            def advance(samples: Expansion, y: Array) -> Array:
                return driven_squaring.advance(samples, size, y)

            def through_squaring(so_far: Expansion, cotangent: Array) -> tuple[Expansion, Array]:
                more, cotangent = jax.vjp(advance, plan.inputs, before)[1](cotangent)
                return added(so_far, more), cotangent

            by_inputs, cotangent = lax.cond(
                (size > 0).any(), through_squaring, lambda *same: same, by_inputs, cotangent
            )
        return Reversed(before, cotangent, to_gradient(by_inputs), (first, second))

    def new_scratch(
        self, generator: Generator, state: State, *, taped: bool = False
    ) -> Array | None:
        if not generator.varying:
            return new_history(state, 0, most_terms(generator)) if taped else None
        whole = taped or generator.numbers < _LARGE_STATE
        return new_history(state, fit_degree(generator), most_terms(generator) if whole else 0)

    def working_numbers(self, generator: Generator) -> int:
        kept = fit_degree(generator) + (
            0 if generator.numbers >= _LARGE_STATE else most_terms(generator)
        )
        return (8 + (kept if generator.varying else 0)) * generator.numbers


def _or_squared(
    series: Attempt, generator: Generator, interval: Interval, sizes: Array, rounding: Array
) -> Attempt:
    """The attempt at a step that is taken by squaring where it is too long for the series."""
    plan, (t, _, h) = series.plan, lax.stop_gradient(interval)
    is_squared = plan.size > LEAST_SQUARED_SIZE
    # Such a step is limited by the change of H over it, which grows at least as the step squared.
    growth = jnp.minimum(generator.time_scale(t) / jnp.abs(h), lax.rsqrt(sum(sizes[1:]) / 2))
    stiff = sizes[0] * growth > driven_squaring.threshold(generator)
    return series._replace(
        plan=plan._replace(
            series=plan.series.where(~is_squared),
            transposed=plan.transposed and plan.transposed.where(~is_squared),
            squared_size=jnp.where(is_squared, plan.size, 0),
        ),
        error=series.error + jnp.where(is_squared & stiff, driven_squaring.fit_error(sizes), 0),
        rounding=jnp.where(is_squared, 2 * rounding, series.rounding),
        trusted=jnp.where(is_squared, stiff, series.trusted),
        limit=jnp.where(stiff & (is_squared | series.trusted), np.inf, series.limit),
    )


def _probe_ratio(generator: Generator, interval: Interval, goal: Goal) -> Array:
    """How poorly the step resolves the users' functions and their slopes by their arguments."""
    generator, interval = lax.stop_gradient((generator, interval))
    length = jnp.abs(interval.h)
    # A slope may be infinite at the end of a step, as that of a root is.
    nodes = 0.001 + 0.998 * chebyshev.nodes(fit_degree(generator))
    # The second part lets a short step reach a cusp, which no polynomial fits.
    allowed = (goal.tol + 64 * roundoff()) * (10 * length + 1e-6 * generator.span)
    ratios = [jnp.zeros_like(length)]
    for drive, sizes in zip(generator.varying, generator.probe_sizes, strict=True):
        probes = at_nodes(_real_probes, drive.signal, interval, nodes)
        for values, size in zip(probes, sizes, strict=True):
            scale = jnp.maximum(size, jnp.abs(values).max(0))
            fit = chebyshev.fit(values / scale[None])
            ratio = generator.beyond_noise(interval, fit.fit_error, fit.swing) / allowed
            ratios.append(jnp.where(jnp.isfinite(ratio), ratio, 0))
    return functools.reduce(jnp.maximum, ratios)


def _real_probes(signal: Signal, t: Array, dt: Array) -> list[Array]:
    return [p.real + 0.618 * p.imag if jnp.iscomplexobj(p) else p for p in signal.probes(t, dt)]


def probe_sizes(generator: Generator, start: Array) -> tuple[list[Array], ...]:
    """The largest value of each probe, from a thousand scattered times of the span."""
    if not generator.has_opaque_signals:
        return tuple([] for _ in generator.varying)
    generator, start = lax.stop_gradient((generator, start))
    whole = Interval(start, jnp.zeros_like(start), jnp.broadcast_to(generator.span, start.shape))

    def largest(nodes: np.ndarray) -> tuple[list[Array], ...]:
        probes = tuple(at_nodes(_real_probes, d.signal, whole, nodes) for d in generator.varying)
        return jax.tree.map(lambda p: jnp.where(jnp.isfinite(p), jnp.abs(p), 0).max(0), probes)

    golden = (np.arange(1, 1025) * (math.sqrt(5) - 1) / 2 % 1).reshape(32, 32)
    return jax.tree.map(lambda x: x.max(0), lax.map(largest, golden.astype(start.dtype)))
