"""What one result has saved, as NumPy arrays."""

from typing import Any

import equinox as eqx
import numpy as np

from .._arrays import as_integer
from ..solvers.result import Result
from ..trajectories.ensembles import Ensemble
from .canvas import require


def one_result(result: Any) -> Result | Ensemble:
    require(result, Result | Ensemble, "result", "what a solver such as `sesolve` returns")
    if np.ndim(result.status):
        raise ValueError(
            f"`result` is a batch of shape {result.status.shape}. Pick a member, as in "
            "`jax.tree.map(lambda x: x[0], result)`, or use `qd.plot.sweep`"
        )
    return result


def saved_states(result: Any, column: int | None) -> tuple[np.ndarray, bool]:
    """`(trajectories, times, ...)` states, and whether they are density matrices."""
    if one_result(result).states is None:
        raise ValueError("`result` has no states. Solve with `save_states=True`")
    if not eqx.is_array(result.states):
        raise ValueError("`result` holds matrix product states. Draw them with `qd.plot.expect`")
    states = np.asarray(result.states)
    if isinstance(result, Result) and result._kind == "channel":
        raise ValueError("`result` holds channels. Evolve a state with `mesolve`")
    if isinstance(result, Result) and result._kind == "kets" and states.ndim == 3:
        count = states.shape[2]
        if (column is None and count > 1) or as_integer(column or 0, "column", least=0) >= count:
            raise ValueError(f"`column` must pick one of the {count} kets, got {column}")
        return states[None, :, :, column or 0], False
    if column is not None:
        raise ValueError("`column` is for a result with several kets, and this has one state")
    states = states if isinstance(result, Ensemble) else states[None]
    return states, states.ndim == 4
