"""The Wigner and Husimi functions of an oscillator, with a = (x + ip)/√2."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, is_traced, namespace, numpy_rules, without_derivatives
from .._precision import complex_dtype, real_dtype
from .._programs import bounded_jit
from ..devices.resources import require_memory
from ..linalg import either
from ..linalg.elementary import phase_factor
from ..operators.inputs import NumbersLike
from ..operators.tails import log_factorials
from .arguments import Stack, StateLike, as_stack

# Past the last level's turning point by this much, a wave function is below rounding.
_MARGIN = 7.0
_NUMBERS_AT_ONCE = 1 << 20
# Beyond this many values of wave functions, compiling their recurrence is quicker than NumPy.
_MOST_IN_NUMPY = 1 << 26
# Double precision holds exp(-x) up to about this x.
_LARGEST_EXPONENT = 700


def wigner(state: StateLike, x: NumbersLike, p: NumbersLike) -> Array:
    """The `(len(p), len(x))` Wigner function of one oscillator's ket or density matrix.

    It is W(x, p) = ∫ ⟨x - y|ρ|x + y⟩ exp(2ipy) dy / π, at the vectors `x` and `p`.

    With a = (x + ip)/√2, it integrates to one over x and p. Its rows are those of
    `matplotlib.pyplot.pcolormesh(x, p, W)`. Reduce a composite state with `ptrace` first. A result
    stands for each of its saved states.

    Examples:
        >>> print(f"{qd.wigner(qd.basis(5, 1), [0.0], [0.0])[0, 0]:.4f}")
        -0.3183
    """
    stack, x, p = _as_arguments(state, x, p)
    n, nodes, count = stack.levels, len(_nodes(stack.levels)[0]), len(stack.values)
    _require_room(stack, 3 * n * nodes, 3 * len(x) * len(p) + 4 * (len(x) + len(p)) * nodes, x, p)
    in_numpy = count * n * nodes * len(x) <= _MOST_IN_NUMPY and not is_traced((stack.values, x, p))
    return stack.shaped((_wigner if in_numpy else _compiled_wigner)(stack.values, x, p))


def qfunc(state: StateLike, x: NumbersLike, p: NumbersLike) -> Array:
    """The `(len(p), len(x))` Husimi function ⟨α|ρ|α⟩/2π, at α = (x + ip)/√2.

    It integrates to one over x and p. The arguments are those of `wigner`.

    Examples:
        >>> print(f"{qd.qfunc(qd.coherent(30, 2**0.5), [2.0], [0.0])[0, 0]:.4f}")
        0.1592
    """
    stack, x, p = _as_arguments(state, x, p)
    _require_room(stack, 12 * stack.levels * len(p), 2 * len(x) * len(p), x, p)
    husimi = _compiled_husimi if is_traced((stack.values, x, p)) else _husimi
    return stack.shaped(husimi(stack.values, x, p))


def _as_arguments(
    state: StateLike, x: NumbersLike, p: NumbersLike
) -> tuple[Stack, Numbers, Numbers]:
    x, p = as_numbers(x, "x", real=True, ndim=1), as_numbers(p, "p", real=True, ndim=1)
    stack = as_stack(state, "state")
    if sum(size > 1 for size in stack.dims or ()) > 1:
        raise ValueError(
            f"`state` must be that of one oscillator, got dims {stack.dims}. Reduce it with "
            "`qd.ptrace` first"
        )
    return stack, x, p


def _require_room(stack: Stack, waves: int, picture: int, x: Numbers, p: Numbers) -> None:
    """For so many real numbers in each state's wave functions, and in its picture."""
    count, reduce = len(stack.values), "Reduce a composite state with `qd.ptrace`"
    require_memory(
        {
            f"the wave functions of {stack.levels} levels. {reduce}": count * waves,
            f"{len(p)} × {len(x)} values. Use fewer points in `x` and `p`": count * picture,
        }
    )


def _for_each(f: Callable[[Numbers], Numbers], x: Numbers, numbers: int) -> Numbers:
    """`f` of a vector of positions, a few at a time, where each needs so many numbers."""
    at_once = max(_NUMBERS_AT_ONCE // numbers, 1)
    if namespace(x) is np:
        return np.concatenate([f(x[i : i + at_once]) for i in range(0, max(len(x), 1), at_once)])
    return lax.map(jax.checkpoint(lambda one: f(one[None])[0]), x, batch_size=at_once)


def _nodes(levels: int) -> tuple[np.ndarray, float]:
    """The points y of the integral below, and the largest x or p that these levels reach."""
    reach = math.sqrt(2 * levels) + _MARGIN
    step = math.pi / (2 * reach)
    return step * np.arange(-math.ceil(reach / step), math.ceil(reach / step) + 1), reach


@numpy_rules()
def _wigner(states: Numbers, x: Numbers, p: Numbers) -> Numbers:
    """∫ ⟨x + y|ρ|x - y⟩ exp(-2ipy) dy / π. It has no fast part, so trapezoids are exact."""
    n = states.shape[1]
    nodes, reach = _nodes(n)
    y, step = nodes.astype(x.dtype), math.pi / (2 * reach)

    def overlaps(x: Numbers) -> Numbers:
        """`(positions, states, nodes)`."""
        waves = _hermite_functions(n, x[:, None] + y).swapaxes(0, 1)
        if states.ndim == 2:
            wave = states @ waves
            return wave * wave[..., ::-1].conj()
        return (waves[:, None] * (states @ waves[:, None, :, ::-1])).sum(2)

    rows = _for_each(overlaps, x, len(states) * n * len(y))
    values = (phase_factor(-2 * p[:, None] * y) @ rows.transpose(1, 2, 0)).real * (step / math.pi)
    # Further out, the sum would repeat itself.
    return namespace(values).where(abs(p)[:, None] > reach, 0, values)


def _hermite_functions(count: int, x: Numbers) -> Numbers:
    """The first wave functions of the oscillator. Their size is kept apart, lest it underflow."""
    xp = namespace(x)

    def higher(carry: tuple[Numbers, ...], k: Numbers) -> tuple[tuple[Numbers, ...], Numbers]:
        below, here, log_size = carry
        above = xp.sqrt(2 / (k + 1)) * x * here - xp.sqrt(k / (k + 1)) * below
        size = without_derivatives(xp.maximum(abs(above), 1))
        return (here / size, above / size, log_size + xp.log(size)), here * xp.exp(log_size)

    start = (xp.zeros_like(x), xp.full_like(x, math.pi**-0.25), -(x**2) / 2)
    return either.scan(higher, start, np.arange(count, dtype=x.dtype))[1]


@numpy_rules()
def _husimi(states: Numbers, x: Numbers, p: Numbers) -> Numbers:
    n = states.shape[1]

    def values(x: Numbers) -> Numbers:
        """`(positions, states, momenta)`."""
        bras = _coherent_bras((x[:, None] - 1j * p) / math.sqrt(2), n)
        if states.ndim == 2:
            amplitudes = states @ bras.swapaxes(1, 2)
            return amplitudes.real**2 + amplitudes.imag**2
        return ((bras[:, None] @ states) * bras[:, None].conj()).real.sum(-1)

    return _for_each(values, x, len(states) * n * max(len(p), 1)).transpose(1, 2, 0) / (2 * math.pi)


def _coherent_bras(conjugates: Numbers, n: int) -> Numbers:
    """α*ᵏ exp(-|α|²/2)/√k! along a last axis: by products, or by logarithms lest they vanish."""
    halves = (conjugates.real**2 + conjugates.imag**2)[..., None] / 2
    if namespace(halves) is np and halves.max(initial=0) < _LARGEST_EXPONENT:
        steps = conjugates[..., None] * np.arange(1, n) ** -0.5
        return np.concatenate([np.exp(-halves), steps], -1).cumprod(-1)
    powers, logs = either.scaled_powers(conjugates, np.arange(n))
    return powers * namespace(logs).exp(logs - log_factorials(n) / 2 - halves)


def _in_working_precision(f: Callable[..., Numbers]) -> Callable[..., Array]:
    def typed(states: Array, x: Array, p: Array) -> Array:
        return f(jnp.asarray(states, complex_dtype()), *(v.astype(real_dtype()) for v in (x, p)))

    return bounded_jit(typed)


_compiled_wigner, _compiled_husimi = map(_in_working_precision, (_wigner, _husimi))
