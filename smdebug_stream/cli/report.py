"""Write a run's report: one HTML file that opens offline.

examples:
  smdebug-stream report runs/a --out a.html
"""

from __future__ import annotations

import argparse

from . import options as shared

OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width"><meta http-equiv="Content-Security-Policy"'
)


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--out", default="report.html", metavar="FILE.html", help="default: report.html"
    )


def main(options: argparse.Namespace) -> int:
    from ..store.run import Run
    from ..views import console
    from ..views.export import report

    run = Run(options.run)
    with shared.writing(options.out, OPENING) as file:
        file.write(report.page(run, options.run))
    console.say(f"wrote {options.out}")
    return 0
