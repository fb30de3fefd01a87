"""The gate kernels, on states of many tiles, against NumPy and against the XLA engine."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from circuit_references import phase_layers, random_ket, random_pair, state_of
from numpy.testing import assert_allclose
from scipy.stats import unitary_group
from test_circuits import fourier, ladder

import quantumdyn as qd
from quantumdyn.circuits import Circuit, Hybrid, hybrid, simulate, stages
from quantumdyn.circuits import gates as g
from quantumdyn.circuits.native import calls
from quantumdyn.circuits.paulis import as_pauli_sum
from quantumdyn.engines.native import library

pytestmark = pytest.mark.skipif(not library.is_built(), reason="the native engine is not built")
KEY = jax.random.key(0)


def scrambling(rng, qubits, count=60):
    """Every kind of gate, many phases, and swaps that leave the qubits in any order."""
    (a, first), (b, second) = random_pair(rng, qubits, count), phase_layers(rng, qubits, 1)
    theirs, swaps = first.compose(second), []
    for pair in zip(range(qubits), rng.permutation(qubits).tolist(), strict=True):
        if pair[0] != pair[1]:
            swaps.append(g.swap(*pair))
            theirs.swap(*pair)
    return Circuit(qubits, [a, b, swaps]), theirs


@pytest.fixture(scope="module")
def large():
    rng = np.random.default_rng(0)
    (ours, theirs), psi0 = scrambling(rng, 18, 40), random_ket(rng, 18)
    return ours, psi0, state_of(theirs, psi0)


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize("level", library.built_levels())
def test_many_tiles_in_every_instruction_set(level, precision, large, monkeypatch):
    (circuit, psi0, expected), chosen = large, library.loaded(level)
    monkeypatch.setattr(library, "loaded", lambda: chosen)
    untouched = psi0.copy()
    with qd.precision(precision):
        result = simulate(circuit, psi0)
    assert result.stats["engine"] == "native" and result.stats["passes"] > 1
    assert np.linalg.norm(np.asarray(result.state) - expected) < result.error
    assert (psi0 == untouched).all()


@pytest.mark.parametrize("qubits", [2, 3, 4, 5, 7, 11])
def test_few_qubits(qubits):
    rng = np.random.default_rng(qubits)
    ours, theirs = scrambling(rng, qubits)
    for precision in ("single", "double"):
        with qd.precision(precision):
            result = simulate(ours)
        assert np.linalg.norm(np.asarray(result.state) - state_of(theirs)) < result.error


def test_tiles_that_are_still_zero_are_skipped_rightly():
    rng = np.random.default_rng(1)
    for count in (0, 1, 3, 10, 25):
        gates = [random_pair(rng, 20, count, odd=False)[0], g.swap(0, 19), g.swap(2, 7)]
        circuit = Circuit(20, gates)
        # What is freed here is likely to be the next state's memory.
        np.full(2**21 + 8, np.nan)
        assert (simulate(circuit).state == simulate(circuit, qd.basis(2**20, 0)).state).all()


def test_wide_unitaries_under_controls():
    rng = np.random.default_rng(2)
    psi = random_ket(rng, 16)
    wide, wider = (unitary_group.rvs(2**k, random_state=rng) for k in (3, 6))
    on = [15, 2, 14, 0, 13, 7]
    gates = [g.controlled(g.inverse(g.unitary(wider, on)), 12), g.unitary(wide, on[:3])]
    expected = np.moveaxis(psi.reshape([2] * 16), [12, *on], range(7)).reshape(2, 64, -1).copy()
    expected[1] = wider.conj().T @ expected[1]
    expected = np.einsum("ij,cjr->cir", wide, expected.reshape(2, 8, -1))
    expected = np.moveaxis(expected.reshape([2] * 16), range(7), [12, *on]).ravel()
    assert_allclose(simulate(Circuit(16, gates), psi).state, expected, atol=1e-15)


def test_a_reversal_of_many_qubits_is_done_in_place():
    psi0 = random_ket(np.random.default_rng(0), 20)
    assert_allclose(simulate(fourier(20), psi0).state, np.fft.ifft(psi0, norm="ortho"), atol=1e-15)


@pytest.mark.parametrize("qubits", [1, 2, 6, 17])
def test_readouts_of_any_size(qubits):
    rng = np.random.default_rng(qubits)
    psi = random_ket(rng, qubits)
    tensor = psi.reshape([2] * qubits)
    paulis = {"I": np.eye(2), "X": qd.sigmax(), "Y": qd.sigmay(), "Z": qd.sigmaz()}
    strings = {
        "".join(rng.choice(list(letters), qubits)): rng.normal() for letters in ["IZ", "IXYZ"] * 4
    }
    lists = [
        rng.permutation(qubits)[:count].tolist() for count in (1, qubits // 2, qubits - 1, qubits)
    ]
    marginals = dict(enumerate(lists))
    result = simulate(Circuit(qubits), psi, observables={"h": strings}, marginals=marginals)

    def mean(string):
        image = tensor
        for letter in string:
            image = np.tensordot(image, np.asarray(paulis[letter]), (0, 1))
        return np.vdot(tensor, image).real

    assert_allclose(result.expect["h"], sum(w * mean(s) for s, w in strings.items()), atol=1e-15)
    for name, kept in marginals.items():
        expected = np.einsum(abs(tensor) ** 2, range(qubits), kept)
        assert_allclose(result.marginals[name], expected.ravel(), rtol=1e-12)


def test_a_plain_call_compiles_nothing(compilations):
    measuring = Circuit(9, [g.h(range(9)), g.measure(0, 0), g.when(0, g.x(4)), g.reset(2)])
    observables = {"a": {"X0 Y1": 0.5}, "b": qd.embed(qd.sigmax(), 3, [2] * 9)}
    read = {"observables": observables, "marginals": {"m": [3, 1]}, "shots": 100, "key": KEY}
    kets = None, qd.basis(512, 3), np.eye(512, dtype=np.float32)[3], [1] + [0] * 511
    compilations.clear()
    for circuit in (ladder(9, 3), measuring):
        for psi0 in kets:
            result = simulate(circuit, psi0, **read)
            assert result.ok and sum(result.counts().values()) == 100
    assert not compilations


@pytest.mark.slow
def test_both_engines_draw_the_same_shots():
    layer = [g.ry(np.arange(1.0, 17.0), range(16)), g.cx(range(15), range(1, 16))]
    middle = [g.swap(0, 15), g.measure([0, 9], [0, 1]), g.when(0, g.h(1), otherwise=g.reset(15))]
    circuit = Circuit(16, [layer, middle, layer, g.measure([0, 6, 15], [2, 3, 4])])

    def run(key):
        return simulate(circuit, observables={"a": "Z0 X15"}, shots=200, key=key)

    plain, traced = run(KEY), jax.jit(run)(KEY)
    with qd.engine("xla"):
        expected = run(KEY)
    for found in (plain, traced):
        assert (found.bits == expected.bits).all() and found.stats["engine"] == "native"
        assert_allclose(found.state, expected.state, atol=1e-14)
        assert_allclose(found.expect["a"], expected.expect["a"], atol=1e-14)


@pytest.mark.medium
@pytest.mark.parametrize("is_from_zero", [False, True])
def test_the_adjoint_gradient_on_many_tiles(is_from_zero):
    rng = np.random.default_rng(3)
    circuit, target = scrambling(rng, 17, 30)[0], random_ket(rng, 17)
    inputs = circuit, None if is_from_zero else random_ket(rng, 17)

    def state(inputs):
        return simulate(*inputs, tol=1.0).state

    (slopes,) = jax.vjp(state, inputs)[1](jnp.asarray(target))
    leaves, structure = jax.tree.flatten(inputs)
    for i, (leaf, slope) in enumerate(zip(leaves, jax.tree.leaves(slopes), strict=True)):
        change = 1e-6 * rng.normal(size=leaf.shape) * (1 + 2j if np.iscomplexobj(leaf) else 1)
        ahead, behind = (
            np.asarray(
                state(structure.unflatten([*leaves[:i], leaf + sign * change, *leaves[i + 1 :]]))
            )
            for sign in (1, -1)
        )
        expected = (target @ (ahead - behind)).real / 2
        assert_allclose((np.asarray(slope) * change).sum().real, expected, rtol=1e-6, atol=1e-16)


def test_a_batch_of_gradients_in_single_precision(single):
    def value(angles):
        circuit = Circuit(3, [g.ry(angles[0], 0), g.h(1), g.rzz(angles[1], 0, 1), g.cx(0, 2)])
        return simulate(circuit, observables={"x": "X1", "z": "Z2"}).expect

    angles = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    slopes = jax.jit(jax.vmap(jax.jacrev(value)))(angles)
    assert_allclose(slopes["z"], -np.sin(angles) * [1, 0], atol=1e-6)
    assert_allclose(slopes["x"], -np.sin(angles) * [0, 1], atol=1e-6)


def test_threads_change_no_digit_of_a_circuit(large):
    def run(_):
        result = simulate(*large[:2], observables={"a": "X0 Y17"}, marginals={"m": [0, 17]})
        return jax.tree.map(np.asarray, (result.state, result.expect, result.marginals))

    # Side by side, some calls find the engine's threads busy, and work alone.
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for found in pool.map(run, range(6)):
            np.testing.assert_equal(found, run(None))


def test_the_engine_can_be_chosen():
    circuit, devices = ladder(4, 1), jax.devices()
    on_another = simulate(circuit, devices=devices[1])
    assert on_another.stats["engine"] == "native" and on_another.state.device == devices[1]
    with qd.engine("native"), pytest.raises(ValueError, match="Hybrid"):
        simulate(circuit, devices=devices[:2])
    with qd.engine("native"), pytest.raises(ValueError, match="default device"):
        jax.jit(lambda: simulate(circuit, devices=devices[1]))()


@pytest.mark.parametrize(
    ("precision", "usable", "extreme"),
    [("single", [1e-14, 1e18], [1e-37, 1e-25, 1e25]), ("double", [1e-140, 1e150], [1e-153, 1e160])],
)
def test_a_ket_whose_squares_leave_the_precision_is_refused(precision, usable, extreme):
    ket, circuit = np.array([0.6, 0.8]), Circuit(1, [g.x(0)])
    with qd.precision(precision):
        for norm in usable:
            found = simulate(circuit, norm * ket, observables={"z": "Z"}).expect["z"]
            assert_allclose(float(found), 0.28 * norm**2, rtol=1e-6)
        for norm in extreme:
            with pytest.raises(ValueError, match="too extreme"):
                simulate(circuit, norm * ket)
        is_ok = jax.jit(jax.vmap(lambda psi0: simulate(circuit, psi0).ok))
        assert is_ok(np.outer([*usable, *extreme], ket)).tolist() == [True] * 2 + [False] * len(
            extreme
        )


def test_a_gradient_by_an_angle_that_the_devices_of_a_shard_map_share():
    mesh, parts = (
        jax.sharding.Mesh(jax.devices()[:2], ("kets",)),
        jax.sharding.PartitionSpec("kets"),
    )
    starts = np.array([0.2, 0.9])

    def own(angle, kets):
        return simulate(Circuit(1, [g.ry(angle, 0)]), kets[0]).state[:1].real

    specs = {"in_specs": (jax.sharding.PartitionSpec(), parts), "out_specs": parts}
    each = jax.shard_map(own, mesh=mesh, **specs)
    kets = np.column_stack([np.cos(starts), np.sin(starts)])
    slope = jax.jit(jax.grad(lambda angle: each(angle, kets).sum()))(0.6)
    assert_allclose(slope, -np.sin(starts + 0.3).sum() / 2, rtol=1e-13)


@pytest.mark.slow
def test_shots_that_measure_on_the_way_under_a_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("angles",))
    parts, angles = jax.sharding.PartitionSpec("angles"), np.array([0.5, 2.0])

    def own(angle):
        circuit = Circuit(2, [g.ry(angle[0], 0), g.measure(0, 0), g.when(0, g.x(1))])
        result = simulate(circuit, observables={"z": "Z1"}, shots=50, key=KEY)
        return result.bits[None], result.expect["z"][None]

    bits, means = jax.jit(jax.shard_map(own, mesh=mesh, in_specs=parts, out_specs=parts))(angles)
    assert (bits == np.concatenate([own([angle])[0] for angle in angles])).all()
    assert_allclose(means, 1 - 2 * np.asarray(bits).mean((1, 2)), atol=1e-14)


def test_long_work_leaves_room_for_an_interrupt(monkeypatch):
    """A wide unitary is watched from another thread, and a Pauli sum is taken in parts."""
    call, briefs = library.call_circuit, []

    def noted(*arguments, is_brief):
        briefs.append(is_brief)
        call(*arguments, is_brief=is_brief)

    monkeypatch.setattr(library, "call_circuit", noted)
    simulate(Circuit(13, [g.unitary(np.eye(256), range(8))]))
    assert not all(briefs)
    angles, counts = np.linspace(0.1, 1, 5), []
    for brief in (1 << 28, 2 << 5):
        monkeypatch.setattr(calls, "_BRIEF", brief)
        circuit, total = Circuit(5, [g.ry(angles, range(5))]), {f"Z{q}": q + 1 for q in range(5)}
        state = np.asarray(simulate(circuit).state)
        briefs.clear()
        found = calls.expectation(as_pauli_sum(total, 5, "total"), state)
        assert_allclose(found, np.cos(angles) @ np.arange(1, 6), rtol=1e-14)
        counts.append(len(briefs))
    assert counts == [1, 3]


@pytest.mark.slow
def test_a_cpu_beside_accelerators_that_spill_into_pinned_memory(monkeypatch):
    """Two CPU devices stand in for the accelerators, and so run XLA's kernels."""
    devices, rng = jax.devices()[:3], np.random.default_rng(4)
    for module in (hybrid, stages):
        monkeypatch.setattr(module, "has_own_memory", lambda device: device != devices[0])
    keep, kinds = hybrid.Team.keep, set()

    def watched(team, pieces, device):
        kept = keep(team, pieces, device)
        kinds.add(
            (device.id, kept[0].sharding.memory_kind if isinstance(kept[0], jax.Array) else None)
        )
        return kept

    monkeypatch.setattr(hybrid.Team, "keep", watched)
    middle = [g.measure([0, 8], [0, 1]), g.when(0, g.h(1))]
    circuit = Circuit(9, [scrambling(rng, 9, 20)[0], middle, ladder(9, 1)])
    team = Hybrid(devices, shares=[1, 1, 1], block_qubits=5, memory=[None, 6000, 6000])
    for psi0 in (None, random_ket(rng, 9)):
        found, expected = (simulate(circuit, psi0, key=KEY, devices=d) for d in (team, None))
        assert_allclose(found.state, expected.state, atol=1e-14)
    assert {(1, "pinned_host"), (2, "pinned_host")} <= kinds and (0, "pinned_host") not in kinds


def test_a_batch_of_kets_under_the_same_gates():
    rng = np.random.default_rng(5)
    (circuit, theirs), kets = scrambling(rng, 5), np.array([random_ket(rng, 5) for _ in range(9)])
    states = jax.vmap(lambda ket: simulate(circuit, ket).state)(kets)
    assert_allclose(states, [state_of(theirs, ket) for ket in kets], atol=1e-14)
