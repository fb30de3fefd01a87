"""Pictures of optimisations, precision studies and predictions."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..control.optimization import Optimized
from ..verify.outputs import named_outputs
from ..verify.precision import PrecisionStudy
from .canvas import Axes, axes_for, legend, require, styled
from .text import readable

if TYPE_CHECKING:
    from ..performance.machine import Device, Machine
    from ..performance.prediction import Prediction

_LEAST_SHARE_OF_THE_TIME = 0.01


def history(optimized: Optimized, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The loss at each step of an optimisation: the best start's, and in grey the others'.

    Examples:
        >>> optimized = qd.control.optimize(lambda x: jnp.cosh(x - 1), 0.0)
        >>> losses = qd.plot.history(optimized).lines[0].get_ydata()
        >>> print(f"{losses[0]:.3f} {losses[-1]:.3f}")
        1.543 1.000
    """
    require(optimized, Optimized, "optimized", "what `qd.control.optimize` returns")
    ax, best = axes_for(ax), int(np.argmin(optimized.losses))
    others = np.delete(optimized.histories, best, axis=0)
    for i, losses in enumerate(others):
        ax.plot(losses, color="0.7", linewidth=1, label=None if i else "other starts")
    ax.plot(optimized.histories[best], **styled(style, label="best start" if len(others) else None))
    # A loss that ends in rounding may dip below zero, and still spans decades.
    seen = optimized.histories[np.isfinite(optimized.histories)]
    if seen.max(initial=0) > 0 and seen.min() > -1e-6 * seen.max():
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step", ylabel="loss")
    ax.locator_params(axis="x", integer=True)
    legend(ax)
    return ax


def precision(
    study: PrecisionStudy, name: str | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """The error against time in each precision.

    Single precision's is measured against double: in total, and from rounding alone. For a state,
    the solver's own estimates are drawn too, as levels. Nothing more precise measures double's.

    Args:
        study: What `qd.verify.precision_study` returned for a function that returns a result.
        name: One of `study.differences`. By default the first, which is a result's state.

    Examples:
        >>> def precess(end):
        ...     return qd.sesolve(qd.sigmaz() / 3, [0.6, 0.8], np.linspace(0, end, 21))
        >>> ax = qd.plot.precision(qd.verify.precision_study(precess, 100.0))
    """
    require(study, PrecisionStudy, "study", "what `qd.verify.precision_study` returns")
    if study.refusal:
        raise ValueError(
            f"`study` has nothing to draw, as single precision failed: {study.refusal}"
        )
    timed = [key for key, found in study.differences.items() if found.times is not None]
    if not timed:
        raise ValueError("`study` has nothing over time. Let its function return the result")
    name = timed[0] if name is None else name
    if name not in timed:
        raise ValueError(f"`name` must be one of {timed}, got {name!r}")
    found, ax = study.differences[name], axes_for(ax)
    times = np.asarray(found.times)
    curves = {"single": (found.total, "-"), "single, rounding alone": (found.rounding, "--")}
    for label, (values, dashes) in curves.items():
        marker = "o" if len(times) == 1 else ""
        ax.plot(times, values, **styled(style, label=label, linestyle=dashes, marker=marker))
    if name.rpartition(".")[2] == "state":
        for run, colour in (("single", "C3"), ("double", "C2")):
            result = named_outputs(study.values[run])[name.rpartition(".")[0]]
            level = float(np.max(result.error))
            ax.axhline(level, color=colour, linestyle="-.", linewidth=1, label=f"{run}, estimated")
    if found.scale is not None:
        ax.axhline(study.tol * found.scale, color="0.3", linestyle=":", label="tol")
    ax.set_yscale("log", nonpositive="mask")
    later = times[times > 0]
    if times[0] >= 0 and len(later) > 2 and later[-1] > 30 * later[0]:
        ax.set_xscale("log", nonpositive="mask")
    ax.set(xlabel="time", ylabel=f"error of {readable(name)}")
    legend(ax)
    return ax


def roofline(
    machine: "Machine",
    prediction: "Prediction | None" = None,
    *,
    device: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A device's attainable rate against arithmetic intensity, with a prediction's kernels on it.

    The roofs are those of the memory and of each cache. Each kernel that does arithmetic and takes
    a hundredth of the time is a point, whose area grows with that share.

    Args:
        machine: From `qd.performance.calibrate`, a file or a preset.
        prediction: From `qd.performance.predict` on it. Without one, both precisions are drawn.
        device: A name like `"gpu:1"`. By default the prediction's first, or else the machine's.

    Examples:
        >>> machine = qd.performance.Machine.preset("H100")
        >>> found = qd.performance.predict(qd.performance.Sizes(qubits=28, depth=10), machine)
        >>> ax = qd.plot.roofline(machine, found)
    """
    # Only this picture needs the performance model, which is slow to import.
    from ..performance import Machine, Prediction

    require(machine, Machine, "machine", "a `qd.performance.Machine`")
    devices = {name: d for host in machine.hosts[::-1] for name, d in host.named().items()}
    precisions, default = ["single", "double"], "gpu:0" if "gpu:0" in devices else "cpu:0"
    if prediction is not None:
        require(prediction, Prediction, "prediction", "what `qd.performance.predict` returns")
        precisions, default = (
            [prediction.configuration.precision],
            prediction.configuration.devices[0],
        )
    device = default if device is None else device
    if device not in devices:
        raise ValueError(f"`device` must be one of {list(devices)}, got {device!r}")
    own = [] if prediction is None else [p for p in prediction.breakdown if p.device == device]
    total = sum(part.seconds for part in own)
    shown = [
        p for p in own if p.flops and p.bytes and p.seconds >= _LEAST_SHARE_OF_THE_TIME * total
    ]
    ax = axes_for(ax)
    _draw_roofs(ax, devices[device], precisions, [p.flops / p.bytes for p in shown], style)
    for part in shown:
        share = part.seconds / total
        point = part.flops / part.bytes, part.flops / part.seconds / 1e9
        ax.scatter(*point, s=25 + 150 * share, zorder=3, label=f"{part.kernel}, {share:.0%}")
    title = (
        f"{readable(devices[device].model or device)}, {readable(devices[device].source)} values"
    )
    ax.set(xlabel="operations a byte", ylabel="GFLOP/s", title=title, xscale="log", yscale="log")
    # Over fewer decades, matplotlib labels the minor ticks too.
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, high / 100), 1.5 * high)
    legend(ax, markerscale=0.7)
    return ax


def _draw_roofs(
    ax: Axes, device: "Device", precisions: list[str], covered: list[float], style: dict[str, Any]
) -> None:
    peaks = {name: getattr(device.flops, name) for name in precisions}
    bandwidths = [device.bandwidth, *(cache.bandwidth for cache in device.caches)]
    knees = [peak / bandwidth for peak in peaks.values() for bandwidth in bandwidths]
    ends = min(0.1, *(x / 3 for x in knees + covered)), 5 * max(knees + covered)
    intensity = np.sort([*ends, *knees])
    for (name, peak), colour in zip(peaks.items(), ("0.15", "0.55"), strict=False):
        roof = np.minimum(peak, device.bandwidth * intensity) / 1e9
        ax.plot(intensity, roof, **styled(style, color=colour, label=f"memory, {name}"))
    for i, bandwidth in enumerate(bandwidths[1:]):
        roof = np.minimum(max(peaks.values()), bandwidth * intensity) / 1e9
        ax.plot(intensity, roof, "--", color="0.7", zorder=1, label=None if i else "caches")
