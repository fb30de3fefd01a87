"""The generator of a master equation, acting on packed density matrices.

A Hermitian ρ is *packed* as the real matrix Re ρ + Im ρ, which has the same norm and half the
numbers. Multiplying ρ by i transposes that matrix, so every map that keeps ρ Hermitian is real.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype
from ..linalg import planes, shards
from ..linalg.split import Split, minus
from .composite import Sum, terms_of
from .explicit import Banded, Dense, Rows
from .kernel import Kernel, with_lane
from .sandwiches import sandwiched
from .sharded import for_shards
from .structure import from_entries, merged

_LARGEST_DENSE = 9


def pack(rho: Array) -> Array:
    """A Hermitian `(..., n, n)` matrix as `(..., n²)` real numbers."""
    return (rho.real + rho.imag).reshape(*rho.shape[:-2], -1)


def unpack(packed: Array) -> Array:
    """The inverse of `pack`. It is linear, so complex numbers give a general matrix."""
    n = round(packed.shape[-1] ** 0.5)
    square = packed.reshape(*packed.shape[:-1], n, n)
    even, odd = (square + square.mT) / 2, (square - square.mT) / 2
    return even + 1j * odd if jnp.iscomplexobj(packed) else lax.complex(even, odd)


def pack_general(matrix: Array) -> Array:
    """The complex numbers that `unpack` turns into `matrix`."""
    return ((0.5 - 0.5j) * matrix + (0.5 + 0.5j) * matrix.mT).reshape(*matrix.shape[:-2], -1)


class Sandwich(NamedTuple):
    """weight · left ρ right†. Without `right`, it is `left` again."""

    weight: Array
    left: Kernel
    right: Kernel | None = None

    @property
    def sides(self) -> tuple[Kernel, Kernel]:
        return self.left, self.left if self.right is None else self.right


class Superoperator(Kernel):
    """i times the map ρ → -i(Hρ - ρH†) + Σ sandwiches, which must keep ρ Hermitian.

    It acts on real planes that hold a packed ρ, as `(n², 1, k, lanes)` or as `(n, n, k, lanes)`.
    XLA vectorises the second form better.
    """

    hamiltonian: Kernel
    sandwiches: tuple[Sandwich, ...] = ()

    def act(self, y: Array, axis: int = 0) -> Split:
        n, one = self.hamiltonian.size, np.ones(1, y.dtype)
        square = y.reshape(*y.shape[:axis], n, n, 1, *y.shape[axis + 2 :])
        pairs: list[tuple[Split, Kernel | None, Kernel | None]] = [
            (Split(s.weight), *s.sides) for s in self.sandwiches
        ]
        for kernel in terms_of(self.hamiltonian):
            pairs += [(Split(None, -one), kernel, None), (Split(None, one), None, kernel)]
        direct, mirrored = sandwiched(pairs, square, axis)
        # If the map turns the packed matrix into Z, the packed result is Re Z - (Im Z)ᵀ.
        kept, turned = minus(direct.re, mirrored.im), minus(direct.im, mirrored.re)
        return Split(turned, kept).map(lambda part: part.reshape(*y.shape[:-1], -1))

    def dag(self) -> "Superoperator":
        # The factor i changes sign, and so does that before H.
        sandwiches = (Sandwich(-w, a.dag(), b and b.dag()) for w, a, b in self.sandwiches)
        return Superoperator(self.size, self.hamiltonian.dag(), tuple(sandwiches))

    def dense(self) -> Split:
        acted = with_lane(self).act(planes.identity(self.size, 1))
        return Split(None, planes.collapse_times_minus_i(acted)[:, 0, :, 0])

    def bound(self) -> Array:
        diagonal, rest = self.hamiltonian.split_diagonal()
        bound = jnp.zeros((), real_dtype()) if rest is None else 2 * rest.bound()
        if diagonal is not None:
            spread = 0.0 if diagonal.re is None else jnp.ptp(diagonal.re)
            bound += jnp.hypot(spread, 0.0 if diagonal.im is None else 2 * abs(diagonal.im).max())
        for sandwich in self.sandwiches:
            a, b = sandwich.sides
            bound += jnp.abs(sandwich.weight) * a.bound() * b.bound()
        return bound

    @property
    def width(self) -> int:
        return 2 * self.hamiltonian.width + sum(2 * s.left.width for s in self.sandwiches)


def plane_shape(n: int) -> tuple[int, int]:
    """The first two axes of planes that hold packed `(n, n)` matrices."""
    return (n**2, 1) if n**2 <= _LARGEST_DENSE else (n, n)


def fastest_form(kernel: Kernel) -> Kernel:
    """The form in which the time loop applies it: a very small superoperator as a matrix."""
    if not isinstance(kernel, Superoperator):
        return for_shards(kernel)
    if kernel.size <= _LARGEST_DENSE and not shards.current():
        return Dense(kernel.size, kernel.dense())
    return shards.whole(kernel)


def for_matrices(kernel: Kernel) -> Kernel:
    """The same operator in the explicit form that acts fastest on a density matrix.

    Beside one of those, nothing of the operator's own size is large.
    """
    n = kernel.size
    if isinstance(kernel, Dense) or (isinstance(kernel, Banded) and kernel.width <= 5):
        return kernel
    if any(isinstance(getattr(term, "kernel", term), Dense) for term in terms_of(kernel)):
        return Dense(n, kernel.dense())
    entries = kernel.entries()
    on_diagonal = entries.rows == entries.columns
    if on_diagonal.all():
        return from_entries(n, entries)
    # Apart, since the rest is often real where the diagonal is not.
    rest = merged(n, entries.select(~on_diagonal))
    widest = max(np.bincount(where).max() for where in rest[:2])
    if len(np.unique(rest.columns - rest.rows)) <= min(1.5 * widest, 31):
        return from_entries(n, entries)
    if widest > min(n / 8, 48):
        return Dense(n, kernel.dense())
    diagonal = [from_entries(n, entries.select(on_diagonal))] if on_diagonal.any() else []
    return Sum(n, (*diagonal, Rows.of(n, rest))) if diagonal else Rows.of(n, rest)
