"""The background process that hosts the bus for scripts that make a hook outside `run`.

It finishes the run when the last of those scripts has ended.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import threading

from ..errors import Error
from ..protocol.link import TOKEN, link_path, try_lock
from ..rank.lifecycle.standalone_bus import FINISHING, USERS, hosts_run_separately, is_deleted
from ..rules import config
from ..store.run import Run
from ..views import console
from ..views.terminal import summary
from .bus_client import JOB_FINISH_SECONDS
from .discovery.listening import LOOPBACK, ListenSettings
from .host import BusHost


def main(out: str, resume: bool) -> None:
    """Host the run in `out`. The first line of output is empty, or says why it can't begin."""
    apart = hosts_run_separately()
    try:
        host = BusHost(
            out,
            config.load(),
            resume=resume,
            listen=LOOPBACK if apart else ListenSettings.for_a_job(),
            on_alert=console.show_alert,
            say=console.say,
        )
    except Error as error:
        print(str(error).replace("\n", " ").replace("--resume", "resume=True"), flush=True)
        return
    if apart:
        console.say(
            f"hosts are not compared, since {TOKEN} is not set: this one keeps a run of its own,"
            f" in {out}. For one run of all hosts, set it to a secret in the job's environment."
        )
    print(flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    told_to_end = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_end.set())
    folder = link_path(out).parent
    with (folder / USERS).open("a+b") as users:
        while not try_lock(users, fcntl.LOCK_EX) and not told_to_end.wait(0.05):
            pass
        (folder / FINISHING).touch()
    if is_deleted(out):
        host.abandon()
    elif host.finish(JOB_FINISH_SECONDS):
        console.show(summary.describe(Run(out)))
