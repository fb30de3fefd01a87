"""Dry runs, in which a solve is recorded with its operands and gives stand-ins for its outputs.

The performance model calls a user's function in the scope `_precision.dry_run`. It learns which
solves the function makes, on which engine and with which numbers, and what all else in it costs.
In a compiled program the record is made by a callback.

The scope is part of the key of JAX's caches, so no real call finds a dry run's program. A cache of
our own must not keep anything that a dry run lowered or computed.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ._arrays import Numbers


@dataclasses.dataclass(frozen=True)
class Call:
    """What is fixed about a solve. Each engine has a subclass."""

    @property
    def outputs(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The shapes and types of the outputs."""
        return getattr(self, "types", ())

    def stand_ins(self) -> list[np.ndarray]:
        """Outputs that the code after the solve can work with."""
        return [np.zeros(t.shape, t.dtype) for t in self.outputs]


# It takes the record, and returns the stand-ins.
Listener = Callable[[Call, Sequence[np.ndarray]], list[np.ndarray]]

# Callbacks come from XLA's threads, and from programs that an earlier dry run compiled.
_listeners: list[Listener] = []
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """A scope in which every recorded solve goes to this listener, from whichever thread."""
    with _one_at_a_time:
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners.pop()


def record(call: Call, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Tell the listener of a solve with concrete operands, and return its stand-ins."""
    return _listeners[-1](call, operands) if _listeners else call.stand_ins()


recorded_p = Primitive("quantumdyn_recorded")
recorded_p.multiple_results = True


def recorded(call: Call, operands: Sequence[Numbers]) -> list[Array]:
    """`record`, for operands that may be traced."""
    return recorded_p.bind(*operands, call=call)


def _record_copies(*operands: Numbers, call: Call) -> list[np.ndarray]:
    # XLA takes its buffers back once a callback returns.
    return record(call, [np.array(x) for x in operands])


def _lower(context: mlir.LoweringRuleContext, *operands: Numbers, call: Call) -> Numbers:
    # `jax.pure_callback` would round to single precision, as XLA's threads have no scope of ours.
    def run(*own: Numbers) -> tuple[np.ndarray, ...]:
        return tuple(_record_copies(*own, call=call))

    types: tuple[Numbers, Numbers] = context.avals_in, context.avals_out
    return mlir.emit_python_callback(
        context, run, None, list(operands), *types, has_side_effect=False, returns_token=False
    )[0]


def _one_by_one(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    """The rule for `vmap`: each member of the batch is recorded as a solve of its own."""

    def of_a_member(own: dict[int, Array]) -> list[Array]:
        return recorded(call, [own.get(i, x) for i, x in enumerate(operands)])

    pairs = enumerate(zip(operands, axes, strict=True))
    members = {i: jax.numpy.moveaxis(x, axis, 0) for i, (x, axis) in pairs if axis is not None}
    return lax.map(of_a_member, members), [0] * len(call.outputs)


def _refuse_derivative(*_: object, call: Call) -> None:
    raise ValueError("the model takes no derivative of a chain. Measure a small one with `timed`")


recorded_p.def_impl(lambda *operands, call: jax.device_put(_record_copies(*operands, call=call)))
recorded_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(t.shape, t.dtype) for t in call.outputs]
)
mlir.register_lowering(recorded_p, _lower)
batching.primitive_batchers[recorded_p] = _one_by_one
ad.primitive_jvps[recorded_p] = _refuse_derivative
