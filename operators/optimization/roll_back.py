"""The `roll_back` rule: tells what `--roll-back` has done, or why it can't."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from smdebug_stream import Alert, Event, Step

from .._built_in import MAX_LISTED, BuiltIn
from .._wording import and_more

QUIET_STEPS = 50
"""A return's alert is resolved after so many steps without another."""
MAX_CHECKPOINTS_NAMED = 3


@dataclass(kw_only=True)
class RollBack(BuiltIn):
    """Reports each return of `--roll-back`, which turns it on, in the incident of its cause.

    The alert gives the steps that were undone, the batches that are skipped, and the checkpoints
    that were saved in between. It is critical if the job can't be mended, and `run` then stops it.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"outcome": "returned", "finding": "the weights are not finite", "number": 1}
        >>> data |= dict(began=150, found_at=151, snapshot=120, last_step=152, batches=33)
        >>> [alert] = run_rules(RollBack(), [Event(kind="roll_back", time=0.0, data=data)])
        >>> alert.message.splitlines()[0]
        'rolled back to step 120 after step 152, because the weights are not finite'
    """

    takes_digests = True

    saves: dict[str, dict[str, str]] = field(default_factory=dict, init=False)
    """By step, the paths that one rank has saved since the last sound snapshot."""
    last_return: int = field(default=-1, init=False)
    open_keys: list[str] = field(default_factory=list, init=False)
    has_given_up: bool = field(default=False, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        if 0 <= self.last_return < step.step - QUIET_STEPS and not self.has_given_up:
            keys, self.open_keys = self.open_keys, []
            yield from (self.resolve(step, key) for key in keys)

    def on_event(self, event: Event) -> Iterator[Alert]:
        data = event.data
        if event.kind == "checkpoint":
            self._remember_saves(event)
        elif event.kind == "snapshot":
            self.saves = {at: own for at, own in self.saves.items() if int(at) >= data["snapshot"]}
        elif event.kind != "roll_back":
            return
        elif data["outcome"] != "returned":
            yield self._report_failure(event)
        elif data["last_step"] > self.last_return:  # every rank tells of it
            self.last_return = data["last_step"]
            self.open_keys.append(f"after {self.last_return}")
            yield self._report_return(event, self.open_keys[-1])

    def _remember_saves(self, event: Event) -> None:
        for save in event.data["saves"]:
            paths = self.saves.setdefault(str(save["steps"] - 1), {})
            is_of_first_rank = next(iter(paths), f"{event.rank} ").startswith(f"{event.rank} ")
            if is_of_first_rank and len(paths) < MAX_LISTED:
                paths[f"{event.rank} {save['number']}"] = save["path"]
        while len(self.saves) > MAX_LISTED:
            del self.saves[next(iter(self.saves))]

    def _report_return(self, event: Event, key: str) -> Alert:
        data = event.data
        first, last = data["snapshot"], data["last_step"]
        numbers = f"steps {first} to {last} are undone, and their {data['batches']:,} batches"
        # What is saved at the last step comes after the return.
        saved = [
            {"step": int(at), "paths": list(paths.values()), "spoilt": int(at) >= data["began"]}
            for at, paths in self.saves.items()
            if first <= int(at) < last
        ]
        advice = "Training goes on with the next batch."
        if data["number"] > 1:
            advice += f" This is return {data['number']} in a row: the last did not help."
        return self.alert(
            event,
            f"rolled back to step {first} after step {last}, because {data['finding']}\n"
            f"{numbers} are skipped{_saved_in_words(saved)}\n{advice}",
            key=key,
            step=data["found_at"],
            evidence={**data, "checkpoints": saved},
        )

    def _report_failure(self, event: Event) -> Alert:
        data = event.data
        outcome, why, severity = data["outcome"], data["why"], "critical"
        if outcome == "unprotected":
            message = f"{why}\nthe job is stopped, since it would train unprotected\n"
            message += "Run it without --roll-back."
        elif outcome == "rank_left":
            message = f"rank {event.rank} stops, since {why}\n"
            message += "it might have trained on other weights than its peers\n"
            message += "Start the job again from its last sound checkpoint."
        elif outcome == "given_up":
            message = f"the job can't be rolled back: {why}\n{data['finding']}, so it is stopped\n"
            message += "Fix the cause, and start it again from its last sound checkpoint."
        else:
            message = f"no rank has been rolled back yet: {why}\n{data['finding']}\n"
            message += "It is tried again."
            severity = "warning"
            self.open_keys = sorted({*self.open_keys, outcome})
        self.has_given_up |= severity == "critical"
        return self.alert(
            event, message, key=outcome, severity=severity, step=data.get("found_at"), evidence=data
        )


def _saved_in_words(saved: list[dict[str, Any]]) -> str:
    if not saved:
        return ""
    named = [
        f"{and_more(each['paths'], 'more files')} at step {each['step']}"
        + " (spoilt)" * each["spoilt"]
        for each in saved[-MAX_CHECKPOINTS_NAMED:]
    ]
    earlier = [f"{len(saved) - len(named)} earlier ones"] if len(saved) > len(named) else []
    return f"; checkpoints saved in between: {', '.join(earlier + named)}"
