"""What `brmesolve` and `fmmesolve` return, and the checks that they share.

Redfield's equation keeps the trace, but not positivity: ρ can gain a negative eigenvalue, of about
a rate over a frequency or more. That is the equation's own fault and not the solve's, so it is no
part of `error`. But no physical state is nearer to ρ than that, so it decides `ok` too.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_traced, namespace, without_derivatives
from .._pytree import Pytree
from .._staging import is_staging
from ..baths.couplings import Coupling, CouplingsLike, as_couplings
from ..engines.hosted import in_double
from ..engines.status import status_of_run
from ..engines.xla.problem import replace
from ..equations.densities import Start
from ..equations.dissipation import Model
from ..equations.lindblad import densities_of
from ..equations.periodic.assembly import nan_if_failed
from ..equations.periodic.motions import Densities
from ..errors import NEGATIVE_RATES, BadValueError, Status, has_failed, in_sequence, worse
from ..operators.driven import TimeOperator, TimeOperatorLike, as_time_operator
from ..operators.dropped import held_by
from ..operators.fourier import is_on_grid
from ..solvers.arguments import Observables, Options, as_hermitian, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.marks import covered
from ..solvers.result import Result, answering_for_all
from ..solvers.truncation import Watch, judged
from .eigenbasis import dagger

# The change of ρ by the dropped terms, above which the secular approximation is said to fail.
SECULAR_LIMIT = 0.1
# The fewest looks at an oscillator's top level, where the engines cannot watch it between saves.
_LOOKS = 64

BAD_SPECTRUM = (
    "a rate is negative or not finite. A bath's parameters must be in range, and its spectrum "
    "finite at the frequency of every transition that its operator makes. Dephasing needs S(0), "
    "which is infinite for a sub-Ohmic bath and for 1/f noise. S ≥ 0 must hold at negative "
    "frequencies too, strictly so for `universal=True`: at T = 0, multiply it by `(omega > 0)`. "
    f"Every entry of `rates` must be at least 0 at all times. {NEGATIVE_RATES}."
)
NOT_UNIQUE = (
    "the steady state is not unique, or too slowly reached to tell. The couplings may conserve "
    "something: evolve from a given `rho0`."
)


class MarkovResult(Result):
    """What `brmesolve` and `fmmesolve` return: a `Result` with more in its `stats`.

    `"negativity"` is the size of the most negative eigenvalue of ρ at the save times. Under a
    drive, `"expansion_error"` is the part of `error` that comes from expanding the dissipator, in
    so many `"terms"` or `"sidebands"`. The secular `fmmesolve` adds `"secular_error"`, an estimate
    of what the slowest terms that it drops would change ρ by.
    """

    _max_negativity: Array | None = eqx.field(default=None, kw_only=True)

    def _shortfall(self, missed: np.ndarray) -> str:
        def worst(name: str) -> float:
            return np.broadcast_to(self._counts.get(name, 0), missed.shape)[missed].max()

        faults = []
        if self._misses_tol(missed) and worst("expansion_error") > worst_error(self, missed) / 2:
            faults.append(f"{self._excess(missed)}. {self._finer_expansion}.")
        elif self._misses_tol(missed):
            faults.append(super()._shortfall(missed))
        if np.any((np.asarray(self._counts["negativity"]) > self._negativity_limit) & missed):
            cure = "`secular=True`" if "sidebands" in self._counts else "`universal=True`"
            faults.append(
                f"ρ has an eigenvalue of -{worst('negativity'):.1e}, since Redfield's equation "
                f"does not keep it positive. Use {cure}, which does, or `qd.heomsolve` for a "
                "strong coupling. To accept so much, pass `max_negativity`."
            )
        if worst("secular_error") > SECULAR_LIMIT:
            faults.append(
                "the secular approximation fails, since two transitions differ in frequency by "
                f"little more than their rates: it may change ρ by {worst('secular_error'):.1e}. "
                "Pass `secular=False`."
            )
        return " Also, ".join(faults) or super()._shortfall(missed)

    @property
    def _negativity_limit(self) -> np.ndarray:
        return np.asarray(self.tol if self._max_negativity is None else self._max_negativity)

    @property
    def _finer_expansion(self) -> str:
        if "sidebands" in self._counts:
            return (
                "Most of it is from the sidebands that were left out, which fall slowly under a "
                "drive with jumps. Pass more `sidebands`, as a traced call may need, or a larger "
                "`tol`"
            )
        return (
            "Most of it is from interpolating the dissipator in the values of the signals. Pass a "
            "higher `degree`, as a traced call may need, or a larger `tol`. It converges slowly "
            "for many signals, where a frequency passes a kink or a peak of the spectrum, and with "
            "`secular` where levels come close. Give a `Function` `edges` around a narrow pulse"
        )

    def _failure(self, status: Status, where: str) -> Exception:
        if status == Status.BAD_RATE:
            return BadValueError(where + BAD_SPECTRUM, status)
        if status == Status.NOT_UNIQUE:
            return BadValueError(where + NOT_UNIQUE, status)
        return super()._failure(status, where)


def worst_error(result: Result, members: np.ndarray) -> float:
    return np.broadcast_to(result.error, members.shape)[members].max()


def as_system(
    H: TimeOperatorLike, couplings: CouplingsLike, solver: str
) -> tuple[TimeOperator, tuple[Coupling, ...]]:
    """`H` and the `couplings`, checked."""
    H = as_hermitian(as_time_operator(H, "H"), solver)
    listed = as_couplings(couplings, H)
    if any(held_by(x) for x in (H, *(A for A, _ in listed))):
        raise ValueError(
            f"`{solver}` needs `H` and the couplings in the lab's frame, since a bath answers to "
            "the true frequencies. Leave the `RotatingFrame` out"
        )
    if is_on_grid(H, [A for A, _ in listed]):
        raise ValueError(
            f"`{solver}` diagonalises `H`, and cannot watch a grid. Pass the matrices of `H` and "
            "of the couplings between its lowest `qd.eigenstates`"
        )
    return on_host((H, listed))


def on_host(tree: Numbers) -> Numbers:
    """With NumPy's arrays in place of JAX's concrete ones, on which every step would compile."""

    def is_concrete(x: object) -> bool:
        return isinstance(x, jax.Array) and not is_traced(x)

    return jax.tree.map(lambda x: in_double(x) if is_concrete(x) else x, tree)


def as_limit(x: ArrayLike, name: str) -> Numbers:
    limit = as_numbers(x, name, real=True, ndim=0)
    if not is_traced(limit) and not limit >= 0:
        raise ValueError(f"`{name}` must be at least 0, got {limit}")
    return limit


def raise_if_failed(status: Numbers) -> None:
    """Spare a plain call the work on bad input. A traced one reports it in its status."""
    if not is_traced(status) and not is_staging() and has_failed(np.asarray(status)):
        code = Status(int(status))
        raise BadValueError(BAD_SPECTRUM if code == Status.BAD_RATE else f"{code.message}.", code)


def with_half_of_tol(options: Options) -> Options:
    """For the time steps, where an expansion of the dissipator takes the other half."""
    return replace(options, tol=namespace(options.tol).asarray(options.tol / 2))


def with_looks(times: Numbers, watch: Watch | None) -> tuple[Numbers, int]:
    """More times between these if there is a watch, and the stride of the given ones."""
    if watch is None or len(times) == 1:
        return times, 1
    stride = math.ceil(_LOOKS / (len(times) - 1))
    between = times[:-1, None] + (times[1:] - times[:-1])[:, None] * (np.arange(stride) / stride)
    return namespace(times).append(between, times[-1:]), stride


def in_the_lab(
    result: Result,
    states: Numbers,
    stride: int,
    H: TimeOperator,
    start: Start,
    observables: Observables,
    options: Options,
    watch: Watch | None,
) -> Result:
    """The `result` of a solve in another basis, with these `states` at the times `with_looks`."""
    xp, seen, counts = namespace(states), None, dict(result._counts)
    if watch is not None:
        fixed = without_derivatives(states)
        populations = abs(xp.diagonal(fixed, axis1=1, axis2=2))
        whole = xp.maximum(populations[0].sum(), xp.linalg.norm(fixed[0]))
        seen = watch.seen((populations @ watch.exits).max(0) / xp.where(whole > 0, whole, 1))
        counts |= seen.stats
    states = states[::stride]
    if start.hermitian:
        states = (states + dagger(states)) / 2
    motion = Densities(densities_of, Model(H, ()), start)
    expect = motion.expect(observables, motion.columns(states), options.times)
    values = {"times": options.times, "states": states, "final": states[-1], "expect": expect}
    return dataclasses.replace(result, **values, _counts=counts, _seen=seen, _dims=H._dims)


def _negativity(states: Numbers, start: Start | None, tol: Numbers) -> Numbers:
    """Relative to the initial norm. It is zero if the start is itself no density matrix."""
    states = without_derivatives(states)
    if start is not None:
        states = namespace(states, start).concatenate(
            [without_derivatives(start.matrix())[None], states]
        )
    xp = namespace(states)
    hermitian = xp.nan_to_num(states + dagger(states), posinf=0, neginf=0) / 2
    # Batched LAPACK calls can deadlock inside a compiled program.
    values = np.linalg.eigvalsh(hermitian) if xp is np else lax.map(jnp.linalg.eigvalsh, hermitian)
    norm = xp.linalg.norm(states[0])
    lowest = values[:, 0] / xp.where(norm > 0, norm, 1)
    if start is None:
        return xp.maximum(-lowest.min(), 0)
    is_a_state = (lowest[0] >= -tol) & (xp.linalg.norm(states[0] - hermitian[0]) <= tol * norm)
    return xp.where(is_a_state, xp.maximum(xp.minimum(lowest[0], 0) - lowest.min(), 0), 0)


def concluded(
    result: Result,
    status: Numbers,
    start: Start | None,
    options: Options,
    max_negativity: Numbers | None,
    stats: Mapping[str, Numbers],
) -> MarkovResult:
    """Judge a run against the user's `tol`, given the `status` of the inputs and more `stats`."""
    result, tol = on_host(result), without_derivatives(options.tol)
    stats = {name: namespace(x).asarray(x) for name, x in without_derivatives(dict(stats)).items()}
    states = result.final[None] if result.states is None else result.states
    stats["negativity"] = _negativity(states, on_host(start), tol)
    error = result.error + stats.get("expansion_error", 0)
    limit = tol if max_negativity is None else without_derivatives(max_negativity)
    holds = (stats["negativity"] <= limit) & (stats.get("secular_error", 0) <= SECULAR_LIMIT)
    of_run = judged(status_of_run(result.status, error, tol), result._seen)
    of_run = worse(of_run, worst_failed({Status.INACCURATE: holds}))
    status = in_sequence(status, of_run)
    values = (
        result.states if options.save_states else None,
        result.final,
        result.expect,
        error[None],
    )
    states, final, expect, errors = nan_if_failed(status, values)
    own = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    own |= {"states": states, "final": final, "expect": expect, "error": errors[0]}
    own |= {"status": status, "tol": options.tol, "_counts": {**result._counts, **stats}}
    return MarkovResult(**own, _max_negativity=max_negativity)


def run_solver(
    solve: Callable[..., MarkovResult], *arguments: object, as_one_program: bool
) -> MarkovResult:
    """`solve(*arguments)`, which in a plain call raises or warns as its status says.

    Under `grad` or `vmap` alone, JAX compiles each small operation by itself. `as_one_program`
    avoids that, at the price of tracing every array among the arguments.
    """
    if not as_one_program or is_staging():
        return run_compiled(_as_one_solve, solve, *arguments)
    arrays, others = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(others)
    return run_compiled(_program, arrays, _Call(solve, tuple(leaves), structure))


class _Call(Pytree):
    """A function, with those of its arguments that are no arrays."""

    solve: Callable[..., MarkovResult] = eqx.field(static=True)
    leaves: tuple[object, ...] = eqx.field(static=True)
    structure: jax.tree_util.PyTreeDef = eqx.field(static=True)


@compiled
def _program(arrays: tuple[object, ...], call: _Call) -> MarkovResult:
    others = jax.tree.unflatten(call.structure, call.leaves)
    return _as_one_solve(call.solve, *eqx.combine(arrays, others))


def _as_one_solve(solve: Callable[..., MarkovResult], *arguments: object) -> MarkovResult:
    """The result, whose status a sweep is to see in place of those of the solves inside."""
    if not is_staging():
        return as_arrays(solve(*arguments))
    return answering_for_all(covered(lambda: as_arrays(solve(*arguments)))())


def first_failure(statuses: Sequence[Numbers]) -> Numbers:
    """Of the stages of a solve, or else the worst of their statuses."""
    status: Numbers = np.int32(0)
    for later in statuses:
        status = in_sequence(status, later)
    return status
