"""Choi, Kraus and Pauli-transfer forms, against closed forms and QuTiP."""

from functools import reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from references import X, Y, Z, random_matrix

import quantumdyn as qd
from quantumdyn import channels as c


def test_amplitude_damping():
    result = qd.propagator(0 * Z, [0, 0.05, -np.log(0.9)], [qd.destroy(2)])
    assert np.allclose(np.linalg.eigvalsh(c.to_choi(result)), [0, 0, 0.1, 1.9], atol=1e-8)
    kraus = [np.diag([1, 0.9**0.5]), [[0, 0.1**0.5], [0, 0]]]
    assert np.allclose(c.to_kraus(result), kraus, atol=1e-8)
    transfer = np.diag([1, 0.9**0.5, 0.9**0.5, 0.9])
    transfer[3, 0] = 0.1
    assert np.allclose(c.to_pauli(result.states)[-1], transfer, atol=1e-8)


@pytest.mark.parametrize(("seed", "qubits", "rank"), [(0, 1, 1), (1, 1, 4), (2, 2, 3)])
def test_forms_are_qutips_and_compile_nothing(seed, qubits, rank, compilations):
    rng, n = np.random.default_rng(seed), 2**qubits
    kraus = [random_matrix(rng, n) / n for _ in range(rank)]
    theirs = qutip.kraus_to_super([qutip.Qobj(K, dims=[[2] * qubits] * 2) for K in kraus])
    channel = c.from_kraus(kraus)
    strings = [reduce(np.kron, x) for x in product([np.eye(2), X, Y, Z], repeat=qubits)]
    images = [sum(K @ P @ K.conj().T for K in kraus) for P in strings]
    pauli = np.einsum("iab,jba->ij", strings, images) / n
    assert np.allclose(channel, theirs.full())
    assert np.allclose(c.to_choi(channel), qutip.to_choi(theirs).full())
    assert np.allclose(c.to_pauli(qd.assuperoperator(channel)), pauli)
    found = c.to_kraus(theirs)
    assert len(found) == rank
    for back in (c.from_choi(qutip.to_choi(theirs)), c.from_pauli(pauli), c.from_kraus(found)):
        assert np.allclose(back, channel)
    assert compilations == []


def test_derivatives_hold_at_equal_weights_and_low_rank():
    def channel(p):
        # At p = 0.1 the two smaller weights are equal, and one is always zero.
        turn = jnp.cos(p) * np.eye(2) + 1j * jnp.sin(p) * Y
        return c.from_kraus(
            [jnp.sqrt(0.9 - p) * turn, jnp.sqrt(p) * X, 0.1**0.5 * Z @ turn @ turn.T]
        )

    def round_trip(p):
        return c.from_pauli(c.to_pauli(c.from_kraus(c.to_kraus(channel(p)))))

    @jax.jit
    def slopes(p):
        return [jax.jacrev(lambda p, f=f: f(p).real)(p) for f in (channel, round_trip)]

    assert np.allclose(*slopes(0.1))


def test_what_has_no_such_form():
    transpose = np.eye(4)[[0, 2, 1, 3]]
    with pytest.raises(ValueError, match=r"not completely positive.*-1.00e"):
        c.to_kraus(transpose)
    assert np.isnan(jax.jit(c.to_kraus)(transpose)).all()
    for call, message in (
        (lambda: c.to_kraus(qd.spre(X)), "not Hermitian"),
        (lambda: c.to_pauli(qd.spre(X)), "keep ρ Hermitian"),
        (lambda: c.to_pauli(np.eye(9)), "qubits"),
        (lambda: c.to_choi(np.eye(3)), "n²"),
        (lambda: c.to_choi(qd.propagator(np.kron(X, X), [0, 1])), "from_kraus"),
        (lambda: c.from_choi(qutip.spre(qutip.sigmax())), "Choi form"),
        (lambda: c.from_kraus(X), "list"),
        (lambda: c.from_kraus([X, np.eye(3)]), "one shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
