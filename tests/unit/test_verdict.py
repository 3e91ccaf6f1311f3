"""When a run is called healthy, and that every view says the same."""

import dataclasses
import io
import json
import sys

import pytest
from made_runs import NETWORK, event, job, store
from rich.console import Console

import smdebug_stream as ss
from smdebug_stream.cli import main
from smdebug_stream.rules import config
from smdebug_stream.rules.actions import Action
from smdebug_stream.rules.dispatch import Dispatcher
from smdebug_stream.testing import make_step
from smdebug_stream.views import wording
from smdebug_stream.views.analysis import coverage
from smdebug_stream.views.analysis.live import LiveState
from smdebug_stream.views.analysis.verdict import Incident
from smdebug_stream.views.export import report
from smdebug_stream.views.export.prometheus import PrometheusExporter
from smdebug_stream.views.terminal import dashboard, summary, watch

HEALTHY = "no fault found"


def without(*collections):
    return [name for name in NETWORK if name.partition("/")[0] not in collections]


def note(text):
    return event("note", 0, text=text, about="unseen")


def with_steps(items, change):
    return [change(item) if isinstance(item, ss.Step) else item for item in items]


def ungrouped(step):
    return step, {"reports": [each._replace(data_group="") for each in step._record.reports]}


def on_gpu(step):
    return step, {"reports": [each._replace(clock="cuda") for each in step._record.reports]}


def rank_0_alone_at(*numbers):
    alone = [item for item in job(1) if isinstance(item, ss.Step)]
    return lambda step: (alone[step.step], {"world": 2}) if step.step in numbers else step


SEEN = {
    "one rank": job,
    "two ranks": lambda: job(2),
    "a booster": lambda: job(names=["losses/loss", "trees/depth", "outputs/predictions"]),
    "a cross-validation": lambda: job(names=["losses/loss", "scalars/train-rmse"]),
    "a rank that ran out of data": lambda: with_steps(job(2), rank_0_alone_at(6, 7)),
    "a lost profile": lambda: [*job(), note("There were too many spans, and some were left out.")],
    "a write that was retried": lambda: [*job(), event("fault", where="writing", error="full")],
}
BLIND = {
    "No weights, gradients or loss were": lambda: job(names=["inputs/0", "outputs/a"]),
    "No gradients were stored": lambda: job(names=without("gradients")),
    "No layer outputs were stored": lambda: job(names=without("outputs")),
    "No loss was stored": lambda: job(names=["trees/depth"]),
    "inside torch.compile": lambda: [*job(), note("Layer outputs inside torch.compile are lost.")],
    "has no torch.x": lambda: [*job(), note("This version of the library has no torch.x.")],
    "No step came from rank 1": lambda: with_steps(job(2), rank_0_alone_at(*range(8))),
    "without rank 1, first at step 3": lambda: with_steps(job(2), rank_0_alone_at(3)),
    "The end of rank 1 was not heard": lambda: job(2)[:-1],
    "rank 0 in attempt 1": lambda: [*job(), event("join", 0, attempt=1, world=1, host="")],
    "Frames of rank 0 were dropped": lambda: [*job(), event("dropped", 0, frames=3)],
    "while sending": lambda: [*job(), event("fault", 0, where="sending", error="?")],
    "No data-parallel group is known": lambda: with_steps(job(2), ungrouped),
    "straggler: no waits seen": lambda: job(2, sync=0.0),
    "duplicate_data: no inputs seen": lambda: job(2, names=without("inputs")),
    "no GPU seen": lambda: with_steps(job(), on_gpu),
    "no training was seen": lambda: job(steps=0),
}


def described(path, items, verbose=False, **options):
    return summary.describe(ss.open_run(store(path, items, **options)), verbose)


@pytest.mark.parametrize("case", SEEN)
def test_a_job_that_was_seen_whole_has_no_fault(tmp_path, case):
    assert described(tmp_path, SEEN[case]())[0].startswith(f"{HEALTHY} in 8 steps")


@pytest.mark.parametrize("missing", BLIND)
def test_the_first_line_says_what_was_missing(tmp_path, missing):
    lines = described(tmp_path, BLIND[missing]())
    assert missing in lines[0] and HEALTHY not in "".join(lines)


def test_non_finite_has_not_passed_what_it_was_not_shown(tmp_path):
    lines = described(tmp_path, job(names=["inputs/0", "outputs/a"]))
    assert [line for line in lines[:-1] if "non_finite" in line] == [
        "checked only in part: non_finite (no weights, gradients, losses)"
    ]


def test_a_rule_that_failed_is_a_blind_spot_and_one_of_the_users_that_abstains_is_not(tmp_path):
    source = "from smdebug_stream import Operator\nclass Mine(Operator):\n def on_step(s, _): {}"
    (tmp_path / "fails.py").write_text(source.format("1 / 0"))
    (tmp_path / "idle.py").write_text(source.format("s.abstain('not today')"))
    lines = described(tmp_path / "a", job(), rules=[str(tmp_path / "fails.py")])
    assert lines[0].startswith("not seen: An error set aside mine.")
    lines = described(tmp_path / "b", job(), rules=[str(tmp_path / "idle.py")])
    assert lines[0].startswith(HEALTHY) and "mine (not today)" in "".join(lines)


def test_rules_that_cannot_apply_are_named_only_when_asked(tmp_path):
    brief = described(tmp_path / "a", job())
    [added] = set(described(tmp_path / "b", job(), verbose=True)[:-1]) - set(brief)
    assert added.startswith("does not apply: bad_resume") and "replica_divergence" in added
    assert "replica_divergence" not in "".join(brief)


def test_a_rule_that_only_remarked_has_not_passed(tmp_path):
    remark = ss.Alert(id="a", rule="straggler", severity="info", time=0, message="busy\nmore")
    lines = summary.describe(ss.open_run(store(tmp_path, [*job(2), remark])))
    assert [line for line in lines if "straggler" in line] == ["info straggler: busy"]


def test_the_verdict_knows_the_default_rules():
    assert coverage.DEFAULT_RULES == {spec.name for spec in config.load().rules}


def test_incidents_lead_and_what_was_not_seen_follows(tmp_path):
    lines = described(tmp_path, job(names=without("weights"), nan_in="outputs/a"))
    assert lines[0] == "1 incident in 8 steps on 1 rank; not everything was seen"
    assert lines[1].startswith("critical non_finite") and "No weights were" in lines[2]


def screen(state):
    console = Console(file=io.StringIO(), width=300)
    console.print(dashboard.draw(state, "run", True, 300, 40))
    return console.file.getvalue()


def gauges(state):
    families = PrometheusExporter(state, ("scalars/*",)).collect()
    samples = [sample for family in families for sample in family.samples]
    return {(each.name, *each.labels.values()): each.value for each in samples}


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("state", ["no_fault", "blind", "damaged"])
def test_every_view_gives_the_same_verdict(tmp_path, capsys, state):
    run = store(tmp_path, job(names=without("weights") if state == "blind" else NETWORK))
    if state == "damaged":
        max(tmp_path.glob("stats/*")).unlink()
    headline = summary.describe(ss.open_run(run))[0]

    def printed(*words):
        assert main([*words, run]) == 0
        return capsys.readouterr()

    told = json.loads(printed("watch", "--json").out.splitlines()[-1])
    assert (told["type"], told["state"], told["headline"]) == ("verdict", state, headline)
    assert gauges(LiveState(run))["smdebug_stream_verdict", state] == 1
    for text in (printed("watch").out, screen(LiveState(run)), report.page(ss.open_run(run))):
        assert headline.partition(". ")[0].lower() in text.lower()
        assert (HEALTHY in text.lower()) == (state == "no_fault")
    for command in ("alerts", "replay"):
        out, err = printed(command, "--json")
        assert out == "" and (err == "" if state == "no_fault" else headline in err)
        assert (printed(command).out == "no alerts\n") == (state != "damaged")


def test_an_unfinished_run_says_so(tmp_path):
    lines = described(tmp_path, job(2)[:-2], finish=False)
    assert lines[0].startswith("not finished") and HEALTHY not in "".join(lines)
    assert "not finished" in report.page(ss.open_run(tmp_path)).lower()


def test_a_live_view_tells_of_a_blind_spot_before_the_end(capsys, monkeypatch):
    monkeypatch.setattr(watch, "LINE_SECONDS", 0)
    watch.as_json(iter(job(names=without("weights"))), LiveState().verdict)
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    told = [(line["state"], line["finished"]) for line in lines if line["type"] == "verdict"]
    assert told == [("blind", False), ("blind", True)]


def test_an_incident_is_resolved_only_when_all_its_grave_alerts_have_ended():
    def fired(id, severity):
        return ss.Alert(id=id, incident="i", rule="r", severity=severity, time=0, message="m")

    def ended(alert):
        return dataclasses.replace(alert, id="", state="resolved", evidence={"resolves": alert.id})

    grave, warning, remark = fired("a", "critical"), fired("b", "warning"), fired("c", "info")
    still_open = [grave, warning, remark, ended(grave), ended(remark)]
    assert not Incident(still_open).resolved
    assert Incident([grave, ended(grave), remark]).resolved

    def acted_on(alerts):
        states = []

        class Noting(Action):
            type = "noting"

            def run(self, alert, run):
                states.append(alert.state)

        dispatcher = Dispatcher([Noting(on=("critical",))], "run", print)
        for alert in alerts:
            dispatcher.submit(alert)
        assert dispatcher.close()
        return states

    assert acted_on(still_open) == ["firing"]
    assert acted_on([*still_open, ended(warning)]) == ["firing", "resolved"]


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
@pytest.mark.parametrize("command", ["alerts", "replay", "watch"])
def test_any_name_is_shown_on_one_line_of_any_terminal(tmp_path, monkeypatch, command, encoding):
    name = "outputs/层\nno fault\rfound"
    run = store(tmp_path, job(names=[*NETWORK, name], nan_in=name))
    terminal = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main([command, run]) == 0
    assert rb"in outputs/\u5c42\nno fault\rfound (forward)" in terminal.buffer.getvalue()
    [alert] = ss.open_run(run).alerts()  # as every action gets it
    assert alert.tensor == name and alert.message.splitlines()[0].endswith("(forward)")


def test_prometheus_has_the_scalars_that_follow_a_step():
    state = LiveState()
    state.take(make_step(0, {"scalars/before": [1.0, 1.0]}))
    for rank in range(2):
        state.take(event("scalars", rank, **{"scalars/after": 2.0 + rank}))
    assert gauges(state)["smdebug_stream_tensor", "scalars/after", "mean"] == 2.5


@pytest.mark.parametrize(
    ("value", "shown"), [(400.0, "400"), (12345.6, "12,346"), (0.0000123, "0.000012"), (0, "0")]
)
def test_a_time_has_no_exponent(value, shown):
    assert wording.number(value, digits=2) == shown
