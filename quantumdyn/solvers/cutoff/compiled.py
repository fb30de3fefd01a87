"""The check of a rotating-wave approximation in a compiled program.

XLA needs several seconds to compile the search for resonances, which then runs ten times as fast as
NumPy's few milliseconds. So NumPy does it, unless the program holds a large batch.
"""

from collections.abc import Sequence

import jax
from jax import Array

from ..._arrays import Numbers
from ..._precision import real_dtype
from ...engines.hosted import hosted
from ...operators.carriers import Terms
from ...operators.clusters import ALWAYS_WHOLE
from ...operators.dropped import Approximation
from ...operators.validity import approximation_fails
from ...signals.envelopes import Extent

# XLA checks as many members at once as have this many levels in all, which bounds its memory.
_LEVELS_AT_ONCE = 1024


def fails_when_run(
    record: Approximation, sampled: Sequence[Extent], ends: Array, occupied: Array | None
) -> Array:
    """`approximation_fails`, for numbers that are traced and have no derivatives."""
    levels = (record.kept or record.terms)[0].kernel.size
    fails: Numbers = hosted(
        _fails,
        jax.ShapeDtypeStruct((), real_dtype()),
        *(record, sampled, ends, occupied),
        # For a model of many sites, NumPy's time is small against that of each solve.
        suits_any_batch=levels > ALWAYS_WHOLE,
        at_once=max(_LEVELS_AT_ONCE // levels, 1),
    )
    return fails > 0


def _fails(
    record: Approximation, sampled: Sequence[Extent], ends: Numbers, occupied: Numbers | None
) -> Numbers:
    return approximation_fails(Terms(record, is_a_copy=True), sampled, ends, occupied)
