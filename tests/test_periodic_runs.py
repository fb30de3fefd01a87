"""Long runs by powers of one period's map, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import (
    X,
    Z,
    frobenius_error,
    gaussian,
    integrate,
    largest_error,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_ket,
    random_matrix,
)
from scipy.linalg import expm
from scipy.special import comb

import quantumdyn as qd
from quantumdyn import signals as s

DOWN, TURN = qd.destroy(2), 2 * np.pi


def repeated(hamiltonian, initial, times, period, edges=()):
    """The states under `hamiltonian(t % period)`."""
    whole, rest = np.divmod(times, period)
    saves = np.unique([0, *rest, period])
    maps = integrate(hamiltonian, np.eye(len(initial)), saves, edges)
    within = maps[np.searchsorted(saves, rest)]
    start, powers = np.linalg.solve(within[0], initial), (whole - whole[0]).astype(int)
    return np.array(
        [
            U @ np.linalg.matrix_power(maps[-1], k) @ start
            for U, k in zip(within, powers, strict=True)
        ]
    )


def rotating(omega, rabi=0.2, loss=0.0):
    return (1 - 1j * loss) * Z / 2 + qd.plus_hc(s.Phasor(rabi / 2, -omega) * qd.sigmap())


def rabi_state(t, omega, rabi=0.2):
    """From level 0 under `rotating`, with derivatives."""
    speed = jnp.hypot(1 - omega, rabi)
    cos, sin = jnp.cos(speed * t / 2), jnp.sin(speed * t / 2)
    slow = jnp.stack([cos - 1j * sin * (1 - omega) / speed, -1j * sin * rabi / speed], -1)
    return slow * jnp.exp(-0.5j * omega * jnp.multiply.outer(t, jnp.array([1, -1])))


def test_a_hundred_thousand_periods_compile_nothing(compilations):
    times = np.linspace(0, 7e5, 23)
    options = {"observables": {"z": Z, "start": qd.Overlap([1, 0])}, "tol": 1e-7}
    result = qd.sesolve(rotating(0.9), [1, 0], times, **options)
    assert compilations == [] and result.stats["method"] == "Powers"
    exact = np.asarray(rabi_state(times, 0.9))
    assert largest_error(result.states, exact) <= result.error <= 1e-7
    assert result.stats["steps"] < 100 and result.expect["z"].dtype == float
    assert np.allclose(result.expect["z"], abs(exact) ** 2 @ [1, -1], rtol=0, atol=2e-7)
    assert np.allclose(result.expect["start"], exact[:, 0], rtol=0, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_harmonics_from_any_time(seed):
    rng = np.random.default_rng(seed)
    n, omega = 2 + seed % 2, rng.uniform(0.5, 1.5)
    static, a, b = (random_hermitian(rng, n) for _ in range(3))
    L, A, rho = 0.02 * random_matrix(rng, n), random_matrix(rng, n), random_density(rng, n)
    H = static + s.Cosine(0.3, 2 * omega, 1.0) * a + s.Cosine(0.2, 3 * omega).shift(0.4) * b
    times = np.sort(rng.uniform(-1000, 6000, 6))
    times[1] = times[0] + 1e-3

    def matrix(t):
        return (
            static + 0.3 * np.cos(2 * omega * t + 1) * a + 0.2 * np.cos(3 * omega * (t - 0.4)) * b
        )

    unitaries = repeated(matrix, np.eye(n), times, TURN / omega)
    channels = repeated(
        lambda t: 1j * lindbladian(matrix(t), [L]), np.eye(n**2), times, TURN / omega
    )
    states = (channels @ rho.T.ravel()).reshape(-1, n, n).swapaxes(1, 2)
    kets = np.stack([random_ket(rng, n) for _ in range(2)], 1)[:, : n - 1]
    density = qd.mesolve(H, rho, times, [L], observables={"A": A}, save_states=False, tol=1e-7)
    assert frobenius_error(density.final, states[-1]) < density.error and density.states is None
    assert np.allclose(density.expect["A"], np.trace(A @ states, axis1=1, axis2=2), atol=1e-6)
    for result, exact in (
        (qd.sesolve(H, kets, times, tol=1e-7), unitaries @ kets),
        (qd.propagator(H, times, tol=1e-7), unitaries),
        (qd.propagator(H, times, [L], tol=1e-7), channels),
    ):
        assert result.stats["method"] == density.stats["method"] == "Powers"
        assert largest_error(result.states, exact) < result.error <= 1e-7


def test_nearly_commensurate_tones_are_stepped():
    # Along one axis, the angle is the integral of the drive.
    for second, method in ((0.3, "Powers"), (0.3 * (1 + 1e-11), "Taylor")):
        H, end = (s.Cosine(0.1, 0.1) + s.Cosine(0.1, second)) * X, 1e5
        angle = np.sin(0.1 * end) + 0.1 * np.sin(second * end) / second
        for period in (None, TURN / 0.1):
            result = qd.sesolve(H, [1, 0], [0, end], period=period, tol=1e-6)
            assert result.stats["method"] == method
            assert abs(result.final[1] + 1j * np.sin(angle)) <= result.error


def test_gain_is_followed_and_steps_take_over():
    times = np.linspace(0, 1e4, 4)
    result = qd.sesolve(rotating(1.0, 2e-4, -1e-3), [1, 0], times, tol=1e-6)
    slow = np.array([expm(-1j * t * (5e-4j * Z + 1e-4 * X))[:, 0] for t in times])
    exact = slow * np.exp(-0.5j * np.outer(times, [1, -1]))
    sizes = np.linalg.norm(exact, axis=1)
    assert result.stats["method"] == "Powers" and sizes[-1] > 100
    assert (np.linalg.norm(result.states - exact, axis=1) / sizes).max() <= result.error
    # The decaying mode alone is filled, and only steps can tell that no error leaks out of it.
    H = (1 + 4e-3j) * Z / 2 + s.Cosine(0.1, 1.0) * Z
    assert qd.sesolve(H, [0, 1], times).stats["method"] == "Taylor"


def test_a_weak_drive_keeps_its_small_moments():
    # A linear cavity stays in a coherent state.
    a, n = qd.destroy(6), qd.number(6)
    H, seen = 1.01 * n + s.Cosine(1e-7, 1.0) * (a + a.dag()), {"n": n, "pairs": n @ n - n}
    for result in (
        qd.sesolve(H, qd.basis(6, 0), [0, 1e4], observables=seen),
        qd.mesolve(H, qd.basis(6, 0), [0, 1e4], [a], rates=[0.01], observables=seen),
    ):
        assert result.stats["method"] == "Powers"
        assert np.isclose(result.expect["pairs"][-1] / result.expect["n"][-1] ** 2, 1, rtol=1e-6)


def test_a_general_superoperator_with_a_moving_observable():
    S = qd.liouvillian(Z / 2 + s.Cosine(0.1, 1.0) * X, [DOWN], rates=[0.01])
    S, times = S + 1e-4j * qd.sprepost(DOWN, DOWN.dag()), np.array([0, 1.0, 3e3, 1e4])
    result = qd.mesolve(S, [0, 1], times, observables={"z": s.Cosine(1, 0.77) * Z}, tol=1e-7)
    L = lowering(2)
    exact = repeated(
        lambda t: 1j * lindbladian(Z / 2 + 0.1 * np.cos(t) * X, [0.1 * L]) - 1e-4 * np.kron(L, L),
        np.eye(4)[3],
        times,
        TURN,
    )
    assert result.stats["method"] == "Powers"
    assert np.allclose(result.expect["z"], np.cos(0.77 * times) * (exact @ Z.ravel()), atol=2e-7)


@pytest.mark.parametrize(("levels", "count", "method"), [(2, 3000, "Powers"), (150, 4, "Taylor")])
def test_a_train_of_pulses(levels, count, method, compilations):
    x, z = (np.asarray(qd.jmat((levels - 1) / 2, axis)) / levels for axis in "xz")
    H, ket = z + s.Gaussian(2.0, 0.5, 0.1) * x, np.eye(levels)[0]
    times = np.array([1.7, 1.9, 3.0, 3.0, count + 0.45])
    result = qd.sesolve(H, ket, times, period=1.0)
    assert result.stats["method"] == method and compilations == []
    # A spin's highest state stays a product of those of spins one half.
    half = repeated(lambda t: (Z + gaussian(t, 2, 0.5, 0.1) * X) / (2 * levels), [1, 0], times, 1.0)
    down = np.arange(levels)
    exact = comb(levels - 1, down) ** 0.5 * half[:, :1] ** down[::-1] * half[:, 1:] ** down
    assert largest_error(result.states, exact) < 1e-8
    traced = jax.jit(lambda ket: qd.sesolve(H, ket, times, period=1.0))(ket)
    assert traced.ok and largest_error(traced.states, exact) < 1e-8


def test_the_top_level_is_watched_within_and_across_periods():
    a, vacuum = qd.destroy(8), qd.basis(8, 0)
    x, n = a + a.dag(), qd.number(8)
    # Out and back between two looks of each period, and once in a beat of 1000 periods.
    flash = s.Piecewise([0.9, 0.91, 0.92], [200.0, -200.0]) * x
    beat = 1.001 * n + s.Cosine(2.5e-3, 1.0) * x
    for H, times, period in ((flash, [0, 500], 1.0), (beat, [0, 1000 * TURN], None)):
        for solve in (qd.sesolve, qd.mesolve):
            with pytest.warns(qd.AccuracyWarning, match="top"):
                result = solve(H, vacuum, times, period=period)
            assert result.stats["method"] == "Powers"
    with pytest.warns(qd.AccuracyWarning, match="top"):
        qd.propagator(beat, [0, 1000 * TURN])
    # The period's map fills the top from level 1, but this state stays clear of it.
    kick = s.Piecewise([0.1, 0.2, 0.3], [10.0, -10.0]) * x
    assert qd.sesolve(kick, vacuum, [0, 500], period=1.0).ok


@pytest.mark.medium
def test_derivatives_by_a_frequency_and_by_the_period():
    end = 3001.0

    def read(ket):
        return ket[0].imag + abs(ket[1]) ** 2

    def solved(x):
        # The two tones are one in sum, but nothing tells the solver so.
        omega, other, period, t = x
        H = rotating(omega, 0.1) + qd.plus_hc(s.Phasor(0.05, -other) * qd.sigmap())
        return read(qd.sesolve(H, [1, 0], jnp.array([0, t]), period=period).final)

    slopes = jax.jit(jax.grad(solved))(np.array([0.9, 0.9, TURN / 0.9, end]))
    by_time, by_omega = jax.jit(jax.grad(lambda *x: read(rabi_state(*x)), (0, 1)))(end, 0.9)
    assert np.allclose(slopes, [by_omega / 2, by_omega / 2, 0, by_time], rtol=1e-7, atol=1e-5)


@pytest.mark.medium
def test_a_derivative_by_the_spacing_of_kicks():
    def flipped(period):
        H = Z / 2 + s.Piecewise([0.1, 0.3], [0.5]) * X
        return abs(qd.sesolve(H, [1, 0], [0, 200.7], period=period).final[1]) ** 2

    def exact(period):
        kick = expm(-0.2j * (Z / 2 + X / 2)) @ expm(-0.05j * Z)
        cycle = expm(-0.5j * (period - 0.3) * Z) @ kick
        return abs((kick @ np.linalg.matrix_power(cycle, 200))[1, 0]) ** 2

    slope = (exact(1 + 1e-7) - exact(1 - 1e-7)) / 2e-7
    assert np.isclose(jax.jit(jax.grad(flipped))(1.0), slope, rtol=1e-6)


@pytest.mark.medium
def test_statuses_in_a_sweep():
    def solve(omega, period):
        return qd.sesolve(rotating(omega), [1, 0], [0, 2e4], period=period).final

    swept = qd.sweep(solve, {"omega": [0.9, 1.8, 1.0], "period": [TURN / 0.9, -1.0]})
    assert swept.status[:, 0].tolist() == [0, 0, qd.Status.NOT_PERIODIC]
    assert not swept.ok[:, 1].any() and np.isnan(swept.values[2]).all()
    assert np.allclose(swept.values[0, 0], rabi_state(2e4, 0.9), rtol=0, atol=1e-8)


def test_bad_input():
    H, kicked = rotating(1.0), Z + s.Gaussian(1.0, 0.5, 0.1) * X
    for call, message in (
        (lambda: qd.sesolve(H, [1, 0], [0, 100], period=6.0), "does not repeat"),
        (lambda: qd.sesolve(H, [1, 0], [0, 100], period=0), "positive"),
        (lambda: qd.sesolve(H, [1, 0], [0, 100], period=np.inf), "finite"),
        (lambda: qd.sesolve(H, [1, 0], [0, 9], period=TURN, devices=jax.devices()[:2]), "devices"),
        (lambda: qd.sesolve(kicked, [1, 0], [0, 100, 50], period=1.0), "sorted"),
        (lambda: qd.sesolve(kicked, [np.nan, 0], [0, 100], period=1.0), "initial state"),
        (lambda: qd.sesolve(H, [1, 0], [0, 1e5], observables={"a": np.nan * Z}), "observable"),
        (lambda: qd.mesolve(H, [1, 0], [0, 1e5], [DOWN], rates=[s.Cosine(1, 1)]), "negative"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(qd.AccuracyWarning, match="exceeds `tol`"):
        assert qd.sesolve(H, [1, 0], [0, 1e9]).error < 1e-4
