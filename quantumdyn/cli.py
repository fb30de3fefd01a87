"""The `quantumdyn` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from ._demo import chevron
from .verify import device_check


def _side(text: str) -> int:
    if not text.isdigit() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 2, got {text!r}")
    return int(text)


def _add_demo(commands: Any) -> None:
    demo = commands.add_parser("demo", help="sweep a Rabi chevron and check it")
    demo.add_argument("--out", type=Path, default=Path("chevron.png"), help="the picture's path")
    demo.add_argument("--points", type=_side, default=201, help="points along each axis")
    demo.set_defaults(act=lambda options: chevron(options.points, options.out))


def _add_verify(commands: Any) -> None:
    verify = commands.add_parser("verify", help="check that a device gives right answers")
    verify.add_argument("--device", help="such as cpu, gpu or gpu:1 (default: JAX's)")
    verify.add_argument("--precision", choices=("single", "double"), default="double")
    verify.add_argument("--tol", type=float, help="default: 1e-8 in double, 1e-3 in single")
    verify.add_argument("--periods", type=float, default=100, help="the longest runs' length")
    verify.add_argument("--json", action="store_true", help="print the report as JSON")
    verify.set_defaults(act=_verify)


def _verify(options: argparse.Namespace) -> bool:
    report = device_check(
        options.device, precision=options.precision, tol=options.tol, periods=options.periods
    )
    print(report.to_json() if options.json else report)
    return report.ok


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a check or a point failed, and 2 for a bad request."""
    parser = argparse.ArgumentParser(prog="quantumdyn", description="Quantum dynamics on JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_demo, _add_verify):
        add(commands)
    options = parser.parse_args(arguments)
    try:
        return 0 if options.act(options) else 1
    except (OSError, ValueError) as error:
        parser.exit(2, f"quantumdyn: {error}\n")
