"""A linear map with a transpose of its own, which `jax.custom_vjp` would deny forward mode."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_linear_p = Primitive("quantumdyn_linear")


def _evaluate(*inputs: Any, forward: Callable[..., Any], backward: Any, known: int) -> Any:
    return forward(*inputs)


def _transpose(cotangent: Any, *inputs: Any, forward: Any, backward: Any, known: int) -> list[Any]:
    slopes = backward(*inputs[:known], ad.instantiate_zeros(cotangent))
    unknown = map(ad.is_undefined_primal, inputs[known:])
    return [None] * known + [s if u else None for s, u in zip(slopes, unknown, strict=True)]


def _jvp(inputs: Any, tangents: Any, *, forward: Any, backward: Any, known: int) -> Any:
    return jax.jvp(forward, tuple(inputs), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(inputs: Any, axes: Any, *, forward: Any, backward: Any, known: int) -> tuple[Any, int]:
    def batched_backward(*arguments: Any) -> list[Any]:
        slopes = jax.vmap(backward, (*axes[:known], 0))(*arguments)
        pairs = zip(slopes, axes[known:], strict=True)
        return [s.sum(0) if axis is None else jax.numpy.moveaxis(s, 0, axis) for s, axis in pairs]

    maps = {"forward": jax.vmap(forward, tuple(axes)), "backward": batched_backward}
    return _linear_p.bind(*inputs, **maps, known=known), 0


def _type(*inputs: Any, forward: Any, backward: Any, known: int) -> Any:
    # The first input stands for the output, but a batching rule may have left it unbatched.
    return jax.make_jaxpr(forward)(*inputs).out_avals[0]


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.primitive_batchers[_linear_p] = _batch


def linear_map(
    forward: Callable[[Any, Any], Any], backward: Callable[[Any, Any], Any], known: Any, x: Any
) -> Any:
    """The array `forward(known, x)`, linear in `x`. `backward(known, cotangent)` transposes it."""
    leaves, structure = jax.tree.flatten((known, x))
    known_structure = jax.tree.structure(known)

    def flat_forward(*leaves: Any) -> Any:
        return forward(*jax.tree.unflatten(structure, leaves))

    def flat_backward(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(
            backward(jax.tree.unflatten(known_structure, leaves[:-1]), leaves[-1])
        )

    count = len(jax.tree.leaves(known))
    return _linear_p.bind(*leaves, forward=flat_forward, backward=flat_backward, known=count)
