"""Logs the bus's own errors, and reports them in the run as problems of the monitor."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from ..masking import masked

log = logging.getLogger("smdebug_stream")

ReportFault = Callable[[str, str], None]
"""Takes what the bus was doing, and the error."""


def describe(error: BaseException) -> str:
    """A short text for an error, with no secret in it."""
    return f"{masked(repr(error)):.500}"


class ErrorLog:
    """Each error is told once, though thousands of ranks may meet it at every step."""

    def __init__(self, report_fault: ReportFault) -> None:
        self._report_fault = report_fault
        self._told: set[object] = set()

    def add(self, where: str, error: BaseException) -> None:
        raised_at = list(traceback.walk_tb(error.__traceback__))[-1:]
        key = type(error), *((frame.f_code, line) for frame, line in raised_at)
        if key not in self._told:
            self._told.add(key)
            log.error("smdebug_stream: an error in the bus while %s", where, exc_info=error)
            self._report_fault(where, describe(error))
