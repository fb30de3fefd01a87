"""Steps as explicit propagators: rotations for a Hermitian qubit, and matrices otherwise.

Elements and propagators are tuples of components, in which `None` is zero.
"""

import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from ..linalg import planes, su2
from ..linalg.elementary import computed_once
from ..linalg.split import plus
from ..linalg.su2 import Components
from .faint import faint_norms
from .generator import Drive, Generator

# The one component of an element or a propagator of `Matrices`.
Matrix = tuple[Numbers, ...]


def combine(*terms: tuple[Array | float, Components]) -> Components:
    """Σ coefficient · element, for numbers or `(lanes,)` coefficients."""

    def scaled(coefficient: Array | float, x: Array | None) -> Array | None:
        if x is None or isinstance(coefficient, int | float):
            return x if x is None or coefficient == 1 else coefficient * x
        return planes.scale(coefficient, x)

    rows = [[scaled(c, x) for x in element] for c, element in terms]
    return tuple(plus(*column) for column in zip(*rows, strict=True))


class Qubit:
    """The state is the rotation so far, whatever the number of columns."""

    commutator = staticmethod(su2.commutator)
    length = staticmethod(su2.length)

    def element(self, drive: Drive) -> Components:
        assert drive.pauli is not None
        return drive.pauli

    def exp(self, a: Components, radius: float | None = None) -> Components:
        return su2.exp(a, radius)

    def compose(self, later: Components, earlier: Components) -> Components:
        return tuple(c if c is None else computed_once(c) for c in su2.compose(later, earlier))

    def start(self, generator: Generator, initial: Array) -> Components:
        with_phase = any(self.element(drive)[3] is not None for drive in generator.drives)
        return su2.identity(initial[0, 0, 0], with_phase=with_phase)

    def advance(self, propagator: Components, state: Components) -> Components:
        return su2.wrapped(su2.compose(propagator, state))

    def read(self, state: Components, initial: Array) -> Array:
        return su2.apply(state, initial)

    def faint_error(
        self, difference: Components, step: Components, state: Components
    ) -> tuple[Array, Array]:
        """What a `difference` of two steps does to the faint part of the state, and that's size."""
        return su2.flip(difference), su2.flip(state) + su2.flip(step)


class Matrices:
    """One component, which is a matrix as planes."""

    def __init__(self, parts: int) -> None:
        self.parts = parts

    def commutator(self, a: Matrix, b: Matrix) -> Components:
        return (None if a[0] is None or b[0] is None else planes.commutator(a[0], b[0]),)

    @staticmethod
    def length(difference: Matrix) -> Array:
        """The Frobenius norm."""
        return jnp.sqrt(planes.sum_over_state(jnp.square(difference[0])))

    def element(self, drive: Drive) -> Components:
        identity = planes.identity(drive.kernel.size, self.parts)
        return (planes.collapse_times_minus_i(drive.kernel.act(identity)),)

    def exp(self, a: Matrix, radius: float | None = None) -> Matrix:
        return (planes.expm(a[0], self.length(a)),)

    def compose(self, later: Matrix, earlier: Matrix) -> Components:
        return (planes.matmul(later[0], earlier[0]),)

    def start(self, generator: Generator, initial: Array) -> Array:
        return initial

    def advance(self, propagator: Matrix, state: Array) -> Array:
        return planes.matmul(propagator[0], state)

    def read(self, state: Array, initial: Array) -> Array:
        return state

    def faint_error(self, difference: Matrix, step: Matrix, state: Array) -> tuple[Array, Array]:
        return faint_norms(self.advance(difference, state), state, self.advance(step, state))


Algebra = Qubit | Matrices


def algebra_of(generator: Generator) -> Algebra:
    return Qubit() if generator.is_qubit else Matrices(generator.parts)


def constant_part(algebra: Algebra, generator: Generator, t: Array, h: Array) -> Components:
    """-i h H for the constant drives."""
    zero = tuple(None for _ in algebra.element(generator.drives[0]))
    return combine((1, zero), *((h * d.level(t), algebra.element(d)) for d in generator.constant))
