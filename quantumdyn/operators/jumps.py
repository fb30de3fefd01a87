"""One channel of dissipation."""

from typing import NamedTuple

from .._arrays import Numbers
from ..signals import Signal
from .driven import TimeOperator


class Jump(NamedTuple):
    """A jump operator L and its rate γ, for the dissipator γ (LρL† - ½{L†L, ρ})."""

    operator: TimeOperator
    rate: Numbers | Signal  # real
