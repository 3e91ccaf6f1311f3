"""Carries out a host's request. The answer is the welcome, which holds the run's status."""

from __future__ import annotations

import time

from ..events.records import plain
from ..masking import masked
from ..protocol.messages import Attend, FinishRun, HostRequest, ReportEvent, StopJob, TellRanks
from .coordinator import Hub
from .ingest.connection import Connection

FINISH_WAIT_SECONDS = 0.3
"""The host asks again if the run is not finished by then."""


async def serve_host(hub: Hub, connection: Connection, request: HostRequest) -> None:
    match request:
        case ReportEvent():
            hub.sequencer.event(
                request.kind, plain(masked(request.data)), time.time() - request.ago
            )
        case StopJob():
            hub.stop_round.begin(request, hub.merge.ranks_not_ended())
        case FinishRun():
            hub.end(request)
            await hub.stream.wait(lambda: hub.run.finished, FINISH_WAIT_SECONDS)
        case Attend():
            hub.guests.hear(request)
        case TellRanks():
            for rank in hub.merge.ranks() if request.ranks is None else request.ranks:
                hub.peers.tell(rank, request.command)
    members = {} if isinstance(request, Attend) else hub.merge.ranks()  # guests may be thousands
    status = hub.welcome(
        ready=hub.lanes.all_started and hub.fleet.all_started,
        finished=hub.run.finished,
        progress=hub.progress_counts(),
        ranks=[rank for rank, member in members.items() if member.ended is None],
        awaited_guests=hub.guests.present(),
    )
    connection.send(status.encode())
    await connection.flush()
