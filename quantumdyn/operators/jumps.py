"""One channel of dissipation."""

from typing import NamedTuple

from .._arrays import Numbers
from ..signals import Signal
from .driven import TimeOperator


class Jump(NamedTuple):
    operator: TimeOperator
    rate: Numbers | Signal  # real
