"""A state that is split over devices gives the same answers, and is never gathered."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from references import X, Y, Z, random_density, random_hermitian, random_ket, random_matrix

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.devices.meshes import mesh_of
from quantumdyn.linalg import planes, shards
from quantumdyn.operators.kernel import with_lane
from quantumdyn.operators.sharded import for_shards

pytestmark = pytest.mark.xla

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def first(count):
    return jax.devices()[:count]


def gathers(program, most_summed=600):
    """XLA can also gather by a sum of padded shards, which is as large as the state."""
    summed = re.findall(r"= (.*?) all-reduce\(", program)
    shapes = [shape.split(",") for types in summed for shape in re.findall(r"\[([\d,]+)\]", types)]
    return "all-gather" in program or any(
        math.prod(map(int, shape)) > most_summed for shape in shapes
    )


def chain(dims):
    rng = np.random.default_rng(0)
    sites = [qd.embed(random_hermitian(rng, n), i, dims) for i, n in enumerate(dims)]
    levels = [qd.embed(qd.number(n), i, dims) for i, n in enumerate(dims)]
    far = sites[0] @ sites[-1] + sites[1] @ sites[-2] + levels[0] @ levels[5]
    return sum(a @ b for a, b in itertools.pairwise(sites)) + far + sum(levels)


def trap(*shape, surfaces=1):
    axes = {name: (-7, 7, n) for name, n in zip("xyz", shape, strict=False)}
    grid = qd.grid.Grid(surfaces=surfaces, **axes)
    well = sum(np.square(x) for x in np.meshgrid(*grid.coords.values(), indexing="ij")) / 2
    H = qd.grid.hamiltonian(grid, well if surfaces == 1 else [[well, 0.3], [0.3, well + 1]])
    return grid, H


def operators():
    rng = np.random.default_rng(0)
    a, line = qd.destroy(600), trap(48)[1]
    yield "a chain", chain([2] * 9 + [3])
    yield "a chain that begins with a qutrit", chain([3] + [2] * 9)
    yield "a small chain", chain([2, 2, 2, 3, 2, 2])
    yield "a long ladder", qd.tensor(X, a) + qd.tensor(qd.eye(2), a.dag() @ a @ a)
    yield "a dense matrix", qd.asoperator(random_matrix(rng, 48))
    yield "a dense factor", qd.tensor(Y, random_matrix(rng, 600))
    yield "a graph", qd.asoperator(1j * scipy.sparse.random(1200, 1200, 0.003, random_state=rng))
    yield "a line", trap(24 * 24)[1]
    yield "an awkward line", trap(24 * 7)[1]
    yield "a plane", trap(32, 48)[1]
    yield "a box", trap(5, 24, 7)[1]
    yield "surfaces", trap(12, 10, surfaces=2)[1]
    yield "a grid and a spin", qd.tensor(line, X) + qd.tensor(qd.eye(48), Z)


@pytest.mark.medium
@pytest.mark.parametrize("count", [slow(2), slow(3), 8])
def test_every_kind_of_operator_acts_without_gathering(count):
    for name, H in operators():
        n = H.shape[0]
        sharding = shards.Sharding(mesh_of(tuple(first(count))), n)

        def act(kernel, kets, sharding=sharding):
            with shards.scope(sharding):
                acting, y = for_shards(kernel), planes.from_complex(kets)[..., None]
                both = (planes.collapse(with_lane(k).act(y)) for k in (acting, acting.dag()))
                return [shards.split(planes.to_complex(x[..., 0])) for x in both]

        kets = random_matrix(np.random.default_rng(1), n, 2)
        arguments = (H._fused()._kernel, jax.device_put(kets, sharding.along(0)))
        compiled, matrix = jax.jit(act).lower(*arguments).compile(), np.asarray(H)
        assert not gathers(compiled.as_text(), 0), name
        for found, expected in zip(compiled(*arguments), (matrix, matrix.conj().T), strict=True):
            assert_allclose(
                found, expected @ kets, atol=1e-13 * np.abs(matrix).max() * n, err_msg=name
            )


def spins(x, devices, ket=None):
    dims = [2] * 13 + [3]
    z, flips = ([qd.embed(a, i, dims) for i in range(13)] for a in (Z, X))
    H = x * sum(flips) + sum(a @ b for a, b in itertools.pairwise(z))
    H += z[0] @ qd.embed(qd.jmat(1, "x"), 13, dims)
    return qd.sesolve(H, ket, [0, 0.1, 0.2], observables={"seen": flips[0]}, devices=devices)


def packet(x, devices, ket):
    grid, H = trap(96, 72)
    drive = s.Cosine(x, 2.0) * qd.grid.position(grid, "y")
    seen = {"seen": qd.grid.momentum(grid, "y")}
    return qd.sesolve(H + drive, ket, [0, 0.01], observables=seen, devices=devices)


def cavity(x, devices, rho):
    a, shuffled = qd.destroy(96), np.eye(96)[np.random.default_rng(0).permutation(96)]
    H, jumps = qd.number(96) / 50 + s.Cosine(x, 1.0) * (a + a.dag()), [a, shuffled]
    return qd.mesolve(H, rho, [0, 0.05], jumps, observables={"seen": a}, devices=devices)


def start_of(model):
    rng = np.random.default_rng(0)
    if model is packet:
        return np.asarray(qd.grid.gaussian(trap(96, 72)[0], (1, 0), momentum=(0, 1)))
    return random_ket(rng, 3 * 2**13) if model is spins else random_density(rng, 96)


@functools.cache
def run(model, count, differentiate):
    """The outputs, the compiled program and its memory on each device."""
    devices, start = count and first(count), start_of(model)
    if count:
        start = jax.device_put(start, shards.Sharding(mesh_of(tuple(devices)), 0).along(0))

    def solve(x, start):
        if model is cavity:
            start = qd.asoperator(start, hermitian=True)
        result = model(x, devices, start)
        return result.expect["seen"][-1].real, (result.final, result.status, result.stats["steps"])

    f = jax.value_and_grad(solve, has_aux=True) if differentiate else solve
    compiled = jax.jit(f).lower(0.7, start).compile()
    sizes = compiled.memory_analysis()
    memory = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return jax.device_get(compiled(0.7, start)), compiled.as_text(), memory


def assert_same_and_split(model, count, differentiate):
    (found, text, memory), (expected, _, alone) = (
        run(model, n, differentiate) for n in (count, None)
    )
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=0, atol=1e-13)
    assert not gathers(text)
    assert memory < 1.6 * alone / count


@pytest.mark.medium
@pytest.mark.parametrize("count", [slow(1), slow(2), slow(3), 8])
@pytest.mark.parametrize("model", [spins, packet, cavity])
def test_values(model, count):
    assert_same_and_split(model, count, differentiate=False)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("model", "count"),
    [
        (spins, 3),
        *(
            slow(m, n)
            for m in (spins, packet, cavity)
            for n in (1, 2, 3, 8)
            if (m, n) != (spins, 3)
        ),
    ],
)
def test_gradients(model, count):
    assert_same_and_split(model, count, differentiate=True)


@pytest.mark.slow
def test_the_memory_of_dissipative_spins_falls_with_the_devices():
    x, y, down = ([qd.embed(a, i, [2] * 11) for i in range(11)] for a in (X, Y, qd.sigmam()))
    H = sum(x) + sum(a @ b for a, b in itertools.pairwise(y))

    def memory(devices):
        solve = functools.partial(qd.mesolve, H, np.eye(1, 2**11)[0], jumps=down, devices=devices)
        compiled = (
            jax.jit(lambda end: solve([0, end], save_states=False).final).lower(1.0).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    alone = memory(None)
    assert all(memory(first(count)) < 1.6 * alone / count for count in (2, 8))


@pytest.mark.medium
def test_a_plain_call_returns_a_split_state_and_takes_one():
    H, ket = qd.number(24) + qd.position(24), qd.coherent(24, 1.0)
    whole = qd.sesolve(H, ket, [0, 1, 2])
    half = qd.sesolve(H, ket, [0, 1], devices="cpu")
    rest = qd.sesolve(H, half.final, [1, 2], devices="cpu")
    assert {shard.data.shape for shard in rest.states.addressable_shards} == {(2, 3)}
    assert_allclose(rest.final, whole.final, atol=1e-13)

    jumps = [random_matrix(np.random.default_rng(0), 24) / 24]
    solve = functools.partial(qd.mesolve, H, jnp.outer(ket, ket.conj()), [0, 0.1], jumps)
    rho = solve(devices=first(3)).final
    assert {shard.data.shape for shard in rho.addressable_shards} == {(8, 24)}
    assert_allclose(rho, solve().final, atol=1e-13)


@pytest.mark.medium
def test_a_packet_that_reaches_the_edge_of_a_split_line_is_flagged():
    line = qd.grid.Grid(x=(-20, 20, 192))
    solve = functools.partial(
        qd.sesolve, qd.grid.kinetic(line), qd.grid.gaussian(line, momentum=5), [0, 8]
    )
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        split, alone = solve(devices=first(2)), solve()
    assert_allclose(split.stats["position_edge"], alone.stats["position_edge"], rtol=1e-9)


@pytest.mark.slow
def test_an_absorber_on_a_split_line_is_watched():
    line = qd.grid.Grid(x=(-20, 20, 64))
    H = qd.grid.hamiltonian(line, lambda x: -1e-3j * x**4)
    solve = functools.partial(qd.sesolve, H, qd.grid.gaussian(line, 0, 2, 1), [0, 12], tol=1e-4)
    with pytest.warns(qd.AccuracyWarning, match="absorber reflected"):
        split, alone = solve(devices=first(2)), solve()
    assert_allclose(split.stats["reflected"], alone.stats["reflected"], rtol=0.05)


def test_what_cannot_be_split_says_so():
    with pytest.raises(
        ValueError, match=r"must divide the 16 levels of the state, and 3 does not. Use 2"
    ):
        qd.sesolve(qd.number(16), qd.basis(16, 0), [0, 1], devices=first(3))
    with pytest.raises(ValueError, match="must divide the 6 levels"):
        qd.mesolve(qd.number(6), qd.basis(6, 0), [0, 1], devices=first(4))
    with qd.precision("single"), pytest.raises(ValueError, match="32 bits"):
        qd.mesolve(qd.number(2**16), qd.basis(2**16, 0), [0, 1], devices=first(8))
    mesh = jax.make_mesh((8,), ("u",))
    ket = jax.device_put(np.ones(16), jax.NamedSharding(mesh, jax.P("u")))
    with pytest.raises(ValueError, match="Auto axes"):
        jax.jit(lambda ket: qd.sesolve(qd.number(16), ket, [0, 1], devices=mesh))(ket)
    with pytest.raises(ValueError, match="cannot be split"):
        qd.sesolve(X, [1, 0], [0, 1], devices=first(2), method=qd.methods.Magnus4())
