"""The slowest modes of a sparse A with ‖A‖ ≤ 1: eigenvalues, right and left vectors, and errors.

`rightmost.py` finds each block's eigenvalues roughly. Inverse iteration then gives the right
vectors r and the left vectors l of those that are wanted, with l · r = 1, and λ = l · A r. Its
error is at most about |l| · (|Ar - λr| + rounding · |A||r|), element by element. So a very slow
rate keeps its digits beside fast ones, in levels that its mode hardly fills.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ...devices.blas import one_blas_thread
from .arnoldi import ROUNDING, Linear
from .rightmost import Block, candidates
from .shifted import ShiftedSystems

# Rough eigenvalues are refined together if they are as close as the first of these. The others are
# tried if two then turn out to be the same mode.
_CLOSE = (1e-13, 1e-11, 1e-9)
# So are those within this share of their rate, as rounding leaves those of an exceptional point.
_CLOSE_SHARE = 1e-4
# Rough rates count as equal within the first. Within the second their order is in doubt.
_TIED, _IN_DOUBT = 2e-16, 1e-11
_MOST_ITERATIONS, _ROUNDINGS = 30, 4
# A shift lies this share of the way from its eigenvalue to the next.
_OFFSET = 1e-3


class Modes(NamedTuple):
    """One in each row, the slowest first."""

    values: np.ndarray
    right: np.ndarray
    left: np.ndarray
    noise: np.ndarray
    gaps: np.ndarray  # to the nearest eigenvalue of its block that is not refined with it


@one_blas_thread()
def slowest_modes(
    systems: ShiftedSystems, count: int, near: float | None, terms: Linear
) -> tuple[Modes, bool]:
    """At least `count`, with all that are degenerate with those. Also whether none can be missing.

    `terms` is |A||x|. With `near`, they are the nearest to i · `near`.
    """

    def distances(values: np.ndarray) -> np.ndarray:
        return -values.real if near is None else abs(values - 1j * near)

    members = systems.members
    slowest, rough, is_complete, last = _slowest_rates(systems), {}, True, np.inf
    for label in np.argsort(slowest, kind="stable"):
        if slowest[label] > last + _IN_DOUBT:
            break
        rough[label], has_all = candidates(Block(systems, members[label]), count, near)
        is_complete &= has_all
        found = np.sort(distances(np.concatenate(list(rough.values()))))
        last = found[count - 1] if len(found) >= count else np.inf

    every = np.concatenate(list(rough.values()))
    wanted = every[_in_order(distances(every), every, _TIED)[: 3 * count + 8]]
    wanted = wanted[distances(wanted) <= last + _IN_DOUBT]
    refined = []
    for label, values in rough.items():
        is_wanted = (abs(values[:, None] - wanted) <= _reach(wanted, _CLOSE[0])).any(1)
        if is_wanted.any():
            refined.append(_refined_block(Block(systems, members[label]), values, is_wanted, terms))
    if not refined:
        no_numbers, no_vectors = np.zeros(0), np.zeros((0, len(systems.labels)))
        return Modes(no_numbers, no_vectors, no_vectors, no_numbers, no_numbers), False
    modes = _joined(refined)
    tied = 4 * np.nan_to_num(modes.noise)
    chosen = _in_order(distances(modes.values), modes.values, tied)
    first, rest = chosen[:count], chosen[count:]
    first = first[_in_order(-modes.values[first].real, modes.values[first], tied[first])]
    return Modes(*(x[np.concatenate([first, rest])] for x in modes)), is_complete


def _slowest_rates(systems: ShiftedSystems) -> np.ndarray:
    """A lower bound for each block, by Gershgorin's discs of A's Hermitian part."""
    slowest = np.full(systems.labels.max() + 1, np.inf)
    if not sparse.issparse(systems.matrix):
        return -slowest
    hermitian = (systems.matrix + systems.matrix.conj().T) / 2
    diagonal = hermitian.diagonal().real
    np.minimum.at(slowest, systems.labels, abs(diagonal) - diagonal - abs(hermitian).sum(1))
    return slowest


def _in_order(keys: np.ndarray, values: np.ndarray, tied: np.ndarray | float) -> np.ndarray:
    """The order of the `keys`. Ties go to the lower frequency, and then to the negative one."""
    order = np.argsort(keys, kind="stable")
    slack = np.broadcast_to(tied, keys.shape)[order]
    ranks = np.cumsum(np.append(0, np.diff(keys[order]) > slack[1:] + slack[:-1]))
    frequencies = values[order].imag
    # Rounded, so that a frequency and its negative stay together.
    return order[np.lexsort((frequencies.round(12), abs(frequencies).round(12), ranks))]


def _joined(groups: list[Modes]) -> Modes:
    return Modes(*map(np.concatenate, zip(*groups, strict=True)))


def _reach(values: np.ndarray, close: float) -> np.ndarray:
    return close + _CLOSE_SHARE * abs(values.real)


def _refined_block(block: Block, values: np.ndarray, is_wanted: np.ndarray, terms: Linear) -> Modes:
    for close in _CLOSE:
        modes = _joined(_refined_groups(block, values, is_wanted, close, terms))
        if abs(modes.left @ modes.right.T - np.eye(len(modes.values))).max() < 0.1:
            return modes
    return modes._replace(noise=modes.noise + abs(modes.values).max())


def _refined_groups(
    block: Block, values: np.ndarray, is_wanted: np.ndarray, close: float, terms: Linear
) -> list[Modes]:
    """The groups of close eigenvalues that hold a wanted one."""
    reach = _reach(values, close)
    nearby = np.flatnonzero(abs(values[:, None] - values[is_wanted]).min(1) < 10 * reach)
    links = abs(values[nearby, None] - values[nearby]) <= reach[nearby]
    _, groups = connected_components(sparse.csr_array(links), directed=False)
    found = []
    for group in np.unique(groups[is_wanted[nearby]]):
        own = nearby[groups == group]
        centre = values[own].mean()
        gap = abs(np.delete(values, own) - centre).min(initial=1)
        offset = max(2 * abs(values[own] - centre).max(), _OFFSET * gap)
        is_on_the_axis = block.is_real and abs(centre.imag) <= close
        shift = complex(centre.real if is_on_the_axis else centre) + offset
        found.append(_refined(block, shift, len(own), gap, terms))
    return found


def _refined(block: Block, shift: complex, count: int, gap: float, terms: Linear) -> Modes:
    """By inverse iteration on both sides, and a Rayleigh-Ritz step."""
    solves = block.inverse(shift), block.inverse(shift, transposed=True)
    right = left = block.random(count)
    best = None
    for iteration in range(_MOST_ITERATIONS):
        right, left = (
            _orthonormal(np.array(list(map(f, x))))
            for f, x in zip(solves, (right, left), strict=True)
        )
        if iteration < 3:
            continue
        modes = _ritz(block, right, left, gap, terms)
        if best is not None and not modes.noise.sum() < 0.7 * best.noise.sum():
            break
        best = modes
    assert best is not None
    return best


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    """By Gram-Schmidt, which unlike Householder's reflections keeps small elements small."""
    for i in range(len(rows)):
        for _ in range(2):
            rows[i] -= (rows[:i].conj() @ rows[i]) @ rows[:i]
        rows[i] /= np.linalg.norm(rows[i])
    return rows


def _ritz(block: Block, right: np.ndarray, left: np.ndarray, gap: float, terms: Linear) -> Modes:
    acted = np.array([block.act(x) for x in right])
    try:
        left = np.linalg.solve(left @ right.T, left)
        values, vectors = np.linalg.eig(left @ acted.T)
        # The members of a degenerate level keep their orthonormal basis.
        small = left @ acted.T - values.mean() * np.eye(len(values))
        if (
            abs(small) <= _ROUNDINGS * ROUNDING * abs(left) @ _terms_of(block, right, terms).T
        ).all():
            values, vectors = np.full_like(values, values.mean()), np.eye(len(values))
        right, acted, left = vectors.T @ right, vectors.T @ acted, np.linalg.solve(vectors, left)
    except np.linalg.LinAlgError:
        values = np.full(len(right), np.nan)
    errors = abs(acted - values[:, None] * right) + _ROUNDINGS * ROUNDING * _terms_of(
        block, right, terms
    )
    noise = (abs(left) * errors).sum(1)
    right, left = (block.whole(x.astype(complex)) for x in (right, left))
    return Modes(values.astype(complex), right, left, noise, np.full(len(values), gap))


def _terms_of(block: Block, rows: np.ndarray, terms: Linear) -> np.ndarray:
    return np.array([terms(block.whole(x))[block.indices] for x in rows])


@one_blas_thread()
def reduced_solve(
    systems: ShiftedSystems,
    value: complex,
    gap: float,
    right: np.ndarray,
    left: np.ndarray,
    b: np.ndarray,
    transposed: bool,
) -> np.ndarray:
    """The x with (λ - A + P) x = b, where P projects on the level of λ, with these modes as rows.

    Away from the level it iterates x = (λ + δ - A)⁻¹ (b + δx), for a δ far below the `gap`.
    """
    right, left = (left, right) if transposed else (right, left)
    within = (left @ b) @ right
    # Another block may have an eigenvalue that is closer than the gap, and then needs a smaller δ.
    for offset in gap * _OFFSET ** np.arange(1, 6):
        shift = value + offset
        inverse, x = systems.at(shift if shift.imag else shift.real), np.zeros_like(b)
        for _ in range(8):
            new = inverse.solve(b - within + offset * x, transposed=transposed)
            new -= (left @ new) @ right
            change, x = np.linalg.norm(new - x), new
            if change <= 1e-9 * np.linalg.norm(x):
                return x + within
    return b * np.nan
