"""What a user passes to a measure, as a stack of states. What would be misread is refused."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_numbers, is_qutip, is_traced, namespace
from .._precision import complex_dtype
from .._staging import as_working
from ..devices.resources import require_memory
from ..operators.constant import Operator, OperatorLike, as_dims
from ..states import host_ket_or_dm, state_array

# Far more than any solver's error leaves in a norm, or in the symmetry of a density matrix.
_SLACK = 1e-3

Dims: TypeAlias = tuple[int, ...]


class Held(NamedTuple):
    """The states of a result. After `leading` axes comes a ket, kets in columns, or a matrix."""

    states: Numbers
    leading: int
    is_density: bool
    dims: Dims | None
    times: Numbers | None = None  # they broadcast against the leading axes


@runtime_checkable
class HoldsStates(Protocol):
    """A solver's result."""

    def _held(self, name: str) -> Held: ...


StateLike: TypeAlias = OperatorLike | HoldsStates


class Stack(NamedTuple):
    """`(m, n)` kets or `(m, n, n)` matrices, which the user knows as an array of some `shape`."""

    values: Numbers
    shape: tuple[int, ...]
    dims: Dims | None
    times: Numbers | None = None  # they broadcast to `shape`

    @property
    def is_density(self) -> bool:
        return bool(self.values.ndim == 3)

    @property
    def levels(self) -> int:
        return int(self.values.shape[1])

    def shaped(self, measured: Numbers) -> Array:
        """What was measured on each state, for the user."""
        return as_working(measured.reshape(self.shape + measured.shape[1:]))

    def as_matrices(self) -> Numbers:
        if self.is_density:
            return self.values
        size = len(self.values) * self.levels**2
        require_memory({f"density matrices of {self.levels} levels": 2 * size})
        return self.values[:, :, None] * self.values[:, None].conj()

    def factors(self, dims: Sequence[int] | None) -> Dims:
        """A user's `dims`, checked, or else those that the states came with."""
        if (sizes := self.dims if dims is None else as_dims(dims)) is None:
            raise ValueError("`dims` must list the sizes of the tensor factors of `state`")
        if math.prod(sizes) != self.levels:
            raise ValueError(
                f"`dims` must multiply to {self.levels}, the size of `state`, got {sizes}"
            )
        return sizes


def state_dims(state: Numbers) -> Dims | None:
    """The sizes of its tensor factors, or None for a bare array."""
    if isinstance(state, Operator):
        return state._dims
    return tuple(state.dims[0]) if is_qutip(state) else None


def is_far_from_hermitian(matrix: np.ndarray) -> bool:
    mirrored = matrix.conj().swapaxes(-2, -1)
    return bool(np.abs(matrix - mirrored).max() > _SLACK * np.abs(matrix).max())


def as_stack(state: StateLike, name: str, *, any_matrix: bool = False) -> Stack:
    """A ket, a density matrix or a stack of those, or the states of a result.

    With `any_matrix`, a matrix need not be Hermitian.
    """
    if hasattr(state, "coords") and isinstance(getattr(state, "values", None), HoldsStates):
        raise ValueError(f"`{name}` is a sweep. Pass the results in it, as `swept.values`")
    if isinstance(state, HoldsStates):
        stack = _of_result(state._held(name))
    elif isinstance(state, list | tuple) and state and all(map(is_qutip, state)):
        values = np.stack([host_ket_or_dm(x, name) for x in state])
        stack = Stack(values, (len(state),), state_dims(state[0]))
    else:
        stack = _of_array(state, name, any_matrix)
    matrices = stack.is_density and not is_traced(stack.values)
    if matrices and not any_matrix and is_far_from_hermitian(stack.values):
        raise ValueError(
            f"`{name}` must be a ket or a density matrix, but it is not Hermitian. If it holds "
            "several kets, pass the result itself, or map over them with `jax.vmap`"
        )
    dtype = complex_dtype() if is_traced(stack.values) else complex
    return stack._replace(values=stack.values.astype(dtype))


def as_pair(a: StateLike, b: StateLike) -> tuple[Stack, Stack]:
    """Two equally many states of one space, kets before density matrices."""
    pair = as_stack(a, "a"), as_stack(b, "b")
    factors = [x.dims for x in pair if x.dims and len(x.dims) > 1]
    if len(set(factors)) > 1:
        raise ValueError(f"`a` and `b` must have the same dims, got {factors[0]} and {factors[1]}")
    shapes = [x.shape + x.values.shape[1:] for x in pair]
    if pair[0].levels != pair[1].levels:
        raise ValueError(
            f"`a` and `b` must have the same size, got shapes {shapes[0]} and {shapes[1]}"
        )
    if all(x.shape for x in pair) and pair[0].shape != pair[1].shape:
        raise ValueError(
            f"two results must hold equally many states, got shapes {shapes[0]} and {shapes[1]}"
        )
    shape = pair[0].shape or pair[1].shape
    traced = namespace([x.values for x in pair]) is jnp

    def spread(stack: Stack) -> Stack:
        values = jnp.asarray(stack.values, complex_dtype()) if traced else stack.values
        values = namespace(values).broadcast_to(values, (math.prod(shape), *values.shape[1:]))
        return stack._replace(values=values, shape=shape)

    first, second = sorted(map(spread, pair), key=lambda stack: stack.is_density)
    return first, second


def _of_result(held: Held) -> Stack:
    states, leading, is_density, dims, times = held
    require_memory({f"a measure of states of shape {states.shape}": 6 * states.size})
    states = states if is_traced(states) else np.asarray(states)
    if not is_density and states.ndim == leading + 2:
        # Each column is a state of its own.
        states, leading = states.swapaxes(-2, -1), leading + 1
        times = None if times is None else times[..., None]
    shape = states.shape[:leading]
    return Stack(states.reshape(-1, *states.shape[leading:]), shape, dims, times)


def _of_array(state: Numbers, name: str, any_matrix: bool) -> Stack:
    """The kets of `result.states` form a square too, if there are as many times as levels.

    Concrete values give that away.
    """
    shape: tuple[int, ...] = getattr(state, "shape", ())
    if len(shape) > 2 and shape[-1] == shape[-2] and math.prod(shape) > 0:
        stack = _of_result(Held(as_numbers(state, name), len(shape) - 2, True, None))
        _of_array(stack.values[0], name, any_matrix)
        return stack
    if len(shape) == 2:
        require_memory({f"`{name}`, a matrix of shape {shape}": 4 * math.prod(shape)})
    array = state_array(state, name)
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1] > 1
    is_bare = not (isinstance(state, Operator) or is_qutip(state))
    if is_square and is_bare and not is_traced(array) and _looks_like_kets(array):
        raise ValueError(
            f"`{name}` is not a density matrix: its rows look like kets, as those of "
            "`result.states` do. Pass the result itself, or map over them with `jax.vmap`"
            + (". If it is meant as a matrix, wrap it in `qd.asoperator`" if any_matrix else "")
        )
    return Stack(host_ket_or_dm(array, name)[None], (), state_dims(state))


def _looks_like_kets(matrix: np.ndarray) -> bool:
    norms = np.linalg.norm(matrix, axis=1)
    unit = np.abs(norms - 1) < _SLACK
    if unit.all():
        return True
    # Under loss or gain only the initial ket has norm one. In a density matrix, such a row leaves
    # no room for any other.
    has_unit_trace = abs(np.trace(matrix) - 1) < 2 * _SLACK
    is_state = has_unit_trace and not is_far_from_hermitian(matrix)
    return bool(unit[0] and norms.min() > 0 and not is_state)
