"""A constant generator 𝓛 of a master equation, for linear equations and eigenvalue problems.

A state is a vector of n² numbers. In Lindblad form that is the packed ρ, on which 𝓛 is real, and
otherwise `rho.ravel()`. Everything here takes NumPy's arrays as well as traced ones.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, namespace, without_derivatives
from .._precision import complex_dtype, roundoff
from .._pytree import Pytree
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..linalg import planes
from ..linalg.either import matmul, while_loop
from ..linalg.refinement import deepest
from ..linalg.split import Split
from ..operators import structure
from ..operators.composite import Sum, terms_of
from ..operators.explicit import Banded
from ..operators.kernel import Entries, Kernel, with_lane
from ..operators.on_host import applied
from ..operators.superoperator import PackedGenerator, pack, pack_general, unpack

if TYPE_CHECKING:
    from .on_host import HostMatrices

# What GMRES aims for, in roundings of the largest term of the equation.
AIM = 30
# The depth of refinement, in roundings, that one solve by GMRES reaches.
SHALLOWEST = 2 * AIM

Linear = Callable[[Numbers], Numbers]
_Arguments = ParamSpec("_Arguments")
_Kept = TypeVar("_Kept")


class Plan(NamedTuple):
    """How the equations are to be solved."""

    direct: bool | None  # as the user gave it
    is_dense: bool  # whether XLA factorises the whole matrix
    calls_back: bool  # whether a program for a CPU leaves them to SciPy


def _kept_on_the_host(method: Callable[_Arguments, _Kept]) -> Callable[_Arguments, _Kept]:
    """NumPy works a result out once. A traced one may belong to an inner trace, and is not kept."""

    @functools.wraps(method)
    def kept(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Kept:
        self = arguments[0]
        assert isinstance(self, Liouvillian)
        if not self.on_host:
            return method(*arguments, **options)
        known, key = vars(self).setdefault("_known", {}), (method, *filter(None, options.values()))
        if key not in known:
            known[key] = method(*arguments, **options)
        return known[key]

    return kept


class Liouvillian(Pytree):
    """𝓛 in units of a bound on its norm, `scale`. It is `on_host` if that is NumPy's."""

    kernel: Kernel  # i𝓛
    scale: Numbers
    plan: Plan = eqx.field(static=True)

    @classmethod
    def of(cls, model: Model | GeneralModel, plan: Plan) -> "Liouvillian":
        if isinstance(model, GeneralModel):
            kernel = model.generator._terms[0].operator._kernel
        elif namespace(model.steady) is np:
            assert model.steady is not None
            kernel = PackedGenerator(model.size**2, *model.steady[1:])
        else:
            kernel = model.superoperator()
        if namespace(kernel) is np:
            unscaled = cls(kernel, np.ones(()), plan)
            bound = unscaled.terms()(np.ones(kernel.size)).max()
        else:
            bound = lax.stop_gradient(kernel).bound()
        return cls(kernel, namespace(bound).where(bound > 0, bound, 1), plan)

    @property
    def size(self) -> int:
        """The number of levels."""
        return round(self.kernel.size**0.5)

    @property
    def on_host(self) -> bool:
        return isinstance(self.scale, np.ndarray | np.generic)

    @property
    def is_lindblad(self) -> bool:
        return isinstance(self.kernel, PackedGenerator)

    @property
    def dtype(self) -> np.dtype:
        """That of a Hermitian state."""
        return (
            self.scale.dtype if self.is_lindblad else np.result_type(self.scale.dtype, np.complex64)
        )

    @property
    def identity(self) -> Numbers:
        return namespace(self.scale).eye(self.size, dtype=self.scale.dtype).ravel()

    @property
    @_kept_on_the_host
    def matrices(self) -> "HostMatrices":
        """Of one that is `on_host`, with its factorisations."""
        from .on_host import HostMatrices  # It loads SciPy's solvers.

        return HostMatrices(self, self.plan.direct)

    def as_matrix(self, x: Numbers) -> Numbers:
        return unpack(x) if self.is_lindblad else x.reshape(*x.shape[:-1], self.size, self.size)

    def as_vector(self, matrix: Numbers, *, is_hermitian: bool = False) -> Numbers:
        """The inverse of `as_matrix`. Both keep inner products."""
        if not self.is_lindblad:
            return matrix.reshape(*matrix.shape[:-2], -1)
        return pack(matrix) if is_hermitian else pack_general(matrix)

    @_kept_on_the_host
    def energies_and_rest(self) -> tuple[Numbers, Kernel]:
        """The real diagonal of the effective Hamiltonian, and all the rest of it."""
        assert isinstance(self.kernel, PackedGenerator)
        diagonal, rest = self.kernel.hamiltonian.split_diagonal()
        zero = namespace(self.scale).zeros(self.size, self.scale.dtype)
        energies, losses = (None, None) if diagonal is None else (diagonal.re, diagonal.im)
        loss = Banded.of({0: Split(None, zero if losses is None else losses)})
        rest = loss if rest is None else Sum(self.size, (loss, *terms_of(rest)))
        if energies is not None and self.on_host:
            # A common energy drops out, as in `structure.touching_zero`.
            energies = energies - np.clip(0, energies.min(), energies.max())
        return zero if energies is None else energies, rest

    def __call__(self, x: Numbers, *, transposed: bool = False) -> Numbers:
        if self.on_host:
            return self.matrices.act(x, transposed)
        if not isinstance(self.kernel, PackedGenerator):
            acted = (
                applied(self.kernel.dag(), x.conj()).conj()
                if transposed
                else applied(self.kernel, x)
            )
            return -1j * acted / self.scale.astype(acted.dtype)
        if jnp.iscomplexobj(x):
            return lax.complex(*(self(part, transposed=transposed) for part in (x.real, x.imag)))
        # Energies enter as differences, so that a population feels none of their rounding.
        energies, rest = self.energies_and_rest()
        turning = (energies[:, None] - energies[None]) * x.reshape(self.size, self.size).T
        kernel = PackedGenerator(self.kernel.size, rest, self.kernel.sandwiches)
        kernel = with_lane(kernel.dag() if transposed else kernel)
        acted = planes.collapse_times_minus_i(kernel.act(x.reshape(-1, 1, 1, 1))).ravel()
        return (acted - turning.ravel()) / (-self.scale if transposed else self.scale)

    def dense(self) -> Numbers:
        """The whole matrix, for XLA."""
        matrix = self.kernel.dense()
        if self.is_lindblad:
            return matrix.parts[0] / self.scale
        return -1j * matrix.map(lambda part: (part / self.scale).astype(self.dtype)).join()

    def elements(self) -> list[Entries]:
        """Those of `scale` · 𝓛 on `rho.ravel()`, in pieces that add."""
        minus_i = Split(None, -np.ones(()))
        if not isinstance(self.kernel, PackedGenerator):
            rows, columns, values = structure.nonzero(self.kernel.entries())
            return [Entries(rows, columns, minus_i * values)]
        n, (energies, rest) = self.size, self.energies_and_rest()
        everywhere, same = np.arange(n * n), Entries(np.arange(n), np.arange(n), Split(np.ones(n)))
        pieces = [
            Entries(
                everywhere, everywhere, Split(None, (energies[None] - energies[:, None]).ravel())
            )
        ]
        for term in terms_of(rest):
            drift = structure.nonzero(term.entries())
            drift = drift._replace(values=minus_i * drift.values)
            pieces += [_sandwiched(drift, same, n), _sandwiched(same, drift, n)]
        for sandwich in self.kernel.sandwiches:
            left, right = (structure.nonzero(side.entries()) for side in sandwich.sides)
            pieces.append(
                _sandwiched(left._replace(values=Split(sandwich.weight) * left.values), right, n)
            )
        return pieces

    def is_narrow(self, levels: int) -> bool:
        """False if an operator plainly links more than a band of so many levels on each side."""
        kernel = self.kernel
        if not isinstance(kernel, PackedGenerator):
            return kernel.width <= (2 * levels + 1) ** 2
        sides = [kernel.hamiltonian, *(side for x in kernel.sandwiches for side in x.sides)]
        return all(side.width <= 2 * levels + 1 for side in sides)

    def drift(self) -> Numbers:
        """The `(n, n)` matrix G of the motion GX + XG† between jumps, in Lindblad form."""
        energies, rest = self.energies_and_rest()
        matrix = rest.dense() + Split(namespace(energies).diag(energies))
        return -1j * self._complex(matrix.map(lambda part: part / self.scale))

    def _complex(self, matrix: Split) -> Numbers:
        return matrix.map(
            lambda part: part.astype(complex if self.on_host else complex_dtype())
        ).join()

    @_kept_on_the_host
    def jumps(self) -> Numbers:
        """The `(jumps, n, n)` matrices √rate · L, in these units. A rate has no derivative here."""
        xp = namespace(self.scale)
        matrices = [
            self._complex(jump.dense() * Split(xp.sqrt(without_derivatives(weight) / self.scale)))
            for weight, jump, _ in getattr(self.kernel, "sandwiches", ())
        ]
        return (
            xp.stack(matrices) if matrices else xp.zeros((0, self.size, self.size), complex_dtype())
        )

    @_kept_on_the_host
    def terms(self, *, transposed: bool = False) -> Linear:
        """|𝓛||x|: the sum of the magnitudes of the terms in each element of 𝓛x."""
        if not self.is_lindblad:
            return self._general_terms(transposed)
        xp, (energies, rest) = namespace(self.scale), self.energies_and_rest()
        energies = xp.abs(energies) / self.scale
        turning = (energies[:, None] + energies[None]) * (1 - self.identity.reshape(self.size, -1))
        rest, jumps = rest.dense().abs() / self.scale, xp.abs(self.jumps())
        if transposed:
            rest, jumps = rest.T, jumps.swapaxes(1, 2)

        def magnitudes(x: Numbers) -> Numbers:
            sizes = xp.abs(x).reshape(turning.shape)
            sizes = xp.maximum(sizes, sizes.T)
            drift = matmul(rest, sizes)
            fed = matmul(matmul(jumps, sizes[None]), jumps.swapaxes(1, 2)).sum(0)
            return (turning * sizes + drift + drift.T + fed).ravel()

        return magnitudes

    def _general_terms(self, transposed: bool) -> Linear:
        kernel = self.kernel.dag() if transposed else self.kernel
        if self.on_host:
            rows, columns, values = kernel.entries()
            sizes = values.abs() / self.scale
            return lambda x: np.bincount(rows, sizes * np.abs(x)[columns], kernel.size)
        kernel = jax.tree.map(
            lambda z: Split(z.abs()), kernel, is_leaf=lambda z: isinstance(z, Split)
        )
        return lambda x: applied(kernel, jnp.abs(x)).real / self.scale

    @_kept_on_the_host
    def mean_loss(self) -> Numbers:
        """The mean rate at which jumps leave a level."""
        kernel = without_derivatives(self.kernel)
        if not isinstance(kernel, PackedGenerator):
            return without_derivatives(self).terms()(self.identity).mean()
        diagonal = kernel.hamiltonian.split_diagonal()[0]
        if diagonal is None or diagonal.im is None:
            return namespace(self.scale).zeros_like(self.scale)
        return -2 * diagonal.im.mean() / self.scale

    def typical_rate(self) -> Numbers:
        """About that of the slower jumps."""
        return namespace(self.scale).maximum(self.mean_loss() / self.size, roundoff() ** 0.5)

    @property
    def factorises(self) -> bool:
        """Whether the equations of the populations are known to be solved by LU."""
        return self.matrices.factorises if self.on_host else self.plan.is_dense

    def depth(self, x: Numbers, tol: Numbers) -> Numbers:
        """How far to refine a state that is about `x`, as a share of its largest element.

        With a factorisation another round costs little. GMRES goes on only if some jump is dim:
        if it fires with a share p of its full rate, its g² is a matter of p². Where the jumps are
        not known, any level but the fullest may stand for one.
        """
        xp = namespace(self.scale)
        if self.factorises:
            return xp.full_like(self.scale, deepest())
        populations = xp.abs(without_derivatives(x)[:: self.size + 1])
        leaving = xp.square(xp.abs(without_derivatives(self).jumps())).sum(1)
        if not self.is_lindblad:
            leaving = (populations < populations.max()).astype(populations.dtype)[None]
        fullest = leaving.max(1) * populations.max()
        shares = xp.where(fullest > 0, (leaving * populations[None]).sum(1) / fullest, 1)
        return xp.clip(tol * shares.min(initial=1) ** 3, deepest(), SHALLOWEST * roundoff())

    def block_of_trace(self) -> Numbers:
        """Which elements the populations are linked to. A symmetry keeps the others apart."""
        if self.on_host:
            return self.matrices.block_of_trace()
        terms = without_derivatives(self).terms()

        def spread(search: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
            reached = search[0] | (terms(search[0].astype(self.scale.dtype)) > 0)
            return reached, (reached != search[0]).any()

        return while_loop(lambda search: search[1], spread, (self.identity > 0, jnp.bool_(True)))[0]


def _sandwiched(left: Entries, right: Entries, n: int) -> Entries:
    """The elements of X → left · X · right†."""
    rows, columns = (
        np.add.outer(a * np.int64(n), b).ravel() for a, b in zip(left[:2], right[:2], strict=True)
    )
    values = left.values.bilinear(right.values.conj(), lambda a, b: (a[:, None] * b[None]).ravel())
    return Entries(rows, columns, values)
