import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import gaussian, integrate, largest_error, lowering, random_matrix

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.operators.carriers import Terms
from quantumdyn.operators.dropped import records_in
from quantumdyn.operators.validity import approximation_fails

pytestmark = pytest.mark.both_engines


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


@pytest.mark.medium
@pytest.mark.xla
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


@pytest.mark.medium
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


@pytest.mark.medium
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


def modes(*sizes):
    """The number and the position a + a† of each."""
    ladders = [qd.embed(qd.destroy(n), site, sizes) for site, n in enumerate(sizes)]
    return [a.dag() @ a for a in ladders], [a + a.dag() for a in ladders]


def parametric_gate(modulation, cutoff, omegas=(30, 36)):
    (na, nb), (xa, xb) = modes(2, 2)
    H = 30 * na + 36 * nb + 0.1 * xa @ xb + modulation * nb
    return qd.RotatingFrame([na, nb], omegas).hamiltonian(H, cutoff=cutoff)


def test_a_parametric_gate_is_flagged_and_the_cure_works():
    with pytest.warns(qd.AccuracyWarning, match="another term.*raise it"):
        lost = qd.sesolve(parametric_gate(s.Cosine(3, 6), 3), qd.basis(4, 2), [0, 65])
    assert lost.status == qd.Status.FAST_ENVELOPE
    cured = qd.sesolve(parametric_gate(s.Cosine(3, 6), 20), qd.basis(4, 2), [0, 65])
    assert cured.ok and abs(abs(cured.final[1]) ** 2 - 0.991) < 0.005


def detuned(omega):
    H = omega * qd.number(2) + s.Cosine(np.pi / 20, 30.0) * qd.sigmax()
    return qd.RotatingFrame(qd.number(2), 20.0).hamiltonian(H, cutoff=5.0)


@pytest.mark.medium
def test_a_resonance_through_a_traced_detuning_is_flagged():
    def flipped(omega):
        result = qd.sesolve(detuned(omega) + 0.1 * qd.number(2), [1, 0], [0, 20])
        steady = qd.steadystate(detuned(omega)(0), [0.1 * qd.destroy(2)])
        return result.final[1].real, jnp.stack([result.status, steady.status])

    _, statuses = jax.jit(jax.vmap(jax.grad(flipped, has_aux=True)))(np.array([30, 30.5, 21]))
    assert statuses.T.tolist() == [[qd.Status.FAST_ENVELOPE, qd.Status.FAST_ENVELOPE, 0]] * 2


def test_a_resonance_counts_only_on_levels_that_are_reached():
    n, x = qd.number(4), qd.destroy(4) + qd.create(4)
    H = 31 * n - n @ n + s.Cosine(0.01, 26) * x  # resonant from level 2 to level 3
    H = qd.RotatingFrame(n, 30).hamiltonian(H, cutoff=1)

    def statuses(psi):
        return qd.sesolve(H, psi, [0, 30]).status, qd.mesolve(H, psi, [0, 30], []).status

    for status in jax.vmap(statuses)(np.eye(4)[[0, 2]]):
        assert status.tolist() == [0, qd.Status.FAST_ENVELOPE]


def driven(drive, cutoff, levels=2, longitudinal=0.0):
    (n,), (x,) = modes(levels)
    H = 31 * n - n @ n + drive * x + longitudinal * n
    return qd.RotatingFrame(n, 30).hamiltonian(H, cutoff=cutoff)


def through_a_bus(cutoff):
    (na, nb, nc), (xa, xb, xc) = modes(2, 2, 3)
    H = 30 * (na + nb) + 36 * nc + 0.3 * (xa + xb) @ xc
    return qd.RotatingFrame([na, nb, nc], [30, 30, 36]).hamiltonian(H, cutoff=cutoff)


def through_a_chain(omegas, cutoff):
    numbers, x = modes(*[2] * len(omegas))
    H = sum(omega * n for omega, n in zip(omegas, numbers, strict=True))
    H += 0.4 * sum(a @ b for a, b in itertools.pairwise(x))
    return qd.RotatingFrame(numbers, omegas).hamiltonian(H, cutoff=cutoff)


FLUX_PULSES = sum(s.FlatTop(-6, 1, 18, 1).shift(20 * k) for k in range(15))
RESONANT = {
    "weak modulation": lambda: parametric_gate(s.Cosine(0.1, 6), 3),
    "kept coupling": lambda: parametric_gate(s.Cosine(0.3, 6), 3, (30, 30)),
    "second sideband": lambda: parametric_gate(s.Cosine(1, 3), 4),
    "two modulations": lambda: parametric_gate(s.Cosine(0.6, 2.5) + s.Cosine(0.6, 3.5), 2),
    "blue sideband": lambda: parametric_gate(s.Cosine(3, 66), 10),
    "flux pulses": lambda: parametric_gate(FLUX_PULSES, 3),
    "two photons": lambda: driven(s.Cosine(0.2, 29), 0.5, levels=3),
    "three photons": lambda: driven(s.Cosine(3, 10.06), 5),
    "Rabi splitting": lambda: driven(s.Cosine(4, 30), 3, longitudinal=s.Cosine(0.1, 4)),
    "deep modulation": lambda: driven(s.Cosine(0.1, 30), 3, longitudinal=s.Cosine(17, 7)),
    "bus": lambda: through_a_bus(3),
    "four photons": lambda: driven(s.Cosine(0.7, 27), 1, levels=5),
    "three couplings": lambda: through_a_chain([30, 36, 36, 30], 1),
    "four couplings": lambda: through_a_chain([30, 34, 36, 34, 30], 1),
}
ORDINARY = {
    "modulation off resonance": lambda: parametric_gate(s.Cosine(0.3, 9), 2),
    "flux pulses": lambda: parametric_gate(FLUX_PULSES, 15),
    "two modulations": lambda: parametric_gate(s.Cosine(0.6, 2.5) + s.Cosine(0.6, 3.5), 20),
    "strong drive": lambda: driven(s.Cosine(10, 30), 30),
    "DRAG": lambda: driven((s.DRAG(0.5, 10, 2, 0.5) * s.Phasor(1, 30)).real, 15, levels=4),
    "bus": lambda: through_a_bus(15),
    "chain": lambda: through_a_chain([30, 36, 36, 30], 15),
}


def fails(H):
    """The check of a solve of any state, on the host."""
    (record,) = records_in(H)
    terms, ends = Terms(record), np.array([0.0, 600.0])
    return approximation_fails(terms, (), ends, None)


@pytest.mark.parametrize("name", RESONANT)
def test_dropped_terms_that_are_resonant_are_found(name):
    assert fails(RESONANT[name]())


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_approximation_leaves_a_solve_nothing_to_check(name):
    assert not records_in(ORDINARY[name]())


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_approximation_holds_with_a_small_detuning(name):
    H = ORDINARY[name]()
    assert not fails(H + 0.01 * np.diag(np.arange(H.shape[0]) % 2))


def test_a_five_photon_resonance_is_flagged_where_it_flips_the_qubit():
    # The frequency is that of the avoided crossing in the exact Floquet spectrum.
    def solve(omega, cutoff):
        return qd.sesolve(driven(s.Cosine(6, omega), cutoff), [1, 0], [0, 624], tol=1e-4)

    with pytest.warns(qd.AccuracyWarning, match="may be resonant"):
        assert solve(6.243126, 5).status == qd.Status.FAST_ENVELOPE
    assert abs(solve(6.243126, None).final[1]) ** 2 > 0.8


N, X = qd.number(2), qd.sigmax()
FRAME, OFF_RESONANCE = qd.RotatingFrame(N, 30), s.Cosine(0.1, 24) * X
ADDED_LATER = {
    "detuning": lambda H: H - 6 * N,
    "flux pulse": lambda H: H + s.FlatTop(-6, 0, 30, 1) * N,
    "modulation": lambda H: s.Cosine(3, 6) * N + H,
    "in other units": lambda H: 2 * H - 12 * N,
    "on a control": lambda H: qd.embed(H, 1, (2, 2)) - 6 * qd.tensor(N, N),
    "second frame": lambda H: qd.RotatingFrame(N, -6).hamiltonian(H - 6 * N),
}


@pytest.mark.parametrize("name", ADDED_LATER)
def test_what_is_added_later_can_make_a_dropped_term_resonant(name):
    H = FRAME.hamiltonian(30 * N + OFF_RESONANCE, cutoff=3)
    assert not records_in(H) and fails(ADDED_LATER[name](H))


def test_what_an_operator_dropped_counts_in_a_hamiltonian():
    drive = FRAME.operator(OFF_RESONANCE, cutoff=3)
    assert fails(drive - 6 * N) and not fails(drive + 6 * N)
    assert fails(s.Cosine(0.1, 30) * FRAME.operator(X, cutoff=3))


def test_independent_transitions_are_no_resonance_together():
    (na, nb), (xa, xb) = modes(2, 2)
    H = 30 * (na + nb) + s.Cosine(0.3, 24) * xa + s.Cosine(0.3, 36) * xb
    frame = qd.RotatingFrame(na + nb, 30)
    assert not fails(frame.hamiltonian(H, cutoff=3) + 0.0)
    # They do flip both qubits if those interact.
    H = 30 * (na + nb) + 2 * na @ nb + s.Cosine(0.3, 24) * xa + s.Cosine(0.3, 38) * xb
    assert fails(frame.hamiltonian(H, cutoff=3))


def test_a_gradient_by_a_complex_envelope_alone():
    def flipped(area):
        envelope = s.Piecewise([0, 20], [area / 20 * (0.6 + 0.8j)])
        H = FRAME.hamiltonian(30 * N + (envelope * s.Phasor(1, 30)).real * X, cutoff=15)
        return abs(qd.sesolve(H, [1, 0], [0, 20]).final[1]) ** 2

    assert_allclose(jax.jit(jax.grad(flipped))(1.0), np.sin(1.0) / 2, atol=1e-8)


def test_an_approximated_operator_looks_like_any_other():
    kept = FRAME.operator(N + X, cutoff=3)
    assert repr(kept) == repr(N) and kept == FRAME.operator(N + X, cutoff=3)


def test_a_traced_constant_hamiltonian_stays_constant():
    (na, nb), (xa, xb) = modes(2, 3)

    def levels(g):
        H = qd.RotatingFrame(na + nb, 30).hamiltonian(30 * (na + nb) + g * xa @ xb, cutoff=30)
        return qd.eigenstates(H, 1).energies[0]

    assert_allclose(jax.jit(levels)(0.1), -0.1 * np.sqrt(2), atol=1e-12)
