"""What the heartbeats of ranks that stand still say of their collectives, and of their code."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from smdebug_stream import Event, Operator

LIBRARY = re.compile(r"site-packages|dist-packages|/lib/python3|^<")
OF_ONE_SIZE = ("all_reduce", "broadcast")
"""In the others, ranks may rightly put in different amounts."""
IN_THE_EXCHANGE = ("backward", "sync")
MAX_CALLS_LISTED = 3

Beat = dict[str, Any]
"""The data of a rank's latest heartbeat, with its `step` and `time`."""


def hear(beats: dict[str, Beat], heartbeat: Event) -> Beat:
    """A stack is sent only when it changes, so the last one is kept."""
    stack = beats.get(str(heartbeat.rank), {}).get("stack", [])
    when = {"step": heartbeat.step, "time": heartbeat.time}
    beat = beats[str(heartbeat.rank)] = {"stack": stack, **heartbeat.data, **when}
    return beat


def own_line(beat: Beat) -> str:
    """The innermost that is the script's, or else the innermost."""
    stack = beat.get("stack", [])
    own = [line for line in stack if not LIBRARY.search(line)] or stack
    return own[-1] if own else ""


def line_of_call(beat: Beat) -> str:
    """Where the script called the pending collective. Under NCCL it has since gone further."""
    return beat.get("collective", {}).get("line") or own_line(beat)


class Mismatch(NamedTuple):
    """Ranks that have begun different things as the same collective of one group."""

    odd: list[int]
    """Empty if neither side can be called the odd one."""
    calls: list[tuple[list[int], Beat]]
    """The ranks of each different call, with the first one's beat. The odd ones come first."""

    def describe(self) -> str:
        parts = [
            f"{Operator.name_ranks(ranks)} in {call_in_words(beat)}"
            for ranks, beat in self.calls[:MAX_CALLS_LISTED]
        ]
        collective = self.calls[0][1]["collective"]
        where = f"as collective {collective['number']} of group {collective['group']}"
        return f"{where}: {'; '.join(parts)}"


def call_in_words(beat: Beat) -> str:
    kind, size = beat["collective"]["kind"], beat["collective"]["size"]
    text = f"{kind} of {size:,} value{'s' * (size != 1)}" if size else kind
    return f"the gradients' {text}" if all(_signs_of_the_exchange(beat)) else text


def _signs_of_the_exchange(beat: Beat) -> tuple[bool, bool]:
    return beat["phase"] in IN_THE_EXCHANGE, not beat["collective"].get("line")


def find_mismatch(beats: Mapping[int, Beat]) -> Mismatch | None:
    by_place: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, beat in sorted(beats.items()):
        if collective := beat.get("collective"):
            kind = collective["kind"]
            call = kind, collective["size"] if kind in OF_ONE_SIZE else None
            by_place[collective["group"], collective["number"]][call].append(rank)
    sides = next((list(calls.values()) for calls in by_place.values() if len(calls) > 1), None)
    if sides is None:
        return None

    def usualness(ranks: list[int]) -> tuple[int, tuple[bool, bool]]:
        return len(ranks), _signs_of_the_exchange(beats[ranks[0]])

    sides.sort(key=usualness)
    odd = [rank for ranks in sides if usualness(ranks) < usualness(sides[-1]) for rank in ranks]
    return Mismatch(sorted(odd), [(ranks, beats[ranks[0]]) for ranks in sides])
