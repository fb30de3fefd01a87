"""From `jumps` and `rates` to the terms of a master equation."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import (
    Numbers,
    all_finite,
    all_true,
    is_traced,
    without_derivatives,
)
from .._precision import is_double, real_dtype
from ..errors import Status, worse
from ..linalg.split import Split
from ..operators import structure
from ..operators.driven import Term, TimeOperator, signal_product
from ..operators.jumps import Jump
from ..operators.kernel import Kernel
from ..operators.superoperator import PackedGenerator, Sandwich, for_matrices
from ..signals import Signal
from ..signals.signs import is_never_negative
from ..solvers.arguments import terms_status, worst_failed
from ..solvers.cutoff.envelopes import with_checked_envelopes
from ..solvers.prepare import ComplexDrive, Equation

_I = Split(None, np.ones(()))


class Part(NamedTuple):
    """A real signal times -i(Hρ - ρH†) + Σ sandwiches."""

    signal: Signal | None
    hamiltonian: Kernel
    sandwiches: tuple[Sandwich, ...] = ()

    def explicit(self) -> "Part":
        sandwiches = (
            Sandwich(weight, for_matrices(a), b and for_matrices(b))
            for weight, a, b in self.sandwiches
        )
        return Part(self.signal, for_matrices(self.hamiltonian), tuple(sandwiches))

    def __add__(self, other: Any) -> "Part":
        hamiltonian = structure.add(self.hamiltonian, other.hamiltonian)
        return Part(self.signal, hamiltonian, self.sandwiches + other.sandwiches)


def _dissipator(signal: Signal | None, weight: Numbers, a: Kernel, b: Kernel | None) -> Part:
    """That of `a`, or with `b` the cross terms in that of their sum."""
    pairs = [(a, None)] if b is None else [(a, b), (b, a)]
    losses = [structure.matmul((right or left).dag(), left) for left, right in pairs]
    loss = losses[0] if b is None else structure.add(*losses)
    sandwiches = tuple(Sandwich(weight, *pair) for pair in pairs)
    return Part(signal, structure.scale(Split(None, -weight / 2), loss), sandwiches)


def by_size(jumps: Sequence[Jump]) -> tuple[Jump, ...]:
    """For the watch and other checks, to which a negative rate is as strong as a positive one."""
    return tuple(Jump(L, rate if isinstance(rate, Signal) else abs(rate)) for L, rate in jumps)


def _may_be_negative(rate: Numbers | Signal) -> bool:
    if isinstance(rate, Signal):
        return not is_never_negative(rate)
    return is_traced(rate) or bool(rate < 0)


class Model(eqx.Module):
    """A master equation. It is built before any `jit` of ours, so that NumPy can do the algebra."""

    hamiltonian: TimeOperator
    jumps: tuple[Jump, ...]
    steady: Part | None
    driven: tuple[Part, ...]
    dissipating: tuple[Part, ...]  # whose signals are rates
    offset: Numbers  # a common energy that `steady` lacks
    # Whether rates may be negative on purpose. `jumps` then has them `by_size`.
    has_negative_rates: bool = eqx.field(static=True)

    def __init__(
        self, H: TimeOperator, jumps: Sequence[Jump], *, negative_rates: bool = False
    ) -> None:
        self.has_negative_rates = negative_rates and any(_may_be_negative(r) for _, r in jumps)
        self.hamiltonian = H
        self.jumps = by_size(jumps) if self.has_negative_rates else tuple(jumps)
        centred, offset = H._without_offset()
        self.offset = np.float64(offset)
        others = [Part(signal, a._kernel) for signal, a in centred._terms]
        rated = []
        for operator, rate in jumps:
            signal, weight = (rate, np.ones(())) if isinstance(rate, Signal) else (None, rate)
            for (i, (s, a)), (j, (r, b)) in itertools.combinations_with_replacement(
                enumerate(operator._terms), 2
            ):
                both = signal_product(signal, signal_product(s, r and r.conj()))
                if i == j:
                    rated.append(_dissipator(both and both.real, weight, a._kernel, None))
                    continue
                assert both is not None
                others.append(_dissipator(both.real, weight, a._kernel, b._kernel))
                if not both.is_real:
                    turned = structure.scale(_I, a._kernel)
                    others.append(_dissipator(both.imag, weight, turned, b._kernel))
        if self.has_negative_rates:
            # The engines then take their signals for drives, which may have either sign.
            others, rated = others + rated, []
        steady = [part for part in others + rated if part.signal is None]
        self.steady = sum(steady[1:], steady[0]).explicit() if steady else None
        self.driven, self.dissipating = (
            tuple(part.explicit() for part in parts if part.signal is not None)
            for parts in (others, rated)
        )

    @property
    def size(self) -> int:
        return self.hamiltonian.shape[0]

    @property
    def dims(self) -> tuple[int, ...] | None:
        operators = [self.hamiltonian, *(jump.operator for jump in self.jumps)]
        return next((a._dims for a in operators if a._dims), None)

    @property
    def contracts(self) -> bool:
        """Whether the motion is known to have no gain."""
        return self.hamiltonian.hermitian and not self.has_negative_rates

    @property
    def keeps_hermitian(self) -> bool:
        return True

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.steady, *self.driven, *self.dissipating) if part]

    @property
    def signals(self) -> list[Signal | None]:
        return [part.signal for part in (*self.driven, *self.dissipating)]

    def status(self, observed: Sequence[Term] = (), finite: bool = True) -> Numbers:
        """What is wrong with the inputs, if anything. `finite` is as in `terms_status`."""
        terms = [term for operator, _ in self.jumps for term in operator._terms]
        rates = without_derivatives([rate for _, rate in self.jumps])
        valid = all_true(r.is_valid() if isinstance(r, Signal) else r >= 0 for r in rates)
        of_terms = terms_status([*self.hamiltonian._terms, *terms], observed, finite)
        of_rates = worst_failed({Status.BAD_RATE: valid & all_finite(rates)})
        return worse(of_terms, of_rates)

    def with_checked_envelopes(
        self,
        status: Array,
        times: Array,
        densities: Sequence[Array | None] = (),
        kets: Sequence[Array | None] = (),
    ) -> Array:
        operators = (self.hamiltonian, self.jumps)
        return with_checked_envelopes(status, operators, times, kets=kets, densities=densities)

    def superoperator(self) -> PackedGenerator:
        """That of the terms without a signal."""
        assert self.steady is not None
        return self._superoperator(self.steady)

    def _superoperator(self, part: Part) -> PackedGenerator:
        # A common energy drops out of the commutator, but would round.
        lowered, _ = structure.touching_zero(part.hamiltonian)
        return PackedGenerator(self.size**2, lowered, part.sandwiches)

    def _forces(self, kernel: Any) -> list[ComplexDrive]:
        forces = []
        for part in self.driven:
            assert part.signal is not None
            turned = part._replace(hamiltonian=structure.scale(_I, part.hamiltonian))
            forces.append(
                ComplexDrive(
                    part.signal, kernel(part), None if part.signal.is_real else kernel(turned)
                )
            )
        return forces + [
            ComplexDrive(part.signal, kernel(part), None, True) for part in self.dissipating
        ]

    def master_equation(self, status: Array) -> Equation:
        forces = [] if self.steady is None else [ComplexDrive(None, self.superoperator())]
        forces += self._forces(self._superoperator)
        shift = jnp.zeros((), real_dtype())
        if self.steady is not None and not is_double():
            # It turns no phase here, but the levels were rounded along with it.
            shift = structure.touching_zero(self.steady.hamiltonian)[1]
        return Equation(forces, status, shift, False, self.contracts, real=True)

    def between_jumps(self, status: Array) -> Equation:
        """The motion of a ket under H - (i/2) Σ rate · L†L."""
        forces, shift = self._forces(lambda part: part.hamiltonian), jnp.zeros((), real_dtype())
        if self.steady is not None:
            kernel, shift = structure.centred(self.steady.hamiltonian)
            forces.insert(0, ComplexDrive(None, kernel))
        return Equation(forces, status, shift + self.offset, False, self.hamiltonian.hermitian)
