"""Find out whether a precision, a discretisation or a device can be trusted."""

from .arithmetic import ArithmeticReport, Products, arithmetic_report
from .budget import PhaseBudget, phase_budget
from .checks import Check, Fault
from .convergence import ConvergenceStudy, convergence_study
from .precision import Difference, PrecisionStudy, Timing, precision_study
from .route import DeviceCheck, device_check
from .truncation import Cut, TruncationCheck, truncation_check

__all__ = [
    "ArithmeticReport",
    "Check",
    "ConvergenceStudy",
    "Cut",
    "DeviceCheck",
    "Difference",
    "Fault",
    "PhaseBudget",
    "PrecisionStudy",
    "Products",
    "Timing",
    "TruncationCheck",
    "arithmetic_report",
    "convergence_study",
    "device_check",
    "phase_budget",
    "precision_study",
    "truncation_check",
]
