"""Measure a machine, predict a run's time and memory, and choose how to run it."""

from ..devices.plans import Configuration
from .breakeven import BreakEven, break_even
from .calibration import calibrate
from .machine import Machine
from .planner import Plan, Scaling, plan, scaling
from .prediction import Prediction, predict
from .sizes import Sizes
from .timer import Timing, timed

__all__ = [
    "BreakEven",
    "Configuration",
    "Machine",
    "Plan",
    "Prediction",
    "Scaling",
    "Sizes",
    "Timing",
    "break_even",
    "calibrate",
    "plan",
    "predict",
    "scaling",
    "timed",
]
