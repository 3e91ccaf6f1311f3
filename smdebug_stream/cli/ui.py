"""Serve a page that shows runs, live or stored: every rank, layer and step.

examples:
  smdebug-stream ui runs/a
  smdebug-stream ui runs/ s3://bucket/runs --listen 127.0.0.1:8000
  ssh -L 7462:127.0.0.1:7462 node0 smdebug-stream ui runs/      # from another machine

Its first line of output is the page's address, which holds the token.
"""

from __future__ import annotations

import argparse
import secrets
import socket

from ..errors import Error
from ..protocol import network

DEFAULT_PORT = 7462


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places", nargs="+", metavar="RUN", help="a run or a folder of runs, on disk or in S3"
    )
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help=f"default: 127.0.0.1:{DEFAULT_PORT}, or a free port"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name under which the page is reached, such as a proxy's; may be repeated",
    )


def main(options: argparse.Namespace) -> int:
    import pyarrow
    import uvicorn

    from ..views.web.app import make_app

    token = secrets.token_urlsafe(24)
    host, listener = _listen(options.listen)
    names = [host, socket.gethostname(), *options.allow_host]
    app = make_app(options.places, token, names)
    pyarrow.array([0])  # its first use imports pandas, which the first page should not wait for
    shown = network.join(network.reached_at(host), listener.getsockname()[1])
    print(f"http://{shown}/?token={token}", flush=True)
    settings = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(settings).run([listener])
    return 0


def _listen(address: str | None) -> tuple[str, socket.socket]:
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(f"//{address or '127.0.0.1'}")
        host, port = parts.hostname or "127.0.0.1", parts.port
    except ValueError:
        raise Error(f"{address!r} is not an address; write HOST:PORT, or [::1]:PORT") from None
    for number in (DEFAULT_PORT, 0) if port is None else (port,):
        try:
            listener = network.bind(host, number)
            listener.listen()
            return host, listener
        except OSError as error:
            problem = network.cant_listen(host, number, error)
    raise problem
