"""Write the engine's scalar program, by doing arithmetic on its nodes."""

import enum

import numpy as np

from ..._arrays import Numbers
from ...errors import Status
from ...linalg.split import Split
from ..problem import NotNative
from .arrays import Arrays

# The engine interprets a program node by node, and XLA is quicker for a longer one.
_MOST_NODES = 50_000


class Operation(enum.IntEnum):
    """As in `native/program.h`, which explains them."""

    NUMBER = 0
    CURRENT = enum.auto()
    PIECE = enum.auto()
    SPAN = enum.auto()
    START = enum.auto()
    OFFSET = enum.auto()
    CLOCK = enum.auto()
    LOOK_UP = enum.auto()
    INTEGER_POWER = enum.auto()
    PEAK = enum.auto()
    NEGATE = enum.auto()
    ABS = enum.auto()
    SIGN = enum.auto()
    FLOOR = enum.auto()
    TRUNCATE = enum.auto()
    ROUND = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    LOGISTIC = enum.auto()
    ERF = enum.auto()
    ERFC = enum.auto()
    ATAN = enum.auto()
    ASIN = enum.auto()
    ASINH = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    POWER = enum.auto()
    REMAINDER = enum.auto()
    LESS = enum.auto()
    LESS_OR_EQUAL = enum.auto()
    EQUAL = enum.auto()
    SELECT = enum.auto()


class Node:
    """A real number that the engine computes. A comparison gives 1 or 0."""

    __slots__ = ("index", "writer")

    def __init__(self, writer: "Writer", index: int) -> None:
        self.writer, self.index = writer, index

    def apply(self, operation: Operation, *others: "Node | float") -> "Node":
        return self.writer.node(operation, self, *others)

    def __add__(self, other: "Node | float") -> "Node":
        return self.apply(Operation.ADD, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return self.apply(Operation.SUBTRACT, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return self.apply(Operation.MULTIPLY, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return self.apply(Operation.DIVIDE, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Node":
        return self.writer.node(Operation.SUBTRACT, other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return self.writer.node(Operation.DIVIDE, other, self)

    def __neg__(self) -> "Node":
        return self.apply(Operation.NEGATE)

    def __abs__(self) -> "Node":
        return self.apply(Operation.ABS)


class Writer:
    """A program in which equal nodes are written once."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.edge_sets: list[int] = []
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._literals: dict[float, Node] = {}

    @property
    def words(self) -> list[int]:
        return [len(self._nodes), *(word for node in self._nodes for word in node)]

    def node(
        self, operation: Operation, *operands: Node | float, then: tuple[int, ...] = ()
    ) -> Node:
        """`then` holds the integers that follow the operands, as `Reader::new_node` expects."""
        given = (x if isinstance(x, Node) else self.literal(x) for x in operands)
        words = (operation, *(x.index for x in given), *then)
        if words not in self._nodes:
            if len(self._nodes) == _MOST_NODES:
                raise NotNative(f"its signals take more than {_MOST_NODES} scalar operations")
            self._nodes[words] = Node(self, len(self._nodes))
        return self._nodes[words]

    def literal(self, value: float) -> Node:
        if value not in self._literals:
            self._literals[value] = self.element(self.arrays.add_real(np.float64(value)))
        return self._literals[value]

    def element(self, view: int, index: int = 0) -> Node:
        return self.node(Operation.NUMBER, then=(view, index))

    def parameter(self, number: Numbers) -> Split:
        """A signal's scalar, whose parts are nodes."""
        return self.arrays.add(number, Status.BAD_SIGNAL).map(self.element)

    def look_up(self, numbers: Numbers, index: Node) -> Split:
        """A signal's `numbers[index]`, and zero outside them."""
        views = self.arrays.add(numbers, Status.BAD_SIGNAL)
        return views.map(lambda view: self.node(Operation.LOOK_UP, index, then=(view,)))

    def piece(self, edges: Numbers) -> Node:
        """How many of these sorted times have been passed. Steps end at each."""
        self.edge_sets.append(self.arrays.add_real(edges, Status.BAD_SIGNAL))
        return self.node(Operation.PIECE, then=(len(self.edge_sets) - 1,))
