"""Pulses as JSON files."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._precision import default_tol
from .bases import Fourier, Slices, Spline
from .limits import Limits
from .parameters import Fixed
from .pulse import FreeDuration, Pulse
from .response import Response

_FORMAT, _VERSION = "quantumdyn pulse", 1
_SHAPES: dict[str, Any] = {"slices": Slices, "fourier": Fourier, "spline": Spline}
_CUSTOM = "custom"


def save_pulse(pulse: Pulse, path: str | os.PathLike[str]) -> None:
    """Write a pulse as JSON: its parameters, its limits, and its samples for other programs."""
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
    """
    try:
        record = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a pulse: its `format` is not {_FORMAT!r}")
    if record.get("format_version") != _VERSION:
        raise ValueError(
            f"{path} has `format_version` {record.get('format_version')!r}, and this release reads "
            f"{_VERSION}. Upgrade quantumdyn"
        )
    try:
        pulse = _rebuild(record, like)
        _require_same(pulse.commands, record["commands"], "commands")
        if pulse.response is not None or record["response"] is None:
            _require_same(pulse.values, record["values"], "values")
        _require_same(pulse.duration, record["duration"], "duration")
    except KeyError as error:
        raise ValueError(f"{path} lacks the field, or has the unknown type, {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid pulse: {error}") from None
    return pulse


def _require_same(rebuilt: Any, stored: Any, name: str) -> None:
    rebuilt, stored = np.asarray(rebuilt), np.array(stored, float)
    # The file may have been written in the other precision.
    slack = max(default_tol(), 1e-4) * np.abs(stored).max()
    if rebuilt.shape != stored.shape or not (np.abs(rebuilt - stored) <= slack).all():
        raise ValueError(
            f"its parameters do not give its `{name}`. Was it edited, or is `like` wrong?"
        )


def _rebuild(record: dict[str, Any], like: Pulse | None) -> Pulse:
    names = ("shape", "transform", "response")
    lost = [n for n in names if like is None and record[n] and record[n]["type"] == _CUSTOM]
    parts: dict[str, Any] = {
        n: None if n in lost else _part(record[n], getattr(like, n, None)) for n in names
    }
    if lost:
        warnings.warn(
            f"the pulse's own {' and '.join(lost)} cannot be restored without `like`, so this is "
            "its commands alone.",
            RuntimeWarning,
            stacklevel=3,
        )
        shape = _SHAPES["slices"](record["commands"])
        return Pulse(shape, record["duration"], response=parts["response"])

    duration = record["duration"]
    if (free := record["free_duration"]) is not None:
        duration = FreeDuration(free["initial"], free["shortest"], free["longest"])
        duration = eqx.tree_at(lambda d: d._change, duration, np.array(free["change"], float))
    pulse = Pulse(duration=duration, slices=record["slices"], **parts)
    limits = Limits(
        tuple((-np.inf, np.inf) if pair is None else (*pair,) for pair in record["bounds"]),
        tuple((*entry,) for entry in record["moduli"]),
        record["zero_ends"],
        record["highest_mode"],
    )
    return eqx.tree_at(lambda p: p._limits, pulse, limits)


def _part(entry: dict[str, Any] | None, like: Any) -> Any:
    if entry is None:
        return None
    if entry["type"] == "measured":
        curve = tuple(np.array(entry[name], float) for name in ("omegas", "magnitudes", "phases"))
        response = Response(*curve[:2], settle=entry["settle"])
        return eqx.tree_at(lambda r: r._curve, response, Fixed(curve))
    if entry["type"] != _CUSTOM:
        options = {"kind": entry["kind"]} if entry["type"] == "fourier" else {}
        shape = _SHAPES[entry["type"]](entry["weights"], scale=entry["scale"], **options)
        return eqx.tree_at(lambda s: s._weights, shape, np.array(entry["weights"], float))
    arrays, rest = eqx.partition(like, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    if like is None or [np.shape(x) for x in entry["arrays"]] != [x.shape for x in leaves]:
        raise ValueError("`like` is not built the way that the saved pulse was")
    stored = [np.array(x, leaf.dtype) for x, leaf in zip(entry["arrays"], leaves, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, map(jax.numpy.asarray, stored)), rest)
