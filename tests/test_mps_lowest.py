"""`mps.ground_state` from starts that imaginary time alone would never leave."""

import jax
import numpy as np
import pytest
from chains import X, Y, Z, all_up, ising, neighbours, on_sites

import quantumdyn as qd
from quantumdyn import mps

N = qd.number(2)
SITES = 6
FLIPS = np.array([i.bit_count() for i in range(2**SITES)])


def heisenberg(sites, field=0.0):
    return sum(neighbours(A, sites) for A in (X, Y, Z)) + field * sum(on_sites(Z, sites))


def spins(bits):
    return mps.product_state([np.eye(2)[bit] for bit in bits])


def lowest_of(H, among=slice(None)):
    return np.linalg.eigvalsh(np.array(H)[among][:, among])[0]


def found(H, start, **options):
    return mps.ground_state(H, start, max_bond=8, **options)


@pytest.mark.medium
def test_the_heisenberg_chain_from_its_highest_level():
    result = mps.ground_state(heisenberg(10), all_up(10), max_bond=32)
    assert result.ok and result.energy == pytest.approx(-17.0321408, abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_any_sector_leads_to_the_lowest_level(seed):
    rng = np.random.default_rng(seed)
    H = heisenberg(SITES, rng.uniform(-4, 4)) + rng.uniform(-1, 1) * neighbours(Z, SITES)
    result = found(H, spins(rng.integers(2, size=SITES)))
    assert result.ok and result.energy == pytest.approx(lowest_of(H), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_classical_chain_with_random_bonds_and_weak_fields(seed):
    rng, z = np.random.default_rng(seed), on_sites(Z, SITES)
    H = sum(rng.choice([-1, 1]) * z[i] @ z[i + 1] + 0.02 * rng.normal() * z[i] for i in range(5))
    result = found(H, spins(rng.integers(2, size=SITES)))
    # The two lowest levels may be closer than `tol` can tell.
    assert result.ok and result.energy == pytest.approx(lowest_of(H), abs=2e-5)


@pytest.mark.medium
@pytest.mark.parametrize("max_bond", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_the_wrong_ferromagnet_is_left_in_a_batch(max_bond):
    def lowest(field):
        H = -neighbours(Z, 30) + field * sum(on_sites(Z, 30))
        return mps.ground_state(H, all_up(30), max_bond=max_bond)

    fields = np.array([0.01, -0.01, 0.002])
    results = jax.jit(jax.vmap(lowest))(fields)
    assert results.ok.all()
    np.testing.assert_allclose(results.energy, -29 - 30 * abs(fields), atol=1e-6)


def test_the_start_picks_among_degenerate_states():
    H = -neighbours(Z, SITES) + 0.1 * sum(on_sites(Z, SITES)[i] * (-1) ** i for i in range(SITES))
    for bit in (0, 1):
        z = mps.expect(mps.Local(Z), found(H, spins([bit] * SITES)).state)
        np.testing.assert_allclose(z, (-1) ** bit, atol=1e-8)


@pytest.mark.medium
def test_a_search_that_is_cut_short_is_not_ok():
    H = heisenberg(SITES)
    triplet = np.linalg.eigh(np.array(H))[1][:, 1]
    with pytest.warns(qd.AccuracyWarning, match="`max_steps`"):
        assert not found(H, mps.from_ket(triplet, [2] * SITES), max_steps=2).ok


@pytest.mark.medium
@pytest.mark.parametrize("flips", [0, 1, 2])
def test_the_number_of_excitations_is_kept_on_request(flips):
    # The field puts the other sectors far below.
    H = heisenberg(SITES, 20.0)
    result = found(H, spins([1] * flips + [0] * (SITES - flips)), keep_sector=True)
    assert result.ok and result.energy == pytest.approx(lowest_of(H, flips == FLIPS), abs=1e-6)


@pytest.mark.medium
def test_parity_is_kept_and_another_symmetry_is_not_lost_silently():
    H = ising(SITES, 1.0, 8.0)
    odd = found(H, spins([1] + [0] * (SITES - 1)), keep_sector=True)
    assert odd.ok and odd.energy == pytest.approx(lowest_of(H, FLIPS % 2 == 1), abs=1e-6)
    turned = -neighbours(Z, SITES) - 8.0 * sum(on_sites(X, SITES))
    start = mps.product_state([np.array([1, sign]) / 2**0.5 for sign in [-1] + [1] * (SITES - 1)])
    with pytest.warns(qd.AccuracyWarning, match="began to take over"):
        assert not found(turned, start, keep_sector=True).ok


def blockaded(strength):
    return strength * neighbours(N, 5) + sum(on_sites(X / 2 - N, 5))


@pytest.mark.medium
def test_a_blockade_does_not_loosen_the_tolerance():
    result = mps.ground_state(blockaded(100.0), all_up(5), max_bond=4)
    assert result.ok and result.energy == pytest.approx(lowest_of(blockaded(100.0)), abs=1e-6)
    with pytest.warns(qd.AccuracyWarning, match="`max_steps`"):
        assert not mps.ground_state(blockaded(1e6), all_up(5), max_bond=4, max_steps=100).ok


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["single", "double"])
def test_a_long_quantum_ferromagnet_turns_to_a_weak_field(precision):
    H = ising(100, 1.0, 0.4) + 0.005 * sum(on_sites(X, 100))
    with qd.precision(precision):
        result = found(H, mps.product_state([np.ones(2) / 2**0.5] * 100))
        assert result.ok and mps.expect(mps.Local(X), result.state).max() < -0.9
