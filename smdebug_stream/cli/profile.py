"""Profile the next steps of a running job, and print where the time goes.

examples:
  smdebug-stream profile runs/a --rank 3
  smdebug-stream profile runs/a --kind framework --steps 3      # for `trace` to show
"""

from __future__ import annotations

import argparse
import os
import time
from typing import TYPE_CHECKING

from ..errors import Error
from . import options as shared

if TYPE_CHECKING:
    from ..events.records import Event

KINDS = ("python", "cprofile", "pyinstrument", "framework", "smddp")
POLL_SECONDS = 0.5
MAX_FUNCTIONS = 10


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_live_run(parser, seconds=300, what="the profiles")
    parser.add_argument(
        "--kind", choices=KINDS, default="python", help="default: python, which samples the stack"
    )
    parser.add_argument("--steps", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument(
        "--rank", type=int, action="append", metavar="R", help="default: 0; may be repeated"
    )


def main(options: argparse.Namespace) -> int:
    from ..client.subscription import link_to, subscribe
    from ..events.ranks import in_words
    from ..events.records import Event
    from ..protocol.channel import ask
    from ..protocol.messages import AskStatus, StartProfile, TellRanks
    from ..protocol.profiling import Window

    waiting = set(options.rank or [0])
    if options.steps < 1 or min(waiting) < 0:
        raise Error("--steps must be 1 or more, and --rank 0 or more")
    link = link_to(options.run)
    status = ask(link, AskStatus()) if link else None
    if link is None or status is None:
        hint = "from another host, give the bus's address"
        raise Error(f"no job is running for {options.run}; {hint}")
    absent = waiting - set(status.ranks)
    if absent:
        raise Error(f"the job has {in_words(status.ranks)} running, and not {in_words(absent)}")

    request = os.urandom(6).hex()  # tells our profiles from any others
    window = Window(kind=options.kind, steps=options.steps)
    command = StartProfile(request=request, automatic=False, window=window)
    deadline = time.monotonic() + options.timeout
    failed = False
    with subscribe(options.run, tensors="losses/*", events=True) as items:
        ask(link, TellRanks(ranks=sorted(waiting), command=command))
        while waiting:
            if items.done:
                raise Error(f"no profile came from {in_words(waiting)}: the run ended")
            if time.monotonic() > deadline:
                raise Error(f"no profile came from {in_words(waiting)}")
            item = items.poll(POLL_SECONDS)
            if isinstance(item, Event) and item.data.get("request") == request:
                waiting.discard(item.rank)
                failed = failed or bool(item.data["problem"])
                _show(item)
    return 1 if failed else 0


def _show(profile: Event) -> None:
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
