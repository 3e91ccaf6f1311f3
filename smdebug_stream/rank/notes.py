"""Reports to the run what a rank can't record, and errors in the monitor's own code."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ..job_log import log
from ..masking import masked
from .step.block import BlockFull, Unseen

MAX_NOTES = 100
PERSISTENT_FAULTS = 200
"""After this many errors in one place, the summary says that values are missing throughout."""
MAX_ERROR_LENGTH = 2000


class Notes:
    """Sends "note" and "fault" events, each only once, and keeps our errors from the script."""

    def __init__(self, emit: Callable[[str, dict[str, Any]], None]) -> None:
        self.emit = emit
        self._said: set[str] = set()
        self._faults = Counter[str]()

    def note(self, text: str, kind: str = "unseen") -> None:
        """Add a sentence to the run's summary: by default, under "not seen"."""
        if text not in self._said and len(self._said) < MAX_NOTES:
            self._said.add(text)
            self.emit("note", {"text": text, "about": kind})

    def fault(self, where: str, error: Exception) -> None:
        """Report an error of ours. `where` completes "an error while ..."."""
        if isinstance(error, BlockFull):
            self.note("A step had too many records, and its later ones were left out.")
            return
        if isinstance(error, Unseen):
            self.note(str(error))
            return
        self._faults[where] += 1
        if self._faults[where] == 1:
            log.warning(
                "smdebug_stream: an error while %s; training goes on", where, exc_info=error
            )
            self.emit("fault", {"where": where, "error": masked(repr(error))[:MAX_ERROR_LENGTH]})
        if self._faults[where] == PERSISTENT_FAULTS:
            self.note(
                f"Errors while {where} went on and on, so some values are missing throughout."
            )

    @contextlib.contextmanager
    def error_guard(self, where: str) -> Iterator[None]:
        """An error inside this block is reported, and never reaches the script."""
        try:
            yield
        except Exception as error:
            self.fault(where, error)
