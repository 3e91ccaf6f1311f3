"""Reports how much each rule checked in a run: it passed, failed, or had nothing to check.

A rule that checked nothing is never called passed. The reason that it gave to `abstain` decides
what that means:

    it can't apply to this job     there are no replicas to compare on one rank
    the job gave it no data        a model has no ReLU, or a run is too short for a baseline
    anything else                  a blind spot, if the rule is a default one

Nor is a rule that raised only `info`, which may be how it says that it can't tell. Its latest
remark is shown instead. One that found nothing, but was kept from some of what it checks, is
"checked only in part".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .. import wording
from .facts import Facts

PASSED = "passed"
IN_PART = "checked only in part"
FAILED = "set aside after an error"
UNFINISHED = "too slow to finish (`replay` can run them)"
NOTHING = "nothing to check"
DOES_NOT_APPLY = "does not apply"
FIRED = "fired"
EXPLAINED = "found only effects of an incident"

DEFAULT_RULES = frozenset(
    """bad_resume batch_size cpu_bottleneck dead_relu duplicate_data gpu_memory_increase
    expert_collapse gradient_clipping gradient_exchange gradient_noise hang instability
    io_bottleneck label_leak learning_rate
    load_balancing loss_spike lost_gradients lost_updates low_gpu_utilization
    max_initialization_time memory_growth model_copy monitor no_signal non_finite rank_lost
    repeated_data replica_divergence reward_collapse slowdown stale_gradients step_mismatch
    straggler unchanged_tensor vanishing_gradient wrong_mode""".split()
)
NOT_APPLICABLE: dict[str, Callable[[Facts], bool]] = {
    "no GPU seen": lambda job: not job.on_gpu,
    "no GPU was in use": lambda job: not job.on_gpu,
    "one GPU on each host": lambda job: True,
    "no known data-parallel group": lambda job: job.one_batch,
    "no known replicas": lambda job: job.one_batch or job.is_booster or job.has_shards,
    "no local gradients in a data-parallel group": lambda job: job.one_batch or job.is_booster,
    "the exchange is no average": lambda job: True,
    "no gradients before and after an exchange": lambda job: job.one_batch or job.is_booster,
    "no weights seen": lambda job: job.is_booster,
    "no gradients seen": lambda job: job.is_booster,
    "no inputs seen": lambda job: job.is_booster,
    "no ReLU layers seen": lambda job: job.is_booster,
    "the training loop doesn't show it": lambda job: job.is_booster,
    "no resume": lambda job: True,
    "no shuffled loader seen": lambda job: job.is_booster,
    "no logits or Adam seen": lambda job: job.is_booster,
    "no dropout or batch norm": lambda job: True,
    "no 16-bit weights are updated": lambda job: True,
    "no loss scaler": lambda job: True,
    "no copy of the model seen": lambda job: True,
    "no routed experts seen": lambda job: True,
    "no language model seen": lambda job: True,
    "no rewards are logged": lambda job: True,
}
"""For each reason for abstaining, a test that the rule does not apply to this kind of job."""
HARMLESS_REASONS = (
    "no ReLU layers seen",
    "too few steps",
    "too few steps with a finite loss",
    "too few samples",
    "the training loop doesn't show it",
    "no memory readings",
    "no shuffled loader seen",
    "no logits or Adam seen",
    "no gradients before and after an exchange",
    "the exchange is lossy by design",
)
"""Reasons for abstaining that are no blind spot. See `missing_collections` for absent outputs."""
LOST_STEPS = "some of the job was not seen"
_RULES_OF_ONE_OPTIMIZER = ("bad_resume", "instability", "lost_updates", "stale_gradients")
"""Rules that see only the main optimizer, which counts the steps, in a job that has several."""
_RULES_OF_OUTPUTS = ("dead_relu", "instability", "non_finite")
_HIDDEN_BY_NOTES = {
    "*ayer outputs *": _RULES_OF_OUTPUTS,
    "Some ReLU layers *": ("dead_relu",),
    "Inside XLA *": _RULES_OF_OUTPUTS,
    "* gradients before the exchange *": ("no_signal", "non_finite"),
}
"""Maps a pattern for a rank's note on unrecorded tensors to the rules that need those tensors."""
_NOTES_OF_LOST_STEPS = (
    "Steps inside a CUDA graph *",
    "Models made after *",
    "Nothing is recorded under *",
    "A step had too many records*",
    "Errors while *",
    "The job's other hosts *",
)
_TOO_SOON = "the run ended too soon after a sign of its fault"
_UNDECIDED = (_TOO_SOON, "some weights stood still, but for too few steps")
"""The reasons for which a rule abstains at the end of a run, though it has checked the steps."""
_RULES_OF_EVERY_READING = ("all_zero", "exploding_tensor", "similar_across_runs", "tensor_variance")
"""Rules whose fault may last one step, and so fall between two readings of a rotation."""


class RuleCoverage(NamedTuple):
    """One rule's outcome in a run, such as `PASSED` or `NOTHING`, and the reason for it."""

    rule: str
    outcome: str
    reason: str = ""

    @property
    def is_blind_spot(self) -> bool:
        is_relied_on = self.rule in DEFAULT_RULES or self.rule == "silent_corruption"
        return self.outcome == NOTHING and is_relied_on and self.reason not in HARMLESS_REASONS


def missing_collections(facts: Facts) -> list[str]:
    """The collections that a job of this kind has, and of which nothing is stored."""
    needed = ["losses"] if facts.is_booster else ["weights", "gradients", "losses", "outputs"]
    return [collection for collection in needed if collection not in facts.collections]


def of_rules(facts: Facts) -> list[RuleCoverage]:
    """Each rule's coverage, sorted by name. Rules report it only when an attempt ends."""
    expected = facts.rules if facts.finished else ()
    return [_of_rule(rule, facts) for rule in sorted({*facts.coverage, *expected})]


def describe(facts: Facts, verbose: bool, has_lost_steps: bool) -> list[str]:
    """A line for each outcome. Only with `verbose` is there one for the rules that don't apply.

    No rule has passed if the run `has_lost_steps`: those of a whole process, or some of a rank's.
    """
    has_lost_steps |= any(_has_note(facts, pattern) for pattern in _NOTES_OF_LOST_STEPS)
    shown = [PASSED, IN_PART, EXPLAINED, FAILED, UNFINISHED, NOTHING]
    if verbose:
        shown.append(DOES_NOT_APPLY)
    by_reason: dict[str, dict[str, list[str]]] = {outcome: defaultdict(list) for outcome in shown}
    remarks = {alert.rule: alert for alert in facts.alerts.values() if alert.state == "firing"}
    lines = []
    for rule, outcome, reason in of_rules(facts):
        if rule in remarks and rule != "monitor" and outcome != FIRED:
            lines.append(f"{remarks[rule].severity} {rule}: {wording.verdict(remarks[rule])}")
        if outcome == PASSED and has_lost_steps:
            outcome, reason = IN_PART, LOST_STEPS
        is_shown_elsewhere = outcome in (PASSED, IN_PART) and (rule in remarks or rule == "monitor")
        if outcome in shown and not is_shown_elsewhere:
            by_reason[outcome][reason].append(rule)
    for outcome, groups in by_reason.items():
        listed = [
            ", ".join(rules) + (f" ({reason})" if reason else "")
            for reason, rules in groups.items()
        ]
        if listed:
            lines.append(f"{outcome}: {', '.join(listed)}")
    return lines


def _of_rule(rule: str, facts: Facts) -> RuleCoverage:
    """One rule's coverage. The runner reports it each time that the run ends; the worst counts."""
    reports = facts.coverage.get(rule, {})
    entries = [entry for of_attempt in reports.values() for entry in of_attempt]
    if any(entry["failed"] for entry in entries):
        return RuleCoverage(rule, FAILED)
    if not entries or any(entry.get("unfinished") for entry in entries):
        return RuleCoverage(rule, UNFINISHED)
    if any(alert.rule == rule and alert.severity != "info" for alert in facts.alerts.values()):
        return RuleCoverage(rule, PASSED if rule == "monitor" else FIRED)
    if rule != "monitor" and any(entry.get("found") for entry in entries):
        return RuleCoverage(rule, EXPLAINED)

    trained = {number for number, attempt in facts.attempts.items() if attempt.steps}
    abstained = [
        _abstained(rule, reports[attempt][0]["reason"], facts)
        for attempt in reports.keys() & trained or reports
        if not any(entry["checked"] for entry in reports[attempt])
    ]
    blind = [each for each in abstained if each.is_blind_spot]
    if blind or not any(entry["checked"] for entry in entries):
        return (blind or abstained)[0]
    unchecked = _unchecked(rule, entries, facts)
    return RuleCoverage(rule, IN_PART if unchecked else PASSED, unchecked)


def _unchecked(rule: str, entries: list[Mapping[str, Any]], facts: Facts) -> str:
    """What a rule that found nothing was kept from checking, if anything."""
    missing = missing_collections(facts)
    if rule == "non_finite" and missing:  # it looks at whatever there is
        return f"no {', '.join(missing)}"
    if any(entry.get("undecided") for entry in entries):
        return _TOO_SOON
    for entry in entries:
        if entry["reason"] in _UNDECIDED:
            return str(entry["reason"])
    if rule in _RULES_OF_EVERY_READING and facts.has_rotation:
        return "tensors were read in rotation"
    if any(rule in rules and _has_note(facts, note) for note, rules in _HIDDEN_BY_NOTES.items()):
        return "some tensors were not recorded"
    if rule in _RULES_OF_ONE_OPTIMIZER and facts.has_other_optimizers:
        return "one of several optimizers"
    return ""


def _has_note(facts: Facts, pattern: str) -> bool:
    return any(fnmatchcase(note, pattern) for note in facts.notes)


def _abstained(rule: str, reason: str, facts: Facts) -> RuleCoverage:
    cannot_apply = reason in NOT_APPLICABLE and NOT_APPLICABLE[reason](facts)
    if rule == "straggler":  # ranks that share a batch can still hold one another up
        cannot_apply = facts.one_rank and cannot_apply
    return RuleCoverage(rule, DOES_NOT_APPLY if cannot_apply else NOTHING, reason)
