"""`ground_state`: the lowest level of a constant chain, as the limit of exp(−τH)ψ.

The search in `lowest.py` is not differentiated. The energy's derivative is dE = ⟨ψ|dH|ψ⟩, by the
Hellmann–Feynman theorem.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from .._precision import real_dtype
from ..devices.resources import require_memory
from ..errors import Status, in_sequence, worse
from ..operators.constant import Operator, as_constant
from ..solvers.arguments import worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.marks import refused
from ..solvers.result import Outcome
from ..solvers.truncation import Sites, watched_sites
from .arguments import Hamiltonian, as_bond, as_max_steps, as_tol
from .bonds import Bonds
from .chain import resized
from .contractions import Environments
from .energies import Energies
from .evolution import WORKING_STATES
from .gauge import canonical, truncated_to
from .imaginary_time import Descent, StoppingRule, descend
from .lowest import Search, search_lowest
from .observables import expectation, needs_a_ket
from .sectors import sector_of
from .state import MPS, as_state
from .statuses import bond_cure, chain_failure, final_status, input_status
from .terms import Terms, as_local_terms, as_terms, require_dims
from .top_levels import ChainWatch

# The default of `max_steps`, and the factor by which a blockade may extend that default.
_DEFAULT_STEPS, _EXTENSION = 2000, 10
_CUT_SHORT = (
    "the search for a lower level was still descending at `max_steps`. Raise that, or pass "
    "`keep_sector=True` if `psi0` is known to lead to the level that you want."
)
_LEFT_THE_SECTOR = (
    "a level that `psi0` has almost no part in began to take over, as one of another sector does "
    "by rounding. Only the number of excitations and its parity can be held fixed: write `H` in a "
    "basis where the symmetry is one of those, or raise the other sectors by a term in `H`. If "
    "that level is of the right sector, go on from `state`."
)


class GroundState(Outcome):
    """What `ground_state` returns. `stats` has the `"steps"` of all descents together.

    Attributes:
        state: A normalised `MPS`.
        energy: Its ⟨H⟩, which is never below the true ground state's.
        residual: An estimate of ‖Hψ − Eψ‖, on the high side.
        error: The `residual`, in the unit of `tol`.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: MPS
    energy: Array
    residual: Array
    error: Array
    status: Array
    tol: Array
    _steps: Array
    _in_doubt: Array
    _keeps_sector: bool = eqx.field(static=True)

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return {"steps": self._steps, **super()._numbers}

    def _shortfall(self, missed: np.ndarray) -> str:
        if (np.asarray(self.status)[missed] == Status.BOND_LIMIT).all():
            return f"{self._excess(missed)}. {bond_cure(self.state.bond)}."
        if np.asarray(self._in_doubt)[missed].any():
            return _LEFT_THE_SECTOR if self._keeps_sector else _CUT_SHORT
        precise = "double precision" if self.error.dtype == np.float32 else "a larger `tol`"
        return f"{self._excess(missed)}. Go on from `state`, raise `max_steps`, or use {precise}."

    def _failure(self, status: Status, where: str) -> Exception:
        return chain_failure(status, where)

    @property
    def _contents(self) -> str:
        return f"state {self.state}"


class _Options(eqx.Module):
    tol: Numbers
    max_bond: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    extension: int = eqx.field(static=True)
    keep_sector: bool = eqx.field(static=True)
    watched: Sites = eqx.field(static=True)


def ground_state(
    H: Any,
    psi0: MPS,
    *,
    max_bond: int,
    tol: Any = None,
    keep_sector: bool = False,
    max_steps: int | None = None,
) -> GroundState:
    """The lowest level of a constant chain, by imaginary time.

    It descends from `psi0` and from a fixed random state, and returns the lower of the two. The
    `energy` has a first derivative, and the state none.

    Args:
        H: A Hermitian operator with terms on one site and on two neighbours.
        psi0: The `MPS` to start from. Where the lowest level is degenerate, it picks the state.
        max_bond: The largest bond dimension.
        tol: The largest ‖Hψ − Eψ‖, in units of the largest term on one bond, or of thirty times the
            terms that move the state if that is less, as under a blockade. The default is 1e-4 in
            double precision and 1e-2 in single.
        keep_sector: Give the lowest level that `psi0` leads to, with the same number of
            excitations or parity if `H` conserves that.
        max_steps: The most steps in each descent. The default is 2000, and up to ten times that
            under a blockade.

    Returns:
        A `GroundState`, with the normalised `MPS` ∝ exp(−τH)ψ₀ at large τ as `state`, and its
            `energy`.

    Examples:
        >>> X, Z = ([qd.embed(A, i, (2, 2)) for i in (0, 1)] for A in (qd.sigmax(), qd.sigmaz()))
        >>> H, up = -3 * Z[0] @ Z[1] - 2 * sum(X), qd.mps.product_state([[1, 0], [1, 0]])
        >>> print(f"{qd.mps.ground_state(H, up, max_bond=2).energy:.4f}")  # −√(3² + 4²)
        -5.0000
    """
    state = as_state(psi0, "psi0")
    bond, dims = as_bond(max_bond, state), state.dims
    reals_per_state = 2 * len(dims) * max(dims) * bond**2
    require_memory({f"tensors of bond dimension {bond}": WORKING_STATES * reals_per_state})
    if max_steps is None:
        steps, extension = _DEFAULT_STEPS, _EXTENSION
    else:
        steps, extension = as_max_steps(max_steps), 1
    H = as_constant(H, "H")
    require_dims(H, dims, "H", local=True)
    tol, watched = as_tol(tol), watched_sites(H, dims)
    options = _Options(tol, bond, steps, extension, bool(keep_sector), watched)
    terms, hidden = as_local_terms(H, dims, "H")
    # The energy's derivative may have terms beyond neighbours where H has none.
    whole_H: Terms | Operator | None = None
    if not hidden.is_empty:
        whole_H = H if needs_a_ket(H) else as_terms(H, dims, "H")
    return run_compiled(_ground_state, terms, whole_H, state, options)


def _search(bonds: Bonds, bond_norm: Array, state: MPS, status: Array, options: _Options) -> Search:
    """Run the descents. After a bad input, which `status` tells, they take no steps."""
    energies = Energies.of(bonds, bond_norm)
    if state.bond > options.max_bond:
        # A start in any gauge may lose everything if its bonds are merely sliced.
        start = truncated_to(canonical(state.tensors), options.max_bond)
    else:
        start = resized(state.tensors, options.max_bond)
    steps = jnp.where(status == 0, np.int32(options.max_steps), 0)
    rule = StoppingRule(options.tol, steps, options.extension)
    if not options.keep_sector:
        return search_lowest(bonds, energies, start, rule)
    first = Descent.starting_from(start)
    sector = sector_of(bonds, canonical(state.tensors).tensors, options.tol)
    found = descend(bonds, energies, first, rule, sector)
    return Search(found, found.steps, found.is_taken_over)


@jax.custom_jvp
def _refusing_derivatives(tensors: Array, energy: Array) -> Array:
    """Return the tensors, which refuse a derivative if their `energy` has one."""
    return tensors


@_refusing_derivatives.defjvp
def _refusing_derivatives_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (tensors, _), (_, d_energy) = primals, tangents
    why = "of `qd.mps.ground_state`, only the `energy` has a derivative"
    return tensors, jnp.broadcast_to(refused(d_energy, why).astype(tensors.dtype), tensors.shape)


@compiled
def _ground_state(
    H: Terms, whole_H: Terms | Operator | None, state: MPS, options: _Options
) -> GroundState:
    """Search with the terms on neighbours, `H`. Any `whole_H` replaces it in the energy."""
    terms, state, options = lax.stop_gradient((H, state, options))
    bonds, zero = Bonds.of([(None, terms)], state.dims), jnp.zeros((), real_dtype())
    bounds = bonds.bounds(zero, zero, zero)
    status = input_status(Hamiltonian((None,), (terms,)), state, [options.tol])
    status = worse(status, worst_failed({Status.NOT_HERMITIAN: bounds.is_hermitian}))
    bond_norm = jnp.where(bounds.bond_norm > 0, bounds.bond_norm, 1)

    found, steps, in_doubt = _search(bonds, bond_norm, state, status, options)
    status = in_sequence(status, worst_failed({Status.NOT_FINITE: jnp.isfinite(found.error)}))
    watch = ChainWatch.of(bonds, options.watched, zero + np.inf)
    seen = None if watch is None else watch.seen(watch.read(found.chain))
    error, status, nan_mask = final_status(
        status, found.error, found.truncation, options.tol, seen, in_doubt
    )
    tensors = found.chain.tensors * nan_mask.astype(found.chain.tensors.dtype)
    energy = expectation(whole_H or H, Environments.of(tensors), state.dims).real
    return GroundState(
        state=MPS(_refusing_derivatives(tensors, energy), state.dims),
        energy=energy,
        residual=error * found.unit,
        error=error,
        status=status,
        tol=options.tol,
        _steps=steps,
        _in_doubt=in_doubt,
        _keeps_sector=options.keep_sector,
        _seen=seen,
        _method="ImaginaryTEBD",
    )
