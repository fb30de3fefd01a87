"""The exact distribution of a circuit's bits, by following every branch."""

import itertools
from collections import Counter

import numpy as np

from quantumdyn.circuits.qasm.powers import matrix_of


def chances(circuit, bits=None):
    """Of each string of the first `bits`, with bit 0 on the left."""
    qubits, angles = circuit.qubits, iter(np.asarray(circuit.angles).tolist())
    levels = np.arange(2**qubits)
    # Density matrices, by the values of the bits and the answers of the tests around.
    branches = {((0,) * circuit.bits, ()): np.diag(levels == 0).astype(complex)}
    for op in circuit._structure.operations:
        if op.is_gate:
            gate = matrix_of([op], list(itertools.islice(angles, op.angle_count)), [], qubits)
        found = Counter()
        for (values, answers), rho in branches.items():
            if op.name == "if":
                holds = tuple(values[bit] for bit in op.bits) == op.values
                found[values, (*answers, holds != op.inverse)] += rho
            elif op.name in ("else", "end"):
                found[values, answers[:-1] + (not answers[-1],) * (op.name == "else")] += rho
            elif not all(answers):
                found[values, answers] += rho
            elif op.is_gate:
                found[values, answers] += gate @ rho @ gate.conj().T
            else:
                mask = 1 << (qubits - 1 - op.qubits[0])
                for outcome in (0, 1):
                    kept = levels & mask == mask * outcome
                    order = levels ^ (mask * outcome * (op.name == "reset"))
                    part = (rho * np.outer(kept, kept))[np.ix_(order, order)]
                    new = tuple(outcome if i in op.bits else x for i, x in enumerate(values))
                    if part.trace().real > 1e-14:
                        found[new, answers] += part
        branches = found
    total = Counter()
    for (values, _), rho in branches.items():
        total["".join(map(str, values[:bits]))] += rho.trace().real
    return total


def assert_same_chances(found, expected):
    keys = sorted({*found, *expected})
    np.testing.assert_allclose(
        *([x.get(k, 0) for k in keys] for x in (found, expected)), atol=1e-10
    )
