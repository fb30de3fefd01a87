"""Whether a rotating-wave approximation holds.

It fails if a dropped term does any of these:

- Its envelope varies at more than half the cutoff.
- It takes part in a resonant process (`resonances.py`).
- It opens a path for dissipation (`lent_decay.py`).

A large model is checked cluster by cluster (`clusters.py`). The code runs on NumPy's arrays as well
as JAX's.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from .._tracing import value_key
from ..signals.envelopes import Extent
from .carriers import Table, Terms
from .clusters import Cluster, clusters_of
from .couplings import couplings_of
from .driven import TimeOperator
from .dropped import FOR_EVER, Approximation, cleared, records_in
from .fourier import is_on_grid
from .lent_decay import lends_a_decay
from .resonances import MOST_PATHS, has_a_resonance

# `screened` leaves the check to the solver if it would need arrays of more elements than this.
_MOST_ON_THE_HOST = 1 << 16


def approximation_fails(
    terms: Terms, sampled: Sequence[Extent], ends: Numbers, occupied: Numbers | None
) -> Numbers:
    """Whether the approximation fails between the two times `ends`.

    `occupied` holds the state's amplitude in each level. With None, any state is allowed for.
    `sampled` holds the extents of those `terms.factors` that have no formula.
    """
    table = terms.table(sampled, ends)
    record = terms.record
    fails = _has_a_fast_envelope(table)
    if not record.kept:
        return fails
    if (clusters := clusters_of(table, occupied)) is None:
        return fails | True

    def fails_in(cluster: Cluster) -> Numbers:
        table, occupied, slack = cluster
        couplings = couplings_of(table)
        found = lends_a_decay(table, couplings, occupied)
        if couplings is None or not record.may_be_resonant:
            return found
        cutoff = table.cutoffs.min()
        return found | has_a_resonance(couplings, table.tones, cutoff, occupied, slack=slack)

    if len(clusters) == 1:
        return fails | fails_in(clusters[0])
    # Along a chain, most clusters have one structure, and often the same numbers too.
    alike: dict[Hashable, list[Cluster]] = {}
    on_host = namespace(table) is np
    for cluster in clusters:
        leaves, structure = jax.tree.flatten(cluster)
        key = map(value_key, map(np.asarray, leaves)) if on_host else map(jax.typeof, leaves)
        alike.setdefault((structure, *key), []).append(cluster)
    if on_host:
        return fails | any(fails_in(first) for first, *_ in alike.values())
    for group in alike.values():
        fails |= lax.map(fails_in, jax.tree.map(lambda *x: jnp.stack(x), *group)).any()
    return fails


def screened(H: TimeOperator) -> TimeOperator:
    """`H`, marked if the host can rule out a resonance. A solve then has none to search for."""
    records = records_in(H)
    if records and not is_traced(records) and all(map(_is_harmless, records)):
        return cleared(H)
    return H


def _is_harmless(record: Approximation) -> bool:
    """Whether the host can quickly show that the approximation holds for all times and states."""
    size = record.terms[0].kernel.size
    ends = np.array([-FOR_EVER, FOR_EVER])
    # On a grid the answer depends on the packet's motion.
    if size**2 > _MOST_ON_THE_HOST or is_on_grid(record):
        return False
    terms = Terms(jax.tree.map(np.asarray, record))
    if None in terms.extents_by_formula(ends):
        return False
    with np.errstate(all="ignore"):
        if _has_a_fast_envelope(table := terms.table((), ends)):
            return False
        if (couplings := couplings_of(table)) is None:
            return True
        steps = couplings.most_hops + couplings.diagonals.shape[1]
        if size * steps * MOST_PATHS > _MOST_ON_THE_HOST or lends_a_decay(table, couplings, None):
            return False
        cutoff = table.cutoffs.min()
        return not has_a_resonance(couplings, table.tones, cutoff, None, most_starts=size)


def _has_a_fast_envelope(table: Table) -> Numbers:
    """Whether the envelope of any dropped tone varies at more than half its cutoff."""
    return ((table.tones.dropped > 0) & (table.tones.rate > table.cutoffs / 2)).any()
