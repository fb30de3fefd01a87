"""The later stages of a device's check: whole solves, against closed forms."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._precision import is_double, precision, roundoff
from ..engines.choice import engine
from ..engines.native import library
from ..errors import BadValueError, StepLimitError
from ..methods import Magnus4
from ..parallel.sweep import sweep
from . import closed_forms
from .checks import Check, Diagnosis, Fault, Setting, by_size, judged
from .closed_forms import Motion, over
from .convergence import convergence_study

_SHORT, _DRIVEN, _LARGE = 1.5, 10.0, 4.0
# Errors that add up grow at most as t², so fourfold from half the time to all of it.
_RUNAWAY = 16
_SINGLE_SOLVES = 8
_ORDER_SLACK = 0.3
_STEP_COUNTS = 8 * 2 ** np.arange(12)
_ROUNDINGS_IN_A_STEP = 4


class _Course(NamedTuple):
    """At each time, the error of the state, and how far its norm or trace has grown."""

    errors: np.ndarray
    growth: np.ndarray
    claimed: float

    def meets(self, tol: float) -> bool:
        return bool(self.errors.max() <= min(tol, self.claimed))


def _follow(motion: Motion, periods: float, tol: float) -> _Course:
    times = over(periods)
    try:
        result = motion.solve(times, tol=tol)
    except (BadValueError, StepLimitError):
        return _Course(times + np.nan, times + np.nan, np.nan)
    states, exact = np.asarray(result.states, complex), motion.exact(times)
    errors = np.linalg.norm((states - exact).reshape(len(times), -1), axis=1)
    if states.ndim == 3:
        growth = np.trace(states - exact, axis1=1, axis2=2).real
    else:
        growth = np.linalg.norm(states, axis=1) - 1
    return _Course(np.maximum(errors, np.abs(growth)), growth, float(result.error))


def _checked(stage: str, name: str, motion: Motion, periods: float, setting: Setting) -> Check:
    follow = functools.partial(_follow, motion, periods, setting.tol)
    course = follow()
    fault = () if course.meets(setting.tol) else _diagnosis(course, follow, setting)
    return Check(stage, f"{name}, {periods:g} periods", course.errors.max(), setting.tol, *fault)


def _diagnosis(course: _Course, follow: Callable[[], _Course], setting: Setting) -> Diagnosis:
    errors, growth, claimed = course
    if not np.isfinite(errors).all():
        return Diagnosis(Fault.UNSTABLE_METHOD, "each kernel is right, but the solve broke down")
    half, end = errors[: len(errors) // 2 + 1].max(), errors.max()
    if end > max(_RUNAWAY * half, claimed) or growth.max() > max(1, claimed):
        evidence = f"the error runs away, from {half:.1e} at half the time to {end:.1e}"
        return Diagnosis(Fault.UNSTABLE_METHOD, evidence)
    if end <= claimed:
        evidence = f"the solver itself allows for an error of {claimed:.1e} from rounding"
        return Diagnosis(Fault.TOO_LITTLE_PRECISION, evidence)
    if np.all(np.diff(growth) > 0) and growth[-1] > max(claimed, 0.1 * end):
        evidence = f"each kernel is right, but the norm grows steadily, by {growth[-1]:.1e} in all"
        return Diagnosis(Fault.UNSTABLE_METHOD, evidence)
    if (on_cpu := setting.on_cpu(follow)) and on_cpu.meets(setting.tol):
        return Diagnosis(by_size(end), f"the CPU's error is only {on_cpu.errors.max():.1e}")
    if not is_double():
        with precision("double"):
            finer = follow()
        if finer.meets(setting.tol):
            evidence = f"the error in double precision is {finer.errors.max():.1e}"
            return Diagnosis(Fault.TOO_LITTLE_PRECISION, evidence)
    evidence = (
        f"the solver's estimate is {claimed:.1e}, and nothing in the arithmetic explains more"
    )
    return Diagnosis(Fault.PORTING_ERROR, evidence)


def check_short(stage: str, setting: Setting) -> Iterator[Check]:
    yield _checked(stage, "driven qubit", closed_forms.rabi(0.5), _SHORT, setting)
    yield _checked(stage, "driven spin 1", closed_forms.rabi(1), _SHORT, setting)


def check_long(stage: str, setting: Setting) -> Iterator[Check]:
    for name, motion, periods in (
        ("free qubit", closed_forms.precession(0.5), setting.periods),
        ("free spin 2", closed_forms.precession(2), setting.periods),
        ("driven qubit", closed_forms.rabi(0.5), _DRIVEN),
        ("driven spin 1", closed_forms.rabi(1), _DRIVEN),
        ("damped cavity", closed_forms.cavity(), _LARGE),
        ("chain of 12 spins", closed_forms.magnon(), _LARGE),
        ("packet in a trap", closed_forms.packet(), _LARGE),
    ):
        yield _checked(stage, name, motion, periods, setting)


def check_engines(stage: str, setting: Setting) -> Iterator[Check]:
    """The native engine against the XLA engine, whose programs the earlier stages have compiled."""
    if setting.device.platform != "cpu" or not library.is_built():
        return
    for name, motion, periods in (
        ("free spin 2", closed_forms.precession(2), setting.periods),
        ("driven qubit", closed_forms.rabi(0.5), _DRIVEN),
        ("damped cavity", closed_forms.cavity(), _LARGE),
        ("chain of 12 spins", closed_forms.magnon(), _LARGE),
    ):
        yield _compared(stage, f"{name}, native against XLA", motion, over(periods), setting.tol)


def _compared(stage: str, name: str, motion: Motion, times: np.ndarray, tol: float) -> Check:
    with engine("xla"):
        trusted = motion.solve(times, tol=tol)
    try:
        with engine("native"):
            found = motion.solve(times, tol=tol)
    except (BadValueError, StepLimitError) as error:
        return Check(stage, name, np.nan, 2 * tol, Fault.PORTING_ERROR, str(error))
    difference = np.asarray(found.states) - np.asarray(trusted.states)
    distance = np.linalg.norm(difference.reshape(len(times), -1), axis=1).max()
    wrong = Diagnosis(Fault.PORTING_ERROR, "the native engine differs. Use `qd.engine('xla')`")
    return judged(stage, name, distance, float(found.error + trusted.error), lambda: wrong)


def check_batches(stage: str, setting: Setting) -> Iterator[Check]:
    def by_vmap(solve: Callable[..., Any], amplitudes: np.ndarray) -> Any:
        return jax.jit(jax.vmap(solve))(amplitudes)

    def by_sweep(solve: Callable[..., Any], amplitudes: np.ndarray) -> Any:
        return sweep(solve, {"amplitude": amplitudes}, chunk_size=600, progress=False).values

    # Wide enough for several tiles and chunks, and for a last one that overlaps.
    yield _shuffled(stage, "qubits by `qd.sweep`", by_sweep, 0.5, 1100, setting)
    yield _shuffled(stage, "spins 1 by `jax.vmap`", by_vmap, 1, 300, setting)


def _shuffled(stage: str, name: str, run: Any, j: float, count: int, setting: Setting) -> Check:
    times, threshold = over(_SHORT), 2 * setting.tol
    amplitudes = np.random.default_rng(0).permutation(np.linspace(0.1, 3, count))

    def solve(amplitude: Any) -> jax.Array:
        return closed_forms.rabi(j, amplitude).solve(times, tol=setting.tol).final

    batch = np.asarray(run(solve, amplitudes))
    expected = np.array([closed_forms.rabi(j, a).exact(times[-1:])[0] for a in amplitudes])
    errors = np.linalg.norm(batch - expected, axis=1)
    for i in np.linspace(0, count - 1, _SINGLE_SOLVES).astype(int):
        errors[i] = np.maximum(errors[i], np.linalg.norm(batch[i] - solve(amplitudes[i])))
    worst = int(np.argmax(errors))

    def diagnosis() -> Diagnosis:
        distances = np.linalg.norm(expected - batch[worst], axis=1)
        if distances.min() <= threshold and (owner := np.argmin(distances)) != worst:
            evidence = f"an index is mixed up, and member {worst} has the answer of member {owner}"
            return Diagnosis(Fault.PORTING_ERROR, evidence)
        return Diagnosis(by_size(errors[worst]), f"member {worst} is wrong, but not single solves")

    return judged(stage, name, errors[worst], threshold, diagnosis)


def check_convergence(stage: str, setting: Setting) -> Iterator[Check]:
    motion, times, name = closed_forms.rabi(0.5), over(_SHORT)[[0, -1]], "order of `Magnus4`"
    try:
        study = convergence_study(
            lambda dt: motion.solve(times, method=Magnus4(dt=dt)),
            {"dt": times[-1] / _STEP_COUNTS},
            reference=motion.exact(times),
        )
    except (BadValueError, StepLimitError) as error:
        yield Check(stage, name, np.nan, _ORDER_SLACK, Fault.UNSTABLE_METHOD, str(error))
        return
    # The first halvings lie above the floor of either precision.
    order = float(study.orders[1:3].mean())
    wrong = Diagnosis(Fault.PORTING_ERROR, f"the order is {order:.2f}, not {Magnus4.order}")
    yield judged(stage, name, abs(order - Magnus4.order), _ORDER_SLACK, lambda: wrong)

    before, floor = study.errors[-2:]
    high = Diagnosis(Fault.TOO_LITTLE_PRECISION, f"shorter steps leave an error of {floor:.1e}")
    if not floor <= _RUNAWAY * before:
        high = Diagnosis(Fault.UNSTABLE_METHOD, "the error runs away as the steps shorten")
    highest = _ROUNDINGS_IN_A_STEP * _STEP_COUNTS[-1] * roundoff()
    yield judged(stage, "rounding floor", floor, highest, lambda: high)
