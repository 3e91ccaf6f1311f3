"""List a run's alerts, oldest first.

examples:
  smdebug-stream alerts runs/a
  smdebug-stream alerts s3://bucket/runs/a --json | jq .message
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import options as shared

if TYPE_CHECKING:
    from ..events.records import Alert
    from ..views.analysis.facts import Facts


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--json", action="store_true", help="one JSON object a line")


def print_alerts(alerts: Iterable[Alert], facts: Facts, as_json: bool) -> None:
    """Print alerts, then the verdict's caveats on stderr. `facts` is read after the last alert."""
    from ..views import console
    from ..views.analysis.verdict import judge

    printed = False
    for alert in alerts:
        text = json.dumps(alert.to_dict()) if as_json else console.alert_text(alert, sys.stdout)
        print(text, flush=True)
        printed = True
    verdict = judge(facts)
    if not printed and not as_json:
        print("no alerts" if verdict.finished and not verdict.damaged else verdict.no_incident)
        sys.stdout.flush()
    if verdict.caveats:
        console.show(verdict.caveats)


def main(options: argparse.Namespace) -> int:
    from ..store.inspection import Inspection
    from ..views.analysis.facts import Facts
    from ..views.analysis.verdict import CHECKING_SECONDS

    run = Inspection(options.run)
    print_alerts(run.alerts(), Facts.of(run, CHECKING_SECONDS), options.json)
    return 0
