"""QuTiP's forms of time dependence, a `QobjEvo` or a list `[H0, [H1, f]]`, as signals × operators.

A coefficient may be a function, a string, an array of samples, or a `Coefficient` made of those.
QuTiP shows what a `Coefficient` holds only through the state that it would be pickled with.
"""

import functools
import inspect
import math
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
from .numpy_as_jax import AsJax, with_jax_numpy

OfTime = Callable[[Numbers], Numbers]

# What QuTiP's strings may use, beside `np` and `spe`.
_SAME_NAMES = "sin cos tan sinh cosh tanh exp log log10 sqrt real imag conj abs pi"
_OTHER_NAMES = {f"a{name}": f"arc{name}" for name in _SAME_NAMES.split()[:6]}
_OTHER_NAMES |= {"arg": "angle", "max": "maximum", "min": "minimum"}
# Fractions of a span of times that share no symmetry with a pulse.
_GENERIC = np.arange(1, 257) * (5**0.5 - 1) / 2 % 1
_COMPARISONS = (
    "a coefficient adds or subtracts comparisons, which JAX does not count as numbers. Multiply "
    "each by 1.0, as in `1.0 * (t > 1) + 1.0 * (t > 2)`"
)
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
    if getattr(x, "_feedback_functions", None) or getattr(x, "_solver_only_feedback", None):
        raise ValueError(
            f"`{name}` depends on the state through feedback, which no solver here takes"
        )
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


def telling_times(times: Numbers | None) -> np.ndarray:
    """Generic times within concrete `times`, or if there are none, on every scale of time."""
    if times is None or is_traced(times):
        return 10.0 ** (16 * _GENERIC - 12)
    return np.asarray(np.min(times) + np.ptp(times) * _GENERIC)


def _as_signal(coefficient: Numbers, name: str, times: Numbers | None) -> Signal:
    if isinstance(coefficient, Signal):
        return coefficient
    if _is_a(coefficient, "Coefficient"):
        return _of_coefficient(coefficient, name, times)
    if isinstance(coefficient, str):
        return _of_string(coefficient, {}, times)
    if _is_a_spline(coefficient):
        return _of_spline(coefficient, name)
    if callable(coefficient) and not is_qutip(coefficient):
        takes_a_dict = list(_parameters(coefficient)) == ["t", "args"]
        of_time = _of_time(coefficient, {}, takes_a_dict)
        return _traced(of_time, of_time, coefficient, times)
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


def _is_a_spline(x: object) -> bool:
    interpolate = sys.modules.get("scipy.interpolate")
    return interpolate is not None and isinstance(x, interpolate.PPoly | interpolate.BSpline)


def _of_spline(spline: Numbers, name: str) -> Signal:
    """One of SciPy's, which QuTiP holds at its end values whatever its `extrapolate` says."""
    if hasattr(spline, "k"):
        # A B-spline's pieces are its Taylor polynomials at the knots.
        knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
        orders = range(spline.k + 1)
        polynomials = np.array([spline(knots[:-1], k) / math.factorial(k) for k in orders])
    else:
        knots, polynomials = spline.x, spline.c[::-1]
    if polynomials.ndim != 2 or knots[-1] < knots[0]:
        raise ValueError(f"a spline in `{name}` must have scalar values, and rising knots")
    has_width = np.diff(knots) > 0
    return held_polynomials(np.unique(knots), _real_if_possible(polynomials[:, has_width]))


def _real_if_possible(values: Numbers) -> Numbers:
    """QuTiP holds every number as complex, and only a real signal keeps a term Hermitian."""
    return values if is_traced(values) or values.imag.any() else values.real


def _of_coefficient(coefficient: Numbers, name: str, times: Numbers | None) -> Signal:
    kind = type(coefficient).__name__
    if kind == "ConstantCoefficient":
        return Constant(_real_if_possible(np.asarray(coefficient(0.0))))
    _, arguments, *state = coefficient.__reduce__()
    held = [*arguments, *(state[0] if state and isinstance(state[0], tuple) else ())]
    inner = [_of_coefficient(x, name, times) for x in held if _is_a(x, "Coefficient")]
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
            return _of_string(next(x for x in held if isinstance(x, str)), args, times)
        case "FunctionCoefficient":
            f = next(x for x in held if callable(x) and not isinstance(x, type))
            takes_a_dict = not next(x for x in held if isinstance(x, bool))

            def with_jax(t: jax.Array) -> Numbers:
                return _of_time(with_jax_numpy(f), args, takes_a_dict)(t)

            return _traced(with_jax, coefficient, f, times)
        case "InterCoefficient":
            knots, polynomials = (x for x in held if isinstance(x, np.ndarray))
            return held_polynomials(knots, _real_if_possible(polynomials[::-1]))
    raise ValueError(
        f"`{name}` holds a QuTiP {kind}, whose formula cannot be read, as that of a compiled "
        "string cannot. Pass the list that it was built from, with its `args` written in, or write "
        "`qd.signals.Function(f, *args) * V`"
    )


def _of_string(formula: str, args: Mapping[str, object], times: Numbers | None) -> Signal:
    try:
        code = compile(formula.strip(), "<coefficient>", "eval")
    except SyntaxError as error:
        raise ValueError(f"the coefficient {formula!r} is not a formula: {error.msg}") from None
    names = {name: getattr(jnp, name) for name in _SAME_NAMES.split()}
    names |= {name: getattr(jnp, own) for name, own in _OTHER_NAMES.items()}
    names |= {"erf": jax.scipy.special.erf, "norm": lambda z: jnp.real(z * jnp.conj(z))}
    names |= {"np": AsJax("numpy"), "spe": AsJax("scipy.special"), "__builtins__": {}, **args}

    def coefficient(t: Numbers) -> Numbers:
        try:
            return eval(code, names | {"t": t})
        except NameError as error:
            raise ValueError(_NEEDS_ARGS.format(name=repr(error.name))) from None

    return _traced(coefficient, coefficient, formula, times)


class _Args(dict[str, object]):
    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(_NEEDS_ARGS.format(name=repr(name)))


def _parameters(f: Callable[..., Numbers]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(f).parameters
    except ValueError:  # A function that is written in C may not tell. It gets the time alone.
        return {}


def _of_time(f: Callable[..., Numbers], args: Mapping[str, object], takes_a_dict: bool) -> OfTime:
    """`f` with its arguments, which it takes as one dict or by their names."""
    if takes_a_dict:
        return lambda t: f(t, _Args(args))
    parameters = _parameters(f)
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        args = {key: value for key, value in args.items() if key in parameters}
    for key, parameter in list(parameters.items())[1:]:
        is_one = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_one and parameter.default is parameter.empty and key not in args:
            raise ValueError(_NEEDS_ARGS.format(name=repr(key)))
    return lambda t: f(t, **args)


def _traced(
    f: OfTime, original: OfTime, written: Callable[..., Numbers] | str, times: Numbers | None
) -> Signal:
    """The signal of `f`, where QuTiP would call the `original` with Python's numbers."""
    f.__name__ = getattr(written, "__name__", "coefficient")
    try:
        signal = Function(f)
    except (TypeError, AttributeError) as error:
        cure = _COMPARISONS if "bool" in str(error) else _rewrite(written)
        raise ValueError(f"{cure}\n\nTracing it gave: {error}") from error
    except ValueError as error:
        if not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise ValueError(_rewrite(written)) from error.__cause__
    # In Python True + True is 2. JAX takes it for a logical "or".
    if not is_traced(signal) and any(x.operation == "or" for x in signal._f.program.instructions):
        moments = telling_times(times).astype(np.float32).astype(float)
        with jax.ensure_compile_time_eval():
            found, meant = (
                np.asarray(signal(moments)),
                np.array([original(t) for t in moments.tolist()]),
            )
        if (abs(found - meant) > 0.01 * abs(meant).max()).any():
            raise ValueError(_COMPARISONS)
    return signal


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
