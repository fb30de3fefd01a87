"""Scalar functions of time, as data. Multiply one by an operator to drive it."""

from .applied import apply
from .base import Constant, Signal
from .function import Function
from .sampled import Cubic, Linear, Piecewise
from .shapes import DRAG, Chirp, Cosine, FlatTop, Gaussian, Phasor, Sech

__all__ = [
    "DRAG",
    "Chirp",
    "Constant",
    "Cosine",
    "Cubic",
    "FlatTop",
    "Function",
    "Gaussian",
    "Linear",
    "Phasor",
    "Piecewise",
    "Sech",
    "Signal",
    "apply",
]
