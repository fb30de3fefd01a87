"""Chains for the tests of `qd.mps`, and free fermions as their reference."""

import functools

import numpy as np
from references import random_hermitian
from scipy.linalg import expm

import quantumdyn as qd

X, Y, Z = qd.sigmax(), qd.sigmay(), qd.sigmaz()


def on_sites(A, sites):
    return [qd.embed(A, i, [A.shape[0]] * sites) for i in range(sites)]


def neighbours(A, sites):
    each = on_sites(A, sites)
    return sum(each[i] @ each[i + 1] for i in range(sites - 1))


def ising(sites, coupling=1.0, field=0.9):
    """−J ΣXX − g ΣZ, whose state of all up is Gaussian."""
    return -coupling * neighbours(X, sites) - field * sum(on_sites(Z, sites))


def all_up(sites):
    return qd.mps.product_state([[1, 0]] * sites)


def _hops(sites, coupling, field):
    hops = np.diag(2 * np.resize([field, coupling], 2 * sites - 1), 1)
    return hops - hops.T


def majoranas(sites, t, coupling=1.0, field=0.9):
    """Their covariance after a quench of `ising`. Its first band is ⟨Z⟩ and ⟨XX⟩ in turn."""
    turn = expm(t * _hops(sites, coupling, field))
    return turn @ _hops(sites, 0, 0.5) @ turn.T


def fermion_entropy(covariance, sites):
    filled = (1 + np.linalg.eigvalsh(1j * covariance[: 2 * sites, : 2 * sites])) / 2
    return -sum(p * np.log(p) for p in filled if p > 1e-15)


def lowest_energy(sites, coupling, field):
    return -np.abs(np.linalg.eigvalsh(1j * _hops(sites, coupling, field))).sum() / 4


def random_chain(rng, dims):
    """A Hamiltonian, and a product state as an MPS and as a ket."""
    H = sum(qd.embed(random_hermitian(rng, d), i, dims) for i, d in enumerate(dims))
    for i in range(len(dims) - 1):
        pair = qd.asoperator(random_hermitian(rng, dims[i] * dims[i + 1]), dims=dims[i : i + 2])
        H += qd.embed(pair, i, dims)
    kets = [rng.normal(size=d) + 1j * rng.normal(size=d) for d in dims]
    kets = [ket / np.linalg.norm(ket) for ket in kets]
    return H, qd.mps.product_state(kets), functools.reduce(np.kron, kets)
