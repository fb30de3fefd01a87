"""Times that run backward. With s = -t, the ket follows dψ/ds = -i(-H(-s))ψ, and s rises."""

import dataclasses

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from ..engines.xla.problem import replace
from ..operators.constant import Operator
from ..operators.driven import Term, TimeOperator
from ..signals.mirrored import Mirrored
from ..solvers.arguments import Options


def direction_of(H: TimeOperator, times: Numbers) -> Numbers | None:
    """-1 for falling times. Traced ones get 1 or -1, and None stands for times known to rise.

    An absorber would turn into gain, so under one the times must rise.
    """
    if (H._contracts and not H.hermitian) or len(times) < 2:
        return None
    falls = without_derivatives(times[-1] < times[0])
    if not is_traced(falls) and not falls:
        return None
    return namespace(falls).where(falls, -1.0, 1.0).astype(times.dtype)


def forward(H: TimeOperator, options: Options) -> tuple[TimeOperator, Options]:
    """The Hamiltonian and the options of the same motion in a time that rises."""
    if (sign := options.direction) is None:
        return H, options

    def mirrored(signal: Numbers, a: Operator) -> Term:
        # A `cutoff` is checked on the original, so its records stay behind.
        bare = Operator(**{f.name: getattr(a, f.name) for f in dataclasses.fields(Operator)})
        return Term(signal and Mirrored((signal,), sign), sign * bare)

    terms = tuple(mirrored(*term) for term in H._terms)
    return TimeOperator(terms), replace(options, times=sign * options.times, direction=None)
