"""Circuits, atoms and dressed states, against closed forms and independent diagonalisations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import Status, models


@pytest.mark.parametrize("ratio", [0.5, 50.0, 300.0])
def test_a_transmon_has_mathieus_energies(ratio, compilations):
    q = ratio / 2
    exact = [scipy.special.mathieu_a(m, q) for m in (0, 2, 4)]
    exact = np.sort(exact + [scipy.special.mathieu_b(m, q) for m in (2, 4)])
    assert_allclose(models.transmon(ratio, 1.0, levels=5).energies, exact - exact[0], atol=1e-10)
    assert not compilations


def test_a_transmons_operators_obey_their_equation_of_motion():
    """[H, n] = i E_J sin φ, and the charge dispersion has a period of one pair."""
    qubit = models.transmon(12.0, 0.7, ng=0.3, flux=0.2, asymmetry=0.4, levels=6)
    EJ = 12 * np.hypot(np.cos(0.2 * np.pi), 0.4 * np.sin(0.2 * np.pi))
    assert_allclose(qd.commutator(qubit.H, qubit.n), 1j * EJ * qubit.sin_phi, atol=1e-10)
    assert_allclose(models.transmon(EJ, 0.7, ng=-99.3, levels=6).energies, qubit.energies)
    assert (np.diag(np.asarray(qubit.n), 1).real > 0).all()
    assert qd.sesolve(qubit.n, qd.basis(6, 0), [0, 5]).ok


def fluxonium_in_fock_states(EJ, EC, EL, flux, n=400):
    a, size = np.diag(np.sqrt(np.arange(1, n)), 1), (2 * EC / EL) ** 0.25
    phi = size * (a + a.T)
    points, basis = np.linalg.eigh(phi)
    cosine = (basis * np.cos(points - 2 * np.pi * flux)) @ basis.T
    values, vectors = np.linalg.eigh((8 * EC * EL) ** 0.5 * a.T @ a - EJ * cosine)
    low = vectors[:, :6]
    return values[:6] - values[0], low.T @ phi @ low, low.T @ (a.T - a) @ low / (2 * size)


@pytest.mark.parametrize(
    "circuit", [(4.0, 1.0, 1.0, 0.5), (3.4, 0.48, 0.13, 0.45), (4.7, 7.0, 0.067, 0.2)]
)
def test_a_fluxonium_agrees_with_another_basis(circuit):
    qubit = models.fluxonium(*circuit[:3], flux=circuit[3], levels=6)
    energies, phi, n = fluxonium_in_fock_states(*circuit)
    assert_allclose(qubit.energies, energies, atol=1e-9)
    assert_allclose(
        np.abs([np.asarray(qubit.phi), np.asarray(qubit.n)]), np.abs([phi, n]), atol=1e-7
    )
    assert_allclose(qd.commutator(qubit.H, qubit.phi), -8j * circuit[1] * qubit.n, atol=1e-7)


def test_values_that_scqubits_gives():
    """From scqubits 5.0, in converged bases: three energies, |n₀₁| and |n₁₂|."""
    for qubit, expected in [
        (
            models.transmon(20, 0.25, ng=0.3, flux=0.2, asymmetry=0.3, levels=4),
            [5.492696229, 10.7045386939, 15.6069734189, 1.1716293164, 1.6134819939],
        ),
        (
            models.fluxonium(8.9, 2.5, 0.5, flux=0.33, levels=4),
            [3.0711760276, 10.2218611584, 13.8617513263, 0.0566262318, 0.2643204882],
        ),
    ]:
        found = [*np.asarray(qubit.energies)[1:], *np.abs(np.diag(np.asarray(qubit.n), 1))[:2]]
        assert_allclose(found, expected, atol=1e-9)
    qubit, a = models.transmon(14, 0.25, levels=4), qd.destroy(14)
    H = qd.tensor(qubit.H, qd.eye(14)) + 7 * qd.tensor(qd.eye(4), a.dag() @ a)
    energies = np.asarray(qd.dressed(H + 0.1 * qd.tensor(qubit.n, a + a.dag())).energies)
    assert_allclose(energies[:3, 3] - energies[0, 0], [21.015901846, 26.0300604398, 30.7633750026])


def test_another_flux_in_the_idle_levels():
    for make, idle, moved in [
        (lambda x, n: models.transmon(20.0, 0.25, flux=x, asymmetry=0.3, levels=n), 0.05, 0.25),
        (lambda x, n: models.fluxonium(4.0, 1.0, 1.0, flux=x, levels=n), 0.5, 0.4),
    ]:
        pulse = qd.signals.FlatTop(moved - idle, 0.0, 10.0, 2.0) + idle
        H = make(idle, 18).H_at(pulse)
        assert H.hermitian
        assert_allclose(H(-1.0), make(idle, 18).H, atol=1e-12)
        energies = np.linalg.eigvalsh(H(5.0))[:3]
        assert_allclose(energies - energies[0], make(moved, 3).energies, atol=1e-5)
        with pytest.warns(qd.AccuracyWarning, match="more `levels`"):
            make(idle, 3).H_at(pulse)


def test_both_ends_of_a_pulse_are_checked_and_nothing_beyond_its_samples():
    qubit, pulse = models.transmon(20, 0.2, flux=0.22, levels=7), qd.signals.FlatTop
    with pytest.warns(qd.AccuracyWarning, match="flux of 0.42"):
        qubit.H_at(0.22 + pulse(0.2, 0, 5, 1) - pulse(0.21, 5, 10, 1))
    samples = qd.signals.Linear([0, 1, 2], [0.5, 0.52, 0.5])
    assert models.fluxonium(4, 1, 1, flux=0.5, levels=10).H_at(samples).hermitian


@pytest.mark.medium
def test_single_precision_hides_no_coupling_and_no_splitting(single):
    dims = (3, 3, 20)
    a, b, c = (qd.embed(qd.destroy(n), i, dims) for i, n in enumerate(dims))
    H = 5 * a.dag() @ a + 5.005 * b.dag() @ b + 7 * c.dag() @ c + 0.002 * qd.plus_hc(a.dag() @ b)
    system = qd.dressed(H, labels=[(1, 0, 0)])
    assert_allclose(system.overlaps[1, 0, 0], 0.5 + 0.5 * 5 / 41**0.5, rtol=1e-5)
    heavy = jax.jit(lambda EJ: models.fluxonium(EJ, 0.5, 0.3, flux=0.5, levels=3).energies[1])
    assert np.isnan(heavy(8.0))
    assert_allclose(heavy(2.0), models.fluxonium(2, 0.5, 0.3, flux=0.5, levels=3).energies[1], 2e-3)


@pytest.mark.medium
def test_a_traced_flux_that_needs_more_levels_is_nan():
    qubit = models.transmon(20.0, 0.25, levels=4)

    def status(height):
        H = qubit.H_at(qd.signals.FlatTop(height, 0.0, 10.0, 2.0))
        return qd.sesolve(H, qd.basis(4, 0), [0, 1]).status

    assert jax.jit(jax.vmap(status))(np.array([0.02, 0.3])).tolist() == [0, Status.BAD_OPERATOR]


@pytest.mark.medium
def test_traced_circuits_and_their_derivatives():
    def numbers(x):
        a = models.transmon(x[0], x[1], ng=x[2], flux=x[3], asymmetry=0.2, levels=3)
        b = models.fluxonium(x[0] / 3, 4 * x[1], x[2], flux=x[3], levels=3)
        return jnp.stack([a.energies[2], a.n[1, 2].real, b.energies[1], b.n[0, 1].imag])

    x, direction = np.array([12.0, 0.3, 0.4, 0.3]), np.array([1.0, 0.1, -0.3, 0.2])
    both = jax.jit(lambda x: jax.jvp(numbers, (x,), (direction,)))
    values, slopes = both(x)
    assert_allclose(values, numbers(x), rtol=1e-10)
    differences = (numbers(x + 1e-5 * direction) - numbers(x - 1e-5 * direction)) / 2e-5
    assert_allclose(slopes, differences, rtol=1e-6)
    assert np.isnan(both(x * [1e4, 1, 1, 1])[0]).all()
    assert_allclose(models.transmon(1e6, 1.0, levels=2).energies[1], 8e6**0.5 - 1, atol=2e-3)


def test_a_rydberg_array():
    positions = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 2.0]])
    array = models.rydberg(positions, 64.0, rabi=[2.0, 0, 1j], detuning=qd.signals.Constant(0.5))
    H = array.H(0.0)
    assert array.H.hermitian and H[(1, 0, 0), (0, 0, 0)] == 1 and H[(0, 0, 1), (0, 0, 0)] == 0.5j
    assert_allclose(H[(1, 1, 1), (1, 1, 1)], 64 + 1 + 64 / 125 - 1.5)
    assert_allclose(models.rydberg(np.arange(24.0), 1.0).H[5, 5], 1 / 64)
    pair = jax.grad(lambda r: models.rydberg(jnp.stack([0, r]), 1.0).H[3, 3].real)
    assert_allclose(jax.jit(pair)(2.0), -6 / 2**7)
    with pytest.raises(ValueError, match="atoms 0 and 2"):
        models.rydberg([0, 1, 0], 1.0)


def jaynes_cummings(detuning, g, photons):
    a, lower = (qd.embed(qd.destroy(n), i, (photons, 2)) for i, n in enumerate((photons, 2)))
    return (
        7.0 * a.dag() @ a + (7.0 + detuning) * lower.dag() @ lower + qd.plus_hc(g * a.dag() @ lower)
    )


@pytest.mark.medium
def test_labels_of_many_photons(compilations):
    """At 900 photons the mixing angle is 43°, so bare overlaps hardly tell the branches apart."""
    system, n = qd.dressed(jaynes_cummings(-1.0, 0.25, 902), labels=[(900, 0)]), np.arange(1, 901)
    assert not compilations
    splitting = np.sqrt(1 + 4 * 0.25**2 * n) / 2
    assert_allclose(np.asarray(system.energies)[n, 0], 7 * n - 0.5 + splitting, rtol=1e-13)
    assert_allclose(np.asarray(system.energies)[n - 1, 1], 7 * n - 0.5 - splitting, rtol=1e-13)
    assert_allclose(np.asarray(system.overlaps)[n, 0], 0.5 + 0.25 / splitting)


def test_labels_are_one_to_one_and_doubts_are_flagged():
    # The bare states 0 and 1 both overlap most with one eigenstate.
    vectors = np.linalg.qr([[0.66, 0.6, 0.45], [0.66, -0.55, -0.5], [0.36, -0.1, 0.2]])[0]
    H = qd.asoperator(vectors @ np.diag([1.0, 2.0, 3.0]) @ vectors.T, dims=(3,))
    assert len(set(np.abs(vectors).argmax(1))) < 3
    with pytest.warns(qd.AccuracyWarning, match=r"label \(0,\)"):
        system = qd.dressed(H)
    assert system.status == Status.AMBIGUOUS
    assert_allclose(np.sort(system.energies), [1, 2, 3])
    with qd.engine("xla"):
        assert_allclose(jax.jit(qd.dressed)(H).energies, system.energies)
    assert qd.dressed(jaynes_cummings(0.0, 0.1, 8), labels=[(0, 0)]).ambiguous[0, 1]
    with pytest.warns(qd.AccuracyWarning, match="top of the 8 levels"):
        qd.dressed(jaynes_cummings(1.0, 0.1, 8), labels=[(7, 1)])


def test_degenerate_states_that_nothing_couples_keep_their_labels():
    U = qd.expm(0.1j * qd.embed(qd.sigmay(), 0, (2, 2)) + 0.1j * qd.embed(qd.sigmax(), 1, (2, 2)))
    H = U @ qd.asoperator(np.diag([0.0, 1, 1, 2]), dims=(2, 2)) @ U.dag()
    assert np.asarray(qd.dressed(H).overlaps).min() > 0.97


def test_kets_operators_and_frames_in_the_dressed_basis():
    H = jaynes_cummings(1.0, 0.1 + 0.05j, 6)
    system, a = qd.dressed(H), qd.embed(qd.destroy(6), 0, (6, 2))
    assert_allclose(system.operator(H), system.H, atol=1e-12)
    kets = np.asarray(system.ket([(0, 0), (1, 0)]))
    assert_allclose(H @ kets[:, 1], system.energies[1, 0] * system.ket((1, 0)), atol=1e-12)
    element = system.operator(a)[(0, 0), (1, 0)]
    assert_allclose([element, kets[:, 0].conj() @ (a @ kets[:, 1])], system.overlaps[1, 0] ** 0.5)

    # A weak π pulse at the dressed frequency flips the dressed qubit.
    x, omega = qd.embed(qd.sigmax(), 1, (6, 2)), system.energies[0, 1] - system.energies[0, 0]
    rabi = 0.002 * abs(system.operator(x)[(0, 0), (0, 1)])
    driven = system.operator(H + qd.signals.Cosine(0.002, omega) * x)
    slow = system.frame().hamiltonian(driven, cutoff=4.0)
    gate = qd.propagator(slow, [0, np.pi / rabi])
    assert qd.control.gate_infidelity(gate, qd.sigmax(), subspace=[(0, 0), (0, 1)]) < 1e-5


def test_a_dressed_jump_in_a_frame_has_only_the_carriers_that_symmetry_allows():
    system = qd.dressed(jaynes_cummings(1.0, 0.1, 6))
    b, frame = system.operator(qd.embed(qd.destroy(6), 0, (6, 2))), system.frame()
    in_frame = frame.operator(b)
    # It takes one quantum away, and may flip the qubit either way.
    assert len(in_frame._terms) == 3
    assert_allclose(in_frame(0.7), frame.from_lab(np.asarray(b), 0.7, density=True), atol=1e-12)


@pytest.mark.medium
def test_derivatives_of_dressed_states():
    def numbers(x):
        system = qd.dressed(jaynes_cummings(x[0], x[1] * jnp.exp(1j * x[0]), 6))
        element = system.operator(qd.embed(qd.destroy(6), 0, (6, 2)))[(1, 0), (1, 1)]
        return system.energies[2, 1] + element.real + element.imag + system.ket((2, 1))[6].imag

    x = np.array([1.0, 0.2])
    expected = [(numbers(x + step) - numbers(x - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(numbers))(x), expected, atol=1e-8)


def test_a_sweep_sees_an_ambiguous_label():
    def frequency(detuning):
        return qd.dressed(jaynes_cummings(detuning, 0.1, 6)).energies[0, 1]

    swept = qd.sweep(frequency, {"detuning": [-1.0, 0.0, 1.0]})
    with pytest.warns(qd.AccuracyWarning, match="ambiguous"):
        swept.check()
    assert swept.status.tolist() == [0, Status.AMBIGUOUS, 0]
    assert_allclose(swept.values[2], 7.5 + 1.04**0.5 / 2)
