"""Keeps a list of the monitor's own problems in a run's manifest.

These are problems that come too late for the stream: an action may fail after the last record, and
the log is deleted only then. The summary must still report both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .files import fencing, layout
from .files.storage import Storage

_KEY = "problems"


def listed_in(manifest: dict[str, Any]) -> list[str]:
    return list(manifest.get(_KEY, ()))


def with_more(manifest: dict[str, Any], problems: Sequence[str]) -> dict[str, Any]:
    return manifest | {_KEY: list(dict.fromkeys([*listed_in(manifest), *problems]))}


def add(storage: Storage, problems: Sequence[str], holder: str = "") -> None:
    """Add them once the writer has stopped. With a `holder`, only if the run is still its own."""
    found = fencing.newest(storage, fencing.MANIFESTS) if problems else None
    if found:
        # The token is read first, so it is no later than the holder that is checked.
        manifest = layout.read_manifest(storage)
        if not holder or manifest.get("holder", holder) == holder:
            layout.write_manifest(storage, found[0].token, with_more(manifest, problems))
