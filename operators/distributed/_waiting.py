"""Reads stalled ranks' heartbeats, to find which collective and which line each is waiting in."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from smdebug_stream import Event, Operator

LIBRARY = re.compile(r"site-packages|dist-packages|/lib/python3|^<")
OF_ONE_SIZE = ("all_reduce", "broadcast")
"""Collectives whose size must be equal on all ranks. In the others it may rightly differ."""
IN_THE_EXCHANGE = ("backward", "sync")
MAX_CALLS_LISTED = 3
PHASES_IN_ORDER = ("input", "forward", "backward", "sync", "optimizer")
IN_COLLECTIVE = re.compile(
    r"torch/distributed/(?!checkpoint)|torch/nn/parallel/|horovod/|smdistributed/"
)
SLOW_BY_NATURE = re.compile(
    r"torch/(serialization|distributed/checkpoint|_dynamo/convert_frame|_inductor)|safetensors"
    r"| in \w*(save|upload|push_to_hub|write_checkpoint|load_checkpoint)\w*$"
)
IN_DEBUGGER = re.compile(
    r"(db|debugger)\w*\.py:\d+ in _?interaction$"  # pdb and debuggers like it
    r"|/(code|interactiveshell)\.py:\d+ in interact$"  # a Python or IPython prompt
    r"|pydevd.* in _?do_wait_suspend$"  # VS Code and PyCharm
)
IN_NOTEBOOK = re.compile(r"ipykernel/kernelapp\.py:\d+ in start$")
IN_CELL = re.compile(r"/interactiveshell\.py:\d+ in run_code$")
IN_RAY = re.compile(r"/ray/(train|air|tune|data|_private)/")
BUSY_CORES = 0.3
"""A process that uses more than this much of a core is at work."""
MIN_SECONDS = 3
"""The shortest pause that can be judged, since heartbeats begin only after 2 s."""
TIMEOUT_MARGIN = 0.1
"""The share of a process group's timeout by which the alert comes before it ends the job."""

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


@dataclass
class Standstill:
    """A snapshot of a stalled job: which ranks wait in a collective, are stuck, silent or gone."""

    beats: dict[int, HeartbeatData]
    """The latest heartbeats of the ranks that still send them."""
    silent: list[int]
    left: list[int]

    def __post_init__(self) -> None:
        self.pending = {
            rank: beat["collective"] for rank, beat in self.beats.items() if "collective" in beat
        }
        self.waiting = {rank for rank, beat in self.beats.items() if _is_in_a_wait(beat)}
        if not self._has_device_behind():
            self.waiting |= self.pending.keys()
        self.stuck = {rank: beat for rank, beat in self.beats.items() if rank not in self.waiting}
        self.failing = sorted(rank for rank in self.waiting if self.beats[rank].get("error"))
        """The ranks that wait with an exception in flight, as at a barrier in a `finally`."""
        self.mismatch = find_mismatch(self.beats)

    def _has_device_behind(self) -> bool:
        """Whether every rank has queued the same collective, but only some GPUs have reached it."""
        calls = {(call["group"], call["number"]) for call in self.pending.values()}
        is_queued_by_all = len(self.pending) == len(self.beats) and len(calls) == 1
        return is_queued_by_all and any(beat["phase"] == "sync" for beat in self.beats.values())

    def timeouts(self, now: float) -> list[tuple[float, float]]:
        """For each pending collective, the seconds until it times out, and its whole timeout."""
        found = []
        for rank, call in self.pending.items():
            beat = self.beats[rank]
            if call.get("timeout"):
                idle = beat["idle"] + now - beat["time"]
                found.append((call["deadline"] - idle, call["timeout"]))
        return found

    def is_about_to_time_out(self, now: float) -> bool:
        return any(
            left <= max(TIMEOUT_MARGIN * timeout, MIN_SECONDS)
            for left, timeout in self.timeouts(now)
        )

    def describe_wait(self) -> str:
        call = self.pending.get(min(self.waiting), {})
        return f"{call['kind']} at {call['line']}" if call.get("line") else "the exchange"

    def is_shutting_down(self) -> bool:
        """Whether training is over, and no remaining rank waits for another."""
        return not self.beats or bool(self.left and not self.waiting)

    def has_no_task(self) -> bool:
        """Whether all are Ray actors that wait for their driver, as while another role works."""
        return not self.silent and all(beat.get("between_tasks") for beat in self.beats.values())

    def in_a_debugger(self) -> list[int]:
        stacks = {rank: beat.get("stack", ()) for rank, beat in self.beats.items()}
        return sorted(rank for rank in stacks if any(map(IN_DEBUGGER.search, stacks[rank])))

    def is_busy(self, rank: int) -> bool:
        return bool(self.beats[rank]["cpu"] > BUSY_CORES)

    def is_the_scripts_doing(self) -> bool:
        """Whether the script's own collectives explain it, so that it would happen again."""
        has_left_early = self.left and self.waiting and not self.stuck and not self.silent
        return bool(self.failing or self.mismatch or has_left_early)

    def may_take_long(self) -> bool:
        """A rank is saving or compiling, or all are busy between two steps."""
        beats = [beat for beat in self.beats.values() if not _is_in_a_wait(beat)]
        if any(SLOW_BY_NATURE.search(line) for beat in beats for line in beat.get("stack", ())):
            return True
        all_busy = all(beat["cpu"] > BUSY_CORES and beat["phase"] == "input" for beat in beats)
        return all_busy and not self.waiting

    def blamed(self) -> list[int]:
        if self.failing:
            return self.failing
        if self.mismatch:
            return self.mismatch.odd
        if self.waiting:
            return sorted([*self.stuck, *self.silent] or self.left)
        if self.silent:
            return sorted(self.silent)
        places = {
            rank: (beat["step"], PHASES_IN_ORDER.index(beat["phase"]))
            for rank, beat in self.stuck.items()
            if not beat.get("between_tasks")
        }
        hindmost = min(places.values())
        behind = sorted(rank for rank, place in places.items() if place == hindmost)
        all_alike = len(behind) == len(self.beats) and len(behind) > 1
        return [] if all_alike else behind

    def stacks(self) -> list[dict[str, Any]]:
        """Each stack once, with the ranks that have it."""
        ranks = defaultdict(list)
        for rank, beat in sorted(self.beats.items()):
            ranks[tuple(beat.get("stack", ()))].append(rank)
        return [{"ranks": ranks[stack], "stack": stack} for stack in ranks]


def _is_in_a_wait(beat: HeartbeatData) -> bool:
    innermost = beat.get("stack", ())[-1:]
    return beat["phase"] == "sync" or any(map(IN_COLLECTIVE.search, innermost))


def is_between_cells(stack: list[str]) -> bool:
    return any(map(IN_NOTEBOOK.search, stack)) and not any(map(IN_CELL.search, stack))


def is_left_to_wait(stack: list[str]) -> bool:
    """Whether a process may rightly idle for ever: for a person, or for other Ray tasks."""
    return any(each.search(line) for each in (IN_DEBUGGER, IN_NOTEBOOK, IN_RAY) for line in stack)
