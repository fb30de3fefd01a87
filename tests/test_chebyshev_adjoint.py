"""Reverse mode on XLA for a large, steady H, against the closed form of independent spins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.xla, pytest.mark.optimised]
SITES = 10
X, Y, Z = (
    [qd.embed(A, i, [2] * SITES) for i in range(SITES)]
    for A in (qd.sigmax(), qd.sigmay(), qd.sigmaz())
)


def polarisation(x):
    """By a field along Z, a pulse along X, the pulse's end, and the last time."""
    H = x[0] * sum(Z) + s.Piecewise([0.0, x[2]], [x[1]]) * sum(X)
    found = qd.sesolve(H, qd.basis(2**SITES, 0), [0, x[3]], observables={"y": Y[0]})
    return found.expect["y"][-1]


def exact(x):
    field, pulse, end, last = x
    rate = jnp.sqrt(field**2 + pulse**2 + 1e-60)
    along_x = 2 * field * pulse * (jnp.sin(rate * end) / rate) ** 2
    along_y = -pulse * jnp.sin(2 * rate * end) / rate
    angle = 2 * field * (last - end)
    return along_y * jnp.cos(angle) + along_x * jnp.sin(angle)


@pytest.mark.medium
def test_at_rest_at_zero_drive_and_over_many_steps():
    points = np.array([[0, 0, 1, 2], [0.7, 0, 1, 2], [0.3, 0.9, 1e-3, 0.1], [0.7, 0.4, 60, 90.0]])
    slopes = jax.jit(jax.vmap(jax.grad(polarisation)))(points)
    for found, point in zip(slopes, points, strict=True):
        assert_allclose(found, jax.grad(exact)(point), atol=1e-8 * point[3], rtol=0)


@pytest.mark.medium
def test_it_keeps_few_states():
    x, z = (sum(qd.embed(A, i, [2] * 16) for i in range(16)) for A in (qd.sigmax(), qd.sigmaz()))

    def overlap(field, ket):
        return qd.sesolve(field * x + z, ket, [0, 9], save_states=False).final[0].real

    ket = np.ones(2**16, complex)
    memory = jax.jit(jax.grad(overlap)).lower(0.5, ket).compile().memory_analysis()
    # A taped series takes about 115.
    assert memory.temp_size_in_bytes < 24 * ket.nbytes
