"""Where the bound on rounding would raise a false alarm, the error is measured instead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import quantumdyn as qd

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]


def in_long_double(H, psi, duration):
    """exp(-iHt)ψ by short Taylor steps, with three more digits than double precision has."""
    H, psi = H.astype(np.clongdouble), psi.astype(np.clongdouble)
    count = int(4 * duration * np.abs(H).sum(1).max()) + 1
    for _ in range(count):
        term = psi
        for k in range(1, 18):
            term = -1j * (H @ term) * (np.longdouble(duration) / count / k)
            psi = psi + term
    return psi.astype(complex)


def master_equation(H, jump, rho, times):
    eye, loss = np.eye(len(H)), jump.conj().T @ jump
    generator = -1j * (np.kron(H, eye) - np.kron(eye, H.T)) + np.kron(jump, jump.conj())
    step = expm((generator - (np.kron(loss, eye) + np.kron(eye, loss.T)) / 2) * times[1])
    states = [rho.ravel()]
    for _ in times[1:]:
        states.append(step @ states[-1])
    return np.reshape(states, (-1, *rho.shape))


@pytest.mark.medium
@pytest.mark.parametrize("save_states", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_kerr_cavities_in_single_precision(single, save_states):
    a, times = qd.destroy(14), np.linspace(0, 10, 11)
    rng, vacuum = np.random.default_rng(0), np.diag(np.eye(14)[0])
    for kerr, drive, detuning in [(1, 1, 0), *rng.uniform(0.2, 1, (8, 3))]:
        H = kerr * a.dag() @ a.dag() @ a @ a + drive * (a + a.dag()) + detuning * a.dag() @ a
        result = qd.mesolve(H, vacuum, times, [a], save_states=save_states)
        exact = master_equation(np.asarray(H), np.asarray(a), vacuum, times)
        found = np.asarray(result.states if save_states else result.final[None])
        error = np.linalg.norm(found - exact[-len(found) :], axis=(1, 2)).max()
        assert result.ok and error <= result.error < 5e-5


@pytest.mark.medium
def test_chains_with_lopsided_hopping():
    def solve(right, left, psi):
        H = right * np.eye(30, k=1) + left * np.eye(30, k=-1)
        return qd.sesolve(H, psi, [0, 30], tol=1e-12)

    rng = np.random.default_rng(1)
    right, left = rng.uniform(1.5, 2.5, 12), rng.uniform(0, 0.5, 12)
    kets = np.eye(30)[rng.choice([0, 1, 15, 29], 12)]
    result = jax.vmap(solve)(right, left, kets)
    for i, psi in enumerate(kets):
        exact = in_long_double(right[i] * np.eye(30, k=1) + left[i] * np.eye(30, k=-1), psi, 30)
        error = np.linalg.norm(result.final[i] - exact) / max(np.linalg.norm(exact), 1)
        assert result.ok[i] and error <= result.error[i]


def test_rounding_that_gain_really_amplifies_is_still_flagged():
    # The decaying mode is held only to rounding, and the growing one then takes over.
    turn = np.array([[0.6, 0.8], [-0.8, 0.6]])
    H = turn @ np.diag([1j, -1j]) @ turn.T
    with pytest.warns(qd.AccuracyWarning):
        result = qd.sesolve(H, turn[:, 1], [0, 25])
    assert np.linalg.norm(result.final - np.exp(-25) * turn[:, 1]) <= result.error


@pytest.mark.medium
def test_random_hamiltonians_in_single_precision(single):
    rng = np.random.default_rng(2)
    matrices = rng.normal(size=(60, 6, 6)) * 10 ** rng.uniform(-1, 2.5, (60, 6, 1))
    matrices = matrices + matrices.mT - 1j * np.eye(6) * rng.uniform(0, 0.3, (60, 6, 1))
    psi = np.eye(6)[0]
    result = jax.vmap(lambda H: qd.sesolve(H, psi, [0, 5], tol=1e-6))(jnp.asarray(matrices))
    errors = np.linalg.norm(np.asarray(result.final) - expm(-5j * matrices) @ psi, axis=1)
    assert (errors <= result.error).all()
