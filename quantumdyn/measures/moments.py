"""The mean and the variance of an observable."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced, numpy_rules
from ..operators.constant import as_constant
from ..operators.driven import TimeOperator, TimeOperatorLike, as_moving, as_time_operator
from ..operators.on_host import acted_soonest
from ..operators.symmetry import acts_hermitian
from .arguments import Stack, StateLike, as_stack, is_far_from_hermitian


@numpy_rules()
def expect(A: TimeOperatorLike, state: StateLike) -> Array:
    """⟨ψ|A|ψ⟩ or tr(Aρ). Nothing is normalised.

    It is real if `A` is known to be Hermitian, unless `state` is a concrete matrix that is not.

    Args:
        A: An operator. For a result it may depend on time.
        state: A ket, a matrix, or a result, which stands for each of its saved states.

    Returns:
        A number for an `(n,)` ket or an `(n, n)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> result = qd.sesolve(qd.sigmax(), qd.basis(2, 0), [0, 0.5, 1])
        >>> print(qd.expect(qd.sigmaz(), result).round(3))
        [ 1.     0.54  -0.416]
    """
    stack = as_stack(state, "state", any_matrix=True)
    A = _as_observable(A, stack)
    values = _against(stack, _acted(A, stack, stack.values))
    is_concrete_matrix = stack.is_density and not is_traced(stack.values)
    if A.hermitian and not (is_concrete_matrix and is_far_from_hermitian(stack.values)):
        values = values.real
    for _, a in A._terms:
        if a._asserted:
            values = jnp.where(acts_hermitian(a._kernel), values, np.nan)
    return stack.shaped(values)


@numpy_rules()
def variance(A: TimeOperatorLike, state: StateLike) -> Array:
    """⟨ΔA†ΔA⟩ with ΔA = A - ⟨A⟩, in a normalised state. For a Hermitian `A` it is ⟨A²⟩ - ⟨A⟩².

    The arguments are those of `expect`.

    Returns:
        A real number for an `(n,)` ket or an `(n, n)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> print(f"{qd.variance(qd.number(1200), qd.coherent(1200, 30)):.4f}")
        900.0000
    """
    stack = as_stack(state, "state")
    A = _as_observable(A, stack)
    images = _acted(A, stack, stack.values)
    means = _against(stack, images).reshape(-1, *[1] * (images.ndim - 1))
    # The mean goes first, so that a small spread about a large mean keeps its digits.
    deviations = images - means * stack.values
    if not stack.is_density:
        return stack.shaped((deviations.conj() * deviations).real.sum(-1))
    mirrored = deviations.conj().swapaxes(1, 2)  # ρ ΔA†
    return stack.shaped(_against(stack, _acted(A, stack, mirrored) - means * mirrored).real)


def _as_observable(A: TimeOperatorLike, stack: Stack) -> TimeOperator:
    if stack.times is None and isinstance(A, TimeOperator):
        raise ValueError("`A` depends on time. Take it at one time, as `A(t)`, or pass a result")
    A = as_moving(as_constant(A, "A"), "A") if stack.times is None else as_time_operator(A, "A")
    if stack.levels != A.shape[0]:
        shape = stack.values.shape[1:]
        raise ValueError(f"`state` must have {A.shape[0]} levels like `A`, got shape {shape}")
    if stack.dims and len(stack.dims) > 1 and A._dims and stack.dims != A.dims:
        raise ValueError(f"`state` must have dims {A.dims}, got {stack.dims}")
    return A


def _acted(A: TimeOperator, stack: Stack, values: Numbers) -> Numbers:
    """A times each of the `values`, which are shaped like the stack's, at its own time."""
    levels_first = values.swapaxes(0, 1)
    total: Numbers = None
    for signal, a in A._terms:
        image = acted_soonest(a._kernel, levels_first.reshape(stack.levels, -1))
        image = _fetched(image).reshape(levels_first.shape).swapaxes(0, 1)
        if signal is not None:
            factors = _fetched(signal(stack.times)) * np.ones(stack.shape)
            image = image * factors.reshape(-1, *[1] * (image.ndim - 1))
        total = image if total is None else total + image
    return total


def _fetched(values: Numbers) -> Numbers:
    return values if is_traced(values) else np.asarray(values)


def _against(stack: Stack, images: Numbers) -> Numbers:
    """⟨ψ|image⟩ for kets, and the image's trace for matrices."""
    if stack.is_density:
        return images.trace(axis1=1, axis2=2)
    return (stack.values.conj() * images).sum(-1)
