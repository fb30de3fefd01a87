"""What each hot path would launch on an H100, by compiling for one. Nothing here is run.

The bounds are about a quarter above the counts, so that a loop over a state or a batch shows.
"""

from typing import NamedTuple

import jax
import paths
import programs
import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="`make h100` installs the compiler")
pytestmark = [pytest.mark.h100, pytest.mark.optimised]


class Bounds(NamedTuple):
    innermost: int  # the kernels in one turn of any innermost loop, which hold the actions
    in_all: int  # and in the whole program, with one turn of each loop whose length is unknown
    megabytes: int
    turns: int = 128  # of any loop whose length is known


# For the value, and for the value with its gradient where that is a path of its own.
BOUNDS = {
    paths.sweep: (Bounds(10, 230, 7), Bounds(10, 470, 17)),
    paths.master_equation: (Bounds(20, 650, 17), Bounds(22, 2900, 67)),
    paths.stiff_sweep: (Bounds(18, 3500, 205),),
    paths.trajectories: (Bounds(14, 105, 85), Bounds(18, 2750, 2950)),
    paths.chain: (Bounds(40, 280, 1850), Bounds(114, 810, 3860)),
    paths.sweep_of_chains: (Bounds(19, 205, 260),),
    paths.packet: (Bounds(9, 520, 21), Bounds(17, 950, 335)),
    paths.circuit: (Bounds(7, 105, 680), Bounds(12, 345, 1710)),
    paths.matrix_product_state: (Bounds(14, 15_000, 48), Bounds(22, 28_000, 125)),
}
CASES = [(path, bool(i)) for path, bounds in BOUNDS.items() for i in range(len(bounds))]


@pytest.mark.parametrize(("path", "with_gradient"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_kernels_memory_and_serial_loops(path, with_gradient):
    f, point = path()
    program, size = programs.compiled(jax.value_and_grad(f) if with_gradient else f, point)
    loops = program.loops()
    found = Bounds(
        innermost=max(loop.own_kernels for loop in loops if not loop.inner),
        in_all=program.kernels(),
        megabytes=round(size / 1e6),
        turns=max(loop.turns or 0 for loop in loops),
    )
    print(found)
    bounds = BOUNDS[path][with_gradient]
    assert all(x <= most for x, most in zip(found, bounds, strict=True)), f"{found}\n{program}"
