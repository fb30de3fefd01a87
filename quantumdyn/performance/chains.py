"""The work and the memory of a chain's evolution."""

from typing import NamedTuple

from ..mps.evolution import WORKING_STATES
from ..mps.splitting import layer_intervals
from ..solvers.marks import ChainSizes
from . import passes
from .roofline import Work

# Beside the layers of a stride, in layers: comparing its two runs, and measuring at a save.
_COMPARING, _MEASURING = 1.0, 1.0


def layer_works(bonds: float, levels: int, bond: int, real: int) -> tuple[Work, Work]:
    """The products and the factorisations of so many bonds. Both go by the size of one bond."""
    pair, side = 2 * real * (levels * bond) ** 2, levels * bond
    products = 8 * side**2 * (6 * bond + levels**2) + 112 * levels**6
    reflections = 32 * bond**2 * (side - bond / 3)
    return (
        Work("bond products", 24 * pair, pair, products, 0, 0, bonds),
        Work("bond factorisations", 8 * pair / levels, pair, reflections, 0, 0, bonds),
    )


class ChainSolve(NamedTuple):
    """All of it is counted at the largest bond dimension."""

    sizes: ChainSizes
    strides: float
    real: int

    def for_a_chunk(self, points: int, every: int, *, tiled: bool) -> tuple[list[Work], float]:
        """Its work and its bytes, for so many `points` of `every`."""
        sites, levels, bond, order, times, saved = self.sizes
        in_a_stride = len(layer_intervals(order, 1)) + len(layer_intervals(order, 2)) + _COMPARING
        layers = self.strides * in_a_stride + times * _MEASURING
        works = layer_works(layers * points * (sites // 2), levels, bond, self.real)
        state = points * 2 * self.real * sites * levels * bond**2
        launching = Work("launches", 1, 1, launches=150, calls=layers)
        held = state * (WORKING_STATES * levels / 2 + saved)
        return [*works, launching, passes.copy(state).times(4 * self.strides)], held
