"""Adds the hosts of the blamed ranks to every rule's alerts, in a job of several hosts."""

from __future__ import annotations

import re
from dataclasses import replace

from msgspec import Struct

from ..events.ranks import hosts_in_words
from ..events.records import Alert, Event


class RankHosts(Struct):
    """The host of each rank of one attempt."""

    of_rank: dict[int, str] = {}
    are_several: bool = False
    have_joined: bool = False

    def learn(self, event: Event) -> None:
        """Take any event. Ranks name their host as they start, and as they join."""
        self.have_joined |= event.kind == "join"
        if event.kind not in ("join", "startup") or not (host := event.data.get("host")):
            return
        if event.rank is not None and event.data.get("world"):  # or else its rank is a guess
            self.are_several |= host != next(iter(self.of_rank.values()), host)
            self.of_rank[event.rank] = host

    def added_to(self, alert: Alert) -> Alert:
        """The alert with the hosts in its evidence, and in its first line unless they are there."""
        if not self.are_several:
            return alert
        hosts = sorted({self.of_rank[rank] for rank in alert.ranks if rank in self.of_rank})
        if not hosts:
            return alert
        verdict, newline, rest = alert.message.partition("\n")
        in_words = hosts_in_words(hosts)
        if not re.search(rf"{re.escape(in_words)}(?![\w.-])", verdict):
            verdict += f" ({in_words})"
        evidence = {"hosts": hosts, **alert.evidence}
        return replace(alert, message=verdict + newline + rest, evidence=evidence)
