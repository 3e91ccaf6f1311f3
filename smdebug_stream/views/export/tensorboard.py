"""Writes a run's steps, metrics and alerts as TensorBoard's event files."""

from __future__ import annotations

import html
import math
import os
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
from tensorboardX import FileWriter
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import histogram, text

from ...events.records import Alert, Event, Metric
from ...events.step import Step
from .. import wording
from ..analysis.live import has_gradients, mean_loss

MAX_RANKS = 16
"""With more ranks, only the lowest, highest and mean loss are written."""
STEPS_BETWEEN_NORMS = 10
NORMS_OF = ("weights/*", "gradients/*", "outputs/*")
HISTOGRAM_BINS = 64
FLUSH_SECONDS = 5.0
MAX_QUEUED = 1000


class TensorBoardWriter:
    """Writes a subscription's items to TensorBoard, with a folder for each role that has a name."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._roles: dict[str, _RoleWriter] = {}

    def take(self, item: object) -> None:
        role = getattr(item, "role", "")
        if role not in self._roles:
            name = quote(role, safe="").replace(".", "%2E")
            self._roles[role] = _RoleWriter(f"{self._folder}/{name}".removesuffix("/"))
        for own, writer in self._roles.items():
            writer.take(item if own == role else None)

    def close(self) -> None:
        for writer in self._roles.values():
            writer.close()


class _RoleWriter:
    """Writes one role's items, with a folder (a TensorBoard run) for each mode."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}
        self._flushed_at = time.monotonic()
        self._batch_losses: dict[tuple[str, int], list[float]] = {}
        """By mode and step, the batch losses of an evaluation, to be written as one mean."""
        self._norm_windows: dict[str, int] = {}
        """For each tensor, the last window of STEPS_BETWEEN_NORMS in which its norm was written."""

    def take(self, item: object) -> None:
        match item:
            case Step(mode="train"):
                self._end_evaluations()
                values = _scalars_of(item) | self._norms_due(item)
                self._write_scalars(values, item.mode, item.step, item.time)
                self._write_histograms(item)
            case Step():
                self._batch_losses.setdefault((item.mode, item.step), []).append(mean_loss(item))
            case Metric():
                tag = f"rules/{item.name}"
                if item.rank is not None:
                    tag += f"/rank_{item.rank}"
                self._write_scalars({tag: item.value}, item.mode, item.step, item.time)
            case Alert():
                self._write_alert(item)
            case Event(kind="scalars", rank=0):
                self._write_scalars(item.data, "train", item.step, item.time)
        if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self._flushed_at = time.monotonic()
            for writer in self._writers.values():
                writer.flush()

    def close(self) -> None:
        self._end_evaluations()
        for writer in self._writers.values():
            writer.close()

    def _norms_due(self, step: Step) -> dict[str, float]:
        """Each tensor's first norm in a window of steps. A rotation may skip the first step."""
        window, stats = step.step // STEPS_BETWEEN_NORMS, step.select(*NORMS_OF)
        is_due = [self._norm_windows.get(name) != window for name in stats.names]
        if not any(is_due):
            return {}
        self._norm_windows |= dict.fromkeys(stats.names, window)
        norms = zip(stats.names, stats.across_ranks().l2, is_due, strict=False)
        return {f"{name}/l2": norm for name, norm, due in norms if due}

    def _end_evaluations(self) -> None:
        for (mode, step), losses in self._batch_losses.items():
            loss = float(np.mean(losses))
            if not math.isnan(loss):
                self._write_scalars({"loss/mean": loss}, mode, step, None)
        self._batch_losses.clear()

    def _write_scalars(
        self, values: Mapping[str, Any], mode: str, step: int | None, when: float | None
    ) -> None:
        listed = [Summary.Value(tag=tag, simple_value=float(values[tag])) for tag in values]
        self._writer(mode).add_summary(Summary(value=listed), step, when)

    def _write_histograms(self, step: Step) -> None:
        for name, by_rank in step.tensors().items():
            tensor = next(iter(by_rank.values()))
            if tensor.dtype.kind not in "iuf":  # neither whole numbers nor floats
                continue
            finite = tensor[np.isfinite(tensor)].astype(float)
            if finite.size > 1:
                summary = histogram(name.removeprefix("smdebug/"), finite, HISTOGRAM_BINS)
                self._writer(step.mode).add_summary(summary, step.step, step.time)

    def _write_alert(self, alert: Alert) -> None:
        words = html.escape(f"{alert.state} {alert.severity}: {wording.message(alert)}")
        summary = text(f"alerts/{alert.rule}", f"<pre>{words}</pre>")  # or it is read as Markdown
        self._writer(alert.mode).add_summary(summary, alert.step, alert.time)

    def _writer(self, mode: str) -> Any:
        if mode not in self._writers:
            # Without it, the job's own file of the same second would have the same name.
            suffix = f".smdebug-stream-{os.urandom(4).hex()}"
            self._writers[mode] = FileWriter(
                f"{self._folder}/{mode}", max_queue=MAX_QUEUED, filename_suffix=suffix
            )
        return self._writers[mode]


def _scalars_of(step: Step) -> dict[str, Any]:
    values = {f"phases/{phase}": seconds.mean() for phase, seconds in step.phases.items()}
    if "losses/loss" in step:
        values["loss/mean"] = mean_loss(step)
        values["loss/min"] = step.loss.min()
        values["loss/max"] = step.loss.max()
        if 1 < step.world_size <= MAX_RANKS:
            for rank, loss in zip(step.ranks, step.loss, strict=True):
                values[f"loss/rank_{rank}"] = loss
    if has_gradients(step):
        values["gradient_norm"] = step.gradient_norm
    scalars = step.select("scalars/*")
    values.update(zip(scalars.names, scalars.spread().mean, strict=True))
    return values
