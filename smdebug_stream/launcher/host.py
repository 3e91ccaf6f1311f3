"""Starts one run's bus, acts on its alerts, and finishes the run when the job ends."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..bus.runtime.supervisor import Supervisor
from ..bus.settings import BusSettings
from ..client.feeds import all_stored
from ..errors import Error
from ..events.field_types import MAX_ROLE_LENGTH
from ..events.ranks import in_words
from ..events.records import Alert, Event
from ..events.serialization import to_builtins
from ..protocol import network
from ..protocol.channel import ask
from ..protocol.link import Link, link_path
from ..protocol.messages import AskStatus, FinishRun, StopJob
from ..rank.profiler.rank_profiler import TENSORBOARD_REQUEST
from ..rank.transport.spool import REFUSED_SUFFIX
from ..rules import registry
from ..rules.actions import Stop
from ..rules.config import Config
from ..rules.dispatch import Dispatcher
from ..store.files.storage import storage_at
from ..store.manifest import add_problems, read_manifest
from ..store.write.lease import Lease
from ..store.write.writer import prepare
from ..views import console
from ..views.trackers.processes import TrackerProcesses
from .bus_client import ANSWER_SECONDS, LINGER_SECONDS, SERVE_FINISH_SECONDS, BusClient, StallTimer
from .discovery.listening import LOOPBACK, ListenSettings
from .job.runner import report_errors
from .verdicts import VerdictReporter

PEER_SECONDS = 45.0
"""How long a finishing run waits for ranks on other hosts."""
LAST_ALERTS_SECONDS = 2.0
TRACKER_SECONDS = 20.0
"""How long a finished run waits for the trackers of `--to`."""
TRACKERS_WAIT_FOR_THE_BUS_SECONDS = 3600.0
MAX_SPOOLS_NAMED = 400
"""Per finish request, which must fit in a handshake. Later requests name the rest."""


class Peers(NamedTuple):
    """The remote ranks and follower tasks that a finishing run waits for."""

    seconds: float = PEER_SECONDS
    followers: int = 0
    why_absent: str = ""
    """The likely cause to report, should a follower never connect."""


def lease_for(out: str) -> Lease:
    """The writer's lease on the run in `out`, not yet taken."""
    try:
        storage = storage_at(out)
    except OSError as error:
        raise Error(f"can't write a run to {error}") from None
    return Lease(storage, link_path(storage.location).parent)


class BusHost:
    """Owns one run's bus: its store, its port, its actors and the actions on its alerts.

    If the run can't begin, the constructor raises `Error` and leaves nothing running.
    """

    def __init__(
        self,
        out: str,
        config: Config,
        *,
        resume: bool = False,
        lease: Lease | None = None,
        listen: ListenSettings = LOOPBACK,
        ray_address: str | None = None,
        threads: bool = False,
        launches_the_job: bool = False,
        on_alert: Callable[[Alert], None] = lambda alert: None,
        on_stop: Callable[[Event], None] = lambda event: None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`lease` must be taken already. Without one, `resume` allows an existing run in `out`."""
        if lease is None:
            lease = lease_for(out)
            lease.take(resume, say=say)
        self._lease = lease
        self._storage = lease.storage
        self.out = self._storage.location
        self._listen = listen
        self._on_alert = on_alert
        self._on_stop = on_stop
        self._say = say

        self._link_path = link_path(self.out)
        try:
            self._port = listen.reserve()
            settings = self._settings(config, launches_the_job)
            self.link = self._link_to(settings)
            rules = [spec.to_stored() for spec in config.rules]
            is_new = prepare(self._storage, rules, resume=True, holder=lease.holder)
        except BaseException:
            lease.release()
            raise
        if is_new:  # any spools there belong to a run that has been deleted
            shutil.rmtree(self.link.spool, ignore_errors=True)
        if sys.platform != "linux":  # elsewhere, a bound port can't be bound again
            self._port.close()
        self.link.save(self._link_path)

        self._stops = [action for action in config.actions if isinstance(action, Stop)]
        self._stopped_attempt = -1
        self._saw_monitor_alert = False
        self._job_succeeded = False
        others = [action for action in config.actions if not isinstance(action, Stop)]
        self._dispatcher = Dispatcher(others, self.out, self._action_failed)
        self.verdicts = VerdictReporter(self.link, self.out, self._dispatcher.submit)
        self.supervisor = Supervisor(
            settings, self.link, ray_address, threads, self._ray_failed, say
        )
        self.client = BusClient(self.link, self._act_on, on_stop)
        self._tensorboard = TensorBoardExport(self.link, self.out)
        self._trackers = TrackerProcesses(
            config.trackers, self.out, say, TRACKERS_WAIT_FOR_THE_BUS_SECONDS
        )

    @property
    def can_stop_the_job(self) -> bool:
        return bool(self._stops)

    def wait_until_ready(self, timeout: float) -> bool:
        """Wait until all rules are running, and return whether they are."""
        deadline = time.monotonic() + timeout
        while True:
            status = ask(self.link, AskStatus())
            if status and status.ready:
                return True
            if time.monotonic() > deadline or self.supervisor.has_given_up:
                return False
            time.sleep(0.1)

    def listen_everywhere(self) -> None:
        """Listen on all network interfaces. This restarts the actors, as after a crash."""
        self.supervisor.listen_on(network.everywhere())

    def finish(
        self,
        timeout: float = SERVE_FINISH_SECONDS,
        peers: Peers | None = None,
        job_succeeded: bool = False,
    ) -> bool:
        """Close the run's last steps, wait for its files, and return whether they are complete.

        It gives up when the bus and the actions have made no progress for `timeout` seconds.
        """
        peers = peers or Peers(seconds=0 if self._listen.loopback else PEER_SECONDS)
        self._job_succeeded = job_succeeded
        try:
            whole, seconds_left = self._wait_for_the_files(timeout, peers)
            self.client.close(wait=LAST_ALERTS_SECONDS if whole else 0)
            self.verdicts.stop()
            if whole and self._dispatcher.has_actions:
                report_errors(self.verdicts.notify_of_the_last)
            self._dispatcher.close(seconds_left)
            if whole:
                self._tensorboard.finish()
            self._keep_or_delete_spools(whole)
            if whole:
                texts = [*self.supervisor.problems, *self._dispatcher.failures]
                add_problems(self._storage, texts, self._lease.holder)
            for name in self._trackers.wait(TRACKER_SECONDS if whole else 0):
                command = f"smdebug-stream export {shlex.quote(self.out)} --to {name}"
                self._say(f"{name} has not got all of the run. To send it again: {command}")
            return whole
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End all that was started, and leave the run as it is. It may be called again."""
        self.verdicts.stop()
        self.supervisor.stop()
        self.client.close()
        self._tensorboard.finish(0)
        self._trackers.stop()
        self._link_path.unlink(missing_ok=True)
        self._port.close()
        self._lease.release(self._job_succeeded)

    def _settings(self, config: Config, launches_the_job: bool) -> BusSettings:
        listen = self._listen
        rule_workers = registry.rule_workers(config.rules)
        made = {
            rule_worker: registry.make_all(specs) for rule_worker, specs in rule_workers.items()
        }
        return BusSettings(
            out=self.out,
            host=listen.host,
            port=self._port.number,
            token=listen.token or secrets.token_urlsafe(24),
            rule_workers=rule_workers,
            explains={
                rule_worker: registry.effects_of(rules) for rule_worker, rules in made.items()
            },
            digest_rule_workers=[
                rule_worker for rule_worker, rules in made.items() if registry.take_digests(rules)
            ],
            shards=config.shards,
            disk=config.disk,
            capture=config.capture,
            owner=os.getpid(),
            holder=self._lease.holder,
            launch=self._lease.launch_id,
            launches_the_job=launches_the_job,
            tls_cert=listen.tls_cert and os.path.abspath(listen.tls_cert),
            tls_key=listen.tls_key and os.path.abspath(listen.tls_key),
        )

    def _link_to(self, settings: BusSettings) -> Link:
        return Link(
            address=self._listen.address_from_here(settings.port),
            token=settings.token,
            spool=str(self._link_path.with_name("spool")),
            agent=True,
            capture=settings.capture,
            tls_ca=settings.tls_cert,
            tls_any_name=True,
            owner=os.getpid(),
        )

    def _wait_for_the_files(self, timeout: float, peers: Peers) -> tuple[bool, float]:
        """Return whether the files are complete, and how many seconds of `timeout` are left."""
        began = time.monotonic()
        stall = StallTimer()
        while stall.seconds < timeout and not self._lease.is_run_removed:
            request = self._finish_request(peers, waited=time.monotonic() - began)
            status = ask(self.link, request, ANSWER_SECONDS)
            if status and status.finished:
                return True, timeout
            if self.supervisor.has_given_up:
                break
            stall.update(status)
            waits_for_peers = isinstance(request, FinishRun) and request.wait_for_peers
            if waits_for_peers and status and (status.ranks or status.awaited_followers):
                stall.reset()
            is_up = status is not None and status.ready
            if not is_up and self.supervisor.on_ray and stall.seconds > timeout / 2:
                # Ray is frozen, or slower to start than the job was to end. Finish on threads.
                timeout -= stall.seconds
                self.supervisor.finish_without_ray()
                stall = StallTimer()
            time.sleep(0.05)
        self.supervisor.stop(failed=True)
        try:
            manifest = read_manifest(self._storage)
            if manifest.get("holder") != self._lease.holder:
                return False, 0.0
            add_problems(self._storage, self.supervisor.problems, self._lease.holder)
            return bool(manifest.get("finished")), 0.0
        except (OSError, Error):
            return False, 0.0

    def _finish_request(self, peers: Peers, waited: float) -> FinishRun | AskStatus:
        if not self.client.all_requests_sent:  # the job's status must be in the run before its end
            return AskStatus()
        spools = self.client.agent.unsent(with_running=waited < LINGER_SECONDS)
        return FinishRun(
            spools=spools[:MAX_SPOOLS_NAMED],
            wait_for_peers=waited < peers.seconds,
            followers=peers.followers,
            why_absent=peers.why_absent,
        )

    def _keep_or_delete_spools(self, whole: bool) -> None:
        command = f"smdebug-stream import {self.link.spool} --out {self.out}"
        if self._lease.is_run_removed:
            self._say(f"the run's folder was removed. To store the steps since then: {command}")
        elif not whole:
            if not self._saw_monitor_alert and _is_full(self.out):
                self._say("No space left on the run's disk")
            self._say(f"the run is not finished. To finish it from its spools: {command}")
        elif running := self.client.agent.running_ranks():
            self._say(
                f"the command has ended, but left {in_words(running)} running, unwatched."
                f" To add what is recorded meanwhile: {command}"
            )
        elif any(Path(self.link.spool).glob(f"*{REFUSED_SUFFIX}")):
            self._say(f"the bus refused some spools, which are kept. To add them: {command}")
        else:
            shutil.rmtree(self.link.spool, ignore_errors=True)

    def _act_on(self, alert: Alert) -> None:
        self._on_alert(alert)
        self._saw_monitor_alert |= alert.rule == "monitor"
        self._dispatcher.submit(alert)
        if alert.attempt <= self._stopped_attempt or alert.state != "firing":
            return
        stop = next((stop for stop in self._stops if stop.wants(alert)), None)
        if stop is None:
            return
        self._stopped_attempt = alert.attempt
        reason = f"{alert.rule} at step {alert.step}"
        force = alert.rule == "hang"
        request = StopJob(
            reason=reason,
            grace=stop.grace,
            force=force,
            attempt=alert.attempt,
            role_of_ranks=alert.role[:MAX_ROLE_LENGTH],
        )
        self.client.tell(request)
        # The bus's own "stop" event follows, unless the bus never answers.
        data = to_builtins(request) | {"rule": alert.rule}
        self._on_stop(Event(kind="stop", time=time.time(), attempt=alert.attempt, data=data))

    def _ray_failed(self, problem: str) -> None:
        self.client.report("fault", where="starting the bus", error=problem)

    def _action_failed(self, problem: str) -> None:
        self._say(problem)
        self.client.report("fault", where="running an action", error=problem)


def _is_full(location: str) -> bool:
    """Whether the run's disk is full. A bus that had no room to start can't say so itself."""
    return os.path.isdir(location) and shutil.disk_usage(location).free == 0


class TensorBoardExport:
    """A thread that writes the run as TensorBoard files, once a hook on this host asks for them."""

    def __init__(self, link: Link, out: str) -> None:
        self._request = Path(link.spool, TENSORBOARD_REQUEST)
        self._out = out
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)
        self._thread.start()

    def finish(self, timeout: float = 120) -> None:
        """Wait for the export to end. Call it after the run is finished."""
        self._ending.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._request.exists() and not self._ending.wait(1):
            pass
        if not self._request.exists():
            return
        from ..views.export.tensorboard import TensorBoardWriter

        folder = json.loads(self._request.read_text()) or f"{self._out}/tensorboard"
        try:
            with contextlib.closing(TensorBoardWriter(folder)) as board:
                for item in all_stored(self._out):
                    board.take(item)
        except Exception as error:
            console.say(f"TensorBoard's files can't be written to {folder}: {error}")
