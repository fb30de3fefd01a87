"""Pulses and signals, in time and in frequency."""

from typing import Any

import numpy as np

from .._arrays import as_numbers
from ..control.pulse import Pulse
from ..signals.base import Signal
from ..signals.checks import sorted_times
from .canvas import Axes, axes_for, legend, require, styled

_DECADES = 8


def _parts(pulse: Any, times: Any) -> tuple[np.ndarray, np.ndarray]:
    """A pulse's edges and `(slices, controls)` values, or a signal's times and one column."""
    require(pulse, Pulse | Signal, "pulse", "a `qd.control.Pulse` or one of `qd.signals`")
    if isinstance(pulse, Pulse) != (times is None):
        raise ValueError("a signal needs `times`, and a `Pulse` has its own")
    if isinstance(pulse, Pulse):
        return np.asarray(pulse.edges, float), np.asarray(pulse.values, float)
    times = np.asarray(sorted_times(times, "times", strict=True), float)
    return times, np.asarray(pulse(times))[:, None]


def _labels(labels: Any, count: int, default: list[str]) -> list[str]:
    labels = default if labels is None else [labels] if isinstance(labels, str) else list(labels)
    if len(labels) != count:
        raise ValueError(f"`labels` must name each of the {count} curves, got {labels}")
    return labels


def _controls(count: int) -> list[str]:
    return [f"control {i}" for i in range(count)] if count > 1 else [""]


def pulse(
    pulse: Pulse | Signal,
    times: Any = None,
    *,
    labels: Any = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Each control of a pulse as it reaches the device, or a signal at `times`.

    A pulse with a `response` also shows its commands, dotted. A complex signal gives two curves.

    Args:
        pulse: A `qd.control.Pulse`, or one of `qd.signals`.
        times: Where to sample a signal.
        labels: A name for each curve.

    Examples:
        >>> drag = qd.signals.DRAG(1.0, 5.0, 1.5, 0.5)
        >>> ax = qd.plot.pulse(drag, np.linspace(0, 10, 101), labels=["I", "Q"])
        >>> [line.get_label() for line in ax.lines]
        ['I', 'Q']
    """
    times, values = _parts(pulse, times)
    default = _controls(values.shape[1])
    if np.iscomplexobj(values):
        values, default = np.hstack([values.real, values.imag]), ["real", "imaginary"]
    labels, ax = _labels(labels, values.shape[1], default), axes_for(ax)
    for i, label in enumerate(labels):
        if isinstance(pulse, Signal):
            ax.plot(times, values[:, i], **styled(style, label=label))
            continue
        line = _steps(ax, times, values[:, i], {"label": label} | style)
        if pulse.response is not None:
            name = f"{label} commanded".strip()
            dotted = {"color": line.get_color(), "linestyle": ":", "label": name}
            _steps(ax, times[: pulse.slices + 1], np.asarray(pulse.commands)[:, i], dotted)
    ax.set(xlabel="time", ylabel="amplitude")
    legend(ax)
    return ax


def _steps(ax: Axes, edges: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> Any:
    return ax.plot(edges, [*values, values[-1]], **styled(style, drawstyle="steps-post"))[0]


def pulse_spectrum(
    pulse: Pulse | Signal,
    times: Any = None,
    *,
    omegas: Any = None,
    labels: Any = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """|∫ u(t) exp(−iωt) dt|² for each control of a pulse, or for a signal over `times`.

    It is exact for a pulse's steps, and by trapezoids for a signal. A `Phasor` peaks at its ω.

    Args:
        pulse: A `qd.control.Pulse`, or one of `qd.signals`.
        times: Where to sample a signal.
        omegas: Angular frequencies. By default up to the highest that the slices or samples
            resolve, from zero or, for a complex signal, from minus that.
        labels: A name for each curve.

    Examples:
        >>> tone, times = qd.signals.Phasor(1.0, 2.0), np.linspace(0, 10, 101)
        >>> ax = qd.plot.pulse_spectrum(tone, times, omegas=np.linspace(-4, 4, 81))
        >>> omegas, power = ax.lines[0].get_data()
        >>> print(f"{omegas[power.argmax()]:.1f} {power.max():.1f}")  # the height is T²
        2.0 100.0
    """
    times, values = _parts(pulse, times)
    if len(times) < 2:
        raise ValueError("a spectrum needs two or more `times`")
    gaps = np.diff(times)
    if omegas is None:
        lowest = -1 if np.iscomplexobj(values) else 0
        omegas = np.pi / gaps.max() * np.linspace(lowest, 1, min(8 * len(times), 4096) + 1)
    omegas = np.asarray(as_numbers(omegas, "omegas", real=True, ndim=1), float)
    if isinstance(pulse, Pulse):
        nodes, weights = times[:-1] + gaps / 2, gaps
        rolloff = np.sinc(omegas * gaps[0] / (2 * np.pi))
    else:
        nodes, weights = times, np.convolve(gaps, [0.5, 0.5])
        rolloff = np.ones_like(omegas)
    weighted = weights[:, None] * values
    sums = np.array([np.exp(-1j * omega * nodes) @ weighted for omega in omegas])
    power = np.abs(rolloff[:, None] * sums) ** 2
    labels, ax = _labels(labels, power.shape[1], _controls(power.shape[1])), axes_for(ax)
    for label, column in zip(labels, power.T, strict=True):
        ax.plot(omegas, column, **styled(style, label=label))
    if (peak := power.max()) > 0:
        ax.set(yscale="log", ylim=(max(power.min(), peak / 10**_DECADES) / 2, 3 * peak))
    ax.set(xlabel="angular frequency", ylabel="spectral power")
    legend(ax)
    return ax
