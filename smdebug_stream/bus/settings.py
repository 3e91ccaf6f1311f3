"""The configuration that the bus's actors get when they start."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ..protocol.capture import Capture
from ..protocol.disk import DiskLimits
from ..protocol.messages import Welcome
from ..rules.registry import RuleSpec


@dataclass(frozen=True, kw_only=True)
class BusSettings:
    """Where a bus listens and stores its run, and which rules it runs."""

    out: str
    host: str
    port: int
    token: str = field(repr=False)
    rule_workers: dict[str, list[RuleSpec]]
    """The rules of each rule worker."""
    explains: dict[str, dict[str, list[str]]]
    """For each rule worker, its rules' `explains`. The merge actor never runs a user's file."""
    digest_rule_workers: list[str]
    """The rule workers whose rules all take digests."""
    capture: Capture
    owner: int
    """The pid of the process that hosts the bus, on the merge actor's machine."""
    holder: str = ""
    """The id under which the run's lease is held."""
    launch: str = ""
    """The id that the job's tasks share, if they have one."""
    launches_the_job: bool = False
    """Whether the host starts the job's command, so that a resumed run begins a new attempt."""
    tls_cert: str = ""
    tls_key: str = ""
    shards: int | None = None
    """None means one for each 1,024 ranks."""
    disk: DiskLimits = field(default_factory=DiskLimits)

    def welcome(self, epoch: str) -> Welcome:
        """The answer to a client's hello."""
        return Welcome(time=time.time(), epoch=epoch, capture=self.capture, out=self.out)
