"""Operators, states and results as QuTiP's objects."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from ._arrays import Numbers, is_traced
from .devices.resources import require_memory
from .measures.arguments import HoldsStates, StateLike, as_stack
from .operators.constant import Operator, asoperator
from .operators.driven import TimeOperator
from .operators.inputs import QutipObject
from .operators.liouvillians import Superoperator, assuperoperator
from .solvers.result import Result
from .states import state_array

Converted: TypeAlias = QutipObject | list["Converted"]


def to_qutip(x: StateLike | Superoperator, dims: Sequence[int] | None = None) -> Converted:
    """An operator, a superoperator, a state or a result as a `qutip.Qobj` with its dims.

    A result gives a list with its saved states, or with its propagators, like QuTiP's `states`.
    Lists are nested for trajectories or a batch. A steady state gives one `Qobj`.

    Args:
        x: What to convert. It must be concrete, and must not depend on time.
        dims: The sizes of the tensor factors, which a bare array does not know.

    Examples:
        >>> H = qd.tensor(qd.number(3), qd.sigmax())
        >>> qd.to_qutip(qd.mesolve(H, qd.basis(6, 2), [0, 1]))[-1].dims
        [[3, 2], [3, 2]]
    """
    try:
        import qutip
    except ImportError as error:
        raise ImportError("`to_qutip` needs QuTiP: install quantumdyn's `qutip` extra") from error
    if is_traced(x):
        raise ValueError("`to_qutip` needs values. Return them from `jit` or `vmap` first")
    if isinstance(x, TimeOperator):
        raise ValueError("`x` depends on time. Take it at one time, as `x(t)`")
    if isinstance(x, Operator):
        x = asoperator(x, dims=dims)
        return qutip.Qobj(_sparse(x), dims=[list(x.dims)] * 2)
    if isinstance(x, Superoperator):
        x = assuperoperator(x, dims)
        return qutip.Qobj(np.asarray(x), dims=[[list(x.dims)] * 2] * 2, superrep="super")
    if isinstance(x, Result) and _holds_propagators(x):
        convert = assuperoperator if x._kind == "channel" else asoperator
        matrices = np.asarray(x.states)
        flat = matrices.reshape(-1, *matrices.shape[-2:])
        return _nested(
            [to_qutip(convert(U, dims=dims or x._dims)) for U in flat], matrices.shape[:-2]
        )
    is_one = not isinstance(x, HoldsStates) and len(getattr(x, "shape", ())) <= 2
    if is_one and (array := state_array(x, "x")).shape == (len(array),) * 2:
        return qutip.Qobj(array, dims=[list(asoperator(array, dims=dims).dims)] * 2)
    stack = as_stack(x, "x", any_matrix=True)
    sizes = list(stack.factors(dims or stack.dims or [stack.levels]))
    both = [sizes, sizes if stack.is_density else [1] * len(sizes)]
    return _nested([qutip.Qobj(state, dims=both) for state in stack.values], stack.shape)


def _holds_propagators(result: Result) -> bool:
    """Whether it holds channels, or as many kets as there are levels."""
    if not isinstance(result.states, Array):
        return False
    shape = result.states.shape[result.status.ndim + 1 :]
    return result._kind == "channel" or (result._kind == "kets" and shape == (shape[0],) * 2)


def _sparse(A: Operator) -> Numbers:
    from scipy.sparse import csr_matrix

    require_memory({f"the elements of {A.shape[0]} levels": 8 * A.shape[0] * A._kernel.width})
    rows, columns, values = jax.tree.map(np.asarray, A._kernel).entries()
    matrix = csr_matrix((values.join() + 0j, (rows, columns)), A.shape)
    matrix.eliminate_zeros()
    return matrix


def _nested(items: list[Converted], shape: tuple[int, ...]) -> Converted:
    """A flat list as lists within lists of this shape."""
    if not shape:
        return items[0]
    each = len(items) // shape[0]
    return [_nested(items[i * each : (i + 1) * each], shape[1:]) for i in range(shape[0])]
