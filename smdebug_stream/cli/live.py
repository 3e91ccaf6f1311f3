"""The commands that look at a running job: `ui`, `mcp`, `watch` and `profile`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import socket
import sys
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..errors import Error
from ..protocol import network
from .flags import LIVE_RUN, ROLE, command, flag, repeated, switch, timeout

if TYPE_CHECKING:
    from ..events.records import Event

DEFAULT_PORT = 7462
PROFILERS = ("python", "cprofile", "pyinstrument", "framework", "smddp")
POLL_SECONDS = 0.5
MAX_FUNCTIONS = 10
PLACES = flag(
    "places", nargs="+", metavar="RUN", help="a run or a folder of runs, on disk or in S3"
)


@command(
    PLACES,
    flag(
        "--listen", metavar="HOST:PORT", help=f"default: 127.0.0.1:{DEFAULT_PORT}, or a free port"
    ),
    repeated(
        "--allow-host", "NAME", "a further name under which the page is reached, such as a proxy's"
    ),
    switch("--new-token", "renew the token, which makes all earlier links useless"),
)
def ui(options: argparse.Namespace) -> int:
    """Serve a page that shows runs, live or stored: every rank, layer and step.

    examples:
      smdebug-stream ui runs/a
      smdebug-stream ui runs/ s3://bucket/runs --listen 127.0.0.1:8000
      ssh -L 7462:127.0.0.1:7462 node0 smdebug-stream ui runs/      # from another machine

    Its first line of output is the page's address, which holds the token. The token is kept in a
    private file, so open pages and links go on after a restart.
    """
    import pyarrow
    import uvicorn

    from ..views.web.app import make_app
    from ..views.web.token import token_for

    host, listener = _listen(options.listen)
    token = token_for(options.places, renew=options.new_token)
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


@command(PLACES)
def mcp(options: argparse.Namespace) -> int:
    """Answer a coding agent's questions about runs, live or stored, over MCP. It only reads.

    examples:
      claude mcp add smdebug -- smdebug-stream mcp "$PWD/runs"
    """
    if importlib.util.find_spec("mcp") is None:
        raise Error("this needs the MCP SDK: pip install 'smdebug-stream[mcp]'")
    from ..views.mcp.server import make_server

    make_server(options.places).run("stdio")
    return 0


def _listen(address: str | None) -> tuple[str, socket.socket]:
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


@command(
    LIVE_RUN,
    ROLE,
    timeout(),
    switch("--json", "one JSON object a line: steps, alerts and the verdict"),
)
def watch(options: argparse.Namespace) -> int:
    """Show a run live: its open incidents, its loss and gradient norm, and each rank's phases.

    examples:
      smdebug-stream watch runs/a
      smdebug-stream watch node0:7461            # needs SMDEBUG_STREAM_TOKEN
      smdebug-stream watch runs/a --json | jq 'select(.type == "alert").message'
    """
    from ..client.feeds import recent
    from ..views.analysis.live import TENSORS, LiveState
    from ..views.terminal import watch

    items = recent(options.run, TENSORS, options.timeout, digests=True)
    state = LiveState(options.run, options.role)
    if options.json:
        watch.as_json(items, state.verdict)
    elif sys.stdout.isatty():
        watch.on_screen(items, state, options.run)
    else:
        watch.as_lines(items, state)
    return 0


@command(
    LIVE_RUN,
    timeout(300, "the profiles"),
    flag(
        "--kind",
        choices=PROFILERS,
        default="python",
        help="default: python, which samples the stack",
    ),
    flag("--steps", type=int, default=5, metavar="N", help="default: 5"),
    flag("--rank", type=int, action="append", metavar="R", help="default: 0; may be repeated"),
    ROLE,
)
def profile(options: argparse.Namespace) -> int:
    """Profile the next steps of a running job, and print where the time goes.

    examples:
      smdebug-stream profile runs/a --rank 3
      smdebug-stream profile runs/a --kind framework --steps 3      # for `trace` to show
    """
    from ..client.subscription import link_to, subscribe
    from ..events.ranks import in_words
    from ..events.records import Event
    from ..protocol.channel import ask
    from ..protocol.messages import AskStatus, SendToRanks, StartProfile
    from ..protocol.profiling import Window

    waiting = set(options.rank or [0])
    if options.steps < 1 or min(waiting) < 0:
        raise Error("--steps must be 1 or more, and --rank 0 or more")
    link = link_to(options.run)
    status = ask(link, AskStatus(role_of_ranks=options.role)) if link else None
    if link is None or status is None:
        hint = "from another host, give the bus's address"
        raise Error(f"no job is running for {options.run}; {hint}")
    absent = waiting - set(status.ranks)
    if absent:
        raise Error(f"the job has {in_words(status.ranks)} running, and not {in_words(absent)}")

    request = os.urandom(6).hex()  # tells our profiles from any others
    window = Window(kind=options.kind, steps=options.steps)
    start = StartProfile(request=request, automatic=False, window=window)
    deadline = time.monotonic() + options.timeout
    failed = False
    with subscribe(options.run, tensors="losses/*", events=True) as items:
        ask(link, SendToRanks(ranks=sorted(waiting), role_of_ranks=options.role, command=start))
        while waiting:
            if items.done:
                raise Error(f"no profile came from {in_words(waiting)}: the run ended")
            if time.monotonic() > deadline:
                raise Error(f"no profile came from {in_words(waiting)}")
            item = items.poll(POLL_SECONDS)
            if isinstance(item, Event) and item.data.get("request") == request:
                waiting.discard(item.rank)
                failed = failed or bool(item.data["problem"])
                _show_profile(item)
    return 1 if failed else 0


def _show_profile(profile: Event) -> None:
    from ..views.console import printable_line

    data = profile.data
    steps = max(data["steps"], 1)
    outcome = data["problem"] or f"{steps} steps from step {data['start']}"
    if data.get("spans"):
        outcome += f"; {data['spans']:,} spans are stored, for `trace`"
    print(printable_line(f"rank {profile.rank}: {outcome}"))
    for row in data.get("functions", [])[:MAX_FUNCTIONS]:
        ms_a_step = row["seconds"] / steps * 1000
        place = f"{row['function']} ({row['file']}:{row['line']}) {row['inside']}"
        print(printable_line(f"{ms_a_step:10.1f} ms a step  {place}").rstrip())
