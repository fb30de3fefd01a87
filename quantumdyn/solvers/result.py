"""What a solver returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from .._arrays import is_traced
from .._hints import OF_A_RESULT, missing_attribute
from ..engines.choice import Engine
from ..engines.xla.problem import Report, replace
from ..errors import Status, failure, warn_inaccurate, worst_of
from ..measures.arguments import Held
from ..watch.readings import Watch
from ..watch.seen import Seen
from .arguments import Options
from .by_name import ByName
from .marks import marked, tied

Kind = Literal["kets", "density", "channel"]
_Outcome = TypeVar("_Outcome", bound="Outcome")

SINGLE_START = (
    "The initial state was made in single precision, which rounded it: build it again in double "
    "precision, after any `qd.set_precision`, or use a larger `tol`"
)


class StepCounts(NamedTuple):
    """Entries of `stats`, in the unit that the solver's `max_steps` limits. No job stores them."""

    steps: Array
    rejected: Array | None = None  # for a solver that can reject a step


class Outcome(eqx.Module):
    """The base of every solver's result: a pytree of values, and of how well they are known.

    Each has an estimate of its `error`, the `tol` that was asked for, and a `Status` code in
    `status`. Each kind of result says what its `error` measures.
    """

    # What the watch on a truncated space read, if there was one. See `truncation.py`.
    _seen: Seen | None = eqx.field(default=None, kw_only=True)
    _step_counts: StepCounts | None = eqx.field(default=None, kw_only=True)
    _method: str = eqx.field(static=True, kw_only=True)
    _engine: Engine = eqx.field(static=True, default="xla", kw_only=True)
    # Those of its states, or None if the operators were bare matrices.
    _dims: tuple[int, ...] | None = eqx.field(static=True, default=None, kw_only=True)

    if TYPE_CHECKING:
        # Fields of each subclass. A job stores a result's arrays in the order of its fields.
        @property
        def error(self) -> Array: ...
        @property
        def status(self) -> Array: ...
        @property
        def tol(self) -> Array: ...

    else:

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute(f"a `{type(self).__name__}`", name, OF_A_RESULT)

    @property
    def ok(self) -> Array:
        """Whether there are values and `error` is within `tol`."""
        if is_traced(self.status) or not getattr(self.status, "is_fully_addressable", False):
            return self.status == 0
        return jax.device_put(np.asarray(self.status) == 0)  # which compiles nothing

    @property
    def stats(self) -> dict[str, Any]:
        """The names of the `"engine"` and the `"method"`, and what was counted and seen on the way.

        An oscillator adds the largest share seen at its `"top_level"`. A grid adds the most
        probability seen at its `"position_edge"` and its `"momentum_edge"`, and estimates of what
        is `"unresolved"` and `"reflected"`. Each kind of result names its other entries.
        """
        return {"engine": self._engine, "method": self._method, **self._numbers}

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        """The entries of `stats` that are not names."""
        counts = {} if self._step_counts is None else self._step_counts._asdict()
        numbers = {name: count for name, count in counts.items() if count is not None}
        return numbers if self._seen is None else {**numbers, **self._seen.stats}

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
        missed = statuses == worst
        faults = self._faults(missed)
        if worst == Status.FAST_ENVELOPE or (not faults and worst == Status.TRUNCATED):
            faults = [f"{worst.message}.", *faults]
        if not faults or self._misses_tol(missed):
            faults.append(self._shortfall(missed))
        warn_inaccurate(where + " Also, ".join(faults))
        return self

    def _faults(self, members: np.ndarray) -> list[str]:
        """A sentence for each alarm that the watch raised in these members."""
        return [] if self._seen is None else self._seen.faults(members)

    def _held(self, name: str) -> Held:
        """Its states, for a measure that calls it `name`."""
        raise ValueError(
            f"`{name}` must be a state, got a `{type(self).__name__}`. Pick one from it"
        )

    def _misses_tol(self, members: np.ndarray) -> bool:
        """Whether `error` exceeds `tol` in one of these members."""
        error, tol = np.asarray(self.error), np.asarray(self.tol)
        worst = error.reshape(*members.shape, -1).max(-1) if error.ndim > members.ndim else error
        return bool(np.any((worst > tol) & members))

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

    `stats` has the `"steps"` taken and `"rejected"`, and for a master equation its `"trace_drift"`.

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
    expect: dict[Any, Array] = eqx.field(converter=ByName)
    error: Array
    status: Array
    tol: Array
    _counts: dict[str, Array]
    _fixed_steps: bool = eqx.field(static=True)
    _kind: Kind = eqx.field(static=True, default="kets")

    def _held(self, name: str) -> Held:
        if self._kind == "channel":
            raise ValueError(f"`{name}` holds channels. Evolve a state with `qd.mesolve`")
        states, leading = saved(self.states, name), self.status.ndim + 1
        return Held(states, leading, self._kind == "density", self._dims, self.times)

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return self._counts  # They hold the watch's readings too.

    @property
    def _cure(self) -> str:
        rounding = np.asarray(self._counts.get("initial_rounding", 0))
        if np.any(rounding > np.asarray(self.tol) / 2) or np.any(rounding > self.error / 2):
            return SINGLE_START
        if self._fixed_steps:
            return "Shorten the method's `dt`, or leave it out so that steps adapt"
        return super()._cure

    @property
    def _contents(self) -> str:
        states = "no states" if self.states is None else f"states {self.states.shape}"
        return f"{self._method}, final {self.final.shape}, {states}, expect {list(self.expect)}"


def new_result(
    options: Options,
    states: Array | None,
    final: Array,
    expect: dict[Any, Array],
    report: Report,
    dims: tuple[int, ...] | None,
    stats: dict[str, Array] | None = None,
    kind: Kind = "kets",
    watch: Watch | None = None,
    native: str | None = None,
) -> Result:
    """`native` names the native engine's method, if that engine solved."""
    error, status, steps, rejected, readings, counted = report
    counts = {"steps": steps, "rejected": rejected, **(stats or {})}
    seen = None if watch is None or readings is None else watch.seen(readings)
    if seen is not None:
        counts |= seen.stats
    if options.initial_rounding is not None:
        counts["initial_rounding"] = options.initial_rounding
    if counted is not None:
        counts |= dict(zip(options.method.counters, counted, strict=True))
    name = native or type(options.method).__name__
    fixed = not native and options.method.fixed_step is not None
    values = (options.times, states, final, expect, error, status, options.tol)
    engine: Engine = "native" if native else "xla"
    return Result(
        *values, counts, fixed, kind, _dims=dims, _seen=seen, _method=name, _engine=engine
    )


def answering_for_all(
    outcome: _Outcome, answers: tuple[str, ...] = ("states", "final", "expect")
) -> _Outcome:
    """With its status marked for a sweep, in place of those of its `covered` solves.

    `answers` names the fields that the mark is `tied` to, by default those of a `Result`.
    """
    status = marked(outcome.status)
    fields = {name: tied(getattr(outcome, name), status) for name in answers}
    return replace(outcome, **fields, status=status)


def saved(states: Array | None, name: str) -> Array:
    """A result's `states`, for a measure that calls it `name`."""
    if states is None:
        raise ValueError(
            f"`{name}` has no states. Solve with `save_states=True`, or pass its `final`"
        )
    if not eqx.is_array(states):
        raise ValueError(f"`{name}` holds matrix product states, whose measures are in `qd.mps`")
    return states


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
