"""A circuit as OpenQASM text."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._arrays import is_traced
from ..._precision import default_tol
from ...errors import warn_inaccurate
from ..circuit import Circuit, Operation, as_circuit
from ..values import bad_leaf, defects
from .source import MOST_NESTING
from .synthesis import Plain, of_standard, of_unitary

# Version 2 keeps to the original qelib1.inc, which every reader knows.
_IN_BOTH = "id x y z h s sdg t tdg p rx ry rz u cx cy cz ch cp crz ccx"
_LIBRARIES = {
    2: {*_IN_BOTH.split(), "u2"},
    3: {*_IN_BOTH.split(), "sx", "crx", "cry", "cu", "swap", "cswap", "gphase"},
}
_SPELLINGS = {2: {"u": "u3", "p": "u1", "cp": "cu1"}, 3: {"u": "U"}}
_IN_A_GROUP = 32


def _number(x: float) -> str:
    digits, e, exponent = repr(float(x)).partition("e")
    return f"{digits}{'.0' * ('.' not in digits)}{e}{exponent}"


def _statement(name: str, qubits: tuple[int, ...], angles: tuple[float, ...] = ()) -> str:
    arguments = f"({', '.join(map(_number, angles))})" if angles else ""
    return f"{name}{arguments} {', '.join(f'q[{q}]' for q in qubits)}".rstrip() + ";"


def _phase_definition(count: int) -> str:
    """Version 2 has no modifiers. For bits, a·b = (a + b − (a xor b)) / 2."""
    *rest, a, b = names = [f"q{i}" for i in range(count)]
    smaller, others = "cu1" if count == 3 else f"phase{count - 1}", ", ".join(rest)
    return (
        f"gate phase{count}(t) {', '.join(names)} {{ {smaller}(t/2) {others}, {a}; "
        f"{smaller}(t/2) {others}, {b}; cx {a}, {b}; {smaller}(-t/2) {others}, {b}; cx {a}, {b}; }}"
    )


def _is_a_run(bits: tuple[int, ...]) -> bool:
    return bool(bits) and sorted(bits) == list(range(min(bits), max(bits) + 1))


class _If(NamedTuple):
    """Its condition is the `tests`, joined by `&&` or by `||`."""

    tests: list[str]
    joint: str
    then: "Block"
    otherwise: "Block"


Block: TypeAlias = list[str | _If]


def _condition(tests: list[str], joint: str) -> str:
    """In groups, since a parser recurses once for each operator in a row."""
    if len(tests) > _IN_A_GROUP:
        starts = range(0, len(tests), _IN_A_GROUP)
        return _condition([_condition(tests[i : i + _IN_A_GROUP], joint) for i in starts], joint)
    return tests[0] if len(tests) == 1 else f" {joint} ".join(f"({test})" for test in tests)


def _merged(outer: _If) -> _If:
    """One `if` in place of two that are nested and share a block."""
    match outer:
        case _If(then=[_If() as inner]) if inner.otherwise == outer.otherwise:
            joint = "&&"
        case _If(otherwise=[_If() as inner]) if inner.then == outer.then:
            joint = "||"
        case _:
            return outer
    tests = inner.tests if inner.joint == joint else [_condition(inner.tests, inner.joint)]
    return inner._replace(tests=outer.tests + tests, joint=joint)


def _indented(block: Block) -> Iterator[str]:
    waiting = [(0, item) for item in reversed(block)]
    while waiting:
        depth, item = waiting.pop()
        if isinstance(item, str):
            yield "  " * depth + item
            continue
        yield "  " * depth + f"if ({_condition(item.tests, item.joint)}) {{"
        waiting.append((depth, "}"))
        if item.otherwise:
            waiting += [*((depth + 1, x) for x in reversed(item.otherwise)), (depth, "} else {")]
        waiting += [(depth + 1, x) for x in reversed(item.then)]


class _Writer:
    """Takes the circuit's angles and matrices in order, as it goes through the operations."""

    def __init__(self, circuit: Circuit, version: int) -> None:
        self.circuit, self.version, self.widest_phase = circuit, version, 0
        self.angles = iter(np.asarray(circuit.angles).tolist())
        self.matrices = {m.shape[1]: iter(np.asarray(m, complex)) for m in circuit.matrices}
        # Bits are cut into registers so that conditions can name whole ones.
        tested = [op.bits for op in circuit._structure.operations if op.name == "if"]
        runs = [bits for bits in tested if _is_a_run(bits) and (len(bits) > 1 or version == 2)]
        cuts = sorted({0, circuit.bits, *map(min, runs), *(max(bits) + 1 for bits in runs)})
        spans = [range(*ends) for ends in itertools.pairwise(cuts)]
        self.registers = {f"c{i}" if len(spans) > 1 else "c": s for i, s in enumerate(spans)}
        self.bits = [f"{name}[{i}]" for name, s in self.registers.items() for i in range(len(s))]

    def plain(self, gate: Plain) -> list[str]:
        name, count = gate.name, len(gate.qubits)
        if name == "phase":
            self.widest_phase = max(self.widest_phase, count)
            wide = f"phase{count}" if self.version == 2 else f"ctrl({count - 1}) @ p"
            name = ("gphase", "p", "cp", wide)[min(count, 3)]
        is_unseen = name == "gphase" and self.version == 2
        name = _SPELLINGS[self.version].get(name, name)
        return [] if is_unseen else [_statement(name, gate.qubits, gate.angles)]

    def gate(self, operation: Operation) -> list[str]:
        name, qubits, controls, inverse = operation[:4]
        angles = list(itertools.islice(self.angles, operation.angle_count))
        # Readers differ on the phase of U, which a control would show.
        may_modify = self.version == 3 and name not in ("u", "gphase")
        if name in _LIBRARIES[self.version] and (may_modify or not (controls or inverse)):
            modifiers = "".join("ctrl @ " if value else "negctrl @ " for _, value in controls)
            name = _SPELLINGS[self.version].get(name, name)
            operands = (*(qubit for qubit, _ in controls), *qubits)
            return [_statement(modifiers + "inv @ " * inverse + name, operands, tuple(angles))]
        if name == "unitary":
            gates = of_unitary(operation, next(self.matrices[2 ** len(qubits)]))
        else:
            gates = list(of_standard(operation, angles))
        return [line for gate in gates for line in self.plain(gate)]

    def statements(self, operation: Operation) -> list[str]:
        if operation.name == "measure":
            qubit, bit = f"q[{operation.qubits[0]}]", self.bits[operation.bits[0]]
            return [
                f"measure {qubit} -> {bit};" if self.version == 2 else f"{bit} = measure {qubit};"
            ]
        is_reset = operation.name == "reset"
        return [_statement("reset", operation.qubits)] if is_reset else self.gate(operation)

    def whole_register(self, test: Operation) -> tuple[str, int] | None:
        for name, span in self.registers.items():
            if sorted(test.bits) == list(span):
                pairs = zip(test.bits, test.values, strict=True)
                return name, sum(value << bit - span.start for bit, value in pairs)
        return None

    def condition_3(self, test: Operation) -> str:
        if not test.bits:
            return "false" if test.inverse else "true"
        if len(test.bits) > 1 and (whole := self.whole_register(test)):
            return f"{whole[0]} {'!=' if test.inverse else '=='} {whole[1]}"
        pairs = zip(test.bits, test.values, strict=True)
        equality = " && ".join("!" * (1 - value) + self.bits[bit] for bit, value in pairs)
        return f"!({equality})" if test.inverse else equality

    def body_3(self) -> Iterator[str]:
        operations = self.circuit._structure.operations
        steps = ((op.name == "if") - (op.name == "end") for op in operations)
        # Nested tests are kept where possible, since Qiskit's importer takes no `&&`.
        is_deep = max(itertools.accumulate(steps), default=0) > MOST_NESTING // 2
        blocks: list[Block] = [[]]
        opened: list[_If] = []
        for operation in operations:
            if operation.name == "if":
                opened.append(_If([self.condition_3(operation)], "&&", [], []))
                blocks.append(opened[-1].then)
            elif operation.name == "else":
                blocks[-1] = opened[-1].otherwise
            elif operation.name == "end":
                blocks.pop()
                blocks[-1].append(_merged(opened.pop()) if is_deep else opened.pop())
            else:
                blocks[-1] += self.statements(operation)
        return _indented(blocks[0])

    def body_2(self) -> Iterator[str]:
        """Each statement repeats its condition, which must therefore not have changed."""
        test, changed = None, False
        for operation in self.circuit._structure.operations:
            if operation.name == "else" and test:
                test = test._replace(inverse=not test.inverse)
            elif operation.name == "end" or (operation.name == "if" and not test):
                test, changed = operation if operation.name == "if" else None, False
            elif test is None:
                yield from self.statements(operation)
            elif not test.bits and operation.name != "if":
                yield from self.statements(operation) * (not test.inverse)
            else:
                whole = self.whole_register(test)
                is_inequality = test.inverse and len(test.bits) != 1
                if whole is None or is_inequality or changed or operation.name == "if":
                    raise ValueError(
                        "OpenQASM 2 has only conditions that a whole register equals a number, "
                        f"not nested, and the one on the bits {test.bits} is more. Use `version=3`"
                    )
                prefix = f"if ({whole[0]} == {whole[1] ^ test.inverse}) "
                yield from (prefix + line for line in self.statements(operation))
                changed = not set(operation.bits).isdisjoint(test.bits)

    def lines(self) -> list[str]:
        qubits, registers = self.circuit.qubits, self.registers.items()
        if self.version == 3:
            head = ["OPENQASM 3.0;", 'include "stdgates.inc";', f"qubit[{qubits}] q;"]
            return [*head, *(f"bit[{len(s)}] {name};" for name, s in registers), *self.body_3()]
        body = list(self.body_2())
        return [
            "OPENQASM 2.0;",
            'include "qelib1.inc";',
            *map(_phase_definition, range(3, self.widest_phase + 1)),
            f"qreg q[{qubits}];",
            *(f"creg {name}[{len(span)}];" for name, span in registers),
            *body,
        ]


def to_qasm(circuit: Circuit, *, version: int = 3) -> str:
    """The OpenQASM text of a circuit, in `version` 2 or 3.

    Gates that the version lacks are written in terms of its own. A unitary on n qubits takes about
    4ⁿ/2 controlled rotations, and in version 2 a gate with n controls takes about 3ⁿ gates.

    Version 2 drops the global phase. It refuses nested conditions, inequalities, conditions on
    scattered bits, and those whose block changes their bits before its end.

    Examples:
        >>> circuit = qd.circuits.Circuit(1, qd.circuits.gates.rx(0.5, 0))
        >>> print(qd.circuits.to_qasm(circuit), end="")
        OPENQASM 3.0;
        include "stdgates.inc";
        qubit[1] q;
        rx(0.5) q[0];
    """
    circuit = as_circuit(circuit)
    if version not in (2, 3):
        raise ValueError(f"`version` must be 2 or 3, got {version!r}")
    if is_traced(circuit):
        raise ValueError("`circuit` must hold values to be written. Return it from `jit` first")
    if cause := bad_leaf(circuit):
        raise ValueError(cause)
    worst = [defects(np.asarray(stack, complex)).max() for stack in circuit.matrices]
    if (defect := np.max(worst, initial=0)) > default_tol():
        warn_inaccurate(f"a matrix has ‖U†U − 1‖ = {defect:.1e}, and a unitary near it is written.")
    return "\n".join(_Writer(circuit, version).lines()) + "\n"
