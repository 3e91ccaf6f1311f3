"""Tell one incident's whole story, and save what reproduces it.

examples:
  smdebug-stream explain runs/a                       # its worst incident
  smdebug-stream explain runs/a 2 --save repro/       # the second in its summary
  smdebug-stream explain runs/a 3f9c01ab22de          # by its id, or the start of it
"""

from __future__ import annotations

import argparse

from ..errors import Error
from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("incident", nargs="?", default="", metavar="INCIDENT", help="number or id")
    parser.add_argument(
        "--save", metavar="DIR", help="write its tensors as safetensors, with a script to load them"
    )


def main(options: argparse.Namespace) -> int:
    from ..store.inspection import Inspection
    from ..views import console
    from ..views.analysis import reproducer, story
    from ..views.analysis.facts import Facts
    from ..views.analysis.verdict import CHECKING_SECONDS, judge

    run = Inspection(options.run)
    verdict = judge(Facts.of(run, CHECKING_SECONDS))
    if not verdict.incidents:
        if options.incident or options.save:
            raise Error(verdict.no_incident)
        first = verdict.no_incident if verdict.caveats else "there is no incident to explain"
        print("\n".join(map(console.printable_line, [first, *verdict.lines])))
        return 0
    incident = story.choose(verdict.incidents, options.incident)
    for title, lines in story.tell(run, incident, verdict.incidents):
        print(console.printable("\n  ".join([title, *lines])), end="\n\n")
    if verdict.caveats:
        console.show(verdict.caveats)
    if options.save:
        files = reproducer.save(run, incident, options.save)
        print(console.printable_line(f"Saved {', '.join(files)} in {options.save}"))
    return 0
