"""NVIDIA's datasheet values for the SXM cards of 80 GB, without tensor cores. None is measured.

The datasheets give no latencies and no network, so those are typical values: 5 µs a kernel, and
one InfiniBand port of that generation for each card.
"""

from typing import Any

# JAX takes this share of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_SHARE_FOR_JAX = 0.75


def _card(model: str, bandwidth: float, flops: tuple[float, float], sms: int, pcie: float) -> Any:
    return {
        "platform": "gpu",
        "model": model,
        "source": "datasheet",
        "memory": _SHARE_FOR_JAX * 80e9,
        "bandwidth": bandwidth,
        "flops": dict(zip(("single", "double"), flops, strict=True)),
        "lanes": 2048 * sms,
        "launch": 5e-6,
        "transfer": {"latency": 1e-5, "bandwidth": pcie},
    }


DEVICES = {
    "A100": _card("A100", 2.039e12, (19.5e12, 9.7e12), 108, 32e9),
    "H100": _card("H100", 3.35e12, (67e12, 34e12), 132, 64e9),
}
# NVLink, and the network.
HOSTS = {
    "A100": ({"latency": 1e-5, "bandwidth": 300e9}, {"latency": 2e-5, "bandwidth": 25e9}),
    "H100": ({"latency": 1e-5, "bandwidth": 450e9}, {"latency": 2e-5, "bandwidth": 50e9}),
}
