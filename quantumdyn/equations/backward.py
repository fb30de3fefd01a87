"""Times that run backward. With s = -t, a closed system moves under -H(-s), and s rises."""

import dataclasses

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from ..engines.xla.problem import replace
from ..operators.constant import Operator
from ..operators.driven import Term, TimeOperator
from ..signals.mirrored import Mirrored
from ..solvers.arguments import Options
from .dissipation import Model


def with_direction(options: Options, H: TimeOperator, period: object) -> Options:
    """The options of a closed system, whose times may fall unless it has a `period`."""
    direction = _direction_of(H, options.times)
    if period is not None and direction is not None and not is_traced(direction):
        raise ValueError("with a `period`, `times` must rise. Take the adjoint of a propagator")
    return replace(options, direction=direction) if period is None else options


def _direction_of(H: TimeOperator, times: Numbers) -> Numbers | None:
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


def forward_model(model: Model, options: Options) -> tuple[Model, Options]:
    """The same for a master equation, which has a direction only if it has no jumps."""
    if options.direction is None:
        return model, options
    H, options = forward(model.hamiltonian, options)
    return Model(H, ()), options
