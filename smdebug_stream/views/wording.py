"""Formats counts, durations and alerts' messages in the same way for every view."""

from __future__ import annotations

import numpy as np

from ..events.one_line import with_names_on_one_line
from ..events.records import Alert

_HANG_IN_THE_PAST = {
    "the job hangs ": "the job hung ",
    " is stuck in ": " was stuck in ",
    " is alone in ": " was alone in ",
    " waits for the others ": " waited for the others ",
    " waits in ": " waited in ",
    " wait in different ": " waited in different ",
    " has not joined": " never joined",
    " have not joined": " never joined",
    " has left": " had left",
    " has gone silent": " had gone silent",
}


def sentence(text: str) -> str:
    """The text with a capital first letter."""
    return text[:1].upper() + text[1:]


def count(number: int, thing: str) -> str:
    """A number with its noun, as in "1 step" and "1,200 steps"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {thing}{ending}"


def number(value: float, digits: int = 3) -> str:
    """A time or a rate, with no exponent: "0.0123", "12.3" or "1,234"."""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def duration(seconds: float) -> str:
    """A time in a fitting unit, as in "4.2 s", "12.5 min" and "3.1 h"."""
    for length, unit in (3600, "h"), (60, "min"):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{number(seconds, 2)} s"


def agreement(steps: int, tolerance: float | None, every: int = 1) -> str:
    """What `diff` and the page say of two runs that do not differ."""
    how = "the same" if tolerance is None else f"within {tolerance:g}"
    coarse = f"; some tensors were compared only every {every} steps" if every > 1 else ""
    return f"the runs are {how} over the {count(steps, 'step')} that both have{coarse}"


def message(alert: Alert) -> str:
    """An alert's message, with any line break in its tensor's name spelt out."""
    return with_names_on_one_line(alert.message, [alert.tensor or ""])


def level(alert: Alert) -> str:
    """The word that labels an alert: its severity, or "resolved"."""
    return "resolved" if alert.state == "resolved" else alert.severity


def verdict(alert: Alert) -> str:
    """The first line of an alert's message, which says what was found."""
    return message(alert).partition("\n")[0]


def hang_in_the_past(line: str) -> str:
    """The first line of a `hang` alert, in the past tense."""
    for present, past in _HANG_IN_THE_PAST.items():
        line = line.replace(present, past, 1)
    return line
