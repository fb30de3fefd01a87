"""Baths of oscillators, for `brmesolve`, `fmmesolve` and `heomsolve`."""

from .base import Bath
from .custom import Exponentials, Spectrum
from .thermal import DrudeLorentz, Ohmic, Underdamped

__all__ = ["Bath", "DrudeLorentz", "Exponentials", "Ohmic", "Spectrum", "Underdamped"]
