"""Reduces a subscription's items to what a tracker gets: points, notices and the outcome."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

import numpy as np

from ...errors import Error
from ...events.ranks import to_label
from ...events.records import SEVERITIES, Alert
from ...events.step import Step
from ...store.inspection import Inspection
from .. import cards, wording
from ..analysis import lost_time
from ..analysis.facts import Facts
from ..analysis.live import LiveState, has_gradients, work_seconds
from ..console import printable
from .tracker import Notice, Outcome, Point

DENSE_POINTS = 1000
"""So many steps get a point each. Later points are `POINT_SECONDS` apart."""
POINT_SECONDS = 1.0
MAX_NOTICES = 200
MAX_TEXT = 4000


class Summarizer:
    """Turns one role's steps into points, and all roles' alerts into notices.

    A point that stands for several steps has their lowest minimum and their highest maximum.
    """

    def __init__(self, run: str, role: str | None) -> None:
        self._run = run
        self._state = LiveState(run, role)
        self._points = 0
        self._sent_at = -math.inf
        self._held: Point | None = None
        self._notified: dict[str, Alert] = {}
        """By incident, the alert of its latest notice."""
        self._notices = 0

    def take(self, item: object) -> Iterator[Point | Notice]:
        self._state.take(item)
        if isinstance(item, Step) and item is self._state.step:
            self._hold(item)
            if self._points < DENSE_POINTS or item.time - self._sent_at >= POINT_SECONDS:
                yield from self._release()
        elif isinstance(item, Alert) and self._is_news(item) and self._notices < MAX_NOTICES:
            self._notified[item.incident] = item
            self._notices += 1
            yield _notice(item)

    def end(self) -> Iterator[Point | Outcome]:
        """Call it after the subscription's last item."""
        yield from self._release()
        self._state.verdict.end()
        verdict = self._state.verdict.now()
        heading = cards.heading(verdict)
        fields: dict[str, str | int] = {
            "verdict": verdict.state,
            "headline": _text(heading.title),
            "incidents": len(verdict.incidents),
        }
        if failure := verdict.failure:
            fields |= {"cause": failure.cause, "action": failure.action}
            fields |= {"hosts": _text(",".join(failure.hosts))} if failure.hosts else {}
        lines = [*verdict.failure_lines, *verdict.lines]
        lines += [each.title for each in verdict.incidents]
        yield Outcome(heading.level, _text("\n".join(lines)), fields, self._totals())

    def _hold(self, step: Step) -> None:
        values = _values_of(step)
        serious = [each for each in self._state.open.values() if each.severity != "info"]
        values["open_incidents"] = len({each.incident for each in serious})
        values = {name: float(value) for name, value in values.items() if math.isfinite(value)}
        for name, earlier in self._held.values.items() if self._held else ():
            if name.endswith(("/min", "/max", "/non_finite")):
                extreme = min if name.endswith("/min") else max
                values[name] = extreme(earlier, values.get(name, earlier))
        self._held = Point(step.step, step.time, values)

    def _release(self) -> Iterator[Point]:
        point, self._held = self._held, None
        if point:
            self._points += 1
            self._sent_at = point.time
            yield point

    def _is_news(self, alert: Alert) -> bool:
        last = self._notified.get(alert.incident)
        if alert.state == "resolved":
            return last is not None and alert.evidence.get("resolves") == last.id
        known = last.severity if last and last.state == "firing" else "info"
        return SEVERITIES.index(alert.severity) > SEVERITIES.index(known)

    def _totals(self) -> dict[str, float]:
        try:
            run = Inspection(self._run).of_role()
        except Error:  # a bus's address
            return {}
        parts = lost_time.breakdown(run, Facts.of(run, seconds=0))
        names = {part: "total_seconds/" + re.sub(r"\W", "_", part) for part in parts}
        return {names[part]: seconds for part, seconds in parts.items() if seconds}


def name_of(run: str) -> str:
    """What a tracker calls the run."""
    return printable(os.path.basename(run.rstrip("/")))


def _values_of(step: Step) -> dict[str, float]:
    work = work_seconds(step)
    by_rank = {"step_seconds": step.duration, "work_seconds": work}
    values = {f"phase_seconds/{phase}": own.mean() for phase, own in step.phases.items()}
    values |= {"ranks/reporting": len(step.ranks), "ranks/slowest": step.ranks[work.argmax()]}
    if "losses/loss" in step:
        by_rank["loss"] = step.loss[step["losses/loss"].present]
        values["ranks/non_finite"] = np.isnan(by_rank["loss"]).sum()
    local = step.select("local_gradients/*")
    if local.names.size:
        squares = np.where(local.present, local.l2, 0) ** 2
        is_sound = local.present.any(axis=1) & ~local.non_finite.any(axis=1)
        by_rank["local_gradient_norm"] = np.sqrt(squares.sum(axis=1))[is_sound]
    if has_gradients(step):
        values["gradient_norm"] = step.gradient_norm
    for name, own in by_rank.items():
        if (finite := own[np.isfinite(own)]).size:
            values |= {f"{name}/min": finite.min(), f"{name}/max": finite.max()}
            values[f"{name}/median"] = np.median(finite)
    return values


def _notice(alert: Alert) -> Notice:
    where = {"role": alert.role, "ranks": to_label(alert.ranks), "tensor": alert.tensor}
    fields: dict[str, str | int] = {
        "incident": alert.incident,
        "rule": alert.rule,
        "state": alert.state,
        "severity": alert.severity,
        "step": alert.step,
        **{key: _text(value) for key, value in where.items() if value},
    }
    title = f"{wording.level(alert)}: {alert.rule} at step {alert.step}"
    return Notice(alert, _text(title), _text(wording.message(alert)), fields)


def _text(text: str) -> str:
    return printable(text)[:MAX_TEXT]
