"""Bring a function and its arguments to the precision in force."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._precision import complex_dtype, get_precision, real_dtype
from ..signals.frozen import Frozen

_LIBRARIES = {"jax", "quantumdyn", "equinox", "numpy", "scipy", "optax", "qutip", "matplotlib"}
_DEEPEST_OBJECT = 3


class Caster:
    """Copies what must change, what a function has captured included. It alters no original.

    Attributes:
        widened: The names of the arrays that were in single precision, and are now in double.
        stuck: The names of those in the other precision that could not be reached.
    """

    def __init__(self) -> None:
        self.widened: list[str] = []
        self.stuck: list[str] = []
        self._changed: list[str] = []
        self._seen: dict[int, tuple[Any, Any, list[str]]] = {}
        self._depth = 0

    def __call__(self, x: Any, name: str) -> Any:
        if x is None or isinstance(x, int | float | complex | str | type | types.ModuleType):
            return x
        if id(x) in self._seen:
            self._changed += self._seen[id(x)][2]
        else:
            self._seen[id(x)], before = (x, x, []), len(self._changed)
            self._seen[id(x)] = (x, self._converted(x, name), self._changed[before:])
        return self._seen[id(x)][1]

    def _converted(self, x: Any, name: str) -> Any:
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return self._array(x, name)
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if isinstance(x, types.MethodType):
            return types.MethodType(self(x.__func__, name), self(x.__self__, name))
        if type(x) is functools.partial:
            return functools.partial(
                self(x.func, name), *self(x.args, name), **self(x.keywords, name)
            )
        if isinstance(x, Frozen) and not x.tracers:
            rebuilt = x.rebuilt()
            self._changed += [name] * (rebuilt is not x)
            return rebuilt
        if type(x) is dict:  # JAX would sort its keys
            return (
                dict(zip(x, values, strict=True)) if (values := self._all(x.values(), name)) else x
            )
        children, structure = jax.tree.flatten(x, is_leaf=lambda node: node is not x)
        if jax.tree_util.treedef_is_leaf(structure) and children:
            return self._object(x, name)
        if converted := self._all(children, name):
            x = jax.tree.unflatten(structure, converted)
        return x

    def _all(self, items: Any, name: str) -> list[Any] | None:
        """The converted items, or None if they are the same."""
        converted = [self(item, name) for item in items]
        return converted if any(a is not b for a, b in zip(converted, items, strict=True)) else None

    def _array(self, x: Any, name: str) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        wanted = complex_dtype() if jnp.iscomplexobj(x) else real_dtype()
        if not isinstance(x, jax.Array) and x.dtype.itemsize >= wanted.itemsize:
            # The host computes in double whatever JAX does. A view: see `_arrays.fresh`.
            return x.view() if isinstance(x, np.ndarray) else x
        if x.dtype == wanted:
            return x
        self._changed.append(name)
        host = np.asarray(x).astype(wanted)
        if get_precision() == "double" and not _is_plain(host):
            self.widened.append(name)
        return jax.device_put(host) if isinstance(x, jax.Array) else host[()]

    def _function(self, f: types.FunctionType) -> Any:
        code, own = f.__code__, f.__globals__.get("__name__", "").split(".")[0] not in _LIBRARIES
        cells = dict(zip(code.co_freevars, f.__closure__ or (), strict=True))
        captured = {name: cell.cell_contents for name, cell in cells.items() if _is_filled(cell)}
        used = {n: f.__globals__[n] for n in _names(code) if own and n in f.__globals__}
        defaults = {"a default argument": (f.__defaults__, f.__kwdefaults__)}
        captured, used, defaults = (
            {name: new for name, old in group.items() if (new := self(old, name)) is not old}
            for group in (captured, used, defaults)
        )
        if not (captured or used or defaults):
            return f
        closure = [types.CellType(captured[n]) if n in captured else c for n, c in cells.items()]
        scope = f.__globals__ | used if used else f.__globals__
        rebuilt = types.FunctionType(code, scope, f.__name__, None, tuple(closure))
        rebuilt.__defaults__, rebuilt.__kwdefaults__ = next(
            iter(defaults.values()), (f.__defaults__, f.__kwdefaults__)
        )
        return rebuilt

    def _object(self, x: Any, name: str) -> Any:
        """A jitted function or an object of any class, which cannot safely be copied."""
        if self._depth < _DEEPEST_OBJECT:
            before, self._depth = len(self._changed), self._depth + 1
            for attribute, value in list(getattr(x, "__dict__", {}).items()):
                self(value, f"{name}.{attribute}")
            self.stuck += self._changed[before:]
            self._depth -= 1
        return x


def _is_plain(values: np.ndarray) -> bool:
    """Whether they have so few digits, like 1 or 0.5, that they were hardly rounded."""
    fractions = np.frexp(np.stack([values.real, values.imag]))[0]
    return bool(np.all(fractions * 4096 == np.rint(fractions * 4096)))


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
