"""python -m benchmarks.accelerator: tests, verification and benchmarks on JAX's default device."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import ALONE

ROOT = Path(__file__).parent.parent
# The checks run side by side, and JAX's first process would take most of a GPU's memory.
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
if "cpu" not in (ENVIRONMENT.get("JAX_PLATFORMS") or "cpu"):
    ENVIRONMENT["JAX_PLATFORMS"] += ",cpu"  # some checks compare with it
STOP = threading.Event()
TESTS = ["pytest", "-q", "tests/test_accelerator.py", "-k"]
CHECKS = {
    "tests-double": [*TESTS, "not single"],
    "tests-single": [*TESTS, "single"],
    "verify-double": ["quantumdyn", "verify"],
    "verify-single": ["quantumdyn", "verify", "--precision", "single"],
}


def default_device():
    """Its platform and its name, asked in a process that then lets go of it."""
    ask = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", ask], env=ENVIRONMENT, text=True)
    return answer.strip().split(maxsplit=1)


def run_stage(name, arguments, deadline, folder):
    """Runs a module with its output in a log, and returns the outcome in words."""
    start, log = time.monotonic(), folder / f"{name}.log"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "cwd": ROOT, "env": ENVIRONMENT}
        # In a group of its own, so that its workers end with it.
        process = subprocess.Popen([sys.executable, "-m", *arguments], process_group=0, **options)
        while process.poll() is None and time.monotonic() < deadline and not STOP.wait(0.1):
            pass
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "UNFINISHED"
        else:
            outcome = "FAILED" if process.returncode else "passed"
        process.wait()
    print(f"{name:14} {outcome:12} {time.monotonic() - start:4.0f} s   {log}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/accelerator")
    parser.add_argument("--minutes", type=float, default=7.8, help="the limit (default: 7.8)")
    options = parser.parse_args()
    folder, deadline = options.out.resolve(), time.monotonic() + 60 * options.minutes
    platform, kind = default_device()
    if platform == "cpu" and shutil.which("nvidia-smi") and "JAX_PLATFORMS" not in os.environ:
        parser.exit(2, "JAX sees no GPU. Install jax[cuda13], or set JAX_PLATFORMS=cpu.\n")
    print("No accelerator, so on the CPU" if platform == "cpu" else f"On {kind}", flush=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: STOP.set())
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(len(CHECKS), os.cpu_count() or 1)) as pool:
        outcomes = list(pool.map(lambda check: run_stage(*check, deadline, folder), CHECKS.items()))
    for name in ALONE:
        arguments = ["benchmarks", name, "--alone", "--out", str(folder)]
        outcomes.append(run_stage(name, arguments, deadline, folder))
        if outcomes[-1] == "passed":
            print((folder / f"{name}.md").read_text(encoding="utf-8").split("\n\n")[1], flush=True)
    return 1 if "FAILED" in outcomes else 3 if "UNFINISHED" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
