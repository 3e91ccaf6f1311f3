"""An incident that is over is told as such, and a cut-off or damaged run reassures no one."""

import dataclasses
import json
import re

import pytest
from made_runs import event, job, store

import smdebug_stream as ss
from smdebug_stream.cli import main
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.views import cards
from smdebug_stream.views.analysis.facts import Facts
from smdebug_stream.views.analysis.live import LiveState
from smdebug_stream.views.analysis.verdict import judge
from smdebug_stream.views.export import report
from smdebug_stream.views.terminal import summary
from smdebug_stream.views.web import api
from smdebug_stream.views.web.api import NothingToShow, Query
from smdebug_stream.views.web.watched_run import WatchedRun

pytestmark = pytest.mark.filterwarnings("ignore:.*is damaged")
HUNG = "the job hung at step 2: rank 1 was stuck in input"


def hang(step=2):
    beats = [
        dataclasses.replace(event("heartbeat", rank, phase=phase, cpu=0), step=step)
        for rank, phase in enumerate(["sync", "input"])
    ]
    return [*beats, event("tick", idle=31)]


def with_a_hang(items):
    """Of a job on two ranks, before step 2."""
    return [*items[:4], *hang(), *items[4:]]


def restarted(items):
    def again(item):
        if isinstance(item, ss.Event):
            return dataclasses.replace(item, attempt=1)
        return item, {"key": item._record.key._replace(attempt=1)}

    return list(map(again, items))


def test_a_nan_comes_before_a_hang_that_is_over_in_every_view(tmp_path, capsys):
    run = store(tmp_path, with_a_hang(job(2, nan_in="outputs/a")))
    _, first, second, *_ = summary.describe(ss.open_run(run))
    assert first.startswith("critical non_finite: non-finite values began")
    assert second == f"critical hang (resolved): {HUNG}"
    status = api.status(WatchedRun(run, follow=False), Query())
    assert status["heading"]["title"].startswith("Non-finite values began")
    assert status["incidents"][1]["title"].lower() == f"{HUNG} (resolved)"
    assert "<h1>Non-finite values began" in report.page(ss.open_run(run))
    for words, told in ([], "critical non_finite"), (["2"], HUNG):
        assert main(["explain", run, *words]) == 0
        assert told in capsys.readouterr().out.partition("\n\n")[0]


def test_a_hang_that_is_over_heads_a_run_only_in_the_past_tense(tmp_path):
    run = store(tmp_path, with_a_hang(job(2)), finish=False)
    heading = api.status(WatchedRun(run, follow=False), Query())["heading"]
    assert heading["title"].lower() == f"{HUNG} (resolved)"
    assert heading["level"] == "warning"


def test_a_hang_that_ended_the_job_is_in_the_past_but_not_resolved(tmp_path):
    run = store(tmp_path, [*job(2, steps=2)[:-2], *hang()])
    assert summary.describe(ss.open_run(run))[1] == f"critical hang: {HUNG}"


def test_an_incident_is_over_once_the_job_trains_again_after_a_restart(tmp_path):
    stuck = [*job(2, steps=2)[:-2], *hang()]
    run = store(tmp_path / "waits", [*stuck, *restarted(job(2)[:2])], finish=False)
    assert summary.describe(ss.open_run(run))[1].startswith("critical hang: the job hangs")

    run = store(tmp_path / "trains", [*stuck, *restarted(job(2, nan_in="outputs/a"))])
    _, first, second, *_ = summary.describe(ss.open_run(run))
    assert first.startswith("critical non_finite")
    assert second == f"critical hang (before a restart): {HUNG}"
    state = LiveState()
    for item in ss.subscribe(run):
        state.take(item)
    assert [alert.rule for alert in state.open.values()] == ["non_finite"]


def test_the_reports_loss_keeps_a_nan_in_steps_that_a_restart_repeated(tmp_path):
    run = store(tmp_path, [*job(nan_in="losses/loss"), *restarted(job())])
    loss = re.search('type="application/json">(.*?)</script>', report.page(ss.open_run(run)))[1]
    assert [trace["name"] for trace in json.loads(loss)["data"]] == [
        "rank 0",
        "not finite from step 5, on rank 0",
    ]


def verdict_of(*items):
    facts = Facts()
    for item in items:
        facts.take(item)
    return judge(facts)


def fired(rule, severity, step):
    words = f"{rule} at {step}"
    return ss.Alert(
        id=words, incident=rule, rule=rule, severity=severity, step=step, time=0, message=words
    )


def over(alert):
    ending = {"id": f"end of {alert.id}", "state": "resolved", "evidence": {"resolves": alert.id}}
    return alert, dataclasses.replace(alert, step=alert.step + 1, **ending)


def test_what_goes_on_comes_first_and_then_the_latest_of_what_is_over():
    verdict = verdict_of(
        *over(fired("hang", "critical", 1)),
        *over(fired("non_finite", "critical", 3)),
        *over(fired("loss_spike", "warning", 5)),
        fired("straggler", "warning", 7),
    )
    rules = [incident.lead.rule for incident in verdict.incidents]
    assert rules == ["straggler", "non_finite", "hang", "loss_spike"]


def test_a_hang_that_has_come_back_is_told_where_it_is():
    verdict = verdict_of(*over(fired("hang", "critical", 1)), fired("hang", "critical", 9))
    assert cards.heading(verdict)[:2] == ("critical", "Hang at 9")


@pytest.mark.parametrize("flaw", ["not finished", "damaged"])
def test_no_view_says_that_a_cut_off_or_damaged_run_had_no_trouble(tmp_path, capsys, flaw):
    if flaw == "damaged":
        run = store(tmp_path, job(nan_in="outputs/a"))
        max(tmp_path.glob("alerts/*")).unlink()
    else:
        run = store(tmp_path, job()[:-1], finish=False)
    watched = WatchedRun(run, follow=False)
    with pytest.raises(NothingToShow) as refusal:
        api.incident(watched, Query())
    said = {
        "summary": "\n".join(summary.describe(ss.open_run(run))),
        "report": report.page(ss.open_run(run)).partition("</main>")[0],
        "incidents": str(refusal.value),
    }
    for command, *words in ["alerts"], ["explain"], ["explain", "1"]:
        main([command, run, *words])
        printed = capsys.readouterr()
        said[" ".join([command, *words])] = (printed.out or printed.err).splitlines()[0]
    for view, text in said.items():
        assert flaw in text.lower(), view
    text = "\n".join([*said.values(), *api.time_and_checks(watched, Query())["checks"]])
    for comfort in "has no incident", "is no incident", "no problems", "passed:":
        assert comfort not in text


def test_a_resumed_run_that_is_cut_off_has_passed_no_rule(tmp_path):
    run = store(tmp_path, [*job(), event("end"), *restarted(job()[:-1])], finish=False)
    assert not any(line.startswith("passed") for line in summary.describe(ss.open_run(run)))


@pytest.mark.parametrize(
    "trouble", [event("dropped", 0, frames=3), event("fault", 0, where="sending", error="?")]
)
def test_the_monitors_trouble_is_counted_though_no_rule_told_of_it(tmp_path, trouble):
    run = Inspection(store(tmp_path, [*job(), trouble]))
    facts = Facts.of(run, 0)
    facts.alerts.clear()
    assert "monitor: 1 problem" in "\n".join(summary.checks(run, facts, verbose=False))


def test_the_verdict_counts_dropped_frames_and_says_while_the_rules_are_held_up():
    held_up = event("fault", where="feeding the rules", error="The store is away.")
    dropped = [event("dropped", rank, frames=3, why="full") for rank in (0, 1, 1)]
    assert [spot.missing for spot in verdict_of(held_up, *dropped).blind_spots] == [
        "Frames of ranks 0, 1 were dropped: 6 in all.",
        "The rules are held up, and have not seen the latest steps.",
    ]
    assert not verdict_of(held_up, event("fault", where="feeding the rules", over=True)).blind_spots
