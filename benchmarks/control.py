"""Time to an optimised gate, compiling included.

The first problem is one that qutip-qtrl's GRAPE can state too: X ⊕ 1 on a three-level transmon, up
to a global phase, from the same random pulse of two bounded quadratures. The second is a channel
of nine levels under a smooth pulse: a CZ gate on two Rydberg atoms that decay.
"""

import time

import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import minimize

from .measure import in_new_process, verdict
from .workloads.gradient import DURATION, QUADRATURES, SLICES, STATIC

TARGET, BOUND, GOAL = np.eye(3)[[1, 0, 2]], 1.0, 1e-8
LATER_RUNS = 5


def _first_pulse(seed):
    return np.random.default_rng(seed).uniform(-0.2, 0.2, (SLICES, 2))


def _miss(gate):
    return 1 - abs((TARGET * gate).sum()) / 3


def _ours(seed):
    import quantumdyn as qd

    def loss(pulse):
        H = STATIC + pulse.drive(*QUADRATURES)
        return _miss(qd.propagator(H, pulse.times, save_states=False).final)

    pulse = qd.control.Pulse(
        qd.control.Slices(_first_pulse(seed)), DURATION, bounds=(-BOUND, BOUND)
    )
    outcome = qd.control.optimize(loss, pulse, target=GOAL, progress=False)
    return np.asarray(outcome.params.values), len(outcome.history)


def _qtrl(seed):
    import qutip
    from qutip_qtrl.pulseoptim import create_pulse_optimizer

    operators = (
        qutip.Qobj(STATIC),
        [*map(qutip.Qobj, QUADRATURES)],
        qutip.qeye(3),
        qutip.Qobj(TARGET),
    )
    options = {"amp_lbound": -BOUND, "amp_ubound": BOUND, "fid_err_targ": GOAL, "dyn_type": "UNIT"}
    optimizer = create_pulse_optimizer(*operators, SLICES, DURATION, **options)
    optimizer.dynamics.initialize_controls(_first_pulse(seed))
    outcome = optimizer.run_optimization()
    return outcome.final_amps, outcome.num_iter


def _contend(name, solve, imports):
    for module in imports:
        __import__(module)
    seconds = []
    for seed in range(1 + LATER_RUNS):
        start = time.perf_counter()
        values, steps = solve(seed)
        seconds.append(time.perf_counter() - start)
    row = {
        "contender": name,
        "first run s": seconds[0],
        "later runs s": float(np.median(seconds[1:])),
    }
    gate = np.eye(3)
    for drive in np.einsum("sq,qij->sij", values, QUADRATURES):
        gate = expm(-1j * DURATION / SLICES * (STATIC + drive)) @ gate
    return row | {"steps": steps, "miss by SciPy": float(_miss(gate))}


def time_to_solution():
    ours = in_new_process(_contend, "quantumdyn", _ours, ["quantumdyn.control"])
    peer = in_new_process(_contend, "qutip-qtrl GRAPE", _qtrl, ["qutip_qtrl.pulseoptim"])
    first, later = (ours[label] / peer[label] for label in ("first run s", "later runs s"))
    return [ours | verdict("first ≤ 4×, later ≤ 0.1×", first <= 4 and later <= 0.1), peer]


def _on_each_atom(operator):
    return [np.kron(operator, np.eye(3)), np.kron(np.eye(3), operator)]


# An atom has the levels 0, 1 and r, and r decays to each of the others. The Rabi frequency is 1.
BLOCKADE, DECAY, GATE_TIME, MODES = 20.0, 1e-3, 7.8, 8
LASER = sum(_on_each_atom(np.outer(np.eye(3)[2], np.eye(3)[1]))) / 2
INTERACTION = np.diag([0.0] * 8 + [BLOCKADE])
JUMPS = [
    np.sqrt(DECAY / 2) * jump
    for ground in np.eye(3)[:2]
    for jump in _on_each_atom(np.outer(ground, np.eye(3)[2]))
]
QUBITS, CZ = [0, 1, 3, 4], np.diag([1.0, 1, 1, -1])


def _phase_factor(t, coefficients, xp=jnp):
    """The laser's phase is a cosine series."""
    terms = (coefficients[k] * xp.cos((k + 1) * np.pi * t / GATE_TIME) for k in range(MODES))
    return xp.exp(1j * sum(terms))


def _channel_infidelity_by_scipy(coefficients):
    units = np.einsum("ia,jb->ijab", *[np.eye(9)[QUBITS]] * 2).astype(complex)
    damping = sum(jump.T @ jump for jump in JUMPS) / 2

    def slope(t, flat):
        rho, drive = flat.reshape(units.shape), _phase_factor(t, coefficients, np) * LASER
        G = -1j * (INTERACTION + drive + drive.conj().T) - damping
        return (G @ rho + rho @ G.conj().T + sum(L @ rho @ L.T for L in JUMPS)).ravel()

    found = solve_ivp(slope, (0, GATE_TIME), units.ravel(), "DOP853", rtol=1e-10, atol=1e-12)
    images = found.y[:, -1].reshape(units.shape)[..., QUBITS, :][..., QUBITS]
    overlaps, survival = np.einsum("ijij->ij", images), np.einsum("iiaa->", images).real / 4

    def infidelity(angles):
        gate = np.diag(CZ) * np.kron(*(np.exp([0, 1j * angle]) for angle in angles))
        return 1 - ((gate.conj() @ overlaps @ gate).real / 4 + survival) / 5

    return min(minimize(infidelity, [angle] * 2).fun for angle in range(6))


def _optimised_channel():
    import quantumdyn as qd

    def loss(coefficients):
        H = INTERACTION + qd.plus_hc(qd.signals.Function(_phase_factor, coefficients) * LASER)
        channel = qd.propagator(H, [0, GATE_TIME], jumps=JUMPS, save_states=False)
        return qd.control.channel_infidelity(channel, CZ, subspace=QUBITS, local_z=True)

    first, start = np.random.default_rng(0).normal(0, 0.5, MODES), time.perf_counter()
    outcome = qd.control.optimize(loss, first, progress=False)
    seconds = time.perf_counter() - start
    reference = _channel_infidelity_by_scipy(np.asarray(outcome.params))
    # Decay alone costs about 2.5e-3.
    is_a_gate = outcome.ok and abs(outcome.loss - reference) < 1e-7 and reference < 3 * DECAY
    row = {"seconds": seconds, "steps": len(outcome.history), "stopped by": outcome.reason}
    row |= {"infidelity": outcome.loss, "infidelity by SciPy": float(reference)}
    return row | verdict("a gate in 120 s", is_a_gate and seconds <= 120)


def rydberg_channel():
    return [in_new_process(_optimised_channel)]
