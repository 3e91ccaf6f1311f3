"""The `max_initialization_time` rule: finds a job that is slow to reach its first step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, Severity


@dataclass(kw_only=True)
class MaxInitializationTime(BuiltIn):
    """The first step is long in coming.

    Time counts from the start of the bus, or of a later attempt. It is SageMaker Debugger's
    profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> ticks = [Event(kind="tick", time=0), Event(kind="tick", time=25 * 60)]
        >>> [alert] = run_rules(MaxInitializationTime(), ticks)
        >>> alert.message.splitlines()[:2]
        ['the job has not finished its first step', 'it began 25 minutes ago']
    """

    on_by_default = True
    takes_digests = True

    threshold: float = 20
    """Minutes."""
    severity: Severity = "info"
    """Of its alert."""

    began: float | None = field(default=None, init=False)
    stepped: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.require(threshold=(0, inf))

    def on_step(self, step: Step) -> Iterator[Alert]:
        if not self.stepped:
            self.stepped = True
            yield self.resolve(step, "start", "the first step has come")

    def on_event(self, event: Event) -> Iterator[Alert]:
        if self.stepped or event.kind != "tick":
            return
        if self.began is None:
            self.began = event.time
        minutes = (event.time - self.began) / 60
        if minutes > self.threshold:
            yield self.alert(
                event,
                "the job has not finished its first step\n"
                f"it began {round(minutes, 1):,g} minutes ago\n"
                "Look at what it downloads, unpacks or compiles first, "
                "and at whether all ranks have started.",
                key="start",
                severity=self.severity,
                evidence={"minutes": minutes},
            )
