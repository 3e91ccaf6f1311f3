"""Tells how memory ran out: through one large batch, a leak, or fragmentation."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ...events.endings.exits import Exit
from ...protocol.disk import in_units
from ...store.run import Run

LARGE_BATCH = 1.25
"""An input with this many times its usual number of values may explain the end."""
MAX_INPUTS = 3
WARM_UP_STEPS = 3
"""The first steps allocate the optimizer's state and fill caches."""
STRETCHES = 4
MIN_READINGS = 2 * STRETCHES
LEAK_SHARE = 0.2
"""A leak has taken at least this share of what the rank held in the end."""
FRAGMENTED_SHARE = 0.1
"""Every cache has some slack. It is to blame only above this share of the allocated memory."""
_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class MemoryFinding(NamedTuple):
    """Lines on how memory ran out, and what to try. The advice is empty if nothing stands out."""

    lines: list[str]
    advice: str = ""


def readings(run: Run, attempt: int, rank: int, on_gpu: bool) -> list[tuple[int, int]]:
    """The bytes that a rank held at the end of each step that has a reading."""
    column = "device_memory" if on_gpu else "memory"
    rows = run.table("signals", ["attempt", "mode", "step", "rank", column]).drop_null()
    own = pc.and_(pc.equal(rows["attempt"], attempt), pc.equal(rows["rank"], rank))
    rows = rows.filter(pc.and_(own, pc.equal(rows["mode"], "train"))).sort_by("step")
    return list(zip(rows["step"].to_pylist(), rows[column].to_pylist(), strict=True))


def explain(exit: Exit, held: Sequence[tuple[int, int]]) -> MemoryFinding:
    """`held` is the rank's `readings`."""
    found = [each for each in (_spike(exit), _leak(held), _fragmentation(exit)) if each]
    if found:
        return MemoryFinding([line for each in found for line in each.lines], found[0].advice)
    lines = [
        f"{each['name']} had the shape {_shape(each['shape'])}"
        + (f", and usually has {_shape(each['usual'])}" if each.get("usual") else "")
        for each in exit.get("inputs", ())[:1]
    ]
    if len(held) >= MIN_READINGS:
        lines.append(f"no leak was seen: it held {in_units(held[-1][1])} after step {held[-1][0]}")
    return MemoryFinding(lines)


def _spike(exit: Exit) -> MemoryFinding | None:
    large = [
        f"a spike: {each['name']} had the shape {_shape(each['shape'])}, "
        f"and usually has {_shape(each['usual'])}"
        for each in exit.get("inputs", ())
        if each.get("usual") and math.prod(each["shape"]) >= LARGE_BATCH * math.prod(each["usual"])
    ]
    advice = "Truncate or drop the longest samples, or make batches of a fixed number of tokens."
    return MemoryFinding(large[:MAX_INPUTS], advice) if large else None


def _leak(held: Sequence[tuple[int, int]]) -> MemoryFinding | None:
    """Memory that rose in every stretch of the attempt, and not in one jump."""
    held = held[WARM_UP_STEPS:]
    if len(held) < MIN_READINGS:
        return None
    (first_step, first), (last_step, last) = held[0], held[-1]
    levels = [np.median(part) for part in np.array_split([size for _, size in held], STRETCHES)]
    rises = np.diff(levels)
    if last - first < LEAK_SHARE * last or rises[-2:].min() <= (last - first) / (4 * STRETCHES):
        return None
    rate = in_units((last - first) / max(last_step - first_step, 1))
    line = (
        f"a leak: it grew by {rate} a step, from {in_units(first)} at step {first_step} "
        f"to {in_units(last)} at step {last_step}"
    )
    advice = "Look for a list or a sum that keeps each step's tensors. Keep loss.item(), not loss."
    return MemoryFinding([line], advice)


def _fragmentation(exit: Exit) -> MemoryFinding | None:
    """Torch's error says how much its allocator holds unused, in the words of either version."""
    text = " ".join([exit.get("error", ""), *(e.get("text", "") for e in exit.get("errors", ()))])
    wanted = _size(text, f"Tried to allocate {_SIZE}")
    allocated = _size(text, f"{_SIZE} (?:is allocated by PyTorch|already allocated)")
    unused = _size(text, f"{_SIZE} is reserved by PyTorch but unallocated")
    unused = unused or _size(text, f"{_SIZE} reserved in total") - allocated
    if not wanted or unused < max(wanted, FRAGMENTED_SHARE * allocated):
        return None
    line = (
        f"fragmentation: {_gibibytes(unused)} was reserved and unused, "
        f"but not the {_gibibytes(wanted)} that it needed in one piece"
    )
    return MemoryFinding([line], "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")


def _size(text: str, pattern: str) -> float:
    found = re.search(pattern, text)
    return float(found[1]) * _UNITS[found[2]] if found else 0.0


def _gibibytes(size: float) -> str:
    """In the unit of torch's own message, which is shown beside it."""
    return f"{size / _UNITS['GiB']:.3g} GiB"


def _shape(shape: Sequence[int]) -> str:
    return " × ".join(f"{size:,}" for size in shape) or "()"
