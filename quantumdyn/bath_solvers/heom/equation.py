"""The hierarchical equations of motion, as one operator on the stack of auxiliary operators.

For C(t) = Σ (a_k + i b_k) exp(−ν_k t), with A× = [A, ·] and A° = {A, ·} (Tanimura, J. Chem. Phys.
153, 020901),

    dρ_n/dt = (𝓛 − Σ n_k ν_k) ρ_n − i Σ A× ρ_{n+k} − i Σ n_k (a_k A× + i b_k A°) ρ_{n−k}.

Each ρ_n is held divided by Π √(n_k! s_k^n_k) with s_k = |a_k| + |b_k|, so that the couplings up and
down are alike in size (Shi et al., J. Chem. Phys. 130, 084105). A ρ_{n+k} beyond the depth is zero.
One that is left out for its faintness is eliminated adiabatically. That, and the expansion's
remainder, give the *terminator* −A× (α_n A× + β_n A°) ρ_n.

Every term is a Kronecker product of a superoperator and a sparse matrix on the index n. So the
stack is a ket of n² × operators levels, which obeys Schrödinger's equation for i times all this.
"""

import math
from collections.abc import Sequence

import equinox as eqx
import numpy as np

from ..._arrays import Numbers, fresh, is_traced, namespace, without_derivatives
from ..._programs import bounded_jit
from ..._pytree import Pytree
from ...baths.couplings import Coupling
from ...baths.expansion import Expansion
from ...linalg.split import Split
from ...operators import structure
from ...operators.composite import Local, Sum
from ...operators.constant import Operator
from ...operators.driven import Term, TimeOperator
from ...operators.explicit import Sparse
from ...operators.jumps import Jump
from ...operators.kernel import Entries, Kernel
from ...operators.vectorised import lindblad_map, sandwich
from .indices import Hierarchy

# With this many elements, one ρ_n fills the block that the native engine acts on at once.
_ELEMENTS_OF_A_BLOCK = 64


class Sides(Pytree):
    """The superoperators of one coupling operator A, on the row-stacked ρ."""

    commutator: TimeOperator
    anticommutator: TimeOperator
    noise: TimeOperator  # A× A×
    shift: TimeOperator  # A× A° = [A², ·]


class System(Pytree):
    """The part of the equations that no truncation changes."""

    lindbladian: TimeOperator  # i·𝓛
    sides: tuple[Sides, ...]

    @classmethod
    def of(cls, H: TimeOperator, jumps: Sequence[Jump], couplings: Sequence[Coupling]) -> "System":
        def sides(A: TimeOperator) -> Sides:
            left, right = sandwich(A, None).on_vectors, sandwich(None, A).on_vectors
            minus, plus = _listed(left - right), _listed(left + right)
            return Sides(minus, plus, _listed(minus @ minus), _listed(minus @ plus))

        # One program compiles sooner than its many operations.
        build = _compiled_lindbladian if is_traced((H, jumps)) else _lindbladian
        lindbladian = build(*fresh((H, tuple(jumps))))
        return cls(lindbladian, tuple(sides(A) for A, _ in couplings))

    @property
    def levels(self) -> int:
        return math.isqrt(self.lindbladian.shape[0])


def _lindbladian(H: TimeOperator, jumps: Sequence[Jump]) -> TimeOperator:
    return _listed(1j * lindblad_map(H, jumps).on_vectors)


_compiled_lindbladian = bounded_jit(_lindbladian)


def _listed(superoperator: TimeOperator) -> TimeOperator:
    """With each term as one sparse matrix, from which what cancels has gone."""

    def listed(a: Operator) -> Operator:
        size = a.shape[0]
        entries = structure.merged(size, structure.nonzero(a._kernel.entries()))
        return Operator(Sparse.of(size, structure.nonzero(entries)))

    return superoperator._map(listed)


def scales_of(expansion: Expansion) -> Numbers:
    """The s_k. An exponent of no strength still needs one, for the derivative by that strength."""
    rates, real, imag = without_derivatives((expansion.rates, expansion.real, expansion.imag))
    sizes = abs(real) + abs(imag)
    return namespace(sizes).where(sizes > 0, sizes, 1e-4 * abs(rates) ** 2)


class Truncation(Pytree):
    """One choice of exponents and of auxiliary operators."""

    expansions: tuple[Expansion, ...]  # that of each bath
    hierarchy: Hierarchy = eqx.field(static=True)  # the quanta of their exponents, bath by bath
    frequency: Numbers  # the system's highest


class Layout(Pytree):
    """The order of the stack's two tensor factors. The engines vectorise along the last one.

    That is the element of ρ_n if there are enough of those, since a superoperator is more regular
    than the links between operators are. For a few levels it is the index n.
    """

    levels: int = eqx.field(static=True)
    operators: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the stack as a matrix."""
        elements = self.levels**2
        return (self.operators, elements) if self._is_by_operator else (elements, self.operators)

    @property
    def of_rho(self) -> np.ndarray:
        """The `(n, n)` places of ρ's own elements."""
        places = np.arange(self.levels**2).reshape(self.levels, -1)
        return places if self._is_by_operator else places * self.operators

    def product(self, superoperator: Kernel | None, on_index: Kernel | None) -> Kernel:
        """None is the identity."""
        first, last = superoperator, on_index
        if self._is_by_operator:
            first, last = last, first
        factors = {1: first, self.shape[0]: last}
        return Local.of(math.prod(self.shape), {k: x for k, x in factors.items() if x is not None})

    def start(self, rho0: Numbers) -> Numbers:
        """The flat stack for baths in equilibrium."""
        stack = namespace(rho0).pad(rho0.reshape(1, -1), ((0, self.operators - 1), (0, 0)))
        return (stack if self._is_by_operator else stack.T).ravel()

    def stacks(self, flat: Numbers) -> Numbers:
        """`(times, operators, n, n)`, from flat ones."""
        matrices = flat.reshape(-1, *self.shape)
        matrices = matrices if self._is_by_operator else matrices.swapaxes(1, 2)
        return matrices.reshape(-1, self.operators, self.levels, self.levels)

    @property
    def _is_by_operator(self) -> bool:
        return self.levels**2 >= _ELEMENTS_OF_A_BLOCK and self.operators > 1


def generator(system: System, truncation: Truncation) -> TimeOperator:
    """i times the right-hand side, on a stack in its `Layout`."""
    expansions, hierarchy = truncation.expansions, truncation.hierarchy
    xp, count = namespace(truncation), len(hierarchy)
    layout, everywhere = Layout(system.levels, count), np.arange(count)
    rates = xp.concatenate([np.zeros(0), *(own.rates for own in expansions)])
    decays = 1.0 * hierarchy.quanta @ rates

    def on_stack(rows: np.ndarray, columns: np.ndarray, values: Numbers) -> Kernel:
        return Sparse.of(count, structure.nonzero(Entries(rows, columns, Split.of(values))))

    def product(superoperator: TimeOperator, matrix: Kernel) -> list[tuple[Term, Kernel]]:
        return [(term, matrix) for term in superoperator._terms if matrix.width]

    pairs, first = [], 0
    for sides, expansion in zip(system.sides, expansions, strict=True):
        own = slice(first, first := first + len(expansion.rates))
        children, raised = hierarchy.children[:, own], hierarchy.quanta[:, own] + 1.0
        scales = scales_of(expansion)

        parents, k = (children >= 0).nonzero()
        child, root = children[parents, k], raised[parents, k] ** 0.5
        up, down = root * (scales**0.5)[k], root / (scales**0.5)[k]
        both = np.r_[parents, child], np.r_[child, parents]
        ladder = on_stack(*both, xp.concatenate([up, down * expansion.real[k]]))
        pairs += product(sides.commutator, ladder)
        pairs += product(
            sides.anticommutator, on_stack(child, parents, 1j * down * expansion.imag[k])
        )

        noise, shift = (
            np.ones(count) * x for x in (expansion.remainder.real, expansion.remainder.imag)
        )
        if (eliminated := hierarchy.eliminated[:, own]).any():
            # A child that decays at a rate Γ far above the system's frequencies remembers its
            # parent for a time 1/Γ. A slow one would not follow at all, and gets about zero.
            fast = decays[:, None] + expansion.rates
            squares = (fast * fast.conj()).real + truncation.frequency**2
            memory = eliminated * raised * fast.conj() / squares
            noise, shift = noise + memory @ expansion.real, shift + memory @ expansion.imag
        pairs += product(sides.noise, on_stack(everywhere, everywhere, -1j * noise))
        pairs += product(sides.shift, on_stack(everywhere, everywhere, shift))

    placed = [*pairs, *((term, None) for term in system.lindbladian._terms)]
    kernels = [(s, layout.product(a._kernel, own)) for (s, a), own in placed if a._kernel.width]
    damping = Sparse.of(count, Entries(everywhere, everywhere, Split.of(-1j * decays)))
    constant = [layout.product(None, damping), *(own for s, own in kernels if s is None)]
    driven = (Term(s, Operator(own)) for s, own in kernels if s is not None)
    summed = Sum(math.prod(layout.shape), tuple(constant))
    return TimeOperator((Term(None, Operator(summed)), *driven))


def unscaled(stack: Numbers, truncation: Truncation) -> Numbers:
    """The `(..., operators, n, n)` ρ_n of the equations above, from the scaled ones."""
    xp, quanta = namespace(stack, truncation), truncation.hierarchy.quanta
    scales = xp.concatenate([np.zeros(0), *map(scales_of, truncation.expansions)])
    log_factorials = np.cumsum(np.log(np.r_[1, 1 : quanta.max(initial=0) + 1]))
    logs = 1.0 * quanta @ xp.log(scales) + log_factorials[quanta].sum(1)
    return stack * xp.exp(logs / 2)[:, None, None]
