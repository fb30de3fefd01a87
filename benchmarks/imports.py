"""The time to import quantumdyn once JAX and Equinox are imported."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from .measure import verdict

MOST_SECONDS = 0.3
_TIMED = """
from time import perf_counter as now
start = now()
import jax, equinox
between = now()
import quantumdyn
print(between - start, now() - between)
"""


def import_time():
    # With cached bytecode, as an installed package has. The first run writes it.
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        run = partial(subprocess.check_output, [sys.executable, "-c", _TIMED], env=environment)
        runs = [run().split() for _ in range(10)][1:]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    row = {"JAX and Equinox s": theirs, "quantumdyn s": ours}
    return [row | verdict(MOST_SECONDS, ours <= MOST_SECONDS)]
