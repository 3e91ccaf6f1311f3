"""Write TensorBoard's files, or serve the latest state to Prometheus, until the run ends.

examples:
  smdebug-stream export runs/a --tensorboard tb/a
  smdebug-stream export runs/a --prometheus 127.0.0.1:9461 --tensors 'gradients/*'
"""

from __future__ import annotations

import argparse
import contextlib

from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_live_run(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--tensorboard", metavar="DIR", help="where to write event files")
    target.add_argument(
        "--prometheus",
        metavar="[HOST:]PORT",
        help="where to serve /metrics; by default on loopback",
    )
    parser.add_argument(
        "--tensors",
        action="append",
        default=[],
        metavar="PATTERN",
        help="for Prometheus: tensors beside the scalars",
    )


def main(options: argparse.Namespace) -> int:
    if options.tensorboard:
        _to_tensorboard(options)
    else:
        _to_prometheus(options)
    return 0


def _to_tensorboard(options: argparse.Namespace) -> None:
    from ..client import feeds
    from ..views import console
    from ..views.export.tensorboard import TensorBoardWriter
    from ..views.terminal import progress

    with contextlib.closing(TensorBoardWriter(options.tensorboard)) as board:
        for item in progress.track(feeds.all_stored(options.run, options.timeout), "exporting"):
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
    exporter = PrometheusExporter(LiveState(options.run), exported)
    port = exporter.serve(host, port)
    console.say(f"serving http://{network.join(host, port)}/metrics")
    for item in feeds.recent(options.run, (*TENSORS, *exported), options.timeout):
        exporter.take(item)
