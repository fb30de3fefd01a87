import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import N

import quantumdyn as qd
from quantumdyn.parallel import local, program

DETUNINGS, AMPLITUDES = np.linspace(-1, 1, 5), np.array([0.5, 1.0, 2.0])
AXES = {"detuning": DETUNINGS, "amplitude": AMPLITUDES}


def rabi(detuning, amplitude, tol=None):
    H = (detuning * qd.sigmaz() + amplitude * qd.sigmax()) / 2
    return qd.sesolve(H, qd.basis(2, 0), [0, 1, 3], observables={"flipped": N}, tol=tol)


def flipped(detuning, amplitude, tol=None):
    return rabi(detuning, amplitude, tol).expect["flipped"][-1]


def formula(detuning, amplitude):
    rate = jnp.hypot(detuning, amplitude)
    return (amplitude / rate * jnp.sin(1.5 * rate)) ** 2


def test_a_product_of_axes_in_chunks_with_one_compilation(compilations):
    def fn(amplitude, detuning):
        return {"result": rabi(detuning, amplitude), "more": (detuning, 7), "label": "x"}

    qd.basis(2, 0)
    compilations.clear()
    swept = qd.sweep(fn, AXES, chunk_size=4)
    qd.sweep(fn, {name: values + 1 for name, values in AXES.items()}, chunk_size=4)
    assert len(compilations) == 1
    assert swept.dims == tuple(swept.coords) == ("detuning", "amplitude") and swept.ok.all()
    expected = formula(DETUNINGS[:, None], AMPLITUDES)
    assert_allclose(swept.values["result"].expect["flipped"][..., -1], expected, atol=1e-14)
    assert_array_equal(swept.values["more"][0], np.tile(DETUNINGS[:, None], 3))
    assert (swept.values["more"][1] == 7).all() and swept.values["label"] == "x"

    data = swept.to_xarray()
    assert data["result.states"].dims == ("detuning", "amplitude", "result.time", "result.level")
    picked = data["result.flipped"].sel({"detuning": 0.5, "amplitude": 2.0, "result.time": 3})
    assert_allclose(picked, formula(0.5, 2.0))


def test_zipped_axes_vectors_integers_and_keys():
    keys = jax.random.split(jax.random.key(0), 2)
    axes = {("a", "b"): ([1, 2, 3], np.eye(3)), "key": keys}
    swept = qd.sweep(lambda a, b, key: b[a - 1] * a + jax.random.uniform(key), axes)
    assert_allclose(swept.values, np.add.outer([1, 2, 3], jax.vmap(jax.random.uniform)(keys)))
    data = swept.to_xarray()
    assert data["value"].dims == ("a", "key") and data["b"].shape == (3, 3)


def test_what_the_function_reads_is_never_stale():
    scalar, table = [1.0], np.ones(3)

    def fn(x):
        return x * scalar[0] * jnp.sum(table * x)

    assert_allclose(qd.sweep(fn, {"x": [2.0]}).values, 12)
    scalar[0] = 2.0
    assert_allclose(qd.sweep(fn, {"x": [2.0]}).values, 24)
    table[0] = 4
    assert_allclose(qd.sweep(fn, {"x": [2.0]}).values, 48)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad])
def test_statuses_come_out_of_a_function_that_returns_only_numbers(wrap):
    def fn(amplitude, tol):
        return jnp.nan_to_num(wrap(lambda a: flipped(0.3, a, tol))(amplitude))

    swept = qd.sweep(fn, {"amplitude": [1.0, np.nan], "tol": [1e-8, 1e-20]})
    bad = qd.Status.BAD_OPERATOR
    assert swept.status.tolist() == [[qd.Status.OK, qd.Status.INACCURATE], [bad, bad]]
    with pytest.raises(qd.BadValueError, match="2 of 4 points, first at amplitude=nan, tol=1e-08"):
        swept.check()


def test_values_that_are_not_finite_are_flagged():
    swept = qd.sweep(lambda x: 1 / x, {"x": [1.0, 0.0]})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.NOT_FINITE]


def test_a_sweep_under_jit_and_grad():
    def total(amplitude):
        swept = qd.sweep(lambda detuning: flipped(detuning, amplitude), {"detuning": DETUNINGS})
        return swept.values.sum()

    expected = jax.grad(lambda a: formula(DETUNINGS, a).sum())(0.7)
    assert_allclose(jax.jit(jax.grad(total))(0.7), expected, atol=1e-8)


def test_worker_threads_keep_the_precision(single):
    swept = qd.sweep(flipped, AXES)
    assert swept.values.dtype == np.float32
    # Copies, since JAX 0.12 remembers the dtype that it gave an array in the other precision.
    assert_allclose(swept.values, formula(DETUNINGS[:, None], AMPLITUDES.copy()), atol=1e-6)


def test_chunks_follow_the_free_memory(monkeypatch, capsys):
    sizes, compiled = [], local.Program.compiled
    monkeypatch.setattr(local, "free_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(
        local.Program,
        "compiled",
        lambda self, c, d: sizes.append(len(c["x"])) or compiled(self, c, d),
    )
    swept = qd.sweep(lambda x: jnp.full(1000, x).sum(), {"x": np.arange(500.0)}, progress=True)
    assert_allclose(swept.values, 1000 * np.arange(500))
    assert 1 < sizes[0] <= (1 << 20) / 8000 / 4
    assert "500/500" in capsys.readouterr().err


def test_a_small_native_sweep_runs_as_one_chunk(monkeypatch):
    sizes, compiled = [], local.Program.compiled
    monkeypatch.setattr(local, "usable_cores", lambda: 4)
    monkeypatch.setattr(
        local.Program,
        "compiled",
        lambda self, c, d: sizes.append(len(c["detuning"])) or compiled(self, c, d),
    )

    def chunk_size(fn):
        sizes.clear()
        swept = qd.sweep(fn, {"detuning": np.linspace(-1, 1, 64), "amplitude": [1.0]})
        assert_allclose(swept.values[:, 0], formula(swept.coords["detuning"], 1.0), atol=1e-8)
        return max(sizes)

    with qd.engine("native"):
        assert chunk_size(flipped) == 64
    # What the engine does not spread over the cores itself is cut into a chunk for each.
    assert chunk_size(formula) == 16


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({}, "`axes`"),
        ({"x": 1.0}, r"axes\['x'\]"),
        ({"x": []}, r"axes\['x'\]"),
        ({"x": ["a"]}, r"axes\['x'\]"),
        ({("x", "y"): ([1, 2], [1])}, "equal lengths"),
        ({"x": [1], ("x", "y"): ([1], [1])}, "distinct"),
    ],
)
def test_bad_axes_are_named(axes, cause):
    with pytest.raises(ValueError, match=cause):
        qd.sweep(lambda **point: 0.0, axes)


def test_integers_that_would_wrap_around_are_refused(single):
    with pytest.raises(ValueError, match="too large for int32"):
        qd.sweep(lambda f: f, {"f": [5_000_000_000]})
    with pytest.raises(ValueError, match="too large for int32"):
        qd.signals.Function(lambda t, f: f * t, 5_000_000_000)


@pytest.mark.medium
def test_chunks_that_factorise_matrices_run_one_at_a_time(monkeypatch):
    """Side by side they can deadlock in XLA."""
    asked, in_turn = set(), local.in_turn
    monkeypatch.setattr(local, "in_turn", lambda flag: asked.add(flag) or in_turn(flag))
    axes = {"c": np.arange(1.0, 9)}
    qd.sweep(lambda c: 2 * c, axes)
    assert asked == {False}
    levels = qd.sweep(lambda c: qd.eigenstates(c * qd.sigmax(), 1).energies[0], axes)
    assert asked == {False, True}
    assert_allclose(levels.values, -axes["c"])


def test_a_factorisation_is_suspected_if_jax_renames_its_calls(monkeypatch):
    def suspected(f):
        return program.may_factorise(jax.jit(f).lower(np.eye(2)))

    def calls_python(x):
        return jax.pure_callback(np.negative, x, x)

    assert suspected(jnp.linalg.qr) and not suspected(calls_python)
    monkeypatch.setattr(program, "_names_lapack", lambda targets: False)
    monkeypatch.setattr(program, "_lapack_is_recognised", program._lapack_is_recognised.__wrapped__)
    assert suspected(jnp.linalg.qr) and not suspected(jnp.sin)
