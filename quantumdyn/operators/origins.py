"""How a matrix with traced values was written, before the algebra merged its terms.

Merged, J·A + B is one array, and at J = 0 nothing shows that it has a term A. But a chain must know
how far each term reaches, and reverse mode which terms split a level or break a conservation law.
The record is kept beside the kernel and not in it, so that it adds nothing to any compiled program.
It lasts as long as the kernel, and does not follow a copy through `jit` or `vmap`.
"""

import weakref
from typing import Literal, NamedTuple, TypeVar

from .._arrays import is_traced
from ..linalg.split import Split
from .kernel import Kernel

Rule = Literal["sum", "product", "adjoint"]
_Merged = TypeVar("_Merged", bound=Kernel)


class Origin(NamedTuple):
    """`rule` applied to `operands`, times `factor` if there is one."""

    rule: Rule
    operands: tuple["Origin | Kernel", ...]
    factor: Split | None


# Keyed by the `id` of a kernel or a number. An entry is removed when its object is collected.
_origins: dict[int, Origin] = {}
_factors: dict[int, tuple[Split, ...]] = {}


def origin_of(kernel: Kernel) -> Origin | Kernel:
    """How the kernel was made, or the kernel itself if it was not merged from others."""
    return _origins.get(id(kernel), kernel)


def merged_from(
    kernel: _Merged, rule: Rule, *operands: Kernel, factor: Split | None = None
) -> _Merged:
    """Return the new `kernel`. If it is traced, record that `rule` made it from `operands`."""
    if is_traced(kernel):
        written: list[Origin | Kernel] = []
        for origin in map(origin_of, operands):
            # A long sum stays flat.
            if (
                isinstance(origin, Origin)
                and origin.rule == rule == "sum"
                and origin.factor is None
            ):
                written += origin.operands
            else:
                written.append(origin)
        _origins[id(kernel)] = Origin(rule, tuple(written), factor)
        weakref.finalize(kernel, _origins.pop, id(kernel), None)
    return kernel


def factors_of(number: Split) -> tuple[Split, ...]:
    """The factors that `multiplied_from` recorded for a number, or none."""
    return _factors.get(id(number), ())


def multiplied_from(number: Split, *factors: Split) -> Split:
    """Return the new `number`. If it is traced, record it as the product of `factors`."""
    if is_traced(number):
        _factors[id(number)] = factors
        weakref.finalize(number, _factors.pop, id(number), None)
    return number
