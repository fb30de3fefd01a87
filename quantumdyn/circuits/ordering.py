"""Which gates to take next, when only a few wires can be at hand.

A node's *cone* is the set of wires that it needs together with all that must come before it. Any
set of wires serves exactly the nodes whose cones lie within it. Pending nodes are kept as a stack,
with the next one last.
"""

from collections import Counter
from collections.abc import Callable

from .lowering import Node

_UNSERVED = -1
# How many nodes that cannot be served to look past, for each wire.
_PATIENCE = 6
# A pass of phases costs about this share of a fused gate's.
_PHASE_COST = 0.9


def _cones(
    pending: list[Node], needs: Callable[[Node], int], limit: int, wires: int, patience: int
) -> list[tuple[int, int]]:
    """For as many of the next nodes as matter, the cone of what comes before, and its own."""
    # The cone of everything on a wire, and of all up to its last target.
    everything, last_target = [0] * (wires + 1), [0] * (wires + 1)
    cones, open_wires = [], (1 << wires) - 1
    for node in reversed(pending):
        before = 0
        for wire in node.targets:
            before |= everything[wire]
        for wire in node.controls:
            before |= last_target[wire]
        cone = before if before < 0 else before | needs(node)
        if cone < 0 or cone.bit_count() > limit:
            cone, patience, open_wires = _UNSERVED, patience - 1, open_wires & ~node.target_mask
        for wire in node.targets:
            everything[wire] = last_target[wire] = cone
        for wire in node.controls:
            everything[wire] |= cone
        cones.append((before, cone))
        if not (open_wires and patience):
            break
    return cones


def _taken(pending: list[Node], wanted: list[bool]) -> list[Node]:
    window = pending[: -len(wanted) - 1 : -1]
    kept = [node for node, take in zip(window, wanted, strict=True) if not take]
    pending[len(pending) - len(wanted) :] = kept[::-1]
    return [node for node, take in zip(window, wanted, strict=True) if take]


def _worth(node: Node) -> int:
    """Gates on one wire mostly ride along with others."""
    return 8 if node.mask & (node.mask - 1) else 1


def _weights(pending: list[Node], cones: list[tuple[int, int]]) -> Counter[int]:
    weights: Counter[int] = Counter()
    for node, (_, cone) in zip(reversed(pending), cones, strict=False):
        if cone >= 0:
            weights[cone] += _worth(node)
    return weights


def stands_alone(node: Node, local: int, width: int) -> bool:
    return node.kind in ("wide", "weigh") or (node.mask & local).bit_count() > width


def _best_block(weights: Counter[int], width: int, thorough: bool) -> tuple[int, int]:
    """Wires for a fused gate, joined cone by cone for the most gain a wire, and its worth."""
    block, worth = 0, weights.pop(0, 0)
    left = dict(weights)
    while left:
        # Unless it pays to think, the block grows from the earliest gate.
        options = [cone for cone in left if thorough or cone & next(iter(left))]
        gains = [sum(w for cone, w in left.items() if not cone & ~option) for option in options]
        rates = [gain / option.bit_count() for gain, option in zip(gains, options, strict=True)]
        best = max(range(len(options)), key=lambda i: (rates[i], gains[i]))
        block, worth, room = block | options[best], worth + gains[best], Counter[int]()
        for cone, weight in left.items():
            if cone & ~block and (cone | block).bit_count() <= width:
                room[cone & ~block] += weight
        left = dict(room)
    return block, worth


def next_group(
    pending: list[Node], local: int, width: int, wires: int, *, thorough: bool
) -> tuple[int | None, list[Node]]:
    """Take nodes for one fused gate and give its wires, or for a pass of phases and give None."""

    def needs(node: Node) -> int:
        return _UNSERVED if stands_alone(node, local, width) else node.mask & local

    cones = _cones(pending, needs, width, wires, _PATIENCE * wires)
    if local.bit_count() <= width:
        return local, _taken(pending, [cone >= 0 for _, cone in cones])
    block, worth = _best_block(_weights(pending, cones), width, thorough)
    window = list(zip(reversed(pending), cones, strict=False))
    ready = [node.kind == "diagonal" and before == 0 for node, (before, _) in window]
    phases = sum(
        _worth(node) for (node, _), is_ready in zip(window, ready, strict=True) if is_ready
    )
    if phases > _PHASE_COST * max(worth, 8 * width):
        return None, _taken(pending, ready)
    return block, _taken(pending, [cone >= 0 and not cone & ~block for _, cone in cones])


def least_needed(
    pending: list[Node], needs: Callable[[Node], int], count: int, preferred: list[int]
) -> list[tuple[int, int]]:
    """Wires to do without, each the one that holds up least, with the worth then still served.

    `preferred` lists every wire, in the order that settles a tie. The next node is always served.
    """
    wires = len(preferred)
    weights = _weights(pending, _cones(pending, needs, wires - 1, wires, 8 * _PATIENCE * wires))
    options, chosen = [wire for wire in preferred if not needs(pending[-1]) >> wire & 1], []
    for _ in range(min(count, len(options))):
        wire = min(options, key=lambda w: sum(n for cone, n in weights.items() if cone >> w & 1))
        options.remove(wire)
        weights = Counter({cone: n for cone, n in weights.items() if not cone >> wire & 1})
        chosen.append((wire, weights.total()))
    return chosen


def served(
    pending: list[Node], needs: Callable[[Node], int], absent: int, wires: int
) -> list[Node]:
    """Take the nodes that can do without the `absent` wires, as a stack of their own."""

    def blocked(node: Node) -> int:
        return _UNSERVED if needs(node) & absent else 0

    cones = _cones(pending, blocked, 0, wires, 8 * _PATIENCE * wires)
    return _taken(pending, [cone >= 0 for _, cone in cones])[::-1]


def total_worth(pending: list[Node]) -> int:
    return sum(map(_worth, pending))
