"""`Operator`, a matrix that does not depend on time: its algebra, and conversion to it.

The arithmetic itself is in `structure.py`. This file carries along what is known of the result: its
dims, whether it is Hermitian, and its tags.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from .._arrays import (
    Numbers,
    as_integer,
    as_numbers,
    is_qutip,
    is_scipy_sparse,
    is_traced,
    namespace,
)
from .._hints import OF_AN_OPERATOR, missing_attribute
from .._precision import roundoff
from .._pytree import Module, Pytree
from .._reprs import matrix_text
from .._staging import as_jax, as_working
from ..devices.resources import require_memory
from ..linalg.split import Split
from . import elements, structure
from .fourier import is_on_grid
from .fusion import fused
from .inputs import NumbersLike, QutipObject, ScipySparse
from .kernel import Entries, Kernel
from .ladders import read_tags
from .on_host import acted_soonest
from .origins import multiplied_from
from .symmetry import DOUBLE_ROUNDOFF, seen_hermitian
from .tags import Tags

# The repr of an operator with up to this many levels shows its matrix.
_MOST_LEVELS_SHOWN = 16


class Operator(Pytree):
    """A square matrix that keeps its structure. Build one with `asoperator` or a constructor.

    `A + B`, `c * A`, `A @ B`, `A ** 2` and `A.dag()` give operators, and `A @ psi` an array.
    Adding a number adds that multiple of the identity. `A[i, j]` is an element, for indices or
    for labels such as `(1, 0)` with a level for each factor. Slices give a block.

    Examples:
        >>> A = qd.tensor(qd.number(3), qd.sigmax())
        >>> print(A[(2, 0), (2, 1)], A.trace())
        (2+0j) 0.0
    """

    _kernel: Kernel
    # None for a bare matrix, which takes on the dims of whatever it is combined with.
    _dims: tuple[int, ...] | None = eqx.field(static=True, default=None)
    hermitian: bool = eqx.field(static=True, default=False)
    """Whether it is known to be Hermitian. False means that it may or may not be."""
    # Whether `hermitian` rests on a user's word, which solvers then check.
    _asserted: bool = eqx.field(static=True, default=False)
    # Whether it is known to have loss and no gain, as an absorbing boundary has.
    _absorbs: bool = eqx.field(static=True, default=False)
    _tags: Tags = eqx.field(static=True, default=Tags())
    # The aliasing error of a potential in it: what sampling on a grid misses (`grid/aliasing.py`).
    _aliased: Kernel | None = None

    __array_ufunc__ = None
    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def __post_init__(self) -> None:
        if not isinstance(self._kernel, Kernel):
            raise ValueError("`Operator` is a type. To convert a matrix, call `qd.asoperator`")

    def __eq__(self, other: object) -> bool:
        return eqx.tree_equal(self, other)  # type: ignore[return-value]

    @property
    def dims(self) -> tuple[int, ...]:
        """The sizes of the tensor factors, the most significant first."""
        return self._dims or (self._kernel.size,)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of its matrix."""
        return (self._kernel.size, self._kernel.size)

    @property
    def _contracts(self) -> bool:
        """Whether exp(-iAt) is known never to increase a norm, without relying on a user's word."""
        return self._absorbs or (self.hermitian and not self._asserted)

    def _fused(self) -> "Operator":
        """The same operator with its terms fused (see `fusion.py`). It can only act on kets."""
        return dataclasses.replace(self, _kernel=fused(self._kernel))

    def dag(self) -> "Operator":
        """The Hermitian conjugate."""
        if self.hermitian and not self._asserted:
            return self
        aliased = None if self._aliased is None else self._aliased.dag()
        return Operator(
            self._kernel.dag(),
            self._dims,
            self.hermitian,
            self._asserted,
            _absorbs=False,  # conjugation turns loss into gain
            _tags=self._tags.dag(),
            _aliased=aliased,
        )

    def _matrix(self) -> Split:
        require_memory({f"the matrix of {self.shape[0]} levels": 3 * self.shape[0] ** 2})
        return self._kernel.dense()

    def to_dense(self) -> Array:
        """The matrix, as a complex array."""
        return as_working(self._matrix().join() + 0j)

    def __getitem__(self, index: tuple[elements.Index, elements.Index]) -> Array:
        if not isinstance(index, tuple) or len(index) != 2:
            raise IndexError(f"an operator takes a row and a column, as in A[0, 1], got {index!r}")
        rows, columns = (elements.as_indices(each, self.dims) for each in index)
        shape = rows.shape + columns.shape
        require_memory({f"a block of shape {shape}": 8 * math.prod(shape)})
        pairs = np.repeat(rows, columns.size), np.tile(columns.ravel(), rows.size)
        return as_working(elements.at(self._kernel, *pairs).reshape(shape) + 0j)

    def diagonal(self) -> Array:
        """The `(n,)` elements of its diagonal, which are real if it is known to be Hermitian."""
        require_memory({f"a diagonal of {self.shape[0]} levels": 8 * self.shape[0]})
        return self._real_if_hermitian(elements.diagonal(self._kernel))

    def trace(self) -> Array:
        """tr A, which is real if it is known to be Hermitian. No matrix is formed."""
        return self._real_if_hermitian(elements.trace(self._kernel))

    def _real_if_hermitian(self, values: Numbers) -> Array:
        return as_working(values.real if self.hermitian and not self._asserted else values + 0j)

    def norm(self, kind: Literal["trace", "frobenius", "spectral"] = "trace") -> Array:
        """The sum of its singular values as in QuTiP, their root sum of squares, or the largest.

        The Frobenius norm forms no matrix, so it serves for a space of any size.
        """
        if kind == "frobenius":
            return as_working(elements.frobenius_norm(self._kernel))
        if kind not in ("trace", "spectral"):
            raise ValueError(f"`kind` must be 'trace', 'frobenius' or 'spectral', got {kind!r}")
        values = elements.singular_values(self._kernel)
        return as_working(values.sum() if kind == "trace" else values.max())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._matrix().join(), dtype or complex)

    def __repr__(self) -> str:
        kind = type(self._kernel).__name__.lower()
        head = f"Operator(dims={self.dims}, structure={kind}, hermitian={self.hermitian})"
        leaves = jax.tree.leaves(self._kernel)
        has_values = all(isinstance(x, np.ndarray | np.generic | Array) for x in leaves)
        if self.shape[0] > _MOST_LEVELS_SHOWN or is_traced(self) or not has_values:
            return head
        try:
            matrix = np.asarray(jax.tree.map(np.asarray, self))
        except (ValueError, IndexError):  # A batch from `vmap` has an axis more in each array.
            return head
        return f"{head}\n{matrix_text(matrix)}"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute("an `Operator`", name, OF_AN_OPERATOR)

    def __add__(self, other: Any) -> "Operator":
        if _is_time_dependent(other):
            return NotImplemented
        if is_number(other):
            if isinstance(other, int) and other == 0:  # where `sum` starts
                return self
            other = other * identity(self._kernel.size, self._dims)
        other = as_constant(other, "the other operand")
        dims = common_dims(self, other)
        kernel = structure.add(self._kernel, other._kernel)
        if self._contracts and other._contracts and (self._absorbs or other._absorbs):
            total = Operator(kernel, dims, False, _absorbs=True, _tags=self._tags.plus(other._tags))
        else:
            total = derived(kernel, dims, self.hermitian and other.hermitian, self, other)
        return with_aliased(total, [self._aliased, other._aliased])

    __radd__ = __add__

    def __neg__(self) -> "Operator":
        return self * -1.0

    def __sub__(self, other: Any) -> "Operator":
        return self + -(
            other if is_number(other) or _is_time_dependent(other) else asoperator(other)
        )

    def __rsub__(self, other: "OperatorLike") -> "Operator":
        return -self + other

    def __mul__(self, other: ArrayLike) -> "Operator":
        if _is_time_dependent(other):
            return NotImplemented
        if not is_number(other):
            if inspect.isroutine(other):
                raise TypeError("a function of time must be a signal: `qd.signals.Function(f) * A`")
            raise TypeError(
                "`*` scales an operator by a scalar or a signal. Use `@` for a matrix product, "
                "and `jax.vmap` or `qd.sweep` for an array of coefficients"
            )
        value = as_numbers(other, "coefficient")
        if value.dtype.kind != "c":
            factor = multiplied_from(Split(value), Split(other))
            kernel = structure.scale(factor, self._kernel)
            scaled = Operator(kernel, self._dims, self.hermitian, self._asserted, _tags=self._tags)
        else:
            imaginary = namespace(value) is np and value.real == 0
            factor = Split(None if imaginary else value.real, value.imag)
            scaled = derived(structure.scale(factor, self._kernel), self._dims, False, self)
        aliased = None if self._aliased is None else structure.scale(factor, self._aliased)
        return with_aliased(scaled, [aliased])

    __rmul__ = __mul__

    def __and__(self, other: object) -> NoReturn:
        raise TypeError("operators have no `&`. Write `qd.tensor(A, B)`")

    def __truediv__(self, other: ArrayLike) -> "Operator":
        return self * (1 / as_numbers(other, "divisor", ndim=0))

    def __pow__(self, power: int) -> "Operator":
        factors = [self] * as_integer(power, "power")
        product = functools.reduce(
            Operator.__matmul__, factors, identity(self.shape[0], self._dims)
        )
        whole = derived(product._kernel, self._dims, self.hermitian, self, tags=product._tags)
        return with_aliased(whole, [product._aliased])

    def __matmul__(self, other: Any) -> Any:
        if _is_time_dependent(other):
            return NotImplemented
        if not _is_matrix_object(other):
            state = _operand_array(other, self._kernel.size, 0)
            return as_jax(_times(self._kernel, state))
        other = as_constant(other, "the other operand")
        dims = common_dims(self, other)
        a, b = self._kernel, other._kernel
        hermitian = self.hermitian and other.hermitian and structure.evidently_commute(a, b)
        tags = self._tags.times(other._tags)
        product = derived(structure.matmul(a, b), dims, hermitian, self, other, tags=tags)
        # The aliasing error follows the product rule, δ(AB) = δA B + A δB.
        pairs = ((self._aliased, b), (a, other._aliased))
        return with_aliased(
            product, [structure.matmul(p, q) for p, q in pairs if p and q and not is_on_grid(p, q)]
        )

    def __rmatmul__(self, other: Any) -> Any:
        if _is_matrix_object(other):
            return as_constant(other, "the other operand") @ self
        rows = _operand_array(other, self._kernel.size, -1)
        # x A = (A† x†)†
        return as_jax(_times(self._kernel.dag(), rows.conj().T).conj().T)


# What a user may pass for a constant operator. `as_constant` converts it.
OperatorLike: TypeAlias = Operator | NumbersLike | ScipySparse | QutipObject


def _is_time_dependent(x: object) -> bool:
    """Whether `x` is a signal or a `TimeOperator`, whose reflected method does the algebra."""
    return isinstance(x, Module) and not isinstance(x, Operator)


def _is_matrix_object(x: Any) -> bool:
    """Whether `@` treats `x` as an operator. A plain array is treated as a state."""
    return isinstance(x, Operator) or is_scipy_sparse(x) or (is_qutip(x) and x.isoper)


def is_number(x: object) -> bool:
    """Whether `x` is a scalar: a Python number, or an array with no axes."""
    return isinstance(x, int | float | complex) or getattr(x, "ndim", None) == 0


def _operand_array(x: Any, size: int, axis: int) -> Numbers:
    """The other operand of `@` as a vector or a matrix, with `size` levels along `axis`."""
    array = as_numbers(x.full().ravel() if is_qutip(x) else x, "state")
    if array.ndim not in (1, 2) or array.shape[axis] != size:
        raise ValueError(f"an operator on {size} levels cannot multiply shape {array.shape}")
    return array


def _times(kernel: Kernel, state: Numbers) -> Numbers:
    return acted_soonest(kernel, state.reshape(len(state), -1)).reshape(state.shape)


def identity(size: int, dims: tuple[int, ...] | None) -> Operator:
    return Operator(structure.identity(size), dims, True)


def derived(
    kernel: Kernel,
    dims: tuple[int, ...] | None,
    hermitian: bool,
    *sources: Operator,
    tags: Tags | None = None,
) -> Operator:
    """The operator that results from algebra on `sources`.

    `hermitian` says whether the rules of that algebra make it Hermitian. If they do not, its
    concrete values are inspected. The default `tags` are those of the sum of the sources, or, with
    no sources, those that can be read from its values.
    """
    if tags is None and sources:
        tags = functools.reduce(Tags.plus, [source._tags for source in sources])
    elif tags is None:
        tags = Tags() if is_on_grid(kernel) else read_tags(kernel, dims)
    asserted = hermitian and any(source._asserted for source in sources)
    return Operator(kernel, dims, hermitian or seen_hermitian(kernel), asserted, _tags=tags)


def with_aliased(operator: Operator, parts: Sequence[Kernel | None]) -> Operator:
    """`operator`, with the sum of the `parts` that are not None as its aliasing error."""
    if not (present := [part for part in parts if part is not None]):
        return operator
    return dataclasses.replace(operator, _aliased=functools.reduce(structure.add, present))


class _OnASpace(Protocol):
    """What an `Operator` and a `TimeOperator` both know of the space that they act on."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dims(self) -> tuple[int, ...]: ...
    @property
    def _dims(self) -> tuple[int, ...] | None: ...
    @property
    def _tags(self) -> Tags: ...


def common_dims(a: _OnASpace, b: _OnASpace, what: str = "operators") -> tuple[int, ...] | None:
    """The dims that `a` and `b` share, or None if both are bare matrices.

    If their dims or grids differ, it raises a `ValueError` that calls them `what`.
    """
    a._tags.require_same_grid(b._tags, what)
    if a.shape != b.shape or (a._dims and b._dims and a._dims != b._dims):
        raise ValueError(f"{what} must have the same dims, got dims {a.dims} and {b.dims}")
    return a._dims or b._dims


def as_dims(dims: int | Sequence[int]) -> tuple[int, ...]:
    """A user's `dims`, checked, as a tuple of sizes."""
    sizes: Any = [dims] if np.ndim(dims) == 0 else dims
    if len(sizes) == 0:
        raise ValueError("`dims` must list at least one size")
    return tuple(as_integer(size, "dims", least=1) for size in sizes)


def asoperator(
    x: OperatorLike, *, dims: Sequence[int] | None = None, hermitian: bool = False
) -> Operator:
    """An operator from a square array, a nested list, a SciPy sparse matrix or a QuTiP object.

    A concrete matrix is inspected for its structure and symmetry; a traced one is dense.

    Args:
        x: An `(n, n)` matrix.
        dims: The sizes of the tensor factors. Without them, a bare matrix takes on the dims of
            whatever it is combined with.
        hermitian: Assert that it is Hermitian, which unlocks faster methods and real expectation
            values. Solvers check the assertion, and report a false one in their status.

    Returns:
        An `Operator` of the same shape.

    Examples:
        >>> cz = qd.asoperator(np.diag([1, 1, 1, -1]), dims=(2, 2))
        >>> print(cz.hermitian, cz[(1, 1), (1, 1)].real)
        True -1.0
    """
    operator = as_constant(x, "x")
    sizes = operator._dims if dims is None else as_dims(dims)
    if sizes and math.prod(sizes) != operator.shape[0]:
        raise ValueError(f"`dims` must multiply to {operator.shape[0]}, got {sizes}")
    if dims is not None and not isinstance(x, Operator):
        # Its factors may show a function of x that the whole matrix did not.
        operator = dataclasses.replace(
            operator, _tags=read_tags(operator._kernel, sizes).plus(operator._tags)
        )
    asserted = operator._asserted or (hermitian and not operator.hermitian)
    known = operator.hermitian or bool(hermitian)
    return dataclasses.replace(operator, _dims=sizes, hermitian=known, _asserted=asserted)


def as_constant(x: Any, name: str) -> Operator:
    """`x` as an operator, or a `ValueError` that calls it `name`."""
    if isinstance(x, Operator):
        return x
    if hasattr(x, "_lindblad_form") or (is_qutip(x) and x.issuper):
        raise ValueError(
            f"`{name}` must be an operator here, got a superoperator. Only the solvers of a master "
            "equation, such as `qd.mesolve` and `qd.steadystate`, take one for `H` or among "
            "`jumps`. Use those, or pass the Hamiltonian and the jump operators themselves"
        )
    if isinstance(x, Module) or _holds_a_function(x):
        raise ValueError(
            f"`{name}` must be an operator or a matrix here, got {type(x).__name__}. "
            "Time dependence is written `signal * operator`"
        )
    dims = None
    if is_qutip(x):
        if x.dims[0] != x.dims[1]:
            raise ValueError(f"`{name}` must be a square operator, got a QuTiP {x.type} {x.dims}")
        dims = tuple(x.dims[0])
        x = x.to("csr").data_as("csr_matrix")
    matrix = x if is_scipy_sparse(x) else as_numbers(x, name)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise ValueError(f"`{name}` must be a square matrix, got shape {matrix.shape}")
    kernel = _from_scipy(matrix) if is_scipy_sparse(x) else structure.from_matrix(matrix)
    is_single_precision = getattr(x, "dtype", None) in (np.float32, np.complex64)
    hermitian = seen_hermitian(kernel, roundoff() if is_single_precision else DOUBLE_ROUNDOFF)
    return Operator(kernel, dims, hermitian, _tags=read_tags(kernel, dims))


def _holds_a_function(x: object) -> bool:
    """Whether `x` is a function, or a list in QuTiP's format `[H0, [H1, f]]`."""
    if isinstance(x, list | tuple):
        return any(
            callable(last) for item in x if isinstance(item, list | tuple) for last in item[-1:]
        )
    return callable(x) and not is_qutip(x)


def _from_scipy(matrix: ScipySparse) -> Kernel:
    coo = matrix.tocoo()
    entries = Entries(coo.row, coo.col, Split.of(as_numbers(coo.data, "matrix")))
    return structure.from_entries(matrix.shape[0], entries.select(coo.data != 0))
