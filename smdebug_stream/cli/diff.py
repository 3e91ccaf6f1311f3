"""Find the first step, rank and tensor at which two runs part, and the cause.

examples:
  smdebug-stream diff runs/last-week runs/today
  smdebug-stream diff runs/fp32 runs/bf16 --tolerance 0.01 --json

The exit status is 0 if they agree over the steps that both have, 1 if not, and 2 on an error.
"""

from __future__ import annotations

import argparse
import json

from ..errors import Error

DIFFERENT_STATUS = 1


def arguments(parser: argparse.ArgumentParser) -> None:
    for name in "ab":
        parser.add_argument(name, metavar=name.upper(), help="a run's folder or s3:// prefix")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="the share of a tensor's size by which it may differ (default: not by a bit)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(options: argparse.Namespace) -> int:
    from ..client.diff import diff
    from ..events.records import plain
    from ..store.inspection import Inspection
    from ..views import console, wording

    runs = Inspection(options.a), Inspection(options.b)
    found = diff(*runs, tolerance=options.tolerance)
    for run in runs:
        if found.same and run.damage.files:
            raise Error(f"{run.location} is damaged ({min(run.damage.files)}), so it can't be told")
    if options.json:
        difference = found.difference
        details = {**vars(difference), "message": difference.message} if difference else {}
        print(json.dumps(plain({"same": found.same, "steps": found.steps, **details})))
    elif found.difference:
        print(console.printable(found.difference.message).replace("\n", "\n    "))
    else:
        print(wording.agreement(found.steps, options.tolerance))
    return 0 if found.same else DIFFERENT_STATUS
