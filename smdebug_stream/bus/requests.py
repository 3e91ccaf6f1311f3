"""Carries out a host's request. The answer is the welcome, which holds the run's status."""

from __future__ import annotations

import time

from ..events.records import plain
from ..masking import masked
from ..protocol.messages import Attend, FinishRun, HostRequest, ReportEvent, StopJob, TellRanks
from .coordinator import Coordinator
from .ingest.connection import Connection

FINISH_WAIT_SECONDS = 0.3
"""The host asks again if the run is not finished by then."""


async def serve_host(
    coordinator: Coordinator, connection: Connection, request: HostRequest
) -> None:
    match request:
        case ReportEvent():
            coordinator.sequencer.event(
                request.kind, plain(masked(request.data)), time.time() - request.ago
            )
        case StopJob():
            coordinator.stop_round.begin(request, coordinator.merge.ranks_not_ended())
        case FinishRun():
            coordinator.end(request)
            await coordinator.stream.wait(lambda: coordinator.run.finished, FINISH_WAIT_SECONDS)
        case Attend():
            coordinator.followers.hear(request)
        case TellRanks():
            for rank in coordinator.merge.ranks() if request.ranks is None else request.ranks:
                coordinator.peers.tell(rank, request.command)
    members = (
        {} if isinstance(request, Attend) else coordinator.merge.ranks()
    )  # guests may be thousands
    status = coordinator.welcome(
        ready=coordinator.rule_workers.all_started and coordinator.shard_manager.all_started,
        finished=coordinator.run.finished,
        progress=coordinator.progress_counts(),
        ranks=[rank for rank, member in members.items() if member.ended is None],
        awaited_followers=coordinator.followers.present(),
    )
    connection.send(status.encode())
    await connection.flush()
