"""From operators, signals and times to a `Problem`. All of it is ordinary, differentiable JAX."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import all_finite, all_true
from .._precision import is_double, real_dtype, roundoff
from ..engines.xla.problem import Observable, Problem, Segment
from ..engines.xla.segments import cut_time
from ..errors import Status, worse
from ..linalg import shards
from ..linalg.split import Split, minus
from ..linalg.su2 import Components
from ..methods.generator import Drive, Generator
from ..operators import structure
from ..operators.driven import TimeOperator
from ..operators.kernel import Kernel
from ..operators.superoperator import fastest_form
from ..signals import Signal
from ..signals.base import Table
from ..watch.readings import Watch
from .arguments import Options, worst_failed


class ComplexDrive(NamedTuple):
    """A term of H: Re(signal) · `kernel` + Im(signal) · `turned`."""

    signal: Signal | None
    kernel: Kernel
    turned: Kernel | None = None
    is_rate: bool = False


class Equation(NamedTuple):
    """y' = -i(Σ forces)y. The flags are those of `Generator`."""

    forces: list[ComplexDrive]
    status: Array  # what is wrong with the inputs, if anything
    shift: Array
    hermitian: bool
    contracting: bool
    real: bool = False


def schrodinger_equation(H: TimeOperator, status: Array, *, centred: bool = True) -> Equation:
    forces, shift = [], jnp.zeros((), real_dtype())
    for signal, operator in H._terms:
        kernel, turned = operator._kernel, None
        if signal is None and centred:
            kernel, shift = structure.centred(kernel)
        elif signal is not None:
            kernel = structure.with_one_diagonal(kernel)
            if not signal.is_real:
                turned = structure.scale(Split(None, np.ones(())), kernel)
        forces.append(ComplexDrive(signal, kernel, turned))
    return Equation(forces, status, shift, H.hermitian, H._contracts)


def prepare(
    equation: Equation,
    initial: Array,
    observables: Sequence[Observable],
    options: Options,
    watch: Watch | None = None,
) -> Problem:
    times, driven = options.times, [f.signal for f in equation.forces if f.signal is not None]
    segments, signals = cut_time(times, driven)
    qubit = equation.hermitian and len(initial) == 2 and not shards.current()
    restricted = iter(signals)

    drives = []
    for signal, kernel, turned, is_rate in equation.forces:
        signal = None if signal is None else next(restricted)
        drives.append(_drive(signal and signal.real, kernel, qubit, is_rate))
        if signal is not None and turned is not None:
            drives.append(_drive(signal.imag, turned, False, False))
    steady = [d.signal is None or d.signal.is_piecewise_constant for d in drives]
    span = lax.stop_gradient(times[-1] - times[0])
    offsets = (s.clock_offset(span) for s in lax.stop_gradient(signals))
    generator = Generator(
        constant=tuple(d for d, flag in zip(drives, steady, strict=True) if flag),
        varying=tuple(d for d, flag in zip(drives, steady, strict=True) if not flag),
        shift=equation.shift,
        span=span,
        last_time=lax.stop_gradient(times[-1]),
        clock_offset=functools.reduce(jnp.maximum, offsets, jnp.zeros_like(span)),
        shape=(initial.shape[0], initial.shape[1], initial.shape[2]),
        hermitian=equation.hermitian,
        contracting=equation.contracting,
        real=equation.real,
    )
    options.method.check(generator)
    rounded_edges = any(e.rounded for s in driven for e in s.edge_sets())
    return Problem(
        generator=generator,
        method=options.method,
        segments=Table(segments),
        first_time=lax.stop_gradient(times[0]),
        initial=shards.split(initial),
        observables=tuple(observables),
        tol=lax.stop_gradient(options.tol),
        max_steps=options.max_steps.astype(np.int32),
        input_status=worse(equation.status, _setup_status(initial, options)),
        input_error=_input_error(*lax.stop_gradient((generator, segments)), rounded_edges),
        time_count=len(times),
        segment_count=len(segments.start),
        save_states=options.save_states,
        watch=watch,
        sharding=shards.current(),
    )


def _drive(signal: Signal | None, kernel: Kernel, qubit: bool, is_rate: bool) -> Drive:
    frozen = lax.stop_gradient(kernel)
    if not qubit:
        return Drive(signal, fastest_form(kernel), frozen.bound(), None, is_rate)
    pauli = _pauli(frozen, traceless=signal is None)
    parts = [jnp.asarray(c) for c in pauli[:3] if c is not None]
    bound = functools.reduce(jnp.hypot, parts, jnp.zeros((), real_dtype()))
    return Drive(signal, kernel, bound if pauli[3] is None else bound + abs(pauli[3]), pauli)


def _pauli(kernel: Kernel, traceless: bool) -> Components:
    diagonal, rest = kernel.split_diagonal()
    x = y = z = mean = None
    if rest is not None:
        corner = rest.dense().map(lambda part: part[0, 1])
        x, y = corner.re, minus(None, corner.im)
    if diagonal is not None and diagonal.re is not None:
        z = (diagonal.re[0] - diagonal.re[1]) / 2
        mean = None if traceless else (diagonal.re[0] + diagonal.re[1]) / 2
    return x, y, z, mean


def _setup_status(initial: Array, options: Options) -> Array:
    initial, options = lax.stop_gradient((initial, options))
    times, numbers = options.times, (options.tol, options.method)
    positive = all_true(x > 0 for x in jax.tree.leaves(numbers))
    return worst_failed(
        {
            Status.BAD_STATE: all_finite(initial),
            Status.BAD_TIMES: all_finite(times) & (jnp.diff(times) >= 0).all(),
            Status.BAD_OPTION: all_finite(numbers) & positive,
        }
    )


def _input_error(generator: Generator, segments: Segment, rounded_edges: bool) -> Array:
    """What rounding the times and the edges can do to the state."""
    if is_double() and not rounded_edges:
        return jnp.zeros((), real_dtype())

    def values(signal: Signal | None, t: Array) -> Array:
        if signal is None:
            return jnp.ones_like(t)
        axes = jax.tree.map(
            lambda node: 0 if isinstance(node, Table) else None,
            signal,
            is_leaf=lambda node: isinstance(node, Table),
        )
        return jax.vmap(lambda s, t: s.value_at(t, jnp.zeros_like(t)), (axes, 0))(signal, t)

    jumps, rates = jnp.zeros_like(segments.end[1:]), jnp.abs(generator.shift)
    for drive in generator.drives:
        after, before = values(drive.signal, segments.start), values(drive.signal, segments.end)
        over_levels = tuple(range(1, before.ndim))
        jumps += drive.bound * jnp.abs(after[1:] - before[:-1]).max(over_levels)
        rates += drive.bound * jnp.abs(before).max(over_levels)
    slips = roundoff() * jnp.abs(segments.end)
    # Edges round independently of each other.
    from_edges = 2 * jnp.sqrt(jnp.square(slips[:-1] * jumps).sum())
    from_times = jnp.where(segments.saves, slips * rates, 0)
    error = from_edges + (0 if is_double() else from_times.max() + slips[0] * rates.max())
    return jnp.where(jnp.isfinite(error), error, 0)
