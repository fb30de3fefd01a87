"""How a run is to be made, as data."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._arrays import is_traced
from .._precision import Precision, get_precision, precision
from .naming import Devices, as_devices


@dataclasses.dataclass(frozen=True)
class Configuration:
    """`devices` are named as on each of `hosts` hosts. What is None is left to the run.

    A circuit is `hybrid` if its state is cut into blocks, which go by `shares` or else by speed.
    """

    devices: tuple[str, ...]
    precision: Precision
    hosts: int = 1
    hybrid: bool = False
    shares: tuple[float, ...] | None = None
    fusion: int | None = None
    chunk_size: int | None = None

    def __str__(self) -> str:
        names = self.devices
        if len(names) > 3:
            platforms = [name.partition(":")[0] for name in names]
            names = tuple(f"{platforms.count(p)} {p}" for p in dict.fromkeys(platforms))
        options = {"shares": self.shares, "fusion": self.fusion, "chunks of": self.chunk_size}
        where = " + ".join(names) + f" on each of {self.hosts} hosts" * (self.hosts > 1)
        listed = [f"{name} {x}" for name, x in options.items() if x is not None]
        return ", ".join([where + " as a hybrid" * self.hybrid, self.precision, *listed])

    def _found(self) -> Devices:
        """Host by host, in the order of `devices`."""
        processes = jax.process_count()
        if self.hosts == 1 and (processes == 1 or self._among([jax.process_index()])):
            return as_devices(self.devices)
        # A host may run one process, or one for each GPU. Launchers number those consecutively.
        each, odd = divmod(processes, self.hosts)
        found = [self._among(range(i * each, (i + 1) * each)) for i in range(self.hosts)]
        if odd or not all(found):
            raise ValueError(
                f"`plan` is for {self}, and `jax.distributed` has {processes} processes with "
                f"{jax.device_count()} devices in all. Start one process on each host that sees "
                "all its devices, or one for each device"
            )
        return tuple(device for host in found for device in host)

    def _among(self, processes: Sequence[int]) -> Devices:
        """`devices`, numbered through these processes of one host, or nothing if any is missing."""
        found = []
        for name in self.devices:
            platform, _, number = name.partition(":")
            try:
                own = [d for p in processes for d in jax.local_devices(p, backend=platform)]
            except RuntimeError:  # JAX has no such platform.
                return ()
            if not (named := own[int(number) :][:1] if number else own):
                return ()
            found += named
        return tuple(found)

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision != get_precision() and is_traced(jnp.zeros(())):
            raise ValueError(
                f"`plan` is for {self.precision} precision, which cannot be switched to under a "
                "transformation. Enter `qd.precision` outside it"
            )
        return precision(self.precision)


def as_configuration(plan: Any, **replaced: Any) -> Configuration:
    """That of a plan or a prediction. The options that it replaces must not be given too."""
    configuration = getattr(plan, "configuration", plan)
    if not isinstance(configuration, Configuration):
        raise ValueError(f"`plan` must come from `qd.performance.plan`, got {type(plan).__name__}")
    for name, given in replaced.items():
        if given is not None:
            raise ValueError(f"give `plan` or `{name}`, not both")
    return configuration
