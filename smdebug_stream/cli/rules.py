"""List the rules with their parameters.

examples:
  smdebug-stream rules
  smdebug-stream rules straggler
  smdebug-stream rules --config monitor.toml    # checks the file, and shows the values in force
"""

from __future__ import annotations

import argparse

from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="show only these, in full")
    shared.add_rules(parser)


def main(options: argparse.Namespace) -> int:
    from ..rules import binding, config, registry
    from ..views.console import printable
    from ..views.terminal.rule_list import describe

    running = {spec.name: spec for spec in config.load(options.config, options.rule).rules}
    known = {name: registry.RuleSpec(name) for name in registry.installed()} | running
    names = [binding.choose(name, known, "rule") for name in options.names]
    running_first = sorted(known, key=lambda name: (name not in running, name))
    for name in names or running_first:
        text = describe(known[name], on=name in running, in_full=bool(names))
        print(printable(text), end="\n\n")
    return 0
