"""The Schrödinger equation, stated for the native engine."""

import numpy as np

from .._arrays import Numbers
from ..engines.action import scaled
from ..engines.problem import Drive, Measurement, NotNative, Problem, Solution, Space, real_signals
from ..methods.taylor import LARGEST_SQUARED
from ..operators.driven import TimeOperator
from ..operators.fourier import is_on_grid
from ..solvers.arguments import Observables, Options, terms_status
from ..solvers.dispatch import (
    SHARE_OF_TOL,
    SHARE_WITH_GAIN,
    Solved,
    Stated,
    action,
    gauges_of,
    solved,
)
from ..solvers.truncation import watch_during
from ..watch.readings import Watch
from .backward import forward

# A constant H of moderate size is solved all but exactly, which takes only a few more terms.
_SHARE_WHEN_CHEAP = 1e-5


def state_kets(
    H: TimeOperator, _: object, psi0: Numbers | None, observables: Observables, options: Options
) -> Stated:
    """Without `psi0`, the columns are those of the identity."""
    n = H.shape[0]
    if is_on_grid(H, observables):
        raise NotNative("it lacks grids")
    H, options = forward(H, options)
    initial = np.eye(n) if psi0 is None else psi0
    space = Space(n, initial.size // n)
    drives = [
        Drive(part, scaled(-1j * factor, own))
        for signal, operator in H._terms
        for own in [action(operator._kernel)]
        for part, factor in real_signals(signal)
    ]
    measurements = [
        Measurement(action(a._kernel), a.hermitian, name in observables.overlaps)
        for name, observable in zip(observables.names, observables.operators, strict=True)
        for _, a in observable._terms
    ]

    def column_weights(watch: Watch) -> np.ndarray:
        """A whole basis fills a ladder from the start, so only its lowest levels count."""
        if space.columns != n:
            return np.ones(space.columns)
        return np.isin(np.arange(n), watch.low_levels(n)).astype(float)

    is_steady = all(signal is None or signal.is_piecewise_constant for signal, _ in H._terms)
    share = SHARE_OF_TOL if H._contracts else SHARE_WITH_GAIN
    method = "Taylor"
    if is_steady:
        is_large = n > LARGEST_SQUARED
        method = "Chebyshev" if is_large and H.hermitian else "Exponential"
        share = share if is_large else _SHARE_WHEN_CHEAP
    watch = watch_during(options.times, H)
    problem = Problem(
        space=space,
        drives=drives,
        contracts=H._contracts,
        initial=initial,
        times=options.times,
        tol=options.tol,
        share_of_tol=share,
        max_steps=options.max_steps,
        initial_error=options.initial_rounding,
        status=terms_status(H._terms, observables.terms, finite=False),
        measurements=measurements,
        gauges=gauges_of(watch, column_weights),
        save_states=options.save_states,
        is_unitary=H.hermitian,
    )
    return Stated(problem, watch, method, H._dims, "kets")


def finish_kets(
    solution: Solution,
    H: TimeOperator,
    _: object,
    psi0: Numbers | None,
    observables: Observables,
    options: Options,
) -> Solved:
    is_one_ket = psi0 is not None and psi0.ndim == 1

    def shaped(x: Numbers) -> Numbers:
        return x.reshape(x.shape[:-1]) if is_one_ket else x

    expect = observables.combine(solution.measured, options.times)
    return solved(solution, shaped, {name: shaped(x) for name, x in expect.items()}, {})
