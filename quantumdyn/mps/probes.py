"""The tangent on which reverse mode tests whether truncation discards too much of a derivative.

Reverse mode does not know the tangent, and in a generic one the strong parameters would hide a weak
one. So each is rated by itself. The VJP of a linear map L takes a random cotangent to a vector with
a component of about ‖L eⱼ‖ for each direction eⱼ. That estimates what each direction does to the
state, and what truncation takes from that. The *probe* leans toward the directions that lose the
largest share, and a forward pass measures its loss. So chance cannot raise a false alarm.

H changes only by the terms whose coefficients were written. A change of every element would
entangle sites that the derivative leaves alone.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace, scrambled
from .._precision import real_dtype
from ..operators.coefficients import as_written
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from ..signals import Constant
from .bonds import Bonds
from .terms import Terms, TermTable, local_part

# Random cotangents: the first for what is lost, and two for its scale. One alone would too often
# be nearly orthogonal to a harmless direction, which would then take the probe over.
SAMPLES = 3


class _RowDirections(NamedTuple):
    """For each row of the two tables of a `Terms`, the index of its direction."""

    singles: Numbers
    pairs: Numbers


class Directions(eqx.Module):
    """The ways in which H can change: one for each product of traced coefficients."""

    terms: tuple[Terms, ...]  # for each signal, the terms of all its directions
    rows: tuple[_RowDirections, ...]  # for each signal
    count: int = eqx.field(static=True)
    are_complex: tuple[bool, ...] = eqx.field(static=True)  # whether each signal is

    @classmethod
    def of(cls, H: TimeOperator, dims: tuple[int, ...]) -> "Directions":
        """Find them, before H passes a `jit`. A traced matrix changes in a generic way."""

        def made_generic(x: Numbers) -> Numbers:
            # It stays traced, so that it is expanded as the terms of H are.
            is_number = is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact)
            return 0 * x + _generic_like(jnp.asarray(x)) if is_number else x

        terms, rows, count = [], [], 0
        for kernels in as_written([A._kernel for _, A in H._terms]).kernels:
            parts = [local_part(Operator(jax.tree.map(made_generic, k)), dims) for k in kernels]
            singles, of_singles = _joined([part.singles for part in parts], count)
            pairs, of_pairs = _joined([part.pairs for part in parts], count)
            terms.append(Terms(singles, pairs, None, np.False_))
            rows.append(_RowDirections(of_singles, of_pairs))
            count += len(parts)
        are_complex = tuple(s is not None and not s.is_real for s, _ in H._terms)
        return cls(tuple(terms), tuple(rows), count, are_complex)

    def bonds_tangent(self, weights: Array, dims: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the tangents of `Bonds.matrices` and `Bonds.means`, for `(count,)` `weights`."""

        def weighted(table: TermTable | None, directions: Numbers) -> TermTable | None:
            if table is None:
                return None
            return dataclasses.replace(table, scales=table.scales * weights[directions])

        parts = []
        for terms, rows, is_complex in zip(self.terms, self.rows, self.are_complex, strict=True):
            # Any complex signal will do: it makes `Bonds.of` list the matrices twice, as for H.
            signal = Constant(1j) if is_complex else None
            singles, pairs = (
                weighted(terms.singles, rows.singles),
                weighted(terms.pairs, rows.pairs),
            )
            parts.append((signal, Terms(singles, pairs, None, np.False_)))
        bonds = Bonds.of(parts, dims)
        return bonds.matrices, bonds.means


def _joined(tables: Sequence[TermTable | None], first: int) -> tuple[TermTable | None, np.ndarray]:
    """Concatenate tables. Also return the number of each row's table, counted from `first`."""
    counts = [0 if table is None else len(table.sites) for table in tables]
    numbers = np.repeat(first + np.arange(len(tables), dtype=np.int32), counts)
    if not (present := [table for table in tables if table is not None]):
        return None, numbers
    return jax.tree.map(lambda *rows: namespace(rows).concatenate(rows), *present), numbers


def _generic_like(x: Array) -> Array:
    """Return fixed pseudo-random numbers between 1/2 and 3/2, of the shape and type of `x`."""
    draws = scrambled(x.size)
    return (1 + jnp.tanh(draws) / 2).reshape(x.shape).astype(x.dtype)


def initial_tangent(initial: Array, weights: Array, dims: tuple[int, ...]) -> Array:
    """Return a generic tangent of the initial tensors, with one of the `weights` for each site."""
    exists = np.arange(max(dims)) < np.array(dims)[:, None]
    sizes = (exists * weights[:, None]).astype(initial.dtype)
    return sizes[:, None, :, None] * _generic_like(initial)


def random_cotangents(shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """Return a function from a layer's number to `(SAMPLES, *shape)` random cotangents.

    They differ between layers only by random phases, which make the layers add as squares.
    """
    re, im = scrambled(2 * SAMPLES * math.prod(shape)).reshape(2, SAMPLES, *shape)
    fixed = lax.complex(re, im)

    def of_layer(number: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(0), number)
        angles = jax.random.uniform(key, (SAMPLES,), real_dtype(), maxval=2 * np.pi)
        angles = angles.reshape(-1, *[1] * len(shape))
        return fixed * lax.complex(jnp.cos(angles), jnp.sin(angles))

    return of_layer


def probe_weights(samples: Array) -> Array:
    """Weigh directions by the components of the `SAMPLES` cotangents along them, on axis 0.

    The weight is lost / size², so each direction changes the state by the share that it loses.
    """
    lost, size = samples[0].conj(), jnp.hypot(abs(samples[1]), abs(samples[2]))
    size = size.astype(lost.dtype)
    return jnp.where(abs(size) > jnp.finfo(size.dtype).tiny ** 0.5, lost / size / size, 0)
