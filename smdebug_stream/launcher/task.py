"""What one `smdebug-stream run` process does, from its start to its exit status.

Such a process is a *task*. A job has one, one for each host, or one for each rank. The task that
takes the run's lease serves the bus. The others are *followers*, whose ranks send to that bus.
"""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from ..errors import Error
from ..events.ranks import in_words
from ..protocol.capture import Capture
from ..protocol.channel import OtherRelease, ask
from ..protocol.link import NOWHERE, TOKEN, Link, link_path, private_folder
from ..protocol.messages import AskStatus
from ..rank.transport import spool
from ..rules.config import Config
from ..store.run import Run
from ..store.write.lease import Lease
from ..views import console
from ..views.terminal import summary
from .bus_client import JOB_FINISH_SECONDS, BusClient
from .discovery import placement
from .discovery.listening import ListenSettings
from .discovery.placement import TaskPlacement
from .discovery.rendezvous import ASK_FOR_A_TOKEN, Announcement, BusFinder, MultiHostDetector
from .host import PEER_SECONDS, BusHost, Peers, lease_for
from .job import lossy_stderr
from .job.runner import JobRunner
from .retries import Retrier

HEAD_START_SECONDS = 3.0
"""How long other tasks wait for task 0 to serve: people read its log, and it ends last."""
MAX_DEFAULT_FOLDERS = 10_000
READY_SECONDS = 60.0
PEER_SECONDS_AFTER_A_FAILURE = 10.0
"""Short, since the scheduler may be waiting for this task's status to end the others."""


def run(
    command: list[str],
    out: str | None,
    config: Config,
    *,
    retries: int,
    resume: bool,
    ray_address: str | None,
    verbose: bool,
) -> int:
    """Run the job under the monitor, and return the exit status."""
    lossy_stderr.install()
    place = placement.find(command, os.environ)
    if out or place.tasks == 1:
        lease = lease_for(out or default_out())
        serves = _take(lease, place, resume)
    else:
        lease, serves = _take_a_default_folder(place)
    if serves:
        return _serve(JobRunner(command), retries, config, lease, place, ray_address, verbose)
    return _follow(JobRunner(command), retries, config.capture, lease, place)


def default_out() -> str:
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    return stem if not os.path.exists(stem) else f"{stem}-{os.getpid()}"


def _take(lease: Lease, place: TaskPlacement, resume: bool) -> bool:
    """Try to take the run's lease, and return whether this task serves the bus."""
    lease.may_have_unnamed_tasks = place.is_alone
    wait: float | None = HEAD_START_SECONDS
    if place.launch.task in (0, None):
        wait = 0.0
    elif place.first_host and os.environ.get(TOKEN):
        wait = None  # task 0 can be reached even if --out is not shared
    return lease.take(resume, place.launch, wait=wait, say=console.say)


def _take_a_default_folder(place: TaskPlacement) -> tuple[Lease, bool]:
    """Choose runs/<job>-<first usable number>. Hosts' clocks differ, so it can't hold the time."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", place.launch.job or "job")
    for number in range(1, MAX_DEFAULT_FOLDERS):
        lease = lease_for(f"runs/{name}-{number}")
        try:
            return lease, _take(lease, place, resume=False)
        except Error:
            if not os.path.isdir(lease.storage.location):
                raise
    raise Error(f"runs/ holds too many runs of {name}; give --out")


def _serve(
    runner: JobRunner,
    retries: int,
    config: Config,
    lease: Lease,
    place: TaskPlacement,
    ray_address: str | None,
    verbose: bool,
) -> int:
    """Run the job beside a bus of its own, which the job's other tasks may join."""
    host = BusHost(
        lease.storage.location,
        config,
        lease=lease,
        listen=ListenSettings.for_a_placement(place),
        ray_address=ray_address,
        launches_the_job=True,
        on_alert=console.show_alert,
        on_stop=runner.stop,
        say=console.say,
    )
    others = _OtherHosts(host, lease)

    def finish() -> None:
        others.stop_detecting()
        if host.finish(JOB_FINISH_SECONDS, others.peers(runner.succeeded), runner.succeeded):
            console.show(summary.describe(Run(host.out), verbose))

    def clean_up() -> None:
        others.leave()
        host.abandon()

    try:
        console.say(f"watching; the run is stored in {host.out}")
        console.say(f"to see it in a browser: smdebug-stream ui {shlex.quote(host.out)}")
        remote_address = others.expect(place)
        # Without this wait, a quick job would be far past its fault before a rule could stop it,
        # and remote ranks would spool frames on hosts that have no agent to send them.
        if host.can_stop_the_job or remote_address:
            host.wait_until_ready(READY_SECONDS)
        launch = partial(runner.run, host.client, link_path(host.out), remote_address)
        if retries:
            host.verdicts.start()
            retrier = Retrier(runner, host.client, retries, others.count_tasks)
            retrier.run(launch, may_be_starting=lambda: not host.supervisor.has_given_up)
        else:
            launch()
        runner.shut_down(finish, clean_up)
    except BaseException:
        clean_up()
        raise
    return runner.exit_status()


class _OtherHosts:
    """Makes the bus reachable for the job's other tasks and hosts, if it has any."""

    def __init__(self, host: BusHost, lease: Lease) -> None:
        self._host = host
        self._lease = lease
        self._followers = 0
        self._announcement: Announcement | None = None
        self._detector: MultiHostDetector | None = None

    def expect(self, place: TaskPlacement) -> str | None:
        """Returns the bus's address for the ranks that the command starts on other hosts."""
        if place.is_alone:
            agent = self._host.client.agent
            self._detector = MultiHostDetector(
                self._lease, lambda: bool(agent.spools()), self._open_to_other_hosts
            )
            return None
        announcement = self._announce(place)
        return announcement.address_for_remote_ranks() if place.tasks == 1 else None

    def count_tasks(self) -> int:
        """The job's tasks, this one included. A script's launcher may reveal more as it runs."""
        return self._followers + 1

    def peers(self, succeeded: bool) -> Peers | None:
        if self._announcement is None:
            return None
        return Peers(
            seconds=PEER_SECONDS if succeeded else PEER_SECONDS_AFTER_A_FAILURE,
            followers=self._followers,
            why_absent=self._announcement.why_absent(),
        )

    def stop_detecting(self) -> None:
        if self._detector:
            self._detector.stop()

    def leave(self) -> None:
        self.stop_detecting()
        if self._announcement:
            self._announcement.withdraw()

    def _open_to_other_hosts(self, place: TaskPlacement) -> None:
        self._host.listen_everywhere()
        self._announce(place)

    def _announce(self, place: TaskPlacement) -> Announcement:
        self._followers = place.tasks - 1
        self._announcement = Announcement(place, self._host.link, self._lease)
        if self._announcement.lacks_a_token:
            console.say(f"only this host's ranks are watched. To watch all, {ASK_FOR_A_TOKEN}")
        return self._announcement


def run_with_bus(address: str, command: list[str], retries: int) -> int:
    """Run a job whose ranks send to the bus that `serve` runs at `address`."""
    lossy_stderr.install()
    place = placement.find(command, os.environ)
    link = Link.to(address)
    try:
        answer = ask(link, AskStatus())  # a wrong token is refused here, before the job starts
        if answer is None:
            console.say(
                f"the bus at {address} does not answer yet; frames are spooled until it does"
            )
    except OtherRelease as error:
        answer = None
        console.say(f"the job goes on unwatched: {error}")
    link = _link_in_new_folder(link, answer.capture if answer else Capture())
    runner = JobRunner(command)
    client = BusClient(link, console.show_alert, runner.stop)
    retrier = Retrier(runner, client, retries, lambda: place.tasks)

    def finish() -> None:
        if client.drain(JOB_FINISH_SECONDS) and (verdict := retrier.await_verdict()):
            console.show(verdict)

    retrier.run(partial(runner.run, client, Path(link.file)))
    runner.shut_down(finish, lambda: _clean_up(client, "RUN"))
    return runner.exit_status()


def _follow(
    runner: JobRunner, retries: int, capture: Capture, lease: Lease, place: TaskPlacement
) -> int:
    """Run a job whose ranks send to the bus that another task of the job serves."""
    out = lease.storage.location
    link = _link_in_new_folder(Link(address=NOWHERE, token=""), capture)
    finder = BusFinder(link, place, lease.storage, lease.met)
    client = BusClient(link, (lambda _: None) if place.one_log else console.show_alert, runner.stop)
    if not place.one_log:
        server = lease.met.host if lease.met else place.first_host
        console.say(f"watching; {server} stores the run, and prints its summary")

    def finish() -> None:
        client.drain(JOB_FINISH_SECONDS, give_up=lambda: finder.has_token_problem)
        finder.leave()
        ranks = _spooled_ranks(link)
        if ranks and finder.trouble:
            console.say(f"steps of {in_words(ranks)} are missing from the bus: {finder.trouble}")

    launch = partial(runner.run, client, Path(link.file))
    if retries:
        retrier = Retrier(runner, client, retries, lambda: place.tasks, quiet=place.one_log)
        retrier.run(launch, may_be_starting=lambda: not finder.has_token_problem)
    else:
        launch()
    runner.shut_down(finish, lambda: _clean_up(client, out))
    return runner.exit_status()


def _link_in_new_folder(link: Link, capture: Capture) -> Link:
    """Save the link in a new private folder. `capture` applies until the bus sends its own."""
    folder = Path(tempfile.mkdtemp(prefix="host-", dir=private_folder("").parent))
    link = dataclasses.replace(
        link,
        spool=str(folder / "spool"),
        agent=True,
        capture=capture,
        owner=os.getpid(),
        file=str(folder / "link.json"),
    )
    link.save(Path(link.file))
    return link


def _spooled_ranks(link: Link) -> list[int]:
    paths = Path(link.spool).glob(f"rank-*{spool.SUFFIX}")
    return sorted({spool.rank_of(path) for path in paths})


def _clean_up(client: BusClient, out: str) -> None:
    client.close()
    link = client.link
    Path(link.file).unlink()
    if spool.any_left_in(Path(link.spool)):
        command = f"smdebug-stream import {link.spool} --out {out}"
        console.say(f"the bus has not stored all frames. To add them: {command}")
    else:
        shutil.rmtree(Path(link.spool).parent, ignore_errors=True)
