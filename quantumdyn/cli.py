"""The `quantumdyn` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from ._batch import inspect_store, run_file
from ._counts import print_counts
from ._demo import chevron
from ._planning import print_plan, save_machine
from ._precision import get_precision
from .verify import device_check

_PRECISIONS = ("single", "double")


def _side(text: str) -> int:
    if not text.isdigit() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 2, got {text!r}")
    return int(text)


def _add_precision(command: argparse.ArgumentParser) -> None:
    default = "default: double, or single if JAX_ENABLE_X64 is off"
    command.add_argument("--precision", choices=_PRECISIONS, help=default)


def _add_demo(commands: Any) -> None:
    demo = commands.add_parser("demo", help="sweep a Rabi chevron and check it")
    demo.add_argument("--out", type=Path, default=Path("chevron.png"), help="the picture's path")
    demo.add_argument("--points", type=_side, default=201, help="points along each axis")
    demo.set_defaults(act=lambda options: 0 if chevron(options.points, options.out) else 1)


def _add_verify(commands: Any) -> None:
    verify = commands.add_parser("verify", help="check that a device gives right answers")
    verify.add_argument("--device", help="such as cpu, gpu or gpu:1 (default: JAX's)")
    _add_precision(verify)
    verify.add_argument("--tol", type=float, help="default: 1e-8 in double, 1e-3 in single")
    verify.add_argument("--periods", type=float, default=100, help="the longest runs' length")
    verify.add_argument("--json", action="store_true", help="print the report as JSON")
    verify.set_defaults(act=_verify)


def _verify(options: argparse.Namespace) -> int:
    precision = options.precision or get_precision()
    report = device_check(
        options.device, precision=precision, tol=options.tol, periods=options.periods
    )
    print(report.to_json() if options.json else report)
    return 0 if report.ok else 1


def _add_run(commands: Any) -> None:
    run = commands.add_parser("run", help="run or resume the `qd.Job` of a Python file")
    run.add_argument("file", type=Path, help="a Python file that defines one `qd.Job`")
    run.add_argument("--out", type=Path, required=True, help="the Zarr store for the results")
    _add_precision(run)
    where = run.add_mutually_exclusive_group()
    where.add_argument("--devices", help="such as gpu or cpu,gpu:1 (default: all of JAX's)")
    where.add_argument(
        "--scheduler", help="a Dask scheduler's address, or its file, which is waited for"
    )
    run.add_argument("--cache", type=Path, help="the folder for compiled programs")
    run.add_argument("--quiet", action="store_true", help="show no progress bar")
    run.set_defaults(act=run_file)


def _add_inspect(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="tell what is done and what failed in a store")
    inspect.add_argument("store", type=Path)
    inspect.add_argument("--json", action="store_true", help="print the report as JSON")
    inspect.set_defaults(act=inspect_store)


def _add_circuit(commands: Any) -> None:
    circuit = commands.add_parser("circuit", help="run an OpenQASM file and print its counts")
    circuit.add_argument("file", type=Path)
    circuit.add_argument("--shots", type=int, default=1024, help="default: 1024")
    circuit.add_argument("--seed", type=int, help="default: a new one for each run")
    circuit.add_argument(
        "--input", action="append", metavar="NAME=VALUE", help="an `input`'s value"
    )
    circuit.add_argument("--reverse", action="store_true", help="first bit rightmost, as in Qiskit")
    _add_precision(circuit)
    circuit.add_argument("--devices", help="to split the state over, such as gpu or cpu,gpu:1")
    circuit.add_argument("--json", action="store_true", help="print the counts as JSON")
    circuit.set_defaults(act=print_counts)


def _add_planning(commands: Any) -> None:
    calibrate = commands.add_parser("calibrate", help="measure this machine, for `plan`")
    calibrate.add_argument("--out", type=Path, default=Path("machine.json"))
    calibrate.add_argument("--devices", help="such as gpu or cpu,gpu (default: all)")
    calibrate.set_defaults(act=save_machine)

    plan = commands.add_parser("plan", help="predict a run, and rank the ways to make it")
    plan.add_argument("file", type=Path, nargs="?", help="OpenQASM, or Python with a `qd.Job`")
    for name in ("qubits", "depth", "dimension", "steps"):
        plan.add_argument(f"--{name}", type=int, help="in place of a file")
    plan.add_argument("--machine", help="a JSON file, A100 or H100 (default: calibrate now)")
    plan.add_argument("--gpus", type=int, help="on each host of an A100 or H100 (default: 8)")
    plan.add_argument("--hosts", type=int, help="of those (default: 1)")
    plan.add_argument("--input", action="append", metavar="NAME=VALUE", help="an `input`'s value")
    plan.add_argument("--batch", type=int, default=1, help="runs made at once")
    plan.add_argument("--tol", type=float, help="the error allowed in a circuit (default: 1e-8)")
    plan.add_argument("--precision", choices=_PRECISIONS, help="default: any that meets the tol")
    plan.add_argument("--up-to", type=int, default=512, help="GPUs in the curve (default: 512)")
    plan.add_argument("--json", action="store_true", help="print the reports as JSON")
    plan.set_defaults(act=print_plan)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a check or a point failed, 2 for a refusal, 3 if points remain."""
    parser = argparse.ArgumentParser(prog="quantumdyn", description="Quantum dynamics on JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_demo, _add_verify, _add_run, _add_inspect, _add_circuit, _add_planning):
        add(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return options.act(options)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"quantumdyn: {error}\n")
