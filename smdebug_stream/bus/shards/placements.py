"""Makes stream records of the steps that the shards hold, and tracks which are not written yet."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...events import rows as R
from ...events.catalog import Catalog
from ...events.ranks import to_label
from ...events.records import DigestRecord, StepRecord
from ...events.shard_steps import ShardSummary, Whole
from ...events.step import join_ranks
from ...protocol import summarize
from ...store.commit_metadata import Piece
from ..merge.machine import Gathered
from .deliveries import StepPlacement


class Placements:
    """The merge actor's list of the steps that each shard must write, and of the pieces written."""

    def __init__(self) -> None:
        self.unwritten: dict[int, list[StepPlacement]] = {}
        """By shard."""
        self.left_to_shards: set[int] = set()
        """The positions of records that are in the stream, but that the writer must not store."""
        self._written: list[tuple[int, Piece]] = []
        """Each with the position after its last record, until a commit has named it."""

    def place(self, step: Gathered, position: int, catalog: Catalog) -> StepRecord | DigestRecord:
        time = max(bundle.time for bundle in step.bundles)
        missing = _missing(step)
        numbers = defaultdict(list)
        for bundle in step.bundles:
            numbers[bundle.shard].append(bundle.number)
        for shard, own in numbers.items():
            placement = StepPlacement(own, position, time, step.part, missing)
            self.unwritten.setdefault(shard, []).append(placement)
        record = _record_of(step, time, catalog)
        if isinstance(record, StepRecord):
            self.left_to_shards.add(position)
        return record

    def note_written(self, shard: int, count: int, piece: Piece) -> None:
        """Note that `piece` holds the first `count` of the shard's unwritten placements."""
        own = self.unwritten.pop(shard)
        self._written.append((own[count - 1].position + 1, piece))
        if own[count:]:
            self.unwritten[shard] = own[count:]

    def pieces(self) -> list[Piece]:
        return [piece for _, piece in self._written]

    def writer_stored(self, position: int) -> None:
        self._written = [(end, piece) for end, piece in self._written if end > position]
        self.left_to_shards = {each for each in self.left_to_shards if each >= position}


def _missing(step: Gathered) -> str:
    if step.part == "late" or sum(len(bundle.ranks) for bundle in step.bundles) == step.world:
        return ""
    return to_label(set(range(step.world)).difference(*(each.ranks for each in step.bundles)))


def _record_of(step: Gathered, time: float, catalog: Catalog) -> StepRecord | DigestRecord:
    key = step.bundles[0].key
    contents = [bundle.content for bundle in step.bundles]
    summarized = [each for each in contents if isinstance(each, ShardSummary)]
    if summarized and step.part == "main":
        merged = summarize.merge(summarized, catalog)
        excerpts = [each.excerpt for each in summarized]
        return DigestRecord(key=key, time=time, world=step.world, merged=merged, excerpts=excerpts)

    def record(whole: Whole) -> StepRecord:
        return StepRecord(key=key, time=time, world=step.world, part=step.part, **whole._asdict())

    if summarized:  # no rule sees what came late, so it only takes up a position
        return record(Whole([], np.zeros(0, np.int64), R.no_rows()))
    return join_ranks([record(each) for each in contents if isinstance(each, Whole)])
