"""A copy of a function in which the names of NumPy and `math` stand for those of `jax.numpy`.

QuTiP refuses a coefficient that returns a JAX array, so the functions in a `QobjEvo` cannot be
written for JAX. The original and its module are left as they are.
"""

import types
from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

_MODULES = {"numpy": jnp, "math": jnp, "cmath": jnp, "scipy.special": jax.scipy.special}
# Functions of the user's own module are copied too, down to this depth of calls.
_DEEPEST_CALL = 4


def with_jax_numpy(f: Callable[..., object], depth: int = 0) -> Callable[..., object]:
    """Anything but a plain Python function is returned as it is."""
    if not isinstance(f, types.FunctionType) or depth > _DEEPEST_CALL:
        return f

    def counterpart(x: object) -> object:
        if isinstance(x, types.ModuleType):
            return _MODULES.get(x.__name__, x)
        if isinstance(x, np.ufunc) or (callable(x) and getattr(x, "__module__", None) in _MODULES):
            name = getattr(x, "__name__", "")
            return getattr(jnp, name, None) or getattr(jax.scipy.special, name, x)
        if isinstance(x, types.FunctionType) and x.__globals__ is f.__globals__:
            return with_jax_numpy(x, depth + 1)
        return x

    used = {
        name: counterpart(f.__globals__[name]) for name in _names(f.__code__) & f.__globals__.keys()
    }
    cells = tuple(types.CellType(counterpart(cell.cell_contents)) for cell in f.__closure__ or ())
    copy = types.FunctionType(f.__code__, f.__globals__ | used, f.__name__, f.__defaults__, cells)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy


def _names(code: types.CodeType) -> set[str]:
    """The global names that it may read, in its comprehensions and inner functions too."""
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
