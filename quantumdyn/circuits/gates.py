"""What a `Circuit` is made of. Names, matrices and the order of arguments are Qiskit's.

A gate takes its angles and then its qubits, controls first. With a sequence for a qubit it stands
for a row of gates, whose angles may be sequences too. In a formula, the first qubit that a gate
takes is the first factor. A controlled U is |0⟩⟨0| ⊗ 1 + |1⟩⟨1| ⊗ U.

Examples:
    >>> g = qd.circuits.gates
    >>> qd.circuits.Circuit(4, [g.ry([0.1, 0.2, 0.3, 0.4], range(4)), g.cz([0, 2], [1, 3])])
    Circuit(4 qubits, 0 bits, 6 operations)
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import as_numbers, namespace
from ..operators.constant import Operator
from ..states import state_array
from .circuit import Gates, Operation, as_gates, as_indices
from .gate_examples import example
from .library import GATES

__all__ = [
    "Gates",
    "ccx",
    "ccz",
    "ch",
    "controlled",
    "cp",
    "crx",
    "cry",
    "crz",
    "cs",
    "csdg",
    "cswap",
    "csx",
    "cu",
    "cx",
    "cy",
    "cz",
    "dcx",
    "ecr",
    "gphase",
    "h",
    "inverse",
    "iswap",
    "measure",
    "p",
    "r",
    "reset",
    "rx",
    "rxx",
    "ry",
    "ryy",
    "rz",
    "rzx",
    "rzz",
    "s",
    "sdg",
    "swap",
    "sx",
    "sxdg",
    "t",
    "tdg",
    "u",
    "unitary",
    "when",
    "x",
    "xx_minus_yy",
    "xx_plus_yy",
    "y",
    "z",
]


def _distinct(indices: tuple[int, ...], gate: str, what: str = "qubits") -> tuple[int, ...]:
    if len(set(indices)) < len(indices):
        raise ValueError(f"the {what} of `{gate}` must differ, got {indices}")
    return indices


def _rows(gate: str, arguments: tuple[Any, ...]) -> list[tuple[int, ...]]:
    """The qubits of each gate in a row."""
    columns = [as_indices(argument, f"a qubit of {gate}") for argument in arguments]
    lengths = {len(column) for column in columns if len(column) != 1}
    if len(lengths) > 1:
        raise ValueError(f"the qubits of `{gate}` must be equally many, got {sorted(lengths)}")
    count = lengths.pop() if lengths else 1
    return [_distinct(tuple(c[i % len(c)] for c in columns), gate) for i in range(count)]


def _standard(name: str, arguments: str, meaning: str) -> Callable[..., Gates]:
    gate = GATES[name]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(x, kind) for x in arguments.split(", ")])

    def make(*given: Any, **named: Any) -> Gates:
        if named or len(given) != gate.angles + gate.qubits:
            try:
                given = signature.bind(*given, **named).args
            except TypeError as error:
                raise TypeError(f"`{name}` takes ({arguments}): {error}") from None
        rows = _rows(name, given[gate.angles :])
        operations = [Operation(name, qubits) for qubits in rows]
        if not gate.angles:
            return Gates(operations)
        angles = [as_numbers(x, f"an angle of {name}", real=True) for x in given[: gate.angles]]
        for angle in angles:
            if angle.shape not in ((), (len(rows),)):
                raise ValueError(
                    f"an angle of `{name}` must be a number, or one for each of its {len(rows)} "
                    f"gates, got shape {angle.shape}. To batch, use `jax.vmap` or `qd.sweep`"
                )
        if len(angles) == 1 and angles[0].size == len(rows):
            return Gates(operations, [angles[0].reshape(-1)])
        xp = namespace(angles)
        table = xp.stack([xp.broadcast_to(angle, len(rows)) for angle in angles], 1)
        return Gates(operations, [table.ravel()])

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"`{name}({arguments})`: {meaning}.\n\n{example(name)}"
    make.__signature__ = signature  # type: ignore[attr-defined]
    return make


gphase = _standard("gphase", "gamma", "the global phase exp(iγ)")
x = _standard("x", "qubit", "σx")
y = _standard("y", "qubit", "σy")
z = _standard("z", "qubit", "σz")
h = _standard("h", "qubit", "the Hadamard gate, (σx + σz)/√2")
s = _standard("s", "qubit", "diag(1, i)")
sdg = _standard("sdg", "qubit", "diag(1, −i)")
t = _standard("t", "qubit", "diag(1, exp(iπ/4))")
tdg = _standard("tdg", "qubit", "diag(1, exp(−iπ/4))")
sx = _standard("sx", "qubit", "the square root of σx, exp(iπ/4)·rx(π/2)")
sxdg = _standard("sxdg", "qubit", "the inverse of `sx`")
p = _standard("p", "lam, qubit", "diag(1, exp(iλ))")
rx = _standard("rx", "theta, qubit", "exp(−iθσx/2)")
ry = _standard("ry", "theta, qubit", "exp(−iθσy/2)")
rz = _standard("rz", "theta, qubit", "exp(−iθσz/2)")
r = _standard("r", "theta, phi, qubit", "exp(−iθ(σx cos φ + σy sin φ)/2)")
u = _standard("u", "theta, phi, lam, qubit", "p(φ)·ry(θ)·p(λ)")
cx = _standard("cx", "control, target", "controlled σx")
cy = _standard("cy", "control, target", "controlled σy")
cz = _standard("cz", "control, target", "controlled σz")
ch = _standard("ch", "control, target", "controlled `h`")
cs = _standard("cs", "control, target", "controlled `s`")
csdg = _standard("csdg", "control, target", "controlled `sdg`")
csx = _standard("csx", "control, target", "controlled `sx`")
cp = _standard("cp", "lam, control, target", "controlled `p`")
crx = _standard("crx", "theta, control, target", "controlled `rx`")
cry = _standard("cry", "theta, control, target", "controlled `ry`")
crz = _standard("crz", "theta, control, target", "controlled `rz`")
cu = _standard("cu", "theta, phi, lam, gamma, control, target", "controlled exp(iγ)·u(θ, φ, λ)")
swap = _standard("swap", "a, b", "the exchange of two qubits")
iswap = _standard("iswap", "a, b", "`swap`, with a factor i on 01 and 10")
dcx = _standard("dcx", "a, b", "cx(a, b) and then cx(b, a)")
ecr = _standard("ecr", "a, b", "the echoed cross-resonance gate, (σx⊗1 − σy⊗σx)/√2")
rxx = _standard("rxx", "theta, a, b", "exp(−iθσx⊗σx/2)")
ryy = _standard("ryy", "theta, a, b", "exp(−iθσy⊗σy/2)")
rzz = _standard("rzz", "theta, a, b", "exp(−iθσz⊗σz/2)")
rzx = _standard("rzx", "theta, a, b", "exp(−iθσz⊗σx/2)")
xx_plus_yy = _standard("xx_plus_yy", "theta, beta, a, b", "exp(−iθ(exp(iβ)|01⟩⟨10| + h.c.)/2)")
xx_minus_yy = _standard("xx_minus_yy", "theta, beta, a, b", "exp(−iθ(exp(iβ)|11⟩⟨00| + h.c.)/2)")
ccx = _standard("ccx", "control1, control2, target", "the Toffoli gate, a doubly controlled σx")
ccz = _standard("ccz", "control1, control2, target", "doubly controlled σz")
cswap = _standard("cswap", "control, a, b", "the Fredkin gate, a controlled `swap`")


def unitary(matrix: Any, qubits: Any) -> Gates:
    """Any unitary, such as a pulse's propagator. The first of `qubits` is its first factor.

    `matrix` is `(2**k, 2**k)` for k `qubits`.

    Examples:
        >>> flip_first = qd.tensor(qd.sigmax(), qd.eye(2))
        >>> circuit = qd.circuits.Circuit(2, qd.circuits.gates.unitary(flip_first, [1, 0]))
        >>> print(abs(qd.circuits.simulate(circuit).state).round(3))  # |00⟩ becomes |01⟩
        [0. 1. 0. 0.]
    """
    qubits = _distinct(as_indices(qubits, "qubits"), "unitary")
    dims = matrix.dims if isinstance(matrix, Operator) else ()
    matrix, size = state_array(matrix, "matrix"), 2 ** len(qubits)
    if not qubits or matrix.shape != (size, size):
        cure = " Keep only the rows and columns of the qubit levels" if set(dims) - {2} else ""
        raise ValueError(
            f"`matrix` must have shape {(size, size)} for the qubits {qubits}, "
            f"got {matrix.shape}.{cure}"
        )
    return Gates([Operation("unitary", qubits)], matrices=[matrix[None] + 0j])


def _only_gates(given: Any, what: str) -> Gates:
    joined = as_gates(given)
    if not all(operation.is_gate for operation in joined.operations):
        raise ValueError(f"a measurement, a reset or a condition cannot be {what}")
    return joined


def _values(given: Any, count: int, what: str) -> tuple[int, ...]:
    values = as_indices(1 if given is None else given, "values")
    values *= count if np.ndim(given) == 0 else 1
    if len(values) != count or set(values) - {0, 1}:
        raise ValueError(f"`values` must list a 0 or 1 for each of {count} {what}, got {given!r}")
    return values


def controlled(gates: Any, controls: Any, *, values: Any = None) -> Gates:
    """`gates`, where the `controls` have the `values`, by default all 1.

    With the projector P on those values, the unitary U becomes P ⊗ U + (1 − P) ⊗ 1.

    Examples:
        >>> g = qd.circuits.gates
        >>> circuit = qd.circuits.Circuit(2, g.controlled(g.x(1), 0, values=0))
        >>> print(abs(qd.circuits.simulate(circuit).state).round(3))  # |00⟩ becomes |01⟩
        [0. 1. 0. 0.]
    """
    joined, qubits = _only_gates(gates, "controlled"), as_indices(controls, "controls")
    added = tuple(zip(qubits, _values(values, len(qubits), "controls"), strict=True))
    operations = [op._replace(controls=added + op.controls) for op in joined.operations]
    for operation in operations:
        _distinct(operation.all_qubits, operation.name, "qubits and controls")
    return Gates(operations, joined.angles, joined.matrices)


def inverse(gates: Any) -> Gates:
    """What undoes `gates`: the adjoint of each, in the reverse order.

    Examples:
        >>> g = qd.circuits.gates
        >>> bell = [g.h(0), g.cx(0, 1)]
        >>> undo = qd.circuits.Circuit(2, g.inverse(bell))
        >>> print(abs(qd.circuits.simulate(undo, qd.bell()).state).round(3))
        [1. 0. 0. 0.]
    """
    joined = _only_gates(gates, "inverted")
    counts = [operation.angle_count for operation in joined.operations]
    order = np.argsort(-np.repeat(np.arange(len(counts)), counts), kind="stable")
    return Gates(
        [op._replace(inverse=not op.inverse) for op in reversed(joined.operations)],
        [joined.all_angles()[order]],
        [stack[::-1] for stack in joined.stacks()],
    )


def measure(qubits: Any, bits: Any = None) -> Gates:
    """Measure σz of each qubit into a classical bit, by default the one of the same number.

    The bit is the level that was found, so 0 stands for σz = +1.

    Examples:
        >>> g = qd.circuits.gates
        >>> circuit = qd.circuits.Circuit(2, [g.x(0), g.measure([0, 1], bits=[1, 0])])
        >>> print(qd.circuits.simulate(circuit, shots=1, key=jax.random.key(0)).bits)
        [[0 1]]
    """
    qubits = as_indices(qubits, "qubits")
    bits = qubits if bits is None else as_indices(bits, "bits")
    if len(bits) != len(qubits):
        raise ValueError(f"`bits` must list one for each of {len(qubits)} qubits, got {bits}")
    return Gates([Operation("measure", (q,), bits=(b,)) for q, b in zip(qubits, bits, strict=True)])


def reset(qubits: Any) -> Gates:
    """Measure each qubit, forget the outcome, and leave it in 0.

    Examples:
        >>> g = qd.circuits.gates
        >>> circuit = qd.circuits.Circuit(2, [g.h(0), g.reset(0)])
        >>> print(abs(qd.circuits.simulate(circuit, key=jax.random.key(0)).state).round(3))
        [1. 0. 0. 0.]
    """
    return Gates([Operation("reset", (q,)) for q in as_indices(qubits, "qubits")])


def when(bits: Any, gates: Any, *, values: Any = None, otherwise: Any = None) -> Gates:
    """`gates` if the classical `bits` have the `values`, by default all 1, or else `otherwise`.

    Bits start at 0, and are tested once, before the first of the gates.

    Examples:
        >>> g = qd.circuits.gates
        >>> circuit = qd.circuits.Circuit(2, [g.h(0), g.measure(0), g.when(0, g.x(0))])  # a reset
        >>> print(abs(qd.circuits.simulate(circuit, key=jax.random.key(0)).state).round(3))
        [1. 0. 0. 0.]
    """
    bits = _distinct(as_indices(bits, "bits"), "when", "bits")
    test = Operation("if", bits=bits, values=_values(values, len(bits), "bits"))
    other = as_gates(() if otherwise is None else otherwise, "otherwise")
    rest = [Gates([Operation("else")]), other] if other.operations else []
    return as_gates([Gates([test]), gates, rest, Gates([Operation("end")])])
