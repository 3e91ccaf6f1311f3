"""Collects the facts that a run's verdict is computed from, out of stored or live data.

Adding an item a second time changes nothing, so the two sources may overlap.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...client import rotation
from ...events.catalog import TensorInfo
from ...events.ranks import from_label
from ...events.records import Alert, Event
from ...events.step import Step, catalog_of, group_labels_of, longest_period
from ...store.inspection import Inspection
from ...store.run import Run, with_all_roles
from ..triage import JobHistory, Triage, triage

FEEDING_THE_RULES = "feeding the rules"
"""The `where` of a `fault` event that only delays the rules, and loses no data."""
_XGBOOST_COLLECTIONS = frozenset(("feature_importance", "trees"))
_XGBOOST_CV_COLLECTIONS = frozenset(("losses", "scalars"))
"""`xgboost.cv` exposes no booster. It is recognized by having only these, and the metric below."""
_TRAINING_METRIC = "scalars/train-"
_EVENTS = ("join", "exit", "note", "fault", "dropped", "coverage", "other_optimizers")
_COLUMNS = ["attempt", "mode", "step", "rank", "world", "late", "missing", "clock", "data_group"]


def without_unfinished(run: Run, rows: pa.Table) -> pa.Table:
    """Drop the rows of training steps that their rank began but did not finish."""
    key = ["attempt", "step", "rank"]
    signals = run.table("signals", [*key, "unfinished"])
    unfinished = signals.filter(signals["unfinished"]).select(key)
    return rows.join(unfinished, key, join_type="left anti") if len(unfinished) else rows


@dataclass
class AttemptFacts:
    """The ranks and training steps seen in one attempt. Each restart of the job is an attempt."""

    world: int = 0
    steps: int = 0
    first: int = 0
    latest: int = -1
    joined: set[int] = field(default_factory=set)
    exited: set[int] = field(default_factory=set)
    last_step: dict[int, int] = field(default_factory=dict)
    """By rank, the last step that it sent."""
    first_missed: dict[int, int] = field(default_factory=dict)
    """By rank, the first step that the rules judged without it."""

    def miss(self, ranks: Iterable[int], step: int) -> None:
        for rank in ranks:
            self.first_missed[rank] = min(step, self.first_missed.get(rank, step))


class Facts:
    """A running summary of a run: its progress, alerts, damage, and what could not be recorded.

    Its steps, ranks and tensors are those of one role. `other_roles` has those of the rest.
    """

    def __init__(self, role: str | None = None) -> None:
        """With no `role`, it is of the first that it hears of."""
        self.role = role
        self.other_roles: dict[str, Facts] = {}
        self.finished = False
        self.ending: Triage | None = None
        """Why the job ended, once the run is finished and has a record of that."""
        self.damaged: dict[str, str] = {}
        """By file, what is wrong with it."""
        self.unchecked_files = 0
        self.has_checksums = True
        self.skipped_steps = False
        """Whether this live view fell behind, and missed some steps."""
        self.attempts: dict[int, AttemptFacts] = defaultdict(AttemptFacts)
        self.alerts: dict[str, Alert] = {}
        self.coverage: dict[str, dict[int, list[Mapping[str, Any]]]] = defaultdict(dict)
        """By rule and attempt, the runner's final reports of how much the rule checked."""
        self.rules: list[str] = []
        """The rules that the run was started with, as far as their names are stored."""
        self.notes: dict[str, None] = {}
        """The ranks' notes on what they can't record, as an ordered set."""
        self.absent_tasks = ""
        """A message that some of the job's tasks never reached the bus, with the likely cause."""
        self.faults: dict[str, str] = {}
        """The monitor's own errors, by what it was doing."""
        self.dropped: dict[tuple[int, int, float, str], int] = {}
        """How many frames were dropped, by rank, attempt, time and cause."""
        self.collections: set[str] = set()
        """The collections that have a tensor that is not empty."""
        self.has_shards = False
        self.has_groups = False
        self.has_no_peers = False
        """Whether all ranks are known to work on the same data, as a pipeline's do."""
        self.has_other_optimizers = False
        """Whether some weights belong to another optimizer than the one that counts the steps."""
        self.why_unwatched = ""
        """Advice from a process that may have trained without being monitored."""
        self.on_gpu = False
        self.has_rotation = False
        """Whether some tensors were read in rotation, and so not at every step."""
        self._has_training_metric = False
        self._entries_taken = 0

    @classmethod
    def of(cls, run: Inspection, seconds: float) -> Facts:
        """Read a stored run. `seconds` limits the time spent on other files' checksums."""
        run = run.of_role()
        facts = cls._of_steps(run)
        others = [role for role in run.roles() if role != run.role]
        facts.other_roles = {role: cls._of_steps(run.of_role(role)) for role in others}
        facts.finished = run.finished
        facts.rules = [rule["name"] for rule in run.manifest.get("rules", ()) if not rule["path"]]
        facts.alerts = {alert.id: alert for alert in run.alerts()}
        for event in with_all_roles(run).events(*_EVENTS):
            facts.take(event)
        if run.finished and (history := JobHistory.of(run)).has_an_end:
            facts.ending = triage(run, history)
        facts.unchecked_files = run.check(seconds)
        facts.has_checksums = run.has_checksums
        facts.damaged = run.damage.files
        return facts

    @classmethod
    def _of_steps(cls, run: Inspection) -> Facts:
        facts = cls(run.role)
        steps = run.table("steps", _COLUMNS)
        trained = steps.filter(pc.equal(steps["mode"], "train"))
        facts._take_table(without_unfinished(run, trained))
        facts._take_catalog(run.snapshot.catalog.of_role(run.role or ""))
        facts.has_rotation = any(
            len(rotation.periods(run, each)[0]) for each in ("outputs", "weights")
        )
        return facts

    def by_role(self) -> dict[str, Facts]:
        """Its own role first."""
        for other in self.other_roles.values():
            other.finished, other.notes = self.finished, self.notes
        return {self.role or "": self, **self.other_roles}

    @property
    def steps(self) -> int:
        return sum(attempt.steps for attempt in self.attempts.values())

    @property
    def one_rank(self) -> bool:
        return all(attempt.world <= 1 for attempt in self.attempts.values())

    @property
    def one_batch(self) -> bool:
        """Whether all ranks work on the same batch, so there is no data parallelism to check."""
        return self.one_rank or self.has_no_peers

    @property
    def is_booster(self) -> bool:
        """Whether the job trains XGBoost's trees, and not a neural network."""
        if self.collections & _XGBOOST_COLLECTIONS:
            return "gradients" not in self.collections
        return self._has_training_metric and self.collections <= _XGBOOST_CV_COLLECTIONS

    def clear_rule_results(self) -> None:
        """Drop the stored alerts and coverage, so that a replay's can take their place."""
        self.alerts.clear()
        self.coverage.clear()
        self.rules = []
        self.faults.pop("running rules", None)
        self.faults.pop(FEEDING_THE_RULES, None)

    def take(self, item: Step | Alert | Event) -> None:
        """Add an item from a subscription or a replay."""
        if isinstance(item, Alert):
            self.alerts[item.id] = item
        elif isinstance(item, Event):
            self._take_event(item)
        elif item.mode == "train":
            self._of_role(item.role)._take_step(item)

    def _of_role(self, role: str) -> Facts:
        if self.role in (None, role):
            self.role = role
            return self
        if role not in self.other_roles:
            self.other_roles[role] = Facts(role)
        return self.other_roles[role]

    def _take_event(self, event: Event) -> None:
        data = event.data
        match event:
            case Event(kind="join", rank=int(rank)):
                attempt = self._of_role(event.role).attempts[event.attempt]
                attempt.joined.add(rank)
                attempt.world = data["world"]
            case Event(kind="exit", rank=int(rank)):
                self._of_role(event.role).attempts[event.attempt].exited.add(rank)
            case Event(kind="note") if data.get("about") == "unseen":
                self.notes[str(data.get("text"))] = None
            case Event(kind="note") if data.get("about") == "hosts":
                self.absent_tasks = str(data.get("text"))
            case Event(kind="note") if data.get("about") == "unwatched":
                self.why_unwatched = str(data.get("text"))
            case Event(kind="fault") if not data.get("over"):
                self.faults[str(data.get("where"))] = str(data.get("error"))
            case Event(kind="fault") if data.get("where") == FEEDING_THE_RULES:
                self.faults.pop(FEEDING_THE_RULES, None)
            case Event(kind="dropped"):
                key = event.rank or 0, event.attempt, event.time, str(data.get("why"))
                self.dropped[key] = data.get("frames", 1)
            case Event(kind="other_optimizers"):
                self.has_other_optimizers = True
            case Event(kind="coverage"):
                for rule, entry in data.items():
                    self.coverage[rule].setdefault(event.attempt, []).append(entry)

    def _take_step(self, step: Step) -> None:
        attempt = self.attempts[step.attempt]
        if step.step <= attempt.latest:
            return
        attempt.world = step.world_size
        attempt.first = attempt.first if attempt.steps else step.step
        attempt.latest = step.step
        attempt.steps += 1
        attempt.last_step.update(dict.fromkeys(step.ranks.tolist(), step.step))
        attempt.miss(step.missing, step.step)
        self.has_groups = self.has_groups or bool(step.data_groups)
        self.has_rotation = self.has_rotation or longest_period(step) > 1
        self._take_groups(group_labels_of(step))
        self._take_catalog(catalog_of(step))

    def _take_groups(self, labels: Iterable[str]) -> None:
        self.has_no_peers = not self.has_groups and (self.has_no_peers or any(labels))

    def _take_catalog(self, entries: list[TensorInfo]) -> None:
        """Note the kinds of tensors. A catalog only grows, so old entries are skipped."""
        for entry in entries[self._entries_taken :]:
            if 0 not in entry.shape:
                self.collections.add(entry.name.partition("/")[0])
            self.has_shards |= bool(entry.shards)
            self._has_training_metric |= entry.name.startswith(_TRAINING_METRIC)
        self._entries_taken = max(self._entries_taken, len(entries))

    def _take_table(self, trained: pa.Table) -> None:
        def grouped(table: pa.Table, keys: list[str], *sums: tuple[str, str]) -> list[Any]:
            return list(table.group_by(["attempt", *keys]).aggregate(list(sums)).to_pylist())

        totals = ("step", "count_distinct"), ("step", "min"), ("step", "max"), ("world", "max")
        for row in grouped(trained, [], *totals):
            attempt = self.attempts[row["attempt"]]
            attempt.steps = row["step_count_distinct"]
            attempt.first = row["step_min"]
            attempt.latest = row["step_max"]
            attempt.world = row["world_max"]
        for row in grouped(trained, ["rank"], ("step", "max")):
            self.attempts[row["attempt"]].last_step[row["rank"]] = row["step_max"]
        for row in grouped(trained, ["missing"], ("step", "min")):
            self.attempts[row["attempt"]].miss(from_label(row["missing"]), row["step_min"])
        for row in grouped(trained.filter(trained["late"]), ["rank"], ("step", "min")):
            self.attempts[row["attempt"]].miss([row["rank"]], row["step_min"])
        groups = pc.unique(trained["data_group"]).to_pylist()
        self.has_groups = any(len(from_label(label)) > 1 for label in groups)
        self._take_groups(groups)
        self.on_gpu = any(clock != "host" for clock in pc.unique(trained["clock"]).to_pylist())
