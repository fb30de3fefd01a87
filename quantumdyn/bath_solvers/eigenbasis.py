"""A coupling operator weighted by the bath's spectrum, in the eigenbasis of a Hamiltonian.

    X_mn = A_mn f(E_n - E_m),    that is    X = f(-ad_H) A,

with f = S/2 for Redfield's Λ and f = √S for the universal jump operator. X is smooth in H even
where levels cross, though the eigenvectors are not. Its derivative holds divided differences,

    dX_mn = Σ_k A_mk dH_kn f[ω_mn, ω_mk] - Σ_k dH_mk A_kn f[ω_mn, ω_kn] + ...,   ω_mn = E_n - E_m.

Those of distinct levels come from the derivative of the eigenvectors. Within a degenerate level the
eigenvectors are held still, and the change of H there, its *splitting*, is multiplied by f′, and
its square by f″. All are products of matrices, so no n³ array is formed.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from ..baths.base import Bath
from ..linalg.either import matmul
from .roots import nan_slope_if_lifted, root_of

# An eigensolver moves an energy by up to this many roundings of the largest, times √n.
_ROUNDINGS_OF_AN_ENERGY = 32
# A fitted spectrum may dip below zero. A rate below minus this share of the largest is a mistake.
_MOST_NEGATIVE = 0.25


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


def eigenbasis(H: Numbers, *, secular: bool = False, to_first_order: bool = False) -> Eigenbasis:
    """That of a Hermitian matrix, or of each in a stack.

    A divided difference loses rounding/gap, and f′ is off by about the gap, so for a derivative
    levels count as one within the root of a rounding. A `secular` equation tells apart all levels
    that differ by more than noise, and its derivative must too.

    A second derivative by H loses rounding/gap², so it is NaN if two levels are apart but close. It
    is NaN at a degeneracy too, for a caller that follows the splitting only `to_first_order`.
    """
    roundings = _ROUNDINGS_OF_AN_ENERGY * H.shape[-1] ** 0.5
    energies: Numbers
    vectors: Numbers
    if namespace(H) is np:
        # The caller's status reports a matrix that is not finite.
        energies, vectors = np.linalg.eigh(np.where(np.isfinite(H), H, 0))
        splitting = None
    else:
        close = roundings if secular else roundoff() ** -0.5
        eigh = functools.partial(_eigh, close, to_first_order)
        energies, vectors, splitting = eigh(H) if H.ndim == 2 else lax.map(eigh, H)
    largest = abs(without_derivatives(energies)).max(-1)[..., None, None]
    return Eigenbasis(energies, vectors, splitting, roundings * rounding_of(H) * largest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _eigh(close: float, to_first_order: bool, H: Array) -> tuple[Array, Array, Array]:
    """The energies, vectors and splitting. Levels within `close` roundings count as one."""
    energies, vectors = jnp.linalg.eigh(H)
    return energies, vectors, jnp.zeros_like(vectors)


@_eigh.defjvp
def _eigh_jvp(
    close: float, to_first_order: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    energies, vectors, splitting = _eigh(close, to_first_order, *primals)
    change = matmul(dagger(vectors), matmul(tangents[0], vectors))
    gaps, largest = energies - energies[:, None], abs(energies).max()
    is_apart, is_pair = abs(gaps) > close * roundoff() * largest, ~np.eye(len(gaps), dtype=bool)
    inverse = jnp.where(is_apart, 1 / jnp.where(is_apart, gaps, 1), 0)
    # Perturbation theory between distinct levels. A second derivative sees that they have split.
    turn = inverse * change
    turn += inverse * (matmul(splitting, turn) - matmul(turn, splitting))

    is_near = is_pair & (abs(gaps) <= roundoff() ** (1 / 3) * largest)
    is_lost = (is_near & (is_apart | to_first_order)).any()
    turn *= _one_with_slope(primals[0], jnp.where(is_lost, np.nan, 0))
    changes = change.diagonal().real, matmul(vectors, turn), change * (is_pair & ~is_apart)
    return (energies, vectors, splitting), changes


@jax.custom_jvp
def _one_with_slope(x: Array, slope: Array) -> Array:
    """Ones in the shape of `x`, whose derivative by `x` is `slope`."""
    return jnp.ones_like(x)


_one_with_slope.defjvps(lambda change, _, x, slope: slope.astype(x.dtype) * change, None)


def weighted(
    basis: Eigenbasis, A: Numbers, bath: Bath, *, root: bool = False, shifts: Numbers = 0.0
) -> Numbers:
    """A_mn f(E_n - E_m + shifts) for an `A` in the eigenbasis, with f = S/2, or √S with `root`.

    It is NaN throughout if the bath is invalid, or if f fails or is plainly negative at a
    transition that A can make.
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
    rates = abs(fixed_A) ** 2 * xp.where(is_usable, S, 0)
    noise = rounding_of(S) ** 0.5 * abs(fixed_A).max() ** 2 * abs(xp.where(is_usable, S, 0)).max()
    is_positive = rates.min() >= -_MOST_NEGATIVE * rates.max() - noise
    is_valid = bath.is_valid() & (is_usable | ~is_needed).all() & is_positive
    if is_traced((omega, bath)):
        # A frequency at which f fails must not reach the derivative either.
        omega = xp.where(is_usable, omega, xp.ravel(fixed_omega)[xp.argmax(is_usable)])
        S = bath.spectrum(omega)
    S = xp.where(is_usable, S, 0)
    X = A * (root_of(S) if root else S / 2)
    if root and is_traced(bath):
        X = X + nan_slope_if_lifted(bath.spectrum, omega, is_needed & (S <= 0))
    if basis.splitting is not None:
        X = X + _of_splitting(basis.splitting, bath, A, omega, root=root)
    return X * xp.where(is_valid, 1, np.nan)


@eqx.filter_custom_jvp
def _of_splitting(splitting: Array, bath: Bath, A: Array, omega: Array, *, root: bool) -> Array:
    """Zero, with the derivatives that a splitting adds. So only a derivative asks for S′."""
    return jnp.zeros(jnp.broadcast_shapes(A.shape, omega.shape), jnp.result_type(A, splitting))


@_of_splitting.def_jvp
def _of_splitting_jvp(
    primals: tuple[Array, Bath, Array, Array], tangents: tuple[object, ...], *, root: bool
) -> tuple[Array, Array]:
    zero = _of_splitting(*primals, root=root)
    change = eqx.filter_jvp(functools.partial(_series, root=root), primals, tangents)[1]
    return zero, jnp.zeros_like(zero) if change is None else change


def _series(splitting: Array, bath: Bath, A: Array, omega: Array, *, root: bool) -> Array:
    """What a splitting adds to A_mn f(ω_mn), to second order."""
    fixed = lax.stop_gradient(omega)
    ones = jnp.ones_like(fixed)

    def slope_at(omega: Array, bath: Bath) -> Array:
        S, slope = jax.jvp(bath.spectrum, (omega,), (ones,))
        is_smooth = jnp.isfinite(slope) & ((S > 0) | (not root))
        slope = jnp.where(is_smooth, slope, 0) / 2
        return slope / jnp.sqrt(jnp.where(is_smooth, S, 1)) if root else slope

    def commuted(B: Array) -> Array:
        return matmul(B, splitting) - matmul(splitting, B)

    # An infinite f″ must not reach the first derivative, in which it is multiplied by zero.
    bend = jax.jvp(lambda w: slope_at(w, without_derivatives(bath)), (fixed,), (ones,))[1]
    bend = jnp.where(jnp.isfinite(bend), bend, 0)
    slope, once = slope_at(fixed, bath) + bend * (omega - fixed), commuted(A)
    # The mean of f′ at the two frequencies stands for their divided difference.
    return (commuted(A * slope) + slope * once + bend * commuted(once)) / 2
