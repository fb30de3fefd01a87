"""OpenQASM text and files as circuits."""

import os
from collections.abc import Mapping
from pathlib import Path

from jax.typing import ArrayLike

from ..circuit import Circuit
from .dialects import point_out_cirqs_slips
from .source import QasmError, decoded, read_file, without_comments


def _read(
    text: str, path: Path | None, inputs: Mapping[str, ArrayLike] | None
) -> tuple[Circuit, list[str]]:
    """The circuit, and the names of its bits."""
    try:
        import openqasm3.parser  # noqa: F401

        from .program import Program
    except ImportError as error:
        raise ImportError(
            "reading OpenQASM needs its reference parser: install quantumdyn's `qasm` extra"
        ) from error
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ValueError(f"`inputs` must be a dict of names and numbers, got {inputs!r}")
    program = Program(path and path.parent, inputs or {})
    source = without_comments(text, str(path) if path else None)
    point_out_cirqs_slips(text, source.file)
    try:
        return program.circuit(source), program.bit_names
    except RecursionError:
        raise source.error("conditions or aliases are nested too deeply") from None


def read_with_names(
    path: Path, inputs: Mapping[str, ArrayLike] | None = None
) -> tuple[Circuit, list[str]]:
    """A file's circuit, and the names of its bits."""
    return _read(read_file(path), path, inputs)


def from_qasm(text: str | bytes, *, inputs: Mapping[str, ArrayLike] | None = None) -> Circuit:
    """The circuit of an OpenQASM 2 or 3 program, or a `QasmError` with the line and the cause.

    Qubits and bits are numbered in the order of their declarations. `inputs` gives the values of
    `input` variables, which may be traced. Give one of bits as a whole number, with bit 0 lowest.

    A `Circuit` cannot compute with bits, so each condition becomes tests of measured ones. The
    reader may add a bit after the declared ones, for a `measure` with no target or an outcome that
    is tested after it was overwritten. It adds a last qubit if a declared bit ends with a computed
    value, as after `c[1] = !c[0]`.

    Text with no header is version 3 if it has `qubit`, `bit`, `$0` or `stdgates.inc`. The standard
    gates need no `include`, and a file's own definition replaces one of the same name.

    Examples:
        >>> qd.circuits.from_qasm("qreg q[2]; h q[0]; cx q[0], q[1];")
        Circuit(2 qubits, 0 bits, 2 operations)
    """
    text = decoded(text) if isinstance(text, bytes) else text
    if not isinstance(text, str):
        raise ValueError(f"`text` must be a string, got {type(text).__name__}. See `load_qasm`")
    if ";" not in text and text.endswith(".qasm"):
        raise QasmError("this is a file's name, not its text. Use `load_qasm`")
    return _read(text, None, inputs)[0]


def load_qasm(
    path: str | os.PathLike[str], *, inputs: Mapping[str, ArrayLike] | None = None
) -> Circuit:
    """`from_qasm` for a file, which may include others in its folder.

    Examples:
        >>> with open("bell.qasm", "w") as file:
        ...     print("qreg q[2]; h q[0]; cx q[0], q[1];", file=file)
        >>> qd.circuits.load_qasm("bell.qasm").gate_counts()
        {'h': 1, 'cx': 1}
    """
    return read_with_names(Path(path), inputs)[0]
