"""The commands about faults: `alerts`, `explain`, `triage`, `diff`, `replay` and `rules`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..errors import Error
from .flags import CONFIG, ROLE, RULE, RUN, command, flag, repeated, switch

if TYPE_CHECKING:
    from ..events.records import Alert
    from ..store.run import Run
    from ..views.analysis.facts import Facts

DIFFERENT_STATUS = 1
JSON_LINES = switch("--json", "one JSON object a line")


@command(RUN, JSON_LINES)
def alerts(options: argparse.Namespace) -> int:
    """List a run's alerts, oldest first.

    examples:
      smdebug-stream alerts runs/a
      smdebug-stream alerts s3://bucket/runs/a --json | jq .message
    """
    from ..store.inspection import Inspection
    from ..views.analysis.facts import Facts
    from ..views.analysis.verdict import CHECKING_SECONDS

    run = Inspection(options.run)
    _print_alerts(run.alerts(), Facts.of(run, CHECKING_SECONDS), options.json)
    _say_what_was_thinned(run)
    return 0


def _say_what_was_thinned(run: Run, prefix: str = "") -> bool:
    """Print it on stderr, and return whether there was anything to say."""
    from ..store import thinned
    from ..views import console

    if lines := thinned.describe(run.thinned()):
        sys.stdout.flush()
        console.show([prefix + line for line in lines])
    return bool(lines)


def _print_alerts(alerts: Iterable[Alert], facts: Facts, as_json: bool) -> None:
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
    if verdict.failure:
        console.show(verdict.failure_lines)


@command(
    RUN,
    flag("incident", nargs="?", default="", metavar="INCIDENT", help="number or id"),
    flag(
        "--save", metavar="DIR", help="write its tensors as safetensors, with a script to load them"
    ),
)
def explain(options: argparse.Namespace) -> int:
    """Tell one incident's whole story, and save what reproduces it.

    examples:
      smdebug-stream explain runs/a                       # its worst incident
      smdebug-stream explain runs/a 2 --save repro/       # the second in its summary
      smdebug-stream explain runs/a 3f9c01ab22de          # by its id, or the start of it
    """
    from ..store.inspection import Inspection
    from ..store.run import with_steps_of
    from ..views import console
    from ..views.analysis import explanation, reproducer
    from ..views.analysis.facts import Facts
    from ..views.analysis.verdict import CHECKING_SECONDS, judge

    run = Inspection(options.run)
    verdict = judge(Facts.of(run, CHECKING_SECONDS))
    if not verdict.incidents:
        if options.incident or options.save:
            raise Error(verdict.no_incident)
        first = verdict.no_incident if verdict.caveats else "there is no incident to explain"
        lines = [first, *verdict.lines, *verdict.failure_lines]
        print("\n".join(map(console.printable_line, lines)))
        _say_what_was_thinned(run)
        return 0
    incident = explanation.find_incident(verdict.incidents, options.incident)
    for title, lines in explanation.explain_incident(run, incident, verdict.incidents):
        print(console.printable("\n  ".join([title, *lines])), end="\n\n")
    if verdict.caveats:
        console.show(verdict.caveats)
    if verdict.failure:
        console.show(verdict.failure_lines)
    _say_what_was_thinned(run)
    if options.save:
        files = reproducer.save(with_steps_of(run, incident.lead.role), incident, options.save)
        print(console.printable_line(f"Saved {', '.join(files)} in {options.save}"))
    return 0


@command(RUN, switch("--json", "print one JSON object"))
def triage(options: argparse.Namespace) -> int:
    """Say why the job ended, and whether to fix it, start it again, or exclude a host.

    examples:
      smdebug-stream triage runs/a
      smdebug-stream triage runs/a --json | jq -r '.hosts[]'

    The exit status is 0 if the job ended well, 1 to fix it, 75 to retry it, and 76 to exclude a
    host. It is 2 if the job is still running, or on an error.
    """
    try:
        from ..store.inspection import Inspection
        from ..views import console, triage

        if triage.is_running(Inspection(options.run)):
            raise Error(f"the job of {options.run} is still running")
        ending = triage.triage(Inspection(options.run))
        text = "\n".join(map(console.printable_line, ending.lines))
        try:
            print(json.dumps(ending.to_dict()) if options.json else text, flush=True)
        except BrokenPipeError:  # a script acts on the status, whoever reads the text
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError) as error:
        raise Error(str(error)) from None
    except Exception as error:  # Python's own status for it would mean "fix"
        traceback.print_exc()
        raise Error(f"triage itself has failed: {error!r}") from None
    return ending.status


@command(
    *(flag(name, metavar=name.upper(), help="a run's folder or s3:// prefix") for name in "ab"),
    flag(
        "--tolerance",
        type=float,
        metavar="X",
        help="the share of a tensor's size by which it may differ (default: not by a bit)",
    ),
    ROLE,
    switch("--json", "print one JSON object"),
)
def diff(options: argparse.Namespace) -> int:
    """Find the first step, rank and tensor at which two runs part, and the cause.

    examples:
      smdebug-stream diff runs/last-week runs/today
      smdebug-stream diff runs/fp32 runs/bf16 --tolerance 0.01 --json

    The exit status is 0 if they agree over the steps that both have, 1 if not, and 2 on an error.
    """
    from ..client.diff import diff
    from ..events.records import json_safe
    from ..store.inspection import Inspection
    from ..views import console, wording

    runs = [Inspection(run).of_role(options.role) for run in (options.a, options.b)]
    found = diff(runs[0], runs[1], tolerance=options.tolerance)
    if role := runs[0].role:
        console.say(f"of the roles {', '.join(runs[0].roles())}, this compares {role}: see --role")
    for run in runs:
        if found.same and run.damage.files:
            raise Error(f"{run.location} is damaged ({min(run.damage.files)}), so it can't be told")
    if options.json:
        difference = found.difference
        details = {**vars(difference), "message": difference.message} if difference else {}
        if found.every > 1:
            details["every"] = found.every
        if any(stretches := [run.thinned() for run in runs]):
            details["thinned"] = [[each._asdict() for each in own] for own in stretches]
        print(json.dumps(json_safe({"same": found.same, "steps": found.steps, **details})))
    elif found.difference:
        print(console.printable(found.difference.message).replace("\n", "\n    "))
    else:
        print(wording.agreement(found.steps, options.tolerance, found.every))
    if sum(_say_what_was_thinned(run, f"{run.location}: ") for run in runs):
        console.say("only what is kept was compared, so they may part in a thinned stretch unseen")
    return 0 if found.same else DIFFERENT_STATUS


@command(
    RUN,
    CONFIG,
    repeated("--rule", "NAME|FILE.py", "a rule to run in place of the run's own"),
    JSON_LINES,
)
def replay(options: argparse.Namespace) -> int:
    """Run rules over a stored run, and print their alerts. It changes nothing and takes no action.

    examples:
      smdebug-stream replay runs/a                       # its own rules, with their parameters
      smdebug-stream replay runs/a --rule my_rule.py
      smdebug-stream replay runs/a --config stricter.toml --json
    """
    from ..events.records import Alert, CatalogRecord, Event, Record
    from ..rules import config
    from ..rules.replay import replay, stored_specs
    from ..store.inspection import Inspection
    from ..store.snapshot import Form
    from ..views.analysis.facts import Facts
    from ..views.console import say, track

    run = Inspection(options.run)
    if options.rule or options.config:
        specs = config.load(options.config, options.rule, defaults=not options.rule).rules
    elif "rules" in run.manifest:
        specs = stored_specs(run.manifest["rules"])
    else:
        say("the run's list of rules is lost, so the default ones are run")
        specs = config.load().rules
    facts = Facts.of(run, seconds=math.inf)
    facts.clear_rule_results()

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
        if run.thinned():
            facts.notes["The replay saw only what is kept of the thinned steps."] = None

    _print_alerts(alerts(), facts, options.json)
    _say_what_was_thinned(run)
    return 0


@command(flag("names", nargs="*", metavar="NAME", help="show only these, in full"), CONFIG, RULE)
def rules(options: argparse.Namespace) -> int:
    """List the rules with their parameters.

    examples:
      smdebug-stream rules
      smdebug-stream rules straggler
      smdebug-stream rules --config monitor.toml    # checks the file, and shows the values in force
    """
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
