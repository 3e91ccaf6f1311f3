"""Feeds steps and events to a group of rules. The same code runs live, in a replay and in tests.

Each attempt (one start of the job) gets fresh rule instances. A rule that raises is disabled, and
the others go on. What the rules find goes to the incident stage, which makes the alerts.
"""

from __future__ import annotations

import base64
import contextlib
import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from ..events.catalog import matches
from ..events.records import Alert, Event, Metric
from ..events.step import Step, is_unfinished
from ..masking import masked
from .incidents.findings import Finding, Finished, details_of
from .operator import Operator
from .patience import Patience

FOR_ALL_ATTEMPTS = ("tick", "job", "signal", "stop")
PATTERN_STEPS = 20
"""A pattern that has matched no tensor in this many steps is reported."""
LIVE_ATTEMPTS = 2
"""Attempts whose rules are kept, since one attempt's exits may arrive after the next has begun."""

_YIELDS = (Alert, Metric)

MakeRules = Callable[[], Sequence[Operator]]
"""A factory that returns new rule instances at each call."""

ARRAY_KEY = "__array__"
NUMERIC_KINDS = "biuf"


@dataclass
class RuleOutput:
    """The findings and metrics that the rules produced for one record of the stream."""

    position: int
    findings: list[Finding] = field(default_factory=list)
    """For the incident stage."""
    records: list[Metric | Event] = field(default_factory=list)
    """For the stream: metrics, and at the end of the run the `coverage` event."""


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
    patience: dict[str, Patience] = {}


class RunnerState(Struct):
    """A runner's checkpoint, which is stored with the run."""

    coverage: dict[str, Coverage]
    progress: dict[int, RuleProgress]
    rule_states: dict[int, dict[str, str]]
    restart_states: dict[str, str] = msgspec.field(default_factory=dict, name="bequests")


@dataclass
class AttemptRules:
    """The rule instances of one attempt, with the runner's bookkeeping for them."""

    number: int
    rules: Sequence[Operator]
    progress: RuleProgress
    _by_method: dict[str, list[Operator]] = field(default_factory=dict)

    def with_method(self, method: str) -> list[Operator]:
        if method not in self._by_method:
            self._by_method[method] = [rule for rule in self.rules if _overrides(rule, method)]
        return self._by_method[method]

    def patience(self, rule: str) -> Patience:
        return self.progress.patience.setdefault(rule, Patience())


class RunnerMonitor(Operator):
    """A pseudo-rule under whose name the runner reports rules' errors and unmatched patterns."""

    name = "monitor"


class Runner:
    """Calls the rules of one rule worker for each step and event, and collects their findings."""

    def __init__(self, make_rules: MakeRules, strict: bool = False) -> None:
        """With `strict`, a rule's error is raised instead of being reported."""
        self._make_rules = make_rules
        self._strict = strict
        self._attempts: dict[int, AttemptRules] = {}
        self._coverage: dict[str, Coverage] = {}
        self._restart_states: dict[str, str] = {}
        """By rule, the state to pass to `on_restart`: that of the last attempt that had steps."""

    def feed(self, item: Step | Event, position: int) -> RuleOutput:
        """`position` is that of the item's record in the stream."""
        results = RuleOutput(position)
        kind = item.kind if isinstance(item, Event) else "step"
        if kind == "coverage":
            return results
        if item.attempt > max(self._attempts, default=-1):
            self._begin_attempt(item.attempt)
            if len(self._attempts) > LIVE_ATTEMPTS:
                self._end_attempt(min(self._attempts), item.time, results)
        if isinstance(item, Step):
            self._feed_step(item, results)
        elif kind == "end":
            self._end_run(item, results)
        else:
            self._feed_event(item, results)
        return results

    def save(self) -> str | None:
        """All state as JSON, or None if some rule can't give its own."""
        checkpoint = RunnerState(self._coverage, {}, {}, self._restart_states)
        try:
            for number, attempt in self._attempts.items():
                checkpoint.progress[number] = attempt.progress
                checkpoint.rule_states[number] = {}
                for rule in self._working(attempt):
                    state = rule.save_state()
                    if state is None:
                        return None
                    checkpoint.rule_states[number][rule.name] = _encode_state(state)
            return msgspec.json.encode(checkpoint).decode()
        except Exception:
            if self._strict:
                raise
            return None

    def load(self, text: str) -> None:
        checkpoint = msgspec.json.decode(text, type=RunnerState)
        self._coverage = checkpoint.coverage
        self._restart_states = checkpoint.restart_states
        for number, progress in checkpoint.progress.items():
            attempt = self._begin_attempt(number)
            attempt.progress = progress
            for rule in self._working(attempt):
                rule.load_state(_decode_state(checkpoint.rule_states[number][rule.name]))

    def inherit(self, text: str) -> None:
        """Load only what `on_restart` needs from the checkpoint of a run that is resumed."""
        checkpoint = msgspec.json.decode(text, type=RunnerState)
        self._restart_states = checkpoint.restart_states
        for number, progress in sorted(checkpoint.progress.items()):
            if progress.steps:
                self._restart_states |= checkpoint.rule_states[number]

    def _save_for_restart(
        self, attempt: AttemptRules, at: Step | Event, results: RuleOutput
    ) -> None:
        for rule in self._working(attempt):
            if attempt.progress.steps and _overrides(rule, "on_restart"):
                with self._contained(attempt, rule, at, results):
                    self._restart_states[rule.name] = _encode_state(rule.save_state() or {})

    def _call_on_restart(self, attempt: AttemptRules, first: Step, results: RuleOutput) -> None:
        """Give each rule its state from the previous attempt.

        This is done at an attempt's first step. When the attempt begins, the previous one's last
        steps may still be arriving.
        """
        for number in sorted(self._attempts):
            if number < attempt.number:
                self._save_for_restart(self._attempts[number], first, results)
        for rule in self._working(attempt):
            if rule.name in self._restart_states:
                with self._contained(attempt, rule, first, results):
                    rule.on_restart(_decode_state(self._restart_states[rule.name]))

    def _begin_attempt(self, number: int) -> AttemptRules:
        rules = self._make_rules()
        for rule in rules:
            self._coverage.setdefault(rule.name, Coverage())
        unmatched = {rule.name: list(rule.patterns) for rule in rules if rule.patterns}
        self._attempts[number] = AttemptRules(number, rules, RuleProgress(unmatched=unmatched))
        return self._attempts[number]

    def _end_attempt(self, number: int, time: float, results: RuleOutput) -> None:
        attempt = self._attempts.pop(number)
        end = Event(kind="end", time=time, attempt=number)
        self._run_all(attempt, "on_end", end, results)
        self._save_for_restart(attempt, end, results)
        if attempt.progress.steps:
            _report_unmatched(attempt, end, results)
        for rule, patience in attempt.progress.patience.items():
            if any(each.length and not each.claimed for each in patience.streaks.values()):
                self._coverage[rule].undecided = True
            results.findings.append(Finished(position=results.position, rule=rule, attempt=number))

    def _end_run(self, end: Event, results: RuleOutput) -> None:
        for number in sorted(self._attempts):
            self._end_attempt(number, end.time, results)
        data = msgspec.to_builtins(self._coverage)
        results.records.append(
            Event(kind="coverage", time=end.time, attempt=end.attempt, data=data)
        )

    def _feed_step(self, step: Step, results: RuleOutput) -> None:
        attempt = self._attempts.get(step.attempt)
        if attempt is None:
            return
        if is_unfinished(step):
            self._run_all(attempt, "on_unfinished_step", step, results)
            return
        if not attempt.progress.steps:
            self._call_on_restart(attempt, step, results)
        self._run_all(attempt, "on_step", step, results)
        attempt.progress.steps += 1
        for patterns in attempt.progress.unmatched.values():
            patterns[:] = [pattern for pattern in patterns if not _matches_any(pattern, step)]
        if attempt.progress.steps == PATTERN_STEPS:
            _report_unmatched(attempt, step, results)

    def _feed_event(self, event: Event, results: RuleOutput) -> None:
        for number, attempt in self._attempts.items():
            if number == event.attempt:
                self._run_all(attempt, "on_event", event, results)
            elif event.kind in FOR_ALL_ATTEMPTS:
                # A tick's data describes the ranks of the current attempt only.
                data = {} if event.kind == "tick" else event.data
                copy = replace(event, attempt=number, data=data)
                self._run_all(attempt, "on_event", copy, results)

    def _working(self, attempt: AttemptRules) -> list[Operator]:
        return [rule for rule in attempt.rules if not self._coverage[rule.name].failed]

    def _run_all(
        self, attempt: AttemptRules, method: str, item: Step | Event, results: RuleOutput
    ) -> None:
        is_step = isinstance(item, Step)
        for rule in attempt.with_method(method):
            coverage = self._coverage[rule.name]
            if coverage.failed:
                continue
            try:  # `_contained` inlined: a context manager costs more than most rules do
                given = getattr(rule, method)(item)
                yielded = [] if given is None else _checked(given)
                reason = vars(rule).pop("_abstained", None)
                if reason is not None:
                    coverage.reason = str(reason) or coverage.reason
                elif not coverage.checked:
                    coverage.checked = _counts_as_a_check(rule, item, yielded)
                if yielded or is_step:
                    findings = _collect(attempt, rule, item, yielded, reason is not None, results)
                    requested = (details for each in findings for details in details_of(each))
                    coverage.found |= any(details.alert.severity != "info" for details in requested)
            except (Exception, SystemExit) as error:
                self._contain(attempt, rule, item, error, results)

    @contextlib.contextmanager
    def _contained(
        self, attempt: AttemptRules, rule: Operator, item: Step | Event, results: RuleOutput
    ) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._contain(attempt, rule, item, error, results)

    def _contain(
        self,
        attempt: AttemptRules,
        rule: Operator,
        item: Step | Event,
        error: BaseException,
        results: RuleOutput,
    ) -> None:
        if self._strict:
            raise error
        self._disable(rule, results)
        _add_monitor_alert(attempt, _failure(rule, item, error), results)

    def _disable(self, rule: Operator, results: RuleOutput) -> None:
        """Turn off a failed rule. Its open alerts can't resolve, so they stop being causes."""
        self._coverage[rule.name].failed = True
        for number in self._attempts:
            finished = Finished(position=results.position, rule=rule.name, attempt=number)
            results.findings.append(finished)


def _collect(
    attempt: AttemptRules,
    rule: Operator,
    item: Step | Event,
    yielded: list[Alert | Metric],
    has_abstained: bool,
    results: RuleOutput,
) -> list[Finding]:
    """Add what a rule has yielded to `results`, and return the new findings."""
    alerts = [each for each in yielded if isinstance(each, Alert)]
    patience = attempt.patience(rule.name)
    position, known = results.position, len(results.findings)
    kept_open = vars(rule).pop("_kept_open", ())
    if isinstance(item, Step) and (alerts or not has_abstained):
        firing = [alert for alert in alerts if alert.state == "firing"]
        kept_open = patience.streaks if has_abstained else kept_open
        results.findings += patience.at_step(rule, item, firing, kept_open, position)
    for alert in alerts:
        if alert.state == "resolved":
            results.findings += patience.resolve(rule.name, attempt.number, alert, position)
        elif isinstance(item, Event):
            results.findings += patience.at_event(rule.name, attempt.number, alert, position)
    results.records += [each for each in yielded if isinstance(each, Metric)]
    return results.findings[known:]


def _counts_as_a_check(rule: Operator, item: Step | Event, yielded: list[Alert | Metric]) -> bool:
    """Whether this call checked something. For a rule about steps, a silent event did not."""
    if isinstance(item, Step) or not _overrides(rule, "on_step"):
        return True
    return bool(yielded) and any(isinstance(each, Alert) for each in yielded)


def _overrides(rule: Operator, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(Operator, method)


def _matches_any(pattern: str, step: Step) -> bool:
    shown = step.digest.merged if step.digest else step
    return any(matches(name, [pattern]) for name in shown.names)


def _checked(given: Any) -> list[Alert | Metric]:
    """What a rule returned or yielded, as a list. Raises for anything but alerts and metrics."""
    yielded = [given] if isinstance(given, _YIELDS) else list(given or ())
    for each in yielded:
        if not isinstance(each, Alert | Metric):
            raise TypeError(
                f"a rule may yield only self.alert(...) and self.metric(...), not {each!r:.80}"
            )
        if isinstance(each, Metric):
            json.dumps(vars(each))  # one that can't be stored must fail here, as its rule's error
    return yielded


def _add_monitor_alert(attempt: AttemptRules, alert: Alert, results: RuleOutput) -> None:
    patience = attempt.patience(RunnerMonitor.name)
    results.findings += patience.at_event(
        RunnerMonitor.name, attempt.number, alert, results.position
    )


def _report_unmatched(attempt: AttemptRules, at: Step | Event, results: RuleOutput) -> None:
    for rule, patterns in attempt.progress.unmatched.items():
        for pattern in patterns:
            text = f"the pattern {pattern!r} of the rule {rule} matches no tensor so far"
            _add_monitor_alert(
                attempt, RunnerMonitor().alert(at, text, severity="info", key=text), results
            )
    attempt.progress.unmatched = {}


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
