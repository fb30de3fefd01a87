"""`quantumdyn circuit`: the counts of an OpenQASM file."""

import argparse
import json
import secrets

import jax

from ._arrays import as_integer
from ._precision import get_precision, precision
from .circuits import simulate
from .circuits.qasm.reading import read_with_names

_FORMAT_VERSION = 1


def named_inputs(assignments: list[str]) -> dict[str, float]:
    def number(text: str) -> float:
        return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)

    try:
        return {name: number(value) for name, _, value in (a.partition("=") for a in assignments)}
    except ValueError:
        raise ValueError(f"`--input` must be like theta=0.5, got {assignments}") from None


def print_counts(options: argparse.Namespace) -> int:
    seed = secrets.randbits(31) if options.seed is None else options.seed
    devices = options.devices.split(",") if options.devices else None
    with precision(options.precision or get_precision()):
        key = jax.random.key(as_integer(seed, "--seed", below=2**31))
        circuit, names = read_with_names(options.file, named_inputs(options.input or []))
        result = simulate(circuit, shots=options.shots, key=key, devices=devices)
        counts = result.counts()
    if not circuit._structure.measures:
        names = [f"qubit{qubit}" for qubit in range(circuit.qubits)]
    if options.reverse:
        names, counts = names[::-1], dict(sorted((bits[::-1], n) for bits, n in counts.items()))
    if options.json:
        facts = {"format_version": _FORMAT_VERSION, "shots": options.shots, "seed": seed}
        print(json.dumps(facts | {"bits": names, "counts": counts}, indent=1))
    else:
        print(f"# {options.shots} shots, seed {seed}\n# bits from left to right:", *names)
        print(*(f"{bits} {count}" for bits, count in counts.items()), sep="\n")
    return 0 if result.ok else 1
