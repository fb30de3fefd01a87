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


# By `id`, since kernels compare by their values.
_origins: dict[int, Origin] = {}
_factors: dict[int, tuple[Split, ...]] = {}


def origin_of(kernel: Kernel) -> Origin | Kernel:
    """The kernel itself, if it was not merged from others."""
    return _origins.get(id(kernel), kernel)


def merged_from(
    kernel: _Merged, rule: Rule, *operands: Kernel, factor: Split | None = None
) -> _Merged:
    """`kernel`, which is new. If it is traced, its origin is noted."""
    if is_traced(kernel):
        written: list[Origin | Kernel] = []
        for own in map(origin_of, operands):
            # A long sum stays flat.
            is_sum = isinstance(own, Origin) and own.rule == rule == "sum" and own.factor is None
            written += own.operands if isinstance(own, Origin) and is_sum else [own]
        _origins[id(kernel)] = Origin(rule, tuple(written), factor)
        weakref.finalize(kernel, _origins.pop, id(kernel), None)
    return kernel


def factors_of(number: Split) -> tuple[Split, ...]:
    """The numbers whose product it is, or none if that was not noted."""
    return _factors.get(id(number), ())


def multiplied_from(number: Split, *factors: Split) -> Split:
    """`number`, which is new. If it is traced, it is noted as the product of `factors`."""
    if is_traced(number):
        _factors[id(number)] = factors
        weakref.finalize(number, _factors.pop, id(number), None)
    return number
