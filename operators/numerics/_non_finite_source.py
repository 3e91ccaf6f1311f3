"""Searches a step for the first tensor that is not finite, and the ranks on which it began."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smdebug_stream import Stats, Step

from .._rotation import period_of

PHASE = {
    "weights": "optimizer",
    "inputs": "input",
    "outputs": "forward",
    "losses": "forward",
    "local_gradients": "backward",
    "gradients": "sync",
}
"""The phase that writes each collection, in the order in which a step computes them."""
NEVER = np.iinfo(np.int64).max


class Source(NamedTuple):
    """The first tensor of a step that is not finite, and the ranks on which it began."""

    collection: str
    tensor: str
    ranks: np.ndarray
    """The counts below are those of the first of these ranks."""
    nans: int
    infs: int
    size: int
    is_replayed: bool = False
    """Whether those ranks have made the values again, each by itself."""
    layer: str = ""
    """The output in which a replay made them. It may not have been read."""

    @property
    def may_be_overflow(self) -> bool:
        if self.collection in ("outputs", "losses"):
            return self.infs > 0
        return self.collection in ("local_gradients", "gradients")


def find_source(step: Step, suspects: Callable[[Stats], np.ndarray]) -> Source:
    """Search the step's tensors in the order in which they were computed.

    `suspects` gives a mask of the non-finite tensors that are not known to be harmless.
    """
    downstream = np.zeros(len(step.ranks), bool)
    for collection in PHASE:
        stats = step.select(f"{collection}/*")
        bad = suspects(stats)
        if collection == "inputs" and (not step.data_groups or len(step.data_groups) > 1):
            downstream = _later_pipeline_stages(step, stats, bad)
        bad &= ~downstream[:, None]
        if collection == "local_gradients" and bad.any():
            bad &= ~_earlier_pipeline_stages(step, stats, bad)[:, None]
        if bad.any():
            return _earliest(step, collection, stats, bad)
    stats = step.select("outputs/*", "weights/*")
    return _earliest(step, "outputs", stats, stats.non_finite)


def _later_pipeline_stages(step: Step, inputs: Stats, bad: np.ndarray) -> np.ndarray:
    """A mask of the ranks whose bad input came from another stage: it requires a gradient."""
    received = (bad & inputs.has("requires_grad", True)).any(axis=1)
    has_sender = (step.select("outputs/*").non_finite.any(axis=1) & ~received).any()
    return np.asarray(received & has_sender)


def _earlier_pipeline_stages(step: Step, gradients: Stats, bad: np.ndarray) -> np.ndarray:
    """A mask of the ranks whose bad gradient came from a later stage.

    Such a rank has no loss, and its very first gradient is already bad.
    """
    has_loss = step.select("losses/*").present.any(axis=1)
    first = np.where(gradients.present, gradients.order, NEVER).argmin(axis=1)
    received = ~has_loss & bad[np.arange(len(first)), first]
    has_sender = (bad.any(axis=1) & ~received).any()
    return np.asarray(received & has_sender & has_loss.any())


def _run_the_same_layers(step: Step) -> bool:
    weights = step.select("weights/*")
    return bool(step.data_groups) or not weights.has("shards", "")[weights.present].all()


def _earliest(step: Step, collection: str, stats: Stats, bad: np.ndarray) -> Source:
    order = np.where(bad, stats.order, NEVER)
    rows = np.flatnonzero(bad.any(axis=1))
    is_read_alike = collection != "outputs" or len(set(step.outputs_every[rows])) == 1
    if (
        collection in ("outputs", "local_gradients")
        and is_read_alike
        and _run_the_same_layers(step)
    ):
        # Layers such as SyncBatchNorm pass it on, so ranks that have it later are victims.
        rows = rows[order[rows].min(axis=1) == order.min()]
    cell = rows[0], order[rows[0]].argmin()
    return Source(
        collection=collection,
        tensor=stats.names[cell[1]],
        ranks=step.ranks[rows],
        nans=int(stats.nan_count[cell]),
        infs=int(stats.inf_count[cell]),
        size=int(stats.count[cell]),
    )


def can_blame_rank(step: Step, source: Source) -> bool:
    """False if the values may have spread from another rank before they were recorded."""
    everyone = step.world_size > 1 and len(source.ranks) == step.world_size
    if source.collection == "inputs" or source.is_replayed:
        return True
    if source.collection == "gradients":
        return step.world_size == 1
    if source.collection == "weights":
        return not everyone and not step.stats.info(source.tensor).shards
    if source.collection in ("outputs", "losses") and has_unread_layers(step):
        return not everyone
    return not everyone or bool(step.data_groups)


def has_unread_layers(step: Step) -> bool:
    return period_of(step, "outputs") > 1 or not step.select("outputs/*").names.size


def enclosing_source(step: Step, output: str, rank: int) -> str | None:
    """If a layer's input was already bad, the nearest enclosing module whose input was not."""
    row = int(np.searchsorted(step.ranks, rank))
    collection, _, name = output.partition("/")
    path = name.partition(":")[0]
    if (
        collection != "outputs"
        or step.outputs_every[row] > 1
        or not _has_bad_input(step, path, row)
    ):
        return None
    outputs = step.select("outputs/*")
    is_later = outputs.order[row] > step[output].order[row]
    later = outputs.names[is_later][np.argsort(outputs.order[row][is_later])]
    for candidate in later:
        outer = candidate.partition("/")[2].partition(":")[0]
        if path.startswith(f"{outer}.") and not _has_bad_input(step, outer, row):
            return str(candidate)
    return str(later[-1]) if len(later) else None  # the model itself returns last


def _has_bad_input(step: Step, path: str, row: int) -> bool:
    name = f"layer_inputs/{path}"
    return name in step and bool(step[name].non_finite[row])
