"""The manual's page on control runs, and SciPy confirms the gates that it finds."""

import contextlib

import numpy as np
import pytest
from references import X, lowering
from scipy.linalg import expm
from test_docs import ROOT, examples

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

MHZ = 2e-3 * np.pi
EXAMPLES = examples(ROOT / "docs" / "control.md")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {}
    with contextlib.chdir(tmp_path_factory.mktemp("control")):
        exec("\n".join(EXAMPLES), names)
    return names


def evolve(hamiltonians, duration):
    gate = np.eye(len(hamiltonians[0]))
    for H in hamiltonians:
        gate = expm(-1j * H * duration / len(hamiltonians)) @ gate
    return gate


def infidelity(M):
    d = len(M)
    return 1 - ((abs(M) ** 2).sum() + abs(np.trace(M)) ** 2) / (d * (d + 1))


def test_each_gate_takes_at_most_fifteen_lines():
    assert all(len([line for line in code.splitlines() if line]) <= 15 for code in EXAMPLES[:2])


def test_the_robust_transmon_gate(page):
    values, a = np.asarray(page["robust"].params.values), lowering(3)
    assert np.hypot(*values.T).max() <= 80 * MHZ and not values[[0, -1]].any()
    # Slices are 0.5 ns long, and an odd extension has the sine modes as its spectrum.
    odd = np.concatenate([values, -values[-2:0:-1]])
    spectrum = abs(np.fft.rfft(odd, axis=0))
    assert spectrum[np.fft.rfftfreq(len(odd), 0.5) > 0.1].max() < 1e-12 * spectrum.max()

    drives = np.einsum("sq,qij->sij", values, [(a + a.T) / 2, 1j * (a.T - a) / 2])
    for detuning in np.linspace(-5, 5, 41):
        gate = evolve(MHZ * np.diag([0, detuning, 2 * detuning - 250]) + drives, 60)
        assert infidelity(X @ gate[:2, :2]) < 1e-5


def test_the_time_optimal_rydberg_gate(page):
    pulse = page["fastest"].params
    duration, phases = float(pulse.duration), np.exp(1j * np.asarray(pulse.values[:, 0]))
    blocks = np.array([[[0, z], [z.conjugate(), 0]] for z in phases]) / 2
    one, two = (evolve(np.sqrt(atoms) * blocks, duration)[0, 0] for atoms in (1, 2))
    turn = one.conjugate() / abs(one)
    assert abs(duration - 7.61) < 0.01
    assert infidelity(np.diag([1, one * turn, one * turn, -two * turn**2])) < 1e-6
