"""The first stage of a device's check: single kernels, against NumPy and against the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .. import grid
from .._precision import get_precision
from ..linalg import elementary, planes
from ..measures.moments import expect
from ..operators import on_host
from ..operators.constant import asoperator
from ..operators.kernel import Kernel, with_lane
from ..operators.superoperator import PackedGenerator, Sandwich, pack, unpack
from ..operators.tensor import embed, tensor
from .arithmetic import USES, arithmetic_report, full_bits
from .checks import (
    Check,
    Diagnosis,
    Fault,
    Setting,
    by_size,
    deviation,
    judged,
    kernel_threshold,
)

# Complex numbers of a shape.
Draw = Callable[..., np.ndarray]


class Case(NamedTuple):
    """`run` gives what the device finds, in one or more ways, and last the known answer."""

    run: Callable[[Draw], tuple[Any, ...]]
    exact_on_integers: bool = True


def _draws(integers: bool) -> Draw:
    """Any arithmetic gets small integers right, so a mistake with them is one of the code."""
    rng = np.random.default_rng(1)

    def draw(*shape: int) -> np.ndarray:
        parts = rng.choice([-2, -1, 1, 2], (2, *shape)) * 1.0
        parts *= 1 if integers else rng.uniform(0.6, 1, parts.shape)
        return parts[0] + 1j * parts[1]

    return draw


def _on_the_device(f: Callable[[jax.Array], jax.Array], states: np.ndarray) -> jax.Array:
    """`f(states)`, traced, since NumPy would do the work for concrete ones."""
    return jax.jit(f)(states)


def _acts(matrix: Any, draw: Draw, operator: Any = None) -> tuple[Any, ...]:
    kets = draw(matrix.shape[0], 2)
    operator = asoperator(matrix) if operator is None else operator
    return _on_the_device(operator.__matmul__, kets), matrix @ kets


def _banded(draw: Draw, n: int = 9) -> np.ndarray:
    return np.diag(draw(n)) + np.diag(draw(n - 1), 1) + np.diag(draw(n - 2), -2)


def _scattered(draw: Draw, n: int) -> Any:
    rng = np.random.default_rng(n)
    columns = np.concatenate([rng.permutation(n), rng.permutation(n)])
    return sparse.csr_matrix((draw(2 * n), (np.tile(np.arange(n), 2), columns)), (n, n))


def _tensor_product(draw: Draw) -> tuple[Any, ...]:
    a, b = draw(3, 3), draw(5, 5)
    return _acts(np.kron(np.kron(a, np.eye(4)), b), draw, tensor(a, np.eye(4), b))


def _adjoint(draw: Draw) -> tuple[Any, ...]:
    matrix, bras = _banded(draw), draw(2, 9)
    return _on_the_device(asoperator(matrix).__rmatmul__, bras), bras @ matrix


def _expectation(draw: Draw) -> tuple[Any, ...]:
    matrix, ket = _banded(draw), draw(9)
    return _on_the_device(functools.partial(expect, matrix), ket), ket.conj() @ matrix @ ket


def _momentum(draw: Draw) -> tuple[Any, ...]:
    plane = grid.Grid(x=(0, 2 * np.pi, 8), y=(0, 2 * np.pi, 5))
    x, y = np.meshgrid(*plane.coords.values(), indexing="ij")
    waves = np.array([(1, 2), (-3, 1), (2, -1)])
    modes = np.stack([np.exp(1j * (k * x + q * y)).ravel() for k, q in waves], 1) * draw(3)
    operator = grid.kinetic(plane) + grid.momentum(plane, "y")
    return _on_the_device(operator.__matmul__, modes.sum(1)), modes @ (
        np.square(waves).sum(1) / 2 + waves[:, 1]
    )


@jax.jit
def _rate_of_change(generator: Kernel, rho: jax.Array) -> jax.Array:
    acted = with_lane(generator).act(pack(rho).reshape(*rho.shape, 1, 1))
    return unpack(planes.collapse_times_minus_i(acted).ravel())


def _lindbladian(draw: Draw) -> tuple[Any, ...]:
    H, jump, rho = draw(6, 6), _banded(draw, 6), draw(6, 6)
    rho = rho + rho.conj().T
    sandwich = Sandwich(jnp.ones(()), asoperator(jump)._kernel)
    found = _rate_of_change(PackedGenerator(36, asoperator(H)._kernel, (sandwich,)), rho)
    return found, -1j * (H @ rho - rho @ H.conj().T) + jump @ rho @ jump.conj().T


def _fused_and_plain(operator: Any, matrix: Any, draw: Draw) -> tuple[Any, ...]:
    kets = draw(matrix.shape[0], 1)
    fused = _on_the_device(operator.__matmul__, kets)
    return fused, on_host.applied(operator._kernel, kets), matrix @ kets


def _chain(draw: Draw) -> tuple[Any, ...]:
    dims = [2] * 11
    operator: Any = 0
    matrix = 0
    full = [(0, 1), (1, 2), (9, 10), (2, 8), (3, 8)]
    terms = [{i: draw(2, 2) for i in sites} for sites in full]
    for placed in [*terms, {i: np.diag(draw(2)) for i in (4, 6)}]:
        first, second = (embed(a, i, dims) for i, a in placed.items())
        operator += first @ second
        factors = (sparse.csr_array(placed.get(i, np.eye(2))) for i in range(11))
        matrix += functools.reduce(sparse.kron, factors)
    return _fused_and_plain(operator, sparse.csr_matrix(matrix), draw)


def _rows(draw: Draw) -> tuple[Any, ...]:
    matrix = _scattered(draw, 1100)
    return _fused_and_plain(asoperator(matrix), matrix, draw)


def _elementary(draw: Draw) -> tuple[Any, ...]:
    def ours(x: jax.Array) -> jax.Array:
        return elementary.phase_factor(x) + elementary.decay(abs(x))

    def plain(x: jax.Array) -> jax.Array:
        return jnp.exp(1j * x) + jnp.exp(-abs(x))

    x = 4 * draw(64).real
    return jax.jit(ours)(x), jax.jit(plain)(x), np.exp(1j * x) + np.exp(-abs(x))


ACTIONS = {
    "banded": Case(lambda draw: _acts(_banded(draw), draw)),
    "small dense": Case(lambda draw: _acts(draw(3, 3), draw)),
    "dense": Case(lambda draw: _acts(draw(24, 24), draw)),
    "sparse": Case(lambda draw: _acts(_scattered(draw, 64), draw)),
    "tensor product": Case(_tensor_product),
    "adjoint": Case(_adjoint),
    "expectation": Case(_expectation),
    "momentum on a grid": Case(_momentum, exact_on_integers=False),
    "Lindbladian": Case(_lindbladian),
}
FUSED = {
    "blocks on a chain": Case(_chain),
    "gathered rows": Case(_rows),
    "elementary functions": Case(_elementary, exact_on_integers=False),
}


def check_actions(stage: str, setting: Setting) -> Iterator[Check]:
    for name, case in ACTIONS.items():
        yield _checked(stage, name, case, setting)
    bits, full = arithmetic_report().bits, full_bits(get_precision())
    use = min(USES, key=bits.__getitem__)
    lost = Diagnosis(Fault.DIFFERENT_ARITHMETIC, f"it keeps {bits[use]} of {full} bits to {use}")
    yield judged(stage, "bits lost", full - bits[use], 0, lambda: lost)


def check_fusion(stage: str, setting: Setting) -> Iterator[Check]:
    for name, case in FUSED.items():
        yield _checked(stage, name, case, setting)


def _checked(stage: str, name: str, case: Case, setting: Setting) -> Check:
    def deviations(integers: bool) -> np.ndarray:
        """Of each way from the answer, and then of the first from the CPU's."""
        *ways, answer = case.run(_draws(integers))
        on_cpu = setting.on_cpu(lambda: np.asarray(case.run(_draws(integers))[0]))
        found = [deviation(way, answer) for way in ways]
        return np.array([*found, 0 if on_cpu is None else deviation(ways[0], on_cpu)])

    general, whole = deviations(integers=False), deviations(integers=True)
    diagnose = functools.partial(_diagnosis, case, general, whole)
    return judged(stage, name, np.max([general, whole]), kernel_threshold(), diagnose)


def _diagnosis(case: Case, general: np.ndarray, whole: np.ndarray) -> Diagnosis:
    passed = np.maximum(general, whole) <= kernel_threshold()
    where = ", while its plain expression is right" if len(passed) > 2 and passed[1] else ""
    where += "" if passed[-1] else ", and it differs from the CPU's"
    if by_size(general.max()) == Fault.PORTING_ERROR:
        return Diagnosis(Fault.PORTING_ERROR, f"it is wrong by more than any rounding{where}")
    if case.exact_on_integers and not whole.max() <= kernel_threshold():
        evidence = f"it is wrong even on small integers, which no arithmetic rounds{where}"
        return Diagnosis(Fault.PORTING_ERROR, evidence)
    bits = round(-np.log2(max(general.max(), whole.max())))
    exact = ", but exact on small integers" if case.exact_on_integers else ""
    return Diagnosis(Fault.DIFFERENT_ARITHMETIC, f"it is right to about {bits} bits{exact}{where}")
