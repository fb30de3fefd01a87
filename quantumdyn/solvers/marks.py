"""Small primitives that leave a mark in a traced program."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Tree = TypeVar("_Tree")


def _elementwise(name: str, f: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(f)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda xs, axes, **parameters: (
        primitive.bind(*xs, **parameters),
        axes[0],
    )
    return primitive


status_p = _elementwise("quantumdyn_status", lambda status: status)
ad.defjvp(status_p, None)


def marked(status: Array) -> Array:
    """The status of a whole solver, where a sweep finds it even if the result is thrown away."""
    return status_p.bind(status)


_tied_p = Primitive("quantumdyn_tied")
_tied_p.def_impl(lambda x, status: x)
_tied_p.def_abstract_eval(lambda x, status: x)
mlir.register_lowering(_tied_p, lambda context, x, status: [x])
ad.defjvp(_tied_p, lambda tangent, x, status: tangent, None)
ad.primitive_transposes[_tied_p] = lambda cotangent, x, status: [cotangent, None]
batching.primitive_batchers[_tied_p] = lambda xs, axes: (_tied_p.bind(*xs), axes[0])


def tied(values: _Tree, status: Array) -> _Tree:
    """`values`, made to depend on a `marked` status in the trace, though not in compiled code.

    JAX drops what is unused when it differentiates a loop. The mark then stays with the values.
    """

    def tie(x: Array) -> Array:
        is_number = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        return _tied_p.bind(x, status) if is_number else x

    return jax.tree.map(tie, values)


COVERED = "quantumdyn_covered"


def covered(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose solves a `marked` status answers for, even when a derivative repeats them."""

    def named(*args: Any) -> Any:
        return f(*args)

    named.__name__ = COVERED
    return jax.jit(named)


chain_limits_p = _elementwise("quantumdyn_chain_limits", lambda limits, order: limits)


def chain_limits(limits: Array, order: int) -> Array:
    """A chain's `tol`, and its `dt` if it has one, where an optimiser can tighten them."""
    return chain_limits_p.bind(limits, order=order)


_refused_p = _elementwise("quantumdyn_refused", lambda x, why: jnp.full_like(x, jnp.nan))


def _refuse(cotangent: Any, _: Any, *, why: str) -> list[None]:
    if not isinstance(cotangent, ad.Zero):
        raise ValueError(why)
    return [None]


ad.primitive_transposes[_refused_p] = _refuse


def refused(tangent: Array, why: str) -> Array:
    """A tangent that must not be used: NaN in forward mode, and an error in reverse."""
    return _refused_p.bind(tangent, why=why)
