"""Derivatives of chains against those of `sesolve`, above all where singular values are awkward."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import (
    X,
    Y,
    Z,
    all_up,
    fermion_entropy,
    ising,
    lowest_energy,
    majoranas,
    neighbours,
    on_sites,
)
from numpy.testing import assert_allclose
from scipy.linalg import expm
from test_export import assert_exports

import quantumdyn as qd
from quantumdyn import mps
from quantumdyn import signals as s
from quantumdyn.mps import gauge
from quantumdyn.mps.chain import resized


def losses(sites, max_bond, tol):
    """One loss by both solvers, with every kind of parameter and of output."""
    target = [np.array([np.cos(i + 1), np.sin(i + 1) * np.exp(1j * i)]) for i in range(sites)]
    seen = {"y": on_sites(Y, sites)[1], "xy": on_sites(X, sites)[1] @ on_sites(Y, sites)[3]}

    def problem(p):
        coupling, drive, edge, end, tilt = p
        H = ising(sites, coupling) + 0.5 * (neighbours(X, sites) + neighbours(Y, sites))
        H += s.Cosine(drive, 2.0) * s.Piecewise(jnp.array([0, edge]), [1]) * on_sites(X, sites)[2]
        kets = [jnp.array([jnp.cos(tilt), jnp.sin(tilt)])] * sites
        return H, kets, jnp.array([0, 0.3, end])

    def total(result, amplitudes):
        return (result.expect["y"] + result.expect["xy"]).sum() + 10 * amplitudes.real.sum()

    def by_mps(p):
        H, kets, times = problem(p)
        options = {"max_bond": max_bond, "tol": tol, "observables": seen}
        result = mps.evolve(H, mps.product_state(kets), times, **options)
        return total(
            result, jnp.array([mps.overlap(mps.product_state(target), x) for x in result.states])
        )

    def by_kets(p):
        H, kets, times = problem(p)
        result = qd.sesolve(H, qd.tensor(*kets), times, observables=seen, tol=1e-9)
        return total(result, result.states @ qd.tensor(*target).conj())

    return by_mps, by_kets


# At the second the state stands still, with one singular value. At the third they come in pairs.
POINTS = np.array([[0.8, 0.7, 0.5, 1.0, 0.4], [0, 0, 0.5, 1.0, 0], [0, 0, 0.3, 1.0, np.pi / 4]])


@pytest.mark.medium
@pytest.mark.parametrize(
    ("sites", "max_bond", "tol", "within"),
    [(6, 8, 1e-8, 2e-7), pytest.param(14, 32, 1e-5, 1e-5, marks=pytest.mark.slow)],
)
def test_values_and_gradients_match_sesolve(sites, max_bond, tol, within):
    ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in losses(sites, max_bond, tol))
    for point in POINTS:
        assert_allclose(np.hstack(ours(point)), np.hstack(theirs(point)), atol=within)


@pytest.mark.slow
def test_forward_mode_and_batches_agree_with_reverse_mode():
    loss = losses(5, 4, 1e-5)[0]
    forward, reverse = (jax.vmap(d(loss))(POINTS) for d in (jax.jacfwd, jax.jacrev))
    assert_allclose(forward, reverse, atol=1e-7)


@pytest.mark.slow
def test_gradients_of_a_truncated_long_chain_and_of_its_entropy():
    def outputs(field):
        seen = {"z": mps.Local(Z), "S": mps.Entropy()}
        H, options = ising(30, 1.0, field), {"observables": seen, "save_states": False}
        result = mps.evolve(H, all_up(30), [0, 1.5], max_bond=12, **options)
        return jnp.array([result.expect["z"][-1, 15], mps.entropy(result.final)[14]])

    def exact(field):
        covariance = majoranas(30, 1.5, 1.0, field)
        return np.array([covariance[30, 31], fermion_entropy(covariance, 15)])

    slopes = (exact(0.9001) - exact(0.8999)) / 2e-4
    assert_allclose(jax.jit(jax.jacrev(outputs))(0.9), slopes, atol=2e-4)


@pytest.mark.slow
def test_a_pulse_that_starts_at_zero_is_optimised():
    ghz = mps.from_ket(np.array([1, 0, 0, 0, 0, 0, 1j, 0]) / np.sqrt(2), [2] * 3)

    def loss(strengths):
        H = s.Piecewise([0, 0.5, 1], strengths) * (on_sites(X, 3)[0] @ on_sites(X, 3)[1])
        return 1 - abs(mps.overlap(ghz, mps.evolve(H, all_up(3), [0, 1], max_bond=2).final)) ** 2

    found = qd.control.optimize(loss, np.zeros(2), target=1e-10)
    assert found.params.mean() == pytest.approx(-np.pi / 4, abs=1e-4)


@pytest.mark.medium
def test_a_tangent_is_handed_over_whatever_the_spare_basis_states():
    """As when rounding makes the backward pass choose other bases than the forward one did."""
    rng, sites, bond = np.random.default_rng(0), 7, 5

    def random(*shape):
        return rng.normal(size=(*shape, 2)) @ [1, 1j]

    def ket(tensors):
        return mps.MPS(tensors, (2,) * sites).to_ket()

    # The fourth basis state is as weak as a perturbed one, and nothing reaches the fifth.
    tensors, change = random(2, sites, bond, 2, bond)
    tensors[:, :3, :, 3] *= 1e-6
    tensors[:, :4, :, 4] = change[:, :4, :, 4] = 0
    tensors[0] /= np.linalg.norm(ket(tensors))
    fixed = gauge.canonical(resized(tensors[:, :4, :, :4], bond)).tensors
    handed = jax.jvp(lambda x: ket(gauge.with_tangent_of(fixed, x)), [tensors], [change])
    for own, wanted in zip(handed, jax.jvp(ket, [tensors], [change]), strict=True):
        assert np.linalg.norm(own - wanted) < 1e-7 * np.linalg.norm(wanted)


@pytest.mark.medium
@pytest.mark.parametrize("sites", [4, 12])
def test_a_traced_matrix_is_measured_beyond_neighbours(sites):
    state = mps.product_state([[np.cos(0.3 + i), np.sin(0.3 + i)] for i in range(sites)])
    near, far = np.kron(np.array(X), np.eye(4)), np.kron(np.kron(np.array(Z), np.eye(2)), Z)

    def value(p):
        A = qd.asoperator(near + p * far, dims=[2] * 3)
        return mps.expect(qd.tensor(A, *[qd.eye(2)] * (sites - 3)), state).real

    slope = np.cos(0.6) * np.cos(4.6)
    assert_allclose(jax.value_and_grad(value)(0.5), [np.sin(0.6) + 0.5 * slope, slope])
    assert_allclose(jax.grad(value)(0.0), slope)


@pytest.mark.medium
def test_the_response_of_a_ground_state_to_a_distant_term():
    far, ket = on_sites(X, 4)[0] @ on_sites(X, 4)[2], np.linalg.eigh(ising(4).to_dense())[1][:, 0]
    slope = jax.grad(lambda p: mps.ground_state(ising(4) + p * far, all_up(4), max_bond=4).energy)
    assert slope(0.0) == pytest.approx(float(qd.expect(far, ket)), abs=1e-3)


@pytest.mark.medium
def test_tensors_in_any_gauge_have_a_derivative():
    parts, change = np.random.default_rng(0).normal(size=(2, 4, 2, 2, 2))

    def ket(p):
        return mps.MPS(parts + p * change, [2] * 4).to_ket()

    def by_kets(p):
        unit = ket(p) / jnp.linalg.norm(ket(p))
        return qd.entropy(qd.ptrace(unit, [0, 1], [2] * 4))

    slope = jax.grad(lambda p: mps.entropy(mps.MPS(parts + p * change, [2] * 4))[1])(0.0)
    assert slope == pytest.approx(float(by_kets(1e-5) - by_kets(-1e-5)) / 2e-5, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "within"), [("single", 1e-4), ("double", 1e-6)])
def test_a_batch_of_gradients_by_a_start_in_any_gauge_matches_scipy(precision, within):
    parts, change = np.random.default_rng(0).normal(size=(2, 5, 2, 2, 2)) / 1.5
    H, far = ising(5), on_sites(Z, 5)[0] @ on_sites(Z, 5)[3]

    def exact(p):
        tensors = parts + p * change
        rows = (tensors[range(5), :, levels] for levels in np.ndindex(*[2] * 5))
        ket = expm(-0.4j * np.array(H)) @ [reduce(np.matmul, own)[0, 0] for own in rows]
        return (1 + p) * np.vdot(ket, np.array(far) @ ket).real

    def value(p):
        start, seen = mps.MPS(parts + p * change, [2] * 5), {"far": (1 + p) * far}
        return mps.evolve(H, start, [0, 0.4], max_bond=4, observables=seen).expect["far"][-1].real

    points = np.array([0, 0.2])
    wanted = [(exact(p), (exact(p + 1e-5) - exact(p - 1e-5)) / 2e-5) for p in points]
    with qd.precision(precision):
        found = jax.jit(jax.vmap(jax.value_and_grad(value)))(points)
    assert_allclose(np.transpose(found), wanted, atol=within)


@pytest.mark.medium
def test_derivatives_that_would_be_wrong_are_refused():
    def z(field):
        return mps.expect(
            mps.Local(Z), mps.evolve(ising(3, 1, field), all_up(3), [0, 1], max_bond=2).final
        )[0]

    with pytest.raises(ValueError, match="first derivatives only"):
        jax.make_jaxpr(jax.hessian(z))(1.0)
    with pytest.raises(ValueError, match="`from_ket` has no derivative"):
        jax.grad(lambda x: mps.from_ket(x * jnp.ones(4), [2, 2]).tensors.real.sum())(1.0)

    def lowest(field):
        return mps.ground_state(ising(4, 1.0, field), all_up(4), max_bond=4, tol=1e-7)

    with pytest.raises(ValueError, match="only the `energy`"):
        jax.make_jaxpr(jax.grad(lambda field: mps.entropy(lowest(field).state)[1]))(1.5)
    slope = (lowest_energy(4, 1.0, 1.5001) - lowest_energy(4, 1.0, 1.4999)) / 2e-4
    assert jax.grad(lambda field: lowest(field).energy)(1.5) == pytest.approx(slope, abs=1e-6)


@pytest.mark.medium
def test_chains_export_in_full_precision(single):
    def value(x):
        H, seen = ising(12, x) + s.Cosine(x, 1) * on_sites(X, 12)[0], {"zz": mps.Correlations(Z)}
        start = mps.ground_state(ising(12), all_up(12), max_bond=4).state
        return mps.evolve(H, start, [0, 1], max_bond=4, observables=seen).expect["zz"].sum()

    assert_exports(value)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_derivative_that_needs_a_larger_bond_than_the_state_is_nan(mode):
    """Free spins fit a bond of 1, and so does their derivative by a field but not by a coupling."""
    x, y = on_sites(X, 3), on_sites(Y, 3)

    def slope(term, A):
        def value(p):
            H = 0.5 * sum(on_sites(Z, 3)) + p * term
            result = mps.evolve(H, all_up(3), [0, 1], max_bond=1, observables={"A": A})
            return result.expect["A"][-1].real, result.ok

        found, ok = jax.jit(mode(value, has_aux=True))(0.0)
        assert ok
        return found

    assert np.isnan(slope(x[0] @ x[1], x[0] @ y[1]))
    assert slope(x[0], y[0]) == pytest.approx(-2 * np.sin(1), abs=1e-4)


def free_spins_gradients(weak):
    """By a strong field, a drive and a `weak` term at zero: at a bond of 1, and exactly."""
    x, y, z = (on_sites(A, 3) for A in (X, Y, Z))
    seen = {"A": x[1] @ y[2] + y[0] + y[2]}

    def problem(p):
        return p[0] * sum(z) + s.Cosine(p[1], 1.0) * x[0] + weak(p[2], x, y, z)

    def by_mps(p):
        result = mps.evolve(problem(p), all_up(3), [0, 1], max_bond=1, observables=seen)
        return result.expect["A"][-1].real, result.ok

    def by_kets(p):
        return qd.sesolve(problem(p), np.eye(8)[0], [0, 1], observables=seen).expect["A"][-1].real

    point = np.array([5, 0.5, 0])
    found, ok = jax.jit(jax.grad(by_mps, has_aux=True))(point)
    assert ok
    return found, jax.grad(by_kets)(point)


@pytest.mark.medium
@pytest.mark.parametrize(
    "weak",
    [
        lambda p, x, y, z: p * (1e-4 * x[1] @ x[2]) + (1 + p) * (z[1] @ z[2]),
        pytest.param(
            lambda p, x, y, z: s.Cosine(p, 1.0) * (1e-4 * x[1] @ x[2]), marks=pytest.mark.slow
        ),
    ],
)
def test_strong_parameters_do_not_hide_a_weak_one_that_needs_a_larger_bond(weak):
    found, exact = free_spins_gradients(weak)
    assert abs(exact[2]) > 1e-6 and np.isnan(found[2])


@pytest.mark.slow
def test_a_weak_field_and_a_coupling_with_no_effect_keep_their_gradients():
    def weak(p, x, y, z):
        hopping = x[1] @ x[2] + y[1] @ y[2]
        return (2 * p) * hopping + qd.plus_hc(s.Phasor(p, 1.0) * (1e-4 * (x[0] + 1j * y[0])))

    assert_allclose(*free_spins_gradients(weak), rtol=1e-3)
