"""Linear equations (shift - 𝓛)x = b in a constant Liouvillian.

| Where | One solve |
| --- | --- |
| a plain call on a CPU, or a program for one if 𝓛 is not small | SciPy's, in `on_host.py` |
| otherwise, if 𝓛 is small | dense LU |
| otherwise | GMRES, in `iterative.py` |

Refinement and derivatives are the same for all.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from .._arrays import Numbers, namespace, without_derivatives
from .._precision import roundoff
from ..engines.hosted import hosted
from ..linalg.either import norm
from ..linalg.refinement import deepest, refined
from .iterative import iterate, preconditioner, restart_length
from .liouvillian import Liouvillian

_Found = TypeVar("_Found")
# A `strict` solve is NaN if the rounding of its equations is more than this share of b.
_NOISIEST = 1e-3
ROUGHLY = np.float32(1e-4)  # the depth of a solve that only sizes an error


def on_host_if_planned(
    f: Callable[..., _Found],
    types: _Found,
    liouvillian: Liouvillian,
    *arguments: object,
    **options: bool,
) -> _Found:
    """`f(liouvillian, *arguments, **options)`, with no derivative, and by SciPy if it can be."""
    liouvillian, arguments = without_derivatives((liouvillian, arguments))
    if liouvillian.on_host or not liouvillian.plan.calls_back:
        return f(liouvillian, *arguments, **options)
    inner = dataclasses.replace(liouvillian, plan=liouvillian.plan._replace(calls_back=False))
    return hosted(remembering(f), types, inner, *arguments, **options)


# The Liouvillian of the last callback, with its factors, by the digest of its numbers.
_last: dict[object, Liouvillian] = {}


@functools.cache
def remembering(f: Callable[..., _Found]) -> Callable[..., _Found]:
    """`f`, for a callback. A solve and its derivative then share their factors."""

    def run(liouvillian: Liouvillian, *arguments: object, **options: bool) -> _Found:
        if not liouvillian.on_host:
            return f(liouvillian, *arguments, **options)
        leaves, structure = jax.tree.flatten(liouvillian)
        key = structure, hashlib.sha256(b"".join(x.tobytes() for x in leaves)).digest()
        # It is taken out while in use, since callbacks may run side by side. XLA owns its numbers.
        own = _last.pop(key, None) or jax.tree.map(np.array, liouvillian)
        _last.clear()
        found = f(own, *arguments, **options)
        _last[key] = own
        return found

    return run


class Resolvent:
    """Solves (shift - 𝓛)x = b for any b, where the shift is real or complex like b.

    If it is `bordered`, a multiple of tr x is added to the equations of the populations in its
    `anchor`, so that a unique steady state leaves them regular at no shift. A `pin` moves all of
    that to one level, a full one, so that the rounding of the trace stays out of small populations.
    """

    def __init__(
        self,
        liouvillian: Liouvillian,
        shift: Numbers,
        *,
        bordered: bool,
        anchor: Numbers | None = None,
    ) -> None:
        self.liouvillian, self.shift, self._is_bordered = liouvillian, shift, bordered
        self._frozen, self._fixed = frozen, fixed = without_derivatives((liouvillian, shift))
        self._xp = xp = namespace(liouvillian.scale)
        self._eye = eye = liouvillian.identity.astype(shift.dtype)
        self._given_anchor = anchor
        # A sparse matrix has room for one dense row only.
        default = fullest_level(eye) if frozen.on_host else eye / liouvillian.size
        self.anchor = default if anchor is None else anchor.astype(shift.dtype)
        rate = frozen.typical_rate()
        if frozen.plan.is_dense:
            rate = xp.where(frozen.mean_loss() > 0, frozen.mean_loss(), rate)
        self.border = (bordered * rate).astype(shift.dtype)

        self._factors = None
        if frozen.plan.is_dense and not frozen.on_host and not frozen.plan.calls_back:
            matrix = self.border * self.anchor[:, None] * eye[None]
            matrix += fixed * jnp.eye(len(eye), dtype=eye.dtype) - frozen.dense().astype(eye.dtype)
            sizes = jnp.abs(matrix).sum(1)
            self._sizes = jnp.where(sizes > 0, sizes, 1)
            self._factors = lu_factor(matrix / self._sizes.astype(eye.dtype)[:, None])

    def row_sizes(self) -> Numbers:
        """The size of each equation. Dividing by it keeps a slow decay apart from a fast phase."""
        if self._factors is not None:
            return self._sizes
        ones = self._xp.ones_like(self._frozen.identity)
        if not self._frozen.on_host:
            return ones
        sizes = self._terms(self.anchor, transposed=False)(ones)
        return np.where(sizes > 0, sizes, 1)

    def _applied(
        self, liouvillian: Liouvillian, shift: Numbers, x: Numbers, pin: Numbers, transposed: bool
    ) -> Numbers:
        reads, feeds = (pin, self._eye) if transposed else (self._eye, pin)
        bordered = self.border * (reads * x).sum() * feeds
        return shift * x - liouvillian(x, transposed=transposed) + bordered

    def _terms(self, pin: Numbers, transposed: bool) -> Callable[[Numbers], Numbers]:
        magnitudes = self._frozen.terms(transposed=transposed)
        reads, feeds = (pin, self._eye) if transposed else (self._eye, pin)

        def terms(x: Numbers) -> Numbers:
            bordered = abs(reads * x).sum() * abs(self.border * feeds)
            return magnitudes(x) + abs(self._fixed * x) + bordered

        return terms

    def apply(self, x: Numbers, *, transposed: bool = False) -> Numbers:
        """The left-hand side with no pin, and no derivative by 𝓛."""
        return self._applied(self._frozen, self._fixed, x, self.anchor, transposed)

    def attempt(
        self, b: Numbers, *, transposed: bool = False, share: float = 0.0
    ) -> tuple[Numbers, Numbers]:
        """One solve with no pin and no derivative, and whether it converged.

        SciPy's may stop at a residual of this `share` of b.
        """
        if self._frozen.on_host:
            level = int(np.argmax(self.anchor.real)) // (self._frozen.size + 1)
            border = float(self.border.real)
            x = self._frozen.matrices.solve(b, self._fixed.item(), border, level, transposed, share)
            return x, np.isfinite(x).all()
        if self._factors is None:
            inverse = preconditioner(self._frozen, self._fixed, transposed)
            apply = functools.partial(self.apply, transposed=transposed)
            return iterate(apply, inverse, b, restart_length(self._frozen.size))
        sizes = self._sizes.astype(b.dtype)
        if transposed:
            return lu_solve(self._factors, b, trans=1) / sizes, jnp.bool_(True)
        return lu_solve(self._factors, b / sizes), jnp.bool_(True)

    def _inverse(self, b: Numbers, pin: Numbers | None, transposed: bool) -> Numbers:
        """`attempt`, corrected for the pin by the Sherman-Morrison formula. NaN if it fails.

        That takes no further solve, since 𝓛 keeps the trace.
        """
        if pin is not None:
            moved = self.border / (self._fixed + self.border) * (pin - self.anchor)
            b = b if transposed else b - (self._eye * b).sum() * moved
        x, converged = self.attempt(b, transposed=transposed)
        if pin is not None and transposed:
            x -= (moved * x).sum() * self._eye
        return self._xp.where(converged, x, np.nan)

    def refined(
        self,
        b: Numbers,
        depth: Numbers,
        pin: Numbers | None,
        guess: Numbers,
        *,
        transposed: bool = False,
        strict: bool = False,
    ) -> Numbers:
        """`solve`, here and with no derivative. A factorisation refines as far as it can."""
        target = self.anchor if pin is None else pin
        terms = self._terms(target, transposed)
        x = refined(
            lambda x: self._applied(self._frozen, self._fixed, x, target, transposed),
            terms,
            lambda residual: self._inverse(residual, pin, transposed),
            b,
            guess,
            deepest() if self._frozen.factorises else depth,
        )
        if not strict:
            return x
        return self._xp.where(roundoff() * norm(terms(x)) <= _NOISIEST * norm(b), x, np.nan)

    def solve(
        self,
        b: Numbers,
        depth: Numbers,
        *,
        pin: Numbers | None = None,
        guess: Callable[[Numbers], Numbers] | None = None,
        transposed: bool = False,
        strict: bool = False,
    ) -> Numbers:
        """x, refined to this `depth` and differentiated implicitly. NaN if GMRES fails.

        `guess` maps a right-hand side to a start. If it is `strict`, x is NaN too where a mode that
        decays too slowly for the precision has blown it up.
        """
        pin = None if pin is None else pin.astype(b.dtype)

        def solved(b: Numbers, flipped: bool) -> Numbers:
            start = guess(b) if guess and flipped == transposed else self._xp.zeros_like(b)
            if not self._frozen.plan.calls_back or self._frozen.on_host:
                return self.refined(b, depth, pin, start, transposed=flipped, strict=strict)
            numbers = self._fixed, self._given_anchor, b, depth, pin, start
            options = {"bordered": self._is_bordered, "transposed": flipped, "strict": strict}
            return on_host_if_planned(_refined, b, self._frozen, *numbers, **options)

        if self._frozen.on_host:
            return solved(b, transposed)
        target = self.anchor if pin is None else pin
        return lax.custom_linear_solve(
            lambda x: self._applied(self.liouvillian, self.shift, x, target, transposed),
            b,
            lambda _, b: solved(b, transposed),
            lambda _, b: solved(b, not transposed),
        )


def _refined(
    liouvillian: Liouvillian,
    shift: Numbers,
    anchor: Numbers | None,
    *numbers: Numbers,
    bordered: bool,
    **options: bool,
) -> Numbers:
    return Resolvent(liouvillian, shift, bordered=bordered, anchor=anchor).refined(
        *numbers, **options
    )


def fullest_level(x: Numbers) -> Numbers:
    """The projector on the level that holds most of `x`, as a `pin` or an `anchor`."""
    n, xp = math.isqrt(len(x)), namespace(x)
    level = xp.argmax(abs(without_derivatives(x)[:: n + 1]))
    return (xp.arange(n**2, dtype=level.dtype) == level * (n + 1)).astype(x.dtype)
