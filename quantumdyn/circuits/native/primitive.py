"""A run of a circuit, or its adjoint, as a JAX primitive that either engine may serve.

On a CPU it is one call of the gate kernels. The XLA form is traced only where it is needed: for a
GPU, for a worker without the native build, and for forward and higher derivatives.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from ..._arrays import Numbers
from ..._primitives import varying_alike
from ...engines.native import library
from ...engines.route import (
    Batched,
    as_buffers,
    define_rules,
    jvp_on_xla,
    members_of,
    outputs_for,
    over_members,
    present,
)
from .. import evolution
from ..elements import Record, Values
from ..planning import Program
from .description import Task, entries_of, heading, packed, unpacked, with_entries

circuit_p = Primitive("quantumdyn_circuit")


@dataclasses.dataclass(frozen=True)
class _Route:
    """What is fixed about a call. Its operands are the kernels' buffers, then a program's.

    Attributes:
        task: That of the kernels, or None if they cannot serve.
        on_xla: From the program, the values and the other buffers to the outputs.
        program: Its structure.
        stacks: The types of the table, and of the wide matrices by their qubits.
    """

    task: Task | None
    on_xla: Callable[..., list[Array]]
    program: jax.tree_util.PyTreeDef
    stacks: tuple[jax.ShapeDtypeStruct, tuple[tuple[int, jax.ShapeDtypeStruct], ...]]
    outputs: tuple[jax.ShapeDtypeStruct, ...]

    def apart(self, operands: Sequence[Numbers]) -> tuple[Sequence[Numbers], Program]:
        count = len(operands) - self.program.num_leaves
        return operands[:count], jax.tree.unflatten(self.program, operands[count:])


def _type_of(x: Numbers) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _bind(
    task: Task | None,
    on_xla: Callable[..., list[Array]],
    program: Program,
    values: Values,
    buffers: list[Array],
    outputs: list[Numbers],
) -> list[Array]:
    leaves, structure = jax.tree.flatten(program)
    wide = tuple((size, _type_of(stack)) for size, stack in values.wide.items())
    stacks = _type_of(values.table), wide
    route = _Route(task, on_xla, structure, stacks, tuple(map(_type_of, outputs)))
    operands = varying_alike([values.angles, entries_of(values), *buffers, *leaves])
    return circuit_p.bind(*operands, route=route, batched=(False,) * len(operands))


def _or_empty(psi0: Array | None, values: Values) -> Array:
    """A ket with no amplitudes stands for the start from all zeros."""
    return jnp.zeros(0, values.table.dtype) if psi0 is None else psi0


def _or_none(psi0: Array) -> Array | None:
    return psi0 if psi0.size else None


def _state_type(program: Program, values: Values) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2 ** program.segments[-1].qubits,), values.table.dtype)


def _forward_on_xla(program: Program, values: Values, record: Array, psi0: Array) -> list[Array]:
    given = unpacked(record) if program.records else None
    state, after = evolution.forward(None, program, values, _or_none(psi0), given)
    return [state, packed(after) if program.records else record]


def forward(
    program: Program, values: Values, psi0: Array | None, record: Record | None
) -> tuple[Array, Record | None]:
    """As `evolution.forward` on one device."""
    vector = jnp.asarray(packed(record), values.angles.dtype)
    buffers, outputs = [vector, _or_empty(psi0, values)], [_state_type(program, values), vector]
    state, after = _bind(Task.FORWARD, _forward_on_xla, program, values, buffers, outputs)
    return state, None if record is None else unpacked(after)


def _tangent_on_xla(program: Program, values: Values, psi0: Array, *changes: Array) -> list[Array]:
    angles, entries, of_psi0 = changes
    moved = with_entries(values, angles, entries), _or_none(of_psi0)
    return [evolution.tangent(None, program, values, _or_none(psi0), moved)]


def tangent(
    program: Program, values: Values, psi0: Array | None, changes: tuple[Values, Array | None]
) -> Array:
    """As `evolution.tangent`. It runs on XLA, and a gradient never has to trace it."""
    of_values, of_psi0 = changes
    moved = of_values.angles, entries_of(of_values), _or_empty(of_psi0, values)
    buffers = [_or_empty(psi0, values), *moved]
    return _bind(None, _tangent_on_xla, program, values, buffers, [_state_type(program, values)])[0]


def _backward_on_xla(
    program: Program, values: Values, _: Array, state: Array, cotangent: Array, __: Array
) -> list[Array]:
    slopes, of_psi0 = evolution.backward(None, program, values, state, cotangent)
    # The kernels return the first state too, which is their work space.
    of_psi0 = jnp.pad(of_psi0, (0, len(state) - len(of_psi0)))
    return [slopes.angles, entries_of(slopes), state, of_psi0]


def backward(
    program: Program, values: Values, state: Array, cotangent: Array, *, from_zero: bool
) -> tuple[Values, Array]:
    """As `evolution.backward`. If the run was `from_zero`, the second output is not valid."""
    record = jnp.asarray(packed(None), values.angles.dtype)
    buffers = [record, state, cotangent, jnp.asarray(from_zero, np.int32)]
    outputs = [values.angles, entries_of(values), state, state]
    found = _bind(Task.BACKWARD, _backward_on_xla, program, values, buffers, outputs)
    return with_entries(values, *found[:2]), found[3]


@circuit_p.def_abstract_eval
def _abstract_eval(*avals: Numbers, route: _Route, batched: Batched) -> list[Numbers]:
    return outputs_for(avals, batched, route.outputs)


def _on_xla(*operands: Array, route: _Route, batched: Batched) -> list[Array]:
    def of_a_member(*operands: Array) -> list[Array]:
        (angles, entries, *buffers), program = route.apart(operands)
        like = Values(None, route.stacks[0], dict(route.stacks[1]))
        return route.on_xla(program, with_entries(like, angles, entries), *buffers)

    return over_members(of_a_member, members_of(operands, batched), batched)(*operands)


def _natively(*operands: Array, route: _Route, batched: Batched) -> list[Array]:
    (buffers, program), members = route.apart(operands), members_of(operands, batched)
    # JAX may have spread the description over a batch, as it does with all operands of a `cond`.
    if route.task is None or any(batched[len(buffers) :]):
        return _on_xla(*operands, route=route, batched=batched)
    library.register()
    buffers = as_buffers(buffers, batched[: len(buffers)])
    types = [jax.ShapeDtypeStruct((*(members or [1]), *t.shape), t.dtype) for t in route.outputs]
    words = heading(route.task, program.segments[-1].qubits), program.words
    # The adjoint method undoes the state and its cotangent in place.
    pairs = ((3, 2), (4, 3)) if route.task == Task.BACKWARD else ()
    aliases = {len(words) + i: j for i, j in pairs if buffers[i].shape == types[j].shape}
    call = jax.ffi.ffi_call(library.CIRCUIT_TARGET, types, input_output_aliases=aliases)
    return [x if members else x[0] for x in call(*words, *buffers)]


define_rules(circuit_p, _natively, _on_xla, "route")


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Numbers], *, route: _Route, batched: Batched
) -> tuple[list[Array], list[Numbers]]:
    return jvp_on_xla(_on_xla, operands, present(tangents), route=route, batched=batched)


ad.primitive_jvps[circuit_p] = _jvp
