"""The forms that the XLA engine takes on a GPU give a CPU's answers, when a CPU runs them."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import round_trips
from jax import lax
from numpy.testing import assert_allclose
from scipy.integrate import quad

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.linalg import platform
from quantumdyn.mps import layers
from quantumdyn.operators import blocks
from quantumdyn.parallel.callbacks import calls_back
from quantumdyn.parallel.program import Program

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


@pytest.mark.medium
@pytest.mark.parametrize("f", [photons, pytest.param(jax.grad(photons), marks=pytest.mark.slow)])
def test_terms_in_blocks_and_leaps_side_by_side(f):
    accelerated = mock.patch.object(platform, "is_accelerator", return_value=True)
    plain, found = on_both(jax.vmap(f), np.array([0.5, 200.0, 300.0]), accelerated)
    assert_allclose(found, plain, rtol=1e-6)


@pytest.mark.medium
@pytest.mark.parametrize(("is_pulse", "most_in_a_step"), [(False, 2.3), (True, 5.5)])
def test_round_trips_of_a_master_equation(is_pulse, most_in_a_step):
    """A driven, damped oscillator stays in a coherent state, whose amplitude is an integral."""
    a, n = qd.destroy(32), qd.number(32)
    H = n + (s.Gaussian(0.5, 5, 1) if is_pulse else 0.5) * (a + a.dag())
    with round_trips.counting() as trips:
        result = qd.mesolve(H, qd.basis(32, 0), [0, 10], [a], observables={"n": n})

    def source(t):
        return 0.5 * np.exp(-is_pulse * (t - 5) ** 2 / 2 - (1j + 0.5) * (10 - t))

    assert abs(result.expect["n"][-1] - abs(quad(source, 0, 10, complex_func=True)[0]) ** 2) < 1e-8
    assert 1 < len(trips) / int(result.stats["steps"]) < most_in_a_step


def test_short_series_long_series_and_squaring_side_by_side():
    def final(end):
        return qd.mesolve(qd.sigmaz(), np.ones(2) / 2**0.5, [0, end], [0.01 * qd.destroy(2)]).final

    ends = np.array([0.01, 2.0, 1e4])
    with mock.patch.object(platform, "is_accelerator", return_value=True):
        jax.clear_caches()
        together = jax.jit(jax.vmap(final))
        # In the first batch no lane goes past the terms that are taken with no check.
        found = np.concatenate([together(np.full(3, 0.01))[:1], together(ends)[1:]])
    jax.clear_caches()
    assert_allclose(found[:, 0, 1], np.exp(-(2j + 5e-5) * ends) / 2, atol=1e-8, rtol=0)


@pytest.mark.medium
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


def test_a_callback_is_lowered_on_a_cpu_wherever_the_job_would_run():
    """A second CPU device stands in for a GPU, whose back end cannot lower a CPU's callback."""
    first, other = jax.devices("cpu")[:2]
    scale, point = jax.device_put(np.arange(2.0), other), {"x": jax.ShapeDtypeStruct((), float)}
    with jax.default_device(other):
        program = Program(lambda x: jax.pure_callback(np.negative, x, x) * scale, point)
        assert calls_back(program)
    shardings = jax.tree.leaves(program.lowered.compile().input_shardings)
    assert {device for sharding in shardings for device in sharding.device_set} == {first}
