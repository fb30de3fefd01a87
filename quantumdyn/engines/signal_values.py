"""A signal's values at concrete times, by running the engine's scalar program in NumPy.

So `signal(t)` and `H(t)` compile nothing in a plain call.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced
from .._precision import is_double
from .._staging import as_working, is_staging
from ..signals.base import Signal
from ..signals.function import Function
from .choice import may_use_the_host
from .native.arrays import Arrays
from .native.expressions import Node, Operation, Writer
from .native.signals import SignalWriter, Time
from .problem import NotNative

# Every node's values are kept. XLA fuses them, and so takes over from 80 MB on.
_MOST_NUMBERS = 10**7

_SAME_NAMES = "abs sign floor sqrt exp expm1 log log1p sin cos sinh cosh tanh"
_SAME_NAMES += " add subtract multiply divide power less equal"
_ELEMENTWISE: dict[Operation, Callable[..., Numbers]] = {
    **{Operation[name.upper()]: getattr(np, name) for name in _SAME_NAMES.split()},
    Operation.PEAK: np.positive,
    Operation.NEGATE: np.negative,
    Operation.TRUNCATE: np.trunc,
    Operation.ROUND: np.rint,
    Operation.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    Operation.ATAN: np.arctan,
    Operation.ASIN: np.arcsin,
    Operation.ASINH: np.arcsinh,
    Operation.MAX: np.maximum,
    Operation.MIN: np.minimum,
    Operation.REMAINDER: np.fmod,
    Operation.LESS_OR_EQUAL: np.less_equal,
    Operation.SELECT: np.where,
}


class _Evaluator(Writer):
    """Works out each node at all the times, as it is written."""

    def __init__(self, times: np.ndarray) -> None:
        super().__init__(Arrays())
        self._times = times
        self.values: list[np.ndarray] = []

    def node(
        self, operation: Operation, *operands: Node | float, then: tuple[int, ...] = ()
    ) -> Node:
        given = [x if isinstance(x, Node) else self.literal(x) for x in operands]
        node = super().node(operation, *given, then=then)
        if node.index == len(self.values):
            if len(self.values) * self._times.size > _MOST_NUMBERS:
                raise NotNative("there are too many times")
            found = self._result(operation, [self.values[x.index] for x in given], then)
            self.values.append(np.asarray(found, float))
        return node

    def _result(
        self, operation: Operation, operands: list[np.ndarray], then: tuple[int, ...]
    ) -> Numbers:
        match operation:
            case Operation.START | Operation.CLOCK:
                return self._times
            case Operation.OFFSET | Operation.SPAN:
                return 0.0
            case Operation.NUMBER:
                return self.arrays.read(then[0])[then[1]]
            case Operation.PIECE:
                edges = self.arrays.read(self.edge_sets[then[0]])
                return np.searchsorted(edges, self._times, side="right")
            case Operation.LOOK_UP:
                table, index = self.arrays.read(then[0]), operands[0]
                is_inside = (index >= 0) & (index < len(table))
                return np.where(is_inside, table[np.where(is_inside, index, 0).astype(int)], 0)
            case Operation.INTEGER_POWER:
                return operands[0] ** then[0]
            case Operation.ERF | Operation.ERFC:
                from scipy import special  # It takes a while to import.

                return getattr(special, operation.name.lower())(operands[0])
        return _ELEMENTWISE[operation](*operands)


class _AtMoments(SignalWriter):
    """A solver sees a signal between its edges. Here a time may also lie on one."""

    def _piece(self, signal: Signal, time: Time) -> Node:
        if time.sign is not None or isinstance(signal, Function):
            raise NotNative("only XLA knows the value on such an edge")
        passed, (edges,) = super()._piece(signal, time), signal.edge_sets()
        if not edges.closed:
            return passed
        last = functools.reduce(operator.add, time.delays[::-1], edges.times[-1])
        return passed - self._now.start.apply(Operation.EQUAL, float(last))


def values_on_host(signal: Signal, times: Numbers) -> Array | None:
    """`signal(times)`, or None if XLA must work it out."""
    if is_traced((signal, times)) or is_staging() or not (may_use_the_host() and is_double()):
        return None
    if signal.is_field or not np.isfinite(times).all():
        return None
    evaluator = _Evaluator(times)
    try:
        with np.errstate(all="ignore"):  # The unused side of a choice may overflow.
            value = _AtMoments(evaluator).write(signal).value
    except NotNative:
        return None
    found = np.zeros(times.shape, float if signal.is_real and value.im is None else complex)
    if value.re is not None:
        found.real = evaluator.values[value.re.index]
    if value.im is not None:
        found.imag = evaluator.values[value.im.index]
    return as_working(found)


Signal._on_host = values_on_host
