"""Time to an optimised gate, compiling included, beside qutip-qtrl's GRAPE.

The problem is one that both can state: X ⊕ 1 on a three-level transmon, up to a global phase,
from the same random pulse of two bounded quadratures.
"""

import time

import numpy as np
from scipy.linalg import expm

from .measure import in_new_process
from .workloads.gradient import DURATION, QUADRATURES, SLICES, STATIC

TARGET, BOUND, GOAL = np.eye(3)[[1, 0, 2]], 1.0, 1e-8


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
    row = {"contender": name}
    for seed, label in enumerate(("first run s", "second run s")):
        start = time.perf_counter()
        values, steps = solve(seed)
        row[label] = time.perf_counter() - start
    gate = np.eye(3)
    for drive in np.einsum("sq,qij->sij", values, QUADRATURES):
        gate = expm(-1j * DURATION / SLICES * (STATIC + drive)) @ gate
    return row | {"steps": steps, "miss by SciPy": float(_miss(gate))}


def time_to_solution():
    return [
        in_new_process(_contend, "quantumdyn", _ours, ["quantumdyn.control"]),
        in_new_process(_contend, "qutip-qtrl GRAPE", _qtrl, ["qutip_qtrl.pulseoptim"]),
    ]
