"""What is read off a final state: expectations, marginals and samples."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._arrays import Numbers, all_finite
from ..measures.moments import expect
from ..operators.constant import as_constant
from .circuit import as_indices
from .kernels import squares
from .paulis import PauliSum, as_pauli_sum, pauli_expectation

# A sample is drawn this many qubits at a time, each from a random number of its own. One number
# for all would have too few digits in single precision.
_AT_A_TIME = 4

# The expectations and the marginals, by name.
Seen = tuple[dict[Hashable, Numbers], dict[Hashable, Numbers]]


class Readout(eqx.Module):
    observables: dict[Any, Any]
    marginals: tuple[tuple[Any, tuple[int, ...]], ...] = eqx.field(static=True)

    @property
    def is_finite(self) -> Numbers:
        return all_finite(self.observables)

    def __call__(self, state: Array, mesh: Mesh | None) -> Seen:
        return self.expectations(state, mesh), self.probabilities(state)

    def expectations(self, state: Array, mesh: Mesh | None) -> dict[Any, Array]:
        def value(observable: Any) -> Array:
            if isinstance(observable, PauliSum):
                return pauli_expectation(mesh, observable.strings, observable.weights, state)
            return expect(observable, state)

        return {name: value(observable) for name, observable in self.observables.items()}

    def probabilities(self, state: Array) -> dict[Any, Array]:
        return {name: _marginal(state, qubits) for name, qubits in self.marginals}


def _named(given: Any, argument: str, example: str) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"`{argument}` must be a dict like {example}, got {type(given).__name__}")
    if len({type(name) for name in given or ()}) > 1:
        raise ValueError(f"the names in `{argument}` must be of one type, got {list(given or ())}")
    return given or {}


def as_readout(observables: Any, marginals: Any, qubits: int) -> Readout:
    def observable(given: Any, name: str) -> Any:
        if isinstance(given, str | Mapping):
            return as_pauli_sum(given, qubits, name)
        if np.isscalar(given) or type(given).__module__.startswith("qiskit"):
            raise ValueError(
                f"`{name}` must be a Pauli string, a dict of those and their weights, or an "
                f"operator with qubit 0 first, got {type(given).__name__}"
            )
        operator = as_constant(given, name)
        if operator.shape[0] != 2**qubits:
            raise ValueError(f"`{name}` must act on {qubits} qubits, got dims {operator.dims}")
        return operator

    def kept(given: Any, name: str) -> tuple[int, ...]:
        listed = as_indices(given, name)
        if len(set(listed)) < len(listed) or max(listed, default=0) >= qubits:
            raise ValueError(
                f"`{name}` must list qubits 0 to {qubits - 1}, each once, got {listed}"
            )
        return listed

    observables = _named(observables, "observables", "{'zz': 'Z0 Z1'}")
    marginals = _named(marginals, "marginals", "{'pair': [0, 1]}")
    return Readout(
        {name: observable(x, f"observables[{name!r}]") for name, x in observables.items()},
        tuple((name, kept(x, f"marginals[{name!r}]")) for name, x in marginals.items()),
    )


def _marginal(state: Array, kept: tuple[int, ...]) -> Array:
    qubits = range(len(state).bit_length() - 1)
    runs = [(keep, len(list(run))) for keep, run in itertools.groupby(qubits, kept.__contains__)]
    summed = tuple(axis for axis, (keep, _) in enumerate(runs) if not keep)
    ascending = squares(state).reshape([2**length for _, length in runs]).sum(summed)
    order = [sorted(kept).index(qubit) for qubit in kept]
    return ascending.reshape((2,) * len(kept)).transpose(order).ravel()


def draws_for_a_sample(qubits: int) -> int:
    return -(-qubits // _AT_A_TIME)


def sampler(state: Array) -> Callable[[Array], Array]:
    """From uniform `(shots, draws_for_a_sample)` to the `(shots, qubits)` values of the qubits."""
    levels = [state.reshape(-1, min(len(state), 2**_AT_A_TIME))]
    while len(levels[0]) > 1:
        sums = (squares(levels[0]) if len(levels) == 1 else levels[0]).sum(1)
        levels.insert(0, sums.reshape(-1, min(len(sums), 2**_AT_A_TIME)))

    def sample(draws: Array) -> Array:
        row, bits = jnp.zeros(len(draws), int), []
        for level, draw in zip(levels, draws.T, strict=True):
            weights = squares(level[row]) if level is levels[-1] else level[row]
            # Summed in order, so that an outcome of no weight gets no room.
            *edges, total = itertools.accumulate(weights.T)
            choice: Any = sum((edge <= draw * total) & (edge < total) for edge in edges)
            row = row * level.shape[1] + choice
            bits.append(choice[:, None] >> np.arange(level.shape[1].bit_length() - 1)[::-1] & 1)
        return jnp.concatenate(bits, 1).astype(np.int8)

    return sample
