"""A sweep sees every solve that runs, however deep in JAX's control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn.parallel.program import Program
from quantumdyn.solvers.marks import marked, tied

OK, INACCURATE, STEP_LIMIT = qd.Status.OK, qd.Status.INACCURATE, qd.Status.STEP_LIMIT


def solver(x):
    """A stand-in that compiles at once: sin x, inaccurate beyond 2, and a failure beyond 5."""
    values, status = jax.jit(lambda x: (jnp.sin(x), marked(jnp.int32(x > 2) + (x > 5))))(x)
    return tied(values, status)


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda x, dx: (g(*x), jnp.cos(x[0]) * dx[0]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(lambda x, unused: (f(x), jnp.int32(1), 2 * x))
    g.defvjp(lambda x, y: (g(x, y), x), lambda x, dy: (jnp.cos(x) * dy[0] + 2 * dy[2], None))
    return lambda x: g(x, 3)[0]


def on_devices(f, check=True):
    mesh, parts = Mesh(jax.devices()[:2], ("mine",)), PartitionSpec("mine")
    g = jax.shard_map(
        lambda x: f(x[0])[None], mesh=mesh, in_specs=parts, out_specs=parts, check_vma=check
    )
    return lambda x: g(jnp.stack([0 * x, x])).sum()


def in_a_while(f):
    def turn(carry):
        return carry[0] + 1, carry[1], carry[2] + f(carry[0] * carry[1])

    return lambda x: lax.while_loop(lambda carry: carry[0] < 2, turn, (0, x, 0 * x))[2]


def in_a_condition(f):
    return lambda x: lax.while_loop(lambda y: f(x) + y < -9, lambda y: y + 1, jnp.sin(x))


# Each turns f into a function with the same values, provided that f(0) = 0.
WRAPS = {
    "scan": lambda f: lambda x: lax.scan(lambda c, w: (c + f(w * x), c), 0 * x, np.eye(3)[1])[0],
    "map": lambda f: lambda x: lax.map(f, x * np.eye(3)[0], batch_size=2).sum(),
    "fori": lambda f: lambda x: lax.fori_loop(0, 2, lambda i, c: c + f(i * x), 0 * x),
    "cond": lambda f: lambda x: lax.cond(x > -1, f, lambda x: f(x + 9), x),
    "switch": lambda f: lambda x: lax.switch(jnp.int32(x > -1), [lambda x: f(x + 9), f, f], x),
    "checkpoint": jax.checkpoint,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "shard_map": on_devices,
    "unchecked_shard_map": lambda f: on_devices(f, check=False),
    "linear_solve": lambda f: (
        lambda x: lax.custom_linear_solve(
            lambda v: v, jnp.sin(x), lambda _, b: b + 0 * f(x), symmetric=True
        )
    ),
    "while": in_a_while,
    "condition": in_a_condition,
    "custom_vmap": jax.custom_batching.sequential_vmap,
}
NO_REVERSE = ("while", "condition", "custom_vmap")
X, STATUSES = np.array([1.0, 3.0, 6.0]), [OK, INACCURATE, STEP_LIMIT]


def check(f, expected):
    swept = qd.sweep(lambda x: f(x), {"x": X})
    assert swept.status.tolist() == STATUSES
    assert_allclose(swept.values, expected, atol=1e-14)


@pytest.mark.medium
@pytest.mark.parametrize("name", WRAPS)
def test_a_status_comes_out_of_each_construct(name):
    f = WRAPS[name](solver)
    check(f, np.sin(X))
    if name not in ("cond", "switch"):
        check(lambda x: jax.vmap(f)(jnp.stack([x, 0 * x])).sum(), np.sin(X))
    if name in NO_REVERSE:
        return
    check(jax.grad(f), np.cos(X))

    def total(x):
        swept = qd.sweep(lambda x: f(x), {"x": x})
        return swept.values.sum(), swept.status

    gradient, status = jax.jit(jax.grad(total, has_aux=True))(X)
    assert_allclose(gradient, np.cos(X), atol=1e-14)
    assert status.tolist() == STATUSES


@pytest.mark.medium
@pytest.mark.parametrize("seed", range(6))
def test_constructs_nest(seed):
    # JAX batches a branch on a swept value by running both sides, but each point keeps its own.
    names = ["scan", "fori", "cond", "checkpoint", "custom_jvp", "custom_vjp"]
    f = solver
    for name in np.random.default_rng(seed).choice(names, 3):
        f = WRAPS[name](f)
    check(jax.grad(f), np.cos(X))
    check(on_devices(in_a_while(f)), np.sin(X))


def test_a_batched_loop_keeps_the_members_that_are_done():
    def halvings(x):
        return lax.while_loop(lambda y: y > 0.5, lambda y: y / 2 + 0 * solver(y), x)

    check(lambda x: jax.vmap(halvings)(jnp.stack([x, 0.4]))[1], 0.4)


@pytest.mark.medium
def test_a_custom_rule_is_kept_to_second_order():
    f = jax.custom_jvp(solver)
    f.defjvp(lambda x, dx: (f(*x), 3 * x[0] ** 2 * dx[0]))
    curvature = jax.hessian(lambda x: qd.sweep(lambda x: f(x), {"x": x}).values.sum())(X)
    assert_allclose(curvature, np.diag(6 * X))


def driven(amplitude, **options):
    H = qd.sigmaz() + qd.signals.Cosine(amplitude, 2.0) * qd.sigmax()
    return qd.sesolve(H, qd.basis(2, 0), [0, 3], **options)


@pytest.mark.medium
def test_an_inaccurate_solve_in_a_scan_beside_a_good_result(tmp_path):
    def fn(dt):
        def step(total, amplitude):
            return total + abs(driven(amplitude, method=qd.methods.Magnus4(dt=dt)).final[0]), None

        good = qd.sesolve(qd.sigmax(), qd.basis(2, 0), [0, 1])
        return good, lax.scan(step, 0.0, np.array([0.0, 1.0]))[0]

    axes = {"dt": [1e-3, 1.0]}
    swept = qd.sweep(fn, axes)
    assert swept.status.tolist() == [OK, INACCURATE]
    with pytest.warns(qd.AccuracyWarning, match=r"dt=1\.0.*larger `tol`.*grid longer"):
        swept.check()
    assert qd.Job(fn, axes).run(tmp_path / "out").counts == {"OK": 1, "INACCURATE": 1}


@pytest.mark.parametrize("inner", ["custom_jvp", "custom_vjp"])
def test_tighter_reaches_into_loops_and_custom_rules(inner):
    def error(x):
        return driven(x, tol=1e-3).error

    f = WRAPS["fori"](jax.checkpoint(WRAPS[inner](error)))
    program = Program(lambda x: f(x), {"x": jax.ShapeDtypeStruct((), float)})

    @jax.jit
    @jax.value_and_grad
    def run(x, tighter):
        return program.computation(program.constants, {"x": x}, tighter)[0]

    assert run(1.0, 1e4)[0] < 2e-7 < run(1.0, 1.0)[0]


def test_a_cut_ladder_is_explained(tmp_path):
    def displaced(duration):
        return qd.sesolve(qd.destroy(10) + qd.create(10), qd.basis(10, 0), [0, duration])

    def in_a_loop(duration):
        return lax.map(lambda t: displaced(t).final, duration[None])

    axes = {"duration": [0.1, 4.0]}
    with pytest.warns(qd.AccuracyWarning, match=r"duration=4\.0.*top level.*more levels"):
        qd.sweep(in_a_loop, axes).check()
    with pytest.warns(qd.AccuracyWarning, match=r"duration=4\.0.*\b10\b"):
        qd.sweep(displaced, axes).check()
    summary = qd.Job(in_a_loop, axes).run(tmp_path / "out")
    assert summary.counts == {"OK": 1, "TRUNCATED": 1} and "more levels" in str(summary)
