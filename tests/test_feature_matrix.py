"""Problems, derivatives, batchings and precisions in every pair, against closed forms."""

import itertools

import jax
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import quantumdyn as qd
from quantumdyn import grid, mps
from quantumdyn.circuits import Circuit, Hybrid, gates, simulate

X, Y, Z, UP = qd.sigmax(), qd.sigmay(), qd.sigmaz(), np.array([1.0, 0.0])
CPUS, NTRAJ = jax.devices("cpu")[:4], 4000
# The last point must fail alone, or an `ok` that is always true would pass.
POINTS = np.array([0.7, 1.0, 1.3, np.nan])
AXES, GOOD = {"x": POINTS}, np.isfinite(POINTS)


def circular(x):
    cos, sin = (qd.signals.Cosine(x, 3.0, phase) for phase in (0.0, -np.pi / 2))
    return (4 * Z + cos * X + sin * Y) / 2


def sesolve(x):
    result = qd.sesolve(circular(x), UP, [0, 1], observables={"z": Z})
    return result.expect["z"][-1], result.ok


def mesolve(x):
    result = qd.mesolve(x * Z / 2, [0.6, 0.8], [0, 1], [qd.destroy(2)], rates=[x])
    return qd.expect(X, result.final), result.ok


def propagator(x):
    result = qd.propagator((x * X + Z) / 2, [0, 2])
    return result.final[0, 0].imag, result.ok


def mcsolve(x, read=lambda result: result.expect["n"][-1]):
    options = {"key": jax.random.key(0), "ntraj": NTRAJ, "observables": {"n": qd.number(2)}}
    result = qd.mcsolve(Z, UP[::-1], [0, 1], [qd.destroy(2)], rates=[x], **options)
    return read(result), result.ok


def steadystate(x):
    result = qd.steadystate(x * X / 2, [qd.destroy(2)])
    return result.state[1, 1].real, result.ok


def floquet(x):
    result = qd.floquet(circular(x), 2 * np.pi / 3)
    return result.quasienergies[1], result.ok


def eigenstates(x):
    result = qd.eigenstates(x * X + Z, 1)
    return result.energies[0] + qd.expect(Z, result.states[:, 0]), result.ok


def packet(x):
    line = grid.Grid(q=(-7, 7, 32))
    H, start = grid.hamiltonian(line, lambda q: (x * q) ** 2 / 2), grid.gaussian(line, 1, 0.7)
    result = qd.sesolve(H, start, [0, 0.5], observables={"q": grid.position(line)})
    return result.expect["q"][-1], result.ok


def circuit(x, *more, **options):
    steps = [gates.ry(x, 0), *more, gates.cx(0, 1), gates.ry(x, 1)]
    result = simulate(Circuit(4, steps), observables={"z": "Z1"}, **options)
    return result.expect["z"], result.ok


def chain(x):
    hopping = sum(qd.embed(A, i, [2] * 3) @ qd.embed(A, 1, [2] * 3) for A in (X, Y) for i in (0, 2))
    start, seen = mps.product_state([UP[::-1], UP, UP]), {"n": mps.Local(qd.number(2))}
    result = mps.evolve(x * hopping / 2, start, [0, 1], max_bond=2, observables=seen)
    return result.expect["n"][-1, 0], result.ok


def correlation(x):
    a = qd.destroy(2)
    result = qd.correlation(x * a.dag() @ a, UP[::-1], [0, 1], [a], a.dag(), a)
    return result.values[-1].real, result.ok


def spectrum(x):
    a = qd.destroy(2)
    result = qd.spectrum(x * a.dag() @ a, [0.0], [a, a.dag()], a)
    return result.values[0], result.ok


def smesolve(x):
    options = {"key": jax.random.key(0), "ntraj": NTRAJ, "observables": {"x": X}, "substeps": 8}
    result = qd.smesolve(0 * Z, [1, 1], [0, 1], [], measured=[x * Z / 4], **options)
    return result.expect["x"][-1], result.ok


def filter_record(x):
    result = qd.filter_record(0 * Z, [1, 1], [0, 1], [], measured=[x * Z], record=[[0.5]])
    return qd.expect(Z, result.final), result.ok


def ground_state(x):
    H = sum(qd.embed(x * X + Z, i, [2] * 3) for i in range(3))
    result = mps.ground_state(H, mps.product_state([UP[::-1]] * 3), max_bond=2)
    return result.energy / 3, result.ok


EXACT = {
    sesolve: lambda x: (1 + x**2 * np.cos(np.sqrt(1 + x**2))) / (1 + x**2),
    mesolve: lambda x: 0.96 * np.exp(-x / 2) * np.cos(x),
    propagator: lambda x: -np.sin(np.sqrt(1 + x**2)) / np.sqrt(1 + x**2),
    mcsolve: lambda x: np.exp(-x),
    steadystate: lambda x: x**2 / (1 + 2 * x**2),
    floquet: lambda x: (3 - np.sqrt(1 + x**2)) / 2,
    eigenstates: lambda x: -(2 + x**2) / np.sqrt(1 + x**2),
    packet: lambda x: np.cos(x / 2),
    circuit: lambda x: np.cos(x) ** 2,
    chain: lambda x: np.cos(x / np.sqrt(2)) ** 4,
    correlation: lambda x: np.exp(-0.5) * np.cos(x),
    spectrum: lambda x: 1 / (1 + x**2),
    smesolve: lambda x: np.exp(-(x**2) / 8),
    filter_record: np.tanh,
    ground_state: lambda x: -np.sqrt(1 + x**2),
}
# In single and double precision: the default `tol`, or four standard errors of a coin.
BOUNDS = dict.fromkeys(EXACT, (1e-4, 1e-8)) | dict.fromkeys((chain, ground_state), (1e-2, 1e-4))
BOUNDS |= dict.fromkeys((mcsolve, smesolve), (2 / NTRAJ**0.5,) * 2)


def differentiated(problem, derivative):
    def fn(x):
        if derivative == "none":
            return dict(zip(("value", "solved"), problem(x), strict=True))
        if derivative == "reverse":
            (value, ok), slope = jax.value_and_grad(problem, has_aux=True)(x)
        else:
            value, slope, ok = jax.jvp(problem, (x,), (jax.numpy.ones_like(x),), has_aux=True)
        return {"value": value, "solved": ok, "slope": slope}

    return fn


def batched(fn, batching, folder):
    """What `fn` gives at the points, and the batch's own `ok` if it has one."""
    if batching == "jit":
        return jax.tree.map(lambda *xs: np.stack(xs), *map(jax.jit(fn), POINTS))
    if batching == "vmap":
        return jax.vmap(fn)(POINTS)
    if batching == "job":
        summary = qd.Job(fn, AXES, block_size=3).run(folder / "job.zarr")
        assert summary.done == len(POINTS) and summary.counts["OK"] == GOOD.sum()
        return {name: x.values for name, x in xarray.open_zarr(folder / "job.zarr").items()}
    if batching == "sharded":
        # Under `jit` every device must take part. In a plain call the first to compile may do all.
        swept = jax.jit(lambda: qd.sweep(fn, AXES, devices=CPUS))()
        assert [s.data.shape for s in swept.values["value"].addressable_shards] == [(1,)] * 4
    else:
        swept = qd.sweep(fn, AXES, devices=CPUS[: 1 if batching == "sweep" else 2])
    return swept.values | {"ok": swept.ok}


DERIVATIVES, PRECISIONS = ("none", "reverse", "forward"), ("single", "double")
BATCHINGS = ("jit", "vmap", "sweep", "sharded", "job")
TABLE = [
    (problem, DERIVATIVES[(i + j) % 3], batching, PRECISIONS[(i + j) % 2])
    for (i, problem), (j, batching) in itertools.product(enumerate(EXACT), enumerate(BATCHINGS))
]
MODEL = (mesolve, "reverse", "sharded", "single")
# And the model case in a plain call, where devices take chunks as they are free.
CASES = [*TABLE, (mesolve, "reverse", "balanced", "single")]


def test_the_table_has_every_pair_and_the_model_case():
    factors = (EXACT, DERIVATIVES, BATCHINGS, PRECISIONS)
    for i, j in itertools.combinations(range(4), 2):
        assert {(row[i], row[j]) for row in TABLE} == set(itertools.product(factors[i], factors[j]))
    assert MODEL in TABLE


@pytest.mark.parametrize(
    ("problem", "derivative", "batching", "precision"),
    [pytest.param(*row, marks=() if row == MODEL else pytest.mark.slow) for row in CASES],
)
def test_features_work_together(problem, derivative, batching, precision, tmp_path):
    with qd.precision(precision):
        found = batched(differentiated(problem, derivative), batching, tmp_path)
        found = jax.tree.map(np.asarray, found)
    if batching not in ("jit", "vmap"):
        assert_array_equal(found["ok"], GOOD, strict=True)
    assert ("slope" in found) == (derivative != "none")
    assert_exact(problem, found, precision)


def assert_exact(problem, found, precision):
    assert_array_equal(found["solved"], GOOD, strict=True)
    # A complex step gives the closed form's derivative to rounding.
    exact, double = EXACT[problem](POINTS[GOOD] + 1e-30j), precision == "double"
    expected = {"value": exact.real} | ({"slope": 1e30 * exact.imag} if "slope" in found else {})
    for name, values in expected.items():
        assert found[name].dtype == (np.float64 if double else np.float32), name
        assert_allclose(found[name][GOOD], values, 0, BOUNDS[problem][double], err_msg=name)
        assert np.isnan(found[name][~GOOD]).all(), f"a failed point has a {name}"


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("derivative", DERIVATIVES[1:])
@pytest.mark.parametrize("problem", EXACT)
def test_a_sweep_sees_the_status_behind_every_derivative(problem, derivative):
    swept = jax.eval_shape(lambda: qd.sweep(differentiated(problem, derivative), AXES))
    assert swept.values["slope"].shape == POINTS.shape


def measured(x):
    return circuit(x, gates.measure(0, 0), gates.h(0), shots=4, key=jax.random.key(0))


def hybrid(x):
    return circuit(x, devices=Hybrid(CPUS[:2]))


def one_trajectory(x):
    return mcsolve(x, lambda result: result.samples["n"][0, -1])


@pytest.mark.slow
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize(
    ("problem", "derivative", "message"),
    [
        (measured, "reverse", "no derivative"),
        (measured, "forward", "no derivative"),
        (one_trajectory, "reverse", "only `expect` has a derivative"),
        (hybrid, "none", "a hybrid run .* cannot be under"),
    ],
)
def test_what_is_unsupported_says_so(problem, derivative, message, batching, tmp_path):
    with pytest.raises(ValueError, match=message):
        batched(differentiated(problem, derivative), batching, tmp_path)
