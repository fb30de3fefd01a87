"""Look at the inputs of a function's solves at some points, without solving."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._arrays import fresh
from .._tracing import all_equations
from ..engines.xla.primitive import lane_count, solve_p
from ..methods import Effort
from ..parallel.axes import Axes
from ..parallel.program import Computation, Program
from ..parallel.statuses import replay
from ..solvers.marks import chain_effort_p
from .scales import effort_of, scales_of

_RANDOM_POINTS, _MOST_CORNERS = 32, 16
# For each step, term or radian, on the high side.
_SINGLE_ROUNDING = 10 * 2.0**-24


class Findings(NamedTuple):
    """Of one solve, with the points first. The random ones come before the grid's corners."""

    effort: Effort
    radians: Any
    signature: Any  # of H over time, in radians, such that any change of H is likely to show
    tol: Any
    max_steps: Any

    @property
    def usual(self) -> Effort:
        return Effort(*(float(np.mean(x[:_RANDOM_POINTS])) for x in self.effort))

    @property
    def worst(self) -> Effort:
        return Effort(*(float(np.max(x)) for x in self.effort))

    def rounding_in_single(self) -> float:
        """In units of `tol`."""
        return _SINGLE_ROUNDING * (sum(self.worst) + self.radians.max()) / self.tol.min()

    def change_in(self, single: "Findings") -> float:
        """What single precision does to the inputs, the caller's own arithmetic included."""
        return 4 * np.abs(self.signature - single.signature).sum((1, 2)).max() / self.tol.min()


def solves_in(jaxpr: Any) -> list[Any]:
    return [eqn for eqn in all_equations(jaxpr) if eqn.primitive in (solve_p, chain_effort_p)]


def _has_unknown_loops(jaxpr: Any) -> bool:
    """Apart from a chain's own."""
    if any(eqn.primitive is chain_effort_p for eqn in jaxpr.eqns):
        # A derivative's are not known.
        return not any(eqn.primitive.name == "custom_jvp_call" for eqn in jaxpr.eqns)
    inner = (own for eqn in jaxpr.eqns for own in core.jaxprs_in_params(eqn.params))
    loops = any(eqn.primitive.name == "while" for eqn in jaxpr.eqns)
    return loops or any(map(_has_unknown_loops, inner))


@functools.lru_cache(maxsize=16)
def _inspector(computation: Computation) -> Any:
    jaxpr = computation.jaxpr

    def inspect(constants: list[Any], point: Any) -> tuple[list[Findings], list[Any]]:
        found = []

        def instead(eqn: Any, leaves: list[Any]) -> list[Any]:
            if eqn.primitive is chain_effort_p:
                # Its rounding is not modelled, so single precision is never offered.
                found.append(Findings(Effort(2 * leaves[0].ravel()), np.inf, 0.0, 1.0, np.inf))
                return leaves
            problem = jax.tree.unflatten(eqn.params["structure"], leaves).problem
            scales, signature = scales_of(problem, lane_count(leaves))
            radians = (scales.length * (scales.rate + abs(problem.generator.shift))).sum((0, 1))
            limits = problem.tol, problem.max_steps + problem.segment_count
            found.append(
                Findings(effort_of(problem, scales), radians, scales.length * signature, *limits)
            )
            return [jnp.ones(v.aval.shape, v.aval.dtype) for v in eqn.outvars]

        outputs, _ = replay(jaxpr, constants, jax.tree.leaves(point), instead=instead)
        if _has_unknown_loops(jaxpr) or len(found) < len(solves_in(jaxpr)) or not found:
            raise ValueError(
                "the model takes a `Circuit`, or a function that calls `sesolve`, `mesolve`, "
                "`propagator` or `mps.evolve` outside JAX's loops and branches, with no `devices` "
                "and no loop of unknown length, as a repeated pulse has. For anything "
                "else, measure with `qd.performance.timed`"
            )
        return found, outputs

    quickly = {"xla_backend_optimization_level": 0}
    return jax.jit(jax.vmap(inspect, (None, 0)), compiler_options=quickly)


def sample_of(grid: Axes) -> dict[str, Any]:
    if grid.size <= _RANDOM_POINTS:
        return fresh(grid.points(np.arange(grid.size)))
    corners = itertools.islice(itertools.product(*((n - 1, 0) for n in grid.shape)), _MOST_CORNERS)
    numbers = [*np.random.default_rng(0).choice(grid.size, _RANDOM_POINTS, replace=False)]
    numbers += [np.ravel_multi_index(corner, grid.shape) for corner in corners]
    return fresh(grid.points(np.array(numbers)))


def inspected(program: Program, sample: dict[str, Any]) -> tuple[list[Findings], list[Any]]:
    """The findings, and the function's outputs if every solve were to give ones."""
    found, outputs = jax.device_get(_inspector(program.computation)(program.constants, sample))
    if not all(np.isfinite(own.worst).all() for own in found):
        raise ValueError("a solve has values that are not finite, so its steps are not known")
    return found, outputs


def change_in_outputs(asked: list[Any], single: list[Any]) -> float:
    """What single precision does to the caller's arithmetic, relative to each output's size."""
    changes = [0.0]
    for x, y in zip(asked, single, strict=True):
        if x.dtype.kind in "iufc" and (finite := np.isfinite(x)).any():
            change = np.nan_to_num(abs(x[finite] - y[finite]), nan=np.inf).max()
            changes.append(change and change / max(abs(x[finite]).max(), change))
    return max(changes)
