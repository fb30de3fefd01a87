"""The usual operators, with QuTiP's names and matrices."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from .._arrays import as_integer, is_traced
from ..devices.resources import require_memory
from ..linalg.split import Split
from .constant import Operator, as_dims, identity
from .explicit import Banded
from .tags import ladder_tags
from .tensor import embed


def _band(offset: int, values: np.ndarray) -> Operator:
    """The operator with `values` on one diagonal, on or above the main one."""
    size = len(values) + offset
    kernel = Banded.of({offset: Split(np.append(values, np.zeros(offset)))})
    return Operator(kernel, (size,), offset == 0)


def _levels(n: int) -> int:
    """A user's number of levels, checked to be a positive integer that fits in memory."""
    n = as_integer(n, "n", least=1)
    require_memory({f"an operator on {n} levels": 6 * n})
    return n


_RAISING = _band(1, np.ones(1))
_PAULI = (
    _RAISING + _RAISING.dag(),
    1j * (_RAISING.dag() - _RAISING),
    _band(0, np.array([1, -1.0])),
)


def sigmax() -> Operator:
    """The `(2, 2)` Pauli operator X = |0⟩⟨1| + |1⟩⟨0|.

    Examples:
        >>> print(f"{qd.expect(qd.sigmax(), qd.unit([1, 1])):.1f}")
        1.0
    """
    return _PAULI[0]


def sigmay() -> Operator:
    """The `(2, 2)` Pauli operator Y = -i|0⟩⟨1| + i|1⟩⟨0|.

    Examples:
        >>> print(f"{qd.expect(qd.sigmay(), qd.unit([1, 1j])):.1f}")
        1.0
    """
    return _PAULI[1]


def sigmaz() -> Operator:
    """The `(2, 2)` Pauli operator Z = |0⟩⟨0| - |1⟩⟨1|, which is +1 on level 0.

    Examples:
        >>> print(f"{qd.expect(qd.sigmaz(), qd.basis(2, 0)):.1f}")
        1.0
    """
    return _PAULI[2]


def sigmap() -> Operator:
    """The `(2, 2)` operator (X + iY)/2 = |0⟩⟨1|, which takes level 1 to level 0.

    Examples:
        >>> print(abs(qd.sigmap() @ qd.basis(2, 1)))  # it raises Z, as `qd.destroy(2)` does
        [1. 0.]
    """
    return _RAISING


def sigmam() -> Operator:
    """The `(2, 2)` operator (X - iY)/2 = |1⟩⟨0|, which takes level 0 to level 1.

    Examples:
        >>> print(abs(qd.sigmam() @ qd.basis(2, 0)))  # it lowers Z, as `qd.create(2)` does
        [0. 1.]
    """
    return _RAISING.dag()


def eye(n: int | Sequence[int]) -> Operator:
    """The `(n, n)` identity, or with dims as `n` that of the whole space.

    Examples:
        >>> print(qd.eye((2, 3)).dims, qd.eye((2, 3)).shape)
        (2, 3) (6, 6)
    """
    dims = as_dims(n)
    return identity(math.prod(dims), dims)


def destroy(n: int) -> Operator:
    """The `(n, n)` annihilation operator, with a|k⟩ = √k |k - 1⟩.

    Examples:
        >>> print(abs(qd.destroy(3) @ qd.basis(3, 2)).round(3))
        [0.    1.414 0.   ]
    """
    n = _levels(n)
    return dataclasses.replace(_band(1, np.sqrt(np.arange(1.0, n))), _tags=ladder_tags(n, -1, -1))


def create(n: int) -> Operator:
    """The `(n, n)` creation operator, with a†|k⟩ = √(k + 1) |k + 1⟩ below the top level.

    Examples:
        >>> print(abs(qd.create(3) @ qd.basis(3, 1)).round(3))
        [0.    0.    1.414]
    """
    return destroy(n).dag()


def number(n: int) -> Operator:
    """The `(n, n)` number operator a†a = Σ k |k⟩⟨k|.

    Examples:
        >>> print(f"{qd.expect(qd.number(30), qd.coherent(30, 2.0)):.4f}")  # |α|²
        4.0000
    """
    return _band(0, np.arange(float(_levels(n))))


def parity(n: int) -> Operator:
    """The `(n, n)` parity operator exp(iπa†a) = Σ (−1)ᵏ |k⟩⟨k|.

    Examples:
        >>> print(qd.parity(4).diagonal().real)
        [ 1. -1.  1. -1.]
    """
    return _band(0, (-1.0) ** np.arange(_levels(n)))


def position(n: int) -> Operator:
    """The `(n, n)` quadrature x = (a + a†)/√2.

    Examples:
        >>> print(f"{qd.variance(qd.position(30), qd.basis(30, 0)):.4f}")  # the vacuum's noise
        0.5000
    """
    return (destroy(n) + create(n)) / math.sqrt(2)


def momentum(n: int) -> Operator:
    """The `(n, n)` quadrature p = i(a† - a)/√2.

    Examples:
        >>> print(f"{qd.expect(qd.momentum(30), qd.coherent(30, 1j)):.4f}")  # √2 Im α
        1.4142
    """
    return 1j * (create(n) - destroy(n)) / math.sqrt(2)


def projection(n: int, i: int, j: int) -> Operator:
    """The `(n, n)` operator |i⟩⟨j|, which takes level `j` to level `i`.

    Examples:
        >>> print(abs(qd.projection(3, 0, 2) @ qd.basis(3, 2)))
        [1. 0. 0.]
    """
    n = _levels(n)
    i, j = as_integer(i, "i", below=n), as_integer(j, "j", below=n)
    upper = _band(abs(j - i), (np.arange(n - abs(j - i)) == min(i, j)).astype(float))
    return upper if i <= j else upper.dag()


def levels_of_spin(j: float) -> int:
    """2j + 1, for a user's `j`."""
    if is_traced(j) or not 0 <= j < math.inf or 2 * j != int(2 * j):
        raise ValueError(f"`j` must be a whole or half-integer number, at least 0, got {j}")
    return _levels(int(2 * j) + 1)


def jmat(j: float, which: str) -> Operator:
    """The component `"x"`, `"y"`, `"z"`, `"+"` or `"-"` of a spin `j`. Level 0 has m = j.

    Returns:
        An operator on 2j + 1 levels, with J_z|m⟩ = m|m⟩ and J±|m⟩ = √(j(j + 1) - m(m ± 1)) |m ± 1⟩,
            where J± = J_x ± iJ_y.

    Examples:
        >>> print(qd.jmat(1, "z").diagonal().real, f"{qd.jmat(1, '+')[0, 1].real:.4f}")
        [ 1.  0. -1.] 1.4142
    """
    m = j - np.arange(float(levels_of_spin(j)))
    up = _band(1, np.sqrt(j * (j + 1) - m[1:] * (m[1:] + 1)))
    down = up.dag()
    components = {
        "x": (up + down) / 2,
        "y": 0.5j * (down - up),
        "z": _band(0, m),
        "+": up,
        "-": down,
    }
    if which not in components:
        raise ValueError(f"`which` must be one of {list(components)}, got {which!r}")
    return components[which]


def fdestroy(modes: int, mode: int) -> Operator:
    """The annihilation operator of one of several fermionic modes, each a factor of two levels.

    It is Z ⊗ … ⊗ Z ⊗ a ⊗ 1 ⊗ … ⊗ 1 (Jordan and Wigner), so level 1 is occupied, and the operators
    of different modes anticommute. The creation operator is its `dag()`.

    Returns:
        An operator with the dims `(2,) * modes`.

    Examples:
        >>> c, d = qd.fdestroy(3, 0), qd.fdestroy(3, 2)
        >>> print(qd.commutator(c, d.dag(), anti=True).norm())
        0.0
    """
    modes = as_integer(modes, "modes", least=1)
    mode = as_integer(mode, "mode", below=modes)
    factors = [*[sigmaz()] * mode, destroy(2)]
    return functools.reduce(
        Operator.__matmul__, (embed(a, i, (2,) * modes) for i, a in enumerate(factors))
    )
