"""The words of a `non_finite` alert: where the values began, and what to try."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from smdebug_stream import Step

from ._non_finite_source import Source

ADVICE = {
    "weights": "The last update or the loaded checkpoint wrote them. "
    "Check the learning rate and the optimizer's eps.",
    "inputs": "Check that batch, and the code that loads and normalises it.",
    "outputs": "Look in that layer for a log, a division, a square root or an overflow.",
    "losses": "The model's outputs were finite. "
    "Check the labels, and the loss for a log of 0 or an empty mean.",
    "local_gradients": "The loss was finite. "
    "Look just after that layer for a sqrt, a norm or a power at 0.",
    "gradients": "No rank's own values show the source. "
    "Check for overflow in the backward pass or the exchange.",
}
READ_ALL = "To read every layer at every step, set every.outputs = 1 under [capture]."
BEFORE_A_LAYER = (
    "That layer's input had them already. Look in the code that leads up to it, "
    "for a log, a division, a square root or an overflow."
)
NO_OUTPUTS = "No layer's output was read then. Check that batch, the forward pass and the loss."
MAX_SAMPLES_NAMED = 5


def place_and_advice(step: Step, source: Source) -> tuple[str, str]:
    """Word the source's place and the advice. If layers went unread, it is "in or before"."""
    outputs = step.select("outputs/*")
    row = np.searchsorted(step.ranks, source.ranks[0])
    if source.collection == "losses" and not outputs.present[row].any():
        return f"in or before {source.tensor}", NO_OUTPUTS
    if source.collection != "outputs" or step.outputs_every[row] == 1:
        return f"in {source.tensor}", ADVICE[source.collection]
    order = outputs.order[row]
    is_earlier = outputs.present[row] & (order < step[source.tensor].order[row])
    since = ""
    if is_earlier.any():
        last_clean = outputs.names[np.where(is_earlier, order, -1).argmax()]
        since = f", and the last that showed no fault was {last_clean}"
    return f"in or before {source.tensor}", f"Outputs are read in rotation{since}. {READ_ALL}"


def describe_origin(origin: Mapping[str, Any], rank: int) -> str:
    """One sentence on what a rank's replay found, from the data of its "origin" event."""
    if "operator" not in origin:
        return _why_unknown(origin)
    at = "at" if origin.get("line_is_exact", True) else "before"
    text = f"`{origin['operator']}` {at} {PurePath(origin['file']).name}:{origin['line']}"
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
