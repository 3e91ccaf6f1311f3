"""The `step_mismatch` rule: finds ranks whose backward passes or collectives don't match."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn
from .._steps import NOT_SHOWN
from .._wording import and_more
from ._waiting import HeartbeatData, find_mismatch, line_of_call, record_heartbeat

REGULAR_STEPS = 3
"""Steps for which the ranks must have run the same passes, before a difference is reported."""
MAX_SKIPPED = 3
"""The most backward passes skipped in one step. A rank with more is taken to be evaluating."""
SETTLE_TICKS = 2
"""Seconds to wait for the other ranks' events before reporting."""
FORWARD, BACKWARD, BATCHES = range(3)


@dataclass(kw_only=True)
class StepMismatch(BuiltIn):
    """Finds ranks that are out of step, as it happens and not when a collective times out.

    One has left out a backward pass, or left a parameter of DDP's without a gradient, or begun
    another collective than its peers. `no_sync`, `join` and `find_unused_parameters` are fine.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def signals(i):
        ...     forward = (1, 2 if i == 7 else 1)
        ...     return [Signals(forward_passes=own, backward_passes=1) for own in forward]
        >>> steps = [make_step(i, signals=signals(i)) for i in range(9)]
        >>> [alert] = run_rules(StepMismatch(), steps)
        >>> alert.message.splitlines()[0]
        'rank 1 skipped a backward pass at step 7, and is out of step'
    """

    on_by_default = True
    takes_digests = True
    explains = ("hang", "rank_lost", "replica_divergence", "straggler", "roll_back")

    regular_steps: int = field(default=0, init=False)
    skipped: dict[str, int] = field(default_factory=dict, init=False)
    """By rank, the backward passes that it has left out and some other rank has not."""
    first_skip: dict[str, Any] = field(default_factory=dict, init=False)
    beats: dict[str, HeartbeatData] = field(default_factory=dict, init=False)
    unused: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)
    """By rank, its "unused" event's data and step."""
    world: int = field(default=0, init=False)
    ticks: int = field(default=0, init=False)
    """Ticks since a mismatch or an unused parameter was first seen."""
    told: bool = field(default=False, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train":
            self.abstain("")
            return
        self.world = step.world_size
        if not step.missing and not self.unused:
            self.beats, self.ticks = {}, 0
        if not step.data_groups:
            self.abstain("" if step.missing else "no known data-parallel group")
        elif all(signals.forward_passes is None for signals in step.signals):
            self.abstain(NOT_SHOWN)
        else:
            self._count_skips(step)
        if self.skipped:
            yield self._report_skip(step)

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "join":
            self.world = event.data.get("world", 0)
        elif event.kind == "heartbeat":
            record_heartbeat(self.beats, event)
        elif event.kind == "unused":
            self.unused[str(event.rank)] = {**event.data, "step": event.step}
        elif event.kind == "tick" and not self.told and self._deadlock_alert(event):
            self.ticks += 1
            if self.ticks >= SETTLE_TICKS:
                yield from self.on_end(event)

    def on_end(self, event: Event) -> Iterator[Alert]:
        if not self.told and (alert := self._deadlock_alert(event)):
            self.told = True
            yield alert

    # A backward pass that is left out

    def _count_skips(self, step: Step) -> None:
        passes = [(own.forward_passes, own.backward_passes, own.batches) for own in step.signals]
        all_alike = len(set(passes)) == 1
        counts = np.array(() if all_alike else passes, float)
        is_regular = True
        for group in () if all_alike else step.data_groups:
            rows = group[counts[group, FORWARD] > 0]  # under `join`, a rank may only shadow
            unanswered = counts[rows, FORWARD] - counts[rows, BACKWARD]
            if len(rows) > 1 and np.ptp(unanswered) > 0:
                is_regular = False
                if self.regular_steps >= REGULAR_STEPS:
                    self._note_skips(step, rows, counts[rows], unanswered - unanswered.min())
        self.regular_steps = self.regular_steps + 1 if is_regular else 0
        if len(self.skipped) == step.world_size:  # the others have caught up
            least = min(self.skipped.values())
            self.skipped = {rank: own - least for rank, own in self.skipped.items() if own > least}

    def _note_skips(
        self, step: Step, rows: np.ndarray, counts: np.ndarray, extra: np.ndarray
    ) -> None:
        usual = counts[extra.argmin()]
        ran_one_batch_twice = (counts[:, BATCHES] <= usual[BATCHES]) & (
            counts[:, BACKWARD] >= usual[BACKWARD]
        )
        for row in np.flatnonzero((extra > 0) & (extra <= MAX_SKIPPED) & ~ran_one_batch_twice):
            if not self.skipped:
                passes = [own[[FORWARD, BACKWARD]].astype(int) for own in (counts[row], usual)]
                self.first_skip = {"step": step.step, "passes": np.ravel(passes).tolist()}
            rank = str(step.ranks[rows[row]])
            self.skipped[rank] = self.skipped.get(rank, 0) + int(extra[row])

    def _report_skip(self, step: Step) -> Alert:
        ranks = sorted(map(int, self.skipped))
        first = self.first_skip["step"]
        forward, backward, usual_forward, usual_backward = self.first_skip["passes"]
        return self.alert(
            step,
            f"{self.name_ranks(ranks)} skipped a backward pass at step {first}, "
            f"and {'is' if len(ranks) == 1 else 'are'} out of step\n"
            f"{forward} forward and {backward} backward passes, "
            f"against {usual_forward} and {usual_backward} on the others\n"
            "Skip a batch on all ranks or on none. The job hangs once a rank has no one to meet.",
            key="backward",
            ranks=ranks,
            phase="backward",
            evidence={"skipped": self.skipped},
            scope=Scope(began=first),
        )

    # A collective that can never complete

    def _deadlock_alert(self, event: Event) -> Alert | None:
        return self._report_unused(event) if self.unused else self._report_collective(event)

    def _report_unused(self, event: Event) -> Alert:
        ranks = sorted(map(int, self.unused))
        first = self.unused[str(ranks[0])]
        everyone = len(ranks) >= self.world
        names = first["parameters"] or ["a parameter"]
        return self.alert(
            event,
            f"{'every rank' if everyone else self.name_ranks(ranks)} left {and_more(names)} "
            f"without a gradient at step {first['step']}\n"
            f"DDP's exchange waits for {', '.join(names)}, and can't end\n"
            "Use every parameter in every step, or give DDP find_unused_parameters=True.",
            key="stopped",
            severity="critical",
            step=first["step"],
            ranks=() if everyone else ranks,
            tensor=f"weights/{names[0]}" if first["parameters"] else None,
            phase="backward",
            evidence={"parameters": first["parameters"], "count": first["count"]},
            scope=Scope(began=first["step"]),
        )

    def _report_collective(self, event: Event) -> Alert | None:
        """The alert for mismatched collectives. If a rank has raised, `hang` reports that."""
        beats = {int(rank): beat for rank, beat in self.beats.items()}
        mismatch = find_mismatch(beats)
        if mismatch is None or any(beat.get("error") for beat in beats.values()):
            return None
        odd_beat = mismatch.calls[0][1]
        kind, step = odd_beat["collective"]["kind"], min(beat["step"] for beat in beats.values())
        if mismatch.odd:
            verdict = f"{self.name_ranks(mismatch.odd)} called {kind} alone, at step {step}"
        else:
            verdict = f"the ranks have called different collectives, at step {step}"
        place = f" The call is at {line}." if (line := line_of_call(odd_beat)) else ""
        return self.alert(
            event,
            f"{verdict}\n{mismatch.describe()}\n"
            f"All ranks must make the same collectives, in the same order.{place}",
            key="stopped",
            severity="critical",
            step=step,
            ranks=mismatch.odd,
            phase="sync",
            evidence={"calls": [{"ranks": ranks} | beat for ranks, beat in mismatch.calls]},
            scope=Scope(began=step),
        )
