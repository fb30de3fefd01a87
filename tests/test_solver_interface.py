"""Shapes, transformations and the table of failures."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import X, Z, integrate, lowering, random_hermitian, random_matrix
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = pytest.mark.both_engines


def test_the_shape_of_the_state_is_kept():
    rng, times = np.random.default_rng(0), [0, 0.5, 2]
    H, a, columns = random_hermitian(rng, 3), lowering(3), random_matrix(rng, 3, 2)
    observables = {"H": H, "a": a, "turning": s.Phasor(1, 2) * a + H}
    for initial in (columns, columns[:, :1], columns[:, 0]):
        result = qd.sesolve(H, initial, times, observables=observables)
        exact = np.array([expm(-1j * H * t) @ initial for t in times])
        assert_allclose(result.states, exact, atol=1e-13, strict=True)
        assert_allclose(result.final, exact[-1], atol=1e-13, strict=True)
        energy, mean = (np.einsum("ti...,ij,tj...->t...", exact.conj(), m, exact) for m in (H, a))
        assert_allclose(result.expect["H"], energy.real, atol=1e-13, strict=True)
        assert_allclose(result.expect["a"], mean, atol=1e-13, strict=True)
        turning = (np.exp(2j * np.array(times)) * mean.T).T + energy
        assert_allclose(result.expect["turning"], turning, atol=1e-13)
    assert qd.sesolve(qutip.Qobj(H), qutip.basis(3, 1), times).final.shape == (3,)


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize("n", [2, 3])
def test_types_are_those_of_the_precision_under_strict_promotion(precision, n):
    a = qd.destroy(n)

    def solve(amplitude):
        drive = s.DRAG(amplitude, 1, 0.3, 0.1) * s.Cubic([0, 1, 2, 3], [1, 2j, 0, 1])
        H = amplitude * qd.number(n) + qd.plus_hc(drive * a)
        return qd.sesolve(H, qd.basis(n, 0), [0, 2], observables={"a": a, "n": qd.number(n)})

    def types(result):
        return [(x.dtype, x.shape) for x in jax.tree.leaves(result)]

    with (
        qd.precision(precision),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        plain = solve(1.0)
        assert types(plain) == types(jax.jit(solve).eval_shape(1.0))
        jax.jit(jax.grad(lambda x: solve(x).expect["n"][-1])).lower(1.0)
    assert plain.final.dtype == {"single": np.complex64, "double": np.complex128}[precision]
    assert plain.tol == np.array({"single": 1e-4, "double": 1e-8}[precision], plain.tol.dtype)


@pytest.mark.parametrize("n", [2, 12])
def test_a_member_does_not_depend_on_its_batch(n):
    rng = np.random.default_rng(1)
    static, driven = random_hermitian(rng, n), random_hermitian(rng, n)

    def solve(scale, edge):
        pulse = s.Piecewise([0.2, edge], [1.0]) * s.Cosine(1.0, 2.0)
        H = scale * qd.asoperator(static) + pulse * driven
        return qd.sesolve(H, qd.basis(n, 0), [0, 1, 2], observables={"driven": driven})

    # More members than one tile of lanes, and edges on either side of a save time.
    scales, edges = np.linspace(0.1, 9, 37), np.linspace(0.3, 2.5, 31)
    nested = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))(scales, edges)
    for i, j in ((0, 0), (36, 30), (20, 7), (35, 16)):
        alone, member = solve(scales[i], edges[j]), jax.tree.map(lambda x, ij=(i, j): x[ij], nested)
        assert alone.stats == member.stats
        assert_allclose(member.states, alone.states, atol=1e-13)
        assert_allclose(member.expect["driven"], alone.expect["driven"], atol=1e-13)


@pytest.mark.medium
def test_a_batch_of_dense_matrices():
    rng = np.random.default_rng(2)
    matrices = np.array([random_matrix(rng, 12) / 6 for _ in range(3)])
    result = jax.vmap(lambda H: qd.propagator(H, [0, 2]))(matrices)
    assert_allclose(result.final, [expm(-2j * H) for H in matrices], atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"psi0": np.ones(3)}, r"`psi0` must have shape \(2,\).*\(3,\)"),
        ({"psi0": qutip.basis(2, 0).dag()}, "`psi0` must be a ket"),
        ({"psi0": np.ones((2, 2, 2))}, "`psi0`.*vmap"),
        ({"H": np.ones((2, 3))}, "`H` must be a square"),
        ({"H": lambda t: X}, "`H`.*signal"),
        ({"H": [Z, [X, np.cos]]}, "cannot trace a coefficient"),
        ({"times": 1.0}, "`times`"),
        ({"times": []}, "`times`"),
        ({"times": [[0, 1]]}, "`times`"),
        ({"tol": 0}, "`tol` must be positive"),
        ({"method": "Magnus6"}, "`method`"),
        ({"max_steps": 0.5}, "`max_steps`"),
        ({"observables": [Z]}, "`observables` must be a dict"),
        ({"observables": {"n": qd.number(3)}}, r"observables\['n'\].*\(3,\)"),
    ],
)
def test_wrong_shapes_and_options_are_named(changes, cause):
    def solve():
        return qd.sesolve(**{"H": X, "psi0": [1, 0], "times": [0, 1]} | changes)

    for call in (solve, jax.jit(solve)):
        with pytest.raises(ValueError, match=cause):
            call()


def solve_with(level=1.0, start=1.0, end=2.0, root=9.0, skew=0.0, tol=1e-8):
    static = qd.asoperator(jnp.array([[level, 0.3 + skew], [0.3, 0]]), hermitian=True)
    H = static + s.Function(lambda t, root: jnp.sqrt(root - t), root) * X
    return qd.sesolve(H, jnp.array([start, 0]), [0, 1, end], tol=tol, max_steps=3000)


FAILURES = [
    ({"level": np.inf}, qd.Status.BAD_OPERATOR, qd.BadValueError, "`H`"),
    ({"start": np.nan}, qd.Status.BAD_STATE, qd.BadValueError, "`psi0`"),
    ({"end": 0.5}, qd.Status.BAD_TIMES, qd.BadValueError, "`times`"),
    ({"end": np.nan}, qd.Status.BAD_TIMES, qd.BadValueError, "`times`"),
    ({"root": 1.5}, qd.Status.NOT_FINITE, qd.BadValueError, "signal"),
    ({"skew": 1e-9}, qd.Status.NOT_HERMITIAN, qd.BadValueError, "hermitian=True"),
    ({"level": 1e9}, qd.Status.STEP_LIMIT, qd.StepLimitError, "max_steps"),
    ({"root": 1e10}, qd.Status.STEP_LIMIT, qd.StepLimitError, "max_steps"),
    ({"tol": np.nan}, qd.Status.BAD_OPTION, qd.BadValueError, "`tol`"),
]


@pytest.mark.parametrize(("changes", "status", "exception", "cause"), FAILURES)
def test_bad_values_raise_in_a_plain_call(changes, status, exception, cause):
    with pytest.raises(exception, match=cause) as caught:
        solve_with(**changes)
    assert caught.value.status == status


@pytest.mark.medium
def test_bad_values_are_statuses_in_a_batch():
    good = {"level": 1.0, "start": 1.0, "end": 2.0, "root": 9.0, "skew": 0.0, "tol": 1e-8}
    members = [good, good | {"tol": 1e-18}, *(good | changes for changes, *_ in FAILURES)]
    result = jax.vmap(solve_with)(**{k: np.array([m[k] for m in members]) for k in good})
    assert result.status.tolist() == [0, qd.Status.INACCURATE, *(row[1] for row in FAILURES)]
    assert result.ok.tolist() == [True] + [False] * (len(members) - 1)
    assert np.isnan(result.states[2:]).all() and np.isnan(result.final[2:]).all()
    static = np.array([[1, 0.3], [0.3, 0]])
    exact = integrate(lambda t: static + np.sqrt(9 - t) * X, [1, 0], [0, 1, 2])
    assert_allclose(result.states[:2], [exact, exact], atol=1e-8)


def test_a_tolerance_out_of_reach_warns_and_keeps_the_values(single):
    with pytest.warns(qd.AccuracyWarning, match="set_precision") as caught:
        result = qd.sesolve(X, [1, 0], [0, 1], tol=1e-10)
    assert caught[0].filename == __file__
    assert not result.ok and result.status == qd.Status.INACCURATE
    assert_allclose(result.final, [np.cos(1), -1j * np.sin(1)], atol=1e-6)
    assert "INACCURATE" in repr(result)


def test_the_precision_switch():
    with qd.precision("single"):
        H = qd.sigmax() / 3
        assert qd.get_precision() == "single" and qd.basis(2, 0).dtype == np.complex64
    assert qd.get_precision() == "double"
    assert_allclose(qd.sesolve(H, [1, 0], [0, 3]).final[0], np.cos(1), atol=1e-15)
    with pytest.raises(ValueError, match="'single' or 'double'"):
        qd.set_precision("half")


@pytest.mark.medium
@pytest.mark.parametrize(("flag", "expected"), [(None, "double"), ("0", "single"), ("1", "double")])
def test_the_default_precision_is_double_unless_jax_is_told_otherwise(monkeypatch, flag, expected):
    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    if flag is not None:
        monkeypatch.setenv("JAX_ENABLE_X64", flag)
    script = f"import quantumdyn as qd; assert qd.get_precision() == {expected!r}"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.medium
def test_importing_changes_only_the_precision_and_the_cache_and_loads_no_extra():
    script = """
import sys, jax
before = dict(jax.config.values) | {"jax_enable_x64": True}
del before["jax_compilation_cache_dir"]
import quantumdyn
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "xarray", "qutip", "optax", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_hamiltonian_is_traced_in_both_precisions():
    static, drive = qd.sigmaz(), s.Piecewise([0, 1, 2], [1.0, 2.0]) * X
    lowered = []
    for precision, dtype in (("double", "f64"), ("single", "f32")):
        with qd.precision(precision):
            solve = jax.jit(lambda x: qd.sesolve(x * static + drive, [1, 0], [0, 2]).final)
            lowered.append(solve.lower(1.0))
        assert f"complex<{dtype}>" in lowered[-1].as_text()
    assert "f64" not in lowered[1].as_text()


@pytest.mark.medium
def test_importing_loads_no_workflow_and_one_may_load_under_jit():
    script = """
import sys, jax, quantumdyn as qd
heavy = {"optax", "matplotlib", "xarray", "zarr", "openqasm3", "quantumdyn.circuits"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
with jax.checking_leaks():
    jax.jit(lambda x: [getattr(qd, name) for name in qd.__all__] and x)(1.0)
assert qd.circuits.simulate(qd.circuits.Circuit(1, [qd.circuits.gates.x(0)])).state[1] == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
