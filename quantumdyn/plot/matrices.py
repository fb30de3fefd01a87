"""Matrices as Hinton diagrams, and the populations of one state."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import channels
from .._reports import require_values
from ..channels import ChannelLike
from ..measures.arguments import HoldsStates, StateLike, as_stack, state_dims
from ..operators.constant import as_dims
from ..states import state_array
from .canvas import Axes, axes_for, legend, styled
from .text import readable

_MOST_LEVELS, _MOST_LABELS, _MOST_BARS, _MOST_POPULATIONS = 256, 32, 150, 100_000


def hinton(
    matrix: StateLike,
    dims: Sequence[int] | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A square for each element, with its area in proportion to the modulus.

    The colour is the value of a real matrix, and the phase of a complex one.

    Args:
        matrix: An operator or a matrix of up to 256 levels. A ket stands for its density matrix.
        dims: The sizes of the tensor factors of a bare array, for labels such as 01.
        labels: Text for each row and column.

    Examples:
        >>> ax = qd.plot.hinton(qd.bell(), dims=(2, 2))  # a square in each corner
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['00', '01', '10', '11']
    """
    require_values(matrix, "qd.plot")
    if isinstance(matrix, HoldsStates):
        raise ValueError(
            "`matrix` must be one state, such as `result.final` or `steady.state`, and not a result"
        )
    _require_few_levels(max(getattr(matrix, "shape", ()), default=0))
    values = state_array(matrix, "matrix")
    _require_few_levels(len(values))
    if values.shape[1:] in ((), (1,)):
        values = np.outer(values, values.conj())
    if values.shape != (n := len(values), n):
        raise ValueError(f"`matrix` must be square, got shape {values.shape}")
    dims = state_dims(matrix) or (n,) if dims is None else as_dims(dims)
    if math.prod(dims) != n:
        raise ValueError(f"`dims` must multiply to {n}, the size of `matrix`, got {dims}")
    if labels is None:
        comma = "," if max(dims) > 10 else ""
        labels = [comma.join(map(str, label)) for label in np.ndindex(*dims)]
    if isinstance(labels, str) or len(labels) != n:
        raise ValueError(f"`labels` must be {n} strings, got {labels!r}")
    return _squares(values, labels, ax, style)


def process(
    channel: ChannelLike,
    form: Literal["chi", "pauli"] = "chi",
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The Hinton diagram of a channel on qubits, labelled by Pauli strings.

    Args:
        channel: As in `qd.channels`. That of a unitary U is `qd.channels.from_kraus([U])`.
        form: The process matrix χ, or the Pauli transfer matrix.

    Examples:
        >>> ax = qd.plot.process(qd.channels.from_kraus([qd.sigmax()]))  # one square, at X, X
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['I', 'X', 'Y', 'Z']
    """
    require_values(channel, "qd.plot")
    if form not in ("chi", "pauli"):
        raise ValueError(f"`form` must be 'chi' or 'pauli', got {form!r}")
    values = np.asarray((channels.to_chi if form == "chi" else channels.to_pauli)(channel))
    if values.ndim != 2:
        raise ValueError(f"`channel` must be one channel, got shape {values.shape}")
    _require_few_levels(len(values))
    strings = itertools.product("IXYZ", repeat=len(values).bit_length() // 2)
    return _squares(values, ["".join(string) for string in strings], ax, style)


def _require_few_levels(levels: int) -> None:
    if levels > _MOST_LEVELS:
        raise ValueError(
            f"a Hinton diagram shows up to {_MOST_LEVELS} levels, got {levels}. Draw a block, as "
            "`A[:20, :20]`, or reduce a state with `qd.ptrace`"
        )


def _squares(
    values: np.ndarray, labels: Sequence[str], ax: Axes | None, style: dict[str, Any]
) -> Axes:
    if not np.isfinite(values).all():
        raise ValueError("the matrix holds a NaN or an infinity")
    ax, n, largest = axes_for(ax, (5.2, 4.2)), len(values), np.abs(values).max() or 1.0
    from matplotlib.collections import PolyCollection

    rows, columns = np.nonzero(np.abs(values) > 1e-6 * largest)
    shown = values[rows, columns]
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    halves = 0.46 * np.sqrt(np.abs(shown) / largest)
    squares = np.stack([columns, rows], 1)[:, None] + halves[:, None, None] * corners
    is_real = np.abs(values.imag).max() <= 1e-6 * largest
    reach = largest if is_real else np.pi
    defaults = {
        "cmap": "RdBu_r" if is_real else "twilight",
        "edgecolor": "0.3",
        "linewidth": 0.4,
    }
    drawn = PolyCollection(list(squares), **styled(style, **defaults))
    drawn.set_array(shown.real if is_real else np.angle(shown))
    if not {"norm", "clim"} & set(style):
        drawn.set_clim(-reach, reach)
    ax.add_collection(drawn)
    label = "value" if is_real else f"phase (the largest modulus is {largest:.3g})"
    ax.figure.colorbar(drawn, ax=ax, label=label)
    ticks = range(0, n, -(-n // _MOST_LABELS))
    names = [readable(labels[i]) for i in ticks]
    ax.set_xticks(ticks, names, rotation=90 if len(names) * max(map(len, names)) > 24 else 0)
    ax.set_yticks(ticks, names)
    ax.set(xlim=(-0.5, n - 0.5), ylim=(n - 0.5, -0.5), aspect="equal", facecolor="0.95")
    return ax


def fock(state: StateLike, *, ax: Axes | None = None, **style: Any) -> Axes:
    """A bar for the population of each level, of a ket or a density matrix.

    For the photons of a composite state, reduce it with `qd.ptrace` first.

    Examples:
        >>> ax = qd.plot.fock(qd.coherent(12, 1.0))
        >>> print(np.round([bar.get_height() for bar in ax.patches[:3]], 3))  # Poisson's law
        [0.368 0.368 0.184]
    """
    require_values(state, "qd.plot")
    stack = as_stack(state, "state")
    if stack.shape:
        raise ValueError("`state` must be one state. For a result, use `qd.plot.populations`")
    if stack.levels > _MOST_POPULATIONS:
        raise ValueError(
            f"{stack.levels} levels are too many to draw. Reduce `state` with `qd.ptrace`"
        )
    (values,) = stack.values
    populations = values.diagonal().real if stack.is_density else np.abs(values) ** 2
    ax = axes_for(ax)
    if stack.levels <= _MOST_BARS:
        ax.bar(np.arange(stack.levels), populations, **styled(style, width=0.8))
    else:
        # Bars thinner than a pixel would vanish in places, but an outline does not.
        colour = style.get("color", "C0")
        outlined = styled(style, fill=True, linewidth=0.8, edgecolor=colour)
        ax.stairs(populations, np.arange(stack.levels + 1) - 0.5, **outlined)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="level", ylabel="population")
    if "label" in style:
        legend(ax)
    return ax
