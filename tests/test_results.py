"""Every solver returns one kind of result. The solvers are only traced, so nothing compiles."""

import jax
import numpy as np
import pytest

import quantumdyn as qd
from quantumdyn.errors import BEST_TO_WORST, in_sequence, worse
from quantumdyn.parallel.datasets import named_nodes

TIMES, DOWN, KET = [0.0, 1.0], qd.destroy(2), np.array([0.0, 1.0])
CHAIN = qd.tensor(qd.sigmax(), qd.sigmax())


def drawn():
    return {"key": jax.random.key(0), "ntraj": 2}


def chain_state():
    return qd.mps.product_state([KET, KET])


SOLVERS = {
    "sesolve": lambda H: qd.sesolve(H, KET, TIMES),
    "mesolve": lambda H: qd.mesolve(H, KET, TIMES, [DOWN]),
    "propagator": lambda H: qd.propagator(H, TIMES),
    "mcsolve": lambda H: qd.mcsolve(H, KET, TIMES, [DOWN], **drawn()),
    "jsmesolve": lambda H: qd.jsmesolve(H, KET, TIMES, measured=[DOWN], **drawn()),
    "smesolve": lambda H: qd.smesolve(H, KET, TIMES, measured=[DOWN], **drawn()),
    "ssesolve": lambda H: qd.ssesolve(H, KET, TIMES, measured=[DOWN], **drawn()),
    "filter_record": lambda H: qd.filter_record(H, KET, TIMES, measured=[DOWN], record=[[0.1]]),
    "steadystate": lambda H: qd.steadystate(H, [DOWN]),
    "decay_modes": lambda H: qd.decay_modes(H, [DOWN], 2),
    "eigenstates": lambda H: qd.eigenstates(H, 1),
    "floquet": lambda H: qd.floquet(H, 1.0),
    "correlation": lambda H: qd.correlation(H, KET, TIMES, [DOWN], DOWN.dag(), DOWN),
    "spectrum": lambda H: qd.spectrum(H, [0.0], [DOWN], DOWN),
    "mps.evolve": lambda _: qd.mps.evolve(CHAIN, chain_state(), TIMES, max_bond=2),
    "mps.ground_state": lambda _: qd.mps.ground_state(CHAIN, chain_state(), max_bond=2),
    "grid.relax": lambda H: qd.grid.relax(H, KET),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_returns_an_outcome(name):
    def solve(H):
        result = SOLVERS[name](H)
        with pytest.raises(ValueError, match="needs values"):
            result.check()
        return result, result.ok

    result, ok = jax.eval_shape(solve, qd.sigmax())
    assert isinstance(result, qd.results.Outcome)
    assert {x.shape for x in (result.error, result.tol, result.status, ok)} == {()}
    assert (result.status.dtype, ok.dtype) == (np.int32, bool)
    assert result.stats["engine"] in ("native", "xla", "host") and result.stats["method"]


@pytest.mark.parametrize("name", ["mcsolve", "floquet", "eigenstates", "grid.relax"])
def test_steps_are_counted_and_stay_out_of_datasets(name):
    types = jax.eval_shape(SOLVERS[name], qd.sigmax())
    assert types.stats["steps"].shape == () and types.stats["steps"].dtype == np.int32
    assert ("rejected" in types.stats) == (name in ("mcsolve", "floquet"))
    result = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    stored = [place for place, _ in named_nodes(result)]
    assert "error" in stored and not [x for x in stored if "steps" in x or "rejected" in x]


def test_a_failure_is_worse_than_any_values_and_the_first_one_is_the_cause():
    codes = np.array(BEST_TO_WORST, np.int32)
    places = np.arange(len(codes))
    assert [code.has_values for code in BEST_TO_WORST] == list(places < 6)
    assert (worse(codes[:, None], codes[None]) == codes[np.maximum.outer(places, places)]).all()
    assert type(worse(np.int32(0), qd.Status.TRUNCATED)) is np.int32
    assert in_sequence(qd.Status.STEP_LIMIT, qd.Status.BAD_STATE) == qd.Status.STEP_LIMIT
    assert in_sequence(qd.Status.TRUNCATED, qd.Status.STEP_LIMIT) == qd.Status.STEP_LIMIT


def observed(name, H, observables):
    if name == "simulate":
        circuit = qd.circuits.Circuit(1, [qd.circuits.gates.rx(H.trace().real, 0)])
        return qd.circuits.simulate(circuit, observables=observables)
    if name == "mcsolve":
        return qd.mcsolve(H, KET, TIMES, [0 * DOWN], observables=observables, **drawn())
    return getattr(qd, name)(H, KET, TIMES, observables=observables)


@pytest.mark.parametrize("name", ["sesolve", "mcsolve", "simulate"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_values_come_in_the_order_of_the_observables(name, transform):
    observables = {"two": 2 * qd.eye(2), "one": qd.eye(2), "three": 3 * qd.eye(2)}
    result = transform(lambda x: observed(name, x * qd.sigmaz(), observables))(1.0)
    assert list(result.expect) == list(getattr(result, "stderr", observables)) == list(observables)
    np.testing.assert_allclose([np.mean(x) for x in result.expect.values()], [2, 1, 3], atol=1e-6)
