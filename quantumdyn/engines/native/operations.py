"""JAX's operations on arrays of the engine's nodes, by the names of their primitives.

NumPy does the broadcasting and the rearranging. Integers and booleans are real numbers.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping

import jax
import numpy as np

from ..._arrays import Numbers
from ...linalg.split import Split
from ...scalar.program import TRUNCATE
from ..problem import NotNative
from .expressions import Operation

Options = Mapping[str, Numbers]


def apply(operation: Operation, *operands: Numbers) -> Numbers:
    each = np.frompyfunc(lambda x, *others: x.apply(operation, *others), len(operands), 1)
    return each(*operands)


def _of(operation: Operation) -> Callable[..., Numbers]:
    return functools.partial(apply, operation)


_PLAIN = (
    "abs sign floor sqrt exp expm1 log log1p sin cos sinh cosh tanh logistic erf erfc atan asin"
)
_ELEMENTWISE: dict[str, Callable[..., Numbers]] = {
    **{name: _of(Operation[name.upper()]) for name in [*_PLAIN.split(), "asinh", "max", "min"]},
    "div": operator.truediv,
    "pow": _of(Operation.POWER),
    "rem": _of(Operation.REMAINDER),
    "ceil": lambda x: -apply(Operation.FLOOR, -x),
    "clamp": lambda least, x, most: apply(Operation.MIN, apply(Operation.MAX, x, least), most),
    "rsqrt": lambda x: 1 / apply(Operation.SQRT, x),
    "exp2": lambda x: apply(Operation.EXP, x * math.log(2)),
    "log2": lambda x: apply(Operation.LOG, x) / math.log(2),
    "tan": lambda x: apply(Operation.SIN, x) / apply(Operation.COS, x),
    "acos": lambda x: math.pi / 2 - apply(Operation.ASIN, x),
    "atanh": lambda x: (apply(Operation.LOG1P, x) - apply(Operation.LOG1P, -x)) / 2,
    "lt": _of(Operation.LESS),
    "lt_to": _of(Operation.LESS),
    "le": _of(Operation.LESS_OR_EQUAL),
    "le_to": _of(Operation.LESS_OR_EQUAL),
    "gt": lambda a, b: apply(Operation.LESS, b, a),
    "ge": lambda a, b: apply(Operation.LESS_OR_EQUAL, b, a),
    "eq": _of(Operation.EQUAL),
    "ne": lambda a, b: 1 - apply(Operation.EQUAL, a, b),
    "is_finite": lambda x: apply(Operation.EQUAL, x - x, 0.0),
    TRUNCATE: _of(Operation.TRUNCATE),
}
_ON_BOOLEANS: dict[str, Callable[..., Numbers]] = {
    "and": operator.mul,
    "or": _of(Operation.MAX),
    "xor": _ELEMENTWISE["ne"],
    "not": lambda x: 1 - x,
}


def rearranged(name: str, options: Options, shape: tuple[int, ...], *arrays: Numbers) -> Numbers:
    """One of the `REARRANGING` operations, whose result has this `shape`."""
    x = arrays[0]
    match name:
        case "broadcast_in_dim":
            new = [i for i in range(len(shape)) if i not in options["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(x, new), shape)
        case "concatenate":
            return np.concatenate(arrays, options["dimension"])
        case "cumsum":
            flipped = (options["axis"],) if options["reverse"] else ()
            return np.flip(np.flip(x, flipped).cumsum(options["axis"]), flipped)
        case "reduce_sum":
            return x.sum(tuple(options["axes"]))
        case "rev":
            return np.flip(x, options["dimensions"])
        case "slice":
            strides = options["strides"] or [1] * x.ndim
            return x[tuple(map(slice, options["start_indices"], options["limit_indices"], strides))]
        case "stack":
            return np.stack(arrays, options["axis"])
        case "transpose":
            return x.transpose(options["permutation"])
        case "reshape" if options["dimensions"]:
            return x.transpose(options["dimensions"]).reshape(shape)
    return x.reshape(shape)


_LINEAR = "broadcast_in_dim concatenate cumsum reduce_sum reshape rev slice squeeze stack transpose"
# These act alike on each part of a complex array.
REARRANGING = frozenset(_LINEAR.split())


def chosen(which: Numbers, *cases: Numbers) -> Numbers:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        condition = which if len(cases) == 2 else apply(Operation.EQUAL, which, number)
        result = apply(Operation.SELECT, condition, case, result)
    return result


def of_real(name: str, options: Options, kind: str, operands: list[Numbers]) -> Numbers:
    """An operation on real operands, whose result has this `kind` of dtype."""
    if name == "convert_element_type":
        return _ELEMENTWISE["ne"](operands[0], 0.0) if kind == "b" else operands[0]
    if name == "round":
        if options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return apply(Operation.ROUND, operands[0])
        # Halves go away from zero, as in the last step of `t // period`.
        return apply(Operation.TRUNCATE, operands[0] + apply(Operation.SIGN, operands[0]) / 2)
    if name == "div" and kind in "iu":
        return apply(Operation.TRUNCATE, operands[0] / operands[1])
    if name in _ON_BOOLEANS and kind == "b":
        return _ON_BOOLEANS[name](*operands)
    if name not in _ELEMENTWISE:
        raise NotNative(f"a `Function` uses `{name}`")
    return _ELEMENTWISE[name](*operands)


def of_complex(name: str, given: list[Split]) -> Split:
    """An operation with a complex operand, other than a sum or a product."""
    z = given[-1]
    if name == "exp":
        size = None if z.re is None else Split(apply(Operation.EXP, z.re))
        turn = (
            None
            if z.im is None
            else Split(*(apply(f, z.im) for f in (Operation.COS, Operation.SIN)))
        )
        return functools.reduce(operator.mul, filter(None, (size, turn)))
    if name == "div" and z.im is None:
        return given[0].map(lambda part: part / z.re)
    if name not in ("div", "abs"):
        raise NotNative(f"a `Function` takes `{name}` of a complex number")
    squared = functools.reduce(operator.add, (part * part for part in z.parts))
    if name == "abs":
        # The choice gives it JAX's slope of zero at the origin, where the root has none.
        return Split(apply(Operation.SELECT, squared, apply(Operation.SQRT, squared), 0.0))
    return (given[0] * z.conj()).map(lambda part: part / squared)
