"""Measure this machine."""

import dataclasses
import functools
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils

from .._arrays import fresh
from .._precision import Precision, inherited_scope, precision, real_dtype
from .._reports import require_values
from ..devices.naming import Devices, are_local, as_device, as_devices, name_of
from ..devices.resources import total_bytes, usable_cores
from ..engines.native import library
from ..linalg.spectral import matmul
from . import gate_kernels, links, passes, probes, rates, whole_calls
from .machine import Cache, Device, Host, Link, Machine, Rates
from .probes import Probe
from .roofline import Work, cost, ideal
from .schema import checked
from .timer import stopwatch, versions

_PRECISIONS: tuple[Precision, ...] = ("single", "double")
# Every probe is timed in each round, so that a passing disturbance spoils none of them.
_ROUNDS, _SAMPLE_SECONDS = 3, 0.008
_MIXTURE_SECONDS = 1.5
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHES = {"cpu": [1 << 20, 16 << 20], "gpu": [32 << 20]}
_CHAIN, _NOTICEABLE_LOAD = 32, 1 / 3


@functools.lru_cache(maxsize=256)
def _loop(turn: Callable[..., Any]) -> Any:
    def run(count: Array, buffers: tuple[Array, Array], arguments: Any) -> Any:
        return lax.fori_loop(np.int32(0), count, lambda _, own: turn(*own, *arguments), buffers)

    return jax.jit(run, donate_argnums=1)


class _Bench:
    """Times probes on one device. Those of one shape share their buffers."""

    def __init__(self, device: Any, *, alone: bool = True) -> None:
        self.device, self.alone, self.buffers = device, alone, dict[tuple[int, ...], Any]()

    def compiled(self, probe: Probe) -> Callable[[int], float]:
        if probe.shape not in self.buffers:
            ones = (np.ones(probe.shape, real_dtype()) for _ in range(2))
            self.buffers[probe.shape] = tuple(jax.device_put(x, self.device) + 0 for x in ones)
        arguments = jax.device_put(fresh(probe.arguments), self.device)
        lowered = _loop(probe.turn).lower(np.int32(0), self.buffers[probe.shape], arguments)
        program = lowered.compile()

        def seconds(turns: int) -> float:
            buffers = self.buffers[probe.shape]
            taken, self.buffers[probe.shape] = stopwatch(
                program, np.int32(turns), buffers, arguments
            )
            return taken / max(turns, 1)

        return seconds

    def seconds(self, listed: list[Probe]) -> list[float]:
        """Of one turn of each."""
        scope = inherited_scope()

        def compiled(probe: Probe) -> Callable[[int], float]:
            with scope():
                return self.compiled(probe)

        with ThreadPoolExecutor(usable_cores()) as pool:
            runs = list(pool.map(compiled, listed))
        if not self.alone:
            multihost_utils.sync_global_devices("quantumdyn calibration")
        pairs = [(run, _enough_turns(run)) for run in runs]
        rounds = [[_warm(run, turns) for run, turns in pairs] for _ in range(_ROUNDS)]
        return np.median(rounds, 0).tolist()


def _enough_turns(run: Callable[[int], float]) -> int:
    # The first call of a program is slow, even with no turns.
    _, seconds, turns = run(0), run(1), 1
    while turns * seconds < _SAMPLE_SECONDS / 8:
        turns = math.ceil(_SAMPLE_SECONDS / 4 / seconds)
        seconds = run(turns)
    return math.ceil(_SAMPLE_SECONDS / seconds)


def _warm(run: Callable[[int], float], turns: int) -> float:
    """With the caches as a long loop finds them."""
    run(min(turns // 2, max(2, turns // 4)))
    return run(turns)


def _cache_sizes(platform: str) -> list[int]:
    sizes = []
    for folder in _CPU_CACHES.glob("index*") if platform == "cpu" else ():
        try:
            if (folder / "type").read_text().strip() != "Instruction":
                sizes.append(1024 * int((folder / "size").read_text().strip().removesuffix("K")))
        except (OSError, ValueError):
            continue
    return sorted(set(sizes) - {0}) or _USUAL_CACHES[platform]


def _stream(a: Array, b: Array) -> tuple[Array, Array]:
    return 0.5 * (a + b), b


def _chain(a: Array, b: Array) -> tuple[Array, Array]:
    return functools.reduce(lambda x, _: 0.5 * x + b, range(_CHAIN), a), b


def _products(a: Array, b: Array) -> tuple[Array, Array]:
    return matmul(a, b) / len(a), b


def _streaming(footprint: float) -> Probe:
    work = Work("stream", 1.5 * footprint, footprint)
    return Probe(work, _stream, (int(footprint) // 2 // real_dtype().itemsize,))


def _roofline(bench: _Bench) -> Device:
    """The constants that hold for every kernel."""
    platform, memory = bench.device.platform, min(total_bytes(bench.device), 1e15)
    if platform not in _USUAL_CACHES:
        raise ValueError(f"`devices` must be CPUs or GPUs, got a {platform}")
    caches, is_cpu = _cache_sizes(platform), platform == "cpu"
    side, length = (768, 1 << 12) if is_cpu else (4096, 1 << 24)
    speeds = {}
    for name in _PRECISIONS:
        with precision(name):
            bench.buffers.clear()
            unused = Work("", 1, 1)
            listed = [Probe(unused, _products, (side, side)), Probe(unused, _chain, (length,))]
            speeds[name] = np.array([2 * side**3, 2 * _CHAIN * length]) / bench.seconds(listed)
    footprints = [size // 2 for size in caches] + [min(max(4 * caches[-1], 1 << 28), memory / 8)]
    with precision("double"):
        *streams, launch = bench.seconds([*map(_streaming, footprints), _streaming(4096)])
    bandwidths = [1.5 * size / seconds for size, seconds in zip(footprints, streams, strict=True)]
    flops, elementwise = (Rates(*(float(speeds[p][i]) for p in _PRECISIONS)) for i in range(2))
    return Device(
        platform=platform,
        model=rates.model_of(bench.device),
        source="measured",
        memory=memory,
        bandwidth=bandwidths[-1],
        caches=tuple(map(Cache, caches, bandwidths)),
        flops=flops,
        elementwise_flops=elementwise,
        launch=launch,
        cores=usable_cores() if is_cpu else 1,
        lanes=1 if is_cpu else 2048 * getattr(bench.device, "core_count", 64),
        transfer=links.transfer(bench.device),
    )


def _with_efficiency(device: Device, name: Precision, work: Work, seconds: float) -> Device:
    """With a point on the curve of the work's kernel, such that the model gives these seconds."""
    each = seconds / work.calls
    share = ideal(work, device, name)[0] / max(each - work.launches * device.launch, each / 4)
    curves = device.efficiency.get(name, {})
    curve = (*curves.get(work.kernel, ()), (float(work.footprint), float(share)))
    return dataclasses.replace(
        device, efficiency=device.efficiency | {name: curves | {work.kernel: curve}}
    )


@functools.partial(jax.jit, static_argnums=1)
def _filled(x: Array, size: int) -> tuple[Array, Array]:
    return jnp.broadcast_to(x, size), jnp.broadcast_to(-x, size)


def _allocating(size: int, device: Any) -> float:
    """One of two buffers, with a little extra, since an allocator's rules change at such sizes."""
    x, count = jax.device_put(np.ones((), np.float32), device), size // 4 + 1024

    def once() -> None:
        jax.block_until_ready(_filled(x, count))

    return statistics.median([stopwatch(once)[0] for _ in range(1 + _ROUNDS)][1:]) / 2


def _measured(bench: _Bench) -> Device:
    device = _roofline(bench)
    sizes = probes.state_sizes(device.platform, device.memory)
    for name in _PRECISIONS:
        with precision(name):
            bench.buffers.clear()
            listed = list(probes.of_circuits(sizes))
            for probe, seconds in zip(listed, bench.seconds(listed), strict=True):
                besides = cost(probe.besides, device, name)[0] if probe.besides else 0
                device = _with_efficiency(
                    device, name, probe.work, max(seconds - besides, seconds / 8)
                )
    bench.buffers.clear()
    for size in sizes:
        seconds = _allocating(size, bench.device)
        device = _with_efficiency(device, "double", passes.allocation(size), seconds)
        streaming = ideal(passes.copy(size), device, "double")[0] + device.launch
        device = _with_efficiency(device, "double", passes.copy(size), streaming)
    return device


def _with_gate_kernels(device: Device) -> Device:
    """Short probes tell the kernels' speeds relative to each other, and a mixture their scale."""
    mixtures = {}
    for name in _PRECISIONS:
        with precision(name):
            listed = list(gate_kernels.probes(device.memory))
            # The least of a few runs in a row is that with warm caches and waking threads.
            times = [min(stopwatch(probe.run)[0] for _ in range(_ROUNDS)) for probe in listed]
            mixtures[name] = gate_kernels.mixture()
        for probe, seconds in zip(listed, times, strict=True):
            own = seconds - sum(cost(work, device, name)[0] for work in probe.besides)
            device = _with_efficiency(device, name, probe.work, max(own, seconds / 20))
    ratios, end = [], time.perf_counter() + _MIXTURE_SECONDS
    while time.perf_counter() < end:
        for name, (run, works) in mixtures.items():
            with precision(name):
                ratios.append(sum(cost(w, device, name)[0] for w in works) / stopwatch(run)[0])
    scale = statistics.median(ratios)

    def scaled(
        kernel: str, curve: tuple[tuple[float, float], ...]
    ) -> tuple[tuple[float, float], ...]:
        factor = scale if kernel in gate_kernels.KERNELS else 1
        return tuple((footprint, factor * share) for footprint, share in curve)

    efficiency = {
        name: {kernel: scaled(kernel, curve) for kernel, curve in curves.items()}
        for name, curves in device.efficiency.items()
    }
    return dataclasses.replace(device, efficiency=efficiency)


def _loads_and_overlap(devices: Devices) -> tuple[list[float], float]:
    """How much slower each is than the fastest of these, and the gain from running two at once."""
    with precision("double"):
        size = probes.state_sizes(devices[0].platform, math.inf)[1]
        probe = next(p for p in probes.on_a_state(size) if p.turn is probes.fused_gate)
        runs = [_Bench(device).compiled(probe) for device in (*devices, devices[0])]
        turns = math.ceil(_SAMPLE_SECONDS / min(runs[0](1) for _ in range(2)))
        with ThreadPoolExecutor(2) as pool:

            def both() -> float:
                return statistics.fmean(pool.map(_warm, runs[-2:], [turns] * 2))

            rounds = [
                [*(_warm(run, turns) for run in runs[:-1]), both()] for _ in range(2 * _ROUNDS)
            ]
    *alone, together = np.median(rounds, 0)
    # A load shows in every round, and noise does not.
    loads = 1 - np.min(rounds, 0)[:-1].min() / np.min(rounds, 0)[:-1]
    overlap = np.clip(2 * min(alone) / together, 0.5, 2)
    return [float(load) * bool(load > _NOTICEABLE_LOAD) for load in loads], float(overlap)


def _this_host(devices: Devices, alone: bool) -> Host:
    by_kind = defaultdict(list)
    for device in devices:
        by_kind[device.platform, device.device_kind].append(device)
    found, overlap, link, overheads = dict[Any, Device](), 1.0, None, None
    for (platform, _), alike in by_kind.items():
        with jax.default_device(alike[0]):
            measured = _measured(_Bench(alike[0], alone=alone))
            overheads = overheads or whole_calls.measured()
        if platform == "cpu":
            measured = dataclasses.replace(measured, native=rates.measured())
            if library.is_built():
                with jax.default_device(alike[0]):
                    measured = _with_gate_kernels(measured)
        loads, gain = _loads_and_overlap(tuple(alike))
        overlap = gain if platform == "cpu" else overlap
        found |= {
            d: dataclasses.replace(measured, load=x) for d, x in zip(alike, loads, strict=True)
        }
        link = link or (links.between(tuple(alike[:2])) if len(alike) > 1 else None)
    assert overheads is not None
    listed: list[Device] = []
    for device in map(found.__getitem__, devices):
        count = 1 + listed.pop().count if listed[-1:] and _are_alike(listed[-1], device) else 1
        listed.append(dataclasses.replace(device, count=count))
    return Host(tuple(listed), 1, link, overlap, overheads)


def _are_alike(a: Device, b: Device) -> bool:
    return dataclasses.replace(a, count=b.count) == b


def _of_every_process(host: Host, network: Link) -> Machine:
    text = json.dumps(dataclasses.asdict(host)).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    hosts: list[Host] = []
    for own in (checked(Host, json.loads(row.tobytes())) for row in texts):
        if hosts and _differ_by_noise(hosts[-1], own):
            own = dataclasses.replace(hosts[-1], count=hosts.pop().count + 1)
        hosts.append(own)
    return Machine(tuple(hosts), network)


def _differ_by_noise(a: Host, b: Host) -> bool:
    def kinds(host: Host) -> list[Any]:
        return [(d.model, d.cores, d.count, d.load) for d in host.devices]

    gate = passes.gather(1 << 26, far=True), passes.product(1 << 26, 8, 4)
    times = [sum(cost(work, host.devices[0], "double")[0] for work in gate) for host in (a, b)]
    return kinds(a) == kinds(b) and 1 - min(times) / max(times) < _NOTICEABLE_LOAD


def calibrate(devices: Any = None) -> Machine:
    """Measure this machine, which should be as idle as it will be during the runs.

    Args:
        devices: By default all of JAX's on this host, and its CPU. With `"all"`, every process of
            `jax.distributed` must call it, and each counts as a host.

    Examples:
        >>> machine = qd.performance.calibrate()
        >>> machine.save("machine.json")  # for `Machine.load`
    """
    require_values(jnp.zeros(()), "calibrate")
    start, chosen = time.perf_counter(), as_devices(devices)
    if devices in (None, "all") and chosen[0].platform != "cpu":
        chosen += (as_device("cpu:0"),)
    own = tuple(
        sorted((d for d in chosen if are_local((d,))), key=lambda d: (d.platform == "cpu", d.id))
    )
    host = _this_host(own, alone=are_local(chosen))
    if list(host.named()) != list(map(name_of, own)):
        raise ValueError("`devices` must be the first of their kind, since a plan names them so")
    if are_local(chosen):
        machine = Machine((host,))
    else:
        firsts = {d.process_index: d for d in reversed(chosen) if d.platform == chosen[0].platform}
        machine = _of_every_process(host, links.between(tuple(firsts[i] for i in sorted(firsts))))
    notes = versions() | {"calibration": f"{time.perf_counter() - start:.0f} s"}
    return dataclasses.replace(machine, notes=notes)
