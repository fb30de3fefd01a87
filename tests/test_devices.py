"""Batches on several devices, and on workers of unequal speed."""

import functools
import re
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import proclimits
import pytest
from numpy.testing import assert_allclose
from references import X, Z

import quantumdyn as qd
from quantumdyn.devices import resources
from quantumdyn.devices.balance import Worker, _would_delay, share_out
from quantumdyn.devices.meshes import plain_devices
from quantumdyn.parallel import local
from quantumdyn.trajectories.jump_chunks import Team

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
DETUNINGS, AMPLITUDES = np.linspace(-1, 1, 5), np.linspace(0.5, 2, 7)


def first(count):
    return jax.devices()[:count]


def flipped(detuning, amplitude, scale=1.0):
    H = detuning * qd.sigmaz() / 2 + scale * amplitude * qd.sigmax() / 2
    return abs(qd.sesolve(H, [1, 0], [0, 3]).final[1]) ** 2


def formula(detuning, amplitude, scale=1.0):
    rate = jnp.hypot(detuning, scale * amplitude)
    return (scale * amplitude / rate * jnp.sin(1.5 * rate)) ** 2


@pytest.mark.parametrize("count", [1, slow(2), 3, slow(8)])
def test_a_plain_sweep_keeps_its_labels_and_statuses(count):
    amplitudes = np.where(np.arange(7) == 4, np.nan, AMPLITUDES)
    axes = {"detuning": DETUNINGS, "amplitude": amplitudes}
    swept = qd.sweep(flipped, axes, devices=first(count), chunk_size=2)
    assert_allclose(swept.values, formula(DETUNINGS[:, None], amplitudes), atol=1e-14)
    assert (swept.ok == np.isfinite(amplitudes)).all()
    assert len(swept.shares) == count and sum(swept.shares.values()) == 35


def test_the_default_is_every_device_unless_jax_is_told_one():
    fixed = jax.device_put(2.0, jax.devices()[5])
    with jax.default_device(None):
        swept = qd.sweep(lambda x: fixed * x, {"x": np.arange(19.0)})
        # Other devices could not join a `jit` whose input is fixed on one.
        traced = jax.jit(lambda c: qd.sweep(lambda x: c * x, {"x": np.arange(19.0)}).values)(fixed)
    assert len(swept.shares) > 4 and (swept.values == 2 * np.arange(19)).all()
    assert (traced == swept.values).all()
    with jax.default_device(None), jax.set_mesh(jax.sharding.Mesh(jax.devices(), "u")):
        assert plain_devices(None) is None and qd.sweep(lambda x: x, {"x": [1.0]}).ok.all()
    with jax.default_device(jax.devices()[3]):
        assert qd.sweep(lambda x: x, {"x": [1.0]}).shares == {"cpu:3": 1}
    for options, cause in (
        ({"devices": "gpu"}, "no device 'gpu'"),
        ({"devices": ["cpu:0", "cpu"]}, "each once"),
        ({"devices": "cpu", "executor": object()}, "not both"),
        ({"executor": object()}, "`executor` must be"),
    ):
        with pytest.raises(ValueError, match=cause):
            qd.sweep(lambda x: x, {"x": [1.0]}, **options)


@pytest.mark.parametrize("count", [slow(1), slow(2), 3, 8])
def test_a_traced_sweep_and_its_gradient(count):
    def values(scale, amplitudes):
        axes = {"detuning": DETUNINGS, "amplitude": amplitudes}
        return qd.sweep(functools.partial(flipped, scale=scale), axes, devices=first(count)).values

    def exact(scale, amplitudes):
        return formula(DETUNINGS[:, None], amplitudes, scale)

    def with_gradient(f):
        weighted = lambda *x: (np.arange(35).reshape(5, 7) * f(*x)).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(weighted, (0, 1)))(1.1, AMPLITUDES)

    for found, expected in zip(
        *map(jax.tree.leaves, map(with_gradient, (values, exact))), strict=True
    ):
        assert_allclose(found, expected, rtol=1e-8)

    compiled = jax.jit(values).lower(1.1, np.linspace(0.5, 2, 24)).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    assert compiled.output_shardings.shard_shape((5, 24)) == (5, 24 // count)


@pytest.mark.medium
def test_a_sweep_of_states_that_are_split():
    def final(x):
        return qd.sesolve(x * qd.position(8), qd.basis(8, 0), [0, 1], devices=first(2)).final[0]

    swept = qd.sweep(final, {"x": [0.1, np.nan, 0.2]})
    assert_allclose(swept.values[::2], np.exp(-(np.array([0.1, 0.2]) ** 2) / 4), atol=1e-8)
    assert swept.ok.tolist() == [True, False, True]
    with pytest.raises(ValueError, match="names devices itself"):
        qd.sweep(final, {"x": [0.1]}, devices=first(2))


@pytest.mark.medium
@pytest.mark.xla
@pytest.mark.parametrize("count", [slow(2), 3, slow(8)])
def test_trajectories_do_not_depend_on_the_devices(count):
    options = {"key": jax.random.key(1), "ntraj": 11, "observables": {"z": Z}, "chunk_size": 2}
    jumps = functools.partial(qd.mcsolve, X, [1, 0], [0, 1, 2], [qd.sigmam()], **options)
    diffusion = functools.partial(qd.smesolve, X, [1, 0], [0, 0.2], measured=[Z / 2], **options)
    for solve in (jumps, diffusion):
        assert_allclose(solve(devices=first(count)).samples["z"], solve().samples["z"], atol=1e-13)


@pytest.mark.xla
@pytest.mark.slow
def test_gradients_of_trajectories_do_not_depend_on_the_devices():
    options = {"key": jax.random.key(1), "ntraj": 11, "observables": {"z": Z}}

    def means(x, devices):
        jumps = qd.mcsolve(x * X, [1, 0], [0, 1], [qd.sigmam()], devices=devices, **options)
        diffusion = qd.smesolve(x * X, [1, 0], [0, 0.2], measured=[Z], devices=devices, **options)
        return jumps.expect["z"][-1] + diffusion.expect["z"][-1]

    run = jax.jit(jax.value_and_grad(means), static_argnums=1)
    assert_allclose(run(0.9, tuple(first(3))), run(0.9, None), atol=1e-12)


@pytest.mark.slow
def test_an_ensemble_is_shared_out_and_its_solves_are_still_checked():
    def loss(rabi, method=None):
        def member(detuning):
            H = detuning * qd.sigmaz() / 2 + qd.signals.Cosine(rabi, 0.0) * qd.sigmax() / 2
            return abs(qd.sesolve(H, [1, 0], [0, 3], tol=1e-17).final[0]) ** 2

        return qd.control.mean_over(member, {"detuning": DETUNINGS / 3})

    with pytest.warns(qd.AccuracyWarning, match="does not reach its `tol`"):
        best = qd.control.optimize(loss, jax.device_put(0.9, jax.devices()[7]), devices=first(3))
    exact = jax.value_and_grad(lambda rabi: 1 - formula(DETUNINGS / 3, rabi).mean())(best.params)
    assert_allclose(exact, (best.loss, 0), atol=1e-6)


def test_shares_follow_the_speeds_as_those_change():
    # Time stands still between the ticks of a clock, so the machine's own speed plays no part.
    done, lock = [], threading.Condition()

    def work(name, blocks):
        with lock:
            slower = "a" if len(done) < 40 else "b"
            start = len(done)
            if name == slower:
                lock.wait_for(lambda: len(done) >= min(start + 3, 79) or len(done) >= 40 > start, 1)
            done.append(name)
            lock.notify_all()
        time.sleep(0.002)

    workers = [Worker(name, functools.partial(work, name)) for name in "ab"]
    blocks = [taken[0] for _, taken, _ in share_out(range(80), workers)]
    assert sorted(blocks) == list(range(80))
    assert done[:40].count("a") <= 12 and done[40:].count("b") <= 12


def test_a_slow_worker_leaves_the_last_blocks_to_a_fast_one():
    slower, faster = (
        Worker(name, print, seconds_a_block=s) for name, s in (("a", 3.5), ("b", 1.0))
    )
    faster.due = 10.4
    assert [_would_delay(slower, [faster], waiting, 10.0) for waiting in (1, 3, 4)] == [
        True,
        True,
        False,
    ]
    assert not _would_delay(slower, [], 1, 10.0)


def test_each_device_works_within_its_own_memory(monkeypatch):
    small, sizes, compiled = jax.devices()[1], {}, local.Program.compiled

    def spy(self, chunk, device):
        sizes[device] = len(chunk["x"])
        return compiled(self, chunk, device)

    monkeypatch.setattr(local, "free_bytes", lambda device: 1 << (18 if device == small else 30))
    monkeypatch.setattr(local.Program, "compiled", spy)
    swept = qd.sweep(lambda x: jnp.full(1000, x).sum(), {"x": np.arange(900.0)}, devices=first(2))
    assert (swept.values == 1000 * np.arange(900)).all()
    assert sizes[small] <= 4 < sizes[jax.devices()[0]]


def test_a_limit_on_a_cgroup_far_above_the_process_is_seen(tmp_path, monkeypatch):
    # As Slurm nests them, in version 2: the job has the limit, and the task has none.
    job = tmp_path / "cgroup/system.slice/slurmstepd.scope/job_7"
    (task := job / "step_0/user/task_0").mkdir(parents=True)
    for level in [task, *task.parents[:5]]:
        (level / "memory.max").write_text("500000000\n" if level == job else "max\n")
        (level / "memory.current").write_text("400000000\n")
        (level / "memory.stat").write_text("inactive_file 50000000\n")
    (tmp_path / "own").write_text(f"0::/{task.relative_to(tmp_path / 'cgroup')}\n")
    (tmp_path / "mounts").write_text(f"30 24 0:26 / {tmp_path}/cgroup rw - cgroup2 cgroup2 rw\n")
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_CGROUP", tmp_path / "own")
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_MOUNTINFO", tmp_path / "mounts")
    monkeypatch.setattr(resources, "host_bytes", resources.host_bytes.__wrapped__)
    proclimits.clear_cache()
    try:
        assert resources.free_bytes(jax.devices()[0]) == 150e6
        with pytest.raises(qd.TooLargeError, match=r"the device has 0\.5 GB"):
            qd.basis(10**8, 0)
    finally:
        proclimits.clear_cache()


@pytest.mark.xla
@pytest.mark.slow
def test_trajectories_do_not_depend_on_each_devices_own_chunks(monkeypatch):
    options = {"key": jax.random.key(1), "ntraj": 11, "observables": {"z": Z}}
    solve = functools.partial(qd.mcsolve, X, [1, 0], [0, 1, 2], [qd.sigmam()], **options)
    expected = solve(devices=first(1), chunk_size=2)
    unequal = Team(None, tuple(first(1) * 2), (2, 7))
    monkeypatch.setattr(Team, "sized", lambda self, ntraj, *_: (ntraj, unequal))
    found = solve()
    assert_allclose(found.samples["z"], expected.samples["z"], atol=1e-13)
    assert_allclose(found.stderr["z"], expected.stderr["z"], atol=1e-13)
