import functools

import jax
import numpy as np
import pytest
from references import X, Z, largest_error, random_hermitian, random_ket
from scipy import sparse
from scipy.sparse.linalg import expm_multiply

import quantumdyn as qd
from quantumdyn.operators.explicit import Dense

MIXED = qd.methods.MixedPrecision()


@pytest.mark.medium
def test_a_chain_reaches_what_single_precision_cannot_or_falls_back():
    dims = [2] * 11
    terms = [(-1, {i: Z, i + 1: Z}) for i in range(10)] + [(-0.9, {i: X}) for i in range(11)]
    H = matrix = 0
    for c, placed in terms:
        factors = [sparse.csr_array(placed.get(i, np.eye(2))) for i in range(11)]
        H += c * functools.reduce(
            lambda a, b: a @ b, (qd.embed(a, i, dims) for i, a in placed.items())
        )
        matrix += c * sparse.csr_matrix(functools.reduce(sparse.kron, factors))
    up = np.eye(1, 2**11)[0]
    exact = expm_multiply(-7j * matrix, up)

    result = qd.sesolve(H, up, [0, 7], method=MIXED, tol=1e-10)
    assert np.linalg.norm(result.final - exact) <= result.error <= 1e-10
    # No polynomial of so low a degree could cover the 100 radians alone.
    assert result.stats["double_actions"] < 100 < result.stats["single_actions"] / 2

    result = qd.sesolve(H, up, [0, 7], method=MIXED, tol=1e-12)
    assert np.linalg.norm(result.final - exact) <= result.error <= 1e-12
    assert result.stats["single_actions"] <= result.stats["steps"]


def spectral(H, kets, times):
    energies, vectors = np.linalg.eigh(H)
    turns = np.exp(-1j * np.outer(times, energies))[:, :, None]
    return vectors @ (turns * (vectors.conj().T @ kets))


@pytest.mark.medium
def test_random_systems_in_any_units_with_narrow_and_wide_states():
    refined = 0
    for seed in range(24):
        rng = np.random.default_rng(seed)
        # Some are beyond the range of single precision.
        unit, H = 10.0 ** rng.choice([-60, -9, 0, 9, 45]), random_hermitian(rng, 24)
        kets = np.stack([random_ket(rng, 24), 1e-50 * random_ket(rng, 24)], axis=1)
        if seed % 2:
            kets = np.linalg.eigh(H)[1][:, 3:5] + 10.0 ** -rng.integers(2, 9) * kets
        times, tol = np.cumsum([0, *10 ** rng.uniform(-1, 2.5, 2)]), 10 ** rng.uniform(-11, -6)
        result = qd.sesolve(unit * H, kets, times / unit, method=MIXED, tol=tol)
        norms = np.linalg.norm(kets, axis=0)
        assert (
            largest_error(result.states / norms, spectral(H, kets / norms, times)) <= result.error
        )
        refined += result.stats["single_actions"] > result.stats["double_actions"]
    assert refined >= 10


@pytest.mark.medium
def test_a_device_that_rounds_single_precision_coarsely_is_noticed(monkeypatch):
    def coarse(self, y, axis=0, act=Dense.act):
        return act(self, jax.lax.reduce_precision(y, 8, 7) if y.dtype == np.float32 else y, axis)

    monkeypatch.setattr(Dense, "act", coarse)
    rng = np.random.default_rng(0)
    H, ket = random_hermitian(rng, 13), random_ket(rng, 13)[:, None]
    result = qd.sesolve(H, ket, [0, 50], method=MIXED, tol=1e-9)
    assert largest_error(result.states, spectral(H, ket, [0, 50])) <= result.error <= 1e-9


def test_it_needs_double_precision(single):
    with pytest.raises(ValueError, match="set_precision"):
        qd.sesolve(X, [1, 0], [0, 1], method=MIXED)
