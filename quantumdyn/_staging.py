"""Tell a plain call from one that JAX is recording, and hand over host arrays with no compiling."""

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ._arrays import Numbers
from ._precision import complex_dtype, real_dtype

# The elements up to which a state is worked out on the host even inside a recorded program. A
# larger constant would make the program slow to compile.
LARGEST_CONSTANT = 4096

_staged_p = Primitive("quantumdyn_staged")
_staged_p.multiple_results = True
_staged_p.def_impl(lambda: [np.False_])
_staged_p.def_abstract_eval(lambda: [jax.core.ShapedArray((), np.bool_)])
mlir.register_lowering(_staged_p, mlir.lower_fun(lambda: [True]))


def is_staging() -> bool:
    """Whether JAX is recording a program, in which even work on constants belongs."""
    return isinstance(_staged_p.bind()[0], jax.core.Tracer)


def as_jax(state: Numbers) -> jax.Array:
    """As a complex JAX array. A concrete one stays concrete inside a recorded program too."""
    if not isinstance(state, np.ndarray):
        return state.astype(complex_dtype())
    with jax.ensure_compile_time_eval():
        return jax.device_put(state.astype(complex_dtype(), copy=False), may_alias=True)


def as_working(values: Numbers) -> jax.Array:
    """The same, except that real values stay real."""
    if values.dtype.kind == "c":
        return as_jax(values if isinstance(values, jax.Array) else np.asarray(values))
    if isinstance(values, jax.Array):
        return values.astype(real_dtype())
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(values, real_dtype()))
