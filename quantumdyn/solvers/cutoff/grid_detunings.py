"""A moving potential, in a form that the check of a rotating-wave approximation can take.

That check knows signals with one value at a time, and a moving potential has one for each point.
What it adds to all surfaces alike detunes nothing. The rest counts as a pulse of either sign, as
high as the largest difference between two surfaces anywhere, and as couplings as strong as its own.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...linalg.split import Split
from ...operators.constant import Operator
from ...operators.driven import Term, TimeOperator
from ...operators.dropped import held_by
from ...operators.explicit import Banded
from ...signals.base import Combination


class _Splitting(Combination):
    """The largest difference between two surfaces, whose potentials are sums of the fields.

    It counts as complex, so that the check allows it either sign.
    """

    weights: Array  # (fields, surfaces)

    def value_at(self, t: Array, dt: Array) -> Array:
        values = jnp.stack([field.value_at(t, dt).real for field in self.operands])
        potentials = (self.weights[..., None] * values[:, None]).sum(0)
        return jnp.ptp(potentials, 0).max() + 0j

    @property
    def is_real(self) -> bool:
        return False

    @property
    def is_field(self) -> bool:
        return False


def with_bounding_terms(H: TimeOperator) -> TimeOperator:
    """`H`, with terms that stand for its moving potentials if an approximation is to be checked."""
    moving = [(signal, a) for signal, a in H._terms if signal is not None and signal.is_field]
    if not moving or not held_by(H) or (surfaces := H._tags.axes[0].factor.before) == 1:
        return H
    size, terms, weights = H.shape[0], list(H._terms), []
    for field, a in moving:
        diagonal, coupling = a._kernel.split_diagonal()
        own = jnp.zeros(size) if diagonal is None else diagonal.join().real
        weights.append(own[:: size // surfaces])
        if coupling is not None:
            # The difference from a surface at zero is the field's own size.
            terms.append(Term(_Splitting((field,), jnp.eye(1, 2)), Operator(coupling)))
    splitting = _Splitting(tuple(field for field, _ in moving), jnp.stack(weights))
    rungs = np.repeat(np.arange(surfaces, dtype=float), size // surfaces)
    return TimeOperator((*terms, Term(splitting, Operator(Banded.of({0: Split(rungs)})))))
