"""Find out whether a precision, a discretisation or a device can be trusted."""

from .arithmetic import ArithmeticReport, arithmetic_report
from .budget import PhaseBudget, phase_budget
from .checks import Fault
from .convergence import ConvergenceStudy, convergence_study
from .precision import PrecisionStudy, precision_study
from .route import DeviceCheck, device_check
from .truncation import TruncationCheck, truncation_check

__all__ = [
    "ArithmeticReport",
    "ConvergenceStudy",
    "DeviceCheck",
    "Fault",
    "PhaseBudget",
    "PrecisionStudy",
    "TruncationCheck",
    "arithmetic_report",
    "convergence_study",
    "device_check",
    "phase_budget",
    "precision_study",
    "truncation_check",
]
