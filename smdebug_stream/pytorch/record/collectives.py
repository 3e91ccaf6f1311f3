"""Finds the collective that this rank waits for, from torch's Flight Recorder.

NCCL's calls return at once, and the rank waits in whichever later line needs a result. So its stack
shows neither that it waits nor where the call was, and the recorder's entry shows both.

It runs on the sender's thread, and only once the rank has made no progress for unusually long: a
full dump takes a tenth of a second. So it is taken once for each wait.
"""

from __future__ import annotations

import math
import os
import pickle
import re
import sys
import time
from typing import Any

import torch

from ... import PACKAGE_FOLDER
from ...masking import masked
from ...protocol.messages import Collective
from ...rank import patching
from ...rank.recorder import Recorder
from ..tensors import streams

MAX_SIZES = 8
MAX_LINE_LENGTH = 500
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARY = re.compile(r"site-packages|dist-packages|/lib/python3|^<")

Entry = dict[str, Any]


class Collectives:
    """Polls the Flight Recorder while the rank is idle, and caches what it finds for each wait."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._statuses: list[Any] = []
        self._idle = 0.0
        self._found: Collective | None = None
        self._has_looked = False

    def pending(self, idle: float) -> Collective | None:
        """The oldest unfinished collective. The rank has made no progress for `idle` seconds."""
        with self._recorder.error_guard("looking for a pending collective"):
            return self._poll(idle)
        return None

    def _poll(self, idle: float) -> Collective | None:
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return None
        dumps = [patching.function("torch.flight_recorder")]
        if streams.HAS_CUDA and distributed.is_nccl_available():
            dumps.append(patching.function("torch.nccl_flight_recorder"))

        def read(part: str, *options: bool) -> list[Any]:
            return [pickle.loads(dump(*options)).get(part, ()) for dump in dumps if dump]

        is_new_wait, self._idle = idle < self._idle, idle
        with streams.relaxed_capture_mode():
            statuses = read("pg_status", False, False, False)
            if is_new_wait or statuses != self._statuses:  # they may only just have stopped
                self._statuses, self._found, self._has_looked = statuses, None, False
            elif not self._has_looked:
                self._has_looked = True
                traces = read("entries", True, _stacks_are_cheap(), False)
                self._found = oldest_pending([entry for each in traces for entry in each], idle)
        return self._found


def oldest_pending(entries: list[Entry], idle: float) -> Collective | None:
    """The oldest unfinished collective among a dump's entries, which are in the order of calls.

    Gloo never changes an entry's `state`, but it does retire it. NCCL does neither to the parts of
    a coalesced call, but ends a group's collectives in order.
    """
    pending: list[Entry] = []
    for entry in entries:
        if entry["is_p2p"]:
            continue
        if not entry["retired"] and entry["state"] != "completed":
            pending.append(entry)
        elif entry["profiling_name"].startswith("nccl:"):
            pending = [each for each in pending if not _share_a_queue(each, entry)]
    if not pending:
        return None
    entry = min(pending, key=lambda each: each["time_created_ns"])
    timeout = entry["timeout_ms"] / 1e3
    age = (time.time_ns() - entry["time_created_ns"]) / 1e9
    return Collective(
        group=str(entry["process_group"][0]),
        number=entry["collective_seq_id"],
        kind=entry["profiling_name"].partition(":")[2],
        size=sum(map(math.prod, entry["input_sizes"][:MAX_SIZES])),
        line=masked(_line_of_call(entry))[-MAX_LINE_LENGTH:],
        timeout=timeout,
        deadline=round(idle + timeout - age, 1),
    )


def _share_a_queue(one: Entry, of_nccl: Entry) -> bool:
    is_nccl = one["profiling_name"].startswith("nccl:")
    return bool(is_nccl and one["process_group"] == of_nccl["process_group"])


def _line_of_call(entry: Entry) -> str:
    """The script's own line that called the collective. Those of a backward pass have none."""
    for frame in entry.get("frames", ()):
        file = frame["filename"]
        if file.startswith(f"{_TORCH_FOLDER}autograd"):
            break
        if not file.startswith((_TORCH_FOLDER, PACKAGE_FOLDER)) and not _LIBRARY.search(file):
            return f"{file}:{frame['line']} in {frame['name']}"
    return ""


def _stacks_are_cheap() -> bool:
    """A dump with stacks imports Inductor, and may look up C++ symbols. Each takes seconds."""
    switches = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
    has_cpp = any(os.environ.get(name, "0") != "0" for name in switches)
    return "torch._inductor" in sys.modules and not has_cpp
