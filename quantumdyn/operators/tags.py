"""What an operator knows of its space: which tensor factors are oscillators, and which are grids.

Tags are static. They are set while values are concrete and follow the algebra, so they outlast
traced coefficients and `jit`, and a new coefficient never changes them.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

# Fewer levels than this are taken for a qubit, a qutrit or the like, and not for a cut oscillator.
FEWEST_LEVELS = 5
# The most quanta at once that tags tell apart.
MOST_QUANTA = 4


class Factor(NamedTuple):
    """The middle axis of a ket that is reshaped to `(before, levels, -1)`."""

    before: int
    levels: int

    def stride(self, size: int) -> int:
        """The distance between its neighbouring levels, in a ket of this size."""
        return size // (self.before * self.levels)

    def is_apart_from(self, other: "Factor") -> bool:
        first, second = sorted((self, other))
        return second.before % (first.before * first.levels) == 0

    def holds(self, other: "Factor") -> bool:
        end, own_end = other.before * other.levels, self.before * self.levels
        return other.before % self.before == 0 and own_end % end == 0

    def after(self, levels: int) -> "Factor":
        """The same, once factors of so many levels are put in front."""
        return Factor(levels * self.before, self.levels)


class Ladder(NamedTuple):
    """An oscillator whose level the operator changes by `least` to `most` quanta."""

    factor: Factor
    least: int
    most: int


class GridAxis(NamedTuple):
    factor: Factor
    ends: tuple[float, float]
    grid: str  # the whole grid, for messages

    def fits_with(self, other: "GridAxis") -> bool:
        if self.factor != other.factor:
            return self.factor.is_apart_from(other.factor)
        slack = 1e-12 * (self.ends[1] - self.ends[0])
        return all(abs(a - b) <= slack for a, b in zip(self.ends, other.ends, strict=True))


@dataclasses.dataclass(frozen=True)
class Tags:
    """The tagged factors of an operator, each kind in order.

    Attributes:
        ladders: The oscillators whose level it changes.
        unread: Where a traced matrix acts, so that ladders can only be found at run time.
        exact: The factors whose cut the user means.
        axes: The factors that are axes of a grid.
        has_sloped_loss: Of one that only absorbs, whether its loss may have no flat middle.
    """

    ladders: tuple[Ladder, ...] = ()
    unread: tuple[Factor, ...] = ()
    exact: tuple[Factor, ...] = ()
    axes: tuple[GridAxis, ...] = ()
    has_sloped_loss: bool = False

    def plus(self, other: "Tags") -> "Tags":
        """Those of a sum."""
        if self == other:
            return self
        pairs = self._paired(other)
        ladders = (Ladder(a.factor, min(a.least, b.least), max(a.most, b.most)) for a, b in pairs)
        return self._joined(other, ladders)

    def times(self, other: "Tags") -> "Tags":
        """Those of a product."""
        if self == other == NO_TAGS:
            return self
        pairs = self._paired(other)
        ladders = (Ladder(a.factor, a.least + b.least, a.most + b.most) for a, b in pairs)
        return self._joined(other, ladders)

    def dag(self) -> "Tags":
        if not self.ladders:
            return self
        ladders = tuple(Ladder(factor, -most, -least) for factor, least, most in self.ladders)
        return dataclasses.replace(self, ladders=ladders)

    def after(self, levels: int) -> "Tags":
        """Those of a tensor product with the identity on so many levels in front."""
        if levels == 1 or self == NO_TAGS:
            return self
        return Tags(
            tuple(ladder._replace(factor=ladder.factor.after(levels)) for ladder in self.ladders),
            tuple(factor.after(levels) for factor in self.unread),
            tuple(factor.after(levels) for factor in self.exact),
            tuple(axis._replace(factor=axis.factor.after(levels)) for axis in self.axes),
            self.has_sloped_loss,
        )

    def require_same_grid(self, other: "Tags", what: str) -> None:
        for own in self.axes:
            if clash := next((axis for axis in other.axes if not own.fits_with(axis)), None):
                raise ValueError(
                    f"{what} must be on the same grid, got {own.grid} and {clash.grid}. Build "
                    "every operator from one `Grid`"
                )

    def _paired(self, other: "Tags") -> list[tuple[Ladder, Ladder]]:
        own, others = ({x.factor: x for x in tags.ladders} for tags in (self, other))
        return [
            (own.get(factor) or Ladder(factor, 0, 0), others.get(factor) or Ladder(factor, 0, 0))
            for factor in sorted(own | others)
        ]

    def _joined(self, other: "Tags", ladders: Iterable[Ladder]) -> "Tags":
        axes = {axis.factor: axis for axis in other.axes + self.axes}
        return Tags(
            # a†a moves nothing, and is left with the same tags as `number`.
            tuple(ladder for ladder in ladders if ladder.least or ladder.most),
            tuple(sorted({*self.unread, *other.unread})),
            tuple(sorted({*self.exact, *other.exact})),
            tuple(sorted(axes.values())),
            self.has_sloped_loss or other.has_sloped_loss,
        )


NO_TAGS = Tags()


def ladder_tags(levels: int, least: int, most: int) -> Tags:
    """Those of an operator on one oscillator."""
    return Tags((Ladder(Factor(1, levels), least, most),) if levels >= FEWEST_LEVELS else ())


def factors_of(dims: tuple[int, ...]) -> list[Factor]:
    return [Factor(math.prod(dims[:site]), levels) for site, levels in enumerate(dims)]
