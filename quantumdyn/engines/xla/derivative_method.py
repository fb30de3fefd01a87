"""Which method takes the steps of a derivative.

The solve's own method names one where it can. Otherwise a series does, whose bounds hold for every
state and every perturbation, and which JAX can differentiate to any order.
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from ...methods import Chebyshev, Exponential, Method, Taylor
from ...methods.generator import Drive
from ...methods.reverse import Derivative
from ...methods.taylor import LARGEST_SQUARED, probe_sizes
from .problem import Problem, replace
from .stepping import Mode


def described(problem: Problem, moved: Collection[int], mode: Mode) -> Derivative:
    """The derivative by the leaves of the problem that have these numbers."""
    flags = problem.flagged(moved)

    def by_matrices(drives: tuple[Drive, ...]) -> bool:
        return any(jax.tree.leaves([drive.kernel for drive in drives]))

    has_a_field = any(drive.is_field for drive in problem.generator.drives)
    by_others = flags.initial or has_a_field or by_matrices(flags.generator.drives)
    return Derivative(
        mode.derivatives, mode.reverse, not by_others, by_matrices(flags.generator.varying)
    )


def _method_for(problem: Problem, derivative: Derivative) -> Method:
    generator = problem.generator
    if (own := problem.method.for_derivative(generator, derivative)) is not None:
        return own
    if generator.varying:
        return Taylor()
    # A smaller system takes long steps by squaring, and a higher derivative needs more terms.
    is_large = generator.hermitian and generator.size > LARGEST_SQUARED
    return Chebyshev() if is_large and derivative.is_a_gradient else Exponential()


def adapter(problem: Problem, lanes: int, derivative: Derivative) -> Callable[[Problem], Problem]:
    """A function that prepares this problem, or one with other numbers, for a derivative's pass."""
    method = _method_for(problem, derivative)
    sizes = probe_sizes(problem.generator, jnp.broadcast_to(problem.first_time, (lanes,)))

    def adapted(own: Problem) -> Problem:
        generator = replace(method.differentiable_form(own.generator), probe_sizes=sizes)
        return replace(own, generator=generator, method=method)

    return adapted
