"""What a wave packet's motion adds to the check of a rotating-wave approximation.

On a grid, the search for resonances takes the points for levels and knows only the potential. But
the packet moves. It may cross a resonance between two save times, and a dropped term may be in
tune with the motion itself, as a force at the frequency of a trap is.

States are complex arrays `(levels, columns)`, whose columns count as parts of one vector.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from ...operators.carriers import Role, Table
from ...operators.constant import Operator
from ...operators.couplings import entries_of
from ...operators.kernel import Kernel, scatter
from ...operators.resonances import MATTERS

# A packet's energies lie below their mean plus this many standard deviations, but for about 1e-3.
_DEVIATIONS = 3


def within_reach(table: Table, states: Sequence[Array], occupied: Array) -> Array:
    """`occupied`, with every point that the energy of one of the states allows classically."""
    potential = jnp.zeros(table.size, occupied.dtype)
    for kernel in _constant_kernels(table):
        if (entries := entries_of(kernel)) is not None:
            levels, _, values = entries.select(entries.rows == entries.columns)
            potential += scatter((table.size,), levels, values).join().real
    energies = [_mean_and_spread(psi, _constant_part(table)(psi)) for psi in states]
    highest = jnp.stack([mean.real + _DEVIATIONS * spread for mean, spread in energies]).max()
    # They count for less than the fullest points, from which the search starts.
    return jnp.maximum(occupied, jnp.where(potential <= highest, occupied.max() / 2, 0))


def drives_the_motion(table: Table, states: Sequence[Array]) -> Array:
    """Whether a dropped term V exp(iνt) turns nearly as slowly as the motion makes V change.

    V changes at a root-mean-square frequency of about Δ[H, V] / ΔV, where Δ is the spread in a
    state. For the position in a harmonic trap that is the trap's frequency.
    """
    H, fails = _constant_part(table), jnp.bool_(False)
    for number, (role, kernel) in enumerate(zip(table.roles, table.kernels, strict=True)):
        if role is not Role.DROPPED:
            continue
        V, own = Operator(kernel), table.tones_of(number)
        tones, cutoffs = table.tones.at(own), table.cutoffs[own]
        area = abs(table.constants[own]) * tones.peak * (tones.stop - tones.start)
        for psi in states:
            coupled = V @ psi
            size = _mean_and_spread(psi, coupled)[1]
            change = _mean_and_spread(psi, H(coupled) - V @ H(psi))[1]
            is_near = change > size * (abs(tones.frequency) - cutoffs / 2)
            fails |= (is_near & (area * size > MATTERS)).any()
    return fails


def _constant_kernels(table: Table) -> list[Kernel]:
    pairs = zip(table.roles, table.kernels, strict=True)
    return [kernel for role, kernel in pairs if role is Role.CONSTANT]


def _constant_part(table: Table) -> Callable[[Array], Array]:
    """The action of the terms of H that have no signal."""
    return lambda psi: sum((Operator(k) @ psi for k in _constant_kernels(table)), 0 * psi)


def _mean_and_spread(psi: Array, acted: Array) -> tuple[Array, Array]:
    """Those of an operator A, from ψ and Aψ. Both are zero for a state of zero."""
    norm = jnp.linalg.norm(psi)
    unit, acted = (x / jnp.where(norm > 0, norm, 1) for x in (psi, acted))
    mean = jnp.vdot(unit, acted)
    return mean, jnp.linalg.norm(acted - mean * unit)
