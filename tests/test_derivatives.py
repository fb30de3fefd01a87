"""Derivatives against closed forms, and against finite differences of SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose
from references import (
    N,
    X,
    Z,
    finite_difference,
    gaussian,
    integrate,
    random_hermitian,
    random_ket,
    random_matrix,
)
from scipy.linalg import expm_frechet

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

BOTH_MODES = pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])


def flipped(H, end):
    return qd.sesolve(H, [1, 0], [0, end], observables={"n": N}).expect["n"][-1]


@pytest.mark.medium
@BOTH_MODES
@pytest.mark.parametrize("loss", [0.0, 0.4])
def test_by_every_kind_of_input(mode, loss):
    rng = np.random.default_rng(0)
    static, a, b, seen = (random_hermitian(rng, 3) for _ in range(4))
    ket, other, decay = random_ket(rng, 3), random_ket(rng, 3), loss * np.diag([0, 1j, 2j])
    point = np.array([0.8, 1.5, 1.2, 0.6, 0.9, 2.1, 0.7, 0.1, 1.4, 3.0, 0.3, 1.1])

    def score(states, expect):
        return (states[1] @ other).imag + (states[2] @ other).real + expect[1] * expect[2]

    def ours(x):
        scale, height, center, sigma, on, off, level, t0, t1, t2, mix, gain = x
        H = scale * qd.asoperator(static) - decay + s.Gaussian(height, center, sigma) * a
        H += s.Piecewise([on, off], [level]) * b
        observables = {"seen": gain * qd.asoperator(seen)}
        r = qd.sesolve(H, ket + mix * other, [t0, t1, t2], observables=observables, tol=1e-10)
        return score(r.states, r.expect["seen"])

    def theirs(x):
        scale, height, center, sigma, on, off, level, t0, t1, t2, mix, gain = x

        def matrix(t):
            drives = gaussian(t, height, center, sigma) * a + level * (on <= t < off) * b
            return scale * static - decay + drives

        states = integrate(matrix, ket + mix * other, [t0, t1, t2], [on, off])
        return score(states, gain * np.einsum("ti,ij,tj->t", states.conj(), seen, states).real)

    expected = [finite_difference(lambda h, e=e: theirs(point + h * e), 0) for e in np.eye(12)]
    assert_allclose(jax.jit(mode(ours))(point), expected, atol=1e-9)


@BOTH_MODES
@pytest.mark.parametrize("hermitian", [True, False])
def test_by_the_matrix_at_a_degeneracy_over_short_and_long_times(mode, hermitian):
    rng = np.random.default_rng(1)
    H, weights = np.diag([1.0, 1, 1, -2, 0]), random_matrix(rng, 5)
    change = random_hermitian(rng, 5) if hermitian else random_matrix(rng, 5)

    def value(x, end):
        operator = qd.asoperator(H + x * change, hermitian=hermitian)
        return (weights * qd.propagator(operator, [0, end], tol=1e-10).final).real.sum()

    ends = np.array([0.01, 4.0, 500.0])
    slopes = jax.jit(jax.vmap(mode(value), (None, 0)))(0.0, ends)
    exact = [(weights * expm_frechet(-1j * H * t, -1j * change * t)[1]).real.sum() for t in ends]
    assert_allclose(slopes, exact, rtol=1e-9)


@BOTH_MODES
def test_at_rest(mode):
    def value(epsilon):
        H = 5 * N + epsilon * qd.sigmax()
        return qd.sesolve(H, [1, 0], [0, 10], observables={"x": X}).expect["x"][-1]

    assert_allclose(mode(value)(0.0), -2 * (1 - np.cos(50)) / 5, atol=1e-8)


@BOTH_MODES
@pytest.mark.parametrize("bare", [False, True])
def test_at_zero_drive_with_a_fast_carrier(mode, bare):
    omega = 900.0

    def amplitude(epsilon):
        drive = s.Function(lambda t, e: e * jnp.cos(omega * t), epsilon)
        H = (drive if bare else s.Cosine(epsilon, omega)) * X
        return qd.sesolve(H, [1, 0], [0, 10]).final[1].imag

    assert_allclose(mode(amplitude)(0.0), -np.sin(10 * omega) / omega, atol=1e-9)


@BOTH_MODES
def test_by_an_edge(mode):
    def by_pieces(tau):
        return flipped(s.Piecewise([0, tau], [1.0]) * X / 2, 3)

    def by_function(tau):
        box = s.Function(lambda t, tau: jnp.where(t < tau, 1.0, 0), tau, edges=[tau])
        return flipped(box * X / 2, 3)

    assert_allclose([mode(f)(1.0) for f in (by_pieces, by_function)], np.sin(1) / 2, atol=1e-8)


def test_by_edges_that_coincide_with_each_other_and_with_the_times():
    def value(x):
        first, second, end = x
        drive = s.Piecewise([0, first], [1.0]) + s.Piecewise([0, second, end], [0.5, 0.25])
        return flipped(drive * X / 2, end)

    area = 1 + 0.5 + 0.25 * 2
    expected = np.sin(area) / 2 * np.array([1, 0.25, 0.25])
    assert_allclose(jax.grad(value)(np.array([1.0, 1.0, 3.0])), expected, atol=1e-8)


def test_by_the_final_time_past_a_jump_without_an_edge():
    def value(end):
        return flipped(s.Function(lambda t: jnp.where(t < 1, 2.0, 0.5)) * X / 2, end)

    assert_allclose(jax.grad(value)(3.0), np.sin(3) / 4, atol=1e-8)


@pytest.mark.medium
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_in_every_order_of_modes(outer, inner):
    def value(x):
        return flipped(x[0] * qd.sigmax() / 2, x[1])

    c, sine = np.cos(1), np.sin(1)
    expected = np.array([[c, c + sine], [c + sine, c]]) / 2
    assert_allclose(jax.jit(outer(inner(value)))(np.ones(2)), expected, atol=1e-8)


@pytest.mark.medium
def test_the_hessian_of_a_smooth_lossy_problem():
    def value(x):
        return flipped(s.Cosine(x[0], x[1]) * X / 2 - 0.1j * np.eye(2), 2.0)

    def exact(x):
        return np.exp(-0.4) * jnp.sin(x[0] * jnp.sin(2 * x[1]) / x[1] / 2) ** 2

    x = np.array([1.3, 0.6])
    assert_allclose(jax.jit(jax.hessian(value))(x), jax.hessian(exact)(x), atol=1e-8)


@pytest.mark.medium
def test_strong_decay_is_replayed_not_undone():
    # Undoing this decay would amplify rounding by e²⁰⁰. Several digits of steps are replayed.
    def matrix(t, x):
        return x * np.cos(t) * X - 20j * N

    def ours(x):
        return qd.sesolve(s.Cosine(x, 1.0) * X - 20j * N, [1, 0], np.linspace(0, 10, 80)).states

    def score(states):
        return states[::20, 0].real.sum()

    times = np.linspace(0, 10, 80)
    expected = finite_difference(
        lambda x: score(integrate(lambda t: matrix(t, x), [1, 0], times)), 2
    )
    assert_allclose(jax.grad(lambda x: score(ours(x)))(2.0), expected, atol=1e-8)


def chevron(amplitude, detuning):
    return flipped(detuning * qd.sigmaz() / 2 + s.Piecewise([0, 2], [amplitude]) * X / 2, 2)


def exact_chevron(amplitude, detuning):
    rate = jnp.hypot(amplitude, detuning)
    return (amplitude / rate * jnp.sin(rate)) ** 2


def test_vmap_inside_and_outside_of_grad():
    def nested(f):
        def mean(amplitude, detunings):
            return jax.vmap(f, (None, 0))(amplitude, detunings).mean()

        gradient = jax.grad(mean, (0, 1))
        # More lanes than one tile, so that shared cotangents are summed over tiles.
        amplitudes, detunings = np.array([0.5, 2.0]), np.linspace(-1, 3, 1100)
        return jax.jit(
            lambda: (gradient(0.5, detunings), jax.vmap(gradient, (0, None))(amplitudes, detunings))
        )()

    for ours, exact in zip(
        *(jax.tree.leaves(nested(f)) for f in (chevron, exact_chevron)), strict=True
    ):
        assert_allclose(ours, exact, atol=1e-9)


@pytest.mark.medium
@pytest.mark.parametrize("explicit", [False, True])
def test_shard_map_inside_and_outside_of_derivatives(explicit):
    mesh = jax.make_mesh((2,), ("i",)) if explicit else Mesh(np.array(jax.devices()[:2]), ("i",))
    split = PartitionSpec("i")
    plain = np.linspace(-1, 3, 6)
    detunings = jax.device_put(plain, jax.NamedSharding(mesh, split))

    def sharded(f):
        batched = jax.vmap(f, (None, 0))
        return jax.shard_map(batched, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)

    with jax.set_mesh(mesh):
        outside = jax.jit(jax.grad(lambda a, d: sharded(chevron)(a, d).sum()))(0.7, detunings)
        inside = jax.jit(sharded(jax.hessian(chevron, 1)))(0.7, detunings)
    assert_allclose(outside, jax.grad(lambda a: exact_chevron(a, plain).sum())(0.7), atol=1e-8)
    assert_allclose(
        inside, jax.vmap(jax.hessian(exact_chevron, 1), (None, 0))(0.7, plain), atol=1e-8
    )


def test_a_batch_that_is_already_sharded():
    mesh = Mesh(np.array(jax.devices()[:2]), ("i",))
    plain = np.linspace(-1, 3, 6)
    detunings = jax.device_put(plain, jax.NamedSharding(mesh, PartitionSpec("i")))
    ours, exact = (jax.vmap(jax.value_and_grad(f), (None, 0)) for f in (chevron, exact_chevron))
    with jax.set_mesh(mesh):
        values = jax.jit(ours)(0.7, detunings)
    assert_allclose(values, exact(0.7, plain), atol=1e-8)


@BOTH_MODES
def test_a_failed_member_has_no_derivative_and_spoils_no_other(mode):
    def at_the_second_time(end):
        return qd.sesolve(Z + X, [1, 0], [0, end, 2], observables={"n": N}).expect["n"][1]

    slopes = jax.vmap(mode(at_the_second_time))(np.array([1.0, -1.0]))
    assert_allclose(slopes, [np.sin(2 * np.sqrt(2)) / np.sqrt(2), np.nan], atol=1e-8)


@pytest.mark.parametrize("loss", [0, 0.1j])
def test_the_memory_of_a_gradient_does_not_grow_with_the_steps(loss):
    def temporary_bytes(slices):
        def value(values):
            pulse = s.Piecewise(np.linspace(0, 1, slices + 1), values)
            H = pulse * qd.position(20) - loss * qd.number(20)
            return qd.propagator(H, [0, 1]).final[0, 0].real

        return (
            jax.jit(jax.grad(value))
            .lower(np.ones(slices))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    # A few numbers for each slice of the controls, where one state is 6400 bytes.
    assert temporary_bytes(10_000) - temporary_bytes(100) < 150 * 10_000


def test_in_single_precision(single):
    def value(x):
        return flipped(s.Cosine(x, 0.6) * X / 2, 2.0)

    area = np.sin(1.2) / 0.6
    assert_allclose(jax.grad(value)(1.3), np.sin(1.3 * area) * area / 2, atol=1e-4)


@pytest.mark.medium
def test_the_gradient_of_a_smoothly_driven_qubit_by_every_input():
    def value(x):
        H = x[0] * qd.number(2) + x[1] * qd.sigmay() + s.Gaussian(x[2], 2.0, x[3]) * (X + 0.3 * N)
        states = qd.sesolve(H, [0.6, 0.8j], [0, 1.5, x[4]], tol=1e-10).states
        return states[1, 0].real + states[2, 1].imag

    def reference(x):
        def matrix(t):
            return x[0] * N + x[1] * 1j * X @ Z + gaussian(t, x[2], 2, x[3]) * (X + 0.3 * N)

        states = integrate(matrix, [0.6, 0.8j], [0, 1.5, x[4]], max_step=0.3)
        return states[1, 0].real + states[2, 1].imag

    points = np.array([[1.0, 0.4, 2.0, 0.7, 4.0], [6.0, 0.0, 0.0, 0.7, 4.0]])
    for x, slopes in zip(points, jax.jit(jax.vmap(jax.grad(value)))(points), strict=True):
        expected = [
            finite_difference(lambda h, e=e, x=x: reference(x + h * e), 0) for e in np.eye(5)
        ]
        assert_allclose(slopes, expected, atol=1e-9)


@pytest.mark.medium
def test_a_replay_keeps_to_the_steps_that_were_taken(single):
    # Here rounding decides which steps are rejected, and there are more than the stored states.
    a = np.diag([1, np.sqrt(2)], 1)

    def ours(x):
        drive = (
            s.Piecewise([0, x[1], 7], [x[0] + 0.3j, x[0] / 2])
            * s.Gaussian(1, 3, 2)
            * s.Phasor(1, 0.3)
        )
        H = (1 - 0.2j) * qd.number(3) + qd.plus_hc(drive * a.T)
        return qd.sesolve(H, [1, 0, 0], [0, 2, 6]).final[1].real

    def theirs(height):
        def matrix(t):
            drive = (
                (height + 0.3j if t < 2.5 else height / 2) * gaussian(t, 1, 3, 2) * np.exp(0.3j * t)
            )
            return (1 - 0.2j) * a.T @ a + drive * a.T + np.conj(drive) * a

        return integrate(matrix, [1, 0, 0], [0, 6], [2.5])[-1, 1].real

    slopes = jax.jit(jax.vmap(jax.grad(ours)))(np.array([[0, 2.5], [3, 2.5], [8, 2.5]]))
    assert_allclose(slopes[:, 0], [finite_difference(theirs, x) for x in (0, 3, 8)], atol=1e-4)


def test_a_rejected_step_that_overflowed_leaves_no_trace(single):
    def value(x):
        return qd.sesolve(s.Gaussian(x, 3.0, 0.5) * X, [1, 0], [0, 6], tol=1e-2).final[1].imag

    area, heights = 0.5 * np.sqrt(2 * np.pi), np.array([1000.0, 3000.0])
    slopes = jax.jit(jax.vmap(jax.grad(value)))(heights)
    assert_allclose(slopes, -area * np.cos(area * heights), atol=1e-2)
