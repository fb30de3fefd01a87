"""Judge correlations and spectra relative to their own size.

Under a weak drive they are many orders smaller than the state, so a small error of the state says
little. Their noise is estimated from the magnitudes of the terms that they are summed from.
"""

import numpy as np
from jax import Array

from .._arrays import namespace


def relative(noise: Array, size: Array) -> Array:
    """noise / size, up to one. A value that a selection rule makes zero has no noise either."""
    xp = namespace(noise, size)
    return xp.where(noise == 0, 0, xp.minimum(noise / size, 1))


def drowned(values: Array, noise: Array, missed: np.ndarray) -> str:
    """For a message: how the values of the `missed` members compare with their noise."""
    largest, noisiest = (
        np.abs(np.asarray(x)).reshape(*missed.shape, -1)[missed].max(-1) for x in (values, noise)
    )
    worst = np.argmax(noisiest / np.maximum(largest, np.finfo(largest.dtype).tiny))
    return f"Values of up to {largest[worst]:.1e} have a noise of up to {noisiest[worst]:.1e}"
