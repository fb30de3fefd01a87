"""Work through a program's statements. Gates are expanded last, once their number is known."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openqasm3 import ast

from ..._arrays import as_numbers, is_traced
from ..circuit import Circuit, Gates, Operation
from .definitions import Call, Definition, Expansion, as_call, defined, standard_definitions
from .expressions import Register, Scope
from .parsing import Parsed, parsed
from .source import (
    MOST_BITS,
    MOST_CHARACTERS,
    MOST_NESTING,
    MOST_OPERATIONS,
    MOST_QUBITS,
    RENAMED,
    Text,
    read_file,
    statements,
    without_comments,
)

_LIBRARIES = ("qelib1.inc", "stdgates.inc")
_MOST_INCLUDES = 1000
_FIRST_WORD = re.compile(r"\w*")
_ONLY_IN_VERSION_3 = re.compile(r"stdgates\.inc|\$\d|(?:^|;)[ \t]*(?:qu)?bit[\s\[]", re.MULTILINE)
_UNSUPPORTED = {
    "WhileLoop": "`while`",
    "SwitchStatement": "`switch`",
    "SubroutineDefinition": "`def`",
    "ExternDeclaration": "`extern`",
    "ClassicalAssignment": "an assignment other than of a measurement",
    "ClassicalDeclaration": "a variable that is neither `bit` nor `const`",
    "Pragma": "`pragma`",
    "BreakStatement": "`break`",
    "ContinueStatement": "`continue`",
    "EndStatement": "`end`",
    "CalibrationDefinition": "`defcal`",
    "CalibrationStatement": "`cal`",
}


class Interpreter:
    def __init__(self, folder: Path | None, inputs: Mapping[str, Any]) -> None:
        self.folder, self.inputs, self.unused = folder, inputs, set(inputs)
        self.globals: dict[str, Any] = {}
        self.scope = Scope(ChainMap(self.globals), 2)
        self.gates, self.own_gates = standard_definitions(), set[str]()
        self.sizes = {"qubit": 0, "bit": 0}
        self.bit_names: list[str] = []
        self.items: list[Operation | tuple[Call, list[Any], tuple[int, ...]]] = []
        self.work = self.included = self.includes = 0
        self.open_files: list[Path] = []

    def circuit(self, source: Text) -> Circuit:
        header = re.match(r"\s*OPENQASM\s+([^;\s]{1,20})\s*;", source.text)
        if header and not re.fullmatch(r"2(\.0)?|3(\.[01])?", header[1]):
            raise source.error(f"OpenQASM {header[1]} is not known, only 2 and 3", header.end())
        version = int(header[1][0]) if header else 2 + bool(_ONLY_IN_VERSION_3.search(source.text))
        self.scope = Scope(ChainMap(self.globals), version)
        self.read(source.between(header.end(), None) if header else source)
        if not self.sizes["qubit"]:
            raise source.error("the program declares no qubits")
        if self.unused:
            raise ValueError(
                f"`inputs` has {sorted(self.unused)}, which the program does not declare"
            )
        expansion = Expansion(self.scope)
        for item in self.items:
            if isinstance(item, Operation):
                expansion.operations.append(item)
            else:
                expansion.add(*item)
        gates = Gates(expansion.operations, [as_numbers(expansion.angles, "angles", real=True)])
        return Circuit(self.sizes["qubit"], gates, bits=self.sizes["bit"])

    def read(self, source: Text) -> None:
        for statement in statements(source):
            word = _FIRST_WORD.match(statement.text)[0]  # type: ignore[index]
            if word == "OPENQASM":
                raise statement.error("a header is like `OPENQASM 3.0;`, with its `;`, and first")
            if word == "include":
                self.include(statement)
            elif word == "gate" or (word == "opaque" and self.scope.version == 2):
                self.define(statement)
            elif statement.text != ";":
                # PennyLane writes a global phase in version 2 as well.
                is_phase = word == "gphase" and word + RENAMED not in self.gates
                for given in parsed(statement, 3 if is_phase else self.scope.version):
                    self.run(given, self.scope)

    def include(self, statement: Text) -> None:
        match = re.fullmatch(r"""include\s*(["'])([^"'\n\0]{1,255})\1\s*;""", statement.text)
        if match is None:
            raise statement.error('`include` takes a name in quotes, like "qelib1.inc", and a `;`')
        if (name := match[2]) in _LIBRARIES:
            return
        if self.folder is None:
            raise statement.error(
                f"`{name}` is not one of {' and '.join(_LIBRARIES)}. To include files beside a "
                "circuit, read it with `load_qasm`"
            )
        try:
            path = (self.folder / name).resolve()
            if not path.is_relative_to(self.folder.resolve()) or not path.is_file():
                raise statement.error(f"there is no file `{name}` in the circuit's folder")
            text = read_file(path)
        except (OSError, RuntimeError, UnicodeError) as error:
            raise statement.error(f"`{name}` cannot be read: {error}") from None
        if path in self.open_files:
            raise statement.error(f"`{name}` includes itself")
        self.included, self.includes = self.included + len(text), self.includes + 1
        too_many = self.includes > _MOST_INCLUDES or len(self.open_files) >= MOST_NESTING
        if too_many or self.included > MOST_CHARACTERS:
            raise statement.error(
                f"included files are past the limit of {_MOST_INCLUDES:,}, of {MOST_NESTING} deep "
                f"or of {MOST_CHARACTERS:,} characters"
            )
        self.open_files.append(path)
        self.read(without_comments(text, name))
        self.open_files.pop()

    def define(self, statement: Text) -> None:
        text, version = statement.text, self.scope.version
        opaque, brace = text.startswith("opaque"), text.find("{")
        if opaque != (brace < 0) or text[-1] != "};"[opaque]:
            raise statement.error("a `gate` has a body in braces, and an `opaque` one has none")
        signature = f"gate{text[6:-1]}{{}}" if opaque else text[:brace] + "{}"
        head, *rest = parsed(statement._replace(text=signature), version)
        if rest or not isinstance(head.node, ast.QuantumGateDefinition):
            raise statement.error("this is no definition of a gate")
        inside = [] if opaque else statements(statement.between(brace + 1, -1))
        body = [given for text_of_one in inside for given in parsed(text_of_one, version)]
        self.add_gate(head, defined(head, body, self.gates, self.scope), opaque)

    def add_gate(self, head: Parsed, gate: Definition, opaque: bool) -> None:
        if gate.name in self.own_gates:
            raise head.error(f"the gate `{gate.name}` is defined twice")
        self.own_gates.add(gate.name)
        # Qiskit writes a delay as an opaque gate.
        is_unknown = opaque and not re.fullmatch(rf"delay({RENAMED}|_\d+)", gate.name)
        self.gates[gate.name] = gate._replace(body=None) if is_unknown else gate

    def charge(self, given: Parsed, work: int, foreseen: int = 0) -> None:
        self.work += work
        if self.work + foreseen > MOST_OPERATIONS:
            raise given.error(
                f"the circuit expands past the limit of {MOST_OPERATIONS:,} operations"
            )

    def name(self, given: Parsed, scope: Scope, name: str, value: Any) -> None:
        if name in scope.names.maps[0]:
            raise given.error(f"`{name}` is declared twice")
        scope.names[name] = value

    def declare(self, given: Parsed, scope: Scope, kind: str, name: str, size: Any) -> None:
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
        self.name(given, scope, name, Register(kind, tuple(range(first, first + count)), not size))
        if kind == "bit":
            shown = name.replace(RENAMED, "")
            self.bit_names += [f"{shown}[{i}]" for i in range(count)] if size else [shown]

    def qubits(self, given: Parsed, scope: Scope, node: Any) -> Register:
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

    def call(self, given: Parsed, scope: Scope) -> None:
        call = as_call(given, self.gates, scope)
        angles = list(map(scope.angle, call.arguments))
        operands = [self.qubits(given, scope, node) for node in given.node.qubits]
        operands = operands[: call.gate.qubits + len(call.controls)]
        sizes = {len(operand.members) for operand in operands if not operand.single}
        if len(sizes) > 1:
            raise given.error(
                f"the registers of `{call.gate.name}` differ in size: {sorted(sizes)}"
            )
        count = sizes.pop() if sizes else 1
        self.charge(given, count * call.size)
        for i in range(count):
            qubits = tuple(operand.members[0 if operand.single else i] for operand in operands)
            if len(set(qubits)) < len(qubits):
                raise given.error(f"`{call.gate.name}` is given the same qubit twice")
            self.items.append((call, angles, qubits))

    def measure(self, given: Parsed, scope: Scope, source: Any, target: Any) -> None:
        qubits = self.qubits(given, scope, source).members
        if target is None:
            raise given.error("a measurement must be stored in a bit")
        bits = scope.register(given.at(target), "bit").members
        if len(bits) != len(qubits):
            raise given.error(f"{len(qubits)} qubits are measured into {len(bits)} bits")
        self.charge(given, len(bits))
        self.items += [
            Operation("measure", (q,), bits=(b,)) for q, b in zip(qubits, bits, strict=True)
        ]

    def block(self, given: Parsed, scope: Scope, nodes: list[Any], names: dict[str, Any]) -> None:
        inner = scope.within(names)
        if len(inner.names.maps) > 1 + MOST_NESTING:
            raise given.error(f"blocks are nested past the limit of {MOST_NESTING}")
        self.charge(given, 1)
        for node in nodes:
            self.run(given.at(node), inner)

    def branch(self, given: Parsed, scope: Scope) -> None:
        node = given.node
        values, negated = scope.test(given.at(node.condition))
        bits = tuple(values)
        self.items.append(
            Operation("if", inverse=negated, bits=bits, values=tuple(values.values()))
        )
        self.block(given, scope, node.if_block, {})
        if node.else_block:
            self.items.append(Operation("else"))
            self.block(given, scope, node.else_block, {})
        self.items.append(Operation("end"))

    def loop(self, given: Parsed, scope: Scope) -> None:
        node, before = given.node, self.work
        values: Any = node.set_declaration
        is_real = isinstance(node.type, ast.FloatType | ast.AngleType)
        if is_real and isinstance(values, ast.DiscreteSet):
            values = [scope.angle(given.at(value)) for value in values.values]
        else:
            values = scope.integers(given.at(values))
        count = len(values[: MOST_OPERATIONS + 1])
        for turn, value in enumerate(values):
            typed = scope.typed(given, node.type, value) if is_real else value
            self.block(given, scope, node.block, {node.identifier.name: typed})
            # Refused on the evidence of the turns so far, and not only when it has happened.
            self.charge(given, 0, (self.work - before) // (turn + 1) * (count - turn - 1))

    def constant(self, given: Parsed, scope: Scope, value: Any) -> None:
        node = given.node
        self.name(given, scope, node.identifier.name, scope.typed(given, node.type, value))

    def input(self, given: Parsed, name: str) -> Any:
        if name not in self.inputs:
            raise given.error(f"the input `{name}` has no value. Give it in `inputs`, or `--input`")
        self.unused.discard(name)
        value = as_numbers(self.inputs[name], f"inputs[{name!r}]", real=True, ndim=0)
        if is_traced(value):
            return value
        return int(value) if float(value).is_integer() else float(value)

    def run(self, given: Parsed, scope: Scope) -> None:
        match node := given.node:
            case ast.QuantumGate() | ast.QuantumPhase():
                self.call(given, scope)
            case ast.QuantumMeasurementStatement(ast.QuantumMeasurement(operand), target):
                self.measure(given, scope, operand, target)
            case ast.QuantumMeasurementStatement():
                raise given.error("a bit can only be assigned a `measure`")
            case ast.QuantumReset(operand):
                qubits = self.qubits(given, scope, operand).members
                self.charge(given, len(qubits))
                self.items += [Operation("reset", (qubit,)) for qubit in qubits]
            case ast.QuantumBarrier(operands) | ast.DelayInstruction(_, operands):
                self.charge(given, len([self.qubits(given, scope, x) for x in operands]))
            case ast.BranchingStatement():
                self.branch(given, scope)
            case ast.ForInLoop():
                self.loop(given, scope)
            case ast.Box(_, body) | ast.CompoundStatement(body):
                self.block(given, scope, body, {})
            case ast.QubitDeclaration(identifier, size):
                self.declare(given, scope, "qubit", identifier.name, size)
            case ast.ClassicalDeclaration(ast.BitType(size), identifier, value):
                self.declare(given, scope, "bit", identifier.name, size)
                if isinstance(value, ast.QuantumMeasurement):
                    self.measure(given, scope, value.qubit, identifier)
                elif value is not None and scope.number(given.at(value)) != 0:
                    raise given.error("bits must start at 0")
            case ast.ClassicalDeclaration(ast.DurationType() | ast.StretchType()):
                pass
            case ast.IODeclaration(ast.IOKeyword.output, ast.BitType(size), identifier):
                self.declare(given, scope, "bit", identifier.name, size)
            case ast.IODeclaration(ast.IOKeyword.input, _, identifier):
                self.constant(given, scope, self.input(given, identifier.name))
            case ast.ConstantDeclaration(kind, _, value):
                evaluate = (
                    scope.integer if isinstance(kind, ast.IntType | ast.UintType) else scope.angle
                )
                self.constant(given, scope, evaluate(given.at(value)))
            case ast.AliasStatement(identifier, value):
                self.name(given, scope, identifier.name, scope.register(given.at(value), None))
            case ast.QuantumGateDefinition(body=body):
                # One with an annotation, which hides its first word.
                inside = list(map(given.at, body))
                self.add_gate(given, defined(given, inside, self.gates, scope), opaque=False)
            case _:
                what = _UNSUPPORTED.get(type(node).__name__, "this kind of statement")
                raise given.error(f"{what} is not supported, only the static part of OpenQASM 3")
