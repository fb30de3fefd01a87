"""Baths of oscillators, for `brmesolve`, `fmmesolve` and `heomsolve`."""

from .base import Bath
from .custom import Exponentials, Spectrum
from .expansion import Expansion, expand
from .fourier import correlation
from .thermal import DrudeLorentz, Ohmic, Underdamped

__all__ = [
    "Bath",
    "DrudeLorentz",
    "Expansion",
    "Exponentials",
    "Ohmic",
    "Spectrum",
    "Underdamped",
    "correlation",
    "expand",
]
