"""A circuit's time and memory: on the gate kernels, on XLA, or in blocks on a hybrid team."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from .._precision import Precision, default_tol, precision, roundoff
from ..circuits.arguments import MOST_QUBITS, as_width, least_local, states_needed
from ..circuits.circuit import Circuit, Structure
from ..circuits.hybrid import BLOCKS_IN_FLIGHT, BLOCKS_IN_USE, MOST_SWAPS, block_qubits
from ..circuits.lowering import Lowered
from ..circuits.native import calls
from ..circuits.native.description import described_part
from ..circuits.native.plain import natively_planned
from ..circuits.planning import Plan, Stage, Steps, planned
from ..circuits.values import defects, prepared
from ..devices.plans import Configuration
from ..engines.choice import may_be_native
from . import gate_kernels, passes
from .estimates import Estimate, Part, Seat, parts_of, seats_of, side_by_side, slowdown, total
from .machine import Link, Machine
from .roofline import Work, real_bytes

_WIDTHS = (3, 4, 5)
# To rank configurations, a deep circuit is planned only in so many stretches of so many gates.
_STRETCHES, _STRETCH = 4, 150
_DISPATCHES_A_BLOCK, _BEYOND_CACHES = 5, 1e12
# In a host's memory: the result, the pieces, and old pieces that the allocator keeps.
_STATES_OF_A_HYBRID = 3.3
# For the small buffers of threads and of exchanges, so that a prediction is not too low.
_MEMORY_MARGIN = 1.02


class CircuitRuns:
    """`batch` runs of a circuit at once, from zero or from a given state."""

    def __init__(self, circuit: Circuit, batch: int, given_state: bool, tol: float | None) -> None:
        self.circuit, self.batch, self.given_state, self.tol = circuit, batch, given_state, tol
        self.structure, self.repeats = circuit._structure, 1.0

    def sampled(self) -> "CircuitRuns":
        whole, sample = self.structure, copy.copy(self)
        gates = [operation for operation in whole.operations if operation.is_gate]
        if len(gates) <= 2 * _STRETCHES * _STRETCH:
            return self
        firsts = ((np.arange(_STRETCHES) + 0.5) * len(gates) / _STRETCHES).astype(
            int
        ) - _STRETCH // 2
        chosen = [gate for first in firsts for gate in gates[first : first + _STRETCH]]
        sample.structure, sample.repeats = (
            Structure(whole.qubits, 0, chosen),
            len(gates) / len(chosen),
        )
        return sample

    @property
    def _is_from_zero(self) -> bool:
        """A sample of the gates stands for the middle of the circuit."""
        return not self.given_state and self.repeats == 1

    def _planned(self, fusion: int | None, local: int, swaps: int) -> Plan:
        width, split = as_width(fusion, local), self.circuit.qubits - local
        return planned(self.structure, self._is_from_zero, width, split, swaps)

    def single_error(self) -> float:
        plan = self._planned(None, self.circuit.qubits, 1)
        with precision("single"):
            if self.repeats == 1:
                error = prepared(self.circuit, plan)[1]
            else:
                # The angles of the sample are not known, so each is taken to round its worst.
                error = (1 + np.pi) * roundoff() * plan.roundings * self.repeats
                error += sum(defects(np.asarray(m, complex)).sum() for m in self.circuit.matrices)
        return float(error) / (self.tol or default_tol())

    def splits_evenly(self, machine: Machine, placement: Configuration) -> bool:
        kinds = {(seat.platform, seat.device.model) for seat in seats_of(machine, placement)}
        return len(kinds) == 1 and (len(placement.devices) * placement.hosts).bit_count() == 1

    def variants(self, machine: Machine, placement: Configuration) -> Iterator[Configuration]:
        seats, ways = seats_of(machine, placement), [False] * self.splits_evenly(machine, placement)
        # Blocks pay only if the devices differ, or if the host must hold the state.
        is_uneven = len({(seat.device.bandwidth, seat.device.load) for seat in seats}) > 1
        room = sum(seat.copies * seat.device.memory for seat in seats)
        spills = real_bytes(placement.precision) * 2.0 ** (self.circuit.qubits + 2) > room
        ways += [True] * bool(not ways or is_uneven or (spills and seats[0].platform == "gpu"))
        for hybrid in ways:
            is_native = _are_native(seats) if hybrid else _is_one_native(seats)
            for fusion in (None,) if is_native or self.circuit.qubits <= 8 else _WIDTHS:
                yield dataclasses.replace(placement, hybrid=hybrid, fusion=fusion)

    def estimate(self, machine: Machine, configuration: Configuration) -> Estimate:
        if self.circuit.qubits > (most := MOST_QUBITS[configuration.precision]):
            raise ValueError(f"{configuration.precision} precision takes at most {most} qubits")
        if configuration.chunk_size is not None:
            raise ValueError("`chunk_size` is for sweeps, not for circuits")
        seats = seats_of(machine, configuration)
        run = self._in_blocks if configuration.hybrid else self._in_equal_parts
        if not configuration.hybrid and _is_one_native(seats):
            run = self._on_gate_kernels
        lowered, found = run(machine, configuration, seats)
        call = Part("host", "call", seats[0].host.overheads.call, "overhead")
        notes = ("It measures on the way, so this is one shot.",) * (lowered.records > 0)
        notes += ("This is from a sample of the gates. `predict` takes all.",) * (self.repeats > 1)
        return found._replace(
            seconds=found.seconds + call.seconds,
            parts=[*found.parts, call],
            memory={name: _MEMORY_MARGIN * size for name, size in found.memory.items()},
            notes=notes,
        )

    def _compiling(self, plan: Plan, seat: Seat) -> float:
        loops = sum(len(steps.kinds) for steps in plan.program.segments)
        return seat.host.overheads.compile_circuit * (1 + loops) / 2

    def _on_gate_kernels(
        self, machine: Machine, configuration: Configuration, seats: list[Seat]
    ) -> tuple[Lowered, Estimate]:
        (seat,), name = seats, configuration.precision
        size = real_bytes(name) * 2.0 ** (self.circuit.qubits + 1)
        with precision(name):
            plan = natively_planned(self.structure, self._is_from_zero, name)
            # The members of a batch take a core each.
            cores = -(-seat.device.cores // self.batch)
            works = gate_kernels.works_of(plan.counts, size, cores)
        elements = len(plan.circuit.condition_of)
        works.append(gate_kernels.placing(elements).times(cores / seat.device.cores))
        works = [work.times(self.batch * self.repeats) for work in works]
        works.append(gate_kernels.fresh_pages(self.batch * size))
        parts = parts_of(works, seat, name, slowdown(seat, seats))
        spare = gate_kernels.spare_bytes(seat.device.cores, int(elements * self.repeats))
        memory = {seat.memory: (1 + self.given_state) * self.batch * size + spare}
        return plan.circuit, Estimate(total(parts), 0.0, parts, memory, {seat.name: 1.0})

    def _in_equal_parts(
        self, machine: Machine, configuration: Configuration, seats: list[Seat]
    ) -> tuple[Lowered, Estimate]:
        count, real = sum(seat.copies for seat in seats), real_bytes(configuration.precision)
        local = self.circuit.qubits - (count.bit_length() - 1)
        if local < least_local(self.circuit):
            raise ValueError(f"{self.circuit.qubits} qubits are too few for {count} devices")
        plan = self._planned(configuration.fusion, local, 1)
        size, states = self.batch * real * 2.0 ** (local + 1), states_needed(plan, None)
        works = [
            passes.allocation(size).times(states),
            passes.copy(size).times(2 + self.given_state),
            passes.last_gather(size, plan.program.last_sources),
        ]
        swaps = Counter[bool]()
        for steps in plan.program.segments:
            own = passes.of_steps(steps, slice(steps.count), plan.program.width, real, self.batch)
            works += [work.times(self.repeats) for work in own]
            for kind in (steps.kinds[code] for code in steps.kind[: steps.count]):
                if kind.name == "exchange":
                    swaps[2 ** kind.sizes[0] >= len(configuration.devices)] += 1

        def on(seat: Seat) -> list[Part]:
            parts = parts_of(works, seat, configuration.precision, slowdown(seat, seats))
            for between_hosts, times in swaps.items():
                link, calls = (
                    machine.network if between_hosts else seat.host.link,
                    times * self.repeats,
                )
                assert link is not None
                name = "network" if between_hosts else "exchange"
                parts.append(_sent(seat, name, link, size / 2, calls))
            return parts

        seconds, parts = side_by_side(list(map(on, seats)))
        memory = Counter[str]()
        for seat in seats:
            memory[seat.memory] += int((states + self.given_state + bool(swaps) / 2) * size)
        shares = {seat.name: 1 / count for seat in seats}
        return plan.circuit, Estimate(
            seconds, self._compiling(plan, seats[0]), parts, dict(memory), shares
        )

    def _in_blocks(
        self, machine: Machine, configuration: Configuration, seats: list[Seat]
    ) -> tuple[Lowered, Estimate]:
        qubits, hosts, name = self.circuit.qubits, configuration.hosts, configuration.precision
        if hosts.bit_count() > 1:
            raise ValueError(f"a state is split over a power of two of hosts, not over {hosts}")
        if self.batch > 1:
            raise ValueError("a `batch` needs devices that are alike and a power of two in number")
        if not all("cpu:0" in seat.host.named() for seat in seats):
            raise ValueError("the machine lists no CPU, whose memory a hybrid run needs")
        rooms = [math.inf if s.platform == "cpu" else 0.9 * s.device.memory for s in seats]
        allowed = range(least_local(self.circuit), 2 + qubits - hosts.bit_length())
        with precision(name):
            local = block_qubits(
                None, qubits, allowed, hosts * len(seats), min(rooms) / BLOCKS_IN_FLIGHT
            )
        plan, real = self._planned(configuration.fusion, local, MOST_SWAPS), real_bytes(name)
        size, blocks = real * 2.0 ** (local + 1), 2 ** (qubits - local)
        fixed = np.resize(configuration.shares, len(seats)) if configuration.shares else None
        seconds, parts, done = 0.0, list[Part](), np.zeros(len(seats))
        stages = list(_stages(plan.program.segments[0], plan.program.width, real, size))
        for number, (works, cuts) in enumerate(stages):
            is_last = number == len(stages) - 1
            # From all zeros, the first stage has work on one block alone.
            busy = 1 / blocks if number == 0 and self._is_from_zero else 1
            each = [
                _on_a_native_block(plan, plan.stages[number], busy, cuts, seat, seats, name)
                if _are_native([seat])
                else _on_a_block(works, cuts, size, seat, seats, name, is_last)
                for seat in seats
            ]
            taken = _dealt(np.array(list(map(total, each))), seats, blocks, fixed)
            by_seat = [[p.times(n) for p in own] for own, n in zip(each, taken, strict=True)]
            if machine.network and hosts > 1:
                leaving = size * (1 - 1 / min(hosts, cuts)) if cuts > 1 else size / 2
                for own, seat, n in zip(by_seat, seats, taken, strict=True):
                    own.append(_sent(seat, "network", machine.network, leaving, n))
            longest, own = side_by_side(by_seat)
            seconds += longest * self.repeats
            parts, done = parts + [p.times(self.repeats) for p in own], done + taken
        state = blocks * size / hosts
        cpu = seats[0]._replace(name="cpu:0", device=seats[0].host.named()["cpu:0"])
        states: float
        if _are_native(seats) and hosts == 1:
            # Two states take turns, and the last is the result.
            written = min(2, len(stages))
            works, states = (
                [gate_kernels.fresh_pages(state).times(written)],
                written + self.given_state,
            )
            states += (
                len(seats) * gate_kernels.spare_bytes(cpu.device.cores, len(plan.rows)) / state
            )
        else:
            states = _STATES_OF_A_HYBRID
            fresh = passes.allocation(state)._replace(footprint=_BEYOND_CACHES)
            works = [fresh.times(states), passes.copy(state)]
        last = parts_of(works, cpu, name, 1)
        seconds, parts = seconds + total(last), parts + last
        done /= done @ [seat.copies for seat in seats]
        memory = {seat.host_memory: states * state for seat in seats}
        for seat, share, room in zip(seats, done, rooms, strict=True):
            if seat.platform == "gpu":
                memory[seat.name] = min(
                    room, (BLOCKS_IN_FLIGHT * BLOCKS_IN_USE + 2 * share * blocks) * size
                )
        shares = {seat.name: float(share) for seat, share in zip(seats, done, strict=True)}
        on_xla = sum(not _are_native([seat]) for seat in seats if seat.number == 0)
        compiling = on_xla * self._compiling(plan, seats[0])
        return plan.circuit, Estimate(seconds, compiling, parts, memory, shares)


def _are_native(seats: list[Seat]) -> bool:
    return may_be_native() and all(seat.platform == "cpu" for seat in seats)


def _is_one_native(seats: list[Seat]) -> bool:
    return _are_native(seats) and sum(seat.copies for seat in seats) == 1


def _sent(seat: Seat, kernel: str, link: Link, size: float, calls: float) -> Part:
    limit = "latency" if link.latency * link.bandwidth > size else "link"
    return Part(seat.name, kernel, calls * link.seconds(size), limit, calls, bytes=calls * size)


def _stages(steps: Steps, width: int, real: int, size: float) -> Iterator[tuple[list[Work], int]]:
    """A block's work in each stage, and the pieces into which it is then cut."""
    first = 0
    for end, code in enumerate(steps.kind[: steps.count + 1]):
        if code < 0 or steps.kinds[code].name in ("exchange", "weigh"):
            works = passes.of_steps(steps, slice(first, end), width, real)
            # It is joined, worked on and cut, each time into a new buffer.
            cold = passes.copy(size)._replace(footprint=_BEYOND_CACHES)
            works += [cold.times(2), passes.allocation(size).times(3)]
            yield works, 1 if code < 0 else 2 ** len(steps.kinds[code].sizes)
            first = end + 1


def _on_a_block(
    works: list[Work],
    cuts: int,
    size: float,
    seat: Seat,
    seats: list[Seat],
    name: Precision,
    is_last: bool,
) -> list[Part]:
    slowed = slowdown(seat, seats)
    parts = parts_of([*works, passes.gather(size).times(is_last)], seat, name, slowed)
    dispatches = _DISPATCHES_A_BLOCK + cuts / 2
    seconds = slowed * dispatches * seat.host.overheads.dispatch
    parts.append(Part(seat.name, "dispatch", seconds, "overhead", dispatches))
    if seat.platform == "gpu" and seat.device.transfer:
        # Pieces may come from anywhere, and go back to the host if they cannot stay.
        parts.append(_sent(seat, "transfer", seat.device.transfer, size / cuts, 2 * cuts))
    return parts


def _on_a_native_block(
    plan: Plan, stage: Stage, busy: float, cuts: int, seat: Seat, seats: list[Seat], name: Precision
) -> list[Part]:
    """The mean over the blocks, of which a share is `busy` with gates."""
    qubits = len(stage.first_order)
    size = real_bytes(name) * 2.0 ** (qubits + 1)
    words = described_part(
        plan.circuit, plan.rows, stage.elements, stage.first_order, stage.last_order
    )
    with precision(name):
        counts = calls.counted(words, qubits, from_zero=False)
        works = gate_kernels.works_of(counts, size, seat.device.cores)
    works = [work.times(busy) for work in (*works, gate_kernels.placing(len(stage.elements)))]
    # Its pieces are joined first, by one core.
    works.append(Work("tile copies", 2 * size, _BEYOND_CACHES, launches=0, calls=seat.device.cores))
    # The gate kernels fill all cores, so two CPU devices gain nothing, whatever XLA's kernels did.
    host = dataclasses.replace(seat.host, overlap=1) if seat.device.native else seat.host
    slowed = slowdown(seat._replace(host=host), seats)
    return parts_of([*works, gate_kernels.handing_out(cuts)], seat, name, slowed)


def _dealt(
    seconds: np.ndarray, seats: list[Seat], blocks: int, shares: np.ndarray | None
) -> np.ndarray:
    """The most blocks that a device of each seat takes, if each goes to who ends it soonest."""
    counts, each = np.array([s.copies for s in seats]), seconds if shares is None else 1 / shares
    taken = np.floor(blocks / (counts / each).sum() / each)
    while taken @ counts < blocks:
        taken[np.argmin((taken + 1) * each)] += 1
    return taken
