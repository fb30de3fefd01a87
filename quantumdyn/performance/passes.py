"""The operations and bytes of a circuit's steps, on a state or a part of one of `size` bytes."""

import numpy as np

from ..circuits.planning import Steps
from .roofline import Work

# Index bits within one cache line, of 64 bytes.
_NEAR_BITS = {8: 3, 4: 4}


def _pass(kernel: str, size: float, **counts: float) -> Work:
    return Work(kernel, 2 * size, 2 * size, **counts)


def gather(size: float, *, far: bool = False) -> Work:
    return _pass("far gather" if far else "gather", size, launches=4)


def product(size: float, real: int, width: int) -> Work:
    return _pass(f"product {width}", size, flops=size / real * 2 ** (width + 2), launches=3)


def phases(size: float, real: int) -> Work:
    return Work("phases", 4 * size, 2 * size, elementwise=16 * size / real, launches=20)


def copy(size: float) -> Work:
    return _pass("copy", size)


def allocation(size: float) -> Work:
    """A host's fresh pages, which the system must clear and map."""
    return Work("allocation", size, size)


def element(rows: int, columns: int, real: int) -> Work:
    """One gate's part on a fused gate's matrix, or on a small state."""
    size = 2 * real * rows * columns
    return Work("matrices", 4 * size, 2 * size, elementwise=7 * size / real, launches=4)


def _far_share(sources: np.ndarray, real: int) -> np.ndarray:
    """From 0 to 1 as 16 neighbours in the new order come from up to 16 distant cache lines."""
    return (2.0 ** (sources[:, :4] >= _NEAR_BITS[real] + 2).sum(1) - 1) / 15


def of_steps(steps: Steps, chosen: slice, width: int, real: int, batch: int = 1) -> list[Work]:
    """Without the exchanges."""
    size, works = batch * real * 2.0 ** (steps.qubits + 1), []
    codes, counts = steps.kind[chosen], (steps.stop - steps.start)[chosen]
    far = _far_share(steps.sources[chosen], real)
    for code, (name, sizes) in enumerate(steps.kinds):
        own = codes == code
        calls, scattered, elements = own.sum(), far[own].sum(), counts[own].sum()
        if name in ("fused", "controlled", "wide", "arrange"):
            works += [
                gather(size).times(calls - scattered),
                gather(size, far=True).times(scattered),
            ]
        if name == "fused" and steps.qubits == width:
            works.append(element(2**width, batch, real).times(elements))
        elif name in ("fused", "controlled", "wide"):
            works.append(product(size, real, (*sizes, width)[0]).times(calls))
            works.append(element(2**width, batch * 2**width, real).times(elements))
        if name == "phases":
            works.append(phases(size, real).times(calls))
            works.append(element(steps.qubits, batch * steps.qubits // 4, real).times(elements))
        copies = {"controlled": 1.5, "wide": 1.5, "weigh": 2}.get(name, 0)
        works.append(copy(size).times(copies * calls))
    return [work for work in works if work.calls]
