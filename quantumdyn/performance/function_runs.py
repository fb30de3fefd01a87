"""The time and memory of a function that solves, alone or over the grid of a sweep.

It is rehearsed on the machine at hand. For that machine the seconds are those of the short runs.
For another CPU they go by the two machines' measured rates, and else by the roofline.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._precision import Precision, dry_run, get_precision, inherited_scope, precision
from ..devices.naming import default_device
from ..devices.plans import Configuration
from ..equations.periodic.runs import every_step
from ..errors import TooLargeError
from ..parallel.axes import Axes
from ..parallel.local import Share, shares_of, sized_shares
from ..parallel.program import Program, one_point_of, require_representable, swept_program
from . import passes, rates
from .estimates import Estimate, Part, Seat, parts_of, seats_of, side_by_side, total
from .inspection import rounding_in_single
from .machine import Machine
from .native_runs import LARGE, SMALL
from .rehearsal import Rehearsal, Solve, check_solves, rehearsed
from .roofline import Work, real_bytes
from .timer import stopwatch

# Neighbours in a grid share a vector register, and wait for each other.
_NEIGHBOURS = 8
_LARGEST_SAMPLE, _SHARE_RUN_WHOLE = 1 << 14, 1 / 100
# Choosing and judging a step starts about so many kernels on an accelerator.
_LAUNCHES_OF_A_STEP = 200
# For what a short run does not see: the allocator's slack, and the pages of code and of stacks.
_SLACK, _SLACK_BYTES = 1.03, 4e6


class _Description(NamedTuple):
    program: Program
    rehearsal: Rehearsal
    points: int  # those of the rehearsal
    calling: float  # the seconds that a sweep takes before its first chunk


def _sample(points: int, count: int) -> np.ndarray:
    """Runs of neighbours, in an order of which any stretch is spread over the whole grid."""
    runs = -(-points // _NEIGHBOURS)
    stride = round(runs * (5**0.5 - 1) / 2)
    stride = next(x for x in range(stride, runs + 2) if math.gcd(x, runs) == 1)
    firsts = [(runs // 2 + i * stride) % runs for i in range(-(-count // _NEIGHBOURS))]
    numbers = _NEIGHBOURS * np.array(firsts)[:, None] + np.arange(_NEIGHBOURS)
    return numbers.ravel()[:count] % points


class FunctionRuns:
    """`scale` makes every state that many times larger than the function's."""

    def __init__(
        self, fn: Callable[..., Any], axes: Any, steps: float | None, scale: float
    ) -> None:
        self.fn, self.axes, self.steps, self.scale = fn, axes, steps, scale
        self.points = 1 if axes is None else Axes(axes).size
        self.described = functools.cache(self._described)

    def _traced(self) -> tuple[Program, Axes]:
        grid = Axes({"unused": [0.0]} if self.axes is None else self.axes)
        try:
            program = Program(
                self.fn if self.axes else lambda unused: self.fn(), one_point_of(grid)
            )
        except TooLargeError as error:
            raise TooLargeError(
                f"a function is rehearsed on this machine, where {error}. Describe it by `Sizes`"
            ) from None
        require_representable(program, grid)
        return program, grid

    def _traced_without_solving(self) -> tuple[Program, Axes]:
        with dry_run(True), every_step(True):
            return self._traced()

    def _described(self, name: Precision) -> _Description:
        with precision(name):
            program, grid = self._traced_without_solving()
            is_steady = check_solves(program)
            if self.axes is None:
                try:
                    return _Description(program, rehearsed(self.fn), 1, 0.0)
                finally:
                    # The function may keep its result, as in a global, where a stand-in would pass
                    # for the real one. A last trace leaves a tracer there, which raises when used.
                    self._traced_without_solving()

            tracing, program = min(
                (stopwatch(swept_program, self.fn, grid) for _ in range(2)), key=lambda x: x[0]
            )
            device, threads, size = shares_of(program, grid.size, (default_device(),), None)[0]
            count = min(size, _LARGEST_SAMPLE)
            if not program.solves_natively:
                # Such solves cannot be stopped, and small steady states run whole in a dry run.
                least = 1 if is_steady else 8 * _NEIGHBOURS
                count = min(count, max(round(_SHARE_RUN_WHOLE * grid.size), least))
            numbers = _sample(grid.size, count)
            with dry_run(True):
                dry = swept_program(self.fn, grid)
                compiling, (run, factorises) = stopwatch(
                    dry.compiled, dry.placed(grid.points(numbers), device), device
                )
            threads = 1 if factorises else min(threads, -(-grid.size // size))
            scope = inherited_scope()

            def chunk() -> object:
                with scope(), dry_run(True):
                    return run(dry.placed(grid.points(numbers), device))

            found = rehearsed(chunk, grid.size / count, threads)
            found = found._replace(compile_seconds=found.compile_seconds + compiling)
            return _Description(program, found, count, tracing)

    def single_error(self) -> float:
        return rounding_in_single(self._traced, get_precision())

    def variants(self, machine: Machine, placement: Configuration) -> Iterator[Configuration]:
        if self.axes is None and (len(placement.devices) > 1 or placement.hosts > 1):
            return
        yield placement
        if self.axes is not None:
            usual = self._shares(placement, seats_of(machine, placement))[0].chunk_size
            for size in sorted({usual // 4, min(4 * usual, self.points)} - {0, usual}):
                yield dataclasses.replace(placement, chunk_size=size)

    def _shares(self, configuration: Configuration, seats: list[Seat]) -> list[Share]:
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
        for seat, threads, size in shares:
            each.append(self._on_a_chunk(description, seat, seats, size, name))
            at_once = min(threads, -(-self.points // size))
            memory[seat.memory] += int(self._held(description, seat, size, at_once))

        # Whole chunks go to the device that would end them soonest. The last may be a part of one.
        copies, sizes = np.array([(share.device.copies, share.chunk_size) for share in shares]).T
        times = np.array(list(map(total, each)))
        taken = np.floor(self.points / (copies * sizes / times).sum() / times)
        while taken @ (copies * sizes) < self.points:
            taken[np.argmin((taken + 1) * times)] += 1
        by_seat = [[p.times(n) for p in own] for own, n in zip(each, taken, strict=True) if n]
        seconds, parts = side_by_side(by_seat)
        of_the_host = [Part("host", "call", description.calling, "overhead")]
        if self.axes is not None:
            values = self.points * description.program.output_bytes
            memory["host"] += values
            if machine.network and configuration.hosts > 1:
                of_the_host.append(Part("host", "network", machine.network.seconds(values), "link"))

        rehearsal, done = description.rehearsal, taken * sizes / (taken @ (copies * sizes))
        compiling = rehearsal.compile_seconds
        if any(seat.platform == "gpu" for seat in seats):
            compiling = max(
                compiling, seats[0].host.overheads.compile_solve * len(rehearsal.solves)
            )
        findings = [solve.finding for solve in rehearsal.solves]
        return Estimate(
            seconds + total(of_the_host),
            compiling * len(configuration.devices),
            parts + of_the_host,
            dict(memory),
            {share.device.name: float(x) for share, x in zip(shares, done, strict=True)},
            tuple(dict.fromkeys(note for own in findings for note in own.notes)),
            sum(own.spent for own in findings),
        )

    def _on_a_chunk(
        self, description: _Description, seat: Seat, seats: list[Seat], size: int, name: Precision
    ) -> list[Part]:
        rehearsal, wider = description.rehearsal, size / description.points
        # The CPU devices of a host share its cores.
        slowed = sum(other.memory == seat.memory for other in seats) / (1 - seat.device.load)
        parts = [
            part
            for solve in rehearsal.solves
            for part in self._of_a_solve(solve, seat, wider, name, slowed)
        ]
        around = rehearsal.seconds
        if self.axes is not None:
            dispatch = seat.host.overheads.dispatch
            parts.append(Part(seat.name, "dispatch", 4 * dispatch, "overhead"))
            around *= wider
            if seat.platform == "gpu" and seat.device.transfer:
                sending = seat.device.transfer.seconds(size * description.program.output_bytes)
                # The code around the solves runs on the GPU too, and passes over each point's
                # numbers.
                work = passes.copy(size * description.program.bytes_per_point)
                around = total(parts_of([work], seat, name, 1))
                parts.append(Part(seat.name, "transfer", sending, "link"))
        return [*parts, Part(seat.name, "set-up and outputs", slowed * around, "overhead")]

    def _of_a_solve(
        self, solve: Solve, seat: Seat, wider: float, name: Precision, slowed: float
    ) -> list[Part]:
        """For `wider` times as many points as were rehearsed."""
        found, count = solve.finding, solve.times
        if self.steps is not None and found.steps:
            count *= self.steps / found.steps
        is_native, larger = found.kernel in (SMALL, LARGE), wider * self.scale
        if is_native and seat.platform == "gpu":
            # The native engine counts in double precision.
            larger *= real_bytes(name) / 8

        def adapted(work: Work) -> Work:
            # A CPU takes a few states at a time, and an accelerator all.
            at_once = min(_NEIGHBOURS if found.kernel == SMALL else 1, wider * found.width)
            held = larger if seat.platform == "gpu" else self.scale * at_once / found.width
            launches = 0 if is_native and seat.platform == "cpu" else work.launches
            return work._replace(
                bytes=larger * work.bytes,
                footprint=held * work.footprint,
                flops=wider * self.scale * work.flops,
                elementwise=wider * self.scale * work.elementwise,
                launches=launches,
            ).times(count)

        works = list(map(adapted, found.works))
        slower = rates.slowness(found.kernel, seat.device) if self.scale == 1 else None
        if slower is None and seat.platform == "gpu":
            control = Work("step control", 1, 1, launches=_LAUNCHES_OF_A_STEP)
            works.append(control.times(count * found.steps))
        parts = parts_of(works, seat, name, slowed)
        if slower is None:
            return parts
        factor = slowed * slower * wider * count * found.seconds / max(total(parts), 1e-300)
        return [dataclasses.replace(part, seconds=factor * part.seconds) for part in parts]

    def _held(self, description: _Description, seat: Seat, size: int, at_once: int) -> float:
        """The peak bytes of so many chunks at once."""
        rehearsal, wider = description.rehearsal, self.scale * size / description.points
        if seat.platform == "gpu":
            solves = max((solve.finding.xla_bytes for solve in rehearsal.solves), default=0)
            return (
                wider * max(solves, rehearsal.peak_bytes) + size * description.program.output_bytes
            )
        peaks = [
            wider * (solve.held + solve.finding.batch_bytes)
            + self.scale * solve.finding.working_bytes
            for solve in rehearsal.solves
        ]
        return _SLACK * at_once * max([wider * rehearsal.peak_bytes, *peaks]) + _SLACK_BYTES
