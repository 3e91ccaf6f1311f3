"""Records the logs that Keras gives its callbacks, as scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..rank.hook import save_value
from .shared import Shared


def record_logs(shared: Shared, number: Any, logs: Any, end_of_epoch: bool) -> None:
    """Record the logs of a batch or an epoch. Its `number` goes to the tap as the log "batch".

    Each log is a mean over the epoch so far. At the epoch's end, only the validation's are new.
    """
    if not isinstance(logs, dict):
        return
    for name, given in ({"batch": number} | logs).items():
        if isinstance(given, dict):
            continue
        value = np.asarray(given)
        if value.dtype.kind not in "biuf":
            continue
        if name in logs and (not end_of_epoch or name.startswith("val_")):
            save_value(shared.recorder, "scalars", name, value)
        if end_of_epoch:
            shared.tap.offer_always("epoch_log", shared.origin("epoch_log", name), value)
        elif shared.tap.open:
            shared.tap.offer("batch_log", shared.origin("batch_log", name), value)
