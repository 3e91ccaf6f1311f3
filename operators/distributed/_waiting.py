"""Reads stalled ranks' heartbeats, to find which collective and which line each is waiting in."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from smdebug_stream import Event, Operator

LIBRARY = re.compile(r"site-packages|dist-packages|/lib/python3|^<")
OF_ONE_SIZE = ("all_reduce", "broadcast")
"""Collectives whose size must be equal on all ranks. In the others it may rightly differ."""
IN_THE_EXCHANGE = ("backward", "sync")
MAX_CALLS_LISTED = 3

HeartbeatData = dict[str, Any]
"""The data of a rank's latest heartbeat, with its `step` and `time`."""


def record_heartbeat(beats: dict[str, HeartbeatData], heartbeat: Event) -> HeartbeatData:
    """Store a rank's latest heartbeat. A stack is sent only on change, so keep the last."""
    stack = beats.get(str(heartbeat.rank), {}).get("stack", [])
    when = {"step": heartbeat.step, "time": heartbeat.time}
    beat = beats[str(heartbeat.rank)] = {"stack": stack, **heartbeat.data, **when}
    return beat


def own_line(beat: HeartbeatData) -> str:
    """The innermost stack line in the user's script, or else the innermost of all."""
    stack = beat.get("stack", [])
    own = [line for line in stack if not LIBRARY.search(line)] or stack
    return own[-1] if own else ""


def line_of_call(beat: HeartbeatData) -> str:
    """Where the script called the pending collective. Under NCCL it has since gone further."""
    return beat.get("collective", {}).get("line") or own_line(beat)


class Mismatch(NamedTuple):
    """Ranks that have called different collectives at the same sequence number of one group."""

    odd: list[int]
    """The ranks whose call is the unusual one. Empty if that can't be decided."""
    calls: list[tuple[list[int], HeartbeatData]]
    """The ranks of each different call, with the first one's beat. The odd ones come first."""

    def describe(self) -> str:
        parts = [
            f"{Operator.name_ranks(ranks)} in {call_in_words(beat)}"
            for ranks, beat in self.calls[:MAX_CALLS_LISTED]
        ]
        collective = self.calls[0][1]["collective"]
        where = f"as collective {collective['number']} of group {collective['group']}"
        return f"{where}: {'; '.join(parts)}"


def call_in_words(beat: HeartbeatData) -> str:
    kind, size = beat["collective"]["kind"], beat["collective"]["size"]
    text = f"{kind} of {size:,} value{'s' * (size != 1)}" if size else kind
    return f"the gradients' {text}" if all(_signs_of_the_exchange(beat)) else text


def _signs_of_the_exchange(beat: HeartbeatData) -> tuple[bool, bool]:
    return beat["phase"] in IN_THE_EXCHANGE, not beat["collective"].get("line")


def find_mismatch(beats: Mapping[int, HeartbeatData]) -> Mismatch | None:
    by_place: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, beat in sorted(beats.items()):
        if collective := beat.get("collective"):
            kind = collective["kind"]
            call = kind, collective["size"] if kind in OF_ONE_SIZE else None
            by_place[collective["group"], collective["number"]][call].append(rank)
    by_call = next((list(calls.values()) for calls in by_place.values() if len(calls) > 1), None)
    if by_call is None:
        return None

    def usualness(ranks: list[int]) -> tuple[int, tuple[bool, bool]]:
        return len(ranks), _signs_of_the_exchange(beats[ranks[0]])

    by_call.sort(key=usualness)
    odd = [rank for ranks in by_call if usualness(ranks) < usualness(by_call[-1]) for rank in ranks]
    return Mismatch(sorted(odd), [(ranks, beats[ranks[0]]) for ranks in by_call])
