"""The generator of a master equation, acting on packed density matrices.

    dρ/dt = -i(Hρ - ρH†) + Σ_k w_k A_k ρ B_k†

In Lindblad's equation, H includes the term -(i/2) Σ_k w_k L_k†L_k, and A_k = B_k = L_k.

A Hermitian ρ is *packed* as the real matrix Re ρ + Im ρ. That loses nothing, since Re ρ is
symmetric and Im ρ antisymmetric, and it has the same norm and half the numbers. Multiplying ρ by i
transposes that matrix, so every map that keeps ρ Hermitian is real.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from .._precision import real_dtype
from ..linalg import planes, shards
from ..linalg.split import Split, minus
from .composite import Sum, terms_of
from .explicit import Banded, Dense, Rows
from .kernel import Kernel, with_lane
from .sandwiches import SandwichTerm, sandwiched
from .sharded import for_shards
from .structure import from_entries, merged

# A superoperator of up to this size n², that of a qutrit, is applied as a dense matrix.
_LARGEST_DENSE = 9


def pack(rho: Numbers) -> Numbers:
    """A Hermitian `(..., n, n)` matrix as `(..., n²)` real numbers."""
    return (rho.real + rho.imag).reshape(*rho.shape[:-2], -1)


def unpack(packed: Numbers) -> Numbers:
    """The inverse of `pack`. It is linear, so complex numbers give a general matrix."""
    n = round(packed.shape[-1] ** 0.5)
    square = packed.reshape(*packed.shape[:-1], n, n)
    even, odd = (square + square.mT) / 2, (square - square.mT) / 2
    is_complex = isinstance(packed, np.ndarray) or jnp.iscomplexobj(packed)
    return even + 1j * odd if is_complex else lax.complex(even, odd)


def pack_general(matrix: Numbers) -> Numbers:
    """The complex `(..., n²)` numbers that `unpack` turns into any `(..., n, n)` matrix."""
    return ((0.5 - 0.5j) * matrix + (0.5 + 0.5j) * matrix.mT).reshape(*matrix.shape[:-2], -1)


class Sandwich(NamedTuple):
    """The map ρ → weight · left ρ right†. If `right` is None, it is the same as `left`."""

    weight: Array
    left: Kernel
    right: Kernel | None = None

    @property
    def sides(self) -> tuple[Kernel, Kernel]:
        return self.left, self.left if self.right is None else self.right


class PackedGenerator(Kernel):
    """i𝓛, for the generator 𝓛ρ = -i(Hρ - ρH†) + Σ sandwiches, which must keep ρ Hermitian.

    The factor i gives a master equation the form of Schrödinger's, dρ/dt = -i (i𝓛) ρ. It acts on
    real planes that hold a packed ρ, as `(n², 1, k, lanes)` or as `(n, n, k, lanes)`. XLA
    vectorises the second form better.
    """

    hamiltonian: Kernel
    sandwiches: tuple[Sandwich, ...] = ()

    def act(self, y: Array, axis: int = 0) -> Split:
        n = self.hamiltonian.size
        one = np.ones(1, y.dtype)
        square = y.reshape(*y.shape[:axis], n, n, 1, *y.shape[axis + 2 :])
        pairs: list[SandwichTerm] = [(Split(s.weight), *s.sides) for s in self.sandwiches]
        for kernel in terms_of(self.hamiltonian):
            pairs += [(Split(None, -one), kernel, None), (Split(None, one), None, kernel)]
        direct, mirrored = sandwiched(pairs, square, axis)
        # If the map turns the packed matrix into Z, the packed result is Re Z - (Im Z)ᵀ.
        # With Z = direct + mirroredᵀ, that is `upright` - `transposed`ᵀ. The solver's factor -i
        # does the transposition, in `planes.collapse_times_minus_i`.
        upright = minus(direct.re, mirrored.im)
        transposed = minus(direct.im, mirrored.re)
        return Split(transposed, upright).map(lambda part: part.reshape(*y.shape[:-1], -1))

    def dag(self) -> "PackedGenerator":
        # The factor i changes sign, and so does that before H.
        sandwiches = (Sandwich(-w, a.dag(), b and b.dag()) for w, a, b in self.sandwiches)
        return PackedGenerator(self.size, self.hamiltonian.dag(), tuple(sandwiches))

    def dense(self) -> Split:
        acted = with_lane(self).act(planes.identity(self.size, 1))
        return Split(None, planes.collapse_times_minus_i(acted)[:, 0, :, 0])

    def bound(self) -> Array:
        diagonal, rest = self.hamiltonian.split_diagonal()
        bound = jnp.zeros((), real_dtype()) if rest is None else 2 * rest.bound()
        if diagonal is not None:
            # A diagonal d multiplies ρ_jk by d_j - d_k*, so only the spread of Re d counts.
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
    """The kernel in the form that the time loop applies: dense, if a very small superoperator."""
    if not isinstance(kernel, PackedGenerator):
        return for_shards(kernel)
    if kernel.size <= _LARGEST_DENSE and not shards.current():
        return Dense(kernel.size, kernel.dense())
    return shards.whole(kernel)


def for_matrices(kernel: Kernel) -> Kernel:
    """The same operator in the explicit format that acts fastest on a density matrix.

    The density matrix has n² elements itself, so the operator's memory is of no concern here.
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
    # The diagonal is stored apart, since the rest is often real where the diagonal is not.
    rest = merged(n, entries.select(~on_diagonal))
    widest = max(np.bincount(where).max() for where in (rest.rows, rest.columns))
    band_count = len(np.unique(rest.columns - rest.rows))
    if band_count <= min(1.5 * widest, 31):
        return from_entries(n, entries)
    if widest > min(n / 8, 48):
        return Dense(n, kernel.dense())
    if not on_diagonal.any():
        return Rows.of(n, rest)
    diagonal = from_entries(n, entries.select(on_diagonal))
    return Sum(n, (diagonal, Rows.of(n, rest)))
