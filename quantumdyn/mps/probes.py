"""The change on which reverse mode tests whether the cuts discard too much of a derivative.

Reverse mode does not know the change, and in a generic one the strong parameters would hide a weak
one. So each is rated by itself. A random cotangent r, pulled back through a linear map L, has a
component of about ‖L eⱼ‖ for each direction eⱼ. That estimates what each direction does to the
state, and what the cuts take from that. The *probe* leans toward the directions that lose the
largest share, and a forward pass measures its loss. So chance cannot raise a false alarm.

H changes only by the terms whose coefficients were written. A change of every element would
entangle sites that the derivative leaves alone.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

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
from .terms import Placed, Terms, local_part

# Random cotangents: the first for what is lost, and two for its scale. One alone would too often
# be nearly orthogonal to a harmless direction, which would then take the probe over.
SAMPLES = 3


class Directions(eqx.Module):
    """The terms of H that hold traced numbers, with one for each product of coefficients."""

    terms: tuple[Terms, ...]  # for each signal
    # For each signal, the direction of each row of its singles and of its pairs.
    owners: tuple[tuple[Numbers, Numbers], ...]
    count: int = eqx.field(static=True)
    are_complex: tuple[bool, ...] = eqx.field(static=True)  # the signals

    @classmethod
    def of(cls, H: TimeOperator, dims: tuple[int, ...]) -> "Directions":
        """Call this before H passes a `jit`. A traced matrix changes in a generic way."""

        def replaced(x: Numbers) -> Numbers:
            # It stays traced, so that it is expanded as the terms of H are.
            is_number = is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact)
            return 0 * x + _generic_like(jnp.asarray(x)) if is_number else x

        terms, owners, count = [], [], 0
        for kernels in as_written([A._kernel for _, A in H._terms]).kernels:
            parts = [local_part(Operator(jax.tree.map(replaced, k)), dims) for k in kernels]
            singles, of_singles = _joined([part.singles for part in parts], count)
            pairs, of_pairs = _joined([part.pairs for part in parts], count)
            terms.append(Terms(singles, pairs, None, np.False_))
            owners.append((of_singles, of_pairs))
            count += len(parts)
        are_complex = tuple(s is not None and not s.is_real for s, _ in H._terms)
        return cls(tuple(terms), tuple(owners), count, are_complex)

    def change(self, weights: Array, dims: tuple[int, ...]) -> tuple[Array, Array]:
        """That of the `matrices` and the `means` of the bonds."""

        def weighted(rows: Placed | None, owners: Numbers) -> Placed | None:
            return rows and dataclasses.replace(rows, scales=rows.scales * weights[owners])

        parts = [
            (
                Constant(1j) if is_complex else None,
                Terms(weighted(own.singles, singles), weighted(own.pairs, pairs), None, np.False_),
            )
            for own, (singles, pairs), is_complex in zip(
                self.terms, self.owners, self.are_complex, strict=True
            )
        ]
        bonds = Bonds.of(list(parts), dims)
        return bonds.matrices, bonds.means


def _joined(parts: Sequence[Placed | None], first: int) -> tuple[Placed | None, np.ndarray]:
    """Their rows in one table, and for each row the number of its part, counted from `first`."""
    counts = [0 if part is None else len(part.sites) for part in parts]
    owners = np.repeat(first + np.arange(len(parts), dtype=np.int32), counts)
    if not (present := [part for part in parts if part is not None]):
        return None, owners
    return jax.tree.map(lambda *rows: namespace(rows).concatenate(rows), *present), owners


def _generic_like(x: Array) -> Array:
    """Numbers from 1/2 to 3/2."""
    draws = scrambled(x.size)
    return (1 + jnp.tanh(draws) / 2).reshape(x.shape).astype(x.dtype)


def generic_start(initial: Array, weights: Array, dims: tuple[int, ...]) -> Array:
    """A change of the initial tensors, with one of the `weights` for each site."""
    exists = np.arange(max(dims)) < np.array(dims)[:, None]
    sizes = (exists * weights[:, None]).astype(initial.dtype)
    return sizes[:, None, :, None] * _generic_like(initial)


def random_cotangents(shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """`SAMPLES` of them for each layer's number. Random phases make the layers add as squares."""
    re, im = scrambled(2 * SAMPLES * math.prod(shape)).reshape(2, SAMPLES, *shape)
    fixed = lax.complex(re, im)

    def of_layer(number: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(0), number)
        angles = jax.random.uniform(key, (SAMPLES,), real_dtype(), maxval=2 * np.pi)
        angles = angles.reshape(-1, *[1] * len(shape))
        return fixed * lax.complex(jnp.cos(angles), jnp.sin(angles))

    return of_layer


def leaning_to_the_worst(samples: Array) -> Array:
    """Weights for some directions, from the components of the `SAMPLES` cotangents along them.

    Each direction then changes the state by the share that it loses.
    """
    lost, size = samples[0].conj(), jnp.hypot(abs(samples[1]), abs(samples[2]))
    size = size.astype(lost.dtype)
    return jnp.where(abs(size) > jnp.finfo(size.dtype).tiny ** 0.5, lost / size / size, 0)
