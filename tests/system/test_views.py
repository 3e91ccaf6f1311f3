"""What people look at: `watch`, the report in a real browser, and the exports in their readers."""

import html
import io
import json
import os
import shutil
import urllib.request

import numpy as np
import pytest
from made_runs import event, job, store
from playwright.sync_api import sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from smdebug_stream.operators import Straggler
from support import Bus, cli, close_all, free_port, started, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import smdebug_stream as ss
from smdebug_stream.cli import COMMANDS
from smdebug_stream.testing import make_step, run_rules
from smdebug_stream.views import templates
from smdebug_stream.views.analysis.live import LiveState
from smdebug_stream.views.charts import grids
from smdebug_stream.views.export import report, trace
from smdebug_stream.views.terminal import dashboard

HOSTILE = '</script><script>window.broken=1</script><b>[red]"\x1b[2J'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


def tensors(rank, step):
    """A NaN begins on rank 1 at step 20, and reaches both ranks' gradients."""
    broken = (rank, step) == (1, 20)
    return {
        f"outputs/{HOSTILE}": np.nan if broken else 1.0,
        "losses/loss": np.nan if broken else 2 - step / 30 + rank,
        f"gradients/{HOSTILE}": [3.0, np.nan if step == 20 else 4.0],
        f"scalars/{HOSTILE}": 0.5,
    }


def send(running, steps):
    ranks = [running.rank(rank, 2) for rank in range(2)]
    for step in range(steps):
        for number, rank in enumerate(ranks):
            rank.step(step, tensors(number, step))
    return ranks


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    running = Bus(tmp_path_factory.mktemp("views") / "run")
    close_all(send(running, 30))
    return running.finish().location


def test_the_report_opens_offline_with_no_error_and_names_stay_text(stored, tmp_path):
    assert cli("report", stored, "--out", tmp_path / "report.html").returncode == 0
    problems = []
    requests = []

    def on_console(message):
        if message.type == "error":
            problems.append(message.text)

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        page.on("console", on_console)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector(".heatmaplayer image")

        verdict = f"Non-finite values began on rank 1, step 20, in outputs/{SHOWN} (forward)"
        assert page.inner_text("h1") == verdict
        assert page.evaluate("window.broken") is None
        titles = page.locator(".chart:has(.plot-container) h2 span").all_text_contents()
        assert titles == ["Loss by rank", "Gradient norm", "Gradients by layer", "Scalars"]
        labels = " ".join(page.locator(".chart text, .chart .labels").all_text_contents())
        assert labels.count("<script>window.broken=1</script><b>[red]") == 2
        assert "does not apply: bad_resume (no resume), batch_size" in page.inner_text("main")
    assert problems == []
    assert [url for url in requests if not url.startswith(("file:", "data:", "blob:"))] == []


def test_the_report_escapes_and_shortens_hosts_functions_and_the_runs_name(tmp_path):
    function = {"seconds": 1, "function": HOSTILE + "x" * 9000, "file": HOSTILE, "line": 3}
    items = [
        *job(),
        event("system", host=HOSTILE, samples={f"{HOSTILE}_percent": 5.0}),
        event("profile", 0, steps=2, start=0, functions=[function | {"inside": "{{ 6 * 7 }}"}]),
    ]
    page = report.page(ss.open_run(store(tmp_path, items)), HOSTILE)
    body = page.partition("<main>")[2].partition("</main>")[0]
    assert "<script>" not in body and "\x1b" not in body
    assert html.unescape(body).count(SHOWN) == 5
    assert "<td>{{ 6 * 7 }}</td>" in body
    assert "x" * 5000 in body and "x" * templates.MAX_CHARACTERS not in body


def test_a_spike_survives_binning():
    steps = np.arange(100_000)
    bins = grids.Bins(0, 99_999, 500)
    grid = grids.Grid(1, bins)
    grid.add(0, steps, np.where(steps == 54_321, 9.0, 1.0))
    assert len(bins) == 500
    assert np.flatnonzero(grid.high[0] == 9).tolist() == [54_321 // 200]
    assert (grid.low == 1).all()


def screen(items, height=30):
    state = LiveState()
    console = Console(file=io.StringIO(), width=160)
    for item in items:
        state.take(item)
    console.print(dashboard.draw(state, "[bold]run", False, 160, height))
    return console.file.getvalue()


def test_the_screen_leads_with_the_incident_and_names_stay_text(stored):
    run = ss.open_run(stored)
    text = screen([*run.steps(), *run.alerts()])
    assert f"began on rank 1, step 20, in outputs/{SHOWN}" in text
    assert "[bold]run" in text and "\x1b" not in text
    assert [line.split()[0] for line in text.splitlines() if "◀ non_finite" in line] == ["1"]


def test_of_hundreds_of_ranks_the_slow_one_comes_first():
    slow = np.arange(300) == 217
    phases = {"input": 0.01 + 0.1 * slow, "sync": 0.1 * ~slow}
    steps = [make_step(i, phases=phases) for i in range(25)]
    lines = screen([*steps, *run_rules(Straggler(), steps)]).splitlines()
    assert len(lines) <= 30
    header = next(index for index, line in enumerate(lines) if "ms a step" in line)
    assert lines[header + 1].split()[0] == "217"


def test_watch_prints_lines_off_a_terminal_and_json_for_pipes(stored):
    lines = cli("watch", stored).stdout
    assert "CRITICAL non_finite" in lines and "\x1b" not in lines
    assert "step 29: loss 1.533, gradient norm 5" in lines
    items = list(map(json.loads, cli("watch", stored, "--json").stdout.splitlines()))
    assert [item["step"] for item in items if item["type"] == "step"] == list(range(30))
    assert [item["ranks"] for item in items if item["type"] == "alert"] == [[1]]
    assert (items[-1]["type"], items[-1]["state"]) == ("verdict", "incidents")
    assert items[-1]["headline"] in lines


def test_tensorboards_reader_reads_the_export(stored, tmp_path):
    assert cli("export", stored, "--tensorboard", tmp_path).returncode == 0
    board = EventAccumulator(str(tmp_path / "train")).Reload()
    losses = [event.value for event in board.Scalars("loss/rank_0")]
    assert losses == pytest.approx(2 - np.arange(30) / 30)
    [alert] = board.Tensors("alerts/non_finite/text_summary")
    assert alert.step == 20 and b"&lt;script&gt;" in alert.tensor_proto.string_val[0]


def scrape(port):
    """Each sample's value, by its name and its labels' values. Empty while nothing listens."""
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=5) as answer:
            families = text_string_to_metric_families(answer.read().decode())
    except OSError:
        return {}
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_prometheuss_parser_reads_the_live_endpoint(bus):
    running = bus()
    port = free_port()
    ranks = send(running, 25)

    def caught_up():
        found = scrape(port)
        alerted = any(name == "smdebug_stream_open_alerts" for name, *_ in found)
        return found if alerted and found.get(("smdebug_stream_step",)) == 24 else None

    with started(["smdebug-stream", "export", running.out, "--prometheus", port]) as process:
        found = wait_until(caught_up)
        close_all(ranks)
        running.finish()
        assert process.wait(30) == 0
    assert found["smdebug_stream_loss", "1"] == pytest.approx(2.2)
    assert round(found[("smdebug_stream_gradient_norm",)], 9) == 5
    assert found["smdebug_stream_open_alerts", "1", "non_finite", "critical"] == 1
    assert found["smdebug_stream_verdict", "incidents"] == 1
    assert found["smdebug_stream_tensor", "mean", f"scalars/{HOSTILE}"] == 0.5


def test_a_failed_view_leaves_the_file_that_was_there(stored, tmp_path):
    earlier = f"{trace.OPENING}]}}"
    (tmp_path / "trace.json").write_text(earlier)
    result = cli("trace", stored, "--out", tmp_path / "trace.json", "--steps", "500:600")
    assert "no spans in those steps" in result.stderr and os.listdir(tmp_path) == ["trace.json"]
    assert (tmp_path / "trace.json").read_text() == earlier


def test_help_has_examples_and_imports_nothing_heavy():
    for command in COMMANDS:
        result = cli(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert f"smdebug-stream {command}" in result.stdout.partition("examples:")[2]
        assert "numpy" not in result.stderr
