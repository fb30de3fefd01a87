"""The native engine: when it is chosen, that it compiles nothing, and that nothing crashes it."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from references import lindbladian, lowering, random_hermitian, random_ket, random_matrix
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.engines import primitive
from quantumdyn.engines.native import library
from quantumdyn.solvers import dispatch


def rabi(amplitude, detuning=0.0):
    H = detuning * qd.sigmaz() / 2 + s.FlatTop(amplitude, 0, 3, 1) * qd.sigmax() / 2
    return qd.sesolve(H, qd.basis(2, 0), [0, 3])


def flipped(amplitude):
    return abs(rabi(amplitude).final[1]) ** 2


def ising(sites, field=0.9):
    z, x = ([qd.embed(a, i, [2] * sites) for i in range(sites)] for a in (qd.sigmaz(), qd.sigmax()))
    return -sum(z[i] @ z[i + 1] for i in range(sites - 1)) - field * sum(x)


def cavity(levels, drive=1.0, **options):
    a = qd.destroy(levels)
    H = 0.3 * qd.number(levels) + drive * (a + a.dag())
    return qd.mesolve(H, qd.basis(levels, 0), [0, 1, 4], [a], **options)


def test_a_plain_call_compiles_nothing(compilations):
    for levels in (7, 23):
        a, lower = qd.tensor(qd.destroy(levels), qd.eye(2)), qd.embed(qd.sigmam(), 1, (levels, 2))
        pulse = s.Function(lambda t, n=levels: jnp.exp(-t / n)) + s.Cubic(
            [0, 1, 2, 3], [0, 1, 1, 0]
        )
        H = qd.plus_hc(a.dag() @ lower) + 0.01 * pulse * (a + a.dag())
        ket = qd.tensor(qd.coherent(levels, 0.1), qd.basis(2, 0))
        seen = {"n": a.dag() @ a, "a": a}
        results = [
            qd.sesolve(H, ket, np.linspace(0, 3, levels), observables=seen),
            qd.mesolve(H, qd.ket2dm(ket), [0, 3], [a], rates=[0.1], observables=seen),
            qd.mesolve(0 * a, qd.thermal_dm(2 * levels, 0.1), [0, 1], [lower]),
            qd.propagator(H, [0, 1]),
        ]
        periodic = qd.number(levels) + s.Cosine(0.01, 2.0) * qd.parity(levels)
        assert isinstance(qd.floquet(periodic, np.pi, times=[0, 1]).modes, jax.Array)
        assert all(
            isinstance(x.final, jax.Array) and x.stats["engine"] == "native" for x in results
        )
    assert not compilations


@pytest.mark.medium
@pytest.mark.parametrize("drive", [0.0, 0.05])
def test_a_correlation_is_native_and_keeps_its_selection_rule(drive):
    a, delays = qd.destroy(6), np.linspace(0, 3, 7)

    def kerr_cavity(drive):
        return 0.7 * a.dag() @ a + 0.9 * a.dag() @ a.dag() @ a @ a + drive * (a + a.dag())

    def anomalous(drive):
        return qd.correlation(kerr_cavity(drive), qd.basis(6, 1), delays, [a], a, a)

    A = lowering(6)
    generator = lindbladian(np.asarray(kerr_cavity(drive)), [A])
    kicked = (A @ np.diag(np.eye(6)[1])).T.ravel()
    exact = np.array([A.ravel() @ expm(delay * generator) @ kicked for delay in delays])
    # ⟨a(τ) a(0)⟩ is of second order in the drive. Without the Kerr term it would be zero.
    assert abs(exact).max() >= 0.05 * drive**2

    for engine in ("native", "xla"):
        with qd.engine(engine):
            found = jax.jit(anomalous)(drive)
        assert found.ok and found.values.any() == (drive != 0)
        assert_allclose(found.values, exact, rtol=0, atol=min(found.noise, 1e-8 * drive**2))


def test_a_traced_solve_is_one_call_with_no_loop():
    text = jax.jit(jax.vmap(flipped)).lower(np.ones(5)).as_text()
    assert text.count(f"@{library.TARGET}") == 1 and "while" not in text and "callback" not in text


def test_a_program_is_not_reused_across_a_switch_to_xla_and_another_platform_lowers_to_it():
    solve = jax.jit(lambda x: qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1]))
    with qd.engine("xla"):
        forced = solve(1.0)
    assert (solve(1.0).stats["engine"], forced.stats["engine"]) == ("native", "xla")
    text = solve.trace(1.0).lower(lowering_platforms=("cuda",)).as_text()
    assert library.TARGET not in text and "while" in text


def test_batches_nest_and_shard():
    amplitudes, detunings = np.linspace(0, 2, 8), np.array([0.0, 1, 2])
    nested = jax.vmap(jax.vmap(rabi, (None, 0)), (0, None))(amplitudes, detunings).final
    assert_array_equal(nested[5, 2], rabi(amplitudes[5], 2.0).final)
    assert_allclose(abs(nested[:, 0, 1]), abs(np.sin(amplitudes)), atol=1e-8)
    specs = {"in_specs": PartitionSpec("points"), "out_specs": PartitionSpec("points")}
    sharded = jax.shard_map(jax.vmap(flipped), mesh=Mesh(jax.devices()[:4], "points"), **specs)
    assert_allclose(jax.jit(sharded)(amplitudes), np.sin(amplitudes) ** 2, atol=1e-8)
    assert jax.vmap(flipped)(np.zeros(0)).shape == (0,)


GRID = qd.grid.Grid(x=(-8, 8, 32))
LEFT_TO_XLA = {
    "a `method`": lambda: qd.propagator(qd.sigmax(), [0, 1], method=qd.methods.Taylor()),
    "grids": lambda: qd.sesolve(
        qd.grid.hamiltonian(GRID, np.square), qd.grid.gaussian(GRID), [0, 1]
    ),
    "`devices`": lambda: qd.sesolve(qd.sigmax(), [1, 0], [0, 1], devices=jax.devices()[:2]),
    "`cbrt`": lambda: qd.propagator(s.Function(jnp.cbrt) * qd.sigmax(), [1, 2]),
}


@pytest.mark.parametrize("reason", LEFT_TO_XLA)
def test_what_it_lacks_is_left_to_the_other_engine_or_named(reason):
    assert jax.eval_shape(LEFT_TO_XLA[reason]).stats["engine"] == "xla"
    with qd.engine("native"), pytest.raises(ValueError, match=reason):
        LEFT_TO_XLA[reason]()


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="'native' or 'xla'"), qd.engine("cuda"):
        pass


def test_without_the_build_a_solve_runs_on_xla(monkeypatch):
    monkeypatch.setattr(library, "built_levels", dict)
    assert jax.eval_shape(rabi, 1.0).stats["engine"] == "xla"
    with qd.engine("native"), pytest.raises(ValueError, match="compiler"):
        rabi(1.0)


@pytest.mark.parametrize("level", library.built_levels())
def test_every_instruction_set_gives_the_same_answers(level, monkeypatch):
    def solves():
        H = ising(11) + s.Cosine(0.3, 2) * qd.embed(qd.sigmay(), 9, [2] * 11)
        long = qd.sesolve(qd.jmat(9, "x"), qd.basis(19, 0), [0, 1e5])
        return [
            x.final
            for x in (rabi(1.0, 0.5), cavity(27), long, qd.sesolve(H, np.eye(1, 2048)[0], [0, 1]))
        ]

    widest, chosen = solves(), library.loaded(level)
    monkeypatch.setattr(library, "loaded", lambda: chosen)
    for found, expected in zip(solves(), widest, strict=True):
        assert_allclose(found, expected, atol=1e-8)


def test_threads_change_no_digit_and_may_share_the_engine():
    rng = np.random.default_rng(0)
    ket, H, dense = random_ket(rng, 2**14), ising(14), qd.exact_cut(random_hermitian(rng, 40))
    solves = [
        lambda: qd.sesolve(H, ket, [0, 0.5], observables={"H": H, "again": H}).final,
        lambda: cavity(130, tol=1e-3).final,
        lambda: qd.propagator(dense, [0, 1e5]).final,
        lambda: qd.sesolve(dense, ket[:40], [0, 1e5]).final,
    ]
    # Alone a solve has all the engine's threads. Side by side, some find them busy.
    alone = [np.asarray(solve()) for solve in solves]
    with ThreadPoolExecutor(3) as pool:
        for found, expected in zip(pool.map(lambda solve: solve(), solves), alone, strict=True):
            assert_array_equal(found, expected)


def test_a_looser_tol_takes_fewer_steps():
    H = s.Chirp(1, 1, 0.3) * qd.sigmax() + qd.sigmaz()
    loose, tight = (qd.sesolve(H, [1, 0], [0, 30], tol=x).stats["steps"] for x in (1e-3, 1e-11))
    assert loose < 0.6 * tight


@pytest.mark.parametrize("levels", [6, 24])
@pytest.mark.parametrize("drive", [1e-3, 1e-6, 1e-9])
def test_a_weak_drive_gives_moments_that_are_right_relative_to_their_size(levels, drive):
    a = qd.destroy(levels)
    seen = {"n": a.dag() @ a, "pairs": a.dag() @ a.dag() @ a @ a}
    photons = abs(drive * (1 - np.exp(-4 * (0.5 + 0.3j))) / (0.5 + 0.3j)) ** 2
    measured, saved = cavity(levels, drive, observables=seen).expect, cavity(levels, drive).final
    assert_allclose([measured["n"][-1], saved[1, 1]], photons, rtol=1e-5)
    assert_allclose([measured["pairs"][-1], 2 * saved[2, 2]], photons**2, rtol=1e-5)


@pytest.mark.medium
def test_seeded_models_of_every_size_and_stiffness_keep_the_promise():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        n, tol = int(rng.integers(1, 19)), 10 ** rng.uniform(-9, -3)
        a = lowering(n)
        H = 10 ** rng.uniform(-1, 1.5) * (a.T @ a + random_hermitian(rng, n))
        jumps = [10 ** rng.uniform(-2, 0.5) * x for x in (a, random_matrix(rng, n) / n)]
        ket, end = random_ket(rng, n), 10 ** rng.uniform(-1, 2)
        result = qd.mesolve(qd.exact_cut(H), ket, [0, end], jumps, tol=tol)
        exact = expm(end * lindbladian(H, jumps)) @ np.kron(ket.conj(), ket)
        assert np.linalg.norm(result.final.T.ravel() - exact) <= result.error + 1e-13
        assert result.ok


@pytest.fixture
def encoded(monkeypatch):
    """A problem with a bit of everything, as the engine is handed it."""
    caught = []

    def catch(problem):
        caught.append(problem)
        return primitive.solve_plainly(problem)

    monkeypatch.setattr(dispatch, "solve_plainly", catch)
    pulse = s.Piecewise([0, 0.5], [1]) * s.Function(lambda t: jnp.where(t < 0.2, t**3, jnp.sin(t)))
    cavity(5, 0.1 * pulse, observables={"a": qd.destroy(5)}, max_steps=100)
    return caught[0]


def test_a_damaged_description_is_refused_or_solved_and_never_crashes(encoded):
    rng, words = np.random.default_rng(0), np.frombuffer(encoded.description, np.int32)
    damaged = [words[:length] for length in range(0, len(words), 7)]
    for place in [*range(len(words)), *rng.integers(len(words), size=500)]:
        damaged.append(words.copy())
        damaged[-1][place] = rng.choice([-1, 0, 1, 2, words[place] + 1, 2**31 - 1, -(2**31)])
    refusals = []
    for description in damaged:
        try:
            primitive.solve_plainly(encoded._replace(description=description.tobytes()))
        except ValueError as error:
            refusals.append(str(error))
    assert len(damaged) / 3 < len(refusals) < len(damaged)
    assert all("the description has a wrong" in message for message in refusals)


def test_a_buffer_of_the_wrong_size_is_refused(encoded):
    with pytest.raises(ValueError, match=r"wrong (start|length) of an array"):
        primitive.solve_plainly(encoded._replace(buffers=[x.ravel()[:2] for x in encoded.buffers]))
    short = encoded.types._replace(final=jax.ShapeDtypeStruct((4, 5, 1), complex))
    with pytest.raises(ValueError, match="wrong size of an output"):
        primitive.solve_plainly(encoded._replace(types=short))


def started(script):
    head = "import numpy as np, quantumdyn as qd\n"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", head + textwrap.dedent(script)], **pipes)


@pytest.mark.medium
def test_a_long_solve_in_a_process_shows_a_bar_and_stops_on_an_interrupt():
    process = started("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        H = qd.jmat(500, "z") + qd.signals.Cosine(1, 1) * qd.jmat(500, "x")
        try:
            qd.sesolve(H, qd.basis(1001, 0), [0, 1e4], max_steps=10**8, tol=1e-3)
        except KeyboardInterrupt:
            print("stopped", qd.sesolve(H, qd.basis(1001, 0), [0, 1e-3]).ok)
    """)
    with process:
        while (character := process.stderr.read(1)) not in ("%", ""):
            pass
        os.kill(process.pid, signal.SIGINT)
        assert character == "%" and process.communicate(timeout=30)[0] == "stopped True\n"


@pytest.mark.medium
@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limit on the address space")
def test_memory_that_runs_out_in_a_process_is_a_too_large_error():
    process = started("""
        import resource
        H = sum(qd.embed(qd.sigmax(), site, [2] * 23) for site in range(23))
        ket = qd.basis(2**23, 0)
        qd.propagator(qd.jmat(20, "x"), [0, 1])
        pages = int(open("/proc/self/statm").read().split()[0])
        room = pages * resource.getpagesize() + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        try:
            qd.sesolve(H, ket, [0, 1], save_states=False)
        except qd.TooLargeError as error:
            print(error)
    """)
    with process:
        assert "do not fit into the free memory" in process.communicate(timeout=120)[0]


@pytest.mark.parametrize(("levels", "reach"), [(100, 0.92), (300, 0.98), (700, 1)])
def test_a_brief_bounce_off_the_top_level_is_seen(levels, reach):
    a = qd.destroy(levels)
    H = qd.number(levels) + reach * levels**0.5 / 2 * (a + a.dag())
    with pytest.warns(qd.AccuracyWarning, match="reached the top"):
        qd.sesolve(H, qd.basis(levels, 0), [0, 2 * np.pi])


def test_a_late_pulse_and_a_traced_amplitude_in_single_precision_raise_no_alarm():
    late = qd.sesolve(s.FlatTop(10, 0, 0.3, 0.1).shift(1e6) * qd.sigmax(), [1, 0], [0, 2e6])
    assert abs(late.final[0] - np.cos(2)) <= late.error <= 1e-8
    with qd.precision("single"):
        driven = jax.jit(
            lambda x: qd.sesolve(qd.sigmaz() + s.Cosine(x, 2) * qd.sigmax(), [1, 0], [0, 100])
        )
        assert driven(0.3).ok


@pytest.mark.parametrize("energy", [1e12, 1e19, 1e30, 1e300])
@pytest.mark.parametrize("levels", [6, 60, 2000])
def test_absurd_units_end_at_once_and_are_not_ok(levels, energy):
    def status(x):
        H = x * (qd.number(levels) + qd.position(levels))
        return qd.sesolve(H, qd.basis(levels, 0), [0, 1]).status

    assert jax.jit(status)(energy) in (
        qd.Status.INACCURATE,
        qd.Status.STEP_LIMIT,
        qd.Status.NOT_FINITE,
        qd.Status.TRUNCATED,
    )


# The ways to write a pulse in pieces, with its area from 0 to 2 and that area's slope by the edge.
IN_PIECES = {
    "select": (lambda t, e: jnp.select([t < e, t < 1], [t, 1.0], 0.5), 1.08, -0.4),
    "piecewise": (lambda t, e: jnp.piecewise(t, [t < e, t > 1], [lambda t: t, 0.5, 1]), 1.08, -0.4),
    "floor division": (lambda t, e: (t - 1) // e / 4, -0.25, 0),
    "choose": (lambda t, e: jnp.choose((t > e).astype(int), [t, 0.5], mode="clip"), 0.88, 0.1),
    "any": (lambda t, e: jnp.any(abs(t - jnp.array([0.0, 2.0])) < e), 1.2, 2),
    "argmin": (lambda t, e: jnp.argmin(abs(t - jnp.array([0, e, 2]))) / 2, 1.2, -0.5),
}


@pytest.mark.medium
@pytest.mark.parametrize("name", IN_PIECES)
def test_a_pulse_in_pieces_is_solved_natively(name):
    shape, area, slope = IN_PIECES[name]

    def angle(edge):
        H = s.Function(lambda t: shape(t, edge)) * qd.sigmax()
        final = qd.sesolve(H, [1, 0], [0, 2], tol=1e-10).final
        return jnp.arctan2(-final[1].imag, final[0].real)

    with qd.engine("native"):
        assert_allclose(jax.jit(jax.value_and_grad(angle))(0.6), (area, slope), atol=1e-8)
