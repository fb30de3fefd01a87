"""The entrance of the public solvers, for calls that are written as for QuTiP or dynamiqs.

It converts QuTiP's forms of time dependence and an `H` of None. For a keyword or an order of
arguments that differs here, it names the cure. As in QuTiP, values come in the observables' order.
"""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numpy as np

from .._arrays import Numbers, is_traced
from .._hints import FOR_ONE_TOO_MANY, FOR_POSITIONAL_OBSERVABLES, OF_A_SOLVER
from .._precision import roundoff
from ..operators.driven import TimeOperator, as_moving, plus_hc
from ..operators.from_qutip import is_qutip_form, telling_times
from ..operators.liouvillians import liouvillian, of_qutip_form
from .by_name import ByName, put_in_order

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")


def public_solver(
    *, needs_hermitian: bool = False, samples_at: str | None = "times"
) -> Callable[[Callable[Arguments, Output]], Callable[Arguments, Output]]:
    """Decorate a solver whose first argument is `H`.

    Args:
        needs_hermitian: Whether it refuses an `H` that is not Hermitian term by term.
        samples_at: The argument with the times that an array in QuTiP's list form belongs to.
    """

    def decorate(solver: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
        parameters = inspect.signature(solver).parameters
        in_order = [name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
        usage = f"`{solver.__name__}({', '.join(in_order)})`"
        for_one_too_many = FOR_ONE_TOO_MANY.get(
            solver.__name__, FOR_POSITIONAL_OBSERVABLES if "observables" in parameters else ""
        )

        @functools.wraps(solver)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
            given: dict[str, Numbers] = dict(zip(in_order, args, strict=False))
            _require_own_order(given.get("rho0", given.get("psi0")), usage)
            for name in (kwargs.keys() - parameters.keys()) & OF_A_SOLVER.keys():
                raise TypeError(f"{usage} has no `{name}`. Write {OF_A_SOLVER[name]}")
            if len(args) > len(in_order):
                raise TypeError(f"{usage} takes all else by keyword{for_one_too_many}")
            if given.keys() & kwargs.keys():
                return solver(*args, **kwargs)  # Python names the argument that came twice.
            given |= kwargs
            _convert(given, given.get(samples_at or ""), needs_hermitian)
            outcome = solver(**given)  # type: ignore[call-arg]
            for values in vars(outcome).values():
                if isinstance(values, ByName):
                    put_in_order(values, given.get("observables"))
            return outcome

        return call

    return decorate


def _require_own_order(state: object, usage: str) -> None:
    """A list of operators in the place of the initial state is dynamiqs' list of jumps."""
    if isinstance(state, list | tuple) and all(len(getattr(x, "shape", ())) == 2 for x in state):
        raise ValueError(
            f"the initial state is a list of operators. The order here is {usage}, where dynamiqs "
            "has the jumps second"
        )


def _convert(given: dict[str, Numbers], times: Numbers | None, needs_hermitian: bool) -> None:
    """Replace the operators among the `given` arguments by this package's."""
    channels = []
    for name in ("jumps", "measured"):
        if isinstance(listed := given.get(name), list | tuple):
            given[name] = [
                of_qutip_form(x, f"{name}[{i}]", times) if is_qutip_form(x) else x
                for i, x in enumerate(listed)
            ]
        if isinstance(listed, list | tuple) or getattr(listed, "ndim", None) == 3:
            channels += list(given[name][:1])
    if is_qutip_form(H := given.get("H")):
        H = of_qutip_form(H, "H", times)
        is_doubtful = needs_hermitian and isinstance(H, TimeOperator) and not H.hermitian
        given["H"] = _as_hermitian_if_it_is(cast(TimeOperator, H), times) if is_doubtful else H
    elif H is None and "H" in given:
        if not channels:
            raise ValueError("`H` may be None only where there are jumps, which give its dims")
        given["H"] = liouvillian(None, channels[:1])._space()


def _as_hermitian_if_it_is(H: TimeOperator, times: Numbers | None) -> TimeOperator:
    """H(t) may be Hermitian though its terms are not, as in `[[a, f], [a.dag(), conj_f]]`.

    It is tried on two generic kets, at the `times` and between them, or else on every scale of
    time.
    """
    if is_traced((H, times)):
        return H
    moments = telling_times(times) if times is None else np.append(times, telling_times(times))
    left, right = np.random.default_rng(0).normal(size=(2, H.shape[0], 2)) @ np.array([1, 1j])
    there = back = sizes = np.zeros(len(moments))
    for signal, a in as_moving(H, "H")._terms:
        values = np.ones(len(moments)) if signal is None else np.asarray(signal(moments))
        images = np.asarray(a @ right), np.asarray(a @ left)
        there, back = (
            there + values * np.vdot(left, images[0]),
            back + values * np.vdot(right, images[1]),
        )
        sizes = sizes + abs(values) * np.linalg.norm(left) * np.linalg.norm(images[0])
    differs = (abs(there - back.conj()) > 64 * roundoff() * sizes).any()
    return H if differs else as_moving(plus_hc(H) / 2, "H")
