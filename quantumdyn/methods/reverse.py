"""What a method is given, and gives back, in a step of reverse mode.

The *cotangent* λ, or adjoint state, is the gradient of the loss by the state y. Through a step
y' = U(θ) y it goes back as λ = U†λ', and the step adds Re⟨λ'|∂U/∂θ|y⟩ to the gradient by the
parameters θ. If U is unitary, the step S = U† backward in time gives both y = Sy' and λ = Sλ', and
the same contribution is -Re⟨λ|∂S/∂θ|y'⟩.

So `Method.undo` is given the step S, whose interval has a negative length, with y' and λ'.
`Method.pull_back` is given the forward step U, with y, y' and λ'.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from ..linalg import planes
from .generator import Generator, Interval
from .step import Attempt, Goal, Plan, Scratch, State, Tree, select

# The arrays that the loss is differentiated by, each with a last axis of lanes or of length one.
Parameters: TypeAlias = list[Array]


class Derivative(NamedTuple):
    """What is known of a derivative before it is traced."""

    order: int
    reverse: bool  # whether it is in reverse mode
    # Whether it is only by times and by scalar signals, so that H changes by known matrices.
    by_signals_alone: bool
    by_driven_matrices: bool  # whether it is by the elements of one that has a smooth signal

    @property
    def is_a_gradient(self) -> bool:
        return self.reverse and self.order == 1


class Reversed(NamedTuple):
    """The outcome of a step of reverse mode. Lanes that were not accepted are as before."""

    y: Array  # at the earlier end of the step
    cotangent: Array
    gradient: Parameters  # what this step adds
    scratch: Scratch


class ReverseStep(NamedTuple):
    """A step as a function of the parameters."""

    parameters: Parameters
    at: Callable[[Parameters], tuple[Generator, Interval]]
    goal: Goal
    derivative: Derivative

    def now(self) -> tuple[Generator, Interval]:
        return self.at(self.parameters)

    def linearised(
        self, attempt: Callable[[Generator, Interval, Goal, State], Attempt], y: Array
    ) -> tuple[Attempt, Callable[[Plan], Parameters]]:
        """An attempt, and the map from a cotangent of its `plan.inputs` to the gradient."""

        def inputs(parameters: Parameters) -> tuple[Plan, Attempt]:
            attempted = attempt(*self.at(parameters), self.goal, y)
            return attempted.plan.inputs, attempted

        _, vjp, attempted = jax.vjp(inputs, self.parameters, has_aux=True)
        return attempted, lambda cotangent: vjp(cotangent)[0]

    def vjp(
        self, f: Callable[[Generator, Interval], Tree]
    ) -> tuple[Tree, Callable[[Tree], Parameters]]:
        """`f` of the step, and the map from its cotangent to the gradient."""
        value, vjp = jax.vjp(lambda parameters: f(*self.at(parameters)), self.parameters)
        return value, lambda cotangent: vjp(cotangent)[0]

    def backward(self) -> "ReverseStep":
        """The same step, from its end to its start."""

        def at(parameters: Parameters) -> tuple[Generator, Interval]:
            generator, (t, dt, h) = self.at(parameters)
            return generator, Interval(t, dt + h, -h)

        return self._replace(at=at)

    def by_lane(self, lanes: int) -> "ReverseStep":
        """With each lane's own copy of the parameters, so that a rejected one can be left out."""
        copies = [jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in self.parameters]
        return self._replace(parameters=copies)

    def gathered(self, by_lane: Parameters, accepted: Array) -> Parameters:
        """The gradient, from that of `by_lane`. A rejected lane may hold NaN."""
        kept = select(accepted, by_lane, [jnp.zeros_like(x) for x in by_lane])
        pairs = zip(kept, self.parameters, strict=True)
        return [x if x.shape == own.shape else x.sum(-1, keepdims=True) for x, own in pairs]


def exponential_vjp(a: Array, norm: Array, y: Array, cotangent: Array) -> tuple[Array, Array]:
    """The cotangents of `y` and of the matrix `a`, given that of exp(a) y.

    The transpose of the Fréchet derivative of exp at A is its derivative at A†, so forward mode
    through scaling and squaring gives it (Higham, Functions of Matrices, chapter 10).
    """
    after, before = (x.reshape(*a.shape[:2], *x.shape[2:]) for x in (cotangent, y))
    adjoint, by_matrix = jax.jvp(
        lambda x: planes.expm(x, norm),
        (planes.adjoint(a),),
        (planes.matmul(after, planes.adjoint(before)),),
    )
    return planes.matmul(adjoint, cotangent), by_matrix
