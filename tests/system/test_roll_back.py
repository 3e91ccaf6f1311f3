"""`--roll-back` on real jobs, one for each set-up."""

import json

import pytest
import roll_back_trials
from browser import chromium, serving, settle, tab
from support import accounts, alarms, cli, python, run_job, torchrun

import smdebug_stream as ss
from smdebug_stream.views.triage.checkpoints import survey


def returns_of(folder):
    """The run's alerts of returns, once they are checked against the ranks' own accounts."""
    run = ss.open_run(folder / "run")
    found = [alert for alert in alarms(run) if alert.rule == "roll_back"]
    told = [[each.evidence["snapshot"], each.evidence["last_step"] + 1] for each in found]
    for account in accounts(folder):
        assert account["returns"] == told and len(told) == len(account["faults"])
    for alert, fault in zip(found, account["faults"], strict=True):
        first, last = alert.evidence["snapshot"], alert.evidence["last_step"]
        assert first <= fault <= last
        assert alert.evidence["batches"] == last + 1 - first
    assert not run.events("fault")
    return found


def test_each_kind_of_harm_under_ddp(tmp_path):
    folder = tmp_path
    job = torchrun("wrecked.py", "ddp", folder, "nan", "flip", "spike")
    result = run_job(folder / "run", job, "--roll-back", "--stop-on", "critical", ray=True)
    found = returns_of(folder)
    run = ss.open_run(folder / "run")
    causes = [alert for alert in alarms(run) if alert.rule != "roll_back"]
    assert [each.rule for each in causes] == ["non_finite", "replica_divergence", "loss_spike"]
    assert [each.incident for each in found] == [each.incident for each in causes]
    assert len({(folder / f"{rank}.log").read_text().split()[-1] for rank in (0, 1)}) == 1

    summary = result.stderr.partition("3 incidents")[2]
    assert summary.count("rolled back to step") == 3 and "steps undone by a roll-back" in summary
    assert "step-69.pt at step 69, " in found[0].message
    assert "step-70.pt at step 70 (spoilt)" in found[0].message
    assert [each.level for each in survey(run).checkpoints.values()] == ["sound", "spoilt"]
    verdict = json.loads(cli("triage", folder / "run", "--json").stdout)
    assert verdict["cause"] == "none"

    with serving(folder / "run") as server, chromium() as browser:
        with tab(browser, server.address) as page:
            settle(page)
            plot = page.locator("section.card", has_text="Loss by rank").locator(".js-plotly-plot")
            shapes = plot.first.evaluate("(plot) => plot.layout.shapes")
    undone = [each for each in shapes if each.get("label", {}).get("text") == "undone"]
    shaded = [(each["x0"] + 0.5, each["x1"] - 0.5) for each in undone]
    assert shaded == [(each.evidence["snapshot"], each.evidence["last_step"]) for each in found]


@pytest.mark.parametrize("set_up", ["fsdp", "horovod", "trainer", "lightning"])
def test_a_nan_under(tmp_path, set_up):
    arguments = "wrecked.py", set_up, tmp_path, "nan"
    job = python(*arguments) if set_up == "lightning" else torchrun(*arguments)
    if set_up == "horovod":
        job = ["horovodrun", "-np", 2, "--gloo", *python(*arguments)]
    run_job(tmp_path / "run", job, "--roll-back")
    assert len(returns_of(tmp_path)) == 1
    assert [alert.rule for alert in alarms(tmp_path / "run")] == ["non_finite", "roll_back"]


def test_a_bus_that_dies_having_told_only_some_ranks_to_return(tmp_path):
    assert "ray::MergeActor told" in roll_back_trials.trial(2, tmp_path)


def test_another_framework_is_stopped_at_its_first_step(tmp_path):
    script = (
        "import xgboost as x; x.train({}, x.DMatrix([[0], [1]], label=[0, 1]), 50); print('end')"
    )
    result = run_job(tmp_path / "run", ["python", "-c", script], "--roll-back", status=86)
    assert "--roll-back works with PyTorch, not with xgboost" in result.stderr
    assert "end" not in result.stdout
