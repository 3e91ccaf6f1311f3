"""Puts into words what a failed process knew of its own end: its line, sample, disk and GPU."""

from __future__ import annotations

from collections.abc import Iterator

from ...events.endings.exits import Exit
from ...events.endings.signatures import card_faults
from ...protocol.disk import in_units

MAX_ERROR_LENGTH = 240
FULL_BYTES = 1 << 30
"""Less room than this counts as none: a writer that fails may remove its file again."""
AMPLE_SHARED_BYTES = 4 << 30


def shortened(line: str) -> str:
    """An error's line, cut at the end of a sentence if it is long."""
    if len(line) <= MAX_ERROR_LENGTH:
        return line
    half = MAX_ERROR_LENGTH // 2
    sentences = line[:MAX_ERROR_LENGTH].rpartition(". ")[0]
    return f"{sentences}." if len(sentences) > half else f"{line[:half]} … {line[-half:]}"


def place(exit: Exit) -> str:
    """The layer that was running, as in " in body.1 (forward)". Empty if it is not known."""
    when = ", ".join(filter(None, [exit.get("phase"), exit.get("mode")]))
    if layer := exit.get("layer"):
        return f" in layer {layer} ({when})" if when else f" in layer {layer}"
    if weight := exit.get("last_gradient"):
        return f" in the backward pass, after the gradient of {weight}"
    return ""


def is_disk_full(exit: Exit) -> bool:
    """Whether a write failed for lack of room. That is the usual reason, so the default."""
    disk = exit.get("disk", {})
    return bool(disk.get("free", 0) < FULL_BYTES or disk.get("free_inodes") == 0)


def has_ample_shared_memory(exit: Exit) -> bool:
    return bool(exit.get("shared_memory", {}).get("free", 0) >= AMPLE_SHARED_BYTES)


def describe(exit: Exit, cause: str) -> Iterator[str]:
    """One line for each piece of evidence that bears on the cause."""
    if line := exit.get("line"):
        is_elsewhere = exit.get("native_thread")
        yield (
            f"a native thread crashed while Python was at {line}" if is_elsewhere else f"at {line}"
        )
    if sample := exit.get("sample"):
        item = f" (item {sample['item']:,} of the dataset)" if "item" in sample else ""
        value = f"the value {sample['value']}" if "value" in sample else "a value"
        allowed = f"outside 0 to {sample['limit'] - 1}" if "limit" in sample else "out of range"
        which = f"sample {sample['sample']} of the batch" if "sample" in sample else "the batch"
        yield f"{which}{item} has {value} in {sample.get('tensor', 'its input')}, {allowed}"
    if disk := exit.get("disk"):
        yield _disk(disk)
    if cause == "host_memory" and (shared := exit.get("shared_memory")):
        yield f"{shared.get('path', '/dev/shm')} had {_room(shared)}"
    if exit.get("oom_killed"):
        yield "the kernel's OOM killer ended a process of the job just then"
    elif exit.get("oom_killed") is False and cause in ("killed", "loader"):
        yield "the kernel's OOM killer did not send the signal"
    yield from card_faults(exit)


def _disk(disk: Exit) -> str:
    subject = f"it was writing {disk['path']}" if "path" in disk else "it was writing"
    return f"{subject}, on a disk with {_room(disk)}" if "free" in disk else subject


def _room(disk: Exit) -> str:
    room = f"{in_units(disk.get('free', 0))} free"
    if "total" in disk:
        room += f" of {in_units(disk['total'])}"
    return f"{room}, and no free inodes" if disk.get("free_inodes") == 0 else room
