import json
import os
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from circuit_references import (
    assert_drawn_from,
    assert_same_but_for_a_phase,
    distribution,
    random_ket,
    random_pair,
    state_of,
)
from numpy.testing import assert_allclose
from qiskit import QuantumCircuit, qasm2, qasm3
from qiskit.circuit import Parameter
from qiskit.circuit.random import random_circuit

from quantumdyn.circuits import Circuit, QasmError, from_qasm, load_qasm, simulate, to_qasm
from quantumdyn.circuits import gates as g
from quantumdyn.cli import main

KEY = jax.random.key(0)


def qiskit_2(text):
    return qasm2.loads(text, custom_instructions=qasm2.LEGACY_CUSTOM_INSTRUCTIONS)


def assert_same_gates(found, expected):
    assert found._structure.operations == expected._structure.operations
    assert_allclose(found.angles, expected.angles, atol=1e-15)


@pytest.mark.parametrize("export", [qasm2.dumps, qasm3.dumps])
def test_qiskits_random_circuits(export):
    psi0 = random_ket(np.random.default_rng(0), 5)
    for seed in range(8):
        theirs = random_circuit(5, 8, seed=seed)
        state = simulate(from_qasm(export(theirs)), psi0).state
        assert_same_but_for_a_phase(state, state_of(theirs, psi0), 1e-11)


@pytest.mark.slow
def test_qiskits_random_circuits_that_measure_on_the_way():
    for seed in range(4):
        theirs = random_circuit(3, 6, measure=True, conditional=True, reset=True, seed=seed)
        for export in (qasm2.dumps, qasm3.dumps):
            counts = simulate(from_qasm(export(theirs)), shots=4000, key=KEY).counts()
            assert_drawn_from(counts, distribution(theirs))


FOLDER = os.getenv("QUANTUMDYN_QASM_FOLDER")


@pytest.mark.skipif(not FOLDER, reason="QUANTUMDYN_QASM_FOLDER names no folder of files")
@pytest.mark.parametrize("path", sorted(Path(FOLDER).glob("*.qasm")) if FOLDER else [], ids=str)
def test_a_folder_of_files(path):
    try:
        theirs = qiskit_2(path.read_text(encoding="utf-8-sig"))
    except qasm2.QASM2ParseError as error:
        line = re.search(r":(\d+),", str(error))[1]
        with pytest.raises(QasmError, match=f"line {line}: "):
            load_qasm(path)
        return
    result = simulate(load_qasm(path), shots=4000, key=KEY)
    if "measure" in theirs.count_ops():
        assert_drawn_from(result.counts(), distribution(theirs))
    bare = theirs.remove_final_measurements(inplace=False)
    if not {"measure", "reset", "if_else"} & set(bare.count_ops()):
        assert_allclose(result.state, state_of(bare), atol=1e-12)


def test_every_gate_of_the_extended_library_has_qiskits_phase():
    rng, lines = np.random.default_rng(0), ['OPENQASM 2.0; include "qelib1.inc"; qreg q[5];']
    for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS:
        if gate.name not in ("delay", "u0"):
            angles = ",".join(map(str, rng.uniform(-7, 7, gate.num_params)))
            qubits = ",".join(f"q[{q}]" for q in rng.permutation(5)[: gate.num_qubits])
            lines.append(f"{gate.name}({angles}) {qubits};")
    text, psi0 = "\n".join([*lines, "U(1,2,3) q; CX q[0],q[1]; u0(2) q;"]), random_ket(rng, 5)
    assert_allclose(
        simulate(from_qasm(text), psi0).state, state_of(qiskit_2(text), psi0), atol=1e-14
    )


UNTIDY = (
    '\ufeff// Schrödinger’s /* file; {\r\ninclude "qelib1.inc";\r\n'
    "qreg in[2]; qreg output [ 2 ] ; creg bit[2];\r\n"
    "gate swap a, b { cz a, b; }  gate pow(angle, b) c\r\n{ rx(-angle^2 + 2*b^2/ln(2)) c; }\r\n"
    "opaque unused(a) b; pow(.5, 1e-1) in; swap in, output; cx in[1], output;;\r\n"
    "barrier in, output[0]; if(bit==2) measure output -> bit; rz(1/2) in[0];"
)


def test_an_untidy_file_of_version_2():
    measure = g.when([0, 1], g.measure([2, 3], [0, 1]), values=[0, 1])
    first = [g.rx(-0.25 + 0.02 / np.log(2), [0, 1]), g.cz([0, 1], [2, 3]), g.cx(1, [2, 3])]
    for text in (UNTIDY, UNTIDY.encode(), UNTIDY[1:].encode("utf-16")):
        assert_same_gates(from_qasm(text), Circuit(4, [first, measure, g.rz(0.5, 0)]))


MODERN = """OPENQASM 3.0; include "stdgates.inc";
const int n = 6 / 2; input float[64] θ; qubit[n] q; qubit r; bit[2] c;
gate g(a) x, y { gphase(a); rz(2 * a) x; cx x, y; }
let pair = q[0] ++ r;
for int i in [0:2:n] { h q[i]; }  for float w in {0.5, 2} p(w * θ) q[-1];
negctrl @ inv @ g(π / 4) q[1], pair[0], pair[1];
pow(-2) @ s q[{0, 1}]; ctrl(2) @ gphase(1) q[0], q[1];
box { delay[100ns] q; } c = measure q[1:2];
if (!c[0] && c[1]) x r; else if (c != 0b11) { reset r; }
"""


def test_the_static_part_of_version_3():
    inner = g.inverse([g.gphase(np.pi / 4), g.rz(np.pi / 2, 0), g.cx(0, 3)])
    gates = [g.h([0, 2]), g.p([1.5, 6], [2, 2]), g.controlled(inner, 1, values=[0])]
    gates += [g.inverse(g.s([1, 1, 0, 0])), g.controlled(g.gphase(1), [0, 1])]
    found = from_qasm(MODERN, inputs={"θ": 3})
    expected = Circuit(4, [gates, g.measure([1, 2], [0, 1])])
    count = len(expected._structure.operations)
    assert found._structure.operations[:count] == expected._structure.operations
    assert_allclose(found.angles, expected.angles)
    rest = [(op.name, op.inverse, op.values) for op in found._structure.operations[count:]]
    assert [op[1:] for op in rest if op[0] == "if"] == [(False, (0, 1)), (True, (1, 1))]
    assert " ".join(op[0] for op in rest) == "if x else if reset end end"


@pytest.mark.parametrize(
    ("version", "text", "expected"),
    [
        (2, "opaque delay_140(t) a; delay_140(10) q[0]; x q[0];", g.x(0)),
        (2, "gphase(0.3) q[0]; gphase(0.1) ;", [g.gphase(0.3), g.gphase(0.1)]),
        (2, "gate gphase(t) a { rz(t) a; } gphase(0.3) q[0];", g.rz(0.3, 0)),
        (2, "gate f in { x in; } f q[1];", g.x(1)),
        (3, "const angle a = -pi/2; crz(a) q[0], q[1];", g.crz(1.5 * np.pi, 0, 1)),
        (3, "const angle[2] a = 1.0; rx(a) q[0];", g.rx(np.pi / 2, 0)),
        (3, "for angle a in {0.5, 1} rx(a / 2) q[0];", g.rx([0.25, 0.5], [0, 0])),
        (3, "rx(-7 % 3) q[0]; rx(floor(3.5) / 2) q[7 / 4];", g.rx([-1, 1.5], [0, 1])),
        (3, "stretch s; duration d = 10ns; delay[d] q; x q[0];", g.x(0)),
        (3, "if (c[0] & c[1]) x q[0];", g.when([0, 1], g.x(0))),
    ],
)
def test_what_other_tools_write(version, text, expected):
    found = from_qasm(f"OPENQASM {version}.0; qreg q[2]; creg c[2]; {text}")
    assert_same_gates(found, Circuit(2, expected))


def test_a_condition_that_never_holds_is_left_out_of_version_2():
    text = to_qasm(from_qasm("qreg q[1]; creg c[2]; if (c == 5) x q; h q;"), version=2)
    assert_same_gates(from_qasm(text), Circuit(1, g.h(0)))


def test_qiskits_parameters_are_inputs_that_may_be_traced():
    theirs = QuantumCircuit(1)
    theirs.rx(2 * Parameter("a").sin(), 0)
    circuit = jax.jacfwd(lambda a: from_qasm(qasm3.dumps(theirs), inputs={"a": a}))(0.3)
    assert_allclose(circuit.angles, [2 * np.cos(0.3)])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ctrl @ u3(1,2,3) q[0], q[1];", "phase"),
        ("rx(1/2) q;", "integers"),
        ("bit[2] c = measure q; if (int[2](c) == 3) x q;", "signed"),
        ("#pragma other tool", "ignored"),
    ],
)
def test_what_readers_disagree_on_is_pointed_out(line, message):
    with pytest.warns(UserWarning, match=f"line 2: .*{message}"):
        from_qasm(f"qubit[2] q;\n{line}")


@pytest.mark.medium
@pytest.mark.parametrize("version", [2, 3])
def test_exports_read_back(version):
    rng = np.random.default_rng(version)
    (ours, theirs), psi0 = random_pair(rng, 5, 100), random_ket(rng, 5)
    text, expected = to_qasm(ours, version=version), state_of(theirs, psi0)
    state = simulate(from_qasm(text), psi0).state
    if version == 3:
        assert_allclose(state, expected, atol=1e-12)
    else:
        assert_same_but_for_a_phase(state, expected)
        assert_same_but_for_a_phase(state_of(qasm2.loads(text), psi0), expected)


def test_conditions_export():
    start = [g.h(range(3)), g.measure(range(3))]
    ours = Circuit(3, [start, g.when([2, 1], g.x(0), values=[1, 0]), g.when(0, g.reset(1))])
    assert "if (c1 == 2) x q[0];" in to_qasm(ours, version=2)
    assert qiskit_2(to_qasm(ours, version=2)).count_ops()["if_else"] == 2
    nested = Circuit(3, [start, g.when([0, 2], g.when(1, g.x(0)), values=[0, 1], otherwise=g.y(1))])
    assert_same_gates(from_qasm(to_qasm(nested)), nested)
    for circuit in (nested, Circuit(3, g.when(0, [g.measure(0), g.x(1)]))):
        with pytest.raises(ValueError, match="version=3"):
            to_qasm(circuit, version=2)


DOUBLING = "gate g0 a { }" + "".join(f"gate g{i + 1} a {{ g{i} a; g{i} a; }}" for i in range(60))
WIDE = "bit[16] w; for int i in [0:15] w[i] = measure q[0]; "


@pytest.mark.parametrize(
    ("version", "text", "message"),
    [
        (2, "measure r[0] -> c[0];", "register `r` is not declared"),
        (2, "h q[2];", r"`q\[2\]` is out of range"),
        (2, "h q[-1];", "out of range"),
        (2, "h c;", "not a register of qubits"),
        (2, "foo q;", "`foo` is not defined"),
        (2, "rx q;", "takes 1 parameters"),
        (2, "cx q[0];", "acts on 2 qubits"),
        (2, "cx q[0], q;", "same qubit twice"),
        (2, "qreg in[3]; cx q, in;", "differ in size"),
        (2, "qreg q[1];", "declared twice"),
        (2, "measure q[0] -> c;", "1 qubits are measured into 2"),
        (2, "rx(1/0) q;", "no finite real value"),
        (2, "rx(9^9^9^9) q;", "no finite real value"),
        (2, "rx(1e999) q;", "not finite"),
        (2, "rx(in) q;", "`in` is not defined"),
        (2, "rx(1.2.3) q;", "syntax error"),
        (2, "h q[0] x q[1];", "syntax error at `x`"),
        (2, "h q[0]", "has no `;`"),
        (2, "h q[0;", "never closed"),
        (2, "/* h q;", "no closing"),
        (2, "\x1b[31mh q;", "colour codes"),
        (2, "h q ?;", "syntax error"),
        (2, "gate f a { f a; }", "`f` is not defined"),
        (2, "gate f a { h q; }", "must act on"),
        (2, "opaque f a; f q;", "opaque"),
        (2, 'include "other.inc";', "load_qasm"),
        (2, "qreg r[99999999999];", "limit of 10,000"),
        (2, DOUBLING + "g60 q;", "limit of 5,000,000"),
        (2, "rx(" + "(" * 99 + "1" + ")" * 99 + ") q;", "limit of 40"),
        (2, "rx(" + "1+" * 99999 + "1) q;", "limit of 50,000"),
        (2, "rx(" + "-" * 2000 + "1) q;", "too deeply"),
        (3, "for int i in [0:999] for int j in [0:999] for int k in [0:999] { }", "limit of 5,"),
        (3, "pow(10 ** 9) @ x q;", "limit of 5,"),
        (3, "for int i in [1:3] rx(i/2) q;", "division of integers"),
        (3, "rx(1/0) q;", "division by zero"),
        (3, "const uint[2] a = 5;", "does not fit"),
        (3, "gate f(n) a { pow(n) @ x a; }", "not known before"),
        (2, "qubit r;", "keyword of version 3"),
        (3, "while (c[0]) { h q; }", "`while` on measured bits"),
        (3, "while (true) { }", "limit of 10,000 turns"),
        (3, "while (true) { c[0] = measure q[0]; if (c[0]) break; }", "only a measurement ends"),
        (
            3,
            "for int i in [0:999] for int j in [0:999] for int k in [0:i + 999] h q;",
            "their turns",
        ),
        (3, "rx(" + "1+" * 9999 + "1) q;", "operators in a row"),
        (3, "c = measure q; h q[c[0]];", "depends on a measurement"),
        (3, "c = measure q; if (c - 1 == 3) h q;", "overflow"),
        (3, "c = measure q; if (~1 == c) h q;", "overflow"),
        (3, "c = measure q; if (2 / int(c) == 1) h q;", "division by zero"),
        (3, WIDE + "if (popcount(w) == 8) h q;", "limit of 1,000 tests"),
        (3, WIDE + "rx(0.1 * w) q;", "limit of 1,024 values"),
        (3, "switch (c) { case 1 { } case 0, 1 { } }", "comes twice"),
        (3, "const int n = 1; n = 2;", "constant"),
        (3, "const int n = 1.5;", "whole number"),
        (3, "float a = 1; gate f b { rx(a) b; } f q; a = 2;", "not known before"),
        (3, "const angle a = 1; rx(int(a)) q;", "cannot be converted"),
        (3, "rx(2im) q;", "real number"),
        (3, "rx(mod(1)) q;", "takes 2 arguments"),
        (3, "rx(sinc(1)) q;", "not a known function"),
        (3, "rx(1 << 10 ** 9) q;", "shift"),
        (3, "array[int, 2] a;", "arrays"),
        (3, "def f() { }", "`def` is not supported"),
        (3, "#pragma braket noise bit_flip(0.1) q[0]", "adds noise"),
        (3, "#pragma braket unitary([[1, 1], [0, 1]]) q[0]", "not unitary"),
        (3, "#pragma braket unitary([[0, 1], [1]]) q[0]", "equal rows"),
        (3, "#pragma braket unitary([[0, 1], [1, 0]]) q", "does not fit 2"),
        (3, "#pragma braket unitary([[0, 1],", "on one line"),
        (3, "cc_prx(1, 2, 0) q[0];", "no `measure_ff`"),
        (2, "cnot q[0], q[1];", "`cnot` is not defined"),
        (2, "c = RNGnum();", "not a known function"),
        (3, "input float a;", "has no value"),
        (3, "h $0;", "cannot be mixed"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_an_error_names_the_line_and_the_cause(version, text, message, capsys):
    with pytest.raises(QasmError, match=f"^line 5: .*{message}"):
        from_qasm(f"OPENQASM {version}.0; /* a\ncomment */ qreg q[2];\r\n\ncreg c[2];\n{text}")
    assert not capsys.readouterr().err


def test_only_files_beside_a_circuit_are_included(tmp_path):
    folder = tmp_path / "circuits"
    folder.mkdir()
    for place in (folder / "own.inc", tmp_path / "outside.inc"):
        place.write_text("gate f a { x a; }")
    (folder / "link.inc").symlink_to(tmp_path / "outside.inc")
    (folder / "loop.inc").write_text('include "loop.inc";')
    (folder / "bad.inc").write_text("\ngate f a { y b; }")

    def load(name):
        (folder / "main.qasm").write_text(f'include "{name}"; qreg q[1]; f q;')
        return load_qasm(folder / "main.qasm")

    assert_same_gates(load("own.inc"), Circuit(1, g.x(0)))
    refusals = dict.fromkeys(["../outside.inc", tmp_path / "outside.inc", "link.inc"], "no file")
    for name, message in (refusals | {"loop.inc": "itself", "bad.inc": "bad.inc, line 2"}).items():
        with pytest.raises(QasmError, match=message):
            load(name)


CLASSICAL = """OPENQASM 3.0; qubit[2] q; bit[2] c; uint[2] v = 1; angle[4] a = pi / 2; bool b;
#pragma braket unitary([[0, 1.0im], [1.0, 0]]) q[0]
c = measure q; v ^= c << 1; a += a * 3; b = !c[0] || v < 2; measure q[0];
switch (int(c)) { case 0, 1 { pow(0.5) @ v q[0]; } default { rx(-a + mod(5, 2)) q[1]; } }
for bit k in c { if (k) break; c[0] = popcount(rotl(v, 1)) == float(b); }
"""


def mutated(rng, tokens, spare):
    tokens = list(tokens)
    for _ in range(rng.integers(1, 4)):
        place = rng.integers(len(tokens))
        tokens[place : place + rng.integers(3)] = rng.choice(spare, rng.integers(3))
    return "".join(tokens)


@pytest.mark.medium
@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_damaged_files_raise_only_our_error(count):
    rng = np.random.default_rng(count)
    texts = [UNTIDY, MODERN.replace("input float[64] θ", "const float θ = 3")]
    texts.append(CLASSICAL)
    files = [re.findall(r"\w+|\s+|.", text) for text in texts]
    spare = [
        *files[0],
        *files[1],
        *files[2],
        "9" * 5000,
        "1e400",
        "0x",
        "$1",
        "²",
        "-1",
        "'",
        "@a\n",
        "#",
    ]
    refused = 0
    for _ in range(count):
        text = mutated(rng, files[rng.integers(3)], spare)
        with warnings.catch_warnings(action="ignore"):
            try:
                assert np.isfinite(from_qasm(text).angles).all()
            except QasmError as error:
                refused += 1
                assert 1 <= error.line <= len(text.splitlines()) + 1
    assert count / 2 < refused < count


def test_the_command_prints_counts_and_their_order(tmp_path, capsys):
    path = tmp_path / "a.qasm"
    path.write_text(
        "qreg q[2]; creg a[1]; creg b[2]; x q[0]; measure q -> b; measure q[0] -> a[0];"
    )
    assert main(["circuit", str(path), "--shots", "7", "--seed", "1"]) == 0
    assert capsys.readouterr().out.endswith("# bits from left to right: a[0] b[0] b[1]\n110 7\n")
    main(["circuit", str(path), "--shots", "7", "--reverse", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["counts"] == {"011": 7} and report["bits"] == ["b[1]", "b[0]", "a[0]"]
    for text, message in (("qreg q[1];\nh r;", "line 2"), ("qreg q[50];", "50 qubits")):
        path.write_text(text)
        with pytest.raises(SystemExit, match="2"):
            main(["circuit", str(path)])
        assert message in capsys.readouterr().err
