"""Pulses as JSON files."""

import contextlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._arrays import Numbers
from .._precision import default_tol
from .bases import Basis, Fourier, Slices, Spline
from .fields import Field
from .limits import Limits
from .parameters import Fixed
from .pulse import FreeDuration, Pulse
from .response import Response

_FORMAT, _VERSION = "quantumdyn pulse", 1
_SHAPES: dict[str, Any] = {"slices": Slices, "fourier": Fourier, "spline": Spline}
_CUSTOM = "custom"
_TYPES = {"shape": (*_SHAPES, _CUSTOM), "transform": (_CUSTOM,), "response": ("measured", _CUSTOM)}


def save_pulse(pulse: Pulse, path: str | os.PathLike[str]) -> None:
    """Write a pulse as JSON: its parameters, its limits, and its samples for other programs.

    Examples:
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 10.0, bounds=(-3, 3))
        >>> qd.control.save_pulse(pulse, "gate.json")
        >>> print(np.array_equal(qd.control.load_pulse("gate.json").values, pulse.values))
        True
    """
    if not isinstance(pulse, Pulse):
        raise ValueError(f"`pulse` must be a `Pulse`, got {type(pulse).__name__}")
    duration, limits = pulse._duration, pulse._limits
    record = {
        "format": _FORMAT,
        "format_version": _VERSION,
        "duration": float(pulse.duration),
        "slices": pulse.slices,
        "free_duration": None,
        "shape": _describe(pulse.shape),
        "transform": _describe(pulse.transform),
        "response": _describe(pulse.response),
        "bounds": [pair if np.isfinite(pair[0]) else None for pair in limits.bounds],
        "moduli": limits.moduli,
        "zero_ends": limits.zero_ends,
        "highest_mode": limits.highest_mode,
        "commands": pulse.commands,
        "values": pulse.values,
    }
    if isinstance(duration, FreeDuration):
        span = dict(zip(("shortest", "longest", "initial"), duration._span.value, strict=True))
        record["free_duration"] = span | {"change": duration._change}
    try:
        text = json.dumps(
            record, default=lambda x: np.asarray(x).tolist(), allow_nan=False, indent=1
        )
    except (TypeError, ValueError):
        raise ValueError("`pulse` must hold finite real numbers, so it was not saved") from None
    # Written aside and then moved, so that a failure leaves an earlier file whole.
    with tempfile.TemporaryDirectory(dir=Path(path).absolute().parent) as folder:
        draft = Path(folder) / "pulse.json"
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)


def _describe(part: Any) -> dict[str, Any] | None:
    if part is None:
        return None
    if type(part) is Response:
        curve = dict(zip(("omegas", "magnitudes", "phases"), part._curve.value, strict=True))
        return {"type": "measured", "settle": part.settle, **curve}
    for name, kind in _SHAPES.items():
        if type(part) is kind:
            options = {"kind": part.kind} if kind is Fourier else {}
            return {"type": name, "weights": part._weights, "scale": part._scale.value, **options}
    return {"type": _CUSTOM, "arrays": jax.tree.leaves(eqx.filter(part, eqx.is_array))}


def load_pulse(path: str | os.PathLike[str], *, like: Pulse | None = None) -> Pulse:
    """Read a pulse that `save_pulse` wrote.

    A file holds no code. If the pulse has a module or a function of your own, pass a pulse built
    the same way as `like`; without one, you get its commands as `Slices`, and a warning.

    Examples:
        >>> qd.control.save_pulse(qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 10.0), "x.json")
        >>> print(qd.control.load_pulse("x.json").values[:, 0])
        [1. 2.]
    """
    if like is not None and not isinstance(like, Pulse):
        raise ValueError(f"`like` must be a `Pulse`, got {type(like).__name__}")
    try:
        record = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a pulse: its `format` is not {_FORMAT!r}")
    if (version := record.get("format_version")) != _VERSION:
        is_newer = isinstance(version, int | float) and version > _VERSION
        raise ValueError(
            f"{path} has `format_version` {version!r}, and this release reads {_VERSION}"
            + ". Upgrade quantumdyn" * is_newer
        )
    fields = Field(record)
    try:
        pulse = _rebuild(fields, like)
        _require_same(pulse.commands, fields["commands"].array(2), "commands")
        if pulse.response is not None or fields["response"].is_null:
            _require_same(pulse.values, fields["values"].array(2), "values")
        _require_same(pulse.duration, np.array(fields["duration"].number()), "duration")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid pulse: {error}") from None
    return pulse


def _require_same(rebuilt: Numbers, stored: np.ndarray, name: str) -> None:
    rebuilt = np.asarray(rebuilt)
    # The file may have been written in the other precision.
    slack = max(default_tol(), 1e-4) * np.abs(stored).max()
    if rebuilt.shape != stored.shape or not (np.abs(rebuilt - stored) <= slack).all():
        raise ValueError(
            f"its parameters do not give its `{name}`. Was it edited, or is `like` wrong?"
        )


def _rebuild(fields: Field, like: Pulse | None) -> Pulse:
    commands = fields["commands"].array(2)
    slices, controls = commands.shape
    if fields["slices"].number() != slices:
        raise fields["slices"].fault(f"{slices}, the number of rows in `commands`")
    parts: dict[str, Any] = {}
    lost = []
    for name, types in _TYPES.items():
        entry = fields[name]
        if entry.is_null and name != "shape":
            parts[name] = None
        elif (kind := entry["type"].choice(types)) == "measured":
            parts[name] = _response(entry, settle=len(fields["values"].array(2)) - slices)
        elif kind != _CUSTOM:
            parts[name] = _basis(entry, kind)
        elif like is not None:
            parts[name] = _users_own(entry, getattr(like, name))
        else:
            lost.append(name)
    duration, limits = _duration(fields), _limits(fields, slices, controls)
    if lost:
        warnings.warn(
            f"the pulse's own {' and '.join(lost)} cannot be restored without `like`, so this is "
            "its commands alone.",
            RuntimeWarning,
            stacklevel=3,
        )
        return Pulse(
            _SHAPES["slices"](commands), fields["duration"].number(), response=parts.get("response")
        )
    pulse = Pulse(duration=duration, slices=slices, **parts)
    if (found := len(pulse._limits.bounds)) != controls:
        raise ValueError(f"its `shape` has {found} controls, and its `commands` have {controls}")
    return eqx.tree_at(lambda p: p._limits, pulse, limits)


def _duration(fields: Field) -> float | FreeDuration:
    duration, free = fields["duration"].number(positive=True), fields["free_duration"]
    if free.is_null:
        return duration
    span = FreeDuration(*(free[name].number() for name in ("initial", "shortest", "longest")))
    return eqx.tree_at(lambda d: d._change, span, np.array(free["change"].number()))


def _limits(fields: Field, slices: int, controls: int) -> Limits:
    def bound(pair: Field) -> tuple[float, float]:
        if pair.is_null:
            return -np.inf, np.inf
        low, high = (end.number() for end in pair.entries("null or [low, high]", 2))
        if not low < high:
            raise pair.fault("[low, high] with low < high")
        return low, high

    def modulus(entry: Field) -> tuple[int, int, float]:
        i, q, limit = entry.entries("[control, control, limit]", 3)
        return i.integer(0, controls - 1), q.integer(0, controls - 1), limit.number(positive=True)

    pairs = fields["bounds"].entries(
        f"a list with an entry for each of {controls} controls", controls
    )
    moduli = tuple(map(modulus, fields["moduli"].entries()))
    if len({control for *pair, _ in moduli for control in pair}) != 2 * len(moduli):
        raise fields["moduli"].fault("limits on separate pairs of controls")
    zero_ends, mode = fields["zero_ends"].flag(), fields["highest_mode"]
    highest_mode = None if mode.is_null else mode.integer(int(zero_ends), slices)
    return Limits(tuple(map(bound, pairs)), moduli, zero_ends, highest_mode)


def _response(entry: Field, settle: int) -> Response:
    omegas, *others = (entry[name].array(1) for name in ("omegas", "magnitudes", "phases"))
    for name, values in zip(("magnitudes", "phases"), others, strict=True):
        if values.shape != omegas.shape:
            raise entry[name].fault(f"a number for each of the {len(omegas)} `omegas`")
    if settle < 0 or entry["settle"].number() != settle:
        raise entry["settle"].fault("the number of rows that `values` has beyond `commands`")
    response = Response(omegas, others[0], settle=settle)
    return eqx.tree_at(lambda r: r._curve, response, Fixed((omegas, *others)))


def _basis(entry: Field, kind: str) -> Basis:
    options = {"kind": entry["kind"].choice(("sine", "cosine"))} if kind == "fourier" else {}
    weights, scale = entry["weights"].array(2), entry["scale"].number(positive=True)
    return eqx.tree_at(
        lambda s: s._weights, _SHAPES[kind](weights, scale=scale, **options), weights
    )


def _users_own(entry: Field, like: Any) -> Any:
    """A module or a function like this one, with the arrays of the file."""
    arrays, rest = eqx.partition(like, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    saved = entry["arrays"].entries()
    if like is None or len(saved) != len(leaves):
        raise ValueError("`like` is not built the way that the saved pulse was")

    def restored(field: Field, leaf: Numbers) -> jax.Array:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if (array := np.array(field.value, leaf.dtype)).shape == leaf.shape:
                return jax.numpy.asarray(array)
        raise field.fault(f"numbers of the shape {leaf.shape} that `like` has")

    return eqx.combine(jax.tree.unflatten(structure, map(restored, saved, leaves)), rest)
