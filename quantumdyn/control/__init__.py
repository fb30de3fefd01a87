"""Pulse optimisation, and fitting a model to data."""

from .bases import Fourier, Slices, Spline
from .channels import channel_infidelity, process_infidelity
from .files import load_pulse, save_pulse
from .fitting import Fitted, fit
from .noise import noise_infidelity
from .objectives import (
    forbidden_population,
    gate_infidelity,
    mean_over,
    observable_error,
    power,
    roughness,
    state_infidelity,
    time_average,
    worst_over,
)
from .optimization import Optimized, optimize
from .pulse import FreeDuration, Pulse
from .response import Response

__all__ = [
    "Fitted",
    "Fourier",
    "FreeDuration",
    "Optimized",
    "Pulse",
    "Response",
    "Slices",
    "Spline",
    "channel_infidelity",
    "fit",
    "forbidden_population",
    "gate_infidelity",
    "load_pulse",
    "mean_over",
    "noise_infidelity",
    "observable_error",
    "optimize",
    "power",
    "process_infidelity",
    "roughness",
    "save_pulse",
    "state_infidelity",
    "time_average",
    "worst_over",
]
