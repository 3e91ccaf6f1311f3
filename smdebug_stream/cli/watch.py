"""Show a run live: its open incidents, its loss and gradient norm, and each rank's phases.

examples:
  smdebug-stream watch runs/a
  smdebug-stream watch node0:7461            # needs SMDEBUG_STREAM_TOKEN
  smdebug-stream watch runs/a --json | jq 'select(.type == "alert").message'
"""

from __future__ import annotations

import argparse
import sys

from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_live_run(parser)
    parser.add_argument(
        "--json", action="store_true", help="one JSON object a line: steps, alerts and the verdict"
    )


def main(options: argparse.Namespace) -> int:
    from ..client.feeds import recent
    from ..views.analysis.live import TENSORS, LiveState
    from ..views.terminal import watch

    items = recent(options.run, TENSORS, options.timeout, digests=True)
    state = LiveState(options.run)
    if options.json:
        watch.as_json(items, state.verdict)
    elif sys.stdout.isatty():
        watch.on_screen(items, state, options.run)
    else:
        watch.as_lines(items, state)
    return 0
