"""Local folders for files that are still being written."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path


def fresh_folder(parent: Path, prefix: str, since: int) -> Path:
    """Make a folder, and delete those with the same prefix that earlier processes have left.

    `since` is when the caller began. A later process has replaced the caller, so its folder stays.
    """
    for other in parent.glob(f"{prefix}*"):
        began = re.match(r"(\d+)-", other.name.removeprefix(prefix))
        if began and int(began[1]) <= since:
            shutil.rmtree(other, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{prefix}{since}-", dir=parent))
