"""A JAX primitive for a linear map whose transpose is written by hand.

Used in a `jax.custom_jvp` rule, it gives a function its own forward and reverse modes.
`jax.custom_vjp` would give the reverse mode, but forbid the forward one.

The primitive's first `known` inputs are parameters, and it is linear in the others. `forward` takes
all the inputs. `backward` takes the parameters and the output's cotangent, and returns a cotangent
for each linear input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Forward = Callable[..., Array]
_Backward = Callable[..., list[Array]]

_linear_p = Primitive("quantumdyn_linear")


def _evaluate(*inputs: Array, forward: _Forward, backward: _Backward, known: int) -> Array:
    return forward(*inputs)


def _transpose(
    cotangent: Array | ad.Zero,
    *inputs: Array | ad.UndefinedPrimal,
    forward: _Forward,
    backward: _Backward,
    known: int,
) -> list[Array | None]:
    cotangents = backward(*inputs[:known], ad.instantiate_zeros(cotangent))
    pairs = zip(cotangents, inputs[known:], strict=True)
    return [*[None] * known, *(c if ad.is_undefined_primal(x) else None for c, x in pairs)]


def _jvp(
    inputs: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    forward: _Forward,
    backward: _Backward,
    known: int,
) -> tuple[Array, Array]:
    return jax.jvp(forward, tuple(inputs), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    inputs: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: _Forward,
    backward: _Backward,
    known: int,
) -> tuple[Array, int]:
    def batched_backward(*arguments: Array) -> list[Array]:
        cotangents = jax.vmap(backward, (*axes[:known], 0))(*arguments)
        pairs = zip(cotangents, axes[known:], strict=True)
        # An input that the whole batch shares gets the sum of its cotangents.
        return [c.sum(0) if axis is None else jax.numpy.moveaxis(c, 0, axis) for c, axis in pairs]

    maps = {"forward": jax.vmap(forward, tuple(axes)), "backward": batched_backward}
    return _linear_p.bind(*inputs, **maps, known=known), 0


def _abstract_eval(
    *inputs: AbstractValue, forward: _Forward, backward: _Backward, known: int
) -> AbstractValue:
    # The first input stands for the output, but a batching rule may have left it unbatched.
    return jax.make_jaxpr(forward)(*inputs).out_avals[0]


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.primitive_batchers[_linear_p] = _batch


def linear_map(
    forward: Callable[..., Any], backward: Callable[..., object], known: object, x: object
) -> Array:
    """The array `forward(known, x)`, which must be linear in the pytree `x`.

    Its transpose is `backward(known, cotangent)`, which returns a pytree with the leaves of `x`.
    """
    leaves, structure = jax.tree.flatten((known, x))
    known_structure = jax.tree.structure(known)

    def flat_forward(*leaves: Array) -> Array:
        return forward(*jax.tree.unflatten(structure, leaves))

    def flat_backward(*leaves: Array) -> list[Array]:
        *known_leaves, cotangent = leaves
        parameters = jax.tree.unflatten(known_structure, known_leaves)
        return jax.tree.leaves(backward(parameters, cotangent))

    count = len(jax.tree.leaves(known))
    return _linear_p.bind(*leaves, forward=flat_forward, backward=flat_backward, known=count)
