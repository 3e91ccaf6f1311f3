"""Stored runs of made-up jobs, judged by the real rules and written by the real writer."""

import dataclasses
from pathlib import Path

import numpy as np

import smdebug_stream as ss
from smdebug_stream.events import rows as R
from smdebug_stream.events.assembler import Assembler
from smdebug_stream.events.catalog import Catalog
from smdebug_stream.events.records import CatalogRecord
from smdebug_stream.rules import config
from smdebug_stream.rules.pipeline import Pipeline
from smdebug_stream.store import log_format
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.write import writer
from smdebug_stream.testing import make_step

NETWORK = ("weights/w", "gradients/w", "local_gradients/w", "outputs/a", "inputs/0", "losses/loss")
SEGMENTS = 4


def event(kind, rank=None, attempt=0, **data):
    return ss.Event(kind=kind, time=0.0, attempt=attempt, rank=rank, data=data)


def job(world=1, names=NETWORK, nan_in=None, sync=0.01, steps=8):
    """The items of a job, up to its `end`. It is healthy, unless step 5 has a NaN."""

    def values(name, step):
        if step == 5 and nan_in and name in (nan_in, "losses/loss"):
            return [np.nan] * world
        is_shared = name.startswith(("weights/", "gradients/", "losses/"))
        middle = (world - 1) / 2 if name.startswith("local_gradients/") else 0  # they average out
        return [1 + step / 100 + (0 if is_shared else rank - middle) for rank in range(world)]

    items = [event("join", rank, world=world, host="here") for rank in range(world)]
    for step in range(steps):
        tensors = {name: values(name, step) for name in names}
        items.append(make_step(step, tensors, phases={"sync": [sync] * world}))
    return items + [event("exit", rank, how="finished") for rank in range(world)]


def _records(items):
    """Each made step has a catalog of its own, and a run has one for all."""
    catalog = Catalog()
    for item in items:
        if not isinstance(item, tuple | ss.Step):
            yield item
            continue
        step, changes = item if isinstance(item, tuple) else (item, {})
        known = len(catalog)
        indices = np.array([catalog.intern(entry) for entry in step._catalog.entries])
        if len(catalog) > known:
            yield CatalogRecord(catalog.entries[known:])
        rows = step._record.rows.copy()
        rows[:, R.ENTRY] = indices[rows[:, R.ENTRY].astype(int)]
        yield dataclasses.replace(step._record, rows=rows, **changes)


def store(where, items, finish=True, rules=()):
    """An item may be a step with changes to its record. Unfinished, it is all left in the log."""
    storage = LocalStorage(str(where)) if isinstance(where, Path) else where
    specs = config.load(None, rules).rules
    writer.prepare(storage, [spec.to_stored() for spec in specs], resume=False)
    pipeline = Pipeline.of(specs)
    assembler = Assembler()
    records = []
    for record in _records([*items, event("end")] if finish else items):
        records.append(record)
        item = assembler.feed(record)
        if isinstance(item, ss.Step | ss.Event):
            records += pipeline.feed(item)

    out = writer.Writer(storage)
    for number, positions in enumerate(np.array_split(range(len(records)), SEGMENTS), 1):
        entries = [log_format.encode(records[at], at) for at in positions.tolist()]
        metadata = CommitMetadata(closed=finish and number == SEGMENTS)
        out.commit(entries, int(positions[-1]) + 1, metadata, flush=finish and number % 2 == 0)
    if finish:
        out.finish()
    else:
        out.discard()
    return storage.location
