"""What a program does, recorded as gates and measurements under tests of bits.

A `Circuit` cannot compute with bits. It can only measure into one, and ask whether some have given
values. So every variable is followed as a function of the outcomes so far, through both arms of
each branch, and a condition becomes a chain of such tests, one for each path of its diagram.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..circuit import Operation
from .arithmetic import Arithmetic
from .decisions import FALSE, TRUE, Condition
from .source import MOST_OPERATIONS, MOST_TESTS, Unreadable
from .values import Type, Value, Word


@dataclass(eq=False, slots=True)
class Variable:
    type: Type
    value: Value
    is_assigned: bool = False


@dataclass(eq=False, slots=True)
class Measurement:
    """Repeating a measurement repeats its outcome, so it can go to several `bits`, or to none.

    Those that follow the declared ones are numbered −1, −2, ... until the end of the program.
    """

    qubit: int
    bits: list[int]


@dataclass(eq=False, slots=True)
class _Outcome:
    """What `bit` holds after the last of some measurements that ran. `copy` keeps it for good."""

    bit: int | None
    sources: "tuple[Measurement | _Outcome, ...]"
    copy: int | None = None


class _Bit(NamedTuple):
    """Its value in the program, and the outcome that it holds in the circuit."""

    value: Condition
    held: Condition


class Applied(NamedTuple):
    """A gate, which `operations` expands when the size of the whole circuit is known."""

    operations: Callable[[], list[Operation]]
    is_involution: bool = False


class _Branch(NamedTuple):
    """`matched` runs at the first of the tests that holds, and `unmatched` if none does."""

    tests: list[Operation]
    matched: "list[Item]"
    unmatched: "list[Item]"


Item: TypeAlias = Operation | Applied | Measurement | _Branch


@dataclass(slots=True)
class _Arm:
    """One arm of a branch, with what it has changed: the old values, and at its end the new."""

    start: int
    items: list[Item] = field(default_factory=list)
    bits: dict[int, _Bit] = field(default_factory=dict)
    variables: dict[Variable, Value] = field(default_factory=dict)
    size: int = 0


@dataclass(slots=True)
class _OpenBranch:
    condition: Condition
    outer_path: Condition
    outer: _Arm
    then: _Arm | None = None


class Recording:
    """`work` counts operations and turns of loops, for the limit on both."""

    def __init__(self) -> None:
        self.arithmetic = Arithmetic()
        self.decisions = self.arithmetic.decisions
        self.work = self.extra_bits = 0
        self._arm = _Arm(0)
        self._open: list[_OpenBranch] = []
        self._bits: dict[int, _Bit] = {}
        self._outcomes: dict[Condition, _Outcome] = {}
        self._measurements: list[Measurement] = []

    def charge(self, work: int) -> None:
        self.work += work
        if self.work > MOST_OPERATIONS:
            raise Unreadable(
                f"the circuit expands past the limit of {MOST_OPERATIONS:,} operations"
            )

    def add(self, item: Item) -> None:
        self._arm.items.append(item)

    def _new_outcome(self, bit: int | None, *sources: Measurement | _Outcome) -> Condition:
        outcome = self.decisions.new_outcome()
        self._outcomes[outcome] = _Outcome(bit, sources)
        return outcome

    def _bit(self, bit: int) -> _Bit:
        if bit not in self._bits:
            start = self._new_outcome(bit)
            self.arithmetic.unmeasured.add(start)
            self._bits[bit] = _Bit(start, start)
        return self._bits[bit]

    def _change(self, bit: int, state: _Bit) -> None:
        if self._open:
            self._arm.bits.setdefault(bit, self._bit(bit))
        self._bits[bit] = state

    def read(self, bit: int) -> Condition:
        return self._bit(bit).value

    def store(self, bit: int, value: Condition) -> None:
        held = self._bit(bit).held
        is_unchanged = value == FALSE and held in self.arithmetic.unmeasured
        self._change(bit, _Bit(held if is_unchanged else value, held))

    def assign(self, variable: Variable, value: Value) -> None:
        if self._open:
            self._arm.variables.setdefault(variable, variable.value)
        variable.value, variable.is_assigned = value, True

    def measure(self, qubit: int, bit: int | None) -> Condition:
        """The outcome, which goes to one of the declared bits, or to none."""
        self.charge(1)
        self.add(measurement := Measurement(qubit, [] if bit is None else [bit]))
        self._measurements.append(measurement)
        outcome = self._new_outcome(bit, measurement)
        if bit is not None:
            self._change(bit, _Bit(outcome, outcome))
        return outcome

    def begin(self, condition: Condition) -> None:
        """Open a branch. Its condition and the opposite must both be possible."""
        if len(self._open) >= MOST_TESTS:
            raise Unreadable(
                f"conditions on measurements are nested past the limit of {MOST_TESTS:,}, as in a "
                "loop that only a measurement ends"
            )
        self._open.append(_OpenBranch(condition, self.arithmetic.path, self._arm))
        self._enter(condition)

    def _enter(self, condition: Condition) -> None:
        self.arithmetic.path = self.decisions.both(self._open[-1].outer_path, condition)
        self._arm = _Arm(self.work)

    def _leave(self) -> _Arm:
        """Undo the arm's changes, and keep them in it."""
        arm, arm.size = self._arm, self.work - self._arm.start
        for bit, old in arm.bits.items():
            arm.bits[bit], self._bits[bit] = self._bits[bit], old
        for variable, value in arm.variables.items():
            arm.variables[variable], variable.value = variable.value, value
        return arm

    def otherwise(self) -> None:
        branch = self._open[-1]
        branch.then = self._leave()
        self._enter(branch.condition ^ 1)

    def end(self) -> None:
        if self._open[-1].then is None:
            self.otherwise()
        other, branch = self._leave(), self._open.pop()
        condition, then = branch.condition, branch.then or other
        self._arm, self.arithmetic.path = branch.outer, branch.outer_path
        self._add_branch(condition, then, other)
        for bit in then.bits | other.bits:
            states = (arm.bits.get(bit, self._bits[bit]) for arm in (then, other))
            self._change(bit, self._merged(bit, condition, *states))
        for variable in then.variables | other.variables:
            a, b = (arm.variables.get(variable, variable.value) for arm in (then, other))
            merged = self.arithmetic.joined([(condition, a), (condition ^ 1, b)])
            self.assign(variable, self.arithmetic.cast(merged, variable.type))

    def _merged(self, bit: int, condition: Condition, a: _Bit, b: _Bit) -> _Bit:
        # What a bit holds after measurements in a branch counts as a new outcome. A later test
        # then asks that one bit, and not which way the branch went.
        held = a.held
        if a.held != b.held:
            held = self._new_outcome(bit, self._outcomes[a.held], self._outcomes[b.held])
        values = tuple(held if state.value == state.held else state.value for state in (a, b))
        if values[0] != values[1]:
            values = self.arithmetic.settled(Word("bit", values)).bits
        return _Bit(self.decisions.choice(condition, *values), held)

    def _add_branch(self, condition: Condition, then: _Arm, other: _Arm) -> None:
        match then.items, other.items:
            case [], []:
                return
            case [Applied(is_involution=True)], []:
                # A gate that undoes itself, under a parity, is applied once for each bit that is
                # 1. Pauli corrections are like this, and would otherwise take 2ⁿ⁻¹ tests.
                for term in self.decisions.parity_terms(condition):
                    self._add_chain(term, then, other)
            case _:
                self._add_chain(condition, then, other)

    def _add_chain(self, condition: Condition, then: _Arm, other: _Arm) -> None:
        """Test the ways for the condition to hold, or those for it to fail if that is shorter.

        All tests on the way to a body precede it, so it may overwrite the bits that they read.
        """
        holds, fails = (self.decisions.path_count(x) for x in (condition, condition ^ 1))
        if min(holds, fails) > MOST_TESTS:
            raise Unreadable(
                f"this condition depends on too many measured bits: it is past the limit of "
                f"{MOST_TESTS:,} tests"
            )
        # The matched body is repeated for each test.
        size_if_holds, size_if_fails = (holds - 1) * (1 + then.size), (fails - 1) * (1 + other.size)
        by_failing = holds > MOST_TESTS or (fails <= MOST_TESTS and size_if_fails < size_if_holds)
        self.charge(size_if_fails if by_failing else size_if_holds)
        tests = list(map(self._test, self.decisions.paths(condition ^ by_failing)))
        if by_failing:
            # `if (not a) { if (not b) then; else other; } else other;`
            negated = [test._replace(inverse=True) for test in tests]
            self.add(_Branch(negated, other.items, then.items))
        else:
            self.add(_Branch(tests, then.items, other.items))

    def _test(self, path: dict[Condition, int]) -> Operation:
        pairs = sorted((self._place(outcome), value) for outcome, value in path.items())
        bits, values = zip(*pairs, strict=True)
        return Operation("if", bits=bits, values=values)

    def _place(self, outcome: Condition) -> int:
        """A bit that holds it now. If its own was overwritten, its measurements fill another."""
        found = self._outcomes[outcome]
        if found.bit is not None and self._bits[found.bit].held == outcome:
            return found.bit
        if found.copy is None:
            found.copy = self._extra_bit()
            waiting: list[Measurement | _Outcome] = [found]
            seen = set(waiting)
            while waiting:
                self.charge(1)
                if isinstance(source := waiting.pop(), Measurement):
                    source.bits.append(found.copy)
                else:
                    waiting += set(source.sources) - seen
                    seen.update(source.sources)
        return found.copy

    def _extra_bit(self) -> int:
        self.extra_bits += 1
        return -self.extra_bits

    def computed_bits(self) -> list[int]:
        """Those that do not hold their value, with the ones that hold no outcome first."""
        bits = [bit for bit, state in self._bits.items() if state.value != state.held]
        return sorted(bits, key=lambda bit: self._bits[bit].held not in self.arithmetic.unmeasured)

    def write_out(self, bit: int, qubit: int) -> None:
        """Put a computed value in its bit, by measuring a spare qubit, which is left in 0."""
        flip = Applied(lambda: [Operation("x", (qubit,))], is_involution=True)

        def flip_if(condition: Condition) -> None:
            if condition == TRUE:
                self.add(flip)
            elif condition != FALSE:
                self._add_branch(condition, _Arm(0, [flip], size=1), _Arm(0))

        flip_if(self.read(bit))
        flip_if(self.measure(qubit, bit))

    def operations(self, declared_bits: int) -> list[Operation]:
        """The whole circuit, with its gates expanded."""
        operations = list(_flattened(self._arm.items))
        if not all(measurement.bits for measurement in self._measurements):
            is_stored = any(m.bits and max(m.bits) >= 0 for m in self._measurements)
            operations = _with_borrowed_bits(operations) if is_stored else operations
            for place, operation in enumerate(operations):
                if operation.name == "measure" and not operation.bits:
                    operations[place] = operation._replace(bits=(self._extra_bit(),))
        if not self.extra_bits:
            return operations
        return [
            op._replace(bits=tuple(b if b >= 0 else declared_bits + ~b for b in op.bits))
            for op in operations
        ]


_ELSE, _END = Operation("else"), Operation("end")


def _chain(branch: _Branch) -> Iterator[Item]:
    tests, matched, unmatched = branch
    if tests[0].inverse:
        yield from (*tests, *unmatched)
        for _ in tests:
            yield from (_ELSE, *matched, _END) if matched else (_END,)
        return
    for test in tests:
        yield from (test, *matched)
        if unmatched or test is not tests[-1]:
            yield _ELSE
    yield from (*unmatched, *[_END] * len(tests))


def _flattened(items: list[Item]) -> Iterator[Operation]:
    # With a stack of its own, since branches nest more deeply than Python's calls.
    waiting = [iter(items)]
    while waiting:
        item = next(waiting[-1], None)
        if isinstance(item, Applied):
            yield from item.operations()
        elif isinstance(item, Operation):
            yield item
        elif isinstance(item, Measurement):
            for place in range(len(item.bits) or 1):
                yield Operation("measure", (item.qubit,), bits=tuple(item.bits[place : place + 1]))
        elif item is None:
            waiting.pop()
        else:
            waiting.append(_chain(item))


def _with_borrowed_bits(operations: list[Operation]) -> list[Operation]:
    """Give a measurement that is stored nowhere a bit that is overwritten before it is read.

    It is left out if nothing later acts on its qubit, since it then changes no other outcome.
    """
    kept: list[Operation] = []
    free: set[int] = set()
    used: set[int] = set()
    depth = 0
    for operation in reversed(operations):
        depth += (operation.name == "end") - (operation.name == "if")
        if operation.name == "if":
            free.difference_update(operation.bits)
        elif operation.name == "measure" and operation.bits:
            free.update(() if depth else operation.bits)
        elif operation.name == "measure" and operation.qubits[0] not in used:
            continue
        elif operation.name == "measure" and free:
            operation = operation._replace(bits=(max(free),))
        used.update(operation.all_qubits)
        kept.append(operation)
    return kept[::-1]
