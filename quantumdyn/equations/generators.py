"""The first arguments of a master equation's solvers, which may be superoperators."""

from .._arrays import as_flag
from ..operators.driven import TimeOperator, as_time_operator
from ..operators.jumps import Jump, Rates, as_jumps, require_not_negative
from ..operators.liouvillians import (
    GeneratorLike,
    JumpsLike,
    Superoperator,
    is_superoperator,
    liouvillian,
)
from .dissipation import Model
from .general import GeneralModel

Generator = tuple[TimeOperator, tuple[Jump, ...]] | Superoperator


def has_superoperators(H: GeneratorLike, jumps: JumpsLike) -> bool:
    listed = jumps if isinstance(jumps, list | tuple) else ()
    return is_superoperator(H) or any(map(is_superoperator, listed))


def as_generator(
    H: GeneratorLike, jumps: JumpsLike, rates: Rates | None, *, negative_rates: bool = False
) -> Generator:
    """H and the jumps if all is in Lindblad form, and otherwise the sum of it all.

    A concrete rate below zero is refused, unless `negative_rates` are meant.
    """
    negative_rates = as_flag(negative_rates, "negative_rates")
    if not has_superoperators(H, jumps):
        H = as_time_operator(H, "H")
        return H, as_jumps(jumps, rates, H, may_be_negative=negative_rates)
    whole = liouvillian(H, jumps, rates=rates)
    if not negative_rates:
        for _, rate in whole._jumps:
            require_not_negative(rate, "a rate of the Liouvillian")
    return whole._lindblad_form() or whole


def space_of(generator: Generator) -> TimeOperator:
    """Its Hamiltonian, which states and observables must fit with."""
    return generator._space() if isinstance(generator, Superoperator) else generator[0]


def as_model(generator: Generator, *, negative_rates: bool = False) -> Model | GeneralModel:
    if isinstance(generator, Superoperator):
        return GeneralModel.of(generator)
    return Model(*generator, negative_rates=bool(negative_rates))
