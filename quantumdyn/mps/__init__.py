"""Chains of hundreds of sites, as matrix product states."""

from .evolution import Evolution, evolve
from .ground import GroundState, ground_state
from .observables import Correlations, Entropy, Local, entropy, expect, overlap
from .state import MPS, from_ket, product_state

__all__ = [
    "MPS",
    "Correlations",
    "Entropy",
    "Evolution",
    "GroundState",
    "Local",
    "entropy",
    "evolve",
    "expect",
    "from_ket",
    "ground_state",
    "overlap",
    "product_state",
]
