"""The time and memory of a function that solves, alone or over the grid of a sweep."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._precision import Precision, get_precision, precision
from ..devices.plans import Configuration
from ..engines.choice import engine
from ..engines.xla.primitive import lane_count
from ..equations.periodic.runs import every_step
from ..errors import TooLargeError
from ..methods import Effort
from ..parallel.axes import Axes
from ..parallel.local import sized_shares
from ..parallel.program import Program, one_point_of, require_representable
from ..solvers.marks import chain_effort_p
from . import passes
from .chains import ChainSolve
from .counting import counted
from .estimates import Estimate, Part, Seat, parts_of, seats_of, side_by_side, slowdown, total
from .inspection import Findings, change_in_outputs, inspected, sample_of, solves_in
from .machine import Machine
from .roofline import Work, real_bytes
from .solves import Solve, described, problem_of

# XLA spreads a kernel over the cores from about this working set on.
_SHARED_OUT = 1 << 20
_DISPATCHES = 20
_OF_CHAINS = "A chain is counted at `max_bond` throughout. It is faster until it needs that."


class _Description(NamedTuple):
    program: Program
    solves: list[Solve | ChainSolve]
    rest: Work  # of one point, apart from its solves
    findings: list[Findings]
    outputs: list[Any]  # at the sampled points, with stand-ins for the solves


class FunctionRuns:
    """`scale` makes every state that many times larger than the function's."""

    def __init__(
        self, fn: Callable[..., Any], axes: Any, steps: float | None, scale: float
    ) -> None:
        self.fn, self.axes, self.steps, self.scale = fn, axes, steps, scale
        self.points = 1 if axes is None else Axes(axes).size
        self.described = functools.cache(self._described)

    def _traced(self, grid: Axes) -> Program:
        try:
            return Program(self.fn if self.axes else lambda unused: self.fn(), one_point_of(grid))
        except TooLargeError as error:
            raise TooLargeError(
                f"a function is inspected on this machine, where {error}. Describe it by `Sizes`"
            ) from None

    def _described(self, name: Precision) -> _Description:
        # The model is that of the XLA engine, and of its steps.
        with precision(name), engine("xla"), every_step(True):
            grid = Axes({"unused": [0.0]} if self.axes is None else self.axes)
            program, sample = self._traced(grid), sample_of(grid)
            require_representable(program, grid)
            (findings, outputs), jaxpr = inspected(program, sample), program.computation.jaxpr
            batched = jax.make_jaxpr(jax.vmap(program.traced))(sample).jaxpr
            solves: list[Solve | ChainSolve] = []
            for eqn, of_many, own in zip(
                solves_in(jaxpr), solves_in(batched), findings, strict=True
            ):
                factor = 1 if self.steps is None else self.steps / max(own.usual.steps, 1)
                usual = Effort(*(factor * x for x in own.usual))
                if eqn.primitive is chain_effort_p:
                    strides = eqn.invars[0].aval.size * usual.steps / 2
                    solves.append(ChainSolve(eqn.params["sizes"], strides, real_bytes(name)))
                    continue
                lanes = lane_count([v.aval for v in eqn.invars])
                solve = described(problem_of(of_many), lanes, usual, self.points)
                slowest = (
                    sum(own.worst) / sum(own.usual) if self.steps is None and any(usual) else 1
                )
                solve = solve._replace(slowest=slowest, scale=self.scale)
                solves.append(solve.for_a_derivative() if _is_a_derivative(eqn) else solve)
            rest = counted(jaxpr)
            work = Work("set-up and outputs", rest.bytes, program.bytes_per_point, *rest[:2], 0)
            return _Description(program, solves, work, findings, outputs)

    def single_error(self) -> float:
        asked = self.described(get_precision())
        if (rounding := max(own.rounding_in_single() for own in asked.findings)) > 1:
            return rounding
        try:
            single = self.described("single")
        except ValueError:  # Its axes or its numbers do not fit single precision.
            return float("inf")
        pairs = zip(asked.findings, single.findings, strict=True)
        tol = min(own.tol.min() for own in asked.findings)
        afterwards = change_in_outputs(asked.outputs, single.outputs) / tol
        return rounding + max(own.change_in(other) for own, other in pairs) + afterwards

    def variants(self, machine: Machine, placement: Configuration) -> Iterator[Configuration]:
        if self.axes is None and (len(placement.devices) > 1 or placement.hosts > 1):
            return
        yield placement
        if self.axes is not None:
            usual = self._shares(placement, seats_of(machine, placement))[0].chunk_size
            for size in sorted({usual // 4, min(4 * usual, self.points)} - {0, usual}):
                yield dataclasses.replace(placement, chunk_size=size)

    def _shares(self, configuration: Configuration, seats: list[Seat]) -> list[Any]:
        needed = int(self.scale * self.described(configuration.precision).program.bytes_per_point)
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
        stopped = any((own.effort.steps > own.max_steps).any() for own in description.findings)
        remark = "A solve seems to need more than its `max_steps`, and would stop there."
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
            (remark,) * stopped
            + (_OF_CHAINS,) * any(isinstance(s, ChainSolve) for s in description.solves),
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
        rest, outputs = description.rest, size * self.scale * description.program.output_bytes
        works, held = [rest._replace(footprint=size * rest.footprint).times(size)], 0.0
        for solve in description.solves:
            own, needed = solve.for_a_chunk(size, self.points, tiled=seat.platform == "cpu")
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
