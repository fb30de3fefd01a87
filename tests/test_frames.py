import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import gaussian, integrate, largest_error, lowering, random_matrix

import quantumdyn as qd
from quantumdyn import signals as s


def test_the_frame_is_an_exact_change_of_picture():
    rng = np.random.default_rng(0)
    generators = [qd.embed(qd.number(n), site, (3, 2)) for site, n in enumerate((3, 2))]
    frame, F = qd.RotatingFrame(generators, [2.0, 0.7]), 2 * generators[0] + 0.7 * generators[1]
    turn = np.diag(np.exp(0.9j * np.diag(np.asarray(F))))
    general = random_matrix(rng, 6) + (s.Cosine(1, 3, 1) * s.DRAG(1, 0, 2, 1)).shift(
        0.2
    ) * random_matrix(rng, 6)
    for H in (general, qd.plus_hc(general)):
        expected = turn @ np.asarray(H(0.9)) @ turn.conj().T - np.asarray(F)
        for cutoff in (None, np.inf):
            moved = frame.hamiltonian(H, cutoff=cutoff)
            assert moved.hermitian == H.hermitian
            assert_allclose(np.asarray(moved(0.9)), expected, atol=1e-13)


def test_a_frame_saves_steps_and_changes_no_answer():
    n, omega, times = 16, 10 * np.pi, np.linspace(0, 2, 3)
    a, ket = qd.destroy(n), qd.coherent(n, 0.5)
    H = omega * qd.number(n) + s.Gaussian(0.5, 1, 0.4) * s.Cosine(1, omega) * (a + a.dag())
    frame = qd.RotatingFrame(qd.number(n), omega)
    lab = qd.sesolve(H, ket, times, observables={"a": a})
    moved = qd.sesolve(frame.hamiltonian(H), ket, times, observables={"a": frame.operator(a)})
    x, static = lowering(n) + lowering(n).T, omega * np.diag(np.arange(n))
    exact = integrate(
        lambda t: static + gaussian(t, 0.5, 1, 0.4) * np.cos(omega * t) * x, ket, times
    )
    assert largest_error(frame.to_lab(moved.states, times), exact) <= moved.error
    assert_allclose(frame.from_lab(lab.final, 2.0), moved.final, atol=2e-8)
    assert_allclose(moved.expect["a"], lab.expect["a"], atol=1e-7)
    assert moved.stats["steps"] < lab.stats["steps"] / 1.5


def test_the_rotating_wave_approximation_gives_rabis_formula():
    def solve(drive):
        H = 30 * qd.number(2) + s.Cosine(0.4, drive, 0.3) * qd.sigmax()
        slow = qd.RotatingFrame(qd.number(2), drive).hamiltonian(H, cutoff=10.0)
        return qd.sesolve(slow, [1, 0], [0, 9])

    drives = np.array([29.5, 30.0, 30.2])
    rate = np.hypot(0.4, drives - 30)
    expected = (0.4 / rate * np.sin(4.5 * rate)) ** 2
    assert_allclose(abs(jax.vmap(solve)(drives).final[:, 1]) ** 2, expected, atol=2e-8)
    plain = solve(29.5)
    assert plain.stats["method"] == "Exponential"
    assert_allclose(abs(plain.final[1]) ** 2, expected[0], atol=1e-13)


def test_a_generator_must_be_diagonal():
    with pytest.raises(ValueError, match="diagonal"):
        qd.RotatingFrame(qd.sigmax())


OMEGA = 2 * np.pi * 5


def under_the_approximation(drive):
    H = qd.RotatingFrame(qd.number(2), OMEGA).hamiltonian(
        OMEGA * qd.number(2) + drive * qd.sigmax(), cutoff=OMEGA / 2
    )
    return qd.sesolve(H, [1, 0], [0, 40])


@pytest.mark.parametrize(
    "drive",
    [
        lambda: s.Chirp(np.pi / 40, OMEGA, 0.0),
        lambda: s.Piecewise([10, 20], [np.pi / 10]) * s.Cosine(1, OMEGA),
        lambda: s.Function(lambda t: jnp.sin(np.pi * t / 40) ** 2) * s.Cosine(np.pi / 20, OMEGA),
    ],
)
def test_slow_envelopes_survive_a_cutoff(drive):
    assert abs(under_the_approximation(drive()).final[1]) ** 2 > 1 - 2e-8


def test_a_chirp_under_a_cutoff_is_a_landau_zener_sweep():
    result = under_the_approximation(s.Chirp(0.4, OMEGA - 3, 0.15))
    sweep = s.Linear([0, 40], [3, -3]) * qd.number(2) + 0.2 * qd.sigmax()
    assert np.allclose(abs(result.final), abs(qd.sesolve(sweep, [1, 0], [0, 40]).final), atol=1e-7)


SAMPLED = np.linspace(0, 40, 2001)


@pytest.mark.parametrize(
    "drive",
    [
        lambda: s.Function(lambda t: jnp.exp(-((t - 20) ** 2)) * jnp.cos(OMEGA * t)),
        lambda: s.Function(lambda t: 1 + 0.01 * jnp.cos(OMEGA * t)),
        lambda: s.Piecewise(SAMPLED, 0.1 * np.cos(OMEGA * SAMPLED[1:])),
        lambda: s.Gaussian(1, 20, 1 / OMEGA) * s.Cosine(1, OMEGA),
        lambda: s.Chirp(0.1, 0, OMEGA / 20),
    ],
)
def test_an_envelope_as_fast_as_the_cutoff_is_flagged(drive):
    with pytest.warns(qd.AccuracyWarning, match="as fast as the `cutoff`"):
        result = under_the_approximation(drive())
    assert result.status == qd.Status.FAST_ENVELOPE and np.isfinite(result.final).all()


def test_a_sweep_flags_only_the_envelopes_that_are_fast():
    def flipped(sigma, omega):
        return under_the_approximation(s.Gaussian(0.1, 20, sigma) * s.Cosine(1, omega)).final[1]

    swept = qd.sweep(flipped, {"sigma": [0.01, 3.0], "omega": [OMEGA]})
    assert swept.status[:, 0].tolist() == [qd.Status.FAST_ENVELOPE, 0]


@pytest.mark.parametrize("solver", ["mesolve", "mcsolve", "smesolve", "filter_record", "chain"])
def test_every_solver_checks_the_envelopes(solver):
    frame, jumps = qd.RotatingFrame(qd.number(2), OMEGA), [0.1 * qd.destroy(2)]
    H = frame.operator(s.Gaussian(1, 0.5, 0.01) * qd.sigmax(), cutoff=OMEGA / 2)
    random = {"key": jax.random.key(0), "ntraj": 2}
    solve = {
        "mesolve": lambda: qd.mesolve(H, [1, 0], [0, 1], jumps),
        "mcsolve": lambda: qd.mcsolve(H, [1, 0], [0, 1], jumps, **random),
        "smesolve": lambda: qd.smesolve(H, [1, 0], [0, 1], measured=jumps, **random),
        "filter_record": lambda: qd.filter_record(H, [1, 0], [0, 1], measured=jumps, record=[0]),
        "chain": lambda: qd.mps.evolve(
            qd.embed(H, 0, [2, 2]), qd.mps.product_state([[1, 0]] * 2), [0, 1], max_bond=1
        ),
    }[solver]
    with pytest.warns(qd.AccuracyWarning, match="as fast as the `cutoff`"):
        assert solve().status == qd.Status.FAST_ENVELOPE


def test_a_resonant_drive_survives_a_frame_at_another_frequency():
    H = 30 * qd.number(2) + s.Cosine(np.pi / 20, 30.0) * qd.sigmax()
    detuned = qd.RotatingFrame(qd.number(2), 20.0).hamiltonian(H, cutoff=5.0)
    assert abs(qd.sesolve(detuned, [1, 0], [0, 20]).final[1]) ** 2 > 1 - 2e-8
