"""What the figures share: a row of the table, and the processes that they start."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from smdebug_stream.protocol.channel import ask
from smdebug_stream.protocol.link import Link, live_link
from smdebug_stream.protocol.messages import AskStatus

JOBS = Path(__file__).parent / "jobs"
COMMAND = [sys.executable, "-m", "smdebug_stream"]


class Row(NamedTuple):
    """One line of the table that is printed."""

    figure: str
    ours: str
    beside: str = ""


def spread(values: Any, unit: str = "x", digits: int = 3) -> str:
    """The median, and the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


@functools.cache
def smdebug_python() -> str:
    tool = Path(__file__).parent.parent / "tools" / "environment.py"
    return subprocess.run(
        [sys.executable, tool, "smdebug"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def monitored(out: Path, command: Sequence[Any], *flags: Any) -> list[Any]:
    return [*COMMAND, "run", "--out", out, *flags, "--", *command]


def family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    head = psutil.Process(process.pid)
    return [head, *head.children(recursive=True)]


@contextlib.contextmanager
def started(
    command: Sequence[Any], log: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is ended with its descendants. An error shows the end of its output."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=os.environ | variables
        )
    try:
        yield process
    except Exception:
        print(f"{log.name}:\n{log.read_text(errors='replace')[-2000:]}", file=sys.stderr)
        raise
    finally:
        for member in family(process) if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()


def wait_for_bus(out: Path) -> Link:
    deadline = time.monotonic() + 120
    while not ((link := live_link(out)) and (status := ask(link, AskStatus())) and status.ready):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the bus of {out} did not start")
        time.sleep(0.2)
    return link


@contextlib.contextmanager
def served(out: Path) -> Iterator[tuple[subprocess.Popen[bytes], Link]]:
    """A bus that is ready for ranks. Leaving the block finishes its run."""
    serve = [*COMMAND, "serve", "--out", out, "--listen", "127.0.0.1:0"]
    with started(serve, out.with_suffix(".log"), SMDEBUG_STREAM_TOKEN="benchmark") as bus:
        yield bus, wait_for_bus(out)
        bus.send_signal(signal.SIGTERM)
        bus.wait(600)


def cpu_seconds(members: list[psutil.Process]) -> float:
    total = 0.0
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += sum(member.cpu_times()[:2])
    return total


def memory(members: list[psutil.Process]) -> float:
    total = 0.0
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def peak_megabytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1000


def report_row(out: Path, what: str) -> Row:
    began, file = time.monotonic(), out.with_suffix(".html")
    subprocess.run([*COMMAND, "report", out, "--out", file], check=True, stderr=subprocess.PIPE)
    size = file.stat().st_size / 1e6
    return Row(f"The report of {what}", f"{size:.1f} MB, in {time.monotonic() - began:.1f} s")
