"""How the period's map drifts under a change that takes a lasting signal out of step with `period`.

A tone cos(ωt) starts period k at the phase k(ωT - 2πm). That is zero, but its derivatives by ω and
by T are not. To first order the map of period k is therefore

    M_k = M + k N,    N = M[f(t + T)] - M[f(t)],

where f are the signals that go on, and not the pulses, which start again. N has the value zero, and
exists only for its derivative. The terms in k² are lacking, so a higher derivative that needs them
is NaN.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays import Numbers, is_traced
from ..._precision import is_double
from ...linalg.linear import linear_map
from ...signals import Function
from ...signals.base import Combination, Constant, Mapped, Product, Shifted, Signal, Sum
from .tones import frequencies_of

_Tree = TypeVar("_Tree")

# Where a signal is compared with itself a period later, as shares of the period.
_SAMPLES = np.arange(1, 65) * (np.sqrt(5) - 1) / 2 % 1


def may_drift(signals: Sequence[Signal], period: Numbers) -> bool:
    """Whether a derivative could move a signal that goes on against the period."""
    for part in (part for signal in signals for part in _parts(signal)):
        frequencies = frequencies_of([part])
        timing = part if frequencies is None and _is_opaque(part) else frequencies
        if timing and is_traced((timing, period)):
            return True
    return False


def one_period_later(model: _Tree, period: Array) -> _Tree:
    """With f(t + period) in place of each signal f that goes on."""

    def later(signal: Signal) -> Signal:
        if _is_linear(signal):
            assert isinstance(signal, Combination)
            return dataclasses.replace(signal, operands=tuple(map(later, signal.operands)))
        if frequencies_of([signal]):
            return signal.shift(-period)
        if _is_opaque(signal):
            return signal.shift(jnp.where(_goes_on(signal, period), -period, 0))
        return signal

    def is_a_signal(node: object) -> bool:
        return isinstance(node, Signal)

    return jax.tree.map(lambda x: later(x) if is_a_signal(x) else x, model, is_leaf=is_a_signal)


@jax.custom_jvp
def drift_between(first: Array, second: Array) -> Array:
    """Zero, with the derivative of the difference between two periods' solutions."""
    return jnp.zeros_like(first)


@drift_between.defjvp
def _drift_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # If they differ, the samples missed a narrow pulse, and that signal starts again after all.
    change = jnp.where(_agree(*primals), tangents[1] - tangents[0], 0)
    return drift_between(*primals), change * _one_unless_they_drift(*primals)


@jax.custom_jvp
def _one_unless_they_drift(first: Array, second: Array) -> Array:
    """One, with a derivative of NaN by a change that moves the two apart."""
    return jnp.ones((), first.dtype)


@_one_unless_they_drift.defjvp
def _one_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    def forward(_: Array, pair: tuple[Array, Array]) -> Array:
        return jnp.where(_agree(*pair), 0, np.nan).astype(pair[0].dtype)

    def backward(like: Array, cotangent: Array) -> tuple[Array, Array]:
        # Reverse mode does not know the change.
        return (jnp.where(cotangent == 0, jnp.zeros_like(like), np.nan),) * 2

    moved = linear_map(forward, backward, lax.stop_gradient(primals[0]), tangents)
    return _one_unless_they_drift(*primals), moved


def _agree(first: Array, second: Array) -> Array:
    first, second = lax.stop_gradient((first, second))
    return jnp.abs(second - first).max() <= _closeness() * jnp.abs(first).max()


def _closeness() -> float:
    """Above what the check of a period lets pass, and far below what a pulse does."""
    return 1e-5 if is_double() else 1e-2


def _is_linear(signal: Signal) -> bool:
    """Whether each operand goes on, or starts again, by itself. A pulse takes its carrier along."""
    if isinstance(signal, Product):
        return sum(not isinstance(x, Constant) for x in signal.operands) <= 1
    return isinstance(signal, Sum | Mapped | Shifted)


def _parts(signal: Signal) -> Iterator[Signal]:
    if not _is_linear(signal):
        yield signal
        return
    assert isinstance(signal, Combination)
    for operand in signal.operands:
        yield from _parts(operand)


def _is_opaque(signal: Signal) -> bool:
    """Whether only its values can tell if it goes on."""
    if isinstance(signal, Combination):
        return any(map(_is_opaque, signal.operands))
    return isinstance(signal, Function) or not type(signal).__module__.startswith("quantumdyn.")


def _goes_on(signal: Signal, period: Array) -> Array:
    signal, period = lax.stop_gradient((signal, period))
    first, second = signal(period * np.stack([_SAMPLES, _SAMPLES + 1]))
    return jnp.abs(second - first).max() < _closeness() * jnp.abs(first).max()
