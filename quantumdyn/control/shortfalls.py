"""What to tell a user whose loss or model holds a solve that is not `ok`."""

import jax

from .._tracing import all_equations
from ..engines.xla.primitive import solve_p
from ..errors import Status
from ..parallel.program import Program

_CAUSES = {
    Status.INACCURATE: (
        "a solve does not reach its `tol`. Use double precision, a shorter `dt` or a larger `tol`"
    ),
    Status.BOND_LIMIT: f"{Status.BOND_LIMIT.message}. Raise that",
}
_ON_A_GRID = (
    "a packet reached a grid's edge or is not resolved by it, which needs a longer or a finer "
    "grid; or a solve misses its `tol`"
)


def shortfall(status: Status, program: Program) -> str:
    """The status by name, with its cause and its cure."""
    is_on_a_grid = status == Status.INACCURATE and _watches_a_grid(program)
    cause = _ON_A_GRID if is_on_a_grid else _CAUSES.get(status, status.message)
    return f"the status is {status.name}: {cause}. A plain call of the solve there says more"


def _watches_a_grid(program: Program) -> bool:
    solves = (eqn for eqn in all_equations(program.computation.jaxpr) if eqn.primitive is solve_p)
    operands = (jax.tree.unflatten(eqn.params["structure"], eqn.invars) for eqn in solves)
    return any(own.problem.watch and own.problem.watch.grid is not None for own in operands)
