"""Bound a program over a step: how far it turns, and whether it may switch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype, roundoff
from . import functions
from .intervals import ComplexEnclosure, Enclosure, Interval
from .program import WITH_RULE, Instruction, Program
from .running import argument_of, as_at_the_last, run, state_of

Enclosed = Enclosure | ComplexEnclosure

# These move, copy or add up elements, so that they never lower one when another is raised.
_REARRANGING = frozenset(
    [
        "broadcast_in_dim",
        "concatenate",
        "convert_element_type",
        "copy",
        "cumsum",
        "dynamic_slice",
        "dynamic_update_slice",
        "gather",
        "name",
        "optimization_barrier",
        "pad",
        "pvary",
        "reduce_precision",
        "reduce_sum",
        "reshape",
        "reshard",
        "rev",
        "scatter",
        "scatter-add",
        "sharding_constraint",
        "slice",
        "split",
        "squeeze",
        "stack",
        "stop_gradient",
        "tile",
        "transpose",
        "unstack",
    ]
)
_BILINEAR = frozenset({"dot_general", "conv_general_dilated"})
# These hold only at single points, unless their operand is NaN or constant.
_TESTS = frozenset({"eq", "ne", "eq_to", "is_finite"})
_POLYNOMIAL = frozenset({"add", "add_any", "sub", "neg", "mul", "square", "complex", "select_n"})
_SPECIAL = frozenset({"integer_pow", "pow", "abs", "complex", "select_n", WITH_RULE})
# The turn within which three samples tell what a quantity does.
_RESOLVED = 4.0
# Repeated squaring can make a peak, as narrow as one over the root of the degree.
_HIGHEST_PLAIN_DEGREE = 32
# The share by which a travelling switch may change the elements on one side of it, in a step.
_PASSED_OF_A_SIDE = 0.25


class Survey(NamedTuple):
    """The time scales that a step spans, and whether a branch may change in it."""

    turn: Array  # the time scales that it covers
    may_switch: Array
    does_switch: Array  # whether its two ends are on different sides of a switch

    @classmethod
    def of_nothing(cls) -> "Survey":
        return cls(jnp.zeros((), real_dtype()), jnp.bool_(False), jnp.bool_(False))

    def joined(self, other: "Survey") -> "Survey":
        return Survey(
            jnp.maximum(self.turn, other.turn),
            self.may_switch | other.may_switch,
            self.does_switch | other.does_switch,
        )


class BoundOptions(NamedTuple):
    """How closely a survey looks."""

    cusps: Array  # whether to approach a zero under a root in ever shorter steps
    derivatives: bool  # whether a factor of zero still leaves the other factor to be resolved
    # The shares of a switch's elements that a kink or a jump may travel over in a step.
    passed_kinks: float = 0.0
    passed_jumps: float = 0.0


def unbounded(program: Program) -> list[Instruction]:
    """The instructions that change with the variables and have no bound."""
    return [own for number, own in program.moving() if not _has_a_bound(program, number)]


def _has_a_bound(program: Program, number: int) -> bool:
    name, operands = program.instructions[number][:2]
    if number in program.switches or name in _REARRANGING | _TESTS | _SPECIAL | _BILINEAR:
        return True
    if program.is_complex(operands[0]):
        return name in functions.COMPLEX
    return name in functions.REAL or name in functions.ROOTS


def needs_survey(program: Program) -> bool:
    """False for a polynomial of low degree, which cannot hide anything from a step's samples."""

    def is_plain(instruction: Instruction) -> bool:
        if instruction.operation == "integer_pow":
            return 0 <= _exponent(instruction) <= 4
        if instruction.operation == "div":
            return instruction.operands[1] not in program.smooth
        return instruction.operation in _POLYNOMIAL | _REARRANGING | {"real", "imag", WITH_RULE}

    is_low = max(program.degrees.values()) <= _HIGHEST_PLAIN_DEGREE
    return not (is_low and all(is_plain(instruction) for _, instruction in program.moving()))


def peaks(program: Program) -> set[int]:
    """The slots at which chains of squares end with a high degree."""
    squares = [own for _, own in program.moving() if _squares(own)]
    ends = {own.results[0] for own in squares} - {own.operands[0] for own in squares}
    return {slot for slot in ends if program.degrees.get(slot, 0) > _HIGHEST_PLAIN_DEGREE}


def _squares(instruction: Instruction) -> bool:
    """Whether it takes a power that is too low to have a turn of its own."""
    name, operands = instruction[:2]
    is_low_power = name == "integer_pow" and 1 < _exponent(instruction) <= 8
    return is_low_power or name == "square" or (name == "mul" and operands[0] == operands[1])


def _exponent(instruction: Instruction) -> int:
    return instruction.equation.params["y"] if instruction.equation else 1


def survey(
    program: Program,
    variables: Sequence[Enclosed],
    points: Sequence[Sequence[Array]],
    parameters: Sequence[Array],
    options: BoundOptions,
) -> Survey:
    """Evaluate the program in interval arithmetic over one step.

    It takes the variables' enclosures, and their values at the step's ends and at an inner point.
    Switches are held as they are at that point, so the bounds hold unless it `may_switch`.
    """
    samples = run(program, points, parameters, as_at_the_last)
    enclosed: dict[int, Enclosed] = dict(enumerate(variables))
    found, peaked = Survey.of_nothing(), peaks(program)

    def read(slot: int) -> Enclosed:
        return enclosed[slot] if slot in enclosed else _constant(samples[slot][-1])

    for number, instruction in program.moving():
        name, operands, results = instruction[:3]
        if name in _TESTS:
            found = functools.reduce(_with_turn, map(read, operands), found)
        elif number in program.switches:
            by_point = list(zip(*(samples[slot] for slot in operands), strict=True))
            result, own = _switch(instruction, list(map(read, operands)), by_point, options)  # type: ignore[arg-type]
            found = found.joined(own)
            enclosed |= {} if result is None else {results[0]: result}
        elif not _has_a_bound(program, number):
            enclosed |= {s: sampled(samples[s]) for s in results if s in program.smooth}
        elif name in _REARRANGING:
            given = [read(s) if program.is_inexact(s) else samples[s][-1] for s in operands]
            enclosed |= zip(results, _rearranged(program, instruction, given), strict=True)
        elif name in _BILINEAR:
            enclosed[results[0]] = _bilinear(program, instruction, *map(read, operands))
        elif name == "select_n" and len(program.sources(instruction)) > 1:
            enclosed[results[0]] = _chosen(samples[operands[0]][-1], list(map(read, operands[1:])))
        elif name in ("select_n", WITH_RULE):
            enclosed[results[0]] = read(program.sources(instruction)[0])
        else:
            # Where the distance from a pole matters, an enclosure must not be too wide.
            has_a_pole = name in ("div", "log", "pow", "sqrt", "rsqrt")
            known = [_tightened(read(s), samples[s]) if has_a_pole else read(s) for s in operands]
            enclosed[results[0]] = value = _elementary(instruction, known, options)
            if results[0] in peaked and isinstance(value, Enclosure):
                enclosed[results[0]] = functions.as_a_peak(value)
    return _with_turn(found, read(program.output))


def _with_turn(found: Survey, x: Enclosed) -> Survey:
    return found._replace(turn=jnp.fmax(found.turn, _largest(x.turn)).astype(found.turn.dtype))


def _largest(turn: Array | float) -> Array:
    return jnp.max(jnp.where(jnp.isnan(turn), 0, turn), initial=0)


def _constant(value: Array) -> Enclosed:
    if jnp.iscomplexobj(value):
        return ComplexEnclosure(Enclosure.constant(value.real), Enclosure.constant(value.imag))
    return Enclosure.constant(value)


def sampled(values: Sequence[Array], slopes: Sequence[Array] | None = None) -> Enclosed:
    """The enclosure of a quantity that the step is known to resolve, from its three samples."""
    if jnp.iscomplexobj(values[0]):
        real, imag = (
            sampled(list(map(part, values)), slopes and list(map(part, slopes)))
            for part in (jnp.real, jnp.imag)
        )
        return ComplexEnclosure(real, imag)  # type: ignore[arg-type]
    hull = Interval.spanning(*values)
    if slopes is None:
        return Enclosure(hull, Interval(hull.low - np.inf, hull.high + np.inf))
    steepest = Interval.spanning(*slopes)
    # An extremum between the samples lies beyond them.
    beyond = jnp.where(steepest.straddles_zero, steepest.width / 4, 0)
    return Enclosure(Interval(hull.low - beyond, hull.high + beyond), steepest)


def _tightened(x: Enclosed, samples: Sequence[Array]) -> Enclosed:
    return x.tightened(*samples[:2]) if isinstance(x, Enclosure) else x


def _switch(
    instruction: Instruction,
    operands: list[Enclosure],
    by_point: Sequence[Sequence[Array]],
    options: BoundOptions,
) -> tuple[Enclosure | None, Survey]:
    """Enclose a kink or a remainder, and tell whether a switch's argument can cross a threshold."""
    name, a, b = instruction.operation, operands[0], operands[-1]
    first, last, inner = (argument_of(instruction, own) for own in by_point)
    argument = a if len(operands) == 1 else a * functions.reciprocal(b) if name == "rem" else a - b
    values = (argument := argument.tightened(first, last)).values
    low, high, at_first, at_last = (
        state_of(instruction, x.astype(inner.dtype)) for x in (values.low, values.high, first, last)
    )
    result, passed = None, options.passed_jumps
    if name in ("abs", "max", "min"):
        may, does, passed = values.straddles_zero, at_first * at_last < 0, options.passed_kinks
        if name == "abs":
            result = functions.larger(a, -a, values)
            result = dataclasses.replace(result, values=values.magnitude())
        else:
            result = (
                functions.larger(a, b, values)
                if name == "max"
                else -functions.larger(-a, -b, -values)
            )
    else:
        may, does = (low != high) & ~jnp.isnan(values.width), at_first != at_last
        if name == "rem":
            result = a - b * Enclosure.constant(state_of(instruction, inner))
    if len(operands) == 2 and name != "rem":
        # Two formulas for one function differ only by rounding, which no enclosure can show.
        noise = 16 * roundoff() * a.values.magnitude().high
        are_equal = Interval.spanning(first, last, inner).magnitude().high <= noise
        is_flat = argument.slopes_or_zero.straddles_zero & (argument.turn <= _RESOLVED)
        may &= ~(are_equal & is_flat)
    if (most := int(passed * may.size)) == 0:
        return result, Survey(jnp.zeros((), inner.dtype), may.any(), (may & does).any())
    # Only a switch that travels may pass. One that comes and goes within the step, or that opens
    # a new region or closes one, could hide a pulse.
    sides = [(x != extreme(x)).sum() for x in (at_first, at_last) for extreme in (jnp.min, jnp.max)]
    allowed = jnp.minimum(most, _PASSED_OF_A_SIDE * jnp.stack(sides).min())
    does_switch = (may & does).sum() > allowed
    return result, Survey(
        jnp.zeros((), inner.dtype), does_switch | (may & ~does).any(), does_switch
    )


def _parts(x: Enclosed) -> tuple[Enclosure, Enclosure]:
    if isinstance(x, ComplexEnclosure):
        return x.real, x.imag
    return x, Enclosure.constant(jnp.zeros_like(x.values.low))


def _chosen(which: Array, cases: Sequence[Enclosed]) -> Enclosed:
    def among(options: Sequence[Enclosure]) -> Enclosure:
        result = options[0]
        for number, option in enumerate(options[1:], 1):
            result = option.where(which.astype(np.int32) == number, result)
        return result

    real, imag = zip(*map(_parts, cases), strict=True)
    is_real = all(isinstance(case, Enclosure) for case in cases)
    return among(real) if is_real else ComplexEnclosure(among(real), among(imag))


def _rearranged(
    program: Program, instruction: Instruction, operands: Sequence[Enclosed | Array]
) -> list[Enclosed]:
    """Enclose a monotonic linear operation, by applying it to the lower and the upper bounds."""
    types = [program.types[slot] for slot in instruction.operands]
    parts = {i: _parts(x) for i, x in enumerate(operands) if isinstance(x, Enclosed)}
    every = [part for pair in parts.values() for part in pair]
    turn: Array | float = functools.reduce(jnp.maximum, (_largest(part.turn) for part in every))
    if instruction.operation in ("convert_element_type", "copy", "stop_gradient"):
        turn = operands[0].turn  # type: ignore[union-attr]

    def applied(end: Callable[[Enclosure], Array]) -> Sequence[Array]:
        given = list(operands)
        for i, (real, imag) in parts.items():
            is_complex = isinstance(operands[i], ComplexEnclosure)
            # Not as a sum, in which i·∞ would nan_where_failed the real part.
            value = _complex(end(real), end(imag)) if is_complex else end(real)
            given[i] = _as_type(value, types[i])
        return instruction.apply(*given)

    ends = zip(
        applied(lambda x: x.values.low),
        applied(lambda x: x.values.high),
        applied(lambda x: x.slopes_or_zero.low),
        applied(lambda x: x.slopes_or_zero.high),
        strict=True,
    )

    def enclosure(low: Array, high: Array, least: Array, most: Array) -> Enclosure:
        is_exponential = any(part.is_exponential for part in every)
        return Enclosure(Interval(low, high), Interval(least, most), turn, is_exponential)

    return [
        ComplexEnclosure(enclosure(*map(jnp.real, own)), enclosure(*map(jnp.imag, own)))
        if jnp.iscomplexobj(own[0])
        else enclosure(*own)
        for own in ends
    ]


def _as_type(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jnp.broadcast_to(x, like.shape).astype(like.dtype)


def _complex(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag.astype(real.dtype)))


def _bilinear(program: Program, instruction: Instruction, a: Enclosed, b: Enclosed) -> Enclosed:
    """A sum of products, by midpoints and radii (Rump, BIT 39, 534)."""
    types = [program.types[slot] for slot in instruction.operands]

    def product(x: Interval, y: Interval) -> Interval:
        def applied(p: Array, q: Array) -> Array:
            return instruction.apply(*map(_as_type, (p, q), types))[0].real

        p, q = (x.low + x.high) / 2, (y.low + y.high) / 2
        radius = (applied(abs(p), y.width) + applied(x.width, abs(q) + y.width / 2)) / 2
        return Interval(applied(p, q) - radius, applied(p, q) + radius)

    def real(x: Enclosure, y: Enclosure) -> Enclosure:
        slopes = product(x.slopes_or_zero, y.values) + product(x.values, y.slopes_or_zero)
        turn, is_exponential = _largest(x.turn) + _largest(y.turn), x.is_exponential
        return Enclosure(product(x.values, y.values), slopes, turn, is_exponential)

    if isinstance(a, Enclosure) and isinstance(b, Enclosure):
        return real(a, b)
    (p, q), (r, s) = _parts(a), _parts(b)
    return ComplexEnclosure(real(p, r) - real(q, s), real(p, s) + real(q, r))


def _elementary(
    instruction: Instruction, operands: Sequence[Enclosed], options: BoundOptions
) -> Enclosed:
    name, x = instruction.operation, operands[0]
    if name == "mul" and _squares(instruction) and isinstance(x, Enclosure):
        return functions.integer_power(x, 2)
    if name == "mul":
        operands = [_unless_zero(a, b, options) for a, b in (operands, operands[::-1])]
    if isinstance(x, ComplexEnclosure):
        if name == "integer_pow":
            return functions.complex_power(x, _exponent(instruction))
        if name == "abs":
            return functions.root(functions.squared_modulus(x), options.cusps)
        return functions.COMPLEX[name](*(ComplexEnclosure(*_parts(z)) for z in operands))
    if name == "complex":
        return ComplexEnclosure(x, _parts(operands[1])[0])
    if name == "integer_pow":
        return functions.integer_power(x, _exponent(instruction))
    if name == "pow":
        exponent = _parts(operands[1])[0]
        if exponent.slopes is None:
            return functions.power(x, exponent.values.low.astype(float), options.cusps)
        return functions.exp(exponent * functions.log(x))
    if name in functions.ROOTS:
        return functions.ROOTS[name](x, options.cusps)
    return functions.REAL[name](*operands)


def _unless_zero(x: Enclosed, factor: Enclosed, options: BoundOptions) -> Enclosed:
    """`x`, with no turn where it is multiplied by zero, as a carrier is outside its pulse."""
    real, imag = _parts(factor)
    is_zero = real.values.is_zero & imag.values.is_zero
    if options.derivatives:
        # The derivative by an amplitude of zero is the rest of the product.
        is_zero &= real.has_underflowed
    if isinstance(x, ComplexEnclosure):
        return ComplexEnclosure(x.real.silenced(is_zero), x.imag.silenced(is_zero))
    return x.silenced(is_zero)
