"""Two-level algebra on separate arrays, one for each component.

An *element* `(x, y, z, s)` stands for -i(xσx + yσy + zσz + s). A *rotation* `(w, x, y, z, s)`
stands for exp(-is)(w - i(xσx + yσy + zσz)). `None` is a component known to vanish.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import Numbers
from . import planes
from .elementary import computed_once, cos_and_sin, cos_and_sinc
from .split import Split, minus, plus, times

Components = tuple[Numbers | None, ...]


def _cross(a: Components, b: Components) -> Components:
    return tuple(minus(times(a[i], b[j]), times(a[j], b[i])) for i, j in ((1, 2), (2, 0), (0, 1)))


def _dot(a: Components, b: Components) -> Numbers | None:
    return plus(*(times(p, q) for p, q in zip(a, b, strict=True)))


def _stored(components: Components) -> Components:
    return tuple(None if c is None else computed_once(c) for c in components)


def commutator(a: Components, b: Components) -> Components:
    return (*(times(2, c) for c in _cross(a, b)), None)


def exp(element: Components, radius: float | None = None) -> Components:
    """The exponential. It is cheaper given a `radius` that the element's length is within."""
    *vector, phase = _stored(element)
    square = _dot(tuple(vector), tuple(vector))
    if square is None:
        return (jnp.ones_like(jnp.asarray(phase)), None, None, None, phase)
    if radius is None:
        angle = jnp.sqrt(square)
        cosine, sine = cos_and_sin(angle)
        sinc = jnp.where(angle > 0, sine / angle, 1)
    else:
        cosine, sinc = cos_and_sinc(square, radius)
    cosine, sinc = computed_once(cosine), computed_once(sinc)
    return (cosine, *(times(sinc, c) for c in vector), phase)


def compose(later: Components, earlier: Components) -> Components:
    a, b = later[1:4], earlier[1:4]
    vector = (
        plus(times(later[0], q), times(earlier[0], p), c)
        for p, q, c in zip(a, b, _cross(a, b), strict=True)
    )
    return (minus(times(later[0], earlier[0]), _dot(a, b)), *vector, plus(later[4], earlier[4]))


def identity(like: Array, *, with_phase: bool) -> Components:
    zero = jnp.zeros_like(like)
    return (zero + 1, zero, zero, zero, zero if with_phase else None)


def wrapped(rotation: Components) -> Components:
    """With the phase brought back near zero, where adding to it rounds least."""
    phase = rotation[4]
    if phase is not None:
        phase = phase - 2 * jnp.pi * jnp.floor(phase * (0.5 / jnp.pi) + 0.5)
    return (*rotation[:4], phase)


def length(difference: Components) -> Array:
    """A bound on the operator norm of the difference of two rotations."""
    norm = jnp.sqrt(jnp.asarray(_dot(difference[:4], difference[:4])))
    return norm if difference[4] is None else norm + jnp.abs(difference[4])


def flip(rotation: Components) -> Array:
    """The size of its off-diagonal elements, within a factor of √2."""
    zero = jnp.zeros_like(jnp.asarray(rotation[0]))
    return sum((jnp.abs(c) for c in rotation[1:3] if c is not None), zero)


def apply(rotation: Components, state: Array) -> Array:
    """The rotation applied to planes."""
    w, x, y, z = (lax.expand_dims(jnp.asarray(c), (0,)) for c in rotation[:4])
    up, down = (Split(state[level, 0], state[level, 1]) for level in (0, 1))
    rows = [Split(w, -z) * up + Split(-y, -x) * down, Split(y, -x) * up + Split(w, z) * down]
    rotated = jnp.stack([jnp.stack(row.parts) for row in rows])
    if rotation[4] is None:
        return rotated
    factor = Split(*cos_and_sin(-rotation[4]))
    return planes.collapse(factor.map(lambda part: planes.scale(part, rotated)))
