"""A user's own bath: a spectrum as a function or a table, or a sum of exponentials."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_traced, namespace
from .._precision import real_dtype
from .._reprs import call
from ..operators.inputs import NumbersLike
from .base import Bath

_UNTRACEABLE = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


class Spectrum(Bath):
    """A bath with the spectrum `S(omega, *args)`, at positive and negative ω alike.

    Args:
        S: A real function that acts element by element. For a derivative or a traced H, write it
            with `jax.numpy`. It must be finite at ω = 0.
        *args: Its parameters, which are arrays or pytrees of them.

    Examples:
        >>> cold = qd.baths.Spectrum(lambda omega, rate: rate * (omega > 0), 0.1)
        >>> print(cold.spectrum([-1.0, 1.0]))
        [0.  0.1]
    """

    args: tuple[Numbers, ...]
    _function: Callable[..., Numbers] = eqx.field(static=True)

    def __init__(self, S: Callable[..., ArrayLike], *args: ArrayLike) -> None:
        if not callable(S):
            raise ValueError(
                f"`S` must be a function S(omega, *args), got {type(S).__name__}. For a table, use "
                "`qd.baths.Spectrum.table(omegas, values)`"
            )
        args = jax.tree.map(lambda x: as_numbers(x, "args"), args)
        self._function, self.args = _without_captured_tracers(S, args)

    @classmethod
    def table(cls, omegas: NumbersLike, values: NumbersLike) -> "Spectrum":
        """The spectrum with these `values` at the increasing `omegas`, and zero outside them.

        Between them it is a monotone cubic, which has a continuous slope and never overshoots.
        """
        omegas = as_numbers(omegas, "omegas", real=True, ndim=1)
        values = as_numbers(values, "values", real=True, ndim=1)
        if len(omegas) != len(values) or len(omegas) < 2:
            raise ValueError(
                "`omegas` and `values` must have one length of at least 2, got "
                f"{len(omegas)} and {len(values)}"
            )
        if not is_traced(omegas) and not (np.isfinite(omegas).all() and np.diff(omegas).min() > 0):
            raise ValueError("`omegas` must be finite and strictly increasing")
        if not is_traced(values) and not (np.isfinite(values).all() and values.min() >= 0):
            raise ValueError("`values` must be finite and at least 0, since a spectrum is a rate")
        return cls(_interpolated, omegas, values)

    def _is_in_range(self) -> Numbers:
        if self._function is not _interpolated:
            return np.True_
        omegas, values = self.args
        return (omegas[1:] > omegas[:-1]).all() & (values >= 0).all()

    def _corners(self) -> np.ndarray:
        return np.asarray(self.args[0]) if self._function is _interpolated else np.zeros(0)

    def _spectrum(self, omega: Numbers) -> Numbers:
        values = _evaluated(self._function, omega, self.args)
        values = as_numbers(values, "the value of `S`", real=True)
        if values.shape not in ((), omega.shape):
            raise ValueError(
                f"`S` must give one value for each frequency, got shape {values.shape} for "
                f"{omega.shape}"
            )
        return namespace(values).broadcast_to(values, omega.shape)

    def __repr__(self) -> str:
        if self._function is _interpolated:
            return call("Spectrum.table", *self.args)
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"Spectrum({name}{call('', *self.args)})"


def _evaluated(S: Callable[..., Numbers], omega: Numbers, args: tuple[Numbers, ...]) -> Numbers:
    if is_traced((omega, args)):
        try:
            return S(omega, *args)
        except _UNTRACEABLE as error:
            raise ValueError(
                "`S` must be traceable by JAX under a transform: use `jax.numpy` in place of "
                "`numpy` and `math`, and `jnp.where` in place of `if`"
            ) from error
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        try:
            return S(omega, *args)
        except (TypeError, ValueError):
            # A function with an `if`, or one from `math`, takes one frequency at a time.
            values = [S(one, *args) for one in omega.ravel()]
            return namespace(values).asarray(values).reshape(omega.shape)


def _without_captured_tracers(
    S: Callable[..., Numbers], args: tuple[Numbers, ...]
) -> tuple[Callable[..., Numbers], tuple[Numbers, ...]]:
    """`S` and `args`, with any traced value that `S` closes over moved among the arguments."""
    if S is _interpolated or not is_traced(_evaluated(S, np.ones(1), args)):
        return S, args
    closed = jax.make_jaxpr(functools.partial(_evaluated, S))(np.ones((), real_dtype()), args)
    if not is_traced(closed.consts):
        return S, args
    jaxpr = closed.jaxpr

    @functools.wraps(S)
    def opened(omega: Numbers, captured: list[Numbers], *args: Numbers) -> Numbers:
        at = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, captured))
        values = jax.vmap(lambda one: at(one, *jax.tree.leaves(args))[0])(jnp.ravel(omega))
        return values.reshape(omega.shape)

    return opened, (list(closed.consts), *args)


def _interpolated(omega: Numbers, nodes: Numbers, values: Numbers) -> Numbers:
    """Hermite's cubic, with the slopes of Fritsch and Butland (SciPy's PCHIP is not traceable)."""
    xp = namespace(omega, nodes, values)
    nodes, values = xp.asarray(nodes), xp.asarray(values)
    gaps = xp.diff(nodes)
    secants = xp.diff(values) / gaps
    left, right = secants[:-1], secants[1:]
    on_left, on_right = 2 * gaps[1:] + gaps[:-1], gaps[1:] + 2 * gaps[:-1]
    is_monotone = xp.sign(left) * xp.sign(right) > 0
    weighted = xp.where(is_monotone, on_left * right + on_right * left, 1)
    inner = xp.where(is_monotone, (on_left + on_right) * left * (right / weighted), 0)
    slopes = xp.concatenate([secants[:1], inner, secants[-1:]])

    inside = (omega >= nodes[0]) & (omega <= nodes[-1])
    i = xp.clip(xp.searchsorted(nodes, omega, side="right") - 1, 0, len(gaps) - 1)
    u = xp.where(inside, omega - nodes[i], 0) / gaps[i]
    bend = (1 - u) * (slopes[i] - secants[i]) - u * (slopes[i + 1] - secants[i])
    return xp.where(inside, values[i] + gaps[i] * u * (secants[i] + (1 - u) * bend), 0)


class Exponentials(Bath):
    """A bath whose correlation function is exactly C(t) = Σ c_k exp(−ν_k t), for t ≥ 0.

    Args:
        coefficients: The complex c_k.
        rates: The ν_k, with positive real parts. A mode of frequency ω₀ has Im ν = ω₀.

    Examples:
        >>> cavity = qd.baths.Exponentials([0.01], [0.5 + 1j])  # g² = 0.01, κ = 1, at T = 0
        >>> print(f"{cavity.spectrum(1.0):.2f}")  # Purcell's rate, 4g²/κ
        0.04
    """

    coefficients: Numbers
    rates: Numbers

    def __init__(self, coefficients: NumbersLike, rates: NumbersLike) -> None:
        self.coefficients = as_numbers(coefficients, "coefficients", ndim=1)
        self.rates = as_numbers(rates, "rates", ndim=1)
        if len(self.coefficients) != len(self.rates) or len(self.rates) == 0:
            raise ValueError(
                "`coefficients` and `rates` must have one length of at least 1, got "
                f"{len(self.coefficients)} and {len(self.rates)}"
            )
        if not is_traced(self.coefficients) and not np.isfinite(self.coefficients).all():
            raise ValueError(f"`coefficients` must be finite, got {self.coefficients}")
        if not is_traced(self.rates) and not (np.isfinite(self.rates).all() & self._is_in_range()):
            raise ValueError(f"`rates` must be finite, with positive real parts, got {self.rates}")

    def _is_in_range(self) -> Numbers:
        return (self.rates.real > 0).all()

    def _spectrum(self, omega: Numbers) -> Numbers:
        return 2 * (self.coefficients / (self.rates - 1j * omega[..., None])).real.sum(-1)
