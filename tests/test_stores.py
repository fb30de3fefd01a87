"""Stores that are damaged, stale, or from the release before."""

import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import quantumdyn as qd
from quantumdyn.cli import main
from quantumdyn.engines.native import library
from quantumdyn.parallel import callbacks, records
from quantumdyn.parallel.store import Store
from quantumdyn.solvers.marks import marked

X = np.arange(1.0, 6)


def powers(x):
    return {"square": x * x, "count": x.astype(int)}


JOB = qd.Job(powers, {"x": X}, block_size=2)


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "flipped": lambda file: file.write_bytes(flipped(file.read_bytes(), 8 * 12)),
    "lost": Path.unlink,
}


def after(calls):
    counter = iter(range(10**6))
    return lambda: next(counter) >= calls


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "out.zarr"
    assert JOB.run(path).has_checksums
    return path


@pytest.fixture
def out(whole, tmp_path):
    return Path(shutil.copytree(whole, tmp_path / "out.zarr"))


def test_a_sound_chunk_in_the_wrong_place_is_computed_again(out):
    shutil.copyfile(out / "square/c/0", out / "square/c/1")
    assert qd.Job.inspect(out).damaged == 2 and JOB.run(out).ok
    assert_array_equal(qd.Job.load(out)["square"], X**2)


@pytest.mark.parametrize("variable", ["square", "count", "status", "ok"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_found_and_computed_again(out, variable, damage):
    # The last block is shorter than a chunk, which Zarr would read before it writes.
    DAMAGE[damage](out / variable / "c/2")
    untouched = (out / "square/c/0").stat().st_mtime_ns
    summary = qd.Job.inspect(out)
    assert not summary.ok and summary.done == 4
    assert summary.damaged == ((variable, damage) != ("status", "lost"))
    assert JOB.run(out).ok and (out / "square/c/0").stat().st_mtime_ns == untouched
    stored = xarray.open_zarr(out)
    assert_array_equal([stored["square"], stored["count"], stored["ok"]], [X * X, X, [True] * 5])


def test_every_flipped_bit_of_a_chunk_is_found(out):
    file, store = out / "square/c/0", Store(out)
    data = file.read_bytes()
    for bit in range(8 * len(data)):
        file.write_bytes(flipped(data, bit))
        assert store.read(range(2)) is None


def test_no_reader_gets_damaged_values(out, whole, capsys):
    xarray.testing.assert_identical(qd.Job.load(whole), xarray.open_zarr(whole))
    DAMAGE["flipped"](out / "square/c/0")
    DAMAGE["lost"](out / "count/c/1")
    with pytest.raises(ValueError, match="checksum"):
        xarray.open_zarr(out).load()
    with pytest.warns(qd.AccuracyWarning, match="4 points.*damaged"):
        loaded = qd.Job.load(out)
    assert_array_equal(loaded["square"], [np.nan] * 4 + [25])
    assert loaded["status"].values.tolist() == [-1] * 4 + [0] and loaded["ok"].sum() == 1
    assert (
        main(["inspect", str(out)]) == 3 and "4 more were found damaged" in capsys.readouterr().out
    )
    JOB.run(out, stop=lambda: True)
    assert xarray.open_zarr(out)["ok"].values.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_coordinate_is_restored(out, damage):
    DAMAGE[damage](out / "x/c/0")
    with pytest.raises(ValueError, match=r"coordinate 'x' cannot be read\. Run its job"):
        qd.Job.inspect(out)
    assert JOB.run(out).ok
    assert_array_equal(qd.Job.load(out)["x"], X)


@pytest.mark.parametrize("name", ["zarr.json", "square/zarr.json", "x/zarr.json"])
def test_damaged_metadata_is_named_or_harmless(out, whole, name):
    file, data, expected = out / name, (out / name).read_bytes(), qd.Job.load(whole)
    for damage in ("cut", "zeroed", "lost"):
        DAMAGE[damage](file)
        with pytest.raises(ValueError, match="is damaged"):
            JOB.run(out)
        file.write_bytes(data)
    text = np.flatnonzero(np.frombuffer(data, np.uint8) > 32)
    random = np.random.default_rng(0)
    for place in random.choice(text, 30):
        file.write_bytes(flipped(data, 8 * place + random.integers(7)))
        try:
            xarray.testing.assert_equal(qd.Job.load(out), expected)
        except ValueError as error:
            assert "damaged" in str(error)


def looked_up(table, x):
    return jax.pure_callback(lambda x: np.interp(x, X, table), x, x, vmap_method="expand_dims")


@pytest.mark.medium
@pytest.mark.parametrize("order", ["alone", "before a solve", "after a solve"])
def test_a_table_behind_a_callback_whose_middle_changed(tmp_path, order):
    table, out = X**2, tmp_path / "out.zarr"

    def fn(x):
        x = x + marked(jnp.int32(x < 0)) if order == "after a solve" else x
        return looked_up(table, x) + (marked(jnp.int32(x < 0)) if order == "before a solve" else 0)

    job = qd.Job(fn, {"x": X}, block_size=1)
    assert job.run(out).ok and job.run(out).ok
    # A digest of what the callback returns spares the solves. Without it, no block is trusted.
    assert job.run(out, stop=lambda: True).ok == (order == "before a solve")
    before = contents(out)
    table[2] = 10
    with pytest.raises(ValueError, match="a callback now gives other values"):
        job.run(out)
    assert contents(out) == before
    table[2] = 9 + 1e-12
    assert job.run(out).ok
    assert_array_equal(qd.Job.load(out)["value"], table)


def test_no_block_is_trusted_if_jax_renames_its_callbacks(tmp_path, monkeypatch):
    uncached = callbacks._callbacks_are_recognised.__wrapped__
    monkeypatch.setattr(callbacks, "_callbacks_are_recognised", uncached)
    monkeypatch.setattr(callbacks, "_CALLBACK", re.compile("another_name"))
    monkeypatch.setattr(callbacks, "_PRIMITIVES", set())
    table, out = X**2, tmp_path / "out.zarr"
    job = qd.Job(lambda x: looked_up(table, x), {"x": X}, block_size=1)
    assert job.run(out).ok and job.run(out).ok
    table[2] = 10
    with pytest.raises(ValueError, match="a callback now gives other values"):
        job.run(out)


def test_a_changed_derivative_rule_is_another_job(tmp_path):
    def job(slope):
        rounded = jax.custom_jvp(jnp.round)
        rounded.defjvp(lambda x, dx: (jnp.round(*x), slope * dx[0]))
        return qd.Job(lambda x: jax.grad(rounded)(x), {"x": X})

    assert job(1.0).run(tmp_path / "out.zarr").ok
    with pytest.raises(ValueError, match="another job"):
        job(3.0).run(tmp_path / "out.zarr")


def rabi_job(splitting=1.0):
    """The job of rabi-v1.zip, which version 0.1.0 left with the last of its five blocks to do."""

    def rabi(amplitude, phase):
        H = splitting * qd.sigmaz() + qd.signals.Cosine(amplitude, 2.0) * qd.sigmax()
        H += phase * qd.sigmay()
        return qd.sesolve(H, qd.basis(2, 0), [0, 1, 2], observables={"z": qd.sigmaz()})

    return qd.Job(rabi, {"amplitude": np.linspace(0.2, 1, 5), "phase": [0.0]})


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data/rabi-v1.zip", tmp_path)
    return tmp_path / "rabi.zarr"


def assert_is_the_rabi_job(path):
    stored = qd.Job.load(path)
    assert json.loads(stored.attrs["quantumdyn"])["format_version"] == 2 and stored["ok"].all()
    for amplitude, final in zip(stored["amplitude"].values, stored["final"][:, 0], strict=True):

        def slope(t, psi, amplitude=amplitude):
            return -1j * (psi * [1, -1] + amplitude * np.cos(2 * t) * psi[::-1])

        exact = solve_ivp(slope, (0, 2), [1 + 0j, 0], "DOP853", rtol=1e-11, atol=1e-11).y[:, -1]
        assert_allclose(final, exact, atol=1e-8)


@pytest.mark.medium
def test_a_store_of_format_1_opens_whole_and_resumes(old):
    before, summary = contents(old), qd.Job.inspect(old)
    assert (summary.done, summary.has_checksums) == (4, False) and "no checksums" in str(summary)
    xarray.testing.assert_identical(qd.Job.load(old), xarray.open_zarr(old))
    with pytest.raises(ValueError, match="another job"):
        rabi_job(1.1).run(old)
    # The check can be stopped, and goes on where it was.
    first, second = (rabi_job().run(old, stop=after(1), chunk_size=1).done for _ in range(2))
    assert 0 < first < second < 4 and contents(old) == before
    summary = rabi_job().run(old)
    assert summary.ok and "kept as rabi.zarr.old" in str(summary)
    assert contents(old.with_name("rabi.zarr.old")) == before
    assert_is_the_rabi_job(old)


def test_a_damaged_store_of_format_1_is_mended(old):
    DAMAGE["cut"](old / "z/c/0/0/0")
    assert qd.Job.inspect(old).damaged == 1
    # Without checksums, only computing it again can show this.
    shutil.copy(old / "final/c/3/0/0", old / "final/c/1/0/0")
    assert rabi_job().run(old).ok
    assert_is_the_rabi_job(old)


def test_another_jax_may_trace_another_program(out, monkeypatch):
    store = Store(out, writable=True)
    identity = store.record["identity"] | {"program": "another"}
    store.update_record(identity=identity, versions=store.record["versions"] | {"jax": "0.10.1"})
    rename = Path.rename

    def killed_at_the_last(self, target):
        if target == out:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", killed_at_the_last)
        JOB.run(out)
    assert JOB.run(out, stop=lambda: True).ok and records.read(out)["identity"] != identity


def test_a_stop_while_callbacks_are_read_keeps_an_upgrades_work(tmp_path, monkeypatch):
    out = tmp_path / "out.zarr"
    job = qd.Job(lambda x: looked_up(X, x) + marked(jnp.int32(x < 0)), {"x": X}, block_size=1)
    job.run(out)
    store = Store(out, writable=True)
    identity = store.record["identity"] | {"program": "another"}
    store.update_record(identity=identity, versions=store.record["versions"] | {"jax": "0.10.1"})
    checked = job.run(out, stop=after(1)).done
    monkeypatch.setattr(callbacks, "_POINTS_AT_ONCE", 1)
    assert 0 < checked == job.run(out, stop=lambda: True).done < len(X)


@pytest.mark.skipif(not library.is_built(), reason="the native engine is not built")
def test_a_host_without_the_native_engine_is_not_told_that_the_job_changed(tmp_path):
    job = qd.Job(lambda x: qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1]).final, {"x": X})
    job.run(tmp_path / "out.zarr", stop=lambda: True)
    with qd.engine("xla"), pytest.raises(ValueError, match="a CPU without the native engine"):
        job.run(tmp_path / "out.zarr")


@pytest.mark.parametrize(
    "name", ["", " ", ".", "..", "a/b", "a\0", "a\n", "__a", "a" * 300, "\ud800"]
)
def test_names_that_zarr_cannot_store_are_refused(tmp_path, name):
    for axes in ({name: X}, {name: np.eye(2)}, {("x", name): (X, X)}):
        with pytest.raises(ValueError, match=r"cannot store an axis called.*Rename"):
            qd.Job(lambda **point: 1.0, axes).run(tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("name", ["Δ in 2π MHz", "value_axis0", "status", "c"])
def test_odd_names_that_it_can_store(tmp_path, name):
    qd.Job(lambda **point: point[name] * jnp.ones(3), {name: [1.0, 2]}).run(tmp_path / "out.zarr")
    assert qd.Job.load(tmp_path / "out.zarr")["value"].sel({name: 2}).values.tolist() == [2] * 3
