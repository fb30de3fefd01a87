"""`simulate`: plan a circuit, and run it on the gate kernels, XLA or a hybrid team."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._arrays import Numbers, is_traced
from .._precision import get_precision
from .._staging import is_staging
from ..devices.meshes import unfixed
from ..devices.naming import default_device
from ..devices.plans import as_configuration
from ..engines.choice import may_be_native, refuse_if_forced, require_native_device
from ..engines.problem import NotNative
from ..linalg.shards import Sharding
from ..solvers.arguments import as_tol
from ..solvers.by_name import put_in_order
from ..solvers.calling import fetched, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.initial import initial_rounding
from ..solvers.placing import split_rows
from .arguments import (
    Request,
    as_ket,
    as_shots,
    as_width,
    borrowed_ket,
    keeps_the_first,
    least_local,
    placement,
    require_countable,
    require_room,
    states_needed,
)
from .circuit import Circuit, as_circuit
from .hybrid import MOST_SWAPS, Hybrid, Team
from .judging import has_usable_norm, judged, refuse_if_failed, status_of, voided
from .native import calls
from .native.description import described
from .native.plain import natively_planned, run_plainly
from .planning import Plan, Program, padded_length, planned
from .readout import as_readout
from .result import Simulation
from .runs import Evolution, Reading, by_a_team, in_one_program
from .values import prepared, prepared_in_double

_METHOD = "StateVector"


def simulate(
    circuit: Circuit,
    psi0: Any = None,
    *,
    observables: Mapping[Any, Any] | None = None,
    marginals: Mapping[Any, Any] | None = None,
    shots: int | None = None,
    key: Any = None,
    devices: Any = None,
    fusion: int | None = None,
    tol: Any = None,
    plan: Any = None,
) -> Simulation:
    """Run a circuit on the ket `psi0`, by default with every qubit in 0.

    Neighbouring gates are fused, so that many take one pass over the state. A state on several
    devices is split by its first qubits. Controls and diagonal gates on those send nothing. For
    other gates such a qubit is swapped with a local one, which sends half of every device's part.

    Args:
        circuit: A `Circuit`.
        psi0: A ket of 2ⁿ amplitudes for n qubits, of which qubit 0 is the most significant.
        observables: By name, a Pauli string such as `"X0 Z2"` or `"XIZ"`, a dict of such strings
            and their weights, or an operator.
        marginals: By name, the qubits whose joint probabilities are wanted.
        shots: How often to run it and record the bits. A circuit with no measurement measures
            every qubit at the end.
        key: A random key, for `shots` and for measurements on the way.
        devices: Devices to split the state over, or a `Hybrid`.
        fusion: On XLA, the qubits in a fused gate, by default 4.
        tol: The `error` above which the result is not `ok`. It does not change the work.
        plan: From `qd.performance.plan`, in place of `devices`, `fusion` and the precision.

    Returns:
        A `Simulation`, with the `(2**n,)` `state`, a number for each entry of `expect`, `(2**k,)`
            probabilities for each marginal of k qubits, and `(shots, bits)` `bits`.

    Examples:
        >>> g = qd.circuits.gates
        >>> bell = qd.circuits.Circuit(2, [g.h(0), g.cx(0, 1)])
        >>> round(float(qd.circuits.simulate(bell, observables={"xx": "XX"}).expect["xx"]), 5)
        1.0
    """
    read = observables, marginals, shots, key
    if plan is None:
        result = _simulated(circuit, psi0, *read, devices, fusion, tol)
    else:
        chosen = as_configuration(plan, devices=devices, fusion=fusion)
        devices = chosen._found()
        if chosen.hybrid:
            devices = Hybrid(devices, shares=chosen.shares and chosen.shares * chosen.hosts)
        elif devices == (default_device(),):
            devices = None
        with chosen._scope():
            result = _simulated(circuit, psi0, *read, devices, chosen.fusion, tol)
    put_in_order(result.expect, observables)
    put_in_order(result.marginals, marginals)
    return result


def _simulated(
    circuit: Circuit,
    psi0: Any,
    observables: Any,
    marginals: Any,
    shots: Any,
    key: Any,
    devices: Any,
    fusion: Any,
    tol: Any,
) -> Simulation:
    circuit, tol = as_circuit(circuit), as_tol(tol)
    require_countable(circuit.qubits)
    mesh, team = placement(devices, circuit.qubits, least_local(circuit))
    readout = as_readout(observables, marginals, circuit.qubits)
    request = Request(circuit, readout, tol, psi0, shots, key)
    as_width(fusion, circuit.qubits)
    is_alone = team is None and (mesh is None or (mesh.size == 1 and not mesh.is_multi_process))
    on_its_device = jax.default_device(mesh.devices.flat[0]) if is_alone and mesh else None
    with on_its_device or contextlib.nullcontext():
        is_native = _is_native(mesh, team, is_alone)
        if is_native and is_alone and _is_plain(request):
            result = run_compiled(_plainly, request)
            return result if mesh is None else jax.device_put(result, default_device())
    if mesh is not None:
        refuse_if_forced(
            NotNative("under a transform it runs on the default device, not `devices`")
        )
    return run_compiled(_by_a_program, request, mesh, team, fusion, is_native and mesh is None)


def _is_native(mesh: Mesh | None, team: Team | None, is_alone: bool) -> bool:
    """Whether the gate kernels serve the default device, or all those of a team."""
    try:
        if team is not None:
            for device in team.room:
                with jax.default_device(device):
                    require_native_device()
        elif is_alone:
            require_native_device()
        else:
            raise NotNative("it does not split a state over a mesh. Use a `qd.circuits.Hybrid`")
    except NotNative as reason:
        refuse_if_forced(reason)
        return False
    return True


def _is_plain(request: Request) -> bool:
    """Whether every value is concrete and at hand, and no program is being traced."""
    if is_traced(request) or is_staging():
        return False
    return getattr(request.psi0, "is_fully_addressable", True)


def _plainly(request: Request) -> Simulation:
    """On the gate kernels, in place, with nothing compiled."""
    circuit, readout, tol = fetched((request.circuit, request.readout, request.tol))
    qubits, given = circuit.qubits, request.psi0
    require_room(qubits, 1 + (given is not None), None, None)
    psi0 = None if given is None else borrowed_ket(given, qubits)
    plan = natively_planned(circuit._structure, psi0 is None, get_precision())
    shots = as_shots(request, plan.circuit)
    require_room(qubits, 1 + (given is not None) + keeps_the_first(shots), None, None)
    values, error, fit = prepared_in_double(circuit, plan.circuit, plan.roundings)
    is_ket_fit: Numbers = np.True_
    if psi0 is not None:
        is_ket_fit = has_usable_norm(calls.marginal(psi0, [])[0], len(psi0))
        # As in a program, a JAX array of double precision is taken at its word.
        is_trusted = isinstance(given, Array) and given.dtype in (np.float64, np.complex128)
        error += 0 if is_trusted else initial_rounding(given, psi0) or 0
    status = status_of(readout, is_ket_fit, error, fit, tol)
    refuse_if_failed(status, circuit, readout)
    state, seen, bits = run_plainly(plan, values, psi0, readout, shots)
    stats = ("passes", int(plan.counts["passes"])), ("swaps", 0)
    bits = None if bits is None else jax.device_put(bits, may_alias=True)
    numbers: list[Numbers] = [state, *seen, bits, *map(np.asarray, (error, status, tol))]
    return as_arrays(Simulation(*numbers, _stats=stats, _method=_METHOD, _engine="native"))


def _by_a_program(
    request: Request, mesh: Mesh | None, team: Team | None, fusion: int | None, is_native: bool
) -> Simulation:
    """From a table of steps: under a transform, on an accelerator, or on several devices."""
    circuit, readout, qubits = request.circuit, request.readout, request.circuit.qubits
    local = team.local_qubits if team else qubits - (mesh.size.bit_length() - 1 if mesh else 0)
    require_room(qubits, 2, mesh, team)
    psi0 = as_ket(request.psi0, qubits)
    width, swaps = as_width(fusion, local), MOST_SWAPS if team else 1
    plan = planned(circuit._structure, psi0 is None, width, qubits - local, swaps)
    shots = as_shots(request, plan.circuit)
    require_room(qubits, states_needed(plan, shots) + (psi0 is not None), mesh, team)
    values, error, fit = prepared(circuit, plan)
    if psi0 is not None and (rounding := initial_rounding(request.psi0, psi0)) is not None:
        error += rounding
    program, stats = plan.program, plan.tally()
    if mesh is None and team is None and may_be_native() and not _is_plain(request):
        # A traced program may yet be compiled for a CPU, whatever the default device is.
        program = _for_either_engine(plan)
        if is_native:
            counts = calls.counted(program.words, qubits, from_zero=psi0 is None)
            stats["passes"] = int(counts["passes"])
    task = (
        Evolution(program, values, mesh),
        Reading(readout, shots, team.hosts.mesh if team else mesh),
    )
    if team and is_traced((task, psi0, jnp.zeros(()))):
        raise ValueError(
            "a hybrid run times its devices as it goes, so it cannot be under `jit`, `vmap`, "
            "`grad` or a sweep. There, `devices` must be alike, and a power of two in number"
        )
    evolution, reading = unfixed(task) if mesh is not None or team else task
    if mesh is not None and psi0 is not None:
        psi0 = split_rows(psi0, Sharding(mesh, 2**qubits))
    error, status, tol = judged(readout, psi0, error, fit, request.tol)
    refuse_if_failed(status, circuit, readout)
    if team:
        found = by_a_team(team, plan, evolution.values, reading, psi0)
        stats |= team.stats()
    else:
        found = in_one_program(evolution, reading, psi0)
    state, seen, bits = voided(status, found) if is_traced(status) else found
    return Simulation(
        state,
        *seen,
        bits,
        error,
        status,
        tol,
        _stats=tuple(stats.items()),
        _method=_METHOD,
        _engine="native" if is_native else "xla",
    )


@functools.lru_cache(maxsize=16)
def _for_either_engine(plan: Plan) -> Program:
    """Padded as the tables are, so that circuits of about one size share a compilation."""
    words = described(plan.circuit, plan.rows)
    words = np.pad(words, (0, padded_length(len(words), 1 << 13) - len(words)))
    return dataclasses.replace(plan.program, words=words)
