"""The native engine's derivatives, in both modes, on each of its spaces and methods.

The references are Fréchet derivatives from SciPy, and finite differences of tight solves, which
the conformance suite checks by itself.
"""

import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import (
    X,
    Z,
    lindbladian,
    lowering,
    random_hermitian,
    random_ket,
    random_matrix,
)
from scipy.linalg import expm, expm_frechet

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.engines.native import library

pytestmark = pytest.mark.skipif(not library.is_built(), reason="needs the native engine")


def both_modes(f, x):
    """The gradient by reverse and by forward mode, with no loop of XLA's in the program."""
    lowered = jax.jit(lambda x: (jax.grad(f)(x), jax.jacfwd(f)(x))).lower(x)
    assert lowered.as_text().count(f"@{library.DERIVATIVE_TARGET}") >= 2
    assert "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(x)


def assert_matches_differences(f, x, atol=1e-7):
    """`f(x, tol)` is differentiated at the default `tol`."""
    x = np.array(x, float)

    def difference(step):
        return (f(x + step, 1e-11) - f(x - step, 1e-11)) / (2 * step.max())

    expected = [(4 * difference(e) - difference(2 * e)) / 3 for e in 3e-4 * np.eye(len(x))]
    for found in both_modes(lambda x: f(x, None), x):
        assert_allclose(found, expected, atol=atol * max(1, np.abs(expected).max()))


def score(result):
    """A number that depends on every saved state and observable."""
    leaves = jax.tree.leaves((result.states, result.final, result.expect))
    leaves = [x if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in leaves]
    rng = np.random.default_rng(0)
    weights = [np.exp(7j * rng.random(x.shape)) / np.sqrt(x.size) for x in leaves]
    return sum((w * x).real.sum() for w, x in zip(weights, leaves, strict=True))


def ladder(n):
    return qd.exact_cut(qd.destroy(n))


@pytest.mark.parametrize(("n", "loss"), [(2, 0), (5, 0.3), (70, 0), (70, 0.1)])
def test_kets_by_every_kind_of_input(n, loss):
    a, rng = ladder(n), np.random.default_rng(n)
    kets = np.stack([random_ket(rng, n) for _ in range(3)], 1)
    number = qd.asoperator(np.diag(np.arange(n) / n))

    def f(x, tol):
        drive = s.DRAG(x[0] + 1j * x[1], x[2], 0.6, x[3]) * s.Phasor(1, x[4])
        H = x[5] * number + qd.plus_hc((drive + s.Piecewise([x[6], 1.7], [x[7]])) * a / n**0.5)
        H = H - 1j * loss * number if loss else H
        seen = {"a": x[8] * a, "n": s.Cosine(1, x[4]) * number}
        start = kets[:, :2] + x[9] * kets[:, 1:]
        return score(qd.sesolve(H, start, [x[10], x[11], 3], observables=seen, tol=tol))

    assert_matches_differences(f, [1, 0.5, 1.4, 0.2, 2, 3, 0.8, 0.7, 1.1, 0.3, 0.1, 1.2])


@pytest.mark.medium
@pytest.mark.parametrize("n", [2, 5, 21])
def test_density_matrices_by_every_kind_of_input(n):
    a, rng = ladder(n) / n**0.5, np.random.default_rng(n)
    rho, other = random_matrix(rng, n) / n, random_hermitian(rng, n) / n

    def f(x, tol):
        H = x[0] * a.dag() @ a + qd.plus_hc(s.Sech(x[1] + 0.4j, x[2], x[3]) * a)
        jumps = [a + (x[4] + 1j * x[0]) * a.dag(), x[5] * a.dag() @ a]
        rates = [s.FlatTop(x[6], x[7], 2.0, 0.3), x[8]]
        options = {"rates": rates, "observables": {"a": x[5] * a}, "tol": tol}
        return score(qd.mesolve(H, rho + x[9] * other, [0, 1, x[10]], jumps, **options))

    assert_matches_differences(f, [1, 1.5, 1.2, 0.5, 0.3, 0.8, 0.9, 0.4, 0.2, 0.1, 2.5])


@pytest.mark.medium
@pytest.mark.parametrize(("sites", "times"), [(11, [0, 12]), (11, [0, 0.01, 1, 7])])
@pytest.mark.parametrize("is_smooth", [False, True])
def test_a_chain_by_its_couplings_and_its_sites_matrices(sites, times, is_smooth):
    at = functools.partial(qd.embed, dims=[2] * sites)
    start = random_ket(np.random.default_rng(0), 2**sites)

    def f(x, tol):
        tilted = qd.sigmax() + x[0] * qd.sigmay()
        H = x[1] * sum(at(qd.sigmaz(), i) @ at(qd.sigmaz(), i + 1) for i in range(sites - 1))
        H += sum(at(tilted, i) @ at(tilted, i + 1) for i in range(sites - 1))
        pulse = s.Gaussian(x[2], 0.5, 0.4) if is_smooth else s.Piecewise([0.5, 50], [x[2]])
        H += pulse * sum(at(qd.sigmax(), i) for i in range(sites))
        return score(qd.sesolve(H, start, np.array(times) / (1 + 5 * is_smooth), tol=tol))

    assert_matches_differences(f, [0.3, 0.8, 0.5], atol=1e-6)


@pytest.mark.medium
@pytest.mark.parametrize("n", [4, 60])
@pytest.mark.parametrize("end", [0.3, 40.0, 1e5])
def test_by_every_element_of_a_matrix(n, end):
    rng = np.random.default_rng(n)
    H, ket, bra = random_hermitian(rng, n) / n**0.5, random_ket(rng, n), random_ket(rng, n)

    def f(H):
        operator = qd.asoperator(H, hermitian=True)
        return (bra @ qd.sesolve(operator, ket, [0, end / 3, end]).final).real

    change = random_hermitian(rng, n) / n
    exact = (bra @ expm_frechet(-1j * end * H, -1j * end * change)[1] @ ket).real
    forward, gradient = jax.jit(lambda H: (jax.jvp(f, (H,), (change,))[1], jax.grad(f)(H)))(H)
    assert_allclose([forward, (gradient * change).sum().real], exact, atol=1e-8 * end)


@pytest.mark.medium
def test_a_stiff_decay_under_a_smooth_drive():
    a = lowering(3)

    def f(x, tol):
        H = s.Gaussian(x[0], x[1], 1.0) * (a + a.T) + x[2] * qd.asoperator(np.diag([0, 1.0, 0]))
        jumps, rates = [np.diag([0, 1.0], 1), a], [1e6 * x[3], s.Cosine(0.1, 1.0) + x[4]]
        return score(qd.mesolve(H, [1, 0, 0], [0, 2, 6], jumps, rates=rates, tol=None))

    assert_matches_differences(f, [1.5, 3, 0.4, 1, 0.2], atol=1e-5)


def test_a_slow_decay_over_a_very_long_time():
    H, down = 5 * Z + X, lowering(2)

    def excited(rate):
        return (
            qd.mesolve(H, [0, 1], [0, 1e6], [down], rates=[1e-6 * rate], tol=1e-6).final[1, 1].real
        )

    change = lindbladian(0 * H, [down])
    exact = expm_frechet(1e6 * lindbladian(H, []) + change, change)[1][3, 3].real
    assert_allclose(both_modes(excited, 1.0), exact, atol=1e-6)


@pytest.mark.parametrize("loss", [0, 0.01j])
def test_more_steps_than_checkpoints(loss):
    values, edges = np.random.default_rng(0).normal(size=1500), np.linspace(0, 30, 1501)

    def f(values):
        H = s.Piecewise(edges, values) * X + qd.sigmaz()
        return qd.sesolve(H - loss * np.diag([0, 1]) if loss else H, [1, 0], [0, 30]).final[1].real

    exponents = [-0.02j * (x * X + Z - loss * np.diag([0, 1])) for x in values]
    kets, bra, exact = [np.array([1, 0])], np.array([0, 1]), []
    for exponent in exponents:
        kets.append(expm(exponent) @ kets[-1])
    for exponent, ket in zip(exponents[::-1], kets[-2::-1], strict=True):
        step, change = expm_frechet(exponent, -0.02j * X)
        exact.append((bra @ change @ ket).real)
        bra = bra @ step
    assert_allclose(jax.grad(f)(values), exact[::-1], atol=1e-9)


@pytest.mark.parametrize("n", [4, 20])
def test_a_faint_moment_by_a_weak_pulse(n):
    a = qd.destroy(n)

    def pairs(x):
        H = x[1] * a.dag() @ a + s.Gaussian(x[0], 8.0, 1.0) * (a + a.dag())
        rho = qd.mesolve(H, np.eye(n)[0], [0, 16], [0.5 * a]).final
        return jnp.log(2 * rho[2, 2].real)

    # The state is coherent, with |α|² proportional to drive² exp(-detuning²).
    for found in both_modes(pairs, np.array([1e-7, 0.6])):
        assert_allclose(found, [4e7, -4 * 0.6], rtol=1e-6)


@pytest.mark.parametrize("tol", [1e-4, 1e-8, 1e-12])
def test_the_quadrature_of_a_large_system_meets_tol_for_fast_states(tol):
    # Every frequency of the spectrum is in both the state and the adjoint state.
    n, rng = 120, np.random.default_rng(0)
    energies, ket, bra = np.linspace(-30, 30, n), random_ket(rng, n), random_ket(rng, n)
    V = qd.asoperator(np.eye(n)[::-1], hermitian=True)

    def overlap(x, loss):
        H = qd.asoperator(np.diag(energies - 1j * loss)) + s.Cosine(x[0], 50.0) * V
        return (bra @ qd.sesolve(H, ket, [0, 2], tol=tol).final).real

    # By first-order perturbation theory, at zero drive.
    gaps = 2 * energies + np.array([[50], [-50]])
    integrals = (np.expm1(2j * gaps) / (2j * gaps)).sum(0)
    for loss in (0, 0.2):
        exact = (-1j * bra * np.exp(-2j * energies - 2 * loss) * integrals @ ket[::-1]).real
        for found in both_modes(functools.partial(overlap, loss=loss), np.zeros(1)):
            assert_allclose(found, exact, atol=0.1 * tol, rtol=0)


def test_an_operator_of_zero_under_a_signal():
    def f(x):
        H = s.Gaussian(1.0, 50.0, 0.1) * s.Cosine(1.0, 20.0) * (x * qd.sigmax())
        return qd.sesolve(H, [1, 0], [0, 100]).final[1].imag

    area = 0.1 * np.sqrt(2 * np.pi) * np.exp(-2) * np.cos(1000)
    assert_allclose(both_modes(f, 0.0), -area, atol=1e-9)


@pytest.mark.parametrize("height", [0.0, 0.7])
def test_every_operation_of_a_function(height):
    def shape(t, x):
        u = x * t / 4 + 0.1
        parts = [jnp.sqrt(u), jnp.expm1(u), jnp.log(u), jnp.log1p(u), jnp.sinh(u), jnp.cosh(u)]
        parts += [
            jnp.tanh(u),
            jax.lax.logistic(u),
            jax.lax.erf(u),
            jax.lax.erfc(2 * u),
            u**-3 / 1e3,
        ]
        parts += [jnp.arctan(u), jnp.arcsin(u), jnp.arcsinh(u), u**x, abs(u - 0.3), 1 / (1 + u**6)]
        parts += [jnp.clip(u, 0.2, 0.4), jnp.mod(t, x) / 5, abs(u + 1j), jnp.sin(u) * jnp.cos(x)]
        return sum(parts) + jnp.where(t > x, jnp.sqrt(abs(t - x) + 1), 0)

    def f(x, tol):
        drive = s.Function(lambda t: x[0] * shape(t, x[1]) / 10)
        return qd.sesolve(drive * X + Z, [1, 0], [0, 2], tol=tol).final[1].real

    assert_matches_differences(f, [height, 0.9], atol=3e-8)


def test_the_square_of_a_complex_amplitude_of_zero():
    def f(x):
        shift = s.Function(lambda t: abs((x + 2j * x) * t) ** 2 + x)
        return qd.sesolve(shift * X, [1, 0], [0, 2]).final[1].imag

    assert_allclose(both_modes(f, 0.0), -2, atol=1e-8)


def test_a_members_gradient_does_not_depend_on_its_batch():
    def f(x):
        H = x * qd.number(3) + s.Gaussian(x, 2.0, 0.5) * (lowering(3) + lowering(3).T)
        return qd.sesolve(H, [1, 0, 0], [0, 1, 4]).final[1].real

    points = np.geomspace(1e-3, 300, 11)
    for mode in (jax.grad, jax.jacfwd):
        slopes = jax.jit(jax.vmap(mode(f)))
        assert np.array_equal(slopes(points), slopes(points[::-1])[::-1])


@pytest.mark.medium
def test_a_derivative_can_be_transposed_back_and_lowered_for_a_gpu():
    def f(x):
        return qd.sesolve(x * qd.sigmax(), [1, 0], [0, 2]).final.real

    pull_back = jax.vjp(f, 0.3)[1]
    (tangent,) = jax.linear_transpose(lambda c: pull_back(c)[0], np.ones(2))(1.0)
    assert_allclose(tangent, [-2 * np.sin(0.6), 0], atol=1e-9)

    traced = jax.jit(jax.jacrev(f)).trace(0.3)
    assert library.TARGET not in traced.lower(lowering_platforms=("cuda",)).as_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "is_built", lambda: False)
        without_the_engine = jax.jit(jax.extend.core.jaxpr_as_fun(traced.jaxpr)).lower(0.3)
    assert library.TARGET not in without_the_engine.as_text()
    assert_allclose(without_the_engine.compile()(0.3)[0], tangent, atol=1e-8)


def test_a_channel_whose_columns_share_their_squaring():
    rng = np.random.default_rng(0)
    H, L, weights = random_hermitian(rng, 5), lowering(5), random_matrix(rng, 25)

    def f(x):
        drive = s.Piecewise([0, 1e4], [x[0]]) * H
        channel = qd.propagator(drive, [0, 3000], [qd.exact_cut(L)], rates=[x[1] / 3000]).final
        return (weights * channel).real.sum()

    changes = 3000 * lindbladian(H, []), lindbladian(0 * H, [L])
    exact = [(weights * expm_frechet(sum(changes), x)[1]).real.sum() for x in changes]
    for found in both_modes(f, np.ones(2)):
        assert_allclose(found, exact, rtol=1e-8)


def area_under(signal, times):
    return jnp.arcsin(-qd.sesolve(signal * X, [1, 0], times).final[1].imag)


def test_switches_near_zero_are_found_from_a_distant_start():
    def area(width):
        return area_under(s.Function(lambda t: jnp.where(abs(t) < width, 1.0, 0)), [-1000, 1000])

    for mode in (jax.grad, jax.jacfwd):
        assert_allclose(jax.vmap(mode(area))(np.geomspace(1e-3, 0.5, 40)), 2, atol=1e-7)


@pytest.mark.medium
def test_a_flat_top_with_the_sharpest_of_ramps():
    def area(x):
        return area_under(s.FlatTop(0.5, *x), [0, 2])

    ramps = np.array([0, 1e-14, 1e-12, 1e-6, 0.1])
    points = np.stack([np.full(5, 0.3), np.full(5, 1.2), ramps], 1)
    for mode in (jax.grad, jax.jacfwd):
        slopes = jax.vmap(mode(area))(points)
        assert_allclose(slopes, np.tile([-0.5, 0.5, -0.5], (5, 1)), atol=1e-7)


@pytest.mark.medium
def test_a_sharp_edge_that_stays_put_leaves_other_derivatives_alone():
    def area(height, width):
        edge = s.Function(lambda t: height / (1 + jnp.exp((0.7 - t) / width)))
        return area_under(edge, [0, 2])

    for mode in (jax.grad, jax.jacfwd):
        slopes = jax.vmap(mode(area), (None, 0))(0.4, np.array([1e-9, 1e-14, 1e-30]))
        assert_allclose(slopes, 1.3, atol=1e-8)


def test_an_envelope_that_overflows_on_its_way():
    def area(x):
        fermi = s.Function(lambda t: 0.3 / (1 + jnp.exp((t - x[0]) / 1e-3)))
        return area_under(fermi + s.Function(lambda t: 1 / jnp.cosh((t - 1) / x[1])), [0, 2])

    for found in both_modes(area, np.array([0.7, 1e-3])):
        assert_allclose(found, [0.3, np.pi], atol=1e-7)
