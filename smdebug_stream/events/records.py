"""The records of a run's stream. The bus numbers them, and every consumer sees the same ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from .catalog import TensorInfo
from .rows import Array
from .signals import NO_SIGNALS, Signals

MODES = ("eval", "predict", "train")
"""In the order in which they come under one step number."""
PHASES = ("input", "forward", "backward", "sync", "optimizer")
SEVERITIES = ("info", "warning", "critical")


class StepKey(NamedTuple):
    """Identifies a step in a run. `attempt` counts restarts, and `batch` evaluation batches."""

    attempt: int
    mode: str
    step: int
    batch: int
    role: str = ""

    @property
    def order(self) -> tuple[int, int, int, int]:
        return self.attempt, self.step, MODES.index(self.mode), self.batch


class Report(NamedTuple):
    """One rank's timings and other facts for one step, apart from its tensors' statistics.

    Runs store its fields in order, so a new one comes last.
    """

    rank: int
    start: float = 0.0
    """Seconds since 1970, moved to the bus's clock."""
    duration: float = 0.0
    phases: tuple[float, ...] = (0.0,) * len(PHASES)
    skipped: bool = False
    clock: str = "host"
    """Which clock timed the phases: "host" or "cuda"."""
    data_group: str = ""
    samples: int = 0
    cost: float = 0.0
    """Seconds that the training thread spent in the monitor."""
    marks: str = ""
    """Its phase spans, as `phase_marks.pack` writes them."""
    descheduled: float | None = None
    """Seconds for which the training thread was ready to run and had no processor, if known."""
    outputs_every: int = 1
    """Above 1, layers took turns, and each one's output was read once in so many steps."""
    device_cost: float | None = None
    """Seconds that its GPU spent on the monitor's work, at the steps where that was measured."""
    signals: Signals = NO_SIGNALS


@dataclass(frozen=True, kw_only=True, eq=False)
class StepRecord:
    """One step as the stream holds it: each rank's report, and a row for each of its tensors."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"] = "main"
    """A "late" part came after the step closed. A "follow" was saved after the step ended."""
    reports: list[Report]
    counts: Array
    """How many of `rows` belong to each report."""
    rows: Array
    missing: str | None = None
    """If the record has only one shard's ranks: the label of those that the whole step lacks."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DigestRecord:
    """The summary of a step that is too large for the stream. The shards store the whole step."""

    key: StepKey
    time: float
    world: int
    merged: Array
    """A row for each tensor."""
    excerpts: list[bytes]
    """Each is a packed `digest.Excerpt`."""


@dataclass(frozen=True)
class CatalogRecord:
    """Adds tensors to the run's catalog. It comes before any step that refers to them."""

    entries: list[TensorInfo]


@dataclass(frozen=True, kw_only=True)
class TensorChunk:
    """Some of the bytes of a tensor that is saved in full."""

    attempt: int = 0
    mode: str
    step: int
    batch: int = 0
    role: str = ""
    rank: int = 0
    tensor: str
    dtype: str
    """As the framework calls it. `data` is in the little-endian NumPy type `stored_as`."""
    stored_as: str
    shape: tuple[int, ...]
    offset: int = 0
    """Where `data` begins within the whole tensor, in bytes."""
    alert: str = ""
    """The id of the alert that asked for it, if one did."""
    data: bytes = field(default=b"", repr=False)

    @property
    def key(self) -> StepKey:
        return StepKey(self.attempt, self.mode, self.step, self.batch, self.role)


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened outside a step's numbers. docs/rules.md lists the kinds."""

    kind: str
    time: float
    attempt: int = 0
    role: str = ""
    rank: int | None = None
    step: int | None = None
    data: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A number that a rule derives from the stream."""

    name: str
    value: float
    time: float
    attempt: int = 0
    mode: str = "train"
    step: int = 0
    role: str = ""
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class Alert:
    """The start or the end of a condition that a rule found."""

    id: str = ""
    incident: str = ""
    """Shared by all alerts of one cause."""
    state: str = "firing"
    rule: str
    severity: str = "warning"
    time: float
    attempt: int = 0
    mode: str = "train"
    step: int = 0
    batch: int = 0
    role: str = ""
    """The role that it is about, and whose `ranks` these are. Empty in a job with one role."""
    ranks: tuple[int, ...] = ()
    """Who is to blame. Empty if that can't be told."""
    tensor: str | None = None
    phase: str | None = None
    message: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    key: str = ""
    """Tells this condition from the rule's others."""
    saves: Mapping[str, Any] = field(default_factory=dict)
    """The ranks that are asked for their input "batch", the "tensor", or a Python "profile"."""

    def to_dict(self) -> dict[str, Any]:
        return fields_of(self) | {"ranks": list(self.ranks)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Alert:
        return cls(**{**fields, "ranks": tuple(fields["ranks"])})


Record = StepRecord | DigestRecord | CatalogRecord | TensorChunk | Event | Metric | Alert


def fields_of(record: Any) -> dict[str, Any]:
    """A dataclass's fields. `vars` lacks those that were left at their default when it was read."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def json_safe(value: Any) -> Any:
    """A value as strict JSON holds it: NumPy's types become Python's, and NaN becomes text."""
    if type(value) is int or (type(value) is str and value.isascii()):  # most are
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {json_safe(str(key)): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(json_safe, value), key=str)
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    return str(value).encode(errors="replace").decode()
