"""Local folders for files that are still being written."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path


def fresh_folder(parent: Path, prefix: str) -> Path:
    """In place of any with that prefix, which a process that died has left."""
    for stale in parent.glob(f"{prefix}*"):
        shutil.rmtree(stale, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
