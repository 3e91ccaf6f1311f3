"""Puts into words what a rank's replay has found: see the "origin" event."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

MAX_SAMPLES_NAMED = 5


def in_words(origin: Mapping[str, Any], rank: int) -> str:
    if "operator" not in origin:
        return _why_unknown(origin)
    text = f"`{origin['operator']}` at {PurePath(origin['file']).name}:{origin['line']}"
    if origin["phase"] == "backward":
        text = f"The derivative of {text} made them"
    elif operands := origin.get("operands"):
        text += " got " + " and ".join(f"{float(each):.4g}" for each in operands)
    else:
        text += " made them"
    if samples := origin["samples"]:
        named = ", ".join(map(str, samples[:MAX_SAMPLES_NAMED]))
        more = " and more" if len(samples) > MAX_SAMPLES_NAMED else ""
        text += f", in sample{'s' * (len(samples) > 1)} {named}{more} of rank {rank}'s batch"
    return f"{text}: {origin['code']}" if origin.get("code") else f"{text}."


def _why_unknown(origin: Mapping[str, Any]) -> str:
    if "problem" in origin:
        return f"The operator is unknown, since the replay {origin['problem']}."
    if origin["phase"] == "backward":
        return (
            "A replay of the model was clean: look at the loss, for overflow, or at the hardware."
        )
    if origin.get("random"):
        return "A replay was clean, but the model draws random numbers, which may have differed."
    if origin.get("altered"):
        return "A plain replay was clean: look at hooks, the compiler or the hardware."
    return "A replay was clean. If the model is deterministic, that points to the hardware."
