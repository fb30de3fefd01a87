"""What a solver returns."""

from typing import TYPE_CHECKING, Any, Literal, Self

import equinox as eqx
import numpy as np
from jax import Array

from .._arrays import is_traced
from ..errors import Status, failure, warn_inaccurate
from .arguments import Options
from .problem import Report

Kind = Literal["kets", "density", "channel"]


class Outcome(eqx.Module):
    """Values with an `error`, a `status` and the `tol` that was asked for."""

    if TYPE_CHECKING:
        # Fields of each subclass, which chooses their order.
        @property
        def error(self) -> Array: ...
        @property
        def status(self) -> Array: ...
        @property
        def tol(self) -> Array: ...

    @property
    def ok(self) -> Array:
        """Whether there are values and `error` is within `tol`."""
        return self.status == 0

    def check(self) -> Self:
        """Raise or warn as a plain call would have, for the worst member. Returns the result."""
        if is_traced(self.status):
            raise ValueError("`check` needs values. Return the result from `jit` or `vmap` first")
        statuses = np.asarray(self.status)
        worst = Status(statuses.max(initial=0))
        if worst == Status.OK:
            return self
        where = locate(statuses, worst)
        if worst != Status.INACCURATE:
            raise self._failure(worst, where)
        missed = statuses == worst
        error = np.broadcast_to(self.error, missed.shape)[missed].max()
        tol = np.broadcast_to(self.tol, missed.shape)[missed].min()
        message = f"{where}the estimated error {error:.1e} exceeds `tol` = {tol:.1e}. {self._cure}."
        warn_inaccurate(message)
        return self

    def _failure(self, status: Status, where: str) -> Exception:
        return failure(status, where)

    @property
    def _cure(self) -> str:
        if self.error.dtype == np.float32:
            return (
                "Rounding in single precision sets the limit: use `qd.set_precision('double')`, "
                "or a larger `tol`"
            )
        return (
            "Rounding, which grows with ‖H‖·t and with gain, sets the limit: use a larger `tol`, "
            "or remove fast phases with `qd.RotatingFrame`"
        )

    @property
    def _contents(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.status, "shape") or self.status.dtype != np.int32:
            return super().__repr__()
        statuses, errors = np.asarray(self.status), np.asarray(self.error)
        error = errors[~np.isnan(errors)].max(initial=0)
        return f"{type(self).__name__}({tally(statuses)}, error {error:.1e}, {self._contents})"


class Result(Outcome):
    """The outcome of a solve. Under `vmap` or in a sweep, every array gains the batch axes.

    Attributes:
        times: The save times.
        states: The state at each time, time first, or None without `save_states`.
        final: The state at the last time.
        expect: Each observable's values, by name, time first.
        error: An estimate, on the high side, of the largest error of the state over `times`.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    times: Array
    states: Array | None
    final: Array
    expect: dict[Any, Array]
    error: Array
    status: Array
    tol: Array
    _counts: dict[str, Array]
    _method: str = eqx.field(static=True)
    _fixed_steps: bool = eqx.field(static=True)
    _kind: Kind = eqx.field(static=True, default="kets")

    @property
    def stats(self) -> dict[str, Any]:
        """The name of the `"method"`, and how many `"steps"` it took and `"rejected"`.

        A master equation adds its `"trace_drift"`.
        """
        return {"method": self._method, **self._counts}

    @property
    def _cure(self) -> str:
        if self._fixed_steps:
            return "Shorten the method's `dt`, or leave it out so that steps adapt"
        return super()._cure

    @property
    def _contents(self) -> str:
        saved = "no states" if self.states is None else f"states {self.states.shape}"
        return f"{self._method}, final {self.final.shape}, {saved}, expect {list(self.expect)}"


def new_result(
    options: Options,
    states: Array | None,
    final: Array,
    expect: dict[Any, Array],
    report: Report,
    stats: dict[str, Array] | None = None,
    kind: Kind = "kets",
) -> Result:
    error, status, steps, rejected = report
    counts = {"steps": steps, "rejected": rejected, **(stats or {})}
    name, fixed = type(options.method).__name__, options.method._fixed_step is not None
    return Result(
        options.times, states, final, expect, error, status, options.tol, counts, name, fixed, kind
    )


def locate(statuses: np.ndarray, status: Status) -> str:
    """The start of a message about the members of a batch that have this status."""
    if statuses.ndim == 0:
        return ""
    places = np.argwhere(statuses == status)
    return f"in {len(places)} of {statuses.size} members, first at {tuple(places[0].tolist())}: "


def tally(statuses: np.ndarray) -> str:
    if statuses.ndim == 0:
        return Status(int(statuses)).name
    codes, counts = np.unique(statuses, return_counts=True)
    return ", ".join(f"{n} {Status(code).name}" for code, n in zip(codes, counts, strict=True))
