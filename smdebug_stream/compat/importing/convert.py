"""Turns a folder that smdebug wrote into a run.

The run gives the same trial. It also has the statistics of the tensors that were saved in full,
under our names, and the alerts that the rules raise on those.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...events import rows as R
from ...events import tensors
from ...events.assembler import Assembler
from ...events.records import CatalogRecord, Event, Record, Report, StepKey, StepRecord
from ...events.rows import Array
from ...events.step import Step
from ...rank.arrays import HASHED
from ...rank.step.block import StepBlock
from ...rank.step.tensor_catalog import TensorCatalog
from ...rules.config import Config
from ...rules.pipeline import Pipeline
from ...store import log_format
from ...store.commit_metadata import CommitMetadata
from ...store.files.storage import Storage
from ...store.write.writer import Writer, prepare
from ..modes import ModeKeys
from ..saving import index
from .old_folder import SmdebugFolder, WorkerStep

COMMIT_BYTES = 32 << 20
_NAMES = [
    (r"scalar/(.*)", r"scalars/\1"),
    (r"gradients?/(.*?)(Grad)?", r"local_gradients/\1"),
    (r"(?:.*/)?weights/(.*?)(:0)?", r"weights/\1"),
    (r"(?:.*[Ll]oss.*_output_0|loss)", "losses/loss"),
    (r"(?:.*[Ll]oss.*_input_1|labels)", "inputs/target"),
    (r"inputs", "inputs/0"),
    (r"(.*)(?:_output_0|/outputs)", r"outputs/\1"),
    (r"(.*)_output_(\d+)", r"outputs/\1:\2"),
    (r"(predictions)", r"outputs/\1"),
    (r"(.*(?:weight|bias))", r"weights/\1"),
]
"""smdebug's names, each with ours. The first pattern that fits counts."""
Progress = Callable[[Any], Iterable[int]]
"""Goes through a list of steps, and may show how far it has come."""


def our_name(name: str) -> str:
    for pattern, ours in _NAMES:
        if found := re.fullmatch(pattern, name, re.DOTALL):
            return found.expand(ours)
    return f"other/{name}"


def convert(source: Storage, target: Storage, config: Config, progress: Progress = iter) -> None:
    """Write `source` as a new run in `target`, running the rules on each step."""
    old = SmdebugFolder(source)
    prepare(target, [spec.to_stored() for spec in config.rules], resume=False)
    writer = Writer(target)
    entries: list[log_format.LogEntry] = []
    size = 0
    for record in _with_alerts(_Converter(old).records(progress), Pipeline.of(config.rules)):
        entries.append(log_format.encode(record, writer.position + len(entries)))
        size += len(entries[-1].data)
        if size > COMMIT_BYTES:
            writer.commit(entries, writer.position + len(entries), CommitMetadata())
            entries = []
            size = 0
    writer.commit(entries, writer.position + len(entries), CommitMetadata(closed=True), flush=True)
    writer.finish()


def _with_alerts(records: Iterable[Record], rules: Pipeline) -> Iterator[Record]:
    """Yield each record, followed by what the rules make of it."""
    assembler = Assembler()
    for record in records:
        yield record
        item = assembler.feed(record)
        if isinstance(item, Step | Event):
            yield from rules.feed(item)


class _Converter:
    """Gives the records that a bus would have stored, had it watched the job."""

    def __init__(self, old: SmdebugFolder) -> None:
        self._old = old
        self._names = TensorCatalog()
        self._names_sent = 0
        self._last_key = StepKey(0, "train", -1, 0)
        self._time = 0.0

    def records(self, progress: Progress) -> Iterator[Record]:
        header = {"collections": self._old.collections(), "workers": len(self._old.workers)}
        yield Event(kind=index.SAVED, time=self._time, data=header)
        for number in progress(sorted(self._old.files)):
            yield from self._step(number)
        yield Event(kind="end", time=self._time)

    def _step(self, number: int) -> Iterator[Record]:
        by_rank = {
            rank: self._old.read(number, worker)
            for rank, worker in enumerate(self._old.workers)
            if worker in self._old.files[number]
        }
        self._time = max(self._time, *(step.time for step in by_rank.values()))
        key = self._next_key(by_rank[min(by_rank)])
        rows = []
        for rank, step in by_rank.items():
            block = StepBlock(key.mode, key.step, key.batch, frozenset())
            yield from self._worker(step, number, key, rank, block)
            rows.append(block.finish()[0])
        if new_names := self._names.catalog[self._names_sent :]:
            self._names_sent += len(new_names)
            yield CatalogRecord(new_names)
        yield StepRecord(
            key=key,
            time=self._time,
            world=len(self._old.workers),
            reports=[Report(rank, step.time) for rank, step in by_rank.items()],
            counts=np.array([len(own) for own in rows]),
            rows=np.concatenate([R.no_rows(), *rows]),
        )

    def _next_key(self, step: WorkerStep) -> StepKey:
        """Number a step as the run does. An evaluation batch gets the next training step's."""
        last = self._last_key
        following = last.step + 1 if last.mode == "train" else last.step
        if step.mode in (ModeKeys.TRAIN, ModeKeys.GLOBAL):
            self._last_key = StepKey(0, "train", max(step.mode_step, following), 0)
        else:
            self._last_key = StepKey(0, step.mode.name.lower(), following, step.mode_step)
        return self._last_key

    def _worker(
        self, step: WorkerStep, number: int, key: StepKey, rank: int, block: StepBlock
    ) -> Iterator[Record]:
        """One worker's tensors, then its entry in the index. The statistics go into `block`."""
        saved: dict[str, Any] = {name: {"shape": shape} for name, shape in step.shapes.items()}
        for name, reductions in step.reductions.items():
            saved.setdefault(name, {})["reductions"] = reductions
        taken: set[str] = set()
        for name, value in step.values.items():
            ours = our_name(name)
            if ours in taken:
                ours = f"other/{name}"
            taken.add(ours)
            saved.setdefault(name, {})["shape"] = value.shape
            if index.is_small(value):
                saved[name]["value"] = index.pack(value)
            else:
                saved[name]["stored"] = ours
                yield from _chunks(ours, value, key, rank)
            if not index.is_text(value):
                self._measure(block, ours, value)
        part = {
            "step": number,
            "mode": step.mode.name,
            "mode_step": step.mode_step,
            "key": key[1:],
            "parts": 1,
            "scheduled": True,
            "worker": self._old.workers[rank],
            "tensors": saved,
        }
        yield Event(kind=index.SAVED, time=step.time, rank=rank, step=key.step, data=part)

    def _measure(self, block: StepBlock, name: str, value: Array) -> None:
        names = [name]
        if name.startswith("local_gradients/") and len(self._old.workers) == 1:
            names.append(name.removeprefix("local_"))  # there was no exchange to change it
        for each in names:
            entry = self._names.entry(each, value.shape, value.dtype.name)
            block.add_array(entry, value, hashed=each.startswith(HASHED))


def _chunks(name: str, value: Array, key: StepKey, rank: int) -> Iterator[Record]:
    chunks = tensors.split(
        value, tensor=name, dtype=value.dtype.name, mode=key.mode, step=key.step, batch=key.batch
    )
    for chunk in chunks:
        yield replace(chunk, rank=rank)
