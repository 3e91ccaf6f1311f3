"""From the end of a bad step to the alert in another process."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import smdebug_stream as ss

from .common import JOBS, Row, monitored, smdebug_python, started, wait_for_bus


def measure(folder: Path) -> Iterator[Row]:
    ours, theirs = (
        np.percentile(delays, [50, 99]) * 1e3
        for delays in (_ours(folder / "a"), _smdebug(folder / "b"))
    )
    yield Row(
        "End of a bad step to the alert at a subscriber",
        f"median {ours[0]:.1f} ms, p99 {ours[1]:.1f} ms",
        f"smdebug median {theirs[0]:.0f} ms, p99 {theirs[1]:.0f} ms",
    )


def _ours(out: Path) -> Any:
    command = monitored(
        out, [sys.executable, JOBS / "bad_steps.py", out], "--rule", JOBS / "high_loss.py"
    )
    with started(command, out.with_suffix(".log")) as job:
        wait_for_bus(out)
        feed, seen = ss.subscribe(out), {}
        out.with_suffix(".go").touch()
        for item in feed:
            if isinstance(item, ss.Alert) and (item.rule, item.state) == ("high_loss", "firing"):
                seen[str(item.step)] = time.time()
        job.wait(120)
        return _delays(out, seen)


def _smdebug(out: Path) -> Any:
    with (
        started(
            [smdebug_python(), JOBS / "bad_steps.py", out, "smdebug"], out.with_suffix(".log")
        ) as job,
        started(
            [smdebug_python(), JOBS / "high_loss_smdebug.py", out], out.with_suffix(".rule-log")
        ) as rule,
    ):
        rule.wait(240)
        job.wait(10)
        return _delays(out, json.loads(out.with_suffix(".seen").read_text()))


def _delays(out: Path, seen: dict[str, float]) -> Any:
    return np.array(
        [
            seen[step] - ended
            for step, ended in json.loads(out.with_suffix(".json").read_text()).items()
        ]
    )
