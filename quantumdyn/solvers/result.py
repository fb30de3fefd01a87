"""What a solver returns."""

from typing import TYPE_CHECKING, Any, Literal, Self

import equinox as eqx
import numpy as np
from jax import Array

from .._arrays import is_traced
from ..errors import Status, failure, warn_inaccurate, worst_of
from .arguments import Options
from .problem import Report

Kind = Literal["kets", "density", "channel"]

_EDGE_CURES = {
    "position_edge": (
        "the ends of the grid",
        "Make the grid longer, add a `qd.grid.absorber`, or list the axis as `periodic` if it is",
    ),
    "momentum_edge": ("the grid's highest momenta", "Use more points, for a finer spacing"),
}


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
        worst = Status(int(worst_of(statuses)))
        if worst == Status.OK:
            return self
        where = locate(statuses, worst)
        if not worst.has_values:
            raise self._failure(worst, where)
        warn_inaccurate(where + self._shortfall(statuses == worst))
        return self

    def _shortfall(self, missed: np.ndarray) -> str:
        """What is inaccurate about the `missed` members, and the cure."""
        return f"{self._excess(missed)}. {self._cure}."

    def _excess(self, missed: np.ndarray) -> str:
        error = np.broadcast_to(self.error, missed.shape)[missed].max()
        tol = np.broadcast_to(self.tol, missed.shape)[missed].min()
        return f"the estimated error {error:.1e} exceeds `tol` = {tol:.1e}"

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
    _edge_limit: float = eqx.field(static=True, default=np.inf)
    _dims: tuple[int, ...] | None = eqx.field(static=True, default=None)

    @property
    def stats(self) -> dict[str, Any]:
        """The name of the `"method"`, and how many `"steps"` it took and `"rejected"`.

        A master equation adds its `"trace_drift"`, and a grid the most probability seen at its
        edges, as `"position_edge"` and `"momentum_edge"`.
        """
        return {"method": self._method, **self._counts}

    def _shortfall(self, missed: np.ndarray) -> str:
        faults = []
        for name, (edge, cure) in _EDGE_CURES.items():
            reached = np.broadcast_to(self._counts.get(name, 0), missed.shape)[missed].max()
            if reached > self._edge_limit:
                faults.append(
                    f"a probability of {reached:.1e} reached {edge}, where the state wraps around; "
                    f"`edge_limit` is {self._edge_limit:.1e}. {cure}."
                )
        if not faults or np.any(self.error > self.tol):
            faults.append(super()._shortfall(missed))
        return " Also, ".join(faults)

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
    dims: tuple[int, ...] | None,
    stats: dict[str, Array] | None = None,
    kind: Kind = "kets",
    edge_limit: float = np.inf,
) -> Result:
    error, status, steps, rejected, edges, counted = report
    counts = {"steps": steps, "rejected": rejected, **(stats or {})}
    if edges is not None:
        counts |= dict(zip(_EDGE_CURES, edges, strict=True))
    if counted is not None:
        counts |= dict(zip(options.method._counted, counted, strict=True))
    name, fixed = type(options.method).__name__, options.method._fixed_step is not None
    values = (options.times, states, final, expect)
    return Result(*values, error, status, options.tol, counts, name, fixed, kind, edge_limit, dims)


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
