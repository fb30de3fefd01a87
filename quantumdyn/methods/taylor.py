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
from . import quadrature
from .base import Assessment, Goal, Method
from .generator import Generator, Interval, at_nodes
from .series import Expansion, most_terms, new_history, sum_series, terms_needed

# A step may overshoot the reach that it aimed for by this much.
_LENIENCE = 1.3


class Plan(NamedTuple):
    expansion: Expansion
    terms: Array
    size: Array  # a bound on ‖h H‖
    pulled: Expansion  # what reverse mode finds the cotangent of
    mirrored: Expansion | None = None  # the same step from its other end


class Scratch(NamedTuple):
    history: Any


def _degree() -> int:
    return 10 if is_double() else 6


def reach(rate: Array, goal: Goal) -> Array:
    """The ‖h H‖ to aim for. Longer steps need fewer terms in all, but cancel more digits."""
    roundings_allowed = goal.per_time / (roundoff() * rate + jnp.finfo(rate.dtype).tiny)
    return jnp.log(jnp.clip(roundings_allowed, math.exp(1.5), math.exp(5 if is_double() else 3)))


class Taylor(Method):
    """The Taylor series of the state in time, for signals fitted by polynomials on each step.

    A term costs one action of each operator in its own structure, and the number of terms
    follows from a bound that holds for every state. It is the default for smooth drives on three
    or more levels, and for those not known to be Hermitian. Its order is that of the fit: 11 in
    double precision and 7 in single. It keeps about 60 states (30 in single precision).
    """

    order = 11

    def _time_scales_in_a_step(self, goal: Goal) -> Array | float:
        widest = 0.5 / float(np.diff(chebyshev.nodes(_degree())).max())
        if not goal.derivatives:
            return widest
        # A signal of zero amplitude shows no misfit, but its derivative needs the same fit.
        power = _degree() + 1
        return jnp.minimum(widest, 4 * rough_power(goal.tol * math.factorial(power) / 4, 1 / power))

    def _longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        rate = generator.steady_rate(t)
        return reach(rate, goal) / rate

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Assessment:
        t, _, h = interval
        nodes = chebyshev.nodes(_degree())
        samples = [computed_once(d.sample(interval, nodes)) for d in generator.varying]
        length, tail = (
            lax.stop_gradient(jnp.abs(h)),
            self._tail(jnp.abs(lax.stop_gradient(h)), goal),
        )
        # Quadrature takes a derivative from the series as it is.
        by_quadrature = goal.pulled and bool(generator.varying)

        def series(samples: list[Array]) -> tuple[Expansion, Array, Array, list[Any]]:
            fits = list(zip(map(chebyshev.fit, samples), generator.varying, strict=True))
            expansion = Expansion(
                tuple((h * d.level(t), d.kernel) for d in generator.steady),
                tuple((h[None] * fit.monomials, d.kernel) for fit, d in fits),
            )
            fits = lax.stop_gradient(fits)
            constant = (
                np.eye(expansion.degree + 1, 1, dtype=h.dtype) * generator.steady_rate(t)[None]
            )
            parts = (jnp.abs(fit.monomials) * d.bound[None] for fit, d in fits)
            sizes = length[None] * sum(parts, constant)
            terms = terms_needed(sizes, tail, goal.tol, goal.derivatives - by_quadrature)
            return expansion, terms, sizes, fits

        expansion, terms, sizes, fits = series(samples)
        mirrored = None
        if by_quadrature and not generator.hermitian:
            mirrored, more, *_ = series([values[::-1] for values in samples])
            terms = jnp.maximum(terms, more)
        pulled = quadrature.sampled(generator, interval) if by_quadrature else expansion

        rate, rounding = generator.rate_and_rounding(interval, [fit[2:] for fit, _ in fits])
        j = np.arange(len(sizes))
        size, slope = planes.small_product(np.stack([1 / (j + 1), j >= 0]), sizes)
        aim, enough = reach(rate, goal), terms <= most_terms()
        # `size` grows locally as the power slope/size of the step.
        limit = jnp.where(size > 0, length * rough_power(aim / size, size / slope), np.inf)
        return Assessment(
            plan=Plan(expansion, jnp.minimum(terms, most_terms()), size, pulled, mirrored),
            error=length * sum((fit.misfit * d.bound for fit, d in fits), jnp.zeros_like(t)),
            rounding=rounding + 0.4 * roundoff() * jnp.exp(jnp.minimum(size, 2 * aim)),
            trusted=enough & (size <= _LENIENCE * aim),
            limit=jnp.where(enough, limit, jnp.minimum(limit, 0.7 * length)),
            residual=tail,
            strain=_probe_strain(generator, interval, goal) if goal.derivatives else 0.0,
        )

    def _tail(self, length: Array, goal: Goal) -> Array:
        """The error that cutting the series off may leave."""
        return jnp.maximum(0.1 * goal.per_time * length, roundoff() / 4)

    def _advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        terms = jnp.where(accepted, plan.terms, 0)
        state, history = sum_series(plan.expansion, terms, state, scratch.history)
        return state, scratch._replace(history=history)

    def _undo(
        self, plan: Plan, y: Array, cotangent: Array, scratch: Scratch, accepted: Array
    ) -> tuple[Array, Array, Expansion, Scratch]:
        """A unitary step back: the earlier state, its cotangent, and that of `plan.pulled`."""
        terms, both = jnp.where(accepted, plan.terms, 0), jnp.concatenate([y, cotangent], axis=2)
        inside, both, history = quadrature.along_step(plan.expansion, terms, both, scratch.history)
        states, cotangents = jnp.split(inside, 2, axis=3)
        # The step runs against time, so the integral over it has the other sign.
        pulled = quadrature.by_samples(plan.pulled, states, -cotangents, accepted)
        y, cotangent = jnp.split(both, 2, axis=2)
        return y, cotangent, pulled, Scratch(history)

    def _replay(
        self, plan: Plan, before: Array, cotangent: Array, scratch: Scratch, accepted: Array
    ) -> tuple[Array, Expansion, Scratch]:
        """The cotangents of the state `before` a step and of `plan.pulled`, from that after it."""
        assert plan.mirrored is not None
        terms = jnp.where(accepted, plan.terms, 0)
        states, _, history = quadrature.along_step(plan.expansion, terms, before, scratch.history)
        back = plan.mirrored.transposed()
        cotangents, cotangent, history = quadrature.along_step(back, terms, cotangent, history)
        pulled = quadrature.by_samples(plan.pulled, states, cotangents[::-1], accepted)
        return cotangent, pulled, Scratch(history)

    def _scratch(self, generator: Generator, state: Any, *, taped: bool = False) -> Scratch:
        if generator.varying:
            return Scratch(new_history(state, _degree()))
        return Scratch(new_history(state, 0) if taped else None)

    def _working_numbers(self, generator: Generator) -> int:
        states = 8 + (_degree() + most_terms() if generator.varying else 0)
        return states * 2 * generator.size * generator.columns


def _probe_strain(generator: Generator, interval: Interval, goal: Goal) -> Array:
    """How poorly the step resolves the users' functions and their slopes by their arguments."""
    generator, interval = lax.stop_gradient((generator, interval))
    length = jnp.abs(interval.h)
    # Probes are not kept off the edges, so the nodes are.
    nodes = 0.001 + 0.998 * chebyshev.nodes(_degree())
    # The second part lets a short step cross a kink, which no polynomial fits.
    allowed = (goal.tol + 64 * roundoff()) * (10 * length + 1e-2 * generator.span)
    strains = [jnp.zeros_like(length)]
    for drive, sizes in zip(generator.varying, generator.probe_sizes, strict=True):
        probes = at_nodes(_real_probes, drive.signal, interval, nodes)
        for values, size in zip(probes, sizes, strict=True):
            scale = jnp.maximum(size, jnp.abs(values).max(0))
            strain = chebyshev.fit(values / scale[None]).misfit * length / allowed
            strains.append(jnp.where(jnp.isfinite(strain), strain, 0))
    return functools.reduce(jnp.maximum, strains)


def _real_probes(signal: Any, t: Array, dt: Array) -> list[Array]:
    return [p.real + 0.618 * p.imag if jnp.iscomplexobj(p) else p for p in signal._probes(t, dt)]


def probe_sizes(generator: Generator, start: Array) -> tuple[list[Array], ...]:
    """The largest value of each probe, from a thousand scattered times of the span."""
    if not any(drive.signal._is_opaque for drive in generator.varying if drive.signal):
        return tuple([] for _ in generator.varying)
    generator, start = lax.stop_gradient((generator, start))
    whole = Interval(start, jnp.zeros_like(start), jnp.broadcast_to(generator.span, start.shape))

    def largest(nodes: Any) -> Any:
        probes = tuple(at_nodes(_real_probes, d.signal, whole, nodes) for d in generator.varying)
        return jax.tree.map(lambda p: jnp.where(jnp.isfinite(p), jnp.abs(p), 0).max(0), probes)

    golden = (np.arange(1, 1025) * (math.sqrt(5) - 1) / 2 % 1).reshape(32, 32)
    return jax.tree.map(lambda x: x.max(0), lax.map(largest, golden.astype(start.dtype)))
