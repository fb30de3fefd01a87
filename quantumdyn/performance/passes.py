"""The operations and bytes of a circuit's steps, on a state or a part of one of `size` bytes."""

import numpy as np

from ..circuits.planning import Steps
from .roofline import Work

# Index bits within one cache line, of 64 bytes, and within one way of a first cache, of 4096.
_LINE_BITS, WAY_BITS = {8: 3, 4: 4}, {8: 9, 4: 10}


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
    """From 0 to 1 as a row of the new order comes from more and more distant cache lines.

    Half of the cost sets in at once, when more of them fall on one set than a cache has ways.
    """
    lines = 2.0 ** (sources >= _LINE_BITS[real] + 2).sum(1)
    collides = (sources >= WAY_BITS[real]).sum(1) > 3
    return (np.minimum((lines - 1) / 15, 1.5) + collides) / 2


def last_gather(size: float, sources: np.ndarray) -> Work:
    """It reads a cache line again for each of its lowest bits that goes far up."""
    return gather(size, far=True).times(1 + (np.argsort(sources)[:3] > 10).sum() / 2)


def of_steps(steps: Steps, chosen: slice, width: int, real: int, batch: int = 1) -> list[Work]:
    """Without the exchanges."""
    size, works = batch * real * 2.0 ** (steps.qubits + 1), []
    codes, counts = steps.kind[chosen], (steps.stop - steps.start)[chosen]
    far = _far_share(steps.sources[chosen, : width + 1], real)
    for code, (name, sizes) in enumerate(steps.kinds):
        own = codes == code
        calls, scattered, elements = own.sum(), far[own].sum(), counts[own].sum()
        if name in ("fused", "controlled", "wide", "arrange"):
            works += [
                gather(size).times(max(calls - scattered, 0)),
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
