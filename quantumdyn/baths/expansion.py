"""A bath's correlation function as a sum of exponentials, which is what a hierarchy needs.

    C(t)  ≈ Σ (a_k + i b_k) exp(−ν_k t) + 2Δ δ(t)
    C(t)* ≈ Σ (a_k − i b_k) exp(−ν_k t) + 2Δ* δ(t)

The rates come from `rates.py`, and the coefficients from least squares on the `Samples`. The
remainder Δ stands for all that is too fast for the system to follow.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, fresh, is_traced, namespace, without_derivatives
from .._precision import complex_dtype, roundoff
from .._pytree import Pytree
from .base import Bath, parameter
from .couplings import BathLike, as_bath
from .custom import Exponentials, Spectrum
from .rates import NARROW_RATIO, WIDE_RATIO, are_crowded, fitted_rates, pade_rates, poles_of_density
from .samples import Samples, Window, sampled

MOST_EXPONENTS = 24
# Tikhonov's damping in the derivative of fitted rates. Less would let them move far, in
# directions that hardly change the fit.
_DAMPING_OF_RATES = 1e-5
# The share of the spectrum's derivative that a fit may miss.
_MOST_MISSED = 0.03


class Expansion(Pytree):
    """C(t) ≈ Σ `coefficients` · exp(−`rates` · t), and a remainder with no memory.

    Attributes:
        rates: The ν_k. A complex one comes with its conjugate.
        real: The coefficients a_k of Re C.
        imag: The coefficients b_k of Im C.
        remainder: Δ = ∫ C dt for the rest. Its real part is white noise, and its imaginary part
            shifts the energies by A² Im Δ.
        error: About how much the misfit may change ρ over the duration, for a coupling operator
            whose eigenvalues span 1. It grows with the square of that span.
    """

    rates: Numbers
    real: Numbers
    imag: Numbers
    remainder: Numbers
    error: Numbers

    @property
    def coefficients(self) -> Numbers:
        """The c_k = a_k + i b_k."""
        return self.real + 1j * self.imag

    def spectrum(self, omega: ArrayLike) -> Numbers:
        """The S(ω) that it amounts to."""
        xp = namespace(self, omega)
        poles = self.coefficients / (self.rates - 1j * xp.asarray(omega)[..., None])
        return 2 * (poles.sum(-1) + self.remainder).real


def expand(
    bath: BathLike,
    duration: ArrayLike,
    frequency: ArrayLike,
    *,
    tol: ArrayLike = 1e-4,
    exponents: int | None = None,
) -> Expansion:
    """The fewest exponentials whose `error` is within `tol`, or the best of up to 24.

    Args:
        bath: Any bath.
        duration: How long the system is followed.
        frequency: The highest frequency of the system, as the span of its energies.
        tol: The `error` to reach.
        exponents: Their number, in place of `tol`. It is needed under `jit` and `vmap`.

    Returns:
        An `Expansion` C(t) ≈ Σ c_k exp(−ν_k t), with `(exponents,)` `coefficients` and `rates`.

    Examples:
        >>> bath = qd.baths.DrudeLorentz(0.1, 0.5, 1.0)
        >>> expansion = qd.baths.expand(bath, 20.0, 1.0, tol=1e-2)
        >>> print(len(expansion.rates), f"{expansion.rates[0]:.2f}")
        1 0.50
    """
    window = Window(parameter(duration, "duration"), parameter(frequency, "frequency"))
    expander = Expander(as_bath(bath), window)
    if exponents is not None:
        return expander.traced(as_integer(exponents, "exponents", below=MOST_EXPONENTS + 1))
    if not expander.is_concrete or is_traced(tol):
        raise ValueError("under `jit` or `vmap`, pass the number of `exponents` in place of `tol`")
    return expander.traced(expander.count_for(parameter(tol, "tol")))


class Expander:
    """The expansions of one bath, by their number of exponents."""

    def __init__(self, bath: Bath, window: Window, name: str = "bath") -> None:
        self.bath, self.window = bath._fetched(), on_host(window)
        self.is_exact = isinstance(bath, Exponentials)
        self.is_concrete = not is_traced(without_derivatives((self.bath, window)))
        self._samples = sampled(self.bath, self.window)
        self._known: dict[int, Expansion] = {}
        self._traced: dict[int, Expansion] = {}
        if self.is_concrete:
            self._values = on_host(self._samples)
        if self.is_concrete and not self.is_exact:
            _require_expandable(self._values, name)
            if is_traced(self.bath) and not self._values.even.any():
                self._values = _with_a_faint_coupling(self.bath, self.window, name)

    @functools.cached_property
    def effect(self) -> float:
        """That of the whole of a concrete bath, on the scale of an expansion's `error`."""
        return float(self._values.effect(self._values.even, self._values.odd))

    @property
    def exact_count(self) -> int:
        """The number of exponents of a bath that `is_exact`."""
        return len(self.traced(0).rates)

    def concrete(self, count: int) -> Expansion:
        """On the host, with no derivative."""
        if count not in self._known:
            self._known[count] = (
                on_host(_exact(self.bath))
                if isinstance(self.bath, Exponentials)
                else _best_fit(self._values, count)
            )
        return self._known[count]

    def count_for(self, error: float) -> int:
        """The fewest exponents that reach this error, or else those that come nearest."""
        if self.is_exact:
            return self.exact_count
        counts = range(MOST_EXPONENTS + 1)
        for count in counts:
            if self.concrete(count).error <= error:
                return count
        return min(counts, key=lambda count: self.concrete(count).error)

    def traced(self, count: int) -> Expansion:
        """With the derivatives by the bath's parameters."""
        if count not in self._traced:
            self._traced[count] = self._differentiable(count)
        return self._traced[count]

    def _differentiable(self, count: int) -> Expansion:
        if isinstance(self.bath, Exponentials):
            return _exact(self.bath)
        if self.is_concrete and not is_traced(self.bath):
            return self.concrete(count)
        samples = self._samples
        if self.is_concrete:
            rates = self.concrete(count).rates
        elif (poles := poles_of_density(self.bath)) is not None and count >= poles:
            return _pade_fit(*fresh((samples, self.bath)), count)
        else:
            rates = _rates_from_the_host(samples, count)
        if isinstance(self.bath, Spectrum):
            samples = samples.of(_guarded(self.bath, samples, rates))
        return _following_fit(*fresh((samples, rates)))


def on_host(tree: Numbers) -> Numbers:
    """With no derivatives, and with NumPy's arrays in double precision unless it is traced."""

    def fetched(x: Numbers) -> Numbers:
        if is_traced(x):
            return x
        x = np.asarray(x)
        return x.astype(np.result_type(x, float), copy=False) if x.dtype.kind in "fc" else x

    return jax.tree.map(fetched, without_derivatives(tree))


def _require_expandable(samples: Samples, name: str) -> None:
    if not (is_finite := np.isfinite(samples.even)).all():
        omega = samples.omegas[~is_finite][-1]
        raise ValueError(
            f"the spectrum of `{name}` must be finite, and grow more slowly than 1/ω towards "
            f"ω = 0. It does not at ω = ±{omega:.3g}"
        )
    if not samples.is_positive:
        raise ValueError(
            f"the spectrum of `{name}` must not be negative, since it is a rate. For a spectral "
            "density J, pass S(ω) = 2J(ω)(n(ω) + 1)"
        )
    if not samples.decays:
        raise ValueError(
            f"the spectrum of `{name}` does not fall off by ω = {samples.omegas[-1]:.3g}, so it "
            "has no correlation function to expand. Give it a cutoff, or use `qd.brmesolve`"
        )


def _with_a_faint_coupling(bath: Bath, window: Window, name: str) -> Samples:
    """A spectrum of zero has no rates to find, but its derivative by the coupling has."""
    if not hasattr(bath, "coupling"):
        raise ValueError(
            f"the spectrum of `{name}` is zero, so nothing shows the shape of its derivative. "
            "Differentiate at a small coupling instead"
        )
    concrete = on_host(bath)
    faint = jax.tree.map(lambda x: x + 1e-12 if x is concrete.coupling else x, concrete)
    return sampled(concrete, window).of(faint)


def _exact(bath: Exponentials) -> Expansion:
    """Re C and Im C have each rate and its conjugate. Concrete rates that are equal are merged."""
    xp, c, rates = namespace(bath), bath.coefficients, bath.rates
    real, imag = c.real, c.imag
    if rates.dtype.kind == "c":
        rates = namespace(rates).concatenate([rates, rates.conj()])
        real, imag = xp.concatenate([c, c.conj()]) / 2, xp.concatenate([c, -c.conj()]) / 2j
    if not is_traced(rates):
        rates, places = np.unique(rates, return_inverse=True)
        merging = 1.0 * (np.arange(len(rates))[:, None] == places)
        real, imag = merging @ real, merging @ imag
        if not rates.imag.any():
            rates, real, imag = rates.real, real.real, imag.real
    return Expansion(rates, real, imag, np.zeros((), complex), np.zeros(()))


def _least_squares(columns: Numbers, target: Numbers, damping: float) -> Numbers:
    """For each column of `target`. The `columns` are scaled to one norm, for Tikhonov's damping."""
    xp, count = namespace(columns, target), columns.shape[1]
    if count == 0:
        return xp.zeros((0, target.shape[1]), columns.dtype)
    norms = without_derivatives(xp.linalg.norm(columns, axis=0))
    norms = xp.where(norms > 0, norms, 1)
    q, r = xp.linalg.qr(xp.concatenate([columns / norms, damping * np.eye(count)]))
    return xp.linalg.solve(r, q[: len(target)].conj().T @ target) / norms[:, None]


def _fit(samples: Samples, rates: Numbers) -> Expansion:
    """The best coefficients for these rates. Conjugate rates get conjugate ones by themselves."""
    xp, damping = namespace(samples, rates), 100 * roundoff() if is_traced(samples) else 1e-14
    even, odd = samples.shapes(rates)
    even = xp.concatenate([even, xp.full((len(even), 1), 2.0)], axis=1)

    def solved(shapes: Numbers, values: Numbers, odd: bool) -> tuple[Numbers, Numbers]:
        target = samples.rows(values[:, None], odd=odd)
        found = _least_squares(samples.rows(shapes, odd=odd), target, damping)[:, 0]
        return found, values - (shapes @ found).real

    real, even_rest = solved(even, samples.even, False)
    is_unstable = _amplifies(real[-1].real, rates, samples.window)
    if is_traced(is_unstable) or is_unstable:
        # The last column is the white noise. With zeros there, the fit gives it no weight.
        is_left_out = is_unstable & (np.arange(len(rates) + 1) == len(rates))
        real, even_rest = solved(xp.where(is_left_out, 0, even), samples.even, False)
    imag, odd_rest = solved(odd, samples.odd, True)
    # What is missing of J(ω) above the system's frequencies only shifts its energies.
    omegas, highest = samples.omegas, samples.window.frequency
    shift = -(samples.widths * omegas / (omegas**2 + highest**2)) @ odd_rest / np.pi
    error = samples.effect(even_rest, odd_rest) + abs(odd_rest[-1]) * samples.window.duration
    error = xp.where(samples.decays & samples.is_positive, without_derivatives(error), np.inf)
    return Expansion(rates, real[:-1], imag, real[-1].real + 1j * shift, error)


def _amplifies(white: Numbers, rates: Numbers, window: Window) -> Numbers:
    """Whether a remainder would make a hierarchy diverge, so that the fit must do without one.

    Negative white noise amplifies coherences, at up to −Re Δ · span². In the last tiers nothing
    makes up for that but the decay of the exponentials.
    """
    growth = -white * window.span**2 - rates.real.min(initial=np.inf)
    return growth * window.duration > 1


def _best_fit(samples: Samples, count: int) -> Expansion:
    """Rates come close to each other only where that gains much, as at a double pole."""
    wide = _fit(samples, fitted_rates(samples, count, WIDE_RATIO))
    if not are_crowded(wide.rates):
        return wide
    narrow = _fit(samples, fitted_rates(samples, count, NARROW_RATIO))
    return narrow if 5 * narrow.error < wide.error else wide


@functools.partial(jax.jit, static_argnums=2)
@jax.default_matmul_precision("highest")
def _pade_fit(samples: Samples, bath: Bath, count: int) -> Expansion:
    return _fit(samples, pade_rates(bath, count, samples.window.duration))


def _slopes(samples: Samples, fit: Expansion) -> Numbers:
    """Those of the fitted spectrum by its rates, and then by its coefficients, in `both_rows`."""
    xp, (even, odd) = namespace(samples), samples.shapes(fit.rates)
    # ∂/∂ν of 1 / (ν² + ω²) is that times −2ν / (ν² + ω²), which is minus the even shape.
    even_slope, odd_slope = fit.real * even * (1 / fit.rates - even), -fit.imag * odd * even
    none, white = xp.zeros_like(even), xp.ones((len(even), 1))
    return samples.both_rows(
        xp.concatenate([even_slope, even, none, white], axis=1),
        xp.concatenate([odd_slope, none, odd, 0 * white], axis=1),
    )


def _step(slopes: Numbers, changes: Numbers) -> Numbers:
    """Gauss and Newton's, for each column of changes in the spectrum."""
    return _least_squares(slopes, changes, max(_DAMPING_OF_RATES, 1e4 * roundoff()))


@jax.jit
@jax.default_matmul_precision("highest")
def _following_fit(samples: Samples, rates: Numbers) -> Expansion:
    """For fitted rates, which follow a change of S by two steps: one for each derivative."""
    fixed, count = without_derivatives(samples), len(rates)
    found = _fit(fixed, rates)
    slopes = _slopes(fixed, found)

    def step(of_even: Numbers, of_odd: Numbers) -> Numbers:
        """For the change of these parts, which is zero but has derivatives."""
        changes = ((x - without_derivatives(x))[:, None] for x in (of_even, of_odd))
        return _step(slopes, fixed.both_rows(*changes))[:, 0]

    first = step(samples.even, samples.odd)
    shift, real, imag = (first[i * count : (i + 1) * count] for i in range(3))
    even, odd = fixed.shapes(rates + shift)
    second = step(
        samples.even - (even @ (found.real + real) + first[-1]).real,
        samples.odd - (odd @ (found.imag + imag)).real,
    )
    return _fit(samples, rates + shift + second[:count])


@jax.jit
@jax.default_matmul_precision("highest")
def _marks(samples: Samples, rates: Numbers, changes: Numbers) -> Numbers:
    """For `(k, 2, nodes)` changes of S(ω) and S(−ω): 1 if the fit can follow one, or else NaN."""
    emitted, absorbed = changes.transpose(1, 2, 0)
    rows = samples.both_rows(emitted + absorbed, emitted - absorbed)
    slopes = _slopes(samples, _fit(samples, rates))
    missed, whole = (
        jnp.linalg.norm(x, axis=0) for x in (rows - slopes @ _step(slopes, rows), rows)
    )
    return jnp.where(missed <= _MOST_MISSED * whole, 1, np.nan)


def _guarded(bath: Bath, samples: Samples, rates: Numbers) -> Bath:
    """The same bath, with a NaN for the derivative by a parameter that the fit cannot follow.

    The height of a peak is one while it is zero, since no rate has gone to that peak.
    """
    leaves, structure = jax.tree.flatten(bath)

    def marks(place: int, is_second: bool, leaves: list[Numbers], *fit: Numbers) -> Numbers:
        """One for each element of a leaf. A second derivative counts where the first is zero."""
        x, omegas = leaves[place], fit[0].omegas

        def spectrum(x: Numbers) -> Numbers:
            moved = jax.tree.unflatten(structure, [*leaves[:place], x, *leaves[place + 1 :]])
            return moved.spectrum(namespace(omegas).stack([omegas, -omegas]))

        def change(direction: Numbers) -> Numbers:
            def slope(x: Numbers) -> Numbers:
                return jax.jvp(spectrum, (x,), (direction,))[1]

            if not is_second:
                return slope(x)
            first, second = jax.jvp(slope, (x,), (direction,))
            return jnp.where(first.any(), 0, second)

        directions = np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
        changes = jax.vmap(change)(directions) if x.size > 1 else change(directions[0])[None]
        return _marks(*fresh(fit), changes).astype(x.dtype).reshape(x.shape)

    def guarded(place: int) -> Numbers:
        same = jax.custom_jvp(lambda x, fixed: x)
        factor = jax.custom_jvp(lambda x, fixed: marks(place, False, *fixed))
        same.defjvp(lambda at, dots: (at[0], dots[0] * factor(*at)))
        factor.defjvp(lambda at, dots: (factor(*at), dots[0] * (marks(place, True, *at[1]) - 1)))
        return same(leaves[place], without_derivatives((leaves, samples, rates)))

    may_move = [is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves]
    return jax.tree.unflatten(
        structure, [guarded(i) if may_move[i] else x for i, x in enumerate(leaves)]
    )


def _rates_from_the_host(samples: Samples, count: int) -> Numbers:
    dtype = complex_dtype()

    def fitted(samples: Samples) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _best_fit(on_host(samples), count).rates.astype(dtype)

    shape = jax.ShapeDtypeStruct((count,), dtype)
    return jax.pure_callback(fitted, shape, without_derivatives(samples), vmap_method="sequential")
