"""Workloads timed beside their peers at equal achieved error. Run `python -m benchmarks`."""

# Those that can run with no peer installed.
ALONE = ("sweep", "labframe", "gradient", "kerr", "spins", "jumps", "chain", "packet", "circuit")
