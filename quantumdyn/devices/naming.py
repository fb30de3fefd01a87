"""Devices by name."""

import re
from typing import Any

import jax


def as_device(device: Any) -> Any:
    """A device of this process from itself, a name like `"cpu"` or `"gpu:1"`, or None."""
    if device is None:
        device = jax.default_device.value or jax.local_devices()[0]
    if isinstance(device, jax.Device):
        return device
    match = (
        re.fullmatch(r"([a-z]+)(?::(\d+))?", device.lower()) if isinstance(device, str) else None
    )
    try:
        found = jax.local_devices(backend=match[1]) if match else []
    except RuntimeError:
        found = []
    if not match or int(match[2] or 0) >= len(found):
        present = dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])
        raise ValueError(
            f"there is no device {device!r}. There are: {', '.join(map(name_of, present))}"
        )
    return found[int(match[2] or 0)]


def name_of(device: Any) -> str:
    local = jax.local_devices(device.process_index, backend=device.platform)
    return f"{device.platform}:{local.index(device)}"


def describe(device: Any) -> str:
    kind = device.device_kind
    return name_of(device) if kind == device.platform else f"{name_of(device)} ({kind})"
