"""Finds what the monitor could not see of a job, and says what to do about each such thing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...events.ranks import in_words
from ...events.roles import with_role
from . import coverage
from .facts import FEEDING_THE_RULES, AttemptFacts, Facts

SETTLING_STEPS = 3
"""A running job's tensors and data-parallel groups are called missing only after so many steps."""
MAX_RULES_NAMED = 5
HOW_TO_BE_SEEN = (
    "A process is watched once it makes an optimizer or a booster,"
    " if it keeps the PYTHONPATH it was given."
)
_SEE_THE_DOCS = "docs/frameworks.md says what is recorded, and when."
_START_ALL_ALIKE = "Start every host's part with the same `run` command (docs/clusters.md)."
_SEE_THE_ERROR = "`smdebug-stream alerts` shows the error."

_ABOUT_EXTRAS = (
    "No TensorBoard files *",
    "There were too many spans*",
    "The timeline *",
    "The GPUs' samples are numbered *",
    "The * profile at step *",
    "Nothing is profiled *",
    "Input batches over *",
    "Full tensors came faster *",
)
"""Patterns for ranks' notes on data that no default rule reads. Other notes are blind spots."""
_ADVICE_ON_NOTES = {
    "* torch.compile *": "To check them, run a while with TORCH_COMPILE_DISABLE=1.",
    "Under JAX, * no `params`*": "Pass them: optimizer.update(grads, state, params).",
    "Under JAX, * no `value`*": "Pass it: optimizer.update(grads, state, params, value=loss).",
    "Inside XLA *": "To check the rest, run a while with jit_compile=False.",
    "XGBoost was given no *": "Give it evals=[(dtrain, 'train')].",
    "This version of the library *": "Upgrade smdebug_stream, or use another version.",
    "A step had too many records*": "Leave some tensors out, with `exclude` under [capture].",
    "The replay saw *": "`smdebug-stream alerts` lists what the rules found live, with every row.",
    "Errors while *": _SEE_THE_ERROR,
}
_LOSES_NOTHING = {
    "writing": "*",
    "deleting": "*",
    "saving disk space": "*",
    "keeping the run's size": "*",
    "starting the bus": "*",
    "running an action": "*",
    "running a shard": "*",
    "running rules": "* have not come back *",
}
"""The monitor's errors that lose no data: what it was doing, and a pattern for their text."""
_WORDS = {"losses": "loss", "outputs": "layer outputs"}
_COLLECTION_OF_REASON = {
    "no weights seen": "weights",
    "no known replicas": "weights",
    "no gradients seen": "gradients",
    "no local gradients in a data-parallel group": "gradients",
    "no loss seen": "losses",
}
_REASONS_OF_NO_GROUP = (
    "no known data-parallel group",
    "no known replicas",
    "no local gradients in a data-parallel group",
)
_REASONS_OF_NO_HOOKS = ("no inputs seen", "no waits seen", _REASONS_OF_NO_GROUP[-1])


class BlindSpot(NamedTuple):
    """Something that the monitor did not see, and what to do about it. Each is a whole sentence."""

    missing: str
    advice: str


def find(facts: Facts) -> list[BlindSpot]:
    """All of a run's blind spots, the most serious first."""
    found = [*_in_each_role(facts, _missing_ranks), *_lost_data(facts)]
    found += _in_each_role(facts, _missing_tensors)
    found += [_from_note(text) for text in facts.notes if not is_about_extras(text)]
    if _is_settled(facts):
        found += _rules_without_data(facts)
    return found


def _is_settled(facts: Facts) -> bool:
    return facts.steps >= (1 if facts.finished else SETTLING_STEPS)


def _in_each_role(facts: Facts, find: Callable[[Facts], Iterator[BlindSpot]]) -> list[BlindSpot]:
    return [
        BlindSpot(with_role(role, spot.missing), spot.advice)
        for role, own in facts.by_role().items()
        for spot in find(own)
    ]


def has_lost_steps(facts: Facts) -> bool:
    """Whether the rules missed a whole process, or some of its steps."""
    return any(_in_each_role(facts, _missing_ranks)) or any(_lost_data(facts))


def is_about_extras(note: str) -> bool:
    """Whether a note is on optional data, such as the timeline, and so is no blind spot."""
    return any(fnmatchcase(note, pattern) for pattern in _ABOUT_EXTRAS)


def _missing_ranks(facts: Facts) -> Iterator[BlindSpot]:
    all_were_heard = all(len(each.last_step) >= each.world for each in facts.attempts.values())
    looks_like_one_process = facts.steps and all_were_heard and facts.one_rank
    if facts.absent_tasks and looks_like_one_process:
        missing, _, cause = facts.absent_tasks.partition(". ")
        yield BlindSpot(f"{missing}.", cause)
    for number, attempt in sorted(facts.attempts.items()):
        when = f" in attempt {number}" if len(facts.attempts) > 1 else ""
        silent = set(range(attempt.world)) - attempt.last_step.keys()
        if silent and (attempt.steps or (facts.finished and facts.steps)):
            yield BlindSpot(
                f"No step came from {in_words(silent)}{when}.",
                facts.absent_tasks or _START_ALL_ALIKE,
            )
        if missed := _missed_steps(attempt):
            yield BlindSpot(
                f"Steps were judged without {in_words(missed)}{when},"
                f" first at step {min(missed.values())}.",
                "See that it reaches the bus and keeps pace, and `import` any spool that it left.",
            )
        left_running = attempt.joined - attempt.exited
        if facts.finished and left_running:
            yield BlindSpot(
                f"The end of {in_words(left_running)} was not heard{when}.",
                "Have the command wait for all its ranks, and `import` any spool that they left.",
            )


def _missed_steps(attempt: AttemptFacts) -> dict[int, int]:
    """By rank, the first step judged without it. Steps after a rank's known exit don't count."""
    return {
        rank: step
        for rank, step in attempt.first_missed.items()
        if rank in attempt.last_step
        and (step <= attempt.last_step[rank] or rank not in attempt.exited)
    }


def _lost_data(facts: Facts) -> Iterator[BlindSpot]:
    if facts.dropped:
        ranks = in_words({rank for rank, *_ in facts.dropped})
        yield BlindSpot(
            f"Frames of {ranks} were dropped: {sum(facts.dropped.values()):,} in all.",
            "`smdebug-stream alerts` says why.",
        )
    for where, error in facts.faults.items():
        if where == FEEDING_THE_RULES:
            if not facts.finished:  # after that, the rules' coverage says whether they caught up
                yield BlindSpot("The rules are held up, and have not seen the latest steps.", error)
        elif where == "joining" and (" claim rank " in error or " of release " in error):
            missing, _, advice = error.partition(". ")
            yield BlindSpot(f"{missing[0].upper()}{missing[1:]}.", f"{advice}.")
        elif not (where in _LOSES_NOTHING and fnmatchcase(error, _LOSES_NOTHING[where])):
            yield BlindSpot(f"The monitor lost data in an error while {where}.", _SEE_THE_ERROR)
    if facts.skipped_steps:
        yield BlindSpot("This view was too slow for some steps.", "Open the stored run.")


def _missing_tensors(facts: Facts) -> Iterator[BlindSpot]:
    names = [
        _WORDS.get(collection, collection) for collection in coverage.missing_collections(facts)
    ]
    explained = any("layer outputs" in note.lower() for note in facts.notes)
    if not names or not _is_settled(facts):
        return
    if (names == ["layer outputs"] and explained) or _is_jax(facts):
        return
    listed = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    verb = "was" if names == ["loss"] else "were"
    advice = f"If [capture] leaves that out, put it back; if not, {_SEE_THE_DOCS}"
    if facts.is_booster:
        advice = "Give XGBoost `evals`, with a loss among the metrics."
    yield BlindSpot(f"No {listed} {verb} stored.", advice)


def _is_jax(facts: Facts) -> bool:
    """Whether it is a JAX job, whose own notes already say what is missing."""
    return any(note.startswith("Under JAX, inputs") for note in facts.notes)


def _from_note(text: str) -> BlindSpot:
    fitting = (advice for pattern, advice in _ADVICE_ON_NOTES.items() if fnmatchcase(text, pattern))
    return BlindSpot(text, next(fitting, _SEE_THE_DOCS))


def _rules_without_data(facts: Facts) -> Iterator[BlindSpot]:
    covered = coverage.of_rules(facts)
    blind = [each for each in covered if each.is_blind_spot]
    if not facts.one_batch and not facts.has_groups:
        others = [each for each in blind if each.reason not in _REASONS_OF_NO_GROUP]
        if others != blind or not covered:
            yield BlindSpot(
                "No data-parallel group is known, so the ranks were not compared.",
                "If they train copies of one model, set data_parallel = true under [capture].",
            )
        blind = others

    if _is_jax(facts):
        blind = [each for each in blind if each.reason not in _REASONS_OF_NO_HOOKS]

    by_reason = defaultdict(list)
    for each in blind:
        if _COLLECTION_OF_REASON.get(each.reason) not in coverage.missing_collections(facts):
            by_reason[each.reason or "no step that it could judge"].append(each.rule)
    for reason, rules in by_reason.items():
        advice = f"If [capture] or [profile] leaves that out, put it back; if not, {_SEE_THE_DOCS}"
        if "GPU" in reason:
            advice = "See that nvidia-ml-py is installed on each host, and system samples are on."
        yield BlindSpot(f"Nothing was checked by {', '.join(rules)}: {reason}.", advice)

    troubles = {
        coverage.FAILED: BlindSpot("An error set aside {}.", _SEE_THE_ERROR),
        coverage.UNFINISHED: BlindSpot(
            "The run's end was not reached by {}.", "`smdebug-stream replay` runs the rules again."
        ),
    }
    for outcome, (missing, advice) in troubles.items():
        rules = [each.rule for each in covered if each.outcome == outcome]
        if rules:
            names = ", ".join(rules) if len(rules) <= MAX_RULES_NAMED else f"{len(rules)} rules"
            yield BlindSpot(missing.format(names), advice)
