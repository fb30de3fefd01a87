"""A bounded cache of compiled programs.

`jax.jit` keeps thousands of programs for each function. A solve's program holds about 240 memory
mappings, and Linux allows a process 65,530, so a long loop over new shapes would abort.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar

import jax

MOST_PROGRAMS = 64

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

# From the one used longest ago. Dropping a jitted function frees all that was compiled for it.
_jitted: collections.OrderedDict[Hashable, Callable[..., object]] = collections.OrderedDict()
_lock = threading.Lock()


def kept(key: Hashable, new_jit: Callable[[], Callable[..., Output]]) -> Callable[..., Output]:
    """The jitted function under this key, or else a new one. The key must fix its input types."""
    with _lock:
        jitted = _jitted[key] = _jitted.pop(key) if key in _jitted else new_jit()
        while len(_jitted) > MOST_PROGRAMS:
            _jitted.popitem(last=False)
    return jitted  # type: ignore[return-value]


def bounded_jit(
    f: Callable[Arguments, Output], static: Sequence[int | str] = (), donated: Sequence[int] = ()
) -> Callable[..., Output]:
    """`jax.jit(f)`, whose programs go in the one cache of this package.

    Args:
        f: The function.
        static: The positions or the keywords of the arguments that are not arrays.
        donated: Those of the arguments whose memory the program may take over.
    """
    positions = tuple(i for i in static if isinstance(i, int))
    keywords = tuple(name for name in static if isinstance(name, str))

    def new_jit() -> Callable[..., object]:
        # JAX keys its own caches on the function, so each entry needs one of its own.
        @functools.wraps(f)
        def own(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
            return f(*args, **kwargs)

        return jax.jit(
            own, static_argnums=positions, static_argnames=keywords, donate_argnums=donated
        )

    @functools.wraps(f)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        given: dict[object, object] = dict([*enumerate(args), *kwargs.items()])
        fixed = tuple(given.pop(place, None) for place in static)
        leaves, structure = jax.tree.flatten(list(given.values()))
        types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
        return kept((f, fixed, structure, types), new_jit)(*args, **kwargs)  # type: ignore[return-value]

    return call
