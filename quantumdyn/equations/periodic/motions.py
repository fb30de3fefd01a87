"""Kets and density matrices seen alike: as `(size, columns)` arrays, on which a period's map acts.

A density matrix is one column, stacked as for the channels of `propagator`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import numpy as np

from ..._arrays import Numbers, all_finite, namespace, without_derivatives
from ..._pytree import Pytree
from ...engines.xla.problem import replace
from ...errors import Status, worse
from ...operators.driven import TimeOperator
from ...operators.on_host import acted
from ...signals import Signal
from ...solvers.arguments import Observables, Options, worst_failed
from ...solvers.result import Kind, Result
from ...solvers.truncation import Watch, watch_for
from ..densities import Start, population_scale
from ..dissipation import Model
from ..general import GeneralModel, as_evolved_by
from ..native_densities import trace_drift


class Motion(Pytree):
    """An equation with its initial state, or with None for the identity, as in `propagator`."""

    # From the model, the start, observables and options to a `Result`, with no warning.
    solver: Callable[..., Result] = eqx.field(static=True)
    model: TimeOperator | Model | GeneralModel
    start: Numbers | Start | None

    def stepped(self, observables: Observables, options: Options) -> Result:
        """The ordinary solve."""
        return self.solver(self.model, self.start, observables, options)

    def of_identity(self) -> Self:
        return replace(self, start=None)

    def restarted(self, y: Numbers) -> Self:
        """The same equation from columns that this motion has reached."""
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        raise NotImplementedError

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def column_count(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """About how many elements a row of the generator has."""
        raise NotImplementedError

    @property
    def signals(self) -> list[Signal]:
        raise NotImplementedError

    @property
    def contracts(self) -> bool:
        """Whether it is known to have no gain."""
        raise NotImplementedError

    def initial(self) -> Numbers:
        raise NotImplementedError

    def columns(self, states: Numbers) -> Numbers:
        """`(times, size, columns)`, from a `Result`'s states."""
        raise NotImplementedError

    def states(self, y: Numbers) -> Numbers:
        """The inverse of `columns`."""
        raise NotImplementedError

    def expect(self, observables: Observables, y: Numbers, times: Numbers) -> dict[object, Numbers]:
        raise NotImplementedError

    def stats(self, y: Numbers) -> dict[str, Numbers]:
        return {}

    def start_status(self, observables: Observables, tol: Numbers) -> Numbers:
        """What is wrong with the initial state."""
        return worst_failed({Status.BAD_STATE: all_finite(without_derivatives(self.start))})

    def watch(self, duration: Numbers = math.inf) -> Watch | None:
        """That on its oscillators, for a motion this long."""
        raise NotImplementedError

    def watched(self, watch: Watch) -> np.ndarray:
        """The columns that count. A whole basis fills a ladder from the start."""
        raise NotImplementedError

    @property
    def level_rows(self) -> slice:
        """The rows that the populations are read from."""
        raise NotImplementedError

    def populations(self, rows: Numbers) -> Numbers:
        raise NotImplementedError

    def population_scales(self, initial: Numbers) -> Numbers:
        """For each of these columns, what turns its populations into shares."""
        raise NotImplementedError


class Kets(Motion):
    model: TimeOperator
    start: Numbers | None

    def restarted(self, y: Numbers) -> Self:
        return replace(self, start=y)

    @property
    def kind(self) -> Kind:
        return "kets"

    @property
    def size(self) -> int:
        return self.model.shape[0]

    @property
    def column_count(self) -> int:
        return self.size if self.start is None else self.start.size // self.size

    @property
    def width(self) -> int:
        return sum(a._kernel.width for _, a in self.model._terms)

    @property
    def signals(self) -> list[Signal]:
        return [signal for signal, _ in self.model._terms if signal is not None]

    @property
    def contracts(self) -> bool:
        return self.model._contracts

    def initial(self) -> Numbers:
        return (np.eye(self.size) if self.start is None else self.start.reshape(self.size, -1)) + 0j

    def columns(self, states: Numbers) -> Numbers:
        return states.reshape(len(states), self.size, -1)

    def states(self, y: Numbers) -> Numbers:
        return y if self.start is None else y.reshape(len(y), *self.start.shape)

    def expect(self, observables: Observables, y: Numbers, times: Numbers) -> dict[object, Numbers]:
        kets, by_term = y.swapaxes(0, 1).reshape(self.size, -1), []
        for name, observable in zip(observables.names, observables.operators, strict=True):
            bras = 1 if name in observables.overlaps else kets.conj()
            by_term += [(bras * acted(a._kernel, kets)).sum(0) for _, a in observable._terms]
        values = _combined(observables, by_term, times, lambda observable: observable.hermitian)
        return {name: x.reshape(-1, *self.states(y).shape[2:]) for name, x in values.items()}

    def watch(self, duration: Numbers = math.inf) -> Watch | None:
        return watch_for(self.model, duration=duration, grids=False)

    def watched(self, watch: Watch) -> np.ndarray:
        is_basis = self.column_count == self.size
        return np.array(watch.low_levels(self.size)) if is_basis else np.arange(self.column_count)

    @property
    def level_rows(self) -> slice:
        return slice(None)

    def populations(self, rows: Numbers) -> Numbers:
        return rows.real**2 + rows.imag**2

    def population_scales(self, initial: Numbers) -> Numbers:
        squares = self.populations(initial).sum(0)
        return 1 / namespace(squares).where(squares > 0, squares, 1)


class Densities(Motion):
    model: Model | GeneralModel
    start: Start | None

    @property
    def _start(self) -> Start | None:
        return self.start and as_evolved_by(self.start, self.model.keeps_hermitian)

    def restarted(self, y: Numbers) -> Self:
        # Of a channel, only columns that began as populations are taken up again.
        began_so = self.start is None or bool(self.start.hermitian)
        matrix = y.reshape(self.model.size, -1).T
        return replace(self, start=Start(matrix, began_so and self.model.keeps_hermitian))

    @property
    def kind(self) -> Kind:
        return "channel" if self.start is None else "density"

    @property
    def size(self) -> int:
        return self.model.size**2

    @property
    def column_count(self) -> int:
        return self.size if self.start is None else 1

    @property
    def width(self) -> int:
        if isinstance(self.model, GeneralModel):
            return sum(a._kernel.width for _, a in self.model.generator._terms)
        return sum(2 * (part.hamiltonian.width + len(part.sandwiches)) for part in self.model.parts)

    @property
    def signals(self) -> list[Signal]:
        return [signal for signal in self.model.signals if signal is not None]

    @property
    def contracts(self) -> bool:
        return self.model.contracts

    def initial(self) -> Numbers:
        if self.start is None:
            return np.eye(self.size) + 0j
        return self.start.matrix().T.reshape(-1, 1)

    def columns(self, states: Numbers) -> Numbers:
        return states if self.start is None else states.swapaxes(1, 2).reshape(len(states), -1, 1)

    def states(self, y: Numbers) -> Numbers:
        if (start := self._start) is None:
            return y
        transposed = y.reshape(len(y), self.model.size, -1)
        matrices = transposed.swapaxes(1, 2)
        return (matrices + transposed.conj()) / 2 if start.hermitian else matrices

    def expect(self, observables: Observables, y: Numbers, times: Numbers) -> dict[object, Numbers]:
        if (start := self._start) is None:
            return {}
        by_term = []
        for _, a in observables.terms:
            rows, columns, elements = a._kernel.entries()
            read = y[:, rows.astype(np.int64) * self.model.size + columns, 0]
            by_term.append((read * elements.join()[None]).sum(1))
        values = _combined(observables, by_term, times, start.gives_real)
        return {name: x[:, 0] for name, x in values.items()}

    def stats(self, y: Numbers) -> dict[str, Numbers]:
        return trace_drift(y[:, self.level_rows].sum(1))

    def start_status(self, observables: Observables, tol: Numbers) -> Numbers:
        start = self._start
        trusted = np.True_ if start is None else start.is_as_trusted(observables, tol)
        of_numbers = super().start_status(observables, tol)
        return worse(of_numbers, worst_failed({Status.NOT_HERMITIAN: trusted}))

    def watch(self, duration: Numbers = math.inf) -> Watch | None:
        if isinstance(self.model, GeneralModel):
            return self.model.watch(duration)
        return watch_for(self.model.hamiltonian, self.model.jumps, duration=duration, grids=False)

    def watched(self, watch: Watch) -> np.ndarray:
        n = self.model.size
        return np.array(watch.low_levels(n)) * (n + 1) if self.start is None else np.arange(1)

    @property
    def level_rows(self) -> slice:
        return slice(None, None, self.model.size + 1)

    def populations(self, rows: Numbers) -> Numbers:
        return abs(rows)

    def population_scales(self, initial: Numbers) -> Numbers:
        return population_scale(initial, self.model.size)


def _combined(
    observables: Observables,
    by_term: Sequence[Numbers],
    times: Numbers,
    is_real: Callable[[TimeOperator], bool],
) -> dict[object, Numbers]:
    """`(times, columns)` values by name, from the complex ones of each term."""
    xp = namespace(by_term)
    unknown = [
        A._map(lambda a: dataclasses.replace(a, hermitian=False)) for A in observables.operators
    ]
    parts = [x.reshape(len(times), -1) for x in by_term]
    values = replace(observables, operators=tuple(unknown)).combine(parts, times)
    return {
        name: xp.asarray(values[name]).real if is_real(A) else xp.asarray(values[name])
        for name, A in zip(observables.names, observables.operators, strict=True)
    }
