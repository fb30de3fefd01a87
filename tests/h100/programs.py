"""Compile for an H100 with none present, and count what the optimised program would launch."""

import dataclasses
import functools
import re
from pathlib import Path

import jax
from jax.experimental import topologies

# These only name or pass on memory, or hand over to another computation.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
_FREE |= {"while", "conditional", "call", "async-done"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r"[\]})] ([a-z][a-z-]*)\(")
_CALLED = re.compile(
    r"(?:body|condition|to_apply|calls|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)"
)
_TURNS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclasses.dataclass
class Loop:
    """The body of a loop, or the whole program. Every branch of a conditional counts."""

    turns: int | None  # None if the host must ask the device after each
    name: str
    own_kernels: int = 0
    inner: list["Loop"] = dataclasses.field(default_factory=list)

    def kernels(self):
        """Those of one turn, in which a loop of unknown length turns once."""
        return self.own_kernels + sum((loop.turns or 1) * loop.kernels() for loop in self.inner)

    def loops(self):
        return [x for loop in self.inner for x in (loop, *loop.loops())]

    def __str__(self):
        inner = "".join(f"\n{loop}" for loop in self.inner).replace("\n", "\n  ")
        return f"{self.turns or '?'} × {self.own_kernels} kernels: {self.name}{inner}"


@functools.cache
def _sharding():
    card = (Path(__file__).parent / "h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled(f, *arguments):
    """The program as nested loops, and the bytes that it needs. Arguments may be mere shapes."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding()) for x in arguments]
    program = jax.jit(f).lower(*types).compile()
    memory = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return _parsed(program.as_text()), size


def _parsed(text):
    found = _COMPUTATION.findall(text)
    bodies = {name: body.splitlines() for _, name, body in found}

    def add(name, loop):
        for line in bodies[name]:
            operation = _OPERATION.search(line)[1]
            owner = loop
            if operation == "while":
                turns, source = _TURNS.search(line), re.search(r'op_name="(.*?)"', line)
                owner = Loop(turns and int(turns[1]), source[1][-70:] if source else "")
                loop.inner.append(owner)
            if operation in ("while", "conditional", "call"):
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                    add(called, owner)
            loop.own_kernels += operation not in _FREE
        return loop

    return add(next(name for is_entry, name, _ in found if is_entry), Loop(1, "the program"))
