"""The forms that the XLA engine takes on a GPU give a CPU's answers, when a CPU runs them."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.linalg import platform
from quantumdyn.mps import layers
from quantumdyn.operators import blocks

pytestmark = pytest.mark.xla


def on_both(f, x, replacement):
    """The result in a CPU's form and in a GPU's, which is traced afresh."""
    results = [jax.jit(lambda x: f(x))(x)]
    jax.clear_caches()
    with replacement as used:
        results.append(jax.jit(lambda x: f(x))(x))
    jax.clear_caches()
    assert used.called
    return results


def photons(x):
    """One member of the batch is stiff enough to leap, and another is not."""
    a = qd.exact_cut(qd.destroy(3))
    H = s.Gaussian(x, 2, 1) * (a + a.dag()) + qd.number(3)
    return jnp.log(qd.mesolve(H, [0, 1, 0], [0, 3], [x * a]).final[1, 1].real)


@pytest.mark.parametrize("f", [photons, pytest.param(jax.grad(photons), marks=pytest.mark.slow)])
def test_terms_in_blocks_and_leaps_side_by_side(f):
    accelerated = mock.patch.object(platform, "is_accelerator", return_value=True)
    plain, found = on_both(jax.vmap(f), np.array([0.5, 200.0, 300.0]), accelerated)
    assert_allclose(found, plain, rtol=1e-6)


def test_a_large_action_in_one_piece(monkeypatch):
    monkeypatch.setattr(blocks, "LARGE_STATE", 1)
    X, Z = ([qd.embed(A, i, [2] * 12) for i in range(12)] for A in (qd.sigmax(), qd.sigmaz()))

    def final(x):
        H = sum(Z[i] @ Z[i + 1] for i in range(11)) + x * sum(X)
        return qd.sesolve(H, qd.basis(2**12, 0), [0, 1], save_states=False).final

    def as_by_default(*arguments, default, **others):
        return default(*arguments)

    elsewhere = mock.patch.object(lax, "platform_dependent", side_effect=as_by_default)
    assert_allclose(*on_both(final, 0.7, elsewhere), atol=1e-12)


@pytest.mark.parametrize("sites", [4, 5])
@pytest.mark.parametrize("first", [0, 1])
def test_a_chains_pairs_by_slices(sites, first):
    def swapped(x):
        left, right = layers._split_pairs(x, jnp.int32(first), sites // 2)
        return layers._with_pairs(x, jnp.int32(first), right, left)

    expected = np.arange(sites)
    for i in range(first, sites - 1, 2):
        expected[[i, i + 1]] = i + 1, i
    sliced = mock.patch.object(
        lax, "platform_dependent", side_effect=lambda *x, cpu, default: default(*x)
    )
    for found in on_both(swapped, jnp.arange(sites, dtype=float), sliced):
        assert_allclose(found, expected)
