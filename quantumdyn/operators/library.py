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
    """Pauli X."""
    return _PAULI[0]


def sigmay() -> Operator:
    """Pauli Y."""
    return _PAULI[1]


def sigmaz() -> Operator:
    """Pauli Z, which is +1 on level 0."""
    return _PAULI[2]


def sigmap() -> Operator:
    """(X + iY)/2, which takes level 1 to level 0."""
    return _RAISING


def sigmam() -> Operator:
    """(X - iY)/2, which takes level 0 to level 1."""
    return _RAISING.dag()


def eye(n: int | Sequence[int]) -> Operator:
    """The identity on `n` levels, or on a space with dims `n`."""
    dims = as_dims(n)
    return identity(math.prod(dims), dims)


def destroy(n: int) -> Operator:
    """The annihilation operator a on `n` levels."""
    n = _levels(n)
    return dataclasses.replace(_band(1, np.sqrt(np.arange(1.0, n))), _tags=ladder_tags(n, -1, -1))


def create(n: int) -> Operator:
    """The creation operator a† on `n` levels."""
    return destroy(n).dag()


def number(n: int) -> Operator:
    """a†a on `n` levels."""
    return _band(0, np.arange(float(_levels(n))))


def parity(n: int) -> Operator:
    """(−1) to the power a†a, on `n` levels."""
    return _band(0, (-1.0) ** np.arange(_levels(n)))


def position(n: int) -> Operator:
    """(a + a†)/√2 on `n` levels."""
    return (destroy(n) + create(n)) / math.sqrt(2)


def momentum(n: int) -> Operator:
    """i(a† - a)/√2 on `n` levels."""
    return 1j * (create(n) - destroy(n)) / math.sqrt(2)


def projection(n: int, i: int, j: int) -> Operator:
    """|i⟩⟨j| on `n` levels."""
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
    """The component `"x"`, `"y"`, `"z"`, `"+"` or `"-"` of a spin `j`. Level 0 has m = j."""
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
