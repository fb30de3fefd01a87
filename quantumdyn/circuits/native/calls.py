"""Plain calls of the gate kernels, on NumPy's arrays. Nothing is traced or compiled."""

from collections.abc import Sequence

import numpy as np

from ..._precision import complex_dtype, real_dtype
from ...engines.native import library
from ..paulis import PauliSum
from .description import Task, as_words, heading

# The kinds of work that `counted` tells apart, in the order of native/circuits/counts.h.
KERNELS = (
    "passes",
    "tile copies",
    "light sweeps",
    "one-qubit matrices",
    "two-qubit matrices",
    "wide matrices",
    "phase sweeps",
    "mixed phase sweeps",
    "phase tables",
)
# Work on fewer amplitudes than this, counted for each word and matrix entry of a circuit or for
# each Pauli string, ends in a moment. It needs no progress bar, and no thread that Ctrl-C can stop.
_BRIEF = 1 << 28


def _call(
    task: Task, qubits: int, words: np.ndarray, inputs: list[np.ndarray], *outputs: np.ndarray
) -> None:
    description = np.concatenate([heading(task, qubits), words])
    is_brief = task != Task.FORWARD or (len(words) + inputs[1].size) << qubits < _BRIEF
    library.call_circuit(description, inputs, outputs, is_brief=is_brief)


def _qubits_of(state: np.ndarray) -> int:
    return len(state).bit_length() - 1


def new_state(qubits: int) -> np.ndarray:
    """Room for one, which JAX can take over."""
    return library.empty((2**qubits,), complex_dtype())


def evolve(
    words: np.ndarray,
    numbers: tuple[np.ndarray, np.ndarray],
    record: np.ndarray,
    psi0: np.ndarray | None,
    state: np.ndarray,
) -> np.ndarray:
    """Write the final `state`, which may be `psi0` itself, and return the new packed record.

    Args:
        words: A `described` circuit.
        numbers: Its angles, and the entries of its matrices.
        record: The `packed` record with the draws for its measurements.
        psi0: The first state, or None for all zeros.
        state: Room for the last.
    """
    after, first = np.empty_like(record), state[:0] if psi0 is None else psi0
    _call(Task.FORWARD, _qubits_of(state), words, [*numbers, record, first], state, after)
    return after


def counted(words: np.ndarray, qubits: int, *, from_zero: bool) -> dict[str, float]:
    """How much work of each kind a run takes, mostly in amplitudes."""
    counts = np.empty(len(KERNELS))
    _call(Task.COUNT, qubits, words, [np.array([from_zero], real_dtype())], counts)
    return dict(zip(KERNELS, counts.tolist(), strict=True))


def marginal(state: np.ndarray, kept: Sequence[int]) -> np.ndarray:
    """The probabilities of the `kept` qubits. With none, it is the squared norm."""
    qubits, chances = _qubits_of(state), library.empty((2 ** len(kept),), np.dtype(float))
    places = [qubits - 1 - qubit for qubit in reversed(kept)]
    _call(Task.MARGINAL, qubits, as_words([len(kept), *places]), [state], chances)
    return chances


def expectation(observable: PauliSum, state: np.ndarray) -> np.ndarray:
    """Of a sum of Pauli strings."""
    strings, qubits = observable.strings, _qubits_of(state)
    group, member = np.nonzero(observable.weights)
    # The lowest bit of a real number's index tells the imaginary part from the real one. The
    # factor −i of an odd number of σy exchanges the two, and negates one.
    odd = strings.odd[group]
    masks = np.column_stack(
        [2 * strings.flips[group] + odd, 2 * strings.signs[group, member] + odd]
    )
    weights = observable.weights[group, member]
    # Python sees Ctrl-C only between calls, so a long sum is taken in brief parts.
    size, part, total = max(1, _BRIEF >> qubits), np.empty(()), np.zeros(())
    for first in range(0, len(weights), size):
        some = slice(first, first + size)
        _call(Task.PAULI_SUM, qubits, as_words(masks[some]), [state, weights[some]], part)
        total += part
    return total


def samples(state: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """As `readout.sampler`, the qubits' values for each row of uniform `draws`."""
    qubits, indices = _qubits_of(state), np.empty(len(draws))
    _call(Task.SAMPLE, qubits, as_words([]), [state, np.ascontiguousarray(draws, float)], indices)
    bits = np.unpackbits(indices.astype(">u8").view(np.uint8).reshape(-1, 8), axis=1)
    return bits[:, 64 - qubits :].view(np.int8)
