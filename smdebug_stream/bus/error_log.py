"""Logs each error that the bus contains once, with its traceback, and reports it in the run."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from ..masking import masked
from .actors import ActorUnavailable

log = logging.getLogger("smdebug_stream")

ReportFault = Callable[[str, str], None]
"""Publishes a "fault" event, given what the bus was doing and the error's text."""


def describe(error: BaseException) -> str:
    """A short text for an error, with no secret in it."""
    if isinstance(error, ActorUnavailable):  # Ray's own error says which actor died, and why
        error = error.__cause__ or error
    return f"{masked(repr(error)):.500}"


class ErrorLog:
    """Logs and reports an error the first time that it is seen, by its type and line.

    Thousands of ranks may meet the same error at every step.
    """

    def __init__(self, report_fault: ReportFault = lambda where, error: None) -> None:
        self._report_fault = report_fault
        self._seen: set[object] = set()

    def add(self, where: str, error: BaseException) -> None:
        if self.is_new(error):
            log.error("smdebug_stream: an error in the bus while %s", where, exc_info=error)
            self._report_fault(where, describe(error))

    def is_new(self, error: BaseException) -> bool:
        """Whether this is the first such error. It then counts as seen."""
        raised_at = list(traceback.walk_tb(error.__traceback__))[-1:]
        key = type(error), *((frame.f_code, line) for frame, line in raised_at)
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new
