"""A Rabi chevron, checked against its closed form."""

import importlib.util
import time
from pathlib import Path

import jax
import numpy as np

from ._precision import get_precision
from .equations.schrodinger import sesolve
from .operators.driven import plus_hc
from .operators.library import sigmap, sigmaz
from .parallel.sweep import sweep
from .parallel.swept import Swept
from .signals import Phasor
from .solvers.result import Result
from .states import basis

_QUBIT, _RABI = 5.0, 1.0
_TOL = {"double": 1e-8, "single": 1e-3}


def _driven_qubit(detuning: jax.Array, duration: jax.Array) -> Result:
    # A circular drive in the lab frame: H does depend on time, and Rabi's formula is exact.
    H = _QUBIT * sigmaz() / 2 + plus_hc(Phasor(_RABI / 2, -(_QUBIT + detuning)) * sigmap())
    return sesolve(H, basis(2, 0), [0, duration], tol=_TOL[get_precision()], save_states=False)


def chevron(side: int, picture: Path) -> bool:
    """Print the error and the rate, save the picture if possible, and tell whether all is well."""
    detuning, duration = np.linspace(-4, 4, side), np.linspace(0, 4 * np.pi, side)
    seconds, precision = [], get_precision()
    tol, device = _TOL[precision], jax.devices()[0].device_kind
    for _ in range(2):
        start = time.perf_counter()
        swept = sweep(_driven_qubit, {"detuning": detuning, "duration": duration})
        seconds.append(time.perf_counter() - start)

    flipped = np.abs(swept.values.final[..., 1]) ** 2
    rate = np.hypot(_RABI, detuning)[:, None]
    error = np.abs(flipped - (_RABI / rate * np.sin(rate * duration[None] / 2)) ** 2).max()
    print(f"Rabi chevron, {side} x {side} points, {precision} precision, {device}")
    print(f"  error against the closed form: {error:.1e}")
    print(f"  largest estimated error:       {swept.values.error.max():.1e} (tol {tol:.0e})")
    print(f"  points ok:                     {swept.ok.sum()} of {swept.ok.size}")
    print(f"  first call, with compiling:    {seconds[0]:.2f} s")
    print(f"  rate:                          {swept.ok.size / seconds[1]:,.0f} points/s")
    if importlib.util.find_spec("matplotlib"):
        _draw(swept, flipped, picture)
        print(f"  picture:                       {picture}")
    else:
        print("  no picture: it needs quantumdyn's `plot` extra")
    return bool(swept.ok.all() and error <= 2 * tol)


def _draw(swept: Swept, flipped: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    from . import plot

    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = plot.sweep(swept, flipped, label="population of level 1", ax=figure.subplots())
    ax.set(xlabel="detuning / Ω", ylabel="duration · Ω", title="Rabi chevron")
    figure.savefig(path, dpi=150)
