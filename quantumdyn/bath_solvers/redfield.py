"""The Bloch–Redfield equation, for baths that are weakly coupled and forget quickly.

    dρ/dt = -i[H, ρ] - Σ (AΛρ - ΛρA + h.c.),    Λ_mn = A_mn S(E_n - E_m) / 2

in the eigenbasis of H, with no Lamb shift. The universal Lindblad equation (Nathan and Rudner,
Phys. Rev. B 102, 115109) has the jump operators L_mn = A_mn √S(E_n - E_m) instead. It is as
accurate in the coupling, and keeps ρ positive.

| Form      | Constant H                         | Driven H, by `interpolation.py` |
| Redfield  | products of matrices               | Λ is interpolated               |
| universal | the jumps of `mesolve`             | the tensor is interpolated      |
| secular   | a sparse tensor, in the eigenbasis | the tensor is interpolated      |
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_flag,
    as_integer,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from ..baths.couplings import Coupling, CouplingsLike
from ..engines.xla.problem import replace
from ..equations.densities import Start, as_start, require_room
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..equations.lindblad import densities_of
from ..errors import Status
from ..linalg.either import matmul
from ..methods import Method
from ..operators import structure
from ..operators.constant import Operator, OperatorLike
from ..operators.driven import Term, TimeOperator, TimeOperatorLike, signal_product
from ..operators.jumps import Jump, Rates, as_jumps
from ..operators.liouvillians import Superoperator
from ..signals import Signal
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_observables,
    as_options,
    terms_status,
    worst_failed,
)
from ..solvers.calling import noted
from ..solvers.foreign import public_solver
from ..solvers.result import Result
from ..solvers.truncation import watch_during
from . import dissipators
from .dissipators import Pair, RedfieldModel, as_operator, matrix_of, pairs_in
from .eigenbasis import Eigenbasis, dagger, eigenbasis, tidied, weighted
from .interpolation import interpolated
from .markov_results import (
    MarkovResult,
    as_limit,
    as_system,
    concluded,
    first_failure,
    in_the_lab,
    on_host,
    raise_if_failed,
    run_solver,
    with_half_of_tol,
    with_looks,
)
from .mild_gain import solve_with_mild_gain
from .signal_ranges import signal_range

# Without `save_states`, up to this many elements of states are still kept to check positivity.
_MOST_CHECKED = 2**22
_MOST_LEVELS_TRACED_WHOLE = 16


class _Equation(NamedTuple):
    H: TimeOperator
    couplings: tuple[Coupling, ...]
    jumps: tuple[Jump, ...]
    width: Numbers | None  # within which frequencies count as equal, or None if not secular
    universal: bool

    @property
    def levels(self) -> int:
        return self.H.shape[0]

    @property
    def is_driven(self) -> bool:
        return any(signal is not None for signal, _ in self.H._terms)

    def status(self) -> Numbers:
        """What is wrong with the operators, the signals and the rates."""
        return Model(dissipators.as_watched(self.H, self.couplings), self.jumps).status()

    def basis(self, H: Numbers | None = None) -> Eigenbasis:
        """That of a stack of matrices, or else of its own constant H."""
        H = sum(matrix_of(a) for _, a in self.H._terms) if H is None else H
        return eigenbasis(H, secular=self.width is not None)

    def with_terms(self, terms: Sequence[Term]) -> Superoperator:
        return dissipators.superoperator(self.levels, terms, self.H, self.jumps, self.couplings)


@public_solver(needs_hermitian=True)
def brmesolve(
    H: TimeOperatorLike,
    rho0: ArrayLike | OperatorLike,
    times: ArrayLike | Sequence[float],
    couplings: CouplingsLike,
    *,
    jumps: Sequence[TimeOperatorLike] = (),
    rates: Rates | None = None,
    secular: bool | ArrayLike = False,
    universal: bool = False,
    observables: Mapping[Hashable, TimeOperatorLike] | None = None,
    tol: ArrayLike | None = None,
    max_negativity: ArrayLike | None = None,
    degree: int | None = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> MarkovResult:
    """Evolve the Bloch–Redfield equation dρ/dt = -i[H, ρ] - Σ (AΛρ - ΛρA + h.c.).

    In the eigenbasis of H, Λ_mn = A_mn S(E_n - E_m) / 2. There is no Lamb shift. A driven H has the
    eigenbasis of each instant, which suits a slow drive. For a fast one use `fmmesolve`.

    Args:
        H: A Hermitian operator in the lab's frame, constant or not.
        rho0: The state at `times[0]`: a ket or a matrix.
        times: The times to save at, sorted.
        couplings: Pairs `(A, bath)` of a Hermitian operator and an independent bath.
        jumps: Operators L whose Lindblad terms are added as they are, with their `rates`.
        secular: Whether to keep only the terms whose two transitions have the same frequency. A
            number keeps those whose frequencies differ by at most that much.
        universal: Whether to solve the universal Lindblad equation instead, whose jump operators
            are L_mn = A_mn √S(E_n - E_m). It keeps ρ positive with no secular approximation.
        max_negativity: How far below zero an eigenvalue of ρ may lie in a result that is `ok`. The
            default is `tol`.
        degree: For a driven H, that of the polynomial in its signals that stands for the
            dissipator. By default it follows from `tol`, or is fixed under a transform. `error`
            includes what it misses.

    The other options are those of `mesolve`.

    Returns:
        A `MarkovResult`, with `(len(times), n, n)` `states` and `(len(times),)` values in `expect`.

    Examples:
        >>> bath = qd.baths.DrudeLorentz(0.01, 5.0, 0.5)
        >>> H, Z = qd.sigmaz() / 2, {"Z": qd.sigmaz()}
        >>> result = qd.brmesolve(H, qd.basis(2, 0), [0, 1e4], [(qd.sigmax(), bath)], observables=Z)
        >>> print(f"{result.expect['Z'][-1]:.4f}", result.ok)  # -tanh(1/2T)
        -0.7616 True
    """
    equation = _as_equation(H, couplings, jumps, rates, secular, universal, "brmesolve")
    options = as_options(times, tol, method, save_states, max_steps)
    named = as_observables(observables, equation.H)
    require_room(equation.H, options)
    start = on_host(as_start(rho0, equation.H))
    options = replace(options, initial_rounding=start.rounding)
    limit = None if max_negativity is None else as_limit(max_negativity, "max_negativity")
    degree = None if degree is None else as_integer(degree, "degree", least=1)
    # On many levels it pays more that the coupling operators stay concrete, and so sparse.
    at_once = is_traced(equation.H) and equation.levels <= _MOST_LEVELS_TRACED_WHOLE
    arguments = equation, start, named, options, limit, degree
    return noted(run_solver(_solve, *arguments, as_one_program=at_once), equation.H)


@numpy_rules()
def redfield(
    H: OperatorLike,
    couplings: CouplingsLike,
    *,
    jumps: Sequence[TimeOperatorLike] = (),
    rates: Rates | None = None,
    secular: bool | ArrayLike = False,
    universal: bool = False,
) -> Superoperator:
    """The right-hand side of `brmesolve` for a constant `H`, with the same arguments.

    `steadystate`, `spectrum`, `correlation`, `decay_modes` and `propagator` take it in place of H.
    They do not check that ρ is positive. With `secular` it is an `(n², n²)` matrix.

    Returns:
        The `Superoperator` ρ → -i[H, ρ] - Σ (AΛρ - ΛρA + h.c.), on `(n, n)` matrices.

    Examples:
        >>> R = qd.redfield(qd.sigmaz() / 2, [(qd.sigmax(), qd.baths.Ohmic(0.01, 10.0, 0.5))])
        >>> print(f"{qd.expect(qd.sigmaz(), qd.steadystate(R).state):.4f}")
        -0.7616
    """
    equation = _as_equation(H, couplings, jumps, rates, secular, universal, "redfield")
    if equation.is_driven:
        raise ValueError(
            "`H` must be constant for `redfield`. Take it at one time as `H(t)`, evolve with "
            "`qd.brmesolve`, or find a periodic steady state with `qd.fmmesolve`"
        )
    raise_if_failed(equation.status())
    basis, n = equation.basis(), equation.levels
    if not equation.couplings or (equation.universal and equation.width is None):
        listed = _universal_jumps(equation, basis)
        raise_if_failed(_of_baths(listed))
        dims = next((x._dims for x in (equation.H, *(L for L, _ in listed)) if x._dims), None)
        return Superoperator(n, dims, equation.H, (*equation.jumps, *listed))
    pairs = pairs_in(basis, equation.couplings, equation.universal)
    raise_if_failed(_of_baths(pairs))
    if equation.width is None:
        return equation.with_terms(dissipators.products_of(_in_the_lab(pairs, basis, equation)))
    dissipators.require_tensors(n, 1)
    tensors = [dissipators.secular_tensor(basis, pair, equation.width) for pair in pairs]
    matrices = [dissipators.tensor_outside(basis, tensor) for tensor in tensors]
    terms = [_term(pair.signal, matrix) for pair, matrix in zip(pairs, matrices, strict=True)]
    return equation.with_terms(terms)


def _as_equation(
    H: TimeOperatorLike,
    couplings: CouplingsLike,
    jumps: Sequence[TimeOperatorLike],
    rates: Rates | None,
    secular: bool | ArrayLike,
    universal: bool,
    solver: str,
) -> _Equation:
    H, listed = as_system(H, couplings, solver)
    if isinstance(secular, bool | np.bool_):
        width = np.zeros(()) if secular else None
    elif getattr(secular, "dtype", None) == np.bool_:
        raise ValueError("`secular` fixes the structure, so it must be a plain True or False")
    else:
        width = as_limit(secular, "secular")
    converted = on_host(as_jumps(jumps, rates, H))
    return _Equation(H, listed, converted, width, as_flag(universal, "universal"))


def _of_baths(made_from_spectra: object) -> Numbers:
    return worst_failed({Status.BAD_RATE: all_finite(without_derivatives(made_from_spectra))})


def _term(signal: Signal | None, matrix: Numbers) -> Term:
    return Term(signal, Operator(structure.from_matrix(matrix)))


def _in_the_lab(pairs: Sequence[Pair], basis: Eigenbasis, equation: _Equation) -> list[Pair]:
    operators = dissipators.partners(equation.couplings)
    return [
        Pair(s, tidied(basis.outside(X)), A) for (s, X, _), A in zip(pairs, operators, strict=True)
    ]


def _universal_jumps(equation: _Equation, basis: Eigenbasis) -> list[Jump]:
    jumps = []
    for A, bath in equation.couplings:
        terms = []
        for signal, a in A._terms:
            L = weighted(basis, basis.inside(matrix_of(a)), bath, root=True)
            terms.append(_term(signal, tidied(basis.outside(L))))
        jumps.append(Jump(dissipators.with_tags_of(A, terms), np.ones(())))
    return jumps


@numpy_rules()
def _solve(
    equation: _Equation,
    start: Start,
    observables: Observables,
    options: Options,
    max_negativity: Numbers | None,
    degree: int | None,
) -> MarkovResult:
    times = without_derivatives(options.times)
    are_sorted = all_finite(times) & (times[1:] >= times[:-1]).all()
    checks = [equation.status(), terms_status((), observables.terms)]
    raise_if_failed(
        status := first_failure([*checks, worst_failed({Status.BAD_TIMES: are_sorted})])
    )
    is_checked = options.save_states or len(times) * equation.levels**2 <= _MOST_CHECKED
    own = replace(options, save_states=is_checked)
    stats: dict[str, Numbers] = {}

    model: Model | GeneralModel
    if equation.couplings and equation.is_driven:
        own = with_half_of_tol(own)
        model, of_baths, stats = _driven_model(equation, own, degree)
        solve = functools.partial(densities_of, model)
    elif not equation.couplings or (equation.universal and equation.width is None):
        listed = _universal_jumps(equation, equation.basis()) if equation.couplings else []
        model, of_baths = Model(equation.H, (*equation.jumps, *listed)), _of_baths(listed)
        solve = functools.partial(densities_of, model)
    else:
        basis = equation.basis()
        pairs = pairs_in(basis, equation.couplings, equation.universal)
        of_baths = _of_baths(pairs)
        if equation.width is None:
            given = (
                equation.H,
                equation.jumps,
                equation.couplings,
                _in_the_lab(pairs, basis, equation),
            )
            solve = functools.partial(
                solve_with_mild_gain, functools.partial(RedfieldModel, *given)
            )
        else:
            solve = functools.partial(_in_the_eigenbasis, equation, basis, pairs)
    raise_if_failed(status := first_failure([status, of_baths]))
    result = solve(start, observables, own)
    return concluded(result, status, start, options, max_negativity, stats)


def _in_the_eigenbasis(
    equation: _Equation,
    basis: Eigenbasis,
    pairs: Sequence[Pair],
    start: Start,
    observables: Observables,
    options: Options,
) -> Result:
    """The secular equation of a constant H, which is sparse only there."""
    assert equation.width is not None

    def rotated(a: Operator) -> Operator:
        return Operator(structure.from_matrix(basis.inside(matrix_of(a))))

    jumps = [Jump(L._map(rotated), rate) for L, rate in equation.jumps]
    terms = [
        Term(pair.signal, Operator(dissipators.secular_kernel(basis, pair, equation.width)))
        for pair in pairs
    ]
    H = as_operator(basis.hamiltonian)
    model = GeneralModel.of(dissipators.superoperator(equation.levels, terms, H, jumps))

    watched = dissipators.as_watched(equation.H, equation.couplings)
    watch = watch_during(options.times, watched, equation.jumps)
    times, stride = with_looks(options.times, watch)
    own = replace(options, times=times, save_states=True)
    require_room(equation.H, own)
    is_ket = start.array.ndim == 1
    array = matmul(dagger(basis.vectors), start.array) if is_ket else basis.inside(start.array)
    result = on_host(densities_of(model, replace(start, array=array), Observables(), own))
    states = basis.outside(result.states)
    result = in_the_lab(result, states, stride, equation.H, start, observables, options, watch)
    trusted = start.is_as_trusted(observables, options.tol)
    status = first_failure([result.status, worst_failed({Status.NOT_HERMITIAN: trusted})])
    return replace(result, status=status)


def _driven_model(
    equation: _Equation, options: Options, degree: int | None
) -> tuple[Model | GeneralModel, Numbers, dict[str, Numbers]]:
    """The model, the status of the baths, and the `stats` of the interpolation."""
    n, couplings, width = equation.levels, equation.couplings, equation.width
    as_tensor = equation.universal or width is not None
    signals = [signal_product(s, r) for A, _ in couplings for s, _ in A._terms for r, _ in A._terms]
    operators = dissipators.partners(couplings)

    def dissipators_at(Hs: Numbers) -> Numbers:
        """`(Hs, pairs, ...)`: each Λ, or each tensor, in the lab's basis."""
        basis = equation.basis(Hs)
        pairs = pairs_in(basis, couplings, equation.universal)
        if width is not None:
            tensors = [dissipators.secular_tensor(basis, pair, width) for pair in pairs]
            each = [dissipators.tensor_outside(basis, tensor) for tensor in tensors]
        elif as_tensor:
            turned = [Pair(s, basis.outside(X), basis.outside(Y)) for s, X, Y in pairs]
            each = [dissipators.tensor_of(pair).reshape(-1, n**2, n**2) for pair in turned]
        else:
            each = [basis.outside(pair.X) for pair in pairs]
        return namespace(each).stack(each, 1)

    # ‖D(Λ, A)‖ ≤ 4 ‖A‖ ‖Λ‖, times the largest value of the pair's signal.
    weights = [1.0 if as_tensor else 4 * dissipators.bound(A) for A in operators]
    for i, signal in enumerate(signals):
        if signal is not None:
            centre, radius, _ = signal_range(signal, options.times[0], options.times[-1])
            weights[i] = weights[i] * (abs(centre) + radius)

    def norm(stack: Numbers) -> Numbers:
        return sum(weight * dissipators.bound(stack[:, i]) for i, weight in enumerate(weights))

    numbers = len(signals) * n ** (4 if as_tensor else 2)
    is_plain = not is_traced((equation.H, couplings, width, options.times, options.tol, weights))
    expansion = interpolated(
        dissipators_at, norm, equation.H, options, degree, numbers=numbers, is_plain=is_plain
    )
    pairs = [
        Pair(signal_product(polynomial, signal), found[i], A)
        for polynomial, found in expansion.terms
        for i, (signal, A) in enumerate(zip(signals, operators, strict=True))
    ]
    model: Model | GeneralModel
    if as_tensor:
        model = GeneralModel.of(equation.with_terms([_term(s, X) for s, X, _ in pairs]))
    else:
        model = RedfieldModel(equation.H, equation.jumps, couplings, pairs)
    stats = {"expansion_error": expansion.error, "terms": np.int32(len(expansion.terms))}
    return model, _of_baths(expansion.terms[0][1]), stats
