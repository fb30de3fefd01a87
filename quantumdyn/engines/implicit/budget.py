"""When the implicit methods give up, because the explicit ones are quicker.

Each step earns what the explicit methods would have taken for it, and pays what it took itself. The
first steps are short and run at a loss, so there is some credit to begin with.
"""

import math

from ...linalg.host.shifted import Meter

# In steps with new factors: the credit at the start of a solve and of a derivative, and the most
# that can be saved up. A derivative that gives up must start again, so it is more patient.
_OF_A_SOLVE, _OF_A_DERIVATIVE, _MOST_SAVED = 6, 30, 40
# All losses together are at most this share of what the explicit methods would take for the rest.
_SHARE_AT_RISK = 0.3
# After a loss, a solve may spend this many times as much on an exact exponential.
_LAST_RESORT = 30


class Budget:
    def __init__(self, meter: Meter, *, is_derivative: bool) -> None:
        self._meter, self._paid = meter, meter.seconds
        self._is_derivative = is_derivative
        self._steps_of_credit = _OF_A_DERIVATIVE if is_derivative else _OF_A_SOLVE
        self._credit: float | None = None
        self._longest = self._lost_earlier = 0.0
        self.pace = 0.0  # the explicit methods' seconds for a unit of time
        self.seconds_left = 0.0  # and for all the rest
        self.seconds_so_far = 0.0  # that they have taken
        self.lost = 0.0  # since the credit was last at its peak

    @property
    def last_resort(self) -> float:
        """The seconds that an exact exponential may take, once the other methods have given up.

        A derivative needs many of them, so it first sees whether series can bridge the trouble.
        """
        return self.lost + self.seconds_so_far if self._is_derivative else _LAST_RESORT * self.lost

    def allows(self, step: float) -> bool:
        """Whether to try a step, which with new factors takes this many seconds."""
        if self._credit is None:
            self._lost_earlier += self.lost
            at_risk = _SHARE_AT_RISK * self.seconds_left - self._lost_earlier
            credit = min(self._steps_of_credit * step, at_risk)
            self.lost, self._longest = 0.0 if step < math.inf else math.inf, 0.0
            self._credit = credit if step <= credit < math.inf else 0.0
        if self._credit > 0:
            self._credit = min(self._credit, max(self._steps_of_credit, _MOST_SAVED) * step)
            return True
        self._credit = None
        return False

    def settle(self, length: float, step: float) -> None:
        """After a try that covered this much time."""
        assert self._credit is not None
        spent, self._paid = self._meter.seconds - self._paid, self._meter.seconds
        balance = self.pace * length - spent
        self.lost = max(self.lost - balance, 0.0)
        if length > 2 * self._longest:
            # Steps that keep growing will soon pay.
            self._longest, balance = length, balance + min(spent, 2 * step)
        self._credit += balance
