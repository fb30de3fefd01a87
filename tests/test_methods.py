"""What every exported method must do. A new one is picked up from `qd.methods.__all__`."""

import inspect

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import finite_difference, integrate, largest_error, random_hermitian, random_ket

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.linalg import chebyshev

pytestmark = pytest.mark.xla

EXPORTED = [getattr(qd.methods, name) for name in qd.methods.__all__ if name != "Method"]
METHODS = [x for x in EXPORTED if issubclass(x, qd.methods.Method)]
METHOD_NAMES = {method.__name__ for method in METHODS}
FIXED_STEP = [method for method in METHODS if "dt" in inspect.signature(method).parameters]
QUBIT_PATHS = (qd.methods.Exponential, qd.methods.Magnus4, qd.methods.Magnus6, qd.methods.Taylor)


def system(method, n, smooth):
    rng = np.random.default_rng(n)
    if method.__name__.startswith("Split"):
        ring = qd.grid.Grid(x=(0, 2 * np.pi, 24), periodic="x", edge_limit=2)
        # A quartic term calls for other weights.
        static = qd.grid.hamiltonian(ring, np.cos, mass=4.0)
        static += 1e-4 * qd.grid.momentum(ring) ** 4 if n == 3 else 0
        driven, ket = qd.grid.potential(ring, np.sin), qd.grid.gaussian(ring, 2, 0.8)
    else:
        static, driven, ket = random_hermitian(rng, n), random_hermitian(rng, n), random_ket(rng, n)
    matrices = np.asarray(static), np.asarray(driven)

    def H(amplitude):
        shape = s.Cosine(1.0, 1.3, 0.4) if smooth else s.Piecewise([0, 1, 4], [1.0, -0.5])
        return static + (amplitude * shape) * driven

    def reference(amplitude):
        def matrix(t):
            shape = np.cos(1.3 * t + 0.4) if smooth else 1.0 if t < 1 else -0.5
            return matrices[0] + amplitude * shape * matrices[1]

        return integrate(matrix, ket, [0, 4], edges=[1])

    return H, ket, reference


@pytest.mark.medium
@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("method", FIXED_STEP)
def test_order_of_convergence(method, n):
    H, ket, reference = system(method, n, smooth=True)
    errors = []
    for dt in (0.2, 0.1, 0.05) if method is qd.methods.Split4 else (0.4, 0.2, 0.1):
        result = qd.sesolve(H(1.0), ket, [0, 4], method=method(dt=dt), tol=10)
        errors.append(largest_error(result.states, reference(1.0)))
        assert result.stats["steps"] == round(4 / dt)
        loosest = 2000 if method.__name__.startswith("Split") else 30
        assert errors[-1] <= result.error <= loosest * errors[-1]
    assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), method.order, atol=0.15)


def test_order_of_the_fit_that_taylor_rests_on():
    degree, s_values = qd.methods.Taylor.order - 1, np.linspace(0, 1, 101)

    def misfit(h):
        polynomial, estimate, *_ = chebyshev.fit(
            np.exp(h * (chebyshev.nodes(degree) - 0.5))[:, None]
        )
        error = np.abs(
            np.polyval(polynomial[::-1, 0], s_values) - np.exp(h * (s_values - 0.5))
        ).max()
        assert error <= 1.1 * estimate[0]
        return error

    assert_allclose(np.log2(misfit(3.0) / misfit(1.5)), qd.methods.Taylor.order, atol=0.25)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("method", "n"), [(m, 3) for m in METHODS] + [(m, 2) for m in METHODS if m in QUBIT_PATHS]
)
def test_batches_norms_and_derivatives(method, n):
    steady = method.order is None or method is qd.methods.SplitOrChebyshev
    H, ket, reference = system(method, n, smooth=not steady)

    def solve(amplitude):
        result = qd.sesolve(H(amplitude), ket, [0, 4], method=method(), tol=1e-9)
        return result.final[0].real, result

    amplitudes = np.array([0.0, 0.7, 6.0])
    slopes, results = jax.jit(jax.vmap(jax.grad(solve, has_aux=True)))(amplitudes)
    assert results.ok.all() and results.stats["method"] == method.__name__
    assert_allclose(np.linalg.norm(results.final, axis=1), 1, atol=1e-9)
    for i, amplitude in enumerate(amplitudes):
        assert largest_error(results.states[i], reference(amplitude)) <= results.error[i] + 2e-12
        expected = finite_difference(lambda a: reference(a)[-1, 0].real, amplitude)
        assert abs(slopes[i] - expected) < 2e-9


def test_the_default_follows_the_structure():
    def chosen(H):
        return jax.eval_shape(lambda: qd.propagator(H, [0, 1])).stats["method"]

    pulse = s.Gaussian(1, 0, 1)
    assert chosen(qd.number(3)) == chosen(s.Piecewise([0, 1], [2]) * qd.sigmax()) == "Exponential"
    assert chosen(pulse * qd.sigmax()) == "Magnus6"
    assert chosen(pulse * qd.sigmap()) == chosen(pulse * qd.number(3)) == "Taylor"
    with pytest.raises(ValueError, match="piecewise-constant"):
        qd.propagator(pulse * qd.sigmax(), [0, 1], method=qd.methods.Exponential())


@pytest.mark.medium
def test_a_fixed_step_that_could_miss_a_pulse_is_not_ok():
    H = s.Gaussian(30.0, 4.3, 0.01) * qd.sigmax()
    with pytest.warns(qd.AccuracyWarning, match="`dt`"):
        result = qd.sesolve(H, [1, 0], [0, 10], method=qd.methods.Magnus6(dt=5.0))
    assert result.error >= 2
