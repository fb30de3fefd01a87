"""Problems that the QuTiP and dynamiqs tutorials teach, restated here and compared with QuTiP."""

import jax
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose

import quantumdyn as qd

pytestmark = pytest.mark.slow

TOL = 1e-8  # the default in double precision
TIGHT = {"method": "vern9", "atol": 1e-13, "rtol": 1e-13, "nsteps": 10**7, "store_states": True}


def dense(states):
    return np.array([state.full() for state in states])


def assert_states_agree(result, states):
    """QuTiP's states are within the error that `result` claims, beyond QuTiP's own."""
    gaps = (result.states - dense(states).reshape(result.states.shape)).reshape(len(states), -1)
    assert result.ok
    assert_allclose(np.linalg.norm(gaps, axis=1), 0, atol=float(result.error) + 2e-11)


def test_vacuum_rabi_oscillations():
    dims, omega, g, rates = (15, 2), 2 * np.pi, 0.1 * np.pi, [0.0055, 0.0005, 0.05]
    times, x, p = np.linspace(0, 25, 101), np.linspace(-3, 3, 61), np.linspace(-2, 2, 41)

    a, lower = qd.embed(qd.destroy(15), 0, dims), qd.embed(qd.destroy(2), 1, dims)
    seen = {"cavity": a.dag() @ a, "atom": lower.dag() @ lower}
    H = omega * (seen["cavity"] + seen["atom"]) + g * (a + a.dag()) @ (lower + lower.dag())
    # Part of the atom is in its ground state, so that the field has a phase.
    psi0 = 0.6 * qd.basis(dims, (0, 0)) + 0.8j * qd.basis(dims, (0, 1))
    result = qd.mesolve(H, psi0, times, [a, a.dag(), lower], rates=rates, observables=seen)

    b, s = qutip.destroy(15) & qutip.qeye(2), qutip.qeye(15) & qutip.destroy(2)
    counts = {"cavity": b.dag() * b, "atom": s.dag() * s}
    peer = qutip.mesolve(
        omega * (counts["cavity"] + counts["atom"]) + g * (b + b.dag()) * (s + s.dag()),
        0.6 * qutip.basis([15, 2], [0, 0]) + 0.8j * qutip.basis([15, 2], [0, 1]),
        times,
        [np.sqrt(rate) * L for rate, L in zip(rates, [b, b.dag(), s], strict=True)],
        e_ops=counts,
        options=TIGHT,
    )

    assert_states_agree(result, peer.states)
    for name in seen:
        assert_allclose(result.expect[name], peer.e_data[name], rtol=0, atol=TOL)
    swapped = 21  # just after the excitation has moved into the cavity
    wigner = qd.wigner(qd.ptrace(result.states[swapped], 0, dims), x, p)
    assert_allclose(wigner, qutip.wigner(peer.states[swapped].ptrace(0), x, p), rtol=0, atol=TOL)
    assert wigner.min() < -0.05


def test_landau_zener_sweep():
    gap, speed, times = np.pi, 4 * np.pi, np.linspace(-20, 20, 201)
    bias = qd.signals.Linear([-20, 20], [-20 * speed, 20 * speed])
    result = qd.sesolve(gap / 2 * qd.sigmax() + bias * qd.sigmaz() / 2, qd.basis(2, 0), times)

    H = [gap / 2 * qutip.sigmax(), [qutip.sigmaz() / 2, lambda t: speed * t]]
    assert_states_agree(result, qutip.sesolve(H, qutip.basis(2, 0), times, options=TIGHT).states)
    # The formula is for an endless sweep. This one's ends are mixed by gap / bias.
    stays = np.exp(-np.pi * gap**2 / (2 * speed))
    assert abs(abs(result.final[0]) ** 2 - stays) < gap / (20 * speed)


def test_floquet_modes_of_a_strongly_driven_qubit():
    gap, bias, omega = 0.4 * np.pi, 0.7, 2 * np.pi
    period, amplitudes = 2 * np.pi / omega, omega * np.linspace(0.5, 8, 6)
    times = period * np.array([0, 0.3, 0.85])

    def solve(amplitude):
        detuning = bias + qd.signals.Cosine(amplitude, omega)
        return qd.floquet((gap * qd.sigmax() + detuning * qd.sigmaz()) / 2, period, times=times)

    found = qd.sweep(solve, {"amplitude": amplitudes}).check().values

    for i, amplitude in enumerate(amplitudes):
        H = [
            (gap * qutip.sigmax() + bias * qutip.sigmaz()) / 2,
            [amplitude * qutip.sigmaz() / 2, lambda t: np.cos(omega * t)],
        ]
        peer = qutip.FloquetBasis(qutip.QobjEvo(H), period, options=TIGHT)
        assert_allclose(found.quasienergies[i], peer.e_quasi, rtol=0, atol=TOL / period)
        modes = np.array([np.hstack(dense(peer.mode(t))) for t in times])
        # A mode's phase is a convention, but it is the same at all times.
        phases = np.sum(modes[0].conj() * found.modes[i, 0], axis=0)
        assert_allclose(found.modes[i], modes * phases, rtol=0, atol=TOL)


def test_birth_and_death_of_a_photon():
    levels, kappa, thermal, ntraj = 5, 1 / 0.129, 0.063, 4000
    times, rates = np.linspace(0, 0.6, 31), [kappa * (1 + thermal), kappa * thermal]
    a, n = qd.destroy(levels), qd.number(levels)
    options = {"key": jax.random.key(0), "ntraj": ntraj, "observables": {"n": n}}
    result = qd.mcsolve(n, qd.basis(levels, 1), times, [a, a.dag()], rates=rates, **options)

    b = qutip.destroy(levels)
    jumps = [np.sqrt(rates[0]) * b, np.sqrt(rates[1]) * b.dag()]
    peer = qutip.mesolve(b.dag() * b, qutip.basis(levels, 1), times, jumps, options=TIGHT)
    mean, square = (qutip.expect((b.dag() * b) ** k, peer.states) for k in (1, 2))
    stderr = np.sqrt((square - mean**2)[1:] / ntraj)  # each trajectory is in a Fock state

    assert result.ok
    assert_allclose((result.expect["n"] - mean)[1:] / stderr, 0, atol=4)
    assert_allclose(result.stderr["n"][1:] / stderr, 1, rtol=0.15)
    # The record of the jumps accounts for every photon of every trajectory.
    channels, when = np.asarray(result.jump_channels), np.asarray(result.jump_times)
    changes = 1.0 * (channels == 1) - (channels == 0)
    photons = np.array([1 + (changes * (when <= t)).sum(axis=1) for t in times]).T
    assert_allclose(result.samples["n"], photons, rtol=0, atol=1e-12)
    # The first jump is a birth in proportion to its rate.
    first = channels[channels[:, 0] >= 0, 0]
    share = 2 * rates[1] / (rates[0] + 2 * rates[1])
    assert abs(first.mean() - share) < 4 * np.sqrt(share * (1 - share) / len(first))


def test_resonance_fluorescence():
    # A detuning and dephasing make the triplet lopsided, so that the sign of ω matters.
    rabi, detuning, rates = 5.0, 1.5, [1.0, 0.15]
    delays, omegas = np.linspace(0, 8, 81), np.linspace(-10, 10, 100)
    lower, excited = qd.sigmam(), qd.sigmap() @ qd.sigmam()
    H, jumps = detuning * excited + rabi / 2 * qd.sigmax(), [lower, qd.sigmaz()]
    steady = qd.steadystate(H, jumps, rates=rates)
    g1 = qd.correlation(H, None, delays, jumps, lower.dag(), lower, rates=rates)
    g2 = qd.correlation(H, None, delays, jumps, excited, lower, C=lower.dag(), rates=rates)
    triplet = qd.spectrum(H, omegas, jumps, lower, rates=rates)
    assert steady.ok and g1.ok and g2.ok and triplet.ok

    s = qutip.sigmam()
    H = detuning * s.dag() * s + rabi / 2 * qutip.sigmax()
    jumps = [np.sqrt(rates[0]) * s, np.sqrt(rates[1]) * qutip.sigmaz()]
    rho = qutip.steadystate(H, jumps)
    first = qutip.correlation_2op_1t(H, None, delays, jumps, s.dag(), s, options=TIGHT)
    second = qutip.correlation_3op_1t(
        H, None, delays, jumps, s.dag(), s.dag() * s, s, options=TIGHT
    )
    lines = qutip.spectrum(H, omegas, jumps, s.dag(), s)

    assert_allclose(steady.state, rho.full(), rtol=0, atol=1e-13)
    assert_allclose(g1.values, first, rtol=0, atol=TOL)
    assert_allclose(g2.values, second, rtol=0, atol=TOL)
    assert_allclose(triplet.values, lines, rtol=0, atol=1e-12)
    assert_allclose(triplet.coherent, abs(qutip.expect(s, rho)) ** 2, rtol=0, atol=1e-13)
    assert abs(g2.values[0]) < 1e-13 and np.abs(lines - lines[::-1]).max() > 0.01


def test_cat_qubit_under_two_photon_loss():
    levels, loss, times, alphas = 20, 0.02, np.linspace(0, 2, 11), np.array([1.0, 1.5, 2.0])
    parity = qd.parity(levels)

    def inflate(alpha):
        a = qd.destroy(levels)
        jumps, rates, seen = [a @ a - alpha**2, a], [1.0, loss], {"parity": parity}
        result = qd.mesolve(0 * a, qd.basis(levels, 0), times, jumps, rates=rates, observables=seen)
        return result.expect["parity"][-1], result

    slopes, results = jax.jit(jax.vmap(jax.grad(inflate, has_aux=True)))(alphas)

    def peer(alpha):
        b = qutip.destroy(levels)
        jumps = [b * b - alpha**2, np.sqrt(loss) * b]
        return qutip.mesolve(0 * b, qutip.basis(levels, 0), times, jumps, options=TIGHT).states

    for i, alpha in enumerate(alphas):
        assert_states_agree(jax.tree.map(lambda leaf, i=i: leaf[i], results), peer(alpha))
        near = [
            peer(alpha + k * 2e-3)[-1].diag() @ (-1.0) ** np.arange(levels) for k in (-2, -1, 1, 2)
        ]
        assert_allclose(slopes[i], np.dot(near, [1, -8, 8, -1]) / (12 * 2e-3), rtol=0, atol=TOL)


def test_continuously_measured_qubit():
    rabi, strength, decay, eta, ntraj = 3.0, 0.5, 0.2, 0.6, 2000
    times = np.linspace(0, 2, 21)
    model = (rabi / 2 * qd.sigmax(), qd.basis(2, 0))
    jumps, seen = [np.sqrt(decay) * qd.sigmam()], {"z": qd.sigmaz()}
    options = {"measured": [strength * qd.sigmaz()], "efficiency": eta, "observables": seen}
    result = qd.smesolve(*model, times, jumps, key=jax.random.key(0), ntraj=ntraj, **options)

    H, L = rabi / 2 * qutip.sigmax(), strength * qutip.sigmaz()
    unseen = [np.sqrt(decay) * qutip.sigmam(), np.sqrt(1 - eta) * L]
    rho0 = qutip.fock_dm(2, 0)
    mean = qutip.mesolve(H, rho0, times, [*unseen, np.sqrt(eta) * L], options=TIGHT).states
    gaps = result.expect["z"] - qutip.expect(qutip.sigmaz(), mean)
    assert result.ok
    assert_allclose(gaps[1:] / result.stderr["z"][1:], 0, atol=4)

    # QuTiP draws a current, and the filter follows QuTiP's trajectory from that alone.
    edges = np.linspace(0, 2, 2001)
    fine = {"dt": 1e-3, "method": "platen", "store_measurement": "middle", "progress_bar": False}
    peer = qutip.smesolve(
        H, rho0, edges, unseen, [np.sqrt(eta) * L], ntraj=1, seeds=1, options=fine
    )
    record = np.real(peer.measurement[0]).T
    filtered = qd.filter_record(*model, edges, jumps, record=record, **options)
    assert filtered.ok
    assert_allclose(filtered.states, dense(peer.states), rtol=0, atol=1e-3)  # first order in dt

    # For currents that are constant in each bin, the filter is a product of exponentials.
    kick = np.sqrt(eta) * (qutip.spre(L) + qutip.spost(L.dag()))
    drift = qutip.liouvillian(H, [*unseen, np.sqrt(eta) * L]) - kick * kick / 2
    rho = rho0
    for current in record[:, 0]:
        rho = (1e-3 * (drift + current * kick)).to("dense").expm()(rho)
    assert_allclose(filtered.final, (rho / rho.tr()).full(), rtol=0, atol=TOL)
