"""The `silent_corruption` rule: reports a layer that gave other bits when it was run again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn

WRONG_RUN = {
    "first": "the job's own result was the wrong one, and it has trained on that",
    "second": "a repeat was the wrong one, so the job's own result was right this time",
    "several": "no two of the three runs agree",
}
WRONG_RUN["third"] = WRONG_RUN["second"]


@dataclass(kw_only=True)
class SilentCorruption(BuiltIn):
    """Reports a device that computes wrongly. `--recheck SHARE` turns it on.

    That share of the calls of PyTorch's own layers is run again on the same input, and a third run
    says which was wrong. A kernel that is not deterministic is left out.
    """

    takes_digests = True

    def on_step(self, step: Step) -> None:
        if not any(signals.rechecked for signals in step.signals):
            self.abstain("no layer was run again")

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind != "corruption" or event.rank is None:
            self.abstain("")
            return
        data = event.data
        layer = data["layer"] or f"a {data['type']}"
        yield self.alert(
            event,
            f"rank {event.rank} miscomputed {layer} at step {data['step']}, "
            f"on {data['device']} of host {data['host']}\n"
            f"run again on the same input, {data['changed']:,} of its {data['values']:,} values "
            f"changed, by up to {float(data['largest_error']):.3g}; "
            f"{WRONG_RUN[data['wrong_run']]}\n"
            "Exclude that host and have its hardware tested. Most calls are not checked, "
            "so errors may have begun earlier: resume from a checkpoint well before this step.",
            key=f"rank {event.rank}",
            severity="critical",
            ranks=[event.rank],
            tensor=f"outputs/{data['layer']}" if data["layer"] else None,
            phase="forward",
            step=data["step"],
            evidence=data,
        )
