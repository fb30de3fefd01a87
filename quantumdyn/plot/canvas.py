"""Axes to draw on, and what all pictures draw alike."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._reports import require_values
from .text import as_written, legend_label, readable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

_MOST_ENTRIES_IN_A_COLUMN = 6
# Matplotlib refuses a keyword together with its short form.
_LONG_FORMS = {"c": "color", "ds": "drawstyle", "ls": "linestyle", "lw": "linewidth"}


def axes_for(ax: Axes | None, size: tuple[float, float] = (6, 3.8), **options: Any) -> Axes:
    if ax is not None:
        if not hasattr(ax, "pcolormesh"):
            raise ValueError(f"`ax` must be one matplotlib `Axes`, got {type(ax).__name__}")
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "`qd.plot` needs matplotlib: install quantumdyn's `plot` extra"
        ) from error
    return pyplot.figure(figsize=size, layout="constrained").add_subplot(**options)


def require(value: Any, kind: Any, name: str, described: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"`{name}` must be {described}, got {type(value).__name__}")
    require_values(value, "qd.plot")


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    merged = defaults | {_LONG_FORMS.get(key, key): value for key, value in style.items()}
    if isinstance(merged.get("label"), str):
        merged["label"] = legend_label(merged["label"])
    return merged


def legend(ax: Axes, **options: Any) -> None:
    if entries := len(ax.get_legend_handles_labels()[0]):
        columns = -(-entries // _MOST_ENTRIES_IN_A_COLUMN)
        for entry in ax.legend(**styled(options, fontsize="small", ncols=columns)).get_texts():
            name, may_be_a_formula = as_written(entry.get_text())
            if name != entry.get_text():
                entry.set(text=name, parse_math=may_be_a_formula, usetex=False)


def colours(values: np.ndarray, style: dict[str, Any]) -> dict[str, Any]:
    """`style`, with colours that diverge from zero if the values have both signs."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    if {"norm", "vmin", "vmax"} & set(style) or min(-low, high) <= 1e-3 * max(-low, high):
        return style
    reach = max(-low, high)
    return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} | style


def mesh(ax: Axes, x: Any, y: Any, values: Any, label: str, style: dict[str, Any]) -> Any:
    """A map of `(len(y), len(x))` values with its colour bar. What is not finite is grey."""
    drawn = ax.pcolormesh(x, y, values, **styled(style, shading="nearest", rasterized=True))
    drawn.set_cmap(drawn.get_cmap().with_extremes(bad="0.6"))
    ax.figure.colorbar(drawn, ax=ax, label=readable(label))
    return drawn
