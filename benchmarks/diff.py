"""The processor time that `diff` takes over two long runs that are the same to their last step."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import smdebug_stream as ss
from smdebug_stream.events import rows as R
from smdebug_stream.events.catalog import TensorInfo
from smdebug_stream.events.records import CatalogRecord, Report, StepKey, StepRecord
from smdebug_stream.store import log_format
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.write import writer

from .common import Row, spread

STEPS, STEPS_A_FLUSH, RANKS, REPEATS = 20_000, 5_000, 2, 3
COLLECTIONS = ("inputs", "weights", "outputs", "losses", "local_gradients", "gradients")
NAMES = [f"{collection}/{index}" for collection in COLLECTIONS for index in range(4)]


def _step(number: int, random: np.random.Generator) -> StepRecord:
    rows = random.random((len(NAMES), R.WIDTH))
    rows[:, R.ENTRY] = range(len(NAMES))
    rows[:, R.COUNT] = 8
    return StepRecord(
        key=StepKey(0, "train", number, 0),
        time=float(number),
        world=RANKS,
        reports=[Report(rank) for rank in range(RANKS)],
        counts=np.full(RANKS, len(NAMES)),
        rows=np.tile(rows, (RANKS, 1)),
    )


def _store(folder: Path) -> None:
    storage, random = LocalStorage(str(folder)), np.random.default_rng(0)
    writer.prepare(storage, [], resume=False)
    out = writer.Writer(storage)
    catalog = CatalogRecord([TensorInfo(name=name) for name in NAMES])
    out.commit([log_format.encode(catalog, 0)], 1, CommitMetadata())
    for first in range(0, STEPS, STEPS_A_FLUSH):
        steps = range(first, first + STEPS_A_FLUSH)
        entries = [log_format.encode(_step(step, random), step + 1) for step in steps]
        out.commit(entries, steps.stop + 1, CommitMetadata(), flush=True)
    out.finish()


def measure(folder: Path) -> Iterator[Row]:
    _store(folder / "a")
    shutil.copytree(folder / "a", folder / "b")
    seconds = []
    for _ in range(REPEATS):
        began = time.process_time()
        found = ss.diff(folder / "a", folder / "b")
        seconds.append(time.process_time() - began)
        assert found.same and found.steps == STEPS
    figure = f"`diff` of two runs of {STEPS:,} steps, {len(NAMES)} tensors and {RANKS} ranks"
    yield Row(figure, spread(seconds, " CPU s", 1))
