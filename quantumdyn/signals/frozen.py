"""A user's function of time, traced once and then compared by what it computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import Numbers, is_traced
from .._precision import complex_dtype, get_precision, precision, real_dtype
from .._tracing import Fingerprint, all_equations, fingerprint, value_key

_KINKS = {"abs", "max", "min", "clamp"}
_JUMPS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "rem"}
_WIDE = {"float32": np.float64, "complex64": np.complex128}


class Frozen:
    """`f(t, *inputs)` with the concrete values that it captured built in.

    Captured tracers cannot be built in; `freeze` returns them, to be passed as the first inputs.
    """

    def __init__(
        self,
        name: str,
        jaxpr: core.Jaxpr,
        constants: Sequence[Numbers | None],
        again: Callable[[], "Frozen"] | None,
    ) -> None:
        self._name, self._jaxpr, self._constants, self._again = name, jaxpr, constants, again
        self._precision = get_precision()
        self._key = Fingerprint(fingerprint(jaxpr), value_key(constants))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self._key == other._key

    def __repr__(self) -> str:
        return self._name

    @property
    def is_real(self) -> bool:
        return not jnp.iscomplexobj(self._jaxpr.outvars[0].aval)

    def rebuilt(self) -> "Frozen":
        """For the precision in force, if the function still computes what it did."""
        if get_precision() == self._precision or self._again is None:
            return self
        with precision(self._precision):
            unchanged = self._again() == self
        return self._again() if unchanged else self

    def __call__(self, t: Array, inputs: Sequence[Numbers]) -> Array:
        if get_precision() != self._precision:
            raise ValueError(
                f"the `Function` of {self._name} was built in {self._precision} precision and is "
                f"used in {get_precision()}. Build it after the precision is set"
            )
        rest = iter(inputs)
        constants = [next(rest) if c is None else c for c in self._constants]
        return jax.core.eval_jaxpr(self._jaxpr, constants, t, *rest)[0]

    def moving_breaks(self, moving: Sequence[bool], time_moves: bool, order: int) -> int:
        """At how many times it may break, in a way that a derivative of this `order` would miss.

        Those are where time meets a `moving` input in a comparison or the like.
        """
        jaxpr = self._jaxpr
        time, *arguments = jaxpr.invars
        pairs = zip(jaxpr.constvars, self._constants, strict=True)
        inputs = [var for var, value in pairs if value is None] + arguments
        sources = [{"moves"} if flag else set() for flag in moving]
        marks = dict(zip(inputs, sources, strict=True))
        marks[time] = {"time", "moves"} if time_moves else {"time"}
        return _count_breaks(jaxpr, marks, _JUMPS if order < 2 else _JUMPS | _KINKS)


def _count_breaks(jaxpr: core.Jaxpr, marks: dict[Any, set[str]], breaking: set[str]) -> int:
    def breaks(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name == "convert_element_type":
            source, target = getattr(eqn.invars[0].aval, "dtype", bool), eqn.params["new_dtype"]
            return jnp.issubdtype(target, jnp.integer) and jnp.issubdtype(source, jnp.floating)
        return eqn.primitive.name in breaking

    # Keyed by the operands, since `t < a` and `t >= a` are one break.
    found: dict[Any, int] = {}
    for eqn in jaxpr.eqns:
        given = [set() if isinstance(v, core.Literal) else marks.get(v, set()) for v in eqn.invars]
        joined: set[str] = set().union(*given)
        marks.update(dict.fromkeys(eqn.outvars, joined))
        if len(joined) < 2:
            continue
        operands = frozenset(
            value_key(v.val) if isinstance(v, core.Literal) else v for v in eqn.invars
        )
        if eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"].jaxpr
            count = _count_breaks(inner, dict(zip(inner.invars, given, strict=True)), breaking)
        elif breaks(eqn):
            count = math.prod(getattr(eqn.outvars[0].aval, "shape", ()))
        else:
            count = any(
                breaks(e) for j in core.jaxprs_in_params(eqn.params) for e in all_equations(j)
            )
        found[operands] = max(count, found.get(operands, 0))
    return sum(found.values())


def freeze(
    name: str, f: Callable[..., Any], inputs: Sequence[Numbers], shape: tuple[int, ...] = ()
) -> tuple[Frozen, tuple[Numbers, ...]]:
    """Trace `f(t, *inputs)` now. Returns it frozen, and the tracers that it captured."""

    # A new wrapper each time: JAX would answer for a known function from its cache.
    def scalar(t: Array, *inputs: Array) -> Array:
        value = jnp.asarray(f(t, *inputs))
        if value.shape != shape:
            raise ValueError(f"`f` must return a scalar for a scalar time, got shape {value.shape}")
        return value.astype(complex_dtype() if jnp.iscomplexobj(value) else real_dtype())

    def again() -> Frozen:
        return freeze(name, f, wide, shape)[0]

    wide = [jax.ShapeDtypeStruct(x.shape, _WIDE.get(x.dtype.name, x.dtype)) for x in inputs]
    types = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
    try:
        closed = jax.make_jaxpr(scalar)(jax.ShapeDtypeStruct((), real_dtype()), *types)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            f"`{'potential' if shape else 'f'}` must be traceable by JAX: use `jax.numpy` in place "
            "of `numpy` and `math`, and `jnp.where` in place of `if`"
        ) from error
    constants = [None if is_traced(c) else _snapshot(c) for c in closed.consts]
    captured = tuple(filter(is_traced, closed.consts))
    concrete = not captured and not is_traced((inputs, jnp.zeros(())))
    return Frozen(name, closed.jaxpr, constants, again if concrete else None), captured


def _snapshot(constant: Numbers) -> Numbers:
    """A copy, since the user may yet change a NumPy array in place."""
    return constant if isinstance(constant, jax.Array) else constant.__array__().copy()
