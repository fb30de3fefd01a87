"""Wave packets on coordinate grids: their operators, states and distributions."""

from .distributions import Moments, density, energy_spectrum, moments, momentum_density
from .layout import Grid
from .operators import absorber, flux, hamiltonian, kinetic, momentum, position
from .packets import gaussian
from .potentials import adiabatic, potential
from .relaxation import Relaxed, relax

__all__ = [
    "Grid",
    "Moments",
    "Relaxed",
    "absorber",
    "adiabatic",
    "density",
    "energy_spectrum",
    "flux",
    "gaussian",
    "hamiltonian",
    "kinetic",
    "moments",
    "momentum",
    "momentum_density",
    "position",
    "potential",
    "relax",
]
