"""A machine as the model sees it. Units are seconds, bytes and operations."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from .._reports import Report, Table
from .presets import DEVICES, HOSTS
from .schema import Count, Fraction, NotNegative, Positive, Strict, checked

# Version 2 adds `native`. A machine without it is saved as version 1, which older releases read.
FORMAT_VERSIONS = (1, 2)


@dataclass(frozen=True)
class Link(Strict):
    """`bandwidth` is that of one device in one direction."""

    latency: NotNegative
    bandwidth: Positive

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


@dataclass(frozen=True)
class Cache(Strict):
    size: Positive
    bandwidth: Positive


@dataclass(frozen=True)
class Rates(Strict):
    single: Positive
    double: Positive


@dataclass(frozen=True)
class Device(Strict):
    """`count` devices that are alike. `Machine` describes each field."""

    platform: Literal["cpu", "gpu"]
    memory: Positive
    bandwidth: Positive
    flops: Rates
    launch: Positive
    model: str = ""
    count: Count = 1
    load: Fraction = 0.0
    cores: Count = 1
    lanes: Count = 1
    caches: tuple[Cache, ...] = ()
    elementwise_flops: Rates | None = None
    transfer: Link | None = None
    source: Literal["measured", "datasheet", "given"] = "given"
    # By precision and kernel: working sets, each with the share of the roofline reached there.
    efficiency: dict[
        Literal["single", "double"], dict[str, tuple[tuple[Positive, Positive], ...]]
    ] = field(default_factory=dict)
    # Of a CPU, by name: the measured rates of the native engine's kernels, and of SciPy's.
    native: dict[str, Positive] = field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: object) -> object:
        if not isinstance(given, Mapping) or "preset" not in given:
            return given
        own = dict(given)
        if not isinstance(name := own.pop("preset"), str) or name not in DEVICES:
            raise ValueError(f"`preset` must be one of {list(DEVICES)}, got {name!r:.60}")
        return DEVICES[name] | own

    def __post_init__(self) -> None:
        if self.platform == "gpu" and self.transfer is None:
            raise ValueError("a GPU needs `transfer`, its link to the host")
        if self.platform == "gpu" and self.native:
            raise ValueError("only a CPU has `native` rates")


@dataclass(frozen=True)
class Overheads(Strict):
    """What the host spends on a call, and on compiling for one.

    Older files hold `sweep` and `threads`, which a rehearsal now measures for each function.
    """

    call: Positive = 1e-3
    sweep: Positive = 2e-2
    threads: Positive = 1.0
    dispatch: Positive = 1e-4
    compile_circuit: Positive = 0.5
    compile_solve: Positive = 3.0


@dataclass(frozen=True)
class Host(Strict):
    """`count` hosts that are alike. `link` joins the devices of one."""

    devices: tuple[Device, ...]
    count: Count = 1
    link: Link | None = None
    # Its CPU devices share its cores. Two large kernels at once do this much more than one.
    overlap: Positive = 1.0
    overheads: Overheads = Overheads()

    def __post_init__(self) -> None:
        platforms = Counter(device.platform for device in self.named().values())
        if not platforms:
            raise ValueError("`devices` must list at least one")
        if max(platforms.values()) > 1 and self.link is None:
            raise ValueError("several devices of one platform need a `link`")

    def named(self) -> dict[str, Device]:
        """Each single device, by a name like `"gpu:1"`."""
        found, seen = {}, Counter[str]()
        for device in self.devices:
            for _ in range(device.count):
                found[f"{device.platform}:{seen[device.platform]}"] = device
                seen[device.platform] += 1
        return found


@dataclass(frozen=True, repr=False)
class Machine(Report, Strict):
    """Hosts and their devices: from `calibrate`, `Machine.load`, `from_dict` or `preset`.

    Units are seconds, bytes, and operations a second. A machine has a `format_version`, a list of
    `hosts`, and if they are several a `network`. A host has a list of `devices`, a `link` if those
    are several, and the `count` of such hosts. A link or a network has a `latency`, and the
    `bandwidth` of one device in one direction.

    A device needs a `preset`, or else `platform`, `memory`, `bandwidth`, `flops` and `launch`:

    - `preset`: `"A100"` or `"H100"`, with 75% of the card's memory, as JAX takes by default. Other
        fields override it.
    - `platform`: `"cpu"` or `"gpu"`. A GPU also needs `transfer`, its link to the host.
    - `memory`, `bandwidth`: its memory's size and rate. `caches` lists a `size` and a `bandwidth`
        for each cache.
    - `flops`, `elementwise_flops`: the `single` and `double` rates in matrix products, and outside.
    - `launch`: the time to start a kernel.
    - `count`, `model`: how many there are, and a name that tells unlike ones apart.
    - `load`: the share of its time that other work takes.
    - `cores`, `lanes`: a CPU's cores, and the amplitudes that it takes to fill the device.

    Calibration adds a device's `source` and `efficiency`, and a host's `overlap` and `overheads`.
    It also adds a CPU's `native` rates, which raise `format_version` from 1 to 2.

    Examples:
        >>> machine = qd.performance.Machine.preset("H100", gpus=8)
        >>> machine.save("machine.json")
        >>> qd.performance.Machine.load("machine.json").to_dict() == machine.to_dict()
        True
    """

    hosts: tuple[Host, ...]
    network: Link | None = None
    notes: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.hosts:
            raise ValueError("`hosts` must list at least one")
        if len(self._each_host) > 1 and self.network is None:
            raise ValueError("several hosts need a `network`")

    @property
    def _each_host(self) -> list[Host]:
        return [host for host in self.hosts for _ in range(host.count)]

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Machine":
        """From what a machine's file holds. An error names the field that is wrong."""
        if not isinstance(fields, Mapping):
            raise ValueError(f"a machine must be an object with fields, got {fields!r:.60}")
        if (version := fields.get("format_version")) not in FORMAT_VERSIONS or version is True:
            raise ValueError(
                f"`format_version` must be the number 1 or 2, got {version!r}. A higher one needs "
                "a newer quantumdyn"
            )
        rest = {name: x for name, x in fields.items() if name != "format_version"}
        return checked(cls, rest)

    @classmethod
    def preset(cls, name: str, *, gpus: int = 1, hosts: int = 1) -> "Machine":
        """Hosts that each have `gpus` of an `"A100"` or an `"H100"`, with datasheet values."""
        if name not in HOSTS:
            raise ValueError(f"`name` must be one of {list(HOSTS)}, got {name!r}")
        link, network = HOSTS[name]
        host = {"count": hosts, "link": link, "devices": [{"preset": name, "count": gpus}]}
        return cls.from_dict({"format_version": 1, "hosts": [host], "network": network})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Machine":
        """From a JSON file that was saved, or written by hand."""
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes(), object_pairs_hook=_once_each))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is no valid machine: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON."""
        Path(path).write_text(self.to_json() + "\n", encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        """What `from_dict` takes."""
        fields = json.loads(json.dumps(dataclasses.asdict(self)))
        devices = [device for host in fields["hosts"] for device in host["devices"]]
        for device in devices:
            if not device["native"]:
                del device["native"]
        return {"format_version": 1 + any("native" in device for device in devices)} | fields

    def with_load(self, loads: Mapping[str, float]) -> "Machine":
        """With these shares of each host's devices, like `"gpu:1"`, taken by other work."""
        if unknown := set(loads).difference(*(host.named() for host in self.hosts)):
            raise ValueError(f"the machine has no device {sorted(unknown)[0]!r}")
        fields = self.to_dict()
        for host, own in zip(self.hosts, fields["hosts"], strict=True):
            own["devices"] = [
                dataclasses.asdict(device) | {"count": 1, "load": loads.get(name, device.load)}
                for name, device in host.named().items()
            ]
        return self.from_dict(fields)

    def _blocks(self) -> list[str | Table]:
        header = ["hosts", "devices", "source", "GB", "GB/s, caches first", "GFLOP/s single"]
        rows = [
            [
                host.count,
                f"{d.count} {d.model or d.platform}",
                d.source,
                d.memory / 1e9,
                ", ".join(
                    f"{x.bandwidth / 1e9:.0f}" for x in (*d.caches, Cache(d.memory, d.bandwidth))
                ),
                round(d.flops.single / 1e9),
                round(d.flops.double / 1e9),
                d.launch * 1e6,
                d.load,
            ]
            for host in self.hosts
            for d in host.devices
        ]
        links = [("within a host", host.link) for host in self.hosts] + [("network", self.network)]
        links += [("host to device", d.transfer) for host in self.hosts for d in host.devices]
        count = sum(len(host.named()) for host in self._each_host)
        return [
            f"A machine of {count} device(s) on {len(self._each_host)} host(s).",
            Table([*header, "double", "launch µs", "load"], rows),
            Table(
                ["link", "latency µs", "GB/s"],
                [[name, x.latency * 1e6, x.bandwidth / 1e9] for name, x in links if x],
            ),
        ]


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the field `{name}` is given twice")
    return dict(pairs)


def as_machine(machine: Any) -> Machine:
    if not isinstance(machine, Machine):
        raise ValueError(
            f"`machine` must come from `calibrate()`, `Machine.load` or `Machine.preset`, got "
            f"{machine!r:.60}"
        )
    return machine
