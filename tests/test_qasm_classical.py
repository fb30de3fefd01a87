"""OpenQASM's classical values and control flow, against its specification and against Python."""

from collections import Counter

import jax
import numpy as np
import pytest
from numpy import pi
from numpy.testing import assert_allclose
from qasm_references import assert_same_chances, chances

from quantumdyn._counts import named_inputs
from quantumdyn.circuits import from_qasm, simulate, to_qasm

DECLARED = """qubit q; const angle a = pi / 2; const uint[6] n = 37; bit[8] r = "10001111";
angle[4] b = 7 * (pi / 8); angle[4] c = pi / 8; angle[4] d = 5 * (pi / 4); uint[4] two = 2;"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        "-a": 1.5 * pi,
        "a - pi": 1.5 * pi,
        "3 * a + a": 0,
        "a * 5": pi / 2,
        "a * -1": 1.5 * pi,
        "-a / 2": 0.75 * pi,
        "a * 0.5": pi / 4,
        "float(a) - pi": -pi / 2,
        "sin(-a)": -1,
        "angle(-pi / 2)": 1.5 * pi,
        "b + c": pi,
        "c - b": 1.25 * pi,
        "b / two": 3 * pi / 8,
        "two * d": pi / 2,
        "d / c": 10,
        "d + a + a": pi / 4,
        "(d - c) << 2": pi / 2,
        "(d - c) >> 2": pi / 4,
        "~c": 1.75 * pi,
        "2 * d < d": 1,
        "b + c == pi": 1,
        "angle[8](tau * (127. / 512.))": pi / 2,
        "angle[2](angle[3](3 * pi / 4)) + angle[2](angle[3](pi / 4))": pi,
        'angle[4]("0110")': 0.75 * pi,
        "uint[4](bit[4](d))": 10,
        "+0.5": 0.5,
        "1 - +2 * +-1e+1": 21,
        "mod(5, 2) + mod(-5.5, 2)": -0.5,
        "pow(2, 3) + abs(-1) + sign(-3)": 8,
        "ceiling(7 / 2.0) + int(7 / 2) + int(-2.7)": 5,
        "real((1 + 2im) * 1im) + imag(sqrt(-4 + 0im))": 0,
        "int[4](uint[4](13))": -3,
        "uint[4](-3) + bool(0.2) + !3": 14,
        "popcount(n) + n[2]": 4,
        "rotl(n, 3) + rotr(n, 1)": 44 + 50,
        "n[0:2] * 100 + 2 * n": 574,
        "r << 1": 0b00011110,
        "rotl(r, 2)": 0b00111110,
        "~r ^ 1 | 2": 0b01110011,
        "int[8](r) >> 2": -29,
        "~5 & 7": 2,
    }.items(),
)
def test_an_expression_has_the_specifications_value(expression, expected):
    circuit = from_qasm(f"{DECLARED} rx({expression}) q; r = 0;")
    assert_allclose(circuit.angles, [expected], atol=1e-14)


def test_integers_divide_as_integers_except_in_brakets_formulas():
    with pytest.warns(UserWarning, match="division of integers"):
        assert from_qasm("qubit q; rx(ceiling(7 / 2)) q;").angles == [3]
    assert from_qasm("input float n; qubit q; rx(n + 1/2) q;", inputs={"n": 3}).angles == [3.5]
    for text in (
        "input int n; qubit q; rx(n / 2) q;",
        "input float n; qubit q; for int i in [0:1] rx(n * (i / 2)) q;",
    ):
        with pytest.raises(ValueError, match="division of integers"):
            from_qasm(text, inputs={"n": 3})


def test_an_input_of_bits_is_given_as_a_whole_number():
    text = "input bit[3] b; qubit q; for int i in [0:2] if (b[i]) rx(i) q;"
    assert_allclose(from_qasm(text, inputs={"b": 0b110}).angles, [1, 2])
    with pytest.raises(ValueError, match="does not fit"):
        from_qasm(text, inputs={"b": 8})


@pytest.mark.parametrize("kind", ["angle", "angle[20]"])
def test_a_traced_angle_wraps_and_has_a_derivative(kind):
    def angles(a):
        return from_qasm(f"input {kind} a; qubit q; rx(-a) q; rx(5 * a + pi) q;", inputs={"a": a})

    value, slope = jax.jvp(lambda a: angles(a).angles, (1.0,), (1.0,))
    assert_allclose(value, [2 * pi - 1, 5 - pi], atol=2e-5)
    assert_allclose(value, angles(1.0).angles, atol=1e-12)
    assert_allclose(slope, [-1, 5])


def test_variables_and_loops_run_while_reading():
    text = """qubit q; int i = 0; float x = 1; duration t; t = 2ns;
    while (true) { i += 1; if (i == 2) continue; if (i > 4) break; x /= 2; rx(x * i) q; }
    for bit b in "10" rx(b) q;  for int k in [0:10 ** 12] { if (k == 1) break; rx(7) q; }"""
    assert_allclose(from_qasm(text).angles, [0.5, 0.75, 0.5, 0, 1, 7])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x q[1]; measure q;", {"01": 1}),
        ("bit c; h q[0]; measure q[0]; h q[0]; c = measure q[0];", {"0": 0.5, "1": 0.5}),
        ("bit c; x q; c = measure q[0]; measure q;", {"1": 1}),
        ("bit c; c = measure q[1]; x q; measure q[0]; h q;", {"01": 1}),
        ('bit[2] c = "01";', {"10": 1}),
        ("bit[2] c; x q[0]; c = measure q; c = rotl(c, 1);", {"011": 1}),
        (
            "bit c; h q[0]; { bit b = measure q[0]; rx(pi * b) q[0]; } c = measure q[0];",
            {"00": 0.5, "01": 0.5},
        ),
    ],
)
def test_declared_bits_come_first_and_others_only_where_needed(text, expected):
    assert_same_chances(chances(from_qasm(f"qubit[2] q; {text}")), expected)


def test_a_parity_of_many_bits_takes_a_test_for_each():
    parity = " ^ ".join(f"c[{i}]" for i in range(40))
    text = f"qubit q; bit[40] c; for int i in [0:39] c[i] = measure q; if (!({parity})) z q;"
    assert from_qasm(text).gate_counts() == {"measure": 40, "if": 40, "z": 40}


def test_a_long_chain_of_tests_is_written_and_read_back():
    start = "qubit[2] q; bit[8] c; bit r; for int i in [0:7] { h q[0]; c[i] = measure q[0]; }"
    circuit = from_qasm(f"{start} if (popcount(c) == 4) ry(1) q[1]; r = measure q[1];")
    expected = {f"{c:08b}1": (c.bit_count() == 4) * np.sin(0.5) ** 2 / 256 for c in range(256)}
    found = chances(from_qasm(to_qasm(circuit)))
    assert_same_chances({bits: found[bits] for bits in expected}, expected)


def test_a_long_register_is_one_test():
    circuit = from_qasm("qreg q[1]; creg c[5000]; if (c == 5) x q;")
    assert circuit._structure.operations[0].values == (1, 0, 1) + (0,) * 4997


class RandomProgram:
    """The same random statements in OpenQASM and in Python. Each measurement tosses a coin."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def number(self, depth):
        if depth == 0:
            k = str(self.rng.integers(4))
            signed = ("int[2](c[1:2])", "((c >> 1) ^ 2) - 2")
            plain = ("int(c)", "c"), ("int(~c)", "7 - c"), ("popcount(c)", "c.bit_count()")
            return self.pick(*plain, signed, ("v", "v"), (k, k), ("c[0]", "c & 1"))
        (a, x), (b, y) = self.number(depth - 1), self.number(depth - 1)
        symbol = self.pick("+", "-", "*", "&", "|", "^", "/", ">>")
        if symbol in ("/", ">>"):
            return f"({a}) {symbol} 2", f"int(({x}) / 2)" if symbol == "/" else f"({x}) >> 2"
        return f"({a}) {symbol} ({b})", f"({x}) {symbol} ({y})"

    def condition(self, depth):
        if depth == 0:
            (a, x), (b, y) = self.number(self.pick(0, 1)), self.number(0)
            symbol = self.pick("==", "!=", "<", "<=", ">", ">=")
            compared = f"int({a}) {symbol} ({b})", f"({x}) {symbol} ({y})"
            return self.pick(compared, compared, ("c[1]", "bool(c & 2)"), ("!c[2]", "c < 4"))
        (a, x), (b, y) = self.condition(depth - 1), self.condition(0)
        ours, pythons = self.pick(("&&", "and"), ("||", "or"), ("^", "^"))
        return f"({a}) {ours} ({b})", f"({x}) {pythons} ({y})"

    def toss(self, i):
        return f"reset q[0]; h q[0]; c[{i}] = measure q[0];", [f"c = c & ~{1 << i} | coin() << {i}"]

    def statement(self, depth, in_a_loop):
        kinds = ["toss", "turn", "turn", "variable", "bits"] + ["if", "if", "switch"] * depth
        kind = self.pick(*kinds, *["jump"] * 2 * in_a_loop, *["for"] * (depth > 1))
        (a, x), (test, pythons) = self.number(1), self.condition(self.pick(0, 1))
        if kind == "toss":
            return self.toss(self.pick(0, 1, 2))
        if kind == "turn":
            angle = round(self.rng.uniform(0, 3), 2)
            flip = f"if ({test}) y q[1];", [f"angle += pi * ({pythons})"]
            turn = f"ry({angle} * v) q[1];", [f"angle += {angle} * v"]
            return self.pick(flip, turn, (f"ry({angle}) q[1];", [f"angle += {angle}"]))
        if kind == "variable":
            return f"v = {a};", [f"v = (({x}) + 4) % 8 - 4"]
        if kind == "bits":
            return f"c[0:1] = bit[2]({a});", [f"c = c & 4 | ({x}) & 3"]
        if kind == "jump":
            jump = self.pick("break", "continue")
            return f"if ({test}) {jump};", [f"if {pythons}: {jump}"]
        (b, y), (c, z) = (self.block(depth - 1, in_a_loop or kind == "for") for _ in range(2))
        if kind == "for":
            return f"for int i in [0:1] {b}", ["for _ in range(2):", *y]
        if kind == "if":
            return f"if ({test}) {b} else {c}", [f"if {pythons}:", *y, "else:", *z]
        text = f"switch ({a}) {{ case 0, 3 {b} case 1 {c} }}"
        return text, [f"if ({x}) in (0, 3):", *y, f"elif ({x}) == 1:", *z]

    def block(self, depth, in_a_loop=False, first=()):
        parts = [*first, *(self.statement(depth, in_a_loop) for _ in range(2))]
        lines = [f" {line}" for _, own in parts for line in own]
        return "{ " + " ".join(text for text, _ in parts) + " }", lines


def chances_in_python(lines):
    code, total = compile("\n".join(["if True:", *lines]), "", "exec"), Counter()
    waiting = [()]
    while waiting:
        coins = waiting.pop()
        names = {"c": 0, "v": 1, "angle": 0, "pi": pi, "coin": iter(coins).__next__}
        try:
            exec(code, names)
        except StopIteration:
            waiting += [(*coins, 0), (*coins, 1)]
            continue
        for last, amplitude in enumerate((np.cos, np.sin)):
            chance = amplitude(names["angle"] / 2) ** 2 / 2 ** len(coins)
            total[f"{names['c']:03b}"[::-1] + str(last)] += chance
    return total


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.filterwarnings("ignore:.*is signed")
def test_a_random_program_does_what_it_does_in_python(seed):
    program = RandomProgram(seed)
    text, lines = program.block(2, first=map(program.toss, range(3)))
    circuit = from_qasm(f"qubit[2] q; bit[3] c; bit r; int[3] v = 1; {text} r = measure q[1];")
    assert_same_chances(chances(circuit, 4), chances_in_python(lines))


def test_computed_and_overwritten_bits_in_the_simulator():
    text = """qubit[2] q; bit[2] c; bit old; x q[0]; c = measure q; bool was = c[0];
    if (c[0] ^ c[1]) { x q; c = measure q; } if (was) old = c[1]; c[0] = !c[0];"""
    (bits,) = simulate(from_qasm(text), shots=5, key=jax.random.key(0)).counts()
    assert bits[:3] == "111"


def test_a_long_integer_input_keeps_its_low_bits():
    text = "input uint[64] n; qubit q; if (n % 2 == 1) rx(0.5) q;"
    for inputs in ({"n": 2**53 + 1}, {"n": np.uint64(2**63 + 1)}, named_inputs([f"n={2**53 + 1}"])):
        assert from_qasm(text, inputs=inputs).angles == [0.5]
