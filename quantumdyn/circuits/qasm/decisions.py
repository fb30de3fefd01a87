"""Boolean functions of measured outcomes, as reduced ordered binary decision diagrams.

Each function has exactly one diagram (Bryant, IEEE Trans. Comput. C-35, 677 (1986)), so conditions
are compared as integers, and one that always holds is `TRUE`. The lowest bit of that integer
negates the rest, which makes `condition ^ 1` its opposite. The newest outcome is asked first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from .source import Unreadable

Condition: TypeAlias = int
FALSE, TRUE = 0, 1

_MOST_STEPS = 200_000  # in one statement, which is some tenths of a second


class _Node(NamedTuple):
    outcome: int
    if_zero: Condition
    if_one: Condition
    paths: tuple[int, int]  # how many lead to FALSE, and to TRUE


class Decisions:
    """The diagrams of one program. Whoever starts a statement sets `steps` to 0."""

    def __init__(self) -> None:
        self._nodes = [_Node(-1, FALSE, FALSE, (1, 0))]
        self._known: dict[tuple[int, Condition, Condition], Condition] = {}
        self._conjunctions: dict[tuple[Condition, Condition], Condition] = {}
        self._outcomes: list[Condition] = []
        self.steps = 0

    def _node(self, outcome: int, if_zero: Condition, if_one: Condition) -> Condition:
        if if_zero == if_one:
            return if_zero
        # Of a function and its opposite, only the one that is false at all zeros is stored.
        flip = if_zero & 1
        key = (outcome, if_zero ^ flip, if_one ^ flip)
        if key not in self._known:
            false, true = (
                self.path_count(key[1] ^ x) + self.path_count(key[2] ^ x) for x in (1, 0)
            )
            self._known[key] = 2 * len(self._nodes)
            self._nodes.append(_Node(*key, (false, true)))
        return self._known[key] ^ flip

    def _first(self, condition: Condition) -> int:
        return self._nodes[condition >> 1].outcome

    def _split(self, condition: Condition, outcome: int) -> tuple[Condition, Condition]:
        """What is left of it if `outcome`, which no newer one precedes, is 0, and if it is 1."""
        node, flip = self._nodes[condition >> 1], condition & 1
        if node.outcome != outcome:
            return condition, condition
        return node.if_zero ^ flip, node.if_one ^ flip

    def new_outcome(self) -> Condition:
        """That a further outcome is 1."""
        self._outcomes.append(self._node(len(self._outcomes), FALSE, TRUE))
        return self._outcomes[-1]

    def both(self, a: Condition, b: Condition) -> Condition:
        a, b = (a, b) if a < b else (b, a)
        if a in (TRUE, b):
            return b
        if a in (FALSE, b ^ 1):
            return FALSE
        if (a, b) not in self._conjunctions:
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise Unreadable(
                    "this depends on too many measured bits: its decision diagram is past the "
                    f"limit of {_MOST_STEPS:,} steps"
                )
            first = max(self._first(a), self._first(b))
            (a0, a1), (b0, b1) = self._split(a, first), self._split(b, first)
            self._conjunctions[a, b] = self._node(first, self.both(a0, b0), self.both(a1, b1))
        return self._conjunctions[a, b]

    def either(self, a: Condition, b: Condition) -> Condition:
        return self.both(a ^ 1, b ^ 1) ^ 1

    def choice(self, condition: Condition, then: Condition, otherwise: Condition) -> Condition:
        if then == otherwise:
            return then
        return self.either(self.both(condition, then), self.both(condition ^ 1, otherwise))

    def differ(self, a: Condition, b: Condition) -> Condition:
        return self.choice(a, b ^ 1, b)

    def all_of(self, conditions: Iterable[Condition]) -> Condition:
        # Oldest first, so that each single outcome only adds a node on top.
        result = TRUE
        for condition in sorted(conditions, key=self._first):
            result = self.both(result, condition)
        return result

    def any_of(self, conditions: Iterable[Condition]) -> Condition:
        return self.all_of(condition ^ 1 for condition in conditions) ^ 1

    def path_count(self, condition: Condition) -> int:
        return self._nodes[condition >> 1].paths[1 - (condition & 1)]

    def paths(self, condition: Condition) -> Iterator[dict[Condition, int]]:
        """The ways for it to hold, which exclude each other, as outcomes and their values."""
        path: list[tuple[Condition, int]] = []
        waiting = [(condition, 0, path[:])]
        while waiting:
            rest, length, step = waiting.pop()
            path[length:] = step
            if rest == TRUE:
                yield dict(path)
            elif rest != FALSE:
                first = self._first(rest)
                for value, left in enumerate(self._split(rest, first)):
                    waiting.append((left, len(path), [(self._outcomes[first], value)]))

    def parity_terms(self, condition: Condition) -> list[Condition]:
        """Conditions whose xor it is: single outcomes as far as possible, and then the rest."""
        terms = []
        while condition > TRUE:
            first = self._first(condition)
            if_zero, if_one = self._split(condition, first)
            if if_zero != if_one ^ 1 or if_zero <= TRUE:
                break
            terms.append(self._outcomes[first])
            condition = if_zero
        return [*terms, condition]
