"""The cuts of the oscillators in a chain are watched."""

import jax
import numpy as np
import pytest
from chains import on_sites
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import mps

a, n = on_sites(qd.destroy(5), 3), on_sites(qd.number(5), 3)
HOPS = sum(qd.plus_hc(a[i] @ a[i + 1].dag()) for i in range(2))


def bosons(*counts):
    return mps.product_state([qd.basis(5, count) for count in counts])


def driven(drive, hopping, start):
    """On its own, the first site is displaced by up to 2·drive, and comes back."""
    H = n[0] + drive * (a[0] + a[0].dag()) + hopping * HOPS
    return mps.evolve(H, start, [0, 2 * np.pi], max_bond=5)


@pytest.mark.medium
def test_the_top_level_is_seen_between_save_times():
    with pytest.warns(qd.AccuracyWarning, match="5 levels of site 0"):
        result = driven(0.4, 0.0, bosons(0, 0, 0))
    one = np.array(qd.number(5) + 0.4 * (qd.destroy(5) + qd.create(5)))
    tops = [abs(expm(-1j * t * one)[4, 0]) ** 2 for t in np.linspace(0, 2 * np.pi, 200)]
    assert result.status == qd.Status.TRUNCATED and tops[-1] < 1e-3
    # It looks once in each stride, so it may miss the very peak.
    assert 0.8 < result.stats["top_level"] / max(tops) < 1.01


@pytest.mark.parametrize(
    ("drive", "hopping", "counts"),
    [(0.1, 0.0, (0, 0, 0)), (0.0, 1.0, (0, 4, 0)), (0.0, 0.0, (4, 4, 1))],
)
def test_a_top_level_that_is_empty_or_that_nothing_raises_does_not_alarm(drive, hopping, counts):
    assert driven(drive, hopping, bosons(*counts)).ok


@pytest.mark.slow
def test_hopping_into_a_full_site_is_seen_under_a_derivative():
    def occupation(hopping):
        result = driven(0.0, hopping, bosons(2, 2, 2))
        return mps.expect(n[1], result.final), result.status

    slope, status = jax.jit(jax.jacfwd(occupation, has_aux=True))(0.3)
    assert status == qd.Status.TRUNCATED and np.isfinite(slope)


@pytest.mark.medium
def test_a_ground_state_that_fills_the_top_level():
    def lowest(potential):
        H = sum(x @ x / 2 - (potential + 0.5) * x for x in n) - 0.05 * HOPS
        return mps.ground_state(H, bosons(0, 0, 0), max_bond=5), H

    healthy, H = lowest(0.5)
    assert healthy.ok and healthy.energy == pytest.approx(np.linalg.eigvalsh(H)[0], abs=1e-6)
    with pytest.warns(qd.AccuracyWarning, match="top of the 5 levels of site"):
        assert lowest(6.5)[0].status == qd.Status.TRUNCATED


@pytest.mark.medium
@pytest.mark.parametrize("sites", [2, 5])
def test_a_traced_ladder_is_watched_and_a_traced_spin_is_not(sites):
    dims = [5] * sites
    kets, spin = [np.eye(5)[0]] * sites, np.asarray(qd.jmat(2, "x"))

    @jax.jit
    def statuses(matrix):
        H = qd.embed(qd.asoperator(matrix, hermitian=True), 1, dims)
        chain = mps.evolve(H, mps.product_state(kets), [0, 3], max_bond=1)
        return chain.status, qd.sesolve(H, qd.tensor(*kets), [0, 3]).status

    assert statuses(np.asarray(qd.position(5)).real) == (qd.Status.TRUNCATED,) * 2
    assert statuses(spin.real) == (0, 0)
