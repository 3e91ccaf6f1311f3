"""The tools, in the order in which one debugs. Their docstrings are what the agent reads."""

from __future__ import annotations

import contextlib
import datetime
import fnmatch
import itertools
import json
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from ...client.diff import diff
from ...errors import Error
from ...events.ranks import to_label
from ...store import thinned
from ...store.files.storage import storage_at
from ...store.manifest import read_manifest
from .. import cards, triage, wording
from ..analysis import explanation
from ..charts.grids import StepRange
from ..triage.harm import onset
from ..web import api
from ..web.run_finder import RunFinder
from ..web.watched_run import WatchedRun
from . import numbers

Answer = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Statistic = Literal["l2", "abs_mean", "mean", "std", "min", "max", "zeros"]

RUNS_AT_ONCE = 15
NAMES_AT_ONCE, NAMES_BYTES = 200, 6500


class Tools:
    """Answers questions about the runs that the finder knows, and about no others."""

    def __init__(self, finder: RunFinder) -> None:
        self._finder = finder

    def all(self) -> list[Callable[..., Answer]]:
        looks = self.list_tensors, self.series, self.compare_ranks
        return [self.list_runs, self.triage, self.explain, *looks, self.diff]

    def list_runs(self, search: str = "", offset: Count = 0) -> Answer:
        """List the runs, newest first, each with its verdict. `search` is a part of the name."""
        runs = self._finder.runs()
        began = {name: _began(runs[name]) for name in runs if search.casefold() in name.casefold()}
        names = sorted(began, key=began.__getitem__, reverse=True)
        listed = []
        for name in names[offset : offset + RUNS_AT_ONCE]:
            when = datetime.datetime.fromtimestamp(began[name], datetime.timezone.utc)
            row: Answer = {"run": name, "began": when.isoformat(timespec="seconds")}
            try:
                status = api.status(self._open(name), api.Query())
                row["state"] = _state(status)
                row |= {key: status[key] for key in ("verdict", "steps", "ranks")}
                if failure := status["heading"]["failure"]:
                    row |= failure["particulars"]
                listed.append(row | {"finding": status["heading"]["title"]})
            except (Error, OSError) as error:
                listed.append(row | {"problem": str(error)})
        return {"runs": listed, **_rest(len(names), offset + RUNS_AT_ONCE)}

    def triage(self, run: str) -> Answer:
        """Say how a run stands: why its job ended, its incidents, and where its time went.

        `ending` is only about how its processes ended, and its `action` is for a scheduler. So a
        job that ended well may still have incidents that spoilt the model. `not_seen` is what
        could not be watched, so a fault there would have raised no incident.
        """
        watched = self._open(run)
        snapshot, verdict = watched.now(), watched.verdict()
        status = api.status(watched, api.Query())
        ending = None if triage.is_running(snapshot.run) else triage.triage(snapshot.run)
        spent = cards.time_and_checks(snapshot.run, snapshot.facts, verbose=False)
        incidents = [
            {"incident": str(number), "severity": each.lead.severity, "rule": each.lead.rule}
            | {"finding": each.title, "step": each.lead.step, "ranks": to_label(each.lead.ranks)}
            | {"began_at_step": onset(each.lead)}
            | _without_empty(role=each.lead.role, tensor=each.lead.tensor)
            for number, each in enumerate(verdict.incidents, 1)
        ]
        return {
            "state": _state(status),
            "verdict": verdict.headline,
            "ending": ending and ending.to_dict(),
            "incidents": incidents,
            "not_seen": verdict.gaps,
            "remarks": [f"{each['rule']}: {each['title']}" for each in status["remarks"]],
            "time": [f"{each['part']}: {each['time']}" for each in spent["shares"]],
            **_without_empty(
                advice=not (incidents or verdict.failure) and spent["advice"],
                roles=snapshot.run.roles(),
                thinned=thinned.describe(snapshot.run.thinned()),
            ),
            "last_step_by_attempt": watched.last_steps(),
        }

    def explain(self, run: str, incident: str | int = "") -> Answer:
        """Tell one incident's story: where it began, the line of code, and what followed.

        `incident` is its number in `triage`, or its id. By default it is the worst.
        """
        watched = self._open(run)
        verdict = watched.verdict()
        if not verdict.incidents:
            return {
                "finding": verdict.no_incident,
                "verdict": verdict.lines + verdict.failure_lines,
            }
        chosen = explanation.find_incident(verdict.incidents, str(incident))
        sections = explanation.explain_incident(watched.now().run, chosen, verdict.incidents)
        listed = [{"title": title, "lines": lines} for title, lines in sections]
        return {"sections": listed, "not_seen": verdict.gaps}

    def list_tensors(
        self, run: str, pattern: str = "*", role: str = "", offset: Count = 0
    ) -> Answer:
        """List the names that `series` takes. `pattern` is a glob such as `scalars/*` or `*attn*`.

        `scalars/` holds what the script logged, `gradients/` the gradients after the exchange,
        `local_gradients/` each rank's own, `outputs/` the layers' outputs, and `routing/` each
        expert's tokens. Only a role that trains has tensors.
        """
        stored = self._open(run, role).now().reader.names
        names = fnmatch.filter([*numbers.MEASURES, *stored], pattern)
        collections = Counter(name.partition("/")[0] for name in stored)
        sizes = itertools.accumulate(len(json.dumps(name)) for name in names[offset:])
        end = offset + max(sum(size < NAMES_BYTES for size in sizes), 1)
        end = min(end, offset + NAMES_AT_ONCE)
        return {
            "collections": [f"{name}/*: {count}" for name, count in collections.items()],
            "names": names[offset:end],
            **_rest(len(names), end),
        }

    def series(
        self,
        run: str,
        name: str = "losses/loss",
        statistic: Statistic | None = None,
        first_step: Count | None = None,
        last_step: Count | None = None,
        rank: Count | None = None,
        attempt: Count | None = None,
        role: str = "",
    ) -> Answer:
        """Give one tensor's or metric's course over the training steps, for all ranks or one.

        `name` is from `list_tensors`. Or it is gradient_norm, learning_rate, memory (without loader
        workers), device_memory, or a time: input, forward, backward, sync, optimizer, or work.
        `statistic` is by default the mean of a loss, a scalar or tokens, and else the l2 norm.
        A long range comes in bins, so narrow it to see single steps. Each restart is an attempt.
        """
        watched = self._open(run, role)
        span = _span(watched, attempt, first_step, last_step)
        return numbers.series(watched, span, name, statistic, rank)

    def compare_ranks(
        self,
        run: str,
        step: Count,
        pattern: str = "*",
        attempt: Count | None = None,
        role: str = "",
    ) -> Answer:
        """Compare the ranks at one training step: their times and losses, and where they differ.

        `pattern` is a glob of tensors' names. Weights, synced gradients and outputs are read in
        rotation, so one step may have only some. Inputs and local gradients differ when healthy.
        """
        watched = self._open(run, role)
        return numbers.ranks_at(watched, _span(watched, attempt, step, step), pattern)

    def diff(
        self,
        run: str,
        other_run: str,
        tolerance: Annotated[float, Field(ge=0, le=1e6)] | None = None,
        role: str = "",
    ) -> Answer:
        """Find the first step, rank and tensor at which two runs part, and the likely cause.

        `tolerance` is the share of a tensor's size by which it may differ. By default none may.
        Only values are compared, not times.
        """
        runs = [self._open(name, role).now().run for name in (run, other_run)]
        found = diff(runs[0], runs[1], tolerance=tolerance)
        thin = _without_empty(
            thinned=[line for own in runs for line in thinned.describe(own.thinned())]
        )
        if difference := found.difference:
            where = {key: getattr(difference, key) for key in ("step", "ranks", "tensor", "cause")}
            return {"same": False, **where, "finding": difference.message, **thin}
        if any(own.damage.files for own in runs):
            raise Error("one of the runs is damaged, so it can't be told")
        finding = wording.agreement(found.steps, tolerance, found.every)
        return {"same": True, "finding": finding, **thin}

    def _open(self, run: str, role: str = "") -> WatchedRun:
        location = self._finder.location_of(run)
        if location is None:
            raise Error(f"there is no run called {run!r:.200}; list_runs gives their names")
        return WatchedRun(location, role, follow=False)


def _state(status: Answer) -> str:
    return "failed" if status["heading"]["failure"] else str(status["state"])


def _span(
    watched: WatchedRun, attempt: int | None, first: int | None, last: int | None
) -> StepRange:
    attempts = watched.last_steps()
    if attempt is not None and attempt not in attempts:
        raise Error(f"attempt {attempt} has no training step; these have: {list(attempts)}")
    whole = api.span_of(watched, api.Query(attempt=attempt))
    wanted = max(first or 0, whole.first), min(whole.last if last is None else last, whole.last)
    if wanted[0] > wanted[1]:
        raise Error(f"attempt {whole.attempt} has only the steps {whole.first} to {whole.last}")
    return whole._replace(first=wanted[0], last=wanted[1])


def _began(location: str) -> float:
    with contextlib.suppress(Error, OSError):
        return float(read_manifest(storage_at(location)).get("created") or 0)
    return 0.0


def _rest(total: int, end: int) -> Answer:
    return {"left_out": f"{total - end:,} more; ask with offset={end}"} if total > end else {}


def _without_empty(**fields: Any) -> Answer:
    return {key: value for key, value in fields.items() if value}
