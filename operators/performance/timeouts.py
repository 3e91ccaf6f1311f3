"""Rules that limit the wait for a step: `max_initialization_time` and `stalled_training_rule`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, Severity, parameter


@dataclass(kw_only=True)
class MaxInitializationTime(BuiltIn):
    """Finds a job that takes too long to finish its first step.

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

    threshold: float = parameter(20, at_least=0)
    """The longest wait that is fine, in minutes."""
    severity: Severity = "info"
    """The severity of its alerts."""

    began: float | None = field(default=None, init=False)
    stepped: bool = field(default=False, init=False)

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


@dataclass(kw_only=True)
class StalledTrainingRule(BuiltIn):
    """Finds that no step of any mode has ended for long. `hang` is quicker, and names the rank."""

    threshold: float = parameter(1800, at_least=0)
    """The longest wait that is fine, in seconds."""
    stop_training_on_fire: bool = False
    """The same as `--stop-on stalled_training_rule`."""
    training_job_name_prefix: str = ""
    """Has no effect: the job that is stopped is the one that is watched."""
    last: float | None = field(default=None, init=False)
    ended: bool = field(default=False, init=False)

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
