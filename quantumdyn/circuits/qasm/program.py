"""A whole program: its header, included files, definitions and pragmas, and then its circuit."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from jax.typing import ArrayLike
from openqasm3 import ast

from ..._arrays import as_numbers
from ..circuit import Circuit, Gates, Operation
from .definitions import defined
from .dialects import pragma
from .expressions import Scope
from .interpreter import Interpreter
from .libraries import BRAKET, INCLUDES
from .parsing import parsed
from .recording import Applied
from .source import (
    MOST_CHARACTERS,
    MOST_NESTING,
    RENAMED,
    Text,
    read_file,
    statements,
    without_comments,
)

_MOST_INCLUDES = 1000
_FIRST_WORD = re.compile(r"#?\w*")
_ONLY_IN_VERSION_3 = re.compile(r"stdgates\.inc|\$\d|(?:^|;)[ \t]*(?:qu)?bit[\s\[]", re.MULTILINE)
_WITHOUT_QUBITS = re.compile(r"gate\s+\w+\s*\([^()]*\)\s*")
_BOX = re.compile(r"box\s*\{")


class Program:
    """Reads one program, which may include files in `folder`."""

    interpreter: Interpreter

    def __init__(self, folder: Path | None, inputs: Mapping[str, ArrayLike]) -> None:
        self.folder, self.inputs = folder, inputs
        self.included = self.includes = 0
        self.open_files: list[Path] = []
        self.bit_names: list[str] = []

    def circuit(self, source: Text) -> Circuit:
        header = re.match(r"\s*OPENQASM\s+([^;\s]{1,20})\s*;", source.text)
        if header and not re.fullmatch(r"2(\.0)?|3(\.[01])?", header[1]):
            raise source.error(f"OpenQASM {header[1]} is not known, only 2 and 3", header.end())
        version = int(header[1][0]) if header else 2 + bool(_ONLY_IN_VERSION_3.search(source.text))
        interpreter = self.interpreter = Interpreter(version, self.inputs)
        self.gates, self.version = interpreter.gates, version
        # Braket includes nothing.
        self.gates.library |= BRAKET if version == 3 else {}
        self.read(source.between(header.end(), None) if header else source)
        if not interpreter.sizes["qubit"]:
            raise source.error("the program declares no qubits")
        if interpreter.unused_inputs:
            unused = sorted(interpreter.unused_inputs)
            raise ValueError(f"`inputs` has {unused}, which the program does not declare")
        interpreter.write_out_computed_bits()
        # Gates are expanded only now, when their number is known to be within the limit.
        recording, expansion = interpreter.recording, interpreter.expansion
        operations = recording.operations(interpreter.sizes["bit"])
        angles = as_numbers(expansion.angles, "angles", real=True)
        gates = Gates(operations, [angles], [matrix[None] for matrix in expansion.matrices])
        extra = [f"(extra{i})" for i in range(recording.extra_bits)]
        self.bit_names = interpreter.bit_names + extra
        return Circuit(interpreter.sizes["qubit"], gates, bits=len(self.bit_names))

    def read(self, source: Text, box: Scope | None = None) -> None:
        scope = box or self.interpreter.scope
        for statement in statements(source):
            text = statement.text
            word = _FIRST_WORD.match(text)[0]  # type: ignore[index]
            if word == "OPENQASM":
                raise statement.error("a header is like `OPENQASM 3.0;`, with its `;`, and first")
            if word == "include" and not box:
                self.include(statement)
            elif (word == "gate" or (word == "opaque" and self.version == 2)) and not box:
                self.define(statement)
            elif word == "#pragma" or (word == "pragma" and self.version == 3):
                self.pragma(statement, scope)
            elif word == "box" and text[-1] == "}" and (opening := _BOX.match(text)):
                # Braket puts a whole circuit in one, whose statements parse faster one by one.
                self.read(statement.between(opening.end(), -1), scope.within({}))
            elif text != ";":
                # PennyLane writes a global phase in version 2 as well.
                is_phase = word == "gphase" and word + RENAMED not in self.gates
                for given in parsed(statement, 3 if is_phase else self.version):
                    self.interpreter.run(given, scope)

    def pragma(self, statement: Text, scope: Scope) -> None:
        if (unitary := pragma(statement)) is None:
            return
        matrix, operands = unitary
        given, *rest = parsed(statement._replace(text=f"barrier {operands};"), 3)
        nodes = given.node.qubits if isinstance(given.node, ast.QuantumBarrier) and not rest else []
        qubits = tuple(q for x in nodes for q in self.interpreter.qubits(given, scope, x).members)
        if not qubits or len(set(qubits)) < len(qubits) or len(matrix) != 2 ** len(qubits):
            raise statement.error(
                f"a matrix of {len(matrix)} rows does not fit {len(set(qubits))} different qubits"
            )
        add = functools.partial(self.interpreter.expansion.unitary, matrix)
        self.interpreter.recording.add(
            Applied(functools.partial(add, Operation("unitary", qubits)))
        )

    def include(self, statement: Text) -> None:
        match = re.fullmatch(r"""include\s*(["'])([^"'\n\0]{1,255})\1\s*;""", statement.text)
        if match is None:
            raise statement.error('`include` takes a name in quotes, like "qelib1.inc", and a `;`')
        if (name := match[2]) in INCLUDES:
            self.gates.library |= INCLUDES[name]
            self.interpreter.is_brakets = False
            return
        if self.folder is None:
            raise statement.error(
                f"`{name}` is not one of {', '.join(INCLUDES)}. To include files beside a "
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
        text = statement.text
        opaque, brace = text.startswith("opaque"), text.find("{")
        if opaque != (brace < 0) or text[-1] != "};"[opaque]:
            raise statement.error("a `gate` has a body in braces, and an `opaque` one has none")
        signature = f"gate{text[6:-1]}" if opaque else text[:brace]
        # Qiskit defines its global phase on no qubits, where the grammar wants one.
        stand_in = " _" if _WITHOUT_QUBITS.fullmatch(signature) else ""
        head, *rest = parsed(statement._replace(text=signature + stand_in + "{}"), self.version)
        if rest or not isinstance(head.node, ast.QuantumGateDefinition):
            raise statement.error("this is no definition of a gate")
        inside = [] if opaque else statements(statement.between(brace + 1, -1))
        body = [given for text_of_one in inside for given in parsed(text_of_one, self.version)]
        node = head.node
        node = ast.QuantumGateDefinition(node.name, node.arguments, [], []) if stand_in else node
        self.gates.add(
            head, defined(head.at(node), body, self.gates, self.interpreter.scope), opaque
        )
