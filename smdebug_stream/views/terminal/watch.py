"""The three ways in which `watch` shows a run: a screen, plain lines, and JSON."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import Error
from ...events.records import Alert, json_safe
from ...events.roles import with_role
from ...events.step import Step
from .. import console
from ..analysis.live import LiveState, has_gradients
from ..analysis.verdict import LiveVerdict, Verdict
from ..wording import number

REDRAW_SECONDS = 0.25
LINE_SECONDS = 2.0
STEP_FIELDS = ("attempt", "role", "mode", "step", "batch", "time", "ranks", "loss")
Items = Iterator[Any]
"""What a subscription gives, and None whenever it has been quiet for a moment."""


def _with_verdicts(items: Items, live: LiveVerdict, report: Callable[[Verdict], None]) -> Items:
    """Pass the items on, and report the verdict when its gaps change or the run goes silent."""
    reported: list[str] = []
    next_check = 0.0
    try:
        for item in items:
            yield item
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + LINE_SECONDS
                verdict = live.now()
                if not verdict.finished and verdict.gaps != reported:
                    reported = verdict.gaps
                    report(verdict)
    except Error:  # the run has gone silent
        report(live.now())
        raise
    live.end()


def as_json(items: Items, live: LiveVerdict) -> None:
    """Print each step, each alert and the verdict as a line of JSON."""

    def report(verdict: Verdict) -> None:
        print(json.dumps({"type": "verdict", **verdict.to_dict()}), flush=True)

    for item in _with_verdicts(items, live, report):
        live.take(item)
        if isinstance(item, Alert):
            print(json.dumps({"type": "alert", **item.to_dict()}), flush=True)
        elif isinstance(item, Step):
            fields = {name: getattr(item, name) for name in STEP_FIELDS}
            fields["gradient_norm"] = item.gradient_norm
            fields["phases"] = item.phases
            print(json.dumps(json_safe({"type": "step", **fields})), flush=True)
    report(live.now())


def as_lines(items: Items, state: LiveState) -> None:
    """Print each alert, a progress line every few seconds and at the end, and the verdict."""
    shown: Step | None = None
    for item in _with_verdicts(items, state.verdict, _print_verdict):
        state.take(item)
        if isinstance(item, Alert):
            print(console.alert_text(item, sys.stdout), flush=True)
        elif state.step and (shown is None or state.step.time - shown.time >= LINE_SECONDS):
            shown = state.step
            _print_progress(state, shown)
    if state.step and state.step is not shown:
        _print_progress(state, state.step)
    _print_verdict(state.verdict.now())


def _print_verdict(verdict: Verdict) -> None:
    print(console.printable("\n".join(verdict.lines)), flush=True)
    for line in verdict.failure_lines:
        print(console.printable_line(line), flush=True)


def _print_progress(state: LiveState, step: Step) -> None:
    """Print a step's numbers. Unknown ones are left out, so "nan" always means not finite."""
    numbers = []
    if "losses/loss" in step:
        numbers.append(f"loss {state.losses[-1]:.4g}")
    if has_gradients(step):
        numbers.append(f"gradient norm {state.norms[-1]:.4g}")
    if not math.isnan(state.steps_per_second):
        numbers.append(f"{number(state.steps_per_second)} steps/s")
    line = f"step {step.step}: {', '.join(numbers) or 'no loss or gradients'}"
    print(console.printable_line(with_role(step.role, line)), flush=True)


def on_screen(items: Items, state: LiveState, title: str) -> None:
    """Keep the terminal's screen up to date until the run ends."""
    from rich.live import Live

    from .dashboard import draw

    with Live(auto_refresh=False, vertical_overflow="crop") as live:

        def redraw(ended: bool) -> None:
            width, height = live.console.size
            live.update(draw(state, title, ended, width, height), refresh=True)

        next_redraw = 0.0
        for item in items:
            state.take(item)
            if time.monotonic() >= next_redraw:
                redraw(ended=False)
                next_redraw = time.monotonic() + REDRAW_SECONDS
        state.verdict.end()
        redraw(ended=True)
