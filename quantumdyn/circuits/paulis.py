"""Expectations of sums of Pauli strings, in one compiled loop however many the terms.

A string is (−i)^y·Z^z·X^x, with masks x and z and with y factors σy. Strings that flip the same
qubits share one pass over the state.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from .._arrays import as_numbers
from ..devices.meshes import AXIS, PARTS, WHOLE
from ..linalg.spectral import matmul
from ..linalg.tables import row as row_of
from .elements import added_at, taken
from .evolution import on_mesh
from .kernels import real_products

_IN_A_PASS = 8


class Strings(eqx.Module):
    """`count` groups, and padding. `signs` holds the z masks, and `odd` the parity of y."""

    flips: Any
    odd: Any
    signs: Any
    count: Any


class PauliSum(eqx.Module):
    strings: Strings
    weights: Any


def _factors(text: Any, qubits: int, name: str) -> dict[int, str]:
    if isinstance(text, str) and re.fullmatch("[IXYZ]*", text) and len(text) in (0, qubits):
        return dict(enumerate(text))
    if text == "I":
        return {}
    if not isinstance(text, str) or not re.fullmatch(r"\s*(?:[IXYZ][0-9]{1,9}\s*)+", text):
        raise ValueError(
            f"`{name}` must have Pauli strings like 'X0 Z2', or with one of I, X, Y and Z for each "
            f"of the {qubits} qubits, got {text!r}"
        )
    named = [(int(qubit), letter) for letter, qubit in re.findall(r"(\w)(\d+)", text)]
    if len(dict(named)) < len(named) or max(named)[0] >= qubits:
        raise ValueError(f"`{name}` must name qubits 0 to {qubits - 1}, each once, got {text!r}")
    return dict(named)


def as_pauli_sum(given: str | Mapping[str, Any], qubits: int, name: str) -> PauliSum:
    terms = {given: 1.0} if isinstance(given, str) else given
    # Other packages keep real weights as complex numbers.
    listed = [w.real if isinstance(w, complex) and not w.imag else w for w in terms.values()]
    weights = as_numbers([*listed, 0.0], f"the weights of {name}", real=True, ndim=1)
    groups: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for number, text in enumerate(terms):
        factors = _factors(text, qubits, name)
        x, z = (
            sum(1 << qubits - 1 - qubit for qubit, letter in factors.items() if letter in letters)
            for letters in ("XY", "YZ")
        )
        y = (x & z).bit_count()
        groups.setdefault((x, y % 2), []).append((z, number, (-1) ** (y // 2)))
    passes = [
        (key, members[first : first + _IN_A_PASS])
        for key, members in groups.items()
        for first in range(0, len(members), _IN_A_PASS)
    ]
    keys = np.zeros((max(32, 1 << len(passes).bit_length()), 2), int)
    table = np.tile([0, -1, 0], (len(keys), _IN_A_PASS, 1))
    for row, (key, members) in enumerate(passes):
        keys[row], table[row, : len(members)] = key, members
    strings = Strings(keys[:, 0], keys[:, 1], table[..., 0], np.int32(len(passes)))
    return PauliSum(strings, weights[table[..., 1]] * table[..., 2])


def _pass(strings: Strings, row: Array, psi: Array, place: Any, mesh: Mesh | None) -> Any:
    """The flipped state times its power of −i, and the signs of the high and the low bits."""
    flips, masks = row_of(strings.flips, row), row_of(strings.signs, row)
    for bit in range(0 if mesh is None else mesh.size.bit_length() - 1):
        pairs = [(device, device ^ 1 << bit) for device in range(lax.axis_size(AXIS))]
        send = functools.partial(lax.ppermute, axis_name=AXIS, perm=pairs)
        psi = lax.cond(flips // len(psi) >> bit & 1, send, lambda psi: psi, psi)
    flipped = taken(psi, lax.iota(flips.dtype, len(psi)) ^ flips & len(psi) - 1)
    flipped = jnp.where(row_of(strings.odd, row), lax.complex(flipped.imag, -flipped.real), flipped)
    low = 1 << len(psi).bit_length() // 2

    def signs(indices: Array) -> Array:
        return 1 - 2 * (lax.population_count(indices[:, None] & masks) & 1).astype(psi.real.dtype)

    first = jnp.asarray(place, flips.dtype) * len(psi)
    high = first + low * lax.iota(flips.dtype, len(psi) // low)
    return flipped.reshape(-1, low), signs(high), signs(lax.iota(flips.dtype, low))


def _each(mesh: Mesh | None, strings: Strings, psi: Array) -> Array:
    """The expectation of every string, without its sign."""

    def run(place: Any, strings: Strings, psi: Array) -> Array:
        def add(row: Array, values: Array) -> Array:
            flipped, high, low = _pass(strings, row, psi, place, mesh)
            products = real_products(psi.reshape(flipped.shape), flipped)
            return added_at(values, row, (matmul(products, low) * high).sum(0))

        zeros = jnp.zeros(strings.signs.shape, psi.real.dtype)
        values = lax.fori_loop(np.int32(0), strings.count, add, zeros)
        return values if mesh is None else lax.psum(values, AXIS)

    return on_mesh(mesh, run, (WHOLE, PARTS), WHOLE)(strings, psi)


def _summed(
    mesh: Mesh | None, strings: Strings, weights: Array, psi: Array, *, projected: bool
) -> Array:
    """Hψ, or if `projected` each level's real part of ψ*·Hψ, which takes half the memory."""

    def run(place: Any, strings: Strings, weights: Array, psi: Array) -> Array:
        def add(row: Array, total: Array) -> Array:
            flipped, high, low = _pass(strings, row, psi, place, mesh)
            diagonal, flipped = matmul(high * row_of(weights, row), low.T).ravel(), flipped.ravel()
            if projected:
                return total + diagonal * real_products(flipped, psi)
            return total + lax.complex(diagonal * flipped.real, diagonal * flipped.imag)

        zeros = jnp.zeros_like(psi.real if projected else psi)
        return lax.fori_loop(np.int32(0), strings.count, add, zeros)

    return on_mesh(mesh, run, (WHOLE, WHOLE, PARTS), PARTS)(strings, weights, psi)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def pauli_expectation(mesh: Mesh | None, strings: Strings, weights: Array, psi: Array) -> Array:
    return _summed(mesh, strings, weights, psi, projected=True).sum()


@functools.partial(pauli_expectation.defjvp, symbolic_zeros=True)
def _pauli_expectation_jvp(mesh: Mesh | None, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    (strings, weights, psi), (_, of_weights, of_psi) = inputs, tangents
    image = _summed(mesh, strings, weights, psi, projected=False)
    value = real_products(psi, image).sum()
    slope = jnp.zeros_like(value)
    if not isinstance(of_psi, SymbolicZero):
        slope += 2 * real_products(of_psi, image).sum()
    if not isinstance(of_weights, SymbolicZero):
        slope += (of_weights * _each(mesh, strings, psi)).sum()
    return value, slope
