"""Several processes, all on the loopback interface and started here."""

import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import _batch
from quantumdyn.parallel import pools, tasks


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


@pytest.mark.medium
def test_a_pool_of_processes_inherits_the_precision():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert_right(qd.sweep(flipped, axes(), executor=pool, chunk_size=3))


class Counting(ThreadPoolExecutor):
    """It counts the tasks, and those that carry cargo."""

    tasks = loads = 0

    def submit(self, task, cargo):
        self.tasks, self.loads = self.tasks + 1, self.loads + bool(cargo)
        return super().submit(task, cargo)


def test_workers_compile_once_and_ask_for_the_cargo_that_they_lack(compilations, monkeypatch):
    table, call = np.arange(5000.0), tasks.Task.__call__

    def replaced_halfway(task, cargo):
        if 300 in task.points["x"] and not replaced:
            replaced.append(tasks._constants.clear())
        return call(task, cargo)

    def double(x):
        return jax.numpy.asarray(table)[2] * x

    qd.sweep(double, {"x": [1.0]})
    compilations.clear()
    replaced = []
    monkeypatch.setattr(tasks.Task, "__call__", replaced_halfway)
    monkeypatch.setattr(pools, "_BYTES_IN_FLIGHT", 0)
    with Counting(3) as pool:
        swept = qd.sweep(double, {"x": np.arange(600.0)}, executor=pool, chunk_size=4)
    assert (swept.values == 2 * np.arange(600)).all() and replaced
    assert len(compilations) == 1 and 16 < pool.loads < pool.tasks / 3


def test_a_gpu_among_the_workers_gets_its_own_program_and_larger_chunks(monkeypatch):
    cpu, gpu = tasks.Kind.here(), tasks.Kind("cuda", False, 60e9)
    turns, sizes, compiled = itertools.cycle([cpu, gpu]), {}, tasks._compiled

    def as_if_on_a_gpu(program, constants, chunk, kind):
        sizes[jax.export.deserialize(bytearray(program)).platforms] = len(chunk["x"])
        if kind == cpu:
            return compiled(program, constants, chunk, kind)
        return tasks.Compiled(lambda given: [3 * (x := given[1]["x"]), np.int32(0 * x)], True, 0.0)

    def at_once(task, cargo):
        (future := Future()).set_result(task(cargo))
        return future

    monkeypatch.setattr(tasks.Kind, "here", lambda: next(turns))
    monkeypatch.setattr(tasks, "_compiled", as_if_on_a_gpu)
    executor = types.SimpleNamespace(submit=at_once)
    swept = qd.sweep(lambda x: 3 * x, {"x": np.arange(4096.0)}, executor=executor)
    assert (swept.values == 3 * np.arange(4096)).all()
    assert sizes == {("cpu",): 32, ("cuda",): 4096}


@pytest.mark.slow
def test_workers_can_differentiate():
    def slope(x):
        return jax.grad(lambda x: flipped(x, jax.random.key(0))["p"])(x)

    xs = np.linspace(0.5, 2, 3)
    with ThreadPoolExecutor(1) as pool:
        swept = qd.sweep(slope, {"x": xs}, executor=pool)
    assert_allclose(swept.values, np.sin(xs * np.sin(1)) * np.sin(1) / 2, atol=1e-7)


def test_a_scheduler_file_is_waited_for_until_it_names_one_that_answers(tmp_path, monkeypatch):
    file, tried = tmp_path / "scheduler.json", []
    texts = iter([None, '{"addr', '{"address": "tcp://killed:1"}', '{"address": "tcp://new:1"}'])

    def client(address, timeout=None):
        tried.append(address)
        if "killed" in address:
            raise OSError("timed out")
        return address

    def write_the_next():
        if (text := next(texts, None)) is not None:
            file.write_text(text)
        return False

    monkeypatch.setattr("distributed.Client", client)
    assert _batch._connected(str(file), write_the_next) == "tcp://new:1" and len(tried) == 2
    for address in ("node:8786", "tls://node:8786", "[::1]:8786"):
        assert _batch._connected(address, bool) == address
    assert _batch._connected(str(tmp_path / "later.json"), lambda: True) is None
    monkeypatch.setattr(_batch, "_SECONDS_FOR_A_SCHEDULER", 0)
    for name, cause in (("never.json", "no such file"), ("nowhere/a.json", "folder that exists")):
        with pytest.raises(ValueError, match=cause):
            _batch._connected(str(tmp_path / name), bool)


JOB = """
import numpy as np
import quantumdyn as qd

def wave(x, y):
    return qd.sesolve(x * qd.sigmaz() + y * qd.sigmax(), [1, 0], [0, 1]).final

job = qd.Job(wave, {"x": np.linspace(0, 1, 40), "y": np.linspace(0, 1, 9)}, block_size=3)
"""
WITHOUT_THE_PACKAGE = """
import sys
sys.modules["quantumdyn"] = sys.modules["jax"] = None
from distributed.cli.dask_scheduler import main
main()
"""


@pytest.mark.slow
def test_a_job_on_dask_loses_a_worker_is_stopped_and_goes_on(tmp_path, monkeypatch):
    # Dask tries this long to fetch a result from the worker that was killed.
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "5s")
    started, out = [], tmp_path / "out.zarr"
    (tmp_path / "job.py").write_text(JOB)

    def start(*arguments):
        started.append(subprocess.Popen([sys.executable, *arguments], cwd=tmp_path))
        return started[-1]

    def await_blocks(count):
        deadline = time.monotonic() + 200
        while len(list((out / "status").glob("c/*/*"))) < count:
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)

    local = "--scheduler-file=s.json", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"
    try:
        run = start("-m", "quantumdyn", "run", "job.py", "--out=out.zarr", "--scheduler=s.json")
        start("-c", WITHOUT_THE_PACKAGE, "--port", "0", "--no-dashboard", *local)
        options = "--no-nanny", "--no-dashboard", "--nthreads", "1", *local
        workers = [start("-m", "distributed.cli.dask_worker", *options) for _ in range(2)]
        await_blocks(5)
        workers[0].kill()
        await_blocks(30)
        run.send_signal(signal.SIGUSR1)
        assert run.wait(100) == 3 and 90 <= qd.Job.inspect(out).done < 360
        exec(JOB, names := {})
        with Client(scheduler_file=tmp_path / "s.json") as client:
            assert names["job"].run(out, executor=client).ok
    finally:
        for process in started:
            process.kill()
            process.wait()
    stored = qd.Job.load(out)
    x, y = np.meshgrid(stored.x, stored.y, indexing="ij")
    assert_allclose(stored["value"][..., 1], -1j * y * np.sinc(np.hypot(x, y) / np.pi), atol=1e-14)


@pytest.mark.slow
def test_a_stop_on_dask_keeps_the_chunks_under_way_and_starts_no_other(tmp_path, monkeypatch):
    timed, recall = tasks.Compiled.timed, pools.DaskPool.recall
    computed, recalled = [], threading.Event()

    def held_until_the_stop(self, chunk, count, is_unwanted):
        computed.append(count)
        assert recalled.wait(60)
        return timed(self, chunk, count, is_unwanted)

    monkeypatch.setattr(tasks.Compiled, "timed", held_until_the_stop)
    monkeypatch.setattr(pools.DaskPool, "recall", lambda *x: (recall(*x), recalled.set()))
    job = qd.Job(lambda x: x * x, {"x": np.arange(60.0)}, block_size=30)
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    here |= {"protocol": "tcp://", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **here) as cluster,
        Client(cluster) as dask,
    ):
        options = {"executor": dask, "chunk_size": 5}
        summary = job.run(tmp_path / "out.zarr", stop=lambda: len(computed) == 2, **options)
        assert (summary.done, summary.kept, computed) == (0, 10, [5, 5])
        assert job.run(tmp_path / "out.zarr", **options).ok and sum(computed) == 60
    assert (qd.Job.load(tmp_path / "out.zarr")["value"] == np.arange(60) ** 2).all()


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

# A plan for one host of four devices, or two hosts of two, runs on these two processes alike.
for hosts in (1, 2):
    names = tuple(f"cpu:{i}" for i in range(4 // hosts))
    plan = qd.performance.Configuration(names, "double", hosts)
    assert plan._found() == tuple(jax.devices())
assert (qd.sweep(flipped, {"x": xs}, plan=plan).values == swept.values).all()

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
