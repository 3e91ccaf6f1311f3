"""Runs a job whose ranks send to another's bus: that of `serve`, or of another task of the job."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

from ..events.ranks import in_words
from ..protocol.capture import Capture
from ..protocol.channel import OtherRelease, ask
from ..protocol.link import NOWHERE, Link, private_folder
from ..protocol.messages import AskStatus
from ..rank.transport import spool
from ..store.write.lease import Lease
from ..views import console
from .bus_client import Client
from .discovery.bus_finder import BusFinder
from .discovery.placement import TaskPlacement
from .finishing import JOB_PATIENCE
from .job import lossy_stderr
from .launch import Launched


def of_the_bus_at(address: str, command: list[str]) -> int:
    lossy_stderr.install()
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
    link = _in_a_new_folder(link, answer.capture if answer else Capture())
    launched = Launched()
    client = Client(link, console.show_alert, launched.stop)
    launched.run(command, client, Path(link.file))
    launched.wind_up(lambda: client.drain(JOB_PATIENCE), lambda: _tidy(client, "RUN"))
    return launched.leave()


def of_another_task(
    command: list[str], capture: Capture, lease: Lease, place: TaskPlacement
) -> int:
    out = lease.storage.location
    link = _in_a_new_folder(Link(address=NOWHERE, token=""), capture)
    finder = BusFinder(link, place, lease.storage, lease.met)
    launched = Launched()
    client = Client(link, (lambda _: None) if place.one_log else console.show_alert, launched.stop)
    if not place.one_log:
        server = lease.met.host if lease.met else place.first_host
        console.say(f"watching; {server} stores the run, and prints its summary")

    def finish() -> None:
        client.drain(JOB_PATIENCE, is_hopeless=lambda: finder.is_hopeless)
        finder.leave()
        ranks = _spooled_ranks(link)
        if ranks and finder.trouble:
            console.say(f"steps of {in_words(ranks)} are missing from the bus: {finder.trouble}")

    launched.run(command, client, Path(link.file))
    launched.wind_up(finish, lambda: _tidy(client, out))
    return launched.leave()


def _in_a_new_folder(link: Link, capture: Capture) -> Link:
    """`capture` holds until the bus gives its own."""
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


def _tidy(client: Client, out: str) -> None:
    client.close()
    link = client.link
    Path(link.file).unlink()
    if spool.any_left_in(Path(link.spool)):
        command = f"smdebug-stream import {link.spool} --out {out}"
        console.say(f"the bus has not stored all frames. To add them: {command}")
    else:
        shutil.rmtree(Path(link.spool).parent, ignore_errors=True)
