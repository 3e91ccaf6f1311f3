"""The `skip_limit` rule: reports that `--skip-non-finite` has given up and stopped the job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Event

from .._built_in import BuiltIn


@dataclass(kw_only=True)
class SkipLimit(BuiltIn):
    """Reports that `--skip-non-finite`, which turns it on, has skipped too many steps in a row.

    The ranks then stop by themselves. The limit is `capture.max_skips`. They also stop, after their
    first step, in a set-up whose steps can't be skipped.
    """

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind != "skip_limit":
            return
        if unsupported := event.data.get("unsupported"):
            message = (
                f"--skip-non-finite does not work with {unsupported}\n"
                f"the job stops at step {event.step}, since a bad batch would reach its weights\n"
                "Run it without --skip-non-finite."
            )
        else:
            message = (
                f"the job stops at step {event.step}, after {event.data['skips']} skipped steps\n"
                "none of them has changed the weights\n"
                "So many in a row are no bad batch. Look at where the non-finite values began."
            )
        yield self.alert(event, message, key="limit", severity="critical", phase="optimizer")
