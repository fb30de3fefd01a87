"""The transmon, H = 4E_C (n - n_g)² - E_J cos φ, in the charge basis.

With two junctions in a loop that holds the flux Φ, the Josephson term is -Re(z* exp(iφ)), where
z = E_J (cos πΦ + i d sin πΦ) for the asymmetry d. The flux is shared equally between the junctions,
which is right for a changing flux too if their capacitances are equal. Here φ is measured from the
minimum at the idle flux, so that the term is -|z| cos φ there.
"""

import functools

import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, is_traced, namespace, numpy_rules
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from ..signals import Signal, apply
from .circuit import Basis, Circuit, as_operator, as_parameter, at_flux, lowest_levels

# Charges beyond one for each level, on each side. They suffice up to E_J/E_C of about 2000.
_SPARE_CHARGES = 30


class Transmon(Circuit):
    """What `transmon` returns."""

    cos_phi: Operator
    """cos φ, with φ measured from the minimum of the potential."""
    sin_phi: Operator
    """sin φ."""
    _parameters: dict[str, Numbers]

    @numpy_rules()
    def H_at(self, flux: Signal | ArrayLike) -> Operator | TimeOperator:
        """The Hamiltonian at another flux, or under a flux pulse, up to a multiple of the identity.

        It is written in the idle levels, of which a large change of flux needs seven or so. If too
        few leave the two lowest transitions off by 0.1% there is a warning, and if they are traced
        and off by 1%, NaN.
        """
        own = self._parameters
        exact = functools.partial(transmon, **own, levels=self.H.shape[0])
        return at_flux(self._at, exact, flux)

    def _at(self, flux: Signal | Numbers) -> Operator | TimeOperator:
        EJ, asymmetry, idle = (self._parameters[name] for name in ("EJ", "asymmetry", "flux"))
        z = _josephson(EJ, asymmetry, idle)

        def change(flux: Numbers) -> Numbers:
            """That of z, in the phase of the idle one."""
            return _josephson(EJ, asymmetry, flux) * (z.conj() / abs(z)) - abs(z)

        if isinstance(flux, Signal):
            real, imag = (
                apply(lambda x: change(x).real, flux),
                apply(lambda x: change(x).imag, flux),
            )
        else:
            real, imag = change(flux).real, change(flux).imag
        # The ground state's own ⟨cos φ⟩ would only add a fast common phase.
        H = self.H - real * (self.cos_phi - self.cos_phi._matrix().join()[0, 0].real)
        is_symmetric = not is_traced(asymmetry) and asymmetry == 0
        return H if is_symmetric else H - imag * self.sin_phi


def _josephson(EJ: Numbers, asymmetry: Numbers, flux: Numbers) -> Numbers:
    xp = namespace(flux)
    return EJ * (xp.cos(np.pi * flux) + 1j * asymmetry * xp.sin(np.pi * flux))


@numpy_rules()
def transmon(
    EJ: ArrayLike,
    EC: ArrayLike,
    *,
    ng: ArrayLike = 0.0,
    flux: ArrayLike = 0.0,
    asymmetry: ArrayLike = 0.0,
    levels: int,
    basis: int | None = None,
) -> Transmon:
    """The lowest levels of H = 4E_C (n - n_g)² - E_J √(cos² πΦ + d² sin² πΦ) cos φ.

    Args:
        EJ: The Josephson energy, of both junctions together if there are two.
        EC: The charging energy.
        ng: The offset charge, in Cooper pairs.
        flux: The idle flux Φ through the loop of a tunable transmon. `H_at` moves it.
        asymmetry: The junctions' d = (E_J1 - E_J2)/E_J.
        levels: How many to keep.
        basis: The number of charge states. Concrete parameters get as many as they need. Traced
            ones give NaN if these do not suffice, as the default may not above E_J/E_C = 1000.

    Returns:
        A `Transmon`, with `(levels,)` `energies` from the ground state, and the `(levels, levels)`
            operators `H`, `n`, `cos_phi` and `sin_phi` in its eigenbasis.

    Examples:
        >>> qubit = qd.models.transmon(50.0, 1.0, levels=4)
        >>> print(qubit.energies.round(4))
        [ 0.     18.9419 36.7346 53.2433]
    """
    if isinstance(flux, Signal):
        raise ValueError("`flux` is the idle point. For a pulse, write `transmon(...).H_at(pulse)`")
    own = {
        "EJ": as_parameter(EJ, "EJ", above=0),
        "EC": as_parameter(EC, "EC", above=0),
        "ng": as_parameter(ng, "ng"),
        "flux": as_parameter(flux, "flux"),
        "asymmetry": as_parameter(asymmetry, "asymmetry"),
    }
    if not is_traced(asymmetry) and abs(own["asymmetry"]) > 1:
        raise ValueError(f"`asymmetry` must lie between -1 and 1, got {asymmetry}")
    levels, xp = as_integer(levels, "levels", least=1), namespace(own)
    tunnelling = abs(_josephson(own["EJ"], own["asymmetry"], own["flux"]))

    def in_charges(size: int) -> Basis:
        charges = xp.round(own["ng"]) + (np.arange(size) - size // 2)
        hops = np.eye(size, k=1) + np.eye(size, k=-1)
        H = xp.diag(4 * own["EC"] * (charges - own["ng"]) ** 2) - tunnelling / 2 * hops
        return Basis(H, charges, lambda vectors: abs(vectors[np.array([0, -1])]).max())

    size = 2 * (levels + _SPARE_CHARGES) + 1
    energies, vectors, (_, charges, _) = lowest_levels(in_charges, levels, size, basis)
    # exp(iφ) adds one pair, since [φ, n] = i.
    raised = vectors[1:].T @ vectors[:-1]
    n = (vectors.T * charges) @ vectors
    H, n, cos_phi, sin_phi = map(as_operator, (energies, n, raised, -1j * raised))
    return Transmon(H, n, cos_phi, sin_phi, own)
