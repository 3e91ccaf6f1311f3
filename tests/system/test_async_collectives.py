"""Real collectives that return at once, so that no rank waits in the line that called one."""

import re
from pathlib import Path

from support import JOBS, alarms, run_job, torchrun

SCRIPT = Path(JOBS, "async_collectives.py")


def line_of(text):
    lines = SCRIPT.read_text().splitlines()
    return f"{SCRIPT}:{next(at for at, line in enumerate(lines, 1) if text in line)} in <module>"


def test_the_pending_collective_tells_who_waits_and_where_it_was_called(tmp_path):
    (tmp_path / "a.toml").write_text("rules.hang = { min_seconds = 6, factor = 1 }")
    out = tmp_path / "run"
    run_job(out, torchrun(SCRIPT.name, out), "--config", tmp_path / "a.toml")
    hang = next(alert for alert in alarms(out) if alert.rule == "hang")
    assert hang.ranks == (1,)
    assert f"waiting in all_reduce at {line_of('all_reduce')}: rank 0" in hang.message
    assert re.search(r"it times out in 1,7\d\d s", hang.message)  # Gloo's 30 minutes
    mismatch = next(alert for alert in alarms(out) if alert.rule == "step_mismatch")
    lines = {call["ranks"][0]: call["collective"]["line"] for call in mismatch.evidence["calls"]}
    assert lines[1] == line_of("dist.barrier")
    assert f"The call is at {lines[mismatch.evidence['calls'][0]['ranks'][0]]}." in mismatch.message
