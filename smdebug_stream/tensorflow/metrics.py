"""Records the logs that Keras gives its callbacks."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..rank import arrays
from ..rank.hook import save_value
from .watcher import Watcher


def record(watcher: Watcher, logs: Any, end_of_epoch: bool) -> None:
    """As Keras gives them: means over the epoch so far. At its end only the validation's are new."""
    saver = watcher.emitter.saver
    for name, given in logs.items() if isinstance(logs, dict) else ():
        if isinstance(given, dict) or (value := np.asarray(given)).dtype.kind not in "biuf":
            continue
        if not end_of_epoch or name.startswith("val_"):
            save_value(watcher.recorder, "scalars", name, value)
        if saver and (end_of_epoch or saver.now.due):
            if not name.endswith("loss"):
                saver.plan.get("metrics").add_tensor_name(name)
            if not end_of_epoch or name.startswith("val_") or saver.now.mode.name == "TRAIN":
                saver.put(name, functools.partial(arrays.copy_of, value), scheduled=True)
