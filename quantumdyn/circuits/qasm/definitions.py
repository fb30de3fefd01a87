"""Gates by name, the file's own among them, and their expansion into standard ones."""

import warnings
from typing import Any, NamedTuple

from openqasm3 import ast

from ..circuit import Operation
from ..library import GATES
from .expressions import Scope
from .parsing import Parsed
from .source import MOST_GATE_NESTING, MOST_OPERATIONS, MOST_QUBITS, RENAMED

_ALIASES = {"U": "u", "u3": "u", "u1": "p", "phase": "p", "CX": "cx", "cu1": "cp", "cphase": "cp"}
# Qiskit's matrices for these differ from the specification's by a phase, which a control shows.
_DISPUTED = ("U", "u2", "u3")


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
    """A gate with its modifiers. `controls` holds their values."""

    gate: Definition
    arguments: list[Parsed]
    controls: tuple[int, ...]
    power: int
    given: Parsed

    @property
    def size(self) -> int:
        return self.gate.size * max(1, abs(self.power))


def standard_definitions() -> dict[str, Definition]:
    names = {name: name for name in GATES} | _ALIASES
    known = {n: Definition(n, GATES[s].angles, GATES[s].qubits, s) for n, s in names.items()}
    return known | {"u0": Definition("u0", 1, 1, body=())}


def _modifiers(given: Parsed, scope: Scope) -> tuple[tuple[int, ...], int]:
    controls, power = list[int](), 1
    for modifier in given.node.modifiers:
        name, argument = modifier.modifier.name, given.at(modifier.argument)
        if name == "inv":
            power = -power
        elif name == "pow":
            # With the true division of version 2, lest pow(1/2) be taken for pow(0).
            exponent = scope._replace(version=2).number(argument)
            if type(exponent) not in (int, float) or exponent % 1 != 0:
                raise given.error(f"only whole powers of a gate are supported, got {exponent}")
            power *= int(exponent)
        else:
            count = 1 if modifier.argument is None else scope.integer(argument)
            if not 1 <= count <= MOST_QUBITS - len(controls):
                raise given.error(f"`{name}` takes from 1 to {MOST_QUBITS:,} controls")
            controls += [int(name == "ctrl")] * count
    return tuple(controls), power


def as_call(given: Parsed, gates: dict[str, Definition], scope: Scope) -> Call:
    node = given.node
    is_phase = isinstance(node, ast.QuantumPhase)
    name, arguments = ("gphase", [node.argument]) if is_phase else (node.name.name, node.arguments)
    if name not in gates:
        hint = ". It is a keyword of version 3, and this is version 2" * name.endswith(RENAMED)
        raise given.error(f"the gate `{name}` is not defined{hint}")
    gate, (controls, power) = gates[name], _modifiers(given, scope)
    if len(arguments) != gate.angles:
        raise given.error(f"`{name}` takes {gate.angles} parameters, got {len(arguments)}")
    qubits = gate.qubits + len(controls)
    if len(node.qubits) < qubits or (len(node.qubits) > qubits and not is_phase):
        raise given.error(f"`{name}` acts on {qubits} qubits here, got {len(node.qubits)}")
    return Call(gate, list(map(given.at, arguments)), controls, power, given)


def defined(
    head: Parsed, body: list[Parsed], gates: dict[str, Definition], scope: Scope
) -> Definition:
    name = head.node.name.name
    parameters, qubits = ([x.name for x in xs] for xs in (head.node.arguments, head.node.qubits))
    if len({*parameters, *qubits}) < len(parameters) + len(qubits):
        raise head.error(f"the parameters and qubits of `{name}` must have different names")
    scope, calls = scope.within(dict.fromkeys(parameters)), []
    for given in body:
        if isinstance(given.node, ast.QuantumBarrier):
            continue
        if not isinstance(given.node, ast.QuantumGate | ast.QuantumPhase):
            raise given.error(f"the definition of `{name}` may hold only gates")
        operands = [x.name if isinstance(x, ast.Identifier) else None for x in given.node.qubits]
        if not set(operands) <= set(qubits) or len(set(operands)) < len(operands):
            raise given.error(f"a gate in `{name}` must act on different ones of {qubits}")
        calls.append((as_call(given, gates, scope), tuple(map(qubits.index, operands))))
    depth = 1 + max((call.gate.depth for call, _ in calls), default=0)
    if depth > MOST_GATE_NESTING:
        raise head.error(f"definitions are nested past the limit of {MOST_GATE_NESTING}")
    size = min(1 + sum(call.size for call, _ in calls), MOST_OPERATIONS + 1)
    signature = (name, len(parameters), len(qubits), None, tuple(parameters))
    return Definition(*signature, tuple(calls), size, depth)


class Expansion:
    """Collects standard operations and their angles."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.operations, self.angles = scope, list[Operation](), list[Any]()
        self.warned = scope.version == 2

    def add(
        self,
        call: Call,
        angles: list[Any],
        qubits: tuple[int, ...],
        controls: tuple[tuple[int, int], ...] = (),
        inverse: bool = False,
    ) -> None:
        gate, inverse = call.gate, inverse != (call.power < 0)
        controls += tuple(zip(qubits, call.controls, strict=False))
        qubits = qubits[len(call.controls) :][: gate.qubits]
        if gate.standard:
            if controls and gate.name in _DISPUTED and not self.warned:
                self.warned = True
                cause = (
                    f"a controlled `{gate.name}` is given Qiskit's phase, which is not that of the "
                    "OpenQASM 3 specification. `cu`, or controlled `p` and `ry`, leave no doubt"
                )
                warnings.warn(str(call.given.error(cause)), stacklevel=2)
            self.operations += [Operation(gate.standard, qubits, controls, inverse)] * abs(
                call.power
            )
            self.angles += angles * abs(call.power)
            return
        if gate.body is None:
            raise call.given.error(f"`{gate.name}` is opaque, so what it does is not known")
        scope = self.scope.within(dict(zip(gate.parameters, angles, strict=False)))
        for inner, places in gate.body[:: -1 if inverse else 1] * abs(call.power):
            values = list(map(scope.angle, inner.arguments))
            self.add(inner, values, tuple(qubits[place] for place in places), controls, inverse)
