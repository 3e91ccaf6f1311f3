"""Support for Horovod's process sets and elastic resets, shared by all adapters.

At a *reset* of Elastic Horovod, workers have come or gone. Those that remain shut Horovod down and
start it again, with new ranks. For the run that is a restart: each leaves its attempt as it shuts
down, and its next step joins the next attempt, together with the new workers.

A new worker runs the script from its top, which may train a step to build the optimizer. So the
others count on from the step at which they first entered `hvd.elastic.run`, as it will.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from ..events.ranks import to_label
from . import patching
from .recorder import Recorder

_first_steps: weakref.WeakKeyDictionary[Recorder, int] = weakref.WeakKeyDictionary()
"""For each recorder, the step from which it counts again after a reset."""


def group_of(process_set: Any, world: int) -> str:
    """Label the ranks that exchange gradients with this one.

    That is all of them without a process set, and none if this rank is outside the set.
    """
    with contextlib.suppress(ValueError):  # Horovod has been shut down
        if process_set is not None and process_set.included() is False:
            return ""
    return to_label(getattr(process_set, "ranks", None) or range(world))


def follow_resets(recorder: Recorder) -> None:
    _first_steps[recorder] = 0
    patching.call_before("horovod.elastic_entry", _on_entry)
    patching.call_before("horovod.elastic_reset", _on_reset)


def _on_entry(manager: Any, *_: Any) -> None:
    is_first_entry = getattr(manager, "_service", None) is None
    if is_first_entry:
        for recorder in list(_first_steps):
            _first_steps[recorder] = recorder.step


def _on_reset(*_: Any) -> None:
    for recorder, step in list(_first_steps.items()):
        with recorder.error_guard("following a reset of Elastic Horovod"):
            recorder.restart(step)
