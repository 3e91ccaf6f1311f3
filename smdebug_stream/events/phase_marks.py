"""Encodes when each phase of a step began and ended, as one string in the step's message.

Each span is "phase begin end ", with the phase's index and microseconds from the step's start.
Text passes through the bus as one value. As "spans" events they would cost more than the rest of
the step.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Annotated

from msgspec import Meta

from .records import PHASES

CATEGORY = "phase"
"""Their category in the `spans` table."""
MAX_SPANS = 512

_INDEX = {phase: index for index, phase in enumerate(PHASES)}
_SPAN = rf"[0-{len(PHASES) - 1}] [0-9]{{1,15}} [0-9]{{1,15}} "

PhaseMarks = Annotated[str, Meta(pattern=rf"^(?:{_SPAN}){{0,{MAX_SPANS}}}\Z")]


def pack(spans: Iterable[tuple[str, float, float]]) -> str:
    """Encode spans, given each one's phase, start and length in seconds."""
    return "".join(
        f"{_INDEX[phase]} {round(max(begin, 0) * 1e6)} {round(max(begin + length, 0) * 1e6)} "
        for phase, begin, length in islice(spans, MAX_SPANS)
    )
