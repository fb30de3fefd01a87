"""A copy of a function in which the names of NumPy and `math` stand for those of `jax.numpy`.

QuTiP refuses a coefficient that returns a JAX array, so the functions in a `QobjEvo` cannot be
written for JAX. The original and its module are left as they are.
"""

import cmath
import math
import types
from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from .._arrays import Numbers

_MODULES = ("numpy", "math", "cmath", "scipy.special")
# Functions of the user's own module are copied too, down to this depth of calls.
_DEEPEST_CALL = 4


def _counterpart(module: str, name: str) -> object:
    """What stands for `module.name`. It raises `AttributeError` if JAX has nothing that does."""
    if module == "math" and name == "remainder":
        raise AttributeError("`math.remainder` rounds its quotient, and that of JAX does not")
    found = getattr(jnp, name, None) if module != "scipy.special" else None
    found = getattr(jax.scipy.special, name) if found is None else found
    if not callable(found) or isinstance(found, type):
        return found

    def call(*args: Numbers, **kwargs: Numbers) -> Numbers:
        # NumPy takes lists for arrays, and `cmath` gives the complex root of a negative number.
        arrays = [jnp.asarray(x) if isinstance(x, list) else x for x in args]
        return found(*(x + 0j if module == "cmath" else x for x in arrays), **kwargs)

    return call


class AsJax:
    """It stands for one of those modules."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return _counterpart(self._module, name)


def with_jax_numpy(f: Callable[..., object], depth: int = 0) -> Callable[..., object]:
    """Anything but a plain Python function is returned as it is."""
    if not isinstance(f, types.FunctionType) or depth > _DEEPEST_CALL:
        return f

    def replaced(x: object) -> object:
        name = getattr(x, "__name__", "")
        if isinstance(x, types.ModuleType):
            return AsJax(name) if name in _MODULES else x
        if isinstance(x, types.FunctionType) and x.__globals__ is f.__globals__:
            return with_jax_numpy(x, depth + 1)
        # A function that was imported by its name.
        for module in (np, math, cmath):
            if callable(x) and vars(module).get(name) is x:
                return _counterpart(module.__name__, name)
        return _counterpart("scipy.special", name) if isinstance(x, np.ufunc) else x

    names = _names(f.__code__) & f.__globals__.keys()
    used = {name: replaced(f.__globals__[name]) for name in names}
    cells = tuple(types.CellType(replaced(cell.cell_contents)) for cell in f.__closure__ or ())
    copy = types.FunctionType(f.__code__, f.__globals__ | used, f.__name__, f.__defaults__, cells)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy


def _names(code: types.CodeType) -> set[str]:
    """The global names that it may read, in its comprehensions and inner functions too."""
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
