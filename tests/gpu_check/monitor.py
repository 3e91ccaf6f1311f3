"""Watches this process for a while. The bus has a process of its own, with threads for actors."""

import contextlib
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import smdebug_stream as ss
from smdebug_stream.protocol.link import LINK, link_path

SECONDS_TO_START = 60


@contextlib.contextmanager
def monitored(config=""):
    """Afterwards, what it gives has `run` and `notes`. An error in the monitor is raised."""
    from smdebug_stream.pytorch import Hook

    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "config.toml").write_text(config)
    command = [sys.executable, "-m", __name__, folder]
    seen = SimpleNamespace()
    gc.collect()  # or an earlier check's model would be watched too
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bus:
        assert bus.stdout.readline(), "the bus did not start"
        os.environ[LINK] = str(link_path(folder / "run"))
        with Hook():
            yield seen
    seen.run = ss.open_run(folder / "run")
    seen.notes = [event.data["text"] for event in seen.run.events("note")]
    faults = [event.data for event in seen.run.events("fault")]
    assert not faults, faults


def serve(folder):
    """Until standard input is closed."""
    from smdebug_stream.launcher.host import BusHost
    from smdebug_stream.rules import config

    host = BusHost(str(folder / "run"), config.load(str(folder / "config.toml")), threads=True)
    assert host.wait_until_ready(SECONDS_TO_START)
    print("ready", flush=True)
    sys.stdin.read()
    host.finish()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
