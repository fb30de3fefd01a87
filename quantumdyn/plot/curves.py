"""Populations and expectation values against time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import as_integer
from .canvas import Axes, axes_for, colours, legend, mesh, styled
from .saved import one_result, saved_states

_MOST_CURVES = 10
_FAINTEST = 1e-3


def populations(
    result: Any,
    levels: Sequence[Any] | None = None,
    *,
    column: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The populations of levels against time. Trajectories are averaged.

    Args:
        result: One result with saved states.
        levels: Indices, or for a composite system tuples such as `(1, 0)`. By default all of up to
            four levels, and else the ten fullest of those that reach 1e-3 of the fullest.
        column: Which ket, if the result has several.

    Examples:
        >>> result = qd.sesolve(qd.sigmax() / 2, [1, 0], np.linspace(0, np.pi, 21))
        >>> t, excited = qd.plot.populations(result, [1]).lines[0].get_data()
        >>> print(np.allclose(excited, np.sin(t / 2) ** 2, atol=1e-6))
        True
    """
    states, are_densities = saved_states(result, column)
    each = np.diagonal(states, axis1=2, axis2=3).real if are_densities else np.abs(states) ** 2
    values = each.mean(0)
    dims = getattr(result, "_dims", None) or values.shape[1:]
    indices = _fullest(values) if levels is None else [_index(x, dims) for x in levels]
    ax = axes_for(ax)
    for index in indices:
        label = ",".join(map(str, np.unravel_index(index, dims)))
        ax.plot(result.times, values[:, index], **styled(style, label=rf"$|{label}\rangle$"))
    ax.set(xlabel="time", ylabel="population")
    legend(ax)
    return ax


def _fullest(values: np.ndarray) -> list[int]:
    peaks = np.nan_to_num(values).max(0)
    fullest = np.argsort(-peaks, kind="stable")[:_MOST_CURVES]
    return sorted(i for i in fullest if len(peaks) <= 4 or peaks[i] >= _FAINTEST * peaks.max())


def _index(level: Any, dims: tuple[int, ...]) -> int:
    shape = dims if np.ndim(level) else (int(np.prod(dims)),)
    place = [as_integer(k, "levels", least=0) for k in np.atleast_1d(level)]
    if len(place) != len(shape) or np.any(np.greater_equal(place, shape)):
        raise ValueError(f"`levels` must be levels of a system with dims {dims}, got {level}")
    return int(np.ravel_multi_index(place, shape))


def expect(result: Any, names: Any = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Observables against time. A mean of trajectories gets a band of one standard error.

    A complex value gives two curves. One observable with more than ten values at each time, such
    as one for each site of a chain, gives a map.

    Args:
        result: One result of a solve with `observables`.
        names: One name or a list of them. By default all.

    Examples:
        >>> times = np.linspace(0, np.pi, 21)
        >>> result = qd.sesolve(qd.sigmax() / 2, [1, 0], times, observables={"z": qd.sigmaz()})
        >>> t, z = qd.plot.expect(result).lines[0].get_data()
        >>> print(np.allclose(z, np.cos(t), atol=1e-6))
        True
    """
    known = list(one_result(result).expect)
    if not known:
        raise ValueError('`result` has no observables. Solve with `observables={"name": A}`')
    names = known if names is None else names if isinstance(names, list) else [names]
    if not names or not all(name in known for name in names):
        raise ValueError(f"`names` must be among the result's observables {known}, got {names}")
    times, ax = np.asarray(result.times), axes_for(ax)
    chosen = {name: np.reshape(result.expect[name], (len(times), -1)) for name in names}
    first = chosen[names[0]]
    if len(names) == 1 and first.shape[1] > _MOST_CURVES and np.isrealobj(first):
        mesh(ax, times, np.arange(first.shape[1]), first.T, str(names[0]), colours(first, style))
        ax.set(xlabel="time", ylabel="index")
        return ax
    for name, values in chosen.items():
        spread = getattr(result, "stderr", {}).get(name)
        for i, column in enumerate(values.T):
            label = f"{name}[{i}]" if values.shape[1] > 1 else str(name)
            parts = {f"Re {label}": column.real, f"Im {label}": column.imag}
            for part, y in (parts if np.iscomplexobj(column) else {label: column}).items():
                (line,) = ax.plot(times, y, **styled(style, label=part))
                if spread is not None:
                    band: dict[str, Any] = {
                        "color": line.get_color(),
                        "alpha": 0.25,
                        "linewidth": 0,
                    }
                    ax.fill_between(times, y - spread, y + spread, **band)
    ax.set(xlabel="time", ylabel="expectation value")
    legend(ax)
    return ax
