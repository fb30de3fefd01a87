"""Axes that the precision, the integers or the memory cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import quantumdyn as qd

CLOCK, OFFSETS = 9_192_631_770, np.linspace(-100, 100, 41)
RABI_LINE = (25 / np.hypot(25, OFFSETS) * np.sin(0.02 * np.pi * np.hypot(25, OFFSETS))) ** 2


def flipped(offset):
    H = np.pi * offset * qd.sigmaz() + 25 * np.pi * qd.sigmax()
    return abs(qd.sesolve(H, qd.basis(2, 0), [0, 0.02]).final[1]) ** 2


def test_a_clock_line_is_resolved_by_default():
    swept = qd.sweep(lambda f: flipped(f - CLOCK), {"f": CLOCK + OFFSETS})
    assert swept.ok.all()
    assert_allclose(swept.values, RABI_LINE, atol=1e-8)


def test_single_precision_refuses_it_and_the_cure_works(tmp_path):
    job = qd.Job(lambda f: f, {"f": CLOCK + OFFSETS})
    with qd.precision("single"):
        with pytest.raises(ValueError, match=r"resolve `axes\['f'\]`.*offset"):
            job.run(tmp_path / "out.zarr")
        assert_allclose(qd.sweep(flipped, {"offset": OFFSETS.copy()}).values, RABI_LINE, atol=1e-5)


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [
        CLOCK + OFFSETS,
        RANDOM.permutation(CLOCK + OFFSETS),
        5e9 + np.linspace(-1e5, 1e5, 101),  # none merge, but each moves by up to an eighth of a gap
        [1e9, 1e9 + 1, 2e9, 3e9, 4e9],
        np.float32(5e9 + np.linspace(-1e5, 1e5, 101)),
        1j * (CLOCK + OFFSETS),
        np.stack([CLOCK + OFFSETS, OFFSETS], 1),
        2_000_000_000 + np.arange(5),
        [1e-50, 2e-50],
        [1e39, 2e39],
    ],
)
def test_blurred_axes_are_refused_in_single_precision(single, values):
    with pytest.raises(ValueError, match="single precision cannot resolve"):
        qd.sweep(lambda x: 0.5 * x, {"x": values})


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(-3, 3, 10**5),
        np.linspace(4.9e9, 5.1e9, 1001),
        np.geomspace(1e-12, 1e12, 50),
        RANDOM.uniform(size=10**5),
        np.union1d(np.linspace(0, 1, 11), np.linspace(0, 1, 31)),
        np.linspace(0, 1, 1001, dtype=np.float32),
        np.stack([np.cos(OFFSETS * 1e-6), np.sin(OFFSETS * 1e-6)], 1),
        [0.1, 0.1, 0.1],
        [float(CLOCK)],
    ],
)
def test_healthy_axes_pass_in_single_precision(single, values):
    assert qd.sweep(lambda x: 0.5 * x, {"x": values}).ok.all()


def test_an_integer_axis_times_a_million():
    axes, million = {"n": np.arange(1000, 5001, 1000)}, 1_000_000
    assert (qd.sweep(lambda n: n * million, axes).check().values == axes["n"] * million).all()
    with qd.precision("single"):
        swept = qd.sweep(lambda n: n * million / 1e9, axes)
        assert swept.ok.tolist() == [True, True, False, False, False]
        assert_allclose(swept.values, [1, 2, np.nan, np.nan, np.nan], rtol=1e-6)
        with pytest.raises(qd.BadValueError, match=r"n=3000.*overflowed.*`1.0 \* n`"):
            swept.check()
        cured = qd.sweep(lambda n: 1.0 * n * million / 1e9, axes).check()
        assert_allclose(cured.values, [1, 2, 3, 4, 5], rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "small", "large", "expected"),
    [
        (lambda n: n**2, 3 * 10**9, 5 * 10**9, 9 * 10**18),
        (lambda n: n + 2**62, 2**62 - 1, 2**62, 2**63 - 1),
        (lambda n: 2**n, 62, 64, 2**62),
        (lambda n: n ** (n // 10), 30, 200, 27000),
        (lambda n: 1 << n, 62, 63, 2**62),
        (lambda n: n.astype(jnp.int32), 2**31 - 1, 2**31, 2**31 - 1),
        (lambda n: jnp.full(3, n).prod(), 10**6, 10**7, 10**18),
        (lambda n: jnp.full(2, n) @ jnp.full(2, n), 10**9, 3 * 10**9, 2 * 10**18),
        (lambda n: jnp.ones(2, int).at[1].multiply(n).at[1].multiply(n)[1], 5, 10**10, 25),
        (jax.jit(lambda n: lax.fori_loop(0, n, lambda i, x: 10 * x, 1)), 18, 19, 10**18),
        (lambda n: lax.cond(n > 10**10, lambda: n, lambda: n * n), 10**11, 10**10, 10**11),
        (lambda n: n - np.uint8(1), np.uint8(1), np.uint8(0), 0),
    ],
)
def test_overflow_fails_only_its_own_point(fn, small, large, expected):
    swept = qd.sweep(fn, {"n": [small, large]})
    assert swept.ok.tolist() == [True, False] and swept.values[0] == expected


def test_overflow_reaches_results_jobs_and_traced_sweeps(tmp_path):
    def fn(n):
        return qd.sesolve(n**2 * 1e-19 * qd.sigmax(), [1, 0], [0, 1])

    axes = {"n": np.array([1, 5 * 10**9])}
    result = jax.jit(lambda n: qd.sweep(fn, {"n": n}).values)(axes["n"])
    assert result.ok.tolist() == [True, False] and np.isnan(result.final[1]).all()
    summary = qd.Job(fn, axes).run(tmp_path / "out.zarr")
    assert summary.counts == {"OK": 1, "NOT_FINITE": 1} and "overflowed" in str(summary)


@pytest.mark.medium
def test_integers_still_index_and_seed(single):
    def fn(i, seed):
        key = jax.random.fold_in(jax.random.PRNGKey(seed), -i)
        draws = jax.random.randint(key, (), 0, seed), jax.random.permutation(key, 4)[i]
        return jnp.arange(5.0)[2 * i - 1], *draws, jax.random.normal(key)

    swept = qd.sweep(fn, {"i": [0, 1, 2], "seed": 2_000_000_000 + np.arange(2)})
    assert swept.ok.all() and swept.values[0][:, 0].tolist() == [4, 1, 3]


@pytest.mark.parametrize("count", [3, 5])
def test_far_too_many_points_are_refused_at_once(count, tmp_path):
    axes = {name: np.arange(1e5) for name in "abcde"[:count]}

    def fn(**point):
        return sum(point.values())

    with pytest.raises(qd.TooLargeError, match="fewer points"):
        qd.sweep(fn, axes)
    with pytest.raises(qd.TooLargeError, match="fewer points"):
        jax.jit(lambda: qd.sweep(fn, axes))()
    with pytest.raises(qd.TooLargeError, match="fewer points"):
        qd.Job(fn, axes).run(tmp_path / "out.zarr")
    with pytest.raises(qd.TooLargeError, match=r"axes\['a'\]"):
        qd.sweep(fn, {"a": range(10**14)})
    assert not (tmp_path / "out.zarr").exists()
