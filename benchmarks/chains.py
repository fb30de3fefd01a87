"""A quench of a long Ising chain against TeNPy and quimb, its growth with length, and a profile."""

import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn.mps.chain import with_centres
from quantumdyn.mps.contractions import batch_matmul, dag, squared_norm
from quantumdyn.mps.layers import apply_layer
from quantumdyn.mps.truncation import truncate_by_qr
from quantumdyn.performance import calibrate, predict, timed

from .measure import in_new_process, peak_megabytes, verdict

# H = −ΣXX − g ΣZ from all up, until it fills bond dimension 64. The error is that of ⟨Z⟩.
SITES, FIELD, DURATION, BOND, ERROR = 100, 1.0, 3.0, 64, 1e-5


def exact_z(sites, duration):
    def hops(coupling, field):
        upper = np.diag(2 * np.resize([field, coupling], 2 * sites - 1), 1)
        return upper - upper.T

    turn = expm(duration * hops(1.0, FIELD))
    return np.diag(turn @ hops(0.0, 0.5) @ turn.T, 1)[::2]


def quench(sites, duration=DURATION, bond=BOND, **options):
    x, z = ([qd.embed(A, i, [2] * sites) for i in range(sites)] for A in (qd.sigmax(), qd.sigmaz()))
    H = -sum(x[i] @ x[i + 1] for i in range(sites - 1)) - FIELD * sum(z)
    start, seen = qd.mps.product_state([[1, 0]] * sites), {"z": qd.mps.Local(qd.sigmaz())}
    warnings.simplefilter("ignore", qd.AccuracyWarning)
    options |= {"max_bond": bond, "observables": seen, "save_states": False}
    return partial(qd.mps.evolve, H, start, [0, duration], **options)


def ours(tol):
    run = quench(SITES, tol=tol)
    return lambda: np.asarray(run().expect["z"][-1])


def tenpy(steps, cutoff, conserve, by_qr=False):
    import tenpy

    shared = {"L": SITES, "bc_MPS": "finite", "conserve": conserve}
    model = tenpy.TFIChain({"J": 1.0, "g": FIELD, **shared})

    def run():
        sites = model.lat.mps_sites()
        psi = tenpy.MPS.from_product_state(sites, ["up"] * SITES, unit_cell_width=SITES)
        options = {"order": "4_opt", "dt": DURATION / steps, "N_steps": steps}
        options |= {"trunc_params": {"chi_max": BOND, "svd_min": cutoff}, "max_delta_t": 1}
        options |= {"cbe_expand": 0.2, "cbe_min_block_increase": 4} if by_qr else {}
        (tenpy.QRBasedTEBDEngine if by_qr else tenpy.TEBDEngine)(psi, model, options).run()
        return psi.expectation_value("Sigmaz")

    return run


def quimb(steps, cutoff):
    import quimb
    import quimb.tensor as qtn

    x, z = quimb.pauli("X"), quimb.pauli("Z")
    H = qtn.LocalHam1D(SITES, H2=-(x & x), H1=-FIELD * z)

    def run():
        options = {"max_bond": BOND, "cutoff": cutoff, "cutoff_mode": "abs"}
        tebd = qtn.TEBD(
            qtn.MPS_computational_state("0" * SITES), H, split_opts=options, progbar=False
        )
        tebd.update_to(DURATION, dt=DURATION / steps, order=4)
        terms = {(i,): z for i in range(SITES)}
        return np.real(
            [*tebd.pt.compute_local_expectation_canonical(terms, return_all=True).values()]
        )

    return run


# Each one's settings, the cheapest first: `tol`, or the steps and the least singular value kept.
_OF_TENPY = [(14, 4e-6), (14, 1e-6), (16, 1e-6)]
CONTENDERS = {
    "quantumdyn": (ours, [(1e-2,), (3e-3,), (1e-3,)]),
    "TeNPy": (partial(tenpy, conserve=None), _OF_TENPY),
    "TeNPy, parity conserved": (partial(tenpy, conserve="parity"), _OF_TENPY),
    "TeNPy, by QR": (partial(tenpy, conserve=None, by_qr=True), _OF_TENPY),
    "quimb": (quimb, [(20, 2e-6), (20, 1e-6), (24, 1e-6)]),
}


def _first_within_the_error(name):
    from threadpoolctl import threadpool_limits

    def attempt(run):
        start = time.perf_counter()
        error = float(np.abs(run() - exact_z(SITES, DURATION)).max())
        return error, time.perf_counter() - start

    warnings.simplefilter("ignore", UserWarning)
    make, settings = CONTENDERS[name]
    for setting in settings:
        error, first = attempt(run := make(*setting))
        if error <= ERROR:
            break
    row = {"solver": name, "setting": setting, "error": error, "first s": first}
    row["repeat s"] = attempt(run)[1]
    # Factorisations this small may be quicker on one thread, and each solver gets its best.
    with threadpool_limits(1):
        row["one BLAS thread s"] = attempt(run)[1]
    return row


def long_quench():
    def best(row):
        return min(row["repeat s"], row["one BLAS thread s"])

    own, *peers = rows = [in_new_process(_first_within_the_error, name) for name in CONTENDERS]
    for row in peers:
        row["speed-up"] = best(row) / best(own)
    least = min(row["speed-up"] for row in peers)
    own |= verdict(1, least > 1 and own["error"] <= ERROR)
    return rows


def _of_length(sites):
    run, before = quench(sites, 2.0, 32, dt=0.2), peak_megabytes()
    timing = timed(run, repeats=2)
    row = {"sites": sites, "compile s": timing.compile_seconds, "repeat s": timing.seconds}
    return row | {"ms a site": 1e3 * timing.seconds / sites, "MB": peak_megabytes() - before}


def chain_lengths():
    return [in_new_process(_of_length, sites) for sites in (50, 100, 200, 400)]


def _by_svd(pairs):
    values = jnp.linalg.svd(pairs, full_matrices=False)
    return values, jnp.square(values[1][:, BOND:]).sum(1) / squared_norm(pairs, (1, 2))


def _profile():
    """One layer of a state that fills its bonds, and its parts on their own."""
    chain = jax.jit(with_centres)(quench(SITES, tol=1e-2)().final.tensors)
    xx, count = np.kron(*[np.array(qd.sigmax())] * 2), SITES // 2
    gates = jnp.asarray([expm(0.1j * xx)] * count)
    layer = jax.jit(lambda chain, cut: apply_layer(chain, gates, np.int32(0), truncation=cut))
    cut, right = layer(chain, None)[1], chain.tensors[1::2].reshape(count, BOND, -1)
    parts = chain.centres[::2], chain.tensors[::2], chain.tensors[1::2]
    pairs = jnp.einsum(
        "xy,nayc->naxc",
        gates[0],
        jnp.einsum("nab,nbsc,nctd->nastd", *parts).reshape(count, BOND, 4, BOND),
    )
    pairs = pairs.reshape(count, 2 * BOND, -1)
    runs = {
        "the whole layer": partial(layer, chain, None),
        "without its cut": partial(layer, chain, cut),
        "the cut by QR": partial(jax.jit(truncate_by_qr), pairs, right),
        "one QR in it": partial(jax.jit(jnp.linalg.qr), batch_matmul(pairs, dag(right))),
        "a cut by SVD": partial(jax.jit(_by_svd), pairs),
    }
    rows = [
        {"part": name, "ms a bond": 1e3 * timed(run).seconds / count} for name, run in runs.items()
    ]
    rows[2]["discarded"], rows[4]["discarded"] = (
        float(x.sum()) for x in (cut.discarded, _by_svd(pairs)[1])
    )
    return rows


def layer_profile():
    return in_new_process(_profile)


def _predictions():
    machine, rows = calibrate(), []
    for sites, bond in ((200, 8), (100, 16), (60, 40), (40, 64), (24, 96)):
        start = quench(sites, 1.0, bond, tol=1e-12, dt=0.25)().final
        H = quench(sites).args[0]
        run = partial(qd.mps.evolve, H, start, [0, 1], max_bond=bond, save_states=False)
        guess, seconds = predict(run, machine).seconds, timed(run, repeats=2).seconds
        row = {"sites": sites, "bond": bond, "predicted s": guess, "measured s": seconds}
        rows.append(row | {"error": guess / seconds - 1})
    return rows


def chain_predictions():
    return in_new_process(_predictions)
