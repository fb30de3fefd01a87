"""`simulate`: check the arguments, plan, and run on a device, a mesh or a hybrid team."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from .._arrays import Numbers, as_integer, is_traced
from .._precision import complex_dtype, get_precision
from ..devices.meshes import mesh_of, unfixed
from ..devices.naming import as_devices, default_device
from ..devices.plans import as_configuration
from ..devices.resources import require_memory
from ..errors import Status, TooLargeError, has_failed
from ..linalg.draws import as_key
from ..linalg.shards import Sharding
from ..solvers.arguments import as_tol, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.initial import initial_rounding
from ..solvers.marks import marked
from ..solvers.placing import split_rows
from ..states import state_array
from .circuit import Circuit, as_circuit
from .elements import Values
from .evolution import evolved, forward
from .hybrid import MOST_SWAPS, Hybrid, Team
from .kernels import squares
from .planning import Plan, Program, planned
from .readout import Readout, as_readout
from .result import Simulation, refusal
from .shots import Shots, in_a_compiled_loop, in_a_plain_loop
from .stages import run_in_stages
from .values import bad_leaf, prepared

_FUSION, _MOST_FUSION = 4, 10
# Up to here a state is no larger than a fused gate's matrix, and takes the gates one by one.
_UNFUSED_QUBITS = 8
MOST_QUBITS = {"single": 30, "double": 60}


class _Evolution(eqx.Module):
    program: Program
    values: Values
    mesh: Mesh | None = eqx.field(static=True)


class _Reading(eqx.Module):
    readout: Readout
    shots: Shots | None
    mesh: Mesh | None = eqx.field(static=True)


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
        fusion: The qubits in a fused gate, by default 4.
        tol: The `error` above which the result is not `ok`. It does not change the work.
        plan: From `qd.performance.plan`, in place of `devices`, `fusion` and the precision.

    Examples:
        >>> g = qd.circuits.gates
        >>> bell = qd.circuits.Circuit(2, [g.h(0), g.cx(0, 1)])
        >>> round(float(qd.circuits.simulate(bell, observables={"xx": "XX"}).expect["xx"]), 5)
        1.0
    """
    if plan is None:
        return _simulated(circuit, psi0, observables, marginals, shots, key, devices, fusion, tol)
    chosen = as_configuration(plan, devices=devices, fusion=fusion)
    devices = chosen._found()
    if chosen.hybrid:
        devices = Hybrid(devices, shares=chosen.shares and chosen.shares * chosen.hosts)
    elif devices == (default_device(),):
        devices = None
    with chosen._scope():
        read = observables, marginals, shots, key
        return _simulated(circuit, psi0, *read, devices, chosen.fusion, tol)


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
    qubits = circuit.qubits
    require_countable(qubits)
    mesh, team = _placement(devices, qubits, least_local(circuit))
    local = team.local_qubits if team else qubits - (mesh.size.bit_length() - 1 if mesh else 0)
    _require_room(qubits, 2, mesh, team)
    given, psi0 = psi0, _as_ket(psi0, qubits)
    readout = as_readout(observables, marginals, qubits)
    width, swaps = as_width(fusion, local), MOST_SWAPS if team else 1
    plan = planned(circuit._structure, psi0 is None, width, qubits - local, swaps)
    shooting = _as_shots(shots, key, circuit, plan, bool(observables or marginals))
    _require_room(qubits, states_needed(plan, shooting) + (psi0 is not None), mesh, team)
    values, estimate, fit = prepared(circuit, plan)
    if psi0 is not None and (rounding := initial_rounding(given, psi0)) is not None:
        estimate += rounding
    reading = _Reading(readout, shooting, team.hosts.mesh if team else mesh)
    task = _Evolution(plan.program, values, mesh), reading
    if team and is_traced((task, psi0, jnp.zeros(()))):
        raise ValueError(
            "a hybrid run times its devices as it goes, so it cannot be under `jit`, `vmap`, "
            "`grad` or a sweep. There, `devices` must be alike, and a power of two in number"
        )
    if mesh is not None or team:
        task = unfixed(task)
    if mesh is not None:
        psi0 = None if psi0 is None else split_rows(psi0, Sharding(mesh, 2**qubits))

    def outcome() -> Simulation:
        error, status, limit = _judged(readout, psi0, estimate, fit, tol)
        if not is_traced(status) and has_failed(status):
            raise refusal(Status(int(status)), cause=_bad_value(circuit, readout))
        if team:
            state, seen, bits = _by_a_team(team, *task, psi0)
        else:
            state, seen, bits = _run(*task, psi0)
        if is_traced(status):
            state, seen, bits = _voided(status, (state, seen), bits)
        stats = plan.tally() | (team.stats() if team else {})
        values = state, seen[0], seen[1], bits, error, status, limit
        return Simulation(*values, tuple(stats.items()), _method="StateVector")

    return run_compiled(outcome)


def least_local(circuit: Circuit) -> int:
    """The qubits that a device or a block must hold, for the targets of any one gate."""
    widest = max((stack.shape[-1] for stack in circuit.matrices), default=2)
    return min(circuit.qubits, max(2, widest.bit_length() - 1))


def require_countable(qubits: int) -> None:
    if qubits > MOST_QUBITS["double"]:
        raise TooLargeError(
            f"a state of {qubits} qubits has 2^{qubits} amplitudes: no memory holds it"
        )


def _require_room(qubits: int, states: float, mesh: Mesh | None, team: Team | None) -> None:
    if team:
        device, parts = team.hosts.cpu, team.hosts.count
    elif mesh:
        device = mesh.local_devices[0]
        # The CPU devices of a host share its memory.
        parts = mesh.size // (len(mesh.local_devices) if device.platform == "cpu" else 1)
    else:
        device, parts = None, 1
    purpose = f"{states:g} states of {qubits} qubits"
    cure = "" if team else ". More `devices`, or a `qd.circuits.Hybrid`, may hold them"
    require_memory({purpose + cure: int(states * 2 ** (qubits + 1)) // parts}, device)
    if qubits > MOST_QUBITS[get_precision()]:
        raise ValueError(
            f"in single precision JAX counts in 32 bits, too few for {qubits} qubits. Use "
            "`qd.set_precision('double')`"
        )


def states_needed(plan: Plan, shots: Shots | None) -> int:
    kinds = {kind.name for steps in plan.program.segments for kind in steps.kinds}
    keeps_the_first = shots is not None and shots.records > 0 and shots.count > 1
    return 2 + bool(kinds & {"controlled", "wide"}) + keeps_the_first


def _placement(devices: Any, qubits: int, widest: int) -> tuple[Mesh | None, Team | None]:
    """A mesh if the devices can run one program on equal parts, and otherwise a team."""
    if devices is None:
        return None, None
    if not isinstance(devices, Hybrid):
        chosen = as_devices(devices)
        if len({d.device_kind for d in chosen}) == 1 and len(chosen).bit_count() == 1:
            if len(chosen) > 2 ** (qubits - widest):
                raise ValueError(
                    f"each device must hold {widest} of the {qubits} qubits, so `devices` can be "
                    f"at most {2 ** (qubits - widest)}, got {len(chosen)}"
                )
            return mesh_of(chosen), None
        devices = Hybrid(chosen)
    return None, Team(devices, qubits, widest)


def as_width(fusion: Any, local: int) -> int:
    if fusion is None:
        return local if local <= _UNFUSED_QUBITS else _FUSION
    return min(local, as_integer(fusion, "fusion", least=2, below=_MOST_FUSION + 1))


def _as_ket(psi0: Any, qubits: int) -> Numbers | None:
    if psi0 is None:
        return None
    ket = psi0 if isinstance(psi0, jax.Array) else state_array(psi0, "psi0")
    if ket.shape not in ((2**qubits,), (2**qubits, 1)):
        raise ValueError(
            f"`psi0` must be a ket of {qubits} qubits, with shape {(2**qubits,)}, got {ket.shape}. "
            "To batch, use `jax.vmap` or `qd.sweep`"
        )
    return (ket.ravel() if ket.ndim > 1 else ket).astype(
        complex if isinstance(ket, np.ndarray) else complex_dtype(), copy=False
    )


def _as_shots(shots: Any, key: Any, circuit: Circuit, plan: Plan, reads: bool) -> Shots | None:
    qubits, records = circuit.qubits, plan.program.records
    if shots is None and not records:
        return None
    if key is None:
        cause = (
            "`shots` are random"
            if shots is not None
            else "this circuit measures or resets on the way"
        )
        raise ValueError(f"{cause}, so `key` is needed, like `jax.random.key(0)`")
    if shots is None and reads:
        raise ValueError(
            "this circuit measures or resets on the way, so `observables` and `marginals` are "
            "means over `shots`. Give their number, or 1 for a single run"
        )
    pairs = zip(plan.bit_qubits, plan.bit_records, strict=True)
    sources = [qubit if qubit >= 0 else qubits + record for qubit, record in pairs]
    if not circuit._structure.measures:
        sources = list(range(qubits))
    count = 1 if shots is None else as_integer(shots, "shots", least=1, below=2**31)
    require_memory({"the bits of the `shots`": count * len(sources) // 2})
    return Shots(as_key(key), np.array(sources, np.int32), count, qubits, records)


@compiled
def _judged(readout: Readout, psi0: Array | None, error: Array, fit: Array, tol: Array) -> Any:
    """The error, the status and `tol`."""
    readout, psi0, tol = lax.stop_gradient((readout, psi0, tol))
    weight = 1.0 if psi0 is None else squares(psi0).sum()
    status = worst_failed(
        {
            Status.INACCURATE: error <= tol,
            Status.BAD_OPERATOR: fit & readout.is_finite,
            Status.BAD_STATE: jnp.isfinite(weight) & (weight > 0),
            Status.BAD_OPTION: jnp.isfinite(tol) & (tol > 0),
        }
    )
    return jnp.where(has_failed(status), np.nan, error), marked(status), tol


def _bad_value(circuit: Circuit, readout: Readout) -> str | None:
    if is_traced((circuit, readout)):
        return None
    return bad_leaf(circuit) or (None if readout.is_finite else "`observables` are not finite")


def _voided(status: Array, numbers: Any, bits: Array | None) -> Any:
    """A factor rather than a choice, so that a failed member's derivatives are NaN too."""
    failed = has_failed(status)
    numbers = jax.tree.map(lambda x: x * jnp.where(failed, np.nan, 1).astype(x.real.dtype), numbers)
    return *numbers, None if bits is None else jnp.where(failed, -1, bits)


@compiled
def _expectations(reading: _Reading, state: Array) -> dict[Any, Array]:
    return reading.readout.expectations(state, reading.mesh)


@compiled
def _statistics(reading: _Reading, state: Array) -> tuple[dict[Any, Array], Array | None]:
    bits = None if reading.shots is None else reading.shots.of_one_state(state)
    return reading.readout.probabilities(state), bits


def _read(reading: _Reading, state: Array) -> tuple[Any, Array | None]:
    """In two programs, since one would hold the work space of both at once."""
    expect = _expectations(reading, state) if reading.readout.observables else {}
    is_wanted = reading.readout.marginals or reading.shots is not None
    marginals, bits = _statistics(reading, state) if is_wanted else ({}, None)
    return (expect, marginals), bits


@compiled
def _evolved(evolution: _Evolution, psi0: Array | None) -> Array:
    return evolved(evolution.mesh, evolution.program, evolution.values, psi0)


@jax.custom_jvp
def _measured(evolution: _Evolution, reading: _Reading, psi0: Array | None) -> Any:
    assert reading.shots is not None
    run = functools.partial(forward, evolution.mesh, evolution.program, evolution.values, psi0)
    return in_a_compiled_loop(run, reading.shots, reading.readout, reading.mesh)


@_measured.defjvp
def _measured_jvp(*_: Any) -> Any:
    raise ValueError(
        "a circuit that measures or resets on the way has no derivative here, since that of its "
        "shots would miss the change in their probabilities. Write its conditions as controls, "
        "and measure at the end"
    )


@compiled
def _shot_by_shot(evolution: _Evolution, reading: _Reading, psi0: Array | None) -> Any:
    return _measured(evolution, reading, psi0)


def _run(evolution: _Evolution, reading: _Reading, psi0: Any) -> Any:
    """The state, what is read off it, and the bits."""
    if evolution.program.records:
        return _shot_by_shot(evolution, reading, psi0)
    state = _evolved(evolution, psi0)
    return state, *_read(reading, state)


def _by_a_team(team: Team, evolution: _Evolution, reading: _Reading, psi0: Any) -> Any:
    psi0 = None if psi0 is None else np.asarray(psi0)
    run = functools.partial(run_in_stages, team, evolution.program, evolution.values, psi0)
    if evolution.program.records:
        assert reading.shots is not None
        return in_a_plain_loop(run, reading.shots, reading.readout, reading.mesh)
    state = run(None)[0]
    return state, *_read(reading, state)
