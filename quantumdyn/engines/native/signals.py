"""Signals as nodes of the engine's program.

The named ones are written out here and not traced, so that a plain call needs no tracing. Their
formulas and time scales are those of `signals/`, against which the conformance tests check them.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._arrays import Numbers, is_traced
from ...errors import Status
from ...linalg.split import Split
from ...signals import applied, base, sampled, shapes
from ...signals.function import Function
from ...signals.mirrored import Mirrored, mirrored_edges
from ..problem import NotNative
from .expressions import Node, Operation, Writer
from .functions import is_differentiable, write_function


class Time(NamedTuple):
    """The time as a signal sees it: `start + offset`, or rounded, `clock`."""

    start: Node
    offset: Node
    clock: Node
    delays: tuple[Numbers, ...] = ()
    sign: Numbers | None = None  # what the engine's time was multiplied by, before those delays

    def since(self, moment: Node) -> Node:
        return (self.start - moment) + self.offset


class Written(NamedTuple):
    value: Split  # of nodes
    time_scale: Node | None = None  # None if it is steady or needs a survey
    clock_offset: Node | None = None  # see `Signal.clock_offset`


def least(scales: list[Node | None]) -> Node | None:
    return _reduced(Operation.MIN, scales)


def largest(offsets: list[Node | None]) -> Node | None:
    return _reduced(Operation.MAX, offsets)


def _reduced(operation: Operation, nodes: list[Node | None]) -> Node | None:
    present = [node for node in nodes if node is not None]
    return functools.reduce(lambda a, b: a.apply(operation, b), present) if present else None


def _phase_factor(angle: Node) -> Split:
    return Split(angle.apply(Operation.COS), angle.apply(Operation.SIN))


def _pulse_scale(distance: Node, scale: Node, extent: Node) -> Node:
    """`scale` within `extent` of a pulse's centre. Further out, it grows with the distance."""
    return scale.apply(Operation.MAX, (abs(distance) - extent) * 0.25)


class SignalWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        start, offset, clock = map(
            writer.node, (Operation.START, Operation.OFFSET, Operation.CLOCK)
        )
        self._now = Time(start, offset, clock)
        self._known: dict[tuple[int, int, int], tuple[base.Signal, Written]] = {}
        self.surveyed: list[Node] = []
        self.rounds_time = self.rounds_edges = False
        # Whether a number that times a signal has passed through JAX, which may have rounded it.
        self.has_traced_timing = False
        self.is_differentiable = True

    def write(self, signal: base.Signal, time: Time | None = None) -> Written:
        time = time or self._now
        key = id(signal), time.start.index, time.clock.index
        if key not in self._known:
            self.rounds_time |= signal.rounds_time
            self._known[key] = signal, self._write(signal, time)
        return self._known[key][1]

    def _write(self, signal: base.Signal, time: Time) -> Written:
        match signal:
            case _ if not type(signal).__module__.startswith("quantumdyn."):
                # A user's subclass of a named signal need not have its formula.
                pass
            case base.Constant():
                return Written(self._writer.parameter(signal.value))
            case base.Sum() | base.Product():
                return self._combination(signal, time)
            case base.Mapped():
                return self._mapped(signal, time)
            case base.Shifted():
                return self._shifted(signal, time)
            case shapes.Gaussian():
                return self._gaussian(signal, time)
            case shapes.Sech():
                return self._sech(signal, time)
            case shapes.Tone():
                return self._tone(signal, time)
            case shapes.Sweep():
                angle, time_scale = self._swept(self._writer.literal(0.0), signal.rate, time)
                return Written(_phase_factor(angle), time_scale)
            case shapes.FlatTop():
                return self._flat_top(signal, time)
            case sampled.Piecewise():
                return Written(self._writer.look_up(signal.values, self._piece(signal, time) - 1))
            case sampled.Samples():
                return self._samples(signal, time)
            case Function():
                return self._function(signal, time)
            case applied.OfValues() if not signal.is_field:
                return self._applied(signal, time)
            case Mirrored():
                return self._mirrored(signal, time)
            case base.Combination() if hasattr(signal, "of_values"):
                # Arithmetic on real signals, which it can do on nodes as well as on arrays.
                inner = [self.write(operand, time) for operand in signal.operands]
                value = signal.of_values([x.value.re for x in inner], self._number)
                scale = least([x.time_scale for x in inner])
                return Written(Split(value), scale, largest([x.clock_offset for x in inner]))
        raise NotNative(f"it lacks the signal {type(signal).__name__}")

    def _real(self, number: Numbers) -> Node:
        self.has_traced_timing |= is_traced(number)
        return self._number(number)

    def _number(self, number: Numbers) -> Node:
        return self._writer.element(self._writer.arrays.add_real(number, Status.BAD_SIGNAL))

    def _piece(self, signal: base.Signal, time: Time) -> Node:
        (edges,) = signal.edge_sets()
        self.rounds_edges |= bool(time.delays)
        self.has_traced_timing |= is_traced(edges.times)
        times = functools.reduce(operator.add, time.delays[::-1], edges.times)
        if time.sign is None:
            return self._writer.piece(times)
        # Backward, the pieces are counted from the other end.
        passed, sign = self._writer.piece(mirrored_edges(times, time.sign)), self._real(time.sign)
        return sign * passed + (1 - sign) * (len(times) / 2)

    def _combination(self, signal: base.Sum | base.Product, time: Time) -> Written:
        values, scales, offsets = zip(*(self.write(s, time) for s in signal.operands), strict=True)
        if isinstance(signal, base.Sum):
            return Written(
                functools.reduce(operator.add, values), least([*scales]), largest([*offsets])
            )
        # Bandwidths add.
        bandwidth = _reduced(Operation.ADD, [scale and 1 / scale for scale in scales])
        value = functools.reduce(operator.mul, values)
        return Written(value, bandwidth and 1 / bandwidth, largest([*offsets]))

    def _mapped(self, signal: base.Mapped, time: Time) -> Written:
        inner = self.write(signal.operands[0], time)
        if signal.part is jnp.conj:
            return inner._replace(value=inner.value.conj())
        part = inner.value.re if signal.part is jnp.real else inner.value.im
        return inner._replace(value=Split(part or self._writer.literal(0.0)))

    def _shifted(self, signal: base.Shifted, time: Time) -> Written:
        delay = self._real(signal.delay)
        # Knuth's two-sum keeps what the subtraction rounds away.
        start = time.start - delay
        kept = start - time.start
        lost = (time.start - (start - kept)) - (delay + kept)
        delays = *time.delays, signal.delay
        local = Time(start, time.offset + lost, time.clock - delay, delays, time.sign)
        inner = self.write(signal.operands[0], local)
        return inner._replace(clock_offset=abs(delay) + (inner.clock_offset or 0.0))

    def _mirrored(self, signal: Mirrored, time: Time) -> Written:
        assert time is self._now
        sign = self._real(signal.sign)
        mirrored = Time(sign * time.start, sign * time.offset, sign * time.clock, (), signal.sign)
        return self.write(signal.operands[0], mirrored)

    def _applied(self, signal: applied.OfValues, time: Time) -> Written:
        self.is_differentiable &= is_differentiable(signal.f)
        written = operands = [self.write(s, time) for s in signal.operands]
        is_surveyed = signal.needs_survey
        if is_surveyed:
            # A survey bounds a function of one time, so the operands are written in the clock
            # alone.
            self.rounds_time = True
            whole = time._replace(start=self._writer.literal(0.0), offset=time.clock)
            operands = [self.write(s, whole) for s in signal.operands]
        variables = [x.value.re or self._writer.literal(0.0) for x in operands]
        value = write_function(self._writer, signal.f, variables)
        if is_surveyed:
            self.surveyed += value.parts
        offset = largest([x.clock_offset for x in written])
        return Written(value, least([x.time_scale for x in written]), offset)

    def _gaussian(self, signal: shapes.Gaussian, time: Time) -> Written:
        center, sigma = self._real(signal.center), self._real(signal.sigma)
        x = time.since(center) * (1 / sigma)
        value = self._writer.parameter(signal.amplitude) * Split(
            (x * x * -0.5).apply(Operation.EXP)
        )
        if isinstance(signal, shapes.DRAG):
            slope = x * -(self._real(signal.beta) / sigma)
            value += value * Split(None, slope)
        return Written(value, _pulse_scale(time.start - center, 0.45 * sigma, 8 * sigma))

    def _sech(self, signal: shapes.Sech, time: Time) -> Written:
        center, width = self._real(signal.center), self._real(signal.width)
        tail = (abs(time.since(center)) * (-1 / width)).apply(Operation.EXP)
        value = self._writer.parameter(signal.amplitude) * Split(2 * tail / (1 + tail * tail))
        distance = time.start - center
        widths = (abs(distance) / (7 * width)).apply(Operation.MAX, 0.3).apply(Operation.MIN, 1.0)
        return Written(value, _pulse_scale(distance, widths * width, 36 * width))

    def _tone(self, signal: shapes.Tone, time: Time) -> Written:
        omega, phase = self._real(signal.omega), self._real(signal.phase)
        angle, time_scale = omega * time.clock + phase, 1 / abs(omega)
        span = self._writer.node(Operation.SPAN)
        clock_offset = abs(phase) * time_scale.apply(Operation.MIN, span)
        if isinstance(signal, shapes.Chirp):
            swept, time_scale = self._swept(omega, signal.rate, time)
            angle += swept
        is_complex = isinstance(signal, shapes.Phasor)
        wave = _phase_factor(angle) if is_complex else Split(angle.apply(Operation.COS))
        return Written(self._writer.parameter(signal.amplitude) * wave, time_scale, clock_offset)

    def _swept(self, omega: Node, rate: Numbers, time: Time) -> tuple[Node, Node]:
        """The angle that a frequency gains by rising from `omega`, and the time scale."""
        own = self._real(rate)
        bandwidth = abs(omega + own * time.start) + 2.5 * abs(own).apply(Operation.SQRT)
        return 0.5 * own * time.clock * time.clock, 1 / bandwidth

    def _flat_top(self, signal: shapes.FlatTop, time: Time) -> Written:
        piece = self._piece(signal, time)
        start, stop, ramp = map(self._real, (signal.start, signal.stop, signal.ramp))
        is_ramping = abs(piece - 2).apply(Operation.EQUAL, 1.0)
        frequency = (is_ramping * ramp).apply(Operation.SELECT, math.pi / ramp, 0.0)
        foot = piece.apply(Operation.LESS, 2.0).apply(Operation.SELECT, start, stop)
        # A ramp of no length has its mean height, which matters to the derivative by that length.
        cosine = (frequency * time.since(foot)).apply(Operation.COS)
        rise = ramp.apply(Operation.SELECT, 1 - cosine, is_ramping)
        shape = piece.apply(Operation.EQUAL, 2.0) + 0.5 * rise
        return Written(self._writer.parameter(signal.amplitude) * Split(shape), 1 / frequency)

    def _samples(self, signal: sampled.Samples, time: Time) -> Written:
        piece = self._piece(signal, time)
        origin, end = (self._writer.look_up(signal.times, i).parts[0] for i in (piece - 1, piece))
        is_inside = abs(2 * piece - len(signal.times)).apply(Operation.LESS, len(signal.times))
        inverse_width = is_inside.apply(Operation.SELECT, 1 / (end - origin), 0.0)
        x = Split(time.since(origin) * inverse_width)
        coefficients = [self._writer.look_up(c, piece - 1) for c in signal._coefficients()]
        # A polynomial of so low a degree is fitted exactly, so it has no time scale.
        return Written(functools.reduce(lambda total, c: total * x + c, coefficients[::-1]))

    def _function(self, signal: Function, time: Time) -> Written:
        self.has_traced_timing = True
        self.is_differentiable &= is_differentiable(signal._f)
        if signal.edges is not None:
            self._piece(signal, time)
        value = write_function(self._writer, signal._f, [time.clock], jax.tree.leaves(signal.args))
        if signal.needs_survey:
            self.surveyed += value.parts
        if signal.resolution is None:
            return Written(value)
        return Written(value, base.shortest_scale(self._real(signal.resolution)))
