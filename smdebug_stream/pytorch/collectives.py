"""Finds the collective that this rank waits in, from torch's Flight Recorder.

It runs on the sender's thread, and only once the rank has stood still for unusually long: a full
dump takes a tenth of a second. So it is taken once for each wait.
"""

from __future__ import annotations

import json
import math
import sys
from typing import Any

from .. import patching
from ..events.messages import Collective
from . import streams

MOST_SIZES = 8


class Collectives:
    def __init__(self) -> None:
        self._statuses: list[Any] = []
        self._found: Collective | None = None
        self._has_looked = False

    def pending(self) -> Collective | None:
        """The oldest that has not ended."""
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return None
        dumps = [patching.function("torch.flight_recorder")]
        if streams.HAS_CUDA and distributed.is_nccl_available():
            dumps.append(patching.function("torch.nccl_flight_recorder"))
        with streams.beside_all_captures():
            statuses = [json.loads(dump(False, False)).get("pg_status") for dump in dumps if dump]
            if statuses != self._statuses:  # collectives are moving, or have only just stopped
                self._statuses, self._found, self._has_looked = statuses, None, False
            elif not self._has_looked:
                self._has_looked = True
                traces = [json.loads(dump(True, True)) for dump in dumps if dump]
                entries = [entry for trace in traces for entry in trace.get("entries", ())]
                self._found = _oldest_under_way(entries)
        return self._found


def _oldest_under_way(entries: list[dict[str, Any]]) -> Collective | None:
    """Gloo never changes an entry's `state`, but it does retire it."""
    under_way = [each for each in entries if not each["retired"] and not each["is_p2p"]]
    if not under_way:
        return None
    entry = min(under_way, key=lambda each: each["time_created_ns"])
    shapes = entry["input_sizes"][:MOST_SIZES]
    return Collective(
        group=str(entry["process_group"][0]),
        number=entry["collective_seq_id"],
        kind=entry["profiling_name"].partition(":")[2],
        size=sum(map(math.prod, shapes)),
    )
