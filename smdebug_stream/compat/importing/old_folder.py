"""Reads a folder that smdebug wrote, with neither smdebug nor TensorFlow. It holds:

collections/<number>/<worker>_collections.json    the collections' names and patterns
events/<step>/<step>_<worker>.tfevents            the tensors, as TensorBoard's records
index/<step // 1000>/<step>_<worker>.json         the step's mode, and the shapes that were saved
"""

from __future__ import annotations

import json
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event

from ...errors import Error
from ...events.rows import Array
from ...store.files.storage import Storage
from ..modes import ModeKeys, as_mode

_TYPES = {
    1: "f4",
    2: "f8",
    3: "i4",
    4: "u1",
    5: "i2",
    6: "i1",
    8: "c8",
    9: "i8",
    10: "?",
    17: "u2",
    18: "c16",
    19: "f2",
    22: "u4",
    23: "u8",
}
"""NumPy's types, by TensorFlow's numbers for them."""
_RECORD_HEAD = struct.Struct("<Q4x")
"""A record begins with its event's length and a checksum of that."""
_RECORD_TAIL_BYTES = 4
"""It ends with a checksum of the event."""
_STEPS_PER_INDEX_FOLDER = 1000
_REDUCTION = re.compile(r"smdebug/reductions/(\w+)/(.*)", re.DOTALL)
_FILE = re.compile(r"(\d+)_(.+)\.tfevents")


class WorkerStep(NamedTuple):
    """What one worker saved at one step."""

    mode: ModeKeys
    mode_step: int
    time: float
    values: dict[str, Array]
    reductions: dict[str, dict[str, float]]
    """By tensor and operation."""
    shapes: dict[str, list[int]]


def is_smdebug_folder(storage: Storage) -> bool:
    """Whether smdebug wrote this folder."""
    return {"collections", "events"} <= set(storage.names())


class SmdebugFolder:
    """Reads the collections, steps and tensors in a folder that smdebug wrote."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.files: dict[int, dict[str, str]] = defaultdict(dict)
        """The files of tensors, by step and worker."""
        for folder in filter(str.isdecimal, storage.names("events")):
            for name in storage.names(f"events/{folder}"):
                if found := _FILE.fullmatch(name):
                    step, worker = found.groups()
                    self.files[int(step)][worker] = f"events/{folder}/{name}"
        if not self.files:
            raise Error(f"{storage.location} holds no step that smdebug saved")
        names = {worker for files in self.files.values() for worker in files}
        self.workers = sorted(names, key=lambda name: (len(name), name))  # worker_9, worker_10

    def collections(self) -> dict[str, Any]:
        """The members of each collection, by its name."""
        found: dict[str, Any] = {}
        for folder in self._storage.names("collections"):
            for name in self._storage.names(f"collections/{folder}"):
                if name.endswith(".json"):
                    found |= self._json(f"collections/{folder}/{name}").get("collections", {})
        keys = ("name", "include_regex", "tensor_names")
        return {
            name: {key: fields[key] for key in keys if key in fields}
            for name, fields in found.items()
        }

    def read(self, step: int, worker: str) -> WorkerStep:
        index = self._json(f"index/{step // _STEPS_PER_INDEX_FOLDER:09}/{step:012}_{worker}.json")
        shapes = {entry["originalname"]: entry["shape"] for entry in index.get("shape_payload", ())}
        meta = {"mode": "global", "mode_step": step} | index.get("meta", {})
        mode = as_mode(str(meta["mode"]).removeprefix("ModeKeys."))

        values = {}
        reductions: dict[str, dict[str, float]] = defaultdict(dict)
        when = 0.0
        for event in self._events(self.files[step][worker]):
            when = event.wall_time
            for saved in event.summary.value:
                value = _array(saved.tensor)
                if value is None:
                    continue
                if reduction := _REDUCTION.fullmatch(saved.tag):
                    operation, name = reduction.groups()
                    reductions[name][operation] = float(value.ravel()[0])
                else:
                    values[saved.tag] = value
        return WorkerStep(mode, int(meta["mode_step"]), when, values, reductions, shapes)

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._storage.get(name)))
        except (FileNotFoundError, ValueError, TypeError) as error:
            self._warn(name, f"can't be read, and is left out: {error}")
            return {}

    def _events(self, name: str) -> Iterator[Any]:
        """The events of a file, up to any damage."""
        data = memoryview(self._storage.get(name))
        at = 0
        try:
            while at < len(data):
                (length,) = _RECORD_HEAD.unpack_from(data, at)
                start = at + _RECORD_HEAD.size
                end = start + length
                if end + _RECORD_TAIL_BYTES > len(data):
                    raise DecodeError("it ends within a record")
                yield Event.FromString(data[start:end])
                at = end + _RECORD_TAIL_BYTES
        except (struct.error, DecodeError) as error:
            self._warn(name, f"is damaged from byte {at}: {error}")

    def _warn(self, name: str, problem: str) -> None:
        warnings.warn(f"{self._storage.location}/{name} {problem}", stacklevel=3)


def _array(tensor: Any) -> Array | None:
    """Decode a `TensorProto`. Returns None for an unknown type, or bytes of the wrong length."""
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.string_val:
        return np.array([text.decode(errors="replace") for text in tensor.string_val])
    if tensor.dtype not in _TYPES:
        return None
    cells = np.frombuffer(tensor.tensor_content, _TYPES[tensor.dtype])
    return cells.reshape(shape) if cells.size == np.prod(shape) else None
