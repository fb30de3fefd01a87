"""`Superoperator`, a linear map of matrices: its algebra, and the ways to build one.

    S ρ = -i(Hρ - ρH†) + Σ rate · (LρL† - ½{L†L, ρ}) + rest(ρ)

The part in Lindblad form is held as H and the jumps, since a solver then knows that the motion has
no gain and keeps ρ Hermitian. What the algebra takes out of that form goes into the rest, which is
a `GeneralMap` of `vectorised.py`.
"""

import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import TypeAlias, cast, overload

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._arrays import Numbers, as_integer, as_numbers, is_qutip, is_scipy_sparse, is_traced
from .._pytree import Module, Pytree
from .._staging import as_jax
from ..linalg.split import Split
from ..signals import Signal
from ..signals.signs import is_never_negative
from . import structure
from .constant import Operator, OperatorLike, as_dims, asoperator, common_dims, identity, is_number
from .driven import TimeOperator, TimeOperatorLike, as_moving, as_time_operator
from .from_qutip import is_qutip_form, listed_terms
from .inputs import NumbersLike, QutipObject, ScipySparse
from .jumps import Jump, Rates, as_jumps, as_listed
from .kernel import Entries
from .on_host import acted
from .vectorised import GeneralMap, explicit_map, identity_map, lindblad_map, restacked, sandwich


class Superoperator(Pytree):
    """A linear map of `(n, n)` matrices that keeps its structure, and may depend on time.

    Build one with `liouvillian`, `spre`, `spost`, `sprepost` or `assuperoperator`. `S + R`,
    `c * S`, `signal * S`, `S @ R`, `S ** 2` and `S.dag()` give superoperators, and `S(t)` is the
    one at a time. Adding a number adds that multiple of the identity. `S @ rho` is the image of a
    matrix, of a ket's |ψ⟩⟨ψ|, or of an `Operator`, which gives an operator again.

    Examples:
        >>> X = qd.sigmax()
        >>> flip = qd.sprepost(X, X) - 1  # the dissipator of the jump X
        >>> print(flip.shape, (flip @ qd.basis(2, 0)).diagonal().real)
        (4, 4) [-1.  1.]
    """

    _levels: int = eqx.field(static=True)
    # None for bare matrices, as in `Operator`.
    _dims: tuple[int, ...] | None = eqx.field(static=True, default=None)
    _hamiltonian: TimeOperator | None = None
    _jumps: tuple[Jump, ...] = ()
    _rest: GeneralMap | None = None

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        if not isinstance(self._levels, int):
            raise ValueError(
                "`Superoperator` is a type. To convert a matrix, call `qd.assuperoperator`"
            )

    def __eq__(self, other: object) -> bool:
        return cast(bool, eqx.tree_equal(self, other))

    @property
    def dims(self) -> tuple[int, ...]:
        """The sizes of the tensor factors of the space that ρ acts on."""
        return self._dims or (self._levels,)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of its matrix, `(n², n²)`."""
        return (self._levels**2, self._levels**2)

    @property
    def _keeps_hermitian(self) -> bool:
        """Whether it is known to turn Hermitian matrices into Hermitian ones."""
        return self._rest is None or self._rest.keeps_hermitian

    @property
    def _signals(self) -> list[Signal]:
        operators = [self._hamiltonian, self._rest.on_vectors if self._rest else None]
        operators += [L for L, _ in self._jumps]
        signals = [s for x in operators if x is not None for s, _ in x._terms if s is not None]
        return signals + [rate for _, rate in self._jumps if isinstance(rate, Signal)]

    def _space(self) -> TimeOperator:
        """Its Hamiltonian, or else zero, with its dims: what other operators must fit with."""
        H = self._hamiltonian or as_moving(0.0 * identity(self._levels, self._dims), "H")
        if H._dims == self._dims:
            return H
        return H._map(lambda a: dataclasses.replace(a, _dims=self._dims))

    def _lindblad_form(self) -> tuple[TimeOperator, tuple[Jump, ...]] | None:
        """H and the jumps, or None if it has a rest."""
        return (self._space(), self._jumps) if self._rest is None else None

    def _whole(self) -> GeneralMap:
        if self._hamiltonian is None and not self._jumps:
            assert self._rest is not None
            return self._rest
        in_form = lindblad_map(self._hamiltonian, self._jumps)
        return in_form if self._rest is None else in_form + self._rest

    def _on_vectors(self) -> TimeOperator:
        """The whole of it on the row-stacked `rho.ravel()`, with no dims and no tags."""
        return self._whole().on_vectors

    def _constant(self, use: str) -> Operator:
        """The same, for a `use` that needs one time."""
        if self._signals:
            raise ValueError(f"a time-dependent superoperator is taken at one time: `{use}`")
        return self._on_vectors()._terms[0].operator

    def _general(self, rest: GeneralMap) -> "Superoperator":
        """The map `rest` alone, on the same space."""
        return Superoperator(self._levels, self._dims, _rest=rest)

    def __call__(self, t: ArrayLike) -> "Superoperator":
        t = as_numbers(t, "t", real=True, ndim=0)
        jumps = tuple(
            Jump(as_moving(L(t), "L"), as_numbers(r(t), "rate") if isinstance(r, Signal) else r)
            for L, r in self._jumps
        )
        H = self._hamiltonian and as_moving(self._hamiltonian(t), "H")
        return Superoperator(self._levels, self._dims, H, jumps, self._rest and self._rest.at(t))

    def dag(self) -> "Superoperator":
        """The adjoint, with tr(A† Sρ) = tr((S†A)† ρ). That of a Liouvillian evolves observables."""
        others = dataclasses.replace(self, _hamiltonian=None)
        rest = others._whole().dag() if self._jumps or self._rest else None
        H = self._hamiltonian and -self._hamiltonian.dag()
        return Superoperator(self._levels, self._dims, H, (), rest)

    def to_dense(self) -> Array:
        """The `(n², n²)` matrix on the column-stacked `rho.T.ravel()`, as a complex array."""
        return as_jax(restacked(self._constant("S(t).to_dense()")._matrix().join()))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return restacked(np.asarray(self._constant("np.asarray(S(t))"), dtype))

    def __repr__(self) -> str:
        form = f"lindblad, jumps={len(self._jumps)}" if self._rest is None else "general"
        return f"Superoperator(dims={self.dims}, form={form}, signals={len(self._signals)})"

    def __add__(self, other: "SuperoperatorLike | ArrayLike") -> "Superoperator":
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        own = self._operand(other)
        dims = _common_dims(self, own)
        H, jumps = _sum(self._hamiltonian, own._hamiltonian), self._jumps + own._jumps
        if jumps:
            operators = [x for x in (H, *(L for L, _ in jumps)) if x is not None]
            for L in operators[1:]:
                common_dims(operators[0], L, "superoperators")
        rests = [x for x in (self._rest, own._rest) if x is not None]
        rest = functools.reduce(operator.add, rests) if rests else None
        return Superoperator(self._levels, dims, H, jumps, rest)

    __radd__ = __add__

    def __neg__(self) -> "Superoperator":
        return self * -1.0

    def __sub__(self, other: "SuperoperatorLike | ArrayLike") -> "Superoperator":
        return self + -self._operand(other)

    def __rsub__(self, other: "SuperoperatorLike | ArrayLike") -> "Superoperator":
        return -self + other

    def _operand(self, other: object) -> "Superoperator":
        """The other term of a sum."""
        if is_number(other):
            return self._general(identity_map(self._levels).scaled(as_numbers(other, "a term")))
        if (converted := as_superoperator(other)) is None:
            raise ValueError(
                f"a superoperator adds to another or to a number, got {type(other).__name__}. "
                "Convert a Hamiltonian with `qd.liouvillian`, and an (n², n²) matrix with "
                "`qd.assuperoperator`"
            )
        return converted

    def __mul__(self, other: Signal | ArrayLike) -> "Superoperator":
        if isinstance(other, Signal):
            return self._scaled(other, other.is_real, is_never_negative(other))
        if not is_number(other):
            raise TypeError(
                "`*` scales a superoperator by a scalar or a signal. Use `@` to compose two, or "
                "to act on a state"
            )
        factor = as_numbers(other, "coefficient")
        if not is_traced(factor) and factor.imag == 0:
            return self._scaled(factor.real, True, bool(factor.real >= 0))
        return self._scaled(factor, factor.dtype.kind != "c", False)

    __rmul__ = __mul__

    def _scaled(self, factor: Signal | Numbers, is_real: bool, is_a_rate: bool) -> "Superoperator":
        """H stays in Lindblad form under any real factor, and the jumps under a rate."""
        if not is_real:
            return self._general(self._whole().scaled(factor))
        H = self._hamiltonian and self._hamiltonian * factor
        if is_a_rate or not self._jumps:
            jumps = tuple(Jump(L, rate * factor) for L, rate in self._jumps)
            rest = self._rest and self._rest.scaled(factor)
            return Superoperator(self._levels, self._dims, H, jumps, rest)
        rest = dataclasses.replace(self, _hamiltonian=None)._whole().scaled(factor)
        return Superoperator(self._levels, self._dims, H, (), rest)

    def __truediv__(self, other: ArrayLike) -> "Superoperator":
        return self * (1 / as_numbers(other, "divisor", ndim=0))

    def __pow__(self, power: int) -> "Superoperator":
        if (power := as_integer(power, "power")) == 1:
            return self
        factors = [self._whole()] * power or [identity_map(self._levels)]
        return self._general(functools.reduce(operator.matmul, factors))

    @overload
    def __matmul__(self, other: "Superoperator") -> "Superoperator": ...
    @overload
    def __matmul__(self, other: Operator) -> Operator: ...
    @overload
    def __matmul__(self, other: NumbersLike | ScipySparse) -> Array: ...
    def __matmul__(self, other: object) -> "Superoperator | Operator | Array":
        if (later := as_superoperator(other)) is not None:
            dims = _common_dims(self, later)
            return Superoperator(self._levels, dims, _rest=self._whole() @ later._whole())
        n, kernel = self._levels, self._constant("S(t) @ rho")._kernel
        if isinstance(other, Operator):
            dims = common_dims(self._space(), other, "a superoperator and its operand")
            image = acted(kernel, other._matrix().join().reshape(-1, 1))
            return asoperator(image.reshape(n, n), dims=dims)
        return as_jax(acted(kernel, _as_matrix(other, n).reshape(-1, 1)).reshape(n, n))

    def __rmatmul__(self, other: QutipObject) -> "Superoperator":
        if (later := as_superoperator(other)) is None:
            raise ValueError(
                f"only a superoperator multiplies another from the left, got "
                f"{type(other).__name__}. For ρ → A S(ρ), write `qd.spre(A) @ S`"
            )
        return later @ self


# What a user may pass for a superoperator. A bare matrix could be a Hamiltonian, so it is none.
SuperoperatorLike: TypeAlias = Superoperator | QutipObject
# What a user may pass for the first argument of a master equation, and for its jumps.
GeneratorLike: TypeAlias = TimeOperatorLike | Superoperator
JumpsLike: TypeAlias = Sequence[GeneratorLike] | np.ndarray | Array


def _sum(a: TimeOperator | None, b: TimeOperator | None) -> TimeOperator | None:
    return a + b if a and b else a or b


def _common_dims(a: Superoperator, b: Superoperator) -> tuple[int, ...] | None:
    if a._levels != b._levels or (a._dims and b._dims and a._dims != b._dims):
        raise ValueError(f"superoperators must have the same dims, got dims {a.dims} and {b.dims}")
    return a._dims or b._dims


def _as_matrix(x: Numbers, n: int) -> Numbers:
    """The `(n, n)` matrix that a superoperator acts on, given that or a ket."""
    if isinstance(x, Module):
        raise ValueError(f"a superoperator acts on a state or an operator, got {type(x).__name__}")
    array = as_numbers(x.full() if is_qutip(x) else x.toarray() if is_scipy_sparse(x) else x, "rho")
    if array.shape == (n, n):
        return array
    if array.shape in ((n,), (n, 1)):
        return array.reshape(n, 1) * array.reshape(1, n).conj()
    raise ValueError(
        f"a superoperator on {n} levels acts on shape ({n},) or ({n}, {n}), got {array.shape}. "
        "Unstack a vector first, and convert an (n², n²) matrix with `qd.assuperoperator`"
    )


def is_superoperator(x: Numbers) -> bool:
    """Whether `x` is one of ours or of QuTiP's, which may be in a form that depends on time."""
    if is_qutip_form(x):
        return any(map(is_superoperator, x)) if isinstance(x, list | tuple) else bool(x.issuper)
    return isinstance(x, Superoperator) or (is_qutip(x) and x.issuper)


def as_superoperator(x: object) -> Superoperator | None:
    """`x` as a `Superoperator` if it is one of ours or of QuTiP's, and otherwise None."""
    if isinstance(x, Superoperator):
        return x
    if not is_superoperator(x):
        return None
    return cast(Superoperator, of_qutip_form(x, "x")) if is_qutip_form(x) else _from_qutip(x)


def of_qutip_form(
    x: object, name: str, times: Numbers | None = None
) -> TimeOperator | Superoperator:
    """A `QobjEvo` or a list `[H0, [H1, f]]`. Beside a superoperator, an operator is an H."""
    terms = listed_terms(x, name, times)
    is_super = any(is_superoperator(a) for _, a in terms)
    converted = [(s, liouvillian(a) if is_super else as_moving(a, name)) for s, a in terms]
    return functools.reduce(operator.add, [a * s if s else a for s, a in converted])


def _from_qutip(x: Numbers) -> Superoperator:
    if x.superrep not in ("super", "choi", "chi"):
        raise ValueError(
            f"a QuTiP superoperator must have the `superrep` 'super', 'choi' or 'chi', got "
            f"{x.superrep!r}. Pass it as it was before that conversion"
        )
    x = sys.modules["qutip"].to_super(x)
    spaces = [space for pair in x.dims for space in pair]
    if any(space != spaces[0] for space in spaces):
        raise ValueError(f"a superoperator must keep the dims of a square matrix, got {x.dims}")
    return _from_matrix(x.to("csr").data_as("csr_matrix"), tuple(spaces[0]))


def _from_matrix(x: Numbers, dims: tuple[int, ...] | None) -> Superoperator:
    matrix = x if is_scipy_sparse(x) else as_numbers(x, "x")
    n = math.isqrt(matrix.shape[0]) if matrix.ndim == 2 else 0
    if n == 0 or matrix.shape != (n**2, n**2):
        raise ValueError(f"`x` must have a shape (n², n²), got {matrix.shape}")
    _require_levels(dims, n)
    if is_scipy_sparse(x):
        listed = matrix.tocoo()
        rows, columns = (i % n * n + i // n for i in (listed.row, listed.col))
        entries = Entries(rows, columns, Split.of(as_numbers(listed.data, "x")))
        kernel = structure.from_entries(n**2, entries.select(listed.data != 0))
    else:
        kernel = structure.from_matrix(restacked(matrix))
    return Superoperator(n, dims, _rest=explicit_map(kernel, dims))


def _require_levels(dims: tuple[int, ...] | None, levels: int) -> None:
    if dims and math.prod(dims) != levels:
        raise ValueError(f"`dims` must multiply to the {levels} levels of ρ, got {dims}")


def assuperoperator(
    x: Superoperator | OperatorLike, dims: Sequence[int] | None = None
) -> Superoperator:
    """A superoperator from an `(n², n²)` array or SciPy matrix, or from one of QuTiP's.

    Args:
        x: A matrix acts on the column-stacked `rho.T.ravel()`, as the channels of `propagator`
            do. QuTiP's may also be in Choi or chi form.
        dims: The sizes of the tensor factors of the space that ρ acts on.

    Returns:
        A `Superoperator` on `(n, n)` matrices.

    Examples:
        >>> channel = qd.propagator(qd.sigmaz(), [0, 1], [qd.destroy(2)]).final
        >>> print(f"{(qd.assuperoperator(channel) @ qd.basis(2, 1))[1, 1].real:.4f}")
        0.3679
    """
    sizes = None if dims is None else as_dims(dims)
    if (known := as_superoperator(x)) is None:
        if isinstance(x, Module) or is_qutip(x):
            raise ValueError(
                f"`x` must be an (n², n²) matrix or a superoperator, got {type(x).__name__}. Build "
                "one from operators with `qd.liouvillian` or `qd.sprepost`"
            )
        return _from_matrix(x, sizes)
    _require_levels(sizes, known._levels)
    if sizes is None or sizes == known._dims:
        return known

    def with_dims(A: TimeOperator) -> TimeOperator:
        return A._map(lambda a: dataclasses.replace(a, _dims=sizes))

    H = known._hamiltonian and with_dims(known._hamiltonian)
    jumps = tuple(Jump(with_dims(L), rate) for L, rate in known._jumps)
    return Superoperator(known._levels, sizes, H, jumps, known._rest)


def liouvillian(
    H: GeneratorLike | None, jumps: JumpsLike = (), *, rates: Rates | None = None
) -> Superoperator:
    """The right-hand side of `mesolve`: ρ → -i(Hρ - ρH†) + Σ rate · (LρL† - L†Lρ/2 - ρL†L/2).

    Args:
        H: An operator, constant or not, or None for the dissipators alone. A superoperator is
            added as it is.
        jumps: The operators L. A superoperator among them is added, times its rate.
        rates: For each jump a number or a real signal. The default is 1.

    Returns:
        A `Superoperator` on `(n, n)` matrices.

    Examples:
        >>> decay = qd.liouvillian(None, [qd.destroy(2)], rates=[0.5])
        >>> print((decay @ qd.basis(2, 1)).real)
        [[ 0.5  0. ]
         [ 0.  -0.5]]
    """
    items = as_listed(jumps, "jumps")
    if H is None and not items:
        raise ValueError("`liouvillian` needs `H` or at least one of `jumps`, to know its dims")
    given = [as_superoperator(x) for x in items]
    first = as_superoperator(H)
    if first is None and H is not None:
        H = as_time_operator(H, "H")
        first = Superoperator(H.shape[0], H._dims, H)
    some = first or given[0]
    space = some._space() if some else as_time_operator(items[0], "jumps[0]")
    # A superoperator's place is held, so that `rates` and messages keep their numbering.
    operators = [x if own is None else space for x, own in zip(items, given, strict=True)]
    listed = as_jumps(operators, rates, space, may_be_negative=True)
    pairs = list(zip(given, listed, strict=True))
    parts = [first, *(own and own._scaled(jump.rate, True, True) for own, jump in pairs)]
    if plain := tuple(jump for own, jump in pairs if own is None):
        dims = next((L._dims for L, _ in plain if L._dims), None)
        parts.insert(1, Superoperator(space.shape[0], dims, _jumps=plain))
    return functools.reduce(operator.add, [part for part in parts if part is not None])


def sprepost(A: TimeOperatorLike, B: TimeOperatorLike) -> Superoperator:
    """The superoperator ρ → AρB, of `(n, n)` operators that may depend on time.

    Examples:
        >>> a = qd.destroy(2)
        >>> print(abs(qd.sprepost(a, a.dag()) @ qd.basis(2, 1)))  # B is not conjugated for you
        [[1. 0.]
         [0. 0.]]
    """
    A, B = as_time_operator(A, "A"), as_time_operator(B, "B")
    return Superoperator(A.shape[0], common_dims(A, B, "`A` and `B`"), _rest=sandwich(A, B))


def spre(A: TimeOperatorLike) -> Superoperator:
    """The superoperator ρ → Aρ, on `(n, n)` matrices like `A`.

    Examples:
        >>> print(abs(qd.spre(qd.sigmax()) @ qd.basis(2, 0)))  # X |0⟩⟨0| = |1⟩⟨0|
        [[0. 0.]
         [1. 0.]]
    """
    A = as_time_operator(A, "A")
    return Superoperator(A.shape[0], A._dims, _rest=sandwich(A, None))


def spost(B: TimeOperatorLike) -> Superoperator:
    """The superoperator ρ → ρB, on `(n, n)` matrices like `B`.

    Examples:
        >>> print(abs(qd.spost(qd.sigmax()) @ qd.basis(2, 0)))  # |0⟩⟨0| X = |0⟩⟨1|
        [[0. 1.]
         [0. 0.]]
    """
    B = as_time_operator(B, "B")
    return Superoperator(B.shape[0], B._dims, _rest=sandwich(None, B))


# `signal * x` is defined here, since `signals` may not import `operators`.
Signal._modulate = lambda signal, x: (
    (as_superoperator(x) or as_moving(x, "the factor of a signal")) * signal
)
