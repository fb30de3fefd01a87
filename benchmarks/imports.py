"""The time to import quantumdyn once JAX and Equinox are imported."""

import statistics
import subprocess
import sys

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
    runs = [subprocess.check_output([sys.executable, "-c", _TIMED]).split() for _ in range(9)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    row = {"JAX and Equinox s": theirs, "quantumdyn s": ours}
    return [row | verdict(MOST_SECONDS, ours <= MOST_SECONDS)]
