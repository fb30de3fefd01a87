"""Scripts that come from QuTiP: its forms of time dependence, its objects, and its habits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip as qt
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import quantumdyn as qd

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*cython:UserWarning")

TIGHT = {"atol": 1e-12, "rtol": 1e-11, "nsteps": 10**6}
TIMES, KEY = np.linspace(0, 3, 31), jax.random.key(0)
X, Z, LOWER, UP = qt.sigmax(), qt.sigmaz(), qt.sigmam(), qt.basis(2, 0)


def by_name(t, w):
    return np.cos(w * t)


def fall(x):
    return math.exp(-x)


def by_dict(t, args):
    return fall(args["w"] * t)


def forms():
    samples, inner = np.sin(TIMES) ** 2, np.linspace(0.5, 2, 6)
    args = {"w": 2.0, "unused": 1}
    turning = qt.QobjEvo([LOWER, "exp(1j * w * t)"], args=args)
    tone = qt.coefficient(by_name, args=args)
    return {
        "function": [Z, [X, lambda t: 1 / (1 + t**2)]],
        "array": [Z, [X, samples], [qt.sigmay(), "sin(t)"]],
        "args": qt.QobjEvo([Z, [X, by_name], [qt.sigmay(), by_dict]], args=args),
        "algebra": (turning + turning.dag()) * tone + qt.QobjEvo([Z, tone + tone]),
        "spline": qt.QobjEvo([Z, [X, qt.coefficient(CubicSpline(TIMES, samples))]]),
        "table": qt.QobjEvo([Z, [X, lambda t: np.interp(t, [0, 2, 5], [0, 1, 0])]]),
        "held": qt.QobjEvo([Z, [X, np.cos(inner)]], tlist=inner),
        "steps": qt.QobjEvo([Z, [X, qt.coefficient(np.cos(inner), tlist=inner, order=0)]]),
    }


@pytest.mark.parametrize("name", list(forms()))
def test_forms_of_time_dependence(name):
    H = forms()[name]
    reference = H if isinstance(H, qt.QobjEvo) else qt.QobjEvo(H, tlist=TIMES)
    expected = qt.sesolve(reference, UP, TIMES, options=TIGHT | {"max_step": 0.05}).final_state
    assert_allclose(qd.sesolve(H, UP, TIMES).final, expected.full().ravel(), atol=2e-8)


def test_every_solver_takes_them():
    def listed(xp):
        return [Z, [LOWER, lambda t: xp.exp(1j * t)], [LOWER.dag(), lambda t: xp.exp(-1j * t)]]

    H = listed(jnp)
    own = qd.sigmaz() + qd.plus_hc(qd.signals.Phasor(1.0, 1.0) * qd.sigmam())
    fading = [LOWER, lambda t: 1 / (1 + t)]
    L = qt.liouvillian(qt.QobjEvo(listed(np)), [qt.QobjEvo(fading)])
    expected = qt.mesolve(L, UP, TIMES, options=TIGHT).final_state.full()
    assert_allclose(qd.mesolve(H, UP, TIMES, [fading]).final, expected, atol=2e-8)
    assert_allclose(qd.mesolve(L, UP, TIMES).final, expected, atol=2e-8)
    drawn = [qd.mcsolve(x, UP, TIMES, [LOWER], key=KEY, ntraj=3).final for x in (H, own)]
    assert_allclose(*drawn, atol=1e-4)
    assert_allclose(qd.steadystate([Z, X], [LOWER]).state, qt.steadystate(Z + X, [LOWER]).full())
    assert_allclose(qd.eigenstates(qt.QobjEvo(X)).energies, [-1, 1])
    with pytest.raises(ValueError, match="Hermitian"):
        qd.mcsolve(H[:2], UP, TIMES, [LOWER], key=KEY, ntraj=3)


def test_a_coefficient_that_cannot_be_traced_is_rewritten():
    def pulse(t):
        return np.exp(-(t**2)) * math.cos(t)

    with pytest.raises(ValueError, match=r"return jnp\.exp\(-\(t\*\*2\)\) \* jnp\.cos\(t\)"):
        qd.sesolve([Z, [X, pulse]], UP, TIMES)
    for H, cause in [
        ([Z, [X, lambda t: 1.0 if t < 1 else 0.0]], r"jnp\.where"),
        ([Z, [X, by_name]], "argument 'w'"),
        ([Z, [X, by_dict]], "argument 'w'"),
        ([Z, [X, "cos(w * t)"]], "argument 'w'"),
        ([Z, [X, np.ones(5)]], "a sample for each"),
        ([Z, [X, lambda t: (t > 1) + (t > 2)]], "comparisons"),
        ([Z, [X, "(t > 1) - (t > 2)"]], "comparisons"),
        (qt.QobjEvo([X, lambda t: math.remainder(t, 2)]), "rounds its quotient"),
        (qt.QobjEvo([X, by_name], args={"w": qt.SESolver.ExpectFeedback(Z, 1.0)}), "feedback"),
        (qt.QobjEvo(lambda t: t * X), "returns an operator"),
    ]:
        with pytest.raises(ValueError, match=cause):
            qd.sesolve(H, UP, TIMES)


def test_a_logical_or_is_kept():
    H = [[Z, lambda t: (t < 1) | (t > 2.5)]]
    assert_allclose(qd.sesolve(H, UP, TIMES).final[0], np.exp(-1.5j), atol=1e-8)


def test_no_hamiltonian():
    a = qd.tensor(qd.destroy(3), qd.eye(2))
    start, n = qd.basis((3, 2), (2, 0)), a.dag() @ a
    assert_allclose(
        qd.expect(n, qd.mesolve(None, start, TIMES, [a])), 2 * np.exp(-TIMES), atol=1e-7
    )
    assert_allclose(qd.steadystate(None, [LOWER]).state, np.diag([0, 1]), atol=1e-12)
    assert qd.mcsolve(None, start, TIMES, [a], key=KEY, ntraj=2).ok
    assert qd.ssesolve(None, UP, TIMES, measured=[Z], key=KEY, ntraj=2).final.shape == (2, 2)
    with pytest.raises(ValueError, match="only where there are jumps"):
        qd.mesolve(None, start, TIMES)


def test_the_way_back_keeps_dims():
    H, L = (
        qt.tensor(qt.num(3), X),
        qt.tensor(qt.destroy(3), qt.qeye(2)) + qt.tensor(qt.qeye(3), LOWER),
    )
    start = qt.tensor(qt.basis(3, 2), UP)
    assert qd.to_qutip(qd.asoperator(H)) == H and qd.to_qutip(start.full(), (3, 2)) == start
    assert qd.to_qutip(qd.liouvillian(H, [L])) == qt.liouvillian(H, [L])
    pairs = [
        (qd.to_qutip(qd.sesolve(H, start, [0, 1]))[1], (-1j * H).expm() * start),
        (qd.to_qutip(qd.propagator(H, [0, 1]))[1], (-1j * H).expm()),
        (qd.to_qutip(qd.propagator(H, [0, 1], [L]))[1], qt.liouvillian(H, [L]).expm()),
        (qd.to_qutip(qd.steadystate(H, [L, L.dag()])), qt.steadystate(H, [L, L.dag()])),
    ]
    for found, expected in pairs:
        assert found.dims == expected.dims and (found - expected).norm() < 1e-7
    drawn = qd.to_qutip(qd.mcsolve(H, start, [0, 1, 2], [L], key=KEY, ntraj=2, save_states=True))
    assert (len(drawn), len(drawn[1])) == (2, 3) and drawn[1][0] == start


@pytest.mark.parametrize(
    ("habit", "error", "cure"),
    [
        (lambda: qd.sesolve(X, UP, TIMES, e_ops=[Z]), TypeError, "observables="),
        (lambda: qd.mesolve(X, UP, TIMES, c_ops=[Z]), TypeError, "jumps="),
        (lambda: qd.mesolve(X, UP, TIMES, [Z], [Z]), TypeError, "observables="),
        (lambda: qd.steadystate(X, c_ops=[Z]), TypeError, "jumps="),
        (lambda: qd.mesolve(X, [Z], UP, TIMES), ValueError, "H, rho0, times, jumps"),
        (lambda: qd.sesolve(X, UP, TIMES, observables={"z": Z}).expect[0], KeyError, r"\['z'\]"),
        (lambda: qd.sesolve(X, UP, TIMES).final_state, AttributeError, r"result\.final"),
        (lambda: qd.spectrum(X, [0.0], [Z], X, X), TypeError, "operator that emits"),
        (lambda: qd.correlation(X, UP, TIMES, [Z], X, X, X), TypeError, "C=C"),
        (lambda: qd.sigmax() & qd.sigmax(), TypeError, r"qd\.tensor"),
        (lambda: (lambda t: t) * qd.sigmax(), TypeError, r"signals\.Function"),
        (lambda: qd.qeye(2), AttributeError, r"qd\.eye"),
        (lambda: qd.sigmax().expm(), AttributeError, r"qd\.expm"),
        (lambda: qd.sweep(lambda g: (g * X).tr(), {"g": [1.0]}), TypeError, "asoperator"),
        (lambda: qd.sweep(lambda g: g, {"g": [1.0]}).expect, AttributeError, r"values\.expect"),
        (lambda: qd.sweep(lambda g: np.sqrt(g), {"g": [1.0]}), TypeError, r"jnp\.sqrt"),
        (lambda: qd.control.optimize(lambda g: (g * X).tr(), 1.0), TypeError, "asoperator"),
    ],
)
def test_habits_get_their_cure(habit, error, cure):
    with pytest.raises(error, match=cure):
        habit()
