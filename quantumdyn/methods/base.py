"""What the time loop asks of a method.

A step has two phases, since each member of a batch accepts or rejects it for itself. `attempt`
plans the step and estimates its error. The loop judges that, and `advance` then moves the members
that passed. Reverse mode has hooks of its own, whose arguments are in `reverse.py`.

States are *planes* `(levels, 2, columns, lanes)`: see `linalg/planes.py`. A *lane* is one member
of a batch, and arrays with no stated shape hold one number for each lane.
"""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers
from .._reprs import call, public_fields
from ..signals.checks import positive
from .generator import Generator, Interval
from .reverse import Derivative, Reversed, ReverseStep
from .step import Attempt, Goal, Plan, Scratch, State, select

# The real numbers, 1 GB in double precision, that a method may hold merely to be faster.
_NUMBERS_TO_SPARE = 1 << 27


class Method(eqx.Module):
    """The type of all methods: ways to take a step, and to tell how wrong it is.

    A method of your own needs only `order` and `attempt`. The other hooks have defaults. See
    "Adding a method" in CONTRIBUTING.md.
    """

    order: ClassVar[int | None]
    """The power of the step in the error over a fixed time, or None for an exact method."""

    # One attempt may stand for a *run* of up to `steps_in_a_run` equal steps. Their number is a
    # multiple of `coarsening` where possible, so that longer steps can check them.
    steps_in_a_run: ClassVar[int] = 1
    coarsening: ClassVar[int] = 1
    # Names in `result.stats`. If there are any, the scratch space is their `(names, lanes)` counts.
    counters: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        return call(type(self).__name__, **public_fields(self))

    # Taking a step.

    def check(self, generator: Generator) -> None:
        """Raise a `ValueError` if the method does not suit a generator of this structure."""

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        """A cap on the step from the time `t`, with `left` to go until the next edge or save."""
        return jnp.full_like(t, np.inf)

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        """Plan the step over an `interval`, and estimate its error relative to the state's norm."""
        raise NotImplementedError

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        """Carry out the plan in the `accepted` lanes. By default the plan is the new state."""
        return select(accepted, plan, state), scratch

    # The cost.

    def working_numbers(self, generator: Generator) -> int:
        """About how many real numbers one lane holds during a step. It sizes a sweep's chunks."""
        return 12 * generator.numbers

    # Derivatives.

    def for_derivative(self, generator: Generator, derivative: Derivative) -> "Method | None":
        """The method that takes a derivative's steps, or None to leave them to a power series.

        One that is returned for reverse mode needs `undo`, and `pull_back` unless H is Hermitian.
        """
        return None

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        """Attempt a unitary step backward in time, for the state and its cotangent together.

        The function that it returns carries the step out, given the lanes that were accepted.
        """
        raise NotImplementedError

    def pull_back(
        self,
        step: ReverseStep,
        ends: tuple[Array, Array],
        cotangent: Array,
        scratches: tuple[Scratch, Scratch],
        accepted: Array,
    ) -> Reversed:
        """Carry a cotangent back through a forward step, given the states at both its `ends`.

        This serves motion that is not unitary. There are two scratch spaces, since XLA would copy
        one that is used twice.
        """
        raise NotImplementedError

    def differentiable_form(self, generator: Generator) -> Generator:
        """The generator as this method needs it for a derivative."""
        return generator.without_pauli()

    # Refinements, which save time or widen what the error covers.

    @property
    def fixed_step(self) -> Numbers | None:
        """The length of every step, or None if steps adapt to `tol`."""
        return None

    @property
    def centres_energies(self) -> bool:
        """Whether it gains from having the middle of the spectrum moved to zero."""
        return True

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> Array | float:
        """How many of the signals' time scales a step may cover, and not miss a feature."""
        return 1.0

    def longest_run(self, generator: Generator, t: Array, goal: Goal) -> Array | float:
        """A cap on the time that a whole run of steps covers."""
        return np.inf

    def resolves_faint_parts(self, generator: Generator) -> bool:
        """Whether it heeds `Goal.faint`. Its state must then be planes, or a qubit's rotation."""
        return False

    def alternative(
        self, generator: Generator, left: Array, proposal: Array
    ) -> tuple["Method", Array] | None:
        """Another method, and whether it covers what is `left` more cheaply than such steps."""
        return None

    def saves_in_a_step(self, generator: Generator) -> int:
        """How many states inside a step `advance_past` can give."""
        return 0

    def advance_past(
        self, plan: Plan, state: Array, scratch: Scratch, accepted: Array, fractions: Array
    ) -> tuple[Array, Scratch]:
        """`advance` with dense output: a state for each of `(count, lanes)` parts of the step."""
        raise NotImplementedError

    def own_state(self, generator: Generator, initial: Array) -> State:
        """The method's own form of the initial planes, such as a qubit's rotation so far."""
        return initial

    def as_planes(self, generator: Generator, state: State, initial: Array) -> Array:
        """The planes that a state in the method's own form stands for."""
        return state

    def new_scratch(self, generator: Generator, state: State, *, taped: bool = False) -> Scratch:
        """Space to reuse from step to step. If `taped`, it keeps every term of a series."""
        return None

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


class FixedStepOption(Method):
    """A method that takes plain steps of `dt`, if that is given, and else adapts them."""

    dt: Numbers | None = None

    def __init__(self, *, dt: float | Array | None = None) -> None:
        self.dt = None if dt is None else positive(dt, "dt")

    @property
    def fixed_step(self) -> Numbers | None:
        return self.dt


def affordable_states(generator: Generator) -> int:
    """How many states a method may hold for the sake of speed."""
    return _NUMBERS_TO_SPARE // generator.numbers
