"""The hierarchical equations of motion, which are exact for baths of oscillators."""

from .evolution import HierarchyResult, heomsolve

__all__ = ["HierarchyResult", "heomsolve"]
