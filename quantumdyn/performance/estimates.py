"""What a workload tells the planner, and the devices that a configuration stands for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .._precision import Precision
from ..devices.plans import Configuration
from .machine import Device, Host, Machine
from .roofline import Work, cost


@dataclass(frozen=True)
class Part:
    """One kind of work on one device. `limit` is what its time goes by."""

    device: str
    kernel: str
    seconds: float
    limit: str
    calls: float = 1.0
    flops: float = 0.0
    bytes: float = 0.0

    def times(self, factor: float) -> "Part":
        counts = (factor * x for x in (self.calls, self.flops, self.bytes))
        return Part(self.device, self.kernel, factor * self.seconds, self.limit, *counts)


class Seat(NamedTuple):
    """A device in use, which stands for so many `copies`. `number` tells its kind of host."""

    name: str
    device: Device
    host: Host
    number: int
    copies: int

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def memory(self) -> str:
        """The name of the memory that it uses."""
        return self.host_memory if self.platform == "cpu" else self.name

    @property
    def host_memory(self) -> str:
        return f"host {self.number}" if self.number else "host"


class Estimate(NamedTuple):
    seconds: float
    compile_seconds: float
    parts: list[Part]
    memory: dict[str, float]
    shares: dict[str, float]
    notes: tuple[str, ...] = ()
    short_run_seconds: float = 0.0


class Workload(Protocol):
    def estimate(self, machine: Machine, configuration: Configuration) -> Estimate:
        """Or a `ValueError` if it cannot be run so."""

    def variants(self, machine: Machine, placement: Configuration) -> Iterable[Configuration]:
        """The ways worth trying on these devices."""

    def single_error(self) -> float:
        """The rounding of single precision, as a share of the `tol` of the precision in force."""


def seats_of(machine: Machine, configuration: Configuration) -> list[Seat]:
    """On the first `hosts` hosts."""
    seats, left = [], configuration.hosts
    for number, host in enumerate(machine.hosts):
        named, count = host.named(), min(left, host.count)
        left -= count
        for name in configuration.devices if count else ():
            if name not in named:
                raise ValueError(f"the machine has no device {name!r}. There are: {list(named)}")
            label = f"{name} of host {number}" if number else name
            seats.append(Seat(label, named[name], host, number, count))
    if left:
        raise ValueError(f"`hosts` must be at most the machine's {configuration.hosts - left}")
    return seats


def slowdown(seat: Seat, seats: list[Seat]) -> float:
    """From its load, and from the other CPU devices that run large kernels on the same cores."""
    rivals = [s for s in seats if s.memory == seat.memory and s.name != seat.name]
    crowding = sum(1 - s.device.load for s in rivals) * max(2 / seat.host.overlap - 1, 0)
    return (1 + crowding) / (1 - seat.device.load)


def parts_of(works: Iterable[Work], seat: Seat, precision: Precision, slowed: float) -> list[Part]:
    parts = []
    for work in works:
        seconds, limit = cost(work, seat.device, precision)
        counts = work.calls, work.calls * (work.flops + work.elementwise), work.calls * work.bytes
        parts.append(Part(seat.name, work.kernel, slowed * seconds, limit, *counts))
    return parts


def total(parts: Iterable[Part]) -> float:
    return sum(part.seconds for part in parts)


def merged(parts: Iterable[Part]) -> list[Part]:
    """One for each kernel on each device, the longest first."""
    groups = defaultdict(list)
    for part in parts:
        groups[part.device, part.kernel].append(part)

    def joined(group: list[Part]) -> Part:
        longest = max(group, key=lambda part: part.seconds)
        sums = (float(sum(getattr(p, name) for p in group)) for name in ("calls", "flops", "bytes"))
        return Part(longest.device, longest.kernel, float(total(group)), longest.limit, *sums)

    return sorted((p for p in map(joined, groups.values()) if p.seconds), key=lambda p: -p.seconds)


def side_by_side(by_seat: list[list[Part]]) -> tuple[float, list[Part]]:
    """The time of the slowest device, and all parts, with the others' waiting."""
    longest = max(map(total, by_seat))
    waits = [Part(own[0].device, "waiting", longest - total(own), "imbalance") for own in by_seat]
    return longest, [part for own in [*by_seat, waits] for part in own]
