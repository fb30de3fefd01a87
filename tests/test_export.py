"""Every solver lowers for CUDA, with no product left to default to TF32. No GPU is needed."""

import re

import jax
import numpy as np
import pytest
from references import random_hermitian
from test_methods import METHOD_NAMES

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = pytest.mark.xla

SOLVERS = {
    "sesolve": lambda H, n, **options: qd.sesolve(H, qd.basis(n, 0), [0, 1], **options),
    "propagator": lambda H, n, **options: qd.propagator(H, [0, 1], **options),
}


def assert_exports(value):
    batched = jax.jit(jax.vmap(jax.value_and_grad(value)))
    text = jax.export.export(batched, platforms=["cuda"])(np.ones(4, np.float32)).mlir_module()
    products = [line for line in text.splitlines() if re.search(r"hlo.(dot|convolution)", line)]
    assert products and all(line.count("HIGHEST") == 2 for line in products)
    assert not re.search(r"[<x](b?f16|f64)>", text)


@pytest.mark.medium
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("n", "loss", "signal", "method"),
    [
        (2, 0, s.Gaussian(1, 0, 1), None),
        (12, 0, s.Piecewise([0, 1], [1]), None),
        (12, 1j, s.Cubic([0, 1, 2, 3], [0, 1, 0, 2]), None),
        (12, 0, s.Cosine(1, 1), qd.methods.Magnus4()),
    ],
)
def test_values_and_gradients_export(solver, n, loss, signal, method, single):
    matrix = random_hermitian(np.random.default_rng(0), n)

    def value(x):
        H = (x - loss) * qd.number(n) + signal * matrix
        return SOLVERS[solver](H, n, method=method).final.real.sum()

    assert_exports(value)


LINE = qd.grid.Grid(x=(-9, 9, 600))
SPINS = sum(qd.embed(qd.sigmax(), i, [2] * 11) for i in range(11))


def packet(x):
    H = qd.grid.hamiltonian(LINE, lambda y, a: (y - a) ** 2, args=[x * s.Cosine(1, 1)])
    return qd.sesolve(H, qd.grid.gaussian(LINE, momentum=x), [0, 1]).final


def trap(x):
    return x * qd.grid.hamiltonian(LINE, np.square)


def chain(H, method=None):
    return qd.sesolve(H, qd.basis(2**11, 0), np.linspace(0, 1, 9), method=method).states


LARGE_SOLVERS = {
    "Split6": packet,
    "Chebyshev": lambda x: chain(x * SPINS),
    "Lanczos": lambda x: chain(x * SPINS, qd.methods.Lanczos()),
    "eigenstates": lambda x: qd.eigenstates(x * SPINS, 1).states,
    "eigenstates of a matrix": lambda x: qd.eigenstates(x * qd.position(12), 2).states,
    "relax": lambda x: qd.grid.relax(trap(x), qd.grid.gaussian(LINE)).state,
}


@pytest.mark.medium
@pytest.mark.parametrize("solver", LARGE_SOLVERS)
def test_large_systems_export(solver, single):
    assert_exports(lambda x: LARGE_SOLVERS[solver](x).real.sum())


@pytest.mark.medium
@pytest.mark.parametrize("name", sorted(METHOD_NAMES))
def test_every_method_multiplies_in_full_precision(name):
    def solve(x):
        H = (
            trap(x)
            if name.startswith("Split")
            else x * random_hermitian(np.random.default_rng(0), 12)
        )
        H = qd.asoperator(H, hermitian=True)
        return qd.sesolve(H, qd.basis(H.shape[0], 0), [0, 1], method=getattr(qd.methods, name)())

    # The rules for derivatives are the same for all of them.
    with qd.precision("double" if name == "MixedPrecision" else "single"):
        report = qd.verify.arithmetic_report(jax.vmap(solve), np.ones(2), platform="cuda")
    types = ["float32", "float64"] if name == "MixedPrecision" else ["float32"]
    assert report.ok and report.stored == types
    assert all(p.multiply == p.accumulate in types for p in report.products)


KEY, JUMPS = jax.random.key(0), [qd.destroy(12)]
OPEN_SOLVERS = {
    "mesolve": lambda H, ket: qd.mesolve(s.Cosine(1, 1) * H, ket, [0, 1], JUMPS).final,
    "mcsolve": lambda H, ket: qd.mcsolve(
        H, ket, [0, 1], JUMPS, key=KEY, ntraj=4, observables={"H": H}
    ).expect["H"],
    "smesolve": lambda H, ket: qd.smesolve(H, ket, [0, 1], measured=JUMPS, key=KEY, ntraj=2).final,
    "steadystate": lambda H, ket: qd.steadystate(H, JUMPS, direct=False).state,
    "direct steadystate": lambda H, ket: qd.steadystate(H, JUMPS, direct=True).state,
    "channel": lambda H, ket: qd.propagator(H, [0, 1], JUMPS).final,
    "correlation": lambda H, ket: qd.correlation(H, ket, [0, 1], JUMPS, H, H).values,
    "filter_record": lambda H, ket: (
        qd.filter_record(H, ket, [0, 1], measured=JUMPS, record=np.ones((1, 1))).final
    ),
    "measures": lambda H, ket: (
        qd.fidelity(rho := (H @ H).to_dense(), rho.T)
        + qd.entropy(qd.ptrace(rho, [0], (3, 4)))
        + qd.wigner(rho, [0.0, 1.0], [0.0, 1.0])
    ),
    "spectrum": lambda H, ket: qd.spectrum(H, [0.0], JUMPS, *JUMPS).values,
    "floquet": lambda H, ket: qd.floquet(H, 1.0).quasienergies,
}


@pytest.mark.medium
@pytest.mark.parametrize("solver", OPEN_SOLVERS)
def test_open_systems_export(solver, single):
    matrix = qd.asoperator(random_hermitian(np.random.default_rng(0), 12))
    assert_exports(lambda x: OPEN_SOLVERS[solver](x * matrix, qd.basis(12, 0)).real.sum())
