"""A shortcut for a constant equation that could have gain, but as a rule has none.

Where gain is possible, the engines sum every series to the last digit, for the state and for a
stand-in for its error. That is several times slower. But if the generator is constant, an error
made at any time grows by at most G = max ‖Φ(t)‖, for the propagator Φ. Now ‖Φ‖ ≤ ‖Φ‖_F, and for a
random matrix x of norm one the mean of ‖Φx‖² is ‖Φ‖_F² / n². So if a rough solve shows that x never
grows, G is at most about n. The state is then solved as if there were no gain, to tol/G, and its
error is multiplied by G.
"""

from collections.abc import Callable

import numpy as np

from .._arrays import is_traced
from .._precision import is_double
from .._staging import is_staging
from ..engines.xla.problem import replace
from ..equations.densities import Start
from ..equations.lindblad import densities_of
from ..errors import has_failed
from ..solvers.arguments import Observables, Options
from ..solvers.result import Result
from .dissipators import RedfieldModel
from .markov_results import on_host

# Fewer levels are solved at once in any case, by the exponential of the whole tensor.
_FEWEST_LEVELS = 16
_ROUGH_TOL, _LOOKS = 1e-2, 9
# For an x that has little of the matrix which grows most, and for a peak between two looks.
_SAFETY = 10
# Below this the solve would spend its `tol` on rounding.
_LEAST_TOL = 1e-12


def solve_with_mild_gain(
    build: Callable[..., RedfieldModel], start: Start, observables: Observables, options: Options
) -> Result:
    """`densities_of` what `build` gives, by the shortcut if a plain call meets `tol` with it."""
    model = build()
    n, times = model.size, options.times
    is_plain = not is_traced((model, start, observables, options)) and not is_staging()
    suits = n >= _FEWEST_LEVELS and not model.signals and options.method is None and is_double()
    if is_plain and suits and options.tol > _SAFETY * n * _LEAST_TOL:
        unguarded = build(may_have_gain=False)
        x = np.random.default_rng(0).normal(size=(n, n))
        probe = Start(((x + x.T) + 1j * (x - x.T)) / (2 * np.linalg.norm(x)), True)
        looks, tol = np.linspace(times[0], times[-1], _LOOKS), np.asarray(_ROUGH_TOL)
        rough = replace(options, times=looks, tol=tol, save_states=True, initial_rounding=None)
        states = np.asarray(densities_of(unguarded, probe, Observables(), rough).states)
        norms = np.linalg.norm(states, axis=(1, 2))
        # Any sign of growth, or a NaN, leaves the solve to the engines' own care.
        if norms.max() <= 1 + _ROUGH_TOL:
            gain = _SAFETY * n
            tight = replace(options, tol=np.asarray(options.tol / gain))
            result = on_host(densities_of(unguarded, start, observables, tight))
            if not has_failed(result.status) and gain * result.error <= options.tol:
                return replace(result, error=gain * result.error, tol=options.tol)
    return densities_of(model, start, observables, options)
