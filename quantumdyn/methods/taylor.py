"""The power series in time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, roundoff
from ..linalg import chebyshev, planes
from ..linalg.elementary import computed_once, rough_power
from . import driven_squaring, quadrature
from .base import Attempt, Goal, Method, affordable_states
from .generator import Generator, Interval, at_nodes
from .series import Expansion, Series, constant_expansion, new_history, sum_series, terms_needed

# A step may overshoot the reach that it aimed for by this much.
_LENIENCE = 1.3
# Above any ‖h H‖ that the series is trusted with.
LEAST_SQUARED_SIZE = 8.0
# From this many numbers in a state, only the terms that are still needed are kept.
_LARGE_STATE = 1 << 16
_LARGE_SUPEROPERATOR = 144
# Levels, above which no matrix is formed, and a step may pass this many save times.
LARGEST_SQUARED, _MOST_SAVES = 512, 8


class Plan(NamedTuple):
    series: Series
    size: Array  # a bound on ‖h H‖
    pulled: Expansion  # what reverse mode finds the cotangent of
    transposed: Series | None = None  # carries a cotangent from the end of the step to its start
    leap: Array | None = None  # `size` in the lanes that leap instead, and zero in the others


def fit_degree(generator: Generator) -> int:
    """Lower for a large master equation, whose norm keeps the steps short anyway.

    For a damped qubit too, where the polynomial is half of the work.
    """
    if generator.real and generator.size >= _LARGE_SUPEROPERATOR:
        return 6 if is_double() else 4
    if not is_double():
        return 6
    return 8 if generator.real and generator.size <= 4 else 10


def most_terms(generator: Generator) -> int:
    """More for a tiny master equation, which takes far fewer than its bound asks for."""
    if not is_double():
        return 26
    return 80 if generator.real and generator.size <= 16 else 48


def reach(rate: Array, goal: Goal) -> Array:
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
        longest = reach(rate, goal) / rate
        if not driven_squaring.possible(generator):
            return longest
        stiff = rate * jnp.minimum(left, generator.time_scale(t)) > driven_squaring.threshold(
            generator
        )
        return jnp.where(stiff, np.inf, longest)

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Attempt:
        t, _, h = interval
        nodes, length = chebyshev.nodes(fit_degree(generator)), lax.stop_gradient(jnp.abs(h))
        samples = [computed_once(d.sample(interval, nodes)) for d in generator.varying]
        tail = self._tail(generator, length, goal)
        # Quadrature takes a derivative from the series as it is.
        by_quadrature = goal.pulled and bool(generator.varying)
        derivatives = goal.derivatives - by_quadrature

        def expand(samples: list[Array]) -> tuple[Series, Array, list[Any]]:
            fits = list(zip(map(chebyshev.fit, samples), generator.varying, strict=True))
            varying = tuple((planes.scale(h, fit.monomials), d.kernel) for fit, d in fits)
            expansion = constant_expansion(generator, interval)._replace(varying=varying)
            fits = [(fit.largest(), d) for fit, d in lax.stop_gradient(fits)]
            first = np.eye(expansion.degree + 1, 1, dtype=h.dtype)
            parts = (jnp.abs(fit.monomials) * d.bound[None] for fit, d in fits)
            sizes = length[None] * sum(parts, first * generator.constant_norm(t)[None])
            series = Series(expansion, terms_needed(sizes, tail, goal.tol, derivatives))
            if self._watches_state(generator) and not derivatives:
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
        pulled = quadrature.sampled(generator, interval) if by_quadrature else series.expansion

        outlines = [fit[2:] for fit, _ in fits]
        rate, rounding = generator.rate_and_rounding(interval, outlines)
        j = np.arange(len(sizes))
        size, slope = planes.small_product(np.stack([1 / (j + 1), j >= 0]), sizes)
        aim = reach(rate, goal)
        # `size` grows locally as the power slope/size of the step.
        limit = jnp.where(size > 0, length * rough_power(aim / size, size / slope), np.inf)
        missed = (d.bound * generator.beyond_noise(interval, f.fit_error, f.swing) for f, d in fits)
        assessment = Attempt(
            plan=Plan(capped(series), size, pulled, transposed),
            error=sum(missed, jnp.zeros_like(t)),
            rounding=rounding + 0.4 * roundoff() * jnp.exp(jnp.minimum(size, 2 * aim)),
            trusted=enough & (size <= _LENIENCE * aim),
            limit=jnp.where(enough, limit, jnp.minimum(limit, 0.7 * length)),
            residual=tail,
            strain=_probe_strain(generator, interval, goal) if goal.derivatives else 0.0,
            timing=generator.rounding_of_times(interval, outlines),
        )
        if driven_squaring.possible(generator):
            return _or_leap(assessment, generator, interval, sizes, rounding)
        return assessment

    def _watches_state(self, generator: Generator) -> bool:
        """Whether the series ends as soon as the state at hand allows."""
        # In unitary motion the bound is about as good.
        return generator.contracting and not generator.hermitian

    def _tail(self, generator: Generator, length: Array, goal: Goal) -> Array:
        """The error that cutting the series off may leave."""
        return jnp.maximum(0.1 * goal.per_time * length, roundoff() / 4)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        state, scratch, _ = sum_series(plan.series.where(accepted), state, scratch)
        if plan.leap is None:
            return state, scratch
        size = jnp.where(accepted, plan.leap, 0)

        def leap(y: Array) -> Array:
            return driven_squaring.leap(driven_squaring.at_nodes(plan.series.expansion), size, y)

        return lax.cond((size > 0).any(), leap, lambda y: y, state), scratch

    def saves_in_a_step(self, generator: Generator) -> int:
        large = not generator.real and generator.size > LARGEST_SQUARED
        return _MOST_SAVES if large and affordable_states(generator) > 96 else 0

    def advance_past(
        self, plan: Plan, state: Array, scratch: Any, accepted: Array, fractions: Array
    ) -> tuple[Array, Any]:
        _, history, terms = sum_series(plan.series.where(accepted), state, scratch, complete=True)
        m = np.arange(len(history), dtype=np.int32)[:, None, None] - plan.series.expansion.degree
        powers = fractions[None] ** m.clip(0).astype(fractions.dtype)
        # Later rows hold an earlier step's terms.
        weights = jnp.where((m >= 0) & (m <= terms[None, None]), powers, 0)
        return planes.mixtures(weights, history), history

    def _undo(
        self, plan: Plan, y: Array, cotangent: Array, history: Array, accepted: Array
    ) -> tuple[Array, Array, Expansion, Array]:
        """A unitary step back: the earlier state, its cotangent, and that of `plan.pulled`."""
        both = jnp.concatenate([y, cotangent], axis=2)
        inside, both, history = quadrature.along_step(plan.series.where(accepted), both, history)
        states, cotangents = jnp.split(inside, 2, axis=3)
        # The step runs against time, so the integral over it has the other sign.
        pulled = quadrature.by_samples(plan.pulled, states, -cotangents, accepted)
        y, cotangent = jnp.split(both, 2, axis=2)
        return y, cotangent, pulled, history

    def _replay(
        self, plan: Plan, before: Array, cotangent: Array, histories: Any, accepted: Array
    ) -> tuple[Array, Expansion, Any]:
        """The cotangents of the state `before` a step and of `plan.pulled`, from that after it.

        It takes two taped histories, since using one twice makes XLA copy it.
        """
        assert plan.transposed is not None
        ahead, back = plan.series.where(accepted), plan.transposed.where(accepted)
        states, _, first = quadrature.along_step(ahead, before, histories[0])
        cotangents, cotangent, second = quadrature.along_step(back, cotangent, histories[1])
        summed = accepted if plan.leap is None else accepted & (plan.leap == 0)
        pulled = quadrature.by_samples(plan.pulled, states, cotangents[::-1], summed)
        if plan.leap is not None:
            size = jnp.where(accepted, plan.leap, 0)

            def leap(pulled: Expansion, cotangent: Array) -> tuple[Expansion, Array]:
                pull = jax.vjp(
                    lambda samples, y: driven_squaring.leap(samples, size, y), plan.pulled, before
                )
                more, cotangent = pull[1](cotangent)
                return jax.tree.map(jnp.add, pulled, more), cotangent

            pulled, cotangent = lax.cond((size > 0).any(), leap, lambda *x: x, pulled, cotangent)
        return cotangent, pulled, (first, second)

    def _scratch(self, generator: Generator, state: Any, *, taped: bool = False) -> Array | None:
        if not generator.varying:
            return new_history(state, 0, most_terms(generator)) if taped else None
        whole = taped or generator.numbers < _LARGE_STATE
        return new_history(state, fit_degree(generator), most_terms(generator) if whole else 0)

    def working_numbers(self, generator: Generator) -> int:
        kept = fit_degree(generator) + (
            0 if generator.numbers >= _LARGE_STATE else most_terms(generator)
        )
        return (8 + (kept if generator.varying else 0)) * generator.numbers


def _or_leap(
    series: Attempt, generator: Generator, interval: Interval, sizes: Array, rounding: Array
) -> Attempt:
    """The assessment of a step that is taken as a leap where it is too long for the series."""
    plan, (t, _, h) = series.plan, lax.stop_gradient(interval)
    leaps_here = plan.size > LEAST_SQUARED_SIZE
    # A leap is limited by the change of H over it, which grows at least as the step squared.
    stretch = jnp.minimum(generator.time_scale(t) / jnp.abs(h), lax.rsqrt(sum(sizes[1:]) / 2))
    stiff = sizes[0] * stretch > driven_squaring.threshold(generator)
    return series._replace(
        plan=plan._replace(
            series=plan.series.where(~leaps_here),
            transposed=plan.transposed and plan.transposed.where(~leaps_here),
            leap=jnp.where(leaps_here, plan.size, 0),
        ),
        error=series.error + jnp.where(leaps_here & stiff, driven_squaring.fit_error(sizes), 0),
        rounding=jnp.where(leaps_here, 2 * rounding, series.rounding),
        trusted=jnp.where(leaps_here, stiff, series.trusted),
        limit=jnp.where(stiff & (leaps_here | series.trusted), np.inf, series.limit),
    )


def _probe_strain(generator: Generator, interval: Interval, goal: Goal) -> Array:
    """How poorly the step resolves the users' functions and their slopes by their arguments."""
    generator, interval = lax.stop_gradient((generator, interval))
    length = jnp.abs(interval.h)
    # A slope may be infinite at the end of a step, as that of a root is.
    nodes = 0.001 + 0.998 * chebyshev.nodes(fit_degree(generator))
    # The second part lets a short step reach a cusp, which no polynomial fits.
    allowed = (goal.tol + 64 * roundoff()) * (10 * length + 1e-6 * generator.span)
    strains = [jnp.zeros_like(length)]
    for drive, sizes in zip(generator.varying, generator.probe_sizes, strict=True):
        probes = at_nodes(_real_probes, drive.signal, interval, nodes)
        for values, size in zip(probes, sizes, strict=True):
            scale = jnp.maximum(size, jnp.abs(values).max(0))
            fit = chebyshev.fit(values / scale[None])
            strain = generator.beyond_noise(interval, fit.fit_error, fit.swing) / allowed
            strains.append(jnp.where(jnp.isfinite(strain), strain, 0))
    return functools.reduce(jnp.maximum, strains)


def _real_probes(signal: Any, t: Array, dt: Array) -> list[Array]:
    return [p.real + 0.618 * p.imag if jnp.iscomplexobj(p) else p for p in signal.probes(t, dt)]


def probe_sizes(generator: Generator, start: Array) -> tuple[list[Array], ...]:
    """The largest value of each probe, from a thousand scattered times of the span."""
    if not any(drive.signal.is_opaque for drive in generator.varying if drive.signal):
        return tuple([] for _ in generator.varying)
    generator, start = lax.stop_gradient((generator, start))
    whole = Interval(start, jnp.zeros_like(start), jnp.broadcast_to(generator.span, start.shape))

    def largest(nodes: Any) -> Any:
        probes = tuple(at_nodes(_real_probes, d.signal, whole, nodes) for d in generator.varying)
        return jax.tree.map(lambda p: jnp.where(jnp.isfinite(p), jnp.abs(p), 0).max(0), probes)

    golden = (np.arange(1, 1025) * (math.sqrt(5) - 1) / 2 % 1).reshape(32, 32)
    return jax.tree.map(lambda x: x.max(0), lax.map(largest, golden.astype(start.dtype)))
