"""Which findings are effects of which: the graph that `explains` draws, and a cause's limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..operator import Scope
from .findings import FindingDetails

Turn = tuple[int, int]
"""When a finding is judged: its position in the stream, then its rule's place in the graph."""


class Cause(Struct):
    """An open alert that may explain others, from one turn until another.

    It is kept for a while after that, for effects whose lanes are behind.
    """

    attempt: int
    alert_id: str
    incident: str
    ranks: tuple[int, ...]
    began: int
    scope: Scope | None
    opened: Turn
    closed: Turn | None = None

    def is_open_at(self, turn: Turn) -> bool:
        return self.opened <= turn and (self.closed is None or turn < self.closed)

    def can_explain(self, effect: FindingDetails) -> bool:
        """A cause that gave no scope is taken at its rule's word."""
        if self.scope is None:
            return True
        if effect.began < self.began:
            return False
        blamed = set(effect.alert.ranks)
        if blamed and blamed.issubset(self.scope.spared_ranks):
            return False
        tensors = {effect.alert.tensor, *(effect.scope.tensors if effect.scope else ())}
        return tensors.isdisjoint(self.scope.spared_tensors)


class Graph:
    """The rules that run, and which of them say that they explain which."""

    def __init__(self, explains: Mapping[str, Sequence[str]]) -> None:
        self.effects = {
            rule: [effect for effect in effects if effect in explains]
            for rule, effects in explains.items()
        }
        direct = {
            rule: [cause for cause in explains if rule in explains[cause]] for rule in explains
        }
        # A cause has fewer rules upstream than its effect has. Rules in a circle have the same
        # ones, and stay in the order in which they were given.
        in_order = sorted(explains, key=lambda rule: len(_upstream(rule, direct)))
        self._places = {rule: place for place, rule in enumerate(in_order)}
        self._causes = {rule: sorted(direct[rule], key=self.place) for rule in explains}

    def place(self, rule: str) -> int:
        """Causes come before their effects. The runner's own remarks come last."""
        return self._places.get(rule, len(self._places))

    def causes(self, rule: str) -> list[str]:
        """The rules that explain this one, the deepest cause first."""
        return self._causes.get(rule, [])


def _upstream(rule: str, causes: Mapping[str, Sequence[str]]) -> set[str]:
    """A rule, and all that explain it directly or through others."""
    found = {rule}
    unvisited = [rule]
    while unvisited:
        further = set(causes[unvisited.pop()]) - found
        found |= further
        unvisited += further
    return found
