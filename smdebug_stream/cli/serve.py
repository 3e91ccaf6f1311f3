"""Run a bus that a job's hosts join with `run --bus`. Ctrl-C or SIGTERM finishes the run.

examples:
  export SMDEBUG_STREAM_TOKEN=$(openssl rand -hex 16)     # the same on every host
  smdebug-stream serve --out s3://bucket/runs/a --listen 0.0.0.0:7461
  smdebug-stream serve --out runs/a --listen '[::]:7461' --ray-address auto
  smdebug-stream serve --out runs/a --listen node0:7461 --tls-cert bus.pem --tls-key bus.key
"""

from __future__ import annotations

import argparse
import signal
import threading

from ..errors import Error
from . import options as shared

POLL_SECONDS = 0.2


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_hosting(parser)
    parser.add_argument(
        "--listen", default="127.0.0.1", metavar="HOST[:PORT]", help="default: 127.0.0.1:7461"
    )
    parser.add_argument(
        "--tls-cert", default="", metavar="FILE", help="serve TLS with this PEM certificate"
    )
    parser.add_argument(
        "--tls-key",
        default="",
        metavar="FILE",
        help="its private key, if that is a file of its own",
    )


def main(options: argparse.Namespace) -> int:
    from ..launcher.discovery.listening import Listen
    from ..launcher.host import Host
    from ..launcher.task import default_out
    from ..protocol.link import shared_token, split_address
    from ..rules import config
    from ..store.run import Run
    from ..views import console
    from ..views.terminal import summary

    name, port, _ = split_address(options.listen)
    token = shared_token("serve")
    if options.tls_key and not options.tls_cert:
        raise Error("--tls-key needs --tls-cert")
    listen = Listen(
        host=name, port=port, token=token, tls_cert=options.tls_cert, tls_key=options.tls_key
    )
    told_to_end = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: told_to_end.set())
    host = Host(
        options.out or default_out(),
        config.load(
            options.config,
            options.rule,
            options.stop_on,
            reference=options.reference,
            shards=options.shards,
        ),
        resume=options.resume,
        listen=listen,
        ray_address=options.ray_address,
        on_alert=console.show_alert,
        say=console.say,
    )
    try:
        while not host.wait_until_ready(POLL_SECONDS) and not told_to_end.is_set():
            if host.supervisor.has_given_up:
                break
        else:
            console.say(f"serving {host.link.address}; the run is stored in {host.out}")
        while not host.supervisor.has_given_up and not told_to_end.wait(POLL_SECONDS):
            pass
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves at once
        if not host.finish():
            return 1
    finally:
        host.abandon()
    console.show(summary.describe(Run(host.out), options.verbose))
    return 0
