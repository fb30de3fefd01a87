"""What the two kinds of adjoint share: the state of a backward pass, and their interface."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array

from ...methods.reverse import Derivative, Parameters, Reversed, ReverseStep
from ...methods.step import Scratch, added
from .problem import Problem
from .stepping import Proposal

Place = TypeVar("Place")  # how an adjoint keeps track of where it is


class AdjointState(NamedTuple, Generic[Place]):
    """A backward pass at one time."""

    y: Array
    cotangent: Array
    gradient: Parameters  # from all later times
    scratch: Scratch
    place: Place

    def after(self, step: Reversed, place: Place) -> "AdjointState[Place]":
        gradient = added(self.gradient, step.gradient)
        return AdjointState(step.y, step.cotangent, gradient, step.scratch, place)


class ParametrisedSegment(NamedTuple):
    """The problem within one segment, as a function of the parameters."""

    parameters: Parameters
    problem_at: Callable[[Parameters], Problem]
    derivative: Derivative

    @property
    def problem(self) -> Problem:
        return self.problem_at(self.parameters)

    def step(self, proposal: Proposal) -> ReverseStep:
        return ReverseStep(
            self.parameters,
            lambda parameters: proposal.step_of(self.problem_at(parameters)),
            proposal.goal,
            self.derivative,
        )


class Adjoint(Protocol[Place]):
    """A way to have the state at hand, while the cotangent goes back through time."""

    def start(self, final: Array | None) -> tuple[Array, Scratch, Place]:
        """The state, the scratch space and the place at the last time. `final` may be unknown."""

    def cross(
        self, index: Array, segment: ParametrisedSegment, state: AdjointState[Place]
    ) -> AdjointState[Place]:
        """From the end of the segment with this number to its start."""

    def status(self, place: Place) -> Array:
        """That of each lane, once the pass is over."""
