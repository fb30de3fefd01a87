"""The compiled part of `simulate`: a program's runs, and what is read off their states."""

import functools
from collections.abc import Hashable
from typing import NoReturn, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._arrays import Numbers
from .._primitives import varying_alike
from ..solvers.calling import compiled
from .adjoint import evolved, forward
from .elements import Record, Values
from .hybrid import Team
from .planning import Plan, Program
from .readout import Readout, Seen
from .shots import Shots, in_a_compiled_loop, in_a_plain_loop
from .stages import run_in_stages

# The state, what is read off it, and the bits of the shots.
Found: TypeAlias = "tuple[Numbers, Seen, Numbers | None]"


class Evolution(eqx.Module):
    program: Program
    values: Values
    mesh: Mesh | None = eqx.field(static=True)


class Reading(eqx.Module):
    readout: Readout
    shots: Shots | None
    mesh: Mesh | None = eqx.field(static=True)


@compiled
def _expectations(reading: Reading, state: Array) -> dict[Hashable, Array]:
    return reading.readout.expectations(state, reading.mesh)


@compiled
def _statistics(reading: Reading, state: Array) -> tuple[dict[Hashable, Array], Array | None]:
    bits = None if reading.shots is None else reading.shots.of_one_state(state)
    return reading.readout.probabilities(state), bits


def _read(reading: Reading, state: Array) -> tuple[Seen, Array | None]:
    """In two programs, since one would hold the work space of both at once."""
    expect = _expectations(reading, state) if reading.readout.observables else {}
    is_wanted = reading.readout.marginals or reading.shots is not None
    marginals, bits = _statistics(reading, state) if is_wanted else ({}, None)
    return (expect, marginals), bits


@compiled
def _evolved(evolution: Evolution, psi0: Array | None) -> Array:
    # Under a caller's `shard_map`, this sums the gradient by an input that the devices share.
    leaves, structure = jax.tree.flatten((evolution.values, psi0))
    values, psi0 = jax.tree.unflatten(structure, varying_alike(leaves))
    return evolved(evolution.mesh, evolution.program, values, psi0)


@jax.custom_jvp
def _measured(evolution: Evolution, reading: Reading, psi0: Array | None) -> Found:
    assert reading.shots is not None

    def run(record: Record) -> tuple[Array, Record]:
        state, after = forward(evolution.mesh, evolution.program, evolution.values, psi0, record)
        assert after is not None
        return state, after

    return in_a_compiled_loop(run, reading.shots, reading.readout, reading.mesh)


@_measured.defjvp
def _measured_jvp(*_: object) -> NoReturn:
    raise ValueError(
        "a circuit that measures or resets on the way has no derivative here, since that of its "
        "shots would miss the change in their probabilities. Write its conditions as controls, "
        "and measure at the end"
    )


@compiled
def _shot_by_shot(evolution: Evolution, reading: Reading, psi0: Array | None) -> Found:
    # Under a caller's `shard_map`, the shots differ between the devices if any input does.
    assert reading.shots is not None
    seed = varying_alike([reading.shots.seed, *jax.tree.leaves((evolution, reading, psi0))])[0]
    return _measured(evolution, eqx.tree_at(lambda r: r.shots.seed, reading, seed), psi0)


def in_one_program(evolution: Evolution, reading: Reading, psi0: Numbers | None) -> Found:
    if evolution.program.records:
        return _shot_by_shot(evolution, reading, psi0)
    state = _evolved(evolution, psi0)
    return state, *_read(reading, state)


def by_a_team(
    team: Team, plan: Plan, values: Values, reading: Reading, psi0: Numbers | None
) -> Found:
    psi0 = None if psi0 is None else np.asarray(psi0)
    run = functools.partial(run_in_stages, team, plan, values, psi0)
    if plan.program.records:
        assert reading.shots is not None
        return in_a_plain_loop(run, reading.shots, reading.readout, reading.mesh)
    state = run(None)[0]
    return state, *_read(reading, state)
