"""The arguments that solvers share, converted and checked."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from .._arrays import (
    Numbers,
    all_finite,
    all_true,
    as_flag,
    as_integer,
    as_numbers,
    is_traced,
    namespace,
    without_derivatives,
)
from .._precision import complex_dtype, default_tol, real_dtype
from .._pytree import Pytree
from ..engines.xla.problem import replace
from ..errors import BEST_TO_WORST, Status
from ..linalg import planes
from ..linalg.shards import Sharding
from ..methods import Method
from ..operators.constant import asoperator, common_dims, is_number
from ..operators.driven import Term, TimeOperator, as_time_operator
from ..operators.symmetry import acts_hermitian, seen_hermitian
from ..signals.base import product
from ..signals.checks import positive, require_resolved
from ..states import Overlap
from .bandwidth import noise_reaches_its_transitions

MAX_STEPS = 1_000_000


class Options(Pytree):
    times: Numbers
    tol: Numbers
    method: Any  # None until the solver has chosen
    max_steps: Numbers
    save_states: bool = eqx.field(static=True)
    sharding: Sharding | None = eqx.field(static=True, default=None)
    # The error that the initial state has from single precision, if it may have one.
    initial_rounding: Numbers | None = None
    # -1 if the times fall, 1 if they rise, or None if they must. See `equations/backward.py`.
    direction: Numbers | None = None

    @property
    def rising_times(self) -> Numbers:
        """The save times, from the earliest on."""
        times, sign = self.times, self.direction
        return times if sign is None else namespace(times, sign).where(sign > 0, times, times[::-1])

    def or_method(self, default: Method) -> "Options":
        return replace(self, method=default) if self.method is None else self

    def on_each_device(self, numbers: int) -> int:
        return numbers // (1 if self.sharding is None else self.sharding.mesh.size)

    def saved_numbers(self, numbers: int) -> dict[str, int]:
        """For `require_memory`, given the real numbers in one state."""
        # The loop's own copy, and the complex one.
        saved = 2 * numbers * len(self.times) * self.save_states
        return {"the saved states. Use `save_states=False`, or fewer `times`": saved}


def as_times(times: Any, name: str = "times") -> Numbers:
    if is_number(times):
        raise ValueError(f"`{name}` must list the initial time and the save times, got {times!r}")
    times = as_numbers(times, name, real=True, ndim=1)
    if len(times) == 0:
        raise ValueError(f"`{name}` must hold at least the initial time, got none")
    if not is_traced(times):
        require_resolved(times, name)
    return times


def as_tol(tol: Any) -> Numbers:
    return positive(default_tol() if tol is None else tol, "tol")


def as_options(times: Any, tol: Any, method: Any, save_states: Any, max_steps: Any) -> Options:
    times = as_times(times)
    if method is not None and (not isinstance(method, Method) or type(method) is Method):
        raise ValueError(f"`method` must be like `qd.methods.Magnus6()`, got {method!r}")
    save_states = as_flag(save_states, "save_states")
    if not is_traced(max_steps):
        max_steps = np.int32(min(as_integer(max_steps, "max_steps", least=1), 2**29))
    return Options(times, as_tol(tol), method, max_steps, save_states)


class Observables(Pytree):
    names: tuple[Any, ...] = eqx.field(static=True, default=())
    operators: tuple[TimeOperator, ...] = ()
    # The names of those that are an `Overlap`, with its bra as their diagonal.
    overlaps: tuple[Any, ...] = eqx.field(static=True, default=())

    @property
    def terms(self) -> list[Term]:
        return [term for observable in self.operators for term in observable._terms]

    def combine(self, by_term: Sequence[Array], times: Array) -> dict[Any, Array]:
        """`(times, k)` values by name, from what the loop measured for each of `terms`."""
        measured, expect = iter(by_term), {}
        for name, observable in zip(self.names, self.operators, strict=True):
            parts = []
            for signal, _ in observable._terms:
                part = next(measured)
                if part.ndim == 3:  # the XLA engine's planes
                    part = planes.to_complex(part)
                parts.append(part if signal is None else _modulated(signal(times), part))
            dtype = real_dtype() if observable.hermitian else complex_dtype()
            expect[name] = functools.reduce(add, [part.astype(dtype) for part in parts])
        return expect


def _modulated(values: Array, measured: Numbers) -> Numbers:
    """A signal's `(times,)` values times `(times, k)` others. Those on the host stay there."""
    if isinstance(measured, np.ndarray) and not is_traced(values):
        return np.asarray(values)[:, None] * measured
    return product(values[:, None], measured)


def as_names(given: Any) -> tuple[Any, ...]:
    """Those of `observables`."""
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise ValueError(
            f"`observables` must be a dict of names and operators, got {type(given).__name__}"
        )
    if len({type(name) for name in given}) > 1:
        raise ValueError(f"the names in `observables` must be of one type, got {list(given)}")
    return tuple(given)


def as_observables(given: Any, H: TimeOperator, *, kets: bool = False) -> Observables:
    if not (names := as_names(given)):
        return Observables()
    bras = {name: a._bra for name, a in given.items() if kets and isinstance(a, Overlap)}
    operators = [as_like(bras.get(n, a), f"observables[{n!r}]", H) for n, a in given.items()]
    return Observables(names, tuple(operators), tuple(bras))


def as_like(x: Any, name: str, H: TimeOperator) -> TimeOperator:
    """`x` as an operator with the dims of `H`."""
    operator = as_time_operator(x, name)
    common_dims(H, operator, f"`H` and `{name}`")
    return operator


def as_hermitian(H: TimeOperator, solver: str) -> TimeOperator:
    """`H`, with traced terms asserted to be Hermitian, which the status then checks."""
    for signal, operator in H._terms:
        possibly = operator.hermitian or is_traced(operator) or seen_hermitian(operator._kernel)
        if not possibly or not (signal is None or signal.is_real):
            raise ValueError(
                f"`H` must be Hermitian for `{solver}`, term by term. Write A + A† as "
                "`qd.plus_hc(A)`, and a loss as one of `jumps`"
            )
    # What was seen on the host needs no check when the solve runs.
    return H._map(
        lambda a: (
            asoperator(a, hermitian=True)
            if is_traced(a)
            else dataclasses.replace(a, hermitian=True)
        )
    )


def worst_failed(checks: dict[Status, Numbers]) -> Numbers:
    """The worst status whose check did not pass, in the order of `worse`, or zero."""
    status = np.int32(0)
    for code in sorted(checks, key=BEST_TO_WORST.index):
        status = namespace(checks[code], status).where(checks[code], status, np.int32(code))
    return status


def terms_status(
    terms: Sequence[Term], observed: Sequence[Term] = (), finite: bool = True
) -> Numbers:
    """What is wrong with the terms of a motion and of its observables.

    The native engine looks at the numbers that it is given, and `finite=False` leaves that to it.
    """
    signals = [s for s, _ in (*terms, *observed) if s is not None]
    operators = [a for _, a in (*terms, *observed)]
    asserted = [a._kernel for a in operators if a._asserted]
    unchecked = without_derivatives(signals) if finite else [s for s, _ in observed]
    return worst_failed(
        {
            Status.NOT_HERMITIAN: all_true(map(acts_hermitian, asserted)),
            Status.BAD_SIGNAL: all_finite(unchecked)
            & all_true(s.is_valid() for s in signals)
            & noise_reaches_its_transitions(terms),
            Status.BAD_OPERATOR: all_finite(operators if finite else ()),
        }
    )
