"""A `cutoff` with dissipation, on many sites, and with traced numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.engines.native import library
from quantumdyn.operators.carriers import Terms
from quantumdyn.operators.driven import as_time_operator
from quantumdyn.operators.dropped import FOR_EVER, records_in
from quantumdyn.operators.jumps import as_jumps
from quantumdyn.operators.validity import approximation_fails
from quantumdyn.parallel.callbacks import calls_back
from quantumdyn.parallel.program import Program

FLAGGED = qd.Status.FAST_ENVELOPE
KAPPA, KEY = 0.06, jax.random.key(0)


def fails(H, jumps=(), rates=None, *, level=None, until=600.0):
    """The check of a solve from one level, or else of any state, on the host."""
    H = as_time_operator(H, "H")
    occupied = None if level is None else 1.0 * (np.arange(H.shape[0]) == level)
    (record,) = records_in((H, as_jumps(jumps, rates, H)))
    with np.errstate(all="ignore"):
        return approximation_fails(Terms(record), (), np.array([0.0, until]), occupied)


def qubit_and_cavity(cutoff, levels=2, *, g=0.3, qubit=24, frame=None, on_cavity=0, on_qubit=0):
    """H in a frame, and the two lowering operators. The excited qubit is the level `levels`."""
    q, a = (qd.embed(qd.destroy(n), site, (2, levels)) for site, n in enumerate((2, levels)))
    nq, na, xq, xa = q.dag() @ q, a.dag() @ a, q + q.dag(), a + a.dag()
    H = qubit * nq + 30 * na + g * xq @ xa
    for amplitude, omega, x in ((on_cavity, 30, xa), (on_qubit, qubit, xq)):
        H = H + s.Cosine(amplitude, omega) * x if amplitude else H
    return qd.RotatingFrame([nq, na], [frame or qubit, 30]).hamiltonian(H, cutoff=cutoff), q, a


@pytest.mark.parametrize("dephases", [False, True])
def test_decay_through_a_dropped_coupling_is_flagged_and_the_cure_gives_its_rate(dephases):
    def solve(cutoff):
        H, q, a = qubit_and_cavity(cutoff, frame=24 if cutoff < 6 else 30)
        jump, n = (q.dag() @ q if dephases else a), {"n": q.dag() @ q}
        return qd.mesolve(H, qd.basis(4, 2), [0, 5000], [jump], rates=[KAPPA], observables=n)

    with pytest.warns(qd.AccuracyWarning, match="Purcell decay. Leave `cutoff` out, or raise it"):
        assert solve(3).status == FLAGGED
    cured, events = solve(15), KAPPA * (0.3 / 6) ** 2 * 5000
    expected = (1 + np.exp(-2 * events)) / 2 if dephases else np.exp(-events)
    assert cured.ok
    assert_allclose(cured.expect["n"][-1], expected, atol=4e-3)


@pytest.mark.parametrize(
    "solver", ["propagator", "mcsolve", "smesolve", "filter_record", "non-Hermitian"]
)
def test_every_solver_of_motion_flags_purcell_decay(solver):
    (H, _, a), ket, times = qubit_and_cavity(3), qd.basis(4, 2), [0, 20]
    jumps, random = [KAPPA**0.5 * a], {"key": KEY, "ntraj": 2}
    solve = {
        "propagator": lambda: qd.propagator(H, times, jumps),
        "mcsolve": lambda: qd.mcsolve(H, ket, times, jumps, **random),
        "smesolve": lambda: qd.smesolve(H, ket, times, measured=jumps, **random),
        "filter_record": lambda: qd.filter_record(H, ket, times, measured=jumps, record=[0]),
        "non-Hermitian": lambda: qd.sesolve(H - 0.5j * KAPPA * a.dag() @ a, ket, times),
    }[solver]
    with pytest.warns(qd.AccuracyWarning, match="Purcell"):
        assert solve().status == FLAGGED


def test_a_line_that_purcell_decay_widens_is_flagged_though_the_steady_state_is_right():
    H, q, a = qubit_and_cavity(3)
    with pytest.warns(qd.AccuracyWarning, match="Purcell"):
        assert qd.spectrum(H, [0.0], [a, q], q.dag(), rates=[KAPPA, 1e-4]).status == FLAGGED
    assert not fails(H, [a, q], [KAPPA, 1e-4], level=0, until=FOR_EVER)
    # A correlation evolves |e⟩⟨g|, which has no diagonal.
    with pytest.warns(qd.AccuracyWarning, match="Purcell"):
        qd.mesolve(H, np.outer(qd.basis(4, 2), qd.basis(4, 0)), [0, 300], [KAPPA**0.5 * a])


def test_a_lent_decay_counts_if_it_has_the_time_and_is_no_small_correction():
    H, q, a = qubit_and_cavity(3)
    purcell = KAPPA * (0.3 / 6) ** 2
    assert fails(H, [a], [KAPPA], level=2, until=2e-3 / purcell)
    assert not fails(H, [a], [KAPPA], level=2, until=5e-4 / purcell)
    assert not fails(H, [a], [KAPPA], level=0, until=300)
    assert fails(H, [a, q], [KAPPA, 15 * purcell], level=2)
    assert not fails(H, [a, q], [KAPPA, 40 * purcell], level=2)
    assert fails(H, [a], [s.FlatTop(KAPPA, 100, 200, 1)], level=2)
    assert not fails(H, [a], [s.FlatTop(KAPPA, 700, 800, 1)], level=2)
    lossy = H - 0.5j * KAPPA * a.dag() @ a
    assert not fails(lossy - 20j * purcell * q.dag() @ q, level=2)


def test_fast_motion_that_leaves_the_qubit_undamped_hides_no_purcell_decay():
    H, _, a = qubit_and_cavity(3, 20, on_cavity=0.15)
    assert fails(H, [a], [KAPPA], level=26, until=50)
    H, q, a = qubit_and_cavity(3, on_qubit=0.1)
    assert fails(H, [a], [KAPPA], level=0)
    # Nor does dephasing, which moves no population by itself.
    H, q, a = qubit_and_cavity(3)
    assert fails(H, [a, q.dag() @ q], [KAPPA, 0.01], level=2)


def test_optical_pumping_by_a_dropped_laser_is_flagged():
    def flip(i, j):
        return np.outer(np.eye(3)[i], np.eye(3)[j])

    H0 = np.diag([0.0, 7, 30])
    H = H0 + s.Cosine(0.3, 36) * (flip(0, 2) + flip(2, 0))
    H = qd.RotatingFrame(H0).hamiltonian(H, cutoff=3)
    assert fails(H, [flip(0, 2), flip(1, 2)], [0.1, 0.1], level=0)
    assert not fails(H, [flip(0, 2)], [0.1], level=0)


def test_a_jump_that_a_cutoff_dropped_is_flagged():
    jump = qd.RotatingFrame(qd.number(2), 30).operator(qd.destroy(2), cutoff=3)
    with pytest.warns(qd.AccuracyWarning, match="dissipation moves population"):
        qd.mesolve(qd.sigmaz(), qd.basis(2, 1), [0, 1], [jump])


@pytest.mark.parametrize("qubit", [30, 24])
@pytest.mark.parametrize("g", [0.05, 1.5])
def test_counter_rotating_terms_of_a_damped_cavity_with_a_qubit_raise_no_alarm(qubit, g):
    H, q, a = qubit_and_cavity(15, 8, g=g, qubit=qubit, frame=30, on_cavity=0.05)
    jumps = [a, q, q.dag() @ q, a.dag()]
    for rates in ([KAPPA, 0, 0, 0], [KAPPA, 1e-4, 0, 0], [KAPPA, 0, 1e-3, 1e-3]):
        assert not fails(H, jumps, rates, level=8, until=FOR_EVER)


def test_counter_rotating_terms_of_a_damped_kerr_cavity_raise_no_alarm():
    a, n = qd.destroy(20), qd.number(20)
    x = a + a.dag()
    H = 30 * n - 0.005 * x @ x @ x @ x + s.Cosine(0.2, 30) * x
    H = qd.RotatingFrame(n, 30).hamiltonian(H, cutoff=15)
    assert qd.mesolve(H, qd.basis(20, 0), [0, 3000], [a, n], rates=[0.1, 0.01], tol=1e-5).ok


def excited(kappa, g=0.3):
    H, q, a = qubit_and_cavity(3, g=g)
    result = qd.mesolve(H, qd.basis(4, 2), [0, 300], [a, q], rates=[kappa, 1e-3])
    return result.final[2, 2].real, result.status


def test_traced_rates_and_couplings_are_checked_member_by_member():
    both = jax.vmap(jax.vmap(jax.grad(excited, has_aux=True), (0, None)), (None, 0))
    _, status = jax.jit(both)(np.array([1e-3, KAPPA, np.nan]), np.array([0.01, 0.3]))
    assert status.tolist() == [[0, 0, qd.Status.BAD_RATE], [0, FLAGGED, qd.Status.BAD_RATE]]


@pytest.mark.medium
@pytest.mark.usefixtures("single")
def test_the_compiled_check_of_a_large_batch_agrees():
    H, q, a = qubit_and_cavity(3)

    def status(kappa):
        return qd.mesolve(H, qd.basis(4, 2), [0, 300], [a, q], rates=[kappa, 1e-3], tol=1e-2).status

    kappas = np.resize([1e-3, KAPPA], 300).astype(np.float32)
    lowered = jax.jit(jax.vmap(status)).lower(kappas)
    assert "callback" not in lowered.as_text()
    assert lowered.compile()(kappas).tolist() == [0, FLAGGED] * 150


N, X = qd.number(2), qd.sigmax()
FRAME = qd.RotatingFrame(N, 30)


def flipped(detuning):
    envelope = s.Piecewise([0, 20], [0.1])
    H = FRAME.hamiltonian(30 * N + (envelope * s.Cosine(1, 24)).shift(1) * X, cutoff=3)
    return qd.sesolve(H + detuning * N, [1, 0], [0, 20]).status


@pytest.mark.medium
def test_a_program_calls_back_only_where_it_may():
    detunings = np.array([-6.0, 1.0])
    batched = jax.jit(jax.vmap(flipped))
    assert "callback" in batched.lower(detunings).as_text()
    assert batched(detunings).tolist() == [FLAGGED, 0]
    exporter = jax.export.export(
        batched, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(library.TARGET)]
    )
    assert "callback" not in exporter(detunings).mlir_module()


def test_a_job_takes_the_check_for_no_callback_of_its_own():
    program = Program(flipped, {"detuning": jax.ShapeDtypeStruct((), float)})
    assert not calls_back(program)
    assert qd.sweep(flipped, {"detuning": [-6.0, 1.0]}).status.tolist() == [FLAGGED, 0]


def chain(count, *, drive=30, J=0.05):
    """Driven qubits, each in its own frame, with an exchange that is added after embedding."""
    dims = [2] * count
    one = FRAME.hamiltonian(30 * N + s.Cosine(0.1, drive) * X, cutoff=3)
    a = [qd.embed(qd.destroy(2), i, dims) for i in range(count)]
    H = sum(qd.embed(one, i, dims) for i in range(count))
    H += sum(J * (p.dag() @ q + q.dag() @ p) for p, q in itertools.pairwise(a))
    return H, [x.dag() @ x for x in a], a


ADDED = {
    "detuning": lambda n: -6 * n[7],
    "flux pulse": lambda n: s.FlatTop(-6, 0, 30, 1) * n[7],
    "modulation": lambda n: s.Cosine(3, 6) * n[7],
    "a neighbour's state": lambda n: -6 * n[7] @ n[8],
    "more neighbours than a cluster holds": lambda n: -0.4 * n[0] @ sum(n[1:16]),
}


@pytest.mark.parametrize("name", ADDED)
def test_what_is_added_to_a_long_chain_can_make_a_dropped_term_resonant(name):
    H, n, _ = chain(20, drive=24)
    assert fails(H + ADDED[name](n))


@pytest.mark.parametrize("drive", [30, 24])
def test_a_long_chain_with_weak_couplings_raises_no_alarm(drive):
    H, n, a = chain(70, drive=drive)
    assert not fails(H + sum(0.02 * p @ q for p, q in itertools.pairwise(n)) + 0.1 * n[3])
    assert not fails(H, a, [0.01] * 70)


def test_purcell_decay_is_found_in_a_long_chain():
    dims = [2] * 30
    H, _, a = qubit_and_cavity(3)
    H = qd.embed(H, 4, dims)
    assert fails(H, [qd.embed(a, 4, dims)], [KAPPA])
    assert not fails(H, [qd.embed(a, 6, dims)], [KAPPA])


def test_a_ket_of_thirteen_qubits_is_checked_on_the_levels_that_it_reaches():
    dims = [2] * 13
    H = qd.embed(FRAME.hamiltonian(30 * N + s.Cosine(0.1, 24) * X, cutoff=3), 2, dims)
    H = H - 6 * qd.embed(N, 2, dims) @ qd.embed(N, 12, dims)
    assert qd.sesolve(H, qd.basis(2**13, 0), [0, 5]).ok
    with pytest.warns(qd.AccuracyWarning, match="may be resonant"):
        qd.sesolve(H, qd.basis(2**13, 1), [0, 5])


@pytest.mark.medium
def test_a_matrix_product_state_is_checked_with_a_traced_detuning():
    H, n, _ = chain(14, drive=24, J=0.0)
    state = qd.mps.product_state([[1, 0]] * 14)

    def status(detuning):
        return qd.mps.evolve(H + detuning * n[7], state, [0, 5], max_bond=1).status

    assert jax.jit(jax.vmap(status))(jnp.array([-6.0, 1.0])).tolist() == [FLAGGED, 0]
