"""A light pytree, for the objects that every solve makes by the dozen."""

import dataclasses
from typing import dataclass_transform

import equinox as eqx
import jax


@dataclass_transform(frozen_default=True, field_specifiers=(eqx.field,))
class Pytree:
    """Subclasses are frozen dataclasses, with fields as in an Equinox module.

    Making such a module takes longer than the algebra of a small operator.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


# What this package or a user builds from arrays, as opposed to a number or a container.
Module = eqx.Module | Pytree
