"""The state at any time inside a step of `Taylor`, for an event that searches the step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...methods.series import Summed, sum_series, value_and_slope
from ...methods.taylor import SeriesPlan


class StepSeries(NamedTuple):
    """y(s) = Σ y_m s^m for s from 0 to 1, with every term kept."""

    summed: Summed
    degree: int  # that of the signals' polynomials, which sets the layout of the terms

    @classmethod
    def of(cls, plan: SeriesPlan, state: Array, history: Array, accepted: Array) -> "StepSeries":
        """Carry out the plan in the `accepted` lanes. In the others y(s) is constant."""
        summed = sum_series(plan.series.where(accepted), state, history, complete=True)
        series = cls(summed, plan.series.expansion.degree)
        # Summed again from the history, which is cheaper than adding each term as it comes.
        end, _ = series.at(jnp.ones(accepted.shape, state.dtype))
        return series._replace(summed=summed._replace(state=end))

    @property
    def end(self) -> Array:
        return self.summed.state

    def at(self, s: Array) -> tuple[Array, Array]:
        """y and dy/ds, at each lane's own fraction of the step."""
        return value_and_slope(self.summed, self.degree, s)
