"""A coupling operator weighted by the bath's spectrum, in the eigenbasis of a Hamiltonian.

    X_mn = A_mn f(E_n - E_m),    that is    X = f(-ad_H) A,

with f = S/2 for Redfield's Λ and f = √S for the universal jump operator. X is smooth in H even
where levels cross, though the eigenvectors are not. Its derivative holds divided differences,

    dX_mn = Σ_k A_mk dH_kn f[ω_mn, ω_mk] - Σ_k dH_mk A_kn f[ω_mn, ω_kn] + ...,   ω_mn = E_n - E_m.

Those of distinct levels come from the derivative of the eigenvectors. Within a degenerate level the
eigenvectors are held still, and the change of H there, its *splitting*, is multiplied by f′. Both
parts are products of matrices, so no n³ array is formed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from ..baths.base import Bath
from ..linalg import spectral
from ..linalg.either import matmul

# An eigensolver moves an energy by up to this many roundings of the largest, times √n.
_ROUNDINGS_OF_AN_ENERGY = 32


class Eigenbasis(NamedTuple):
    """H = V (diag(energies) + splitting) V†. Leading axes, if any, are those of a stack."""

    energies: Numbers
    vectors: Numbers
    splitting: Numbers | None  # Its value is zero, and only its derivative counts.
    noise: Numbers  # `(..., 1, 1)`: energies that differ by no more than this are equal

    def inside(self, A: Numbers) -> Numbers:
        """V†AV."""
        return matmul(dagger(self.vectors), matmul(A, self.vectors))

    def outside(self, A: Numbers) -> Numbers:
        """VAV†."""
        return matmul(self.vectors, matmul(A, dagger(self.vectors)))

    @property
    def frequencies(self) -> Numbers:
        """At (m, n), the energy that the transition from n to m gives to the bath."""
        return self.energies[..., None, :] - self.energies[..., :, None]

    @property
    def hamiltonian(self) -> Numbers:
        """V†HV."""
        diagonal = self.energies[..., None, :] * np.eye(self.energies.shape[-1])
        return diagonal if self.splitting is None else diagonal + self.splitting


def dagger(A: Numbers) -> Numbers:
    return A.swapaxes(-2, -1).conj()


def rounding_of(x: Numbers) -> float:
    """The relative error of one rounding. NumPy works in double precision whatever JAX does."""
    return 2.0**-53 if namespace(x) is np else roundoff()


def tidied(matrix: Numbers) -> Numbers:
    """On the host, with zeros for the elements that are only the rounding of a change of basis.

    A selection rule then spares the engines its share of the work.
    """
    if namespace(matrix) is not np:
        return matrix
    noise = _ROUNDINGS_OF_AN_ENERGY * rounding_of(matrix) * abs(matrix).max()
    return np.where(abs(matrix) < noise, 0, matrix)


def eigenbasis(H: Numbers, *, secular: bool = False) -> Eigenbasis:
    """That of a Hermitian matrix, or of each in a stack.

    A divided difference loses rounding/gap, and f′ is off by about the gap, so for a derivative
    levels count as one within the root of a rounding. A `secular` equation tells apart all levels
    that differ by more than noise, and its derivative must too.
    """
    roundings = _ROUNDINGS_OF_AN_ENERGY * H.shape[-1] ** 0.5
    energies: Numbers
    vectors: Numbers
    if namespace(H) is np:
        # The caller's status reports a matrix that is not finite.
        energies, vectors = np.linalg.eigh(np.where(np.isfinite(H), H, 0))
        splitting = None
    else:
        eigh = functools.partial(spectral.eigh, close=roundings if secular else roundoff() ** -0.5)
        energies, vectors = eigh(H) if H.ndim == 2 else lax.map(eigh, H)
        left_over = matmul(dagger(vectors), matmul(H, vectors)) * (1 - np.eye(H.shape[-1]))
        splitting = left_over - lax.stop_gradient(left_over)
    largest = abs(without_derivatives(energies)).max(-1)[..., None, None]
    return Eigenbasis(energies, vectors, splitting, roundings * rounding_of(H) * largest)


def weighted(
    basis: Eigenbasis, A: Numbers, bath: Bath, *, root: bool = False, shifts: Numbers = 0.0
) -> Numbers:
    """A_mn f(E_n - E_m + shifts) for an `A` in the eigenbasis, with f = S/2, or √S with `root`.

    It is NaN throughout if the bath is invalid, or if f fails at a transition that A can make.
    """
    xp, omega = namespace(basis, A, bath, shifts), basis.frequencies + shifts
    # A spectrum may have a step at zero, and rounding must not choose its side.
    omega = omega - without_derivatives(namespace(omega).where(abs(omega) <= basis.noise, omega, 0))
    fixed_A, fixed_omega, fixed_bath = without_derivatives((A, omega, bath))
    S = fixed_bath.spectrum(fixed_omega)
    is_usable = xp.isfinite(S)
    if root:
        is_usable &= -rounding_of(S) * abs(xp.where(is_usable, S, 0)).max() <= S
    is_needed = abs(fixed_A) > rounding_of(A) ** 0.5 * abs(fixed_A).max()
    is_valid = bath.is_valid() & (is_usable | ~is_needed).all()
    if is_traced((omega, bath)):
        # A frequency at which f fails must not reach the derivative either.
        omega = xp.where(is_usable, omega, xp.ravel(fixed_omega)[xp.argmax(is_usable)])
        S = bath.spectrum(omega)
    X = A * _weight(xp.where(is_usable, S, 0), root)
    if basis.splitting is not None:
        fixed = fixed_bath, fixed_A, without_derivatives(omega)
        X = X + _of_splitting(root, basis.splitting, *fixed)
    return X * xp.where(is_valid, 1, np.nan)


def _weight(S: Numbers, root: bool) -> Numbers:
    xp = namespace(S)
    return xp.where(S > 0, xp.sqrt(xp.where(S > 0, S, 1)), 0) if root else S / 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _of_splitting(root: bool, splitting: Array, bath: Bath, A: Array, omega: Array) -> Array:
    """Zero, with the derivative that a splitting adds. So only a derivative asks for S′."""
    return jnp.zeros(jnp.broadcast_shapes(A.shape, omega.shape), jnp.result_type(A, splitting))


@_of_splitting.defjvp
def _of_splitting_jvp(
    root: bool,
    primals: tuple[Array, Bath, Array, Array],
    tangents: tuple[Array, Bath, Array, Array],
) -> tuple[Array, Array]:
    (_, bath, A, omega), change = primals, tangents[0]
    slope = jax.jvp(lambda w: _weight(bath.spectrum(w), root), (omega,), (jnp.ones_like(omega),))[1]
    slope = jnp.where(jnp.isfinite(slope), slope, 0)

    def commuted(B: Array) -> Array:
        return matmul(B, change) - matmul(change, B)

    # The mean of f′ at the two frequencies stands for their divided difference.
    return _of_splitting(root, *primals), (commuted(A * slope) + slope * commuted(A)) / 2
