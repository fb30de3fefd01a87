"""The steady state of a hierarchy, by a sparse LU factorisation on the host.

The equations G x = 0 keep tr ρ, so one of them is redundant. Adding tr ρ to that of ρ₀₀ gives a
regular system, (G + s·e₀ trᵀ) x = s·e₀, unless the state is not unique. Its derivatives are those
of a linear solve, and the truncations are chosen and checked as they are for a motion.
"""

import functools
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..._arrays import (
    Numbers,
    as_flag,
    fresh,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from ..._precision import complex_dtype, real_dtype, roundoff
from ...baths.couplings import CouplingsLike, as_couplings
from ...baths.expansion import on_host
from ...errors import BadValueError, Status, has_failed
from ...measures.arguments import Held
from ...operators.driven import TimeOperatorLike, as_time_operator
from ...operators.jumps import Rates, as_jumps
from ...solvers.arguments import as_hermitian
from ...solvers.calling import run_compiled
from ...solvers.dispatch import summarised
from ...solvers.foreign import public_solver
from ...solvers.marks import marked
from ...solvers.result import Outcome
from ...solvers.truncation import Watch
from . import outcomes
from .equation import Layout, System, Truncation, generator, unscaled
from .levels import MARGIN, Levels
from .motion import Run
from .outcomes import Auxiliaries, Exponents, Model
from .scales import relaxation_time, scales_in
from .search import Limits, checked, default_choice, search

# By default a search stops at a stack of this many elements, whose factors take seconds.
_MOST_ELEMENTS = 20_000
# The condition number beyond which the slowest decay is lost in the rounding of double precision.
_SINGULAR = 1e13


class HierarchySteadyState(Outcome):
    """The steady state of a system with baths. Its `stats` are those of a `HierarchyResult`.

    Attributes:
        state: The `(n, n)` density matrix.
        auxiliaries: The auxiliary operators, or None without `save_auxiliaries`.
        error: An estimate of the state's Frobenius error, from both truncations and rounding.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: Array
    auxiliaries: Auxiliaries | None
    error: Array
    status: Array
    tol: Array
    _counts: dict[str, Array]
    _was_searched: bool = eqx.field(static=True)

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return {**self._counts, **super()._numbers}

    @property
    def _cure(self) -> str:
        rounding = "Rounding competes with the slowest decay: use a larger `tol`"
        return outcomes.cure(self._counts, self.error, self._was_searched) or rounding

    def _failure(self, status: Status, where: str) -> Exception:
        if status != Status.NOT_UNIQUE:
            return outcomes.hierarchy_failure(status, where)
        cause = "the steady state is not unique, as when every coupling operator commutes with H"
        return BadValueError(f"{where}{cause}. Evolve with `qd.heomsolve` instead.", status)

    def _held(self, name: str) -> Held:
        return Held(self.state, self.status.ndim, True, self._dims)

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


@public_solver(needs_hermitian=True, samples_at=None)
def heom_steadystate(
    H: TimeOperatorLike,
    couplings: CouplingsLike,
    *,
    jumps: Sequence[TimeOperatorLike] = (),
    rates: Rates | None = None,
    tol: ArrayLike | None = None,
    depth: int | None = None,
    exponents: Exponents = None,
    save_auxiliaries: bool = False,
    max_auxiliaries: int | None = None,
) -> HierarchySteadyState:
    """The state in which the equations of `heomsolve` come to rest, for a constant model.

    With one bath it is the Gibbs state of the system and the bath together, traced over the bath.
    The arguments are those of `heomsolve`. By default `max_auxiliaries` allows 20,000 elements.

    Returns:
        A `HierarchySteadyState`, whose `state` is `(n, n)`.

    Examples:
        >>> bath = qd.baths.DrudeLorentz(1e-4, 1.0, 0.5)
        >>> steady = qd.heom_steadystate(qd.sigmaz() / 2, [(qd.sigmax(), bath)])
        >>> print(f"{qd.expect(qd.sigmaz(), steady.state):.2f}")  # −tanh 1
        -0.76
    """
    H = as_hermitian(as_time_operator(H, "H"), "a steady state")
    model = Model(H, as_jumps(jumps, rates, H), as_couplings(couplings, H))
    if not model.is_constant:
        raise ValueError(
            "a steady state needs a constant `H`, couplings, jumps and rates. Evolve a driven "
            "model with `qd.heomsolve`"
        )
    model.require_checkable()
    save_auxiliaries = as_flag(save_auxiliaries, "save_auxiliaries")
    limits = outcomes.as_limits(H.shape[0], depth, max_auxiliaries, _MOST_ELEMENTS)
    counts = outcomes.as_exponents(exponents, model.couplings)
    tols = outcomes.as_hierarchy_tol(tol)
    return run_compiled(_solve, model, *tols, counts, limits, save_auxiliaries)


@numpy_rules()
def _solve(
    model: Model,
    tol: Numbers,
    planned_tol: float,
    exponents: list[int | None],
    limits: Limits,
    save_auxiliaries: bool,
) -> HierarchySteadyState:
    status = outcomes.unless_refused(model.status(tol))
    parts = model.H, model.jumps, model.couplings
    scales = scales_in(*parts, relaxation_time(*parts))
    # A state at rest sees fewer frequencies of a misfit than a motion does, so chance counts more.
    levels = Levels(scales, planned_tol, exponents, save_auxiliaries, 2 * MARGIN)
    system = System.of(*parts)
    fixed = on_host(system)

    def solve(truncation: Truncation, is_kept: bool) -> Run:
        arguments = system if is_kept else fixed, truncation
        if is_traced(arguments):
            return _traced(*fresh(arguments), is_kept and save_auxiliaries)
        return _settle(*arguments, is_kept and save_auxiliaries)

    is_concrete = not is_traced(on_host(model))
    if is_concrete:
        finding = search(levels, limits, lambda truncation: solve(truncation, False))
        if is_traced(model) or save_auxiliaries:
            kept = levels.differentiable(finding.choice.level, finding.truncation)
            finding = finding._replace(truncation=kept, run=solve(kept, True))
    else:
        finding = checked(levels, default_choice(levels, limits), limits, solve, twice=True)
    was_searched = is_concrete and limits.depth is None and all(x is None for x in exponents)
    labels = outcomes.Labels(model.dims, was_searched)
    return summarised(_summary, outcomes.found_in(finding), tol, model.watch(), status, labels)


@numpy_rules()
def _summary(
    found: outcomes.Found,
    tol: Numbers,
    watch: Watch | None,
    status: Numbers,
    labels: outcomes.Labels,
) -> HierarchySteadyState:
    run, truncation, stats = found
    error, status, seen, mask = outcomes.judged_run(found, tol, watch, status)
    state = (run.states[0] + run.states[0].conj().T) / 2 * mask
    saved = None if run.stack is None else outcomes.auxiliaries(run.stack[0] * mask, truncation)
    values = state, saved, error, marked(status), tol, stats, labels.was_searched
    return HierarchySteadyState(
        *values, _dims=labels.dims, _seen=seen, _method=run.method, _engine=run.engine
    )


@numpy_rules()
def _settle(system: System, truncation: Truncation, save_stack: bool) -> Run:
    n, count = system.levels, len(truncation.hierarchy)
    ((_, operator),) = generator(system, truncation)._terms
    rows, columns, elements = operator._kernel.entries()
    values = elements.join() + 0j
    layout, xp = Layout(n, count), namespace(values)
    populations = layout.of_rho.diagonal()
    largest = without_derivatives(abs(values).max())
    values = xp.concatenate([values / xp.where(largest > 0, largest, 1), np.ones(n)])
    places = np.r_[rows, 0 * populations], np.r_[columns, populations]
    target = np.eye(1, n * n * count, dtype=complex)[0]
    solve = _solved_in_a_program if is_traced(values) else _solved_on_the_host
    x, error, condition = solve(places, values, target)
    status = xp.where(condition < _SINGULAR, 0, Status.NOT_UNIQUE).astype(np.int32)
    stack = layout.stacks(x)
    saved = unscaled(stack, truncation) if save_stack else None
    return Run(
        stack[:, 0], saved, xp.where(has_failed(status), np.nan, error), status, {}, "host", "LU"
    )


_traced = jax.jit(_settle, static_argnums=2)


def _solved_on_the_host(
    places: tuple[np.ndarray, np.ndarray], values: np.ndarray, b: np.ndarray
) -> tuple[Numbers, Numbers, Numbers]:
    """The solution, its error from the rounding of the elements, and about the condition number."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    rounding = np.finfo(values.dtype).eps
    matrix = sparse.csc_array((np.asarray(values, complex), places), shape=(len(b), len(b)))
    try:
        # The pattern is nearly symmetric, and the decay rates make good pivots.
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01}
        factors = splu(matrix, **options, options={"SymmetricMode": True})
    except RuntimeError:
        return np.full(len(b), np.nan + 0j), np.array(np.nan), np.array(np.inf)
    x = factors.solve(np.asarray(b, complex))
    x += factors.solve(b - matrix @ x)
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random(len(b)))
    moved = factors.solve(b - matrix @ x + rounding * phases * (abs(matrix) @ abs(x)))
    return x, np.array(3 * np.linalg.norm(moved)), np.array(abs(factors.solve(phases)).max())


def _solved_in_a_program(
    places: tuple[np.ndarray, np.ndarray], values: Array, target: np.ndarray
) -> tuple[Numbers, Numbers, Numbers]:
    rows, columns = places
    scalar = jax.ShapeDtypeStruct((), real_dtype())
    types = jax.ShapeDtypeStruct(target.shape, complex_dtype()), scalar, scalar

    def act(values: Array, x: Array) -> Array:
        return jax.ops.segment_sum(values * x[columns], rows, len(target))

    def solve(where: tuple[np.ndarray, np.ndarray], values: Array, b: Array) -> tuple[Array, ...]:
        def on_the_host(values: Array, b: Array) -> tuple[np.ndarray, ...]:
            found = _solved_on_the_host(where, np.asarray(values), np.asarray(b))
            return tuple(x.astype(own.dtype) for x, own in zip(found, types, strict=True))

        fixed = lax.stop_gradient(values)
        return jax.pure_callback(on_the_host, types, fixed, b, vmap_method="sequential")

    # JAX cannot batch the derivative of a linear solve that also returns its error.
    @jax.custom_jvp
    def solved(values: Array) -> tuple[Array, ...]:
        return solve(places, values, jnp.asarray(target, complex_dtype()))

    @solved.defjvp
    def with_changes(at: tuple[Array], changes: tuple[Array]) -> tuple[Numbers, Numbers]:
        (values,), (x, error, condition) = at, solved(*at)
        change = lax.custom_linear_solve(
            functools.partial(act, values),
            -act(*changes, x),
            lambda _, b: solve(places, values, b)[0],
            lambda _, b: solve((columns, rows), values, b)[0],
        )
        return (x, error, condition), (change, jnp.zeros_like(error), jnp.zeros_like(condition))

    x, error, condition = solved(values)
    return x, error + roundoff(), condition
