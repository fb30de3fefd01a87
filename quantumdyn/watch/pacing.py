"""How long a packet on a grid may move between two looks, and not cross an edge unseen.

Two rates limit that time. The spread of energies ΔE bounds how fast the packet as a whole changes
(Mandelstam and Tamm). But a small, fast part, such as a freed electron, hardly shows in ΔE. So the
*tail* of highest momenta that holds more than `edge_limit` must not cover the empty stretch before
an end of the grid either. For U = exp(2πix/L), the tail's speed is ‖[H, U]ψ‖ / ‖ψ‖ times L/2π.

A look is rare beside the work of a step. So sums here are XLA's own, which run more slowly than
those of `linalg/planes.py`, and have fewer kernels to compile.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from ..linalg import planes, platform, shards
from ..linalg.elementary import computed_once, cos_and_sin, not_before
from ..methods.generator import Generator
from ..methods.kicks import Motion
from ..methods.splitting import can_split
from .grid_edges import PARTS_OF_AN_AXIS, Axis, Edges, populations_of

# In a time 1/ΔE a packet moves by at most twice its width, and a look at its flank is enough.
_UNSEEN_RADIANS = 3.0
# The tail has a point more on each side than holds `edge_limit`, so that it is never empty.
_MARGIN = 2
# The 32nd moment of a Gaussian bounds its part of one in a million to within a tenth.
_HALF_MOMENT = 16


class _Tails(NamedTuple):
    """Each is `(axes, k, lanes)`."""

    empty: Array  # the number of points at the two ends that together hold `edge_limit` at most
    size: Array  # ‖ψ‖² of the tail
    change: Array  # its ‖[H, U]ψ‖²


def longest_unseen(
    edges: Edges, generator: Generator, t: Array, dt: Array, left: Array, y: Array
) -> Array:
    """The time until the next look, for kets `y` that started with a norm of one."""
    norms = _products(y, y)
    rate = _rate_of_change(generator, t, dt, left, y, norms)
    if axes := [axis for axis in edges.axes if not axis.periodic]:
        # The parts of a look take turns, and so share their memory.
        y, limit = (not_before(x, rate) for x in (y, edges.limit * norms))
        borrowed: Array | float = 0.0
        if _is_separable(generator):
            spectra = dict(zip(edges.axes, edges.spectra(y), strict=True))
            motion = Motion(generator, t)
            tails = _tails_by_marginals(axes, spectra, motion, y, limit)
            borrowed = jnp.stack([_borrowed_speed(x, spectra[x], motion, limit) for x in axes])
        else:
            each, probe = [], _highest_momenta(edges.axes, y, limit)
            for axis in axes:
                each.append(_tail_by_actions(axis, generator, t, dt, y, probe, limit))
                y, probe, limit = (not_before(x, each[-1].change[0]) for x in (y, probe, limit))
            tails = _Tails(*map(jnp.stack, zip(*each, strict=True)))
        # Both are in units of the length of the axis.
        speed = (jnp.sqrt(tails.change * planes.reciprocal(tails.size)) + borrowed) / (2 * np.pi)
        points = np.array([axis.points for axis in axes], y.dtype)[:, None, None]
        distance = tails.empty.astype(y.dtype) / (2 * points) + 2 / PARTS_OF_AN_AXIS
        rate = jnp.maximum(rate, (speed / distance).max((0, 1)))
    return jnp.where(rate > 0, 1 / rate, np.inf)


def _products(a: Array, b: Array) -> Array:
    """The `(k, lanes)` real parts of ⟨a|b⟩."""
    return (a * b).sum((0, 1))


def _rate_of_change(
    generator: Generator, t: Array, dt: Array, left: Array, y: Array, norms: Array
) -> Array:
    """The largest ΔE in the near future, over the radians that may pass unseen."""
    inverse = planes.reciprocal(norms)

    def rate_after(later: Array) -> Array:
        moved = planes.times_i(generator.act(t, dt + later, y))
        rest = moved - (_products(y, moved) * inverse)[None, None] * y
        return jnp.sqrt(_products(rest, rest) * inverse).max(0) / _UNSEEN_RADIANS

    zero = jnp.zeros_like(t)
    if not generator.varying:
        return rate_after(zero)

    # H is taken as it is now, and then halfway to the next look and at that look.
    def with_another(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        highest, ahead = carry
        rate = rate_after(ahead * jnp.asarray(i, t.dtype) / 2)
        return jnp.maximum(highest, rate), jnp.where(i == 0, jnp.minimum(ahead, 1 / rate), ahead)

    ahead = jnp.minimum(left, 4 * generator.time_scale(t))
    # The loop spares a CPU two thirds of the compiling.
    return lax.fori_loop(0, 3, with_another, (zero, ahead), unroll=platform.is_accelerator())[0]


def _is_separable(generator: Generator) -> bool:
    """Whether H is T(p) + V(x) on one grid, and one device holds the state."""
    if shards.current() or not all(jax.tree.leaves(drive.kernel) for drive in generator.drives):
        return False
    kernels = [jax.tree.map(lambda x: x[..., 0], drive.kernel) for drive in generator.drives]
    varies = [False] * len(generator.constant) + [True] * len(generator.varying)
    return can_split(zip(kernels, varies, strict=True), coupled=True)


def _from_the_ends(axis: Axis, place: Numbers) -> Numbers:
    """The rank of a point, counting inward from the two ends in turn."""
    return axis.points - 1 - _from_the_middle(axis, place)


def _from_the_middle(axis: Axis, place: Numbers) -> Numbers:
    """The rank of a point, counting outward. A transform has the highest momenta in the middle."""
    return abs(2 * place - axis.points + 1) - (2 * place < axis.points - 1).astype(place.dtype)


def _tails_by_marginals(
    axes: Sequence[Axis], spectra: dict[Axis, Array], motion: Motion, y: Array, limit: Array
) -> _Tails:
    """For H = T(p) + V(x), which needs no action: V commutes with U, and U shifts p by a point."""
    marginals, order = list[Array](), list[np.ndarray]()
    for axis in axes:
        # [T, U] is U times the difference of T between neighbouring momenta.
        energies = [x.reshape(axis.before, axis.points, -1) for x in motion.kinetic.parts]
        squares = sum(jnp.square(jnp.roll(x, -1, 1) - x) for x in energies)
        weighted = spectra[axis] * jnp.reshape(squares, (len(y), 1, -1))
        marginals += map(axis.marginal, (populations_of(y), spectra[axis], weighted))
        ranks = [rank(axis, np.arange(axis.points)) for rank in (_from_the_ends, _from_the_middle)]
        order += [np.argsort(ranks[i]) for i in (0, 1, 1)]

    # Each axis has three marginals: the positions from the ends inward, the momenta from the
    # highest down, and those weighted by their speed squared. One running sum serves all, with
    # zeros after a shorter axis.
    starts = np.cumsum([0, *map(len, order)])
    places = np.full((len(order), max(map(len, order))), starts[-1], np.int32)
    for own, start, in_order in zip(places, starts, order, strict=False):
        own[: len(in_order)] = start + in_order
    joined = jnp.concatenate([*marginals, jnp.zeros_like(limit[None])])
    sums = jnp.cumsum(joined[places], 1).reshape(len(axes), 3, -1, *limit.shape)
    points = np.array([axis.points for axis in axes], np.int32)[:, None, None]
    counts = (sums[:, :2] <= limit[None, None, None]).sum(2, dtype=np.int32)
    last = jnp.minimum(counts[:, 1] + _MARGIN, points) - 1
    of_tails = jnp.take_along_axis(sums, last[:, None, None], 2, mode="promise_in_bounds")[:, :, 0]
    return _Tails(jnp.minimum(counts[:, 0], points), of_tails[:, 1], of_tails[:, 2])


def _borrowed_speed(axis: Axis, spectrum: Array, motion: Motion, limit: Array) -> Array:
    """What other momenta or factors add to the speed along an axis, as under a term pₓ·p_y.

    The tail of this axis does not show a part that is fast for that reason. By Markov's inequality
    for a high moment, all but `limit` of the state gains less than the result.
    """
    if axis.points == len(spectrum):
        return jnp.zeros_like(limit)
    squares = jnp.zeros((), limit.dtype)
    for part in motion.kinetic.parts:
        energies = part.reshape(axis.before, axis.points, -1, part.shape[-1])
        steps = jnp.roll(energies, -1, 1) - energies
        squares += jnp.square(steps - steps[:1, :, :1]).reshape(len(spectrum), 1, -1)
    squares = jnp.where(spectrum * len(spectrum) > limit[None], squares, 0)
    fastest = squares.max(0)
    moment = (spectrum * (squares * planes.reciprocal(fastest)[None]) ** _HALF_MOMENT).sum(0)
    return jnp.sqrt(
        fastest * jnp.minimum(moment * planes.reciprocal(limit), 1) ** (1 / _HALF_MOMENT)
    )


def _highest_momenta(axes: Sequence[Axis], y: Array, limit: Array) -> Array:
    """The sum of the tails of all axes, each with a norm of one.

    Under a term such as pₓ·p_y, it is the tail of one axis that is fast along another.
    """
    total = jnp.zeros_like(y)
    for axis in axes:
        places, waves = _places(axis, y, limit)[:, None], axis.transform(y)
        count = _count_within(axis, waves, _from_the_middle, limit)[None, None]
        in_the_tail = _from_the_middle(axis, places) < (count + _MARGIN).astype(y.dtype)
        tail = axis.transform(jnp.where(in_the_tail, waves, 0), inverse=True)
        size = _products(tail, tail)
        total += tail * jnp.sqrt(planes.reciprocal(size))[None, None]
        y, limit = (not_before(x, size[0]) for x in (y, limit))
    return total


def _tail_by_actions(
    axis: Axis, generator: Generator, t: Array, dt: Array, y: Array, tail: Array, limit: Array
) -> _Tails:
    """That of one axis, for any H, given the `_highest_momenta`."""
    places = _places(axis, y, limit)[:, None]
    empty = _count_within(axis, y, _from_the_ends, limit)
    angles = places * (2 * np.pi / axis.points)
    cosine, sine = map(computed_once, cos_and_sin(angles))

    def turned(y: Array) -> Array:
        return cosine * y + sine * planes.times_i(y)

    moved = turned(generator.act(t, dt, tail))
    tail = not_before(tail, _products(moved, moved)[0])
    change = generator.act(t, dt, turned(tail)) - moved
    return _Tails(empty, jnp.ones_like(limit), _products(change, change))


def _places(axis: Axis, y: Array, limit: Array) -> Array:
    """`(levels, 1, lanes)`. What follows from them is found anew, and not held between looks."""
    return not_before(axis.places(len(y)).astype(y.dtype)[:, None, None], limit[0])


def _count_within(
    axis: Axis, y: Array, rank: Callable[[Axis, Numbers], Numbers], limit: Array
) -> Array:
    """How many points, in the order of their `rank`, together hold no more than `limit`."""
    populations = populations_of(y)
    if not shards.current():
        in_order = axis.marginal(populations)[np.argsort(rank(axis, np.arange(axis.points)))]
        return (jnp.cumsum(in_order, 0) <= limit[None]).sum(0, dtype=np.int32)
    ranks = rank(axis, _places(axis, y, limit))

    # By bisection, since a running sum would gather the state.
    def refine(i: Array, count: Array) -> Array:
        more = count + (np.int32(2 ** axis.points.bit_length()) >> (i + 1))
        held = jnp.where(ranks < more[None].astype(y.dtype), populations, 0).sum(0)
        return jnp.where((held <= limit) & (more <= axis.points), more, count)

    start = jnp.zeros(y.shape[2:], np.int32)
    return lax.fori_loop(np.int32(0), np.int32(axis.points.bit_length()), refine, start)
