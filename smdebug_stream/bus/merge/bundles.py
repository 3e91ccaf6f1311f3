"""The steps that go into the merge (bundles) and come out of it, and the records made from them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from ...events import rows as R
from ...events.catalog import Catalog
from ...events.ranks import to_label
from ...events.records import DigestRecord, StepKey, StepRecord
from ...protocol.frames import StepFrame
from .summarize import ShardSummary, merge

BY_RANK = attrgetter("report.rank")


class Bundle(NamedTuple):
    """One step of some of a shard's ranks, as the shard hands it to the merge."""

    shard: int
    number: int
    """The shard buffers the frames under this number, until they are stored or in the stream."""
    key: StepKey
    ranks: list[int]
    seqs: list[int]
    """Each rank's number for its frame."""
    time: float
    content: list[StepFrame] | ShardSummary
    """The frames themselves or, in a large job, a summary of them."""


class StepHeader(NamedTuple):
    """What a merged step's records say apart from the ranks' reports and rows."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"]

    def record(self, frames: Sequence[StepFrame], missing: str | None = None) -> StepRecord:
        return StepRecord(
            key=self.key,
            time=self.time,
            world=self.world,
            part=self.part,
            missing=missing,
            reports=[frame.report for frame in frames],
            counts=np.array([len(frame.rows) for frame in frames], np.int64),
            rows=R.by_cell([frame.rows for frame in frames] or [R.no_rows()]).T,
        )


class MergedStep(NamedTuple):
    """A step that has closed, or a late part of one, as the bundles of all shards."""

    header: StepHeader
    bundles: list[Bundle]

    def missing(self) -> str:
        """The label of the ranks that the step has closed without."""
        world, ranks = self.header.world, [bundle.ranks for bundle in self.bundles]
        if self.header.part == "late" or sum(map(len, ranks)) == world:
            return ""
        return to_label(set(range(world)).difference(*ranks))

    def record(self, catalog: Catalog) -> StepRecord | DigestRecord:
        """Its record in the stream. A late summary gets an empty one, as no rule sees late data."""
        contents = [bundle.content for bundle in self.bundles]
        summaries = [each for each in contents if isinstance(each, ShardSummary)]
        key, time, world, part = self.header
        if summaries and part == "main":
            merged = merge(summaries, catalog)
            excerpts = [each.excerpt for each in summaries]
            return DigestRecord(key=key, time=time, world=world, merged=merged, excerpts=excerpts)
        frames = [frame for each in contents if isinstance(each, list) for frame in each]
        return self.header.record(sorted(frames, key=BY_RANK))
