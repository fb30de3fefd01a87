"""A constant master equation, checked, and where its linear equations are to be solved."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, is_traced
from .._staging import is_staging
from ..devices.resources import require_memory
from ..engines.choice import Engine, may_use_the_host
from ..engines.hosted import in_a_short_sweep, in_double
from ..equations.densities import Start, as_start
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..equations.generators import as_generator, as_model
from ..operators.fourier import is_on_grid
from ..operators.jumps import Rates
from ..operators.liouvillians import GeneratorLike, JumpsLike
from ..operators.validity import screened
from ..solvers.arguments import as_hermitian, as_tol, terms_status
from ..solvers.calling import compiled, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.result import Outcome
from ..solvers.truncation import Watch, watch_for
from .iterative import restart_length
from .limit_derivatives import Parameters
from .liouvillian import Liouvillian, Plan

_Outcome = TypeVar("_Outcome", bound=Outcome)

# Up to this many levels, a compiled program factorises the whole matrix sooner than it calls back.
_LARGEST_COMPILED = 16


class Stationary(eqx.Module):
    """A constant master equation, and how to find where it ends."""

    model: Model | GeneralModel
    start: Start | None
    parameters: Parameters | None  # with a start
    tol: Numbers
    plan: Plan = eqx.field(static=True)

    def liouvillian(self) -> Liouvillian:
        return Liouvillian.of(self.model, self.plan)

    @property
    def is_quick_in_a_dry_run(self) -> bool:
        """SciPy's solves are only recorded there, but XLA's are made."""
        is_by_scipy = self.plan.calls_back and not is_on_grid(self.model)
        return is_by_scipy or self.model.size <= _LARGEST_COMPILED

    def status(self) -> Numbers:
        """What is wrong with the model, if anything."""
        model = self.model
        return model.status() if isinstance(model, Model) else terms_status(model.generator._terms)

    def watch(self) -> Watch | None:
        model = self.model
        return (
            watch_for(model.hamiltonian, model.jumps) if isinstance(model, Model) else model.watch()
        )

    def labels(self, liouvillian: Liouvillian) -> tuple[Engine, str]:
        """The engine and the method, for `stats`. A callback chooses its method as it runs."""
        if self.plan.calls_back and self.plan.direct is None and not liouvillian.on_host:
            return "host", "Automatic"
        is_by_scipy = liouvillian.on_host or self.plan.calls_back
        return "host" if is_by_scipy else "xla", "LU" if liouvillian.factorises else "GMRES"


def as_constant_model(
    H: GeneratorLike, jumps: JumpsLike, rates: Rates | None, solver: str
) -> Model | GeneralModel:
    generator = as_generator(H, jumps, rates)
    if isinstance(generator, tuple):
        generator = screened(as_hermitian(generator[0], solver)), generator[1]
    model = as_model(generator)
    if model.signals:
        raise ValueError(
            f"`H`, `jumps` and `rates` must be constant for `{solver}`, got a signal. Remove a "
            "carrier with `qd.RotatingFrame` and take `H(0)`, pass the `period` of a drive to "
            "`qd.steadystate`, or evolve from a given `rho0` with `qd.mesolve` or `qd.correlation`"
        )
    return model


def as_direct(direct: bool | None) -> bool | None:
    if direct is not None and not isinstance(direct, bool | np.bool_):
        raise ValueError(f"`direct` must be True, False or None, got {direct!r}")
    return None if direct is None else bool(direct)


def as_stationary(
    model: Model | GeneralModel,
    rho0: ArrayLike | None,
    tol: ArrayLike | None,
    direct: bool | None,
    largest: int,
) -> Stationary:
    """XLA factorises the whole matrix of up to `largest` levels, unless `direct` says otherwise."""
    n, direct = model.size, as_direct(direct)
    is_dense = n <= largest if direct is None else direct
    # A limit takes dozens of solves with the same matrix.
    is_compiled = n <= (_LARGEST_COMPILED if rho0 is None or not is_dense else largest)
    if rho0 is None and in_a_short_sweep.value:
        is_compiled = False  # SciPy is done with so few points before XLA has compiled.
    plan = Plan(direct, is_dense, calls_back=may_use_the_host() and not is_compiled)
    if is_dense and not plan.calls_back:
        require_memory({f"the Lindbladian of {n} levels. Pass `direct=False`": 6 * n**4})
    else:
        require_memory({f"density matrices of {n} levels": (restart_length(n) + 30) * n**2})
    if rho0 is None:
        return Stationary(model, None, None, as_tol(tol), plan)
    if not isinstance(model, Model):
        raise ValueError(
            "with `rho0` the superoperator must be in Lindblad form, whose jumps tell a conserved "
            "quantity from a slow leak. Pass `H` and `jumps`, or evolve with `qd.mesolve`"
        )
    start = as_start(rho0, model.hamiltonian, hermitian=True)
    return Stationary(model, start, Parameters.of(model), as_tol(tol), plan)


def solver(f: Callable[..., _Outcome]) -> Callable[..., _Outcome]:
    """`f(problem, ...)` as a public solver calls it: in NumPy if it can be, and else compiled."""
    as_a_program = compiled(f)

    def in_numpy(problem: Stationary, *others: object) -> _Outcome:
        with np.errstate(all="ignore"):
            return as_arrays(f(*jax.tree.map(in_double, (problem, *others))))

    def run(problem: Stationary, *others: object) -> _Outcome:
        is_plain = not is_traced((problem, others)) and not is_staging() and may_use_the_host()
        suits_numpy = problem.start is None and not is_on_grid(problem.model, others)
        return run_compiled(
            in_numpy if is_plain and suits_numpy else as_a_program, problem, *others
        )

    return run
