"""Limits from `rho0`: slow leaks, sharp lines, and derivatives that do not exist."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, Z, lindbladian, lowering, random_density, random_hermitian
from scipy.linalg import expm

import quantumdyn as qd

DOWN, ONE = lowering(2), np.eye(2)
FIRST, SECOND = np.kron(DOWN, ONE), np.kron(ONE, DOWN)
EXCITED_SECOND = np.kron([1.0, 0], [0, 1.0])
BOTH_SOLVERS = pytest.mark.parametrize(
    "direct", [True, pytest.param(False, marks=pytest.mark.slow)]
)


def limits(H, jumps, rho0, direct=True):
    """For stacks of matrices, in one compiled program for each shape."""
    return jax.vmap(lambda H, L, rho: qd.steadystate(H, L, rho0=rho, direct=direct))(
        *(np.asarray(x, complex) for x in (H, jumps, rho0))
    )


@pytest.mark.medium
@BOTH_SOLVERS
def test_a_slow_leak_does_not_pass_for_a_conservation_law(direct):
    def unit(i, j):
        return np.outer(np.eye(4)[i], np.eye(4)[j])

    start, none = unit(0, 0), np.zeros((4, 4))
    hop = unit(0, 1) + unit(1, 0)
    leaky = [(weak * hop, [unit(1, 1), none]) for weak in (1e-5, 1e-8, 1e-11)]
    leaky += [(1e-9 * hop, [unit(2, 1), none]), (none, [unit(0, 1), 1e-10 * unit(2, 0)])]
    # A drive that is far detuned, and one that takes three weak steps.
    leaky += [(1e-3 * hop + 1e6 * unit(1, 1), [unit(2, 1), none])]
    steps = np.diag([1e-3] * 3, 1)
    leaky += [(steps + steps.T + np.diag([0, 1, 2, 3.0]), [np.diag([0, 0, 0, 1.0]), none])]
    sound = [(none, [unit(1, 1), none]), (1e-9 * hop, [unit(0, 1), none])]
    sound += [(hop, [unit(0, 1), 1e-10 * unit(1, 0)])]
    H, jumps = zip(*leaky, *sound, strict=True)
    found = limits(H, jumps, [start] * len(H), direct)
    assert found.ok.tolist() == [False] * len(leaky) + [True] * len(sound)


@pytest.mark.medium
@BOTH_SOLVERS
def test_true_conservation_laws_in_any_basis_do_not_alarm(direct):
    rng, cases = np.random.default_rng(0), []
    for seed in range(12):
        turn = expm(1j * random_hermitian(rng, 4) * (seed % 2) * 3)
        J, slow = (FIRST + SECOND, FIRST, np.kron(Z, ONE))[seed % 3], 10 ** -rng.uniform(0, 1.5)
        H = (J + J.T) * (seed % 4 > 1)
        matrices = (turn @ A @ turn.conj().T for A in (H, slow * J))
        H, L = matrices
        cases.append(((H + H.conj().T) / 2, [L, 0 * L], random_density(rng, 4)))
    found = limits(*zip(*cases, strict=True), direct)
    assert found.ok.all()
    for (H, jumps, rho), state, error in zip(cases, found.state, found.error, strict=True):
        exact = expm(1e5 * lindbladian(H, jumps)) @ rho.T.ravel()
        assert np.linalg.norm(state - exact.reshape(4, 4).T) <= error


@pytest.mark.medium
def test_a_cat_from_the_vacuum():
    a = qd.destroy(20)
    found = qd.steadystate(0 * a, [a @ a - 1], rho0=qd.basis(20, 0))
    assert_allclose(qd.expect(qd.number(20), found.state), np.tanh(1), atol=1e-8)


@pytest.mark.medium
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_change_that_breaks_a_conservation_law_has_no_derivative(derivative):
    def excited(rabi, decay, loss, drive):
        """The first qubit is driven and decays. The second is only dephased."""
        H = rabi * qd.asoperator(FIRST + FIRST.T) / 2 + drive * qd.asoperator(SECOND + SECOND.T)
        jumps, rates = [FIRST, SECOND, np.kron(ONE, Z)], [decay, loss, 1.0]
        rho = qd.steadystate(H, jumps, rates=rates, rho0=EXCITED_SECOND).state
        return qd.expect(np.kron(N, ONE) + np.kron(ONE, N), rho)

    slopes = jax.jit(derivative(excited, (0, 1, 2, 3)))(1.0, 1.0, 0.0, 0.0)
    assert_allclose(slopes, [2 / 9, -2 / 9, np.nan, np.nan], atol=1e-7)


@pytest.mark.medium
def test_reverse_mode_judges_each_coefficient_as_it_was_written():
    a, b = qd.asoperator(FIRST), qd.asoperator(SECOND)

    def excited(first, second, drive, weight):
        """Two qubits decay together, which leaves their singlet dark."""
        H = first * (a.dag() @ a) + second * (b.dag() @ b) + drive * qd.plus_hc(a) - qd.plus_hc(a)
        rho = qd.steadystate(H, [a + weight * b], rho0=EXCITED_SECOND).state
        return qd.expect(b.dag() @ b, rho)

    # A detuning or a drive opens the dark state. A weight only turns it: this is 1/(1 + weight²)².
    slopes = jax.jit(jax.grad(excited, (0, 1, 2, 3)))(0.3, 0.3, 1.0, 1.0)
    assert_allclose(slopes, [np.nan, np.nan, np.nan, -0.5], atol=1e-7)


@pytest.mark.medium
@pytest.mark.parametrize("derivative", [pytest.param(jax.jacfwd, marks=pytest.mark.slow), jax.grad])
def test_a_new_drive_among_other_terms_has_no_derivative(derivative):
    def link(i, j):
        return qd.plus_hc(qd.asoperator(np.outer(np.eye(3)[i], np.eye(3)[j])))

    def population(x):
        """A direct drive, a Raman drive, and a detuning of the upper level."""
        H = x[0] * link(0, 2) + x[1] * (link(0, 1) + link(1, 2)) + x[2] * link(1, 1)
        return qd.steadystate(H, [], rho0=np.eye(3)[0]).state[0, 0].real

    slopes = jax.jit(derivative(population))(np.array([0, 0, 1.0]))
    assert_allclose(slopes, [np.nan, np.nan, 0], atol=1e-7)


@pytest.mark.medium
def test_a_frequency_that_starts_an_oscillation_has_no_derivative():
    def coherence(frequency, dephasing):
        H = frequency * qd.asoperator(np.kron(ONE, N)) + np.kron(N, ONE)
        options = {"rates": [1.0, dephasing], "rho0": np.full(4, 0.5)}
        rho = qd.steadystate(H, [FIRST, np.kron(Z, ONE)], **options).state
        return qd.expect(SECOND, rho).imag

    assert_allclose(jax.jit(jax.grad(coherence, (0, 1)))(0.0, 0.0), [np.nan, 0], atol=1e-7)


@pytest.mark.medium
@BOTH_SOLVERS
def test_sharp_lines_are_in_the_result(direct):
    omegas = np.array([-1.0, 0.0, 0.5])

    def solve(frequency):
        H = 0.5 * np.kron(N, ONE) + frequency * qd.asoperator(np.kron(ONE, N))
        options = {"rates": [1.0, 0.1], "rho0": EXCITED_SECOND, "direct": direct}
        return qd.spectrum(H, omegas, [FIRST, FIRST.T], FIRST + SECOND, **options)

    found = jax.vmap(solve)(np.array([0.0, 2.0, 1e-2]))
    assert_allclose(found.values[0], 0.1 / ((omegas - 0.5) ** 2 + 0.55**2), rtol=1e-8)
    assert_allclose([found.coherent, found.oscillating], [[1, 0, 0], [0, 1, 1]], atol=1e-6)
    assert found.ok.tolist() == [True, False, False]
    with pytest.warns(qd.AccuracyWarning, match="sharp lines of weight 1 .*small decay"):
        found.check()


@pytest.mark.medium
def test_the_line_of_a_conserved_population():
    rho0 = np.kron(np.diag([1.0, 0]), np.diag([0.3, 0.7]))
    A, omegas = FIRST + np.kron(ONE, Z), np.array([0.0, 1.0])
    H = np.kron(X, ONE) / 2
    found = qd.spectrum(H, omegas, [FIRST], A, rho0=rho0)
    alone = qd.spectrum(X / 2, omegas, [DOWN], DOWN)
    assert_allclose(found.values, alone.values, rtol=1e-8)
    assert_allclose(found.coherent, alone.coherent + 1, rtol=1e-8)


@pytest.mark.medium
def test_a_coupling_below_rounding_is_flagged_if_it_breaks_the_law():
    @jax.jit
    def limit(H):
        return qd.steadystate(qd.asoperator(H, hermitian=True), [Z], rho0=np.diag([0.7, 0.3]))

    assert not limit(1e-15 * X).ok and not limit(1e-25 * X).ok and not limit(Z + 1e-15 * X).ok
    assert limit(1e-15 * Z).ok and limit(Z + np.cos(np.pi / 2) * X).ok


@pytest.mark.medium
def test_what_has_decayed_is_not_taken_for_dim_light():
    limit = jax.jit(
        lambda rate: qd.steadystate(
            qd.number(3), [qd.destroy(3)], rates=[rate], rho0=np.array([0.6, 0.8, 0])
        )
    )
    assert all(limit(rate).ok for rate in (1.0, 1e-2, 1e-3))
