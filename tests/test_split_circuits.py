"""Circuits on a mesh, and on a hybrid team."""

import re
import threading
import time

import jax
import numpy as np
import pytest
from circuit_references import phase_layers, random_ket, random_pair, state_of
from numpy.testing import assert_allclose
from test_circuits import fourier, ladder

import quantumdyn as qd
from quantumdyn.circuits import Circuit, Hybrid, simulate, stages
from quantumdyn.circuits import gates as g

CPUS = jax.devices()
READ = {
    "observables": {"h": {"X0 Y1 Z6": 0.5, "Z0 X2": 1.0, "Y5": -1.0}},
    "marginals": {"m": [6, 0]},
    "shots": 50,
    "key": jax.random.key(0),
}


def mixed(seed):
    rng = np.random.default_rng(seed)
    (a, first), (b, second) = random_pair(rng, 7, 40), phase_layers(rng, 7, 1)
    return Circuit(7, [a, b]), first.compose(second), random_ket(rng, 7)


def assert_alike(found, expected):
    assert_allclose(found.state, expected.state, atol=1e-14)
    assert_allclose(found.expect["h"], expected.expect["h"], atol=1e-14)
    assert_allclose(found.marginals["m"], expected.marginals["m"], atol=1e-14)
    assert (np.asarray(found.bits) == np.asarray(expected.bits)).all()


def test_four_devices_and_a_team_of_three_give_the_fourier_transform():
    psi0 = random_ket(np.random.default_rng(0), 12)
    for devices in (CPUS[:4], CPUS[:3]):
        result = simulate(fourier(12), psi0, devices=devices)
        assert_allclose(result.state, np.fft.ifft(psi0, norm="ortho"), atol=1e-15)
        assert 0 < result.stats["swaps"] <= 6
    assert sum(result.stats["shares"].values()) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "devices", [CPUS[1], CPUS[:2], CPUS, Hybrid(CPUS[:2], block_qubits=3, shares=[1, 3])]
)
def test_split_runs_equal_one_device(devices):
    ours, theirs, psi0 = mixed(0)
    found = simulate(ours, psi0, devices=devices, fusion=3, **READ)
    assert_allclose(found.state, state_of(theirs, psi0), atol=1e-14)
    assert_alike(found, simulate(ours, psi0, **READ))
    assert_allclose(simulate(ours, devices=devices).state, state_of(theirs), atol=1e-14)
    if isinstance(devices, Hybrid):
        assert found.stats["shares"] == {"cpu:0": 0.25, "cpu:1": 0.75}


@pytest.mark.slow
@pytest.mark.parametrize("devices", [CPUS[:4], Hybrid(CPUS[:2], block_qubits=5)])
def test_measurements_on_the_way(devices):
    layer = [g.ry(np.arange(1.0, 8.0), range(7)), g.cx(range(6), range(1, 7))]
    middle = [g.measure([0, 5], [0, 1]), g.when(0, g.h(1), otherwise=g.x(6)), g.reset(1)]
    circuit = Circuit(7, [layer, middle, layer, g.measure([0, 6], [2, 3])])
    assert_alike(simulate(circuit, devices=devices, **READ), simulate(circuit, **READ))


@pytest.mark.slow
def test_gradients_on_a_mesh():
    ours, _, psi0 = mixed(1)

    def value(circuit, psi0, devices):
        return simulate(circuit, psi0, observables=READ["observables"], devices=devices).expect["h"]

    found, expected = (jax.grad(value, (0, 1))(ours, psi0, d) for d in (CPUS[:4], None))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 8])
def test_each_device_holds_two_parts_of_the_state(count):
    circuit = Circuit(22, [ladder(22, 4), fourier(22)])

    def compiled_with(read):
        def run(angles):
            result = simulate(circuit.with_angles(angles), devices=CPUS[:count], **read)
            return result.expect, result.marginals, result.bits

        compiled = jax.jit(run).lower(circuit.angles).compile()
        return compiled, compiled.memory_analysis().temp_size_in_bytes * count / (16 * 2**22)

    assert compiled_with(READ | {"observables": None})[1] < 2.2
    compiled, states = compiled_with(READ)
    assert states < (4.1 if count == 1 else 5.1)
    for shape in re.findall(r"\w+\[([\d,]+)\]\S* all-(?:gather|reduce)", compiled.as_text()):
        assert np.prod(list(map(int, shape.split(",")))) < 2**16


def test_stages_need_few_swaps():
    from quantumdyn.circuits.planning import planned

    # One by one, the gates on three fixed global qubits would take a swap or more each.
    assert planned(ladder(24, 20)._structure, True, 4, 3, 1).tally()["swaps"] <= 9
    diagonal = Circuit(24, [g.cz(0, range(1, 24)), g.cx(1, range(3, 24)), g.rz(1.0, range(24))])
    assert planned(diagonal._structure, False, 4, 3, 1).tally()["swaps"] == 0


@pytest.mark.slow
def test_what_does_not_fit_waits_in_the_hosts_memory():
    psi0, room = random_ket(np.random.default_rng(0), 14), 16 * 2**14 // 4
    result = simulate(fourier(14), psi0, devices=Hybrid(CPUS[:2], memory=[room, room / 2]))
    assert_allclose(result.state, np.fft.ifft(psi0, norm="ortho"), atol=1e-15)
    held = result.stats["held"]
    assert 0 < held["cpu:0"] < room and held["cpu:1"] < room / 2


@pytest.mark.slow
def test_shares_follow_a_shifting_load(monkeypatch):
    process, taken, lock = stages._Stage.process, [], threading.Lock()

    def loaded(stage, block, device):
        is_first = stage.first == 0
        time.sleep(0.1 if device == CPUS[is_first] else 0.005)
        process(stage, block, device)
        with lock:
            taken.append((is_first, device.id))

    circuit, devices = fourier(12), Hybrid(CPUS[:2], block_qubits=7)
    expected = simulate(circuit, devices=devices).state
    monkeypatch.setattr(stages._Stage, "process", loaded)
    assert_allclose(simulate(circuit, devices=devices).state, expected, atol=1e-15)
    assert taken.count((True, 0)) > 2 * taken.count((True, 1))
    assert taken.count((False, 1)) > 2 * taken.count((False, 0))


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (CPUS, "at most 4"),
        (Hybrid(CPUS[:2], memory=[1e9]), "one for each of 2"),
        (Hybrid(CPUS[:2], shares=[1, 0]), "positive"),
        (Hybrid(CPUS[:2], memory=[10, None]), "10 bytes"),
        (Hybrid(CPUS[:2], block_qubits=9), "block_qubits"),
    ],
)
def test_refusals(devices, message):
    with pytest.raises(ValueError, match=message):
        simulate(Circuit(4), devices=devices)


def test_a_hybrid_run_cannot_be_traced():
    with pytest.raises(ValueError, match="power of two"):
        qd.sweep(lambda x: simulate(Circuit(4, g.rx(x, 0)), devices=CPUS[:3]), {"x": [1.0]})
