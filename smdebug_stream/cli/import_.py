"""Turn a folder that smdebug wrote into a run, or add to a run the spools that ranks left.

examples:
  smdebug-stream import s3://bucket/job/debug-output --out runs/old
  smdebug-stream import /tmp/smdebug-stream-1000/host-x1y2/spool --out runs/a

Adding spools also finishes a run whose bus died.
"""

from __future__ import annotations

import argparse
import functools
import os

from ..errors import Error
from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="smdebug's folder, a folder of spools, or a spool",
    )
    parser.add_argument(
        "--out", required=True, metavar="RUN", help="a new run or, for spools, the one to add to"
    )
    shared.add_rules(parser)
    shared.add_verbose(parser)


def main(options: argparse.Namespace) -> int:
    from ..compat.importing import convert, old_folder
    from ..launcher.spool_import import add_spools
    from ..rules import config
    from ..store.files.storage import storage_at
    from ..store.run import Run
    from ..views import console
    from ..views.terminal import progress, summary

    settings = None  # then spools are judged by the rules of the run that they are added to
    if options.config or options.rule:
        settings = config.load(options.config, options.rule)
    folders = [storage_at(source) for source in options.sources if not os.path.isfile(source)]
    if any(map(old_folder.is_smdebug_folder, folders)):
        if len(options.sources) > 1:
            raise Error("each of smdebug's folders becomes a run of its own; give one at a time")
        track = functools.partial(progress.track, what="importing")
        convert.convert(folders[0], storage_at(options.out), settings or config.load(), track)
    elif not add_spools(options.sources, options.out, settings):
        return 1
    console.show(summary.describe(Run(options.out), options.verbose))
    return 0
