"""Jobs: their store, resuming, refusals, and being stopped or killed."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
import zarr

import quantumdyn as qd
from quantumdyn.cli import main
from quantumdyn.parallel.disk import sole_writer

AXES = {"x": np.arange(6.0), ("y", "z"): (np.arange(5), np.arange(5) / 7)}


def simple(x, y, z):
    return {"sum": x + y + z, "pair": jnp.stack([x, z]), "count": y, "root": jnp.sqrt(4.5 - x)}


def after(blocks):
    calls = iter(range(10**6))
    return lambda: next(calls) >= blocks


def assert_holds(path, fn, axes):
    stored = xarray.open_zarr(path).load()
    xarray.testing.assert_equal(stored, qd.sweep(fn, axes).to_xarray())
    return stored


def test_the_store_holds_what_a_sweep_gives(tmp_path):
    def experiment(rabi, end):
        def solve(end):
            return qd.sesolve(rabi * qd.sigmax(), [1, 0], [0, end], observables={"z": qd.sigmaz()})

        return {"fixed": solve(2.0), "moving": solve(end)}

    axes = {"rabi": [0.5, np.nan, 1.0], "end": [1.0, 3.0]}
    summary = qd.Job(experiment, axes, block_size=2).run(tmp_path / "out.zarr")
    stored = assert_holds(tmp_path / "out.zarr", experiment, axes)
    assert stored["fixed.z"].dims == ("rabi", "end", "fixed.time") and "moving.times" in stored
    record = json.loads(stored.attrs["quantumdyn"])
    assert record["format_version"] == 2 and record["runs"][0]["versions"]["jax"] == jax.__version__
    assert record["runs"][0]["precision"] == "double" and record["runs"][0]["devices"] == ["cpu:0"]
    assert not summary and summary.counts == {"OK": 4, "BAD_OPERATOR": 2}
    assert "rabi=nan, end=3.0" in str(summary)


@pytest.mark.parametrize("block_size", [1, 3, 11, 99])
def test_a_stopped_job_goes_on_where_it_was(tmp_path, block_size, capsys):
    job, out = qd.Job(simple, AXES, block_size=block_size), tmp_path / "out.zarr"
    assert job.run(out, stop=lambda: True).done == 0
    assert (xarray.open_zarr(out).status == -1).all() and main(["inspect", str(out)]) == 3
    summary = job.run(out, stop=after(1))
    assert 0 < summary.done + summary.kept <= block_size
    written = {file: file.stat().st_mtime_ns for file in (out / "sum").rglob("*") if file.is_file()}

    assert job.run(out, devices=jax.devices()[:2]).counts == {"OK": 25, "NOT_FINITE": 5}
    assert_holds(out, simple, AXES)
    assert all(file.stat().st_mtime_ns == then for file, then in written.items())
    capsys.readouterr()
    assert main(["inspect", str(out), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["failures"][1]["point"] == {
        "x": 5,
        "y": 1,
        "z": 1 / 7,
    }


def test_what_would_be_mixed_in_is_refused(tmp_path):
    out, table = tmp_path / "out.zarr", np.arange(5000.0)

    def job(scale=2.0, xs=(1, 2, 3), name="a"):
        inner = jax.jit(lambda x: jnp.asarray(table)[x])
        return qd.Job(lambda x: {name: scale * inner(x)}, {"x": xs})

    job().run(out, stop=after(1))
    before = xarray.open_zarr(out).load()
    for changed, cause in (
        (job(scale=2.0 + 1e-15), "another job"),
        (job(xs=(1, 2, 4)), "another grid"),
        (job(name="b"), "other variables"),
    ):
        with pytest.raises(ValueError, match=cause):
            changed.run(out)
    with qd.precision("single"), pytest.raises(ValueError, match="double precision"):
        job().run(out)
    with sole_writer(out), pytest.raises(ValueError, match="another run is writing"):
        job().run(out)
    table[2500] += 1
    with pytest.raises(ValueError, match="a value that it reads"):
        job().run(out)
    xarray.testing.assert_identical(xarray.open_zarr(out), before)
    table[2500] -= 1
    assert job().run(out)

    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/draft.tex").write_text("keep")
    with pytest.raises(ValueError, match="does not hold the results of a job"):
        job().run(tmp_path / "thesis")
    assert os.listdir(tmp_path / "thesis") == ["draft.tex"]
    with pytest.raises(ValueError, match="cannot store a variable called 'a/b'"):
        job(name="a/b").run(tmp_path / "other.zarr")
    with pytest.raises(ValueError, match="only in case"):
        job(name="X").run(tmp_path / "other.zarr")


def test_another_axis_another_constant_or_another_callback_is_another_job(tmp_path):
    axes, tables, factor = {"x": [1.0, 2], "y": [3.0, 4]}, (np.arange(9.0), np.ones(9)), [1]

    def picked(which):
        return lambda x, y: [x * table for table in tables][which]

    def called_back(x, y):
        return jax.pure_callback(lambda x: factor[0] * x, x, x, vmap_method="expand_dims")

    pairs = [(lambda x, y: 2 * x, lambda x, y: 2 * y), (picked(0), picked(1)), (called_back,) * 2]
    for i, (before, changed) in enumerate(pairs):
        for _ in range(2):
            factor[0] = 1
            qd.Job(before, axes, block_size=1).run(tmp_path / f"{i}.zarr", stop=after(1))
        factor[0] = 100
        with pytest.raises(ValueError, match="another job"):
            qd.Job(changed, axes).run(tmp_path / f"{i}.zarr")


def test_lost_chunks_are_done_again_and_a_reworked_store_is_refused(tmp_path):
    job, out = qd.Job(simple, AXES, block_size=5), tmp_path / "out.zarr"
    job.run(out)
    (out / "count/c/1/0").unlink()
    (out / "pair/c/2/0/0").write_bytes(b"")
    assert qd.Job.inspect(out).done == 20 and job.run(out).done == 30
    stored = assert_holds(out, simple, AXES)

    square = {name: {"chunks": (2, 2, 2)[: stored[name].ndim]} for name in stored}
    for name, dataset, options, cause in (
        ("cut", stored.isel(x=slice(3, 6)), {}, "cut or rechunked"),
        ("rechunked", stored.drop_encoding(), {"encoding": square}, "cut or rechunked"),
        ("reversed", stored.isel(x=slice(None, None, -1)), {}, "coordinate 'x'"),
        ("thinned", stored.drop_vars("sum"), {}, "'sum' is missing"),
    ):
        dataset.to_zarr(tmp_path / name, consolidated=False, **options)
        with pytest.raises(ValueError, match=cause):
            job.run(tmp_path / name)


def test_a_failure_on_a_complex_axis_is_listed(tmp_path):
    summary = qd.Job(lambda c: 1 / (c - 1j), {"c": [1j, 2j]}).run(tmp_path / "out.zarr")
    assert json.loads(summary.to_json())["failures"][0]["point"] == {"c": "1j"}


def test_a_store_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data/job-v1.zip", tmp_path)
    out = tmp_path / "job.zarr"
    summary, stored = qd.Job.inspect(out), xarray.open_zarr(out)
    assert (summary.done, summary.points, summary.counts) == (4, 6, {"OK": 3, "NOT_FINITE": 1})
    assert stored["value"].sel(x=2.0, y=4.0) == 0.5
    group = zarr.open_group(out, mode="r+")
    group.attrs["quantumdyn"] = json.dumps({"format_version": 3})
    with pytest.raises(ValueError, match="format version 3"):
        qd.Job.inspect(out)


JOB = """
import numpy as np
import quantumdyn as qd

def flipped(detuning, rabi):
    H = detuning * qd.sigmaz() + rabi * qd.sigmax()
    result = qd.sesolve(H, [1, 0], [0, 1], method={method})
    return {{"final": result.final, "p": abs(result.final[1]) ** 2}}

axes = {{"detuning": np.linspace(0, 1, 60), "rabi": np.linspace(0, 1, 30)}}
job = qd.Job(flipped, axes, block_size={block_size})
"""


class Command:
    def __init__(self, folder, block_size, method=None):
        self.folder = folder
        (folder / "job.py").write_text(JOB.format(block_size=block_size, method=method))

    def start(self, out):
        arguments = ["run", "job.py", "--out", out, "--cache", "cache", "--quiet"]
        return subprocess.Popen([sys.executable, "-m", "quantumdyn", *arguments], cwd=self.folder)

    def blocks(self, out):
        return len(list((self.folder / out / "status").glob("c/*/*")))

    def await_blocks(self, process, out, count):
        deadline = time.monotonic() + 200
        while self.blocks(out) < count:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)

    def assert_finishes_like_a_calm_run(self, out):
        assert self.start(out).wait(300) == 0 and self.start("calm.zarr").wait(300) == 0
        stored, calm = (xarray.open_zarr(self.folder / name) for name in (out, "calm.zarr"))
        xarray.testing.assert_equal(stored, calm)
        assert stored["p"].dtype == np.float64 and stored.ok.all()
        assert abs(stored["p"][0, -1] - np.sin(1) ** 2) < 1e-14
        assert not list((self.folder / out).rglob("*.partial"))


@pytest.mark.slow
def test_a_run_keeps_its_compiled_program(tmp_path):
    # Only a slow compilation is kept, and that of a native solve may be too quick.
    command = Command(tmp_path, block_size=1800, method="qd.methods.Taylor()")
    assert command.start("out.zarr").wait(300) == 0
    assert os.listdir(tmp_path / "cache")


@pytest.mark.slow
def test_sigterm_stops_it_cleanly_and_a_second_writer_is_refused(tmp_path):
    command = Command(tmp_path, block_size=10)
    process = command.start("out.zarr")
    command.await_blocks(process, "out.zarr", 1)
    with pytest.raises(ValueError, match="another run is writing"):
        qd.Job(simple, AXES).run(tmp_path / "out.zarr")
    process.send_signal(signal.SIGTERM)
    assert process.wait(100) == 3 and 0 < qd.Job.inspect(tmp_path / "out.zarr").done < 1800
    command.assert_finishes_like_a_calm_run("out.zarr")


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    command, rng = Command(tmp_path, block_size=3), random.Random(0)
    for attempt in range(20):
        process = command.start("out.zarr")
        if attempt % 5 == 0:
            time.sleep(rng.uniform(0.5, 5))
        else:
            command.await_blocks(process, "out.zarr", command.blocks("out.zarr") + 1)
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    command.assert_finishes_like_a_calm_run("out.zarr")


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    def run(source, *options):
        (tmp_path / "job.py").write_bytes(source.encode())
        return main(
            ["run", str(tmp_path / "job.py"), "--out", str(tmp_path / "out.zarr"), *options]
        )

    monkeypatch.setattr("quantumdyn._batch._keep_compiled_programs", lambda folder: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", sys.argv)
    yield run
    qd.set_precision("double")


SQUARES = "import quantumdyn as qd\njob = qd.Job(lambda x: x * x, {'x': [1.0, 2.0, 3.0]})\n"


def test_a_full_disk_keeps_what_was_stored(run_here, tmp_path, monkeypatch, capsys):
    write, room = zarr.storage.LocalStore.set, [3]

    async def until_full(self, key, value):
        if key.startswith(("value/c", "status/c")):
            room[0] -= 1
            if room[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        await write(self, key, value)

    monkeypatch.setattr(zarr.storage.LocalStore, "set", until_full)
    assert run_here(SQUARES) == 3 and "No space left" in capsys.readouterr().err
    assert qd.Job.inspect(tmp_path / "out.zarr").done == 1
    room[0] = 99
    assert run_here(SQUARES) == 0
    assert xarray.open_zarr(tmp_path / "out.zarr")["value"].values.tolist() == [1, 4, 9]


def test_job_files_good_and_bad(run_here, tmp_path, capsys):
    assert run_here("1 / 0") == 2 and "ZeroDivisionError" in capsys.readouterr().err
    assert (
        run_here(SQUARES.replace("x * x", "x.wrong")) == 2 and "line 2" in capsys.readouterr().err
    )
    assert run_here(SQUARES.replace("'x'", "'y'")) == run_here("raise SystemExit") == 2
    for source, options, cause in (
        ("x = 1", (), "must define one job"),
        (SQUARES + "qd.set_precision('double')", ("--precision", "single"), "against --precision"),
    ):
        with pytest.raises(SystemExit, match="2"):
            run_here(source, *options)
        assert cause in capsys.readouterr().err
    assert run_here("\ufeff# Ω\r\n" + SQUARES.replace("\n", "\r\n"), "--precision", "single") == 0
    assert xarray.open_zarr(tmp_path / "out.zarr")["value"].dtype == np.float32
    assert run_here("# A comment changes nothing.\n" + SQUARES, "--precision", "single") == 0
