"""Runs a job beside a bus of its own, which the job's other tasks may join."""

from __future__ import annotations

import shlex

from ..protocol.link import link_path
from ..rules.config import Config
from ..store.run import Run
from ..store.write.lease import Lease
from ..views import console
from ..views.terminal import summary
from .discovery.announcement import ASK_FOR_A_TOKEN, Announcement
from .discovery.hidden_hosts import HiddenHosts
from .discovery.listening import Listen
from .discovery.placement import TaskPlacement
from .finishing import JOB_PATIENCE
from .host import PEER_SECONDS, Company, Host
from .launch import Launched

READY_SECONDS = 60.0
PEER_SECONDS_AFTER_A_FAILURE = 10.0
"""The scheduler may be waiting for this task's status, to end the others."""


def run(
    command: list[str],
    config: Config,
    lease: Lease,
    place: TaskPlacement,
    ray_address: str | None,
    verbose: bool,
) -> int:
    launched = Launched()
    host = Host(
        lease.storage.location,
        config,
        lease=lease,
        listen=Listen.for_a_placement(place),
        ray_address=ray_address,
        on_alert=console.show_alert,
        on_stop=launched.stop,
        say=console.say,
    )
    others = _Others(host, lease)

    def finish() -> None:
        others.stop_looking()
        if host.finish(JOB_PATIENCE, others.company(launched.succeeded), launched.succeeded):
            console.show(summary.describe(Run(host.out), verbose))

    def tidy() -> None:
        others.leave()
        host.abandon()

    try:
        console.say(f"watching; the run is stored in {host.out}")
        console.say(f"to see it in a browser: smdebug-stream ui {shlex.quote(host.out)}")
        remote_address = others.expect(place)
        # Or a quick job would be far past its fault before any stop. And remote ranks have no
        # task to send their spools on.
        if host.can_stop_the_job or remote_address:
            host.wait_until_ready(READY_SECONDS)
        launched.run(command, host.client, link_path(host.out), remote_address)
        launched.wind_up(finish, tidy)
    except BaseException:
        tidy()
        raise
    return launched.leave()


class _Others:
    """The job's other tasks and hosts, if it has any."""

    def __init__(self, host: Host, lease: Lease) -> None:
        self._host = host
        self._lease = lease
        self._followers = 0
        self._invitation: Announcement | None = None
        self._hidden: HiddenHosts | None = None

    def expect(self, place: TaskPlacement) -> str | None:
        """Returns the bus's address for the ranks that the command starts on other hosts."""
        if place.is_alone:
            agent = self._host.client.agent
            self._hidden = HiddenHosts(self._lease, lambda: bool(agent.spools()), self._open_up)
            return None
        invitation = self._invite(place)
        return invitation.address_for_remote_ranks() if place.tasks == 1 else None

    def company(self, succeeded: bool) -> Company | None:
        if self._invitation is None:
            return None
        return Company(
            seconds=PEER_SECONDS if succeeded else PEER_SECONDS_AFTER_A_FAILURE,
            followers=self._followers,
            why_absent=self._invitation.why_absent(),
        )

    def stop_looking(self) -> None:
        if self._hidden:
            self._hidden.stop()

    def leave(self) -> None:
        self.stop_looking()
        if self._invitation:
            self._invitation.withdraw()

    def _open_up(self, place: TaskPlacement) -> None:
        self._host.listen_everywhere()
        self._invite(place)

    def _invite(self, place: TaskPlacement) -> Announcement:
        self._followers = place.tasks - 1
        self._invitation = Announcement(place, self._host.link, self._lease)
        if self._invitation.lacks_a_token:
            console.say(f"only this host's ranks are watched. To watch all, {ASK_FOR_A_TOKEN}")
        return self._invitation
