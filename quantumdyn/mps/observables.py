"""What can be measured on a matrix product state.

Terms on one site and on two neighbours are read from the sites' environments. A product on distant
sites, a *string*, takes a contraction of the whole chain.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, all_finite, all_true, namespace
from ..errors import Status
from ..measures import entanglement
from ..operators.constant import Operator, as_constant
from ..operators.driven import TimeOperator, as_time_operator
from ..operators.structure import MULTIPLIED_OUT
from ..signals import Signal
from ..signals.base import product
from ..solvers.arguments import worst_failed
from ..solvers.calling import compiled
from ..states import Overlap
from .contractions import Environments, boundary, einsum, extend_left_environment, inner
from .gauge import regauged
from .state import MPS, as_state
from .terms import Terms, as_terms, require_dims

# The batch size in which the strings of an operator are contracted.
_STRINGS_AT_ONCE = 16


class Observable(eqx.Module):
    """What `evolve` measures at each save time, and `expect` in one state."""

    def _check(self, dims: tuple[int, ...], name: str) -> None:
        """Refuse a chain that it does not fit."""

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        """Return the values in one state, before any signal multiplies them."""
        raise NotImplementedError

    def _values_at(self, measured: Array, times: Array) -> Array:
        """Return the values at `times`, from those of `_measure` along a first axis."""
        return measured.real if self._is_real else measured

    @property
    def _is_real(self) -> bool:
        return False

    def _status(self) -> Array:
        """Check its numbers, which may be traced."""
        return worst_failed({Status.BAD_OPERATOR: all_finite(self)})


def _matrix(A: Operator) -> Numbers:
    return A._matrix().join() + 0j


def _is_hermitian(A: Operator) -> bool:
    # A user's word is not taken, since nothing here would check it.
    return A.hermitian and not A._asserted


def _require_fit(size: int, dims: tuple[int, ...], most_sites: int, name: str) -> None:
    """Refuse a matrix of this `size` unless it acts on up to `most_sites` of the chain's sites."""
    if len(set(dims)) > 1:
        raise ValueError(f"`{name}` needs sites that are alike. Use `qd.embed` for each")
    if size not in [dims[0] ** (n + 1) for n in range(most_sites)]:
        raise ValueError(
            f"`{name}` must act on one site of {dims[0]} levels{' or on two' * (most_sites > 1)}, "
            f"got {size} levels"
        )


class Local(Observable):
    """⟨A⟩ on every site, or on every pair of neighbours if `A` acts on two.

    Its values are `(sites,)` for each state, or `(sites - 1,)` for pairs.

    Examples:
        >>> state = qd.mps.product_state([[1, 0], [0, 1], [0, 1]])
        >>> print(qd.mps.expect(qd.mps.Local(qd.tensor(qd.sigmaz(), qd.sigmaz())), state))
        [-1.  1.]
    """

    _A: Numbers
    _hermitian: bool = eqx.field(static=True)

    def __init__(self, A: Any) -> None:
        A = as_constant(A, "A")
        self._A, self._hermitian = _matrix(A), _is_hermitian(A)

    def _check(self, dims: tuple[int, ...], name: str) -> None:
        _require_fit(len(self._A), dims, 2, name)

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        on_one_site = len(self._A) == dims[0]
        elements = environments.site_elements() if on_one_site else environments.pair_elements()
        return einsum("st,nst->n", self._A, elements)

    @property
    def _is_real(self) -> bool:
        return self._hermitian


class Correlations(Observable):
    """The matrix of ⟨AᵢBⱼ⟩ over all sites i and j. `B` is `A` unless it is given.

    Its values are `(sites, sites)` for each state.

    Examples:
        >>> state = qd.mps.product_state([[1, 0], [0, 1], [0, 1]])
        >>> print(qd.mps.expect(qd.mps.Correlations(qd.sigmaz()), state)[0].real)  # ⟨Z₀Zⱼ⟩
        [ 1. -1. -1.]
    """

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

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        A, B = self._A, self._A if self._B is None else self._B
        above = _upper_correlations(environments, A, B)
        below = above if self._B is None else _upper_correlations(environments, B, A)
        diagonal = einsum("su,ut,nst->n", A, B, environments.site_elements())
        return above + below.T + jnp.diag(diagonal)

    @property
    def _is_real(self) -> bool:
        return self._hermitian


def _upper_correlations(environments: Environments, A: Array, B: Array) -> Array:
    """Return the `(sites, sites)` matrix of ⟨AᵢBⱼ⟩ where i < j, with zeros elsewhere."""

    @jax.checkpoint
    def absorb(opened: Array, site: tuple[Array, Environments]) -> tuple[Array, Array]:
        """Pass the site j. For i < j, `opened[i]` is the left environment with A on the site i."""
        j, (tensor, left, right) = site
        with_B = einsum("asc,st,btd,cd->ab", tensor.conj(), B, tensor, right)
        with_A = extend_left_environment(left, tensor, einsum("st,atb->asb", A, tensor))
        extended = extend_left_environment(opened, tensor, tensor).at[j].set(with_A)
        return extended, einsum("nab,ab->n", opened, with_B)

    sites = jnp.arange(len(environments.lefts)), environments
    _, columns = lax.scan(absorb, 0 * environments.lefts, sites)
    return columns.T


class Entropy(Observable):
    """The entanglement entropy across every bond, in nats.

    Its values are those of `entropy`, `(sites - 1,)` for each state.

    Examples:
        >>> state = qd.mps.from_ket(qd.ghz(3), (2, 2, 2))
        >>> print(qd.mps.expect(qd.mps.Entropy(), state).round(4))  # ln 2
        [0.6931 0.6931]
    """

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        # In right-canonical form, a left environment is the bond's density matrix, transposed.
        def of_a_bond(left: Array) -> Array:
            # At bond dimension 1 it is padded to 2 × 2.
            return entanglement.entropy(jnp.pad(left / jnp.trace(left), (0, len(left) == 1)))

        return lax.map(of_a_bond, environments.lefts[1:])

    @property
    def _is_real(self) -> bool:
        return True


class _Amplitude(Observable):
    """The overlap ⟨state|ψ⟩."""

    _state: MPS

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        return inner(self._state.tensors, environments.tensors)


class _ChainOperator(Observable):
    """An operator on the whole chain, Σₖ signals[k](t) · terms[k]."""

    signals: tuple[Signal | None, ...]
    terms: tuple[Terms | Operator, ...]
    hermitian: bool = eqx.field(static=True)

    def _measure(self, environments: Environments, dims: tuple[int, ...]) -> Array:
        return jnp.stack([expectation(terms, environments, dims) for terms in self.terms])

    def _values_at(self, measured: Array, times: Array) -> Array:
        parts = zip(self.signals, measured.T, strict=True)
        values = [x if signal is None else product(signal(times), x) for signal, x in parts]
        return super()._values_at(jnp.stack(values).sum(0), times)

    @property
    def _is_real(self) -> bool:
        return self.hermitian

    def _status(self) -> Array:
        return operator_status(self.signals, self.terms)


def operator_status(
    signals: tuple[Signal | None, ...], terms: tuple[Terms | Operator, ...]
) -> Array:
    """Check the numbers of a sum of signal × operator, and that none of its terms is missing."""
    valid = all_true(signal.is_valid() for signal in signals if signal is not None)
    return worst_failed(
        {
            Status.BAD_SIGNAL: all_finite(signals) & valid,
            Status.BAD_OPERATOR: all_finite(terms),
            Status.NOT_LOCAL: all_true(~x.is_incomplete for x in terms if isinstance(x, Terms)),
        }
    )


def needs_a_ket(A: Operator) -> bool:
    """Tell whether `A` is measured in the state vector, and not expanded in terms.

    A small operator is one matrix, and traced values would leave a term for each element.
    """
    return A.shape[0] <= MULTIPLIED_OUT and namespace(A) is jnp


def expectation(
    terms: Terms | Operator, environments: Environments, dims: tuple[int, ...]
) -> Array:
    """Return ⟨ψ|A|ψ⟩, where A is a sum of terms, or an operator that `needs_a_ket`."""
    if isinstance(terms, Operator):
        ket = MPS(environments.tensors, dims).to_ket()
        return (ket.conj() * (terms @ ket)).sum()

    def of_a_string(factors: Array) -> Array:
        return inner(environments.tensors, einsum("nst,natb->nasb", factors, environments.tensors))

    total = 0 * boundary(environments.tensors, environments.tensors)[0, 0]
    near = (terms.singles, environments.site_elements), (terms.pairs, environments.pair_elements)
    for table, elements in near:
        if table is not None:
            total += einsum("k,kst,kst->", table.scales, table.matrices, elements()[table.sites])
    if (strings := terms.strings) is not None:
        values = lax.map(jax.checkpoint(of_a_string), strings.matrices, batch_size=_STRINGS_AT_ONCE)
        total += (strings.scales * values).sum()
    return total


def as_observable(x: Any, dims: tuple[int, ...], name: str) -> Observable:
    """Convert what a user passed as `name`, and refuse it unless it fits the chain."""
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
    A = as_time_operator(x, name)
    signals, operators = zip(*A._terms, strict=True)
    require_dims(A, dims, name)
    terms = tuple(B if needs_a_ket(B) else as_terms(B, dims, name) for B in operators)
    return _ChainOperator(signals, terms, A.hermitian and all(map(_is_hermitian, operators)))


@compiled
def _measured(observable: Observable, state: MPS) -> Array:
    tensors = regauged(state.tensors) if isinstance(observable, Entropy) else state.tensors
    measured = observable._measure(Environments.of(tensors), state.dims)
    status = lax.stop_gradient(observable)._status()
    values = observable._values_at(measured[None], jnp.zeros(1))[0]
    return values * jnp.where(status, np.nan, 1)


def expect(A: Any, state: MPS) -> Array:
    """⟨ψ|A|ψ⟩ for an operator on the chain, or the values of a `Local` or `Correlations`.

    Returns:
        A number, or `(sites,)` values of a `Local` on one site, or `(sites, sites)` of
            `Correlations`.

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
    """The complex number ⟨a|b⟩, of two states with the same dims.

    Examples:
        >>> up, ghz = qd.mps.product_state([[1, 0]] * 3), qd.mps.from_ket(qd.ghz(3), (2, 2, 2))
        >>> print(f"{abs(qd.mps.overlap(up, ghz)) ** 2:.4f}")
        0.5000
    """
    a, b = as_state(a, "a"), as_state(b, "b")
    if a.dims != b.dims:
        raise ValueError(f"`a` must have the dims {b.dims}, got {a.dims}")
    return _measured(_Amplitude(a), b)


def entropy(state: MPS, *, base: float = math.e) -> Array:
    """The entanglement entropy across each bond, of the normalised state.

    Returns:
        -Σ s² log s² over the Schmidt values s of each bond, as `(sites - 1,)`.

    Examples:
        >>> print(qd.mps.entropy(qd.mps.from_ket(qd.ghz(3), (2, 2, 2)), base=2).round(4))
        [1. 1.]
    """
    if not base > 1:
        raise ValueError(f"`base` must be more than 1, got {base}")
    return expect(Entropy(), state) / math.log(base)
