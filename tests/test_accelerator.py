"""The solvers and the ways to share work, on JAX's default platform: a GPU if there is one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_feature_matrix import EXACT, PRECISIONS, assert_exact, batched, differentiated

import quantumdyn as qd
from quantumdyn.circuits import Circuit, Hybrid, gates, simulate

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

# A power of two of them, as a split state needs.
DEVICES = jax.devices()[: 1 << jax.device_count().bit_length() - 1]
WITH_A_CPU = [jax.devices()[0], jax.devices("cpu")[-1]]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("problem", EXACT)
def test_a_batch_of_gradients(problem, precision):
    with qd.precision(precision):
        found = jax.device_get(batched(differentiated(problem, "reverse"), "vmap", None))
    assert_exact(problem, found, precision)


def test_a_split_ket():
    dims = [2] * 12
    H = sum(qd.embed(qd.sigmax(), i, dims) for i in range(12))
    result = qd.sesolve(H, np.eye(1, 2**12)[0], [0, 0.4], devices=DEVICES, save_states=False)
    flips = np.bitwise_count(np.arange(2**12)).astype(int)
    exact = np.cos(0.4) ** (12 - flips) * (-1j * np.sin(0.4)) ** flips
    assert result.final.sharding.device_set == set(DEVICES)
    assert np.linalg.norm(np.asarray(result.final) - exact) < 1e-8


def test_a_sweep_shared_with_a_cpu():
    def flipped(rabi):
        return abs(qd.sesolve(rabi * qd.sigmax() / 2, [1, 0], [0, 1]).final[1]) ** 2

    rabis = np.linspace(0, 3, 50)
    # Each alone too, since the first to compile may take all of a shared sweep.
    for devices in (*([device] for device in WITH_A_CPU), WITH_A_CPU):
        swept = qd.sweep(flipped, {"rabi": rabis}, devices=devices, chunk_size=5)
        assert_allclose(swept.values, np.sin(rabis / 2) ** 2, atol=1e-8)


@pytest.mark.parametrize("devices", [DEVICES, Hybrid(WITH_A_CPU)], ids=["split", "hybrid"])
def test_a_circuit_on_several_devices(devices):
    circuit = Circuit(12, [gates.ry(0.7, 0), *(gates.cx(q, q + 1) for q in range(11))])
    result = simulate(circuit, observables={"z": "Z11"}, devices=devices)
    assert_allclose(result.expect["z"], np.cos(0.7), atol=1e-12)
