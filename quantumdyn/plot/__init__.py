"""Pictures on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes.

Further keywords go to the matplotlib function that draws, such as `cmap` or `linestyle`.
"""

from .curves import expect, populations
from .maps import sweep
from .packets import animate, density
from .pulses import pulse, pulse_spectrum
from .reports import history, precision, roofline
from .states import bloch, wigner

__all__ = [
    "animate",
    "bloch",
    "density",
    "expect",
    "history",
    "populations",
    "precision",
    "pulse",
    "pulse_spectrum",
    "roofline",
    "sweep",
    "wigner",
]
