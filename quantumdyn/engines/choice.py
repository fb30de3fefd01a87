"""Which engine solves: the native one where it can, or the one that a user asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from .._precision import forced_engine, get_precision, is_double
from ..devices.naming import default_device
from .native import library
from .problem import NotNative

Engine = Literal["native", "xla", "host"]


@contextmanager
def engine(name: Literal["native", "xla"]) -> Iterator[None]:
    """A scope, local to the thread, in which motion, trajectories and circuits use one engine.

    Without it they use the native engine where that can serve, and else XLA. With `"native"`, a
    solve that it cannot serve raises a `ValueError` that says why. First derivatives follow
    their solve. Higher ones, and those of trajectories, always run on XLA.

    Examples:
        >>> with qd.engine("xla"):
        ...     qd.sesolve(qd.sigmax(), qd.basis(2, 0), [0, 1]).stats["engine"]
        'xla'
    """
    if name not in ("native", "xla"):
        raise ValueError(f"the engine must be 'native' or 'xla', got {name!r}")
    with forced_engine(name):
        yield


def may_be_native() -> bool:
    """Whether a program for a CPU may call the native engine."""
    return forced_engine.value != "xla" and library.is_built()


def may_use_the_host() -> bool:
    """Whether NumPy and SciPy may do work that XLA would otherwise do on the default device."""
    return forced_engine.value != "xla" and default_device().platform == "cpu"


def require_native_device() -> None:
    """Raise `NotNative` if no solve on the default device can be native."""
    if forced_engine.value == "xla":
        raise NotNative("XLA was asked for")
    if not library.is_built():
        raise NotNative("it was not built. Install quantumdyn again, with a C++20 compiler")
    if default_device().platform != "cpu":
        raise NotNative("it runs only on a CPU")
    if get_precision() == "double" and not is_double():
        raise NotNative("it cannot take the steps of single precision")


def refuse_if_forced(reason: NotNative) -> None:
    if forced_engine.value == "native":
        raise ValueError(f"the native engine cannot serve this solve: {reason}") from None
