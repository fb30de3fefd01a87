"""The dissipator of a weakly coupled bath, in the forms that the engines take.

    D(X, Y) ρ = XρY† + YρX† - Y†Xρ - ρX†Y

Redfield's is D(Λ, A), and that of a jump L is D(L/2, L). As four products of matrices it costs n³.
As a tensor, (Dρ)_ab = Σ R_abcd ρ_cd, it can be made *secular*: in the eigenbasis of H, only the
terms are kept whose two transitions c → a and d → b have the same frequency. Few do, as a rule.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Numbers, namespace, without_derivatives
from ..baths.couplings import Coupling
from ..devices.resources import require_memory
from ..equations.dissipation import Model, Part
from ..linalg.either import matmul
from ..linalg.split import Split
from ..operators import structure
from ..operators.constant import Operator, identity
from ..operators.driven import Term, TimeOperator, signal_product, summed
from ..operators.jumps import Jump
from ..operators.kernel import Entries, Kernel, joined
from ..operators.liouvillians import Superoperator
from ..operators.superoperator import Sandwich
from ..operators.vectorised import GeneralMap, sandwich
from ..signals import Constant, Signal
from .eigenbasis import Eigenbasis, dagger, rounding_of, weighted

# Up to this many levels a tensor acts as quickly as its factors, and is far quicker to compile.
_LARGEST_MULTIPLIED_OUT = 6


class Pair(NamedTuple):
    """A real signal times D(X, Y). None is the constant 1."""

    signal: Signal | None
    X: Numbers
    Y: Numbers


def matrix_of(a: Operator) -> Numbers:
    """As an array, which is real if it can be."""
    return a._matrix().join()


def bound(matrices: Numbers) -> Numbers:
    """On the spectral norm of each matrix in a stack: √(‖M‖₁ ‖M‖∞), with no derivative."""
    sizes = abs(without_derivatives(matrices))
    return (sizes.sum(-1).max(-1) * sizes.sum(-2).max(-1)) ** 0.5


def pairs_in(basis: Eigenbasis, couplings: Sequence[Coupling], universal: bool) -> list[Pair]:
    """The baths' dissipators in this basis, with one for every two terms of a coupling operator."""
    pairs = []
    for A, bath in couplings:
        signals = [signal for signal, _ in A._terms]
        Ys = [basis.inside(matrix_of(a)) for _, a in A._terms]
        Xs = [weighted(basis, Y, bath, root=universal) for Y in Ys]
        if universal:
            Xs, Ys = [L / 2 for L in Xs], Xs
        pairs += [
            Pair(signal_product(s, r), X, Y)
            for s, X in zip(signals, Xs, strict=True)
            for r, Y in zip(signals, Ys, strict=True)
        ]
    return pairs


def partners(couplings: Sequence[Coupling]) -> list[Numbers]:
    """The Y of each of Redfield's `pairs_in`, in the lab's basis, where it may be sparse."""
    return [matrix_of(a) for A, _ in couplings for _ in A._terms for _, a in A._terms]


def as_watched(H: TimeOperator, couplings: Sequence[Coupling]) -> TimeOperator:
    """H for the watch and other checks, to which a coupling is a drive of unknown strength."""
    terms = [term for A, _ in couplings for term in A._terms]
    return TimeOperator((*H._terms, *(Term(s or Constant(1.0), a) for s, a in terms)))


class RedfieldModel(Model):
    """A Lindblad equation plus dissipators D(X, Y). It keeps ρ Hermitian, but may have gain."""

    may_have_gain: bool = eqx.field(static=True)

    def __init__(
        self,
        H: TimeOperator,
        jumps: Sequence[Jump],
        couplings: Sequence[Coupling],
        pairs: Sequence[Pair],
        *,
        may_have_gain: bool = True,
    ) -> None:
        super().__init__(H, jumps)
        self.may_have_gain = may_have_gain
        by_signal = {} if self.steady is None else {id(None): self.steady}
        one: Numbers = np.ones(())
        for signal, X, Y in pairs:
            x, y = structure.from_matrix(X), structure.from_matrix(Y)
            loss = structure.scale(Split(None, -one), structure.from_matrix(matmul(dagger(Y), X)))
            part = Part(signal, loss, (Sandwich(one, x, y), Sandwich(one, y, x)))
            by_signal[id(signal)] = (
                by_signal[id(signal)] + part if id(signal) in by_signal else part
            )
        parts = [part.explicit() for part in by_signal.values()]
        self.steady = next((part for part in parts if part.signal is None), None)
        self.driven = (*self.driven, *(part for part in parts if part.signal is not None))
        self.hamiltonian = as_watched(H, couplings)

    @property
    def contracts(self) -> bool:
        return not self.may_have_gain


def as_operator(matrix: Numbers, signal: Signal | None = None) -> TimeOperator:
    """With no dims, and nothing for the watch to read."""
    return TimeOperator((Term(signal, Operator(structure.from_matrix(matrix))),))


def products_of(pairs: Sequence[Pair]) -> list[Term]:
    """The dissipators on `rho.ravel()`, as Kronecker products."""
    terms: list[Term] = []
    for pair in pairs:
        signal, X, Y = pair
        if len(X) <= _LARGEST_MULTIPLIED_OUT:
            terms += as_operator(tensor_of(pair).reshape(X.size, X.size), signal)._terms
            continue
        loss = -matmul(dagger(Y), X)
        for sides in ((X, dagger(Y)), (Y, dagger(X)), (loss, None), (None, dagger(loss))):
            left, right = (None if side is None else as_operator(side) for side in sides)
            terms.append(Term(signal, sandwich(left, right).on_vectors._terms[0].operator))
    return terms


def superoperator(
    levels: int,
    terms: Sequence[Term],
    H: TimeOperator | None = None,
    jumps: Sequence[Jump] = (),
    couplings: Sequence[Coupling] = (),
) -> Superoperator:
    """A Lindblad form plus `terms` on `rho.ravel()`, whose sum must keep ρ Hermitian.

    The watch learns from the `couplings` which oscillators those terms can raise.
    """
    sides = [sandwich(A, None) for A, _ in couplings]
    side = functools.reduce(operator.add, sides).sides[0] if sides else identity(levels, None)
    operators = [x for x in (H, *(L for L, _ in jumps), *(A for A, _ in couplings)) if x]
    dims = next((x._dims for x in operators if x._dims), None)
    rest = GeneralMap(summed(list(terms)), (side, side), True, False)
    return Superoperator(levels, dims, H, tuple(jumps), rest)


def require_tensors(levels: int, count: int) -> None:
    what = f"the Redfield tensor of {levels} levels, which the plain, non-secular equation avoids"
    require_memory({what: 8 * count * levels**4})


def completed(gain: Numbers) -> Numbers:
    """The `(..., n, n, n, n)` tensor R_abcd of a dissipator, from that of its first term XρY†."""
    xp, eye = namespace(gain), np.eye(gain.shape[-1])
    loss = xp.trace(gain, axis1=-4, axis2=-3).swapaxes(-2, -1)  # Y†X
    half = gain - loss[..., :, None, :, None] * eye[:, None, :]
    return half + half.swapaxes(-4, -3).swapaxes(-2, -1).conj()


def tensor_of(pair: Pair) -> Numbers:
    return completed(pair.X[..., :, None, :, None] * pair.Y.conj()[..., None, :, None, :])


def mismatches(basis: Eigenbasis) -> Numbers:
    """For each element R_abcd, the frequency of c → a less that of d → b."""
    omega = without_derivatives(basis.frequencies)
    return omega[..., :, None, :, None] - omega[..., None, :, None, :]


def secular_width(basis: Eigenbasis, width: Numbers) -> Numbers:
    """The user's, widened by the noise of four energies."""
    return without_derivatives(width) + 4 * basis.noise


def secular_tensor(basis: Eigenbasis, pair: Pair, width: Numbers) -> Numbers:
    return tensor_of(pair) * (
        abs(mismatches(basis)) <= secular_width(basis, width)[..., None, None]
    )


def tensor_outside(basis: Eigenbasis, tensor: Numbers) -> Numbers:
    """The `(..., n², n²)` matrix on `rho.ravel()` in the lab's basis. It takes n⁵ operations."""
    V, n, stack = basis.vectors, tensor.shape[-1], tensor.shape[:-4]
    for factor in (V, V.conj(), V.conj(), V):
        # Transform the first index, and move it to the end.
        tensor = matmul(factor, tensor.reshape(*stack, n, n**3)).swapaxes(-2, -1)
    return tensor.reshape(*stack, n**2, n**2)


def secular_kernel(basis: Eigenbasis, pair: Pair, width: Numbers) -> Kernel:
    """The secular dissipator on `rho.ravel()` in the eigenbasis.

    It is sparse, unless H or the width is traced, which hides where its elements lie.
    """
    n, X, Y = len(basis.energies), pair.X, pair.Y
    if namespace(basis, width) is not np:
        require_tensors(n, 1)
        return structure.from_matrix(secular_tensor(basis, pair, width).reshape(n**2, n**2))
    width, omega = secular_width(basis, width).item(), basis.frequencies.ravel()
    is_made = np.ones(n**2, bool)
    if namespace(Y) is np:
        sizes = (abs(Y) + (abs(X) if namespace(X) is np else 0)).ravel()
        is_made = ~(sizes < rounding_of(Y) * sizes.max())

    # With the transitions sorted by frequency, the partners of each are a run of neighbours.
    made = np.flatnonzero(is_made)[np.argsort(omega[is_made])]
    starts = np.searchsorted(omega[made], omega[made] - width, "left")
    counts = np.searchsorted(omega[made], omega[made] + width, "right") - starts
    require_memory({"the secular terms, which `secular=False` avoids": 12 * int(counts.sum())})
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts - starts, counts)
    (a, c), (b, d) = np.divmod(np.repeat(made, counts), n), np.divmod(made[places], n)
    gain = X[a, c] * Y[b, d].conj() + Y[a, c] * X[b, d].conj()
    entries = [Entries(a * n + b, c * n + d, Split.of(gain))]

    rows, columns = np.nonzero(abs(basis.frequencies) <= width)
    a, c, b = np.repeat(rows, n), np.repeat(columns, n), np.tile(np.arange(n), len(rows))
    loss = -matmul(dagger(Y), X)[a, c]
    entries.append(Entries(a * n + b, c * n + b, Split.of(loss)))
    entries.append(Entries(b * n + a, b * n + c, Split.of(loss.conj())))
    return structure.from_entries(n**2, joined(entries))


def with_tags_of(A: TimeOperator, terms: Sequence[Term]) -> TimeOperator:
    """A jump operator that was made from `A`, and so changes the same quanta."""
    return TimeOperator(tuple(terms))._map(
        lambda a: dataclasses.replace(a, _dims=A._dims, _tags=A._tags)
    )
