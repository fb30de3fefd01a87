"""The usual states. A ket is a complex array `(n,)`, and a density matrix `(n, n)`."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import (
    Numbers,
    as_integer,
    as_numbers,
    is_qutip,
    is_scipy_sparse,
    is_traced,
    namespace,
    without_derivatives,
)
from ._precision import complex_dtype, real_dtype
from ._staging import LARGEST_CONSTANT, as_jax, is_staging
from .devices.resources import require_memory
from .linalg.split import Split
from .operators.constant import Operator, OperatorLike, as_dims
from .operators.explicit import Banded
from .operators.inputs import NumbersLike
from .operators.rounding import as_coarse_as
from .operators.tails import coherent_tail, if_it_fits, log_factorials, thermal_tail


def state_array(x: Any, name: str) -> Numbers:
    """`x` as a 1-d or 2-d array, or a `ValueError` that calls it `name`."""
    if isinstance(x, Operator):
        return x.to_dense() if is_traced(x) else np.asarray(x)
    if is_qutip(x):
        if not (x.isket or x.isoper):
            raise ValueError(f"`{name}` must be a ket or an operator, got a QuTiP {x.type}")
        x = x.full().ravel() if x.isket else x.full()
    array = as_numbers(x.toarray() if is_scipy_sparse(x) else x, name)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"`{name}` must be a 1-d or 2-d array, got shape {array.shape}. "
            "To batch, use `jax.vmap` or `qd.sweep`"
        )
    return array


def ket_or_dm(x: Any, name: str) -> Array:
    """`x` as a ket `(n,)` or a density matrix `(n, n)`."""
    return jnp.asarray(host_ket_or_dm(x, name), complex_dtype())


def host_ket_or_dm(x: Any, name: str) -> Numbers:
    """The same, still on the host if it is concrete."""
    array = state_array(x, name)
    if array.shape[1:] == (1,):
        return array[:, 0]
    if array.ndim == 2 and array.shape[0] != array.shape[1]:
        raise ValueError(
            f"`{name}` must be a ket (n,) or a density matrix (n, n), got shape {array.shape}. "
            "For states at several times, pass the result itself, or use `jax.vmap`"
        )
    return array


def require_dims(state: Any, name: str, operator: Any) -> None:
    """Refuse a QuTiP state whose factors differ from the operator's."""
    dims = tuple(state.dims[0]) if is_qutip(state) else ()
    if len(dims) > 1 and operator._dims and dims != operator.dims:
        raise ValueError(f"`{name}` must have dims {operator.dims}, got {dims}")


def basis(n: int | Sequence[int], k: Any) -> Array:
    """The `(n,)` ket |k⟩ of level `k`. With dims as `n`, `k` lists a level for each factor.

    A traced `k` that is out of range gives NaN.

    Examples:
        >>> print(qd.basis((2, 3), (1, 0)).real)  # the first factor is the most significant
        [0. 0. 0. 1. 0. 0.]
    """
    dims = as_dims(n)
    levels = list(k) if isinstance(k, list | tuple) or np.ndim(k) else [k]
    if len(levels) != len(dims):
        raise ValueError(f"`k` must give one level for each of the dims {dims}, got {k}")
    require_memory({f"a ket of {math.prod(dims)} levels": 3 * math.prod(dims)})
    if not is_traced(levels) and (math.prod(dims) <= LARGEST_CONSTANT or not is_staging()):
        place = 0
        for size, level in zip(dims, levels, strict=True):
            place = place * size + as_integer(level, "k", below=size)
        return as_jax(np.eye(1, math.prod(dims), place, complex_dtype())[0])
    ket = jnp.ones(1, real_dtype())
    for size, level in zip(dims, levels, strict=True):
        if is_traced(level):
            hit = jnp.arange(size, dtype=level.dtype) == level
            factor = jnp.where(hit.any(), hit.astype(real_dtype()), np.nan)
        else:
            factor = jnp.asarray(
                np.arange(size) == as_integer(level, "k", below=size), real_dtype()
            )
        ket = factor if len(ket) == 1 else jnp.kron(ket, factor)
    return ket.astype(complex_dtype())


def coherent(n: int, alpha: Any, *, exact_cut: bool = False) -> Array:
    """The coherent state |α⟩ ∝ Σ αᵏ/√k! |k⟩, cut to `n` levels and normalised.

    If five or more levels leave out over 1e-3 of it, a warning names a size that fits, and a traced
    `alpha` gives NaN. With `exact_cut`, the cut state is what is meant.

    Returns:
        An `(n,)` ket.

    Examples:
        >>> print(f"{qd.expect(qd.destroy(30), qd.coherent(30, 1 + 2j)):.4f}")  # ⟨a⟩ = α
        1.0000+2.0000j
    """
    n, alpha = as_integer(n, "n", least=1), as_numbers(alpha, "alpha", ndim=0)
    ket = as_jax(coherent_amplitudes(n, alpha))
    return ket if exact_cut else if_it_fits(ket, n, coherent_tail, alpha, "the coherent state")


def coherent_amplitudes(n: int, alpha: Numbers) -> Numbers:
    """αᵏ/√k! for k below `n`, normalised. A concrete state is worked out on the host."""
    require_memory({f"a ket of {n} levels": 12 * n})
    xp, z = namespace(alpha), alpha + 0j
    levels = xp.arange(n, dtype=z.real.dtype)
    # Products overflow for a large alpha, and logarithms have no derivative at zero.
    small = xp.abs(z) < 1
    with np.errstate(all="ignore"):
        ratios = xp.where(small, z, 0) / xp.sqrt(levels[1:]).astype(z.dtype)
        products = xp.cumprod(xp.concatenate([xp.ones(1, z.dtype), ratios]))
        logs = levels.astype(z.dtype) * xp.log(xp.where(small, 1, z))
        logs -= (log_factorials(n) / 2).astype(z.dtype)
        ket = xp.where(small, products, xp.exp(logs - logs.real.max().astype(z.dtype)))
        return ket / xp.sqrt((ket.conj() * ket).sum())


def thermal_dm(n: int, mean: Any, *, exact_cut: bool = False) -> Array:
    """The thermal state of `mean` quanta, cut to `n` levels and normalised.

    One that does not fit is treated as in `coherent`.

    Returns:
        The diagonal `(n, n)` matrix ρ ∝ Σ (mean / (1 + mean))ᵏ |k⟩⟨k|.

    Examples:
        >>> print(qd.thermal_dm(30, 1.0).diagonal()[:3].real.round(3))
        [0.5   0.25  0.125]
    """
    n, mean = as_integer(n, "n", least=1), as_numbers(mean, "mean", real=True, ndim=0)
    if not is_traced(mean) and not mean >= 0:
        raise ValueError(f"`mean` must be at least 0, got {mean}")
    require_memory({f"a density matrix of {n} levels": 3 * n**2})
    xp = namespace(mean)
    ratio = xp.where(mean >= 0, mean / (1 + mean), np.nan)
    weights = xp.cumprod(xp.where(np.arange(n) == 0, 1, ratio))
    if not exact_cut:
        weights = if_it_fits(weights, n, thermal_tail, mean, "the thermal state")
    return as_jax(xp.diag(weights / weights.sum()))


class Overlap(eqx.Module):
    """An observable for `sesolve` whose value is the amplitude ⟨ket|ψ(t)⟩.

    With the initial state as `ket` it is the autocorrelation, and no state need be saved for it.
    For `qd.mps.evolve`, `ket` is an `MPS`.

    `ket` has the shape `(n,)`, and its entry in `result.expect` holds `(len(times),)` complex
    numbers.

    Examples:
        >>> seen = {"c": qd.Overlap([1, 0])}
        >>> result = qd.sesolve(qd.sigmaz(), [1, 0], [0, 1], observables=seen)
        >>> print(f"{result.expect['c'][-1]:.4f}")  # exp(-it)
        0.5403-0.8415j
    """

    _bra: Any  # an operator with it as the diagonal, or an `MPS` as it came

    def __init__(self, ket: Any) -> None:
        if hasattr(ket, "to_ket"):
            self._bra = ket
            return
        array = state_array(ket, "ket")
        if array.shape[1:] not in ((), (1,)):
            raise ValueError(f"`ket` must have shape (n,), got {array.shape}")
        bra = array.ravel().conj()
        self._bra = Operator(Banded.of({0: Split(bra.real, bra.imag)}), None, False)

    def __repr__(self) -> str:
        return f"Overlap(dims={self._bra.dims})"


def ket2dm(ket: Any) -> Array:
    """The `(n, n)` matrix |ψ⟩⟨ψ| of an `(n,)` ket. A density matrix is returned as it is.

    Examples:
        >>> print(qd.ket2dm([0.6, 0.8]).real.round(2))
        [[0.36 0.48]
         [0.48 0.64]]
    """
    state = host_ket_or_dm(ket, "ket")
    if state.ndim == 2:
        return as_jax(state)
    require_memory({f"a density matrix of {len(state)} levels": 2 * len(state) ** 2})
    xp = namespace(state) if state.size**2 <= LARGEST_CONSTANT or not is_staging() else jnp
    return as_coarse_as(as_jax(xp.outer(state, state.conj())), [ket])


def unit(state: NumbersLike | OperatorLike) -> Array | Operator:
    """A ket over its norm, or a density matrix over its trace. An `Operator` stays one.

    Returns:
        ψ/‖ψ‖ for an `(n,)` ket, or ρ/tr ρ for an `(n, n)` matrix.

    Examples:
        >>> print(qd.unit([3, 4j]))
        [0.6+0.j  0. +0.8j]
    """
    if isinstance(state, Operator):
        return state / _nonzero(state.trace(), "trace")
    array = host_ket_or_dm(state, "state")
    if array.ndim == 2:
        return as_jax(array / _nonzero(array.trace(), "trace"))
    # Scaled first, so that the squares neither overflow nor vanish.
    array = array / _nonzero(abs(without_derivatives(array)).max(), "norm").astype(array.dtype)
    return as_jax(array / (array.conj() * array).sum() ** 0.5)


def _nonzero(size: Numbers, name: str) -> Numbers:
    if not is_traced(size) and not 0 < abs(np.asarray(size)) < np.inf:
        raise ValueError(f"`state` must have a finite {name} that is not zero, got {size}")
    return size
