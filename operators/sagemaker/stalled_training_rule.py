"""The `stalled_training_rule` rule: finds a job in which no step has ended for a long time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn


@dataclass(kw_only=True)
class StalledTrainingRule(BuiltIn):
    """No step of any mode has ended for a long time. `hang` is quicker, and names the rank."""

    threshold: float = 1800
    """Seconds."""
    stop_training_on_fire: bool = False
    """The same as `--stop-on stalled_training_rule`."""
    training_job_name_prefix: str = ""
    """Has no effect: the job that is stopped is the one that is watched."""
    last: float | None = field(default=None, init=False)
    ended: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.require(threshold=(0, inf))

    def on_step(self, step: Step) -> Iterator[Alert]:
        self.last = step.time
        yield self.resolve(step, "stalled")

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "job":
            self.ended = True
        if event.kind != "tick" or not self.last or self.ended:
            return
        waited = event.time - self.last
        if waited > self.threshold:
            message = f"training has stalled\nno step has ended for {waited:.0f} s"
            yield self.alert(event, message, key="stalled")
