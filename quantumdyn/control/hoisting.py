"""Hoist the numbers that a function captured out of its trace, so that new ones compile nothing.

The function is traced afresh for every optimisation, so nothing that it reads can go stale. Its
constants and literals become arguments, and what remains is the key of the compiled programs.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import Numbers
from .._programs import MOST_PROGRAMS
from .._tracing import Fingerprint, bound_call, equation_key, layout_key, source_of, value_key
from ..parallel.nested import RULES, Jaxpr, Outputs, per_device
from ..parallel.program import Program
from .packing import packed

# Numbers are hoisted out of these too. Those of any other construct, such as a custom derivative,
# stay in the key by their values.
_OPENED = ("jit", "closed_call", "scan", "while", "cond", "remat2", "shard_map")
# The jitted functions of JAX and of this package get their numbers as arguments. What is written
# in them never changes, and XLA should see it. Only those in `_WRAPPERS` call a user's function.
_OURS = Path(__file__).parents[1]
_LIBRARIES = tuple(str(folder / "_")[:-1] for folder in (_OURS, Path(jax.__file__).parent))
_WRAPPERS = tuple(str(_OURS / name) for name in ("devices", "parallel"))


def hoisted(
    f: Callable[..., Sequence[Array]], *inputs: Numbers
) -> tuple["Skeleton", list[Numbers]]:
    """Trace `f(*inputs)`, which takes and returns arrays, and take out its numbers."""
    # A new wrapper each time: JAX would answer for a known function from its cache.
    closed = jax.make_jaxpr(lambda *arguments: f(*arguments))(*inputs)
    numbers: list[Numbers] = []
    return Skeleton(closed, numbers), numbers


class Skeleton:
    """A trace without its numbers. It equals any other that computes the same from the same."""

    def __init__(self, closed: core.ClosedJaxpr, taken: list[Numbers]) -> None:
        """The numbers are appended to `taken`, packed as a call wants them."""
        self._jaxpr = closed.jaxpr
        numbers: list[Numbers] = []
        # The whole program and those inside it, and where the numbers of each begin.
        programs: list[Jaxpr] = [closed]
        self._offsets: dict[int, int] = {}

        def literal(atom: core.Literal) -> Hashable:
            if not _is_hoisted(atom):
                return value_key(atom.val)
            numbers.append(_as_array(atom.val, atom.aval))
            return atom.aval

        def parameter(value: object) -> Hashable:
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                if not any(value is known for known in programs):
                    programs.append(value)
                return next(i for i, known in enumerate(programs) if value is known)
            return tuple(map(parameter, value)) if type(value) is tuple else value_key(value)

        def equation(eqn: core.JaxprEqn) -> Hashable:
            if not _is_opened(eqn):
                return equation_key(eqn)
            return eqn.primitive, tuple((name, parameter(x)) for name, x in eqn.params.items())

        keys = []
        for program in programs:  # which grows meanwhile
            jaxpr, constants = _parts(program)
            self._offsets[id(program)] = len(numbers)
            numbers += [
                _as_array(x, v.aval) for x, v in zip(constants, jaxpr.constvars, strict=True)
            ]
            keys.append(layout_key(jaxpr, literal, equation))
        self._packing, arrays = packed(numbers)
        self._key = Fingerprint(self._packing, *keys)
        self._number_types = [jax.typeof(x) for x in arrays]
        taken += arrays

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __call__(self, numbers: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        return self._evaluate(self._jaxpr, 0, inputs, self._packing.unpacked(numbers))

    @property
    def program(self) -> Program:
        """The same with a status, at the point `{"inputs": inputs, "numbers": numbers}`."""
        return _program(self)

    @property
    def point_types(self) -> dict[str, list[Numbers]]:
        return {"inputs": [v.aval for v in self._jaxpr.invars], "numbers": self._number_types}

    def _evaluate(
        self, jaxpr: core.Jaxpr, offset: int, inputs: Sequence[Array], numbers: Sequence[Array]
    ) -> list[Array]:
        """It reads the literals in the order in which `layout_key` met them."""
        own = iter(numbers[offset:])
        known = {var: next(own) for var in jaxpr.constvars}
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: core.Literal | core.Var) -> Array:
            if isinstance(atom, core.Literal):
                return next(own) if _is_hoisted(atom) else atom.val
            return known[atom]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if _is_opened(eqn):
                # The rules hand their last argument down to the inner programs.
                outputs, _ = RULES[eqn.primitive.name](self._inner, eqn, operands, numbers)  # type: ignore[arg-type]
            else:
                outputs = bound_call(eqn)(*operands)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _inner(self, program: Jaxpr, inputs: Sequence[Array], numbers: Numbers) -> Outputs:
        outputs = self._evaluate(_parts(program)[0], self._offsets[id(program)], inputs, numbers)
        return outputs, per_device(np.zeros((), np.int32))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _program(skeleton: Skeleton) -> Program:
    return Program(skeleton, skeleton.point_types)


def _parts(program: Jaxpr) -> tuple[core.Jaxpr, Sequence[Numbers]]:
    return (
        (program.jaxpr, program.consts) if isinstance(program, core.ClosedJaxpr) else (program, ())
    )


def _is_hoisted(literal: core.Literal) -> bool:
    dtype = getattr(literal.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iufc"


def _as_array(value: Numbers, aval: Numbers) -> Numbers:
    return value if isinstance(value, jax.Array) else np.array(value, aval.dtype)


def _is_opened(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _OPENED
    source = source_of(eqn.params["jaxpr"].jaxpr)
    return any(x in source for x in _WRAPPERS) or not any(x in source for x in _LIBRARIES)
