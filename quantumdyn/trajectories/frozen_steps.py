"""The error of diffusive steps that are far too long, which halving them does not show.

A current that is constant over a step has none of the noise that is faster than the step. So what
is emitted at a higher frequency is never lost, and a measurement that ends within a step freezes
the motion. Steps twice as long fail in the same way, and agree. Both rates are therefore estimated
from commutators, on a few of the states that the trajectories reached.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from .._arrays import Numbers, namespace, without_derivatives
from ..operators.driven import TimeOperator
from ..operators.fourier import is_on_grid
from ..operators.kernel import Kernel
from ..operators.on_host import applied
from ..signals.tones import tones

# Up to these phases and decays in one step, the comparison with double steps sees the error.
_MOST_TURN, _MOST_DEPHASING = 4.0, 2.0
# A commutator below this share of its two products is only their rounding.
_LEAST_COMMUTATOR = 1e-4
_MOST_LEVELS_ON_THE_HOST, _FINAL_STATES = 1 << 14, 4

_Map = Callable[[Numbers], Numbers]


def error_of_frozen_steps(
    H: TimeOperator, measured: Sequence[TimeOperator], probes: Numbers, step: Numbers, span: Numbers
) -> Numbers:
    """About the population that goes astray in the time `span`, or zero if no step is so long."""
    H, measured, probes, step, span = without_derivatives((H, measured, probes, step, span))
    # The step is the unit of time, so that no square overflows in single precision.
    xp, errors, count = namespace(probes), [0 * step], span / step
    hamiltonians = [(signal, _as_map(a._kernel, step, probes)) for signal, a in H._terms]

    def squares(y: Numbers) -> Numbers:
        return (y.real**2 + y.imag**2).sum(0).mean()

    for signal, operator in (term for L in measured for term in L._terms):
        L = _as_map(operator._kernel, step**0.5, probes)
        emitted, turned = L(probes), 0 * probes
        for pulse, term in hamiltonians:
            product = term(emitted)
            first = product - L(term(probes))
            turned = turned + first if pulse is None else turned
            if signal is not None:
                continue
            # The rate Γ at which L dephases what this term couples. Motion goes on at 4V²/Γ.
            second = term(L(emitted)) - L(product) - L(first)
            couples = squares(first) > _LEAST_COMMUTATOR**2 * squares(product)
            rate = xp.where(couples, squares(second) / squares(first), 0)
            lost = 4 * count * squares(first) / rate**2 if pulse is None else 1
            errors.append(xp.where(rate > _MOST_DEPHASING, lost, 0))
        # A local oscillator may undo the turning. That in a user's function is not known.
        if signal is None or not signal.is_opaque:
            for omega in [0.0] if signal is None else [tone.omega for tone in tones(signal)]:
                turn = squares(turned + omega * step * emitted)
                is_fast = turn > _MOST_TURN**2 * squares(emitted)
                errors.append(
                    xp.where(is_fast, count * squares(emitted) if signal is None else 1, 0)
                )
    return xp.minimum(functools.reduce(xp.maximum, errors), 1).astype(step.dtype)


def probes_of(start: Numbers, finals: Numbers) -> Numbers:
    """Kets of norm one as columns, from the start and from trajectories' final states."""
    xp, finals = namespace(start, finals), finals[:_FINAL_STATES]
    if finals.ndim == 3:
        n = finals.shape[-1]
        packed, phases = start.reshape(n, n), np.exp(1j * np.arange(n) ** 2).astype(finals.dtype)
        start = (0.5 + 0.5j) * packed + (0.5 - 0.5j) * packed.T
        start, finals = (start * phases[None]).sum(-1), (finals * phases[None, None]).sum(-1)
    kets = xp.concatenate([start.reshape(-1, 1).astype(finals.dtype), finals.T], 1)
    return kets / xp.linalg.norm(kets, axis=0, keepdims=True)


def _as_map(kernel: Kernel, factor: Numbers, like: Numbers) -> _Map:
    """The action of factor · kernel, which compiles nothing if the states are on the host."""
    xp = namespace(like)
    if xp is not np or kernel.size > _MOST_LEVELS_ON_THE_HOST or is_on_grid(kernel):
        return lambda y: factor.astype(y.dtype) * xp.asarray(applied(kernel, y))
    rows, columns, values = kernel.entries()
    matrix = sparse.coo_array((factor * values.join(), (rows, columns)), (kernel.size,) * 2)
    return matrix.__matmul__
