"""What a sweep returns."""

from typing import TYPE_CHECKING, Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, is_traced
from .._hints import OF_A_SWEEP, missing_attribute
from ..errors import Status, failure, warn_inaccurate, worst_of
from ..solvers.result import Outcome, tally
from .advice import cause_and_cure
from .datasets import Dataset

if TYPE_CHECKING:
    import xarray


class Swept(eqx.Module):
    """The outcome of a sweep, as NumPy arrays on the host.

    Attributes:
        values: What the function returned, with one leading axis for each axis of the sweep.
        status: A `Status` code for each point: the worst of its solves.
    """

    values: Any
    _columns: tuple[Numbers, ...]
    status: Numbers
    _groups: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute("a `Swept`", name, OF_A_SWEEP)

    @property
    def coords(self) -> dict[str, Numbers]:
        """The values of each name."""
        names = [name for group in self._groups for name in group]
        return dict(zip(names, self._columns, strict=True))

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the leading axes. A zipped axis goes by its first name."""
        return tuple(group[0] for group in self._groups)

    @property
    def ok(self) -> Numbers:
        """For each point, whether its values are finite and all its solves within `tol`."""
        return self.status == 0

    @property
    def shares(self) -> dict[str, int]:
        """How many points each device or worker did, as this process saw it in a plain call."""
        return vars(self).get("_shares", {})

    def _with_shares(self, shares: dict[str, int]) -> "Swept":
        # No field, since it differs from run to run, and would change the pytree's structure.
        object.__setattr__(self, "_shares", shares)
        return self

    def check(self) -> "Swept":
        """Raise if a point failed and warn if one is inaccurate, naming it. Returns the sweep."""
        worst = Status(int(worst_of(np.asarray(self.status))))
        if worst == Status.OK:
            return self
        places = np.argwhere(self.status == worst)
        point = zip(self._groups, places[0], strict=True)
        first = ", ".join(f"{name}={self.coords[name][i]}" for group, i in point for name in group)
        where = f"at {len(places)} of {self.status.size} points, first at {first}: "
        integers = any(jnp.issubdtype(column.dtype, jnp.integer) for column in self._columns)
        message = f"{where}{cause_and_cure(worst, integers)}."
        if not worst.has_values:
            error = failure(worst)
            error.args = (message,)
            raise error
        details = "" if worst == Status.FAST_ENVELOPE else self._truncation(worst)
        warn_inaccurate(where + details if details else message)
        return self

    def _truncation(self, worst: Status) -> str:
        """What a returned result knows of a ladder's cut or a grid's edge at the worst points."""
        for node in jax.tree.leaves(self.values, is_leaf=lambda x: isinstance(x, Outcome)):
            if isinstance(node, Outcome):
                missed = np.asarray(node.status) == worst
                if missed.any() and (faults := node._faults(missed)):
                    return " Also, ".join(faults)
        return ""

    def __repr__(self) -> str:
        if is_traced(self) or getattr(self.status, "dtype", None) != np.int32:
            return super().__repr__()
        axes = ", ".join(f"{d}: {n}" for d, n in zip(self.dims, self.status.shape, strict=False))
        return f"Swept({axes}; {tally(np.asarray(self.status))})"

    def to_xarray(self) -> "xarray.Dataset":
        """A dataset with a variable for each array in `values`, and `status` and `ok`.

        Variables are named by their place in `values`, with dots between levels; a lone array is
        `value`. A result gives `final`, `states`, `error` and its observables, along `time`.
        """
        try:
            import xarray
        except ImportError as error:
            raise ImportError(
                "`to_xarray` needs xarray: install quantumdyn's `xarray` extra"
            ) from error
        dataset = Dataset(self._groups, self.coords, self.values, self.status)
        return xarray.Dataset(dataset.variables, dataset.coords)
