"""Gates by name, the file's own among them, and their expansion into standard ones."""

import math
import re
import warnings
from typing import NamedTuple

import numpy as np
from openqasm3 import ast

from ..circuit import Operation
from ..library import GATES
from .expressions import Scope, Tree
from .parsing import Parsed, parsed
from .powers import MOST_QUBITS_IN_A_POWER, matrix_of, principal_power
from .source import MOST_GATE_NESTING, MOST_OPERATIONS, MOST_QUBITS, RENAMED, Text
from .values import Real

_ALIASES = {"U": "u", "u3": "u", "u1": "p", "phase": "p", "CX": "cx", "cu1": "cp", "cphase": "cp"}
# Qiskit's matrices for these differ from the specification's by a phase, which a control shows.
_DISPUTED = ("U", "u2", "u3")
_INVOLUTIONS = ("x", "y", "z", "h", "cx", "cy", "cz", "swap")


class Definition(NamedTuple):
    """`size` counts the gates that a call expands into, those on the way included."""

    name: str
    angles: int
    qubits: int
    standard: str | None = None
    parameters: tuple[str, ...] = ()
    body: tuple[tuple["Call", tuple[int, ...]], ...] | None = None  # None if opaque or standard
    size: int = 1
    depth: int = 0


class Call(NamedTuple):
    """A gate with its modifiers.

    `controls` holds their values. `exponents` are those of `pow` and `inv`, innermost first, up to
    the last fraction. The whole ones after that make up `power`.
    """

    gate: Definition
    arguments: list[Tree]
    controls: tuple[int, ...]
    exponents: tuple[float, ...]
    power: int
    operands: list[ast.IndexedIdentifier | ast.Identifier]
    given: Tree

    @property
    def size(self) -> int:
        if self.exponents:
            # Its matrix takes about as long as 10 gates for each of its own.
            return 10 * self.gate.size + abs(self.power)
        return self.gate.size * max(1, abs(self.power))

    @property
    def is_involution(self) -> bool:
        return self.gate.standard in _INVOLUTIONS and not self.exponents


def standard_definitions() -> dict[str, Definition]:
    """Those of Qiskit's `qelib1.inc` and of `stdgates.inc`, and the rest of `qd.circuits.gates`."""
    names = {name: name for name in GATES} | _ALIASES
    known = {n: Definition(n, GATES[s].angles, GATES[s].qubits, s) for n, s in names.items()}
    return known | {"u0": Definition("u0", 1, 1, body=())}


def _modifiers(
    given: Tree, modifiers: list[ast.QuantumGateModifier], scope: Scope
) -> tuple[tuple[int, ...], tuple[float, ...], int]:
    controls, exponents = list[int](), list[float]()
    for modifier in modifiers:
        name, argument = modifier.modifier.name, modifier.argument
        if name == "inv":
            exponents.append(-1)
        elif name == "pow" and argument is not None:
            # With true division, lest pow(1/2) be taken for pow(0).
            exponent = scope._replace(fractions=True).angle(given.at(argument))
            if not isinstance(exponent, float):
                raise given.error("the power of a gate cannot be an input that is traced")
            exponents.append(exponent)
        else:
            count = 1 if argument is None else scope.integer(given.at(argument))
            if not 1 <= count <= MOST_QUBITS - len(controls):
                raise given.error(f"`{name}` takes from 1 to {MOST_QUBITS:,} controls")
            controls += [int(name == "ctrl")] * count
    # A control commutes with every power, but whole powers do not commute with fractions.
    outer = next((i for i, exponent in enumerate(exponents) if exponent % 1), len(exponents))
    return tuple(controls), tuple(exponents[outer:][::-1]), math.prod(map(int, exponents[:outer]))


def as_call(given: Tree, gates: "KnownGates", scope: Scope) -> Call | None:
    """None if the statement calls no gate."""
    match given.node:
        case ast.QuantumGate(modifiers, ast.Identifier(name), arguments, operands):
            pass
        case ast.QuantumPhase(modifiers, argument, operands):
            name, arguments = "gphase", [argument]
        case ast.ExpressionStatement(ast.FunctionCall(ast.Identifier(name), arguments)):
            # Qiskit writes gates on no qubits, which look like functions.
            modifiers, operands = [], []
        case _:
            return None
    if name not in gates:
        hint = ". It is a keyword of version 3, and this is version 2" * name.endswith(RENAMED)
        raise given.error(f"the gate `{name}` is not defined{hint}")
    gate = gates[name]
    controls, exponents, power = _modifiers(given, modifiers, scope) if modifiers else ((), (), 1)
    if len(arguments) != gate.angles:
        raise given.error(f"`{name}` takes {gate.angles} parameters, got {len(arguments)}")
    qubits = gate.qubits + len(controls)
    if len(operands) < qubits or (len(operands) > qubits and name != "gphase"):
        raise given.error(f"`{name}` acts on {qubits} qubits here, got {len(operands)}")
    if exponents and gate.qubits > MOST_QUBITS_IN_A_POWER:
        raise given.error(
            f"a fractional power is past the limit of {MOST_QUBITS_IN_A_POWER} qubits, controls "
            "aside"
        )
    return Call(gate, list(map(given.at, arguments)), controls, exponents, power, operands, given)


def defined(
    head: Parsed[ast.QuantumGateDefinition],
    body: list[Tree],
    gates: "KnownGates",
    scope: Scope,
) -> Definition:
    name = head.node.name.name
    parameters, qubits = ([x.name for x in xs] for xs in (head.node.arguments, head.node.qubits))
    if len({*parameters, *qubits}) < len(parameters) + len(qubits):
        raise head.error(f"the parameters and qubits of `{name}` must have different names")
    scope, calls = scope.within(dict.fromkeys(parameters))._replace(in_a_gate=True), []
    for given in body:
        if isinstance(given.node, ast.QuantumBarrier):
            continue
        if (call := as_call(given, gates, scope)) is None:
            raise given.error(f"the definition of `{name}` may hold only gates")
        operands = [x.name if isinstance(x, ast.Identifier) else "" for x in call.operands]
        if not set(operands) <= set(qubits) or len(set(operands)) < len(operands):
            raise given.error(f"a gate in `{name}` must act on different ones of {qubits}")
        calls.append((call, tuple(map(qubits.index, operands))))
    depth = 1 + max((call.gate.depth for call, _ in calls), default=0)
    if depth > MOST_GATE_NESTING:
        raise head.error(f"definitions are nested past the limit of {MOST_GATE_NESTING}")
    size = min(1 + sum(call.size for call, _ in calls), MOST_OPERATIONS + 1)
    signature = (name, len(parameters), len(qubits), None, tuple(parameters))
    return Definition(*signature, tuple(calls), size, depth)


class KnownGates:
    """A file's own definitions, then those of a tool's `library`, then the standard ones."""

    def __init__(self, scope: Scope) -> None:
        self.library: dict[str, str] = {}
        self._scope, self._known, self._own = scope, standard_definitions(), set[str]()

    def __contains__(self, name: str) -> bool:
        return name in self._known or name in self.library

    def __getitem__(self, name: str) -> Definition:
        if name not in self._known:
            (given,) = parsed(Text(f"gate {name} {self.library[name]}", 1, None), 3)
            assert isinstance(given.node, ast.QuantumGateDefinition)
            # It means the standard gates, whatever the file has made of their names.
            body, standard = list[Tree](map(given.at, given.node.body)), KnownGates(self._scope)
            self._known[name] = defined(given.at(given.node), body, standard, self._scope)
        return self._known[name]

    def is_own(self, name: str) -> bool:
        return name in self._own

    def add(self, head: Tree, gate: Definition, opaque: bool = False) -> None:
        if gate.name in self._own:
            raise head.error(f"the gate `{gate.name}` is defined twice")
        self._own.add(gate.name)
        if opaque and gate.name in self.library:
            return
        # Qiskit writes a delay as an opaque gate.
        is_unknown = opaque and not re.fullmatch(rf"delay({RENAMED}|_\d+)", gate.name)
        self._known[gate.name] = gate._replace(body=None) if is_unknown else gate


Controls = tuple[tuple[int, int], ...]


class Expansion:
    """Expands calls into standard operations, and collects their angles and matrices in order."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope._replace(in_a_gate=True)
        self.angles, self.matrices = list[Real](), list[np.ndarray]()
        self.warned = scope.version == 2

    def unitary(self, matrix: np.ndarray, operation: Operation) -> list[Operation]:
        self.matrices.append(matrix)
        return [operation]

    def of(
        self,
        call: Call,
        angles: list[Real],
        qubits: tuple[int, ...],
        controls: Controls = (),
        inverse: bool = False,
    ) -> list[Operation]:
        gate, inverse, count = call.gate, inverse != (call.power < 0), abs(call.power)
        controls += tuple(zip(qubits, call.controls, strict=False))
        qubits = qubits[len(call.controls) :][: gate.qubits]
        if gate.name in _DISPUTED and gate.standard and (controls or call.exponents):
            self._point_out_a_phase(call)
        if call.exponents:
            matrix = self._fractional_power(call, angles)
            if not qubits:
                self.angles += [float(np.angle(matrix[0, 0]))] * count
                return [Operation("gphase", (), controls, inverse)] * count
            self.matrices += [matrix] * count
            return [Operation("unitary", qubits, controls, inverse)] * count
        if gate.standard:
            self.angles += angles * count
            return [Operation(gate.standard, qubits, controls, inverse)] * count
        if gate.body is None:
            raise call.given.error(f"`{gate.name}` is opaque, so what it does is not known")
        scope, operations = self.scope.within(dict(zip(gate.parameters, angles, strict=False))), []
        for inner, places in gate.body[:: -1 if inverse else 1] * count:
            values, operands = list(map(scope.angle, inner.arguments)), (qubits[p] for p in places)
            operations += self.of(inner, values, tuple(operands), controls, inverse)
        return operations

    def _fractional_power(self, call: Call, angles: list[Real]) -> np.ndarray:
        apart, count = Expansion(self.scope), call.gate.qubits
        bare = call._replace(controls=(), exponents=(), power=1)
        operations = apart.of(bare, angles, tuple(range(count)))
        known = [angle for angle in apart.angles if isinstance(angle, float)]
        if len(known) < len(apart.angles):
            raise call.given.error("a fractional power cannot be taken of an input that is traced")
        return principal_power(matrix_of(operations, known, apart.matrices, count), call.exponents)

    def _point_out_a_phase(self, call: Call) -> None:
        if not self.warned:
            self.warned = True
            cause = (
                f"`{call.gate.name}` under a control or a fractional power has the phase that "
                "Qiskit and Braket give it, which is not that of the OpenQASM 3 specification. "
                "`cu`, `p` and `ry` leave no doubt"
            )
            warnings.warn(str(call.given.error(cause)), stacklevel=2)
