"""Find the points of a sweep at which arithmetic on an integer axis overflows.

JAX's integers wrap around silently. So each operation that the axis feeds is repeated in floating
point. A wrap moves the result by a multiple of 2^bits, which no rounding of the estimate can hide.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from .._tracing import bound_call
from .nested import RULES

Atom: TypeAlias = core.Var | core.Literal

_ALIKE_IN_FLOATS = {"add", "sub", "mul", "neg", "abs", "square", "integer_pow"}
_ALIKE_IN_FLOATS |= {"reduce_sum", "reduce_prod", "cumsum", "cumprod"}
_SCATTERS = {"scatter-add": lax.scatter_add, "scatter-mul": lax.scatter_mul}
# How `jnp.power` spells an integer to a traced integer's power: by six squarings, up to its result.
_SQUARING = ["and", "mul", "jit", "mul", "shift_right_logical"]
_POWER = ["eq", "ne", "and", "jit", *_SQUARING * 6][:-2]


class Estimate(NamedTuple):
    """An integer result, as a function in floating point of values in the trace."""

    function: Callable[..., Array]
    atoms: list[Atom]
    indices: int | None = None  # the place of an operand that must stay an integer

    def shows_overflow(self, read: Callable[[Atom], Array], result: Array) -> Array:
        operands = [
            read(atom) if i == self.indices else jnp.asarray(read(atom), np.float32)
            for i, atom in enumerate(self.atoms)
        ]
        wrap = 2.0 ** np.iinfo(result.dtype).bits
        return ~(abs(self.function(*operands) - jnp.asarray(result, np.float32)) < wrap / 4).all()


Watched: TypeAlias = dict[core.JaxprEqn, Estimate]


def _kind(atom: Atom) -> str:
    return getattr(getattr(atom.aval, "dtype", None), "kind", "?")


def _estimate(eqn: core.JaxprEqn) -> Estimate | None:
    """None for an operation that cannot overflow."""
    name, atoms = eqn.primitive.name, list(eqn.invars)
    if name == "dot_general":
        eqn = eqn.replace(params=eqn.params | {"preferred_element_type": None})
    if name in _ALIKE_IN_FLOATS or name == "dot_general":
        return Estimate(lambda *operands: bound_call(eqn)(*operands)[0], atoms)
    if name in _SCATTERS:
        options = {key: eqn.params[key] for key in ("dimension_numbers", "mode")}
        return Estimate(functools.partial(_SCATTERS[name], **options), atoms, indices=1)
    if name == "shift_left":
        return Estimate(lambda x, bits: x * 2**bits, atoms)
    return Estimate(lambda x: x, atoms) if name == "convert_element_type" else None


def _estimates(jaxpr: core.Jaxpr) -> dict[core.JaxprEqn, Estimate | None]:
    found, names = (
        {eqn: _estimate(eqn) for eqn in jaxpr.eqns},
        [e.primitive.name for e in jaxpr.eqns],
    )
    for start in (i for i in range(len(names)) if names[i : i + len(_POWER)] == _POWER):
        # A power squares its base more often than it needs to, so only its result is judged.
        steps = jaxpr.eqns[start : start + len(_POWER) + 1]
        spare_square = (
            steps[-1].primitive.name == "mul" and steps[-1].invars[0] is steps[-3].invars[1]
        )
        found |= dict.fromkeys(steps[: len(_POWER) + spare_square])
        base, exponent = steps[0].invars[0], steps[1].invars[0]
        found[steps[len(_POWER) - 1]] = Estimate(jnp.power, [base, exponent])
    return found


def _fed_by(jaxpr: core.Jaxpr, sources: Iterable[core.Var], kinds: str) -> Watched:
    """What could overflow, at any depth, among the integers that are computed from `sources`."""
    if not (fed := {var for var in sources if _kind(var) in kinds}):
        return {}
    watched: Watched = {}
    for eqn, estimate in _estimates(jaxpr).items():
        takes = [isinstance(atom, core.Var) and atom in fed for atom in eqn.invars]
        if not any(takes):
            continue
        fed.update(var for var in eqn.outvars if _kind(var) in kinds)
        if estimate is not None:
            watched |= {eqn: estimate} if eqn.outvars[0] in fed else {}
            continue
        for inner in core.jaxprs_in_params(eqn.params) if eqn.primitive.name in RULES else ():
            # In a loop or a branch, any integer may come to depend on the axis.
            given = takes if eqn.primitive.name == "jit" else [True] * len(inner.invars)
            watched |= _fed_by(inner, itertools.compress(inner.invars, given), kinds)
    return watched


def arithmetic_on_integers(jaxpr: core.Jaxpr) -> Watched:
    """The equations that could overflow, among those that its integer inputs feed."""
    # Random numbers are made by unsigned arithmetic that is meant to wrap, on keys that are arrays.
    counts = [v for v in jaxpr.invars if _kind(v) == "i" or (_kind(v) == "u" and not _is_key(v))]
    return _fed_by(jaxpr, counts, "i" + "".join(map(_kind, counts)))


def _is_key(var: core.Var) -> bool:
    return getattr(var.aval, "shape", ()) != () and getattr(var.aval, "dtype", None) == np.uint32


def becomes_a_float(jaxpr: core.Jaxpr, var: core.Var) -> bool:
    """Whether this integer is itself converted to floating point, and so is rounded."""
    for eqn in jaxpr.eqns:
        for place in (i for i, atom in enumerate(eqn.invars) if atom is var):
            if eqn.primitive.name == "convert_element_type":
                (converted,) = eqn.outvars
                if _kind(converted) in ("f", "c") or becomes_a_float(jaxpr, converted):
                    return True
            elif eqn.primitive.name == "jit":
                inner = eqn.params["jaxpr"].jaxpr
                if becomes_a_float(inner, inner.invars[place]):
                    return True
    return False
