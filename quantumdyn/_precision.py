"""The precision switch, which is JAX's x64 flag."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import jax
import numpy as np

Precision = Literal["single", "double"]

# A user context is part of the key of every compiled program.
_like_single = jax.make_user_context(None)
# The engine that `qd.engine` has asked for, if any.
forced_engine = jax.make_user_context(None)
# Whether solves are only recorded, for the performance model. See `_dry_runs.py`.
dry_run = jax.make_user_context(False)


# Double precision is the default, though JAX's is single. A choice made through JAX's own
# environment variable stands.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)


def _wants_x64(name: Precision) -> bool:
    if name not in ("single", "double"):
        raise ValueError(f"precision must be 'single' or 'double', got {name!r}")
    return name == "double"


def set_precision(name: Precision) -> None:
    """Compute in `"single"` or `"double"` precision from now on, in all of JAX.

    Importing the package sets double precision, unless `JAX_ENABLE_X64` is in the environment.

    Examples:
        >>> qd.set_precision("single")
        >>> print(qd.basis(2, 0).dtype)
        complex64
        >>> qd.set_precision("double")
    """
    jax.config.update("jax_enable_x64", _wants_x64(name))


def precision(name: Precision) -> AbstractContextManager[Any]:
    """A scope, local to the thread, that computes in `"single"` or `"double"` precision.

    Enter it outside `jit`, `grad` and `vmap`, and finish with its arrays before leaving it.

    Examples:
        >>> with qd.precision("single"):
        ...     print(qd.basis(2, 0).dtype)
        complex64
    """
    return jax.enable_x64(_wants_x64(name))


@contextmanager
def double_like_single(*, steps: bool) -> Iterator[None]:
    """Double precision with single's random numbers, and if `steps` its tolerances and methods."""
    with precision("double"), _like_single("steps" if steps else "draws"):
        yield


def inherited_scope() -> Callable[[], AbstractContextManager[None]]:
    """A scope that gives another thread the precision, device and engine of this one."""
    name, likeness, device = get_precision(), _like_single.value, jax.default_device.value
    engine, is_dry = forced_engine.value, dry_run.value

    @contextmanager
    def scope() -> Iterator[None]:
        with (
            precision(name),
            _like_single(likeness),
            jax.default_device(device),
            forced_engine(engine),
            dry_run(is_dry),
        ):
            yield

    return scope


def get_precision() -> Precision:
    """The precision in force: `"single"` or `"double"`.

    Examples:
        >>> qd.get_precision()
        'double'
    """
    return "double" if real_dtype() == np.float64 else "single"


def real_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def complex_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.complex128))


def is_double() -> bool:
    """Whether to aim for the accuracy of double precision."""
    return get_precision() == "double" and _like_single.value != "steps"


def drawn_dtype() -> np.dtype:
    """The type in which to draw random numbers. One key gives others in another type."""
    return np.dtype(np.float32) if _like_single.value else real_dtype()


def roundoff() -> float:
    """The largest relative error of one rounding."""
    return 2.0**-53 if is_double() else 2.0**-24


def default_tol() -> float:
    return 1e-8 if is_double() else 1e-4
