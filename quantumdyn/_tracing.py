"""Compare traced programs by what they compute.

JAX compares jaxprs by identity, so a function traced afresh would be compiled afresh.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir

_known: weakref.WeakKeyDictionary[Any, "Fingerprint"] = weakref.WeakKeyDictionary()

_PACKAGE = str(Path(__file__).parent / "_")[:-1]
# A derivative rule mostly calls its own function again, so rules are followed only to this order.
_HIGHEST_ORDER = 3
_order: ContextVar[int] = ContextVar("order", default=0)


class Fingerprint:
    """A nested tuple that is hashed only once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


def fingerprint(jaxpr: core.Jaxpr) -> Fingerprint:
    """Equal for jaxprs that compute the same function of their constants and inputs."""
    if jaxpr in _known:
        return _known[jaxpr]
    found = layout_key(jaxpr, lambda literal: value_key(literal.val), equation_key)
    if _order.get() == 0:
        _known[jaxpr] = found
    return found


def layout_key(
    jaxpr: core.Jaxpr,
    literal: Callable[[core.Literal], Hashable],
    equation: Callable[[core.JaxprEqn], Hashable],
) -> Fingerprint:
    """Its types and what feeds what. Literals and equations are asked for their keys in order."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    defined = inputs + [var for eqn in jaxpr.eqns for var in eqn.outvars]
    number = {var: i for i, var in enumerate(defined)}

    def name(atom: core.Literal | core.Var) -> Hashable:
        return literal(atom) if isinstance(atom, core.Literal) else number[atom]

    equations = tuple((equation(eqn), tuple(map(name, eqn.invars))) for eqn in jaxpr.eqns)
    types, outputs = tuple(var.aval for var in defined), tuple(map(name, jaxpr.outvars))
    return Fingerprint(len(jaxpr.constvars), types, equations, outputs)


def bound_call(eqn: core.JaxprEqn) -> Callable[..., list[jax.Array]]:
    """The equation as a function of its operands."""

    def call(*operands: jax.Array) -> list[jax.Array]:
        with eqn.ctx.manager:
            result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return list(result) if eqn.primitive.multiple_results else [result]

    return call


def equation_key(eqn: core.JaxprEqn) -> Hashable:
    """Equal for equations that do the same to their operands, in their derivatives too."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.primitive, value_key(eqn.params)
    return eqn.primitive, value_key(eqn.params["call_jaxpr"]), _rule_key(eqn)


def source_of(traced: object) -> str:
    """The name and the file of the function behind a jaxpr or a rule, or "" if unknown."""
    # JAX has no public way to tell. Without it, all code counts as a user's, which is only slower.
    source = getattr(getattr(traced, "debug_info", None), "func_src_info", None)
    return source if isinstance(source, str) else ""


def _rule_key(eqn: core.JaxprEqn) -> Hashable:
    """A custom rule is a closure, which may hold any value, so it is compared by its own trace."""
    source = source_of(eqn.params.get("jvp_jaxpr_fun", eqn.params.get("bwd")))
    # This package's own rules hold no values, and some take seconds to trace. Those of sweeps
    # wrap a user's.
    is_ours = _PACKAGE in source and f"{_PACKAGE}parallel" not in source
    if is_ours or _order.get() >= _HIGHEST_ORDER:
        return source or object()
    moving = [
        i
        for i, atom in enumerate(eqn.invars)
        if i >= eqn.params["num_consts"] and jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore[attr-defined]
    ]

    def derivative(*operands: jax.Array) -> object:
        def of_moving(some: dict[int, jax.Array]) -> list[jax.Array]:
            outputs = bound_call(eqn)(*(some.get(i, x) for i, x in enumerate(operands)))
            return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)]

        point = {i: operands[i] for i in moving}
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(of_moving, (point,), (jax.tree.map(jnp.negative, point),))
        outputs, pull = jax.vjp(of_moving, point)
        return pull(jax.tree.map(jnp.negative, outputs))

    token = _order.set(_order.get() + 1)
    try:
        return value_key(jax.make_jaxpr(derivative)(*(atom.aval for atom in eqn.invars)))
    except Exception:  # A rule may refuse to run. The program is then like no other.
        return object()
    finally:
        _order.reset(token)


def value_key(value: Any) -> Hashable:
    """A hashable stand-in for a constant, or for a parameter of an equation."""
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), value_key(value.consts)
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, dict):
        return tuple((key, value_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(value_key, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | complex) or (
        hasattr(value, "__array__") and not isinstance(value, type)
    ):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def digest(text: str, arrays: Iterable[Any]) -> str:
    """A fingerprint that holds from one process to the next."""
    total = hashlib.sha256(text.encode())
    for x in arrays:
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(x) if is_key else x)
        total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()


def inner_arrays(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The arrays that are built into it, at any depth."""
    atoms = list(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        atoms += eqn.invars
        for value in eqn.params.values():
            for item in value if isinstance(value, tuple) else (value,):
                yield from item.consts if isinstance(item, core.ClosedJaxpr) else ()
        for inner in core.jaxprs_in_params(eqn.params):
            yield from inner_arrays(inner)
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, those of nested programs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def lowered_operations(lowered: jax.stages.Lowered, *names: str) -> list[ir.Operation]:
    """Those with these StableHLO names, valid while `lowered` lives.

    Unlike a jaxpr, they show what is inside a solve, which only its lowering rule spells out.
    """
    module, found = lowered.compiler_ir("stablehlo"), []
    if not isinstance(module, ir.Module):
        raise RuntimeError(f"JAX {jax.__version__} does not show the StableHLO of a program")

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def custom_call_targets(lowered: jax.stages.Lowered) -> list[str]:
    """The target of each call out of XLA that returns something, unlike a `jax.debug.print`."""
    calls = lowered_operations(lowered, "stablehlo.custom_call")
    return [ir.StringAttr(c.attributes["call_target_name"]).value for c in calls if len(c.results)]
