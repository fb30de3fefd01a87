"""The gates of Braket and of pytket's `hqslib1.inc`, in terms of Qiskit's.

Each has its tool's matrix, phase included. A definition is parsed when its gate is first called.
"""

BRAKET = {
    "i": "a { id a; }",
    "si": "a { sdg a; }",
    "ti": "a { tdg a; }",
    "v": "a { sx a; }",
    "vi": "a { sxdg a; }",
    "phaseshift": "(t) a { p(t) a; }",
    "prx": "(t, f) a { r(t, f) a; }",
    "gpi": "(f) a { p(-f) a; x a; p(f) a; }",
    "gpi2": "(f) a { r(pi / 2, f) a; }",
    "cnot": "a, b { cx a, b; }",
    "cv": "a, b { csx a, b; }",
    "cphaseshift": "(t) a, b { cp(t) a, b; }",
    "cphaseshift00": "(t) a, b { negctrl(2) @ gphase(t) a, b; }",
    "cphaseshift01": "(t) a, b { negctrl @ p(t) a, b; }",
    "cphaseshift10": "(t) a, b { negctrl @ p(t) b, a; }",
    "pswap": "(t) a, b { negctrl @ p(t) a, b; negctrl @ p(t) b, a; swap a, b; }",
    "xx": "(t) a, b { rxx(t) a, b; }",
    "yy": "(t) a, b { ryy(t) a, b; }",
    "zz": "(t) a, b { rzz(t) a, b; }",
    "xy": "(t) a, b { xx_plus_yy(-t, 0) a, b; }",
    "ms": "(f, g, t) a, b { p(-f) a; p(-g) b; rxx(t) a, b; p(f) a; p(g) b; }",
    "ccnot": "a, b, c { ccx a, b, c; }",
}

_QUANTINUUM = {
    "Rz": "(t) a { rz(t) a; }",
    "U1q": "(t, f) a { r(t, f) a; }",
    "ZZ": "a, b { rzz(pi / 2) a, b; }",
    "RZZ": "(t) a, b { rzz(t) a, b; }",
    "Rxxyyzz": "(x, y, z) a, b { rxx(x) a, b; ryy(y) a, b; rzz(z) a, b; }",
}
# These only tell Quantinuum's compiler how to schedule.
_SCHEDULING = {"sleep": "(t) a { }"} | {
    f"{name}{count}": ", ".join(f"q{i}" for i in range(count)) + " { }"
    for name in ("order", "group")
    for count in range(2, 21)
}

# What each adds to the standard gates, which need no `include`.
INCLUDES = {
    "qelib1.inc": {},
    "stdgates.inc": {},
    "hqslib1.inc": _QUANTINUUM,
    "hqslib1_dev.inc": _QUANTINUUM | _SCHEDULING,
}
