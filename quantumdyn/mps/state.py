"""Matrix product states, ψ(s₀, s₁, …) = [A₀(s₀) A₁(s₁) ⋯]₀₀, and the ways to and from kets.

A ket is decomposed by successive SVDs: Schollwöck, Ann. Phys. 326, 96 (2011), section 4.1.3.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, as_numbers, is_qutip, is_traced, namespace
from .._precision import complex_dtype, default_tol
from .._programs import bounded_jit
from ..devices.resources import require_memory
from ..errors import warn_inaccurate
from ..linalg.spectral import matmul
from ..operators.constant import as_dims
from ..solvers.calling import compiled
from ..states import state_array
from .contractions import einsum, squared_norm


class MPS(eqx.Module):
    """A ket of a chain, from `product_state`, `from_ket`, a result, or tensors in any gauge.

    States at several times, or of a batch, have leading axes and are indexed like an array.

    Attributes:
        tensors: `(sites, bond, levels, bond)`, padded with zeros to one shape. An amplitude is
            the element [0, 0] of the product of each site's matrix for its level.
        dims: The levels of each site.

    Examples:
        >>> tensors = np.zeros((2, 2, 2, 2))
        >>> tensors[0, 0] = tensors[1, :, :, 0] = np.eye(2)  # the bond carries the level
        >>> print(abs(qd.mps.MPS(tensors, (2, 2)).to_ket()).round(3))  # |00⟩ + |11⟩
        [1. 0. 0. 1.]
    """

    tensors: Array
    dims: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, tensors: Any, dims: Sequence[int]) -> None:
        self.dims = _as_chain_dims(dims)
        tensors = tensors if isinstance(tensors, Array) else as_numbers(tensors, "tensors")
        sites, levels, bond = len(self.dims), max(self.dims), tensors.shape[-1:]
        if tensors.shape[-4:] != (sites, *bond, levels, *bond):
            raise ValueError(
                f"`tensors` must have the shape ({sites}, bond, {levels}, bond) for these `dims`, "
                f"got {tensors.shape}"
            )
        self.tensors = tensors if tensors.dtype.kind == "c" else tensors + 0j

    @property
    def bond(self) -> int:
        """The bond dimension that it has room for."""
        return self.tensors.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which are `()` for one state."""
        return self.tensors.shape[:-4]

    def __getitem__(self, index: Any) -> "MPS":
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > len(self.batch_shape):
            raise IndexError(f"these states have the leading axes {self.batch_shape}")
        return MPS(self.tensors[(*indices, *[slice(None)] * 4)], self.dims)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("one state has no leading axis to go along")
        return len(self.tensors)

    def __iter__(self) -> Iterator["MPS"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "an `MPS` is no array. Use `qd.mps.expect`, `overlap` or `entropy`, or its `to_ket()`"
        )

    def __repr__(self) -> str:
        if not hasattr(self.tensors, "shape"):
            return super().__repr__()
        batch = f"{self.batch_shape} of " if self.batch_shape else ""
        return f"MPS({batch}{len(self.dims)} sites, bond {self.bond})"

    def to_ket(self) -> Array:
        """The state vector, after any leading axes."""
        size = math.prod(self.batch_shape) * math.prod(self.dims)
        require_memory({f"a ket of {len(self.dims)} sites": 4 * size})
        return _ket(self)


@compiled
def _ket(state: MPS) -> Array:
    def contract(tensors: Array) -> Array:
        remaining = [tensor[:, :d] for tensor, d in zip(tensors, state.dims, strict=True)]
        left = right = jnp.eye(1, state.bond, dtype=tensors.dtype)
        # From both ends, so that nothing is larger than the ket.
        while remaining:
            if len(left) <= len(right):
                left = einsum("xa,asb->xsb", left, remaining.pop(0)).reshape(-1, state.bond)
            else:
                right = einsum("asb,xb->sxa", remaining.pop(), right).reshape(-1, state.bond)
        return matmul(left, right.T).ravel()

    return jnp.vectorize(contract, signature="(n,a,s,b)->(x)")(state.tensors)


def full_bond(dims: tuple[int, ...]) -> int:
    """Return the least bond dimension that holds any state of these sites."""
    whole = math.prod(dims)
    return max(min(n, whole // n) for n in itertools.accumulate(dims, operator.mul))


def as_state(state: Any, name: str) -> MPS:
    """Return `state`, and refuse it unless it is a single `MPS`."""
    if not isinstance(state, MPS):
        raise ValueError(
            f"`{name}` must come from `qd.mps.product_state`, `qd.mps.from_ket` or a result, got "
            f"{type(state).__name__}"
        )
    if state.batch_shape:
        raise ValueError(
            f"`{name}` must be one state, got {state.batch_shape} of them. Pick one by its index, "
            "or use `jax.vmap`"
        )
    return state


def _as_ket(x: Any, name: str) -> Numbers:
    ket = state_array(x, name)
    if ket.shape[1:] not in ((), (1,)):
        raise ValueError(f"`{name}` must be a ket, got shape {ket.shape}")
    return ket.ravel() if ket.ndim > 1 else ket


def _as_chain_dims(dims: Any) -> tuple[int, ...]:
    dims = as_dims(dims)
    if len(dims) < 2 or min(dims) < 2:
        raise ValueError(f"a chain needs at least 2 sites of at least 2 levels, got dims {dims}")
    return dims


def product_state(kets: Sequence[Any]) -> MPS:
    """The state ψ₀ ⊗ ψ₁ ⊗ …, with one `(levels,)` ket for each site. They may differ in length.

    Examples:
        >>> qd.mps.product_state([qd.basis(2, i % 2) for i in range(100)])
        MPS(100 sites, bond 1)
    """
    if not isinstance(kets, Sequence) and getattr(kets, "ndim", 0) < 2:
        raise ValueError("`kets` must list a ket for each site. For one whole ket, use `from_ket`")
    listed = [_as_ket(ket, f"kets[{i}]") for i, ket in enumerate(kets)]
    dims, xp = _as_chain_dims([len(ket) for ket in listed]), namespace(listed)
    padded = [
        ket if len(ket) == max(dims) else xp.pad(ket, (0, max(dims) - len(ket))) for ket in listed
    ]
    return MPS(_product_tensors(xp.stack([ket.astype(complex_dtype()) for ket in padded])), dims)


@compiled
def _product_tensors(kets: Array) -> Array:
    """Turn `(sites, d)` kets into tensors of bond dimension 1, with all the norm in the first."""
    norms = jnp.sqrt(squared_norm(kets, (1,))).astype(kets.dtype)
    return (kets / norms[:, None]).at[0].multiply(norms.prod())[:, None, :, None]


def from_ket(ket: Any, dims: Sequence[int], *, max_bond: int | None = None) -> MPS:
    """A state vector as a matrix product state, exactly unless `max_bond` is too small for it.

    Then it warns, and keeps the norm. It has no derivative.

    `ket` is flat, with as many elements as the product of `dims`, the levels of each site.

    Examples:
        >>> qd.mps.from_ket(qd.ghz(3), (2, 2, 2))  # two Schmidt values at each cut
        MPS(3 sites, bond 2)
    """
    if is_qutip(ket) and len(ket.dims[0]) > 1 and tuple(ket.dims[0]) != as_dims(dims):
        raise ValueError(f"`dims` must be those of the ket, {ket.dims[0]}, got {dims}")
    ket, dims = _as_ket(ket, "ket"), _as_chain_dims(dims)
    if len(ket) != math.prod(dims):
        raise ValueError(f"`dims` must multiply to the ket's {len(ket)} levels, got {dims}")
    bond = full_bond(dims)
    if max_bond is not None:
        bond = min(bond, as_integer(max_bond, "max_bond", least=1))
    if bond < full_bond(dims) and is_traced((ket, jnp.zeros(()))):
        raise ValueError(
            "under `jit`, `vmap` or a sweep nothing could tell what `max_bond` cuts off. Leave it "
            "to `evolve`, which counts that in its `error`"
        )
    needed = 4 * len(dims) * max(dims) * bond**2
    require_memory({f"tensors of bond dimension {bond}. Give a `max_bond`": needed})
    tensors, lost = _decompose(jnp.asarray(ket, complex_dtype()), dims, bond)
    if not is_traced(lost) and lost > 10 * default_tol():
        warn_inaccurate(f"`max_bond` = {bond} changes the ket by {lost:.1e} of its norm.")
    return MPS(tensors, dims)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@functools.partial(bounded_jit, static=(1, 2))
def _decompose(ket: Array, dims: tuple[int, ...], bond: int) -> tuple[Array, Array]:
    """Split off one site at a time from the right. Return the tensors and the relative error."""

    def padded(tensor: Array) -> Array:
        extra = np.subtract((bond, max(dims), bond), tensor.shape)
        return jnp.pad(tensor, [(0, n) for n in extra])

    lost, weight = jnp.zeros((), ket.real.dtype), squared_norm(ket)
    # `rest` is (the levels of the sites that remain, the bond to their right).
    rest, tensors = ket[:, None], []
    for levels in dims[:0:-1]:
        rows = rest.reshape(len(rest) // levels, -1)
        _, values, basis = jnp.linalg.svd(rows, full_matrices=False)
        basis, lost = basis[:bond], lost + jnp.square(values[bond:]).sum()
        rest = matmul(rows, basis.conj().T)
        tensors.append(padded(basis.reshape(len(basis), levels, -1)))
    rest *= jnp.sqrt(weight / squared_norm(rest)).astype(rest.dtype)
    return jnp.stack([padded(rest[None]), *tensors[::-1]]), jnp.sqrt(lost / weight)


@_decompose.defjvp
def _decompose_jvp(*_: object) -> NoReturn:
    raise ValueError(
        "`from_ket` has no derivative, since a change of the ket may raise its rank. Start from a "
        "`product_state`, and prepare the rest with `evolve`"
    )
