"""Compiled programs are kept in a bounded cache, and are never reused for another computation."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import _programs

MAPS = Path("/proc/self/maps")


@pytest.mark.medium
@pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory mappings")
@pytest.mark.xla
def test_solves_of_ever_new_sizes_free_their_programs(monkeypatch):
    def mappings_after(levels):
        qd.sesolve(qd.jmat((levels - 1) / 2, "x"), np.eye(levels)[0], [0, 1])
        gc.collect()
        return len(MAPS.read_text().splitlines())

    monkeypatch.setattr(_programs, "MOST_PROGRAMS", 2)
    mappings_after(40)
    counts = [mappings_after(levels) for levels in range(41, 46)]
    monkeypatch.setattr(_programs, "MOST_PROGRAMS", 3)
    one_program = mappings_after(46) - counts[-1]
    assert counts[-1] - counts[1] < one_program


def by_jvp(slope):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvps(lambda tangent, *_: slope * tangent)
    return rounded


def by_vjp(slope):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (rounded(x), None), lambda _, cotangent: (slope * cotangent,))
    return rounded


@pytest.mark.parametrize("factory", [by_jvp, by_vjp])
def test_derivative_rules_from_one_factory_are_told_apart(factory):
    def slope_with(rounded):
        return jax.grad(lambda a: qd.signals.Function(lambda t, a: rounded(a * t), a)(2.0))(1.0)

    assert_allclose([slope_with(factory(slope)) for slope in (1, 3, 1)], [2, 6, 2])


def test_the_same_rule_built_afresh_compiles_nothing(compilations):
    for expected in (1, 0):
        compilations.clear()
        rounded = by_vjp(2.0)
        assert qd.signals.Function(lambda t, f=rounded: f(t))(np.ones(3) * 1.2)[0] == 1
        assert min(len(compilations), 1) == expected
