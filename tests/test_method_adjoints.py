"""The reverse steps that methods on XLA take themselves, against derivatives of dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import finite_difference, integrate, random_hermitian, random_ket
from scipy.linalg import expm, expm_frechet

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn import methods
from quantumdyn import signals as s
from quantumdyn.engines.xla.checkpoints import Checkpoints
from quantumdyn.methods import krylov

pytestmark = pytest.mark.xla
RING = g.Grid(x=(0, 2 * np.pi, 16), periodic="x", edge_limit=2)
X = np.linspace(0, 2 * np.pi, 16, endpoint=False)
KINETIC = np.asarray(g.hamiltonian(RING, lambda x: 0 * x, mass=4.0))
BRA = np.exp(np.cos(X) + 1j * np.sin(2 * X)) / 6


def overlap(result):
    return (jnp.vdot(BRA, result.final) * (1 + 0.5j)).real


def differences(f, point):
    def along(i):
        return finite_difference(lambda x: f(point + x * np.eye(len(point))[i]), 0.0)

    return np.array([along(i) for i in range(len(point))])


@pytest.mark.medium
@pytest.mark.parametrize(
    "form", ["signal", "potential", "function", "absorbed", "absorbed potential"]
)
def test_split_gradients_at_rest_at_zero_drive_and_in_motion(form):
    """At the first point splitting is exact for the state, and so says nothing of the gradient."""
    flat, loss = (
        np.ones(16) / 4,
        0.4 * (1 + np.cos(X)) * (form in ("absorbed", "absorbed potential")),
    )
    by_the_depth = form in ("potential", "function", "absorbed potential")

    def solve(x):
        depth, drive, frequency, end = x
        tone = s.Cosine(drive, frequency)
        H = g.hamiltonian(RING, lambda q: (depth if by_the_depth else 0) * jnp.cos(q), mass=4.0)
        if form == "function":
            H += g.potential(RING, lambda q, f: f * jnp.sin(q), args=[tone])
        else:
            H += tone * g.potential(RING, np.sin)
        if loss.any():
            H += g.potential(RING, lambda q: -0.4j * (1 + np.cos(q)))
        result = qd.sesolve(H, flat, [0, 1, end])
        assert result.stats["method"] == "Split6"
        return overlap(result)

    def reference(x):
        def matrix(t):
            V = x[0] * by_the_depth * np.cos(X) + x[1] * np.cos(x[2] * t) * np.sin(X)
            return KINETIC + np.diag(V - 1j * loss)

        return (np.vdot(BRA, integrate(matrix, flat, [0, x[3]])[-1]) * (1 + 0.5j)).real

    points = np.array([[0, 0, 9, 3], [0.8, 1.5, 2, 3]])
    for found, point in zip(jax.jit(jax.vmap(jax.grad(solve)))(points), points, strict=True):
        assert_allclose(found, differences(reference, point), atol=3e-8, rtol=0)


@pytest.mark.medium
@pytest.mark.parametrize("by_the_trap", [False, True])
def test_a_sharp_observable_gives_a_rough_cotangent(by_the_trap):
    line = g.Grid(x=(-8, 8, 48))
    x, right = g.potential(line, lambda x: x), g.potential(line, lambda x: 1.0 * (x > 0))
    ket = np.asarray(g.gaussian(line, 0.0, 0.5**0.5))

    def hamiltonian(stiffness):
        return g.hamiltonian(line, lambda x: stiffness * x**2 / 2 + 0.01 * x**4)

    def solve(point):
        H = hamiltonian(point[1] if by_the_trap else 1.0) + s.Cosine(point[0], 1.0) * x
        return qd.sesolve(H, ket, [0, 3], observables={"right": right}).expect["right"][-1]

    def reference(point):
        static, force = np.asarray(hamiltonian(point[1] if by_the_trap else 1.0)), np.asarray(x)
        final = integrate(lambda t: static + point[0] * np.cos(t) * force, ket, [0, 3])[-1]
        return np.vdot(final, right @ final).real

    gradient = jax.jit(jax.grad(solve))
    for point in np.array([[0, 1], [0.4, 1]]):
        assert_allclose(gradient(point), differences(reference, point), atol=3e-8, rtol=0)


@pytest.mark.medium
def test_the_gradient_of_a_driven_packet_holds_twelve_states():
    line = g.Grid(x=(-12, 12, 4096))
    trap, x, ket = g.hamiltonian(line, lambda x: x**2 / 2), g.position(line), g.gaussian(line)

    def position(height, ket):
        H = trap + s.Gaussian(height, 5, 2) * x
        return qd.sesolve(H, ket, [0, 10], observables={"x": x}, save_states=False).expect["x"][-1]

    memory = jax.jit(jax.value_and_grad(position)).lower(0.3, ket).compile().memory_analysis()
    assert ket.nbytes + memory.temp_size_in_bytes <= 12 * ket.nbytes


@pytest.mark.parametrize(("count", "most_replayed"), [(5, 0), (20, 20), (55, 110), (300, 1500)])
def test_checkpoints_give_every_state_in_reverse_within_the_binomial_bound(count, most_replayed):
    """Six slots reverse 6, 21, 56 or 462 iterations with 0, 1, 2 or 5 further passes."""
    checkpoints = Checkpoints(lambda state, calls: (state + 1, calls + 1), 6)

    def forward(carry, i):
        return checkpoints.advance(i, *carry), None

    def backward(carry, i):
        state, *carry = checkpoints.rewind(i, *carry)
        return carry, state

    numbers, zero = jnp.arange(count, dtype=np.int32), jnp.zeros((), np.int32)
    _, store, _ = jax.lax.scan(forward, (zero, checkpoints.new_store(zero), zero), numbers)[0]
    (_, replayed), states = jax.lax.scan(backward, [store, zero], numbers, reverse=True)
    assert (states == numbers).all() and replayed <= most_replayed


@pytest.mark.medium
def test_a_constant_hamiltonian_on_a_grid_is_undone_by_the_cheaper_method():
    ket = np.asarray(g.gaussian(RING, 2, 0.8))

    def solve(depth, end):
        H = g.hamiltonian(RING, lambda q: depth * jnp.cos(q), mass=4.0)
        return overlap(qd.sesolve(H, ket, [0, end], tol=1e-6))

    gradient = jax.jit(jax.grad(solve))
    for depth, end in (0.0, 40.0), (1e-3, 40.0), (3.0, 2.0):
        V = np.diag(np.cos(X))
        change = expm_frechet(-1j * end * (KINETIC + depth * V), -1j * end * V)[1] @ ket
        assert abs(gradient(depth, end) - (np.vdot(BRA, change) * (1 + 0.5j)).real) < 1e-6 * end


@pytest.mark.medium
@pytest.mark.parametrize("in_the_matrix", [False, True])
def test_commutator_free_gradient_at_zero_drive(in_the_matrix):
    """To first order, the excited amplitude is -i ∫ cos(5t) exp(-3i(T - t)) dt."""

    def amplitude(drive):
        signal, matrix = (1.0, drive) if in_the_matrix else (drive, 1.0)
        H = 3 * qd.number(2) + s.Cosine(signal, 5.0) * (matrix * qd.sigmax())
        return qd.sesolve(H, qd.basis(2, 0), [0, 2], method=methods.CommutatorFree6()).final[1].real

    exact = -1j * np.exp(-6j) * sum((np.exp(2j * w) - 1) / (2j * w) for w in (8, -2))
    assert abs(jax.grad(amplitude)(0.0) - exact.real) < 2e-8


@pytest.mark.medium
def test_lanczos_gradient_at_rest_and_over_many_steps():
    rng = np.random.default_rng(1)
    static, change, bra = random_hermitian(rng, 60), random_hermitian(rng, 60), random_ket(rng, 60)
    kets = np.stack([np.linalg.eigh(static)[1][:, 3], random_ket(rng, 60)], 1)

    def solve(x):
        H = x[0] * qd.asoperator(static) + x[1] * qd.asoperator(change)
        final = qd.sesolve(H, kets, [0, x[2]], method=methods.Lanczos()).final
        return (bra.conj() @ final).real.sum()

    points = np.array([[0, 0, 1], [1, 0, 2], [9, 4, 11.0]])
    for found, (a, b, end) in zip(jax.jit(jax.vmap(jax.grad(solve)))(points), points, strict=True):
        H = a * static + b * change
        changes = [expm_frechet(-1j * end * H, -1j * end * A)[1] for A in (static, change)]
        changes.append(-1j * H @ expm(-1j * end * H))
        expected = [(bra.conj() @ U @ kets).real.sum() for U in changes]
        assert_allclose(found, expected, atol=1e-8 * end * np.linalg.norm(static, 2), rtol=0)


@pytest.mark.medium
def test_arnoldi_gradient_at_zero_at_rest_and_in_motion(monkeypatch):
    """At rest the state's space is one vector, and the cotangent needs several parts in a step."""
    monkeypatch.setattr(krylov, "can_square", lambda shape: False)  # as for over 512 levels
    rng = np.random.default_rng(2)
    static = 8 * random_hermitian(rng, 60) - 0.3j * np.diag(rng.random(60))
    change, bra = random_hermitian(rng, 60) + 0.1j * random_hermitian(rng, 60), random_ket(rng, 60)
    kets = np.stack([np.linalg.eig(static)[1][:, 3], np.zeros(60)], 1)

    def solve(x):
        H = x[0] * qd.asoperator(static) + x[1] * qd.asoperator(change)
        final = qd.sesolve(H, x[3] * kets, [0, 0.5, x[2]], method=methods.Arnoldi()).final
        return (bra.conj() @ final).real.sum()

    points = np.array([[0, 0, 1, 1], [1, 0, 6, 1], [1, 2, 3, 1.0]])
    slopes = jax.jit(jax.vmap(jax.grad(solve)))(points)
    for found, (a, b, end, _) in zip(slopes, points, strict=True):
        H = a * static + b * change
        changes = [expm_frechet(-1j * end * H, -1j * end * A)[1] for A in (static, change)]
        changes += [-1j * H @ expm(-1j * end * H), expm(-1j * end * H)]
        expected = [(bra.conj() @ U @ kets).real.sum() for U in changes]
        assert_allclose(found, expected, atol=1e-9, rtol=0)


@pytest.mark.medium
@pytest.mark.parametrize("name", ["Split6", "Lanczos", "CommutatorFree6"])
def test_reverse_steps_in_single_precision(name, single):
    ket, V = np.asarray(g.gaussian(RING, 2, 0.8)), np.diag(np.sin(X))

    def solve(depth):
        H = g.hamiltonian(RING, lambda q: 0 * q, mass=4.0)
        H += s.Piecewise([0, 2], depth[None]) * g.potential(RING, np.sin)
        final = qd.sesolve(H, ket, [0, 2], method=getattr(methods, name)()).final
        return jnp.vdot(BRA.astype(np.complex64), final).real

    gradient = jax.jit(jax.grad(solve))
    for depth in (0.0, 1.5):
        change = expm_frechet(-2j * (KINETIC + depth * V), -2j * V)[1] @ ket
        found = gradient(np.float32(depth))
        assert found.dtype == np.float32 and abs(found - np.vdot(BRA, change).real) < 1e-4


def coarse_solve(case):
    """A loss by a detuning, a drive and the last time, with steps too long to be accurate."""
    a, options = qd.destroy(3), {"tol": 100.0}
    if case in ("Magnus4", "CommutatorFree4", "qubit", "decay"):
        a = qd.destroy(2) if case == "qubit" else a
        name = {"qubit": "Magnus6", "decay": "Magnus4"}.get(case, case)
        options |= {"method": getattr(methods, name)(dt=0.7), "observables": {"x": a + a.dag()}}
        if case == "decay":
            options["jumps"] = [0.5 * a]

        def solve(x):
            H = x[0] * (a.dag() @ a) + s.Cosine(x[1], 2.0) * (a + a.dag())
            solver = qd.mesolve if case == "decay" else qd.sesolve
            return solver(H, qd.basis(a.shape[0], 0), [0, 1, x[2]], **options).expect["x"].sum()

        return solve
    grid = g.Grid(x=(0, 2 * np.pi, 8), periodic="x", edge_limit=2, surfaces=1 + (case == "coupled"))
    method = methods.Split4(dt=0.7) if case == "Split4" else methods.Split2(dt=0.7)

    def solve(x):
        H = g.hamiltonian(grid, lambda q: x[0] * jnp.cos(q), mass=4.0)
        shape = (lambda q: [[0, np.sin(q)], [np.sin(q), 1]]) if case == "coupled" else np.sin
        H += s.Cosine(x[1], 2.0) * g.potential(grid, shape)
        if case != "Split4":
            H += g.potential(grid, lambda q: -0.4j * (1 + np.cos(q)))
        ket = g.gaussian(grid, 2, 0.8)
        return qd.sesolve(H, ket, [0, 1, x[2]], method=method, **options).states[:, 3::7].real.sum()

    return solve


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
@pytest.mark.parametrize(
    "case", ["Magnus4", "qubit", "decay", "CommutatorFree4", "Split4", "absorbed", "coupled"]
)
def test_with_a_fixed_step_the_gradient_is_that_of_the_value(case):
    solve, point = coarse_solve(case), np.array([0.9, 1.3, 3.5])
    both = jax.jit(jax.value_and_grad(solve))
    expected = differences(lambda x: both(x)[0], point)
    assert_allclose(both(point)[1], expected, atol=1e-8, rtol=0)
    if case in ("qubit", "CommutatorFree4", "Split4"):
        assert_allclose(jax.jit(jax.jacfwd(solve))(point), expected, atol=1e-8, rtol=0)


@pytest.mark.medium
def test_with_a_fixed_step_second_derivatives_are_those_of_the_value_too():
    solve, point = coarse_solve("Split4"), np.array([0.9, 1.3, 3.5])
    both = jax.jit(lambda x: jax.jvp(jax.grad(solve), (x,), (np.eye(3)[1],)))
    expected = finite_difference(lambda x: both(point + x * np.eye(3)[1])[0], 0.0)
    assert_allclose(both(point)[1], expected, atol=1e-8, rtol=0)


@pytest.mark.medium
def test_a_slow_function_at_zero_amplitude_in_a_long_solve():
    """A free particle at rest, to first order in a lattice that lifts it by the energy `gap`."""
    gap, end, wave = 25 / 8, 1000.0, np.cos(5 * X)

    def amplitude(height):
        lattice = s.Function(lambda t: height * jnp.cos(0.01 * t))
        H = g.hamiltonian(RING, lambda x: 0 * x, mass=4.0)
        H += lattice * g.potential(RING, lambda x: np.cos(5 * x))
        return (wave @ qd.sesolve(H, np.ones(16) / 4, [0, end]).final).real / 2

    integral = sum((np.exp(1j * w * end) - 1) / (2j * w) for w in (gap + 0.01, gap - 0.01))
    assert abs(jax.grad(amplitude)(0.0) - (-1j * np.exp(-1j * gap * end) * integral).real) < 1e-5


@pytest.mark.medium
def test_a_tangent_that_meets_a_barrier_which_the_packet_never_sees():
    """A Bragg pulse of zero height, against first-order perturbation theory in the eigenstates."""
    line, x = g.Grid(x=(-50, 50, 384), periodic="x"), np.linspace(-50, 50, 384, endpoint=False)
    H = g.hamiltonian(line, lambda x: 8 / np.cosh(x - 15) ** 2)
    lattice = g.potential(line, lambda x: np.cos(1.28 * np.pi * x))
    ket = np.asarray(g.gaussian(line, -25, 2.7))
    energies, modes = np.linalg.eigh(np.asarray(H))
    gaps = energies[:, None] - energies[None]
    spectrum = 0.1 * np.sqrt(2 * np.pi) * np.exp(1j * gaps - (0.1 * gaps) ** 2 / 2)
    kicked = (spectrum * (modes.conj().T @ np.asarray(lattice) @ modes)) @ (modes.conj().T @ ket)
    tangent = -1j * modes @ (np.exp(-14j * energies) * kicked)
    bra = tangent * (x > 15) / np.linalg.norm(tangent * (x > 15))

    def loss(height):
        driven = H + s.Gaussian(height, 1.0, 0.1) * lattice
        return jnp.vdot(bra, qd.sesolve(driven, ket, [0, 14]).final).real

    assert abs(jax.grad(loss)(0.0) - np.vdot(bra, tangent).real) < 2.5e-9


@pytest.mark.slow
def test_a_late_pulse_as_a_function_with_an_absorber():
    line = g.Grid(x=(-40, 40, 128), edge_limit=2)
    atom = g.hamiltonian(line, lambda x: -1 / np.sqrt(x * x + 2))
    ground = np.linalg.eigh(np.asarray(atom))[1][:, 0]

    def survival(height):
        field = s.Function(lambda t: height * jnp.exp(-((t - 27) ** 2)) * jnp.sin(6 * t))
        H = atom + g.absorber(line, 15, 5.0) + field * g.position(line)
        return abs(jnp.vdot(ground, qd.sesolve(H, ground, [0, 30]).final)) ** 2

    both = jax.jit(jax.value_and_grad(survival))
    assert abs(both(0.3)[1] - finite_difference(lambda x: both(x)[0], 0.3, 0.05)) < 3e-8


@pytest.mark.medium
def test_a_fixed_step_that_cannot_be_undone_gives_no_gradient():
    line = g.Grid(x=(-12, 12, 96))

    def center(stiffness, strength):
        H = g.hamiltonian(line, lambda x: stiffness * x**2 / 2) + g.absorber(line, 4.0, strength)
        start, method = g.gaussian(line, 1.0, 0.7), methods.Split6(dt=0.05)
        final = qd.sesolve(H, start, [0, 2.0], method=method, tol=1e-6).final
        return np.ravel(line.coords["x"]) @ abs(final) ** 2

    both = jax.jit(jax.value_and_grad(center))
    slope = (both(1 + 1e-5, 10.0)[0] - both(1 - 1e-5, 10.0)[0]) / 2e-5
    assert np.isclose(both(1.0, 10.0)[1], slope, rtol=1e-6) and np.isnan(both(1.0, 1500.0)[1])
