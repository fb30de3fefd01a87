"""Several processes, all on the loopback interface and started here."""

import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import pytest
import xarray
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn.parallel import remote


def flipped(rabi, key):
    drive = qd.signals.Function(lambda t, rabi: rabi * jax.numpy.cos(t), rabi, resolution=1.0)
    result = qd.sesolve(drive * qd.sigmax() / 2, [1, 0], [0, 1])
    return {"p": abs(result.final[1]) ** 2, "draw": jax.random.uniform(key)}


def assert_right(swept):
    expected = np.sin(swept.coords["rabi"] * np.sin(1) / 2) ** 2
    assert_allclose(swept.values["p"], np.stack([expected] * 2, 1), atol=1e-8)
    assert swept.values["p"].dtype == np.float64 and (swept.ok[:, 0] == np.isfinite(expected)).all()
    assert (swept.values["draw"] == jax.vmap(jax.random.uniform)(swept.coords["key"])).all()


def axes():
    return {"rabi": [0.5, 1.0, np.nan, 2.0, 2.5], "key": jax.random.split(jax.random.key(0))}


def test_a_pool_of_processes_inherits_the_precision():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert_right(qd.sweep(flipped, axes(), executor=pool, chunk_size=3))


def test_workers_compile_once_even_if_they_are_of_another_kind(monkeypatch, compilations):
    packed, platforms = remote._packed, []

    def for_a_gpu_first(program, chunk, asked):
        platforms.append(asked if platforms else ("cuda",))
        return packed(program, chunk, platforms[-1])

    table = np.arange(5000.0)

    @jax.jit
    def double(x):
        return jax.numpy.asarray(table)[2] * x

    qd.sweep(double, {"x": [1.0]})
    compilations.clear()
    monkeypatch.setattr(remote, "_packed", for_a_gpu_first)
    with ThreadPoolExecutor(3) as pool:
        swept = qd.sweep(double, {"x": np.arange(50.0)}, executor=pool, chunk_size=4)
    assert (swept.values == 2 * np.arange(50)).all()
    assert platforms == [("cuda",), ("cuda", "cpu")] and len(compilations) == 1


@pytest.mark.slow
def test_a_job_that_loses_a_dask_worker(tmp_path):
    def wave(x, y):
        return qd.sesolve(x * qd.sigmaz() + y * qd.sigmax(), [1, 0], [0, 1])

    job = qd.Job(wave, {"x": np.linspace(0, 1, 40), "y": np.linspace(0, 1, 9)}, block_size=3)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **loopback
        ) as cluster,
        Client(cluster) as client,
    ):
        victims = list(client.run(os.getpid).values())[:1]

        def kill_once_under_way():
            if victims and any((tmp_path / "lost.zarr/status").glob("c/*/*")):
                os.kill(victims.pop(), 9)
            return False

        assert job.run(tmp_path / "lost.zarr", executor=client, stop=kill_once_under_way)
        assert not victims
        assert job.run(tmp_path / "calm.zarr", executor=client.get_executor())
    lost, calm = (xarray.open_zarr(tmp_path / name) for name in ("lost.zarr", "calm.zarr"))
    xarray.testing.assert_equal(lost, calm)
    x, y = np.meshgrid(lost.x, lost.y, indexing="ij")
    assert_allclose(lost["final"][..., 1], -1j * y * np.sinc(np.hypot(x, y) / np.pi), atol=1e-14)


HOST = """
import sys
import jax
import numpy as np

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import quantumdyn as qd
from jax.experimental.multihost_utils import process_allgather

qd.set_precision("double")
def flipped(x, scale=1.0):
    return abs(qd.sesolve(scale * x * qd.sigmax(), [1, 0], [0, 1], tol=1e-12).final[1]) ** 2

xs = np.linspace(0, 1, 7)
swept = qd.sweep(flipped, {"x": xs}, devices="all")
assert np.abs(swept.values - np.sin(xs) ** 2).max() < 1e-14 and swept.ok.all()
assert sum(swept.shares.values()) == 4 - rank

def total(scale):
    return qd.sweep(lambda x: flipped(x, scale), {"x": xs}, devices="all").values.sum()

assert abs(jax.jit(jax.grad(total))(1.0) - xs @ np.sin(2 * xs)) < 1e-8

H = sum(qd.embed(qd.sigmax(), i, [2] * 11) for i in range(11))
result = qd.sesolve(H, qd.basis(2**11, 0), [0, 1], devices="all")
assert result.ok and not result.final.is_fully_addressable
last = process_allgather(result.final, tiled=True)[-1]
assert abs(last - (-1j * np.sin(1)) ** 11) < 1e-8

g, simulate = qd.circuits.gates, qd.circuits.simulate
layer = [g.ry(np.arange(1.0, 13), range(12)), g.cx(range(11), range(1, 12)), g.swap(0, 7)]
circuit = qd.circuits.Circuit(12, [layer, g.measure(0), g.when(0, g.h(1)), layer, g.measure(5)])
read = {"observables": {"a": "X0 Z9"}, "shots": 20, "key": jax.random.key(0)}
expected = simulate(circuit, **read)
for devices in ("all", qd.circuits.Hybrid("all"), qd.circuits.Hybrid("all", shares=[1, 1, 3, 3])):
    result = simulate(circuit, devices=devices, **read)
    assert not result.state.is_fully_addressable and result.counts() == expected.counts()
    assert np.abs(process_allgather(result.state, tiled=True) - expected.state).max() < 1e-14
    assert abs(result.expect["a"] - expected.expect["a"]) < 1e-14
    plain = qd.circuits.Circuit(12, [layer, layer])
    state = process_allgather(simulate(plain, expected.state, devices=devices).state, tiled=True)
    assert np.abs(state - simulate(plain, expected.state).state).max() < 1e-14
print("right")
"""


@pytest.mark.slow
def test_two_hosts_share_a_sweep_a_gradient_a_state_and_a_circuit():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(HOST), address, rank],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment,
        )
        for rank in "01"
    ]
    try:
        for host in hosts:
            output = host.communicate(timeout=240)[0]
            assert host.returncode == 0 and "right" in output, output
    finally:
        for host in hosts:
            host.kill()
