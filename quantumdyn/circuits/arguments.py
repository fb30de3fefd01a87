"""The arguments of `simulate`, checked: the ket, the shots, the devices and the room on them."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._arrays import Numbers, as_integer
from .._precision import complex_dtype, get_precision
from ..devices.meshes import mesh_of
from ..devices.naming import as_devices
from ..devices.resources import require_memory
from ..errors import TooLargeError
from ..linalg.draws import as_key, seed_of
from ..states import state_array
from .circuit import Circuit
from .hybrid import Hybrid, Team
from .lowering import Lowered
from .planning import Plan
from .readout import Readout
from .shots import Shots

_FUSION, _MOST_FUSION = 4, 10
# Up to here a state is no larger than a fused gate's matrix, and takes the gates one by one.
_UNFUSED_QUBITS = 8
MOST_QUBITS = {"single": 30, "double": 60}


class Request(NamedTuple):
    """The arguments of `simulate` that every way to run it takes, the last three unchecked."""

    circuit: Circuit
    readout: Readout
    tol: Numbers
    psi0: Numbers | None
    shots: int | None
    key: Array | None


def least_local(circuit: Circuit) -> int:
    """The qubits that a device or a block must hold, for the targets of any one gate."""
    widest = max((stack.shape[-1] for stack in circuit.matrices), default=2)
    return min(circuit.qubits, max(2, widest.bit_length() - 1))


def require_countable(qubits: int) -> None:
    if qubits > MOST_QUBITS["double"]:
        raise TooLargeError(
            f"a state of {qubits} qubits has 2^{qubits} amplitudes: no memory holds it"
        )


def require_room(qubits: int, states: float, mesh: Mesh | None, team: Team | None) -> None:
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
    return 2 + bool(kinds & {"controlled", "wide"}) + keeps_the_first(shots)


def keeps_the_first(shots: Shots | None) -> bool:
    """Whether the first shot's state stays in memory beside those of later runs."""
    return shots is not None and shots.records > 0 and shots.count > 1


def placement(devices: Any, qubits: int, widest: int) -> tuple[Mesh | None, Team | None]:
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


def _flat_ket(ket: Numbers, qubits: int) -> Numbers:
    if ket.shape not in ((2**qubits,), (2**qubits, 1)):
        raise ValueError(
            f"`psi0` must be a ket of {qubits} qubits, with shape {(2**qubits,)}, got {ket.shape}. "
            "To batch, use `jax.vmap` or `qd.sweep`"
        )
    return ket.ravel() if ket.ndim > 1 else ket


def as_ket(psi0: Numbers | None, qubits: int) -> Numbers | None:
    if psi0 is None:
        return None
    ket = _flat_ket(psi0 if isinstance(psi0, Array) else state_array(psi0, "psi0"), qubits)
    return ket.astype(complex if isinstance(ket, np.ndarray) else complex_dtype(), copy=False)


def borrowed_ket(psi0: Numbers, qubits: int) -> np.ndarray:
    """In the working precision, and not copied if it is so already. The kernels only read it."""
    is_array = isinstance(psi0, Array) or (type(psi0) is np.ndarray and psi0.dtype.kind in "fc")
    ket = np.asarray(psi0) if is_array else state_array(psi0, "psi0")
    with np.errstate(over="ignore"):
        return np.require(_flat_ket(ket, qubits), complex_dtype(), ["C_CONTIGUOUS", "ALIGNED"])


def as_shots(request: Request, lowered: Lowered) -> Shots | None:
    circuit, readout, shots, key = request.circuit, request.readout, request.shots, request.key
    qubits, records = circuit.qubits, lowered.records
    if shots is None and not records:
        return None
    if key is None:
        cause = (
            "`shots` are random"
            if shots is not None
            else "this circuit measures or resets on the way"
        )
        raise ValueError(f"{cause}, so `key` is needed, like `jax.random.key(0)`")
    if shots is None and (readout.observables or readout.marginals):
        raise ValueError(
            "this circuit measures or resets on the way, so `observables` and `marginals` are "
            "means over `shots`. Give their number, or 1 for a single run"
        )
    pairs = zip(lowered.bit_qubits, lowered.bit_records, strict=True)
    sources = [qubit if qubit >= 0 else qubits + record for qubit, record in pairs]
    if not circuit._structure.measures:
        sources = list(range(qubits))
    count = 1 if shots is None else as_integer(shots, "shots", least=1, below=2**31)
    require_memory({"the bits of the `shots`": count * len(sources) // 2})
    return Shots(seed_of(as_key(key)), np.array(sources, np.int32), count, qubits, records)
