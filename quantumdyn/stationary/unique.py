"""The steady state of trace one, its error, and whether it is the only one.

It is solved and bounded in the block of elements that holds the trace. No error arises outside that
block, so a slow mode there amplifies nothing: the bit flip of a cat state is one. Such a mode could
still be a second steady state, so the other blocks are probed too, unless the jumps rule that out.
"""

from typing import NamedTuple

import jax
import numpy as np

from .._arrays import Numbers, all_finite, namespace, without_derivatives
from .._precision import dry_run, roundoff
from ..linalg.either import generic_like, matmul, norm, scan
from .liouvillian import Liouvillian
from .resolvent import ROUGHLY, Resolvent, fullest_level, on_host_if_planned

# Where rounding alone could move the state by this much, it is as good as not unique.
_SINGULAR = 0.02
# A probe is solved if this much of it is left, over the number of levels. A mode that does not
# decay would leave its share of a generic vector.
_PROBE_LEFT = 0.03
# The solves share one loop, so that XLA compiles them once. That for the state is followed by two
# for a probe inside the block, and two for one outside it.
_STATE, _INSIDE, _OUTSIDE, _SOLVES = 0, 1, 3, 5


class Unique(NamedTuple):
    state: Numbers
    error: Numbers
    gain: Numbers  # how much an error in the equations can be amplified
    depth: Numbers  # of its refinement
    is_unique: Numbers


def unique_state(liouvillian: Liouvillian, tol: Numbers) -> Unique:
    return _find(liouvillian, tol) if liouvillian.on_host else _differentiable(liouvillian, tol)


@jax.custom_jvp
def _differentiable(liouvillian: Liouvillian, tol: Numbers) -> Unique:
    real = jax.ShapeDtypeStruct((), liouvillian.scale.dtype)
    state = jax.ShapeDtypeStruct((liouvillian.kernel.size,), liouvillian.dtype)
    types = Unique(state, real, real, real, jax.ShapeDtypeStruct((), bool))
    return on_host_if_planned(_find, types, liouvillian, tol)


@_differentiable.defjvp
def _jvp(
    primals: tuple[Liouvillian, Numbers], tangents: tuple[Liouvillian, Numbers]
) -> tuple[Unique, Unique]:
    """By the implicit function theorem: -𝓛 dρ = d𝓛 ρ, with tr dρ = 0."""
    found, liouvillian = _differentiable(*primals), primals[0]
    _, source = jax.jvp(lambda own: own(found.state), primals[:1], tangents[:1])
    resolvent, pin = _pinned(liouvillian, found.state)
    moved = resolvent.solve(source, found.depth, pin=pin, strict=True)
    moved -= found.state * (liouvillian.identity.astype(moved.dtype) * moved).sum()
    zero = 0 * jax.lax.stop_gradient(liouvillian.scale)
    return found, Unique(moved, zero, zero, zero, np.zeros((), jax.dtypes.float0))


def drifts_by_rounding(liouvillian: Liouvillian, state: Numbers) -> Numbers:
    """Three samples of how the rounding of its equations may move the state, as matrices.

    They lie mostly along the slowest modes.
    """
    frozen, x = without_derivatives((liouvillian, state))
    resolvent, pin = _pinned(frozen, x)
    sizes = 2 * roundoff() * frozen.terms()(x).astype(x.dtype)

    def sample(signs: Numbers, _: Numbers) -> tuple[Numbers, Numbers]:
        moved = resolvent.solve(signs * sizes, ROUGHLY, pin=pin)
        moved -= x * (frozen.identity.astype(x.dtype) * moved).sum()
        return namespace(x).roll(signs, 1), frozen.as_matrix(moved)

    return scan(sample, generic_like(x), np.arange(3))[1]


def _at_rest(liouvillian: Liouvillian, anchor: Numbers | None = None) -> Resolvent:
    zero = namespace(liouvillian.scale).zeros((), liouvillian.dtype)
    return Resolvent(liouvillian, zero, bordered=True, anchor=anchor)


def _pinned(
    liouvillian: Liouvillian, x: Numbers, resolvent: Resolvent | None = None
) -> tuple[Resolvent, Numbers | None]:
    """A resolvent and a pin that put the trace in the equation of the fullest level of x."""
    if liouvillian.is_lindblad:
        return resolvent or _at_rest(liouvillian), fullest_level(x)
    return _at_rest(liouvillian, fullest_level(x)), None


def _find(liouvillian: Liouvillian, tol: Numbers) -> Unique:
    xp, n, resolvent = namespace(liouvillian.scale), liouvillian.size, _at_rest(liouvillian)
    eye, rows = liouvillian.identity.astype(liouvillian.dtype), resolvent.row_sizes()
    generic, block = generic_like(eye), liouvillian.block_of_trace()
    inside, outside = (
        xp.where(x, generic, 0) for x in (block, ~block & ~_all_decays_to_one_level(liouvillian))
    )
    share = float(_PROBE_LEFT / 3 / n * rows.min() / rows.max()) if liouvillian.on_host else 0.0

    # The first solve gives the state's large elements. Then two steps of inverse iteration find how
    # much an error in the equations, each relative to its own size, can be amplified. Two more do
    # that outside the block.
    def solve(probe: Numbers, step: Numbers) -> tuple[Numbers, tuple[Numbers, Numbers, Numbers]]:
        probe = xp.where(step == _INSIDE, inside, xp.where(step == _OUTSIDE, outside, probe))
        weights = (rows / xp.maximum(norm(probe), roundoff())).astype(eye.dtype)
        b = xp.where(step == _STATE, resolvent.border * resolvent.anchor, weights * probe)
        answer, converged = resolvent.attempt(
            b, share=share if liouvillian.on_host and step != _STATE else 0.0
        )
        return answer, (
            answer,
            norm((b - resolvent.apply(answer)) / rows.astype(eye.dtype)),
            converged,
        )

    _, (answers, misses, converged) = scan(solve, generic, np.arange(_SOLVES))
    gain, elsewhere = (
        xp.maximum(norm(answers[i]), norm(answers[i + 1])) for i in (_INSIDE, _OUTSIDE)
    )

    if dry_run.value and liouvillian.on_host and not converged[_STATE]:
        return Unique(
            eye / n, np.zeros(()), np.zeros(()), depth=tol, is_unique=np.True_
        )  # The solves were only recorded.

    rough = xp.where(converged[_STATE], answers[_STATE], np.nan)
    pinned, pin = _pinned(liouvillian, rough, resolvent)
    # What GMRES leaves in the equation of a slow decay must not be amplified beyond `tol`.
    depth = xp.fmin(liouvillian.depth(rough, tol), tol * rows.min() / (20 * n * gain))
    x = pinned.refined(pinned.border * fullest_level(rough), depth, pin, rough)
    trace = (eye * x).sum()
    x /= trace

    left, noise = abs(liouvillian(x)) / rows, liouvillian.terms()(x) / rows
    error = 2 * gain * (norm(left) + 2 * roundoff() * norm(noise)) + 4 * roundoff() * norm(x)
    is_unique = xp.maximum(gain, elsewhere) * roundoff() * n**0.5 < _SINGULAR
    is_unique &= xp.maximum(misses[_INSIDE], misses[_OUTSIDE]) < _PROBE_LEFT / n
    if not liouvillian.is_lindblad:
        # The bordered equations have a solution even if 𝓛 has no steady state. It misses the trace.
        is_unique &= abs(trace - 1) < roundoff() ** 0.5 + 100 * gain * roundoff()
    if not liouvillian.factorises:
        # If even the state was not found, the solver is to blame.
        is_unique |= ~all_finite(x)
    return Unique(x, error, gain, depth, is_unique)


def _all_decays_to_one_level(liouvillian: Liouvillian) -> Numbers:
    """Whether some jumps lead from every state to one level, as the loss of photons does.

    Each steady state lives on a subspace that the jumps map into itself. Jumps that can fire only
    finitely often leave a state in it that they all annihilate. If there is just one such state,
    all those subspaces share it, and there is just one steady state.
    """
    xp, n = namespace(liouvillian.scale), liouvillian.size
    links = liouvillian.jumps() != 0
    # With one element in a row, a jump annihilates no superposition of levels that it acts on.
    is_simple = (links.sum(2) <= 1).all(1)
    is_down, is_up = (is_simple & ~triangle(links).any((1, 2)) for triangle in (xp.tril, xp.triu))

    def leave_one_level(chosen: Numbers) -> Numbers:
        return (~(links & chosen[:, None, None]).any((0, 1))).sum() == 1

    one_way = leave_one_level(is_down) | leave_one_level(is_up)
    if liouvillian.on_host and one_way:
        return one_way
    # Together, those that lead down and those that lead up must not close a loop.
    paths = (links & (is_down | is_up)[:, None, None]).any(0)
    for _ in range(n.bit_length()):
        paths = matmul(paths.astype(np.float32), paths.astype(np.float32)) > 0
    return one_way | (leave_one_level(is_down | is_up) & ~paths.any())
