"""QuTiP's forms of time dependence, a `QobjEvo` or a list `[H0, [H1, f]]`, as signals × operators.

A coefficient may be a function, a string, an array of samples, or a `Coefficient` made of those.
QuTiP shows what a `Coefficient` holds only through the state that it would be pickled with.
"""

import functools
import inspect
import operator
import re
import sys
import textwrap
from collections.abc import Callable, Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from .._arrays import Numbers, as_numbers, is_qutip, is_traced
from ..signals import Constant, Cubic, Function, Signal
from ..signals.sampled import held_polynomials
from .numpy_as_jax import with_jax_numpy

# What QuTiP's strings may use.
_SAME_NAMES = "sin cos tan sinh cosh tanh exp log log10 sqrt real imag conj abs pi"
_IN_STRINGS: dict[str, object] = {name: getattr(jnp, name) for name in _SAME_NAMES.split()} | {
    **{f"a{name}": getattr(jnp, f"arc{name}") for name in _SAME_NAMES.split()[:6]},
    "erf": jax.scipy.special.erf,
    "norm": lambda z: jnp.real(z * jnp.conj(z)),
    "arg": jnp.angle,
    "np": jnp,
    "spe": jax.scipy.special,
    "__builtins__": {},
}
_NEEDS_ARGS = (
    "a coefficient needs the argument {name}. Give it a value with "
    "`qutip.QobjEvo(H, args=args)`, or write `qd.signals.Function(f, value) * V`"
)


def _is_a(x: object, kind: str) -> bool:
    qutip = sys.modules.get("qutip")
    return qutip is not None and isinstance(x, getattr(qutip, kind))


def _is_a_matrix(x: object) -> bool:
    return len(getattr(x, "shape", ())) == 2


def _is_a_pair(x: object) -> bool:
    """Whether `x` is `[operator, coefficient]`."""
    if not isinstance(x, list | tuple) or len(x) != 2:
        return False
    return _is_a_matrix(x[0]) and not _is_a_matrix(x[1]) and not _is_a_pair(x[1])


def is_qutip_form(x: object) -> bool:
    """Whether `x` is a `QobjEvo` or such a list. The rows of a nested list are no matrices."""
    if isinstance(x, list | tuple):
        return any(_is_a_matrix(item) or _is_a_pair(item) for item in x)
    return _is_a(x, "QobjEvo")


def listed_terms(
    x: Numbers, name: str, times: Numbers | None = None
) -> list[tuple[Signal | None, Numbers]]:
    """Each signal with its operator, as that was given. Arrays of samples belong to `times`."""
    # Terms with one coefficient get one signal, so that they merge, as a and a† must.
    signals: dict[int, Signal] = {}
    terms: list[tuple[Signal | None, Numbers]] = []
    for item in x.to_list() if _is_a(x, "QobjEvo") else [x] if _is_a_pair(x) else x:
        if _is_a(item, "QobjEvo"):
            terms += listed_terms(item, name, times)
        elif _is_a_matrix(item):
            terms.append((None, item))
        elif _is_a_pair(item):
            if id(item[1]) not in signals:
                signals[id(item[1])] = _as_signal(item[1], name, times)
            terms.append((signals[id(item[1])], item[0]))
        else:
            raise ValueError(
                f"`{name}` must hold operators and pairs [operator, coefficient]. A function that "
                "returns an operator cannot be traced: write it as `H0 + qd.signals.Function(f) * "
                "V`"
            )
    return terms


def _as_signal(coefficient: Numbers, name: str, times: Numbers | None) -> Signal:
    if isinstance(coefficient, Signal):
        return coefficient
    if _is_a(coefficient, "Coefficient"):
        return _of_coefficient(coefficient, name)
    if isinstance(coefficient, str):
        return _of_string(coefficient, {})
    if callable(coefficient) and not is_qutip(coefficient):
        return _of_function(
            coefficient, {}, list(inspect.signature(coefficient).parameters) == ["t", "args"]
        )
    values = _real_if_possible(as_numbers(coefficient, f"a coefficient in {name}"))
    if values.ndim == 0:
        return Constant(values)
    if times is None or np.shape(times) != values.shape:
        got = "no `times`" if times is None else f"`times` of shape {np.shape(times)}"
        raise ValueError(
            f"an array in `{name}` must hold a sample for each of `times`, got shape "
            f"{values.shape} and {got}. For other sample times, write `qd.signals.Cubic(times, "
            "values) * V`"
        )
    times = as_numbers(times, "times", real=True)
    falls = not is_traced(times) and times[-1] < times[0]
    return Cubic(times[::-1], values[::-1]) if falls else Cubic(times, values)


def _real_if_possible(values: Numbers) -> Numbers:
    """QuTiP holds every number as complex, and only a real signal keeps a term Hermitian."""
    return values if is_traced(values) or values.imag.any() else values.real


def _of_coefficient(coefficient: Numbers, name: str) -> Signal:
    kind = type(coefficient).__name__
    if kind == "ConstantCoefficient":
        return Constant(_real_if_possible(np.asarray(coefficient(0.0))))
    _, arguments, *state = coefficient.__reduce__()
    held = [*arguments, *(state[0] if state and isinstance(state[0], tuple) else ())]
    inner = [_of_coefficient(x, name) for x in held if _is_a(x, "Coefficient")]
    args = next((x for x in held if isinstance(x, dict)), {})
    match kind:
        case "SumCoefficient":
            return functools.reduce(operator.add, inner)
        case "MulCoefficient":
            return functools.reduce(operator.mul, inner)
        case "ConjCoefficient":
            return inner[0].conj()
        case "NormCoefficient":
            return (inner[0] * inner[0].conj()).real
        case "StrFunctionCoefficient":
            return _of_string(next(x for x in held if isinstance(x, str)), args)
        case "FunctionCoefficient":
            f = next(x for x in held if callable(x) and not isinstance(x, type))
            takes_a_dict = not next(x for x in held if isinstance(x, bool))
            try:
                return _of_function(with_jax_numpy(f), args, takes_a_dict)
            except AttributeError as error:  # It uses a name that `jax.numpy` lacks.
                raise ValueError(_rewrite(f)) from error
        case "InterCoefficient":
            knots, polynomials = (x for x in held if isinstance(x, np.ndarray))
            return held_polynomials(knots, _real_if_possible(polynomials[::-1]))
    raise ValueError(
        f"`{name}` holds a QuTiP {kind}, whose formula cannot be read, as that of a compiled "
        "string cannot. Pass the list that it was built from, with its `args` written in, or write "
        "`qd.signals.Function(f, *args) * V`"
    )


def _of_string(formula: str, args: Mapping[str, object]) -> Signal:
    try:
        code = compile(formula.strip(), "<coefficient>", "eval")
    except SyntaxError as error:
        raise ValueError(f"the coefficient {formula!r} is not a formula: {error.msg}") from None

    def coefficient(t: jax.Array) -> Numbers:
        try:
            return eval(code, {**_IN_STRINGS, **args, "t": t})
        except NameError as error:
            raise ValueError(_NEEDS_ARGS.format(name=repr(error.name))) from None

    return _traced(coefficient, formula)


class _Args(dict[str, object]):
    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(_NEEDS_ARGS.format(name=repr(name)))


def _of_function(
    f: Callable[..., Numbers], args: Mapping[str, object], takes_a_dict: bool
) -> Signal:
    if takes_a_dict:
        return _traced(lambda t: f(t, _Args(args)), f)
    signature = inspect.signature(f)
    if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
        args = {key: value for key, value in args.items() if key in signature.parameters}
    for key, parameter in list(signature.parameters.items())[1:]:
        is_one = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_one and parameter.default is parameter.empty and key not in args:
            raise ValueError(_NEEDS_ARGS.format(name=repr(key)))
    return _traced(lambda t: f(t, **args), f)


def _traced(f: Callable[[jax.Array], Numbers], written: Callable[..., Numbers] | str) -> Signal:
    f.__name__ = getattr(written, "__name__", "coefficient")
    try:
        return Function(f)
    except ValueError as error:
        if not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise ValueError(_rewrite(written)) from error.__cause__


def _rewrite(written: Callable[..., Numbers] | str) -> str:
    """The message for a coefficient that JAX cannot trace, with its own source if that is known."""
    try:
        source = (
            written if isinstance(written, str) else textwrap.dedent(inspect.getsource(written))
        )
    except (OSError, TypeError):
        source = ""
    rewritten = re.sub(r"\b(np|numpy|c?math)\.", "jnp.", source).rstrip()
    if rewritten == source.rstrip():
        rewritten = "def f(t):\n    return jnp.where(t < 5, jnp.cos(2 * t), 0)  # for example"
    return (
        "JAX cannot trace a coefficient. Write it with `jax.numpy` in place of `numpy` and `math`, "
        "and with `jnp.where(condition, a, b)` in place of `if`:\n\n"
        f"    import jax.numpy as jnp\n\n{textwrap.indent(rewritten, '    ')}\n\n"
        "Then pass the list `[H0, [V, f]]`, since a `QobjEvo` refuses such a function. Or sample "
        "it as it is, with `qd.signals.Cubic(times, [f(t) for t in times]) * V`"
    )
