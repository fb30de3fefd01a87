"""`optimize` and `fit` compile once for each structure, and always see a loss's present numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import _tracing, control
from quantumdyn.control import hoisting
from quantumdyn.control.parameters import Parameters


def bowl(center):
    return lambda x: ((x - center) ** 2).sum()


def in_a_while_loop(center):
    def loss(x):
        _, found = lax.while_loop(
            lambda c: c[0] < 1, lambda c: (1, c[1] + center), (0, np.zeros(2))
        )
        return ((x - found) ** 2).sum()

    return loss


def on_two_devices(center):
    mesh, each = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",)), PartitionSpec("i")
    parts = jax.shard_map(lambda x: (x - center) ** 2, mesh=mesh, in_specs=each, out_specs=each)
    return lambda x: parts(x).sum()


def by_a_custom_rule(center):
    loss = jax.custom_jvp(bowl(center))
    loss.defjvps(lambda tangent, _, x: 2 * (x - center) @ tangent)
    return loss


BOWLS = {
    "number": bowl,
    "array": lambda c: bowl(np.full(2, c)),
    "jax array": lambda c: bowl(jax.device_put(np.full(2, c))),
    "complex": lambda c: lambda x: ((x - complex(c, 7)) ** 2).real.sum(),
    "integer": lambda c: lambda x: bowl(jnp.where(x > -99, int(c), 0))(x),
    "jit": lambda c: jax.jit(bowl(np.full(2, c))),
    "checkpoint": lambda c: jax.checkpoint(bowl(c)),
    "scan": lambda c: lambda x: lax.map(bowl(c), x).sum(),
    "cond": lambda c: lambda x: lax.cond(x[0] > 99, bowl(-c), bowl(c), x),
    "while": in_a_while_loop,
    "shard_map": on_two_devices,
}


@pytest.mark.parametrize("name", BOWLS)
def test_a_new_number_is_seen_and_compiles_nothing(name, compilations):
    for center in (3.0, 1.0, -2.0):
        compilations.clear()
        assert_allclose(control.optimize(BOWLS[name](center), np.zeros(2)).params, center, 1e-7)
        assert center == 3 or not compilations


def test_a_number_in_a_custom_rule_is_seen():
    for center in (3.0, 1.0):
        assert_allclose(control.optimize(by_a_custom_rule(center), np.zeros(2)).params, center)


def test_starts_may_hold_functions_with_a_variable_that_is_unset():
    def start(is_scaled):
        if is_scaled:
            scale = 2.0
        return Parameters((np.zeros(2), lambda x: scale * x), "params")

    assert start(False).is_like(start(False)) and not start(False).is_like(start(True))


def test_jax_tells_where_a_function_was_written():
    jitted, ruled = jax.jit(bowl(1.0)), by_a_custom_rule(1.0)
    call, rule = jax.make_jaxpr(lambda x: (jitted(x), ruled(x)))(np.zeros(2)).eqns
    assert __file__ in _tracing.source_of(call.params["jaxpr"].jaxpr)
    assert _tracing.source_of(rule.params["jvp_jaxpr_fun"])


def test_new_numbers_are_seen_if_jax_does_not_tell(monkeypatch):
    for module in (_tracing, hoisting):
        monkeypatch.setattr(module, "source_of", lambda traced: "")
    for center in (3.0, 1.0):
        for loss in (jax.jit(bowl(center)), by_a_custom_rule(center)):
            assert_allclose(control.optimize(loss, np.zeros(2)).params, center, 1e-7)


def test_one_function_whose_captured_values_change_in_place(compilations):
    centers, weights = np.zeros(2), {"price": 0.0}

    def loss(x):
        return ((x - centers) ** 2).sum() + weights["price"] * (x**2).sum()

    for price in (0.0, 1.0, 3.0):
        centers += [1, 2]
        weights["price"] = price
        compilations.clear()
        assert_allclose(control.optimize(loss, np.ones(2)).params, centers / (1 + price), 1e-7)
    assert not compilations


@pytest.mark.parametrize("size", [3, 5000], ids=["packed", "apart"])
def test_captured_arrays_of_many_types_each_keep_their_place(size, compilations):
    def bottom(rng, put):
        table, phases = rng.normal(size=(2, size)), np.exp(1j * rng.normal(size=2))
        picks, is_on = rng.integers(size, size=2), rng.permutation([True, False])
        expected = np.where(is_on, table[[0, 1], picks], phases.imag) + table[:, 0]
        table, phases, picks, is_on = map(put, (table, phases, picks, is_on))

        def loss(x):
            picked = jnp.asarray(table)[np.arange(2), picks] + jnp.zeros(0).sum()
            return bowl(jnp.where(is_on, picked, jnp.imag(phases)) + jnp.asarray(table)[:, 0])(x)

        assert_allclose(control.optimize(loss, np.ones(2)).params, expected, atol=1e-7)

    rng = np.random.default_rng(0)
    bottom(rng, np.array)
    compilations.clear()
    bottom(rng, np.array)
    assert not compilations
    bottom(rng, jax.device_put)
    bottom(rng, lambda x: jax.device_put(x, jax.devices()[0]))


def test_a_pulse_sees_a_new_modulus_and_what_its_transform_reads(compilations):
    line = {}

    def loss(pulse):
        return ((pulse.values - np.array([[3.0, 4.0]])) ** 2).sum()

    def amplified(samples):
        return line["gain"] * samples

    for line["gain"], modulus in ((2.0, 10.0), (4.0, 20.0), (4.0, 2.5)):
        compilations.clear()
        shape = control.Slices(np.full((1, 2), 0.1))
        pulse = control.Pulse(shape, 1.0, modulus=modulus, transform=amplified)
        found = control.optimize(loss, pulse).params
        assert modulus == 10 or not compilations
        assert_allclose(found.values, np.array([[3, 4]]) * min(1, modulus / 5), rtol=1e-5)
        if modulus > 5:
            assert_allclose(found.shape.coefficients * line["gain"], [[3, 4]], rtol=1e-6)


def test_branches_that_were_one_function_are_told_apart():
    low, high = jax.jit(bowl(1.0)), jax.jit(bowl(5.0))
    for first, second, middle in ((low, low, 1), (low, high, 3), (high, high, 5)):
        outcome = control.optimize(lambda x, f=first, g=second: f(x) + g(x), np.zeros(2))
        assert_allclose(outcome.params, middle, 1e-7)


def test_a_new_learning_rate_compiles_nothing(compilations):
    for rate in (0.1, 0.2):
        compilations.clear()
        outcome = control.optimize(bowl(rate), 1.0, optimizer=optax.sgd(rate), max_steps=2)
        assert outcome.params == pytest.approx(1 - 2 * rate * (1 - rate))
    assert not compilations


def test_a_gate_with_a_new_detuning_target_and_bound(compilations):
    for detuning, angle, bound in ((0.3, 1.0, 4.0), (0.5, 2.0, 5.0)):
        target = np.array([np.cos(angle / 2), np.sin(angle / 2)])

        def loss(pulse, detuning=detuning, target=target):
            H = detuning * qd.sigmaz() + pulse.drive(qd.sigmay())
            return control.state_infidelity(qd.sesolve(H, [1, 0], pulse.times), target)

        compilations.clear()
        pulse = control.Pulse(control.Slices([0.5, 0.4, 0.3, 0.2]), 2.0, bounds=(-bound, bound))
        outcome = control.optimize(loss, pulse, target=1e-10)
        count, ket = len(compilations), np.array([1, 0])
        for u in np.asarray(outcome.params.values)[:, 0]:
            ket = expm(-0.5j * np.array([[detuning, -1j * u], [1j * u, -detuning]])) @ ket
        assert 1 - abs(target @ ket) ** 2 < 1e-9
    assert count == 0


def test_a_fit_with_new_times_and_a_new_offset(compilations):
    for offset in (0.5, 2.0):
        times = np.linspace(0, offset, 9)
        compilations.clear()
        fitted = control.fit(
            lambda rate, t=times, b=offset: jnp.exp(-rate * t) + b,
            1.0,
            np.exp(-1.3 * times) + offset,
            sigma=0.1,
        )
        assert fitted.params == pytest.approx(1.3)
    assert not compilations
