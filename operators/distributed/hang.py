"""The `hang` rule: finds a job that has stopped making progress, and the rank that holds it up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn, parameter
from .._steps import longest_time
from ._waiting import (
    HeartbeatData,
    call_in_words,
    find_mismatch,
    line_of_call,
    own_line,
    record_heartbeat,
)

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
BUSY_CORES = 0.3
"""A process that uses more than this much of a core is at work."""
MIN_SECONDS = 3
"""The shortest pause that can be judged, since heartbeats begin only after 2 s."""
REACTION_SECONDS = 10
"""A job may train for this long after a signal, or for two steps, before it pauses to save."""
SLOWEST_STEPS_KEPT = 4
TIMEOUT_MARGIN = 0.1
"""The share of a process group's timeout by which the alert comes before it ends the job."""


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

    def in_a_debugger(self) -> list[int]:
        stacks = {rank: beat.get("stack", ()) for rank, beat in self.beats.items()}
        return sorted(rank for rank in stacks if any(map(IN_DEBUGGER.search, stacks[rank])))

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


@dataclass(kw_only=True)
class Hang(BuiltIn):
    """Finds that no rank has made progress for too long, and blames those that are not waiting.

    If all wait, it blames one that has an exception in flight, or is in another collective.
    A rank waits if it has begun a collective that has not ended, whichever line it has come to.
    The alert comes before that collective times out, however long a pause is otherwise allowed.

    Idle time is measured by each rank on its own clock, so trouble with the bus is never taken for
    a hang. The alert carries every rank's Python stack, grouped, and is resolved when a step comes.
    A job that is suspended, or waits in a debugger, does not hang. Nor does a notebook, from the
    end of a cell until it has trained again.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> beats = [
        ...     Event(kind="heartbeat", time=9, rank=rank, step=1, data={"phase": phase, "cpu": 0})
        ...     for rank, phase in enumerate(["sync", "input"])
        ... ]
        >>> tick = Event(kind="tick", time=31, data={"idle": 31})
        >>> [alert] = run_rules(Hang(), [make_step(0, world_size=2), *beats, tick])
        >>> alert.message.splitlines()[0]
        'the job hangs at step 1: rank 1 is stuck in input'
    """

    on_by_default = True
    takes_digests = True
    explains = ("rank_lost",)

    min_seconds: float = parameter(30.0, at_least=MIN_SECONDS)
    """The shortest pause that is a hang."""
    factor: float = parameter(5.0, at_least=1)
    """A hang is also at least this many times the longest normal step."""
    slow_seconds: float = parameter(540.0, at_least=MIN_SECONDS)
    """The limit in the first step, after a signal, while saving or compiling, and while all
    ranks work between steps. NCCL's default timeout is 600 s."""

    longest: list[list[float]] = field(default_factory=list, init=False)
    """The length and end time of the slowest steps. Several, as one may prove to be a suspension.
    """
    signalled_at: float = field(default=-inf, init=False)
    continued_at: float = field(default=-inf, init=False)
    debugged: bool = field(default=False, init=False)
    rested_at: int | None = field(default=None, init=False)
    """The step before which a notebook last waited between cells."""
    steps: int = field(default=0, init=False)
    next_step: int = field(default=0, init=False)
    """The first step that not all ranks have finished."""
    hung: bool = field(default=False, init=False)
    beats: dict[str, HeartbeatData] = field(default_factory=dict, init=False)
    left: list[int] = field(default_factory=list, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        training = step.mode == "train"
        if training and step.missing:
            return
        if self.hung:
            self.hung = False
            yield self.resolve(step, "hang", f"the job is moving again, at step {step.step}")
        elif self.debugged:
            self.debugged = not training
            yield self.resolve(step, "debugger", f"the job goes on, at step {step.step}")
        elif training and self.steps and step.step != self.rested_at:  # a normal step
            seconds = longest_time(step) + float(step.cost.max())
            self._keep_longest([*self.longest, [seconds, step.time]])
        if training:
            self.steps += 1
            self.next_step = step.step + 1

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "heartbeat":
            if _is_between_cells(record_heartbeat(self.beats, event)):
                self.rested_at = event.step
        elif event.kind == "exit" and event.rank is not None:
            self.left.append(event.rank)
        elif event.kind == "signal" and event.data.get("signal") == "SIGCONT":
            self.continued_at = event.time
            self._keep_longest(self.longest)
        elif event.kind == "signal":
            self.signalled_at = event.time
        elif event.kind == "tick" and not self.hung:
            idle = event.data.get("idle", 0)
            if idle >= MIN_SECONDS:
                yield from self._judge(event, idle)

    def _keep_longest(self, steps: list[list[float]]) -> None:
        """Keep the slowest steps, except one during which the job was suspended.

        SIGCONT may be reported a moment after that step.
        """
        normal = [
            [length, end] for length, end in steps if not -1 <= end - self.continued_at <= length
        ]
        self.longest = sorted(normal)[-SLOWEST_STEPS_KEPT:]

    def _longest_step(self) -> float:
        return self.longest[-1][0] if self.longest else 0.0

    def _paused_for_a_signal(self, since: float) -> bool:
        return self.signalled_at >= since - max(REACTION_SECONDS, 2 * self._longest_step())

    def _judge(self, tick: Event, idle: float) -> Iterator[Alert]:
        silent = [*tick.data.get("silent", ()), *tick.data.get("unreachable", ())]
        gone = {*silent, *self.left}
        beats = {int(rank): beat for rank, beat in self.beats.items() if int(rank) not in gone}
        ranks = Standstill(beats, silent, self.left)
        if ranks.is_shutting_down() or self.rested_at == self.next_step:
            return
        is_urgent = ranks.is_about_to_time_out(tick.time)
        if idle < max(self.min_seconds, self.factor * self._longest_step()) and not is_urgent:
            return
        if debugged := ranks.in_a_debugger():
            self.debugged = True
            message = f"the job waits for a debugger on {self.name_ranks(debugged)}"
            yield self.alert(tick, message, key="debugger", severity="info", ranks=debugged)
            return
        is_signalled = self._paused_for_a_signal(since=tick.time - idle)
        may_be_slow = not self.steps or is_signalled or ranks.may_take_long()
        if idle < self.slow_seconds and may_be_slow and not is_urgent:
            return
        self.hung = True
        yield self._report(tick, idle, ranks)

    def _report(self, tick: Event, idle: float, ranks: Standstill) -> Alert:
        blamed = ranks.blamed()
        who = self.name_ranks(blamed) if blamed else "every rank"
        heard = [rank for rank in blamed or sorted(ranks.beats) if rank in ranks.beats]
        if heard:
            beat = ranks.beats[heard[0]]
            step, phase = beat["step"], beat["phase"]
            is_odd = bool(ranks.mismatch and blamed)
            verdict, advice = _in_words(beat, ranks, heard[0] in ranks.waiting, is_odd)
        else:
            step, phase = min(beat["step"] for beat in ranks.beats.values()), None
            verdict = "has left" if blamed[0] in self.left else "has gone silent"
            advice = "Check that host and its process."
        numbers = f"no progress for {idle:.0f} s"
        if ranks.mismatch:
            numbers += f"; {ranks.mismatch.describe()}"
        elif ranks.waiting:
            numbers += f"; waiting in {ranks.describe_wait()}: {self.name_ranks(ranks.waiting)}"
        if timeouts := ranks.timeouts(tick.time):
            numbers += f"; it times out in {max(min(timeouts)[0], 0):,.0f} s"
        return self.alert(
            tick,
            f"the job hangs at step {step}: {who} {verdict}\n{numbers}\n{advice}",
            key="hang",
            severity="critical",
            step=step,
            ranks=blamed,
            phase=phase,
            evidence={"idle_seconds": idle, "stacks": ranks.stacks()},
            scope=Scope(began=self.next_step),
        )


def _is_in_a_wait(beat: HeartbeatData) -> bool:
    innermost = beat.get("stack", ())[-1:]
    return beat["phase"] == "sync" or any(map(IN_COLLECTIVE.search, innermost))


def _is_between_cells(beat: HeartbeatData) -> bool:
    stack = beat.get("stack", ())
    return any(map(IN_NOTEBOOK.search, stack)) and not any(map(IN_CELL.search, stack))


def _in_words(beat: HeartbeatData, ranks: Standstill, waits: bool, is_odd: bool) -> tuple[str, str]:
    """The verdict and the advice, for a blamed rank or else the first rank."""
    line = line_of_call(beat) if waits or is_odd else own_line(beat)
    place = f"It is at {line}." if line else "The stacks are in the alert's evidence."
    if waits and beat.get("error"):
        verdict = f"waits for the others after raising {beat['error'].splitlines()[0]}"
        return verdict, f"Call no collective in a `finally` or an `except`. {place}"
    if is_odd:
        return f"is alone in {call_in_words(beat)}", place
    verdict = f"is stuck in {beat['phase']}"
    if not waits:
        return verdict, place
    if "collective" in beat and not ranks.mismatch:
        verdict = f"waits in {call_in_words(beat)}"
    advice = "All ranks wait: look for collectives that don't match, or a broken network."
    return verdict, f"{advice} {place}"
