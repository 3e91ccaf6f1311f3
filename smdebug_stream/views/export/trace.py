"""Writes one timeline of all ranks, in the JSON trace format that Perfetto and Chrome read.

That format draws events on the threads of processes. Here each rank and each host is a process,
and each kind of span is one of its threads. Times are microseconds from the first span.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow.compute as pc

from ...events import phase_marks
from ...events.ranks import MAX_RANKS
from ...events.records import Alert
from ...events.roles import with_role
from ...store.arrow import to_tables
from ...store.run import Run
from ..console import track

# Processes and threads share one range of numbers, in which 0 is special.
FIRST_RANK_PID = 1
FIRST_HOST_PID = 10_000_000
FIRST_TID = 20_000_000

# The format's letters for the kinds of event, which go in the field "ph".
SPAN = "X"
COUNTER = "C"
INSTANT = "i"
METADATA = "M"

TraceEvent = dict[str, Any]


class _TraceBuilder:
    """Turns spans, samples and alerts into trace events, numbering processes and threads."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._pid_of_host: dict[str, int] = {}
        self._first_pid_of_role: dict[str, int] = {}
        self._pids: set[int] = set()
        self._tids: dict[tuple[int, str], int] = {}
        self.names: list[TraceEvent] = []
        """The events that name the processes and threads so far."""

    def span(self, span: to_tables.Row) -> TraceEvent:
        args = {"step": span["step"], "attempt": span["attempt"]}
        if span["category"] == phase_marks.CATEGORY:
            thread = "phases"
            args["mode"] = span["track"]
        else:
            thread = f"{span['category']} {span['track']}".strip()
        start = self._at(span["start"])
        end = self._at(span["start"] + span["duration"])
        return {
            "ph": SPAN,
            "name": span["name"],
            "cat": span["category"],
            "ts": start,
            **self._on_rank(span["role"], span["rank"], thread),
            "dur": max(end - start, 0),
            "args": args | span["args"],
        }

    def sample(self, sample: to_tables.Row) -> TraceEvent:
        host = sample["host"]
        pid = self._pid_of_host.setdefault(host, FIRST_HOST_PID + len(self._pid_of_host))
        return {
            "ph": COUNTER,
            "name": sample["name"],
            "ts": self._at(sample["time"]),
            **self._place(pid, f"host {host}", "system"),
            "args": {"": sample["value"]},
        }

    def alert(self, alert: Alert) -> TraceEvent:
        return {
            "ph": INSTANT,
            "s": "g",  # drawn across the whole timeline
            "name": f"{alert.severity} {alert.rule}",
            "ts": max(self._at(alert.time), 0),
            "cat": "alert",
            **self._on_rank(alert.role, alert.ranks[0] if alert.ranks else 0, "alerts"),
            "args": {"message": alert.message},
        }

    def _at(self, seconds: float) -> int:
        return round((seconds - self._origin) * 1e6)

    def _on_rank(self, role: str, rank: int, thread: str) -> dict[str, int]:
        first = self._first_pid_of_role.setdefault(role, len(self._first_pid_of_role) * MAX_RANKS)
        return self._place(FIRST_RANK_PID + first + rank, with_role(role, f"rank {rank}"), thread)

    def _place(self, pid: int, process: str, thread: str) -> dict[str, int]:
        if pid not in self._pids:
            self._pids.add(pid)
            self._name("process_name", pid, 0, process)
        if (pid, thread) not in self._tids:
            self._tids[pid, thread] = FIRST_TID + len(self._tids)
            self._name("thread_name", pid, self._tids[pid, thread], thread)
        return {"pid": pid, "tid": self._tids[pid, thread]}

    def _name(self, what: str, pid: int, tid: int, name: str) -> None:
        event = {"ph": METADATA, "name": what, "pid": pid, "tid": tid, "args": {"name": name}}
        self.names.append(event)


OPENING = '{"displayTimeUnit": "ms", "traceEvents": [\n'


def write(run: Run, file: TextIO, steps: range | None = None) -> int:
    """Write the trace, and return its number of events."""
    file.write(OPENING)
    count = 0
    for event in _events(run, steps):
        file.write(",\n" if count else "")
        file.write(json.dumps(event, separators=(",", ":")))
        count += 1
    file.write("\n]}\n")
    return count


def _events(run: Run, steps: range | None) -> Iterator[TraceEvent]:
    spans = run.table("spans", steps=steps)
    if not len(spans):
        return
    start = pc.min(spans["start"]).as_py()
    end = pc.max(pc.add(spans["start"], spans["duration"])).as_py()
    timeline = _TraceBuilder(start)
    for _, span in track(to_tables.iter_rows("spans", spans), "writing the trace", len(spans)):
        yield timeline.span(span)
    for _, sample in to_tables.iter_rows("system", run.table("system")):
        if start <= sample["time"] <= end:
            yield timeline.sample(sample)
    for alert in run.alerts():
        if alert.state == "firing" and (steps is None or alert.step in steps):
            yield timeline.alert(alert)
    yield from timeline.names
