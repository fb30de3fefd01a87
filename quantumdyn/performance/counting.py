"""The operations, bytes and launches of a traced program, as XLA is likely to fuse it."""

import math
from typing import Any, NamedTuple

from jax.extend import core

_VIEWS = {
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "dynamic_slice", "stop_gradient", "iota"),
    *("convert_element_type", "real", "imag", "unstack", "split", "optimization_barrier", "copy"),
}
_STORED = {"pad", "concatenate", "stack", "transpose", "gather", "rev", "dynamic_update_slice"}
_STORED |= {"scatter", "scatter-add", "sort", "cumsum"}
# In elementwise operations.
_COSTLY = dict.fromkeys(("exp", "log", "log1p", "sin", "cos", "tanh", "pow", "erf", "atan2"), 20)
_COSTLY |= {"div": 4, "sqrt": 4, "rsqrt": 4, "gather": 4, "scatter-add": 16}
# A smaller array takes as long as one of this size.
_VECTOR = 8


class Count(NamedTuple):
    flops: float = 0.0
    elementwise: float = 0.0
    bytes: float = 0.0
    launches: float = 0.0

    def plus(self, other: "Count", times: float = 1.0) -> "Count":
        return Count(*(a + times * b for a, b in zip(self, other, strict=True)))


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def size_in_bytes(atom: Any) -> int:
    return _size(atom) * getattr(getattr(atom.aval, "dtype", None), "itemsize", 0)


def _of_equation(eqn: Any) -> Count:
    name, inner = eqn.primitive.name, list(core.jaxprs_in_params(eqn.params))
    if name == "cond":
        return min(map(counted, inner))
    if inner and not name.startswith("scatter"):
        once = Count()
        for jaxpr in inner:
            once = once.plus(counted(jaxpr))
        return Count().plus(once, eqn.params["length"] if name == "scan" else 1)
    if name in _VIEWS or not eqn.outvars:
        return Count()
    out, read = eqn.outvars[0], sum(map(size_in_bytes, eqn.invars))
    if name == "dot_general":
        summed = math.prod(
            eqn.invars[0].aval.shape[i] for i in eqn.params["dimension_numbers"][0][0]
        )
        return Count(2 * summed * _size(out), 0, read + size_in_bytes(out), 1)
    if name == "fft":
        rounds = math.log2(math.prod(eqn.params["fft_lengths"]))
        return Count(0, 5 * rounds * _size(out), 2 * len(eqn.params["fft_lengths"]) * read, 1)
    if name.startswith("reduce_"):
        return Count(0, _size(eqn.invars[0]), read, 1)
    if name == "dynamic_update_slice":
        out = eqn.invars[1]
    if name in _STORED:
        return Count(0, _COSTLY.get(name, 1) * _size(out), 2 * size_in_bytes(out), 1)
    is_complex = getattr(out.aval.dtype, "kind", "") == "c"
    return Count(0, _COSTLY.get(name, 1 + 3 * is_complex) * max(_size(out), _VECTOR))


def counted(jaxpr: core.Jaxpr) -> Count:
    """A `while` counts as one turn, and a choice as its cheapest branch."""
    count = Count()
    for eqn in jaxpr.eqns:
        count = count.plus(_of_equation(eqn))
    return count
