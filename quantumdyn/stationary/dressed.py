"""The eigenstates of a coupled system, by the labels of its bare states."""

import dataclasses
from collections.abc import Sequence
from typing import overload

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_numbers,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from .._precision import roundoff
from .._staging import as_jax, is_staging
from ..devices.resources import require_memory
from ..engines.choice import Engine
from ..engines.hosted import hosted
from ..errors import Status, worse
from ..linalg.spectral import matmul
from ..linalg.split import Split
from ..operators import structure
from ..operators.constant import Operator, OperatorLike, common_dims
from ..operators.driven import Term, TimeOperator, TimeOperatorLike, as_time_operator, simplest
from ..operators.dropped import with_mapped_records
from ..operators.elements import as_indices
from ..operators.explicit import Banded
from ..operators.fourier import is_on_grid
from ..operators.frames import RotatingFrame
from ..operators.inputs import NumbersLike
from ..operators.kernel import Kernel
from ..operators.library import number
from ..operators.on_host import acted
from ..operators.tags import Tags, factors_of
from ..operators.tensor import embed
from ..solvers.arguments import as_tol, terms_status, worst_failed
from ..solvers.calling import compiled, fetched, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.marks import marked, tied
from ..solvers.result import Outcome
from ..solvers.truncation import judged, watch_for
from .eigen import as_hermitian_operator, look_at_kets
from .labels import Labelled, Labelling, degenerate_within
from .steady import unless_failed

# A level for each tensor factor.
Label = Sequence[int]

# In a concrete operator, elements below this share of the largest are the rounding of a zero.
_NOISE = 1e-13


class Dressed(Outcome):
    """What `dressed` returns. Its arrays are indexed by bare labels, as in `energies[1, 0]`.

    In the *dressed basis* the state with a label takes the place of the bare state with that
    label. So `qd.basis(dims, label)` is a dressed state there, and the objectives of `qd.control`
    take the same labels.

    Attributes:
        energies: With the shape of the dims.
        overlaps: |⟨bare|dressed⟩|², with that shape.
        ambiguous: Whether another state fits the label at least half as well, with that shape.
            Along an oscillator it is so for all the labels above one that is.
        states: The `(n, n)` dressed kets as columns, in the order of their labels. Each has a
            positive overlap with its bare state, or along an oscillator with a† on the one below.
        error: An estimate of how much of a state in `labels` lies in other levels, as a norm.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    energies: Array
    overlaps: Array
    ambiguous: Array
    states: Array
    error: Array
    status: Array
    tol: Array
    _tags: Tags = eqx.field(static=True)
    _labels: tuple[int, ...] = eqx.field(static=True)  # as numbers of bare states

    @property
    def H(self) -> Operator:
        """The Hamiltonian in the dressed basis, where it is diagonal."""
        kernel = Banded.of({0: Split(self._of_one(self.energies).ravel())})
        return Operator(kernel, self._dims, True, _tags=Tags(exact=self._tags.exact))

    def ket(self, labels: Label | Sequence[Label]) -> Array:
        """The `(n,)` dressed state with a label, in the bare basis. Several give columns."""
        is_one = np.ndim(labels) < 2
        numbers = _numbers([labels] if is_one else labels, "labels", self._dims or ())
        return as_jax(self._of_one(self.states)[:, numbers[0] if is_one else np.array(numbers)])

    @overload
    def operator(self, A: OperatorLike) -> Operator: ...
    @overload
    def operator(self, A: TimeOperator) -> Operator | TimeOperator: ...
    @numpy_rules()
    def operator(self, A: TimeOperatorLike) -> Operator | TimeOperator:
        """`A`, constant or not, in the dressed basis: ⟨i|A|j⟩ between dressed states."""
        A, states = as_time_operator(A, "A"), self._of_one(self.states)
        common_dims(A, self.H, "`A` and the dressed Hamiltonian")

        def changed(kernel: Kernel, hermitian: bool = False) -> Kernel:
            matrix = states.conj().T @ acted(kernel, states)
            matrix = (matrix + matrix.conj().T) / 2 if hermitian else matrix
            if not is_traced(matrix):
                real, imag = (
                    x * (abs(x) > _NOISE * abs(matrix).max()) for x in (matrix.real, matrix.imag)
                )
                matrix = real + 1j * imag
            return structure.from_matrix(matrix)

        def in_basis(a: Operator) -> Operator:
            kernel = changed(a._kernel, a.hermitian and not a._asserted)
            # Dressed, an operator of one factor moves the oscillators that it is coupled to as
            # well.
            tags = dataclasses.replace(a._tags.plus(self._tags), unread=(), axes=())
            image = Operator(kernel, self._dims, a.hermitian, a._asserted, _tags=tags)
            return with_mapped_records(image, a, changed)

        return simplest(A._map(in_basis))

    def frame(self, omega: NumbersLike | None = None) -> RotatingFrame:
        """A rotating frame in the dressed basis, in which each factor's label turns at `omega`.

        Args:
            omega: One frequency for all factors, or one for each. By default each has that of its
                lowest dressed transition.
        """
        dims = self._dims or ()
        counters = [embed(number(levels), site, dims) for site, levels in enumerate(dims)]
        if omega is None:
            energies = self._of_one(self.energies)
            firsts = np.minimum(np.eye(len(dims), dtype=int), np.array(dims)[:, None] - 1)
            omega = energies[tuple(firsts)] - energies.ravel()[0]
        speeds = as_numbers(omega, "omega", real=True)
        return RotatingFrame(counters if speeds.ndim else sum(counters[1:], counters[0]), speeds)

    def _of_one(self, values: Array) -> Numbers:
        if self.status.ndim:
            raise ValueError(
                "this is a batch of dressed systems. Use each inside `vmap` or the sweep"
            )
        return fetched(values)

    def _shortfall(self, missed: np.ndarray) -> str:
        flags = np.asarray(self.ambiguous).reshape(*missed.shape, -1)[missed].any(0)
        if not (doubtful := [number for number in self._labels if flags[number]]):
            return super()._shortfall(missed)
        first = tuple(map(int, np.unravel_index(doubtful[0], self._dims or ())))
        return f"for the label {first}, {Status.AMBIGUOUS.message}."

    @property
    def _cure(self) -> str:
        single = "double precision, or " if self.error.dtype == np.float32 else ""
        return f"Levels lie too close for the range of `H`: use {single}a larger `tol`"

    @property
    def _contents(self) -> str:
        return f"dims {self._dims}"


def dressed(
    H: OperatorLike, *, labels: Sequence[Label] | None = None, tol: ArrayLike | None = None
) -> Dressed:
    """The eigenstates of a constant Hermitian `H` with dims, each labelled by one bare state.

    Labels go one to one, by the largest total overlap. Along the largest oscillator they follow a†
    from the state below, so they hold for many photons. Derivatives are those of perturbation
    theory, in which labelled states that are degenerate do not mix.

    Args:
        H: The coupled system, in a basis of the product states of its parts.
        labels: Those that will be used. The status is `AMBIGUOUS` if one of them is, and
            `TRUNCATED` if its state reaches an oscillator's top. The default is levels 0 and 1 of
            each factor.
        tol: The error of those states, as in `eigenstates`.

    Returns:
        A `Dressed`, with `energies` in the shape of the dims, and `(n, n)` `states` as columns.

    Examples:
        >>> a, b = (qd.embed(qd.destroy(3), site, (3, 3)) for site in (0, 1))
        >>> H = 5.0 * a.dag() @ a + 6.0 * b.dag() @ b + 0.1 * qd.plus_hc(a.dag() @ b)
        >>> print(f"{qd.dressed(H).energies[1, 0]:.4f}")
        4.9901
    """
    H = as_hermitian_operator(H)
    if H._dims is None:
        raise ValueError(
            "`H` needs dims for its labels. Give them with `qd.asoperator(H, dims=...)`"
        )
    n, dims = H.shape[0], H.dims
    require_memory(
        {f"the dressed states of {n} levels. For a few, use `qd.eigenstates`": 16 * n**2}
    )
    if labels is None:
        labels = list(np.ndindex(*(min(levels, 2) for levels in dims)))
    ladders = {x.factor for x in H._tags.ladders}
    sites = [site for site, factor in enumerate(factors_of(dims)) if factor in ladders]
    problem = _Problem(
        H,
        as_tol(tol),
        Labelling(dims, max(sites, key=dims.__getitem__, default=None)),
        _numbers(labels, "labels", dims),
    )
    is_plain = not is_traced(problem) and not is_staging() and not (H._asserted or is_on_grid(H))
    return run_compiled(_in_numpy if is_plain else _compiled, problem)


def _numbers(labels: Numbers, name: str, dims: tuple[int, ...]) -> tuple[int, ...]:
    if np.ndim(labels) != 2 or np.shape(labels)[1] != len(dims):
        raise ValueError(f"`{name}` must give a level for each of the dims {dims}, got {labels}")
    return tuple(int(as_indices(tuple(label), dims)) for label in labels)


class _Problem(eqx.Module):
    H: Operator
    tol: Numbers
    labelling: Labelling = eqx.field(static=True)
    labels: tuple[int, ...] = eqx.field(static=True)


@numpy_rules()
def _solve(problem: _Problem) -> Dressed:
    H, tol, labelling, wanted = problem.H, problem.tol, problem.labelling, np.array(problem.labels)
    matrix, dims = H._kernel.dense().join(), H.dims
    xp = namespace(matrix)
    if xp is np:
        values, vectors, is_ambiguous = labelling(matrix)
    else:
        types = Labelled(matrix.real[0], matrix, np.zeros(len(matrix), bool))
        values, vectors, is_ambiguous = hosted(labelling, types, without_derivatives(matrix))
        values, vectors = _continued(matrix, values, vectors)
    vectors = _with_fixed_phases(vectors, labelling)

    frozen = without_derivatives((matrix, values, vectors))
    error = _error(frozen[0], frozen[1], frozen[2], wanted)
    checks = {
        Status.INACCURATE: error <= tol,
        Status.AMBIGUOUS: ~is_ambiguous[wanted].any(),
        Status.BAD_OPTION: (tol > 0) & all_finite(tol),
    }
    status = worse(terms_status([Term(None, H)]), worst_failed(without_derivatives(checks)))
    seen = look_at_kets(watch_for(H), frozen[2][:, wanted])
    status = marked(judged(status, seen))
    values, vectors = tied(unless_failed(status, (values, vectors + 0j)), status)
    overlaps = vectors.diagonal().real ** 2 + vectors.diagonal().imag ** 2
    energies, overlaps, is_ambiguous = (x.reshape(dims) for x in (values, overlaps, is_ambiguous))
    fields = energies, overlaps, is_ambiguous, vectors, error, status, tol, H._tags, problem.labels
    engine: Engine = "host" if xp is np else "xla"
    return Dressed(*fields, _seen=seen, _method="Dense", _engine=engine, _dims=dims)


def _in_numpy(problem: _Problem) -> Dressed:
    return as_arrays(_solve(fetched(problem)))


_compiled = compiled(_solve)


def _inverse_gaps(values: Numbers) -> Numbers:
    """1/(E_k - E_j) at [j, k], and zero within a degenerate level."""
    xp, gaps = namespace(values), values[None] - values[:, None]
    apart = abs(gaps) > degenerate_within(without_derivatives(values))
    return xp.where(apart, 1 / xp.where(apart, gaps, 1), 0)


@jax.custom_jvp
def _continued(matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """Given eigenpairs of the matrix, with the derivatives of first-order perturbation theory."""
    return values, vectors


@_continued.defjvp
@numpy_rules()
def _continued_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = _continued(*primals)
    change = matmul(vectors.conj().T, matmul(tangents[0], vectors))
    return (values, vectors), (
        change.diagonal().real,
        matmul(vectors, _inverse_gaps(values) * change),
    )


def _with_fixed_phases(vectors: Numbers, labelling: Labelling) -> Numbers:
    """So that each has a positive overlap with the state by which it was labelled."""
    xp, layers = namespace(vectors), labelling.layers
    overlaps = vectors.diagonal()[layers[:1]]
    if len(layers) > 1:
        raised = labelling.raised(vectors)[:, layers[:-1]]
        overlaps = xp.concatenate([overlaps, (raised.conj() * vectors[:, layers[1:]]).sum(0)])
    overlaps = xp.where(overlaps == 0, 1, overlaps)
    phases = xp.cumprod(overlaps.conj() / abs(overlaps), 0)
    return vectors * phases.ravel()[np.argsort(layers.ravel())]


def _error(matrix: Numbers, values: Numbers, vectors: Numbers, wanted: np.ndarray) -> Numbers:
    """The part of each other level j in a state k is ⟨j|r⟩/(E_k - E_j), for its residual r.

    Rounding the elements of H adds to that what a rounding of each term of ⟨j|H|k⟩ would.
    """
    xp, own, inverse = namespace(matrix), vectors[:, wanted], _inverse_gaps(values)[:, wanted]
    found = abs(vectors.conj().T @ (matrix @ own - own * values[wanted]))
    eps, terms = float(np.finfo(values.dtype).eps), abs(matrix) @ abs(own)
    noise = eps / 2 * (abs(vectors).T @ terms)
    # A coupling between states that passed for degenerate may mix them fully.
    is_other = np.arange(len(values))[:, None] != wanted
    is_hidden = (inverse == 0) & is_other & (found > 8 * eps * terms.sum(0))
    admixtures = xp.where(is_hidden, 0.5, (found + noise) * inverse)
    return 2 * (admixtures**2).sum(0).max() ** 0.5 + 8 * roundoff()
