"""What other tools export, against their own results. See data/make_qasm_exports.py."""

import json
import os
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from circuit_references import assert_drawn_from, assert_same_but_for_a_phase
from numpy.testing import assert_allclose
from qasm_references import assert_same_chances, chances
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit.classical import expr

from quantumdyn.circuits import QasmError, from_qasm, simulate, to_qasm

STORED = Path(__file__).parent / "data" / "qasm-exports.json"
EXPORTS = json.loads(Path(os.getenv("QUANTUMDYN_QASM_EXPORTS", STORED)).read_text())["exports"]


def having(key):
    chosen = [export for export in EXPORTS if key in export]
    return pytest.mark.parametrize("export", chosen, ids=lambda export: export["name"])


def read(export):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has the phase that Qiskit and Braket give it")
        return from_qasm(export["text"], inputs=export.get("inputs"))


@having("state")
def test_gates_are_the_tools_own(export):
    circuit, expected = read(export), [1, 1j] @ np.array(export["state"])
    k = np.arange(1, 2**circuit.qubits + 1)
    state = simulate(circuit, k * np.exp(1j * k**2) / np.linalg.norm(k)).state
    if export["phase"]:
        assert_allclose(state, expected, atol=1e-11)
    else:
        # Cirq writes ten digits.
        assert_same_but_for_a_phase(state, expected, 1e-8)


@having("counts")
def test_the_tools_counts_have_our_distribution(export):
    circuit, bits = read(export), len(next(iter(export["counts"])))
    exact = chances(circuit, bits)
    assert_drawn_from(export["counts"], exact)
    assert_same_chances(chances(from_qasm(to_qasm(circuit)), bits), exact)


@pytest.mark.parametrize("name", ["qiskit 3 switch", "pytket conditions"])
def test_conditions_need_no_further_bits_or_qubits_and_run(name):
    circuit = read(export := next(export for export in EXPORTS if export["name"] == name))
    assert (circuit.qubits, circuit.bits) == (3, len(next(iter(export["counts"]))))
    counts = simulate(circuit, shots=2000, key=jax.random.key(0)).counts()
    assert_drawn_from(counts, chances(circuit))


def test_qiskits_variables_shifts_and_indices():
    theirs = QuantumCircuit(3, 3)
    (c,) = theirs.cregs
    theirs.h([0, 1])
    theirs.measure([0, 1], [0, 1])
    doubled = theirs.add_var("doubled", expr.shift_left(c, 1))
    theirs.measure(2, 0)
    with theirs.switch(expr.bit_and(doubled, 6)) as case, case(2, 4):
        theirs.x(2)
    theirs.measure(2, 2)
    theirs.store(c[0], expr.logic_not(expr.index(doubled, 1)))
    expected = {f"{1 - a}{b}{a ^ b}": 0.25 for a in (0, 1) for b in (0, 1)}
    assert_same_chances(chances(from_qasm(qasm3.dumps(theirs)), 3), expected)


CIRQ = '// Generated from Cirq v1.7.0\nOPENQASM 3.0;\ninclude "stdgates.inc";\nqubit[2] q;\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bit[2] m_a;\nif (m_a==2) x q[0];\n", "line 6: the first bit of `m_a`"),
        (
            "bit[1] m_a;\n// Operation: H**0.3(q(1)).with_classical_controls(a)\n"
            "if (m_a!=0) ry(pi*0.25) q[1];\nrx(pi*0.3) q[1];\nry(pi*-0.25) q[1];\n",
            "line 7: .* `if` on only the first",
        ),
    ],
)
def test_an_export_that_is_not_cirqs_circuit_is_pointed_out(text, message):
    with pytest.warns(UserWarning, match=message):
        from_qasm(CIRQ + text)


def test_a_files_own_gate_replaces_a_tools_but_does_not_change_the_others():
    own = "qubit[2] q; gate cx a, b { cz a, b; } gate v a { h a; } v q[0]; cnot q[0], q[1];"
    assert from_qasm(own).gate_counts() == {"h": 1, "cx": 1}
    quantinuum = 'include "hqslib1_dev.inc"; opaque ZZ a, b; qreg q[2]; sleep(1) q; ZZ q[0], q[1];'
    assert from_qasm(quantinuum).gate_counts() == {"rzz": 1}


@pytest.mark.parametrize(
    ("modifiers", "phase"),
    [
        ("pow(1/2) @ z", np.pi / 2),
        ("inv @ pow(0.5) @ z", -np.pi / 2),
        ("pow(0.5) @ inv @ z", np.pi / 2),
        ("pow(0.5) @ pow(2) @ z", 0),
        ("pow(3) @ pow(0.25) @ p(4)", 0.75 * (4 - 2 * np.pi)),
        ("pow(0.5) @ root", np.pi / 4),
        ("ctrl @ pow(-0.5) @ gphase(1)", -0.5),
    ],
)
def test_a_fractional_power_is_the_principal_one(modifiers, phase):
    circuit = from_qasm(f"qubit q; gate root a {{ pow(0.5) @ z a; }} {modifiers} q;")
    state = simulate(circuit, [0.6, 0.8]).state
    assert_allclose(state, [0.6, 0.8 * np.exp(1j * phase)], atol=1e-14)


def test_a_traced_input_has_no_fractional_power():
    text = "input float a; qubit q; pow(0.5) @ rx(a) q;"
    with pytest.raises(QasmError, match="traced"):
        jax.jacfwd(lambda a: from_qasm(text, inputs={"a": a}))(0.3)
