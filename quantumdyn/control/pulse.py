"""A pulse: a shape, its duration, its limits and the line that it passes through."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, fresh, is_traced
from .._precision import real_dtype
from .._reprs import call
from ..operators.driven import TimeOperator
from ..signals import Piecewise
from ..signals.checks import positive
from .bases import Basis, Fourier, Slices, Spline
from .limits import Kinds, Limits, as_bounds, as_moduli, fold, unfold, within
from .parameters import Fixed
from .response import Response

_DEFAULT_SLICES = 100


class FreeDuration(eqx.Module):
    """A duration that is optimised too, from `initial` and within [`shortest`, `longest`].

    Examples:
        >>> duration = qd.control.FreeDuration(8.0, shortest=6.0, longest=10.0)
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), duration)
        >>> print(pulse.edges.round(3))  # the slices stretch with it
        [0. 4. 8.]
    """

    _change: Numbers  # in units of the range
    _span: Fixed

    def __init__(self, initial: float, shortest: float, longest: float) -> None:
        if not 0 < shortest < initial < longest < math.inf:
            raise ValueError(
                "a free duration needs 0 < `shortest` < `initial` < `longest`, "
                f"got {shortest}, {initial} and {longest}"
            )
        self._change = np.array(
            (unfold(initial, shortest, longest) - initial) / (longest - shortest)
        )
        self._span = Fixed(np.array([shortest, longest, initial], float))

    def __repr__(self) -> str:
        if not eqx.is_array(self._change) or self._change.ndim:
            return super().__repr__()
        return call("FreeDuration", self.value, *self._span.value[:2])

    @property
    def value(self) -> Array:
        """The duration now."""
        shortest, longest, initial = self._span.value
        return fold(initial + self._change * (longest - shortest), shortest, longest)


class Pulse(eqx.Module):
    """Real controls that are constant on equal slices of [0, duration].

    The shape is sampled, passed through `transform`, brought within the limits (the result is
    `commands`, which a generator plays), and passed through `response` (giving `values`).
    Both are `(slices, controls)`, but a response may add slices.

    Args:
        shape: `Slices`, `Fourier` or `Spline`; or an Equinox module that maps a scalar in [0, 1]
            to the controls. The first slice takes the value at 0, and the last that at 1.
        duration: A number, or a `FreeDuration`.
        slices: How many. The default is those of `Slices`, and otherwise 100.
        bounds: `(low, high)` for every control, or such a pair for each.
        modulus: A limit on |I + iQ| for controls (0, 1), (2, 3), ...; or `{(i, q): limit}`.
        zero_ends: Make the first and the last slice zero.
        band_limit: The highest angular frequency among the sine or cosine modes of the pulse.
        transform: Your own function of the `(slices, controls)` samples.
        response: A `Response`, or your own function of the commands and the width of a slice.

    Examples:
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), np.pi / 1.5)  # of area π
        >>> result = qd.sesolve(pulse.drive(qd.sigmax() / 2), [1, 0], pulse.times)
        >>> print(f"{abs(result.final[1]) ** 2:.4f}")
        1.0000
    """

    shape: Any
    _duration: FreeDuration | Fixed
    slices: int = eqx.field(static=True)
    _limits: Limits
    transform: Callable[[Array], Array] | None
    _response: Fixed

    __getattribute__ = object.__getattribute__  # as in `Signal`

    def __init__(
        self,
        shape: Any,
        duration: Any,
        *,
        slices: int | None = None,
        bounds: Any = None,
        modulus: Any = None,
        zero_ends: bool = False,
        band_limit: float | None = None,
        transform: Callable[[Array], Array] | None = None,
        response: Response | Callable[[Array, Array], Array] | None = None,
    ) -> None:
        if not (isinstance(shape, Basis) or callable(shape)):
            raise ValueError(
                "`shape` must be `Slices`, `Fourier`, `Spline` or a callable module, "
                f"got {type(shape).__name__}"
            )
        if slices is None:
            slices = len(shape._weights) if isinstance(shape, Slices) else _DEFAULT_SLICES
        self.shape, self.transform, self._response = shape, transform, Fixed(response)
        self.slices = as_integer(slices, "slices", least=3 if zero_ends else 1)
        free = isinstance(duration, FreeDuration)
        self._duration = duration if free else Fixed(positive(duration, "duration"))
        controls = _control_count(shape, self.slices, transform)

        highest_mode = None
        if band_limit is not None:
            shortest = duration._span.value[0] if free else self._duration.value
            if is_traced((shortest, band_limit)):
                raise ValueError("`band_limit` needs a concrete value and a concrete `duration`")
            # Mode k turns by kπ from the middle of the first slice to that of the last.
            turn = positive(band_limit, "band_limit") * shortest * (1 - 1 / self.slices)
            highest_mode = int(min(turn / np.pi * (1 + 1e-12), self.slices))
            if highest_mode == 0 and zero_ends:
                raise ValueError(f"`band_limit` {band_limit} leaves no mode with zero ends")
        self._limits = Limits(
            as_bounds(bounds, controls), as_moduli(modulus, controls), bool(zero_ends), highest_mode
        )
        if isinstance(response, Response) and not is_traced((response, self._duration)):
            shortest = duration._span.value[0] if free else self._duration.value
            response._warn_if_cut_off(float(shortest) / self.slices)

    def __repr__(self) -> str:
        limits, free = self._limits, isinstance(self._duration, FreeDuration)
        return call(
            "Pulse",
            self.shape,
            self._duration if free else self.duration,
            slices=self.slices,
            bounds=limits.bounds if np.isfinite(limits.bounds).any() else None,
            modulus={(i, q): limit for i, q, limit in limits.moduli} or None,
            zero_ends=limits.zero_ends or None,
            highest_mode=limits.highest_mode,
            transform=self.transform,
            response=self.response,
        )

    @property
    def response(self) -> Callable[[Array, Array], Array] | None:
        """It describes the apparatus, so it is never optimised."""
        return self._response.value

    @property
    def duration(self) -> Numbers:
        """The length of the commands, without any slices for settling."""
        return self._duration.value

    @property
    def commands(self) -> Array:
        """`(slices, controls)` values within the limits, before the response."""
        return self._commands(as_columns=False)

    def _commands(self, as_columns: bool) -> Numbers:
        # A user's code may read numbers that change, so it is traced anew each time.
        if self.transform is None and type(self.shape) in (Slices, Fourier, Spline):
            source = fresh(self.shape)
        else:
            source = _samples(self.shape, self.slices, self.transform)
        smooth = not isinstance(self.shape, Slices)
        return _limited(source, *self._limits.parts(), self.slices, smooth, as_columns)

    @property
    def values(self) -> Array:
        """`(slices, controls)` values that reach the device, with any slices for settling."""
        if self.response is None:
            return self.commands
        return self.response(self.commands, self.duration / self.slices)

    @property
    def edges(self) -> Array:
        """The edges of `values`."""
        return _as_jax(self._edges())

    @property
    def times(self) -> Array:
        """The first and the last edge: the `times` of a solve over the whole pulse."""
        edges = self._edges()
        return _as_jax(edges[:: len(edges) - 1])

    @property
    def signals(self) -> tuple[Piecewise, ...]:
        """A signal for each control."""
        edges = self._edges()
        if self.response is None:
            columns = self._commands(as_columns=True)
        else:
            columns = jnp.unstack(self.values, axis=1)
        return tuple(Piecewise(edges, column) for column in columns)

    def _edges(self) -> Numbers:
        """On the host if the duration is, so that they add nothing to a compiled program."""
        count = self.slices if self.response is None else len(self.values)
        return (self.duration * (np.arange(count + 1) / self.slices)).astype(real_dtype())

    def drive(self, *operators: Any) -> TimeOperator:
        """Σ control × operator, with one operator for each control."""
        signals = self.signals
        if len(operators) != len(signals):
            raise ValueError(
                f"`drive` needs {len(signals)} operators, one a control, got {len(operators)}"
            )
        first, *others = (s * a for s, a in zip(signals, operators, strict=True))
        return sum(others, first)

    def sample(self, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Start times and `(samples, controls)` values for a generator with this sample `rate`.

        Each sample is the mean of `commands` over its period, with zero after the pulse. That
        keeps areas, and limits that include zero; the ends stay zero at one sample a slice or more.
        """
        rate, duration = float(positive(rate, "rate")), float(self.duration)
        commands = np.asarray(self.commands, float)
        count = math.ceil(rate * duration * (1 - 8 * float(np.finfo(real_dtype()).eps)))
        areas = np.pad(np.cumsum(commands, axis=0), ((1, 0), (0, 0)))
        slices_in_a_sample = self.slices / (rate * duration)
        at, knots = np.arange(count + 1) * slices_in_a_sample, np.arange(self.slices + 1)
        means = (
            np.stack([np.diff(np.interp(at, knots, a)) for a in areas.T], 1) / slices_in_a_sample
        )
        # Differences of sums round, and must not pass a limit for that.
        means = np.clip(means, np.minimum(commands.min(0), 0), np.maximum(commands.max(0), 0))
        return np.arange(count) / rate, means


@functools.partial(jax.jit, static_argnums=(1, 3, 4, 5))
def _limited(
    source: Basis | Array, kinds: Kinds, limits: Array, slices: int, smooth: bool, as_columns: bool
) -> Array | tuple[Array, ...]:
    """The commands of a basis or of samples. As one program, they are traced only once."""
    samples = _samples(source, slices, None) if isinstance(source, Basis) else source
    commands = within(samples, kinds, limits, smooth)
    return jnp.unstack(commands, axis=1) if as_columns else commands


def _as_jax(x: Numbers) -> Array:
    """Concrete numbers stay concrete, even while JAX traces."""
    if isinstance(x, Array):
        return x
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)


def _control_count(shape: Any, slices: int, transform: Callable[[Array], Array] | None) -> int:
    fits = type(shape) in (Fourier, Spline) or (
        isinstance(shape, Slices) and slices % len(shape._weights) == 0
    )
    if fits and transform is None:
        return shape._weights.shape[1]  # with no tracing
    return jax.eval_shape(lambda: _samples(shape, slices, transform)).shape[1]


def _samples(shape: Any, slices: int, transform: Callable[[Array], Array] | None) -> Array:
    x = np.linspace(0, 1, slices)
    if isinstance(shape, Basis):
        values = shape._values(x)
    else:
        try:
            values = jax.vmap(shape)(jnp.asarray(x))
        except (TypeError, ValueError) as error:
            hint = "`shape` must take a scalar, as `eqx.nn.MLP('scalar', ...)` does"
            raise ValueError(f"{hint}: {error}") from error
    values = values.reshape(slices, -1)
    if transform is not None:
        values = transform(values)
    if values.ndim != 2 or len(values) != slices or jnp.iscomplexobj(values):
        raise ValueError(
            f"a pulse's samples must be real, of shape ({slices}, controls), got {values.dtype} "
            f"of shape {values.shape}. Give I and Q as two controls"
        )
    return values
