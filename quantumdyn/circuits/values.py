"""A circuit's leaves as its program takes them, with the error that they allow."""

from typing import NamedTuple

import numpy as np
from jax import lax

from .._arrays import Numbers, as_numbers, fresh, namespace
from .._precision import real_dtype, roundoff
from ..linalg.spectral import matmul
from .circuit import Circuit
from .elements import Values
from .library import KINDS
from .lowering import Lowered
from .planning import Plan
from .result import MOST_DEFECT


class Prepared(NamedTuple):
    values: Values
    error: Numbers  # of the final state
    is_fit: Numbers  # whether the values are finite, and the matrices nearly unitary


def _cornered(stack: Numbers) -> Numbers:
    return namespace(stack).pad(stack, [(0, 0), *[(0, 4 - stack.shape[1])] * 2])


_STANDARD = np.concatenate([_cornered(np.array([m], complex)) for m in KINDS.values()])


def defects(stack: Numbers) -> Numbers:
    """‖U†U − 1‖ of each."""
    on_the_host = isinstance(stack, np.ndarray)
    stack = stack if on_the_host else lax.stop_gradient(stack)
    squares = stack.conj().mT @ stack if on_the_host else matmul(stack.conj().mT, stack)
    return (abs(squares - np.eye(stack.shape[1])) ** 2).sum((1, 2)) ** 0.5


@np.errstate(all="ignore")
def bad_leaf(circuit: Circuit) -> str | None:
    """What is wrong with the first of a concrete circuit's values that is unfit for a gate."""
    angles = np.asarray(circuit.angles)
    for number in np.flatnonzero(~np.isfinite(angles))[:1]:
        return f"`circuit.angles[{number}]` is {angles[number]}, which is not finite"
    for stack in circuit.matrices:
        each = defects(np.asarray(stack, complex))
        for number in np.flatnonzero(~(each <= MOST_DEFECT))[:1]:
            return (
                f"matrix {number} of those of size {stack.shape[1]} is far from unitary, with "
                f"‖U†U − 1‖ = {each[number]:.3g} where at most {MOST_DEFECT} is taken"
            )
    return None


def _angles(circuit: Circuit, lowered: Lowered, elements: np.ndarray | slice) -> Numbers:
    """Those of some elements, each a multiple of one of the circuit's angles or a fixed phase."""
    given = as_numbers(circuit.angles, "circuit.angles", real=True)
    columns = lowered.elements.angle, lowered.elements.scale, lowered.elements.fixed_angle
    numbers, scales, fixed = (np.array(np.asarray(column)[elements]) for column in columns)
    return namespace(given).append(given, 0.0)[numbers] * scales + fixed


def _with_matrices(circuit: Circuit, angles: Numbers, error: Numbers) -> Prepared:
    stacks = [as_numbers(stack, "circuit.matrices", ndim=3) + 0j for stack in circuit.matrices]
    fit = namespace(angles).isfinite(angles).all()
    for each in map(defects, stacks):
        error, fit = error + each.sum() / 2, fit & (each <= MOST_DEFECT).all()
    small = [_cornered(stack) for stack in stacks if stack.shape[1] <= 4]
    wide = {stack.shape[1].bit_length() - 1: stack for stack in stacks if stack.shape[1] > 4}
    table = namespace(small).concatenate([fresh(_STANDARD), *small])
    return Prepared(Values(angles, table, wide), error, fit)


@np.errstate(all="ignore")
def prepared(circuit: Circuit, plan: Plan) -> Prepared:
    """For a program, which holds its angles in the working precision."""
    angles = _angles(circuit, plan.circuit, plan.elements)
    xp, error = namespace(angles), roundoff() * plan.roundings
    if xp is np and real_dtype() == np.float32:
        # Whole turns go first, while there are digits to spare.
        angles = (angles + np.pi) % (2 * np.pi) - np.pi
        turns = np.asarray(plan.circuit.elements.turns, bool)[plan.elements]
        error += abs(angles - angles.astype(np.float32)) @ turns
    sizes = abs(angles if xp is np else lax.stop_gradient(angles))
    # Beside a traced angle, the concrete ones are rounded as they are.
    error += 0 if xp is np else roundoff() * sizes.sum()
    error += 2 * roundoff() * (sizes * fresh(plan.in_phases)).sum()
    return _with_matrices(circuit, angles, error)


@np.errstate(all="ignore")
def prepared_in_double(circuit: Circuit, lowered: Lowered, roundings: float) -> Prepared:
    """For a plain call of the gate kernels, which make their matrices in double precision."""
    return _with_matrices(circuit, _angles(circuit, lowered, slice(None)), roundoff() * roundings)
