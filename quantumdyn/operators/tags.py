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
        """Whether the two are disjoint tensor factors of one space."""
        first, second = sorted((self, other))
        return second.before % (first.before * first.levels) == 0

    def holds(self, other: "Factor") -> bool:
        """Whether `other` is this factor or a tensor factor of it."""
        end = other.before * other.levels
        own_end = self.before * self.levels
        return other.before % self.before == 0 and own_end % end == 0

    def after(self, levels: int) -> "Factor":
        """This factor in a larger space, which has a factor of `levels` put in front."""
        return Factor(levels * self.before, self.levels)


class Ladder(NamedTuple):
    """An oscillator whose level the operator changes by `least` to `most` quanta."""

    factor: Factor
    least: int
    most: int


class GridAxis(NamedTuple):
    """A tensor factor that is one axis of a coordinate grid."""

    factor: Factor
    ends: tuple[float, float]
    grid: str  # the whole grid, for messages

    def fits_with(self, other: "GridAxis") -> bool:
        """Whether they are the same axis, with the same ends up to rounding, or disjoint ones."""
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
        exact: The factors that the user marked with `exact_cut`, whose truncation is intended.
        axes: The factors that are axes of a grid.
        has_sloped_loss: For an absorbing operator, whether its loss may have no flat middle.
    """

    ladders: tuple[Ladder, ...] = ()
    unread: tuple[Factor, ...] = ()
    exact: tuple[Factor, ...] = ()
    axes: tuple[GridAxis, ...] = ()
    has_sloped_loss: bool = False

    def plus(self, other: "Tags") -> "Tags":
        """The tags of the sum of two operators."""
        if self == other:
            return self
        pairs = self._paired(other)
        ladders = (Ladder(a.factor, min(a.least, b.least), max(a.most, b.most)) for a, b in pairs)
        return self._joined(other, ladders)

    def times(self, other: "Tags") -> "Tags":
        """The tags of the product of two operators, whose changes of quanta add."""
        if self == other == NO_TAGS:
            return self
        pairs = self._paired(other)
        ladders = (Ladder(a.factor, a.least + b.least, a.most + b.most) for a, b in pairs)
        return self._joined(other, ladders)

    def dag(self) -> "Tags":
        """The tags of the Hermitian conjugate, whose changes of quanta are reversed."""
        if not self.ladders:
            return self
        ladders = tuple(Ladder(factor, -most, -least) for factor, least, most in self.ladders)
        return dataclasses.replace(self, ladders=ladders)

    def after(self, levels: int) -> "Tags":
        """The tags of 1 ⊗ A, where the identity has this many `levels`."""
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
        """Raise a `ValueError` that names `what` if the two are on different grids."""
        for own in self.axes:
            if clash := next((axis for axis in other.axes if not own.fits_with(axis)), None):
                raise ValueError(
                    f"{what} must be on the same grid, got {own.grid} and {clash.grid}. Build "
                    "every operator from one `Grid`"
                )

    def _paired(self, other: "Tags") -> list[tuple[Ladder, Ladder]]:
        """Both operators' ladders for each factor. A missing one changes no quanta."""
        own, others = ({x.factor: x for x in tags.ladders} for tags in (self, other))
        return [
            (own.get(factor) or Ladder(factor, 0, 0), others.get(factor) or Ladder(factor, 0, 0))
            for factor in sorted(own | others)
        ]

    def _joined(self, other: "Tags", ladders: Iterable[Ladder]) -> "Tags":
        """Tags with these `ladders`, and the union of both operators' other tags."""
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
    """The tags of an operator that adds `least` to `most` quanta to one oscillator."""
    return Tags((Ladder(Factor(1, levels), least, most),) if levels >= FEWEST_LEVELS else ())


def factors_of(dims: tuple[int, ...]) -> list[Factor]:
    """The `Factor` of each site of a space with these dims."""
    return [Factor(math.prod(dims[:site]), levels) for site, levels in enumerate(dims)]
