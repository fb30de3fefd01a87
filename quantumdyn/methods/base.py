"""What the time loop asks of a method."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from .._reprs import call, public_fields
from ..signals.checks import positive
from .generator import Generator, Interval

_NUMBERS_TO_SPARE = 1 << 27


class Goal(NamedTuple):
    """The accuracy asked of a step."""

    per_time: Array  # the error that a unit of time may add
    tol: Array
    derivatives: int  # the order of the derivatives that must also be within `tol`
    pulled: bool = False  # whether one of them is in reverse mode
    steps: Array | int = 1  # how many equal steps the interval stands for, up to `_stride`
    faint: Array | None = None  # the lanes in which elements far below the norm must be right too
    surveyed_turn: Array | float = 0.0  # how many time scales of users' functions the step covers


class Attempt(NamedTuple):
    """A proposed step. Errors are relative. Those from `_assess` hold for every state."""

    plan: Any  # what `advance` needs
    error: Array  # the part that a shorter step would cure
    rounding: Array
    trusted: Array  # whether the step is short enough for `error` to mean anything
    limit: Array  # the longest step that is likely to be trusted next
    residual: Array | float = 0.0  # further error, which the method keeps small by itself
    strain: Array | float = 0.0  # a further measure that the loop keeps below 1, like `error`
    timing: Array | float = 0.0  # the part of `rounding` that is due to the signals' times


class Method(eqx.Module):
    """The type of all methods: ways to take a step, and to tell how wrong it is."""

    order: ClassVar[int | None]
    """The power of the step in the error over a fixed time, or None for an exact method."""

    # How many steps it likes to be handed at once, and a number that those should be a multiple of.
    _stride: ClassVar[int] = 1
    _coarsening: ClassVar[int] = 1
    # Names in `result.stats`. If there are any, the scratch space is their `(names, lanes)` counts.
    _counted: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        return call(type(self).__name__, **public_fields(self))

    @property
    def centres_energies(self) -> bool:
        """Whether it gains from having the middle of the spectrum moved to zero."""
        return True

    @property
    def fixed_step(self) -> Array | None:
        return None

    def _check(self, generator: Generator) -> None:
        """Raise a `ValueError` if the method does not suit a generator of this structure."""

    def _require(
        self,
        generator: Generator,
        *,
        kets: bool = False,
        constant: bool = False,
        hermitian: bool = False,
    ) -> None:
        lacks = {
            "kets, not a master equation": kets and generator.real,
            "a constant or piecewise-constant `H`, got a smoothly varying signal": (
                constant and generator.varying
            ),
            "an `H` that is known to be Hermitian": hermitian and not generator.hermitian,
        }
        if need := next((need for need, lacking in lacks.items() if lacking), None):
            raise ValueError(f"`method` {type(self).__name__} needs {need}. Leave `method` out")

    def resolves_faint_parts(self, generator: Generator) -> bool:
        """Whether it heeds `Goal.faint`. Its state must then be planes, or a qubit's rotation."""
        return False

    def _stand_in(
        self, generator: Generator, left: Array, proposal: Array
    ) -> tuple["Method", Array] | None:
        """An exact method, and whether it covers what is `left` more cheaply than such steps."""
        return None

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> Array | float:
        """How many of the signals' time scales a step may cover."""
        return 1.0

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        """A cap that the constant drives set for the `left` that remains of the segment."""
        raise NotImplementedError

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Attempt:
        raise NotImplementedError

    def attempt(self, generator: Generator, interval: Interval, goal: Goal, state: Any) -> Attempt:
        """`_assess`, for a method that judges a step by the state at hand."""
        return self._assess(generator, interval, goal)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        """The state after the step in the `accepted` lanes, and the scratch space."""
        raise NotImplementedError

    def saves_in_a_step(self, generator: Generator) -> int:
        """How many save times `advance_past` may be asked for."""
        return 0

    def advance_past(
        self, plan: Any, state: Array, scratch: Any, accepted: Array, fractions: Array
    ) -> tuple[Array, Any]:
        """`advance`, with a state for each of the `(count, lanes)` fractions of the step."""
        raise NotImplementedError

    def _start(self, generator: Generator, initial: Array) -> Any:
        """The method's own form of a state, from planes."""
        return initial

    def _read(self, generator: Generator, state: Any, initial: Array) -> Array:
        """Planes from the method's own form of a state."""
        return state

    def _scratch(self, generator: Generator, state: Any, *, taped: bool = False) -> Any:
        """Space to reuse from step to step. If `taped`, it keeps what a pull-back needs."""
        return None

    def working_numbers(self, generator: Generator) -> int:
        """About how many real numbers one lane holds during a step."""
        raise NotImplementedError


class FixedStepOption(Method):
    """A method that takes plain steps of `dt`, if that is given, and else adapts them."""

    dt: Numbers | None = None

    def __init__(self, *, dt: Any = None) -> None:
        self.dt = None if dt is None else positive(dt, "dt")

    @property
    def fixed_step(self) -> Numbers | None:
        return self.dt


def affordable_states(generator: Generator) -> int:
    """How many states a method may hold for the sake of speed."""
    return _NUMBERS_TO_SPARE // generator.numbers


def select(accepted: Array, new: Any, old: Any) -> Any:
    """`new` in the accepted lanes and `old` in the others."""

    def one(a: Array, b: Array) -> Array:
        return jnp.where(jnp.broadcast_to(accepted, b.shape), a, b)

    return jax.tree.map(one, new, old)
