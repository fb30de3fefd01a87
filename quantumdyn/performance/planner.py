"""Rank the ways to run a workload, and predict how it scales."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from .._arrays import as_integer
from .._precision import Precision
from .._reports import Report, Table
from ..devices.plans import Configuration
from ..errors import TooLargeError
from .circuit_runs import CircuitRuns
from .estimates import Workload
from .machine import Link, Machine, as_machine
from .prediction import Prediction, as_precision, as_workload, predicted
from .presets import HOSTS

_SHOWN = 8
# Within this of the fastest, the model cannot tell, and the simpler way is taken.
_TIE = 1.02


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Report):
    """As `plan` of `simulate` or `sweep`, it runs the `best` way.

    Attributes:
        ranked: The prediction for each way that fits, the best first.
        ruled_out: Each other way, with the reason.
    """

    ranked: list[Prediction]
    ruled_out: dict[str, str]

    @property
    def best(self) -> Prediction:
        """The prediction for the best way."""
        return self.ranked[0]

    @property
    def configuration(self) -> Configuration:
        """The devices, precision and options of the best way."""
        return self.best.configuration

    def _blocks(self) -> list[str | Table]:
        rows = [
            [str(p.configuration), p.seconds, p.compile_seconds, p.peak_bytes / 1e9]
            for p in self.ranked[:_SHOWN]
        ]
        return [
            *self.best._blocks(),
            Table([f"of {len(self.ranked)} that fit", "predicted s", "compiling s", "GB"], rows),
            Table(["ruled out", "because"], list(self.ruled_out.items())[:_SHOWN]),
        ]


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})


def _placements(machine: Machine) -> Iterator[tuple[tuple[str, ...], int]]:
    """The devices on each host, and the number of hosts. The fewest come first."""
    named = machine.hosts[0].named()
    by_speed = sorted(named, key=lambda name: -named[name].bandwidth * (1 - named[name].load))
    gpus, cpus = ([name for name in by_speed if name.startswith(p)] for p in ("gpu", "cpu"))
    groups = [tuple(own[:n]) for own in (gpus, cpus) if own for n in _doublings(len(own))]
    groups += [(*gpus, cpus[0])] if gpus and cpus else []
    yield from ((group, 1) for group in groups)
    # Across hosts it pays to use all of a host's, or the most that split a state evenly.
    wide = [g for g in groups if 2 * len(g) > len(gpus or cpus) and g[0] == (gpus or cpus)[0]]
    hosts = machine._each_host
    having = next((i for i, host in enumerate(hosts) if set(named) - set(host.named())), len(hosts))
    for count in sorted({*_doublings(having), machine.hosts[0].count} - {1}):
        yield from ((group, count) for group in wide)


def _precisions(workload: Workload, given: Any, ruled_out: dict[str, str]) -> list[Precision]:
    """Single precision is offered only if its rounding is within `tol`."""
    if given is not None:
        return [as_precision(given)]
    if (excess := workload.single_error()) <= 1:
        return ["double", "single"]
    ruled_out["single precision"] = (
        f"its rounding is {excess:.2g} times `tol`"
        if math.isfinite(excess)
        else "its rounding is not known to be within `tol`"
    )
    return ["double"]


def _ranked(
    workload: Workload, machine: Machine, placements: list[Configuration], ruled_out: dict[str, str]
) -> list[Prediction]:
    found = []
    for placement in placements:
        for configuration in workload.variants(machine, placement):
            name = str(dataclasses.replace(configuration, fusion=None))
            try:
                prediction = predicted(workload, machine, configuration)
            except ValueError as error:
                ruled_out[name] = str(error)
                continue
            if prediction.fits:
                found.append(prediction)
            else:
                ruled_out[name] = f"it needs {prediction.peak_bytes / 1e9:.3g} GB in one memory"
    if not found:
        return []
    least = min(prediction.seconds for prediction in found)
    return sorted(found, key=lambda prediction: max(prediction.seconds, _TIE * least))


def _sampled(workload: Workload) -> Workload:
    return workload.sampled() if isinstance(workload, CircuitRuns) else workload


def plan(
    work: Any,
    machine: Machine,
    *,
    axes: Any = None,
    batch: int = 1,
    steps: float | None = None,
    given_state: bool = False,
    tol: float | None = None,
    precision: Any = None,
) -> Plan:
    """Rank devices, shares, fusion widths, chunk sizes and precisions for `work`.

    Within 2% the simpler way wins. A circuit of over 1,200 gates is ranked by 600 of them. Hosts
    join in the order listed, and the first decides which devices are used on each.

    Args:
        work: A `Circuit`, a function that solves, or `Sizes`, as for `predict`.
        machine: From `calibrate`, `Machine.load` or `Machine.preset`.
        tol: The error allowed in a circuit's state, by default that of the precision in force.
        precision: One to keep to. By default single is considered if `tol` allows it, but never
            for trajectories, steady states and `mps.evolve`.

    The other arguments are those of `predict`. If nothing fits, it raises `qd.TooLargeError`.

    Examples:
        >>> circuit = qd.performance.Sizes(qubits=33, depth=20)  # a state of 137 GB
        >>> machine = qd.performance.Machine.preset("H100", gpus=8)
        >>> chosen = qd.performance.plan(circuit, machine, precision="double")
        >>> print(chosen.best.fits, "gpu:0, double" in chosen.ruled_out)
        True True
    """
    machine, ruled_out = as_machine(machine), dict[str, str]()
    workload = _sampled(as_workload(work, axes, batch, steps, given_state, tol))
    if any(host.named().keys() != machine.hosts[0].named().keys() for host in machine.hosts):
        ruled_out["devices that the first host lacks"] = "hosts join in order: list theirs first"
    placements = [
        Configuration(devices, name, hosts)
        for name in _precisions(workload, precision, ruled_out)
        for devices, hosts in _placements(machine)
    ]
    if ranked := _ranked(workload, machine, placements, ruled_out):
        return Plan(ranked, ruled_out)
    raise TooLargeError(f"no way to run this fits the machine. {_reasons(ruled_out)}")


def _reasons(ruled_out: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in list(ruled_out.items())[-3:])


@dataclasses.dataclass(frozen=True, repr=False)
class Scaling(Report):
    """What `scaling` predicts, with an entry in each list for each number of devices.

    Attributes:
        hardware: The hosts and the network that were assumed, in words.
        devices: The numbers of devices on which the work fits.
        seconds: The time of the best way on that many.
        efficiency: The speed for each device, as a share of that on the fewest.
        predictions: The whole `Prediction` of each best way.
    """

    hardware: str
    devices: list[int]
    seconds: list[float]
    efficiency: list[float]
    predictions: list[Prediction] = dataclasses.field(repr=False)

    def _blocks(self) -> list[str | Table]:
        columns = self.devices, self.seconds, self.efficiency, self.predictions
        rows = [
            [count, seconds, f"{share:4.0%} {'#' * round(20 * min(share, 1.5))}", p.bottleneck]
            for count, seconds, share, p in zip(*columns, strict=True)
        ]
        return [
            f"Predictions, not measurements, for {self.hardware}.",
            Table(["devices", "predicted s", "parallel efficiency", "bottleneck"], rows),
            *self.predictions[0].notes,
        ]


def scaling(
    work: Any,
    machine: Machine,
    *,
    up_to: int = 512,
    axes: Any = None,
    batch: int = 1,
    steps: float | None = None,
    given_state: bool = False,
    precision: Any = None,
) -> Scaling:
    """Predicted time and parallel efficiency on 1, 2, 4, … devices, `up_to` so many.

    It adds hosts like the machine's first, and uses their GPUs if they have any. A machine with no
    `network` is given one of 25 GB/s.

    Args:
        work: A `Circuit`, a function that solves, or `Sizes`, as for `predict`.
        machine: From `calibrate`, `Machine.load` or `Machine.preset`.
        up_to: The most devices to consider.

    The other arguments are those of `predict`. If nothing fits, it raises `qd.TooLargeError`.

    Returns:
        A `Scaling`. If N devices take the time t, and the fewest that fit, N₀, take t₀, the
            efficiency is N₀t₀ / Nt.

    Examples:
        >>> circuit = qd.performance.Sizes(qubits=28, depth=10)
        >>> curve = qd.performance.scaling(circuit, qd.performance.Machine.preset("H100"), up_to=4)
        >>> print(*curve.devices, curve.efficiency[0])
        1 2 4 1.0
    """
    host, most = as_machine(machine).hosts[0], as_integer(up_to, "up_to", least=1, below=1 << 20)
    names = [name for name in host.named() if name.startswith("gpu")] or list(host.named())
    hosts, network = max(most // len(names), 1), machine.network or Link(**HOSTS["A100"][1])
    grown = Machine((dataclasses.replace(host, count=hosts),), network)
    workload, name = (
        _sampled(as_workload(work, axes, batch, steps, given_state)),
        as_precision(precision),
    )
    placements = [Configuration(tuple(names[:n]), name) for n in _doublings(min(len(names), most))]
    # A circuit's state splits evenly over a power of two of devices.
    used = names[: 1 << len(names).bit_length() - 1] if isinstance(workload, CircuitRuns) else names
    placements += [Configuration(tuple(used), name, 2**n) for n in range(1, hosts.bit_length())]
    ruled_out: dict[str, str] = {}
    best = [p for one in placements for p in _ranked(workload, grown, [one], ruled_out)[:1]]
    if not best:
        raise TooLargeError(f"this fits on none of up to {most} devices. {_reasons(ruled_out)}")
    counts = [len(p.configuration.devices) * p.configuration.hosts for p in best]
    costs = [count * p.seconds for count, p in zip(counts, best, strict=True)]
    kind, efficiency = host.named()[names[0]], [costs[0] / cost for cost in costs]
    hardware = f"hosts of {len(names)} {kind.model or kind.platform}"
    hardware += f" on a network of {network.bandwidth / 1e9:.3g} GB/s"
    return Scaling(hardware, counts, [p.seconds for p in best], efficiency, best)
