"""A Liouvillian's slowest eigenvalues and their vectors, as SciPy finds them on the host."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._arrays import Numbers
from .._precision import Precision, get_precision, is_double, precision, roundoff
from ..engines.hosted import in_double
from .liouvillian import Liouvillian
from .resolvent import remembering

# Beyond the modes that were asked for, there is room for this many that are degenerate with them.
SPARE = 8


class Eigenmodes(NamedTuple):
    """In the units of 𝓛, with one in each row. The spare rows that are not needed are zero."""

    values: Numbers
    right: Numbers
    left: Numbers
    noise: Numbers
    gaps: Numbers
    is_steady: Numbers  # whether it is the steady state that the conserved trace implies
    same: Numbers  # which pairs share a level
    is_whole: Numbers  # whether all the members of its level have a row
    is_complete: Numbers  # whether it is certain that no slower mode exists


def find_modes(liouvillian: Liouvillian, near: np.ndarray | None, *, k: int) -> Eigenmodes:
    from ..linalg.host.modes import slowest_modes  # It loads SciPy's solvers.

    rows, size = k + SPARE, liouvillian.kernel.size
    if not all(np.isfinite(x).all() for x in jax.tree.leaves((liouvillian, near))):
        return jax.tree.map(
            lambda t: np.full(t.shape, np.nan).astype(t.dtype),
            types_of_modes(k, size, np.dtype(float)),
        )
    liouvillian.matrices.list_if_it_fits()
    systems, terms, eye = liouvillian.matrices.systems, liouvillian.terms(), liouvillian.identity
    modes, is_complete = slowest_modes(systems, k, None if near is None else float(near), terms)
    values, right, left, noise, gaps = modes
    # The inputs' own rounding, if they were in single precision.
    if not is_double():
        noise = noise + roundoff() * (abs(left) * np.array([terms(x) for x in right])).sum(-1)

    is_steady = np.zeros(len(values), bool)
    leak = abs(liouvillian(eye, transposed=True))
    if (
        liouvillian.is_lindblad
        or (leak <= 16 * roundoff() * liouvillian.terms(transposed=True)(eye)).all()
    ):
        # Each block with populations keeps its own trace, and so has an eigenvalue of exactly zero.
        traces = np.where(abs(values) <= 4 * noise, abs(right @ eye), 0)
        blocks = systems.labels[abs(right).argmax(1)] if len(right) else np.zeros(0, int)
        for block in np.unique(blocks[traces > 1e-6]):
            is_steady[np.argmax(np.where(blocks == block, traces, 0))] = True
    same = abs(values[:, None] - values[None]) <= 4 * (noise[:, None] + noise[None])
    is_whole = ~same[:, rows:].any(1)
    values, noise = np.where(is_steady, 0, values), np.where(is_steady, 0, noise)

    def fitted(x: np.ndarray, axes: int = 1) -> np.ndarray:
        x = x[(slice(rows),) * axes]
        return np.pad(x, [(0, rows - len(x))] * axes + [(0, 0)] * (x.ndim - axes))

    each = values + 0j, right + 0j, left + 0j, noise, gaps, is_steady
    found = Eigenmodes._make(
        [*map(fitted, each), fitted(same, 2), fitted(is_whole), np.bool_(is_complete)]
    )
    return found if len(values) >= k else found._replace(values=found.values * np.nan)


def types_of_modes(k: int, size: int, real: np.dtype) -> Eigenmodes:
    rows, whole = k + SPARE, np.result_type(real, np.complex64)
    vectors, flags = ((rows, size), whole), ((rows,), bool)
    each = (
        ((rows,), whole),
        vectors,
        vectors,
        ((rows,), real),
        ((rows,), real),
        flags,
        ((rows, rows), bool),
        flags,
        ((), bool),
    )
    return Eigenmodes(*(jax.ShapeDtypeStruct(*x) for x in each))


def by_callback(
    f: Callable[..., Numbers], types: Numbers, *arguments: object, **options: int
) -> Numbers:
    """`f` by a callback, which unlike `hosted` has no twin on XLA."""
    run = _Callback(
        f,
        jax.tree.structure(types),
        tuple(jax.tree.leaves(types)),
        tuple(options.items()),
        get_precision(),
    )
    return jax.pure_callback(run, types, *lax.stop_gradient(arguments), vmap_method="sequential")


@dataclasses.dataclass(frozen=True)
class _Callback:
    """Equal for equal work, so that a program that is traced again is not compiled again."""

    f: Callable[..., Numbers]
    structure: jax.tree_util.PyTreeDef
    types: tuple[jax.ShapeDtypeStruct, ...]
    options: tuple[tuple[str, int], ...]
    precision: Precision

    def __call__(self, *arguments: object) -> Numbers:
        with np.errstate(all="ignore"), precision(self.precision):
            found = remembering(self.f)(*jax.tree.map(in_double, arguments), **dict(self.options))
            pairs = zip(jax.tree.leaves(found), self.types, strict=True)
            return jax.tree.unflatten(self.structure, [np.asarray(x, t.dtype) for x, t in pairs])


def solve_for_each_mode(
    liouvillian: Liouvillian, found: Eigenmodes, sources: np.ndarray, *, transposed: bool
) -> np.ndarray:
    from ..linalg.host.modes import reduced_solve

    def solve(j: int, b: np.ndarray) -> np.ndarray:
        if not b.any() or not np.isfinite(found.values[j]):
            return b * found.values[j] * 0
        level = found.right[found.same[j]], found.left[found.same[j]]
        others = abs(found.values - found.values[j])[~found.same[j] & found.right.any(1)]
        gap = others.min(initial=found.gaps[j])
        return reduced_solve(
            liouvillian.matrices.systems, complex(found.values[j]), gap, *level, b, transposed
        )

    return np.array([solve(j, b) for j, b in enumerate(sources)])
