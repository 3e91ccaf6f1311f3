from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Event

from .._built_in import BuiltIn


@dataclass(kw_only=True)
class SkipLimit(BuiltIn):
    """Under `--skip-non-finite`, which turns it on: too many steps in a row were skipped.

    The ranks then stop by themselves. The limit is `capture.max_skips`.
    """

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "skip_limit":
            yield self.alert(
                event,
                f"the job stops at step {event.step}, after {event.data['skips']} skipped steps\n"
                "none of them has changed the weights\n"
                "So many in a row are no bad batch. Look at where the non-finite values began.",
                key="limit",
                severity="critical",
                phase="optimizer",
            )
