"""The `hang` rule: finds a job that has stopped making progress, and the rank that holds it up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn, parameter
from .._steps import longest_time
from ._startup import StalledStart, StartupData
from ._waiting import (
    MIN_SECONDS,
    HeartbeatData,
    Standstill,
    call_in_words,
    is_between_cells,
    line_of_call,
    own_line,
    record_heartbeat,
)

REACTION_SECONDS = 10
"""A job may train for this long after a signal, or for two steps, before it pauses to save."""
SLOWEST_STEPS_KEPT = 4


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

    A rank joins the run at its first forward pass. Before that its host reports it, and it hangs
    only if it uses no CPU and does no I/O. Ranks whose whole host has gone silent are blamed first.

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
    first_step_seconds: float = field(default=0.0, init=False)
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
    died: list[int] = field(default_factory=list, init=False)
    """Those that have left in any other way than by finishing."""
    world: int = field(default=0, init=False)
    joined: int = field(default=0, init=False)
    """How many ranks have."""
    has_trained: bool = field(default=False, init=False)
    starting: dict[str, StartupData] = field(default_factory=dict, init=False)
    """By host and pid, the processes that have not joined."""
    silent_hosts: dict[str, list[int]] = field(default_factory=dict, init=False)
    """Each with its ranks."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        training = step.mode == "train"
        self.has_trained |= training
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
        if training and not self.steps:
            self.first_step_seconds = longest_time(step)
        if training:
            self.steps += 1
            self.next_step = step.step + 1

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "heartbeat":
            if is_between_cells(record_heartbeat(self.beats, event)["stack"]):
                self.rested_at = event.step
        elif event.kind == "exit" and event.rank is not None:
            self.left.append(event.rank)
            if event.data.get("how") != "finished":
                self.died.append(event.rank)
        elif event.kind in ("join", "startup"):
            self._note_process(event)
        elif event.kind == "host":
            self.silent_hosts[event.data["host"]] = event.data["ranks"]
            if not event.data["silent"]:
                del self.silent_hosts[event.data["host"]]
        elif event.kind == "signal" and event.data.get("signal") == "SIGCONT":
            self.continued_at = event.time
            self._keep_longest(self.longest)
        elif event.kind == "signal":
            self.signalled_at = event.time
        elif event.kind == "tick" and not self.hung:
            idle = event.data.get("idle", 0)
            if self._is_starting(event):
                yield from self._judge_the_start(event)
            elif idle >= MIN_SECONDS:
                yield from self._judge(event, idle)

    def _note_process(self, event: Event) -> None:
        data = event.data
        process = f"{data.get('host')} {data.get('pid')}"
        if event.kind == "join":
            self.world, self.joined = data.get("world", 0), self.joined + 1
        if event.kind == "join" or data.get("gone") in ("joined", "was no rank"):
            self.starting.pop(process, None)
        else:
            self.starting[process] = {**data, "rank": event.rank, "time": event.time}

    def _is_starting(self, tick: Event) -> bool:
        """Whether the ranks of the job's first launch, or of a new one, have not all joined."""
        if "idle" not in tick.data:  # no rank that has joined is running
            return bool(self.starting)
        is_silent = "silent" in tick.data or "unreachable" in tick.data
        return not self.has_trained and self.joined < self.world and not is_silent

    def _judge_the_start(self, tick: Event) -> Iterator[Alert]:
        joined = self._standstill(tick)
        if "idle" not in tick.data:
            joined = Standstill({}, [], [])
        elif tick.data["idle"] < MIN_SECONDS:
            return
        world = self.world if joined.beats else 0
        start = StalledStart(self.starting.values(), joined, world, self.silent_hosts, tick.time)
        if not start.hangs(self.slow_seconds):
            return
        self.hung = True
        verdict, numbers, advice = start.in_words()
        if start.silent_hosts:
            verdict, advice = self._of_silent_hosts(start.silent_hosts, start.blamed)
        yield self.alert(
            tick,
            f"the job hangs before its first step: {verdict}\n{numbers}\n{advice}",
            key="hang",
            severity="critical",
            step=self.next_step,
            ranks=start.blamed,
            phase="input" if start.stuck else None,
            evidence={"cause": start.cause, "stacks": start.stacks()},
            scope=Scope(began=self.next_step),
        )

    def _of_silent_hosts(self, hosts: list[str], ranks: list[int]) -> tuple[str, str]:
        """The verdict and the advice."""
        return (
            f"{self.name_hosts(hosts)} went silent, with {self.name_ranks(ranks)}",
            "Nothing there answers, so it has died or been cut off. Check it and its network.",
        )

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

    def _standstill(self, tick: Event) -> Standstill:
        silent = [*tick.data.get("silent", ()), *tick.data.get("unreachable", ())]
        gone = {*silent, *self.left}
        beats = {int(rank): beat for rank, beat in self.beats.items() if int(rank) not in gone}
        return Standstill(beats, silent, self.left)

    def _judge(self, tick: Event, idle: float) -> Iterator[Alert]:
        ranks = self._standstill(tick)
        if ranks.is_shutting_down() or self.rested_at == self.next_step:
            return
        if ranks.has_no_task():
            yield from self._judge_the_driver(tick)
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

    def _judge_the_driver(self, tick: Event) -> Iterator[Alert]:
        """A generator may work for long unseen, so this is only a warning."""
        waited = tick.data.get("without_tasks", 0)
        longest = max(self.first_step_seconds, self._longest_step())
        if waited < max(self.slow_seconds, self.factor * longest):
            return
        self.hung = True
        yield self.alert(
            tick,
            f"the job hangs at step {self.next_step}: no actor that trains has a task\n"
            f"none has had one for {waited:.0f} s, and the longest step took {longest:.0f} s\n"
            "See what the driver waits for, such as a generator or a grader.",
            key="hang",
            step=self.next_step,
            evidence={"cause": "driver", "idle_seconds": waited},
            scope=Scope(began=self.next_step),
        )

    def _report(self, tick: Event, idle: float, ranks: Standstill) -> Alert:
        blamed = ranks.blamed()
        who = self.name_ranks(blamed) if blamed else "every rank"
        heard = [rank for rank in blamed or sorted(ranks.beats) if rank in ranks.beats]
        is_the_scripts = ranks.is_the_scripts_doing() and not self.died
        evidence = {"cause": "collectives" if is_the_scripts else "stuck", "idle_seconds": idle}
        silent = set(ranks.silent)
        lost = {host: own for host, own in self.silent_hosts.items() if silent.intersection(own)}
        if lost:
            blamed = sorted(rank for own in lost.values() for rank in own)
            step, phase = min(beat["step"] for beat in ranks.beats.values()), None
            verdict, advice = self._of_silent_hosts(sorted(lost), blamed)
            evidence["cause"] = "host"
        elif heard:
            beat = ranks.beats[heard[0]]
            step, phase = beat["step"], beat["phase"]
            is_odd = bool(ranks.mismatch and blamed)
            verdict, advice = _in_words(beat, ranks, heard[0] in ranks.waiting, is_odd)
            verdict = f"{who} {verdict}"
        else:
            step, phase = min(beat["step"] for beat in ranks.beats.values()), None
            verdict = f"{who} has {'left' if blamed[0] in self.left else 'gone silent'}"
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
            f"the job hangs at step {step}: {verdict}\n{numbers}\n{advice}",
            key="hang",
            severity="critical",
            step=step,
            ranks=blamed,
            phase=phase,
            evidence=evidence | {"stacks": ranks.stacks()},
            scope=Scope(began=self.next_step),
        )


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
