"""The `monitor` rule: reports errors and lost data in the monitor itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event

from ._built_in import BuiltIn, parameter

ABOUT_THE_DISK = ("saving disk space", "keeping the run's size")
"""The `where` of `fault` events that tell of a lack of room, and not of an error."""


@dataclass(kw_only=True)
class Monitor(BuiltIn):
    """Reports the monitor's own errors, dropped frames and unreachable ranks. It blames no rank.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> ticks = [Event(kind="tick", time=i, data={"unreachable": [3]}) for i in range(30)]
        >>> [alert] = run_rules(Monitor(), ticks)
        >>> alert.message.splitlines()[0]
        'nothing has been heard from rank 3 for 30 s'
    """

    on_by_default = True

    unheard_seconds: int = parameter(30, at_least=1)
    """How long a rank may be out of reach before that is reported."""

    unheard: int = field(default=0, init=False)
    """Consecutive ticks at which some rank was out of reach."""

    def on_event(self, event: Event) -> Iterator[Alert]:
        data = event.data
        if event.kind == "fault":
            yield self._fault(event)
        elif event.kind == "dropped":
            why = data.get("why", "the bus was away and the spool was full")
            frames = (
                "a frame was" if data.get("frames") == 1 else f"{data.get('frames')} frames were"
            )
            yield self.alert(
                event,
                f"{frames} dropped{_on_rank(event)}, since {why}",
                key=why,
                evidence={"rank": event.rank, **data},
            )
        elif event.kind == "note" and data.get("about") == "pattern":
            text = str(data.get("text"))
            yield self.alert(event, text, key=text, severity="info")
        elif event.kind == "recovered":
            text = "the bus was restarted, and goes on from its log"
            yield self.alert(event, text, severity="info")
        elif event.kind == "tick":
            yield from self._check_reach(event)

    def _fault(self, event: Event) -> Alert:
        where = str(event.data.get("where"))
        if where in ABOUT_THE_DISK:
            if event.data.get("over"):
                return self.resolve(event, where, "the disk has room again, so all is stored")
            return self.alert(event, str(event.data.get("error")), key=where)
        if event.data.get("over"):
            return self.resolve(event, where, f"{where} works again")
        return self.alert(
            event,
            f"the monitor had an error{_on_rank(event)} while {where}; the job is not affected\n"
            f"{event.data.get('error')}",
            key=where,
            evidence={"rank": event.rank},
        )

    def _check_reach(self, tick: Event) -> Iterator[Alert]:
        ranks = [*tick.data.get("unreachable", ()), *tick.data.get("silent", ())]
        self.unheard = self.unheard + 1 if ranks else 0
        if not ranks:
            yield self.resolve(tick, "unheard", "all ranks are being heard again")
        elif self.unheard == self.unheard_seconds:
            yield self.alert(
                tick,
                f"nothing has been heard from {self.name_ranks(ranks)} for {self.unheard} s\n"
                "It may well be training.",
                key="unheard",
                evidence={"unheard": ranks},
            )


def _on_rank(event: Event) -> str:
    return "" if event.rank is None else f" on rank {event.rank}"
