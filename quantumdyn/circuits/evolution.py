"""A whole program on XLA, on one device or a mesh: forward, its tangent, and its adjoint."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from ..devices.meshes import AXIS, PARTS, WHOLE, on_parts
from . import kernels
from .elements import Context, Record, Values
from .library import KINDS
from .planning import Program
from .steps import advance, retreat


def first_reals(context: Context, psi0: Array | None) -> Array:
    program, dtype = context.program, context.values.angles.dtype
    if psi0 is not None:
        return kernels.to_reals(psi0, program.width)
    zeros = jnp.zeros(2 << program.segments[0].qubits, dtype)
    return lax.dynamic_update_slice(zeros, jnp.asarray(context.place == 0, dtype)[None], (0,))


def last_state(program: Program, x: Array) -> Array:
    return kernels.to_complex(kernels.rearranged(x, program.last_sources), program.width)


def on_mesh(
    mesh: Mesh | None, f: Callable[..., Any], inputs: Any, outputs: Any
) -> Callable[..., Any]:
    """`f` on each device's part, with the device's number as its first argument."""
    if mesh is None:
        return functools.partial(f, 0)
    return on_parts(lambda *parts: f(lax.axis_index(AXIS), *parts), mesh, inputs, outputs)


def forward(
    mesh: Mesh | None, program: Program, values: Values, psi0: Array | None, record: Record | None
) -> tuple[Array, Any]:
    """The final state, and the record of the measurements on the way."""

    def run(place: Any, program: Program, values: Values, psi0: Any, record: Any) -> Any:
        x = first_reals(Context(program, values, place, record), psi0)
        for steps in program.segments:
            x = jnp.pad(x, (0, (2 << steps.qubits) - len(x)))
            context = Context(program, values, place, record)
            x, record = advance(context, steps, x, 0, steps.count, split=mesh is not None)
        return last_state(program, x), record

    return on_mesh(mesh, run, (WHOLE, WHOLE, PARTS, WHOLE), (PARTS, WHOLE))(
        program, values, psi0, record
    )


def tangent(
    mesh: Mesh | None,
    program: Program,
    values: Values,
    psi0: Array | None,
    changes: tuple[Values, Array | None],
) -> Array:
    """The change of the final state, given those of the values and of the first state."""

    def final(values: Values, psi0: Array | None) -> Array:
        return forward(mesh, program, values, psi0, None)[0]

    return jax.jvp(final, (values, psi0), changes)[1]


def backward(
    mesh: Mesh | None, program: Program, values: Values, state: Array, cotangent: Array
) -> tuple[Values, Array]:
    """The cotangents of the values and of the first state, from the final `state` and its own."""

    def run(place: Any, program: Program, values: Values, state: Array, cotangent: Array) -> Any:
        returns = jnp.argsort(program.last_sources)
        x, of_x = (
            kernels.rearranged(kernels.to_reals(psi, program.width), returns)
            for psi in (state, cotangent.conj())
        )
        zeros = jax.tree.map(jnp.zeros_like, values)
        slopes = zeros._replace(table=None) if len(values.table) == len(KINDS) else zeros
        for steps in reversed(program.segments):
            carry = x[: 2 << steps.qubits], of_x[: 2 << steps.qubits], slopes
            x, of_x, slopes = retreat(Context(program, values, place, None), steps, carry)
        slopes = slopes._replace(table=zeros.table) if slopes.table is None else slopes
        of_psi0 = kernels.to_complex(of_x, program.width).conj()
        return slopes if mesh is None else lax.psum(slopes, AXIS), of_psi0

    specs = (WHOLE, WHOLE, PARTS, PARTS), (WHOLE, PARTS)
    return on_mesh(mesh, run, *specs)(program, values, state, cotangent)
