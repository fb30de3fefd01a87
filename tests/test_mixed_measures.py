"""Entropy, purity, trace distance and the Wigner function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import X, Z, random_density, random_ket

import quantumdyn as qd


@pytest.mark.parametrize("seed", range(3))
def test_values_agree_with_qutip(seed):
    rng, x, p = np.random.default_rng(seed), np.linspace(-6, 5, 9), np.array([-30, -2, 0.3, 4])
    a, b = random_density(rng, 7), random_ket(rng, 7)
    assert_allclose(qd.entropy(a, base=2), qutip.entropy_vn(qutip.Qobj(a), 2))
    assert_allclose([qd.purity(a), qd.purity(b)], [qutip.Qobj(a).purity(), 1])
    assert_allclose([qd.entropy(b), qd.entropy(qd.ket2dm(b))], 0, atol=1e-14)
    assert_allclose(qd.trace_distance(a, b), qutip.tracedist(qutip.Qobj(a), qutip.Qobj(b)))
    for state in (a, b):
        assert_allclose(qd.wigner(state, x, p), qutip.wigner(qutip.Qobj(state), x, p), atol=1e-13)


def test_the_wigner_function_far_out_in_single_precision(single):
    x, p = np.array([17.0, 18.0, 19.5]), np.array([-0.5, 0.0])
    exact = np.exp(-((x[None] - 18) ** 2) - p[:, None] ** 2) / np.pi
    assert_allclose(qd.wigner(qd.coherent(260, 18 / np.sqrt(2)), x, p), exact, atol=1e-4)


@pytest.mark.medium
def test_the_slope_of_the_wigner_function_at_the_origin():
    def value(x):
        return qd.wigner(qd.coherent(20, x[0]), x[1:], [0.0])[0, 0]

    slope = 2 * np.exp(-0.5) / np.pi
    assert_allclose(jax.grad(value)(np.array([0.5, 0.0])), [-slope, slope / np.sqrt(2)], atol=1e-12)


def first_two(f, x):
    return jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (1.0,)))(x)


@pytest.mark.medium
def test_derivatives_at_a_degeneracy_and_at_low_rank():
    assert_allclose(
        first_two(lambda r: qd.entropy((np.eye(2) + r * X) / 2), 0.0), [0, -1], atol=1e-12
    )

    def turning(angle):
        return jnp.array([jnp.cos(angle), jnp.sin(angle), 0])

    def of_rank_two(x):
        return qd.entropy(x * qd.ket2dm(turning(x)) + (1 - x) * np.diag([0, 0, 1]))

    assert_allclose(first_two(of_rank_two, 0.3), [np.log(7 / 3), -1 / 0.21], atol=1e-10)
    distance = first_two(lambda angle: qd.trace_distance(turning(angle), turning(0.0)), 0.4)
    assert_allclose(distance, [np.cos(0.4), -np.sin(0.4)], atol=1e-12)


def test_what_is_not_a_state():
    assert np.isnan(qd.entropy(Z / 2))
    with pytest.raises(ValueError, match="same size"):
        qd.trace_distance([1, 0], [1, 0, 0])
