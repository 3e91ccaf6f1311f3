"""The `rank_lost` rule: finds the rank whose crash brought the job down."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from operator import itemgetter
from typing import Any

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn

LOST_A_PEER = re.compile(
    r"Dist(Backend|Network|Store)?Error|HorovodInternalError|Horovod has been shut down|NCCL|gloo"
    r"|Connection (closed|reset)|Broken pipe"
)
NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d.,]*")
SETTLE_TICKS = 3
"""Exits that come within this many seconds of the first are weighed together."""
SIGNAL_SECONDS = 1
"""A signal may end a rank this long before we hear of the signal."""
CARRIED_ON_STEPS = 10
"""A job that trains this many steps, from SIGNAL_SECONDS after a signal, has survived it."""
LEAVING_SECONDS = 600
"""How long after a signal a job may still be saving a checkpoint before it exits."""
MAX_SIGNALS = 100
MAX_EXITS_LISTED = 20
MAX_ERROR_LENGTH = 300

Exit = dict[str, Any]
"""An `exit` event's data, with its `rank`, `time` and `step`."""
by_time = itemgetter("time")


@dataclass(kw_only=True)
class RankLost(BuiltIn):
    """Finds a rank whose process ended with an exception, or was killed.

    The first to go is the cause. Ranks that then lose their peer, or that the launcher ends, are
    not. A rank that is only unreachable is not lost, nor is one that the user or an alert stopped.
    A signal to the job excuses what follows it, unless training goes on and a rank then dies.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> crash = {"how": "exception", "error": "KeyError: 'label'"}
        >>> exit = Event(kind="exit", time=9, rank=1, step=40, data=crash)
        >>> [alert] = run_rules(RankLost(), [exit])
        >>> alert.message.splitlines()[0]
        "at step 40, rank 1 ended with KeyError: 'label'"
    """

    on_by_default = True
    takes_digests = True
    explains = ("hang",)

    exits: list[Exit] = field(default_factory=list, init=False)
    world: int = field(default=0, init=False)
    next_step: int = field(default=0, init=False)
    reached: dict[str, int] = field(default_factory=dict, init=False)
    """For each rank that is missing from the latest steps, the first step that it missed."""
    excused_from: float = field(default=inf, init=False)
    """Exits from this time on were asked for."""
    signal_times: list[float] = field(default_factory=list, init=False)
    step_times: list[float] = field(default_factory=list, init=False)
    """The end times of the last CARRIED_ON_STEPS steps."""
    trained_from: dict[str, float] = field(default_factory=dict, init=False)
    """For each rank that has ended, when the first of its last CARRIED_ON_STEPS ended."""
    ticks: int = field(default=0, init=False)
    """Ticks since the first fault."""
    told: bool = field(default=False, init=False)

    def on_step(self, step: Step) -> None:
        self.world = step.world_size
        if step.mode == "train":
            missing = map(str, step.missing)
            self.reached = {rank: self.reached.get(rank, step.step) for rank in missing}
            self.next_step = step.step + 1
            self.step_times = [*self.step_times, step.time][-CARRIED_ON_STEPS:]

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "join":
            self.world = event.data.get("world", self.world)
        elif event.kind == "exit":
            place = {"rank": event.rank, "time": event.time, "step": event.step}
            self.exits.append({"how": "vanished", **event.data, **place})
            if len(self.step_times) == CARRIED_ON_STEPS:
                self.trained_from[str(event.rank)] = self.step_times[0]
            if event.data.get("how") in ("interrupted", "stopped"):
                self._excuse_from(event.time - SIGNAL_SECONDS)
        elif event.kind == "signal" and event.data.get("signal") != "SIGCONT":
            self.signal_times = [*self.signal_times, event.time][-MAX_SIGNALS:]
        elif event.kind == "stop":
            self._excuse_from(event.time - SIGNAL_SECONDS)
        elif event.kind == "job" and event.data["status"] == 0:
            self._excuse_from(event.time - SETTLE_TICKS)  # the job has ended them itself
        elif event.kind == "tick" and self._faults():
            self.ticks += 1
            if self.ticks >= SETTLE_TICKS:
                yield from self.on_end(event)

    def on_end(self, event: Event) -> Iterator[Alert]:
        faults = self._faults()
        if faults and not self.told:
            self.told = True
            yield self._report(event, faults)

    def _excuse_from(self, time: float) -> None:
        self.excused_from = min(time, self.excused_from)

    def _faults(self) -> list[Exit]:
        """The abnormal exits that no signal or stop request explains, the earliest first."""
        ends = [exit for exit in self.exits if exit["how"] in ("exception", "vanished")]
        faults = []
        for exit in sorted(ends, key=by_time):
            if exit["time"] >= self.excused_from or self._follows_a_signal(exit):
                break  # and the later ones follow this one
            faults.append(exit)
        return faults

    def _follows_a_signal(self, exit: Exit) -> bool:
        earliest = exit["time"] - LEAVING_SECONDS
        if not self._is_on_purpose(exit):
            trained_from = self.trained_from.get(str(exit["rank"]), -inf)
            earliest = max(earliest, trained_from - SIGNAL_SECONDS)
        return any(earliest <= time <= exit["time"] + SIGNAL_SECONDS for time in self.signal_times)

    def _is_on_purpose(self, exit: Exit) -> bool:
        """Whether the rank chose to leave, or went down since another had."""
        error = exit.get("error", "")
        may_be_a_victim = exit["how"] == "vanished" or LOST_A_PEER.search(error)
        return error.startswith("SystemExit") or bool(may_be_a_victim and self._left_before(exit))

    def _left_before(self, fault: Exit) -> list[Exit]:
        finished = [exit for exit in self.exits if exit["how"] == "finished"]
        return [exit for exit in finished if exit["time"] <= fault["time"]]

    def _causes(self, faults: list[Exit]) -> list[Exit]:
        """The exits that no other explains, the earliest first."""
        causes = [fault for fault in faults if not LOST_A_PEER.search(fault.get("error", ""))]
        if causes and causes[0] is faults[0]:
            return causes
        # The first to fail had lost a peer, which may have finished before it.
        too_early = self._left_before(faults[0])
        return [min(too_early, key=by_time)] if too_early else causes

    def _report(self, event: Event, faults: list[Exit]) -> Alert:
        causes = self._causes(faults)
        first = (causes or faults)[0]
        if "error" in first:
            blamed = [
                exit["rank"] for exit in causes if _error_signature(exit) == _error_signature(first)
            ]
        else:
            blamed = [first["rank"]]
        first_missed = self.reached.get(str(first["rank"]), self.next_step)
        step = first_missed if first["step"] is None else first["step"]

        named = blamed or [first["rank"]]
        verdict, advice = _in_words(first)
        others = "no other rank has gone down so far"
        who = self.name_ranks(named)
        if len(named) == self.world > 1:
            who, others = f"all {self.world} ranks", "all failed alike, so no one rank is the cause"
        if victims := {fault["rank"] for fault in faults} - set(named):
            others = f"{self.name_ranks(sorted(victims))} went down afterwards"
        return self.alert(
            event,
            f"at step {step}, {who} {verdict}\n{others}\n{advice}",
            key="lost",
            severity="critical",
            step=step,
            ranks=blamed,
            phase=first.get("phase"),
            evidence={"exits": sorted(self.exits, key=by_time)[:MAX_EXITS_LISTED]},
            scope=Scope(began=min(step, first_missed)),
        )


def _error_signature(exit: Exit) -> tuple[str, list[str]]:
    """An exit's error and where it was raised, without numbers, which may differ by rank."""
    return NUMBER.sub("", exit.get("error", "").partition("\n")[0]), exit.get("stack", [])[-1:]


def _in_words(exit: Exit) -> tuple[str, str]:
    """What happened, and what to try."""
    if exit["how"] == "vanished":
        return (
            "was killed",
            "Look for the out-of-memory killer (dmesg), a crash in native code, or preemption.",
        )
    if exit["how"] == "finished":
        return "left while the others still needed it", "Check that all ranks get as many batches."
    verdict = f"ended with {exit['error'].splitlines()[0][:MAX_ERROR_LENGTH]}"
    if exit.get("stack"):
        return verdict, f"It was raised at {exit['stack'][-1]}."
    return verdict, "See the job's own output."
