"""One run of one hierarchy, on either engine.

The hierarchy is stated as having no gain. That spares the engines from following each element to
rounding, which takes several times the work. It does not strictly hold: like a Lindblad equation
it may raise the norm, and one that is cut too early may be unstable. So the steps get a small share
of `tol`, and what they leave shows in the difference between two runs, whose steps differ.
"""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import Numbers, fresh, is_traced, namespace, numpy_rules
from ..._precision import complex_dtype
from ..._pytree import Pytree
from ..._staging import is_staging
from ...engines.action import Factor, Term
from ...engines.choice import Engine
from ...engines.problem import Measurement, Solution
from ...engines.xla.primitive import solve
from ...engines.xla.problem import Observable, replace
from ...equations.native_kets import state_kets
from ...linalg import planes
from ...linalg.split import Split
from ...operators import structure
from ...operators.driven import TimeOperator
from ...operators.kernel import Entries
from ...solvers.arguments import Observables, Options, terms_status
from ...solvers.calling import compiled, fetched
from ...solvers.choice import general_method
from ...solvers.dispatch import SHARE_OF_TOL, Solved, Solver, Stated, solved
from ...solvers.marks import covered
from ...solvers.prepare import prepare, schrodinger_equation
from ...solvers.result import Result, new_result
from .equation import Layout, System, Truncation, generator, unscaled

# Up to this many elements at all times together, the whole stack is saved. That is quicker than to
# measure each element of ρ.
_SAVED_WHOLE = 1 << 18
# XLA compiles each measurement, so with more elements of ρ it saves the stack in any case.
_MOST_MEASURED_ON_XLA = 100


class Run(Pytree):
    """What a hierarchy gives, at every time that it was looked at."""

    states: Numbers  # `(times, n, n)`
    stack: Numbers | None  # `(times, operators, n, n)`, if it was asked for
    error: Numbers  # that of the steps alone
    status: Numbers
    counts: dict[str, Numbers]
    engine: Engine = eqx.field(static=True)
    method: str = eqx.field(static=True)


def evolve(system: System, truncation: Truncation, rho0: Numbers, options: Options) -> Run:
    """From ρ0 and baths in equilibrium. `options.save_states` asks for the whole stack."""
    arguments = system, truncation, rho0, options
    if is_traced(arguments) or is_staging():
        return _traced(*fresh(arguments))
    return _evolve(*arguments)


@numpy_rules()
def _evolve(system: System, truncation: Truncation, rho0: Numbers, options: Options) -> Run:
    n, count = len(rho0), len(truncation.hierarchy)
    is_whole = options.save_states or n**2 * count * len(options.times) <= _SAVED_WHOLE
    layout = Layout(n, count)
    arguments = generator(system, truncation), layout.start(rho0), layout
    result = fetched(_STACKS(*arguments, replace(options, save_states=is_whole)))
    stack = layout.stacks(result.states) if is_whole else result.expect["rho"].reshape(-1, 1, n, n)
    saved = unscaled(stack, truncation) if options.save_states else None
    counts = {name: result._counts[name] for name in ("steps", "rejected")}
    report = result.error, result.status, counts, result._engine, result._method
    return Run(stack[:, 0].copy(), saved, *report)


# A sweep must not take the status of one run for that of the whole solve.
_traced = covered(_evolve)


def _state(generator: TimeOperator, initial: Numbers, layout: Layout, options: Options) -> Stated:
    stated = state_kets(generator, None, initial, Observables(), options)
    measurements = [] if options.save_states else _elements_plus_trace(layout)
    problem = stated.problem._replace(
        contracts=True, share_of_tol=SHARE_OF_TOL, measurements=measurements
    )
    return stated._replace(problem=problem, method="Taylor")


def _elements_plus_trace(layout: Layout) -> list[Measurement]:
    """Each ρ_ij + tr ρ. An element alone may be faint, which the engine resolves at a cost."""
    size, of_rho = math.prod(layout.shape), layout.of_rho

    def of(place: int) -> Measurement:
        places = np.r_[place, of_rho.diagonal()]
        entries = Entries(places, places, Split(np.ones(len(places))))
        return Measurement([Term((), (Factor(1, size, entries),))], False, True)

    return [of(place) for place in of_rho.ravel()]


def _finish(
    solution: Solution, _: TimeOperator, initial: Numbers, layout: Layout, options: Options
) -> Solved:
    expect: dict[object, Numbers] = {}
    if not options.save_states:
        n = layout.levels
        sums = namespace(solution.measured).concatenate(solution.measured, axis=1)
        expect["rho"] = sums - sums[:, :: n + 1].sum(1, keepdims=True) / (n + 1)
    return solved(solution, lambda x: x.reshape(x.shape[:-1]), expect, {})


class _Element(Observable):
    """One element of the state."""

    place: int = eqx.field(static=True)

    def measure(self, y: Array) -> Array:
        return y[self.place]


def _for_xla(
    generator: TimeOperator, initial: Numbers, layout: Layout, options: Options
) -> tuple[TimeOperator, Numbers, Layout, Options]:
    method = general_method(s for s, _ in generator._terms)
    return generator, initial, layout, options.or_method(method)


@compiled
def _on_xla(generator: TimeOperator, initial: Numbers, layout: Layout, options: Options) -> Result:
    equation = schrodinger_equation(generator, terms_status(generator._terms), centred=False)
    y = planes.from_complex(jnp.asarray(initial, complex_dtype()).reshape(-1, 1))
    of_rho = layout.of_rho.ravel()
    is_whole = options.save_states or len(of_rho) > _MOST_MEASURED_ON_XLA
    places = [] if is_whole else of_rho.tolist()
    measured = [_Element(structure.identity(initial.size), False, place) for place in places]
    own = replace(options, save_states=is_whole)
    values, report = solve(prepare(equation._replace(contracting=True), y, measured, own))
    final = planes.to_complex(values.final)[..., 0]
    if values.states is None:
        states, rho = None, jnp.concatenate([planes.to_complex(x) for x in values.expect], axis=1)
    else:
        states = planes.to_complex(values.states)[..., 0]
        rho = states[:, of_rho]
    saved = (states, final, {}) if options.save_states else (None, final, {"rho": rho})
    return new_result(options, *saved, report, None)


_STACKS = Solver(_state, _finish, _for_xla, _on_xla)
