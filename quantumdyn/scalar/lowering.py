"""From a jaxpr to a flat `Program` and the numbers that it captured.

Calls, branches and short loops are written out, and a few operations are rewritten in terms of
simpler ones, so that fewer need a bound of their own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from .._arrays import Numbers
from .._tracing import all_equations, bound_call
from .program import TRUNCATE, WITH_RULE, Instruction, Program

# A loop or a reduction is written out if that takes no more instructions than this.
_MOST_UNROLLED = 600
# Integers up to this are exact as floating-point numbers in either precision.
_LARGEST_EXACT = 2**24
_REDUCTIONS = {
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_prod": jnp.multiply,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
}
_CONTESTS = {"argmax": jnp.greater, "argmin": jnp.less}

Rewritten = Callable[..., Array | Sequence[Array]]


class Lowered(NamedTuple):
    """A program's parameters are the `numbers`, then the `tracers`, then the other inputs."""

    program: Program
    numbers: list[np.ndarray]
    tracers: list[Array]


def lower(traced: core.ClosedJaxpr, variable_count: int) -> Lowered:
    """The first `variable_count` inputs of `traced` become the program's variables."""
    builder = _Builder()
    inputs = [builder.new_slot(var.aval) for var in traced.jaxpr.invars]
    builder.varying.update(inputs[:variable_count])
    (output,) = builder.inline(traced, inputs)
    parameters = [*builder.numbers, *builder.tracers, *inputs[variable_count:]]
    program = Program(
        builder.instructions,
        builder.types,
        variable_count,
        parameters,
        builder.fixed,
        builder.is_nan,
        output,
    )
    return Lowered(program, list(builder.numbers.values()), list(builder.tracers.values()))


class _Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.types: list[jax.ShapeDtypeStruct] = []
        self.numbers: dict[int, np.ndarray] = {}
        self.tracers: dict[int, Array] = {}
        self.fixed: dict[int, np.ndarray | Array] = {}
        self.is_nan: set[int] = set()
        self.varying: set[int] = set()

    def new_slot(self, like: Numbers) -> int:
        self.types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        return len(self.types) - 1

    def constant(self, value: Numbers, like: Numbers) -> int:
        slot = self.new_slot(like)
        if isinstance(value, jax.core.Tracer):
            self.tracers[slot] = value
        elif jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            self.fixed[slot] = value
        else:
            # A copy, since the user may yet change a NumPy array in place.
            array = np.asarray(value).copy()
            is_whole = array.dtype.kind in "biu"
            number = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
            largest = _LARGEST_EXACT if is_whole else float(jnp.finfo(like.dtype).max)
            if (np.abs(number) <= largest).all():
                self.numbers[slot] = number
            else:
                with np.errstate(over="ignore"):
                    self.fixed[slot] = array.astype(like.dtype)
                self.is_nan.update([slot] if np.isnan(number).all() else [])
        return slot

    def emit(self, instruction: Instruction) -> list[int]:
        self.instructions.append(instruction)
        if self.varying.intersection(instruction.operands):
            self.varying.update(instruction.results)
        keeps_nan = instruction.operation in ("broadcast_in_dim", "convert_element_type")
        if keeps_nan and instruction.operands[0] in self.is_nan:
            self.is_nan.update(instruction.results)
        return list(instruction.results)

    def inline(self, traced: core.ClosedJaxpr | core.Jaxpr, operands: Sequence[int]) -> list[int]:
        jaxpr = traced.jaxpr if isinstance(traced, core.ClosedJaxpr) else traced
        slots = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            slots[var] = self.constant(value, var.aval)

        def read(atom: core.Var | core.Literal) -> int:
            if isinstance(atom, core.Literal):
                return self.constant(atom.val, atom.aval)
            return slots[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [read(atom) for atom in eqn.invars])
            slots.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def rewritten(self, f: Rewritten, operands: Sequence[int]) -> list[int]:
        return self.inline(jax.make_jaxpr(f)(*(self.types[slot] for slot in operands)), operands)

    def as_it_is(self, eqn: core.JaxprEqn, operands: Sequence[int], name: str) -> list[int]:
        results = tuple(self.new_slot(var.aval) for var in eqn.outvars)
        return self.emit(Instruction(name, tuple(operands), results, bound_call(eqn), eqn))

    def equation(self, eqn: core.JaxprEqn, operands: list[int]) -> list[int]:
        name, varies = eqn.primitive.name, bool(self.varying.intersection(operands))
        types = [self.types[slot] for slot in operands]
        if (varies or name == "cond") and (simpler := _simpler(eqn, types)):
            return self.rewritten(simpler, operands)
        if name in ("jit", "closed_call", "remat2", "checkpoint"):
            return self.inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)
        if varies and name in ("custom_jvp_call", "custom_vjp_call"):
            called = self.as_it_is(eqn, operands, name)
            pairs = zip(called, self.inline(eqn.params["call_jaxpr"], operands), strict=True)
            return [self.with_rule(*pair) for pair in pairs]
        if name == "convert_element_type" and jnp.issubdtype(types[0].dtype, jnp.floating):
            name = TRUNCATE if jnp.issubdtype(eqn.params["new_dtype"], jnp.integer) else name
        return self.as_it_is(eqn, operands, name)

    def with_rule(self, called: int, written_out: int) -> int:
        if not jnp.issubdtype(self.types[called].dtype, jnp.inexact):
            return written_out
        result = (self.new_slot(self.types[called]),)
        return self.emit(Instruction(WITH_RULE, (called, written_out), result, _ruled))[0]


def with_value_of(value: Array, differentiated: Array) -> Array:
    """`value`, with the derivatives of `differentiated`."""
    # The two mostly agree, and may both be infinite.
    return differentiated + lax.stop_gradient(
        jnp.where(value == differentiated, 0, value - differentiated)
    )


def _ruled(called: Array, written_out: Array) -> list[Array]:
    return [with_value_of(written_out, called)]


def _simpler(eqn: core.JaxprEqn, types: Sequence[jax.ShapeDtypeStruct]) -> Rewritten | None:
    """The equation in terms of operations that have bounds, if it needs that."""
    name, options = eqn.primitive.name, eqn.params
    is_real = all(jnp.issubdtype(t.dtype, jnp.floating) for t in types)
    if name == "cond":
        return functools.partial(_all_branches, options["branches"])
    if name == "scan" and _is_short(options["jaxpr"].jaxpr, options["length"]):
        return functools.partial(_unrolled, eqn)
    if name == "jit" and options["name"] == "searchsorted" and is_real and len(types) == 2:
        return _as_bisection(eqn, types[0])
    if name == "clamp" and is_real:
        return lambda least, x, most: jnp.minimum(jnp.maximum(x, least), most)
    if name == "polynomial":
        return lambda x, *c: functools.reduce(lambda total, a: total * x + a, c[::-1])
    if name in _REDUCTIONS and 0 < math.prod(types[0].shape[i] for i in options["axes"]) <= 32:
        return functools.partial(_reduced, _REDUCTIONS[name], options["axes"])
    if name in _CONTESTS and types[0].shape[options["axes"][0]] <= 32:
        (axis,) = options["axes"]
        return functools.partial(_winner, _CONTESTS[name], axis, options["index_dtype"])
    if name == "atan2" and is_real:
        return _angle
    return None


def _called(traced: core.ClosedJaxpr, *operands: Array) -> list[Array]:
    return list(core.jaxpr_as_fun(traced)(*operands))


def _all_branches(
    branches: Sequence[core.ClosedJaxpr], index: Array, *operands: Array
) -> list[Array]:
    def outputs(number: int) -> list[Array]:
        # A branch that is not taken may have infinite slopes, which must not reach a gradient.
        guarded = (
            jnp.where(index == number, x, lax.stop_gradient(x))
            if jnp.issubdtype(x.dtype, jnp.inexact)
            else x
            for x in operands
        )
        return _called(branches[number], *guarded)

    by_branch = [outputs(number) for number in range(len(branches))]
    return [lax.select_n(index, *choices) for choices in zip(*by_branch, strict=True)]


def _is_short(body: core.Jaxpr, length: int) -> bool:
    return 0 < length * sum(1 for _ in all_equations(body)) <= _MOST_UNROLLED


def _unrolled(eqn: core.JaxprEqn, *operands: Array) -> list[Array]:
    """A `scan`. What it runs over and what it collects have one more axis than in its body."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    scanned = sum(x.ndim > a.ndim for x, a in zip(operands, body.in_avals, strict=True))
    carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))  # type: ignore[attr-defined]
    first_scanned = len(operands) - scanned
    constants = operands[: first_scanned - carried]
    carry, collected = list(operands[len(constants) : first_scanned]), {}
    for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
        outputs = _called(body, *constants, *carry, *(x[i] for x in operands[first_scanned:]))
        carry, collected[i] = outputs[:carried], outputs[carried:]
    return [*carry, *map(jnp.stack, zip(*(collected[i] for i in range(length)), strict=True))]


def _as_bisection(eqn: core.JaxprEqn, table: jax.ShapeDtypeStruct) -> Rewritten | None:
    """`jnp.searchsorted`, and so `jnp.interp`, as comparisons with the table's entries."""
    if len(table.shape) != 1 or table.shape[0] == 0:
        return None
    length, search = table.shape[0], eqn.params["jaxpr"]
    # Its `side` is not among the options, but shows at a tie.
    with jax.core.eval_context():
        ties = _called(search, *(jnp.zeros(a.shape, a.dtype) for a in search.in_avals))[0]
    is_before = jnp.less_equal if np.any(ties) else jnp.less

    def count(entries: Array, x: Array) -> Array:
        passed = jnp.zeros(x.shape, ties.dtype)
        for bit in reversed(range(length.bit_length())):
            more = jnp.minimum(passed + 2**bit, length)
            passed = jnp.where(is_before(entries[more - 1], x), more, passed)
        return passed

    return count


def _reduced(pair: Callable[[Array, Array], Array], axes: Sequence[int], x: Array) -> Array:
    first = jnp.moveaxis(x, axes, range(len(axes)))
    return functools.reduce(pair, first.reshape(-1, *first.shape[len(axes) :]))


def _winner(beats: Callable[[Array, Array], Array], axis: int, dtype: np.dtype, x: Array) -> Array:
    """`argmax` or `argmin`, and so `jnp.select`, as comparisons.

    As in JAX, the first of equals wins, and a NaN beats every number.
    """
    best, *others = jnp.moveaxis(x, axis, 0)
    place = jnp.zeros(best.shape, dtype)
    for number, other in enumerate(others, 1):
        wins = beats(other, best) | (jnp.isnan(other) & ~jnp.isnan(best))
        best, place = jnp.where(wins, other, best), jnp.where(wins, number, place)
    return place


def _angle(y: Array, x: Array) -> Array:
    """`atan2`, with its branch cut as a comparison. Only the half plane y >= 0 is left to bound."""
    sign = jnp.where(y < 0, -1, 1).astype(y.dtype)
    # As the argument of a logarithm, it is not rewritten again.
    return sign * jnp.log(lax.complex(*jnp.broadcast_arrays(x, jnp.abs(y)))).imag
