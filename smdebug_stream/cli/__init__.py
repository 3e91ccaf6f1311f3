"""The `smdebug-stream` command.

Each subcommand is a function with the decorator `flags.command`, and is listed in `COMMANDS`. It
imports the rest of the package in its body, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import inspect
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from . import analysis, exports, jobs, live

FAILED_STATUS = 2
INTERRUPTED_STATUS = 130
COMMANDS = {
    "run": jobs.run,
    "serve": jobs.serve,
    "ui": live.ui,
    "mcp": live.mcp,
    "watch": live.watch,
    "alerts": analysis.alerts,
    "explain": analysis.explain,
    "triage": analysis.triage,
    "diff": analysis.diff,
    "report": exports.report,
    "trace": exports.trace,
    "profile": live.profile,
    "export": exports.export,
    "replay": analysis.replay,
    "rules": analysis.rules,
    "import": jobs.import_,
    "prune": jobs.prune,
}
EXAMPLES = """examples:
  smdebug-stream run --out runs/a -- torchrun --nproc-per-node 2 train.py
  smdebug-stream ui runs/a
  smdebug-stream watch runs/a
  smdebug-stream triage runs/a
  smdebug-stream report runs/a --out a.html
  smdebug-stream replay runs/a --rule my_rule.py"""


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    description = "Says, while a training job runs, which rank, step and layer went wrong, and why."
    parser = argparse.ArgumentParser(
        "smdebug-stream", description=description, epilog=EXAMPLES, formatter_class=style
    )
    parser.add_argument("--version", action="version", version=f"smdebug-stream {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary, _, rest = (inspect.getdoc(command.main) or "").partition("\n\n")
        subparser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=rest,
            formatter_class=style,
            allow_abbrev=False,
        )
        for add in command.flags:
            add(subparser)
        subparser.set_defaults(main=command.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from ..views.console import say, show_any_character

    show_any_character()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        status: int = options.main(options)
        if sys.stdout:  # None if it was closed before we started
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError) as error:
        say(f"error: {error}")
        return FAILED_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
