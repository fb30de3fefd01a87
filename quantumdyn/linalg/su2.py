"""The algebra of a two-level system as quaternions, with a separate array for each component.

An *element* `(x, y, z, s)` of the Lie algebra stands for -i(xσx + yσy + zσz + s). A *rotation* `(w,
x, y, z, s)` stands for the unitary exp(-is)(w - i(xσx + yσy + zσz)). Each component has the shape
`(lanes,)`, or is `None` if it is known to vanish.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import Numbers
from . import planes
from .elementary import computed_once, cos_and_sin, cos_and_sinc
from .split import Split, minus, plus, times

Components = tuple[Numbers | None, ...]


def _parts(rotation: Components) -> tuple[Numbers | None, Components, Numbers | None]:
    """The scalar part w, the vector part (x, y, z) and the phase s of a rotation."""
    return rotation[0], rotation[1:4], rotation[4]


def _cross(a: Components, b: Components) -> Components:
    return tuple(minus(times(a[i], b[j]), times(a[j], b[i])) for i, j in ((1, 2), (2, 0), (0, 1)))


def _dot(a: Components, b: Components) -> Numbers | None:
    return plus(*(times(p, q) for p, q in zip(a, b, strict=True)))


def _stored(components: Components) -> Components:
    return tuple(None if c is None else computed_once(c) for c in components)


def commutator(a: Components, b: Components) -> Components:
    """[a, b] of two elements: twice the cross product of their vectors, with no phase."""
    return (*(times(2, c) for c in _cross(a, b)), None)


def exp(element: Components, radius: float | None = None) -> Components:
    """The rotation exp(element) = exp(-is)(cos|v| - i sin|v| v·σ/|v|), with v = (x, y, z).

    It is cheaper if a `radius` with |v| ≤ `radius` is given.
    """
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
    """The product `later` · `earlier` of two rotations, by Hamilton's rule for quaternions."""
    a_scalar, a, a_phase = _parts(later)
    b_scalar, b, b_phase = _parts(earlier)
    vector = (
        plus(times(a_scalar, q), times(b_scalar, p), c)
        for p, q, c in zip(a, b, _cross(a, b), strict=True)
    )
    return (minus(times(a_scalar, b_scalar), _dot(a, b)), *vector, plus(a_phase, b_phase))


def identity(like: Array, *, with_phase: bool) -> Components:
    """The rotation that does nothing, with components of the shape and dtype of `like`."""
    zero = jnp.zeros_like(like)
    return (zero + 1, zero, zero, zero, zero if with_phase else None)


def wrapped(rotation: Components) -> Components:
    """The same rotation with its phase reduced to [-π, π], where adding to it rounds least."""
    scalar, vector, phase = _parts(rotation)
    if phase is not None:
        phase = phase - 2 * jnp.pi * jnp.floor(phase * (0.5 / jnp.pi) + 0.5)
    return (scalar, *vector, phase)


def length(difference: Components) -> Array:
    """A bound on the operator norm of the difference of two rotations."""
    scalar, vector, phase = _parts(difference)
    quaternion = (scalar, *vector)
    norm = jnp.sqrt(jnp.asarray(_dot(quaternion, quaternion)))
    return norm if phase is None else norm + jnp.abs(phase)


def flip(rotation: Components) -> Array:
    """|x| + |y|: the size of a rotation's off-diagonal elements, within a factor of √2."""
    zero = jnp.zeros_like(jnp.asarray(rotation[0]))
    return sum((jnp.abs(c) for c in rotation[1:3] if c is not None), zero)


def apply(rotation: Components, state: Array) -> Array:
    """The rotation applied to planes of shape `(2, 2, k, lanes)`."""
    scalar, vector, phase = _parts(rotation)
    w, x, y, z = (lax.expand_dims(jnp.asarray(c), (0,)) for c in (scalar, *vector))
    up, down = (Split(state[level, 0], state[level, 1]) for level in (0, 1))
    rows = [Split(w, -z) * up + Split(-y, -x) * down, Split(y, -x) * up + Split(w, z) * down]
    rotated = jnp.stack([jnp.stack(row.parts) for row in rows])
    if phase is None:
        return rotated
    factor = Split(*cos_and_sin(-phase))
    return planes.collapse(factor.map(lambda part: planes.scale(part, rotated)))
