"""Rotating frames, and the rotating-wave approximation.

In the frame ψ' = exp(iFt) ψ, with F = Σ_g ω_g G_g for diagonal generators G_g,

    H' = exp(iFt) H exp(-iFt) - F.

The part of H that changes each G_g by Δ_g gains the phase exp(it Σ_g ω_g Δ_g). So each operator is
split by those changes, and each part gets its phase as a signal. The approximation drops the parts
that oscillate faster than a cutoff, and records them (`dropped.py`) for a solver to check.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_qutip, is_traced, namespace
from .._precision import complex_dtype
from .._reprs import call
from .._tracing import Fingerprint, value_key
from ..signals import Constant, Phasor, Signal
from ..signals.tones import tones
from . import structure
from .constant import Operator, OperatorLike, as_constant, common_dims, derived
from .driven import (
    Term,
    TimeOperator,
    TimeOperatorLike,
    as_time_operator,
    plus_hc,
    signal_product,
    simplest,
    summed,
)
from .dropped import Dropped, DroppedTerm, held_by, with_records
from .fourier import is_on_grid
from .inputs import NumbersLike, QutipObject
from .kernel import Kernel
from .pointwise import parts_of
from .validity import screened


class _Tone(NamedTuple):
    """envelope(t) · exp(i · frequency · t), in the frame."""

    envelope: Signal
    frequency: Numbers
    is_kept: Numbers


class _Charges(Fingerprint):
    """The diagonals of the generators, `(levels, generators)`. They fix the structure."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        super().__init__(value_key(values))


class RotatingFrame(eqx.Module):
    """The frame ψ' = exp(iFt)ψ with F = Σ omega · generator.

    Args:
        generator: A concrete, real, diagonal operator such as a†a, or a list of them.
        omega: The frequency for each generator. It may be traced, swept and differentiated.

    Examples:
        >>> omega, n, a = 31.4, qd.number(3), qd.destroy(3)
        >>> H = omega * n + qd.signals.Cosine(0.1, omega) * (a + a.dag())
        >>> slow = qd.RotatingFrame(n, omega).hamiltonian(H, cutoff=omega)
        >>> qd.sesolve(slow, qd.basis(3, 0), [0, 1000]).stats["method"]
        'Exponential'
    """

    omega: Numbers
    _generators: tuple[Operator, ...]
    _charges: _Charges = eqx.field(static=True)

    def __init__(
        self, generator: OperatorLike | Sequence[OperatorLike], omega: NumbersLike = 1.0
    ) -> None:
        self.omega = as_numbers(omega, "omega", real=True).reshape(-1)
        self._generators = tuple(as_constant(g, "generator") for g in _listed(generator))
        if len(self.omega) != len(self._generators):
            raise ValueError(
                f"`omega` must have one entry for each of the {len(self._generators)} generators, "
                f"got {len(self.omega)}"
            )
        for other in self._generators:
            common_dims(self._generators[0], other, "the generators")
        self._charges = _Charges(np.stack([_diagonal(g) for g in self._generators], axis=1))

    def __repr__(self) -> str:
        return call("RotatingFrame", dims=self._generators[0].dims, omega=self.omega)

    def hamiltonian(
        self, H: TimeOperatorLike, *, cutoff: ArrayLike | None = None
    ) -> Operator | TimeOperator:
        """exp(iFt) H exp(-iFt) - F, which generates the motion in the frame.

        It is exact unless a `cutoff` is given. Then parts that turn faster than that angular
        frequency are dropped, counting `Cosine`, `Phasor` and `Chirp` carriers: the rotating-wave
        approximation, whose error is not part of a result's `error`. If a dropped part may be
        resonant, through a detuning, its envelope or other parts, those added later among them, or
        if dissipation can act through it, a solve has the status `FAST_ENVELOPE`.
        """
        pairs = zip(self.omega, self._generators, strict=True)
        F: Operator = functools.reduce(operator.add, (omega * g for omega, g in pairs))
        H = as_time_operator(H, "H")
        common_dims(H, F, "`H` and the frame")
        return self._transformed(H - F, cutoff, is_hamiltonian=True)

    def operator(
        self, A: TimeOperatorLike, *, cutoff: ArrayLike | None = None
    ) -> Operator | TimeOperator:
        """exp(iFt) A exp(-iFt): as an observable in the frame, it gives the lab's ⟨A⟩."""
        return self._transformed(as_time_operator(A, "A"), cutoff, is_hamiltonian=False)

    def _transformed(
        self, A: TimeOperator, cutoff: Numbers | None, *, is_hamiltonian: bool
    ) -> Operator | TimeOperator:
        """exp(iFt) A exp(-iFt), less the parts that oscillate faster than `cutoff`."""
        dims = common_dims(A, self._generators[0], "the operator and the frame")
        if cutoff is not None:
            cutoff = as_numbers(cutoff, "cutoff", real=True, ndim=0)
            if not is_traced(cutoff) and not cutoff >= 0:
                raise ValueError(f"`cutoff` must be at least 0, got {cutoff}")
        energies = _energies(A) if is_hamiltonian and cutoff is not None else None
        terms: list[Term] = []
        dropped: list[DroppedTerm] = []
        for signal, a in A._terms:
            # Half of a Hermitian term is transformed and mirrored, so that it stays Hermitian.
            mirrored = a.hermitian and not a._asserted and (signal is None or signal.is_real)
            for step, part in self._parts_by_change(a, dims, mirrored):
                omega = (step * self.omega).sum() if step.any() else None
                if omega is None and (signal is None or cutoff is None):
                    terms.append(Term(signal, part))
                    continue
                if cutoff is None:
                    in_frame = [Term(signal_product(signal, Phasor(1.0, omega)), part)]
                else:
                    detuning = 0.0 if energies is None else _detuning(part, energies)
                    found = _tones(signal, omega, cutoff, detuning)
                    in_frame = _kept(found, part)
                    dropped += _dropped(found, part, cutoff, mirrored and omega is not None)
                if mirrored:
                    if omega is None:
                        # This part is its own conjugate, so adding that would count it twice.
                        in_frame = [Term(term.signal, term.operator / 2) for term in in_frame]
                    in_frame = _with_conjugates(in_frame)
                terms += in_frame
        total = summed(terms or [Term(None, 0.0 * self._generators[0])])
        records = [self._transformed_record(record) for record in held_by(A)]
        if dropped:
            records.append(Dropped(tuple(dropped), is_hamiltonian))
        total = with_records(total, records)
        return simplest(screened(total) if is_hamiltonian else total)

    def _transformed_record(self, record: Dropped) -> Dropped:
        """The terms that an earlier approximation dropped, transformed to this frame."""
        terms = [
            DroppedTerm(envelope, frequency + (step * self.omega).sum(), part._kernel, cutoff)
            for envelope, frequency, kernel, cutoff in record.terms
            for step, part in self._parts_by_change(Operator(kernel), None, False)
        ]
        return Dropped(tuple(terms), record.is_hamiltonian)

    def _parts_by_change(
        self, a: Operator, dims: tuple[int, ...] | None, half: bool
    ) -> Iterator[tuple[np.ndarray, Operator]]:
        """Split `a` by how it changes the generators, and yield each change with its part.

        A change has the shape `(generators,)`. With `half`, `a` is Hermitian, and only one part of
        each conjugate pair is given.
        """
        kernel = a._kernel
        charges = self._charges.values
        if is_on_grid(kernel):
            waves, bands = self._parts_on_grid(kernel)
            yield np.zeros(charges.shape[1]), derived(waves, dims, half, tags=a._tags)
            if bands is None:
                return
            kernel = bands
        entries = kernel.entries()
        changes = charges[entries.rows] - charges[entries.columns]
        # Changes that differ by rounding alone are one change.
        grain = 2.0**-48 * np.maximum(np.abs(charges).max(0), np.finfo(float).tiny)
        labels, first, group = np.unique(
            np.rint(changes / grain), axis=0, return_index=True, return_inverse=True
        )
        for i, label in enumerate(labels):
            if half and label.any() and label[label != 0][0] < 0:
                continue
            own = entries.select(group.ravel() == i)
            # A dense matrix has zeros where a symmetry forbids a change. They need no carrier.
            if label.any() and not is_traced(own.values) and not np.any(own.values.join()):
                continue
            kernel = structure.from_entries(a.shape[0], own)
            part = derived(kernel, dims, half and not label.any(), tags=a._tags)
            yield changes[first[i]] * (label != 0), part

    def _parts_on_grid(self, kernel: Kernel) -> tuple[Kernel, Kernel | None]:
        """The part in the momenta, which the frame leaves alone, and the potential."""
        parts = parts_of(kernel)
        charges = self._charges.values
        if parts and parts.momentum:
            by_surface = charges.reshape(-1, parts.momentum.layout.points, charges.shape[1])
            if (by_surface == by_surface[:, :1]).all():
                return parts.momentum, parts.position
        raise ValueError(
            "on a grid, a frame needs generators that only tell the `surfaces` apart, and an "
            "operator that is a function of the momenta plus a potential"
        )

    def to_lab(
        self, states: NumbersLike | QutipObject, times: NumbersLike, *, density: bool = False
    ) -> Array:
        """Kets or columns of kets taken from the frame to the lab, at a time or with time first.

        With `density`, they are density matrices.
        """
        return self._rotate(states, times, -1j, density)

    def from_lab(
        self, states: NumbersLike | QutipObject, times: NumbersLike, *, density: bool = False
    ) -> Array:
        """The inverse of `to_lab`."""
        return self._rotate(states, times, 1j, density)

    def _rotate(self, states: Any, times: Any, sign: complex, density: bool) -> Array:
        """exp(`sign` · Ft) applied to kets, or to both sides of density matrices."""
        states = as_numbers(states.full().ravel() if is_qutip(states) else states, "states")
        times = as_numbers(times, "times", real=True)
        energies = (self._charges.values * self.omega[None]).sum(1)
        leading = (*times.shape, len(energies))
        if states.shape[: len(leading)] != leading or states.ndim > len(leading) + 1:
            raise ValueError(
                f"`states` must have shape {leading} or one axis more, got {states.shape}"
            )
        angles = times[..., None] * energies.reshape((1,) * times.ndim + (-1,))
        phases = namespace(angles).exp(sign * angles)
        phases = phases.reshape(leading + (1,) * (states.ndim - len(leading)))
        if density:
            if states.shape != (*leading, len(energies)):
                raise ValueError(f"`states` must be density matrices, got shape {states.shape}")
            phases = phases * phases.conj().mT
        return jnp.asarray(phases, complex_dtype()) * jnp.asarray(states, complex_dtype())


def _listed(generator: object) -> Sequence[object]:
    """A list of matrices as it is, and one matrix, which may be a list of rows, in a list."""
    if isinstance(generator, list | tuple) and all(
        len(getattr(g, "shape", ())) == 2 for g in generator
    ):
        return generator
    return [generator]


def _diagonal(generator: Operator) -> np.ndarray:
    """The diagonal of a generator, which must be concrete, real and diagonal."""
    if is_traced(generator):
        raise ValueError("`generator` must be concrete. Pass a traced frequency as `omega`")
    rows, columns, values = generator._kernel.entries()
    elements = np.asarray(values.join())
    if np.any(elements[rows != columns]) or np.any(elements.imag):
        raise ValueError("`generator` must be a real diagonal operator")
    return np.bincount(rows, elements.real, generator.shape[0])


def _energies(H: TimeOperator) -> np.ndarray | None:
    """The real diagonal of H's constant term, or None if that is absent, traced or on a grid."""
    constant = next((a._kernel for signal, a in H._terms if signal is None), None)
    if constant is None or namespace(constant) is not np or is_on_grid(constant):
        return None
    rows, columns, values = constant.entries()
    return np.bincount(rows, np.asarray(values.join()).real * (rows == columns), constant.size)


def _detuning(part: Operator, energies: np.ndarray) -> float:
    """The energy that the frame leaves between the lowest two levels that `part` couples."""
    rows, columns, _ = part._kernel.entries()
    if len(rows) == 0:
        return 0.0
    lowest = np.argmin(rows + columns)
    return float(energies[rows[lowest]] - energies[columns[lowest]])


def _tones(
    signal: Signal | None, omega: Numbers | None, cutoff: Numbers, detuning: float
) -> list[_Tone]:
    """The tones of signal · exp(i · omega · t), each marked as kept if it is within `cutoff`.

    A faster tone is kept too if the `detuning` of its levels brings it near resonance.
    """
    found = []
    for envelope, carrier in tones(signal or Constant(1.0)):
        frequency = carrier + (0.0 if omega is None else omega)
        slow = (abs(frequency) <= cutoff) | (abs(frequency + detuning) <= cutoff / 2)
        found.append(_Tone(envelope, frequency, slow))
    return found


def _kept(found: list[_Tone], part: Operator) -> list[Term]:
    """The term of `part` under the sum of the kept tones. A traced choice becomes a 0/1 weight."""
    kept: list[Signal] = []
    for envelope, frequency, slow in found:
        if is_traced(slow):
            kept.append(envelope * Phasor(jnp.where(slow, 1.0, 0), jnp.where(slow, frequency, 0)))
        elif slow:
            kept.append(envelope * Phasor(1.0, frequency) if frequency else envelope)
    return [Term(functools.reduce(operator.add, kept), part)] if kept else []


def _dropped(
    found: list[_Tone], part: Operator, cutoff: Numbers, mirrored: bool
) -> list[DroppedTerm]:
    """The records of the tones that are not kept, and if `mirrored` of their conjugates."""
    terms = []
    # A solver would take an infinity for a bad parameter.
    cutoff = namespace(cutoff).minimum(cutoff, 1e30)
    for envelope, frequency, slow in found:
        if is_traced(slow):
            envelope = envelope * jnp.where(slow, 0, 1.0)
        elif slow:
            continue
        terms.append(DroppedTerm(envelope, as_numbers(frequency, "omega"), part._kernel, cutoff))
    return terms + [term.dag() for term in terms if mirrored]


def _with_conjugates(terms: list[Term]) -> list[Term]:
    """The terms of Σ terms + h.c."""
    if not terms:
        return []
    return list(as_time_operator(plus_hc(TimeOperator(tuple(terms))), "A")._terms)
