"""Run rules over a stored run, and print their alerts. It changes nothing and takes no action.

examples:
  smdebug-stream replay runs/a                       # its own rules, with their parameters
  smdebug-stream replay runs/a --rule my_rule.py
  smdebug-stream replay runs/a --config stricter.toml --json
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator

from . import options as shared
from .alerts import print_alerts


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_rules(parser, "a rule to run in place of the run's own")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")


def main(options: argparse.Namespace) -> int:
    from ..events.records import Alert, CatalogRecord, Event, Record
    from ..rules import config
    from ..rules.replay import replay, stored_specs
    from ..store.inspection import Inspection
    from ..store.snapshot import Form
    from ..views.analysis.facts import Facts
    from ..views.console import say
    from ..views.terminal.progress import track

    run = Inspection(options.run)
    if options.rule or options.config:
        specs = config.load(options.config, options.rule, defaults=not options.rule).rules
    elif "rules" in run.manifest:
        specs = stored_specs(run.manifest["rules"])
    else:
        say("the run's list of rules is lost, so the default ones are run")
        specs = config.load().rules
    facts = Facts.of(run, seconds=math.inf)
    facts.forget_the_rules()

    def read(form: Form) -> Iterator[Record]:
        yield CatalogRecord(run.catalog)  # repaired, if it is damaged
        for _, record in track(run.snapshot.records(form=form), "replaying", run.snapshot.end):
            yield record

    def alerts() -> Iterator[Alert]:
        for output in replay(read, specs):
            if isinstance(output, Alert | Event):
                facts.take(output)
            if isinstance(output, Alert):
                yield output

    print_alerts(alerts(), facts, options.json)
    return 0
