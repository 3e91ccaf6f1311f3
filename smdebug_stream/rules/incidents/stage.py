"""Turns the findings of all rules into alerts, and groups a cause's effects under its incident.

It does no I/O and reads no clock. A *rule worker* is an actor that runs a group of rules. All
workers read the same stream, each at its own pace.

    worker    on                              becomes
    running   `retire`                        retired: no finding waits for it
    retired   an `offer` that moves it on     running

A finding is *waiting* until its causes are known, and is then *judged*, once. Invariants:

- The findings of one rule are judged in the order of the stream.
- A finding is judged against the causes that were open at its own turn, however far their workers
  have come since. So alerts, ids and incidents don't depend on how the workers interleave.
- A finding waits only for the rules that explain its rule, and for whatever those wait for.
- A cause counts only as far as its worker has come, so a retired worker hides nothing.
- State is bounded. A worker that falls further behind than the bounds allow is not waited for.
  Only that, or retiring a worker, can make a replay differ: it may group alerts that were separate.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct

from ...events.records import Alert
from ...events.roles import from_group_label, group_label
from .findings import (
    AtEvent,
    AtStep,
    Cause,
    Finding,
    FindingDetails,
    Finished,
    Resolved,
    Turn,
    details_of,
)
from .rule_alerts import RuleAlerts

MAX_WAITING = 2000
"""Conditions of one rule that may be queued while waiting for another worker."""
MAX_PAST_CAUSES = 256
"""Closed causes of one rule that are kept for a worker that lags behind."""

Explains = Mapping[str, Mapping[str, Sequence[str]]]
"""For each rule worker, the names of its rules, each with its `explains`."""


class RuleState(Struct):
    """The stage's state for one rule: queued findings, open alerts, and the causes it provides."""

    waiting: list[Finding] = []
    waiting_size: int = 0
    instances: dict[str, RuleAlerts] = msgspec.field(default_factory=dict, name="attempts")
    """By `group_label`."""
    causes: list[Cause] = []


class RuleWorkerState(Struct):
    """The stage's state for one rule worker: how far it has read, and its rules' states."""

    through: int = 0
    """The worker has sent its findings for all stream positions before this one."""
    retired: bool = False
    rules: dict[str, RuleState] = {}
    """Only the rules that have had a finding."""

    def waiting_of(self, rule: str) -> list[Finding]:
        return self.rules[rule].waiting if rule in self.rules else []


class StageState(Struct):
    """The incident stage's checkpoint, which is stored with the run."""

    rule_workers: dict[str, RuleWorkerState] = msgspec.field(default_factory=dict, name="lanes")


class _CauseGraph:
    """The graph of which rules explain which, built from each rule's `explains`."""

    def __init__(self, explains: Mapping[str, Sequence[str]]) -> None:
        self.effects = {
            rule: [effect for effect in effects if effect in explains]
            for rule, effects in explains.items()
        }
        direct = {
            rule: [cause for cause in explains if rule in explains[cause]] for rule in explains
        }
        # A cause has fewer rules upstream than its effect has. Rules in a circle have the same
        # ones, and stay in the order in which they were given.
        in_order = sorted(explains, key=lambda rule: len(_upstream(rule, direct)))
        self._places = {rule: place for place, rule in enumerate(in_order)}
        self._causes = {rule: sorted(direct[rule], key=self.place) for rule in explains}

    def place(self, rule: str) -> int:
        """A rule's index, with causes before effects and the runner's own alerts last."""
        return self._places.get(rule, len(self._places))

    def causes(self, rule: str) -> list[str]:
        """The rules that explain this one, the deepest cause first."""
        return self._causes.get(rule, [])


def _upstream(rule: str, causes: Mapping[str, Sequence[str]]) -> set[str]:
    """A rule, and all that explain it directly or through others."""
    found = {rule}
    unvisited = [rule]
    while unvisited:
        further = set(causes[unvisited.pop()]) - found
        found |= further
        unvisited += further
    return found


class IncidentStage:
    """Orders the findings of all rule workers, and turns them into alerts and incidents."""

    def __init__(self, explains: Explains, state: StageState | None = None) -> None:
        """`state` is a checkpoint from `state()`, of a stage with the same rule workers."""
        saved = _copy(state).rule_workers if state else {}
        self._workers = {worker: saved.get(worker, RuleWorkerState()) for worker in explains}
        self._worker_of = {
            rule: self._workers[worker] for worker in explains for rule in explains[worker]
        }
        self._graph = _CauseGraph(
            {rule: effects for rules in explains.values() for rule, effects in rules.items()}
        )

    def offer(self, worker: str, findings: Iterable[Finding], *, through: int) -> list[Alert]:
        """Add a worker's findings up to position `through`, and return the alerts that are ready.

        Call it with no findings too: other workers' findings may be waiting for this one to
        advance.
        """
        own = self._workers[worker]
        for finding in findings:
            rule = own.rules.setdefault(finding.rule, RuleState())
            rule.waiting.append(finding)
            rule.waiting_size += _size(finding)
        if through > own.through:
            own.through = through
            own.retired = False
        return self._judge_all_ready()

    def retire(self, worker: str) -> list[Alert]:
        """Stop waiting for a worker: it has crashed or is stuck, or the run is closing."""
        self._workers[worker].retired = True
        return self._judge_all_ready()

    def state(self) -> StageState:
        """A checkpoint. It is a copy, so later calls don't change it."""
        return _copy(StageState(self._workers))

    def _judge_all_ready(self) -> list[Alert]:
        rules = [rule for worker in self._workers.values() for rule in worker.rules.values()]
        alerts: list[Alert] = []
        while ready := [rule for rule in rules if rule.waiting and self._is_ready(rule)]:
            first = min(ready, key=lambda rule: self._turn(rule.waiting[0]))
            alerts += self._judge_next(first)
        self._forget_past_causes()
        return alerts

    def _turn(self, finding: Finding) -> Turn:
        return finding.position, self._graph.place(finding.rule)

    def _is_ready(self, rule: RuleState) -> bool:
        """Whether the first of a rule's waiting findings can be judged."""
        finding = rule.waiting[0]
        tracked = rule.instances.get(_label(finding))
        already_open = tracked.open if tracked else {}
        may_fire = any(details.alert.key not in already_open for details in details_of(finding))
        if not may_fire or rule.waiting_size > MAX_WAITING:
            return True
        return all(
            self._has_caught_up(cause, finding) for cause in self._graph.causes(finding.rule)
        )

    def _has_caught_up(self, rule: str, before: Finding) -> bool:
        """Whether all of a rule's findings that come before this one have been judged."""
        worker = self._worker_of[rule]
        if worker.through <= before.position and not worker.retired:
            return False
        waiting = worker.waiting_of(rule)
        return not waiting or self._turn(waiting[0]) >= self._turn(before)

    def _judge_next(self, rule: RuleState) -> list[Alert]:
        finding = rule.waiting.pop(0)
        rule.waiting_size -= _size(finding)
        tracked = rule.instances.setdefault(_label(finding), RuleAlerts())
        turn = self._turn(finding)

        def find_cause(details: FindingDetails) -> Cause | None:
            return self._cause_of(details, finding)

        match finding:
            case AtStep():
                alerts = tracked.at_step(finding, find_cause, _spreading(rule, finding))
            case AtEvent():
                alerts = tracked.at_event(finding.details, find_cause)
            case Resolved():
                alerts = tracked.resolve(finding.key, finding.step, finding.time, finding.message)
            case Finished():
                alerts = []
                del rule.instances[_label(finding)]
                tracked = RuleAlerts()
                turn = (finding.position + 1, 0)  # it still explains what this same record gives
        if self._graph.effects.get(finding.rule):
            _update_causes(rule.causes, tracked, finding, turn)
        return alerts

    def _cause_of(self, details: FindingDetails, finding: Finding) -> Cause | None:
        turn = self._turn(finding)
        for name in self._graph.causes(finding.rule):
            worker = self._worker_of[name]
            if name not in worker.rules or worker.through <= finding.position:
                continue
            for cause in worker.rules[name].causes:
                is_current = cause.attempt == finding.attempt and cause.is_open_at(turn)
                if is_current and cause.can_explain(details, finding.role):
                    return cause
        return None

    def _forget_past_causes(self) -> None:
        for worker in self._workers.values():
            for name, rule in worker.rules.items():
                if not any(cause.closed for cause in rule.causes):
                    continue
                needed_from = min(map(self._next_position, self._graph.effects[name]))
                past = [c for c in rule.causes if c.closed and c.closed[0] >= needed_from]
                kept = set(map(id, past[-MAX_PAST_CAUSES:]))
                rule.causes = [c for c in rule.causes if not c.closed or id(c) in kept]

    def _next_position(self, rule: str) -> int:
        """The earliest stream position at which a rule may still have a finding to be judged."""
        worker = self._worker_of[rule]
        waiting = worker.waiting_of(rule)
        return waiting[0].position if waiting else worker.through


def _label(finding: Finding) -> str:
    return group_label(finding.attempt, finding.role)


def _spreading(rule: RuleState, finding: AtStep) -> str:
    """The incident that the rule had open in another role first, as when a NaN is passed on."""
    others = [
        each.open_incident()
        for label, each in rule.instances.items()
        if label != _label(finding) and from_group_label(label)[0] == finding.attempt
    ]
    is_first = not any(others) or rule.instances[_label(finding)].open_incident()
    return "" if is_first else next(filter(None, others))


def _update_causes(causes: list[Cause], tracked: RuleAlerts, finding: Finding, turn: Turn) -> None:
    """Make the open causes match the open alerts. One whose scope has changed is reopened."""
    unlisted = {
        condition.alert.id: condition
        for condition in tracked.open.values()
        if condition.alert.severity != "info" and condition.alert.mode == "train"
    }
    for cause in causes:
        if cause.closed or (cause.attempt, cause.role) != (finding.attempt, finding.role):
            continue
        if cause.alert_id in unlisted and unlisted[cause.alert_id].scope == cause.scope:
            del unlisted[cause.alert_id]
        else:
            cause.closed = turn
    for condition in unlisted.values():
        alert = condition.alert
        causes.append(
            Cause(
                attempt=finding.attempt,
                role=finding.role,
                alert_id=alert.id,
                incident=alert.incident,
                ranks=alert.ranks,
                began=condition.began,
                scope=condition.scope,
                opened=turn,
            )
        )


def _size(finding: Finding) -> int:
    return max(len(details_of(finding)), 1)


def _copy(state: StageState) -> StageState:
    return msgspec.json.decode(msgspec.json.encode(state), type=StageState)
