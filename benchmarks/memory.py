"""The peak memory of eleven dissipative spins, in density matrices."""

import quantumdyn as qd
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, peak_megabytes

SITES, MOST_MATRICES = 11, 12


def _spins(driven):
    baseline, dims = peak_megabytes(), [2] * SITES
    z, x, down = (
        [qd.embed(a, site, dims) for site in range(SITES)]
        for a in (qd.sigmaz(), qd.sigmax(), qd.sigmam())
    )
    H = 50 * sum(z) + 25 * sum(x[i] @ x[i + 1] for i in range(SITES - 1))
    if driven:
        H += qd.signals.Cosine(3.0, 2.0) * sum(x)
    up, options = qd.basis(2**SITES, 0), {"observables": {"z": z[0]}, "save_states": False}
    seconds, result = stopwatch(lambda: qd.mesolve(H, up, [0, 0.01, 0.02], down, **options))
    matrices = (peak_megabytes() - baseline) / (result.final.nbytes / 1e6)
    row = {"H": "driven" if driven else "constant", "steps": int(result.stats["steps"])}
    row |= {"first call s": seconds, "density matrices": matrices}
    met = "met" if matrices <= MOST_MATRICES else "MISSED"
    return row if driven else row | {"target": f"{MOST_MATRICES} {met}"}


def eleven_spins():
    return [in_new_process(_spins, driven) for driven in (False, True)]
