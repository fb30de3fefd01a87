"""A circuit's final state on either engine, with derivatives by the adjoint method."""

import functools

import jax
from jax import Array
from jax.sharding import Mesh

from ..linalg.linear import linear_map
from . import evolution
from .elements import Record, Values
from .native import primitive
from .planning import Program

_Inputs = tuple[Program, Values, Array | None]
_Changes = tuple[Values, Array | None]


def forward(
    mesh: Mesh | None, program: Program, values: Values, psi0: Array | None, record: Record | None
) -> tuple[Array, Record | None]:
    """The final state, and the record of the measurements on the way."""
    if program.words is None:
        return evolution.forward(mesh, program, values, psi0, record)
    return primitive.forward(program, values, psi0, record)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def evolved(mesh: Mesh | None, program: Program, values: Values, psi0: Array | None) -> Array:
    """The final state of a program that measures nothing."""
    return forward(mesh, program, values, psi0, None)[0]


@evolved.defjvp
def _evolved_jvp(mesh: Mesh | None, inputs: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    def tangent(known: tuple[_Inputs, Array], changes: _Changes) -> Array:
        (program, values, psi0), _ = known
        if program.words is None:
            return evolution.tangent(mesh, program, values, psi0, changes)
        return primitive.tangent(program, values, psi0, changes)

    def adjoint(known: tuple[_Inputs, Array], cotangent: Array) -> _Changes:
        (program, values, psi0), state = known
        last = program, values, state, cotangent
        if program.words is None:
            slopes, of_psi0 = evolution.backward(mesh, *last)
        else:
            slopes, of_psi0 = primitive.backward(*last, from_zero=psi0 is None)
        return slopes, None if psi0 is None else of_psi0

    state = evolved(mesh, *inputs)
    return state, linear_map(tangent, adjoint, (inputs, state), tuple(tangents[1:]))
