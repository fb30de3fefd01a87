"""Answers from NumPy and SciPy alone."""

import itertools

import numpy as np
from scipy.integrate import solve_ivp

X = np.array([[0, 1], [1, 0]], complex)
Y = np.array([[0, -1j], [1j, 0]])
Z = np.diag([1.0 + 0j, -1])
N = np.diag([0.0, 1])


def lowering(n):
    return np.diag(np.sqrt(np.arange(1.0, n)), 1)


def random_matrix(rng, n, k=None):
    shape = (n, n if k is None else k)
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def random_hermitian(rng, n):
    """Of 2-norm one."""
    matrix = random_matrix(rng, n)
    matrix = matrix + matrix.conj().T
    return matrix / np.linalg.norm(matrix, 2)


def random_ket(rng, n):
    ket = random_matrix(rng, n, 1)[:, 0]
    return ket / np.linalg.norm(ket)


def gaussian(t, amplitude, center, sigma):
    return amplitude * np.exp(-((t - center) ** 2) / (2 * sigma**2))


def integrate(hamiltonian, initial, times, edges=(), max_step=np.inf):
    """The states at `times`, to about 1e-12. `hamiltonian(t)` may jump at `edges`."""
    state = np.asarray(initial, complex)
    points = np.unique([*times, *(e for e in edges if times[0] < e < times[-1])])
    states = {points[0]: state}
    for start, end in itertools.pairwise(points):
        inside = (np.nextafter(start, end), np.nextafter(end, start))

        def slope(t, y, inside=inside, shape=state.shape):
            return (-1j * hamiltonian(np.clip(t, *inside)) @ y.reshape(shape)).ravel()

        options = {"method": "DOP853", "rtol": 3e-14, "atol": 1e-15, "max_step": max_step}
        state = (
            solve_ivp(slope, (start, end), state.ravel(), **options).y[:, -1].reshape(state.shape)
        )
        states[end] = state
    return np.array([states[t] for t in times])


def largest_error(states, reference):
    """The largest 2-norm over times and columns."""
    return np.linalg.norm(np.asarray(states) - reference, axis=1).max()


def finite_difference(f, x, step=1e-2):
    """f'(x), to eighth order in the step."""
    weights = (4 / 5, -1 / 5, 4 / 105, -1 / 280)
    return sum(w * (f(x + k * step) - f(x - k * step)) for k, w in enumerate(weights, 1)) / step


def random_density(rng, n):
    matrix = random_matrix(rng, n)
    matrix = matrix @ matrix.conj().T
    return matrix / np.trace(matrix).real


def lindbladian(H, jumps):
    """For column-stacked density matrices. `H` need not be Hermitian."""
    eye, G = np.eye(len(H)), -1j * np.asarray(H) - sum(L.conj().T @ L for L in jumps) / 2
    return np.kron(eye, G) + np.kron(G.conj(), eye) + sum(np.kron(L.conj(), L) for L in jumps)


def integrate_density(model, rho, times, edges=()):
    """The matrices at `times`, where `model(t)` gives H and the jumps."""
    stacked = integrate(lambda t: 1j * lindbladian(*model(t)), rho.T.ravel(), times, edges)
    return stacked.reshape(-1, *rho.shape).swapaxes(1, 2)


def frobenius_error(states, reference):
    return np.linalg.norm(np.asarray(states) - reference, axis=(-2, -1)).max()
