"""Feeds steps and events to a group of rules. The same code runs live, in a replay and in tests.

Each role in each attempt (one start of the job) gets fresh rule instances. A rule that raises is
disabled, and the others go on. What they find goes to the incident stage, which makes the alerts.
"""

from __future__ import annotations

import base64
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from ..events.catalog import matches
from ..events.records import Alert, Event, Metric
from ..events.roles import as_seen_by, from_group_label, group_label, with_role
from ..events.step import Step, is_unfinished
from ..masking import masked
from ..protocol.roll_back import HarmReport
from .debounce import Debouncer
from .hosts import RankHosts
from .incidents.findings import Finding, Finished, details_of
from .operator import Operator, overrides

FOR_ALL_ATTEMPTS = ("tick", "job", "signal", "stop")
PATTERN_STEPS = 20
"""A pattern that has matched no tensor in this many steps is reported."""
LIVE_ATTEMPTS = 2
"""Attempts whose rules are kept, since one attempt's exits may arrive after the next has begun."""

MakeRules = Callable[[], Sequence[Operator]]
"""A factory that returns new rule instances at each call."""

ARRAY_KEY = "__array__"
NUMERIC_KINDS = "biuf"


@dataclass
class RuleOutput:
    """The findings and metrics that the rules produced for one record of the stream."""

    findings: list[Finding] = field(default_factory=list)
    """For the incident stage."""
    records: list[Metric | Event] = field(default_factory=list)
    """For the stream: metrics, and at the end of the run the `coverage` event."""
    want_everything: list[tuple[str, str]] = field(default_factory=list)
    """The rules that have called `read_everything`, each with its role."""
    harms: list[HarmReport] = field(default_factory=list)


class Coverage(Struct):
    """Records whether a rule had anything to check, so that silence is not mistaken for a pass."""

    checked: bool = False
    reason: str = ""
    """Why it last abstained."""
    failed: bool = False
    found: bool = False
    """Whether it asked for an alert above `info`. An effect of another incident gets none."""
    undecided: bool = False
    """Whether an attempt ended on a condition that had not yet lasted `fire_after` steps."""


class RuleProgress(Struct):
    """The runner's own bookkeeping for one attempt, apart from the rules' state."""

    steps: int = 0
    unmatched: dict[str, list[str]] = {}
    """By rule, its patterns that have matched no tensor."""
    debouncers: dict[str, Debouncer] = msgspec.field(default_factory=dict, name="patience")
    hosts: RankHosts = msgspec.field(default_factory=RankHosts)


class RunnerState(Struct):
    """A runner's checkpoint, which is stored with the run."""

    coverage: dict[str, Coverage]
    progress: dict[str, RuleProgress]
    rule_states: dict[str, dict[str, str]]
    """Both are by `group_label`."""
    restart_states: dict[str, str] = msgspec.field(default_factory=dict, name="bequests")


@dataclass
class AttemptRules:
    """The rule instances of one role in one attempt, with the runner's bookkeeping for them."""

    number: int
    role: str
    rules: Sequence[Operator]
    progress: RuleProgress
    _by_method: dict[str, list[Operator]] = field(default_factory=dict)

    def with_method(self, method: str) -> list[Operator]:
        if method not in self._by_method:
            self._by_method[method] = [rule for rule in self.rules if overrides(rule, method)]
        return self._by_method[method]

    def debouncer(self, rule: str) -> Debouncer:
        if rule not in self.progress.debouncers:
            self.progress.debouncers[rule] = Debouncer()
        return self.progress.debouncers[rule]


class RunnerMonitor(Operator):
    """A pseudo-rule under whose name the runner reports rules' errors and unmatched patterns."""

    name = "monitor"


class Runner:
    """Calls the rules of one rule worker for each step and event, and collects their findings."""

    def __init__(self, make_rules: MakeRules, strict: bool = False) -> None:
        """With `strict`, a rule's error is raised instead of being reported."""
        self._make_rules = make_rules
        self._strict = strict
        self._attempts: dict[tuple[int, str], AttemptRules] = {}
        """By number and role."""
        self._latest: dict[str, int] = {}
        """By role, the number of its latest attempt."""
        self._coverage: dict[str, Coverage] = {}
        self._restart_states: dict[str, str] = {}
        """By role and rule, the state for `on_restart`: that of the last attempt that had steps."""
        self._position = 0
        self._output = RuleOutput()
        """The stream position of the record that is being fed, and its output so far."""

    def feed(self, item: Step | Event, position: int) -> RuleOutput:
        """Run the rules on the step or event at this position of the stream."""
        self._position, self._output = position, RuleOutput()
        if isinstance(item, Event) and item.kind == "coverage":
            return self._output
        if item.attempt > self._latest.get(item.role, -1):
            self._begin_attempt(item.attempt, item.role)
            own = [key for key in self._attempts if key[1] == item.role]
            if len(own) > LIVE_ATTEMPTS:
                self._end_attempt(min(own), item.time)
        if isinstance(item, Step):
            self._feed_step(item)
        elif item.kind == "end":
            self._end_run(item)
        else:
            self._feed_event(item)
        return self._output

    def save(self) -> str | None:
        """All state as JSON, or None if some rule can't give its own."""
        checkpoint = RunnerState(self._coverage, {}, {}, self._restart_states)
        try:
            for key, attempt in self._attempts.items():
                label = group_label(*key)
                checkpoint.progress[label] = attempt.progress
                checkpoint.rule_states[label] = {}
                for rule in self._working(attempt):
                    state = rule.save_state()
                    if state is None:
                        return None
                    checkpoint.rule_states[label][rule.name] = _encode_state(state)
            return msgspec.json.encode(checkpoint).decode()
        except Exception:
            if self._strict:
                raise
            return None

    def load(self, text: str) -> None:
        checkpoint = msgspec.json.decode(text, type=RunnerState)
        self._coverage = checkpoint.coverage
        self._restart_states = checkpoint.restart_states
        for label, progress in checkpoint.progress.items():
            attempt = self._begin_attempt(*from_group_label(label))
            attempt.progress = progress
            for rule in self._working(attempt):
                rule.load_state(_decode_state(checkpoint.rule_states[label][rule.name]))

    def inherit(self, text: str) -> None:
        """Load only what `on_restart` needs from the checkpoint of a run that is resumed."""
        checkpoint = msgspec.json.decode(text, type=RunnerState)
        self._restart_states = checkpoint.restart_states
        for label in sorted(checkpoint.progress, key=from_group_label):
            if checkpoint.progress[label].steps:
                role, states = from_group_label(label)[1], checkpoint.rule_states[label]
                self._restart_states |= {with_role(role, rule): states[rule] for rule in states}

    def _save_for_restart(self, attempt: AttemptRules, at: Step | Event) -> None:
        for rule in self._working(attempt):
            if attempt.progress.steps and overrides(rule, "on_restart"):
                try:
                    state = _encode_state(rule.save_state() or {})
                    self._restart_states[with_role(attempt.role, rule.name)] = state
                except (Exception, SystemExit) as error:
                    self._disable(attempt, rule, at, error)

    def _call_on_restart(self, attempt: AttemptRules, first: Step) -> None:
        """Give each rule its state from the previous attempt.

        This is done at an attempt's first step. When the attempt begins, the previous one's last
        steps may still be arriving.
        """
        for number, role in sorted(self._attempts):
            if number < attempt.number and role == attempt.role:
                self._save_for_restart(self._attempts[number, role], first)
        for rule in self._working(attempt):
            if state := self._restart_states.get(with_role(attempt.role, rule.name)):
                try:
                    rule.on_restart(_decode_state(state))
                except (Exception, SystemExit) as error:
                    self._disable(attempt, rule, first, error)

    def _begin_attempt(self, number: int, role: str) -> AttemptRules:
        rules = self._make_rules()
        for rule in rules:
            self._coverage.setdefault(rule.name, Coverage())
        unmatched = {rule.name: list(rule.patterns) for rule in rules if rule.patterns}
        attempt = AttemptRules(number, role, rules, RuleProgress(unmatched=unmatched))
        self._attempts[number, role] = attempt
        self._latest[role] = max(number, self._latest.get(role, -1))
        return attempt

    def _end_attempt(self, key: tuple[int, str], time: float) -> None:
        attempt = self._attempts.pop(key)
        end = Event(kind="end", time=time, attempt=attempt.number, role=attempt.role)
        self._run_all(attempt, "on_end", end)
        self._save_for_restart(attempt, end)
        if attempt.progress.steps:
            self._report_unmatched(attempt, end)
        for rule, debouncer in attempt.progress.debouncers.items():
            if any(each.length and not each.sent for each in debouncer.streaks.values()):
                self._coverage[rule].undecided = True
            self._finish(rule, attempt)

    def _end_run(self, end: Event) -> None:
        for key in sorted(self._attempts):
            self._end_attempt(key, end.time)
        self._latest.clear()
        data = msgspec.to_builtins(self._coverage)
        coverage = Event(kind="coverage", time=end.time, attempt=end.attempt, data=data)
        self._output.records.append(coverage)

    def _feed_step(self, step: Step) -> None:
        attempt = self._attempts.get((step.attempt, step.role))
        if attempt is None:
            return
        if is_unfinished(step):
            self._run_all(attempt, "on_unfinished_step", step)
            return
        if not attempt.progress.steps:
            self._call_on_restart(attempt, step)
        self._run_all(attempt, "on_step", step)
        attempt.progress.steps += 1
        for patterns in attempt.progress.unmatched.values():
            patterns[:] = [pattern for pattern in patterns if not _matches_any(pattern, step)]
        if attempt.progress.steps == PATTERN_STEPS:
            self._report_unmatched(attempt, step)

    def _feed_event(self, event: Event) -> None:
        has_trained = any(
            each.progress.steps for each in self._attempts.values() if each.number == event.attempt
        )
        for (number, role), attempt in self._attempts.items():
            seen = as_seen_by(role, event)
            # Where other roles train, these rules have no ranks, and must not wait for any.
            has_no_ranks = has_trained and not attempt.progress.hosts.have_joined
            if seen is None or (
                event.kind == "tick" and has_no_ranks and not attempt.progress.steps
            ):
                continue
            if number == event.attempt:
                attempt.progress.hosts.learn(seen)
                self._run_all(attempt, "on_event", seen)
            elif event.kind in FOR_ALL_ATTEMPTS:
                # A tick's data describes the ranks of each role's latest attempt only.
                is_current = event.kind != "tick" or (role and number == self._latest[role])
                copy = replace(seen, attempt=number, data=seen.data if is_current else {})
                self._run_all(attempt, "on_event", copy)

    def _working(self, attempt: AttemptRules) -> list[Operator]:
        return [rule for rule in attempt.rules if not self._coverage[rule.name].failed]

    def _run_all(self, attempt: AttemptRules, method: str, item: Step | Event) -> None:
        for rule in attempt.with_method(method):
            coverage = self._coverage[rule.name]
            if coverage.failed:
                continue
            try:
                given = getattr(rule, method)(item)
                yielded = [] if given is None else _checked(given)
                reason = vars(rule).pop("_abstained", None)
                if vars(rule).pop("_wants_everything", False):
                    self._output.want_everything.append((rule.name, attempt.role))
                if harm := vars(rule).pop("_reported_harm", None):
                    self._output.harms.append(harm)
                if reason is not None:
                    coverage.reason = str(reason) or coverage.reason
                elif not coverage.checked:
                    coverage.checked = _counts_as_a_check(rule, item, yielded)
                if yielded or isinstance(item, Step):
                    self._collect(attempt, rule, item, yielded, reason is not None)
            except (Exception, SystemExit) as error:
                self._disable(attempt, rule, item, error)

    def _collect(
        self,
        attempt: AttemptRules,
        rule: Operator,
        item: Step | Event,
        yielded: list[Alert | Metric],
        has_abstained: bool,
    ) -> None:
        """Debounce a rule's alerts, and add the findings and its metrics to the output."""
        debouncer, findings = attempt.debouncer(rule.name), self._output.findings
        kept_open = vars(rule).pop("_kept_open", ())
        if not yielded and not debouncer.streaks:  # as for nearly every rule and step
            return
        hosts = attempt.progress.hosts
        alerts = [each for each in yielded if isinstance(each, Alert)]
        alerts = [hosts.added_to(each) if each.role == item.role else each for each in alerts]
        known = len(findings)
        if isinstance(item, Step) and (alerts or not has_abstained):
            firing = [alert for alert in alerts if alert.state == "firing"]
            kept_open = debouncer.streaks if has_abstained else kept_open
            findings += debouncer.at_step(rule, item, firing, kept_open, self._position)
        for alert in alerts:
            if alert.state == "resolved":
                findings += debouncer.resolve(rule.name, item, alert, self._position)
            elif isinstance(item, Event):
                findings += debouncer.at_event(rule.name, item, alert, self._position)
        self._output.records += [each for each in yielded if isinstance(each, Metric)]
        requested = (details.alert for each in findings[known:] for details in details_of(each))
        self._coverage[rule.name].found |= any(alert.severity != "info" for alert in requested)

    def _disable(
        self, attempt: AttemptRules, rule: Operator, at: Step | Event, error: BaseException
    ) -> None:
        """Turn off a rule that has raised. Its alerts can't resolve, so they stop being causes."""
        if self._strict:
            raise error
        self._coverage[rule.name].failed = True
        for each in self._attempts.values():
            self._finish(rule.name, each)
        self._add_monitor_alert(attempt, _failure(rule, at, error))

    def _finish(self, rule: str, of: AttemptRules) -> None:
        finished = Finished(position=self._position, rule=rule, attempt=of.number, role=of.role)
        self._output.findings.append(finished)

    def _report_unmatched(self, attempt: AttemptRules, at: Step | Event) -> None:
        for rule, patterns in attempt.progress.unmatched.items():
            for pattern in patterns:
                text = f"the pattern {pattern!r} of the rule {rule} matches no tensor so far"
                alert = RunnerMonitor().alert(at, text, severity="info", key=text)
                self._add_monitor_alert(attempt, alert)
        attempt.progress.unmatched = {}

    def _add_monitor_alert(self, attempt: AttemptRules, alert: Alert) -> None:
        debouncer = attempt.debouncer(alert.rule)
        at = Event(kind="fault", time=alert.time, attempt=attempt.number, role=attempt.role)
        self._output.findings += debouncer.at_event(alert.rule, at, alert, self._position)


def _counts_as_a_check(rule: Operator, item: Step | Event, yielded: list[Alert | Metric]) -> bool:
    """Whether this call checked something. For a rule about steps, a silent event did not."""
    if isinstance(item, Step) or not overrides(rule, "on_step"):
        return True
    return bool(yielded) and any(isinstance(each, Alert) for each in yielded)


def _matches_any(pattern: str, step: Step) -> bool:
    shown = step.digest.merged if step.digest else step
    return any(matches(name, [pattern]) for name in shown.names)


def _checked(given: Any) -> list[Alert | Metric]:
    """What a rule returned or yielded, as a list. Raises for anything but alerts and metrics."""
    yielded = [given] if isinstance(given, (Alert, Metric)) else list(given or ())
    for each in yielded:
        if not isinstance(each, Alert | Metric):
            raise TypeError(
                f"a rule may yield only self.alert(...) and self.metric(...), not {each!r:.80}"
            )
        if isinstance(each, Metric):
            json.dumps(vars(each))  # one that can't be stored must fail here, as its rule's error
    return yielded


def _failure(rule: Operator, at: Step | Event, error: BaseException) -> Alert:
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__
    ]
    own = [frame for frame in frames if frame.name.startswith("on_")]
    place = f" at {own[0].filename}:{own[0].lineno}" if own else ""
    return RunnerMonitor().alert(
        at,
        f"the rule {rule.name} raised an error and is set aside; the others go on\n"
        f"{masked(repr(error)):.500}{place}",
        key=f"rule {rule.name}",
        evidence={"traceback": traceback.format_list(frames)},
    )


def _encode_state(state: Mapping[str, Any]) -> str:
    """A rule's state as JSON, with NumPy arrays in base64.

    It uses the standard library because a state may hold NaN or infinity, which strict JSON
    encoders turn into null.
    """
    return json.dumps(state, default=_from_numpy)


def _decode_state(text: str) -> Any:
    return json.loads(text, object_hook=_to_numpy)


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS:
        data = base64.b64encode(value.tobytes()).decode()
        return {ARRAY_KEY: data, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a rule's state can't hold a {type(value).__name__}")


def _to_numpy(fields: dict[str, Any]) -> Any:
    if ARRAY_KEY not in fields:
        return fields
    flat = np.frombuffer(base64.b64decode(fields[ARRAY_KEY]), fields["dtype"])
    return flat.reshape(fields["shape"]).copy()
