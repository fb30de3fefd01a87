"""The commands that calibrate a machine and plan a run."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ._batch import load_job
from ._counts import named_inputs
from ._precision import get_precision, precision
from .circuits import load_qasm
from .errors import TooLargeError
from .performance import Machine, Sizes, calibrate, plan, scaling
from .performance.presets import HOSTS

_SIZES = ("qubits", "depth", "dimension", "steps")


def save_machine(options: argparse.Namespace) -> int:
    if not options.out.resolve().parent.is_dir():
        raise ValueError(f"there is no folder {options.out.parent}")
    machine = calibrate(options.devices and options.devices.split(","))
    print(machine)
    machine.save(options.out)
    return 0


def _machine(options: argparse.Namespace) -> Machine:
    if options.machine in HOSTS:
        return Machine.preset(options.machine, gpus=options.gpus or 8, hosts=options.hosts or 1)
    if options.gpus or options.hosts:
        raise ValueError(f"--gpus and --hosts go with a --machine of {' or '.join(HOSTS)}")
    if options.machine is not None:
        if not Path(options.machine).exists():
            raise ValueError(f"--machine {options.machine} is no file, nor one of {list(HOSTS)}")
        return Machine.load(options.machine)
    print("Calibrating. `quantumdyn calibrate` saves that for --machine.", file=sys.stderr)
    return calibrate()


def _work(options: argparse.Namespace) -> tuple[Any, dict[str, Any]] | None:
    sizes = {name: getattr(options, name) for name in _SIZES if getattr(options, name) is not None}
    if (options.file is None) == (not sizes):
        raise ValueError("give a file, or --qubits and --depth, or --dimension and --steps")
    if sizes:
        return Sizes(**sizes), {}
    if options.file.suffix != ".py":
        return load_qasm(options.file, inputs=named_inputs(options.input or [])), {}
    job = load_job(options.file)
    return None if job is None else (job._fn, {"axes": job._axes})


def print_plan(options: argparse.Namespace) -> int:
    """1 if the work does not fit the machine."""
    with precision(options.precision or get_precision()):
        if (found := _work(options)) is None:
            return 2
        work, machine = found[0], _machine(options)
        given = found[1] | {"batch": options.batch, "precision": options.precision}
        reports: dict[str, Any] = {}
        try:
            reports["plan"] = plan(work, machine, tol=options.tol, **given)
            given["precision"] = reports["plan"].configuration.precision
        except TooLargeError as error:
            print(f"quantumdyn: {error}", file=sys.stderr)
        if "gpu:0" not in machine.hosts[0].named():
            machine = Machine.preset("H100", gpus=8)
        reports["scaling"] = scaling(work, machine, up_to=options.up_to, **given)
    if options.json:
        fields = {name: report.to_dict() for name, report in reports.items()}
        print(json.dumps({"format_version": 1, "plan": None} | fields, indent=1))
    else:
        print(*reports.values(), sep="\n\n")
    return int("plan" not in reports)
