"""`evolve`: i dψ/dt = H(t)ψ by time-evolving block decimation (TEBD).

This file turns the arguments into a `Task`, and what `time_loop.py` returns into an `Evolution`.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, all_finite
from .._precision import dry_run
from ..devices.resources import require_memory
from ..engines.xla.segments import cut_time
from ..errors import Status
from ..operators.driven import as_time_operator
from ..operators.dropped import Approximation, records_in
from ..signals.checks import positive
from ..solvers.arguments import as_names, as_options, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.cutoff.envelopes import with_checked_envelopes
from ..solvers.foreign import public_solver
from ..solvers.marks import chain_limits
from ..solvers.result import Result
from ..solvers.truncation import Sites, watched_sites
from .arguments import Hamiltonian, as_bond, as_hamiltonian, as_max_steps, as_tol
from .bonds import Bonds
from .cost import recorded_run
from .derivatives import run_differentiably
from .gauge import at_constant_rank, in_schmidt_bases, regauged
from .observables import Observable, as_observable
from .probes import Directions
from .splitting import ORDERS
from .state import MPS, as_state, full_bond
from .statuses import bond_cure, chain_failure, final_status, input_status
from .task import Task
from .top_levels import ChainWatch

# The memory that a double step needs, in units of the tensors of one state.
WORKING_STATES = 14
# The entries of `stats` that add up to `error`.
_ERROR_PARTS = ("splitting", "truncation", "rounding")


class Evolution(Result):
    """What `evolve` returns: a `Result` whose `final` and `states` are each an `MPS`.

    `stats` has the parts of `error`, `"splitting"`, `"truncation"` and `"rounding"`, the sum of the
    `"discarded_weight"`, and the largest `"bond"` dimension in use. With oscillators it has
    the largest share seen at one's `"top_level"`.
    """

    # Each is an `MPS`, which the array types of `Result` do not admit.
    states: Any
    final: Any

    def _shortfall(self, missed: np.ndarray) -> str:
        parts = {
            name: np.broadcast_to(self._counts[name], missed.shape)[missed].max()
            for name in _ERROR_PARTS
        }
        cures = {
            "splitting": "Shorten `dt`, or leave it out so that steps adapt"
            if self._fixed_steps
            else "Raise `max_bond`, so that steps can be judged better, or use a larger `tol`",
            "truncation": bond_cure(self.final.bond),
            "rounding": super(Result, self)._cure,
        }
        listed = ", ".join(f"{name} {x:.1e}" for name, x in parts.items())
        return f"{self._excess(missed)} ({listed}). {cures[max(parts, key=parts.__getitem__)]}."

    def _failure(self, status: Status, where: str) -> Exception:
        return chain_failure(status, where)

    @property
    def _contents(self) -> str:
        return f"{self._method}, final {self.final}, expect {list(self.expect)}"


class _Options(eqx.Module):
    times: Numbers
    tol: Numbers
    dt: Numbers | None
    dropped: list[Approximation]  # by a rotating-wave approximation behind H
    directions: Directions | None
    names: tuple[Any, ...] = eqx.field(static=True)
    order: int = eqx.field(static=True)
    max_bond: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    save_states: bool = eqx.field(static=True)
    watched: Sites = eqx.field(static=True)


@public_solver(needs_hermitian=True)
def evolve(
    H: Any,
    psi0: MPS,
    times: Any,
    *,
    max_bond: int,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    order: int = 4,
    dt: Any = None,
    save_states: bool = True,
    max_steps: int = 100_000,
) -> Evolution:
    """Evolve a chain under a Hermitian `H`, with terms on one site and on two neighbours.

    It solves i dψ/dt = Hψ by time-evolving block decimation (TEBD).

    Args:
        H: An operator or a sum of signal × operator, as for `qd.sesolve`.
        psi0: The `MPS` at `times[0]`.
        times: The times to save at, sorted.
        max_bond: The largest bond dimension. Time goes as its cube, and memory as its square.
        observables: By name, operators on the chain, a `Local`, `Correlations` or `Entropy` of
            `qd.mps`, or the `qd.Overlap` of an `MPS`.
        tol: The largest error of the whole state, in the 2-norm and relative to its norm. The
            default is 1e-4 in double precision and 1e-2 in single.
        order: That of the splitting into even and odd bonds, 2 or 4.
        dt: The longest step, in place of steps that adapt to `tol`.
        save_states: Whether to keep the state at each time, and not only the last.
        max_steps: The most steps to try, beyond two for each save time and edge.

    Returns:
        An `Evolution`, whose `states` are an `MPS` with the batch shape `(len(times),)`. Time is
            the first axis in `expect` too.

    Examples:
        >>> X = [qd.embed(qd.sigmax(), i, [2] * 30) for i in range(30)]
        >>> Z = [qd.embed(qd.sigmaz(), i, [2] * 30) for i in range(30)]
        >>> H = -sum(Z[i] @ Z[i + 1] for i in range(29)) - 0.9 * sum(X)
        >>> up = qd.mps.product_state([qd.basis(2, 0)] * 30)
        >>> result = qd.mps.evolve(H, up, [0, 0.5], max_bond=12, observables={"z": Z[15]})
        >>> print(f"{result.expect['z'][-1]:.3f}", result.ok)
        0.721 True
    """
    state = as_state(psi0, "psi0")
    shared, names = as_options(times, as_tol(tol), None, save_states, 1), as_names(observables)
    if isinstance(order, bool) or not isinstance(order, int | np.integer) or order not in ORDERS:
        raise ValueError(f"`order` must be one of {ORDERS}, got {order!r}")
    bond, dims = as_bond(max_bond, state), state.dims
    reals_per_state = 2 * len(dims) * max(dims) * bond**2
    working = {f"tensors of bond dimension {bond}": WORKING_STATES * reals_per_state}
    require_memory(working | shared.saved_numbers(reals_per_state))
    measured = [
        as_observable(x, dims, f"observables[{n!r}]") for n, x in (observables or {}).items()
    ]
    dt = None if dt is None else positive(dt, "dt")
    H = as_time_operator(H, "H")
    hamiltonian = as_hamiltonian(H, dims)
    options = _Options(
        times=shared.times,
        tol=shared.tol,
        dt=dt,
        names=names,
        order=int(order),
        max_bond=bond,
        max_steps=as_max_steps(max_steps),
        save_states=shared.save_states,
        directions=Directions.of(H, dims) if bond < full_bond(dims) else None,
        dropped=records_in(H),
        watched=watched_sites(H, dims),
    )
    return run_compiled(_evolve, hamiltonian, state, tuple(measured), options)


def _task(
    H: Hamiltonian, state: MPS, observables: tuple[Observable, ...], options: _Options
) -> Task:
    """Cut time into segments, check the inputs' values, and put the state in canonical form."""
    segments, restricted = cut_time(options.times, [s for s in H.signals if s is not None])
    signals = tuple(None if s is None else restricted.pop(0) for s in H.signals)
    limits = [options.tol] if options.dt is None else [options.tol, options.dt]
    tol, *dt = chain_limits(lax.stop_gradient(jnp.stack(limits)), options.order)

    fixed_H, fixed_state, fixed_observables, times = lax.stop_gradient(
        (H, state, observables, options.times)
    )
    statuses = [
        input_status(fixed_H, fixed_state, [tol, *dt]),
        *(observable._status() for observable in fixed_observables),
        worst_failed({Status.BAD_TIMES: all_finite(times) & (jnp.diff(times) >= 0).all()}),
    ]
    bonds = Bonds.of(list(zip(signals, H.terms, strict=True)), state.dims)
    tensors = state.tensors if state.bond == 1 else at_constant_rank(state.tensors, state.dims)
    tensors = regauged(tensors)
    if state.bond > options.max_bond:
        tensors = in_schmidt_bases(tensors)  # so that the loop's cut keeps the largest weights
    return Task(
        bonds=bonds,
        segments=segments,
        initial=tensors,
        observables=observables,
        tol=tol,
        dt=dt[0] if dt else None,
        input_status=jnp.stack(statuses).max(),
        watch=ChainWatch.of(bonds, options.watched, times[-1] - times[0]),
        directions=lax.stop_gradient(options.directions),
        order=options.order,
        max_bond=options.max_bond,
        max_steps=options.max_steps,
        time_count=len(times),
        save_states=options.save_states,
    )


@compiled
def _evolve(
    H: Hamiltonian, state: MPS, observables: tuple[Observable, ...], options: _Options
) -> Evolution:
    task, times = _task(H, state, observables, options), options.times
    saves, report = recorded_run(task) if dry_run.value else run_differentiably(task)

    seen = None if task.watch is None else task.watch.seen(report.top_shares)
    error, status, nan_mask = final_status(
        report.status, report.error, report.truncation, task.tol, seen
    )
    tensors, *values = (x * nan_mask.astype(x.dtype) for x in (saves.tensors, *saves.values))
    expect = [A._values_at(x, times) for A, x in zip(observables, values, strict=True)]
    stats = {
        "steps": report.steps,
        "rejected": report.rejected,
        "bond": report.bond,
        "splitting": report.splitting,
        "truncation": report.truncation,
        "rounding": report.rounding,
        "discarded_weight": report.discarded,
    }
    return Evolution(
        times=times,
        states=MPS(tensors, state.dims) if options.save_states else None,
        final=MPS(tensors[-1], state.dims),
        expect=dict(zip(options.names, expect, strict=True)),
        error=error,
        status=with_checked_envelopes(status, options.dropped, times),
        tol=options.tol,
        _counts=stats | (seen.stats if seen else {}),
        _method=f"TEBD{options.order}",
        _fixed_steps=options.dt is not None,
        _dims=state.dims,
        _seen=seen,
    )
