"""Which method takes the steps of a derivative.

The solve's own does where it can. Otherwise a series does, whose bounds hold for every state and
every perturbation, and which JAX can differentiate to any order.
"""

from collections.abc import Callable

import jax.numpy as jnp

from ...methods import Chebyshev, Exponential, Method, Taylor
from ...methods.taylor import LARGEST_SQUARED, probe_sizes
from .problem import Problem, replace
from .stepping import Mode


def differentiates_itself(problem: Problem, mode: Mode) -> bool:
    return problem.method.differentiates(problem.generator, mode.derivatives, reverse=mode.reverse)


def _method_for(problem: Problem, mode: Mode) -> Method:
    generator = problem.generator
    if differentiates_itself(problem, mode):
        return problem.method
    if generator.varying:
        return Taylor()
    # A smaller system takes long steps by squaring, and a higher derivative needs more terms.
    is_large = generator.hermitian and generator.size > LARGEST_SQUARED
    return Chebyshev() if is_large and mode.reverse and mode.derivatives == 1 else Exponential()


def adapter(problem: Problem, lanes: int, mode: Mode) -> Callable[[Problem], Problem]:
    """A function that prepares this problem, or one with other numbers, for a derivative's pass."""
    method = _method_for(problem, mode)
    sizes = probe_sizes(problem.generator, jnp.broadcast_to(problem.first_time, (lanes,)))

    def adapted(own: Problem) -> Problem:
        generator = replace(method.differentiable_form(own.generator), probe_sizes=sizes)
        return replace(own, generator=generator, method=method)

    return adapted
