"""A job's chunks: their sizes, and that a stop or a kill keeps those that were finished."""

import errno
import fcntl
import os
import signal
import stat
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quantumdyn as qd
from quantumdyn.devices.balance import Backlog
from quantumdyn.parallel import local, stopping, unfinished
from quantumdyn.parallel.chunks import Pace, Sizing
from quantumdyn.trajectories.jump_chunks import Team

X = np.arange(60.0)
CPU, GPU = (types.SimpleNamespace(platform=name) for name in ("cpu", "gpu"))


@pytest.fixture
def chunks(monkeypatch):
    """The `counts` of points in the chunks that are computed. `during` is called in each."""
    seen, timed = types.SimpleNamespace(counts=[], during=lambda: None), local.Compiled.timed

    def counted(self, chunk, count, is_unwanted):
        seen.counts.append(count)
        seen.during()
        return timed(self, chunk, count, is_unwanted)

    monkeypatch.setattr(local.Compiled, "timed", counted)
    monkeypatch.setattr(local, "usable_cores", lambda: 1)
    return seen


def squares(block_size=30):
    return qd.Job(
        lambda x: {"square": x * x, "pair": x * np.array([1, 1j])}, {"x": X}, block_size=block_size
    )


def assert_is_whole(out):
    stored = qd.Job.load(out)
    assert_array_equal(stored["square"], X**2)
    assert_array_equal(stored["pair"][:, 1], 1j * X)
    assert stored["ok"].all() and not list(out.rglob("*.npz"))


@pytest.mark.parametrize("seed", range(3))
def test_no_point_is_computed_twice_however_often_a_job_is_stopped(tmp_path, chunks, seed):
    random, out, job = np.random.default_rng(seed), tmp_path / "out.zarr", squares(20)
    with ThreadPoolExecutor(2) as pool:
        while sum(chunks.counts) < len(X):
            enough = len(chunks.counts) + random.integers(1, 4)
            summary = job.run(
                out,
                chunk_size=random.choice([4, 7]),
                executor=pool if random.random() < 0.3 else None,
                stop=lambda enough=enough: len(chunks.counts) >= enough,
            )
            assert summary.done + summary.kept == sum(chunks.counts)
    assert_is_whole(out)


def test_ctrl_c_takes_effect_after_the_chunk_under_way(tmp_path, chunks):
    out, usual = tmp_path / "out.zarr", signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    chunks.during = interrupt
    try:
        with pytest.raises(KeyboardInterrupt):
            squares().run(out, chunk_size=5)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert chunks.counts == [5] and "5 more wait" in str(qd.Job.inspect(out))


def test_an_echo_is_no_second_signal_and_a_users_handler_stays(monkeypatch):
    heard = []
    usual = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    interrupting = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stopping.stopping_on_signals(as_a_command=False) as stop:
            signal.raise_signal(signal.SIGUSR1)
            assert heard and not stop()
        with pytest.raises(KeyboardInterrupt), stopping.stopping_on_signals(as_a_command=False):
            monkeypatch.setattr(stopping, "_SECONDS_OF_AN_ECHO", 1e9)
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
            heard.append("echo")
            monkeypatch.setattr(stopping, "_SECONDS_OF_AN_ECHO", -1)
            signal.raise_signal(signal.SIGINT)
            heard.append("too late")
        assert heard == [True, "echo"]
    finally:
        signal.signal(signal.SIGUSR1, usual)
        signal.signal(signal.SIGINT, interrupting)


def test_long_chunks_are_on_disk_before_any_stop_and_damaged_ones_are_done_again(
    tmp_path, chunks, monkeypatch
):
    out = tmp_path / "out.zarr"

    def killed_in_the_fourth():
        if len(chunks.counts) == 4:
            raise SystemExit  # which nothing catches

    chunks.during = killed_in_the_fourth
    monkeypatch.setattr(unfinished, "_SECONDS_AT_RISK", 0)
    with pytest.raises(SystemExit):
        squares().run(out, chunk_size=5)
    assert qd.Job.inspect(out).kept == 15
    file = next(out.rglob("*.npz"))
    file.write_bytes(file.read_bytes()[:-1])
    assert qd.Job.inspect(out).kept == 10
    assert squares().run(out, chunk_size=5).ok and sum(chunks.counts[4:]) == 50
    assert_is_whole(out)


def test_kept_points_are_dropped_if_a_callback_has_changed(tmp_path, chunks):
    out, factor = tmp_path / "out.zarr", [1.0]

    def population(x):
        x = jax.pure_callback(lambda x: factor[0] * x, x, x, vmap_method="expand_dims")
        return abs(qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1]).final[1]) ** 2

    job = qd.Job(population, {"x": X[1:7]}, block_size=6)
    assert job.run(out, chunk_size=2, stop=lambda: bool(chunks.counts)).kept == 2
    factor[0] = 0.5
    assert job.run(out, chunk_size=2).ok
    assert np.allclose(qd.Job.load(out)["value"], np.sin(X[1:7] / 2) ** 2)


def test_a_backlog_gives_each_point_once():
    random, backlog = (
        np.random.default_rng(0),
        Backlog([range(9), np.array([11, 14]), range(20, 99)]),
    )
    done = []
    while backlog:
        taken = backlog.take(random.integers(12))
        count = random.integers(len(taken) + 1)
        done += taken[:count].tolist()
        backlog.put_back(taken[count:])
    assert done == [*range(9), 11, 14, *range(20, 99)]


@pytest.mark.parametrize("seconds_a_point", [1e-6, 1e-3, 0.03, 0.5])
def test_chunks_of_a_long_job_settle_at_seconds_after_few_compilations(seconds_a_point):
    pace, sizes = Sizing(1000, 10**7, None, by_the_clock=True).pace("cpu", 16_000), []
    for _ in range(10):
        sizes.append(pace.size)
        pace.record(pace.size * seconds_a_point, 3.0, 10**9)
    assert max(sizes) * seconds_a_point <= 10 and len(set(sizes)) <= 3
    assert pace.size == pace.most or pace.size * seconds_a_point > 2.5
    pace.record(1e6, 3.0, 10**9)  # The job reaches points that cost far more.
    assert pace.size == 16


def test_a_short_job_does_not_compile_again():
    pace = Pace(16, 4000)
    pace.record(1e-3, 3.0, 10_000)
    assert pace.size == 16


def test_a_gpu_is_filled_whatever_the_blocks_and_the_cpu_beside_it():
    for free in ([(GPU, 60e9)], [(CPU, 500e9), (GPU, 60e9)]):
        share = local.sized_shares(1000, 64 * 64, free, 64, None)[-1]
        assert Sizing(1000, 32, None, True).pace("gpu", share.chunk_size).size == 64 * 64
    # A `block_size` of the user's bounds what a kill loses.
    assert Sizing(1000, 32, None, True, may_join=False).pace("gpu", 4096).most == 32
    _, team = Team(None, (GPU, *[CPU] * 64)).sized(1 << 20, None, numbers=32)
    assert team.chunk_sizes[:2] == (131_072, 128)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_refused_and_nothing_is_left(tmp_path, monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(ValueError, match="has no `flock`"):
        squares().run(tmp_path / "out.zarr")
    assert not os.listdir(tmp_path)


def test_every_file_and_folder_of_a_store_is_flushed(tmp_path, monkeypatch):
    flushed, out = {}, tmp_path / "out.zarr"

    def noted(descriptor):
        found = os.fstat(descriptor)
        flushed[found.st_ino] = stat.S_ISDIR(found.st_mode) and set(os.listdir(descriptor))

    monkeypatch.setattr(os, "fsync", noted)
    squares().run(out)
    for path in [out, *out.rglob("*")]:
        assert path.stat().st_ino in flushed and path.name in flushed[path.parent.stat().st_ino]
