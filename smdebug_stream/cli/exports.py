"""The commands that convert a run for other tools: `report`, `trace` and `export`."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TextIO

from ..errors import Error
from .flags import LIVE_RUN, ROLE, RUN, TO, command, exactly_one, flag, repeated, timeout

NO_END = 2**62


@command(
    RUN,
    ROLE,
    flag("--out", default="report.html", metavar="FILE.html", help="default: report.html"),
)
def report(options: argparse.Namespace) -> int:
    """Write a run's report: one HTML file that opens offline.

    examples:
      smdebug-stream report runs/a --out a.html
    """
    from ..store.run import Run
    from ..views import console
    from ..views.export import report

    run = Run(options.run).of_role(options.role)
    with _output_file(options.out, report.OPENING) as file:
        file.write(report.page(run, options.run))
    console.say(f"wrote {options.out}")
    return 0


def _steps(text: str) -> range:
    first, colon, end = text.partition(":")
    if not colon or not (first + end).isdecimal():
        raise argparse.ArgumentTypeError(f"write FIRST:END, such as 500:520, not {text!r}")
    return range(int(first or 0), int(end or NO_END))


@command(
    RUN,
    flag("--out", default="trace.json", metavar="FILE.json", help="default: trace.json"),
    flag("--steps", type=_steps, metavar="FIRST:END", help="only these steps; END is left out"),
)
def trace(options: argparse.Namespace) -> int:
    """Write one timeline of all ranks, with their clocks aligned, to open in Perfetto.

    examples:
      smdebug-stream trace runs/a --out a.json
      smdebug-stream trace runs/a --out a.json --steps 500:520
    """
    from ..store.run import Run
    from ..views import console
    from ..views.export import trace

    run = Run(options.run)
    with _output_file(options.out, trace.OPENING) as file:
        count = trace.write(run, file, options.steps)
        if not count:
            where = " in those steps" if options.steps else ""
            raise Error(f"{run.location} has no spans{where}")
    console.say(f"wrote {count:,} events to {options.out}")
    return 0


@command(
    LIVE_RUN,
    timeout(),
    ROLE,
    exactly_one(
        flag("--tensorboard", metavar="DIR", help="where to write event files"),
        flag(
            "--prometheus",
            metavar="[HOST:]PORT",
            help="where to serve /metrics; by default on loopback",
        ),
        TO,
    ),
    repeated("--tensors", "PATTERN", "for Prometheus: tensors beside the scalars"),
)
def export(options: argparse.Namespace) -> int:
    """Send a run to W&B, MLflow, OpenTelemetry, TensorBoard or Prometheus, until it ends.

    examples:
      smdebug-stream export runs/a --to wandb --to otlp
      smdebug-stream export runs/a --tensorboard tb/a
      smdebug-stream export runs/a --prometheus 127.0.0.1:9461 --tensors 'gradients/*'
    """
    if options.to:
        _to_trackers(options)
    elif options.tensorboard:
        _to_tensorboard(options)
    else:
        _to_prometheus(options)
    return 0


def _to_trackers(options: argparse.Namespace) -> None:
    from ..store.run import Run
    from ..views import console
    from ..views.trackers import processes

    processes.check(options.to)
    run = os.path.abspath(options.run) if os.path.isdir(options.run) else options.run
    if options.role and os.path.isdir(run) and Run(run).finished:
        Run(run).of_role(options.role)  # which refuses a role that the run lacks
    senders = processes.TrackerProcesses(
        options.to, run, console.say, options.timeout, options.role
    )
    try:
        if behind := senders.wait(None):
            raise Error(f"{' and '.join(behind)} did not get all of the run")
    finally:
        senders.stop()
    console.say(f"sent to {', '.join(dict.fromkeys(options.to))}")


def _to_tensorboard(options: argparse.Namespace) -> None:
    from ..client import feeds
    from ..views import console
    from ..views.export.tensorboard import TensorBoardWriter

    with contextlib.closing(TensorBoardWriter(options.tensorboard)) as board:
        for item in console.track(feeds.all_stored(options.run, options.timeout), "exporting"):
            board.take(item)
    console.say(f"wrote {options.tensorboard}")


def _to_prometheus(options: argparse.Namespace) -> None:
    from ..client import feeds
    from ..protocol import network
    from ..protocol.link import split_address
    from ..views import console
    from ..views.analysis.live import TENSORS, LiveState
    from ..views.export.prometheus import PrometheusExporter

    address = options.prometheus
    if address.isdecimal():
        address = f"127.0.0.1:{address}"
    host, port, _ = split_address(address)
    exported = ("scalars/*", *options.tensors)
    exporter = PrometheusExporter(LiveState(options.run, options.role), exported)
    port = exporter.serve(host, port)
    console.say(f"serving http://{network.join(host, port)}/metrics")
    for item in feeds.recent(options.run, (*TENSORS, *exported), options.timeout):
        exporter.take(item)


@contextlib.contextmanager
def _output_file(path: str, opening: str) -> Iterator[TextIO]:
    """Open the file that `--out` names. `opening` is the text that the command begins it with.

    A file that is there already is replaced only if the command wrote it, and once the new one is
    whole.
    """
    special = os.path.exists(path) and not os.path.isfile(path)  # such as a pipe or a terminal
    target = path if special else os.path.realpath(path)
    draft = path if special else f"{target}.{os.urandom(4).hex()}.draft"
    try:
        if not special:
            _refuse_another_file(path, opening)
        file = open(draft, "w", encoding="utf-8")
    except OSError as error:
        raise Error(f"can't write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not special:
            _refuse_another_file(path, opening)
            os.replace(draft, target)
    finally:
        if not special and os.path.exists(draft):
            os.unlink(draft)


def _refuse_another_file(path: str, opening: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(opening)) not in (b"", opening.encode()):
            raise Error(
                f"{path} exists, and this command didn't write it; give another --out, or delete it"
            )
