"""Finds the script's own W&B and MLflow runs, so that `--to` can link its runs to them.

It reads what those clients hold in memory, and calls nothing that could reach their servers.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

MAX_LENGTH = 200
_WANDB_SETTINGS = {
    "id": "run_id",
    "name": "run_name",
    "entity": "entity",
    "project": "project",
    "group": "run_group",
}

_mlflow_run_id: object = None


def note_mlflow_run(run_id: object) -> None:
    """Lightning and others log through a client of their own, with no active run."""
    global _mlflow_run_id
    _mlflow_run_id = run_id


def _runs() -> Iterator[tuple[str, dict[str, Any]]]:
    # The run's properties would attach to its service in a forked process.
    if settings := getattr(getattr(sys.modules.get("wandb"), "run", None), "_settings", None):
        yield "wandb", {key: getattr(settings, name, None) for key, name in _WANDB_SETTINGS.items()}
    active_run = getattr(sys.modules.get("mlflow.tracking.fluent"), "active_run", None)
    run = active_run() if active_run else None
    yield "mlflow", {"id": run.info.run_id if run else _mlflow_run_id}


class TrackerRuns:
    """Sends a `tracker` event for the first run that the script has in each tracker."""

    def __init__(self, emit: Callable[[str, dict[str, Any]], object]) -> None:
        self._emit = emit
        self._reported: set[str] = set()

    def look(self) -> None:
        with contextlib.suppress(Exception):  # a missing link is no loss to the record
            for tracker, run in _runs():
                if tracker not in self._reported and isinstance(run["id"], str):
                    self._reported.add(tracker)
                    texts = {key: own[:MAX_LENGTH] for key, own in run.items() if type(own) is str}
                    self._emit("tracker", {"tracker": tracker, **texts})
