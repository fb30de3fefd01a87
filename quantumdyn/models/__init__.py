"""Superconducting circuits and arrays of atoms, from their physical parameters.

Energies are angular frequencies in any one unit, and flux is in units of the flux quantum.
"""

from .fluxonium import Fluxonium, fluxonium
from .rydberg import RydbergArray, rydberg
from .transmon import Transmon, transmon

__all__ = ["Fluxonium", "RydbergArray", "Transmon", "fluxonium", "rydberg", "transmon"]
