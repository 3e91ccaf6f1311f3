"""Finds the first failure among the ends of one attempt's processes.

When one rank fails, the others lose their connection to it, the launcher ends them, and then fails
itself. Those are effects. They may be heard of first, so the kind of each end counts for more than
its time.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import inf
from operator import itemgetter
from typing import Any

from ..records import Event
from .signatures import LAUNCHER, card_faults, recognize

CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS")
LATE_SECONDS = 1.0
"""How much later than its effects a signal or a death may be noticed, on any host's clock."""
LAUNCHER_SECONDS = 0.25
"""A SIGTERM that comes later than this after a failure is the launcher's."""
REACTION_SECONDS = 0.5
CARRIED_ON_STEPS = 10
"""A job that trains this many steps, from REACTION_SECONDS after a signal, has survived it."""
LEAVING_SECONDS = 600
"""How long after a signal a job may still be saving a checkpoint before it exits."""
CLEAN_UP_SECONDS = 3
"""A job that succeeds may have killed its own ranks this long before its end."""
MAX_KEPT = 100
SHELL_STATUS = 128
"""Shells, mpirun and srun give this plus N for death by signal N."""
_PAUSES = ("SIGCONT", "SIGTSTP", "SIGTTIN", "SIGTTOU")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d.,]*")

Exit = dict[str, Any]
"""The data of an `exit` or `crash` event, with its `rank`, `time` and `step`. For an exception,
also the `cause` and `role` of its signature."""
_by_time = itemgetter("time")


@dataclass(frozen=True, kw_only=True)
class FirstFailure:
    """The end of a process that no other explains."""

    exit: Exit
    ranks: list[int]
    """Its rank, and those that failed in the same way."""
    step: int | None
    """None if the process was no rank."""
    began: int
    """The first step that it did not finish."""
    followed: list[int]
    """The other ranks that went down."""

    @property
    def has_lost_a_peer(self) -> bool:
        """Whether it, like all that failed, only missed another rank."""
        return self.exit.get("role") in ("peer", "timeout")


@dataclass
class ExitTracker:
    """Collects one attempt's steps and events, and finds which process failed first.

    A signal to the job excuses what follows it, unless training goes on and a rank then dies. So
    does a stop. A process that is no rank counts only if the job did not train on after it.
    """

    exits: list[Exit] = field(default_factory=list)
    crashes: list[Exit] = field(default_factory=list)
    raised: dict[str, Exit] = field(default_factory=dict)
    """By rank, its last `raised` event: an exception that it reported before its exit."""
    jobs: list[Exit] = field(default_factory=list)
    """The `job` events: how the command ended on each host."""
    signals: list[Exit] = field(default_factory=list)
    world: int = 0
    next_step: int = 0
    first_missed: dict[str, int] = field(default_factory=dict)
    """For each rank that is missing from the latest steps, the first step that it missed."""
    step_times: list[float] = field(default_factory=list)
    """The end times of the last CARRIED_ON_STEPS steps before any rank was lost."""
    silent_hosts: dict[str, list[int]] = field(default_factory=dict)
    """The hosts that have gone silent, each with its ranks."""
    lost_at: float = inf
    stopped_at: float = inf

    def trained(self, step: int, time: float, missing: Iterable[int] = ()) -> None:
        """Note a training step, with the time of its end."""
        self.first_missed = {rank: self.first_missed.get(rank, step) for rank in map(str, missing)}
        self.next_step = step + 1
        if time <= self.lost_at:
            self.step_times = [*self.step_times, time][-CARRIED_ON_STEPS:]

    def take(self, event: Event) -> None:
        """Note an event. Kinds that say nothing of an end are ignored."""
        if event.kind == "join":
            self.world = event.data.get("world", self.world)
            self.crashes = [  # its launcher has started it again
                each
                for each in self.crashes
                if each["rank"] != event.rank or each["time"] > event.time
            ]
        elif event.kind == "exit":
            self.exits.append(exit := _as_exit(event))
            if exit["how"] in ("interrupted", "stopped"):
                self.stopped_at = min(self.stopped_at, event.time)
            elif exit["how"] in ("exception", "vanished"):
                self.lost_at = min(self.lost_at, event.time)
        elif event.kind == "raised":
            as_fatal = replace(event, data={**event.data, "how": "exception"})
            is_caught = event.data.get("how") == "caught"
            self.raised[str(event.rank)] = _as_exit(as_fatal) | {"is_caught": is_caught}
        elif event.kind == "crash":
            self.crashes.append(_as_exit(event))
        elif event.kind == "signal" and event.data.get("signal") not in _PAUSES:
            self.signals = [*self.signals, {**event.data, "time": event.time}][-MAX_KEPT:]
        elif event.kind == "stop":
            self.stopped_at = min(self.stopped_at, event.time)
        elif event.kind == "host" and event.data["silent"]:
            self.silent_hosts[event.data["host"]] = list(event.data["ranks"])
        elif event.kind == "host":
            self.silent_hosts.pop(event.data["host"], None)
        elif event.kind == "job":
            self.jobs.append({**event.data, "time": event.time})

    @property
    def has_lost_a_rank(self) -> bool:
        return self.lost_at < inf

    @property
    def failed_job(self) -> Exit | None:
        """The first `job` event whose status is not 0."""
        failed = (job for job in self.jobs if job["status"] and not job.get("ended_for_retry"))
        return min(failed, key=_by_time, default=None)

    def signal_before(self, time: float, is_on_purpose: bool = False) -> Exit | None:
        """The signal that explains an end at this time, if one does."""
        earliest = time - LEAVING_SECONDS
        if not is_on_purpose and len(self.step_times) == CARRIED_ON_STEPS:
            earliest = max(earliest, self.step_times[0] - REACTION_SECONDS)
        recent = (each for each in self.signals if earliest <= each["time"] <= time + LATE_SECONDS)
        return max(recent, key=_by_time, default=None)

    def first_failure(self) -> FirstFailure | None:
        """None if nothing has failed, or a signal or a stop explains it."""
        faults = self._faults()
        if not faults:
            return None
        first = self._logged_before(self._cause_among(faults))
        if self._was_ended_by_the_job(first):
            return None
        alike = [first]
        if first["how"] == "exception" and first["role"] != "peer":
            identity = error_identity(first)
            own = (each for each in [first, *faults] if each.get("cause") == first["cause"])
            alike = [each for each in own if error_identity(each) == identity]
        ranks = {each["rank"] for each in alike} - {None}
        missed = self.first_missed.get(str(first["rank"]), self.next_step)
        # A rank that fails after it has said that it finished gives a `crash` event too.
        as_rank = next((each for each in self.exits if each["rank"] == first["rank"]), None)
        as_rank = first if first["is_rank"] else as_rank
        step = missed if as_rank is None or as_rank["step"] is None else as_rank["step"]
        return FirstFailure(
            exit=first,
            ranks=sorted(ranks),
            step=step if as_rank else None,
            began=min(step, missed),
            followed=sorted({each["rank"] for each in faults} - ranks - {None}),
        )

    def _faults(self) -> list[Exit]:
        """The abnormal ends that no signal or stop explains, the earliest first."""
        ends = [exit for exit in self.exits if exit["how"] in ("exception", "vanished")]
        # An exception may be followed by an exit that hangs, or that the launcher cuts short.
        told = {exit["rank"] for exit in self.exits if exit["how"] != "vanished"}
        untold = (each for each in self._last_raised() if each["rank"] not in told)
        fatal = {each["rank"]: each for each in untold if not each["is_caught"]}
        ends = [*fatal.values(), *(exit for exit in ends if exit["rank"] not in fatal)]
        ends += self._crashes_that_count(has_failed=bool(ends or self.failed_job))
        finished_at = min((each["time"] for each in self._finished()), default=inf)
        faults = []
        for exit in self._with_signals(sorted(ends, key=_by_time)):
            has_chosen = str(exit.get("error")).startswith("SystemExit")
            may_follow = exit["how"] == "vanished" or exit["role"] in ("peer", "timeout")
            is_on_purpose = has_chosen or (may_follow and finished_at <= exit["time"])
            is_its_own = has_failed_by_itself(exit)
            if exit["time"] >= self.stopped_at - (0 if is_its_own else LATE_SECONDS):
                break  # and the later ones follow this one
            sent = self.signal_before(exit["time"], is_on_purpose)
            # A scheduler signals the job's other tasks soon after one has failed.
            is_its_effect = sent and sent["time"] > exit["time"] + LAUNCHER_SECONDS
            if sent and not (is_its_effect and is_its_own):
                break
            faults.append(exit)
        return faults

    def _last_raised(self) -> list[Exit]:
        """The exceptions that their ranks did not train on after."""
        return [
            each
            for rank, each in self.raised.items()
            if self.first_missed.get(rank, self.next_step) <= (each["step"] or 0) + 1
        ]

    def _logged_before(self, first: Exit) -> Exit:
        """The exception that the script logged before it left with no reason given, if any."""
        if first["how"] != "finished" and not first.get("reason", "").startswith("SystemExit"):
            return first
        own = (each for each in self._last_raised() if each["role"] in ("own", "device"))
        return next((each for each in own if first["rank"] in (None, each["rank"])), first)

    def _crashes_that_count(self, has_failed: bool) -> list[Exit]:
        trained_until = max(self.step_times, default=-inf) - LATE_SECONDS
        crashes = [
            crash
            for crash in self.crashes
            if crash["time"] >= trained_until and crash["how"] in ("exception", "vanished")
        ]
        is_missed = any(each.get("role") == "peer" for each in [*self.exits, *crashes])
        crashes = [each for each in crashes if is_missed or "actor" not in each]
        main = [crash for crash in crashes if not crash.get("helper")]
        if not has_failed:  # a shell script may have hidden the status
            has_not_trained = not self.world and any(map(_is_a_scripts_error, main))
            has_failed_workers = any(crash.get("children") for crash in main)
            return main if self.jobs and (has_not_trained or has_failed_workers) else []
        is_only_passed_on = all(crash.get("role") == "launcher" for crash in main)
        return crashes if is_only_passed_on and not self.has_lost_a_rank else main

    def _with_signals(self, ends: list[Exit]) -> list[Exit]:
        """Add the signal that killed each process, where its launcher or the job's status tells."""
        children = [child for crash in self.crashes for child in crash.get("children", ())]
        killed = {each.get("rank"): each for each in children if each.get("status", 0) < 0}
        of_the_job = signal_of(self.failed_job["status"]) if self.failed_job else None
        found = []
        for exit in ends:
            if exit["how"] == "vanished" and "signal" not in exit:
                child = killed.get(exit["rank"])
                name, of_the_job = signal_of(child["status"]) if child else of_the_job, None
                exit = exit | {"signal": name} if name else exit
            found.append(exit)
        return found

    def _finished(self) -> list[Exit]:
        return [exit for exit in self.exits if exit["how"] == "finished"]

    def _cause_among(self, faults: list[Exit]) -> Exit:
        workers = [each for each in faults if each.get("role") != "launcher"]
        if not workers:
            return faults[0]
        began = workers[0]["time"]
        errors = [each for each in workers if _has_its_own_error(each)]
        deaths = [each for each in workers if _died_by(each, began)]
        # A rank's error is preferred to that of a helper, such as a worker of its data loader.
        errors = [each for each in errors if each["is_rank"]] or errors
        if errors and errors[0]["time"] <= began + LATE_SECONDS:
            deaths = [each for each in deaths if not _was_terminated(each)]
        if workers[0].get("role") == "timeout":  # a rank that had died would not be waited for
            deaths = []
        first = min([*errors, *deaths], key=_by_time, default=None)
        if workers[0].get("role") in ("peer", "timeout") and not deaths:
            left = [each for each in self._finished() if each["time"] <= began + LATE_SECONDS]
            first = first or min(left, key=_by_time, default=None)
        first = first or workers[0]
        if first.get("role") == "own":
            return first
        return next((each for each in workers if is_the_cards_fault(each)), first)

    def _was_ended_by_the_job(self, first: Exit) -> bool:
        """Whether a job that succeeded killed this rank itself, as Ray does with its actors."""
        has_a_failed_launcher = any(each.get("role") == "launcher" for each in self.crashes)
        may_be_caught = first.get("reason", "").startswith("SystemExit")
        is_certain = has_failed_by_itself(first) and not may_be_caught
        if self.failed_job or has_a_failed_launcher or is_certain:
            return False
        return any(first["time"] >= job["time"] - CLEAN_UP_SECONDS for job in self.jobs)


def signal_of(status: int) -> str | None:
    """The name of the signal that an exit status stands for, if it does."""
    number = -status if status < 0 else status - SHELL_STATUS
    return signal.Signals(number).name if 0 < number < signal.SIGSYS + 1 else None


def error_identity(exit: Exit) -> tuple[str, str]:
    """An exit's error and where it was raised, without numbers, which may differ by rank."""
    error = str(exit.get("reason", exit.get("signal", "")))
    return _NUMBER.sub("", error), "".join(exit.get("stack", ())[-1:])


def _as_exit(event: Event) -> Exit:
    how = "exception" if "error" in event.data else "vanished"
    exit = {"how": how, **event.data, "rank": event.rank, "time": event.time, "step": event.step}
    exit["is_rank"] = event.kind != "crash"
    if exit["how"] != "exception":
        return exit
    if "errors" not in exit and exit.get("stack"):  # as earlier releases stored it
        exit.setdefault("line", exit["stack"][-1])
    signature, error, _ = recognize(exit)
    types = exit["errors"][0].get("types", ()) if exit.get("errors") else ()
    is_a_wrapper = event.rank is None and not {"SystemExit", "CalledProcessError"}.isdisjoint(types)
    is_launcher = exit.get("children") or is_a_wrapper or LAUNCHER.matches(types, "")
    return exit | {
        "cause": signature.cause,
        "role": "launcher" if is_launcher else signature.role,
        "reason": error,
    }


def _is_a_scripts_error(crash: Exit) -> bool:
    """Whether a script crashed, and not a test such as `python -c "import apex"`."""
    is_a_test = "".join(crash.get("stack", ())[:1]).startswith(("<string>", "<stdin>"))
    return not is_a_test and not str(crash.get("error")).startswith("SystemExit")


def _was_terminated(exit: Exit) -> bool:
    return exit.get("signal") == "SIGTERM" or exit.get("cause") == "preempted"


def has_failed_by_itself(exit: Exit) -> bool:
    """Whether no other process can have caused this end."""
    is_a_crash = exit.get("signal") in CRASH_SIGNALS or exit.get("oom_killed")
    return bool(is_a_crash or _has_its_own_error(exit) or is_the_cards_fault(exit))


def _has_its_own_error(exit: Exit) -> bool:
    return exit.get("role") in ("own", "device") and not _was_terminated(exit)


def _died_by(exit: Exit, began: float) -> bool:
    """Whether a process was killed early enough to be the cause of a failure at `began`."""
    if _was_terminated(exit):
        return bool(exit["time"] <= began + LAUNCHER_SECONDS)
    return bool(exit["how"] == "vanished" and exit["time"] <= began + LATE_SECONDS)


def is_the_cards_fault(exit: Exit) -> bool:
    """Whether a GPU has failed, and can explain this end. NVML also shows other jobs' cards."""
    fits = exit.get("role") in ("device", "peer", "timeout") or exit.get("signal") in CRASH_SIGNALS
    return fits and bool(card_faults(exit))
