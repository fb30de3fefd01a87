"""The time of a kernel on a device: launches, and the slower of its arithmetic and its traffic."""

from typing import NamedTuple

import numpy as np

from .._precision import Precision
from .machine import Device

# Where nothing was measured.
_ASSUMED_EFFICIENCY = {"cpu": 0.3, "gpu": 0.6}
_ASSUMED_SHARE_WHEN_SCATTERED = 0.5


class Work(NamedTuple):
    """`calls` of a kernel. The other numbers are those of one call."""

    kernel: str
    bytes: float
    footprint: float  # the bytes that it keeps coming back to
    flops: float = 0.0  # of matrix products
    elementwise: float = 0.0
    launches: float = 1.0
    calls: float = 1.0

    def times(self, factor: float) -> "Work":
        return self._replace(calls=self.calls * factor)


def real_bytes(precision: Precision) -> int:
    return 8 if precision == "double" else 4


def seconds_a_byte(device: Device, footprint: float) -> float:
    """A cache sets the pace for half its size, and the memory from twice the largest cache's."""
    levels = sorted((cache.size / 2, 1 / cache.bandwidth) for cache in device.caches)
    sizes, seconds = zip(
        *levels, (4 * levels[-1][0] if levels else 1, 1 / device.bandwidth), strict=True
    )
    return float(np.interp(np.log(footprint), np.log(sizes), seconds))


def ideal(work: Work, device: Device, precision: Precision) -> tuple[float, str]:
    """One call's seconds on the roofline, without its launches, and what limits it."""
    arithmetic = work.flops / getattr(device.flops, precision)
    arithmetic += work.elementwise / getattr(device.elementwise_flops or device.flops, precision)
    traffic = work.bytes * seconds_a_byte(device, work.footprint)
    filled = min(1.0, work.footprint / real_bytes(precision) / 2 / device.lanes)
    return max(arithmetic, traffic) / filled, "arithmetic" if arithmetic > traffic else "bandwidth"


def efficiency(work: Work, device: Device, precision: Precision) -> float:
    curves = {**device.efficiency.get("double", {}), **device.efficiency.get(precision, {})}
    kernel, (family, _, size) = work.kernel, work.kernel.rpartition(" ")
    if kernel not in curves and size.isdecimal():
        sizes = [int(name.split()[-1]) for name in curves if name.rpartition(" ")[0] == family]
        kernel = f"{family} {min(sizes, key=lambda n: abs(n - int(size)), default=0)}"
    if not curves.get(kernel):
        scattered = _ASSUMED_SHARE_WHEN_SCATTERED if kernel == "far gather" else 1
        return _ASSUMED_EFFICIENCY[device.platform] * scattered
    # A size that was measured at few working sets follows the course of the best known one.
    siblings = [own for name, own in curves.items() if name.rpartition(" ")[0] == family]
    guide = max([curves[kernel], *siblings * size.isdecimal()], key=len)
    ratios = tuple((x, share / _on_curve(guide, x)) for x, share in curves[kernel])
    return _on_curve(guide, work.footprint) * _on_curve(ratios, work.footprint)


def _on_curve(curve: tuple[tuple[float, float], ...], footprint: float) -> float:
    footprints, shares = np.log(sorted(curve)).T
    return float(np.exp(np.interp(np.log(footprint), footprints, shares)))


def cost(work: Work, device: Device, precision: Precision) -> tuple[float, str]:
    """The seconds of all its calls on an idle device, and what limits them."""
    if work.kernel == "allocation" and device.platform == "gpu":
        return 0.0, "bandwidth"
    seconds, limit = ideal(work, device, precision)
    seconds, launching = (
        seconds / efficiency(work, device, precision),
        work.launches * device.launch,
    )
    return work.calls * (seconds + launching), "launches" if launching > seconds else limit
