"""What the bus's actors are told as they start."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..protocol.capture import Capture
from ..rules.registry import RuleSpec


@dataclass(frozen=True, kw_only=True)
class BusSettings:
    out: str
    host: str
    port: int
    token: str = field(repr=False)
    rule_workers: dict[str, list[RuleSpec]]
    """The rules of each operator actor."""
    explains: dict[str, dict[str, list[str]]]
    """For each lane, its rules' `explains`. The merge actor never runs a user's file."""
    digest_rule_workers: list[str]
    """Those whose rules all take digests."""
    capture: Capture
    owner: int
    """The pid of the process that hosts the bus, on the merge actor's machine."""
    holder: str = ""
    """Of the run's lease."""
    launch: str = ""
    """The id that the job's tasks share, if they have one."""
    tls_cert: str = ""
    tls_key: str = ""
    shards: int | None = None
    """None is one for each 1,024 ranks."""
