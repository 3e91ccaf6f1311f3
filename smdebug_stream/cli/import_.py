"""Fold the spools that ranks left behind into a run, and finish a run whose bus died.

examples:
  smdebug-stream import /tmp/smdebug-stream-1000/host-x1y2/spool --out runs/a
"""

from __future__ import annotations

import argparse

from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder of spools, or one spool")
    parser.add_argument("--out", required=True, metavar="RUN", help="the run to add to, or a new one")
    shared.add_rules(parser)


def main(options: argparse.Namespace) -> int:
    from ..bus.fold import fold
    from ..rules import config
    from ..store.run import Run
    from ..views import console, summary

    settings = config.load(options.config, options.rule) if options.config or options.rule else None
    if not fold(options.sources, options.out, settings):
        return 1
    console.show(summary.describe(Run(options.out)))
    return 0
