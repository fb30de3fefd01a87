"""Initial states that are not what they seem, and constructors asked for too much."""

import jax
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn.errors import Status

pytestmark = pytest.mark.both_engines

H, KEY = qd.number(30), jax.random.key(0)


def test_a_state_made_in_single_precision_counts_in_a_double_solve():
    with qd.precision("single"):
        rounded, exact = qd.coherent(30, 2), qd.basis(30, 3)
    with pytest.warns(qd.AccuracyWarning, match="build it again in double"):
        result = qd.sesolve(H, rounded, [0, 1], tol=1e-12)
    truth = qutip.coherent(30, 2 * np.exp(-1j), method="analytic").full()[:, 0]
    assert 1e-9 < np.linalg.norm(result.final - truth) < result.error < 1e-6
    assert qd.sesolve(H, rounded, [0, 1], tol=1e-6).ok
    assert qd.sesolve(H, exact, [0, 1], tol=1e-12).ok
    assert qd.sesolve(H, qd.coherent(30, 2), [0, 1], tol=1e-12).ok

    traced = jax.jit(lambda psi: qd.sesolve(H, psi, [0, 1]).status)
    assert traced(rounded) == Status.INACCURATE and traced(exact) == Status.OK


def test_the_rounding_outlasts_products_and_reaches_open_systems():
    with qd.precision("single"):
        rounded = qd.coherent(2, 0.3)
    jump = qd.destroy(4)
    ket = qd.tensor(rounded, [0.6, 0.8])
    with pytest.warns(qd.AccuracyWarning, match="made in single precision"):
        qd.mesolve(0 * jump, qd.ket2dm(ket), [0, 1], [jump])
    with pytest.warns(qd.AccuracyWarning, match="made in single precision"):
        qd.mcsolve(0 * jump, ket, [0, 1], [jump], key=KEY, ntraj=2, tol=1e-8)


@pytest.mark.parametrize(
    "rho",
    [np.diag([0.7, 0.3]), [[0.5, 0.5j], [-0.5j, 0.5]], qutip.fock_dm(2, 0), qd.eye(2) / 2],
    ids=["mixed", "pure", "qutip", "operator"],
)
def test_ket_solvers_refuse_a_density_matrix(rho):
    with pytest.raises(ValueError, match=r"density matrix\. Use `qd\.mesolve`"):
        qd.sesolve(qd.sigmax(), rho, [0, 1])
    with pytest.raises(ValueError, match=r"Use `qd\.smesolve` for a density matrix"):
        qd.ssesolve(qd.sigmax(), rho, [0, 1], measured=[qd.sigmam()], key=KEY, ntraj=2)


def test_square_columns_of_kets_still_pass():
    swap = np.eye(3)[[0, 2, 1]]  # Hermitian, with a trace of one
    for columns in (np.eye(3), swap):
        final = qd.sesolve(qd.number(3), columns, [0, 1]).final
        assert_allclose(final, np.exp(-1j * np.arange(3))[:, None] * columns, atol=1e-8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: qd.ket2dm(np.ones(2**21)),
        lambda: qd.thermal_dm(10**7, 1.0),
        lambda: qd.coherent(10**13, 1.0),
        lambda: qd.displace(10**7, 1.0),
        lambda: qd.squeeze(10**7, 1.0),
        lambda: qd.destroy(10**13),
        lambda: qd.number(10**13),
        lambda: qd.projection(10**13, 0, 1),
        lambda: qd.jmat(10**13, "x"),
        lambda: qd.grid.gaussian(qd.grid.Grid(x=(-9, 9, 10**7), y=(-9, 9, 10**7))),
        lambda: qd.grid.kinetic(qd.grid.Grid(x=(-9, 9, 10**7), y=(-9, 9, 10**7))),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_at_once(make):
    with pytest.raises(qd.TooLargeError, match="GB of memory"):
        make()


def test_a_circuit_counts_a_start_that_was_made_in_single_precision():
    ket, circuit = np.array([0.6, 0.8]), qd.circuits.Circuit(1, [qd.circuits.gates.x(0)])
    assert qd.circuits.simulate(circuit, psi0=ket).ok
    with pytest.warns(qd.AccuracyWarning, match="single precision"):
        result = qd.circuits.simulate(circuit, psi0=ket.astype(np.float32))
    assert np.linalg.norm(result.state - ket[::-1]) <= result.error
