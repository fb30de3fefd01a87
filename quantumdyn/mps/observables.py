"""What can be measured on a matrix product state."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import measures
from .._arrays import Numbers, all_finite, all_true, namespace
from ..errors import Status
from ..operators.constant import Operator, as_constant
from ..operators.driven import TimeOperator, as_time_operator
from ..operators.structure import MULTIPLIED_OUT
from ..signals import Signal
from ..signals.base import product
from ..solvers.arguments import worst_failed
from ..solvers.calling import compiled
from ..states import Overlap
from .contractions import Surroundings, chain_end, einsum, inner, rightward
from .gauge import regauged
from .state import MPS, as_state
from .terms import Terms, as_terms, require_dims

_STRINGS_AT_ONCE = 16


class Observable(eqx.Module):
    def _check(self, dims: tuple[int, ...], name: str) -> None:
        """Refuse a chain that it does not fit."""

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def _combined(self, measured: Array, times: Array) -> Array:
        """The values at `times`, from what was measured then."""
        return measured.real if self.is_real else measured

    @property
    def is_real(self) -> bool:
        return False

    def _status(self) -> Array:
        return worst_failed({Status.BAD_OPERATOR: all_finite(self)})


def _matrix(A: Operator) -> Numbers:
    return A._matrix().join() + 0j


def _is_hermitian(A: Operator) -> bool:
    # A user's word is not taken, since nothing here would check it.
    return A.hermitian and not A._asserted


def _require_fit(size: int, dims: tuple[int, ...], most_sites: int, name: str) -> None:
    if len(set(dims)) > 1:
        raise ValueError(f"`{name}` needs sites that are alike. Use `qd.embed` for each")
    if size not in [dims[0] ** (n + 1) for n in range(most_sites)]:
        raise ValueError(
            f"`{name}` must act on one site of {dims[0]} levels{' or on two' * (most_sites > 1)}, "
            f"got {size} levels"
        )


class Local(Observable):
    """⟨A⟩ on every site, or on every pair of neighbours if `A` acts on two."""

    _A: Numbers
    _hermitian: bool = eqx.field(static=True)

    def __init__(self, A: Any) -> None:
        A = as_constant(A, "A")
        self._A, self._hermitian = _matrix(A), _is_hermitian(A)

    def _check(self, dims: tuple[int, ...], name: str) -> None:
        _require_fit(len(self._A), dims, 2, name)

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        elements = around.of_sites() if len(self._A) == dims[0] else around.of_bonds()
        return einsum("st,nst->n", self._A, elements)

    @property
    def is_real(self) -> bool:
        return self._hermitian


class Correlations(Observable):
    """The matrix of ⟨AᵢBⱼ⟩ over all sites i and j. `B` is `A` unless it is given."""

    _A: Numbers
    _B: Numbers | None
    _hermitian: bool = eqx.field(static=True)

    def __init__(self, A: Any, B: Any = None) -> None:
        A = as_constant(A, "A")
        self._A, self._hermitian = _matrix(A), B is None and _is_hermitian(A)
        self._B = None if B is None else _matrix(as_constant(B, "B"))

    def _check(self, dims: tuple[int, ...], name: str) -> None:
        for matrix in jax.tree.leaves((self._A, self._B)):
            _require_fit(len(matrix), dims, 1, name)

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        A, B = self._A, self._A if self._B is None else self._B
        above = _ordered(around, A, B)
        below = above if self._B is None else _ordered(around, B, A)
        return above + below.T + jnp.diag(einsum("su,ut,nst->n", A, B, around.of_sites()))

    @property
    def is_real(self) -> bool:
        return self._hermitian


def _ordered(around: Surroundings, A: Array, B: Array) -> Array:
    """⟨AᵢBⱼ⟩ where i < j, and zero elsewhere."""

    @jax.checkpoint
    def step(begun: Array, site: tuple[Array, Surroundings]) -> tuple[Array, Array]:
        number, (tensor, left, right) = site
        closing = einsum("asc,st,btd,cd->ab", tensor.conj(), B, tensor, right)
        opening = rightward(left, tensor, einsum("st,atb->asb", A, tensor))
        return rightward(begun, tensor, tensor).at[number].set(opening), einsum(
            "nab,ab->n", begun, closing
        )

    return lax.scan(step, 0 * around.lefts, (jnp.arange(len(around.lefts)), around))[1].T


class Entropy(Observable):
    """The entanglement entropy across every bond, in nats."""

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        def one(left: Array) -> Array:
            return measures.entropy(jnp.pad(left / jnp.trace(left), (0, len(left) == 1)))

        return lax.map(one, around.lefts[1:])

    @property
    def is_real(self) -> bool:
        return True


class _Amplitude(Observable):
    _state: MPS

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        return inner(self._state.tensors, around.tensors)


class _Whole(Observable):
    """An operator on the whole chain."""

    signals: tuple[Signal | None, ...]
    terms: tuple[Terms | Operator, ...]
    hermitian: bool = eqx.field(static=True)

    def _measure(self, around: Surroundings, dims: tuple[int, ...]) -> Array:
        return jnp.stack([expectation(terms, around, dims) for terms in self.terms])

    def _combined(self, measured: Array, times: Array) -> Array:
        parts = zip(self.signals, measured.T, strict=True)
        values = [x if signal is None else product(signal(times), x) for signal, x in parts]
        return super()._combined(jnp.stack(values).sum(0), times)

    @property
    def is_real(self) -> bool:
        return self.hermitian

    def _status(self) -> Array:
        return status_of(self.signals, self.terms)


def status_of(signals: tuple[Signal | None, ...], terms: tuple[Terms | Operator, ...]) -> Array:
    valid = all_true(signal.is_valid() for signal in signals if signal is not None)
    return worst_failed(
        {
            Status.BAD_SIGNAL: all_finite(signals) & valid,
            Status.BAD_OPERATOR: all_finite(terms),
            Status.NOT_LOCAL: all_true(~own.strays for own in terms if isinstance(own, Terms)),
        }
    )


def needs_a_ket(A: Operator) -> bool:
    """A small operator is one matrix, and traced values would leave a term for each element."""
    return A.shape[0] <= MULTIPLIED_OUT and namespace(A) is jnp


def expectation(terms: Terms | Operator, around: Surroundings, dims: tuple[int, ...]) -> Array:
    if isinstance(terms, Operator):
        ket = MPS(around.tensors, dims).to_ket()
        return (ket.conj() * (terms @ ket)).sum()

    def of_a_string(factors: Array) -> Array:
        return inner(around.tensors, einsum("nst,natb->nasb", factors, around.tensors))

    total = 0 * chain_end(around.tensors, around.tensors)[0, 0]
    for own, elements in ((terms.singles, around.of_sites), (terms.pairs, around.of_bonds)):
        if own is not None:
            total += einsum("k,kst,kst->", own.scales, own.matrices, elements()[own.sites])
    if (own := terms.strings) is not None:
        values = lax.map(jax.checkpoint(of_a_string), own.matrices, batch_size=_STRINGS_AT_ONCE)
        total += (own.scales * values).sum()
    return total


def as_observable(x: Any, dims: tuple[int, ...], name: str) -> Observable:
    if isinstance(x, Observable):
        x._check(dims, name)
        return x
    if isinstance(x, Overlap):
        bra = x._bra if isinstance(x._bra, MPS) else None
        if bra is None or bra.dims != dims or bra.batch_shape:
            raise ValueError(f"`{name}` must be the overlap with one `MPS` of the dims {dims}")
        return _Amplitude(bra)
    if isinstance(x, type) or (
        isinstance(x, eqx.Module) and not isinstance(x, Operator | TimeOperator)
    ):
        raise ValueError(
            f"`{name}` must be an operator, or like `qd.mps.Local(A)`, `Correlations(A, B)`, "
            f"`Entropy()` or `qd.Overlap(state)`, got {x!r:.60}"
        )
    signals, operators = zip(*(A := as_time_operator(x, name))._terms, strict=True)
    require_dims(A, dims, name)
    terms = tuple(own if needs_a_ket(own) else as_terms(own, dims, name) for own in operators)
    return _Whole(signals, terms, A.hermitian and all(map(_is_hermitian, operators)))


@compiled
def _measured(observable: Observable, state: MPS) -> Array:
    tensors = regauged(state.tensors) if isinstance(observable, Entropy) else state.tensors
    measured = observable._measure(Surroundings.of(tensors), state.dims)
    status = lax.stop_gradient(observable)._status()
    return observable._combined(measured[None], jnp.zeros(1))[0] * jnp.where(status, np.nan, 1)


def expect(A: Any, state: MPS) -> Array:
    """⟨ψ|A|ψ⟩ for an operator on the chain, or the values of a `Local` or `Correlations`.

    Examples:
        >>> state = qd.mps.product_state([[1, 0], [0, 1], [0, 1]])
        >>> print(qd.mps.expect(qd.mps.Local(qd.sigmaz()), state))
        [ 1. -1. -1.]
    """
    if isinstance(A, TimeOperator):
        raise ValueError("`A` depends on time, so take it at one, as `A(t)`")
    state = as_state(state, "state")
    return _measured(as_observable(A, state.dims, "A"), state)


def overlap(a: MPS, b: MPS) -> Array:
    """⟨a|b⟩."""
    a, b = as_state(a, "a"), as_state(b, "b")
    if a.dims != b.dims:
        raise ValueError(f"`a` must have the dims {b.dims}, got {a.dims}")
    return _measured(_Amplitude(a), b)


def entropy(state: MPS, *, base: float = math.e) -> Array:
    """The entanglement entropy across each bond, of the normalised state."""
    if not base > 1:
        raise ValueError(f"`base` must be more than 1, got {base}")
    return expect(Entropy(), state) / math.log(base)
