"""From how many steps on an accelerator pays."""

import dataclasses
import math
from typing import Any

from .._arrays import as_integer
from .._reports import Report, Table, positive_number
from .timer import Timing


@dataclasses.dataclass(frozen=True, repr=False)
class BreakEven(Report):
    """What `break_even` found.

    Attributes:
        steps: The accelerator wins after more steps than this. It is infinite if it never does.
        setup: The seconds that the accelerator needs once.
        cpu: The seconds of a step on the CPU.
        accelerator: The seconds of a step on the accelerator, with its transfer.
    """

    steps: float
    setup: float
    cpu: float
    accelerator: float

    def _blocks(self) -> list[str | Table]:
        outcome = f"wins after more than {self.steps:.6g} steps"
        return [
            f"The accelerator {outcome if self.steps < math.inf else 'never wins'}.",
            Table(
                ["set-up s", "CPU step s", "accelerator step s, with its transfer"],
                [[self.setup, self.cpu, self.accelerator]],
            ),
        ]


def _seconds(given: Any, name: str) -> float:
    return 0.0 if isinstance(given, int | float) and given == 0 else positive_number(given, name)


def break_even(
    *,
    cpu: float | Timing,
    accelerator: float | Timing,
    setup: float | None = None,
    transfer: float = 0.0,
    steps: int = 1,
) -> BreakEven:
    """S/(c − g), for the set-up time S, and the times c and g of a step on either device.

    Args:
        cpu: The CPU's seconds for `steps` steps, or the `Timing` of a call that takes them.
        accelerator: The same for the accelerator.
        setup: The seconds that the accelerator needs once. With a `Timing` the default is its
            first call's extra time and its transfers, less those of the CPU's.
        transfer: The seconds of a transfer on each step, which add to g.
        steps: How many steps `cpu` and `accelerator` are for.

    Examples:
        >>> qd.performance.break_even(setup=3.0, cpu=4e-3, accelerator=1e-3).steps
        1000.0
        >>> qd.performance.break_even(setup=3.0, cpu=4e-3, accelerator=1e-3, transfer=5e-3).steps
        inf
    """
    count = as_integer(steps, "steps", least=1)

    def of_a_step(given: Any, name: str) -> float:
        if isinstance(given, Timing) and given.ok is False:
            raise ValueError(f"`{name}` failed its accuracy check, so its time cannot be compared")
        return (
            given.seconds if isinstance(given, Timing) else positive_number(given, name)
        ) / count

    def once(given: Any) -> float:
        if not isinstance(given, Timing):
            return 0.0
        return max(given.first_seconds - given.seconds, 0.0) + given.transfer_seconds

    c = of_a_step(cpu, "cpu")
    g = of_a_step(accelerator, "accelerator") + _seconds(transfer, "transfer")
    if setup is None and not isinstance(accelerator, Timing):
        raise ValueError("`setup` is needed, unless `accelerator` is a `Timing`")
    start = max(once(accelerator) - once(cpu), 0.0) if setup is None else _seconds(setup, "setup")
    # Equal times that differ by rounding are no gain.
    return BreakEven(start / (c - g) if c - g > 1e-12 * c else math.inf, start, c, g)
