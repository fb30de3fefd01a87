"""Pictures on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes.

Further keywords go to the matplotlib function that draws, such as `cmap` or `linestyle`.
"""

from .curves import expect, populations
from .maps import sweep
from .matrices import fock, hinton, process
from .packets import animate, density
from .pulses import pulse, pulse_spectrum
from .reports import history, precision, roofline
from .states import bloch, qfunc, wigner

__all__ = [
    "animate",
    "bloch",
    "density",
    "expect",
    "fock",
    "hinton",
    "history",
    "populations",
    "precision",
    "process",
    "pulse",
    "pulse_spectrum",
    "qfunc",
    "roofline",
    "sweep",
    "wigner",
]
