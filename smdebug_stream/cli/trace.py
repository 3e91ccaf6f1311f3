"""Write one timeline of all ranks, with their clocks aligned, to open in Perfetto.

examples:
  smdebug-stream trace runs/a --out a.json
  smdebug-stream trace runs/a --out a.json --steps 500:520
"""

from __future__ import annotations

import argparse

from ..errors import Error
from . import options as shared

NO_END = 2**62


def _steps(text: str) -> range:
    first, colon, end = text.partition(":")
    if not colon or not (first + end).isdecimal():
        raise argparse.ArgumentTypeError(f"write FIRST:END, such as 500:520, not {text!r}")
    return range(int(first or 0), int(end or NO_END))


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--out", default="trace.json", metavar="FILE.json", help="default: trace.json"
    )
    parser.add_argument(
        "--steps", type=_steps, metavar="FIRST:END", help="only these steps; END is left out"
    )


def main(options: argparse.Namespace) -> int:
    from ..store.run import Run
    from ..views import console
    from ..views.export import trace

    run = Run(options.run)
    with shared.writing(options.out, trace.OPENING) as file:
        count = trace.write(run, file, options.steps)
        if not count:
            where = " in those steps" if options.steps else ""
            raise Error(f"{run.location} has no spans{where}")
    console.say(f"wrote {count:,} events to {options.out}")
    return 0
