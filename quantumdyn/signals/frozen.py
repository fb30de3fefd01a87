"""A user's function, traced once: a program, and the numbers that it captured, as data."""

import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from .._arrays import Numbers, is_traced
from .._precision import Precision, complex_dtype, get_precision, precision, real_dtype
from .._staging import is_staging
from .._tracing import all_equations
from ..linalg.elementary import plain_functions
from ..scalar import bounds, running
from ..scalar.lowering import lower
from ..scalar.program import JUMPS, Instruction, Program
from .pieces import Piece

_WIDE = {"float32": np.float64, "complex64": np.complex128}


@dataclasses.dataclass(frozen=True)
class Traced:
    """What is fixed about a function. Two that differ only in their numbers are equal."""

    program: Program
    precision: Precision
    name: str
    # A way to trace it afresh, unless it holds traced values.
    again: Callable[[], "Frozen"] | None = dataclasses.field(compare=False)


class Frozen(eqx.Module):
    """`f(*variables, *inputs)` with all that it captured. The variables change with time."""

    # The real scalars that it captured, in one array so that they cost one argument, and the rest.
    _scalars: Numbers
    _others: tuple[Numbers | None, ...]  # None in the place of each of the scalars
    tracers: tuple[Array, ...]
    _traced: Traced = eqx.field(static=True)

    def __repr__(self) -> str:
        return self._traced.name

    @property
    def program(self) -> Program:
        return self._traced.program

    @property
    def is_real(self) -> bool:
        return not self.program.is_complex(self.program.output)

    def rebuilt(self) -> "Frozen":
        """For the precision in force, if the function still computes what it did."""
        again = self._traced.again
        if get_precision() == self._traced.precision or again is None:
            return self
        with precision(self._traced.precision):
            unchanged = eqx.tree_equal(again(), self)
        return again() if unchanged else self

    def _parameters(self, inputs: Sequence[Numbers]) -> list[Array]:
        if get_precision() != self._traced.precision:
            raise ValueError(
                f"the `Function` of {self} was built in {self._traced.precision} precision and is "
                f"used in {get_precision()}. Build it after the precision is set"
            )
        scalars, others = lax.stop_gradient((jnp.asarray(self._scalars), self._others))
        each = iter(jnp.unstack(scalars) if len(scalars) else ())
        return [*(next(each) if x is None else x for x in others), *self.tracers, *inputs]

    def __call__(self, variables: Sequence[Array], inputs: Sequence[Numbers]) -> Array:
        values = running.run(self.program, [variables], self._parameters(inputs))
        return values[self.program.output][0]

    def on_piece(
        self,
        piece: Piece,
        variables: Sequence[Array],
        variables_at: Callable[[Array], Sequence[Array]],
        inputs: Sequence[Numbers],
    ) -> tuple[Array, list[running.Crossing]]:
        """Its value with the switches held as the piece says, and how those are being crossed."""
        program, parameters = self.program, self._parameters(inputs)
        if not program.switches:
            return self(variables, inputs), []
        after = lax.stop_gradient(variables_at(piece.after))
        if piece.crossed is None:
            values = running.run(program, [variables, after], parameters, running.as_at_the_last)
            return values[program.output][0], []
        points = [variables, lax.stop_gradient(variables_at(piece.before)), after]
        return running.part_way(program, points, parameters, piece.crossed)

    def survey(
        self,
        variables: Sequence[bounds.Enclosed],
        points: Sequence[Sequence[Array]],
        inputs: Sequence[Numbers],
        options: bounds.BoundOptions,
    ) -> bounds.Survey:
        return bounds.survey(self.program, variables, points, self._parameters(inputs), options)

    def require_bounds(self, subject: str) -> None:
        """Refuse a function that could hide a pulse, since nothing says how fast it changes."""
        if names := sorted({own.operation for own in bounds.unbounded(self.program)}):
            raise ValueError(
                f"{subject} passes time through `{'`, `'.join(names)}`, for which no bound is "
                "known, so a narrow feature could be missed. Pass `resolution`, the duration of "
                "its narrowest feature"
            )

    def with_fixed_jumps(self, inputs: Sequence[Numbers]) -> tuple["Frozen", list[Numbers]]:
        """Itself and its inputs, refusing a derivative that moves a jump that cannot be located."""
        program = self.program
        hiding = [s for own in bounds.unbounded(program) if _may_jump(own) for s in own.operands]
        feeding = program.ancestors(hiding, lambda instruction: instruction.operands)
        given = [*self.tracers, *inputs]
        slots = program.parameters[len(program.parameters) - len(given) :]
        given = [_unmoved(x) if s in feeding else x for s, x in zip(slots, given, strict=True)]
        count = len(self.tracers)
        return dataclasses.replace(self, tracers=tuple(given[:count])), given[count:]


def _may_jump(instruction: Instruction) -> bool:
    """Whether an operation with no bound makes decisions of its own."""
    eqn = instruction.equation
    if eqn is None or eqn.primitive.name in ("argmax", "argmin"):
        return eqn is not None
    nested = core.jaxprs_in_params(eqn.params)
    return any(e.primitive.name in JUMPS for jaxpr in nested for e in all_equations(jaxpr))


@jax.custom_jvp
def _unmoved(x: Array) -> Array:
    return x


@_unmoved.defjvp
def _refuse_to_move(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise ValueError(
        "a `Function` compares time with a differentiated value inside a loop or a search, where "
        "the jump cannot be located. Write the comparison outside it, or list the jump in `edges`"
    )


def freeze(
    name: str,
    f: Callable[..., Numbers],
    variables: Sequence[Numbers],
    inputs: Sequence[Numbers] = (),
    shape: tuple[int, ...] = (),
) -> Frozen:
    """Trace `f(*variables, *inputs)` now. Only the shapes and types of those are used."""

    # A new wrapper each time: JAX would answer for a known function from its cache.
    def checked(*arguments: Array) -> Array:
        value = jnp.asarray(f(*arguments))
        if value.shape != shape:
            raise ValueError(f"`f` must return a scalar for a scalar time, got shape {value.shape}")
        return value.astype(complex_dtype() if jnp.iscomplexobj(value) else real_dtype())

    def again() -> Frozen:
        return freeze(name, f, wide[:count], wide[count:], shape)

    given, count = [*variables, *inputs], len(variables)
    wide = [jax.ShapeDtypeStruct(x.shape, _WIDE.get(x.dtype.name, x.dtype)) for x in given]
    types = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in given]
    try:
        with plain_functions():
            closed = jax.make_jaxpr(checked)(*types)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            f"`{'potential' if shape else 'f'}` must be traceable by JAX: use `jax.numpy` in place "
            "of `numpy` and `math`, and `jnp.where` in place of `if`"
        ) from error
    program, numbers, tracers = lower(closed, count)
    others = tuple(None if x.ndim == 0 and x.dtype.kind == "f" else x for x in numbers)
    scalars = np.array([x for x, other in zip(numbers, others, strict=True) if other is None])
    is_concrete = not tracers and not is_traced(given) and not is_staging()
    traced = Traced(program, get_precision(), name, again if is_concrete else None)
    return Frozen(scalars, others, tuple(tracers), traced)
