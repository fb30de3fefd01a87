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
    as_numbers,
    is_traced,
    without_derivatives,
)
from .._precision import is_double, real_dtype
from ..errors import BadValueError, Status, worse
from ..linalg.split import Split
from ..operators import structure
from ..operators.constant import is_number
from ..operators.driven import Term, TimeOperator, signal_product
from ..operators.jumps import Jump
from ..operators.kernel import Kernel
from ..operators.superoperator import Sandwich, Superoperator, for_matrices
from ..signals import Signal
from ..solvers.arguments import as_like, terms_status, worst_failed
from ..solvers.cutoff.envelopes import with_checked_envelopes
from ..solvers.prepare import ComplexDrive, Equation

_I = Split(None, np.ones(()))


def as_jumps(jumps: Any, rates: Any, H: TimeOperator, name: str = "jumps") -> tuple[Jump, ...]:
    is_stack = getattr(jumps, "ndim", None) == 3
    if not is_stack and not isinstance(jumps, list | tuple):
        raise ValueError(f"`{name}` must be a list of operators, got {type(jumps).__name__}")
    operators = [as_like(jump, f"{name}[{i}]", H) for i, jump in enumerate(jumps)]
    if len({a.dims for a in operators if a._dims}) > 1:
        raise ValueError(f"`{name}` must have the same dims, got {[a.dims for a in operators]}")
    for first, second in itertools.combinations([a._tags for a in operators if a._tags.axes], 2):
        first.require_same_grid(second, f"`{name}`")
    if rates is None:
        rates = [1.0] * len(operators)
    listed = isinstance(rates, list | tuple) or getattr(rates, "ndim", 0) > 0
    if not listed or len(rates) != len(operators):
        got = f"{len(rates)}" if listed else f"a single {type(rates).__name__}"
        raise ValueError(
            f"`rates` must list one rate for each of the {len(operators)} `{name}`, got {got}"
        )
    return tuple(Jump(a, _as_rate(rates[i], f"rates[{i}]")) for i, a in enumerate(operators))


def _as_rate(rate: Any, name: str) -> Any:
    if isinstance(rate, Signal):
        if not rate.is_real:
            raise ValueError(f"`{name}` must be real, got a complex signal")
        return rate
    if callable(rate) and not is_number(rate):
        raise ValueError(f"`{name}` must be a number or a signal. Use `qd.signals.Function`")
    rate = as_numbers(rate, name, real=True, ndim=0)
    if not is_traced(rate) and rate < 0:
        raise BadValueError(f"`{name}` must not be negative, got {rate}", Status.BAD_RATE)
    return rate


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


class Model(eqx.Module):
    """A master equation. It is built before any `jit` of ours, so that NumPy can do the algebra."""

    hamiltonian: TimeOperator
    jumps: tuple[Jump, ...]
    steady: Part | None
    driven: tuple[Part, ...]
    dissipating: tuple[Part, ...]  # whose signals are rates
    offset: Numbers  # a common energy that `steady` lacks

    def __init__(self, H: TimeOperator, jumps: Sequence[Jump]) -> None:
        self.hamiltonian, self.jumps = H, tuple(jumps)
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

    def superoperator(self) -> Superoperator:
        """That of the terms without a signal."""
        assert self.steady is not None
        return self._superoperator(self.steady)

    def _superoperator(self, part: Part) -> Superoperator:
        # A common energy drops out of the commutator, but would round.
        lowered, _ = structure.touching_zero(part.hamiltonian)
        return Superoperator(self.size**2, lowered, part.sandwiches)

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
        return Equation(forces, status, shift, False, self.hamiltonian.hermitian, real=True)

    def between_jumps(self, status: Array) -> Equation:
        """The motion of a ket under H - (i/2) Σ rate · L†L."""
        forces, shift = self._forces(lambda part: part.hamiltonian), jnp.zeros((), real_dtype())
        if self.steady is not None:
            kernel, shift = structure.centred(self.steady.hamiltonian)
            forces.insert(0, ComplexDrive(None, kernel))
        return Equation(forces, status, shift + self.offset, False, self.hamiltonian.hermitian)
