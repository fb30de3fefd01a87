"""What to write here in place of a habit from QuTiP or dynamiqs, for the messages of errors."""

import contextlib
from collections.abc import Iterator, Mapping

import jax

OF_THE_PACKAGE = {
    "DrudeLorentzEnvironment": "`qd.baths.DrudeLorentz(coupling, cutoff, temperature)`",
    "HEOMSolver": "`qd.heomsolve(H, rho0, times, [(A, bath)])`",
    "Qobj": "`qd.asoperator(matrix)` for an operator. A state is a plain array",
    "QobjEvo": "`H0 + signal * V`, with a signal from `qd.signals`",
    "asqarray": "`qd.asoperator(matrix)` for an operator. A state is a plain array",
    "bell_state": "`qd.bell(which)`",
    "bloch_redfield_tensor": "`qd.redfield(H, [(A, bath)])`",
    "coherent_dm": "`qd.ket2dm(qd.coherent(n, alpha))`",
    "correlation_2op_1t": "`qd.correlation(H, rho0, delays, jumps, A, B).values`",
    "dag": "`A.dag()`, or `state.conj().T`",
    "entropy_mutual": "`qd.mutual_information(state, a, b, dims)`",
    "entropy_vn": "`qd.entropy(state)`",
    "expand_operator": "`qd.embed(A, site, dims)`",
    "fcreate": "`qd.fdestroy(modes, mode).dag()`",
    "fock": "`qd.basis(n, k)`",
    "fock_dm": "`qd.ket2dm(qd.basis(n, k))`",
    "ghz_state": "`qd.ghz(qubits)`",
    "hinton": "`qd.plot.hinton(matrix)`",
    "identity": "`qd.eye(n)`",
    "lindblad_dissipator": "`qd.liouvillian(None, [L])`",
    "mepropagator": "`qd.propagator(H, times, jumps)`",
    "modulated": "`qd.signals.Function(f) * V`",
    "num": "`qd.number(n)`",
    "parallel_map": "`qd.sweep(f, axes)`",
    "plot_fock_distribution": "`qd.plot.fock(state)`",
    "plot_wigner": "`qd.plot.wigner(state)`",
    "pwc": "`qd.signals.Piecewise(edges, values) * V`",
    "qeye": "`qd.eye(n)`",
    "qzero": "`0 * qd.eye(n)`, or None for an `H` beside jumps",
    "rand_dm": "`qd.random_dm(key, dims)`",
    "rand_ket": "`qd.random_ket(key, dims)`",
    "rand_unitary": "`qd.random_unitary(key, dims)`",
    "sepropagator": "`qd.propagator(H, times)`",
    "tracedist": "`qd.trace_distance(a, b)`",
}

OF_AN_OPERATOR = {
    "cosm": "`qd.funm(A, jnp.cos)`",
    "diag": "`A.diagonal()`",
    "eigenenergies": "`qd.eigenstates(A).energies`",
    "eigenstates": "`qd.eigenstates(A)`",
    "expm": "`qd.expm(A)`",
    "full": "`A.to_dense()` or `np.asarray(A)`",
    "groundstate": "`qd.eigenstates(A, 1)`",
    "isherm": "`A.hermitian`",
    "permute": "`qd.permute(A, order)`",
    "ptrace": "`qd.ptrace(A, keep)`",
    "sinm": "`qd.funm(A, jnp.sin)`",
    "sqrtm": "`qd.funm(A, jnp.sqrt)`, or for negative eigenvalues `lambda x: jnp.sqrt(x + 0j)`",
    "to_jax": "`A.to_dense()`",
    "tr": "`A.trace()`",
    "unit": "`qd.unit(A)`",
}

OF_A_RESULT = {
    "average_expect": "`result.expect[name]`",
    "e_data": "`result.expect[name]`",
    "expects": "`result.expect[name]`",
    "final_state": "`result.final`",
    "full": "`result.state` or `result.final`, which are arrays",
    "runs_expect": "`result.samples[name]`",
    "tsave": "`result.times`",
}

_OBSERVABLES = '`observables={"name": A}`, and read `result.expect["name"]`'
_TOL = "`tol=`, which bounds the error of the state that is returned"
OF_A_SOLVER = {
    "a_ops": "`couplings=[(A, bath)]`",
    "args": (
        "`H0 + qd.signals.Function(f, *args) * V`, or pass `qutip.QobjEvo(H, args=args)` for `H`"
    ),
    "atol": _TOL,
    "c_op_list": "`jumps=`",
    "c_ops": "`jumps=`",
    "e_ops": _OBSERVABLES,
    "exp_ops": _OBSERVABLES,
    "jump_ops": "`jumps=`",
    "max_depth": "`depth=`, or leave it to `tol`",
    "options": f"each option as a keyword, such as `save_states=`, `max_steps=` or {_TOL}",
    "rtol": _TOL,
    "sc_ops": "`measured=`",
    "sec_cutoff": "`secular=`: False for all terms, True, or a width in frequency",
    "seeds": "`key=jax.random.key(seed)`",
    "tlist": "`times=`",
    "tsave": "`times=`",
}

OF_A_SWEEP = {
    name: f"`swept.values.{name}`, since `values` holds what the function returned"
    for name in ("error", "expect", "final", "state", "states", "stats", "stderr", "times")
}

# Where QuTiP takes one more argument by position: observables, or a solver's own operator.
FOR_POSITIONAL_OBSERVABLES = f". In place of QuTiP's `e_ops`, write {_OBSERVABLES}"
FOR_ONE_TOO_MANY = {
    "spectrum": ". Pass only the operator that emits, as `a` for QuTiP's `a.dag(), a`",
    "correlation": ". For ⟨C(t) A(t + τ) B(t)⟩, write `A, B, C=C`, and for several t `times=`",
}


def missing_attribute(owner: str, name: str, hints: Mapping[str, str]) -> AttributeError:
    """The error for a name that `owner` lacks, with the cure if one is known."""
    cure = f". Write {hints[name]}" if name in hints else ""
    return AttributeError(f"{owner} has no attribute {name!r}{cure}")


@contextlib.contextmanager
def tracing_users_code(what: str) -> Iterator[None]:
    """Name the cure if the user's function fails since `what` is traced, and so has no value."""
    try:
        yield
    except TypeError as error:
        if "Qobj" in str(error) and "Tracer" in str(error):
            cure = (
                "QuTiP cannot take it. Convert the `Qobj` first, as in `x * qd.asoperator(A)`, or "
                "build the operator with `qd.destroy`, `qd.tensor` and the like"
            )
        elif isinstance(error, jax.errors.JAXTypeError):
            cure = (
                "NumPy, SciPy, `math`, QuTiP and `if` cannot take it. With `import jax.numpy as "
                "jnp`, write `jnp.sqrt(x)` for `np.sqrt(x)`, and `jnp.where(x > 0, a, b)` for `if`"
            )
        else:
            raise
        raise TypeError(f"{what} is traced by JAX, so {cure}") from error
