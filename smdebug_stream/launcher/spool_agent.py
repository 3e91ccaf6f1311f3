"""Sends the bus the frames that a process left on this host's disk, and reports that it has ended.

Each process has a spool file for the frames that it could not send, and holds a lock on it. So the
lock coming free shows its end, however it died. A spool is deleted only when the bus has stored all
of it.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import math
import threading
import time
from pathlib import Path
from typing import BinaryIO

import psutil

from ..protocol import wire
from ..protocol.channel import Channel, Refused
from ..protocol.link import Link, try_lock
from ..protocol.messages import FramesStored, Identity, PublisherHello, Reply, SpoolHeader
from ..protocol.wire import Kind
from ..rank.lifecycle.ray_actors import exit_event_file
from ..rank.transport import spool
from ..rank.transport.uplink import SILENCE_SECONDS
from .crashes.watcher import CrashWatcher

log = logging.getLogger("smdebug_stream")

FAST_POLL_SECONDS, SLOW_POLL_SECONDS = 0.05, 0.5
SETTLED_SECONDS = 5.0
"""Once the same processes have been there for this long, the folder is looked at less often."""
RETRY_SECONDS = 0.1
CONNECT_SECONDS = 10.0
HEAD_START_SECONDS = 2.0
"""How long a spool waits for an older one to be stored first.

The wait is limited, since the older spool's steps may be waiting for the newer one's.
"""


class SpoolAgent:
    """Watches this host's spool folder, with one thread for each spool."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._folder = Path(link.spool)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._running: dict[Path, Identity] = {}
        """The spools whose processes are known to be alive."""
        self._sent_at: dict[str, float] = {}
        """By name, the spools that the bus has got and has yet to store."""
        self._stop = threading.Event()
        self._crashes = CrashWatcher(link, self._stop)
        threading.Thread(target=self._poll_folder, name="agent", daemon=True).start()

    def spools(self) -> list[Path]:
        try:
            return sorted(self._folder.glob(f"*{spool.SUFFIX}"))
        except FileNotFoundError:  # the folder was removed just now, as the run ended
            return []

    def unsent(self, with_running: bool) -> list[str]:
        """The incarnation ids of the spools that the bus has not fully stored.

        It also names the ended processes whose crash the bus may have yet to hear of.
        """
        paths = [path for path in self.spools() if with_running or path not in self._running]
        return [*self._crashes.unreported(), *map(spool.incarnation_of, paths)]

    def running_ranks(self) -> list[int]:
        return [who.rank for who in self._running.copy().values() if who.kind == "rank"]

    def running_pids(self) -> list[int]:
        """The pids of the running ranks.

        A pid from another container means another process here, so each must have its spool open.
        """
        pids = []
        for path, who in self._running.copy().items():
            with contextlib.suppress(psutil.Error):
                if who.kind == "rank" and any(
                    Path(file.path).name == path.name
                    for file in psutil.Process(who.pid).open_files()
                ):
                    pids.append(who.pid)
        return pids

    def stop(self) -> None:
        self._stop.set()

    def _poll_folder(self) -> None:
        watched: set[Path] = set()
        changed = time.monotonic()
        while not self._stop.is_set():
            present = set(self.spools())
            if not present or present != watched:
                changed = time.monotonic()
            for path in present - watched:
                threading.Thread(target=self._watch, args=(path,), daemon=True).start()
            watched = present
            self._crashes.poll()
            settled = time.monotonic() - changed >= SETTLED_SECONDS
            self._stop.wait(SLOW_POLL_SECONDS if settled else FAST_POLL_SECONDS)

    def _watch(self, path: Path) -> None:
        try:
            with path.open("rb", buffering=0) as file:  # its process is still changing it
                header = spool.read_header(file)
                ended = self._wait_for_its_process(file, path, header.identity)
                end = Reply(ended=ended, death=dict(self._crashes.death_of(header.identity)))
                while not self._stop.is_set():
                    its_turn = all(map(self._has_gone_ahead, header.after))
                    if its_turn and self._send(file, path.name, header, end):
                        self._crashes.forget(header.identity)
                        exit_event_file(self._link.spool, header.identity).unlink(missing_ok=True)
                        path.unlink()
                        return
                    self._stop.wait(RETRY_SECONDS)
        except FileNotFoundError:
            pass
        except (Refused, ValueError) as error:
            kept = path.rename(path.with_suffix(spool.REFUSED_SUFFIX))
            log.warning("smdebug_stream: %s can't be sent on: %s", kept, error)

    def _has_gone_ahead(self, name: str) -> bool:
        since = time.monotonic() - self._sent_at.get(name, math.inf)
        return since > HEAD_START_SECONDS or not (self._folder / name).exists()

    def _wait_for_its_process(self, file: BinaryIO, path: Path, who: Identity) -> float:
        """Block until the spool's process has ended, and return the time at which it did."""
        if try_lock(file, fcntl.LOCK_SH):
            return path.stat().st_mtime
        self._running[path] = who
        self._crashes.watch_rank(who)
        fcntl.lockf(file, fcntl.LOCK_SH)
        del self._running[path]
        return time.time()

    def _send(self, file: BinaryIO, name: str, header: SpoolHeader, end: Reply) -> bool:
        """Send a whole spool, and return whether the bus has stored all of it."""
        try:
            with self._connect(header.identity) as channel:
                last = 0
                for message in spool.read(file):
                    head = wire.read_header(message)
                    if head.kind != Kind.HELLO:
                        channel.send(message)
                        last = max(last, head.seq)
                with contextlib.suppress(FileNotFoundError):
                    channel.send(exit_event_file(self._link.spool, header.identity).read_bytes())
                channel.send(end.encode())
                self._sent_at[name] = time.monotonic()
                return self._wait_until_stored(channel, last)
        except OSError:
            return False
        finally:
            self._sent_at.pop(name, None)

    def _connect(self, who: Identity) -> Channel:
        return Channel(self._link, PublisherHello(identity=who, from_spool=True), CONNECT_SECONDS)

    def _wait_until_stored(self, channel: Channel, last: int) -> bool:
        while not self._stop.is_set() and (answer := channel.receive(SILENCE_SECONDS)):
            if answer.kind == Kind.ACK and answer.seq >= last and answer.read(FramesStored).ended:
                return True
        return False
