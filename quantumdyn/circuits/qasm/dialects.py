"""What a tool says outside the language: Braket's pragmas, and Cirq's comments."""

import re
import warnings

import numpy as np

from .source import Text

_UNITARY = re.compile(r"braket\s+unitary\s*\(\s*\[\s*\[(.*)\]\s*\]\s*\)([^()]*)")
# These ask for results, or forbid a compiler to change gates. The circuit is the same.
_HARMLESS = re.compile(r"braket\s+(result|verbatim)\b")
_MOST_DEFECT = 0.01  # of ‖U†U − 1‖. The simulation's `error` counts a smaller one

_HALF_CONDITIONED = re.compile(
    r"^// Operation: .*with_classical_controls.*\n(if .*)\n(?!if |\s*$|//)", re.MULTILINE
)
_WIDE_REGISTER = re.compile(r"^(?:creg (\w+)\[(\d{1,4})\]|bit\[(\d{1,4})\] (\w+));", re.MULTILINE)
_EQUALITY = re.compile(r"(?:^if \(|&& )(\w+)==(\d{1,99})", re.MULTILINE)


def pragma(statement: Text) -> tuple[np.ndarray, str] | None:
    """The matrix of Braket's `unitary` and the text of its qubits, or None if it does nothing."""
    command = statement.text.removeprefix("#").removeprefix("pragma").strip()
    if unitary := _UNITARY.fullmatch(command):
        return _matrix(statement, unitary[1]), unitary[2].rstrip("; \t")
    if _HARMLESS.match(command):
        return None
    if "noise" in command.lower():
        raise statement.error("this pragma adds noise, which a circuit on a ket cannot represent")
    if command.startswith("braket"):
        raise statement.error(
            "this pragma of Braket's is not `result`, `verbatim`, or `unitary([[...], ...])` and "
            "its qubits on one line"
        )
    # The specification asks that an unknown one be passed over.
    warnings.warn(str(statement.error(f"the pragma {command[:40]!r} is ignored")), stacklevel=2)
    return None


def _matrix(statement: Text, text: str) -> np.ndarray:
    # Braket writes an entry as `0.5 - 0.5im`, and has written `0.5 + -0.5im`.
    rows = re.sub(r"\s", "", text).replace("im", "j").replace("+-", "-").split("],[")
    try:
        matrix = np.array([[complex(entry) for entry in row.split(",")] for row in rows])
    except ValueError:
        raise statement.error(
            "a `unitary` needs equal rows of numbers like `0.6 + 0.8im`"
        ) from None
    with np.errstate(all="ignore"):
        is_square = matrix.shape[0] == matrix.shape[1]
        if not is_square or not (
            np.linalg.norm(matrix.conj().T @ matrix - np.eye(len(matrix))) <= _MOST_DEFECT
        ):
            raise statement.error("the matrix of this pragma is not unitary")
    return matrix


def point_out_cirqs_slips(text: str, file: str | None) -> None:
    """Where Cirq's export is valid, but is not the circuit that Cirq itself would run."""
    if "// Generated from Cirq" not in text[:200]:
        return
    source = Text(text.replace("\r\n", "\n"), 1, file)

    def warn(cause: str, offset: int) -> None:
        message = source.error(f"{cause}. The file is read as it stands", offset)
        warnings.warn(str(message), stacklevel=3)

    if found := _HALF_CONDITIONED.search(source.text):
        cause = "Cirq wrote a conditional operation as several gates, with `if` on only the first"
        warn(cause, found.start(1))
    sizes = {m[1] or m[4]: int(m[2] or m[3]) for m in _WIDE_REGISTER.finditer(source.text)}
    for found in _EQUALITY.finditer(source.text):
        digits = format(int(found[2]), f"0{sizes.get(found[1], 1)}b")
        if digits != digits[::-1]:
            cause = (
                f"the first bit of `{found[1]}` is its highest in Cirq, and its lowest in OpenQASM"
            )
            warn(cause, found.start())
            break
