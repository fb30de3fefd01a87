"""The standard error of jump trajectories, where few of them or none differ from the rest."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import quantumdyn as qd

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

LOWER, EXCITED = qd.destroy(2), qd.number(2)


def decay(rate, end, start=(0.0, 1.0), seed=0, **options):
    key, seen = jax.random.key(seed), {"n": EXCITED, "one": qd.eye(2)}
    options |= {"key": key, "ntraj": 100, "rates": [rate], "observables": seen}
    return qd.mcsolve(0 * LOWER, start, [0, end], [LOWER], **options)


def test_a_jump_that_never_happened_still_counts():
    result = decay(1e-3, 1.0)
    assert not result.jump_counts.any()
    assert_allclose(result.stderr["n"], [0, np.sqrt(1e-3 / 100)], rtol=0.01)
    assert abs(result.expect["n"][-1] - np.exp(-1e-3)) < result.stderr["n"][-1]


@pytest.mark.parametrize("end", [0.003, 0.03, 0.06, 4.0, 8.0])
def test_the_truth_is_covered_from_the_first_jump_to_the_last(end):
    for seed in range(20):
        result = decay(1.0, end, seed=seed)
        assert abs(result.expect["n"][-1] - np.exp(-end)) < 3.5 * result.stderr["n"][-1] < 0.13


def test_it_is_that_of_the_sample_for_frequent_jumps_and_zero_without_randomness():
    result = decay(1.0, 1.0)
    assert_allclose(result.stderr["n"], result.samples["n"].std(0, ddof=1) / 10, atol=1e-15)
    for stderr in (
        decay(0.0, 1.0).stderr["n"],
        decay(1e-3, 1.0, start=(1.0, 0.0)).stderr["n"],
        decay(1e-3, 1.0).stderr["one"],
    ):
        assert stderr.max() < 1e-15


def test_a_rare_channel_beside_a_frequent_one_with_a_padded_chunk():
    def solve(chunk_size):
        return qd.mcsolve(
            0 * qd.eye((2, 2)),
            qd.basis((2, 2), (1, 1)),
            [0, 1],
            [qd.embed(LOWER, site, (2, 2)) for site in (0, 1)],
            rates=[3.0, 1e-3],
            observables={"n": qd.embed(EXCITED, 1, (2, 2))},
            key=jax.random.key(0),
            ntraj=100,
            chunk_size=chunk_size,
        )

    result = solve(30)
    assert (result.jump_channels != 1).all()
    assert_allclose(result.stderr["n"][-1], np.sqrt(1e-3 / 100), rtol=0.01)
