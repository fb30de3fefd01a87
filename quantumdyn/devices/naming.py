"""Devices by name."""

import re
from collections.abc import Iterable
from typing import Any

import jax

Devices = tuple[Any, ...]


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices()[0] if chosen is None else as_device(chosen)


def as_device(device: Any) -> Any:
    """A device from itself, from a name like `"cpu"` or `"gpu:1"`, or from None."""
    if device is None:
        return default_device()
    return device if isinstance(device, jax.Device) else _named(device)[0]


def as_devices(devices: Any) -> Devices:
    """From a device, a name, a list of those, a mesh, or `"all"`, which takes in every host's.

    A name with no number stands for all this host's devices of its kind. None stands for those of
    JAX's default kind, or inside `jax.default_device` for that one.
    """
    if devices is None:
        return (default_device(),) if jax.default_device.value else tuple(jax.local_devices())
    if isinstance(devices, jax.sharding.Mesh):
        return tuple(devices.devices.flat)
    if isinstance(devices, str) and devices == "all":
        return tuple(jax.devices())
    listed = (
        devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    )
    found = tuple(d for x in listed for d in ([x] if isinstance(x, jax.Device) else _named(x)))
    if not found or len(set(found)) < len(found):
        raise ValueError(f"`devices` must list at least one device, each once, got {devices!r}")
    return found


def _named(name: Any) -> list[Any]:
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.lower()) if isinstance(name, str) else None
    try:
        found = jax.local_devices(backend=match[1]) if match else []
    except RuntimeError:
        found = []
    if match and match[2]:
        found = found[int(match[2]) :][:1]
    if not found:
        present = dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])
        raise ValueError(
            f"there is no device {name!r}. There are: {', '.join(map(name_of, present))}"
        )
    return found


def are_local(devices: Devices) -> bool:
    return all(device.process_index == jax.process_index() for device in devices)


def name_of(device: Any) -> str:
    siblings = jax.local_devices(device.process_index, backend=device.platform)
    name = f"{device.platform}:{siblings.index(device)}"
    return name if are_local((device,)) else f"{name} of process {device.process_index}"


def describe(device: Any) -> str:
    kind = device.device_kind
    return name_of(device) if kind == device.platform else f"{name_of(device)} ({kind})"
