"""A result's values for each observable, in the order in which the user listed them."""

from collections.abc import Hashable, Iterable
from typing import Any, NoReturn, Self

import jax
from jax import Array


@jax.tree_util.register_pytree_with_keys_class
class ByName(dict[Any, Array]):
    """A dict that keeps its order through `jit` and `vmap`, which would sort a plain one.

    Its leaves still come sorted by name, which is how a job stores them.
    """

    def __missing__(self, key: object) -> NoReturn:
        cure = f"one of {list(self)}" if self else 'as given in `observables={"name": A}`'
        raise KeyError(f"there is no {key!r}. Values go by the name that you gave them, {cure}")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in sorted(self)], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], values: Iterable[Array]) -> Self:
        by_name = dict(zip(sorted(names), values, strict=True))
        return cls((name, by_name[name]) for name in names)


def put_in_order(values: dict[Any, Array], names: Iterable[Hashable] | None) -> None:
    """Give a new result's `values` the order of these `names`, which a solve's `jit` has lost."""
    for name in names or ():
        values[name] = values.pop(name)
