"""What an optimisation compiles: one gradient for all starts, and an Optax optimiser's update."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, fresh
from .._precision import real_dtype
from .._programs import bounded_jit, kept
from ..devices.meshes import unfixed
from ..parallel.program import Program
from .hoisting import Skeleton, hoisted
from .lbfgs import Sample
from .parameters import Layout

if TYPE_CHECKING:
    from optax import GradientTransformation, OptState

# Up to this size, copying an array at each of tens of steps is quicker than placing it once.
_MOST_BYTES_COPIED = 1 << 14


def _loss(
    program: Program, numbers: list[Array], inputs: list[Array], tighter: Array | None
) -> tuple[Array, Array]:
    given = {"inputs": inputs, "numbers": numbers}
    (value,), status = program.computation(program.constants, given, tighter)
    return jnp.asarray(value, real_dtype()), status


def _evaluate(
    program: Program,
    layout: Layout,
    shared: bool,
    numbers: list[Array],
    points: Array,
    fixed: list[Array],
    tighter: Array,
) -> Array:
    """For each of the `(starts, size)` points, a row of its gradient, its value and its status."""

    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(point: Array, fixed: list[Array]) -> tuple[Array, Array]:
        return _loss(program, numbers, [*layout.arrays(point), *fixed], tighter)

    def row(point: Array, fixed: list[Array]) -> Array:
        (value, status), gradient = loss(point, fixed)
        return lax.concatenate([gradient, value[None], status.astype(value.dtype)[None]], 0)

    if len(points) > 1:
        return jax.vmap(row, (0, None if shared else 0))(points, fixed)
    # Even a batch of one would run both sides of every branch.
    return row(points[0], fixed)[None]


@functools.partial(bounded_jit, static=(0,))
def _call(skeleton: Skeleton, numbers: list[Array], inputs: list[Array]) -> list[Array]:
    return skeleton(numbers, inputs)


class Landscape:
    """The loss, for each start with the numbers of its own that are not varied.

    Args:
        loss: From the varied arrays and a start's `fixed` ones to a number.
        layout: That of the varied arrays in a point's vector.
        fixed: Each start's arrays.
    """

    def __init__(
        self,
        loss: Callable[[Sequence[Array], Sequence[Array]], Array],
        layout: Layout,
        fixed: Sequence[list[Numbers]],
    ) -> None:
        self.layout, self._dtype = layout, real_dtype()
        own = fresh(jax.device_get(list(fixed))) if fixed[0] else list(fixed)
        varied = [jax.ShapeDtypeStruct(shape, self._dtype) for shape in layout.shapes]
        count = len(varied)
        skeleton, numbers = hoisted(lambda *x: [loss(x[:count], x[count:])], *varied, *own[0])
        self.program, self.own = skeleton.program, own
        stacked = [np.stack(leaves) for leaves in zip(*own, strict=True)]
        # What all starts share stays unbatched, which above all keeps their edges in step.
        shared = len(own) == 1 or all((x == x[0]).all() for x in stacked)
        self.numbers, self._fixed = self.placed((numbers, own[0] if shared else stacked))
        # Looked up once, since that takes a good part of a small evaluation's time.
        evaluate = functools.partial(_evaluate, self.program, layout, shared)
        self._evaluate = kept((self.program, count, shared, len(own)), lambda: jax.jit(evaluate))

    def placed(self, tree: Numbers) -> Numbers:
        """With its large arrays on a device, so that they are not copied there at every step."""

        def put(x: Numbers) -> Numbers:
            if isinstance(x, np.ndarray) and x.nbytes <= _MOST_BYTES_COPIED:
                return x
            # An array that is fixed on one device could not join a program on several.
            return jax.device_put(unfixed(x) if self.program.places_itself else x)

        return jax.tree.map(put, tree)

    def samples(self, points: Sequence[np.ndarray], tighter: float = 1.0) -> list[Sample]:
        """One for each start, with solves `tighter` times more accurate."""
        rounded, factor = np.array(points, self._dtype), np.array(tighter, self._dtype)
        rows = np.asarray(self._evaluate(self.numbers, rounded, self._fixed, factor)).astype(float)
        seen, ends = np.asarray(rounded, float), rows[:, -2:].tolist()
        return [Sample(seen[i], x, rows[i, :-2], int(code)) for i, (x, code) in enumerate(ends)]


def first_state(optimizer: "GradientTransformation", varied: Numbers) -> "OptState":
    """On the host, where it is typed and placed as the later ones are."""
    return jax.device_get(optimizer.init(jax.device_put(varied)))


class Optax:
    """An Optax optimiser on a landscape. Its numbers, such as a learning rate, are hoisted too."""

    def __init__(self, optimizer: "GradientTransformation", landscape: Landscape) -> None:
        self._optimizer, self._landscape = optimizer, landscape
        # By the types of the inputs, which an optimiser may change after its first step.
        self._traces: dict[object, tuple[Skeleton, list[Array], jax.tree_util.PyTreeDef]] = {}

    def first_state(self, point: np.ndarray) -> "OptState":
        return first_state(self._optimizer, self._landscape.layout.tree(point))

    def updated(self, start: int, here: Sample, state: "OptState") -> tuple[np.ndarray, "OptState"]:
        """The point and the state after one update."""
        landscape = self._landscape
        seen = [np.array(x, real_dtype()) for x in (here.point, here.value, here.gradient)]
        inputs, structure = jax.tree.flatten((landscape.numbers, landscape.own[start], seen, state))
        types = structure, tuple(map(jax.typeof, inputs))
        if types not in self._traces:
            self._traces[types] = self._traced(inputs, structure)
        skeleton, numbers, output_structure = self._traces[types]
        point, state = jax.tree.unflatten(output_structure, _call(skeleton, numbers, inputs))
        state = unfixed(state) if landscape.program.places_itself else state
        return landscape.layout.vector(point), state

    def _traced(
        self, inputs: list[Numbers], structure: jax.tree_util.PyTreeDef
    ) -> tuple[Skeleton, list[Array], jax.tree_util.PyTreeDef]:
        import optax

        layout, program, structures = self._landscape.layout, self._landscape.program, []

        def update(*leaves: Array) -> list[Array]:
            numbers, fixed, (vector, value, slopes), state = jax.tree.unflatten(structure, leaves)
            point, gradient = layout.tree(vector), layout.tree(slopes)

            def loss(point: Numbers) -> Array:
                return _loss(program, numbers, [*jax.tree.leaves(point), *fixed], None)[0]

            updates, state = optax.with_extra_args_support(self._optimizer).update(
                gradient, state, point, value=value, grad=gradient, value_fn=loss
            )
            outputs, own = jax.tree.flatten((optax.apply_updates(point, updates), state))
            structures.append(own)
            return outputs

        skeleton, numbers = hoisted(update, *inputs)
        return skeleton, self._landscape.placed(numbers), structures[0]
