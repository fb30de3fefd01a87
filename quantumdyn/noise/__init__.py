"""Classical Gaussian noise: its spectra, signals drawn from them, and filter functions."""

from .filters import FilterFunction, filter_function
from .infidelities import Infidelity, infidelity
from .sampling import sample
from .spectra import NoiseSpectrum, OneOverF, OrnsteinUhlenbeck, Spectrum, Table, White

__all__ = [
    "FilterFunction",
    "Infidelity",
    "NoiseSpectrum",
    "OneOverF",
    "OrnsteinUhlenbeck",
    "Spectrum",
    "Table",
    "White",
    "filter_function",
    "infidelity",
    "sample",
]
