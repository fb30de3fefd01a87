"""The time and memory of a function that solves, alone or over the grid of a sweep."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import fresh
from .._precision import Precision, get_precision, precision
from .._tracing import all_equations
from ..devices.plans import Configuration
from ..parallel.axes import Axes
from ..parallel.local import sized_shares
from ..parallel.program import Computation, Program, one_point_of
from ..parallel.statuses import replay
from ..solvers.primitive import lane_count, solve_p
from . import passes
from .counting import counted
from .effort import Effort, effort_of
from .estimates import Estimate, Part, Seat, parts_of, seats_of, side_by_side, slowdown, total
from .machine import Machine
from .roofline import Work
from .solves import Solve, described, problem_of

_SAMPLED_POINTS = 32
# A derivative's pass, in solves.
_DERIVATIVE = 3.0
# For each step or term, on the high side.
_SINGLE_ROUNDING = 10 * 2.0**-24
# XLA spreads a kernel over the cores from about this working set on.
_SHARED_OUT = 1 << 20
_DISPATCHES = 20


def _solves_in(jaxpr: Any) -> list[Any]:
    return [eqn for eqn in all_equations(jaxpr) if eqn.primitive is solve_p]


@functools.lru_cache(maxsize=16)
def _inspector(computation: Computation) -> Any:
    """From the constants and some points, each solve's effort and its `tol`."""
    jaxpr = computation.jaxpr

    def inspect(constants: list[Any], point: Any) -> list[Any]:
        found = []

        def instead(eqn: Any, leaves: list[Any]) -> list[Any]:
            problem = jax.tree.unflatten(eqn.params["structure"], leaves).problem
            found.append((effort_of(problem, lane_count(leaves)), problem.tol))
            return [jnp.ones(v.aval.shape, v.aval.dtype) for v in eqn.outvars]

        replay(jaxpr, constants, jax.tree.leaves(point), instead=instead)
        loops = any(eqn.primitive.name == "while" for eqn in all_equations(jaxpr))
        if loops or len(found) < len(_solves_in(jaxpr)) or not found:
            raise ValueError(
                "the model takes a `Circuit`, or a function that calls `sesolve`, `mesolve` or "
                "`propagator` outside JAX's loops and branches, with no `devices` and no loop of "
                "unknown length. For anything else, measure with `qd.performance.timed`"
            )
        return found

    quickly = {"xla_backend_optimization_level": 0}
    return jax.jit(jax.vmap(inspect, (None, 0)), compiler_options=quickly)


class _Description(NamedTuple):
    program: Program
    solves: list[Solve]
    rest: Work  # of one point, apart from its solves
    single_error: float


class FunctionRuns:
    def __init__(self, fn: Callable[..., Any], axes: Any, steps: float | None) -> None:
        self.fn, self.axes, self.steps = fn, axes, steps
        self.points = 1 if axes is None else Axes(axes).size
        self.described = functools.cache(self._described)

    def _described(self, name: Precision) -> _Description:
        with precision(name):
            fn = self.fn if self.axes else lambda unused: self.fn()
            grid = Axes(self.axes or {"unused": [0.0]})
            program = Program(fn, one_point_of(grid))
            count = min(grid.size, _SAMPLED_POINTS)
            numbers = np.random.default_rng(0).choice(grid.size, count, replace=False)
            sample = fresh(grid.points(numbers))
            found = jax.device_get(_inspector(program.computation)(program.constants, sample))
            batched = jax.make_jaxpr(jax.vmap(program.traced))(sample).jaxpr
            solves, error = [], 0.0
            pairs = zip(_solves_in(program.computation.jaxpr), _solves_in(batched), strict=True)
            for (single, eqn), (effort, tol) in zip(pairs, found, strict=True):
                usual = self._usual(effort, _DERIVATIVE if _is_a_derivative(single) else 1)
                lanes = lane_count([v.aval for v in single.invars])
                solves.append(described(problem_of(eqn), lanes, usual, self.points))
                error = max(error, _SINGLE_ROUNDING * sum(usual) / tol.min())
            rest = counted(program.computation.jaxpr)
            work = Work("set-up and outputs", rest.bytes, program.bytes_per_point, *rest[:2], 0)
            return _Description(program, solves, work, error)

    def _usual(self, effort: Effort, factor: float) -> Effort:
        means = Effort(*(float(np.mean(x)) for x in effort))
        if not np.isfinite(means).all():
            raise ValueError("a solve has values that are not finite, so its steps are not known")
        factor *= 1 if self.steps is None else self.steps / max(means.steps, 1)
        return Effort(*(factor * x for x in means))

    def single_error(self) -> float:
        return self.described(get_precision()).single_error

    def variants(self, machine: Machine, placement: Configuration) -> Iterator[Configuration]:
        if self.axes is None and (len(placement.devices) > 1 or placement.hosts > 1):
            return
        yield placement
        if self.axes is not None:
            usual = self._shares(placement, seats_of(machine, placement))[0].chunk_size
            for size in sorted({usual // 4, min(4 * usual, self.points)} - {0, usual}):
                yield dataclasses.replace(placement, chunk_size=size)

    def _shares(self, configuration: Configuration, seats: list[Seat]) -> list[Any]:
        needed = self.described(configuration.precision).program.bytes_per_point
        points, shares = -(-self.points // configuration.hosts), []
        for number in dict.fromkeys(seat.number for seat in seats):
            own = [(seat, seat.device.memory) for seat in seats if seat.number == number]
            cores = max(seat.device.cores for seat, _ in own)
            shares += sized_shares(needed, points, own, cores, configuration.chunk_size)
        return shares

    def estimate(self, machine: Machine, configuration: Configuration) -> Estimate:
        if configuration.hybrid or configuration.fusion or configuration.shares:
            raise ValueError("`fusion`, `shares` and `hybrid` are for circuits")
        seats, name = seats_of(machine, configuration), configuration.precision
        if self.axes is None and sum(seat.copies for seat in seats) > 1:
            raise ValueError("the model takes one device for a function, unless it has `axes`")
        description, memory, each = self.described(name), Counter[str](), []
        shares = self._shares(configuration, seats)
        if self.axes is None:
            shares = [shares[0]._replace(threads=1)]
        for seat, threads, size in shares:
            parts, held = self._on_a_chunk(description, seat, seats, threads, size, name)
            each.append(parts)
            memory[seat.memory] += int(min(threads, -(-self.points // size)) * held)
        workers = np.array([share.threads * share.device.copies for share in shares])
        sizes, times = (
            np.array([share.chunk_size for share in shares]),
            np.array(list(map(total, each))),
        )
        taken = np.floor(self.points / (workers * sizes / times).sum() / times)
        while taken @ (workers * sizes) < self.points:
            taken[np.argmin((taken + 1) * times)] += 1
        by_seat = [[p.times(n) for p in own] for own, n in zip(each, taken, strict=True) if n]
        seconds, parts = side_by_side(by_seat)
        overheads = seats[0].host.overheads
        calling = len(description.solves) * (overheads.sweep if self.axes else overheads.call)
        call = Part("host", "call", calling, "overhead")
        if self.axes is not None:
            memory["host"] += self.points * description.program.output_bytes
            if machine.network and configuration.hosts > 1:
                gathering = machine.network.seconds(self.points * description.program.output_bytes)
                parts.append(Part("host", "network", gathering, "link"))
                seconds += gathering
        done = taken * sizes * [share.threads for share in shares]
        return Estimate(
            seconds + call.seconds,
            overheads.compile_solve * len(description.solves) * len(configuration.devices),
            [*parts, call],
            dict(memory),
            {
                s.device.name: float(n / (taken @ (workers * sizes)))
                for s, n in zip(shares, done, strict=True)
            },
        )

    def _on_a_chunk(
        self,
        description: _Description,
        seat: Seat,
        seats: list[Seat],
        threads: int,
        size: int,
        name: Precision,
    ) -> tuple[list[Part], float]:
        rest, outputs = description.rest, size * description.program.output_bytes
        works, held = [rest._replace(footprint=size * rest.footprint).times(size)], 0.0
        for solve in description.solves:
            own, needed = solve.for_a_chunk(size, tiled=seat.platform == "cpu")
            works, held = works + own, max(held, needed)
        held += outputs * (1 + (self.axes is not None))
        works.append(passes.allocation(held))
        rivals = threads * sum(other.memory == seat.memory for other in seats) - 1
        slowed = (seat.host.overheads.threads if rivals else 1) / (1 - seat.device.load)
        if max(work.footprint for work in works[1:-1]) > _SHARED_OUT:
            slowed = slowdown(seat, seats) * (1 + (threads - 1) * (2 / seat.host.overlap - 1))
        parts = parts_of(works, seat, name, slowed)
        parts.append(
            Part(seat.name, "dispatch", _DISPATCHES * seat.host.overheads.dispatch, "overhead")
        )
        if seat.platform == "gpu" and seat.device.transfer and self.axes is not None:
            parts.append(Part(seat.name, "transfer", seat.device.transfer.seconds(outputs), "link"))
        return parts, held


def _is_a_derivative(eqn: Any) -> bool:
    operands = jax.tree.unflatten(eqn.params["structure"], eqn.invars)
    return eqn.params["wanted"] is not None or bool(operands.directions)
