"""python -m benchmarks NAME...: print each table, and save it as Markdown and JSON."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

import jax

from . import ALONE
from .adjoints import adjoints
from .cells import notebook_cells
from .chains import chain_lengths, chain_predictions, layer_profile, long_quench
from .circuit_scaling import circuit_balance, circuit_depth, circuit_memory
from .circuits import brickwork, fourier_transform, variational
from .compare import compare
from .control import rydberg_channel, time_to_solution
from .heom import hierarchies
from .homodyne import homodyne_trajectories
from .imports import import_time
from .jobs import balance, job_scaling
from .jumps import jump_trajectories
from .large import chain_saves, chain_scaling, quench_memory, split_step
from .measure import machine
from .memory import eleven_spins
from .pictures import plot_predictions
from .precision import mixed_precision
from .prediction import circuit_accuracy, dynamics_accuracy, planner_choice
from .redfield import REDFIELD
from .roofline import roofline
from .scaling import gradient_scaling, smooth_gradients, sweep_scaling
from .steady import STEADY_STATES
from .stiff import stiff_cat
from .workloads import WORKLOADS

BENCHMARKS = {name: partial(compare, name) for name in WORKLOADS} | {
    **STEADY_STATES,
    **REDFIELD,
    "heom": hierarchies,
    "cat": stiff_cat,
    "cells": notebook_cells,
    "sweep-scaling": sweep_scaling,
    "adjoints": adjoints,
    "gradient-scaling": gradient_scaling,
    "gradient-smooth": smooth_gradients,
    "jumps": jump_trajectories,
    "homodyne": homodyne_trajectories,
    "spins-memory": eleven_spins,
    "chain-memory": quench_memory,
    "chain-scaling": chain_scaling,
    "chain-saves": chain_saves,
    "split-step": split_step,
    "mixed-precision": mixed_precision,
    "job-scaling": job_scaling,
    "balance": balance,
    "circuit": brickwork,
    "circuit-qft": fourier_transform,
    "circuit-gradient": variational,
    "circuit-depth": circuit_depth,
    "circuit-memory": circuit_memory,
    "circuit-balance": circuit_balance,
    "predict-circuits": circuit_accuracy,
    "predict-dynamics": dynamics_accuracy,
    "planner": planner_choice,
    "mps": long_quench,
    "mps-lengths": chain_lengths,
    "mps-profile": layer_profile,
    "mps-predictions": chain_predictions,
    "control": time_to_solution,
    "control-channel": rydberg_channel,
    "roofline": roofline,
    "import": import_time,
}


def table(rows):
    def cell(value):
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*BENCHMARKS, "all"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--alone", action="store_true", help=f"no peers; for {', '.join(ALONE)}")
    arguments = parser.parse_args()
    known, options = (ALONE, {"alone": True}) if arguments.alone else (BENCHMARKS, {})
    names = known if "all" in arguments.names else arguments.names
    if not set(names) <= set(known):
        parser.error(f"only these run --alone: {', '.join(ALONE)}")
    # First calls are timed with no program kept on disk, here and in child processes.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)
    arguments.out.mkdir(parents=True, exist_ok=True)
    missed = False
    for name in names:
        rows, facts = BENCHMARKS[name](**options), machine() | {"precision": "double"}
        caption = ", ".join(f"{key} {value}" for key, value in facts.items())
        text = f"## {name}\n\n{table(rows)}\n\n{caption}\n"
        print(text, flush=True)
        (arguments.out / f"{name}.md").write_text(text, encoding="utf-8")
        record = {"format_version": 1, "benchmark": name, "machine": facts, "rows": rows}
        (arguments.out / f"{name}.json").write_text(json.dumps(record, indent=1))
        if name.startswith("predict-"):
            plot_predictions(arguments.out)
        missed |= "MISSED" in text
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
