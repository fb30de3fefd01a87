"""Tell a state that single precision has rounded from one that it holds exactly."""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import is_double

# A number that needs no more binary digits than this is taken to be exact, as 1 and 0.75 are.
_EXACT_DIGITS = 16


def rounded_parts(parts: Numbers) -> Numbers:
    """The real, double-precision `parts`, with zero in place of those that count as exact."""
    if namespace(parts) is np:
        digits = np.ldexp(np.frexp(parts)[0], _EXACT_DIGITS)
        return np.where(digits == np.rint(digits), 0, parts)
    shortened = lax.reduce_precision(parts, exponent_bits=11, mantissa_bits=_EXACT_DIGITS - 1)
    return parts * (shortened != parts)


def is_rounded_to_single(state: np.ndarray) -> bool:
    """Whether single precision holds every element, and not all of them are exact."""
    flat = state.ravel()
    # The first elements nearly always tell, which spares a pass over a large state.
    for some in (flat[:64], flat):
        with np.errstate(over="ignore"):
            if not (some.astype(np.complex64) == some).all():
                return False
    filled = flat[flat != 0]
    return bool(rounded_parts(np.stack([filled.real, filled.imag]).astype(float)).any())


def as_coarse_as(state: Array, sources: Sequence[object]) -> Array:
    """`state`, cast to single precision if one of its `sources` was rounded to that.

    A solve can then tell from the dtype that its input has that rounding error.
    """
    single = [x for x in sources if getattr(x, "dtype", None) in (np.float32, np.complex64)]
    rounded = (not is_traced(x) and is_rounded_to_single(np.asarray(x)) for x in single)
    return state.astype(np.complex64) if is_double() and any(rounded) else state
