"""Run a program's statements while reading it. Loops are unrolled, and what is done is recorded."""

import dataclasses
import functools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jax.typing import ArrayLike
from openqasm3 import ast

from ..._arrays import as_numbers, is_traced
from ..circuit import Operation
from .arithmetic import require_bits
from .decisions import FALSE, TRUE, Condition
from .definitions import Call, Expansion, KnownGates, as_call, defined
from .expressions import Meaning, Register, Scope, Tree, finite_angle, is_integer, refusal
from .parsing import Parsed
from .recording import Applied, Recording, Variable
from .source import MOST_BITS, MOST_NESTING, MOST_OPERATIONS, MOST_QUBITS, RENAMED, Unreadable
from .values import MACHINE_SIZE, Cases, Real, Type, Value, Word, boolean

_UNSUPPORTED = {
    "SubroutineDefinition": "`def`",
    "ExternDeclaration": "`extern`",
    "EndStatement": "`end`",
    "CalibrationGrammarDeclaration": "`defcalgrammar`",
    "CalibrationDefinition": "`defcal`",
    "CalibrationStatement": "`cal`",
    "IODeclaration": "an `output` other than of bits",
}
_MOST_WHILE_TURNS = 10_000
# Once loops have done this much, the rest of their work is extrapolated.
_EVIDENCE = 10_000
# pytket's own names for the intermediate values of conditions, which are no results.
_SCRATCH = "tk_SCRATCH_BIT"
_FEEDBACK_ANGLES = {"measure_ff": 1, "cc_prx": 3}

Target = ast.Identifier | ast.IndexedIdentifier
Step = TypeVar("Step")


@dataclasses.dataclass(slots=True)
class _Loop:
    """`length` is None for a `while`. The variables are set by `break`, and also by `continue`."""

    length: int | None
    start: int
    has_stopped: Variable
    skips_the_rest: Variable
    turn: int = 0


class Interpreter:
    """Holds the registers, variables and gates of one program."""

    def __init__(self, version: int, inputs: Mapping[str, ArrayLike]) -> None:
        self.inputs, self.unused_inputs = inputs, set(inputs)
        self.globals: dict[str, Meaning] = {}
        self.recording = Recording()
        self.arithmetic = self.recording.arithmetic
        self.scope = Scope(ChainMap(self.globals), version, self.recording, fractions=version == 2)
        self.gates, self.expansion = KnownGates(self.scope), Expansion(self.scope)
        self.sizes = {"qubit": 0, "bit": 0}
        self.bit_names: list[str] = []
        self.is_brakets = version == 3  # until it includes a library, which Braket never does
        self._loops: list[_Loop] = []
        self._assignments: dict[int, Tree] = {}  # the last one to each bit
        self._feedback: dict[int, Variable] = {}

    def run(self, given: Tree, scope: Scope) -> None:
        self.recording.decisions.steps = 0
        try:
            if not self._run_quantum(given, scope) and not self._run_block(given, scope):
                self._run_classical(given, scope)
        except (Unreadable, ArithmeticError) as error:
            raise refusal(given, error) from None

    # Qubits

    def _run_quantum(self, given: Tree, scope: Scope) -> bool:
        match node := given.node:
            case ast.QuantumGate(_, ast.Identifier(name)) if (
                name in _FEEDBACK_ANGLES and not self.gates.is_own(name)
            ):
                self._feed_forward(given.at(node), scope)
            case _ if call := as_call(given, self.gates, scope):
                self._call(call, scope)
            case ast.QuantumMeasurementStatement(ast.QuantumMeasurement(operand), target):
                self._measure(given, scope, operand, target)
            case ast.QuantumReset(operand):
                for qubit in self.qubits(given, scope, operand).members:
                    self.recording.charge(1)
                    self.recording.add(Operation("reset", (qubit,)))
            case ast.QuantumBarrier() | ast.DelayInstruction():
                self.recording.charge(len([self.qubits(given, scope, x) for x in node.qubits]))
            case ast.QubitDeclaration(identifier, size):
                self._declare_register(given, scope, "qubit", identifier.name, size)
            case ast.QuantumGateDefinition():
                # One with an annotation, which hides its first word.
                body = list[Tree](map(given.at, node.body))
                self.gates.add(given, defined(given.at(node), body, self.gates, scope))
            case _:
                # Only newer parsers have a class for `nop`.
                return type(node).__name__ == "QuantumNop"
        return True

    def qubits(self, given: Tree, scope: Scope, node: ast.QASMNode) -> Register:
        """A physical qubit is declared by its first use."""
        if (
            isinstance(node, ast.Identifier)
            and node.name[0] == "$"
            and node.name not in self.globals
        ):
            if self.sizes["qubit"] and "$0" not in self.globals:
                raise given.error("declared qubits and physical ones like `$0` cannot be mixed")
            if len(node.name) > 9 or (number := int(node.name[1:])) >= MOST_QUBITS:
                raise given.error(f"a physical qubit is past the limit of {MOST_QUBITS:,} qubits")
            self.sizes["qubit"] = max(self.sizes["qubit"], number + 1)
            self.globals["$0"] = Register("qubit", (0,), single=True)
            self.globals[node.name] = Register("qubit", (number,), single=True)
        return scope.register(given.at(node), "qubit")

    def _is_brakets_formula(self, call: Call, scope: Scope) -> bool:
        """Braket prints (θ + 1)/2 as `theta/2 + 1/2`, with inputs and no integer variable."""
        if not self.is_brakets or not self.inputs:
            return False
        names = set(re.findall(r"\w+", call.given.source.text))
        has_an_integer = any(is_integer(scope.names.get(name)) for name in names)
        return not has_an_integer and not names.isdisjoint(self.inputs)

    def _call(self, call: Call, scope: Scope) -> None:
        if self._is_brakets_formula(call, scope):
            scope = scope._replace(fractions=True)
        values = list(map(scope.value, call.arguments))
        if not any(isinstance(value, Word | Cases) for value in values):
            self._apply(call, scope, list(map(finite_angle, values)))
            return
        # An angle that depends on measurements makes one conditional gate for each of its values.
        for condition, numbers in self.arithmetic.cases(values):
            for _ in self._only_if(scope, condition):
                self._apply(call, scope, list(map(finite_angle, numbers)))

    def _apply(self, call: Call, scope: Scope, angles: list[Real]) -> None:
        """To each member in turn of the operands that are registers."""
        given, name = call.given, call.gate.name
        operands = [self.qubits(given, scope, node) for node in call.operands]
        operands = operands[: call.gate.qubits + len(call.controls)]
        sizes = {len(operand.members) for operand in operands if not operand.single}
        if len(sizes) > 1:
            raise given.error(f"the registers of `{name}` differ in size: {sorted(sizes)}")
        count = sizes.pop() if sizes else 1
        self.recording.charge(count * call.size)
        for i in range(count):
            qubits = tuple(operand.members[0 if operand.single else i] for operand in operands)
            if len(set(qubits)) < len(qubits):
                raise given.error(f"`{name}` is given the same qubit twice")
            operations = functools.partial(self.expansion.of, call, angles, qubits)
            self.recording.add(Applied(operations, call.is_involution))

    def _measure(self, given: Tree, scope: Scope, source: Target, target: Target | None) -> None:
        qubits = self.qubits(given, scope, source).members
        if target is not None and not isinstance(self._meaning(scope, target), Variable):
            bits = scope.register(given.at(target), "bit").members
            if len(bits) != len(qubits):
                raise given.error(f"{len(qubits)} qubits are measured into {len(bits)} bits")
            for qubit, bit in zip(qubits, bits, strict=True):
                self.recording.measure(qubit, bit)
            return
        outcomes = Word("bit", tuple(self.recording.measure(qubit, None) for qubit in qubits))
        if target is not None:
            to = self._type_of(given, scope, target)
            if (size := 1 if to.kind == "bool" else to.size or len(qubits)) != len(qubits):
                raise given.error(f"{len(qubits)} qubits are measured into {size} bits")
            self._store(given, scope, target, self.arithmetic.cast(outcomes, to))

    def _feed_forward(self, given: Parsed[ast.QuantumGate], scope: Scope) -> None:
        """Braket's `measure_ff(key)`, and `cc_prx(θ, φ, key)`, a `prx` if that outcome was 1."""
        node, name = given.node, given.node.name.name
        if len(node.arguments) != _FEEDBACK_ANGLES[name] or len(node.qubits) != 1 or node.modifiers:
            raise given.error(f"`{name}` takes {_FEEDBACK_ANGLES[name]} parameters and one qubit")
        key = scope.integer(given.at(node.arguments[-1]))
        if name == "measure_ff":
            flag = self._feedback.setdefault(key, _flag())
            for qubit in self.qubits(given, scope, node.qubits[0]).members:
                self.recording.assign(flag, boolean(self.recording.measure(qubit, None)))
            return
        if key not in self._feedback:
            raise given.error(f"no `measure_ff` before this has the key {key}")
        gate = ast.QuantumGate([], ast.Identifier("prx"), node.arguments[:2], node.qubits)
        for _ in self._only_if(scope, self.arithmetic.truth(self._feedback[key].value)):
            self.run(given.at(gate), scope)

    # Branches and loops

    def _run_block(self, given: Tree, scope: Scope) -> bool:
        match node := given.node:
            case ast.BranchingStatement(condition, then, otherwise):
                self._choose(given, scope, [(scope.test(given.at(condition)), then)], otherwise)
            case ast.SwitchStatement():
                self._switch(given.at(node), scope)
            case ast.ForInLoop():
                count, values = self._values_of_a_loop(given.at(node), scope)
                turns = (dict[str, Meaning]({node.identifier.name: value}) for value in values)
                self._repeat(given, scope, node.block, turns, count)
            case ast.WhileLoop(condition, body):
                self._repeat(given, scope, body, self._while(given.at(condition), scope), None)
            case ast.BreakStatement() | ast.ContinueStatement():
                self.recording.assign(self._loops[-1].skips_the_rest, boolean(TRUE))
                if isinstance(node, ast.BreakStatement):
                    self.recording.assign(self._loops[-1].has_stopped, boolean(TRUE))
            case ast.Box():
                self._block(given, scope, node.body, {})
            case ast.CompoundStatement():
                self._block(given, scope, node.statements, {})
            case _:
                return False
        return True

    def _only_if(self, scope: Scope, condition: Condition) -> Iterator[None]:
        """Yields once, inside a branch if it needs one, unless the condition cannot hold."""
        if (condition := scope.decided(condition)) == TRUE:
            yield
        elif condition != FALSE:
            self.recording.begin(condition)
            yield
            self.recording.end()

    def _unless(self, scope: Scope, flag: Variable, steps: Iterable[Step]) -> Iterator[Step]:
        """The steps until the flag is set. If outcomes decide that, the rest is in a branch."""
        opened = 0
        for step in steps:
            yield step
            if (is_set := scope.decided(self.arithmetic.truth(flag.value))) == TRUE:
                break
            if is_set != FALSE:
                self.recording.begin(is_set ^ 1)
                self.recording.assign(flag, boolean(FALSE))
                opened += 1
        for _ in range(opened):
            self.recording.end()

    def _block(
        self, given: Tree, scope: Scope, nodes: Sequence[ast.Statement], names: dict[str, Meaning]
    ) -> None:
        inner = scope.within(names)
        if len(inner.names.maps) > 1 + MOST_NESTING:
            raise given.error(f"blocks are nested past the limit of {MOST_NESTING}")
        self.recording.charge(1)
        may_skip = self._loops and len(nodes) > 1
        for node in (
            self._unless(scope, self._loops[-1].skips_the_rest, nodes) if may_skip else nodes
        ):
            self.run(given.at(node), inner)

    def _choose(
        self,
        given: Tree,
        scope: Scope,
        options: Sequence[tuple[Condition, Sequence[ast.Statement]]],
        default: Sequence[ast.Statement],
    ) -> None:
        """Run the first block whose condition holds, or else the `default`."""
        opened = 0
        for condition, body in options:
            if (condition := scope.decided(condition)) == TRUE:
                default = body
                break
            if condition != FALSE:
                self.recording.begin(condition)
                self._block(given, scope, body, {})
                self.recording.otherwise()
                opened += 1
        if default:
            self._block(given, scope, default, {})
        for _ in range(opened):
            self.recording.end()

    def _switch(self, given: Parsed[ast.SwitchStatement], scope: Scope) -> None:
        node, arithmetic = given.node, self.arithmetic
        labels = [[scope.integer(given.at(x)) for x in values] for values, _ in node.cases]
        if len(set().union(*labels)) < sum(map(len, labels)):
            raise given.error("a value comes twice among the cases of this `switch`")

        def conditions(target: Value) -> list[Condition]:
            word = require_bits(target, "a `switch`")
            tests = ([arithmetic.binary("==", word, label) for label in own] for own in labels)
            return [arithmetic.decisions.any_of(map(arithmetic.truth, own)) for own in tests]

        bodies = (body.statements for _, body in node.cases)
        options = list(
            zip(scope.unambiguous(given.at(node.target), conditions), bodies, strict=True)
        )
        self._choose(given, scope, options, node.default.statements if node.default else [])

    def _values_of_a_loop(
        self, given: Parsed[ast.ForInLoop], scope: Scope
    ) -> tuple[int, Iterable[Value]]:
        to, over = scope.type(given.at(given.node.type)), given.node.set_declaration
        values: Sequence[Value]
        if isinstance(over, ast.RangeDefinition):
            values = scope.integers(given.at(over))
        elif isinstance(over, ast.DiscreteSet):
            values = [scope.converted(given.at(x), to, exact=True) for x in over.values]
        else:
            word = scope.evaluated(given.at(over), lambda x: require_bits(x, "`for`"), whole=True)
            if word.kind != "bit":
                raise given.error("a `for` needs a range with both its ends, a set, or bits")
            values = list(map(boolean, word.bits))
        count = len(values[: 2**62])
        if isinstance(values, range) and to.kind in ("int", "uint") and not to.size:
            return count, values
        return count, (_constant(scope.fitted(value, to)) for value in values)

    def _while(self, condition: Tree, scope: Scope) -> Iterator[dict[str, Meaning]]:
        for _ in range(_MOST_WHILE_TURNS + 1):
            if (holds := scope.test(condition)) == FALSE:
                return
            if holds != TRUE:
                raise condition.error(
                    "a `while` on measured bits is not supported, since a circuit has a fixed "
                    "length. Bound it, as a `for` with an `if` or a `break`"
                )
            yield {}
        raise condition.error(f"this `while` is past the limit of {_MOST_WHILE_TURNS:,} turns")

    def _repeat(
        self,
        given: Tree,
        scope: Scope,
        body: Sequence[ast.Statement],
        turns: Iterable[dict[str, Meaning]],
        count: int | None,
    ) -> None:
        self._loops.append(loop := _Loop(count, self.recording.work, _flag(), _flag()))
        for names in self._unless(scope, loop.has_stopped, turns):
            loop.skips_the_rest.value = boolean(FALSE)
            self._block(given, scope, body, names)
            loop.turn += 1
            self._foresee(given)
        self._loops.pop()

    def _foresee(self, given: Tree) -> None:
        """Refuse loops that will pass the limit at their rate so far, before they have."""
        start = self._loops[0].start
        if (work := self.recording.work - start) < _EVIDENCE:
            return
        done, share = 0.0, 1.0
        for loop in self._loops:
            share /= loop.length or loop.turn + 1
            done += share * loop.turn
        if work > done * (MOST_OPERATIONS - start):
            raise given.error(
                f"at the rate of their turns so far, these loops expand past the limit of "
                f"{MOST_OPERATIONS:,} operations"
            )

    # Declarations and assignments

    def _run_classical(self, given: Tree, scope: Scope) -> None:
        match node := given.node:
            case ast.ClassicalDeclaration() | ast.ConstantDeclaration() if isinstance(
                node.type, ast.DurationType | ast.StretchType
            ):
                self._name(given, scope, node.identifier.name, None)
            case ast.ClassicalDeclaration():
                self._declare(given.at(node), scope)
            case ast.ConstantDeclaration(kind, identifier, expression):
                value = scope.converted(
                    given.at(expression), scope.type(given.at(kind)), exact=True
                )
                self._name(given, scope, identifier.name, _constant(value))
            case ast.IODeclaration(ast.IOKeyword.output, ast.BitType(size), identifier):
                self._declare_register(given, scope, "bit", identifier.name, size)
            case ast.IODeclaration(ast.IOKeyword.input, kind, identifier):
                to = scope.type(given.at(kind))
                value = scope.fitted(self._input(given, identifier.name), to)
                self._name(given, scope, identifier.name, Variable(to, value))
            case ast.AliasStatement(identifier, members):
                self._name(given, scope, identifier.name, scope.register(given.at(members), None))
            case ast.ClassicalAssignment():
                self._assign(given.at(node), scope)
            case _:
                what = _UNSUPPORTED.get(type(node).__name__, "this kind of statement")
                raise given.error(f"{what} is not supported")

    def _name(self, given: Tree, scope: Scope, name: str, meaning: Meaning) -> None:
        if name in scope.names.maps[0]:
            raise given.error(f"`{name}` is declared twice")
        scope.names[name] = meaning

    def _declare_register(
        self, given: Tree, scope: Scope, kind: str, name: str, size: ast.Expression | None
    ) -> None:
        if scope is not self.scope:
            raise given.error(f"the register `{name}` must be declared outside all blocks")
        if kind == "qubit" and "$0" in self.globals:
            raise given.error("declared qubits and physical ones like `$0` cannot be mixed")
        count, first = 1 if size is None else scope.integer(given.at(size)), self.sizes[kind]
        most = MOST_QUBITS if kind == "qubit" else MOST_BITS
        if not 0 <= count <= most - first:
            raise given.error(
                f"`{name}` is of negative size, or past the limit of {most:,} {kind}s"
            )
        self.sizes[kind] += count
        self._name(given, scope, name, Register(kind, tuple(range(first, first + count)), not size))
        if kind == "bit":
            shown = name.replace(RENAMED, "")
            self.bit_names += [f"{shown}[{i}]" for i in range(count)] if size else [shown]

    def _declare(self, given: Parsed[ast.ClassicalDeclaration], scope: Scope) -> None:
        """Bits outside all blocks are the circuit's. All else is a variable, and starts at 0."""
        kind, target, start = given.node.type, given.node.identifier, given.node.init_expression
        value = None
        if isinstance(start, ast.Expression):
            value = scope.converted(given.at(start), scope.type(given.at(kind)), exact=True)
        if isinstance(kind, ast.BitType) and scope is self.scope and _SCRATCH not in target.name:
            self._declare_register(given, scope, "bit", target.name, kind.size)
            if value is not None:
                self._store(given, scope, target, value)
        else:
            to = scope.type(given.at(kind))
            value = self.arithmetic.cast(0, to) if value is None else value
            self._name(given, scope, target.name, Variable(to, value))
        if isinstance(start, ast.QuantumMeasurement):
            self._measure(given, scope, start.qubit, target)
        elif start is not None and not isinstance(start, ast.Expression):
            raise given.error("a variable can only start as an expression or a `measure`")

    def _input(self, given: Tree, name: str) -> Value:
        if name not in self.inputs:
            raise given.error(f"the input `{name}` has no value. Give it in `inputs`, or `--input`")
        self.unused_inputs.discard(name)
        if isinstance(whole := self.inputs[name], int | np.integer):
            return int(whole)  # A float would lose the low bits of a long one.
        value = as_numbers(self.inputs[name], f"inputs[{name!r}]", real=True, ndim=0)
        return value if is_traced(value) else finite_angle(float(value))

    def _meaning(self, scope: Scope, target: Target) -> Meaning:
        return scope.names.get(_name_of(target))

    def _places(self, given: Tree, scope: Scope, target: ast.IndexedIdentifier) -> Sequence[int]:
        """Of the bits of a variable that are assigned."""
        name, variable = _name_of(target), self._meaning(scope, target)
        assert isinstance(variable, Variable)
        if variable.type.kind in ("float", "complex", "bool") or len(target.indices) != 1:
            raise given.error(f"`{name}` has no such index")
        return scope.places(given, name, variable.type.size or MACHINE_SIZE, target.indices[0])[0]

    def _type_of(self, given: Tree, scope: Scope, target: Target) -> Type:
        meaning = self._meaning(scope, target)
        if isinstance(meaning, Variable):
            if isinstance(target, ast.Identifier):
                return meaning.type
            count = len(self._places(given, scope, target))
            return Type("bit", count) if count > 1 else Type("bool")
        if meaning is not None and not isinstance(meaning, Register):
            raise given.error(f"`{_name_of(target)}` is constant, and cannot be assigned")
        register = scope.register(given.at(target), "bit")
        return Type("bool") if register.single else Type("bit", len(register.members))

    def _assign(self, given: Parsed[ast.ClassicalAssignment], scope: Scope) -> None:
        target, expression, symbol = given.node.lvalue, given.node.rvalue, given.node.op.name[:-1]
        if _name_of(target) in scope.names and self._meaning(scope, target) is None:
            return  # a duration
        if symbol:
            operator = ast.BinaryOperator[symbol]
            expression = ast.BinaryExpression(operator, target, expression)  # type: ignore[arg-type]
            expression.span = given.node.span
        to = self._type_of(given, scope, target)
        # pytket keeps the lowest bit of what goes into a single one.
        to = Type("bit", 1) if scope.version == 2 and to.kind == "bool" else to
        self.recording.charge(1)
        self._store(given, scope, target, scope.converted(given.at(expression), to))

    def _store(self, given: Tree, scope: Scope, target: Target, value: Value) -> None:
        """Of the target's type."""
        variable = self._meaning(scope, target)
        if isinstance(variable, Variable) and isinstance(target, ast.Identifier):
            self.recording.assign(variable, value)
            return
        new = self.arithmetic.settled(require_bits(value, "an assignment to bits")).bits
        if isinstance(variable, Variable) and isinstance(target, ast.IndexedIdentifier):
            size = variable.type.size or MACHINE_SIZE
            bits = list(require_bits(variable.value, "an index").resized(size))
            for place, bit in zip(self._places(given, scope, target), new, strict=True):
                bits[place] = bit
            word = Word("bit", tuple(bits))
            self.recording.assign(variable, self.arithmetic.cast(word, variable.type))
            return
        for place, bit in zip(scope.register(given.at(target), "bit").members, new, strict=False):
            self.recording.store(place, bit)
            self._assignments[place] = given

    def write_out_computed_bits(self) -> None:
        """A circuit sets a bit only by measuring, so these need one more qubit."""
        bits, spare = self.recording.computed_bits(), self.sizes["qubit"]
        self.sizes["qubit"] += bool(bits)
        for bit in bits:
            self.recording.decisions.steps = 0
            try:
                self.recording.write_out(bit, spare)
            except Unreadable as error:
                raise refusal(self._assignments[bit], error) from None


def _flag() -> Variable:
    return Variable(Type("bool"), boolean(FALSE))


def _name_of(target: Target) -> str:
    return target.name if isinstance(target, ast.Identifier) else target.name.name


def _constant(value: Value) -> Value:
    return dataclasses.replace(value, constant=True) if isinstance(value, Word) else value
