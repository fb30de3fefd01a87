"""Atoms with a ground level 0 and a Rydberg level 1, coupled by van der Waals forces."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_traced, namespace, numpy_rules
from .._pytree import Pytree
from .._reprs import call
from .._staging import as_working
from ..operators.constant import Operator
from ..operators.driven import TimeOperator, plus_hc
from ..operators.inputs import NumbersLike
from ..operators.library import create, number
from ..operators.tensor import embed
from ..signals import Signal
from .circuit import as_parameter

# A number or a signal for all atoms, or one for each.
ForAtoms: TypeAlias = ArrayLike | Signal | Sequence[ArrayLike | Signal]


class RydbergArray(Pytree):
    """What `rydberg` returns."""

    H: Operator | TimeOperator
    """The Hamiltonian, with a factor of two levels for each atom."""
    n: tuple[Operator, ...]
    """For each atom, the projector on its Rydberg level."""
    interactions: Array
    """The `(atoms, atoms)` energies C₆/r⁶, with zeros on the diagonal."""

    def __repr__(self) -> str:
        return call("RydbergArray", atoms=len(self.n))


@numpy_rules()
def rydberg(
    positions: NumbersLike, C6: ArrayLike, *, rabi: ForAtoms = 0.0, detuning: ForAtoms = 0.0
) -> RydbergArray:
    """H = Σᵢ (Ωᵢ/2 |1⟩⟨0|ᵢ + h.c. - Δᵢ nᵢ) + Σ C₆/rᵢⱼ⁶ nᵢnⱼ, with each pair counted once.

    Args:
        positions: `(atoms,)` along a line, or `(atoms, d)` in up to three dimensions.
        C6: The van der Waals coefficient, in the units of the energies and the positions.
        rabi: Ω, which may be complex: a number or a signal, or a list with one for each atom.
        detuning: Δ, which is real, and is given likewise.

    Returns:
        A `RydbergArray`, whose `H` has the dims `(2,) * atoms`. Level 1 is the Rydberg state.

    Examples:
        >>> pair = qd.models.rydberg([0.0, 2.0], 640.0, rabi=1.0)
        >>> print(pair.H[(1, 1), (1, 1)])
        (10+0j)
    """
    points = as_numbers(positions, "positions", real=True)
    if (
        points.ndim not in (1, 2)
        or not len(points)
        or points.shape[1:] not in ((), (1,), (2,), (3,))
    ):
        raise ValueError(
            f"`positions` must have shape (atoms,) or (atoms, d ≤ 3), got {points.shape}"
        )
    atoms = len(points)
    points, others = points.reshape(atoms, -1), ~np.eye(atoms, dtype=bool)
    squares = ((points[:, None] - points) ** 2).sum(-1)
    if not is_traced(squares) and not (apart := (squares > 0) & (squares < np.inf) | ~others).all():
        i, j = np.argwhere(~apart)[0]
        raise ValueError(f"atoms {i} and {j} must be at different, finite `positions`")
    interactions = (
        as_parameter(C6, "C6") * others / namespace(squares).where(others, squares, 1) ** 3
    )

    n = tuple(embed(number(2), i, (2,) * atoms) for i in range(atoms))
    raising = [embed(create(2), i, (2,) * atoms) for i in range(atoms)]
    terms = [interactions[i, j] * (n[i] @ n[j]) for i, j in itertools.combinations(range(atoms), 2)]
    terms += [plus_hc(term / 2) for term in _for_atoms(rabi, "rabi", raising, real=False)]
    terms += [-term for term in _for_atoms(detuning, "detuning", n, real=True)]
    H = functools.reduce(operator.add, terms) if terms else 0.0 * n[0]
    return RydbergArray(H, n, as_working(interactions))


def _for_atoms(
    given: Numbers, name: str, operators: Sequence[Operator], *, real: bool
) -> list[Numbers]:
    """Each coefficient times its atom's operator, without those that are known to vanish."""
    if isinstance(given, list | tuple) or (not isinstance(given, Signal) and np.ndim(given) > 0):
        if len(given) != len(operators):
            raise ValueError(
                f"`{name}` must have one entry for each of the {len(operators)} atoms, got "
                f"{len(given)}"
            )
        pairs = list(zip(given, operators, strict=True))
    else:
        pairs = [(given, functools.reduce(operator.add, operators))]
    terms = []
    for factor, a in pairs:
        if not isinstance(factor, Signal):
            factor = as_numbers(factor, name, real=real, ndim=0)
        elif real and not factor.is_real:
            raise ValueError(f"`{name}` must be real, got a complex signal")
        if isinstance(factor, Signal) or is_traced(factor) or factor != 0:
            terms.append(factor * a)
    return terms
