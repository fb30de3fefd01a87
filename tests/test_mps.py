"""Matrix product states against `sesolve` and free fermions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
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
    random_chain,
)
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import mps
from quantumdyn import signals as s
from quantumdyn.mps.arguments import as_hamiltonian
from quantumdyn.mps.bonds import Bonds


def largest_error(result, H, ket):
    exact = qd.sesolve(H, ket, result.times, tol=1e-10).states
    return np.linalg.norm(result.states.to_ket() - exact, axis=1).max()


def random_ket(rng, size):
    return rng.normal(size=size) + 1j * rng.normal(size=size)


@pytest.mark.medium
def test_a_ket_comes_back_and_is_measured_as_it_stands():
    rng, dims = np.random.default_rng(0), (2, 3, 2, 4)
    ket, other = random_ket(rng, 48), random_ket(rng, 48)
    state = mps.from_ket(ket, dims)
    assert_allclose(state.to_ket(), ket, atol=1e-13)
    assert_allclose(mps.overlap(mps.from_ket(other, dims), state), np.vdot(other, ket))
    A = (
        qd.embed(X, 0, dims) @ qd.embed(qd.destroy(4), 3, dims)
        + qd.embed(qd.number(3), 1, dims)
        + 2
    )
    assert_allclose(mps.expect(A, state), qd.expect(A, ket))
    unit = ket / np.linalg.norm(ket)
    entropies = [qd.entropy(qd.ptrace(unit, range(n), dims), base=2) for n in (1, 2, 3)]
    assert_allclose(mps.entropy(state, base=2), entropies)
    with pytest.warns(qd.AccuracyWarning, match="`max_bond` = 2 changes the ket"):
        mps.from_ket(ket, dims, max_bond=2)


def test_local_values_and_correlations():
    ket, a = random_ket(np.random.default_rng(1), 81), qd.destroy(3)
    state, each = mps.from_ket(ket, [3] * 4), on_sites(a, 4)
    pairs = np.array([[qd.expect(p.dag() @ q, ket) for q in each] for p in each])
    assert_allclose(mps.expect(mps.Correlations(a.dag(), a), state), pairs)
    assert_allclose(mps.expect(mps.Local(qd.tensor(a.dag(), a)), state), np.diag(pairs, 1))
    counts = mps.expect(mps.Local(qd.number(3)), state)
    assert counts.dtype == float and np.allclose(counts, np.diag(pairs))


def as_matrix(H, dims):
    bonds = Bonds.of(
        list(zip(*jax.tree.map(jnp.asarray, as_hamiltonian(H, dims)), strict=True)), dims
    )
    placed = [
        np.kron(np.kron(np.eye(2**i), h), np.eye(2 ** (len(dims) - 2 - i)))
        for i, h in enumerate(bonds.matrices[0])
    ]
    return sum(placed) + bonds.means.sum() * np.eye(2 ** len(dims))


@pytest.mark.medium
def test_every_way_to_write_a_chain_gives_the_same_bonds():
    dims, x, y, up = (2,) * 11, on_sites(X, 11), on_sites(Y, 11), on_sites(qd.sigmap(), 11)
    matrices = [np.eye(2)] * 4 + [np.array(X), np.array(Y)] + [np.eye(2)] * 5
    H = (x[0] + y[0]) @ (x[1] - 2 * y[1]) + qd.embed(qd.tensor(Z, Y), 9, dims) + 3
    H += qd.tensor(*matrices) + qd.plus_hc(1j * up[6] @ up[7].dag())
    H += qd.tensor(ising(10), qd.eye(2)) + qd.tensor(qd.embed(Z, 9, [2] * 10), X)
    assert_allclose(as_matrix(H, dims), np.array(H), atol=1e-13)
    theirs = qutip.Qobj(np.array(H), dims=[list(dims)] * 2)
    assert_allclose(as_matrix(theirs, dims), np.array(H), atol=1e-13)


@pytest.mark.parametrize("sites", [5, 40])
def test_a_term_beyond_neighbours_is_refused_by_its_sites(sites):
    z = on_sites(Z, sites)
    for term, named in [(z[0] @ z[-1], [0, sites - 1]), (z[1] @ z[2] @ z[3], [1, 2, 3])]:
        with pytest.raises(ValueError, match=rf"`H` has a term on sites \{named}"):
            mps.evolve(ising(sites) + 1e-6 * term, all_up(sites), [0, 1], max_bond=4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"psi0": np.ones(16)}, "`psi0` must come from"),
        ({"psi0": all_up(5)}, "`H` must have the state's dims"),
        ({"max_bond": 0}, "`max_bond`"),
        ({"order": 3}, "`order`"),
        ({"dt": -1}, "`dt`"),
        ({"observables": {"z": Z}}, "qd.mps.Local"),
        ({"observables": {"z": mps.Local(qd.number(3))}}, "one site of 2 levels"),
        ({"observables": {"echo": qd.Overlap(np.ones(16))}}, "overlap with one `MPS`"),
        ({"observables": {"S": mps.Entropy}}, "must be an operator"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = {"H": ising(4), "psi0": all_up(4), "times": [0, 1], "max_bond": 4}
    with pytest.raises(ValueError, match=cause):
        mps.evolve(**arguments | change)


@pytest.mark.medium
@pytest.mark.parametrize("order", [2, 4])
def test_driven_chains_of_unlike_sites_converge_at_their_order(order):
    dims = (2, 3, 4, 2, 3)
    H, state, ket = random_chain(np.random.default_rng(order), dims)
    H += qd.plus_hc(s.DRAG(1.0, 0.5, 0.4, 0.2) * qd.embed(qd.destroy(4), 2, dims))
    H += s.Piecewise([0.2, 0.6, 2], [1, -2]) * qd.embed(qd.tensor(X, qd.number(3)), 0, dims)
    errors = []
    for dt in (0.05, 0.025):
        result = mps.evolve(H, state, [0, 0, 0.4, 1], max_bond=99, order=order, dt=dt, tol=1)
        errors.append(largest_error(result, H, ket))
        assert errors[-1] < result.error < 30 * errors[-1]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


@pytest.mark.medium
def test_random_chains_are_within_their_error():
    rng = np.random.default_rng(5)
    for _ in range(8):
        (H, state, ket), unit = random_chain(rng, (2,) * 6), 10.0 ** rng.integers(-9, 10)
        H += s.Cosine(rng.uniform(0, 5), unit * rng.uniform(0, 30)) * on_sites(Y, 6)[2]
        tol = 10 ** rng.uniform(-9, -2)
        result = mps.evolve(unit * H, state, np.array([0, 0.7, 2]) / unit, max_bond=8, tol=tol)
        assert largest_error(result, unit * H, ket) < result.error < tol


@pytest.mark.medium
def test_no_pulse_is_stepped_over_and_a_hidden_jump_is_found():
    flips, seen = sum(on_sites(X, 3)) / 2, {"z": mps.Local(Z)}
    narrow = s.Gaussian(np.sqrt(2 * np.pi), 71.0, 0.5)
    step = s.Function(lambda t: jnp.where(t > 100 - np.pi, 1.0, 0.0), resolution=10.0)
    for pulse in (narrow, step):
        result = mps.evolve(pulse * flips, all_up(3), [0, 100], max_bond=1, observables=seen)
        assert abs(result.final.to_ket()[-1] - 1j) < result.error < 1e-4


@pytest.mark.medium
def test_any_gauge_is_a_start_and_so_is_a_truncated_result():
    H, parts = ising(6), np.random.default_rng(3).normal(size=(6, 3, 2, 3)) / 2
    cut = jax.jit(lambda: mps.evolve(H, all_up(6), [0, 1.5], max_bond=3).final)()
    for start in (mps.MPS(parts, [2] * 6), cut):
        result, ket = mps.evolve(H, start, [0, 0.3], max_bond=8), start.to_ket()
        assert largest_error(result, H, ket) < result.error * np.linalg.norm(ket)
        half = qd.ptrace(ket / np.linalg.norm(ket), range(3), [2] * 6)
        assert mps.entropy(start)[2] == pytest.approx(float(qd.entropy(half)), abs=1e-12)
    assert len(result.states) == 2
    with pytest.raises(ValueError, match=r"shape \(5, bond, 2, bond\)"):
        mps.MPS(parts, [2] * 5)
    with pytest.raises(ValueError, match=r"qd\.mps\.expect"):
        qd.control.state_infidelity(result, ket)
    with pytest.raises(qd.BadValueError, match="norm"):
        mps.evolve(H, mps.MPS(1e40 * parts, [2] * 6), [0, 0.3], max_bond=8)


@pytest.mark.medium
def test_an_energy_offset_on_unlike_sites_changes_nothing():
    dims = [3, 2, 3, 2]
    a = [qd.embed(qd.destroy(d), i, dims) for i, d in enumerate(dims)]
    H = sum(x.dag() @ x for x in a) + 0.3 * sum(qd.plus_hc(a[i] @ a[i + 1]) for i in range(3))
    start = mps.product_state([qd.basis(d, 0) for d in dims])
    plain, raised = (mps.ground_state(H + x, start, max_bond=6) for x in (1.0, 1000.0))
    assert raised.stats["steps"] == plain.stats["steps"]
    assert raised.energy - 1000 == pytest.approx(np.linalg.eigvalsh(H.to_dense())[0], abs=1e-7)


@pytest.mark.medium
def test_the_status_and_the_warning_say_when_max_bond_is_the_limit():
    H, ket = ising(10), qd.basis(2**10, 0)
    with pytest.warns(qd.AccuracyWarning, match="`max_bond` = 4: raise"):
        result = mps.evolve(H, all_up(10), [0, 1, 1.5], max_bond=4)
    assert result.status == qd.Status.BOND_LIMIT and not result.ok
    assert 1e-3 < largest_error(result, H, ket) < result.error
    assert_allclose(np.linalg.norm(result.states.to_ket(), axis=1), 1)
    wide = qd.sesolve(H, ket, [0, 1.5]).final
    with pytest.warns(qd.AccuracyWarning, match="`max_bond` = 4"):
        cut = mps.evolve(H, mps.from_ket(wide, [2] * 10), [0], max_bond=4)
    assert cut.error == pytest.approx(np.linalg.norm(cut.final.to_ket() - wide), rel=0.1)
    # In any other gauge the same Schmidt states are kept.
    tensors = np.array(mps.from_ket(wide, [2] * 10).tensors)
    tensors[4], tensors[5] = tensors[4, ..., ::-1].copy(), tensors[5, ::-1].copy()
    with pytest.warns(qd.AccuracyWarning, match="`max_bond` = 4"):
        same = mps.evolve(H, mps.MPS(tensors, [2] * 10), [0], max_bond=4)
    assert same.error == pytest.approx(cut.error)


@pytest.mark.medium
def test_each_point_of_a_sweep_has_its_own_status():
    def quench(coupling, far):
        H = ising(5, coupling) + far * on_sites(Z, 5)[0] @ on_sites(Z, 5)[2]
        return mps.evolve(H, all_up(5), [0, 1], max_bond=2, observables={"z": mps.Local(Z)})

    axes = {("coupling", "far"): ([0.01, 1.0, np.nan, 1j, 1.0, 1e9], [0, 0, 0, 0, 0.1, 0])}
    swept = qd.sweep(quench, axes)
    names = ["OK", "BOND_LIMIT", "BAD_OPERATOR", "NOT_HERMITIAN", "NOT_LOCAL", "STEP_LIMIT"]
    assert [qd.Status(code).name for code in swept.status] == names
    z = swept.to_xarray()["z"].isel(time=1).values
    assert_allclose(z[0], np.diag(majoranas(5, 1, 0.01), 1)[::2], atol=1e-5)
    assert np.isfinite(z[1]).all() and np.isnan(z[2:]).all()
    with pytest.raises(qd.BadValueError, match="beyond two neighbouring"):
        swept.check()


@pytest.mark.medium
def test_the_points_of_a_batch_grow_their_own_bonds():
    def run(end):
        return mps.evolve(ising(10, 1.0), all_up(10), [0, end], max_bond=32, tol=1e-4)

    ends = jnp.array([0.1, 1.0, 3.0])
    batch = jax.jit(jax.vmap(run))(ends)
    assert list(batch.stats["bond"]) == [8, 16, 32]
    for end, error, ket in zip(ends, batch.error, batch.final.to_ket(), strict=True):
        exact = qd.sesolve(ising(10, 1.0), all_up(10).to_ket(), [0, end], tol=1e-10).final
        assert np.linalg.norm(ket - exact) < error < 1e-4


@pytest.mark.medium
def test_new_numbers_compile_nothing_and_the_program_does_not_grow_with_length(compilations):
    def quench(sites, field):
        return mps.evolve(ising(sites, 1.0, field), all_up(sites), [0, 0.1], max_bond=4)

    texts = [str(jax.make_jaxpr(lambda n=n: quench(n, 0.5))()) for n in (20, 200)]
    assert texts[1].count("\n") < 1.1 * texts[0].count("\n")
    assert quench(20, 0.5).ok
    compilations.clear()
    assert quench(20, 0.7).ok and not compilations


@pytest.mark.slow
def test_two_evolutions_in_one_program_do_not_wait_for_each_other():
    def both(field):
        runs = (
            mps.evolve(ising(24, 1, g), all_up(24), [0, 1], max_bond=48, tol=0.1)
            for g in (field, 2)
        )
        return mps.overlap(*(result.final for result in runs))

    assert_allclose(abs(jax.jit(jax.vmap(both))(np.array([2.0, 2.0]))), 1)


@pytest.mark.medium
def test_single_precision_knows_its_error():
    H, state, ket = random_chain(np.random.default_rng(3), (2,) * 6)
    with qd.precision("single"):
        result = jax.device_get(mps.evolve(H, state, [0, 1, 3], max_bond=8, tol=2e-3))
        with pytest.warns(qd.AccuracyWarning, match="single precision"):
            mps.evolve(H, state, [0, 1, 3], max_bond=8, tol=1e-7)
    assert result.final.tensors.dtype == np.complex64
    assert largest_error(result, H, ket) < result.error < 2e-3


@pytest.mark.slow
def test_fourteen_driven_sites_match_sesolve():
    H = ising(14) + 0.3 * neighbours(Z, 14) + s.Gaussian(1.0, 0.6, 0.3) * sum(on_sites(Y, 14))
    seen = {"far": on_sites(X, 14)[2] @ on_sites(Y, 14)[9], "H": H}
    result = mps.evolve(H, all_up(14), [0, 0.5, 1.2], max_bond=64, tol=1e-6, observables=seen)
    exact = qd.sesolve(H, qd.basis(2**14, 0), result.times, observables=seen)
    assert largest_error(result, H, qd.basis(2**14, 0)) < result.error < 1e-6
    for name in seen:
        assert_allclose(result.expect[name], exact.expect[name], atol=1e-6)


@pytest.mark.slow
def test_a_hundred_sites_follow_free_fermions():
    seen = {"z": mps.Local(Z), "xx": mps.Local(qd.tensor(X, X)), "S": mps.Entropy()}
    seen["echo"] = qd.Overlap(all_up(100))
    result = mps.evolve(ising(100), all_up(100), [0, 0.75, 1.5], max_bond=32, observables=seen)
    for i, t in enumerate(result.times):
        exact = majoranas(100, float(t))
        assert_allclose(result.expect["z"][i], np.diag(exact, 1)[::2], atol=1e-5)
        assert_allclose(result.expect["xx"][i], np.diag(exact, 1)[1::2], atol=1e-5)
        assert result.expect["S"][i, 49] == pytest.approx(fermion_entropy(exact, 50), abs=1e-5)
        echo = np.sqrt(abs(np.linalg.det((exact + majoranas(100, 0)) / 2)))
        assert abs(result.expect["echo"][i]) ** 2 == pytest.approx(echo, rel=1e-3)
    zz = mps.expect(mps.Correlations(Z), result.final)
    g = exact[80:82, 86:88]
    assert zz[40, 43] == pytest.approx(exact[80, 81] * exact[86, 87] - np.linalg.det(g), abs=1e-5)


@pytest.mark.medium
def test_imaginary_time_finds_the_ground_state_and_its_residual():
    H = ising(12, 1.0, 1.5)
    found = mps.ground_state(H, all_up(12), max_bond=16, tol=1e-5)
    assert found.energy == pytest.approx(lowest_energy(12, 1.0, 1.5), abs=1e-9)
    ket = found.state.to_ket()
    assert found.residual / 100 < np.linalg.norm(H @ ket - found.energy * ket) < found.residual
    with pytest.warns(qd.AccuracyWarning, match="`max_bond` = 2"):
        narrow = mps.ground_state(H, all_up(12), max_bond=2)
    assert 0 < narrow.energy - found.energy < 0.02
