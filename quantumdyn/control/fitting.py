"""Least-squares fits of a model to data."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_integer, as_numbers
from .._precision import default_tol, real_dtype, roundoff
from .._programs import bounded_jit
from .._reprs import brief
from ..errors import BadValueError, Status, failure, has_failed, warn_inaccurate
from ..parallel.program import Program
from .hoisting import hoisted
from .lbfgs import Sample
from .parameters import Layout, Parameters, real_parts
from .saddles import way_down
from .shortfalls import shortfall


@dataclasses.dataclass(frozen=True, repr=False)
class Fitted:
    """The outcome of `fit`.

    Attributes:
        params: The best parameters, in the form of `initial`.
        stderr: Their standard errors, in the same form, and infinite where the data do not fix a
            parameter. Those of a complex parameter are its real and imaginary parts'.
        covariance: Of the real parameters, flattened in the order of the pytree's leaves.
        residuals: model - data.
        chi2: The sum of the squared residuals, each divided by its `sigma`.
        dof: The number of real data less that of real parameters.
        ok: Whether it converged with no warning, to a plausible `chi2` if `sigma` was given, and
            otherwise to residuals that are small or look like noise.
    """

    params: Any
    stderr: Any
    covariance: np.ndarray
    residuals: np.ndarray
    chi2: float
    dof: int
    ok: bool

    def __repr__(self) -> str:
        pairs = zip(
            jax.tree.leaves_with_path(self.params), jax.tree.leaves(self.stderr), strict=True
        )
        found = [
            f"{jax.tree_util.keystr(path, simple=True, separator='.')} {brief(x)} ± {brief(spread)}"
            for (path, x), spread in pairs
            if eqx.is_inexact_array(x)
        ]
        quality = f"{'ok' if self.ok else 'NOT ok'}, chi2 {self.chi2:.4g} on {self.dof} dof"
        return f"Fitted({quality}; {', '.join(map(str.strip, found))})"


@functools.partial(bounded_jit, static=(0,))
def _linearised(
    program: Program, numbers: list[Array], x: Array
) -> tuple[Array, tuple[Array, Array]]:
    def model(x: Array) -> tuple[Array, tuple[Array, Array]]:
        (values,), status = program.traced({"inputs": [x], "numbers": numbers})
        return values, (values, status)

    return jax.jacfwd(model, has_aux=True)(x)


def fit(
    model: Callable[[Any], Any], initial: Any, data: Any, *, sigma: Any = None, max_steps: int = 200
) -> Fitted:
    """Fit `model(params)` to `data` by least squares, from `initial`, any pytree of numbers.

    The search is local, so start a frequency within about a radian over the data's span.

    It minimises χ² = Σ |model(params) - data|² / σ².

    Args:
        model: Takes the parameters, and returns an array like `data`: of its shape, and complex
            only if that is.
        initial: The parameters to start from.
        data: An array of measured values, real or complex.
        sigma: The standard deviation of each datum, or of each part of a complex one. Without
            it, one common value is estimated from the residuals.
        max_steps: The most evaluations of the model.

    Returns:
        A `Fitted`, whose `params` and `stderr` have the form of `initial`.

    Examples:
        >>> t = np.linspace(0, 2, 5)
        >>> fitted = qd.control.fit(lambda rate: jnp.exp(-rate * t), 1.0, np.exp(-0.7 * t))
        >>> print(f"{fitted.params:.4f}")
        0.7000
    """
    data, parameters = as_numbers(data, "data"), Parameters(initial, "initial")
    measured = np.stack([data.real, data.imag], -1) if np.iscomplexobj(data) else data
    weights = _weights(data, sigma).reshape(data.shape + (1,) * (measured.ndim - data.ndim))
    measured, weights = measured.ravel(), np.broadcast_to(weights, measured.shape).ravel()
    layout = Layout(parameters.varied)
    start = layout.vector(parameters.varied)
    dof = measured.size - start.size
    if dof < (sigma is None):
        raise ValueError(f"`data` has {measured.size} values, too few for {start.size} parameters")
    # Parameters of order one, whatever their units.
    units = np.where(start != 0, np.abs(start), 1)

    def flat_model(x: Array) -> list[Array]:
        values = jnp.asarray(model(parameters.build(layout.tree(x))))
        if values.shape != data.shape or jnp.iscomplexobj(values) != np.iscomplexobj(data):
            raise ValueError(
                f"`model` must return the shape and kind of `data`, {data.dtype} {data.shape}, "
                f"got {values.dtype} {values.shape}"
            )
        return [real_parts(values).ravel()]

    skeleton, numbers = hoisted(flat_model, jax.ShapeDtypeStruct(start.shape, real_dtype()))
    program, numbers = skeleton.program, jax.device_put(numbers)

    # The statuses of the latest points. A failure among them may have barred the way.
    latest: collections.deque[Status] = collections.deque(maxlen=8)

    @functools.lru_cache(maxsize=2)
    def at(x: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, Status]:
        point = (np.array(x) * units).astype(real_dtype())
        slopes, (values, status) = _linearised(program, numbers, point)
        latest.append(Status(int(status)))
        misses = (np.asarray(values) - measured) * weights
        return misses, np.asarray(slopes) * weights[:, None] * units, Status(int(status))

    first = start / units
    _require_usable(*at(tuple(first)))
    floor = (default_tol() * np.linalg.norm(measured * weights)) ** 2
    # A chi2 that the noise explains is no maximum or saddle.
    explained = floor if sigma is None else max(floor, dof + 3 * np.sqrt(2 * dof))
    best, has_ended = _least_squares(
        at, first, as_integer(max_steps, "max_steps", least=1), explained
    )

    misses, slopes, status = at(tuple(best))
    chi2, residuals = float(misses @ misses), misses / weights
    residuals = residuals.view(complex) if np.iscomplexobj(data) else residuals
    residuals = residuals.reshape(data.shape)
    covariance, free = _covariance(slopes)
    # What one more Gauss-Newton step would gain, against the noise and the solver's error.
    gain = (slopes.T @ misses) @ covariance @ (slopes.T @ misses)
    has_converged = has_ended and gain <= chi2 / max(dof, 1) / 100 + floor
    cure = "Raise `max_steps`, or start closer"
    if barrier := next(filter(has_failed, latest), None):
        cure = (
            f"Just beyond where it stopped, a solve in `model` fails: {barrier.message}. Fit a "
            "quantity that may take any value, such as the root of a rate"
        )
    troubles = {
        f"the fit did not converge. {cure}": not has_converged,
        "the data do not fix every parameter: some `stderr` are infinite": free.any(),
        f"chi2 is {chi2:.3g} for {dof} degrees of freedom: the minimum, the model or `sigma` is "
        "wrong": sigma is not None and chi2 > dof + 10 * np.sqrt(2 * dof + 1),
        "the residuals are a large part of the data, and follow a pattern: the minimum or the "
        "model is wrong. Start elsewhere": sigma is None
        and chi2 > floor
        and _misses_a_pattern(data, residuals),
    }
    covariance *= np.outer(units, units) * (chi2 / dof if sigma is None else 1)
    covariance[free], covariance[:, free] = np.nan, np.nan
    covariance[free, free] = np.inf
    for message in filter(troubles.get, troubles):
        warnings.warn(f"{message}.", RuntimeWarning, stacklevel=2)
    if status != Status.OK:
        warn_inaccurate(f"in `model` at the fitted parameters, {shortfall(status, program)}.")
    if program.hides_a_solve:
        warn_inaccurate(
            "a solve in `model` went unchecked, inside an operation that cannot be followed."
        )

    def as_tree(x: np.ndarray) -> Any:
        return parameters.build(jax.device_put(layout.tree(x)))

    ok = status == Status.OK and not any(troubles.values())
    stderr = as_tree(np.sqrt(np.diag(covariance)))
    return Fitted(as_tree(best * units), stderr, covariance, residuals, chi2, dof, ok)


def _least_squares(
    at: Callable[[tuple[float, ...]], tuple[np.ndarray, np.ndarray, Status]],
    start: np.ndarray,
    budget: int,
    explained: float,
) -> tuple[np.ndarray, bool]:
    """The best point, and whether it is not known to lie on the way down from a saddle.

    Gauss-Newton steps end wherever the gradient vanishes. So unless chi2 is as low as `explained`,
    each end is searched for a way down.
    """
    from scipy.optimize import least_squares

    def sample(x: np.ndarray) -> Sample:
        misses, slopes, status = at(tuple(x))
        return Sample(x, float(misses @ misses), 2 * misses @ slopes, status)

    def descended(first: np.ndarray, budget: int) -> tuple[Sample, int]:
        # With steps counted from `first` and misses in units of the first ones, SciPy's first
        # trust region has the right size in any units.
        scale, precision = np.linalg.norm(at(tuple(first))[0]) or 1.0, max(1e-12, 4 * roundoff())

        def part(which: int) -> Callable[[np.ndarray], Any]:
            return lambda change: at(tuple(first + change))[:2][which] / scale

        limits = {"ftol": precision, "xtol": precision, "gtol": 1e-15, "max_nfev": budget}
        found = least_squares(part(0), 0 * first, part(1), x_scale="jac", **limits)
        return sample(first + found.x), found.nfev

    def off_a_saddle(here: Sample) -> Sample:
        probes = way_down(here, np.maximum(np.abs(here.point), 1), default_tol() * here.value)
        try:
            point = next(probes)
            while True:
                point = probes.send(sample(point))
        except StopIteration as end:
            return end.value

    while budget > 0:
        here, spent = descended(start, budget)
        if here.value <= explained or (there := off_a_saddle(here)) is here:
            return here.point, True
        start, budget = there.point, budget - spent
    return start, False


def _misses_a_pattern(data: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether the residuals hold a quarter of the data's variance, and are far from white noise.

    Without `sigma`, that is all that shows a wrong minimum. Between neighbours along any axis, the
    correlation of white noise is about 1 / √size.
    """
    weight = np.vdot(residuals, residuals).real
    along = [np.moveaxis(residuals, axis, 0) for axis in range(residuals.ndim)]
    correlation = max((abs(np.vdot(x[:-1], x[1:])) / weight for x in along), default=0)
    is_large = weight > np.var(data) * data.size / 4
    return bool(is_large and correlation > max(0.5, 4 / np.sqrt(data.size)))


def _require_usable(misses: np.ndarray, slopes: np.ndarray, status: Status) -> None:
    explained = not status.has_values
    if status == Status.NOT_FINITE or not (explained or np.isfinite(slopes).all()):
        what = "its derivative" if np.isfinite(misses).all() else "its value"
        raise BadValueError(f"`model` fails at `initial`: {what} is not finite.")
    if explained:
        raise failure(status, "`model` fails at `initial`: ")


def _weights(data: np.ndarray, sigma: Any) -> np.ndarray:
    if not np.isfinite(data).all():
        place = tuple(np.argwhere(~np.isfinite(data))[0].tolist())
        raise ValueError(f"`data` must be finite, got {data[place]} at {place}")
    sigma = as_numbers(1.0 if sigma is None else sigma, "sigma", real=True)
    if sigma.shape not in ((), data.shape) or not (np.isfinite(sigma) & (sigma > 0)).all():
        raise ValueError(f"`sigma` must be positive and finite, a scalar or of shape {data.shape}")
    return np.broadcast_to(1 / sigma, data.shape)


def _covariance(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(JᵀJ)⁻¹ on the directions that the data fix, and which parameters have a part in others."""
    lengths = np.linalg.norm(slopes, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    _, values, directions = np.linalg.svd(slopes / lengths, full_matrices=False)
    # Slopes are only as accurate as the solves.
    fixed = values > 10 * default_tol() * values.max()
    scaled = directions[fixed] / values[fixed, None] / lengths
    return scaled.T @ scaled, (directions[~fixed] ** 2).sum(0) > 1e-4
