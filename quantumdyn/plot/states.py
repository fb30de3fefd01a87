"""States on the Bloch sphere and in phase space."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from .._reports import require_values
from ..measures import phase_space
from ..solvers.result import Outcome
from ..states import host_ket_or_dm
from .canvas import Axes, axes_for, legend, mesh, styled
from .saved import saved_states
from .text import readable


def _density_matrices(states: np.ndarray, are_densities: bool) -> np.ndarray:
    return states if are_densities else states[..., None] * states[..., None, :].conj()


def bloch(
    result: Any,
    levels: tuple[int, int] = (0, 1),
    *,
    column: int | None = None,
    poles: tuple[str, str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The path of a state in the Bloch sphere, from a ring to an arrow. Trajectories are averaged.

    The vector is (⟨X⟩, ⟨Y⟩, ⟨Z⟩) on the two `levels`.

    Args:
        result: One result with saved states; or one ket or density matrix, for an arrow alone.
        levels: Those at the north and the south pole. What leaks from them shortens the vector.
        column: Which ket, if the result has several.
        poles: Text for the north and the south pole. By default the kets of `levels`.
        ax: Three-dimensional axes, as from `figure.add_subplot(projection="3d")`.

    Examples:
        >>> result = qd.sesolve(qd.sigmax() / 2, [1, 0], np.linspace(0, np.pi / 2, 21))
        >>> ax = qd.plot.bloch(result, poles=("g", "e"))  # a quarter turn, from +z to -y
    """
    if isinstance(result, Outcome):
        states, are_densities = saved_states(result, column)
    else:
        require_values(result, "qd.plot")
        states = host_ket_or_dm(result, "result")[None, None]
        are_densities = states.ndim == 4
    pair, size = list(levels), states.shape[2]
    if len(set(pair)) != 2 or len(pair) != 2 or not set(pair) <= set(range(size)):
        raise ValueError(f"`levels` must be two of the {size} levels, got {levels}")
    names = [rf"$|{level}\rangle$" for level in pair] if poles is None else poles
    if isinstance(names, str) or len(names) != 2:
        raise ValueError(f"`poles` must be two strings, got {poles!r}")
    states = states[:, :, pair][..., pair] if are_densities else states[:, :, pair]
    rho = _density_matrices(states, are_densities).mean(0)
    path = np.array(
        [2 * rho[:, 1, 0].real, 2 * rho[:, 1, 0].imag, (rho[:, 0, 0] - rho[:, 1, 1]).real]
    )
    sphere: Any = axes_for(ax, (4.2, 4.2), projection="3d")
    if sphere.name != "3d":
        raise ValueError("`ax` must be made with `projection='3d'`")
    if not any(line.get_gid() == "sphere" for line in sphere.lines):
        _draw_sphere(sphere, *map(readable, names))
    colour = sphere.plot(*path, **styled(style, linewidth=2))[0].get_color()
    if path.shape[1] > 1:
        sphere.plot(*path[:, :1], "o", color=colour, markerfacecolor="white")
    sphere.quiver(0, 0, 0, *path[:, -1], color=colour, arrow_length_ratio=0.12)
    if "label" in style:
        legend(sphere, loc="upper right")
    return sphere


def _draw_sphere(ax: Any, north: str, south: str) -> None:
    angle = np.linspace(0, 2 * np.pi, 121)
    cos, sin, faint = np.cos(angle), np.sin(angle), {"color": "0.85", "linewidth": 0.6}
    for turn in np.arange(6) * np.pi / 6:
        ax.plot(cos * np.cos(turn), cos * np.sin(turn), sin, **faint)
    for tilt in np.radians([-60, -30, 30, 60]):
        ax.plot(cos * np.cos(tilt), sin * np.cos(tilt), np.sin(tilt), **faint)
    firm = {"color": "0.55", "linewidth": 0.8, "gid": "sphere"}
    ax.plot(cos, sin, 0, **firm)
    for axis in np.eye(3):
        ax.plot(*np.outer(axis, [-1, 1]), **firm)
    places = (1.3, 0, 0), (0, 1.15, 0), (0, 0, 1.2), (0, 0, -1.25)
    for text, place in zip(("$x$", "$y$", north, south), places, strict=True):
        ax.text(*place, text, ha="center", va="center")
    ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
    ax.set_box_aspect((1, 1, 1), zoom=1.3)
    ax.view_init(elev=18, azim=25)
    ax.set_axis_off()


def wigner(
    state: Any, x: Any = None, p: Any = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """The Wigner function of one oscillator, as `qd.wigner` gives it, with white at zero.

    Args:
        state: A ket or a density matrix. Reduce a composite state with `qd.ptrace` first.
        x: Positions. By default they span the occupied levels and resolve their fringes.
        p: Momenta. By default as `x`.

    Examples:
        >>> ax = qd.plot.wigner(qd.cat(20, 2.0))  # two peaks at x = ±2√2, with fringes between
    """
    x, p, values = _in_phase_space(phase_space.wigner, state, x, p, 1.5)
    largest = np.abs(values).max()
    limits = {} if "norm" in style else {"vmin": -largest, "vmax": largest}
    return _drawn(x, p, values, "Wigner function", ax, {"cmap": "RdBu_r"} | limits | style)


def qfunc(
    state: Any, x: Any = None, p: Any = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """The Husimi function of one oscillator, with the arguments of `wigner`.

    Examples:
        >>> ax = qd.plot.qfunc(qd.cat(20, 2.0))  # two peaks at x = ±2√2, and no fringes
    """
    x, p, values = _in_phase_space(phase_space.qfunc, state, x, p, 2.5)
    return _drawn(x, p, values, "Husimi function", ax, {"cmap": "Blues"} | style)


def _in_phase_space(
    f: Callable[..., Array], state: Any, x: Any, p: Any, margin: float
) -> tuple[Any, Any, np.ndarray]:
    """The axes, which by default pass the occupied levels by a `margin`, and the values of `f`."""
    require_values((state, x, p), "qd.plot")
    if isinstance(state, Outcome):
        raise ValueError("`state` must be one state. Pick it from the result, as `result.final`")
    array = host_ket_or_dm(state, "state")
    if x is None:
        weights = np.abs(array) ** 2 if array.ndim == 1 else np.abs(np.diag(array))
        top = np.searchsorted(np.cumsum(weights), 0.99 * weights.sum())
        reach = np.sqrt(2 * top + 1) + margin
        x = np.linspace(-reach, reach, int(np.clip(6 * reach**2, 150, 600)) | 1)
    p = x if p is None else p
    return x, p, np.asarray(f(state, x, p))


def _drawn(
    x: Any, p: Any, values: np.ndarray, label: str, ax: Axes | None, style: dict[str, Any]
) -> Axes:
    ax = axes_for(ax, (4.8, 3.8))
    mesh(ax, x, p, values, label, style)
    ax.set(xlabel="x", ylabel="p", aspect="equal")
    return ax
