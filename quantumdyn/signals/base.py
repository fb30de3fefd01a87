"""What a signal is, and the sums, products and shifts of signals.

A solver cuts time into *segments* at every signal's edges. It asks a signal for its
`edge_sets`, tells it which piece each segment lies in through `restricted`, and then evaluates
the restricted signal, which is smooth on each segment up to and including its ends.

A user's function may switch at times that no one has listed. For that, the solver asks for a
`survey` of each step, ends the step at a switch, and evaluates the signal `pinned` to the piece
of time that the step lies in.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, all_true, as_integer, as_numbers, fresh, is_qutip, is_scipy_sparse
from .._precision import real_dtype
from .._programs import bounded_jit
from .._pytree import Module
from .._reprs import brief, call, public_fields
from ..scalar.bounds import Survey
from ..scalar.running import Crossing
from .pieces import Look, Piece

# Methods sample at most half a time scale apart, which this makes less than a `resolution`.
_TIME_SCALE_IN_RESOLUTIONS = 1.8


class Edges(NamedTuple):
    """Sorted times that cut a signal into `len(times) + 1` pieces."""

    times: Numbers
    # Whether the last edge belongs to the piece before it, as the last of some samples does.
    closed: bool = False
    rounded: bool = False  # whether they are sums, and so inexact even in double precision


class Table(eqx.Module):
    """Data with one row for each segment. The time loop picks the row."""

    rows: Any


class Signal(eqx.Module):
    """A scalar function of time that knows its edges and its time scale.

    Signals add, multiply and scale. `signal * operator` is a time-dependent operator, and
    `signal(t)` gives the values at an array of times.

    A subclass holds its parameters as fields, and needs only `value_at` and `time_scale`. It runs
    on the XLA engine. A `Function` is simpler, and runs on both.

    Examples:
        >>> pulse = qd.signals.Gaussian(1.0, 0.0, 1.0).shift(5.0) * qd.signals.Cosine(2.0, np.pi)
        >>> print(pulse([5.0, 6.0]).round(3))
        [-2.     1.213]
    """

    __array_ufunc__ = None
    # Equinox would wrap each method in a module, which takes longer than most of them.
    __getattribute__ = object.__getattribute__
    # Set by the operators, which sit in a later layer: `signal * matrix`.
    _modulate: ClassVar[Callable[["Signal", Any], Any]]
    # Set by the engines, likewise: the values at concrete times by NumPy, or None if it cannot.
    _on_host: ClassVar[Callable[["Signal", Numbers], Array | None]]

    def __call__(self, t: Any) -> Array:
        t = as_numbers(t, "t", real=True)
        if (found := Signal._on_host(self, t)) is not None:
            return found
        t = jnp.asarray(t)
        values = _evaluate(fresh(self), t.ravel())
        return values.reshape(t.shape + values.shape[1:])

    def __repr__(self) -> str:
        return call(type(self).__name__, **public_fields(self))

    def shift(self, delay: Any) -> "Signal":
        """The same signal `delay` later: `signal.shift(delay)(t) == signal(t - delay)`."""
        return Shifted((self,), as_numbers(delay, "delay", real=True, ndim=0))

    def conj(self) -> "Signal":
        """The complex conjugate."""
        return self if self.is_real else Mapped((self,), jnp.conj)

    @property
    def real(self) -> "Signal":
        """The real part."""
        return self if self.is_real else Mapped((self,), jnp.real)

    @property
    def imag(self) -> "Signal":
        """The imaginary part."""
        return Mapped((self,), jnp.imag)

    def __add__(self, other: Any) -> "Signal":
        if not _is_scalar(other):
            return NotImplemented
        return Sum((*_operands(self, Sum), *_operands(other, Sum)))

    def __mul__(self, other: Any) -> Any:
        if not _is_scalar(other):
            return Signal._modulate(self, other)
        return Product((*_operands(self, Product), *_operands(other, Product)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Signal":
        return self * -1.0

    def __sub__(self, other: Any) -> "Signal":
        return self + -other if _is_scalar(other) else NotImplemented

    def __rsub__(self, other: Any) -> "Signal":
        return -self + other

    def __pow__(self, power: int) -> "Signal":
        return Product((self,) * as_integer(power, "power", least=1))

    def __truediv__(self, other: Any) -> "Signal":
        return self * (1 / as_numbers(other, "divisor", ndim=0))

    def value_at(self, t: Array, dt: Array) -> Array:
        """The value at `t + dt`. The parts come apart so that a late, short pulse stays sharp."""
        raise NotImplementedError

    def time_scale(self, t: Array, span: Array) -> Numbers:
        """The time over which the shape changes by a radian, within four such times of `t`.

        It never depends on an amplitude. `span` is the length of the whole solve.
        """
        if not type(self).__module__.startswith("quantumdyn.") and not self.is_piecewise_constant:
            name = type(self).__name__
            raise TypeError(f"the signal {name} must define `time_scale`, or a step could miss it")
        return np.inf

    @property
    def is_real(self) -> bool:
        """Whether its values are. By default they are if all its fields are."""
        return not any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(self))

    @property
    def is_piecewise_constant(self) -> bool:
        """Whether it is constant between its edges."""
        return False

    @property
    def rounds_time(self) -> bool:
        """Whether `value_at` loses the digits of `dt` that `t` has no room for."""
        return False

    def clock_offset(self, span: Array) -> Numbers:
        """How much larger than t the times are that it rounds, as with a delay or a phase."""
        return 0.0

    @property
    def is_opaque(self) -> bool:
        """Whether it may be rougher than `time_scale` says."""
        return False

    @property
    def is_field(self) -> bool:
        """Whether `value_at` gives a value for each level."""
        return False

    def edge_sets(self) -> list[Edges]:
        """The times at which it or its slope may jump. Steps end there."""
        return []

    def restricted(self, pieces: Iterator[Array]) -> "Signal":
        """Take one array of piece numbers for each of `edge_sets`, and tabulate those pieces."""
        return self

    def is_valid(self) -> Numbers:
        """Whether the parameters make sense, given that they are finite."""
        return np.True_

    def probes(self, t: Array, dt: Array) -> list[Array]:
        """Values that a derivative needs resolved and that `time_scale` cannot vouch for."""
        return []

    @property
    def needs_survey(self) -> bool:
        """Whether only a `survey` can tell how long a step may be."""
        return False

    def survey(self, look: Look) -> Survey:
        """What a step holds, beyond what `time_scale` and `edge_sets` say."""
        return Survey.of_nothing()

    @property
    def switch_count(self) -> int:
        """The number of its switches. They are ranked in the order of `crossings`."""
        return 0

    @property
    def has_jumps(self) -> bool:
        """Whether a first derivative can move one of its switches."""
        return False

    def pinned(self, piece: Piece) -> "Signal":
        """The same signal on this piece of time, and smooth a little beyond it."""
        return self

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        """Of a signal pinned to a piece in which switches are being crossed."""
        return []


def shortest_scale(resolution: Numbers | None) -> Numbers:
    """The time scale that keeps samples no further apart than a `resolution`, if there is one."""
    return np.inf if resolution is None else _TIME_SCALE_IN_RESOLUTIONS * resolution


@bounded_jit
def _evaluate(signal: Signal, times: Array) -> Array:
    def piece(edges: Edges, t: Array) -> Array:
        passed = jnp.searchsorted(edges.times, t, side="right").astype(np.int32)
        return passed - (t == edges.times[-1]).astype(np.int32) if edges.closed else passed

    def value(t: Array) -> Array:
        pieces = (piece(edges, t) for edges in signal.edge_sets())
        return signal.restricted(pieces).value_at(t, jnp.zeros((), real_dtype()))

    return jax.vmap(value)(times)


def product(*factors: Numbers) -> Array:
    """The product of real and complex numbers, valid under strict dtype promotion."""
    return functools.reduce(operator.mul, _promoted(factors))


def _promoted(values: Any) -> list[Array]:
    dtype = np.result_type(*(value.dtype for value in values))
    return [jnp.asarray(value).astype(dtype) for value in values]


def _is_scalar(x: Any) -> bool:
    if isinstance(x, Signal):
        return True
    if isinstance(x, Module) or is_qutip(x) or is_scipy_sparse(x):
        return False
    return not isinstance(x, list | tuple) and np.ndim(x) == 0


def _operands(x: Any, kind: type["Combination"]) -> tuple[Signal, ...]:
    if isinstance(x, kind):
        return x.operands
    return (x if isinstance(x, Signal) else Constant(x),)


class Constant(Signal):
    """`value` at all times.

    Examples:
        >>> print(qd.signals.Constant(0.5)([-1.0, 100.0]))
        [0.5 0.5]
    """

    value: Numbers

    def __init__(self, value: Any) -> None:
        self.value = as_numbers(value, "value", ndim=0)

    def __repr__(self) -> str:
        return call("Constant", self.value)

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.value

    @property
    def is_piecewise_constant(self) -> bool:
        return True


class Combination(Signal):
    """A signal made of others."""

    operands: tuple[Signal, ...]

    @staticmethod
    def of_surveyed(signals: Iterable[Signal | None]) -> "Combination | None":
        """Those of the signals that only a survey can vouch for, as one."""
        surveyed = tuple(s for s in signals if s is not None and s.needs_survey)
        return Combination(surveyed) if surveyed else None

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return functools.reduce(jnp.minimum, (s.time_scale(t, span) for s in self.operands))

    @property
    def is_real(self) -> bool:
        return all(s.is_real for s in self.operands)

    @property
    def is_piecewise_constant(self) -> bool:
        return all(s.is_piecewise_constant for s in self.operands)

    @property
    def rounds_time(self) -> bool:
        return any(s.rounds_time for s in self.operands)

    def clock_offset(self, span: Array) -> Numbers:
        return functools.reduce(jnp.maximum, (s.clock_offset(span) for s in self.operands))

    @property
    def is_opaque(self) -> bool:
        return any(s.is_opaque for s in self.operands)

    @property
    def is_field(self) -> bool:
        return any(s.is_field for s in self.operands)

    def edge_sets(self) -> list[Edges]:
        return [edges for s in self.operands for edges in s.edge_sets()]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        restricted = tuple(s.restricted(pieces) for s in self.operands)
        return eqx.tree_at(lambda s: s.operands, self, restricted)

    def is_valid(self) -> Numbers:
        return all_true(s.is_valid() for s in self.operands)

    def probes(self, t: Array, dt: Array) -> list[Array]:
        return [probe for s in self.operands for probe in s.probes(t, dt)]

    @property
    def needs_survey(self) -> bool:
        return any(s.needs_survey for s in self.operands)

    def survey(self, look: Look) -> Survey:
        return functools.reduce(Survey.joined, (s.survey(look) for s in self.operands))

    @property
    def switch_count(self) -> int:
        return sum(s.switch_count for s in self.operands)

    @property
    def has_jumps(self) -> bool:
        return any(s.has_jumps for s in self.operands)

    def pinned(self, piece: Piece) -> Self:
        pinned, earlier = [], 0
        for signal in self.operands:
            pinned.append(signal.pinned(piece.past(earlier)) if signal.switch_count else signal)
            earlier += signal.switch_count
        return dataclasses.replace(self, operands=tuple(pinned))

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        return [own for s in self.operands if s.switch_count for own in s.crossings(t, dt)]


class Sum(Combination):
    def __repr__(self) -> str:
        return f"({' + '.join(map(repr, self.operands))})"

    def value_at(self, t: Array, dt: Array) -> Array:
        return functools.reduce(operator.add, _promoted([s.value_at(t, dt) for s in self.operands]))


class Product(Combination):
    def __repr__(self) -> str:
        return f"({' * '.join(map(repr, self.operands))})"

    def value_at(self, t: Array, dt: Array) -> Array:
        return product(*(s.value_at(t, dt) for s in self.operands))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        # Bandwidths add.
        scales = [s.time_scale(t, span) for s in self.operands if not s.is_piecewise_constant]
        if len(scales) < 2:
            return scales[0] if scales else np.inf
        return 1 / sum(1 / jnp.asarray(scale, t.dtype) for scale in scales)


class Mapped(Combination):
    """The real part, the imaginary part or the conjugate of one operand."""

    part: Callable[[Array], Array] = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"{self.operands[0]}.{'conj()' if self.part is jnp.conj else self.part.__name__}"

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.part(self.operands[0].value_at(t, dt))

    @property
    def is_real(self) -> bool:
        return self.part is not jnp.conj


class Shifted(Combination):
    delay: Numbers

    def __repr__(self) -> str:
        return f"{self.operands[0]}.shift({brief(self.delay)})"

    def _local(self, t: Array, dt: Array) -> tuple[Array, Array]:
        local, lost = two_sum(t, -self.delay)
        return local, dt + lost

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.operands[0].value_at(*self._local(t, dt))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return self.operands[0].time_scale(t - self.delay, span)

    def edge_sets(self) -> list[Edges]:
        return [Edges(e.times + self.delay, e.closed, True) for e in super().edge_sets()]

    def clock_offset(self, span: Array) -> Numbers:
        return super().clock_offset(span) + jnp.abs(self.delay)

    def probes(self, t: Array, dt: Array) -> list[Array]:
        return super().probes(*self._local(t, dt))

    def survey(self, look: Look) -> Survey:
        start, end = look.start - self.delay, look.end - self.delay
        return super().survey(look._replace(start=start, end=end))

    def pinned(self, piece: Piece) -> Self:
        return super().pinned(piece.earlier_by(self.delay))

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        return super().crossings(*self._local(t, dt))


class OnPiece(Combination):
    """One operand on a piece of time. It is pinned only when it is evaluated, lane by lane."""

    piece: Piece

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.operands[0].pinned(self.piece).value_at(t, dt)

    def probes(self, t: Array, dt: Array) -> list[Array]:
        return self.operands[0].pinned(self.piece).probes(t, dt)


def on_piece(signals: Iterable[Signal | None], piece: Piece) -> tuple[Signal | None, ...]:
    """Each of the signals on a piece of time, with their switches ranked in this order."""
    placed, earlier = [], 0
    for signal in signals:
        count = 0 if signal is None else signal.switch_count
        placed.append(OnPiece((signal,), piece.past(earlier)) if signal and count else signal)
        earlier += count
    return tuple(placed)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    rounded = a + b
    b_kept = rounded - a
    return rounded, jax.lax.stop_gradient((a - (rounded - b_kept)) + (b - b_kept))
