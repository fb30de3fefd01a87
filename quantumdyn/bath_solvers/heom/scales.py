"""The sizes in a model that decide how many exponents and auxiliary operators it needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._arrays import Numbers, is_traced, namespace
from ...baths.couplings import Coupling
from ...baths.expansion import Expander, on_host
from ...baths.samples import Window, sampled
from ...operators.constant import Operator
from ...operators.driven import TimeOperator
from ...operators.jumps import Jump
from ...signals import Signal

# Above this many levels, Gershgorin's discs stand in for the eigenvalues.
_MOST_DIAGONALISED = 200
# A steady state is taken to be reached after so many lifetimes, and within this range of Ω·t.
_RELAXATIONS, _FEWEST_PERIODS, _MOST_PERIODS = 10, 100, 1e6


class Size(NamedTuple):
    """Of a Hermitian operator. If it is not known, a signal counts as 1, and a traced term as 0."""

    span: float  # from its lowest eigenvalue to its highest
    norm: float
    is_known: bool


def size_of(A: TimeOperator) -> Size:
    terms = on_host(A)._terms
    ranges = np.array([(0.0, 0.0), *(_range(a) for _, a in terms if not is_traced(a))])
    is_known = all(signal is None and not is_traced(a) for signal, a in terms)
    return Size(np.diff(ranges).sum(), abs(ranges).max(1).sum(), is_known)


def _range(a: Operator) -> tuple[float, float]:
    """A NaN is left to the status of the solve."""
    matrix = np.nan_to_num(a._kernel.dense().join(), posinf=0, neginf=0)
    if len(matrix) <= _MOST_DIAGONALISED:
        values = np.linalg.eigvalsh(matrix)
        return values[0], values[-1]
    centres = matrix.diagonal().real
    radii = abs(matrix).sum(1) - abs(centres)
    return (centres - radii).min(), (centres + radii).max()


def highest_frequency(H: TimeOperator, jumps: Sequence[Jump]) -> tuple[float, bool]:
    """That of the system alone, as far as it is concrete and constant, and whether all of it is."""
    energies = size_of(H)
    constant = TimeOperator(tuple(term for term in H._terms if term.signal is None))
    frequency, is_known = size_of(constant).span, energies.is_known
    for L, rate in on_host(jumps):
        if isinstance(rate, Signal) or is_traced((L, rate)) or any(s for s, _ in L._terms):
            is_known = False
        else:
            frequency += np.nan_to_num(abs(rate), posinf=0) * size_of(L.dag() @ L).norm
    return frequency, is_known


class Scales(NamedTuple):
    window: Window
    is_known: bool  # whether the window's frequency is the system's highest, or only a guess
    sizes: tuple[Size, ...]  # of the coupling operators
    expanders: tuple[Expander, ...]
    are_differentiated: tuple[bool, ...]


def scales_in(
    H: TimeOperator, jumps: Sequence[Jump], couplings: Sequence[Coupling], duration: Numbers
) -> Scales:
    duration = on_host(duration)
    frequency, is_known = highest_frequency(H, jumps)
    sizes = tuple(size_of(A) for A, _ in couplings)
    span = max((size.span for size in sizes), default=0.0)
    window = Window(duration, frequency + 2 / duration, span)
    if not is_known:
        # The system may then be as fast as the baths that were chosen for it.
        own = [sampled(on_host(bath), window).typical_frequency for _, bath in couplings]
        window = window._replace(
            frequency=namespace(window, own).stack([window.frequency, *own]).max()
        )
    # The sites of a molecule often have one kind of bath, which is then fitted once.
    shared: dict[int, Expander] = {}
    for i, (_, bath) in enumerate(couplings):
        if id(bath) not in shared:
            shared[id(bath)] = Expander(bath, window, f"couplings[{i}][1]")
    expanders = tuple(shared[id(bath)] for _, bath in couplings)
    return Scales(window, is_known, sizes, expanders, tuple(map(is_traced, couplings)))


def relaxation_time(H: TimeOperator, jumps: Sequence[Jump], couplings: Sequence[Coupling]) -> float:
    """A time in which the model comes to rest, by the golden rule, or else many of its periods.

    It tells how finely a steady state resolves a spectrum.
    """
    frequency, _ = highest_frequency(H, jumps)
    concrete = [on_host(pair) for pair in couplings if not is_traced(on_host(pair))]
    if frequency == 0:
        frequency = 1.0
    omegas = frequency * np.geomspace(0.1, 1, 8)
    rate = sum(size_of(A).span ** 2 * abs(bath.spectrum(omegas)).mean() for A, bath in concrete)
    periods = _RELAXATIONS * frequency / rate if 0 < rate < np.inf else 0
    return float(np.clip(periods, _FEWEST_PERIODS, _MOST_PERIODS)) / frequency
