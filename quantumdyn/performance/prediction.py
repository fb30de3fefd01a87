"""`predict`: a run's time and memory, from a machine's constants and from short runs."""

import dataclasses
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays import as_integer
from .._precision import get_precision, precision
from .._reports import Report, Table, positive_number, require_values
from ..circuits import Circuit
from ..circuits.arguments import require_countable
from ..circuits.circuit import as_circuit
from ..devices.plans import Configuration
from .circuit_runs import CircuitRuns
from .estimates import Part, Workload, merged, seats_of
from .function_runs import FunctionRuns
from .machine import Machine, as_machine
from .sizes import Sizes

_SHOWN = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction(Report):
    """What the model expects of a run.

    Attributes:
        configuration: The way to run that it is for.
        seconds: The time of a repeat call.
        compile_seconds: About how much longer the first call takes.
        peak_bytes: The most in any one memory, above what the process held before.
        memory: The peak bytes in each GPU's memory, and in a host's.
        fits: Whether each of those is within the machine's.
        bottleneck: The kind of work that takes longest, where, and what limits it.
        breakdown: Each kernel on each device, with its `seconds`, `calls`, `flops` and `bytes`.
        shares: Each device's share of the state or of the points.
        calibrated: Whether all its devices were measured, and not described by hand or a preset.
        notes: Remarks on what the prediction rests on.
        short_run_seconds: How long the solves of a function were run to find all this.
    """

    configuration: Configuration
    seconds: float
    compile_seconds: float
    peak_bytes: int
    memory: dict[str, int]
    fits: bool
    bottleneck: str
    breakdown: list[Part]
    shares: dict[str, float]
    calibrated: bool
    notes: tuple[str, ...]
    short_run_seconds: float = 0.0

    def _blocks(self) -> list[str | Table]:
        # Devices that are alike do alike, and the first stands for them.
        distinct = {(p.kernel, p.seconds): p for p in reversed(self.breakdown)}
        rows = [
            [p.device, p.kernel, p.seconds, p.calls, p.flops / 1e9, p.bytes / 1e9, p.limit]
            for p in sorted(distinct.values(), key=lambda p: -p.seconds)[:_SHOWN]
        ]
        return [
            f"Predicted on {self.configuration}: {self.seconds:.3g} s a call, after about "
            f"{self.compile_seconds:.2g} s of compiling, in {self.peak_bytes / 1e9:.3g} GB"
            f"{'' if self.fits else ', which does NOT FIT'}. The bottleneck is {self.bottleneck}.",
            Table(["device", "kernel", "seconds", "calls", "GFLOP", "GB", "limit"], rows),
            *self.notes,
        ]


def as_workload(
    work: Any, axes: Any, batch: Any, steps: Any, given_state: bool, tol: Any = None
) -> Workload:
    require_values(jnp.zeros(()), "qd.performance")
    batch = as_integer(batch, "batch", least=1)
    steps = None if steps is None else positive_number(steps, "steps")
    scale = work._scale if isinstance(work, Sizes) else 1.0
    if isinstance(work, Sizes):
        if axes is not None or steps is not None:
            raise ValueError("`Sizes` takes no `axes`, and has its own `steps`")
        work, steps = work._example(), work.steps
        if not isinstance(work, Circuit):
            axes, batch = {"detuning": np.linspace(0, 1, batch)}, 1
    if isinstance(work, Circuit):
        if axes is not None or steps is not None:
            raise ValueError("`axes` and `steps` are for a function. For a circuit, give `batch`")
        require_countable(work.qubits)
        tol = None if tol is None else positive_number(tol, "tol")
        return CircuitRuns(as_circuit(work), batch, given_state, tol)
    if not callable(work):
        raise ValueError(
            f"`work` must be a `Circuit`, a function that solves, or `Sizes`, got {work!r:.60}"
        )
    if batch > 1 or given_state or tol is not None:
        raise ValueError(
            "`batch`, `given_state` and `tol` are for a circuit. A function has `axes`, and its "
            "solves their own `tol`"
        )
    return FunctionRuns(work, axes, steps, scale)


def predicted(workload: Workload, machine: Machine, configuration: Configuration) -> Prediction:
    found, seats = workload.estimate(machine, configuration), seats_of(machine, configuration)
    room = {
        seat.host_memory: device.memory
        for seat in seats
        for device in seat.host.devices
        if device.platform == "cpu"
    }
    room |= {seat.memory: seat.device.memory for seat in seats}
    notes = [*found.notes]
    if sources := sorted({seat.device.source for seat in seats} - {"measured"}):
        notes.append(
            f"This rests on {' and '.join(sources)} values and assumed efficiencies, not on "
            "measurements."
        )
    parts = merged(found.parts)
    slowest = defaultdict[tuple[str, str, str], float](float)
    for part in parts:
        slowest[part.kernel.removeprefix("far "), part.device, part.limit] += part.seconds
    return Prediction(
        configuration=configuration,
        seconds=float(found.seconds),
        compile_seconds=float(found.compile_seconds),
        peak_bytes=int(max(found.memory.values())),
        memory={name: int(size) for name, size in found.memory.items()},
        fits=all(size <= room.get(name, np.inf) for name, size in found.memory.items()),
        bottleneck="{} on {}, limited by {}".format(*max(slowest, key=slowest.__getitem__)),
        breakdown=parts,
        shares=found.shares,
        calibrated=not sources,
        notes=tuple(notes),
        short_run_seconds=float(found.short_run_seconds),
    )


def _named(machine: Machine, devices: Any, every: bool) -> tuple[str, ...]:
    known = list(machine.hosts[0].named())
    first = "gpu" if "gpu:0" in known else "cpu"
    if devices is None:
        devices = first if every else f"{first}:0"
    names: list[str] = []
    for name in devices if isinstance(devices, list | tuple) else [devices]:
        names += [x for x in known if name in (x, x.partition(":")[0])] or [name]
    if (
        not names
        or len(set(map(str, names))) < len(names)
        or not set(map(str, names)) <= set(known)
    ):
        raise ValueError(f"`devices` must name some of {known}, each once, got {devices!r}")
    return tuple(names)


def predict(
    work: Any,
    machine: Machine,
    *,
    axes: Any = None,
    batch: int = 1,
    steps: float | None = None,
    given_state: bool = False,
    precision: Any = None,
    devices: Any = None,
    hosts: int = 1,
    hybrid: bool | None = None,
    shares: Any = None,
    fusion: int | None = None,
    chunk_size: int | None = None,
) -> Prediction:
    """The time and memory that `work` would take on `machine`. A function's solves are only begun.

    Those short runs aim at a twentieth of the predicted time, between 0.1 and 3 s, beside set-up
    and compiling. For another calibrated CPU, a native solve's time is scaled by the machines'
    `native` rates. Otherwise the steps that were counted go into the roofline model.

    Args:
        work: A `Circuit`; a function that calls `sesolve`, `mesolve`, `propagator`, a trajectory
            solver, `steadystate` or `mps.evolve`; or `Sizes`. A function is called a few times,
            with stand-ins for the results of its solves.
        machine: From `calibrate`, `Machine.load` or `Machine.preset`.
        axes: Those of `qd.sweep`, for a function that takes their names.
        batch: How many runs of a circuit, or of `Sizes`, are made at once.
        steps: The steps of each solve, if they are known, in place of the model's estimate.
        given_state: Whether a circuit starts from a `psi0`, and not from all zeros.
        precision: By default the one in force.
        devices: Names like `"gpu"` or `"gpu:1"`, on each host. By default the run's.
        hosts: How many of the machine's hosts take part.
        hybrid: Whether a circuit runs as a `Hybrid`, by default if the devices ask for it.
        shares: For each device its share of the blocks, as for `Hybrid`.
        fusion: The qubits in a fused gate, as for `simulate`.
        chunk_size: Points computed at once, as for `sweep`.

    Examples:
        >>> circuit = qd.performance.Sizes(qubits=33, depth=20)
        >>> machine = qd.performance.Machine.preset("H100", gpus=8)
        >>> qd.performance.predict(circuit, machine, precision="double").fits
        False
        >>> qd.performance.predict(circuit, machine, precision="double", devices="gpu").fits
        True
    """
    machine, workload = as_machine(machine), as_workload(work, axes, batch, steps, given_state)
    names, hosts = _named(machine, devices, axes is not None), as_integer(hosts, "hosts", least=1)
    if shares is not None:
        if np.ndim(shares) != 1 or len(shares) != len(names) or hybrid is False:
            raise ValueError(f"`shares` are a hybrid's, one for each of {names}, got {shares}")
        shares = tuple(positive_number(share, "shares") for share in shares)
    configuration = Configuration(
        names,
        as_precision(precision),
        hosts,
        bool(hybrid or shares),
        shares,
        fusion,
        None if chunk_size is None else as_integer(chunk_size, "chunk_size", least=1),
    )
    if isinstance(workload, CircuitRuns) and not workload.splits_evenly(machine, configuration):
        if hybrid is False:
            raise ValueError("without `hybrid`, devices must be alike and a power of two in number")
        configuration = dataclasses.replace(configuration, hybrid=True)
    return predicted(workload, machine, configuration)


def as_precision(name: Any) -> Any:
    with precision(get_precision() if name is None else name):
        return get_precision()
